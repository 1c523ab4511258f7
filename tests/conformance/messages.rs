//! The contract of `isend`, `irecv`, `iflush` and `test`.

use std::time::Duration;
use std::{fs, thread};

use rustnet_host::{Buffer, MAX_RECVS, MemoryType, RegisteredBuffer, Request, Status};
use rustnet_test::{assert_never, fill_buffer, poll_with_timeout, verify_buffer, wait_until};

use crate::fixture::{HostContext, KIB, MIB, NamedTest, Path, list_named_tests};
use crate::traffic::{
    Group, MAX_INFLIGHT_RECVS, SENTINEL_SEED, Traffic, make_single_groups, run_schedule,
};

pub const TESTS: &[NamedTest] = list_named_tests![
    boundary_sizes_transfer_intact,
    receive_may_be_larger_than_send,
    empty_message_needs_no_mr_and_consumes_receive,
    comm_accepts_32_receives_of_8_buffers,
    group_accepts_sends_in_any_order,
    group_completes_after_last_send,
    tag_matches_only_oldest_receive,
    unmatched_sends_get_backpressure,
    send_waits_for_receive,
    test_accepts_null_sizes,
    completions_may_be_optional,
    gpu_polled_receives_may_precede_sends,
    completed_send_needs_no_later_call,
    oversized_send_fails_unless_nccl_needs_truncation,
    host_memory_needs_no_flush,
    data_uses_logged_transport,
];

fn boundary_sizes_transfer_intact(context: &HostContext) {
    let boundaries = [1, 8, 64, 128, 512, 4 * KIB, 8 * KIB, 64 * KIB];
    let message_sizes: Vec<_> =
        boundaries.iter().flat_map(|boundary| [boundary - 1, *boundary, boundary + 1]).collect();
    let connection = context.connect_comm();
    run_schedule(&connection, &make_single_groups(&message_sizes));
    run_schedule(&connection, &make_single_groups(&[600 * KIB + 5]));
    context.close_after_barrier(connection);
}

fn receive_may_be_larger_than_send(context: &HostContext) {
    let groups = [&[0][..], &[1], &[9001], &[0, 77, 12_345]].map(Group::from_sizes);
    let connection = context.connect_comm();
    run_schedule(&connection, &groups.map(|group| group.with_extra_bytes(100 * KIB)));
    context.close_after_barrier(connection);
}

fn empty_message_needs_no_mr_and_consumes_receive(context: &HostContext) {
    let connection = context.connect_comm();
    let (null_region, region) = (
        RegisteredBuffer { buffer: Buffer::NULL, handle: 0 },
        connection.allocate_region(64, SENTINEL_SEED),
    );
    assert_eq!(connection.try_transfer(null_region).unwrap(), 0);
    assert_eq!(
        connection.try_transfer(if context.is_sender { null_region } else { region }).unwrap(),
        0
    );
    verify_buffer(region.buffer, SENTINEL_SEED).unwrap();
    connection.transfer_and_verify_message(region, 1);
    context.close_after_barrier(connection);
}

fn comm_accepts_32_receives_of_8_buffers(context: &HostContext) {
    let connection = context.connect_comm();
    let mut traffic =
        Traffic::new(&connection, &vec![Group::from_sizes(&[301; MAX_RECVS]); MAX_INFLIGHT_RECVS]);
    // Every receive is posted before the first send, and every send before the first test.
    for is_sender_phase in [false, true] {
        if context.is_sender == is_sender_phase {
            traffic.post_all_groups();
        }
        context.wait_at_barrier("posted");
    }
    traffic.finish_transfers(0);
    context.close_after_barrier(connection);
}

fn group_accepts_sends_in_any_order(context: &HostContext) {
    let message_sizes = [5, 0, 9000, 128, 1, 20_001, 513, 64];
    let mut schedule = Vec::new();
    for buffer_count in 1..=MAX_RECVS {
        let [mut reversed_group, mut rotated_group] =
            [(); 2].map(|()| Group::from_sizes(&message_sizes[..buffer_count]));
        reversed_group.send_order.reverse();
        rotated_group.send_order.rotate_left(buffer_count / 2);
        schedule.extend([reversed_group, rotated_group]);
    }
    let connection = context.connect_comm();
    run_schedule(&connection, &schedule);
    context.close_after_barrier(connection);
}

