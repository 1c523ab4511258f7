//! What the profiler adds to the screen: stalls, stragglers, and each rank's communicators.

use itertools::Itertools;
use rustnet::profiler::{ProcessReport, Stall, Straggler, diagnose_stalls, find_stragglers};
use rustnet::stats::communicator::{CommunicatorState, SizeClassStats};
use rustnet::stats::operation::Sequence;
use rustnet::stats::snapshot::Snapshot;

use crate::format::{format_duration, format_rate, format_size, get_variant_name};

/// The operations of each sequence that are shown for a process that has failed or terminated.
const POST_MORTEM_OPERATION_COUNT: usize = 3;

/// Diagnoses every communicator. `snapshots` includes the terminated processes, which may be the cause.
pub fn find_stalls(snapshots: &[Snapshot]) -> Vec<Stall> {
    let current_snapshots =
        snapshots.iter().filter(|snapshot| !snapshot.is_from_previous_run(snapshots));
    diagnose_stalls(&current_snapshots.map(ProcessReport::from).collect_vec())
}

/// Returns one sentence for each stall and each straggler.
pub fn list_findings(snapshots: &[Snapshot]) -> Vec<String> {
    let stall_texts = find_stalls(snapshots).iter().map(Stall::to_string).collect_vec();
    [stall_texts, find_stragglers(snapshots).iter().map(describe_straggler).collect()].concat()
}

fn describe_straggler(straggler: &Straggler<'_>) -> String {
    let Straggler { communicator, rank, process, late_count, compared_count, late_seconds } =
        straggler;
    format!(
        "straggler: rank {rank} ({}, pid {}) of communicator {communicator} arrives last at \
         {late_count} of {compared_count} sampled collectives, by {}",
        process.host,
        process.pid,
        format_duration(*late_seconds)
    )
}

/// Returns the lines of each communicator that has been used, with at most `max_class_count` size
/// classes each, the most frequent ones.
pub fn list_communicator_lines(
    snapshot: &Snapshot,
    max_class_count: usize,
) -> Vec<(usize, String)> {
    let is_post_mortem = snapshot.error.is_some() || !snapshot.state.is_alive();
    let mut lines = Vec::new();
    for state in &snapshot.communicators {
        if state.operations.is_empty() || (state.is_closed && !is_post_mortem) {
            continue;
        }
        let operation_count = if is_post_mortem { POST_MORTEM_OPERATION_COUNT } else { 1 };
        lines.push((2, format_communicator(state, operation_count)));
        let classes = state
            .size_classes
            .iter()
            .k_largest_by_key(max_class_count.min(state.size_classes.len()), |class| class.count);
        let classes = classes.sorted_by_key(|class| (class.function, class.max_bytes));
        lines.extend(classes.map(|class| (4, format_size_class(class))));
    }
    lines
}

fn format_communicator(state: &CommunicatorState, operation_count: usize) -> String {
    let list_last_operations = |sequence| {
        state
            .operations
            .iter()
            .filter(move |operation| operation.sequence == sequence)
            .tail(operation_count)
    };
    let mut operations = Sequence::ALL
        .into_iter()
        .flat_map(list_last_operations)
        .map(|operation| format!("{operation} {}", get_variant_name(operation.stage)));
    format!(
        "communicator {}{}: rank {} of {}{}, last {}",
        state.id,
        state.name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default(),
        state.rank,
        state.rank_count,
        if state.is_closed { ", closed" } else { "" },
        operations.join(", ")
    )
}

fn format_size_class(class: &SizeClassStats) -> String {
    let size_text = format_size(class.max_bytes as usize);
    let mut line = format!("{:?} up to {size_text}: count {}", class.function, class.count);
    if let Some(latency) = class.latency {
        line += &format!(
            ", p50 {}, p99 {}, busbw {}",
            format_duration(latency.p50),
            format_duration(latency.p99),
            format_rate(latency.bus_bytes_per_second)
        );
    }
    line
}
