//! The control channel outlives its sockets, and only the answer to a reconnect shows a dead peer.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use rustnet_host::{Status, log};
use rustnet_test::{
    Host, Signal, TestCase, TestComm, assert_contains, poll_with_timeout, skip_case, wait_until,
};

use crate::fault_injection::Fault::{Loss, PortDown};
use crate::fault_injection::{RECEIVER, SENDER};
use crate::fixture::{Fixture, Job, WAIT_TIMEOUT, list_migrations};
use crate::namespaces::run_shell;
use crate::network::NetworkFault::{
    self, CarrierLoss, FlowLoss, InterfaceDown, OtherFlowsLoss, Outage,
};
use crate::network::{run_on_host, set_network_fault};
use crate::sockets::SocketKind::Control;
use crate::sockets::{list_sockets, reset_sockets};
use crate::tcp_fixture::create_receiver_case;

const SECOND_RAIL: &[(usize, usize)] = &[(1, 1)];
/// The documented 2 s, with a margin for a loaded machine.
const MAX_RECOVERY_TIME: Duration = Duration::from_secs(3);
/// The documented 1 s, with the same margin.
const MAX_ERROR_LATENCY: Duration = Duration::from_secs(2);
/// Exceeds the warning delay, and the timeout after a close from the far end.
const LONG_OUTAGE_SECONDS: f64 = 13.0;

