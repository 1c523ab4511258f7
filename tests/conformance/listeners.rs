//! A listener accepts any number of connections, as in both of NCCL's built-in transports.

use rustnet_host::{Comm, Handle, Status};
use rustnet_test::{TestComm, assert_never, wait_until};

use crate::fixture::{HostContext, NamedTest, list_named_tests};

pub const TESTS: &[NamedTest] = list_named_tests![
    one_handle_connects_twice_in_sequence,
    copies_of_one_handle_connect_concurrently,
    closing_a_listener_fails_its_pending_connects,
    null_context_is_accepted,
];

/// Transfers a different payload over each of `comms`, which both hosts have in the same order.
fn verify_connections(context: &HostContext, comms: Vec<Comm>) {
    let connections = Vec::from_iter(
        comms.into_iter().map(|comm| TestComm::new(&context.net, comm, context.is_sender)),
    );
    for (index, connection) in connections.iter().enumerate() {
        connection.transfer_and_verify_message(connection.allocate_region(1000, 0), 10 * index + 1);
    }
    connections.into_iter().for_each(|connection| context.close_after_barrier(connection));
}

fn accept_connections(context: &HostContext, connection_count: usize) -> Vec<Comm> {
    let net = &context.net;
    let (listener, handle) = net.listen(context.config.device_index).unwrap();
    context.peer().send_value(&handle);
    let comms = (0..connection_count)
        .map(|_| wait_until("accept", || net.accept(listener).unwrap()))
        .collect();
    assert_never("another connection", || net.accept(listener).unwrap());
    net.close_listen(listener).unwrap();
    comms
}

fn one_handle_connects_twice_in_sequence(context: &HostContext) {
    if !context.is_sender {
        return verify_connections(context, accept_connections(context, 2));
    }
    let mut handle = context.peer().receive_value();
    let mut try_connect = || context.net.connect(context.config.device_index, &mut handle).unwrap();
    let comms =
        vec![wait_until("connect", &mut try_connect), wait_until("connect", &mut try_connect)];
    verify_connections(context, comms);
}

fn copies_of_one_handle_connect_concurrently(context: &HostContext) {
    const COPY_COUNT: usize = 3;
    if !context.is_sender {
        return verify_connections(context, accept_connections(context, COPY_COUNT));
    }
    let mut connect_attempts = vec![(context.peer().receive_value::<Handle>(), None); COPY_COUNT];
    let comms = wait_until("every connect", || {
        for (handle, comm) in &mut connect_attempts {
            *comm =
                comm.or_else(|| context.net.connect(context.config.device_index, handle).unwrap());
        }
        connect_attempts.iter().map(|(_, comm)| *comm).collect()
    });
    verify_connections(context, comms);
}

fn closing_a_listener_fails_its_pending_connects(context: &HostContext) {
    let (net, device) = (&context.net, context.config.device_index);
    if context.is_sender {
        let mut handles = vec![context.peer().receive_value::<Handle>(); 2];
        assert_never("a connection", || {
            handles.iter_mut().find_map(|handle| net.connect(device, handle).unwrap())
        });
        context.wait_at_barrier("connecting");
        for handle in &mut handles {
            let connect_result =
                wait_until("connect to end", || net.connect(device, handle).transpose());
            assert_eq!(connect_result.unwrap_err().status, Status::RemoteError);
        }
    } else {
        let (listener, handle) = net.listen(device).unwrap();
        context.peer().send_value(&handle);
        context.wait_at_barrier("connecting");
        net.close_listen(listener).unwrap();
    }
    context.wait_at_barrier("rejected");
}

fn null_context_is_accepted(context: &HostContext) {
    let connection = context
        .connect_on_device(&context.net.plugin().without_init(), context.config.device_index);
    connection.transfer_and_verify_message(connection.allocate_region(1000, 0), 1);
    context.close_after_barrier(connection);
}
