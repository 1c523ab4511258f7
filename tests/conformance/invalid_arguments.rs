//! An invalid argument returns an error that names the cause, and never causes a crash or a hang.

use std::fmt::Debug;

use rustnet_host::{Buffer, Comm, Handle, Listener, MAX_RECVS, RegisteredBuffer, Request, Status};
use rustnet_test::{assert_never, wait_until};

use crate::fixture::{HostContext, KIB, NamedTest, list_named_tests};
use crate::traffic::{make_single_groups, run_schedule};

pub const TESTS: &[NamedTest] = list_named_tests![
    unknown_device_is_rejected,
    foreign_connect_handle_is_rejected,
    corrupted_connect_handle_fails,
    invalid_handles_are_rejected,
    stale_handles_are_rejected,
    invalid_buffers_are_rejected,
];

/// Asserts that `call_result` is `InvalidArgument` or `InvalidUsage`, with a reason that contains
/// `cause`.
#[track_caller]
pub fn assert_rejected<T: Debug>(call_result: rustnet_host::Result<T>, cause: &str) {
    let error = call_result.unwrap_err();
    assert!(matches!(error.status, Status::InvalidArgument | Status::InvalidUsage), "{error}");
    assert!(error.reason.contains(cause), "the reason should mention {cause:?}: {error}");
}

fn unknown_device_is_rejected(context: &HostContext) {
    let net = &context.net;
    let (listener, handle) = net.listen(context.config.device_index).unwrap();
    for device in [-1, net.get_device_count().unwrap(), i32::MAX, i32::MIN] {
        let cause = format!("device {device}");
        assert_rejected(net.get_properties(device), &cause);
        assert_rejected(net.listen(device), &cause);
        assert_rejected(net.connect(device, &mut handle.clone()), &cause);
    }
    net.close_listen(listener).unwrap();
}

/// Ranks never compare network names, so another plugin's handle is passed directly to `connect`.
fn foreign_connect_handle_is_rejected(context: &HostContext) {
    let random_bytes = Buffer::allocate_host(128).unwrap();
    random_bytes.fill_pattern(1);
    // NCCL's built-in handles begin with a socket address: here AF_INET, port 9 of 127.0.0.1.
    let built_in_handle_bytes = vec![2, 0, 0, 9, 127, 0, 0, 1];
    for bytes in [vec![0; 128], vec![0xff; 128], random_bytes.read_bytes(), built_in_handle_bytes] {
        assert_rejected(
            context.net.connect(context.config.device_index, &mut Handle(bytes)),
            "rustnet",
        );
    }
}

/// Only a byte that differs between two handles of one process is changed, so the address stays
/// valid.
fn corrupted_connect_handle_fails(context: &HostContext) {
    let (net, device) = (&context.net, context.config.device_index);
    if context.is_sender {
        let mut handle: Handle = context.peer().receive_value();
        let connect_result =
            wait_until("connect to end", || net.connect(device, &mut handle).transpose());
        assert_ne!(connect_result.unwrap_err().status, Status::ContractViolation);
        return context.wait_at_barrier("rejected");
    }
    let [(first_listener, mut handle), (second_listener, other_handle)] =
        [(); 2].map(|()| net.listen(device).unwrap());
    let differing_offsets =
        Vec::from_iter((0..128).filter(|&offset| handle.0[offset] != other_handle.0[offset]));
    assert!(differing_offsets.len() >= 4, "two handles should differ in at least 4 bytes");
    handle.0[differing_offsets[differing_offsets.len() / 2]] ^= 1;
    context.peer().send_value(&handle);
    context.wait_at_barrier("rejected");
    assert_never("a connection", || {
        net.accept(first_listener).unwrap().or(net.accept(second_listener).unwrap())
    });
    [first_listener, second_listener]
        .into_iter()
        .for_each(|listener| net.close_listen(listener).unwrap());
}

fn invalid_handles_are_rejected(context: &HostContext) {
    let (net, connection) = (&context.net, context.connect_comm());
    let region = connection.allocate_region(KIB, 1);
    for id in [0xdead_beef_usize, usize::MAX, region.buffer.address()] {
        assert_rejected(net.isend(Comm(id), region, 0), "");
        assert_rejected(net.irecv(Comm(id), &[(region, 0)]), "");
        assert_rejected(net.reg_mr(Comm(id), region.buffer), "");
        assert_rejected(
            net.dereg_mr(connection.comm, RegisteredBuffer { handle: id, ..region }),
            "",
        );
        assert_rejected(net.test(Request { id, buffer_count: 1 }), "");
        assert_rejected(net.accept(Listener(id)), "");
        assert_rejected(net.close_listen(Listener(id)), "");
        assert_rejected(net.close_send(Comm(id)), "");
        assert_rejected(net.close_recv(Comm(id)), "");
    }
    assert_rejected(net.test(Request { id: 0, buffer_count: 1 }), "");
    assert_rejected(net.isend(Comm(0), region, 0), "");
    assert_rejected(net.accept(Listener(0)), "");
    run_schedule(&connection, &make_single_groups(&[1000]));
    context.close_after_barrier(connection);
}

/// Each stale handle is used after a new object could have reused its slot.
fn stale_handles_are_rejected(context: &HostContext) {
    let net = &context.net;
    let closed_connection = context.connect_comm();
    let closed_comm = closed_connection.comm;
    context.close_after_barrier(closed_connection);
    let connection = context.connect_comm();
    let deregistered_region = net.reg_mr(connection.comm, connection.allocate_buffer(KIB)).unwrap();
    net.dereg_mr(connection.comm, deregistered_region).unwrap();
    let region = connection.register_buffer(deregistered_region.buffer);
    let completed_request = connection.post_request(region, 0);
    connection.wait_for_request(completed_request);
    let pending_request = connection.post_request(region, 0);

    assert_rejected(net.test(completed_request), "");
    assert_rejected(net.reg_mr(closed_comm, region.buffer), "");
    assert_rejected(net.close_send(closed_comm), "");
    assert_rejected(net.close_recv(closed_comm), "");
    assert_rejected(net.dereg_mr(connection.comm, deregistered_region), "");
    connection.wait_for_request(pending_request);
    context.wait_at_barrier("done");
    assert_rejected(connection.try_post_request(deregistered_region, 0), "");
    context.close_after_barrier(connection);
}

fn invalid_buffers_are_rejected(context: &HostContext) {
    let (net, connection) = (&context.net, context.connect_comm());
    let full_buffer = connection.allocate_buffer(64 * KIB);
    let region = connection.register_buffer(full_buffer.slice(0, 16 * KIB));
    assert_rejected(
        connection.try_post_request(RegisteredBuffer { handle: 0, ..region }, 0),
        "no memory handle",
    );
    assert_rejected(
        connection.try_post_request(RegisteredBuffer { buffer: full_buffer, ..region }, 0),
        "regist",
    );
    let oversized_buffer = Buffer::allocate_host((1 << 30) + 1).unwrap();
    assert_rejected(
        connection.try_post_request(RegisteredBuffer { buffer: oversized_buffer, ..region }, 0),
        "1073741825",
    );
    if context.is_sender {
        assert_rejected(net.irecv(connection.comm, &[(region, 0)]), "");
    } else {
        assert_rejected(net.isend(connection.comm, region, 0), "");
        assert_rejected(net.irecv(connection.comm, &[]), "");
        assert_rejected(
            net.irecv(
                connection.comm,
                &Vec::from_iter((0..=MAX_RECVS as i32).map(|tag| (region, tag))),
            ),
            "9",
        );
    }
    context.close_after_barrier(connection);
}
