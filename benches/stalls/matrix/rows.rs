//! The faults of the matrix.

use std::time::Duration;

use rustnet_test::Signal;

use super::observer::{Observer, ScriptResult};
use crate::fault_injection::Fault::{Loss, PortDown};
use crate::fault_injection::{Nic, RECEIVER, SENDER, open_mock_nics};
use crate::fixture::{Fixture, Job};
use crate::network::NetworkFault::{self, *};
use crate::network::get_link_rx_bytes;
use crate::sockets::SocketKind::{self, Any, Control, Payload};
use crate::sockets::{Socket, list_sockets};

const FAULTY_NIC: Nic = (SENDER, 0);
/// More than the control channel and the probes of a link send within `RECOVERY_TIMEOUT`.
const MIN_PAYLOAD_BYTES: usize = 256 << 10;

/// What a row measures.
#[derive(Clone, Copy, PartialEq)]
pub enum Expectation {
    /// The longest stall since the fault, or the time to an error.
    Stall,
    /// The time from the repair until traffic resumes.
    Repair,
    /// As `Repair`, but rustnet must give up at its peer timeout.
    PeerTimeout,
}

#[derive(Clone)]
pub struct Row {
    /// The prefix of the row's case names.
    pub name: &'static str,
    pub label: &'static str,
    pub fixture: Fixture,
    pub expectation: Expectation,
    /// The host that injects the fault and measures.
    pub observer_host_index: usize,
    /// The network is out for this long from before the first connect.
    pub initial_outage_duration: Option<Duration>,
    /// False if NCCL cannot reach the row's initial state, or would only repeat a slow row's result.
    pub has_baseline: bool,
    pub run_script: fn(&mut Observer) -> ScriptResult,
}

impl Row {
    fn new(
        name: &'static str,
        label: &'static str,
        fixture: &Fixture,
        run_script: fn(&mut Observer) -> ScriptResult,
    ) -> Self {
        Self {
            name,
            label,
            fixture: fixture.clone(),
            expectation: Expectation::Stall,
            observer_host_index: RECEIVER,
            initial_outage_duration: None,
            has_baseline: true,
            run_script,
        }
    }

    fn with_expectation(self, expectation: Expectation) -> Self {
        Self { expectation, ..self }
    }

    fn without_baseline(self) -> Self {
        Self { has_baseline: false, ..self }
    }

    pub fn is_cpu_bound(&self) -> bool {
        self.fixture.connection_count > 1
    }
}

/// Creates a fixture with `nic_count` mock NICs and `link_count` Ethernet links on each host.
fn create_fixture(nic_count: usize, link_count: usize) -> Fixture {
    let mut fixture =
        if nic_count == 0 { Fixture::new_tcp() } else { Fixture::new_mock(nic_count) };
    fixture.traffic.max_message_bytes = 16 << 10;
    fixture.with_links(link_count)
}

pub fn list_rows() -> Vec<Row> {
    [list_control_rows(), list_tcp_rows(), list_outage_rows(), list_peer_rows(), list_rdma_rows()]
        .concat()
}

fn list_control_rows() -> Vec<Row> {
    let (one_nic, two_links) = (create_fixture(1, 1), create_fixture(1, 2));
    vec![
        Row::new("no_fault_tcp", "None", &create_fixture(0, 1), |observer| observer.run_for(2.0)),
        Row::new("no_fault_rdma", "None", &one_nic, |observer| observer.run_for(2.0)),
        Row::new(
            "control_reset",
            "The control socket is reset; then a port is down for 1 s",
            &one_nic,
            |observer| {
                assert!(find_socket(observer.job, Control).reset_connection());
                observer.run_for(1.0)?;
                flap_port(observer)
            },
        ),
        Row::new(
            "control_fin",
            "A proxy closes the control socket; then a port is down for 1 s",
            &one_nic,
            |observer| {
                find_socket(observer.job, Control).send_fin();
                observer.run_for(1.0)?;
                flap_port(observer)
            },
        ),
        Row::new(
            "control_interface",
            "The control socket's interface fails; then a port is down for 1 s",
            &two_links,
            |observer| {
                observer.job.inject_network_fault(CarrierLoss((SENDER, 0)));
                observer.run_for(3.0)?;
                flap_port(observer)
            },
        ),
        Row::new(
            "control_outage",
            "No control path; then a port is down for 1 s",
            &one_nic,
            |observer| {
                observer.job.inject_network_fault(Outage);
                observer.run_for(3.0)?;
                flap_port(observer)
            },
        ),
        Row::new(
            "cable",
            "One of two cables takes down a NIC and its netdev",
            &create_fixture(2, 2),
            |observer| {
                observer.inject_fault(|job| job.set_link_down(FAULTY_NIC));
                Ok(())
            },
        ),
    ]
}

