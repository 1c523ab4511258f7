//! NICs that cannot reach each other, and MTUs that differ.

use std::time::Duration;

use mock_verbs::{Device, Gid, Port};
use rustnet_test::{Env, TestCase, TestComm, poll_with_timeout, wait_until};

use crate::pair::*;

pub fn list_cases() -> Vec<TestCase> {
    [
        list_isolation_cases(),
        list_partition_cases(),
        list_mtu_cases(),
        vec![
            create_ring_case(),
            create_same_host_case(),
            create_loss_case(),
            create_lost_probe_case(),
        ],
        list_connect_outage_cases(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

/// Returns two hosts with `rail_count` ports each. Only ports with the same index are connected.
pub fn create_isolated_envs(
    create_hca: fn(u8, u8) -> Device,
    rail_count: u8,
    resolves_routes: bool,
) -> [Env; 2] {
    let create_port = |host_index, rail_index| {
        modify_port(create_hca(host_index, rail_index), |port| {
            (port.network, port.resolves_routes) = (rail_index.into(), resolves_routes)
        })
    };
    [0, 1].map(|host_index| {
        create_env((0..rail_count).map(|rail_index| create_port(host_index, rail_index)))
    })
}

fn list_isolation_cases() -> Vec<TestCase> {
    const ALTERNATE_NIC_LOGS: ExpectedLogs = &[
        &["connected to", "RDMA, mlx5_1 (", "to mlx5_1 ("],
        &["not what NCCL chose", "mlx5_0 (", "NCCL_CROSS_NIC=0"],
    ];
    let use_default_retries = |env: Env| env.unset("NCCL_IB_TIMEOUT").unset("NCCL_IB_RETRY_CNT");
    let create_disconnected_envs = || {
        [0, 1].map(|host_index| {
            create_env([modify_port(make_roce_hca(host_index, host_index), |port| {
                port.network = host_index.into()
            })])
        })
    };
    let rdma_required_envs = create_disconnected_envs()
        .map(|env| env.set("NCCL_RUSTNET_REQUIRE_RDMA", 1).set("NCCL_RUSTNET_PEER_TIMEOUT", 3));
    let rail_warning_envs = [0, 1].map(|host_index| {
        create_env([make_roce_hca(host_index, 0), make_roce_hca(host_index, 1)])
            .set("NCCL_IB_WARN_RAIL_LOCAL", 1)
    });
    let unrouted_envs = [0, 1].map(|host_index| {
        let peer_address = [198, 18, 1 - host_index, 2 - host_index].into();
        create_env([modify_port(make_roce_hca(host_index, host_index), |port| {
            port.unreachable_ips = vec![peer_address]
        })])
    });
    vec![
        expect_connection(
            "rails::packet_loss_selects_another_port",
            create_isolated_envs(make_roce_hca, 2, false).map(use_default_retries),
            [0, 1],
            ALTERNATE_NIC_LOGS,
        ),
        expect_connection(
            "rails::missing_route_selects_another_port",
            create_isolated_envs(make_roce_hca, 2, true),
            [0, 1],
            ALTERNATE_NIC_LOGS,
        ),
        expect_connection(
            "rails::isolated_infiniband_planes_select_another_port",
            create_isolated_envs(make_infiniband_hca, 16, false),
            [0, 1],
            ALTERNATE_NIC_LOGS,
        ),
        create_symmetric_case(
            "rails::unreachable_pair_is_probed_once",
            create_isolated_envs(make_roce_hca, 2, false),
            |host| {
                let (net, is_sender) = (init_plugin(host), host.index() == 0);
                let connect_and_count_failures = || {
                    connect_and_transfer_message(&net, host.index() as i32, host.peer(), is_sender);
                    host.open_mock_nics().collect_report().devices["mlx5_0"].failed_completion_count
                };
                let initial_failure_count = connect_and_count_failures();
                assert_eq!(
                    (
                        initial_failure_count > 0,
                        connect_and_count_failures(),
                        connect_and_count_failures()
                    ),
                    (is_sender, initial_failure_count, initial_failure_count)
                );
                assert_eq!(count_log_lines(&["not what NCCL chose"]), 1);
            },
        ),
        expect_connection(
            "rails::no_reachable_pair_falls_back_to_tcp",
            create_disconnected_envs(),
            [0, 0],
            &[&["goes over TCP", "198.18.0.1", "198.18.1.2"]],
        ),
        create_symmetric_case(
            "rails::cross_rail_connection_warns_if_enabled",
            rail_warning_envs,
            |host| {
                let (net, is_sender) = (init_plugin(host), host.index() == 0);
                for device in [0, host.index()] {
                    connect_and_transfer_message(&net, device as i32, host.peer(), is_sender);
                }
                assert_eq!(count_log_lines(&["crosses rails"]), usize::from(is_sender));
                assert_eq!(count_log_lines(&["[0] with NICs [1]"]), usize::from(is_sender));
            },
        ),
        create_symmetric_case(
            "rails::no_path_is_reported_on_both_sides",
            rdma_required_envs,
            |host| {
                let error =
                    expect_connect_error(&init_plugin(host), 0, host.peer(), host.index() == 0);
                assert_contains(
                    &error.reason,
                    &[
                        "198.18.0.1",
                        "198.18.1.2",
                        "NCCL_CROSS_NIC=0",
                        "REQUIRE_RDMA",
                        "PEER_TIMEOUT",
                    ],
                );
                host.peer().wait_at_barrier("refused");
            },
        ),
        expect_connection(
            "rails::one_link_with_two_subnets_uses_link_local_gid",
            unrouted_envs,
            [0, 0],
            &[&["connected to", "GID 1 fe80::"]],
        ),
    ]
}

/// Link n connects port 0 of host n to port 1 of the next host, and NCCL requests port 0 on both.
fn create_ring_case() -> TestCase {
    let add_host = |case: TestCase, host_index: u8| {
        let create_port = |port_index: u8, link_index: u8| {
            let address = format!("198.18.0.{}", 4 * link_index + port_index + 1);
            let device = Device::new_roce(
                &format!("mlx5_{port_index}"),
                16 * host_index + port_index,
                &address,
            );
            modify_port(device, |port| {
                (port.network, port.resolves_routes) = (link_index.into(), true)
            })
        };
        case.with_host(
            create_env([create_port(0, host_index), create_port(1, (host_index + 2) % 3)]),
            |host| {
                let net = init_plugin(host);
                for (sender_index, receiver_index) in
                    [(0, 1), (1, 2), (2, 0), (1, 0), (2, 1), (0, 2)]
                {
                    if [sender_index, receiver_index].contains(&host.index()) {
                        connect_and_transfer_message(
                            &net,
                            0,
                            host.get_peer(sender_index + receiver_index - host.index()),
                            sender_index == host.index(),
                        );
                    }
                }
                assert_eq!(count_log_lines(&["connected to", "over RDMA"]), 4);
            },
        )
    };
    (0..3).fold(TestCase::new("rails::switchless_ring_selects_connected_port"), add_host)
}

fn create_same_host_case() -> TestCase {
    let create_port = |port_index: u8, local_address: &str, peer_address: &str| {
        modify_port(make_roce_hca(0, port_index), |port| {
            (port.gids, port.unreachable_ips) =
                ([(0, Gid::new_v2(local_address))].into(), vec![peer_address.parse().unwrap()]);
        })
    };
    let env = create_env([
        create_port(0, "2001:db8::20", "2001:db8::22"),
        create_port(1, "2001:db8::22", "2001:db8::20"),
    ]);
    TestCase::new("rails::unreachable_local_nics_warn_once").with_host(env, |host| {
        let net = init_plugin(host);
        for _ in 0..3 {
            let (sender, receiver) = TestComm::connect_pair(&net, 0, 1);
            [sender, receiver].into_iter().for_each(TestComm::close_comm);
        }
        assert_eq!(count_log_lines(&["connected to", "RDMA, mlx5_1", "to mlx5_1"]), 6);
        // A debug event has the status too, and only the warning has the advice.
        let status_text = "status=IBV_WC_RETRY_EXC_ERR(12)";
        assert_eq!(
            count_log_lines(&[status_text, "2001:db8::20", "2001:db8::22", "doctor --peer"]),
            1
        );
        assert_eq!(count_log_lines(&["status=IBV_WC_WR_FLUSH_ERR(5)"]), 0);
    })
}

/// The NIC retransmits a lost packet after 8.6 s, as a ConnectX may at NCCL's default timeout.
fn create_lost_probe_case() -> TestCase {
    let envs = [0, 1].map(|host_index| {
        let nic = modify_port(make_infiniband_hca(host_index, 0), |port| {
            port.loss_percent = [100, 0][host_index as usize]
        });
        create_env([nic]).set("NCCL_IB_TIMEOUT", 21)
    });
    create_symmetric_case("rails::one_lost_probe_is_tolerated", envs, |host| {
        let net = init_plugin(host);
        let comm = if host.index() == 0 {
            let mut handle = host.peer().receive_value();
            let mut try_connect = || net.connect(0, &mut handle).unwrap();
            wait_until("the loss", || {
                assert!(try_connect().is_none());
                (host.open_mock_nics().collect_report().devices["mlx5_0"].retry_count > 0)
                    .then_some(())
            });
            host.open_mock_nics().modify_device("mlx5_0", |nic| nic.ports[0].loss_percent = 0);
            TestComm::new(&net, wait_until("connect", try_connect), true)
        } else {
            TestComm::accept_from_peer(&net, 0, host.peer())
        };
        assert_logged(&["connected to", "over RDMA"]);
        host.peer().wait_at_barrier("connected");
        comm.close_comm();
    })
}

fn list_connect_outage_cases() -> Vec<TestCase> {
    let set_loss: SetFault = |port, is_faulty| port.loss_percent = 100 * u8::from(is_faulty);
    let set_port_down: SetFault = |port, is_faulty| port.is_active = !is_faulty;
    vec![
        create_connect_outage_case("packet_loss", 0, set_loss, "IBV_WC_RETRY_EXC_ERR"),
        create_connect_outage_case("sender_port_down", 0, set_port_down, "IBV_PORT_DOWN"),
        create_connect_outage_case("receiver_port_down", 1, set_port_down, "IBV_PORT_DOWN"),
    ]
}

/// Injects a fault into a port, or clears it.
type SetFault = fn(&mut Port, bool);

/// The only port of `faulty_host_index` has a fault from before the connect until after the NIC's
/// retry budget of 1 s.
fn create_connect_outage_case(
    fault_name: &str,
    faulty_host_index: usize,
    set_fault: SetFault,
    expected_reason: &'static str,
) -> TestCase {
    const OUTAGE_DURATION: Duration = Duration::from_millis(1500);
    let envs = [0, 1].map(|host_index| {
        create_env([make_infiniband_hca(host_index, 0)]).set("NCCL_RUSTNET_REQUIRE_RDMA", 1)
    });
    let name = format!("rails::connect_without_tcp_survives_{fault_name}");
    create_symmetric_case(&name, envs, move |host| {
        let net = init_plugin(host);
        host.peer().wait_at_barrier("initialized");
        let set_port_fault = |is_faulty| {
            mock_verbs::Host::open_file(
                &host.scratch_dir().join(format!("host{faulty_host_index}.json")),
            )
            .modify_device("mlx5_0", |nic| set_fault(&mut nic.ports[0], is_faulty));
        };
        let comm = if host.index() == 0 {
            let mut handle = host.peer().receive_value();
            set_port_fault(true);
            let mut try_connect = || net.connect(0, &mut handle).unwrap();
            wait_until("the warning", || {
                assert!(try_connect().is_none());
                (count_log_lines(&["passed its probe yet", "240s"]) > 0).then_some(())
            });
            assert_eq!(poll_with_timeout(OUTAGE_DURATION, &mut try_connect), None);
            assert_logged(&[expected_reason]);
            set_port_fault(false);
            TestComm::new(&net, wait_until("connect", try_connect), true)
        } else {
            TestComm::accept_from_peer(&net, 0, host.peer())
        };
        assert_logged(&["connected to", "over RDMA"]);
        comm.transfer_and_verify_message(comm.allocate_region(64 << 10, 0), 0);
        host.peer().wait_at_barrier("transferred");
        comm.close_comm();
    })
}

fn create_loss_case() -> TestCase {
    let enable_loss = |port: &mut Port| (port.loss_percent, port.loss_after_bytes) = (20, 2 << 20);
    let envs = [0, 1].map(|host_index| {
        create_env([modify_port(make_roce_hca(host_index, 0), enable_loss)])
            .set("NCCL_IB_TIMEOUT", 1)
            .set("NCCL_IB_RETRY_CNT", 0)
    });
    create_symmetric_case(
        "rails::loss_after_traffic_is_reported_as_path_failure",
        envs,
        expect_failover_on_loss(|| {}),
    )
}

/// Transfers verified data, calls `begin_loss` partway, and expects the sender to log a failover.
pub fn expect_failover_on_loss(begin_loss: fn()) -> impl Fn(&rustnet_test::Host) + Clone {
    move |host| {
        let comm = open_comm(&init_plugin(host), 0, host.peer(), host.index() == 0);
        let region = comm.allocate_region(64 << 10, 0);
        for seed in 0..100 {
            if seed == 10 && comm.is_sender {
                begin_loss();
            }
            comm.transfer_and_verify_message(region, seed);
        }
        if comm.is_sender {
            assert_logged(&["connected to", "over RDMA"]);
            let poll_failure_log = || {
                (count_log_lines(&["failover ", "mlx5_0"]) + count_log_lines(&["failover ", "rxe"])
                    > 0)
                .then_some(())
            };
            poll_with_timeout(Duration::from_secs(5), poll_failure_log)
                .expect("the sender must log the path failure");
        }
        host.peer().wait_at_barrier("transferred");
    }
}

fn list_partition_cases() -> Vec<TestCase> {
    let create_pkey_envs = |pkey_tables: [&[u16]; 2]| {
        [0, 1].map(|host_index| {
            create_env([modify_port(make_infiniband_hca(host_index, 0), |port| {
                port.pkeys = pkey_tables[host_index as usize].into()
            })])
        })
    };
    let reordered_pkey_envs = create_pkey_envs([&[0x7fff, 0x8012], &[0x7fff, 0, 0x8012]]);
    let forced_pkey_index_envs = reordered_pkey_envs.clone().map(|env| env.set("NCCL_IB_PKEY", 1));
    vec![
        expect_connection(
            "rails::partitions_are_matched_by_value",
            reordered_pkey_envs,
            [0, 0],
            &[&["connected to", "P_Key 1 0x8012", "P_Key 2 0x8012"]],
        ),
        expect_connection(
            "rails::limited_member_connects_to_full_member",
            create_pkey_envs([&[0x7fff, 0x12], &[0x7fff, 0x8012]]),
            [0, 0],
            &[&["connected to", "0x0012", "0x8012"]],
        ),
        expect_connection(
            "rails::limited_members_fall_back_to_tcp",
            create_pkey_envs([&[0x7fff], &[0x7fff]]),
            [0, 0],
            &[&["goes over TCP", "partition with a full member"]],
        ),
        create_symmetric_case(
            "rails::empty_pkey_index_is_reported",
            forced_pkey_index_envs,
            |host| {
                connect_and_transfer_message(&init_plugin(host), 0, host.peer(), host.index() == 0);
                assert_logged(&["connected to", "over RDMA"]);
                if host.index() == 1 {
                    assert_logged(&["NCCL_IB_PKEY=1 matches no P_Key", "P_Key 2 0x8012"]);
                }
            },
        ),
    ]
}

fn list_mtu_cases() -> Vec<TestCase> {
    let different_mtu_envs = [0, 1, 2].map(|host_index| {
        create_env([modify_port(make_roce_hca(host_index, 0), |port| {
            port.mtu = [4096, 1024, 4096][host_index as usize]
        })])
    });
    let small_switch_mtu_envs = [0, 1].map(|host_index| {
        create_env([modify_port(make_roce_hca(host_index, 0), |port| port.wire_mtu = Some(1024))])
    });
    let add_host = |case: TestCase, env| {
        case.with_host(env, |host| {
            let net = init_plugin(host);
            if host.index() > 0 {
                return connect_and_transfer_message(&net, 0, host.get_peer(0), false);
            }
            for (peer_index, mtu) in [(1, 1024), (2, 4096)] {
                let comm = TestComm::connect_to_peer(&net, 0, host.get_peer(peer_index));
                assert_eq!(
                    host.open_mock_nics().collect_report().queue_pairs[0].attributes.mtu,
                    mtu
                );
                comm.transfer_and_verify_message(comm.allocate_region(100_000, 0), 1);
                host.get_peer(peer_index).wait_at_barrier("transferred");
                comm.close_comm();
            }
            assert_eq!(count_log_lines(&["MTU"]), 1);
            assert_logged(&["has MTU 4096", "has 1024"]);
        })
    };
    vec![
        different_mtu_envs
            .into_iter()
            .fold(TestCase::new("rails::each_connection_uses_smaller_mtu"), add_host),
        create_symmetric_case(
            "rails::small_switch_mtu_reduces_path_mtu",
            small_switch_mtu_envs,
            |host| {
                connect_and_transfer_message(&init_plugin(host), 0, host.peer(), host.index() == 0);
                assert_logged(&["connected to", "over RDMA"]);
                if host.index() == 0 {
                    assert_logged(&["MTU 4096", "1024 bytes"]);
                }
            },
        ),
    ]
}
