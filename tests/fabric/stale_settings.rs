//! Two hosts keep their RDMA path despite stale settings, per-host selections and retry budgets.

use std::thread;
use std::time::{Duration, Instant};

use mock_verbs::{Device, FaultPoint, Gid, TransientFault};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustnet_test::{Env, Host, TestCase, wait_until};

use crate::pair::*;
use crate::rails::create_isolated_envs;

pub fn list_cases() -> Vec<TestCase> {
    [list_address_cases(), list_port_cases(), list_retry_cases(), list_exclusion_cases()]
        .into_iter()
        .flatten()
        .chain(list_recovery_cases())
        .chain(list_rtr_timeout_cases())
        .collect()
}

/// Connects device 0 in both directions, and expects RDMA and each of `expected_logs` on the first
/// host.
fn expect_rdma(name: &str, envs: [Env; 2], expected_logs: ExpectedLogs) -> TestCase {
    create_symmetric_case(&format!("stale_settings::{name}"), envs, move |host| {
        let net = init_plugin(host);
        for sender_index in [0, 1] {
            connect_and_transfer_message(&net, 0, host.peer(), host.index() == sender_index);
        }
        assert_eq!(count_log_lines(&["connected to", "over RDMA"]), 2);
        if host.index() == 0 {
            expected_logs.iter().for_each(|substrings| assert_logged(substrings));
        }
    })
}

fn set_variable_on_both_hosts(
    envs: [Env; 2],
    variable: &str,
    value: impl ToString + Copy,
) -> [Env; 2] {
    envs.map(|env| env.set(variable, value))
}

fn list_address_cases() -> Vec<TestCase> {
    let four_rail_envs = [0, 1].map(|host_index| {
        create_env((0..4).map(|rail_index| make_roce_hca(host_index, rail_index)))
            .set("NCCL_IB_ADDR_RANGE", "198.18.0.0/24")
    });
    // A router between the hosts passes only routable RoCE v2.
    let create_routed_envs = || {
        [0, 1].map(|host_index| {
            create_env([modify_port(make_roce_hca(host_index, 0), |port| {
                port.segment = host_index.into();
                port.gids.insert(5, Gid::new_v2(&format!("fd00:1::{}", host_index + 1)));
            })])
        })
    };
    let [ipv4_env, ipv6_env] = create_routed_envs();
    let mixed_family_envs = [
        ipv4_env.set("NCCL_IB_ADDR_FAMILY", "AF_INET"),
        ipv6_env.set("NCCL_IB_ADDR_FAMILY", "AF_INET6"),
    ];
    let many_ipv4_address_envs = [0, 1].map(|host_index| {
        create_env([modify_port(make_roce_hca(host_index, 0), |port| {
            let ipv4_gids = (0..40).map(|index| (index, Gid::new_v2(&format!("198.19.{index}.1"))));
            port.gids = ipv4_gids.filter(|_| host_index == 0).collect();
            port.gids.insert(50, Gid::new_v2(&format!("fd00:1::{}", host_index + 1)));
            port.gid_table_length = 256;
        })])
    });
    let create_pkey_envs = |pkey_tables: [&[u16]; 2]| {
        [0, 1].map(|host_index| {
            create_env([modify_port(make_infiniband_hca(host_index, 0), |port| {
                port.pkeys = pkey_tables[host_index as usize].into()
            })])
        })
    };
    let create_default_pkey_envs = || create_pkey_envs([&[0xffff]; 2]);
    let reordered_pkey_envs = create_pkey_envs([&[0x7fff, 0x8012], &[0x7fff, 0x8034, 0x8012]]);
    vec![
        create_symmetric_case(
            "stale_settings::address_range_keeps_all_rails",
            four_rail_envs,
            |host| {
                let net = init_plugin(host);
                assert_eq!(list_device_names(&net), ["mlx5_0", "mlx5_1", "mlx5_2", "mlx5_3"]);
                connect_and_transfer_message(&net, 2, host.peer(), host.index() == 0);
                assert_logged(&["connected to", "RDMA, mlx5_2 (GID 3", "to mlx5_2 (GID 3"]);
                assert_eq!(
                    count_log_lines(&["NCCL_IB_ADDR_RANGE=198.18.0.0/24 matches no GID"]),
                    3
                );
            },
        ),
        expect_rdma(
            "address_families_differ",
            mixed_family_envs,
            &[&["outside NCCL_IB_ADDR_FAMILY"]],
        ),
        expect_rdma(
            "roce_version_does_not_route",
            set_variable_on_both_hosts(create_routed_envs(), "NCCL_IB_ROCE_VERSION_NUM", 1),
            &[&["outside NCCL_IB_ROCE_VERSION_NUM"]],
        ),
        expect_rdma(
            "gid_index_does_not_route",
            set_variable_on_both_hosts(create_routed_envs(), "NCCL_IB_GID_INDEX", 0),
            &[&["outside NCCL_IB_GID_INDEX"]],
        ),
        create_stale_gid_failover_case(),
        expect_rdma(
            "gid_limit_keeps_each_family",
            many_ipv4_address_envs,
            &[&["GID 50 fd00:1::1"]],
        ),
        expect_rdma(
            "pkey_index_is_empty",
            set_variable_on_both_hosts(create_default_pkey_envs(), "NCCL_IB_PKEY", 3),
            &[&["NCCL_IB_PKEY=3 matches no P_Key"]],
        ),
        expect_rdma(
            "pkey_value_is_absent",
            set_variable_on_both_hosts(create_default_pkey_envs(), "NCCL_IB_PKEY_VALUE", "0x42"),
            &[&["NCCL_IB_PKEY_VALUE=0x42 matches no P_Key"]],
        ),
        expect_rdma(
            "pkey_index_differs_between_hosts",
            set_variable_on_both_hosts(reordered_pkey_envs, "NCCL_IB_PKEY", 1),
            &[&["outside NCCL_IB_PKEY", "P_Key 2 0x8012"]],
        ),
    ]
}

