//! The library loads on any host, and works after each way in which NCCL closes and reopens it.

use std::fs;

use rustnet_host::{ABI_VERSIONS, MemoryType, Plugin, log};
use rustnet_test::{
    Env, Host, TestCase, TestComm, count_open_descriptors, get_artifact_path, make_infiniband_hca,
};

use crate::lifetime::transfer_on_one_thread;

pub fn list_cases() -> Vec<TestCase> {
    let make_case = |name: &str, env, body: fn(&Host)| {
        TestCase::new(format!("loading::{name}")).with_host(env, body)
    };
    let make_nic_env = || Env::default().with_nics([make_infiniband_hca(0, 0)]);
    let make_no_interface_env = || Env::default().set("NCCL_SOCKET_IFNAME", "=nothing0");
    let named_verbs_env = make_nic_env()
        .without_library("libibverbs.so.1")
        .set("NCCL_IBVERBS_LIB", get_artifact_path("libmock_verbs.so").display());
    vec![
        make_case("every_version_is_exported", Env::default(), every_version_is_exported),
        make_case(
            "dlopen_creates_no_threads_or_descriptors",
            make_nic_env(),
            dlopen_creates_no_threads_or_descriptors,
        ),
        make_case("missing_libibverbs_uses_tcp", Env::default(), |host| {
            assert_uses_tcp(host, "libibverbs")
        }),
        make_case("missing_nic_uses_tcp", Env::default().with_nics([]), |host| {
            assert_uses_tcp(host, "no device")
        }),
        make_case("no_usable_device_fails_init", make_no_interface_env(), |host| {
            assert_init_fails(host, "NCCL_SOCKET_IFNAME")
        }),
        make_case(
            "checks_only_fails_init",
            Env::default().set("NCCL_RUSTNET_CHECKS_ONLY", 1),
            |host| {
                assert_init_fails(host, "checks only");
            },
        ),
        make_bypass_case("bypass_without_init_warns", |host| _ = host.open_plugin(None)),
        make_bypass_case("bypass_after_init_warns", |host| {
            _ = host.open_plugin(Some(8)).init().unwrap()
        }),
        make_case(
            "nccl_net_rustnet_does_not_warn",
            Env::default().set("NCCL_NET", "RustNet"),
            |host| {
                assert_uses_tcp(host, "over TCP");
            },
        )
        .check_output(|outputs| assert!(!outputs[0].stderr.contains("NCCL_NET"))),
        make_case("ibverbs_lib_is_loaded", named_verbs_env, |host| {
            assert_eq!(
                host.open_plugin(None).init().unwrap().get_properties(0).unwrap().name,
                "mlx5_0"
            );
        }),
        make_case("reload_without_init_succeeds", make_nic_env(), reload_without_init_succeeds),
        make_case(
            "reopen_under_default_name_succeeds",
            make_nic_env(),
            reopen_under_default_name_succeeds,
        ),
        make_case("exits_with_traffic_in_flight", make_nic_env(), |host| {
            let (sender, receiver) =
                TestComm::connect_pair(&host.open_plugin(None).init().unwrap(), 0, 0);
            for connection in [receiver, sender] {
                connection.post_request(connection.allocate_region(4 << 20, 1), 0);
            }
        }),
    ]
}

/// If `NCCL_NET` names another network, NCCL up to 2.28.3 opens the plugin and calls `init`. Later
/// versions only open it.
fn make_bypass_case(name: &str, body: fn(&Host)) -> TestCase {
    let env = Env::default().set("NCCL_NET", "IB").unset("NCCL_DEBUG");
    TestCase::new(format!("loading::{name}")).with_host(env, body).check_output(|outputs| {
        let stderr_lines = Vec::from_iter(outputs[0].stderr.lines());
        assert!(
            matches!(stderr_lines[..], [line] if line.contains(r#"no traffic, because NCCL_NET="IB""#))
        );
    })
}

fn every_version_is_exported(host: &Host) {
    assert_eq!(host.open_plugin(None).version(), 12);
    for version in ABI_VERSIONS {
        assert_eq!(
            Plugin::load_library(get_artifact_path("librustnet.so"), Some(version)).unwrap().name(),
            "rustnet"
        );
    }
}

/// NCCL opens the library even when it will use another network.
fn dlopen_creates_no_threads_or_descriptors(host: &Host) {
    let count_threads_and_descriptors =
        || (fs::read_dir("/proc/self/task").unwrap().count(), count_open_descriptors());
    let initial_counts = count_threads_and_descriptors();
    let _plugin = host.open_plugin(None);
    assert_eq!(count_threads_and_descriptors(), initial_counts);
    assert!(!is_mapped("verbs"));
}

fn is_mapped(library: &str) -> bool {
    fs::read_to_string("/proc/self/maps").unwrap().contains(library)
}

fn assert_uses_tcp(host: &Host, reason: &str) {
    let net = host.open_plugin(None).init().unwrap();
    assert_eq!(net.get_properties(0).unwrap().name, "lo");
    assert!(
        !log::find_records(reason).is_empty(),
        "the log should give the reason for not using RDMA: {reason}"
    );
    transfer_on_one_thread(TestComm::connect_pair(&net, 0, 0), MemoryType::Host);
}

/// NCCL 2.28 calls `finalize` after a failed `init`, and may call `init` again later.
fn assert_init_fails(host: &Host, reason: &str) {
    let plugin = host.open_plugin(Some(11));
    for _ in 0..2 {
        assert!(plugin.init().is_err());
        plugin.without_init().finalize().unwrap();
    }
    assert!(
        !log::find_records(reason).is_empty(),
        "the log should give the reason for the init failure: {reason}"
    );
}

/// NCCL 2.22 closes the library, reopens it, and uses it without another `init`.
fn reload_without_init_succeeds(host: &Host) {
    let devices = host.open_plugin(Some(8)).init().unwrap().get_all_properties().unwrap();
    assert!(is_mapped("librustnet.so"), "dlclose unmapped code that threads are running");
    let net = host.open_plugin(Some(8)).without_init();
    assert_eq!(net.get_all_properties().unwrap(), devices);
    transfer_on_one_thread(TestComm::connect_pair(&net, 0, 0), MemoryType::Host);
}

/// NCCL 2.28 discards the plugin's name when its last communicator is destroyed.
fn reopen_under_default_name_succeeds(host: &Host) {
    if Plugin::load_library("libnccl-net.so", None).is_ok() {
        rustnet_test::skip_case("another plugin is installed as libnccl-net.so");
    }
    host.open_plugin(Some(11)).init().unwrap().finalize().unwrap();
    for _ in 0..2 {
        let plugin = Plugin::load_library("libnccl-net.so", Some(11)).unwrap();
        assert_eq!(plugin.name(), "rustnet");
        let net = plugin.init().unwrap();
        transfer_on_one_thread(TestComm::connect_pair(&net, 0, 0), MemoryType::Host);
        net.finalize().unwrap();
    }
}
