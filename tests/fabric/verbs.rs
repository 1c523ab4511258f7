//! The same faults on Soft-RoCE. Cases change the network, so they run only in `ci/guest`.

use rustnet_test::{Env, Host, TestCase, is_guest};

use crate::namespaces::run_shell;
use crate::pair::*;
use crate::{doctor, limits, rails};

/// Returns an environment that selects the HCAs in `hca_names`. Soft-RoCE retries indefinitely at
/// the default retry count of 7.
fn create_rxe_env(hca_names: &str) -> Env {
    let env = Env::default()
        .with_system_library("libibverbs.so.1")
        .set("NCCL_IB_HCA", format!("={hca_names}"));
    env.set("NCCL_IB_TIMEOUT", 16).set("NCCL_IB_RETRY_CNT", 4).set("NCCL_IB_MQP_RETRY_CNT", 0)
}

/// Creates a case on a new rail, `rxe_a<rail_index>` to `rxe_b<rail_index>`, configured by the
/// `ip` batch in `commands`.
fn create_rail_case(
    name: &str,
    rail_index: u8,
    commands: &'static str,
    body: impl Fn(&Host) + Clone + Send + 'static,
) -> TestCase {
    create_symmetric_case(
        name,
        ["a", "b"].map(|side| create_rxe_env(&format!("rxe_{side}{rail_index}"))),
        move |host| {
            if host.index() == 0 {
                let (link_a, link_b) = (format!("a{rail_index}"), format!("b{rail_index}"));
                let commands = commands.replace("; ", "\n");
                run_shell(&format!(
                "echo 'link add {link_a} mtu 4200 type veth peer name {link_b} mtu 4200
                       link set {link_a} up\nlink set {link_b} up\n{commands}' | ip -batch -
                 printf 'link add rxe_%s type rxe netdev %s\n' {link_a} {link_a} {link_b} {link_b} | rdma -b -"
            ));
            }
            host.peer().wait_at_barrier("rail created");
            body(host);
        },
    )
}

fn expect_sender_logs(expected_logs: ExpectedLogs) -> impl Fn(&Host) + Clone {
    move |host| {
        connect_and_transfer_message(&init_plugin(host), 0, host.peer(), host.index() == 0);
        expected_logs
            .iter()
            .filter(|_| host.index() == 0)
            .for_each(|substrings| assert_logged(substrings));
    }
}

pub fn list_cases() -> Vec<TestCase> {
    let create_two_rail_envs =
        || [create_rxe_env("rxe_a0,rxe_a1"), create_rxe_env("rxe_b0,rxe_b1")];
    let start_packet_loss = || run_shell("tc qdisc add dev a5 root netem loss 100%");
    let cases = [
        expect_connection(
            "verbs::isolated_rails_use_another_port",
            create_two_rail_envs(),
            [0, 1],
            &[
                &["connected to", "RDMA", "rxe_a1", "rxe_b1"],
                &["not what NCCL chose", "10.77.0.1", "NCCL_CROSS_NIC=0"],
            ],
        ),
        expect_connection(
            "verbs::no_reachable_pair_falls_back_to_tcp",
            [create_rxe_env("rxe_a0"), create_rxe_env("rxe_b1")],
            [0, 0],
            &[&["goes over TCP", "10.77.0.1", "10.77.1.2"]],
        ),
        crate::devices::create_bidirectional_tcp_case(
            "verbs::peer_without_nic_is_reported",
            [create_rxe_env("rxe_a0"), Env::default()],
            &["has no RDMA", "the kernel has", "libibverbs1"],
        ),
        create_rail_case(
            "verbs::gid_table_gaps_are_skipped",
            2,
            "address add 10.77.2.1/24 dev a2; address add 10.77.2.2/24 dev b2; address add 10.77.12.1/24 dev a2",
            |host| {
                if host.index() == 0 {
                    run_shell(
                        "echo 'address add 10.77.22.1/16 dev a2\naddress del 10.77.2.1/24 dev a2
                           address del 10.77.12.1/24 dev a2' | ip -batch -",
                    );
                }
                expect_sender_logs(&[&["connected to", "RDMA, rxe_a2 (GID 3 10.77.22.1 v2)"]])(
                    host,
                );
            },
        ),
        create_rail_case(
            "verbs::ipv6_only_port_connects",
            3,
            "address add fd00:1::1/64 dev a3; address add fd00:1::2/64 dev b3",
            |host| {
                // Both addresses are local to this kernel, so policy rules must force traffic onto
                // the veth pair.
                if host.index() == 0 {
                    run_shell(
                        "printf 'rule %s\n' 'add pref 1 oif a3 lookup main' 'add pref 1 oif b3 lookup main' \
                           'add pref 2 lookup local' 'del pref 0' | ip -6 -batch -",
                    );
                }
                host.peer().wait_at_barrier("routed");
                expect_sender_logs(&[&["connected to", "RDMA", "fd00:1::1 v2", "fd00:1::2 v2"]])(
                    host,
                );
            },
        ),
        create_rail_case(
            "verbs::smaller_mtu_is_used",
            4,
            "link set b4 mtu 1500; address add 10.77.4.1/24 dev a4; address add 10.77.4.2/24 dev b4",
            expect_sender_logs(&[&["connected to", "RDMA"], &["rxe_a4 has MTU 4096", "has 1024"]]),
        ),
        create_rail_case(
            "verbs::loss_after_traffic_is_reported_as_path_failure",
            5,
            "address add 10.77.5.1/24 dev a5; address add 10.77.5.2/24 dev b5",
            rails::expect_failover_on_loss(start_packet_loss),
        ),
        TestCase::new("verbs::memlock_limit_is_reported")
            .with_host(create_rxe_env("rxe_a0,rxe_b0"), |host| {
                limits::assert_memlock_error(host, 8 << 20, 1)
            }),
        TestCase::new("verbs::minimal_memlock_limit_is_reported")
            .with_host(create_rxe_env("rxe_a0,rxe_b0"), |host| {
                limits::assert_memlock_error(host, 64 << 10, 1)
            }),
        doctor::expect_matrix(
            "verbs::doctor_reports_isolated_rails",
            create_two_rail_envs(),
            0,
            doctor::ISOLATED_RAIL_RESULTS,
            &["NCCL_CROSS_NIC=0"],
        ),
    ];
    cases
        .map(|case| {
            case.ignore_if(!is_guest(), "this is not the Soft-RoCE guest").with_timeout_seconds(120)
        })
        .into()
}