/// GID 0 is link-local, and does not cross the router on either rail.
fn create_stale_gid_failover_case() -> TestCase {
    let envs = [0, 1].map(|host_index| {
        let rails = (0..4).map(|rail_index| {
            modify_port(make_roce_hca(host_index, rail_index), |port| {
                port.segment = host_index.into()
            })
        });
        create_env(rails).set("NCCL_IB_GID_INDEX", 0)
    });
    create_symmetric_case("stale_settings::failover_under_stale_gid_index", envs, |host| {
        let comm = open_comm(&init_plugin(host), 0, host.peer(), host.index() == 0);
        assert_logged(&["connected to", "RDMA, mlx5_0 (GID 3"]);
        if comm.is_sender {
            host.open_mock_nics().modify_device("mlx5_0", |nic| nic.ports[0].is_active = false);
            wait_until("the failover", || (count_log_lines(&["; migrated to"]) > 0).then_some(()));
            assert_logged(&["; migrated to RDMA", "(GID 3"]);
        }
        comm.transfer_and_verify_message(comm.allocate_region(100_000, 0), 1);
        host.peer().wait_at_barrier("transferred");
    })
}

fn reduce_speed(device: Device) -> Device {
    modify_port(device, |port| port.speed_code = 1)
}

fn create_spare_port_failover_case() -> TestCase {
    let envs = [0, 1].map(|host_index| {
        create_env([
            make_infiniband_hca(host_index, 0),
            make_infiniband_hca(host_index, 1),
            make_roce_hca(host_index, 2),
        ])
    });
    create_symmetric_case("stale_settings::spares_are_the_last_rdma_path", envs, |host| {
        let comm = open_comm(&init_plugin(host), 0, host.peer(), host.index() == 0);
        if comm.is_sender {
            for (failed_device, next_device) in [("mlx5_0", "mlx5_1"), ("mlx5_1", "mlx5_2")] {
                host.open_mock_nics()
                    .modify_device(failed_device, |nic| nic.ports[0].is_active = false);
                let expected_text = format!("; migrated to RDMA, {next_device}");
                wait_until(&expected_text, || {
                    (count_log_lines(&[&expected_text]) > 0).then_some(())
                });
            }
        }
        comm.transfer_and_verify_message(comm.allocate_region(100_000, 0), 1);
        host.peer().wait_at_barrier("transferred");
    })
}