fn group_completes_after_last_send(context: &HostContext) {
    let connection = context.connect_comm();
    let mut traffic = Traffic::new(
        &connection,
        &[Group { send_order: vec![1, 0], ..Group::from_sizes(&[10, 9000]) }],
    );
    wait_until("the first request", || traffic.post_next_request().then_some(()));
    context.wait_at_barrier("one of two sent");
    if !context.is_sender {
        assert_never("a partial group to complete", || traffic.test_oldest_request().then_some(()));
    }
    context.wait_at_barrier("waited");
    traffic.finish_transfers(8);
    context.close_after_barrier(connection);
}

/// Two ranks share the connection, and one of them is a step ahead.
fn tag_matches_only_oldest_receive(context: &HostContext) {
    let connection = context.connect_comm();
    let seeds = [[1, 2], [3, 4]];
    let allocate_region = |seed| {
        connection.allocate_region(20 * KIB, if context.is_sender { seed } else { SENTINEL_SEED })
    };
    let [[first_tag7_region, first_tag9_region], [second_tag7_region, second_tag9_region]] =
        seeds.map(|group_seeds| group_seeds.map(allocate_region));
    if context.is_sender {
        context.wait_at_barrier("both receives posted");
        let mut requests = vec![connection.post_request(first_tag7_region, 7)];
        let early_request = poll_with_timeout(Duration::from_millis(30), || {
            connection.try_post_request(second_tag7_region, 7).unwrap()
        });
        assert!(
            early_request.is_none() || context.fixture.path == Path::Tcp,
            "isend accepted a second send for tag 7 of the oldest receive"
        );
        requests.push(connection.post_request(first_tag9_region, 9));
        requests
            .push(early_request.unwrap_or_else(|| connection.post_request(second_tag7_region, 7)));
        requests.push(connection.post_request(second_tag9_region, 9));
        requests.into_iter().for_each(|request| _ = connection.wait_for_request(request));
    } else {
        let recv_groups = [
            [(first_tag7_region, 7), (first_tag9_region, 9)],
            [(second_tag7_region, 7), (second_tag9_region, 9)],
        ];
        let requests = recv_groups.map(|group| connection.post_group(&group));
        context.wait_at_barrier("both receives posted");
        requests.into_iter().for_each(|request| _ = connection.wait_for_request(request));
        for (region, seed) in
            [first_tag7_region, first_tag9_region, second_tag7_region, second_tag9_region]
                .into_iter()
                .zip(1..)
        {
            verify_buffer(region.buffer, seed).unwrap();
        }
    }
    context.close_after_barrier(connection);
}

/// TCP accepts sends before their receives are posted, and must bound the number of unmatched
/// sends.
fn unmatched_sends_get_backpressure(context: &HostContext) {
    const MAX_SENDS: usize = 512;
    let connection = context.connect_comm();
    let allocate_region = |seed| {
        connection.allocate_region(256 * KIB, if context.is_sender { seed } else { SENTINEL_SEED })
    };
    let (leading_region, lagging_region) = (allocate_region(1), allocate_region(2));
    if context.is_sender {
        let post_unmatched_send = || {
            poll_with_timeout(Duration::from_millis(200), || {
                connection.try_post_request(leading_region, 7).unwrap()
            })
        };
        context.wait_at_barrier("posted");
        let sent_count = (0..MAX_SENDS)
            .map_while(|_| post_unmatched_send())
            .inspect(|request| _ = connection.wait_for_request(*request))
            .count();
        assert!(sent_count < MAX_SENDS, "no backpressure after {MAX_SENDS} unmatched sends");
        context.peer().send_value(&sent_count);
        connection.wait_for_request(connection.post_request(lagging_region, 9));
        connection.wait_for_request(connection.post_request(leading_region, 7));
    } else {
        let group_request = connection.post_group(&[(leading_region, 7), (lagging_region, 9)]);
        context.wait_at_barrier("posted");
        connection.wait_for_request(group_request);
        verify_buffer(lagging_region.buffer, 2).unwrap();
        for _ in 0..context.peer().receive_value::<usize>() {
            verify_buffer(leading_region.buffer, 1).unwrap();
            fill_buffer(leading_region.buffer, SENTINEL_SEED);
            connection.wait_for_request(connection.post_request(leading_region, 7));
        }
        verify_buffer(leading_region.buffer, 1).unwrap();
    }
    context.close_after_barrier(connection);
}

