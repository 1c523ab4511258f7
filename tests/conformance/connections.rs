//! Connection set-up, concurrent use and teardown.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use rustnet_host::{Buffer, Comm, MemoryType, RegisteredBuffer, Status, log};
use rustnet_test::{
    Signal, TestComm, assert_never, fill_buffer, gpu, poll_with_timeout, verify_buffer, wait_until,
};

use crate::fixture::{HostContext, KIB, NamedTest, list_named_tests};
use crate::traffic::{
    SENTINEL_SEED, Traffic, make_sample_schedule, make_single_groups, run_schedule,
};

pub const TESTS: &[NamedTest] = list_named_tests![
    connect_may_start_long_before_accept,
    only_connected_listener_accepts,
    concurrent_connects_select_same_connection,
    connecting_to_a_closed_listener_fails,
    connect_succeeds_during_traffic,
    stalled_connection_blocks_no_other,
    communicators_run_in_parallel,
    registration_runs_concurrently_with_data_calls,
    repeated_registration_of_buffer_succeeds,
    null_handles_close_and_deregister,
    peer_close_on_idle_comm_logs_no_error,
    peer_close_fails_pending_request,
    deregistered_memory_is_not_written,
    abort_with_traffic_in_flight_stops_writes,
    close_does_not_wait_for_the_peer,
];

fn connect_may_start_long_before_accept(context: &HostContext) {
    let (net, device) = (&context.net, context.config.device_index);
    let comm = if context.is_sender {
        let mut handle = context.peer().receive_value();
        let mut try_connect = || net.connect(device, &mut handle).unwrap();
        let comm_before_accept = poll_with_timeout(Duration::from_millis(100), &mut try_connect);
        context.wait_at_barrier("connecting");
        comm_before_accept.unwrap_or_else(|| wait_until("connect", try_connect))
    } else {
        let (listener, handle) = net.listen(device).unwrap();
        context.peer().send_value(&handle);
        context.wait_at_barrier("connecting");
        let comm = wait_until("accept", || net.accept(listener).unwrap());
        net.close_listen(listener).unwrap();
        comm
    };
    let connection = TestComm::new(net, comm, context.is_sender);
    run_schedule(&connection, &make_single_groups(&[1000]));
    context.close_after_barrier(connection);
}

/// NCCL listens once for every connection that shares a comm, and connects to only one listener.
fn only_connected_listener_accepts(context: &HostContext) {
    let mut unused_listeners = Vec::new();
    if !context.is_sender {
        unused_listeners
            .extend((0..5).map(|_| context.net.listen(context.config.device_index).unwrap().0));
    }
    let connection = context.connect_comm();
    assert_never("a connection", || {
        unused_listeners.iter().find_map(|&listener| context.net.accept(listener).unwrap())
    });
    unused_listeners.into_iter().for_each(|listener| context.net.close_listen(listener).unwrap());
    run_schedule(&connection, &make_single_groups(&[1000]));
    context.close_after_barrier(connection);
}

/// Under PXN, NCCL before 2.27 makes several connections at once for one shared comm. Each side
/// keeps the first that completes.
fn concurrent_connects_select_same_connection(context: &HostContext) {
    let (net, device) = (&context.net, context.config.device_index);
    let (selected_index, comm) = if context.is_sender {
        let mut handles = [context.peer().receive_value(), context.peer().receive_value()];
        let mut try_connect =
            |index: usize| Some((index, net.connect(device, &mut handles[index]).unwrap()?));
        wait_until("connect", || [0, 1].into_iter().find_map(&mut try_connect))
    } else {
        let listeners = [(); 2].map(|()| net.listen(device).unwrap());
        listeners.iter().for_each(|(_, handle)| context.peer().send_value(handle));
        let try_accept = |index: usize| Some((index, net.accept(listeners[index].0).unwrap()?));
        let first_accepted_comm = wait_until("accept", || [1, 0].into_iter().find_map(try_accept));
        listeners.iter().for_each(|(listener, _)| net.close_listen(*listener).unwrap());
        first_accepted_comm
    };
    context.peer().send_value(&selected_index);
    assert_eq!(context.peer().receive_value::<usize>(), selected_index);
    let connection = TestComm::new(net, comm, context.is_sender);
    run_schedule(&connection, &make_single_groups(&[1000]));
    context.close_after_barrier(connection);
}

fn connecting_to_a_closed_listener_fails(context: &HostContext) {
    let (net, device) = (&context.net, context.config.device_index);
    if context.is_sender {
        let mut handle = context.peer().receive_value();
        let connect_result =
            wait_until("connect to end", || net.connect(device, &mut handle).transpose());
        assert_ne!(connect_result.unwrap_err().status, Status::ContractViolation);
    } else {
        let (listener, handle) = net.listen(device).unwrap();
        net.close_listen(listener).unwrap();
        context.peer().send_value(&handle);
    }
    context.wait_at_barrier("rejected");
}

