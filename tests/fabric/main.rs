//! Connection setup with unusual fabrics, resource limits and unauthenticated clients, through the
//! C ABI.
//!
//! Cases named `verbs::` need the Soft-RoCE guest, and those named `interfaces::` need user
//! namespaces. The others run on the mock NIC or on loopback.

mod addresses;
mod compression;
mod control;
mod corruption;
mod devices;
mod doctor;
mod egress;
mod encryption;
mod interfaces;
mod limits;
mod namespaces;
mod pair;
mod peer_exit;
mod rails;
mod setting_values;
mod stale_settings;
mod unauthenticated;
mod verbs;
mod wire;

fn main() -> std::process::ExitCode {
    let case_listers = [
        addresses::list_cases,
        compression::list_cases,
        control::list_cases,
        devices::list_cases,
        doctor::list_cases,
        egress::list_cases,
        encryption::list_cases,
        interfaces::list_cases,
        limits::list_cases,
        corruption::list_cases,
        peer_exit::list_cases,
        rails::list_cases,
        setting_values::list_cases,
        stale_settings::list_cases,
        unauthenticated::list_cases,
        verbs::list_cases,
    ];
    rustnet_test::run_cases(case_listers.into_iter().flat_map(|list_cases| list_cases()))
}
