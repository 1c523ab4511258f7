//! A TCP path resumes after a reset, the loss of a link or a flow, an outage or an MTU black hole.

use std::thread;
use std::time::{Duration, Instant};

use rustnet_host::Status;
use rustnet_test::{Output, TestCase};

use crate::fault_injection::Fault::PortDown;
use crate::fault_injection::{RECEIVER, SENDER};
use crate::fixture::{Fixture, GdrLevel, Job};
use crate::migration::{FIRST_RAIL, TCP};
use crate::network::NetworkFault::{self, *};
use crate::sockets::SocketKind::{Any, Control, Payload};
use crate::sockets::list_sockets;
use crate::tcp_fixture::{
    Traffic, assert_reconnected, count_records, create_receiver_case, delay_receives,
    reset_connected_sockets, send_until_stopped, stop_sender, wait_for_link,
};

/// The kernel retransmits 13 s and 26 s into an outage, so this one ends just after an attempt.
const OUTAGE_SECONDS: f64 = 14.0;
const MAX_RESUME_TIME: Duration = Duration::from_secs(6);
const SHORT_PEER_TIMEOUT: Duration = Duration::from_secs(3);

pub fn list_cases() -> Vec<TestCase> {
    let [small_fixture, mixed_fixture, striped_fixture, grouped_fixture, polled_fixture] =
        Traffic::ALL.map(Traffic::create_fixture);
    let short_timeout_fixture =
        mixed_fixture.clone().set_env("NCCL_RUSTNET_PEER_TIMEOUT", SHORT_PEER_TIMEOUT.as_secs());
    let mut cases = vec![
        create_outage_case(
            &mixed_fixture,
            "outage_below_peer_timeout_resumes",
            Outage,
            OUTAGE_SECONDS,
        ),
        create_outage_case(&striped_fixture, "icmp_reject_resumes", IcmpReject, 3.0),
        short_timeout_fixture.create_two_host_case(
            "outage_past_peer_timeout_returns_remote_error",
            expect_remote_error,
            |job| {
                let fault_time = Instant::now();
                job.inject_network_fault(Outage);
                expect_remote_error(job);
                let elapsed_time = fault_time.elapsed();
                assert!(
                    elapsed_time >= SHORT_PEER_TIMEOUT,
                    "error returned after only {elapsed_time:?}"
                );
            },
        ),
        create_link_case(&small_fixture, "silent_link_loss", LinkLoss(0)),
        create_link_case(&striped_fixture, "sender_carrier_loss", CarrierLoss((SENDER, 0))),
        create_link_case(&grouped_fixture, "receiver_carrier_loss", CarrierLoss((RECEIVER, 0))),
        create_link_case(&polled_fixture, "sender_interface_down", InterfaceDown((SENDER, 0))),
        create_mtu_case(&small_fixture),
        create_mtu_case(&striped_fixture.clone().with_variant("4_connections", |fixture| {
            fixture.connection_count = 4;
        })),
        create_initial_mtu_case(&mixed_fixture),
    ];
    for fixture in
        [&small_fixture, &mixed_fixture, &striped_fixture, &grouped_fixture, &polled_fixture]
    {
        let case =
            create_receiver_case(fixture, "resets_lose_no_message", reset_sockets_repeatedly);
        cases.push(case.check_output(assert_reconnected));
    }
    for fixture in [&mixed_fixture, &striped_fixture] {
        let name = "resets_lose_no_copy_for_a_slow_receiver";
        cases.push(
            create_receiver_case(fixture, name, reset_slow_receiver)
                .check_output(assert_reconnected),
        );
    }
    // The main stream of a striped path has the least traffic.
    for (fixture, stream_name, is_busiest) in [
        (&small_fixture, "main", true),
        (&striped_fixture, "main", false),
        (&striped_fixture, "data", true),
    ] {
        let name = format!("black_holed_{stream_name}_stream_is_replaced");
        let case = create_receiver_case(fixture, &name, move |job| {
            let sockets = list_sockets(SENDER, Payload);
            let socket = if is_busiest { sockets.first() } else { sockets.last() };
            job.inject_network_fault(socket.unwrap().to_flow_loss());
            job.run_traffic_for(0.2);
        });
        cases.push(case.check_output(assert_reconnected));
    }
    cases.extend(list_fallback_cases());
    cases
}

fn reset_sockets_repeatedly(job: &mut Job) {
    for kind in [Payload, Any, Payload] {
        for host_index in [SENDER, RECEIVER] {
            if kind == Payload {
                delay_receives(job);
            }
            reset_connected_sockets(job, host_index, kind);
            job.wait_for_traffic();
        }
    }
    job.wait_until("a socket to reset", |_| {
        list_sockets(SENDER, Payload).first().is_some_and(|socket| socket.reset_connection())
    });
}

