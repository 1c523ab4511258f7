//! A resumable TCP path tells a dead peer from a stopped one, and delivers after its sender closes.

use std::time::{Duration, Instant};
use std::{process, thread};

use rustnet_host::Status;
use rustnet_test::{Signal, TestCase, verify_buffer};

use crate::fault_injection::Fault::PortDown;
use crate::fault_injection::{RECEIVER, SENDER};
use crate::fixture::{Fixture, Job, WAIT_TIMEOUT, list_migrations};
use crate::network::NetworkFault::OtherFlowsLoss;
use crate::network::prepare_for_many_sockets;
use crate::sockets::SocketKind::{Any, Control, Payload};
use crate::sockets::list_sockets;
use crate::tcp_fixture::{RECONNECT_MESSAGE, Traffic, count_records, reset_connected_sockets};

/// Below the 10 s after which an unanswered reconnect ends a session.
const MAX_ERROR_LATENCY: Duration = Duration::from_secs(5);
const STOPPED_PEER_CONNECTION_COUNT: usize = 1024;
const PEER_TIMEOUT_SECONDS: f64 = 3.0;
/// Messages that complete with no receive posted.
const EAGER_MESSAGE_COUNT: usize = 24;
const EAGER_MESSAGE_BYTES: usize = 4000;

/// What a sender does once its sends have completed.
#[derive(Clone, Copy, PartialEq)]
enum SenderTermination {
    Close,
    Exit,
    CloseAndExit,
    /// No payload has reached the receiver's host by the close, and then the sockets are reset.
    CloseAndReset,
}

pub fn list_cases() -> Vec<TestCase> {
    let mut cases = vec![
        create_stopped_peer_case(Fixture::new_tcp()),
        create_stopped_peer_case(Fixture::new_mock(1)),
        create_unfinished_send_case(),
        create_eager_send_case("close", SenderTermination::Close),
        create_eager_send_case("exit", SenderTermination::Exit),
        create_eager_send_case("close_and_exit", SenderTermination::CloseAndExit),
        create_eager_send_case("close_and_reset", SenderTermination::CloseAndReset),
    ];
    let fixture = Traffic::Striped.create_fixture();
    for (host_index, role) in [(SENDER, "sender"), (RECEIVER, "receiver")] {
        let killed_host = (host_index, run_until_killed as fn(&mut Job));
        let format_name = |condition| format!("{role}_killed_{condition}_returns_remote_error");
        cases.extend([
            fixture.create_kill_case(&format_name("with_stalled_streams"), killed_host, |job| {
                stall_payload_streams(job);
                job.run_traffic_for(0.3);
                kill_peer(job);
            }),
            fixture.create_kill_case(&format_name("after_reconnect"), killed_host, |job| {
                reset_connected_sockets(job, SENDER, Any);
                job.wait_for_traffic();
                kill_peer(job);
            }),
        ]);
    }
    cases
}

fn run_until_killed(job: &mut Job) {
    job.run_traffic_for(2.0 * WAIT_TIMEOUT.as_secs_f64());
}

fn drop_payload_flows(job: &Job) {
    job.inject_network_fault(OtherFlowsLoss(list_sockets(SENDER, Control)[0].get_ports()));
}

/// New connects still get through.
fn stall_payload_streams(job: &Job) {
    for socket in list_sockets(SENDER, Payload) {
        job.inject_network_fault(socket.to_flow_loss());
    }
}

fn kill_peer(job: &mut Job) {
    job.host.peer().send_signal(Signal::KILL);
    let kill_time = Instant::now();
    let error = job.wait_for_error();
    assert_eq!(error.status, Status::RemoteError, "{error}");
    let elapsed_time = kill_time.elapsed();
    assert!(elapsed_time < MAX_ERROR_LATENCY, "the error took {elapsed_time:?}: {error}");
    job.close_comms();
}

/// Stops the receiver until every payload socket has had a zero window for twice the peer timeout.
/// With a NIC, the connections first fail over to TCP.
fn create_stopped_peer_case(fixture: Fixture) -> TestCase {
    let connect_job = |job: &mut Job| {
        prepare_for_many_sockets();
        job.open_streams(STOPPED_PEER_CONNECTION_COUNT);
    };
    let run_sender = move |job: &mut Job| {
        connect_job(job);
        if job.fixture.rail_count > 0 {
            job.inject_fault((SENDER, 0), PortDown);
        }
        job.wait_for_traffic();
        let migrations = list_migrations();
        job.host.peer().send_signal(Signal::STOP);
        job.run_traffic_for(2.0 * PEER_TIMEOUT_SECONDS);
        let sockets = list_sockets(SENDER, Any);
        job.host.peer().send_signal(Signal::CONT);
        let full_socket_count = sockets.iter().filter(|socket| socket.send_queue_bytes > 0).count();
        assert!(
            full_socket_count > STOPPED_PEER_CONNECTION_COUNT / 2,
            "only {full_socket_count} full sockets"
        );
        job.wait_for_traffic();
        assert_eq!(list_migrations(), migrations);
        job.finish_streams();
    };
    let run_receiver = move |job: &mut Job| {
        connect_job(job);
        job.finish_streams();
    };
    Fixture { connection_count: 0, ..fixture.with_links(1) }
        .set_env("NCCL_RUSTNET_PEER_TIMEOUT", PEER_TIMEOUT_SECONDS)
        .create_two_host_case(
            "stopped_peer_with_full_sockets_is_no_fault",
            run_sender,
            run_receiver,
        )
        .check_output(|outputs| {
            assert_eq!(count_records(outputs, RECONNECT_MESSAGE), 0, "reconnects")
        })
}