fn list_port_cases() -> Vec<TestCase> {
    let create_roce_majority_env =
        || create_env([reduce_speed(make_infiniband_hca(0, 0)), make_roce_hca(0, 1)]);
    // Only the last of the first host's ports is on the second host's network.
    let ports = (0..34).map(|index| {
        let address = format!("198.18.{}.1", 33 - index);
        let device = Device::new_roce(&format!("vf{index}"), 100 + index, &address);
        modify_port(device, |port| port.network = (33 - index).into())
    });
    let create_two_planes = |host_index| {
        [0, 1].map(|rail_index| reduce_speed(make_infiniband_hca(host_index, rail_index)))
    };
    let mixed_plane_envs = [
        create_env(
            create_two_planes(0).into_iter().chain([make_roce_hca(0, 2), make_roce_hca(0, 3)]),
        ),
        create_env(create_two_planes(1)),
    ];
    vec![
        expect_rdma(
            "main_link_layers_differ",
            [create_roce_majority_env(), create_env([make_infiniband_hca(1, 0)])],
            &[&["connected to", "LID"]],
        ),
        create_spare_port_failover_case(),
        TestCase::new("stale_settings::port_query_fails_once_at_init").with_host(
            create_env([Device {
                transient_faults: vec![TransientFault::new_single(FaultPoint::QueryPort)],
                ..make_roce_hca(0, 0)
            }]),
            |host| assert_eq!(list_device_names(&init_plugin(host)), ["mlx5_0"]),
        ),
        create_symmetric_case(
            "stale_settings::unlisted_ports_share_the_load",
            mixed_plane_envs,
            |host| {
                let net = init_plugin(host);
                for (device, sender_index) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
                    connect_and_transfer_message(
                        &net,
                        device,
                        host.peer(),
                        host.index() == sender_index,
                    );
                }
                for port in ["mlx5_0", "mlx5_1"] {
                    let port_labels = [format!("RDMA, {port} (LID"), format!("to {port} (LID")];
                    assert_eq!(
                        count_log_lines(&["connected to", &port_labels[0], &port_labels[1]]),
                        2
                    );
                }
            },
        ),
        expect_rdma(
            "reachable_port_is_beyond_the_device_limit",
            [create_env(ports), create_env([make_roce_hca(1, 0)])],
            &[&["connected to", "vf33"]],
        ),
    ]
}

fn list_retry_cases() -> Vec<TestCase> {
    let set_large_retry_count =
        |envs| set_variable_on_both_hosts(envs, "NCCL_IB_MQP_RETRY_CNT", 1000);
    let set_long_retry_delay =
        |envs| set_variable_on_both_hosts(envs, "NCCL_IB_MQP_RETRY_SLEEP_MSEC", 60_000);
    let require_rdma = |envs| set_variable_on_both_hosts(envs, "NCCL_RUSTNET_REQUIRE_RDMA", 1);
    let create_two_rail_envs = || create_isolated_envs(make_roce_hca, 2, true);
    let create_unresolved_envs = || {
        [0, 1].map(|host_index| {
            create_env([modify_port(make_roce_hca(host_index, 0), |port| {
                port.resolves_routes = true;
                port.unreachable_ips = vec![[198, 18, 0, 2 - host_index].into()];
            })])
        })
    };
    let expect_fast_connect = |name: &str, envs, receiver_device: i32, transport: &'static str| {
        create_symmetric_case(&format!("stale_settings::{name}"), envs, move |host| {
            let (net, start_time) = (init_plugin(host), Instant::now());
            connect_and_transfer_message(
                &net,
                [0, receiver_device][host.index()],
                host.peer(),
                host.index() == 0,
            );
            assert!(start_time.elapsed() < Duration::from_secs(10), "{:?}", start_time.elapsed());
            assert_logged(&["connected to", transport]);
        })
    };
    vec![
        expect_fast_connect(
            "retry_count_before_other_nic",
            set_large_retry_count(create_two_rail_envs()),
            1,
            "RDMA",
        ),
        expect_fast_connect(
            "retry_delay_before_other_nic",
            set_long_retry_delay(create_two_rail_envs()),
            1,
            "RDMA",
        ),
        expect_fast_connect(
            "default_retries_without_tcp",
            require_rdma(create_two_rail_envs()),
            1,
            "RDMA",
        ),
        expect_fast_connect(
            "retry_count_before_tcp",
            set_large_retry_count(create_unresolved_envs()),
            0,
            "TCP",
        ),
        create_tcp_failure_failover_case(),
        create_symmetric_case(
            "stale_settings::last_path_gets_all_retries",
            require_rdma(create_unresolved_envs()),
            |host| {
                let (net, mock_nics) = (init_plugin(host), host.open_mock_nics());
                host.peer().wait_at_barrier("started");
                let resolver_thread = thread::spawn(move || {
                    thread::sleep(Duration::from_secs(3));
                    mock_nics.modify_device("mlx5_0", |nic| nic.ports[0].unreachable_ips.clear());
                });
                connect_and_transfer_message(&net, 0, host.peer(), host.index() == 0);
                resolver_thread.join().unwrap();
            },
        ),
    ]
}

