//! Faults, degraded links, slow links and long waits, as one sentence each.

use std::collections::{BTreeMap, HashSet};

use itertools::Itertools;
use rustnet::profiler::format_list;
use rustnet::stats::snapshot::{
    BlockedOn, DegradationCause, Direction, LinkKey, ProcessState, Snapshot,
};

use super::slow_link::{SlowLink, find_slow_links};
use crate::format::{format_duration, format_process_name, format_rate};

/// Shorter waits are normal in every job.
pub const WAIT_WARNING_SECONDS: f64 = 2.0;
/// The connection worker samples ten times a second, but may be creating QPs for every connection
/// of a failed NIC.
const MAX_SAMPLE_AGE_SECONDS: f64 = 60.0;

/// The oldest pending request of one link.
struct PendingRequest<'a> {
    link: &'a LinkKey,
    age_seconds: f64,
    blocked_on: BlockedOn,
}

/// Returns the faults that fail a liveness probe. An idle server may keep a receive posted for
/// days, so a pending request counts only from `max_wait_seconds` on.
pub fn list_faults(snapshots: &[Snapshot], max_wait_seconds: Option<f64>) -> Vec<String> {
    let mut faults = Vec::new();
    for snapshot in snapshots.iter().filter(|snapshot| snapshot.state.is_alive()) {
        let name = format_process_name(&snapshot.process);
        if snapshot.state == ProcessState::Stopped {
            faults.push(format!("{name} is stopped, or cannot write its metrics"));
        }
        if snapshot.max_sample_age_seconds > MAX_SAMPLE_AGE_SECONDS {
            let duration = format_duration(snapshot.max_sample_age_seconds);
            faults.push(format!("{name}: connection worker blocked for {duration}"));
        }
        if let Some(link) = snapshot.links.iter().find(|link| link.failed_connection_count > 0)
            && let Some(error) = &link.error
        {
            faults.push(format!("{name}: {error}"));
        }
        if let Some(max_wait_seconds) = max_wait_seconds {
            faults.extend(describe_pending_requests(snapshot, max_wait_seconds));
        }
    }
    faults
}

/// Returns every finding. Causes precede their effects, since only the first lines may fit on the
/// screen.
pub fn list_findings(snapshots: &[Snapshot]) -> Vec<String> {
    let mut findings = list_faults(snapshots, None);
    findings.extend(list_degradations(snapshots));
    let slow_links = find_slow_links(snapshots);
    findings.extend(describe_common_endpoint(&slow_links));
    findings.extend(slow_links.iter().map(describe_slow_link));
    findings.extend(describe_stragglers(snapshots));
    for snapshot in snapshots {
        findings.extend(describe_pending_requests(snapshot, WAIT_WARNING_SECONDS));
    }
    findings
}

/// Returns one finding for each live process and each cause that degrades any of its links.
pub fn list_degradations(snapshots: &[Snapshot]) -> Vec<String> {
    let mut findings = Vec::new();
    for snapshot in snapshots.iter().filter(|snapshot| snapshot.state.is_alive()) {
        let mut links_by_cause = BTreeMap::<_, Vec<_>>::new();
        for link in &snapshot.links {
            for degradation in &link.degradations {
                let reason = degradation.reason.as_deref();
                links_by_cause.entry(degradation.cause).or_default().push((&link.key, reason));
            }
        }
        for (cause, links) in links_by_cause {
            let peers = links.iter().map(|(link, _)| describe_peer(link)).unique().collect_vec();
            let reason = links.iter().find_map(|(_, reason)| *reason);
            findings.push(format!(
                "degraded: {} {} for traffic {}{}",
                format_process_name(&snapshot.process),
                describe_cause(cause),
                format_list(&peers),
                reason.map(|reason| format!(": {reason}")).unwrap_or_default()
            ));
        }
    }
    findings
}

fn describe_peer(link: &LinkKey) -> String {
    let preposition = if link.direction == Direction::Send { "to" } else { "from" };
    format!("{preposition} {}", format_process_name(&link.peer))
}

fn describe_cause(cause: DegradationCause) -> &'static str {
    match cause {
        DegradationCause::TcpFallback => "uses TCP instead of RDMA",
        DegradationCause::AlternateNic => "uses other NICs than NCCL chose",
        DegradationCause::TcpDegraded => {
            "has a TCP path that is reconnecting, on another interface or at a reduced MSS"
        }
        DegradationCause::NoControlChannel => "has no control channel",
    }
}

