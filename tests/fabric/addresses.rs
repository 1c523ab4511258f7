//! GID selection. A router separates the two hosts, so only routable RoCE v2 GIDs work.

use mock_verbs::{Device, Gid, Port};
use rustnet_test::{Env, TestCase};

use crate::pair::*;

/// Creates an HCA on which each address has a v1 GID at the given index and a v2 GID at the next.
/// `#` in an address is replaced by `host_index + 1`.
fn create_hca(host_index: u8, addresses: &[(u8, &str)]) -> Device {
    modify_port(make_roce_hca(host_index, 0), |port| {
        let gids = addresses.iter().flat_map(|(gid_index, address)| {
            let address = address.replace('#', &(host_index + 1).to_string());
            [(*gid_index, Gid::new_v1(&address)), (gid_index + 1, Gid::new_v2(&address))]
        });
        (port.gids, port.gid_table_length, port.segment) = (gids.collect(), 256, host_index.into());
    })
}

fn create_envs(gid_tables: [&[(u8, &str)]; 2]) -> [Env; 2] {
    [0, 1]
        .map(|host_index| create_env([create_hca(host_index, gid_tables[usize::from(host_index)])]))
}

/// Expects each host to use its element of `gid_indices`, with no failed completion.
fn expect_gid_indices(
    name: &str,
    envs: [Env; 2],
    gid_indices: [u8; 2],
    expected_logs: ExpectedLogs,
) -> TestCase {
    create_symmetric_case(&format!("addresses::{name}"), envs, move |host| {
        let comm = open_comm(&init_plugin(host), 0, host.peer(), host.index() == 0);
        comm.transfer_and_verify_message(comm.allocate_region(100_000, 0), 1);
        let report = host.open_mock_nics().collect_report();
        assert_eq!(report.queue_pairs[0].attributes.gid_index, gid_indices[host.index()]);
        assert!(report.devices.values().all(|nic| nic.failed_completion_count == 0));
        assert_logged(&["connected to", &format!("GID {} ", gid_indices[host.index()])]);
        expected_logs.iter().for_each(|substrings| assert_logged(substrings));
        host.peer().wait_at_barrier("checked");
    })
}

/// Connects within `NCCL_IB_ADDR_RANGE`, applies `inject_fault` to that network, and connects
/// again. The second network works, and must stay unused.
fn create_reconnect_case(name: &str, inject_fault: fn(&mut Port)) -> TestCase {
    let envs = create_envs([&[(2, "198.18.0.#"), (6, "198.19.0.#")]; 2]);
    let envs = envs.map(|env| env.set("NCCL_IB_ADDR_RANGE", "198.18.0.0/24"));
    create_symmetric_case(&format!("addresses::{name}"), envs, move |host| {
        let net = init_plugin(host);
        connect_and_transfer_message(&net, 0, host.peer(), host.index() == 0);
        assert_logged(&["connected to", "RDMA, mlx5_0 (GID 3"]);
        host.open_mock_nics().modify_device("mlx5_0", |nic| inject_fault(&mut nic.ports[0]));
        host.peer().wait_at_barrier("failed");
        connect_and_transfer_message(&net, 0, host.peer(), host.index() == 0);
        assert_eq!(count_log_lines(&["RDMA, mlx5_0 (GID 7"]), 0);
        assert_logged(&["connected to", "over TCP"]);
    })
}

