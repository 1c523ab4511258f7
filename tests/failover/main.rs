//! Tests the behavior that docs/failover.md specifies for each fault, through the C ABI.

mod buffers;
mod degraded;
mod fault_injection;
mod fixture;
mod limits;
mod migration;
#[path = "../fabric/namespaces.rs"]
#[allow(dead_code)]
mod namespaces;
mod network;
mod network_faults;
mod peers;
mod routes;
mod sessions;
mod slow_verbs;
mod soak;
mod sockets;
mod stream;
mod stream_connects;
mod strict_nic;
mod tcp_fixture;
mod tcp_paths;
mod tcp_peers;
mod tcp_soak;

fn main() -> std::process::ExitCode {
    let groups = [
        migration::list_cases,
        buffers::list_cases,
        degraded::list_cases,
        limits::list_cases,
        network_faults::list_cases,
        peers::list_cases,
        routes::list_cases,
        sessions::list_cases,
        slow_verbs::list_cases,
        soak::list_cases,
        stream_connects::list_cases,
        strict_nic::list_cases,
        tcp_paths::list_cases,
        tcp_peers::list_cases,
        tcp_soak::list_cases,
    ];
    rustnet_test::run_cases(groups.into_iter().flat_map(|list_cases| list_cases()))
}
