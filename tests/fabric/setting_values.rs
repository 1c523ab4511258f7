//! Malformed values that NCCL tolerates: each causes a warning and NCCL's behavior.

use mock_verbs::{Attributes, Gid};
use rustnet::config::Settings;
use rustnet_test::{Env, TestCase, get_artifact_path};

use crate::pair::*;

/// Each case sets one variable on both hosts, and expects one warning that quotes the value.
fn expect_qp_attribute(
    variable: &'static str,
    value: &'static str,
    read_attribute: fn(Attributes) -> u8,
    expected_value: u8,
) -> TestCase {
    let envs = [0, 1].map(|host_index| {
        let second_address = Gid::new_v2(&format!("198.19.0.{}", host_index + 1));
        let nic = modify_port(make_roce_hca(host_index, 0), |port| {
            _ = port.gids.insert(6, second_address)
        });
        create_env([nic]).set(variable, value)
    });
    create_symmetric_case(&format!("setting_values::{variable}={value}"), envs, move |host| {
        let comm = open_comm(&init_plugin(host), 0, host.peer(), host.index() == 0);
        comm.transfer_and_verify_message(comm.allocate_region(100_000, 0), 1);
        assert_eq!(
            read_attribute(host.open_mock_nics().collect_report().queue_pairs[0].attributes),
            expected_value
        );
        assert_eq!(count_log_lines(&[&format!("{variable}={value} is")]), 1);
        host.peer().wait_at_barrier("checked");
    })
}

fn expect_devices(
    variable: &'static str,
    value: &'static str,
    expected_devices: &'static [&str],
    warning_count: usize,
) -> TestCase {
    let env = create_env([make_roce_hca(0, 0), make_roce_hca(0, 1)]).set(variable, value);
    TestCase::new(format!("setting_values::{variable}={value:?}")).with_host(env, move |host| {
        assert_eq!(list_device_names(&init_plugin(host)), expected_devices);
        assert_eq!(count_log_lines(&[&format!("{variable}="), " is "]), warning_count);
    })
}

/// Sets all variables to `value`, except those that select devices or name the tuner's profile.
fn create_all_variables_case(value: &'static str) -> TestCase {
    let skipped_prefixes =
        ["NCCL_RUSTNET_", "NCCL_IB_HCA", "NCCL_SOCKET_IFNAME", "NCCL_TUNER_", "NCCL_DEBUG"];
    // NCCL_COMM_ID would be resolved as a host name.
    let skipped_prefixes = [&skipped_prefixes[..], &["NCCL_COMM_ID", "NCCL_IB_DISABLE"]].concat();
    let variables = Settings::VARIABLES.iter();
    let variables =
        variables.filter(|name| !skipped_prefixes.iter().any(|prefix| name.starts_with(prefix)));
    let envs = [0, 1].map(|host_index| {
        variables
            .clone()
            .fold(create_env([make_roce_hca(host_index, 0)]), |env, name| env.set(name, value))
    });
    let name = format!("setting_values::all_variables={value}");
    expect_connection(&name, envs, [0, 0], &[&["connected to", "over RDMA"]])
}

/// NCCL does not strip quotes, so its buffers have the default size on the first host.
fn create_quoted_value_case() -> TestCase {
    let envs = ["\"1048576\"", "4194304"]
        .map(|buffer_bytes| Env::default().set("NCCL_BUFFSIZE", buffer_bytes));
    expect_connection(
        "setting_values::quoted_buffer_size_is_unset",
        envs,
        [0, 0],
        &[&["NCCL_BUFFSIZE"]],
    )
}

fn create_env_plugin_case(
    name: &str,
    env: Env,
    is_preloaded: bool,
    warning_count: usize,
) -> TestCase {
    TestCase::new(format!("setting_values::env_plugin_{name}")).with_host(env, move |host| {
        // SAFETY: the mock library has no initializer with preconditions.
        let _library =
            is_preloaded.then(|| unsafe { libloading::Library::new("libnccl-env.so") }.unwrap());
        init_plugin(host);
        assert_eq!(count_log_lines(&["NCCL env plugin"]), warning_count);
    })
}

