//! Repeated resets and link cuts under TCP traffic, which must cause no data loss and no leak.

use rustnet_test::TestCase;

use crate::fault_injection::{RECEIVER, SENDER};
use crate::fixture::Job;
use crate::network::NetworkFault::{CarrierLoss, LinkLoss};
use crate::network::get_host_pid;
use crate::soak::{disable_malloc_caches, get_fault_count, limit_log, measure_process};
use crate::sockets::SocketKind::{Any, Control, Payload};
use crate::sockets::list_sockets;
use crate::tcp_fixture::{
    Traffic, assert_reconnected, delay_receives, reset_connected_sockets, send_until_stopped,
    stop_sender, wait_for_link,
};

/// The fault sequence repeats after this many faults. It is odd, so each fault hits both hosts.
const CYCLE_FAULT_COUNT: usize = 11;
/// Allows for replay and unexpected-message buffers that reach a new maximum.
const MAX_RSS_GROWTH_KIB: usize = 2048;

pub fn list_cases() -> Vec<TestCase> {
    let fault_count = get_fault_count();
    let fixture = Traffic::Striped.create_fixture().with_variant("grouped", |fixture| {
        fixture.connection_count = 2;
        fixture.traffic.group_size = 2;
        fixture.traffic.max_message_bytes = 300_000;
    });
    let run_sender = |job: &mut Job| {
        limit_log();
        send_until_stopped(job);
    };
    let run_receiver = move |job: &mut Job| {
        limit_log();
        run_soak(job, fault_count);
        stop_sender(job);
    };
    let case =
        disable_malloc_caches(fixture).create_two_host_case("soak", run_sender, run_receiver);
    vec![case.with_timeout_seconds(120 + 3 * fault_count as u64).check_output(assert_reconnected)]
}

fn run_soak(job: &mut Job, fault_count: usize) {
    // One fault of each kind first creates the threads and buffers that persist.
    (0..CYCLE_FAULT_COUNT).for_each(|iteration_index| run_fault_cycle(job, iteration_index));
    wait_for_link(job, 0);
    let initial_resources = [SENDER, RECEIVER].map(measure_resources);
    (0..fault_count)
        .for_each(|iteration_index| run_fault_cycle(job, CYCLE_FAULT_COUNT + iteration_index));
    wait_for_link(job, 0);
    for (host_index, (resource_counts, rss_kib)) in initial_resources.into_iter().enumerate() {
        // A replaced socket may stay open for a while.
        let (current_counts, _) = measure_resources(host_index);
        job.wait_until(
            &format!(
                "host {host_index} to go from {current_counts:?} to {resource_counts:?} \
                     descriptors and threads"
            ),
            |_| {
                let (final_counts, _) = measure_resources(host_index);
                final_counts[0] <= resource_counts[0] && final_counts[1] <= resource_counts[1]
            },
        );
        let (final_counts, final_rss_kib) = measure_resources(host_index);
        println!(
            "after {fault_count} faults: counts {resource_counts:?} -> {final_counts:?}, RSS {rss_kib} -> {final_rss_kib} KiB"
        );
        assert!(final_rss_kib < rss_kib + MAX_RSS_GROWTH_KIB);
    }
}

fn run_fault_cycle(job: &mut Job, iteration_index: usize) {
    let host_index = iteration_index % 2;
    match iteration_index % CYCLE_FAULT_COUNT {
        0 | 1 => reset_connected_sockets(job, host_index, Payload),
        2 => reset_connected_sockets(job, host_index, Control),
        3 => reset_connected_sockets(job, host_index, Any),
        4 => {
            delay_receives(job);
            reset_connected_sockets(job, host_index, Payload);
        }
        // The second reset comes during the reconnect, or during the replay that follows it.
        5 => (0..2).for_each(|_| reset_connected_sockets(job, host_index, Any)),
        6 => job.wait_until("a socket to reset", |_| {
            let sockets = list_sockets(host_index, Payload);
            sockets
                .get(iteration_index % sockets.len().max(1))
                .is_some_and(|socket| socket.reset_connection())
        }),
        7 => job.inject_network_fault(list_sockets(host_index, Payload)[0].to_flow_loss()),
        8 => {
            job.inject_network_fault(LinkLoss(0));
            job.run_traffic_for(0.1);
            job.clear_faults();
        }
        9 => {
            job.inject_network_fault(CarrierLoss((host_index, 0)));
            wait_for_link(job, 1);
        }
        _ => {
            job.inject_network_fault(CarrierLoss((host_index, 1)));
            wait_for_link(job, 0);
        }
    }
    job.wait_for_traffic();
    job.clear_faults();
}

fn measure_resources(host_index: usize) -> ([usize; 2], usize) {
    measure_process(get_host_pid(host_index))
}