fn list_tcp_rows() -> Vec<Row> {
    let (one_link, two_links) = (create_fixture(0, 1), create_fixture(0, 2));
    vec![
        Row::new("data_reset", "A data socket is reset", &one_link, |observer| {
            reset_data_socket(observer);
            Ok(())
        }),
        Row::new("interface_down", "One of two interfaces fails", &two_links, |observer| {
            observer.inject_fault(|job| job.inject_network_fault(CarrierLoss((SENDER, 0))));
            Ok(())
        }),
        Row::new(
            "interface_return",
            "That interface is back after 5 s; traffic uses it again",
            &two_links,
            |observer| {
                run_network_fault(observer, CarrierLoss((SENDER, 0)), 5.0)?;
                let initial_rx_bytes = get_link_rx_bytes(0);
                observer.measure_time_until(|| {
                    get_link_rx_bytes(0) > initial_rx_bytes + MIN_PAYLOAD_BYTES
                })
            },
        )
        .with_expectation(Expectation::Repair),
        Row::new("stream_black_hole", "One stream is black-holed", &one_link, |observer| {
            drop_data_flow(observer);
            Ok(())
        }),
        Row::new(
            "mtu_black_hole",
            "A hop drops packets over 1450 bytes, at MTU 9000",
            &one_link,
            |observer| {
                observer.inject_fault(|job| job.inject_network_fault(MtuBlackHole));
                Ok(())
            },
        ),
    ]
}

fn list_outage_rows() -> Vec<Row> {
    let tcp_fixture = create_fixture(0, 1);
    let connect_row = Row::new(
        "outage_connect",
        "Every path is out for 15 s, during a connect",
        &tcp_fixture,
        |_| Ok(()),
    );
    let mut rows: Vec<_> = [
        Row::new("outage_15_tcp", "Every path is out for 15 s", &tcp_fixture, |observer| {
            run_network_fault(observer, Outage, 15.0)
        }),
        Row::new(
            "outage_15_rdma",
            "Every path is out for 15 s",
            &create_fixture(1, 1),
            |observer| {
                observer.job.inject_fault(FAULTY_NIC, Loss(100));
                run_network_fault(observer, Outage, 15.0)
            },
        ),
        Row::new("outage_45_tcp", "Every path is out for 45 s", &tcp_fixture, |observer| {
            run_network_fault(observer, Outage, 45.0)
        }),
        Row {
            initial_outage_duration: Some(Duration::from_secs(15)),
            observer_host_index: SENDER,
            ..connect_row
        },
        Row::new(
            "outage_icmp",
            "A router rejects every packet with ICMP for 15 s",
            &tcp_fixture,
            |observer| run_network_fault(observer, IcmpReject, 15.0),
        ),
    ]
    .map(|row| row.with_expectation(Expectation::Repair))
    .into();
    let timeout_row = Row::new(
        "outage_past_timeout",
        "Every path is out for 25 s, with `NCCL_RUSTNET_PEER_TIMEOUT=10`",
        &tcp_fixture.set_env("NCCL_RUSTNET_PEER_TIMEOUT", 10),
        |observer| run_network_fault(observer, Outage, 25.0),
    );
    rows.push(timeout_row.with_expectation(Expectation::PeerTimeout));
    rows
}