pub fn list_cases() -> Vec<TestCase> {
    const BOTH_HCAS: &[&str] = &["mlx5_0", "mlx5_1"];
    let get_gid_index = |qp: Attributes| qp.gid_index;
    let create_plugin_env = |value| Env::default().set("NCCL_ENV_PLUGIN", value);
    let installed_plugin_env =
        Env::default().with_library("libnccl-env.so", get_artifact_path("libmock_verbs.so"));
    let mut cases = vec![
        expect_qp_attribute("NCCL_IB_TC", "106 # lossless", |qp| qp.traffic_class, 106),
        expect_qp_attribute("NCCL_IB_TC", "256", |qp| qp.traffic_class, 0),
        expect_qp_attribute("NCCL_IB_SL", "16", |qp| qp.service_level, 0),
        expect_qp_attribute("NCCL_IB_TIMEOUT", "soon", |qp| qp.timeout, 20),
        expect_qp_attribute("NCCL_IB_TIMEOUT", "22s", |qp| qp.timeout, 22),
        expect_qp_attribute("NCCL_IB_RETRY_CNT", "13", |qp| qp.retry_count, 7),
        expect_qp_attribute("NCCL_IB_GID_INDEX", "6,3", get_gid_index, 6),
        expect_qp_attribute("NCCL_IB_ADDR_RANGE", "198.19.0.0/24,198.18.0.0/24", get_gid_index, 6),
        expect_qp_attribute("NCCL_IB_ADDR_RANGE", "198.19.0.0/99", get_gid_index, 3),
        expect_qp_attribute("NCCL_IB_ADDR_RANGE", "198.19.0.1", get_gid_index, 3),
        expect_qp_attribute("NCCL_IB_ADDR_FAMILY", "IPv6", get_gid_index, 3),
        expect_qp_attribute("NCCL_IB_ROCE_VERSION_NUM", "v2", get_gid_index, 3),
        expect_devices("NCCL_IB_DISABLE", "true", BOTH_HCAS, 1),
        expect_devices("NCCL_IB_DISABLE", "1;", &["lo"], 1),
        expect_devices("NCCL_IB_GID_INDEX", "auto", BOTH_HCAS, 0),
        expect_devices("NCCL_IB_ECE_ENABLE", "False", BOTH_HCAS, 0),
        expect_devices("NCCL_IB_TIMEOUT", " \"22\"\r", BOTH_HCAS, 0),
        expect_devices("NCCL_SOCKET_FAMILY", "IPv4", BOTH_HCAS, 1),
        expect_devices("NCCL_SOCKET_FAMILY", "\"AF_INET6\"", BOTH_HCAS, 1),
        expect_devices("NCCL_NET_GDR_LEVEL", "sys", BOTH_HCAS, 1),
        expect_devices("NCCL_IB_HCA", "mlx5_0:first,mlx5_1", &["mlx5_1"], 1),
        expect_devices("NCCL_IB_HCA", "mlx5_0:1;mlx5_1:1", &["mlx5_0"], 1),
        expect_devices("NCCL_SOCKET_IFNAME", "=lo:x", BOTH_HCAS, 1),
        expect_devices("NCCL_IBVERBS_LIB", "/missing/libibverbs.so", BOTH_HCAS, 1),
        create_quoted_value_case(),
        expect_connection(
            "setting_values::channels_per_peer_may_differ",
            [2, 4].map(|channel_count| {
                Env::default().set("NCCL_NCHANNELS_PER_NET_PEER", channel_count)
            }),
            [0, 0],
            &[&["connected to"]],
        ),
        create_env_plugin_case("named", create_plugin_env("site"), false, 1),
        create_env_plugin_case("none", create_plugin_env("None"), false, 0),
        create_env_plugin_case("loaded_by_default", installed_plugin_env.clone(), true, 1),
        create_env_plugin_case("not_loaded", installed_plugin_env, false, 0),
    ];
    let variable_values =
        ["true", "4k", "-7", "1.5", "09", "1,2", "4000000000", "99999999999999999999"];
    cases.extend(variable_values.map(create_all_variables_case));
    cases
}