/// Acknowledgements that take milliseconds make the sender copy large messages too.
fn reset_slow_receiver(job: &mut Job) {
    for host_index in [SENDER, RECEIVER, SENDER] {
        for _ in 0..30 {
            job.streams.iter_mut().try_for_each(|stream| stream.advance_stream(true)).unwrap();
            thread::sleep(Duration::from_millis(10));
        }
        reset_connected_sockets(job, host_index, Payload);
    }
}

fn create_link_case(fixture: &Fixture, fault_name: &str, fault: NetworkFault) -> TestCase {
    create_receiver_case(fixture, &format!("{fault_name}_fails_over_and_back"), move |job| {
        wait_for_link(job, 0);
        job.inject_network_fault(fault);
        wait_for_link(job, 1);
        job.clear_faults();
        wait_for_link(job, 0);
    })
}

fn create_outage_case(
    fixture: &Fixture,
    name: &str,
    fault: NetworkFault,
    duration_seconds: f64,
) -> TestCase {
    create_receiver_case(fixture, name, move |job| {
        job.inject_network_fault(fault);
        job.run_traffic_for(duration_seconds);
        job.clear_faults();
        let repair_time = Instant::now();
        job.wait_for_traffic();
        let elapsed_time = repair_time.elapsed();
        assert!(
            elapsed_time < MAX_RESUME_TIME,
            "traffic resumed {elapsed_time:?} after the network"
        );
    })
}

fn expect_remote_error(job: &mut Job) {
    let error = job.wait_for_error();
    assert_eq!(error.status, Status::RemoteError, "{error}");
    job.close_comms();
}

fn create_mtu_case(fixture: &Fixture) -> TestCase {
    let run_script = |job: &mut Job| {
        job.inject_network_fault(MtuBlackHole);
        wait_for_smaller_segments(job);
    };
    create_receiver_case(fixture, "mtu_black_hole_delivers_and_warns_once", run_script)
        .check_output(assert_one_mtu_warning)
}

fn create_initial_mtu_case(fixture: &Fixture) -> TestCase {
    let connect_job = |job: &mut Job| {
        job.host.peer().wait_at_barrier("fault injected");
        job.open_streams(1);
        job.wait_for_traffic();
    };
    let run_sender = move |job: &mut Job| {
        connect_job(job);
        send_until_stopped(job);
    };
    let run_receiver = move |job: &mut Job| {
        job.inject_network_fault(MtuBlackHole);
        connect_job(job);
        wait_for_smaller_segments(job);
        stop_sender(job);
    };
    Fixture { connection_count: 0, ..fixture.clone() }
        .create_two_host_case("mtu_black_hole_before_connect_warns_once", run_sender, run_receiver)
        .check_output(assert_one_mtu_warning)
}

/// The warning comes from the first health check after payload gets through again.
fn wait_for_smaller_segments(job: &mut Job) {
    wait_for_link(job, 0);
    job.run_traffic_for(1.0);
}

fn assert_one_mtu_warning(outputs: &[Output]) {
    assert_eq!(count_records(outputs, "MTU"), 1, "log records that contain \"MTU\"");
}

/// The TCP path that replaced a failed RDMA path has faults of its own.
fn list_fallback_cases() -> Vec<TestCase> {
    let host_fixture = Fixture::new_mock(1).with_links(1);
    let polled_gpu_fixture = (host_fixture.clone().with_gpu(GdrLevel::Default))
        .with_variant("polled", |fixture| fixture.traffic.is_gpu_polled = true);
    // Sends that complete once they are copied must also survive the migration.
    let small_fixture =
        host_fixture.with_variant("small", |fixture| fixture.traffic.max_message_bytes = 4000);
    let create_case = |fixture: &Fixture, name, inject_tcp_fault: fn(&mut Job)| {
        fixture.create_case(name, move |job| {
            job.inject_fault((SENDER, 0), PortDown);
            job.wait_for_path(TCP);
            inject_tcp_fault(job);
            job.modify_hca((SENDER, 0), |hca| hca.ports[0].is_active = true);
            job.wait_for_path(FIRST_RAIL);
        })
    };
    vec![
        create_case(&polled_gpu_fixture, "fallback_tcp_survives_resets", |job| {
            for host_index in [SENDER, RECEIVER, SENDER] {
                job.wait_for_traffic();
                reset_connected_sockets(job, host_index, Payload);
            }
        }),
        create_case(&small_fixture, "dead_fallback_tcp_fails_back_to_rdma", |job| {
            let control_socket = list_sockets(SENDER, Control).remove(0);
            job.inject_network_fault(OtherFlowsLoss(control_socket.get_ports()));
            job.run_traffic_for(0.2);
        }),
    ]
}