/// While `isend` returns no request NCCL makes no other call, so `isend` alone must detect the
/// receive.
fn send_waits_for_receive(context: &HostContext) {
    let connection = context.connect_comm();
    let mut traffic = Traffic::new(&connection, &make_single_groups(&[1000]));
    if context.is_sender {
        let post_result = poll_with_timeout(Duration::from_millis(30), || {
            traffic.post_next_request().then_some(())
        });
        assert!(
            post_result.is_none() || context.fixture.path == Path::Tcp,
            "isend accepted an RDMA send before its CTS"
        );
    }
    context.wait_at_barrier("tried early");
    traffic.finish_transfers(1);
    context.close_after_barrier(connection);
}

fn test_accepts_null_sizes(context: &HostContext) {
    let connection = context.connect_comm();
    let region = connection.allocate_region(100, if context.is_sender { 1 } else { SENTINEL_SEED });
    connection.wait_for_request(Request { buffer_count: 0, ..connection.post_request(region, 0) });
    verify_buffer(region.buffer, 1).unwrap();
    context.close_after_barrier(connection);
}

fn completions_may_be_optional(context: &HostContext) {
    let make_group = |group_index| match group_index % 7 {
        3 => Group::from_sizes(&[group_index]),
        5 => Group::new_gpu_polled(0),
        _ => Group::new_gpu_polled(128 * (group_index % 9 + 1)).with_extra_bytes(256),
    };
    let connection = context.connect_comm();
    run_schedule(&connection, &Vec::from_iter((0..100).map(make_group)));
    context.close_after_barrier(connection);
}

/// Receives that complete early let NCCL post more than any ring holds before the first send.
fn gpu_polled_receives_may_precede_sends(context: &HostContext) {
    let connection = context.connect_comm();
    let step_count = if context.fixture.abi_version >= 9 { 300 } else { 40 };
    let mut traffic = Traffic::new(&connection, &vec![Group::new_gpu_polled(16); step_count]);
    let mut has_made_progress = !context.is_sender;
    while has_made_progress {
        has_made_progress = poll_with_timeout(Duration::from_millis(20), || {
            traffic.poll_requests_once(8).then_some(())
        })
        .is_some();
    }
    context.wait_at_barrier("receive queue full");
    traffic.finish_transfers(8);
    context.close_after_barrier(connection);
}

/// The sender makes no more calls, or closes, once its send completes. The receiver tests late.
fn completed_send_needs_no_later_call(context: &HostContext) {
    let large_bytes = if context.fixture.is_soft_roce() { 100 * KIB } else { 3 * MIB };
    for (message_bytes, does_sender_close) in
        [(1, false), (large_bytes, false), (1, true), (large_bytes, true)]
    {
        let connection = context.connect_comm();
        let mut traffic = Traffic::new(&connection, &make_single_groups(&[message_bytes]));
        traffic.post_all_groups();
        if !context.is_sender {
            thread::sleep(Duration::from_millis(20));
        }
        traffic.finish_transfers(1);
        if context.is_sender && does_sender_close {
            connection.close_comm();
            context.wait_at_barrier("finished");
        } else {
            context.close_after_barrier(connection);
        }
    }
}