pub fn list_cases() -> Vec<TestCase> {
    let create_fixture = |rail_count, link_count| {
        Fixture::new_mock(rail_count).with_links(link_count).with_variant("session", |_| {})
    };
    let fixture = create_fixture(2, 1);
    let short_timeout_fixture = create_fixture(1, 1).set_env("NCCL_RUSTNET_PEER_TIMEOUT", 3);
    let mut cases = vec![
        fixture.create_case("failover_succeeds_after_fin", |job| {
            list_sockets(SENDER, Control)[0].send_fin();
            job.run_traffic_for(1.0);
            assert_failover_succeeds(job);
        }),
        fixture.create_case("failover_succeeds_after_silent_loss", |job| {
            job.inject_network_fault(FlowLoss(list_sockets(SENDER, Control)[0].get_ports()));
            assert_failover_succeeds(job);
        }),
        fixture.create_case("failover_succeeds_after_interface_flap", |job| {
            job.inject_network_fault(InterfaceDown((RECEIVER, 0)));
            reset_sockets(SENDER, Control);
            job.run_traffic_for(1.0);
            job.clear_faults();
            assert_failover_succeeds(job);
        }),
        fixture.create_case("receiver_reconnects_if_sender_cannot", |job| {
            set_firewall_rule(RECEIVER, "input", "tcp flags == syn drop");
            assert_eq!(reset_sockets(SENDER, Control), 1);
            assert_failover_succeeds(job);
        }),
        create_fixture(1, 1)
            .create_case("fin_before_carrier_loss_is_no_deleted_pod", close_and_lose_carrier),
        fixture.create_case("outage_is_logged_once_and_traffic_resumes", run_logged_outage),
        short_timeout_fixture.create_case(
            "port_flap_with_no_control_path_is_retried",
            flap_ports_without_control_channel,
        ),
        short_timeout_fixture.create_case(
            "stopped_peer_with_reset_socket_does_not_time_out",
            |job| {
                job.host.peer().send_signal(Signal::STOP);
                assert_eq!(reset_sockets(RECEIVER, Control), 1);
                job.inject_fault((SENDER, 0), PortDown);
                job.run_traffic_for(LONG_OUTAGE_SECONDS);
                job.host.peer().send_signal(Signal::CONT);
                job.wait_for_traffic();
                assert_eq!(log::find_records("of the connections").len(), 0);
            },
        ),
        fixture.create_two_host_case(
            "close_is_delivered_after_outage",
            close_during_outage,
            |job| {
                let error = job.wait_for_error();
                assert!(!error.reason.contains("process has ended"), "{error}");
                assert_eq!(error.status, Status::RemoteError, "{error}");
                job.host.peer().wait_at_barrier("failed");
            },
        ),
    ];
    let tcp_fixture = Fixture::new_tcp().with_links(1).with_variant("session", |_| {});
    cases.extend([
        create_receiver_case(&tcp_fixture, "firewall_rst_does_not_end_open_streams", |job| {
            set_syn_rule_on_both_hosts("reject with tcp reset");
            assert_eq!(reset_sockets(SENDER, Control), 1);
            job.run_traffic_for(3.0);
            job.wait_for_traffic();
            delete_firewall_rules();
        }),
        create_receiver_case(&tcp_fixture, "open_streams_survive_closed_control_socket", |job| {
            drop_new_connections_and_streams(job);
            assert_eq!(reset_sockets(SENDER, Control), 1);
            job.run_traffic_for(LONG_OUTAGE_SECONDS + 2.0);
            job.clear_faults();
            job.wait_for_traffic();
        }),
        create_fixture(1, 2).set_env("NCCL_SOCKET_IFNAME", "eth0").create_case(
            "gateway_rst_during_link_flap_keeps_connection",
            flap_behind_rejecting_gateway,
        ),
    ]);
    for (name, nft_verdict) in [("rst", "reject with tcp reset"), ("icmp", "reject")] {
        let name = format!("firewall_{name}_does_not_end_rdma_traffic");
        cases.push(fixture.create_case(&name, move |job| {
            for host_index in [SENDER, RECEIVER] {
                set_firewall_rule(
                    host_index,
                    "input",
                    &format!("meta l4proto tcp tcp flags & rst == 0 {nft_verdict}"),
                );
            }
            job.run_traffic_for(LONG_OUTAGE_SECONDS + 4.0);
            job.wait_for_traffic();
        }));
    }
    for (host_index, role) in [(SENDER, "sender"), (RECEIVER, "receiver")] {
        let killed_host = (host_index, run_until_killed as fn(&mut Job));
        cases.extend([
            fixture.create_case(&format!("failover_succeeds_after_reset_at_{role}"), move |job| {
                reset_and_await_reconnect(job, host_index);
                assert_failover_succeeds(job);
            }),
            create_fixture(2, 2).create_case(
                &format!("link_down_at_{role}_fails_over"),
                move |job| {
                    job.set_link_down((host_index, 0));
                    assert_recovers(job, |job| job.wait_for_path(SECOND_RAIL));
                    job.clear_faults();
                    job.wait_for_path(&[(0, 0)]);
                },
            ),
            fixture.create_kill_case(
                &format!("{role}_killed_after_reconnect"),
                killed_host,
                |job| {
                    reset_and_await_reconnect(job, SENDER);
                    assert!(kill_peer(job, "process has ended") < MAX_ERROR_LATENCY);
                },
            ),
        ]);
        // The NIC's retries end before the 10 s.
        let rdma_fixture = fixture.clone().set_env("NCCL_IB_TIMEOUT", 17);
        let name = format!("deleted_{role}_pod_fails_after_10_s");
        cases.extend([&rdma_fixture, &tcp_fixture].map(|fixture| {
            fixture.create_kill_case(&name, killed_host, |job| {
                set_syn_rule_on_both_hosts("drop");
                let duration_seconds = kill_peer(job, "probably removed").as_secs_f64();
                assert!(
                    (9.5..LONG_OUTAGE_SECONDS).contains(&duration_seconds),
                    "{duration_seconds} s"
                );
            })
        }));
    }
    let connect_faults = [
        ("outage", Outage),
        ("carrier_loss", CarrierLoss((RECEIVER, 0))),
        ("no_route", InterfaceDown((SENDER, 0))),
    ];
    cases.extend(connect_faults.map(|(name, fault)| create_connect_outage_case(name, fault)));
    cases.push(create_rejected_connect_case());
    cases
}

