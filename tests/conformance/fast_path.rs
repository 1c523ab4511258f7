//! Verbs operations per message, and the count and access flags of MRs.

use std::collections::BTreeSet;

use mock_verbs::Counters;
use rustnet_bindings::verbs::*;
use rustnet_test::{TestCase, TestComm, make_infiniband_hca, wait_until};

use crate::fixture::{Fixture, HostContext, KIB};
use crate::settings::transfer_sample;
use crate::traffic::{Group, Traffic, make_single_groups, run_schedule};

const MESSAGE_COUNT: u64 = 512;
/// Allowance for the zero-length writes that probe a path ten times a second.
const MAX_PROBE_WRITE_COUNT: u64 = MESSAGE_COUNT / 2;

pub fn list_cases() -> Vec<TestCase> {
    let fixture = Fixture::new_infiniband();
    let broadcom_fixture =
        Fixture::with_adjusted_nic(make_infiniband_hca, |_, nic| nic.vendor_id = 0x14e4);
    vec![
        fixture.make_two_host_case("cts_writes_are_unsignaled", cts_writes_are_unsignaled),
        fixture.make_single_host_case(
            "consecutive_receives_need_two_posts",
            consecutive_receives_need_two_posts,
        ),
        fixture.make_two_host_case("untested_receives_send_cts", untested_receives_send_cts),
        Fixture::new_tcp()
            .make_two_host_case("untested_sends_are_transmitted", untested_sends_are_transmitted),
        fixture.make_two_host_case("small_host_messages_are_inline", |context| {
            assert!(
                measure_counters(context, Group::from_sizes(&[16])).inline_count
                    >= if context.is_sender { MESSAGE_COUNT } else { 1 }
            );
        }),
        fixture
            .make_two_host_case("receives_are_posted_in_batches", receives_are_posted_in_batches),
        fixture.make_two_host_case("each_request_needs_one_post", |context| {
            // A group is eight CTS entries, and on InfiniBand each of its sends is two writes.
            let request_count = if context.is_sender { 8 * MESSAGE_COUNT } else { MESSAGE_COUNT };
            assert!(
                measure_counters(context, Group::from_sizes(&[9000; 8])).post_count
                    <= request_count + MAX_PROBE_WRITE_COUNT
            );
        }),
        fixture.clone().set("NCCL_IB_USE_INLINE", 0).make_two_host_case(
            "use_inline_disabled_sends_no_inline_data",
            |context| {
                assert_eq!(measure_counters(context, Group::from_sizes(&[8])).inline_count, 0);
            },
        ),
        broadcom_fixture.make_two_host_case("broadcom_disables_inline_by_default", |context| {
            assert_eq!(measure_counters(context, Group::from_sizes(&[8])).inline_count, 0);
        }),
        broadcom_fixture.set("NCCL_IB_USE_INLINE", 1).make_two_host_case(
            "broadcom_honors_use_inline",
            |context| {
                assert!(measure_counters(context, Group::from_sizes(&[8])).inline_count > 0);
            },
        ),
        Fixture::with_adjusted_nic(make_infiniband_hca, |_, nic| nic.max_inline_bytes = 0)
            .make_two_host_case("nic_without_inline_transfers", transfer_sample),
        fixture.make_two_host_case(
            "registrations_are_shared_and_counted",
            registrations_are_shared_and_counted,
        ),
        fixture.make_two_host_case("mrs_have_minimal_access_flags", mrs_have_minimal_access_flags),
        fixture
            .make_two_host_case("close_releases_verbs_resources", close_releases_verbs_resources),
    ]
}

/// Returns this host's NIC counter increments for `MESSAGE_COUNT` receives of `group`.
fn measure_counters(context: &HostContext, group: Group) -> Counters {
    let connection = context.connect_comm();
    let initial_counters = context.get_nic_counters();
    context.wait_at_barrier("counters read");
    run_schedule(&connection, &vec![group; MESSAGE_COUNT as usize]);
    context.wait_at_barrier("schedule finished");
    let final_counters = context.get_nic_counters();
    context.close_after_barrier(connection);
    macro_rules! compute_counter_deltas {
        ($($field:ident),+) => { Counters { $($field: final_counters.$field - initial_counters.$field,)+ ..final_counters } };
    }
    let counter_deltas = compute_counter_deltas!(
        post_count,
        send_wr_count,
        signaled_count,
        inline_count,
        recv_wr_count,
        completion_count
    );
    println!("{counter_deltas:?}");
    counter_deltas
}

fn cts_writes_are_unsignaled(context: &HostContext) {
    let counter_deltas = measure_counters(context, Group::from_sizes(&[4 * KIB]));
    assert!((1..=MESSAGE_COUNT + MAX_PROBE_WRITE_COUNT).contains(&counter_deltas.send_wr_count));
    if context.is_sender {
        assert!(
            counter_deltas.signaled_count >= MESSAGE_COUNT,
            "every send needs a signaled WR, since it completes only when acknowledged"
        );
    } else {
        assert!(counter_deltas.signaled_count <= MAX_PROBE_WRITE_COUNT);
    }
}