fn oversized_send_fails_unless_nccl_needs_truncation(context: &HostContext) {
    let (send_bytes, recv_bytes) = (5003, 4001);
    // NCCL 2.20 to 2.23 post a whole registered buffer if the sender's device reports
    // `regIsGlobal`.
    let is_local_global =
        context.net.get_properties(context.config.device_index).unwrap().reg_is_global == Some(1);
    context.peer().send_value(&is_local_global);
    let is_remote_global: bool = context.peer().receive_value();
    let is_truncated = context.fixture.abi_version == 8
        && if context.is_sender { is_local_global } else { is_remote_global };

    let connection = context.connect_comm();
    let region = connection.allocate_region(send_bytes, 1);
    if !context.is_sender {
        fill_buffer(region.buffer.slice(0, recv_bytes), SENTINEL_SEED);
        fill_buffer(region.buffer.slice(recv_bytes, send_bytes - recv_bytes), SENTINEL_SEED);
    }
    let transfer_result = connection.try_transfer(if context.is_sender {
        region
    } else {
        region.slice(0, recv_bytes)
    });
    if is_truncated {
        assert_eq!(transfer_result.unwrap(), recv_bytes);
        verify_buffer(region.buffer.slice(0, recv_bytes), 1).unwrap();
        run_schedule(&connection, &make_single_groups(&[999]));
    } else if context.is_sender == (context.fixture.path == Path::Rdma) {
        let error = transfer_result.unwrap_err();
        assert_eq!(error.status, Status::InvalidUsage, "{error}");
        assert!(error.reason.contains("5003") && error.reason.contains("4001"), "{error}");
    } else if !context.is_sender {
        assert_ne!(transfer_result.unwrap_err().status, Status::ContractViolation);
    }
    context.wait_at_barrier("transfer ended");
    if !context.is_sender {
        verify_buffer(region.buffer.slice(recv_bytes, send_bytes - recv_bytes), SENTINEL_SEED)
            .unwrap();
    }
    connection.close_comm();
}

fn host_memory_needs_no_flush(context: &HostContext) {
    let mut connection = context.connect_comm();
    connection.memory_type = MemoryType::Host;
    let region = connection.allocate_region(100, SENTINEL_SEED);
    connection.transfer_and_verify_message(region, 1);
    if !context.is_sender {
        assert_eq!(context.net.iflush(connection.comm, &[region]).unwrap(), None);
    }
    context.close_after_barrier(connection);
}

fn data_uses_logged_transport(context: &HostContext) {
    let message_bytes = 256 * KIB;
    let connection = context.connect_comm();
    let region = connection.allocate_region(message_bytes, SENTINEL_SEED);
    let initial_byte_count = read_nic_byte_count(context);
    context.wait_at_barrier("counters read");
    connection.transfer_and_verify_message(region, 1);
    context.wait_at_barrier("transferred");
    let nic_bytes = read_nic_byte_count(context) - initial_byte_count;
    match context.fixture.path {
        Path::Rdma => {
            assert!(nic_bytes >= message_bytes as u64, "the NIC counted only {nic_bytes} bytes")
        }
        // A NIC may stage GPU memory, but carries no other bytes of a TCP connection.
        Path::Tcp => {
            assert!(
                nic_bytes == 0 || context.config.memory_type == MemoryType::Cuda,
                "{nic_bytes} bytes"
            )
        }
    }
    context.close_after_barrier(connection);
}

/// Returns the bytes that this host's NIC sent or received, from a counter independent of the
/// plugin.
fn read_nic_byte_count(context: &HostContext) -> u64 {
    let Some(hca_name) = &context.config.verbs_device_name else {
        let counters =
            if context.config.env.has_nics() { context.get_nic_counters() } else { <_>::default() };
        return match (context.is_sender, context.config.memory_type) {
            (true, MemoryType::Host) => counters.bytes_sent,
            (true, MemoryType::Cuda) => counters.gpu_bytes_sent,
            (false, MemoryType::Host) => counters.bytes_received,
            (false, MemoryType::Cuda) => counters.gpu_bytes_received,
        };
    };
    let (device, port) = hca_name.split_once(':').unwrap_or((hca_name, "1"));
    let port_dir = format!("/sys/class/infiniband/{device}/ports/{port}");
    let read_trimmed_file = |path| fs::read_to_string(path).map(|text| text.trim().to_owned());
    let (port_direction, netdev_direction) =
        if context.is_sender { ("xmit", "tx") } else { ("rcv", "rx") };
    if let Ok(word_count_text) =
        read_trimmed_file(format!("{port_dir}/counters/port_{port_direction}_data"))
    {
        return 4 * word_count_text.parse::<u64>().unwrap();
    }
    // Soft-RoCE's packets are counted by the underlying network interface.
    let netdev = read_trimmed_file(format!("{port_dir}/gid_attrs/ndevs/0")).unwrap();
    read_trimmed_file(format!("/sys/class/net/{netdev}/statistics/{netdev_direction}_bytes"))
        .unwrap()
        .parse()
        .unwrap()
}
