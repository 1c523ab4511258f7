//! Finding the link that is a job's bottleneck.
//!
//! In a ring every link carries the same bytes and every rank waits, so neither throughput nor
//! wait time identifies it. The time for which a sender has data in flight does: the slow link is
//! nearly always busy, and the others finish quickly and are then idle.

use std::collections::{HashMap, HashSet};
use std::ptr;

use itertools::Itertools;
use rustnet::stats::snapshot::{
    Direction, LinkStats, ProcessInfo, Snapshot, TransportKind, WindowStats,
};
use serde::Serialize;

/// A link with a shorter statistics window is ignored.
const MIN_WINDOW_SECONDS: f64 = 2.0;
/// The fraction of its window for which each end of a bottleneck is busy.
const MIN_BUSY_RATIO: f64 = 0.5;
/// The fraction that is required when late ACKs are the only evidence.
const HIGH_BUSY_RATIO: f64 = 0.8;
/// With a partial message for less of its window, a receiver reads messages that are complete.
const MIN_PARTIAL_RECV_RATIO: f64 = 0.2;
/// A TCP message of this size arrives in several bursts, so on a slow link it is seen partial.
const MULTI_BURST_MESSAGE_BYTES: f64 = (128 << 10) as f64;
/// How many times faster than a slow link the others are, each while it is busy.
const MIN_RATE_RATIO: f64 = 4.0;
/// A link is not compared with one whose messages are larger by more than this factor.
const MAX_MESSAGE_SIZE_RATIO: f64 = 2.0;
/// Busy time is sampled at this interval, so a link may have been busy this long unobserved.
const SAMPLE_INTERVAL_SECONDS: f64 = 0.1;

/// A bottleneck link. The serialized names are keys of `--json`.
#[derive(Serialize)]
pub struct SlowLink<'a> {
    #[serde(rename = "from")]
    pub sender: &'a ProcessInfo,
    #[serde(rename = "to")]
    pub receiver: &'a ProcessInfo,
    pub nics: &'a [String],
    pub path: &'a str,
    /// The fraction of the statistics window with data in flight.
    #[serde(rename = "busy_share")]
    pub busy_ratio: f64,
    /// The link's throughput while it is busy.
    #[serde(rename = "speed")]
    pub busy_bytes_per_second: f64,
    /// The median of that value over the links that it was compared with.
    #[serde(rename = "others_speed")]
    pub baseline_bytes_per_second: f64,
}

/// Of a job's slow links, only those with the strongest evidence are reported.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Evidence {
    /// TCP's ACKs are late. They also are if the receiver reads slowly, or if they share a queue
    /// with a slow link.
    LateAcks,
    /// RDMA completions are late, or the TCP receiver sees messages arrive slowly.
    SlowDelivery,
}

/// A link in the send direction, and the process that reports it.
#[derive(Clone, Copy)]
struct SendLink<'a> {
    sender: &'a ProcessInfo,
    stats: &'a LinkStats,
}

type SnapshotsById<'a> = HashMap<&'a str, &'a Snapshot>;

impl SendLink<'_> {
    fn busy_ratio(self) -> f64 {
        self.stats.window.busy_seconds / self.stats.window.duration_seconds
    }

    fn mean_message_bytes(self) -> f64 {
        self.stats.window.byte_count as f64 / self.stats.window.message_count as f64
    }

    fn busy_bytes_per_second(self) -> f64 {
        self.stats.window.byte_count as f64
            / (self.stats.window.busy_seconds + SAMPLE_INTERVAL_SECONDS)
    }

    fn has_messages(self) -> bool {
        self.stats.window.message_count > 0
    }

    fn is_intra_host(self) -> bool {
        self.sender.host == self.stats.key.peer.host
    }
}

/// Returns the bottleneck links of every job in `snapshots`, in the order of their ranks.
pub fn find_slow_links(snapshots: &[Snapshot]) -> Vec<SlowLink<'_>> {
    let snapshots_by_id: SnapshotsById<'_> =
        snapshots.iter().map(|snapshot| (&*snapshot.process.id, snapshot)).collect();
    let (mut visited_ids, mut slow_links) = (HashSet::new(), Vec::new());
    for snapshot in snapshots {
        let links = list_send_links(&collect_job(snapshot, &snapshots_by_id, &mut visited_ids));
        let candidates = links.iter().filter_map(|&link| {
            Some((classify_bottleneck(link, &snapshots_by_id)?, compare_rates(link, &links)?))
        });
        let best_candidates = candidates.max_set_by_key(|(evidence, _)| *evidence);
        slow_links.extend(best_candidates.into_iter().map(|(_, link)| link));
    }
    slow_links.sort_by_key(|link| (link.sender.rank, link.receiver.rank));
    slow_links
}