fn connect_succeeds_during_traffic(context: &HostContext) {
    let first_connection = context.connect_comm();
    let mut traffic = Traffic::new(&first_connection, &make_single_groups(&[30 * KIB; 8]));
    traffic.post_all_groups();
    let second_connection = context.connect_comm();
    traffic.finish_transfers(8);
    run_schedule(&second_connection, &make_single_groups(&[1000]));
    context.close_after_barrier(first_connection);
    run_schedule(&second_connection, &make_single_groups(&[2000]));
    context.close_after_barrier(second_connection);
}

fn stalled_connection_blocks_no_other(context: &HostContext) {
    let (stalled_connection, other_connection) = (context.connect_comm(), context.connect_comm());
    // More than the kernel would buffer, with no receive posted for it.
    let message_bytes = if context.fixture.is_soft_roce() { 8 * KIB } else { 2048 * KIB };
    let mut stalled_traffic =
        Traffic::new(&stalled_connection, &make_single_groups(&[message_bytes; 4]));
    if context.is_sender {
        poll_with_timeout(Duration::from_millis(30), || {
            stalled_traffic.poll_requests_once(8);
            None::<()>
        });
    }
    run_schedule(&other_connection, &make_sample_schedule());
    context.close_after_barrier(other_connection);
    stalled_traffic.finish_transfers(8);
    context.close_after_barrier(stalled_connection);
}

fn communicators_run_in_parallel(context: &HostContext) {
    // Before v11 a process has one init for all of its communicators.
    let init_second_context = || context.net.plugin().init().unwrap();
    let second_net =
        if context.fixture.abi_version >= 11 { init_second_context() } else { context.net.clone() };
    let connections = [
        context.connect_comm(),
        context.connect_on_device(&second_net, context.config.device_index),
    ];
    let [first_connection, second_connection] = thread::scope(|scope| {
        let run_traffic = |connection: TestComm| {
            init_thread(connection.memory_type);
            run_schedule(&connection, &make_sample_schedule());
            connection
        };
        connections
            .map(|connection| scope.spawn(move || run_traffic(connection)))
            .map(|thread| thread.join().unwrap())
    });
    context.close_after_barrier(second_connection);
    second_net.finalize().unwrap();
    run_schedule(&first_connection, &make_single_groups(&[1000]));
    context.close_after_barrier(first_connection);
}

fn init_thread(memory_type: MemoryType) {
    if memory_type == MemoryType::Cuda {
        gpu::init_cuda();
    }
}

fn registration_runs_concurrently_with_data_calls(context: &HostContext) {
    let connection = context.connect_comm();
    let traffic = Traffic::new(&connection, &make_single_groups(&[3001; 60]));
    let (net, comm, extra_buffer, is_traffic_done) = (
        &connection.net,
        connection.comm,
        connection.allocate_buffer(64 * KIB),
        AtomicBool::new(false),
    );
    thread::scope(|scope| {
        scope.spawn(|| {
            init_thread(extra_buffer.memory_type());
            wait_until("the traffic to end", || {
                let regions = [extra_buffer.slice(0, KIB), extra_buffer]
                    .map(|subrange| net.reg_mr(comm, subrange));
                for region in regions {
                    net.dereg_mr(comm, region.unwrap()).unwrap();
                }
                is_traffic_done.load(Ordering::Relaxed).then_some(())
            });
        });
        traffic.finish_transfers(8);
        is_traffic_done.store(true, Ordering::Relaxed);
    });
    context.close_after_barrier(connection);
}

/// Connections share a pool, and NCCL 2.20 registers a subrange of a user buffer for each
/// operation.
fn repeated_registration_of_buffer_succeeds(context: &HostContext) {
    let (first_connection, second_connection) = (context.connect_comm(), context.connect_comm());
    let pool = first_connection.allocate_buffer(64 * KIB);
    let [first_region, second_region] =
        [&first_connection, &second_connection].map(|connection| connection.register_buffer(pool));
    first_connection.transfer_and_verify_message(first_region, 1);
    context.close_after_barrier(first_connection);
    for step_index in 1..4 {
        let subrange = context
            .net
            .reg_mr(second_connection.comm, pool.slice(step_index * 5001, 7001))
            .unwrap();
        assert_ne!(subrange.handle, 0, "NCCL treats a null memory handle as a failure");
        second_connection.transfer_and_verify_message(subrange, 10 * step_index);
        context.net.dereg_mr(second_connection.comm, subrange).unwrap();
    }
    second_connection.transfer_and_verify_message(second_region, 50);
    context.close_after_barrier(second_connection);
}

/// NCCL tears down a failed connection as if it had been established.
fn null_handles_close_and_deregister(context: &HostContext) {
    let connection = context.connect_comm();
    let null_region = RegisteredBuffer { buffer: Buffer::NULL, handle: 0 };
    context.net.close_send(Comm(0)).unwrap();
    context.net.close_recv(Comm(0)).unwrap();
    context.net.dereg_mr(Comm(0), null_region).unwrap();
    context.net.dereg_mr(connection.comm, null_region).unwrap();
    run_schedule(&connection, &make_single_groups(&[1000]));
    context.close_after_barrier(connection);
}