/// The sender completes its sends and ends. Only then does the receiver post its receives.
fn create_eager_send_case(name: &str, termination: SenderTermination) -> TestCase {
    let is_exiting =
        matches!(termination, SenderTermination::Exit | SenderTermination::CloseAndExit);
    let run_sender = move |job: &mut Job| {
        let comm = job.open_comm();
        let buffer = comm.allocate_region(EAGER_MESSAGE_BYTES, 0);
        comm.transfer_and_verify_message(buffer, 0);
        job.host.peer().wait_at_barrier("connected");
        let mut sockets_to_reset = Vec::new();
        if termination == SenderTermination::CloseAndReset {
            drop_payload_flows(job);
            sockets_to_reset =
                [SENDER, RECEIVER].map(|host_index| list_sockets(host_index, Payload)).concat();
        }
        (1..=EAGER_MESSAGE_COUNT).for_each(|seed| comm.transfer_and_verify_message(buffer, seed));
        if termination != SenderTermination::Exit {
            comm.close_comm();
        }
        if is_exiting {
            process::exit(0);
        }
        if termination == SenderTermination::CloseAndReset {
            assert!(sockets_to_reset.iter().filter(|socket| socket.reset_connection()).count() > 0);
            job.clear_faults();
        }
        job.host.peer().wait_at_barrier("closed");
        job.host.peer().wait_at_barrier("received");
    };
    let run_receiver = move |job: &mut Job| {
        let comm = job.open_comm();
        let buffer = comm.allocate_region(EAGER_MESSAGE_BYTES, 0);
        comm.transfer_and_verify_message(buffer, 0);
        job.host.peer().wait_at_barrier("connected");
        match is_exiting {
            true => job.host.peer().wait_for_exit(),
            false => job.host.peer().wait_at_barrier("closed"),
        }
        // The plugin has time to act on the close or the exit.
        thread::sleep(Duration::from_secs(1));
        for seed in 1..=EAGER_MESSAGE_COUNT {
            assert_eq!(comm.try_transfer(buffer).unwrap(), EAGER_MESSAGE_BYTES);
            verify_buffer(buffer.buffer, seed).unwrap();
        }
        comm.close_comm();
        if !is_exiting {
            job.host.peer().wait_at_barrier("received");
        }
    };
    Fixture { connection_count: 0, ..Fixture::new_tcp().with_links(1) }.create_two_host_case(
        &format!("completed_sends_arrive_after_{name}"),
        run_sender,
        run_receiver,
    )
}

/// NCCL's kernel does not wait for its last sends, so a rank can exit while they are in socket buffers.
/// The receiver's buffer is too small for them, so the sender's kernel has to go on delivering.
fn create_unfinished_send_case() -> TestCase {
    const MESSAGE_BYTES: usize = 70_000;
    const MESSAGE_COUNT: usize = 4;
    let run_sender = |job: &mut Job| {
        let comm = job.open_comm();
        let requests = (0..MESSAGE_COUNT)
            .map(|seed| comm.post_request(comm.allocate_region(MESSAGE_BYTES, seed), 0));
        for request in Vec::from_iter(requests) {
            assert!(comm.net.test(request).unwrap().is_none());
        }
        process::exit(0);
    };
    let run_receiver = |job: &mut Job| {
        let comm = job.open_comm();
        let buffer = comm.allocate_region(MESSAGE_BYTES, MESSAGE_COUNT);
        job.host.peer().wait_for_exit();
        for seed in 0..MESSAGE_COUNT {
            assert_eq!(comm.try_transfer(buffer).unwrap(), MESSAGE_BYTES);
            verify_buffer(buffer.buffer, seed).unwrap();
        }
        comm.close_comm();
    };
    Fixture { connection_count: 0, ..Fixture::new_tcp().with_links(1) }
        .set_env("NCCL_SOCKET_NTHREADS", 1)
        .set_env("NCCL_SOCKET_MIN_TASKSIZE", 1 << 20)
        .set_env("NCCL_SOCKET_SNDBUF", 1 << 20)
        .set_env("NCCL_SOCKET_RCVBUF", 32 << 10)
        .create_two_host_case("unfinished_sends_arrive_after_exit", run_sender, run_receiver)
}