fn consecutive_receives_need_two_posts(context: &HostContext) {
    let (sender, receiver) = TestComm::connect_pair(&context.net, 0, 0);
    let schedule = make_single_groups(&[KIB; 6]);
    let initial_post_count = context.get_nic_counters().post_count;
    for _ in 0..MESSAGE_COUNT / 8 {
        let mut traffic_pair =
            [&receiver, &sender].map(|connection| Traffic::new(connection, &schedule));
        traffic_pair[0].post_all_groups();
        wait_until("both comms", || {
            traffic_pair.iter_mut().for_each(|traffic| while traffic.poll_requests_once(8) {});
            traffic_pair.iter().all(Traffic::is_done).then_some(())
        });
    }
    // Each of the six sends is one post. A third CTS post allows for the connection worker's.
    let post_count = context.get_nic_counters().post_count - initial_post_count;
    assert!(post_count <= MESSAGE_COUNT / 8 * (6 + 3), "{post_count} posts");
}

fn untested_receives_send_cts(context: &HostContext) {
    let connection = context.connect_comm();
    connection.transfer_and_verify_message(connection.allocate_region(8, 0), 1);
    let mut traffic = Traffic::new(&connection, &make_single_groups(&[8; 11]));
    traffic.post_all_groups();
    context.wait_at_barrier("posted");
    traffic.finish_transfers(1);
    context.close_after_barrier(connection);
}

/// The last send is held for a batch that no later send completes.
fn untested_sends_are_transmitted(context: &HostContext) {
    let connection = context.connect_comm();
    let mut traffic = Traffic::new(&connection, &make_single_groups(&[9, 0, 9, 0, 9]));
    traffic.post_all_groups();
    if context.is_sender {
        context.wait_at_barrier("received");
    }
    traffic.finish_transfers(1);
    if !context.is_sender {
        context.wait_at_barrier("received");
    }
    context.close_after_barrier(connection);
}

fn receives_are_posted_in_batches(context: &HostContext) {
    let connection = context.connect_comm();
    let region = connection.allocate_region(8, 0);
    let recv_counts = (0..64).map(|_| {
        connection.transfer_and_verify_message(region, 1);
        context.get_nic_counters().recv_wr_count
    });
    let refill_count = BTreeSet::from_iter(recv_counts).len() - 1;
    assert!(refill_count <= 8, "{refill_count} refills for 64 messages");
    context.close_after_barrier(connection);
}

fn registrations_are_shared_and_counted(context: &HostContext) {
    let (net, connections) = (&context.net, [context.connect_comm(), context.connect_comm()]);
    let pool = connections[0].allocate_buffer(256 * KIB);
    let initial_report = context.get_nic_report();
    let count_live_mrs = || context.get_nic_report().regions.len() - initial_report.regions.len();
    let subranges = [(0, pool), (1, pool), (1, pool.slice(5000, 9000)), (0, pool)];
    let regions = subranges
        .map(|(index, subrange)| (index, net.reg_mr(connections[index].comm, subrange).unwrap()));
    assert_eq!(
        context.get_nic_report().registrations.len(),
        initial_report.registrations.len() + 1
    );
    for (seed, (index, region)) in regions.into_iter().enumerate() {
        assert_eq!(count_live_mrs(), 1);
        connections[index].transfer_and_verify_message(region, 2 * seed + 1);
        net.dereg_mr(connections[index].comm, region).unwrap();
    }
    assert_eq!(count_live_mrs(), 0);
    connections.into_iter().for_each(|connection| context.close_after_barrier(connection));
}

fn mrs_have_minimal_access_flags(context: &HostContext) {
    let connection = context.connect_comm();
    connection.transfer_and_verify_message(connection.allocate_region(64 * KIB, 0), 1);
    let mut registrations = context.get_nic_report().registrations;
    let expected_flags =
        if context.is_sender { 0 } else { IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE };
    assert_eq!(
        registrations.pop().unwrap().access_flags & !IBV_ACCESS_RELAXED_ORDERING,
        expected_flags
    );
    let forbidden_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
    assert!(
        registrations.iter().all(|registration| registration.access_flags & forbidden_flags == 0),
        "{registrations:?}"
    );
    assert!(
        context
            .list_remote_qps()
            .iter()
            .all(|qp| qp.attributes.access_flags & forbidden_flags == 0)
    );
    context.close_after_barrier(connection);
}

fn close_releases_verbs_resources(context: &HostContext) {
    let count_resources_for_connections = |connection_count| {
        for _ in 0..connection_count {
            let connection = context.connect_comm();
            connection.transfer_and_verify_message(connection.allocate_region(KIB, 0), 1);
            context.wait_at_barrier("transferred");
            TestComm::close_comm(connection);
            assert!(context.list_remote_qps().is_empty(), "close must stop the queue pairs");
        }
        let report = context.get_nic_report();
        (report.queue_pairs.len(), report.regions.len(), report.cq_count)
    };
    assert_eq!(count_resources_for_connections(1), count_resources_for_connections(10));
}
