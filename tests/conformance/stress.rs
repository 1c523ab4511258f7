//! Stress cases, which are too slow to repeat in every ABI version.

use std::time::{Duration, Instant};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use rustnet_host::{Buffer, MAX_RECVS, MemoryType};
use rustnet_test::TestCase;

use crate::allocations;
use crate::connections::expect_remote_error;
use crate::fixture::{Fixture, HostContext, KIB, MIB};
use crate::traffic::{
    Group, MAX_INFLIGHT_RECVS, Message, Traffic, get_footprint_bytes, make_single_groups,
    run_schedule,
};

pub fn list_cases(fixture: &Fixture) -> Vec<TestCase> {
    let uses_host_memory =
        fixture.host_configs.iter().all(|config| config.memory_type == MemoryType::Host);
    let mut cases = vec![
        fixture.make_two_host_case(
            "random_schedules_transfer_intact",
            random_schedules_transfer_intact,
        ),
        fixture
            .make_two_host_case("large_messages_transfer_intact", large_messages_transfer_intact),
        fixture.make_killed_host_case(
            "killed_sender_fails_receives",
            0,
            killed_peer_fails_requests,
        ),
        fixture.make_killed_host_case("killed_receiver_fails_sends", 1, killed_peer_fails_requests),
    ];
    if matches!(fixture.name, "infiniband" | "tcp_workers" | "verbs") {
        let ignore_reason = "Soft-RoCE would pin more memory than a guest has";
        cases.extend([
            fixture
                .make_two_host_case(
                    "message_of_1_gib_transfers_intact",
                    message_of_1_gib_transfers_intact,
                )
                .ignore_if(fixture.is_soft_roce(), ignore_reason),
            fixture
                .make_two_host_case(
                    "mr_over_4_gib_transfers_intact",
                    mr_over_4_gib_transfers_intact,
                )
                .ignore_if(fixture.is_soft_roce(), ignore_reason),
        ]);
    }
    if uses_host_memory || fixture.name == "gpudirect" {
        cases.push(
            fixture.make_two_host_case("no_allocation_per_message", no_allocation_per_message),
        );
    }
    cases
}

fn make_group_strategy(max_bytes: usize) -> impl Strategy<Value = Group> {
    let size_strategy =
        prop_oneof![1 => Just(0), 4 => 1..600_usize, 3 => 600..20 * KIB, 1 => 0..max_bytes];
    let extra_bytes_strategy = prop_oneof![Just(0), 1..5000_usize];
    let message_strategy = (size_strategy, extra_bytes_strategy)
        .prop_map(|(size_bytes, extra_bytes)| Message { size_bytes, extra_bytes });
    let messages_strategy =
        prop_oneof![vec(message_strategy.clone(), 1), vec(message_strategy, 1..=MAX_RECVS)];
    (messages_strategy, any::<bool>()).prop_flat_map(|(messages, is_gpu_polled)| {
        let is_gpu_polled = is_gpu_polled && messages.len() == 1;
        let order_strategy = Just(Vec::from_iter(0..messages.len())).prop_shuffle();
        order_strategy.prop_map(move |send_order| Group {
            messages: messages.clone(),
            send_order,
            is_gpu_polled,
        })
    })
}

/// Both hosts generate the same schedules from the same seed.
pub fn random_schedules_transfer_intact(context: &HostContext) {
    let connection = context.connect_comm();
    let (schedule_count, max_bytes) =
        if context.fixture.is_soft_roce() { (4, 100 * KIB) } else { (12, 700 * KIB) };
    let strategy = (
        vec(make_group_strategy(max_bytes), 1..50),
        1..=MAX_INFLIGHT_RECVS,
        MAX_RECVS..=MAX_INFLIGHT_RECVS * MAX_RECVS,
    );
    let mut runner = TestRunner::deterministic();
    let samples = Vec::from_iter(
        (0..schedule_count).map(|_| strategy.new_tree(&mut runner).unwrap().current()),
    );
    // As in NCCL, the connection's buffers are one allocation that is reused.
    let arena_bytes =
        samples.iter().map(|(schedule, ..)| get_footprint_bytes(schedule)).max().unwrap();
    let arena = connection.register_buffer(connection.allocate_buffer(arena_bytes));
    for (index, (schedule, recv_window, send_window)) in samples.into_iter().enumerate() {
        println!(
            "schedule {index}: up to {recv_window} receives and {send_window} sends in flight"
        );
        Traffic::with_arena(&connection, arena, &schedule).finish_transfers(if context.is_sender {
            send_window
        } else {
            recv_window
        });
    }
    context.close_after_barrier(connection);
}

fn large_messages_transfer_intact(context: &HostContext) {
    let unit_bytes = if context.fixture.is_soft_roce() { MIB } else { 8 * MIB };
    let connection = context.connect_comm();
    let mut schedule = make_single_groups(&[unit_bytes - 1, 7, 4 * unit_bytes + 129]);
    schedule.extend([
        Group::from_sizes(&[unit_bytes + 1, 0, unit_bytes]),
        Group::new_gpu_polled(unit_bytes),
    ]);
    run_schedule(&connection, &schedule);
    context.close_after_barrier(connection);
}

fn message_of_1_gib_transfers_intact(context: &HostContext) {
    let connection = context.connect_comm();
    run_schedule(&connection, &make_single_groups(&[1 << 30, 1]));
    context.close_after_barrier(connection);
}

fn mr_over_4_gib_transfers_intact(context: &HostContext) {
    let connection = context.connect_comm();
    let region = connection.register_buffer(Buffer::allocate_host((4 << 30) + MIB).unwrap());
    connection.transfer_and_verify_message(region.slice((4 << 30) - 1001, 100 * KIB), 1);
    context.close_after_barrier(connection);
}

fn killed_peer_fails_requests(context: &HostContext, is_killed: bool) {
    let connection = context.connect_comm();
    run_schedule(&connection, &make_single_groups(&[1000]));
    context.wait_at_barrier("transferred");
    if is_killed {
        return context.peer().wait_for_exit();
    }
    let mut kill_time = None;
    expect_remote_error(connection, || {
        context.peer().kill_process();
        kill_time = Some(Instant::now());
    });
    // The NIC's retransmissions would take 30 s to fail, and a receiver would never detect the
    // loss.
    assert!(kill_time.unwrap().elapsed() < Duration::from_secs(10));
}

fn no_allocation_per_message(context: &HostContext) {
    let connection = context.connect_comm();
    let allocation_count = allocations::count_plugin_allocations(|| {
        _ = context.net.listen(context.config.device_index).unwrap()
    });
    assert!(allocation_count > 0, "the counter should see the plugin allocate for a listener");
    let mut schedule = make_single_groups(&[0, 8, 9000, 100 * KIB]);
    schedule.extend([Group::new_gpu_polled(4096), Group::from_sizes(&[100, 0, 9000])]);
    let schedule = Vec::from_iter(schedule.iter().cycle().take(90).cloned());
    // First use opens streams and grows queues. A per-message allocation would appear in every
    // round.
    let run_round = |_| {
        let traffic = Traffic::new(&connection, &schedule);
        allocations::count_plugin_allocations(|| traffic.finish_transfers(8))
    };
    let allocation_counts = Vec::from_iter((0..4).map(run_round));
    assert!(allocation_counts.contains(&0), "{allocation_counts:?}");
    context.close_after_barrier(connection);
}