/// Returns the unvisited processes that are reachable from `start_snapshot` through links, and
/// marks them as visited.
fn collect_job<'a>(
    start_snapshot: &'a Snapshot,
    snapshots_by_id: &SnapshotsById<'a>,
    visited_ids: &mut HashSet<&'a str>,
) -> Vec<&'a Snapshot> {
    let (mut job, mut stack) = (Vec::new(), vec![start_snapshot]);
    while let Some(snapshot) = stack.pop() {
        if visited_ids.insert(&snapshot.process.id) {
            job.push(snapshot);
            let peer_ids = snapshot.links.iter().map(|link| &*link.key.peer.id);
            stack.extend(peer_ids.filter_map(|id| snapshots_by_id.get(id)));
        }
    }
    job
}

/// Returns the send links whose window is long enough, the slowest first.
fn list_send_links<'a>(job: &[&'a Snapshot]) -> Vec<SendLink<'a>> {
    job.iter()
        .flat_map(|snapshot| {
            snapshot.links.iter().map(|stats| SendLink { sender: &snapshot.process, stats })
        })
        .filter(|link| link.stats.key.direction == Direction::Send)
        // A wrapped plugin does not show whether a send waits for the network or for its receiver.
        .filter(|link| link.stats.key.transport != TransportKind::Vendor)
        .filter(|link| link.stats.window.duration_seconds >= MIN_WINDOW_SECONDS)
        .sorted_by(|a, b| a.busy_bytes_per_second().total_cmp(&b.busy_bytes_per_second()))
        .collect()
}

/// Returns `None` unless `link` is busy enough to be a bottleneck, and its receiver, if its
/// snapshot is available, is waiting for the data.
fn classify_bottleneck(
    link: SendLink<'_>,
    snapshots_by_id: &SnapshotsById<'_>,
) -> Option<Evidence> {
    // Whether the receiver spent `min_ratio` of its window in a state; `None` with no snapshot.
    let check_receiver = |min_ratio: f64, get_seconds: fn(&WindowStats) -> f64| {
        let receiver = snapshots_by_id.get(&*link.stats.key.peer.id)?;
        Some(receiver.links.iter().any(|receive_link| {
            receive_link.key.direction == Direction::Receive
                && receive_link.key.peer.id == link.sender.id
                && get_seconds(&receive_link.window)
                    >= min_ratio * receive_link.window.duration_seconds
        }))
    };
    let is_receiver_waiting = check_receiver(MIN_BUSY_RATIO, |window| window.busy_seconds);
    if link.busy_ratio() < MIN_BUSY_RATIO || is_receiver_waiting == Some(false) {
        return None;
    }
    let has_partial_message =
        |min_ratio| check_receiver(min_ratio, |window| window.partial_message_seconds);
    if link.stats.key.transport == TransportKind::Rdma
        || has_partial_message(MIN_BUSY_RATIO) == Some(true)
    {
        return Some(Evidence::SlowDelivery);
    }
    if link.mean_message_bytes() >= MULTI_BURST_MESSAGE_BYTES
        && has_partial_message(MIN_PARTIAL_RECV_RATIO) == Some(false)
    {
        // Each message is complete when it is read, so the reader is slow, and not the link.
        return None;
    }
    (link.busy_ratio() >= HIGH_BUSY_RATIO).then_some(Evidence::LateAcks)
}

/// Returns `link` if it is much slower than the median of the comparable ones in `job_links`, which
/// is sorted by rate. Larger messages and intra-host links are inherently faster.
fn compare_rates<'a>(link: SendLink<'a>, job_links: &[SendLink<'a>]) -> Option<SlowLink<'a>> {
    let is_comparable = |other_link: &&SendLink<'_>| {
        !ptr::eq(other_link.stats, link.stats)
            && other_link.has_messages()
            && other_link.is_intra_host() == link.is_intra_host()
            && (!link.has_messages()
                || other_link.mean_message_bytes()
                    <= MAX_MESSAGE_SIZE_RATIO * link.mean_message_bytes())
    };
    let comparable_links = job_links.iter().filter(is_comparable).collect_vec();
    let baseline_bytes_per_second =
        comparable_links.get(comparable_links.len() / 2)?.busy_bytes_per_second();
    let busy_bytes_per_second = link.busy_bytes_per_second();
    (baseline_bytes_per_second > MIN_RATE_RATIO * busy_bytes_per_second).then(|| SlowLink {
        sender: link.sender,
        receiver: &link.stats.key.peer,
        nics: &link.stats.key.nics,
        path: &link.stats.key.path,
        busy_ratio: link.busy_ratio(),
        busy_bytes_per_second,
        baseline_bytes_per_second,
    })
}
