//! Unusable NICs, mistaken `NCCL_IB_HCA` values, and ranks with different configurations.

use std::fs;
use std::ptr::null_mut;

use libloading::Library;
use mock_verbs::Device;
use rustnet_bindings::nccl::ncclNet_v10_t;
use rustnet_host::{Handle, Status};
use rustnet_test::{Env, TestCase, get_artifact_path};

use crate::pair::*;

pub fn list_cases() -> Vec<TestCase> {
    let single_cases = vec![create_null_logger_case(), create_zero_speed_case()];
    [list_tcp_fallback_cases(), list_selection_cases(), list_mismatch_cases(), single_cases]
        .into_iter()
        .flatten()
        .collect()
}

/// NCCL lists a port for which `ibv_query_port_speed` returns 0.
fn create_zero_speed_case() -> TestCase {
    let envs = [0, 1].map(|host_index| {
        create_env([modify_port(make_roce_hca(host_index, 0), |port| {
            port.effective_speed_100_mbps = Some(0)
        })])
    });
    create_symmetric_case("devices::zero_port_speed_connects_over_rdma", envs, |host| {
        let net = init_plugin(host);
        assert_eq!(list_device_names(&net), ["mlx5_0"]);
        connect_and_transfer_message(&net, 0, host.peer(), host.index() == 0);
        assert_logged(&["connected to", "over RDMA"]);
    })
}

/// With `NCCL_DEBUG` unset and the startup line disabled, expects `expected_devices` to be listed
/// and one warning that contains each of `substrings`.
fn create_warning_case(
    name: &str,
    env: Env,
    expected_devices: &'static [&str],
    substrings: &'static [&str],
) -> TestCase {
    let env =
        env.unset("NCCL_DEBUG").set("NCCL_RUSTNET_QUIET", 1).set("SYSFS_PATH", "{scratch}/sys");
    let case = TestCase::new(format!("devices::{name}")).with_host(env, move |host| {
        fs::create_dir_all(host.scratch_dir().join("sys/class/infiniband/mlx5_0")).unwrap();
        assert_eq!(list_device_names(&init_plugin(host)), expected_devices);
    });
    case.check_output(move |outputs| {
        assert_contains(&outputs[0].stderr, substrings);
        assert_eq!(outputs[0].stderr.lines().count(), 1);
    })
}

fn list_tcp_fallback_cases() -> Vec<TestCase> {
    let create_open_error_env =
        |errno| create_env([Device { open_errno: Some(errno), ..make_roce_hca(0, 0) }]);
    let efa_env = create_env([Device {
        name: "rdmap16s27".into(),
        supports_rc: false,
        ..make_roce_hca(0, 0)
    }]);
    let iwarp_env =
        create_env([Device { name: "irdma0".into(), is_iwarp: true, ..make_roce_hca(0, 0) }]);
    let port_down_env =
        create_env([modify_port(make_roce_hca(0, 0), |port| port.is_active = false)]);
    vec![
        create_warning_case(
            "missing_libibverbs_warns",
            Env::default(),
            &["lo"],
            &["mlx5_0", "Install libibverbs1", "TCP"],
        ),
        create_warning_case(
            "missing_provider_warns",
            create_env([]),
            &["lo"],
            &["mlx5_0", "ibverbs-providers", "TCP"],
        ),
        create_warning_case(
            "missing_device_node_warns",
            create_open_error_env(libc::ENOENT),
            &["lo"],
            &["missing", "--device /dev/infiniband"],
        ),
        create_warning_case(
            "denied_device_node_warns",
            create_open_error_env(libc::EPERM),
            &["lo"],
            &["denied", "--device /dev/infiniband"],
        ),
        create_warning_case(
            "missing_rc_support_warns",
            efa_env,
            &["lo"],
            &["rdmap16s27", "aws-ofi-nccl"],
        ),
        create_warning_case("iwarp_device_warns", iwarp_env, &["lo"], &["irdma0", "iWARP", "TCP"]),
        create_warning_case(
            "inactive_port_warns",
            port_down_env,
            &["lo"],
            &["mlx5_0:1", "not active"],
        ),
    ]
}