/// Applies the nftables `rule` at the `hook` of `host_index`, or skips the case.
fn set_firewall_rule(host_index: usize, hook: &str, rule: &str) {
    let search_path = format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default());
    let mut create_table_command = Command::new("nft");
    create_table_command.args(["add", "table", "ip", "test"]).env("PATH", search_path);
    if !run_on_host(host_index, || create_table_command.status())
        .is_ok_and(|status| status.success())
    {
        skip_case("nftables is not available here");
    }
    let script = format!(
        "nft add chain ip test {hook} '{{ type filter hook {hook} priority 0; }}'
         nft add rule ip test {hook} '{rule}'"
    );
    run_on_host(host_index, || run_shell(&script));
}

fn set_syn_rule_on_both_hosts(verdict: &str) {
    for host_index in [SENDER, RECEIVER] {
        set_firewall_rule(host_index, "input", &format!("tcp flags == syn {verdict}"));
    }
}

fn delete_firewall_rules() {
    for host_index in [SENDER, RECEIVER] {
        run_on_host(host_index, || run_shell("nft delete table ip test"));
    }
}

/// Nothing answers after the FIN, as with a deleted pod, but each host sees that its own link is down.
fn close_and_lose_carrier(job: &mut Job) {
    set_syn_rule_on_both_hosts("drop");
    job.inject_fault((SENDER, 0), Loss(100));
    list_sockets(SENDER, Control)[0].send_fin();
    [SENDER, RECEIVER]
        .into_iter()
        .for_each(|host_index| job.inject_network_fault(CarrierLoss((host_index, 0))));
    job.run_traffic_for(LONG_OUTAGE_SECONDS);
    delete_firewall_rules();
    job.clear_faults();
    job.wait_for_traffic();
}

fn drop_new_connections() {
    set_network_fault(OtherFlowsLoss(list_sockets(SENDER, Control)[0].get_ports()), true);
}

fn drop_new_connections_and_streams(job: &Job) {
    job.inject_network_fault(OtherFlowsLoss(list_sockets(SENDER, Control)[0].get_ports()));
}

/// The flap removes the route to the peer, and the control socket ends with no packet from the peer.
fn flap_behind_rejecting_gateway(job: &mut Job) {
    set_firewall_rule(SENDER, "output", "oifname eth1 meta l4proto tcp reject with tcp reset");
    run_shell("ip route add default via 10.80.1.254");
    job.inject_network_fault(InterfaceDown((SENDER, 0)));
    reset_sockets(SENDER, Control);
    job.inject_fault((SENDER, 0), PortDown);
    job.run_traffic_for(3.0);
    job.clear_faults();
    job.wait_for_traffic();
}

fn reset_and_await_reconnect(job: &mut Job, host_index: usize) {
    assert_eq!(reset_sockets(host_index, Control), 1);
    job.wait_until("a reconnect", |_| !log::find_records("has reconnected").is_empty());
    job.run_traffic_for(0.3);
}

#[track_caller]
fn assert_recovers(job: &mut Job, wait_for_recovery: impl FnOnce(&mut Job)) {
    let start_time = Instant::now();
    wait_for_recovery(job);
    assert!(start_time.elapsed() < MAX_RECOVERY_TIME, "recovery took {:?}", start_time.elapsed());
}

#[track_caller]
fn assert_failover_succeeds(job: &mut Job) {
    job.inject_fault((SENDER, 0), PortDown);
    assert_recovers(job, |job| job.wait_for_path(SECOND_RAIL));
}

fn run_logged_outage(job: &mut Job) {
    job.inject_network_fault(Outage);
    (0..2).for_each(|rail_index| job.inject_fault((SENDER, rail_index), Loss(100)));
    job.run_traffic_for(9.0);
    assert_eq!(log::find_records("of the connections").len(), 0);
    job.run_traffic_for(LONG_OUTAGE_SECONDS - 9.0);
    assert_eq!(log::find_records("unreachable on every path").len(), 1);
    job.clear_faults();
    assert_recovers(job, |job| job.wait_for_traffic());
    job.wait_until("the end of the outage", |_| log::find_records("is reachable again").len() == 1);
}