fn peer_close_on_idle_comm_logs_no_error(context: &HostContext) {
    let count_warnings = || log::get_records().iter().filter(|record| record.is_warning()).count();
    let initial_warning_count = count_warnings();
    for does_sender_close_first in [true, false] {
        let connection = context.connect_comm();
        run_schedule(&connection, &make_single_groups(&[1000]));
        if context.is_sender == does_sender_close_first {
            context.close_after_barrier(connection);
            context.wait_at_barrier("closed");
        } else {
            context.wait_at_barrier("finished");
            context.wait_at_barrier("closed");
            assert_never("an error", || (count_warnings() > initial_warning_count).then_some(()));
            connection.close_comm();
        }
    }
    assert_eq!(count_warnings(), initial_warning_count);
}

fn peer_close_fails_pending_request(context: &HostContext) {
    for does_sender_close in [true, false] {
        let connection = context.connect_comm();
        if context.is_sender == does_sender_close {
            context.close_after_barrier(connection);
        } else {
            expect_remote_error(connection, || context.wait_at_barrier("finished"));
        }
        context.wait_at_barrier("error reported");
    }
}

/// Posts a request on `connection`, calls `disconnect_peer`, and expects `Status::RemoteError`.
pub fn expect_remote_error(connection: TestComm, disconnect_peer: impl FnOnce()) {
    let region = connection.allocate_region(64 * KIB, 1);
    let mut request = connection.try_post_request(region, 0).unwrap();
    disconnect_peer();
    // A TCP send can complete before the loss is detected, so the sender may need several.
    let error = wait_until("the loss to be reported", || {
        let poll_result = match request {
            None => connection.try_post_request(region, 0),
            Some(posted_request) => connection
                .net
                .test(posted_request)
                .map(|sizes| sizes.is_none().then_some(posted_request)),
        };
        assert!(
            connection.is_sender || !matches!(poll_result, Ok(None)),
            "a receive finished with no send"
        );
        poll_result.map(|next_request| request = next_request).err()
    });
    assert_eq!(error.status, Status::RemoteError, "{error}");
    connection.close_comm();
}

/// NCCL frees a buffer straight after deregistering it, and closes the connection only later.
fn deregistered_memory_is_not_written(context: &HostContext) {
    for is_gpu_polled in [false, true] {
        let connection = context.connect_comm();
        let region =
            connection.allocate_region(32 * KIB, if context.is_sender { 1 } else { SENTINEL_SEED });
        if !context.is_sender {
            let post_polled_receive =
                || context.net.irecv_polled(connection.comm, region, 0).unwrap();
            let request = if is_gpu_polled {
                wait_until("a request", post_polled_receive)
            } else {
                connection.post_request(region, 0)
            };
            // A GPU-polled receive may complete before its message arrives.
            context.net.test(request).unwrap();
            connection.deregister_all_mrs();
        }
        context.wait_at_barrier("deregistered");
        // The send may fail, complete or never be accepted. Only its effect on memory is checked.
        let timeout = Duration::from_millis(50);
        if context.is_sender
            && let Some(Ok(request)) =
                poll_with_timeout(timeout, || connection.try_post_request(region, 0).transpose())
        {
            poll_with_timeout(timeout, || context.net.test(request).transpose());
        }
        context.wait_at_barrier("tried to send");
        if !context.is_sender {
            assert_never("a write", || verify_buffer(region.buffer, SENTINEL_SEED).err());
        }
        connection.close_comm();
    }
}

fn abort_with_traffic_in_flight_stops_writes(context: &HostContext) {
    let message_bytes = if context.fixture.is_soft_roce() { 64 * KIB } else { 1024 * KIB };
    let connection = context.connect_comm();
    let region = connection.allocate_region(8 * message_bytes, 1);
    for slot_index in 0..8 {
        connection.post_request(region.slice(slot_index * message_bytes, message_bytes), 0);
    }
    context.wait_at_barrier("in flight");
    connection.deregister_all_mrs();
    fill_buffer(region.buffer, SENTINEL_SEED);
    connection.close_comm();
    context.wait_at_barrier("aborted");
    assert_never("a late write", || verify_buffer(region.buffer, SENTINEL_SEED).err());

    let next_connection = context.connect_comm();
    run_schedule(&next_connection, &make_single_groups(&[1000]));
    context.close_after_barrier(next_connection);
}

fn close_does_not_wait_for_the_peer(context: &HostContext) {
    for does_sender_close in [true, false] {
        let connection = context.connect_comm();
        let region = connection.allocate_region(64 * KIB, 1);
        context.wait_at_barrier("connected");
        if context.is_sender == does_sender_close {
            context.peer().send_signal(Signal::STOP);
            connection.try_post_request(region, 0).unwrap();
            connection.close_comm();
            context.peer().send_signal(Signal::CONT);
            context.wait_at_barrier("finished");
        } else {
            context.close_after_barrier(connection);
        }
    }
}