fn list_selection_cases() -> Vec<TestCase> {
    let create_hca_list_env = |value| {
        create_env([0, 1, 2, 11].map(|rail_index| make_infiniband_hca(0, rail_index)))
            .set("NCCL_IB_HCA", value)
    };
    let create_mixed_env = |host_index, device_order: [u8; 4]| {
        create_env(device_order.map(|rail_index| {
            if rail_index == 2 {
                make_roce_hca(host_index, rail_index)
            } else {
                make_infiniband_hca(host_index, rail_index)
            }
        }))
    };
    let one_port_down_env = create_env([
        make_infiniband_hca(0, 0),
        modify_port(make_infiniband_hca(0, 1), |port| port.is_active = false),
    ]);
    let slow_hca = modify_port(make_infiniband_hca(0, 0), |port| port.speed_code = 1);
    vec![
        create_warning_case(
            "selected_inactive_port_warns",
            one_port_down_env.set("NCCL_IB_HCA", "mlx5_0,mlx5_1"),
            &["mlx5_0"],
            &["not used (mlx5_1:1: the port is not active: state=IBV_PORT_DOWN(1))"],
        ),
        create_warning_case(
            "repeated_hca_prefix_operator_warns",
            create_hca_list_env("^=mlx5_0,^=mlx5_1"),
            &["mlx5_1", "mlx5_2", "mlx5_11"],
            &["`^=mlx5_1` matches none", "NCCL_IB_HCA=^=mlx5_0,mlx5_1\n"],
        ),
        create_warning_case(
            "hca_prefix_match_warns",
            create_hca_list_env("mlx5_1:1"),
            &["mlx5_1", "mlx5_11"],
            &["also matches mlx5_11", "NCCL_IB_HCA==mlx5_1:1\n"],
        ),
        create_warning_case(
            "space_in_hca_list_warns",
            create_hca_list_env("mlx5_0, mlx5_2"),
            &["mlx5_0"],
            &["NCCL_IB_HCA=mlx5_0,mlx5_2\n"],
        ),
        create_warning_case(
            "nonexistent_port_in_hca_list_warns",
            create_hca_list_env("mlx5_0,mlx5_2:2"),
            &["mlx5_0"],
            &["NCCL_IB_HCA=mlx5_0,mlx5_2:1\n"],
        ),
        create_symmetric_case(
            "devices::minority_link_layer_is_excluded",
            [create_mixed_env(0, [3, 0, 2, 4]), create_mixed_env(1, [2, 4, 3, 0])],
            |host| {
                let net = init_plugin(host);
                assert_eq!(list_device_names(&net), ["mlx5_0_rn", "mlx5_3_rn", "mlx5_4_rn"]);
                connect_and_transfer_message(&net, 1, host.peer(), host.index() == 0);
                assert_logged(&["not using mlx5_2", "RoCE"]);
                assert_logged(&["connected to", "RDMA, mlx5_3", "to mlx5_3"]);
            },
        ),
        TestCase::new("devices::link_layer_is_selected_by_bandwidth").with_host(
            create_env([slow_hca, make_roce_hca(0, 1)]),
            |host| {
                assert_eq!(list_device_names(&init_plugin(host)), ["mlx5_1_rn"]);
            },
        ),
    ]
}

pub fn create_bidirectional_tcp_case(
    name: &str,
    envs: [Env; 2],
    substrings: &'static [&str],
) -> TestCase {
    create_symmetric_case(name, envs, move |host| {
        let net = init_plugin(host);
        [0, 1].into_iter().for_each(|sender_index| {
            connect_and_transfer_message(&net, 0, host.peer(), host.index() == sender_index)
        });
        assert_eq!(count_log_lines(&["connected to", "over TCP"]), 2);
        if host.index() == 0 {
            assert_logged(substrings);
        }
    })
}

fn list_mismatch_cases() -> Vec<TestCase> {
    let create_rdma_env = |host_index| create_env([make_roce_hca(host_index, 0)]);
    let create_buffer_size_env =
        |buffer_bytes: u32| Env::default().set("NCCL_BUFFSIZE", buffer_bytes);
    vec![
        create_bidirectional_tcp_case(
            "devices::peer_without_nic_is_reported",
            [create_rdma_env(0), create_env([])],
            &["has no RDMA", "no device"],
        ),
        create_bidirectional_tcp_case(
            "devices::peer_with_ib_disabled_is_reported",
            [create_rdma_env(0), create_rdma_env(1).set("NCCL_IB_DISABLE", 1)],
            &["has no RDMA: NCCL_IB_DISABLE"],
        ),
        create_symmetric_case(
            "devices::setting_mismatch_reports_both_values",
            [create_buffer_size_env(1 << 20), create_buffer_size_env(2 << 20)],
            |host| {
                let error =
                    expect_connect_error(&init_plugin(host), 0, host.peer(), host.index() == 0);
                assert_contains(&error.reason, &["NCCL_BUFFSIZE", "1048576", "2097152"]);
                host.peer().wait_at_barrier("refused");
            },
        ),
        create_symmetric_case(
            "devices::setting_unset_on_peer_warns",
            [create_buffer_size_env(1 << 20), Env::default()],
            |host| {
                connect_and_transfer_message(&init_plugin(host), 0, host.peer(), host.index() == 0);
                assert_eq!(
                    count_log_lines(&["NCCL_BUFFSIZE is 1048576", "unset"]),
                    1 - host.index()
                );
            },
        ),
        TestCase::new("devices::wire_version_mismatch_reports_both_versions").with_host(
            Env::default(),
            |host| {
                let net = init_plugin(host);
                let Handle(mut bytes) = net.listen(0).unwrap().1;
                let expected_message = format!("protocol version mismatch: local {} on", bytes[8]);
                bytes[8] = 99;
                bytes[10..34].copy_from_slice(b"node7\n%n\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0");
                let error = net.connect(0, &mut Handle(bytes)).unwrap_err();
                assert_eq!(error.status, Status::InvalidUsage);
                assert_contains(&error.reason, &[&expected_message, r"remote 99 on node7\n%n."]);
            },
        ),
    ]
}

/// Another caller may run `init` with a null logger, before or after NCCL passes one.
fn create_null_logger_case() -> TestCase {
    TestCase::new("devices::init_needs_no_logger").with_host(
        create_env([make_roce_hca(0, 0)]),
        |host| {
            let init_without_logger = || {
                // SAFETY: the library is rustnet, the symbol has this table type, and `init`
                // accepts null for both arguments.
                unsafe {
                    let library = Library::new(get_artifact_path("librustnet.so")).unwrap();
                    let table = *library.get::<*const ncclNet_v10_t>(b"ncclNetPlugin_v10").unwrap();
                    assert_eq!((*table).init.unwrap()(None, null_mut()), 0);
                }
            };
            init_without_logger();
            let net = init_plugin(host);
            init_without_logger();
            assert_contains(&net.listen(41).unwrap_err().reason, &["device 41"]);
        },
    )
}