/// The control socket is closed from the far end, as for a deleted pod, but the QPs still work.
fn flap_ports_without_control_channel(job: &mut Job) {
    drop_new_connections();
    assert_eq!(reset_sockets(RECEIVER, Control), 1);
    job.run_traffic_for(LONG_OUTAGE_SECONDS);
    assert_eq!(log::find_records("no control channel").len(), 1);
    for host_index in [SENDER, RECEIVER] {
        job.inject_fault((host_index, 0), PortDown);
        job.run_traffic_for(1.0);
        job.clear_faults();
        job.wait_for_traffic();
    }
    assert_eq!(list_migrations(), [""; 0]);
}

fn close_during_outage(job: &mut Job) {
    job.inject_network_fault(Outage);
    assert_eq!(reset_sockets(SENDER, Control), 1);
    let close_time = Instant::now();
    job.close_comms();
    assert!(close_time.elapsed() < Duration::from_secs(1), "close must not wait for the peer");
    thread::sleep(Duration::from_secs(2));
    job.clear_faults();
    job.host.peer().wait_at_barrier("failed");
}

fn run_until_killed(job: &mut Job) {
    job.run_traffic_for(WAIT_TIMEOUT.as_secs_f64());
}

/// Returns the time from the kill to the error, which must contain `expected_text`.
fn kill_peer(job: &mut Job, expected_text: &str) -> Duration {
    job.host.peer().send_signal(Signal::KILL);
    let kill_time = Instant::now();
    let error = job.wait_for_error();
    assert_eq!(error.status, Status::RemoteError, "{error}");
    assert_contains(&error.reason, &[expected_text]);
    kill_time.elapsed()
}

fn create_connect_case(
    fixture: Fixture,
    name: &str,
    run_host: impl Fn(&Fixture, &Host) + Clone + Send + 'static,
) -> TestCase {
    let fixture = fixture.with_links(1).with_variant("session", |_| {});
    fixture.envs.iter().fold(fixture.create_empty_case(name), |case, env| {
        let (fixture, run_host) = (fixture.clone(), run_host.clone());
        case.with_host(env.clone(), move |host| run_host(&fixture, host))
    })
}

/// The outage ends between two of the SYNs that the kernel would retransmit.
fn create_connect_outage_case(name: &str, fault: NetworkFault) -> TestCase {
    let name = format!("connect_survives_{name}");
    create_connect_case(Fixture::new_tcp(), &name, move |fixture, host| {
        let net = fixture.start_plugin(host);
        let comm = if host.index() == SENDER {
            let mut handle = host.peer().receive_value();
            set_network_fault(fault, true);
            let mut poll_connect = || net.connect(0, &mut handle).unwrap();
            assert_eq!(poll_with_timeout(Duration::from_secs(12), &mut poll_connect), None);
            assert_eq!(log::find_records("unreachable on every path").len(), 1);
            set_network_fault(fault, false);
            let comm = poll_with_timeout(MAX_RECOVERY_TIME, poll_connect);
            TestComm::new(&net, comm.expect("the connect must complete"), true)
        } else {
            TestComm::accept_from_peer(&net, 0, host.peer())
        };
        comm.transfer_and_verify_message(comm.allocate_region(1000, 0), 1);
        host.peer().wait_at_barrier("transferred");
    })
}

fn create_rejected_connect_case() -> TestCase {
    let fixture = Fixture::new_tcp().set_env("NCCL_SOCKET_RETRY_CNT", 6);
    create_connect_case(fixture, "rejected_connect_fails_after_nccl_retries", |fixture, host| {
        let net = fixture.start_plugin(host);
        if host.index() == SENDER {
            let (mut handle, start_time) = (host.peer().receive_value(), Instant::now());
            let error = wait_until("an error", || net.connect(0, &mut handle).err());
            assert_contains(&error.reason, &["Connection refused", "by a firewall"]);
            assert!(start_time.elapsed() >= Duration::from_millis(2100));
        } else {
            set_firewall_rule(RECEIVER, "input", "meta l4proto tcp reject");
            host.peer().send_value(&net.listen(0).unwrap().1);
        }
        host.peer().wait_at_barrier("failed");
    })
}