pub fn list_cases() -> Vec<TestCase> {
    const LINK_LOCAL: (u8, &str) = (0, "fe80::#");
    let create_identical_envs = |addresses| create_envs([addresses; 2]);
    let create_pod_envs = || {
        create_envs([&[(4, "fe80::#"), (6, "198.18.0.12")], &[(8, "fe80::#"), (10, "198.18.0.13")]])
    };
    let force_gid_index =
        |envs: [Env; 2], gid_index| envs.map(|env| env.set("NCCL_IB_GID_INDEX", gid_index));
    let dual_stack_gids = &[LINK_LOCAL, (2, "198.18.0.#"), (4, "fd00:1::#")];
    let two_network_gids = &[LINK_LOCAL, (2, "198.19.0.1"), (4, "198.18.0.1")];
    let e810_envs = [0, 1].map(|host_index| {
        let nic = modify_port(make_roce_hca(host_index, 0), |port| port.lid = 1);
        create_env([Device {
            name: "rocep1s0f0".into(),
            vendor_id: 0x8086,
            max_inline_bytes: [101, 0][host_index as usize],
            ..nic
        }])
    });
    let link_local_envs = [0, 1].map(|host_index| {
        create_env([modify_port(create_hca(host_index, &[LINK_LOCAL]), |port| port.segment = 0)])
    });
    let roce_v1_envs = [0, 1].map(|host_index| {
        create_env([modify_port(make_roce_hca(host_index, 0), |port| {
            port.gids.retain(|_, gid| host_index == 0 || !gid.is_v2)
        })])
    });
    let virtual_functions = (0..8).map(|rail_index| {
        modify_port(make_roce_hca(0, rail_index), |port| port.gids.retain(|_, _| rail_index == 5))
    });
    vec![
        expect_gid_indices(
            "routable_v2_gid_is_preferred",
            create_identical_envs(&[LINK_LOCAL, (2, "198.18.#.1")]),
            [3, 3],
            &[],
        ),
        expect_gid_indices(
            "private_addresses_are_routable",
            create_identical_envs(&[LINK_LOCAL, (2, "10.#.0.1")]),
            [3, 3],
            &[],
        ),
        expect_gid_indices("pods_use_different_gid_indices", create_pod_envs(), [7, 11], &[]),
        expect_gid_indices(
            "last_gid_table_entry_is_used",
            create_identical_envs(&[LINK_LOCAL, (254, "198.18.0.#")]),
            [255, 255],
            &[],
        ),
        expect_gid_indices(
            "empty_gid_index_warns_and_is_ignored",
            force_gid_index(create_pod_envs(), 3),
            [7, 11],
            &[&["NCCL_IB_GID_INDEX=3 is an empty GID table entry", "198.18.0.1"]],
        ),
        expect_gid_indices(
            "ipv6_only_port_connects",
            create_identical_envs(&[LINK_LOCAL, (2, "fd00:1::#")]),
            [3, 3],
            &[],
        ),
        expect_gid_indices(
            "ipv4_is_preferred_over_ipv6",
            create_identical_envs(&[LINK_LOCAL, (2, "fd00:1::#"), (4, "198.18.0.#")]),
            [5, 5],
            &[],
        ),
        expect_gid_indices(
            "common_address_family_is_selected",
            create_envs([dual_stack_gids, &[LINK_LOCAL, (2, "fd00:1::#")]]),
            [5, 3],
            &[],
        ),
        expect_gid_indices(
            "link_local_ipv4_ranks_last",
            create_identical_envs(&[(0, "169.254.0.#"), (2, "fd00:1::#")]),
            [3, 3],
            &[],
        ),
        expect_gid_indices(
            "peer_subnet_is_preferred",
            create_envs([two_network_gids, &[LINK_LOCAL, (2, "198.18.0.2")]]),
            [5, 3],
            &[],
        ),
        expect_gid_indices("link_local_gid_is_fallback", link_local_envs, [1, 1], &[]),
        expect_gid_indices("v1_only_peer_uses_roce_v1", roce_v1_envs, [2, 2], &[]),
        expect_gid_indices("non_mellanox_hca_connects", e810_envs, [3, 3], &[&["rocep1s0f0"]]),
        expect_connection(
            "addresses::disjoint_address_families_fall_back_to_tcp",
            create_envs([&[(0, "198.18.0.#")], &[(0, "fd00:1::#")]]),
            [0, 0],
            &[&["goes over TCP", "198.18.0.1", "fd00:1::2"]],
        ),
        TestCase::new("addresses::vfs_without_gids_are_excluded").with_host(
            create_env(virtual_functions),
            |host| {
                assert_eq!(list_device_names(&init_plugin(host)), ["mlx5_5_rn"]);
                assert_eq!(count_log_lines(&["not using", "no GID in this network namespace"]), 7);
            },
        ),
        create_reconnect_case("address_range_is_enforced_after_its_gids_are_removed", |port| {
            port.gids.retain(|index, _| *index >= 6)
        }),
        create_reconnect_case("address_range_is_enforced_while_its_network_is_down", |port| {
            port.resolves_routes = true;
            port.unreachable_ips = vec![[198, 18, 0, 1].into(), [198, 18, 0, 2].into()];
        }),
    ]
}