/// The receiver's port is down for a second, during which the sender cannot open a socket.
fn create_tcp_failure_failover_case() -> TestCase {
    let envs = [0, 1].map(|host_index| {
        create_env([make_roce_hca(host_index, 0)]).set("NCCL_SOCKET_RETRY_SLEEP_MSEC", 30_000)
    });
    create_symmetric_case("stale_settings::socket_retries_do_not_delay_failover", envs, |host| {
        let comm = open_comm(&init_plugin(host), 0, host.peer(), host.index() == 0);
        let region = comm.allocate_region(100_000, 0);
        comm.transfer_and_verify_message(region, 1);
        let original_limit = getrlimit(Resource::Nofile);
        if comm.is_sender {
            // The lowest free descriptor is above stdin, stdout and stderr.
            setrlimit(Resource::Nofile, Rlimit { current: Some(3), ..original_limit }).unwrap();
        }
        host.peer().wait_at_barrier("limited");
        if !comm.is_sender {
            host.open_mock_nics().modify_device("mlx5_0", |nic| nic.ports[0].is_active = false);
            thread::sleep(Duration::from_secs(1));
            host.open_mock_nics().modify_device("mlx5_0", |nic| nic.ports[0].is_active = true);
        }
        host.peer().wait_at_barrier("restored");
        setrlimit(Resource::Nofile, original_limit).unwrap();
        let start_time = Instant::now();
        comm.transfer_and_verify_message(region, 2);
        assert!(start_time.elapsed() < Duration::from_secs(10), "{:?}", start_time.elapsed());
        host.peer().wait_at_barrier("transferred");
    })
}

/// Connects, applies `inject_fault` to mlx5_0 on both hosts, and expects failover to TCP with no
/// failback for two failback intervals.
fn expect_tcp_failover(
    name: &str,
    envs: [Env; 2],
    inject_fault: fn(&mut mock_verbs::Port),
) -> TestCase {
    create_symmetric_case(&format!("stale_settings::{name}"), envs, move |host| {
        let comm = open_comm(&init_plugin(host), 0, host.peer(), host.index() == 0);
        let region = comm.allocate_region(100_000, 0);
        comm.transfer_and_verify_message(region, 1);
        host.peer().wait_at_barrier("connected");
        host.open_mock_nics().modify_device("mlx5_0", |nic| inject_fault(&mut nic.ports[0]));
        host.peer().wait_at_barrier("failed");
        for seed in 2..8 {
            comm.transfer_and_verify_message(region, seed);
            thread::sleep(Duration::from_millis(500));
        }
        assert_eq!(count_log_lines(&["; migrated to TCP"]), usize::from(comm.is_sender));
        for excluded_path in ["mlx5_1", "mlx5_0 (GID 0", "mlx5_0 (GID 1", "mlx5_0 (GID 6"] {
            assert_eq!(count_log_lines(&[&format!("RDMA, {excluded_path}")]), 0, "{excluded_path}");
        }
        host.peer().wait_at_barrier("checked");
    })
}

fn list_exclusion_cases() -> Vec<TestCase> {
    let two_network_envs = [0, 1].map(|host_index| {
        let storage_gid = Gid::new_v2(&format!("198.19.0.{}", host_index + 1));
        create_env([modify_port(make_roce_hca(host_index, 0), |port| {
            _ = port.gids.insert(6, storage_gid)
        })])
        .set("NCCL_IB_ADDR_RANGE", "198.18.0.0/24")
    });
    let excluded_spare_envs = [0, 1].map(|host_index| {
        create_env([make_roce_hca(host_index, 0), reduce_speed(make_infiniband_hca(host_index, 1))])
            .set("NCCL_IB_HCA", "^mlx5_1")
    });
    vec![
        expect_tcp_failover("failover_stays_in_address_range", two_network_envs, |port| {
            port.gids.retain(|index, _| ![2, 3].contains(index))
        }),
        expect_tcp_failover("failover_skips_excluded_nic", excluded_spare_envs, |port| {
            port.is_active = false
        }),
    ]
}