fn list_peer_rows() -> Vec<Row> {
    let tcp_fixture = create_fixture(0, 1);
    let reconnect_row = Row::new(
        "killed_after_reset",
        "The sender is killed after a reconnect",
        &tcp_fixture,
        |observer| {
            reset_data_socket(observer);
            observer.run_for(1.0)?;
            observer.kill_peer()
        },
    );
    let stop_row = Row::new(
        "stopped",
        "The receiver is stopped for 15 s, with 1,024 connections",
        &Fixture { connection_count: 1024, ..tcp_fixture.clone() },
        |observer| {
            observer.inject_fault(|job| job.host.peer().send_signal(Signal::STOP));
            observer.run_for(15.0)?;
            observer.repair_fault(|job| job.host.peer().send_signal(Signal::CONT));
            Ok(())
        },
    );
    vec![
        Row::new("killed_tcp", "The sender is killed", &tcp_fixture, |observer| {
            observer.kill_peer()
        }),
        Row::new("killed_rdma", "The sender is killed", &create_fixture(1, 1), |observer| {
            observer.kill_peer()
        }),
        Row::new(
            "killed_stalled",
            "The sender is killed while its stream is black-holed",
            &tcp_fixture,
            |observer| {
                drop_data_flow(observer);
                observer.run_for(0.2)?;
                observer.kill_peer()
            },
        ),
        reconnect_row.without_baseline(),
        Row { observer_host_index: SENDER, ..stop_row.with_expectation(Expectation::Repair) },
    ]
}

fn list_rdma_rows() -> Vec<Row> {
    let two_nics = create_fixture(2, 1);
    let mut many_connections_fixture = Fixture { connection_count: 4096, ..two_nics.clone() };
    many_connections_fixture.traffic.max_message_bytes = 1000;
    vec![
        Row::new(
            "no_fault_4096",
            "None, with 4,096 connections",
            &many_connections_fixture,
            |_| Ok(()),
        )
        .without_baseline(),
        Row::new(
            "port_4096",
            "A port fails under 4,096 connections",
            &many_connections_fixture,
            |observer| {
                observer.inject_fault(|job| job.inject_fault(FAULTY_NIC, PortDown));
                Ok(())
            },
        ),
        Row::new(
            "port_4096_slow_verbs",
            "The same, with verbs that take 0.3 ms",
            &many_connections_fixture,
            |observer| {
                for nic in [(SENDER, 0), (SENDER, 1), (RECEIVER, 0), (RECEIVER, 1)] {
                    observer.job.modify_hca(nic, |hca| hca.verb_latency_us = 300);
                }
                observer.inject_fault(|job| job.inject_fault(FAULTY_NIC, PortDown));
                Ok(())
            },
        )
        .without_baseline(),
        Row::new("ecmp", "One ECMP path is dead", &create_fixture(1, 1), |observer| {
            let qps = open_mock_nics(observer.job.host.scratch_dir(), SENDER)
                .collect_report()
                .queue_pairs;
            let qp_nums = qps.iter().map(|qp| qp.qp_num).collect();
            observer.inject_fault(|job| {
                job.modify_hca(FAULTY_NIC, |hca| hca.ports[0].blackholed_qps = qp_nums)
            });
            Ok(())
        }),
        Row::new(
            "lossy_rail",
            "One of two rails loses 2% of its packets for 20 s",
            &two_nics,
            |observer| {
                observer.inject_fault(|job| job.inject_fault(FAULTY_NIC, Loss(2)));
                observer.run_for(20.0)?;
                observer.job.clear_faults();
                Ok(())
            },
        ),
    ]
}

/// Returns the sender's busiest socket of `kind`. NCCL has only one socket for a connection.
fn find_socket(job: &Job, kind: SocketKind) -> Socket {
    list_sockets(SENDER, if job.fixture.baseline_library.is_some() { Any } else { kind }).remove(0)
}

fn reset_data_socket(observer: &mut Observer) {
    let socket = find_socket(observer.job, Payload);
    observer.inject_fault(|_| assert!(socket.reset_connection()));
}

fn drop_data_flow(observer: &mut Observer) {
    let fault = find_socket(observer.job, Payload).to_flow_loss();
    observer.inject_fault(|job| job.inject_network_fault(fault));
}

fn flap_port(observer: &mut Observer) -> ScriptResult {
    observer.inject_fault(|job| job.inject_fault(FAULTY_NIC, PortDown));
    observer.run_for(1.0)?;
    observer.job.modify_hca(FAULTY_NIC, |hca| hca.ports[0].is_active = true);
    Ok(())
}

/// Injects `fault`, and clears every fault after `duration_seconds`.
fn run_network_fault(
    observer: &mut Observer,
    fault: NetworkFault,
    duration_seconds: f64,
) -> ScriptResult {
    observer.inject_fault(|job| job.inject_network_fault(fault));
    observer.run_for(duration_seconds)?;
    observer.repair_fault(|job| job.clear_faults());
    Ok(())
}