/// Names the one process that several slow links all share. A throttled port also delays the ACKs
/// of the opposite direction.
fn describe_common_endpoint(slow_links: &[SlowLink<'_>]) -> Option<String> {
    if slow_links.len() < 2 {
        return None;
    }
    let endpoints = slow_links.iter().flat_map(|link| [link.sender, link.receiver]);
    let (_, process) = endpoints
        .sorted()
        .dedup_with_count()
        .filter(|(link_count, _)| *link_count == slow_links.len())
        .exactly_one()
        .ok()?;
    let name = format_process_name(process);
    Some(format!("every slow link has an endpoint at {name}: check its port"))
}

/// Names the processes that peers wait for, and that have no pending request themselves.
fn describe_stragglers(snapshots: &[Snapshot]) -> Option<String> {
    let awaited_ids: HashSet<_> = snapshots
        .iter()
        .flat_map(|snapshot| list_pending_requests(snapshot, WAIT_WARNING_SECONDS))
        .filter(|request| request.blocked_on == BlockedOn::Peer)
        .map(|request| &request.link.peer.id)
        .collect();
    let names = snapshots
        .iter()
        .filter(|snapshot| awaited_ids.contains(&snapshot.process.id))
        .filter(|snapshot| snapshot.links.iter().all(|link| link.oldest_request.is_none()))
        .map(|snapshot| format_process_name(&snapshot.process))
        .collect_vec();
    match &names[..] {
        [] => None,
        [name] => Some(format!("straggler: {name} has no pending request")),
        _ => Some(format!("stragglers: {} have no pending request", format_list(&names))),
    }
}

/// Returns the requests that are at least `min_age_seconds` old, the oldest first.
fn list_pending_requests(snapshot: &Snapshot, min_age_seconds: f64) -> Vec<PendingRequest<'_>> {
    let requests = snapshot.links.iter().filter_map(|link| {
        let oldest_request = link.oldest_request?;
        Some(PendingRequest {
            link: &link.key,
            age_seconds: oldest_request.age_seconds,
            blocked_on: oldest_request.blocked_on,
        })
    });
    requests
        .filter(|request| request.age_seconds >= min_age_seconds)
        .sorted_by(|a, b| b.age_seconds.total_cmp(&a.age_seconds))
        .collect()
}

fn describe_pending_requests(snapshot: &Snapshot, min_age_seconds: f64) -> Option<String> {
    let requests = list_pending_requests(snapshot, min_age_seconds);
    let duration = format_duration(requests.first()?.age_seconds);
    let blockers = requests.iter().map(|request| describe_blocker(request, &requests));
    let blockers = format_list(&blockers.unique().collect_vec());
    Some(format!("{} has waited {duration} for {blockers}", format_process_name(&snapshot.process)))
}

/// Describes what `request` waits for. Both directions to one peer get the same text.
fn describe_blocker(request: &PendingRequest<'_>, all_requests: &[PendingRequest<'_>]) -> String {
    let peer = format_process_name(&request.link.peer);
    let is_blocked_on_peer = |direction| {
        all_requests.iter().any(|other_request| {
            other_request.blocked_on == BlockedOn::Peer
                && other_request.link.direction == direction
                && other_request.link.peer == request.link.peer
        })
    };
    match request.blocked_on {
        BlockedOn::Peer if !is_blocked_on_peer(Direction::Send) => format!("{peer} to send"),
        BlockedOn::Peer if !is_blocked_on_peer(Direction::Receive) => format!("{peer} to receive"),
        BlockedOn::Peer => format!("{peer} to send and receive"),
        BlockedOn::Network => format!("the network to {peer}"),
        BlockedOn::Gpu => "a copy in its own GPU".into(),
    }
}

fn describe_slow_link(link: &SlowLink<'_>) -> String {
    format!(
        "slow link: {} to {} ({}) is busy {:.0}% of the time at {}, and others reach {} or more",
        format_process_name(link.sender),
        format_process_name(link.receiver),
        link.path,
        100.0 * link.busy_ratio,
        format_rate(link.busy_bytes_per_second),
        format_rate(link.baseline_bytes_per_second)
    )
}