/// Connects and applies each of `device_changes` to the sender's NIC. Expects failover to TCP after
/// the first, and failback to RDMA with no further event.
fn expect_failback(name: &str, device_changes: &'static [fn(&mut Device)]) -> TestCase {
    let envs = [0, 1].map(|host_index| create_env([make_roce_hca(host_index, 0)]));
    create_symmetric_case(&format!("stale_settings::{name}"), envs, move |host| {
        let comm = open_comm(&init_plugin(host), 0, host.peer(), host.index() == 0);
        let region = comm.allocate_region(100_000, 0);
        comm.transfer_and_verify_message(region, 1);
        host.peer().wait_at_barrier("connected");
        if comm.is_sender {
            for modify_device in device_changes {
                host.open_mock_nics().modify_device("mlx5_0", modify_device);
                wait_until("the failover", || {
                    (count_log_lines(&["migrated to TCP"]) > 0).then_some(())
                });
            }
            wait_until("the failback", || (count_log_lines(&["failback, "]) > 0).then_some(()));
        }
        comm.transfer_and_verify_message(region, 2);
        host.peer().wait_at_barrier("transferred");
    })
}

fn list_recovery_cases() -> [TestCase; 2] {
    [
        expect_failback(
            "port_recovers_without_an_event",
            &[
                |nic| (nic.ports[0].is_active, nic.ports[0].raises_active_event) = (false, false),
                |nic| nic.ports[0].is_active = true,
            ],
        ),
        expect_failback(
            "port_query_fails_once",
            &[|nic| {
                nic.transient_faults = vec![TransientFault::new_single(FaultPoint::QueryPort)];
                // The new GID raises an event, which makes the plugin query the port.
                nic.ports[0].gids.insert(9, Gid::new_v2("fd00:1::1"));
            }],
        ),
    ]
}

/// The transition to RTR times out for the address that `NCCL_IB_ADDR_RANGE` selects, so the
/// connection takes another. `check_connection` then runs on both hosts, and is told which one
/// sends.
fn create_rtr_timeout_case(name: &str, check_connection: fn(&Host, bool)) -> TestCase {
    let envs = [0, 1].map(|host_index| {
        create_env([modify_port(make_roce_hca(host_index, 0), |port| {
            port.gids.insert(6, Gid::new_v2(&format!("198.19.0.{}", host_index + 1)));
            port.resolves_routes = true;
            port.unreachable_ips = vec![[198, 18, 0, 2 - host_index].into()];
        })])
        .set("NCCL_IB_ADDR_RANGE", "198.18.0.0/24")
        .set("NCCL_RUSTNET_DEGRADED_LIMIT", 1)
    });
    create_symmetric_case(&format!("stale_settings::{name}"), envs, move |host| {
        let comm = open_comm(&init_plugin(host), 0, host.peer(), host.index() == 0);
        assert_logged(&["connected to", "RDMA, mlx5_0 (GID 6"]);
        host.peer().wait_at_barrier("connected");
        check_connection(host, comm.is_sender);
        comm.transfer_and_verify_message(comm.allocate_region(100_000, 0), 1);
        assert_eq!(count_log_lines(&["not what NCCL chose"]), 0);
        host.peer().wait_at_barrier("transferred");
    })
}

fn list_rtr_timeout_cases() -> [TestCase; 2] {
    [
        create_rtr_timeout_case("transient_rtr_timeout_fails_back", |host, is_sender| {
            host.open_mock_nics()
                .modify_device("mlx5_0", |nic| nic.ports[0].unreachable_ips.clear());
            if is_sender {
                let substrings = ["failback, ", "migrated to RDMA, mlx5_0 (GID 3"];
                wait_until("the failback", || (count_log_lines(&substrings) > 0).then_some(()));
            }
        }),
        create_rtr_timeout_case("persistent_rtr_timeout_does_not_degrade", |_, _| {
            // Longer than the degraded limit, and than the delay before the first retest.
            thread::sleep(Duration::from_secs(4));
            assert_eq!(count_log_lines(&["migrated to"]), 0);
        }),
    ]
}
