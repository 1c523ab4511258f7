//! The process's totals: one row for each [`LinkKey`], shared by the connections that have that
//! key.
//!
//! The locks are held for a copy or a few additions, and never during I/O.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use slab::Slab;

use super::snapshot::{
    BlockedOn, Degradation, DegradationCause, LatencyStats, LinkKey, LinkStats, MemoryPath,
    OldestRequest, TransportKind, WindowStats,
};

/// The length of the sliding window for rates and percentiles.
const WINDOW_DURATION: Duration = Duration::from_secs(5);
const MAX_LATENCY_SAMPLES: usize = 1024;
/// At this many rows, those with no open connection are merged into a row with no peer.
const MAX_ROWS: usize = 1024;

type Rows = BTreeMap<LinkKey, Arc<Mutex<Row>>>;

/// The totals of each link. Clones share the same rows.
#[derive(Clone, Default)]
pub struct LinkRegistry {
    rows: Arc<Mutex<Rows>>,
}

#[derive(Clone, Default)]
struct Row {
    /// Only the cumulative fields are maintained. `into_link_stats` computes the others.
    totals: LinkStats,
    connections: Slab<ConnectionStatus>,
    busy_time: BusyTime,
    partial_message_time: BusyTime,
    /// Oldest first.
    latency_samples: VecDeque<LatencySample>,
    /// Oldest first.
    checkpoints: VecDeque<Checkpoint>,
}

#[derive(Clone, Copy)]
struct LatencySample {
    record_time: Instant,
    latency: Duration,
}

/// The length of a union of intervals: time that connections spend in a state together counts once.
#[derive(Clone, Copy, Default)]
struct BusyTime {
    total_duration: Duration,
    last_end_time: Option<Instant>,
}

impl BusyTime {
    fn add_interval(&mut self, start_time: Instant, end_time: Instant) {
        let start_time = self.last_end_time.replace(end_time).unwrap_or(start_time).max(start_time);
        self.total_duration += end_time.saturating_duration_since(start_time);
    }
}

/// A row's totals at `sample_time`.
#[derive(Clone, Copy)]
struct Checkpoint {
    sample_time: Instant,
    byte_count: u64,
    message_count: u64,
    busy_time: Duration,
    partial_message_time: Duration,
}

/// What a connection has transferred since its last [`LinkRecorder::add_delta`].
#[derive(Default)]
pub struct CounterDelta {
    /// The payload bytes of the completed messages.
    pub byte_count: u64,
    /// The number of completed messages.
    pub message_count: u64,
    /// The number of times that the path has reconnected.
    pub reconnect_count: u64,
    /// The payload bytes that compression has kept off the wire.
    pub saved_bytes: u64,
    /// How the connection's buffers reach its path.
    pub memory: MemoryPath,
    /// The time from post to completion of each sampled request.
    pub latencies: arrayvec::ArrayVec<Duration, 16>,
}

/// A connection's state when the connection worker last sampled it.
#[derive(Clone)]
pub struct ConnectionStatus {
    /// The time of the sample.
    pub sample_time: Instant,
    /// When the oldest unfinished request was first sampled, and what it waits for.
    pub oldest_request: Option<(Instant, BlockedOn)>,
    /// Whether the connection has returned an error.
    pub has_failed: bool,
    /// Whether the worker has stopped sampling the connection, so that the sample does not age.
    pub is_parked: bool,
    /// What makes the connection count as degraded.
    pub degraded_flags: DegradedFlags,
}

/// The conditions that [`Degradation`] reports, for one connection.
#[derive(Clone, Default)]
pub struct DegradedFlags {
    /// Why the connection is not on its primary path, if it is not. The text may be empty.
    pub fallback_reason: Option<Arc<str>>,
    /// Whether the path reports itself as degraded.
    pub is_path_degraded: bool,
    /// Whether the connection has no control channel.
    pub is_control_down: bool,
}

/// The states whose durations [`WindowStats`] reports.
pub struct ActivityFlags {
    /// A send has data in flight, or a receive buffer is waiting for data.
    pub is_busy: bool,
    /// Only part of a message has arrived over TCP.
    pub has_partial_message: bool,
}

/// One connection's handle on a row. The connection counts as open until this is dropped.
pub struct LinkRecorder {
    row: Arc<Mutex<Row>>,
    connection_index: usize,
}

impl LinkRegistry {
    /// Adds an open connection to the row of `key`, and creates the row if there is none.
    pub fn open_recorder(&self, key: LinkKey) -> LinkRecorder {
        let now = Instant::now();
        let mut rows = self.rows.lock();
        if rows.len() >= MAX_ROWS && !rows.contains_key(&key) {
            merge_unused_rows(&mut rows);
        }
        let row = rows.entry(key).or_default().clone();
        let mut row_guard = row.lock();
        let connection_index = row_guard.connections.insert(ConnectionStatus {
            sample_time: now,
            oldest_request: None,
            has_failed: false,
            is_parked: false,
            degraded_flags: DegradedFlags::default(),
        });
        if row_guard.checkpoints.is_empty() {
            row_guard.add_checkpoint(now);
        }
        drop(row_guard);
        LinkRecorder { row, connection_index }
    }

    /// Returns every link, and the age of the oldest [`ConnectionStatus`] of an open connection
    /// that is not parked.
    pub(super) fn collect_links(&self) -> (Vec<LinkStats>, Duration) {
        let rows = self.rows.lock().clone();
        let (mut links, mut max_sample_age) = (Vec::with_capacity(rows.len()), Duration::ZERO);
        for (key, row) in rows {
            let (mut row_guard, now) = (row.lock(), Instant::now());
            row_guard.add_checkpoint(now);
            let row = row_guard.clone();
            drop(row_guard);
            for (_, status) in row.connections.iter().filter(|(_, status)| !status.is_parked) {
                max_sample_age =
                    max_sample_age.max(now.saturating_duration_since(status.sample_time));
            }
            links.push(row.into_link_stats(key, now));
        }
        (links, max_sample_age)
    }

    /// Returns the links that have a pending request.
    pub fn list_waiting_links(&self) -> Vec<LinkStats> {
        let rows = self.rows.lock().clone();
        let build_stats = |(key, row): (LinkKey, Arc<Mutex<Row>>)| {
            let (row_guard, now) = (row.lock(), Instant::now());
            let row = row_guard.find_oldest_request(now).map(|_| row_guard.clone())?;
            drop(row_guard);
            Some(row.into_link_stats(key, now))
        };
        rows.into_iter().filter_map(build_stats).collect()
    }

    /// Returns the transports of this process's connections, open or closed.
    pub fn get_transport_usage(&self) -> TransportUsage {
        let rows = self.rows.lock();
        // A row from `merge_unused_rows` has an empty `path`, and only the default `transport`.
        let is_used =
            |transport| rows.keys().any(|key| key.transport == transport && !key.path.is_empty());
        TransportUsage {
            has_rdma: is_used(TransportKind::Rdma),
            has_tcp: is_used(TransportKind::Tcp),
        }
    }
}

impl LinkRecorder {
    /// Adds `counter_delta` to the link's totals.
    pub fn add_delta(&self, counter_delta: CounterDelta) {
        let (mut row, now) = (self.row.lock(), Instant::now());
        row.totals.byte_count += counter_delta.byte_count;
        row.totals.message_count += counter_delta.message_count;
        row.totals.reconnect_count += counter_delta.reconnect_count;
        row.totals.saved_bytes += counter_delta.saved_bytes;
        row.totals.memory = row.totals.memory.max(counter_delta.memory);
        row.expire_latency_samples(now);
        for latency in counter_delta.latencies {
            row.totals.latency.sample_count += 1;
            row.totals.latency.sum_seconds += latency.as_secs_f64();
            if row.latency_samples.len() == MAX_LATENCY_SAMPLES {
                row.latency_samples.pop_front();
            }
            row.latency_samples.push_back(LatencySample { record_time: now, latency });
        }
    }

    /// Stores `status`. `activity` is assumed to have held since the previous sample.
    pub fn record_status(&self, status: ConnectionStatus, activity: ActivityFlags) {
        let (mut row, sample_time) = (self.row.lock(), status.sample_time);
        let previous_status =
            std::mem::replace(&mut row.connections[self.connection_index], status);
        if previous_status.is_parked {
            return;
        }
        if activity.is_busy {
            row.busy_time.add_interval(previous_status.sample_time, sample_time);
        }
        if activity.has_partial_message {
            row.partial_message_time.add_interval(previous_status.sample_time, sample_time);
        }
    }

    /// Makes the last sample of a parked connection age from now on.
    pub fn record_wakeup(&self) {
        let status = &mut self.row.lock().connections[self.connection_index];
        (status.sample_time, status.is_parked) = (Instant::now(), false);
    }

    /// Counts one failover away from this link.
    pub fn record_failover(&self) {
        self.row.lock().totals.failover_count += 1;
    }

    /// Marks the connection as failed, and stores `error` as the link's last error.
    pub fn record_failure(&self, error: String) {
        let mut row = self.row.lock();
        row.totals.error = Some(error);
        row.connections[self.connection_index].has_failed = true;
    }
}

impl Drop for LinkRecorder {
    fn drop(&mut self) {
        self.row.lock().connections.try_remove(self.connection_index);
    }
}

impl Row {
    fn expire_latency_samples(&mut self, now: Instant) {
        let is_expired = |sample: &LatencySample| sample.record_time + WINDOW_DURATION < now;
        let expired_count = self.latency_samples.partition_point(is_expired);
        self.latency_samples.drain(..expired_count);
    }

    fn add_checkpoint(&mut self, now: Instant) {
        while self
            .checkpoints
            .get(1)
            .is_some_and(|next_checkpoint| next_checkpoint.sample_time + WINDOW_DURATION <= now)
        {
            self.checkpoints.pop_front();
        }
        self.expire_latency_samples(now);
        self.checkpoints.push_back(Checkpoint {
            sample_time: now,
            byte_count: self.totals.byte_count,
            message_count: self.totals.message_count,
            busy_time: self.busy_time.total_duration,
            partial_message_time: self.partial_message_time.total_duration,
        });
    }

    /// Returns the change in the totals since the oldest checkpoint.
    fn compute_window_stats(&self, now: Instant) -> WindowStats {
        let Some(start_checkpoint) = self.checkpoints.front() else {
            return WindowStats::default();
        };
        let duration_seconds =
            now.saturating_duration_since(start_checkpoint.sample_time).as_secs_f64();
        let busy_time = self.busy_time.total_duration - start_checkpoint.busy_time;
        let partial_message_time =
            self.partial_message_time.total_duration - start_checkpoint.partial_message_time;
        WindowStats {
            duration_seconds,
            byte_count: self.totals.byte_count - start_checkpoint.byte_count,
            message_count: self.totals.message_count - start_checkpoint.message_count,
            busy_seconds: busy_time.as_secs_f64().min(duration_seconds),
            partial_message_seconds: partial_message_time.as_secs_f64().min(duration_seconds),
        }
    }

    fn compute_latency_stats(&self) -> LatencyStats {
        let mut sorted_latencies =
            Vec::from_iter(self.latency_samples.iter().map(|sample| sample.latency));
        sorted_latencies.sort_unstable();
        let [p50, p90, p99] = [50, 90, 99].map(|percent| {
            sorted_latencies.get(sorted_latencies.len() * percent / 100).map(Duration::as_secs_f64)
        });
        LatencyStats { p50, p90, p99, ..self.totals.latency }
    }

    fn find_oldest_request(&self, now: Instant) -> Option<OldestRequest> {
        let requests = self.connections.iter().filter_map(|(_, status)| status.oldest_request);
        let (first_sample_time, blocked_on) =
            requests.min_by_key(|(sample_time, _)| *sample_time)?;
        let age_seconds = now.saturating_duration_since(first_sample_time).as_secs_f64();
        Some(OldestRequest { age_seconds, blocked_on })
    }

    /// Groups the working connections by cause. `transport` is that of the row.
    fn list_degradations(&self, transport: TransportKind) -> Vec<Degradation> {
        let fallback_cause = match transport {
            TransportKind::Tcp | TransportKind::Vendor => DegradationCause::TcpFallback,
            TransportKind::Rdma => DegradationCause::AlternateNic,
        };
        let mut degradations = BTreeMap::new();
        let mut add_connection = |cause, reason: &str| {
            let empty_entry = Degradation { cause, connection_count: 0, reason: None };
            let degradation = degradations.entry(cause).or_insert(empty_entry);
            degradation.connection_count += 1;
            if degradation.reason.is_none() && !reason.is_empty() {
                degradation.reason = Some(reason.into());
            }
        };
        for (_, status) in self.connections.iter().filter(|(_, status)| !status.has_failed) {
            if let Some(reason) = &status.degraded_flags.fallback_reason {
                add_connection(fallback_cause, reason);
            }
            if status.degraded_flags.is_path_degraded {
                add_connection(DegradationCause::TcpDegraded, "");
            }
            if status.degraded_flags.is_control_down {
                add_connection(DegradationCause::NoControlChannel, "");
            }
        }
        degradations.into_values().collect()
    }

    fn into_link_stats(self, key: LinkKey, now: Instant) -> LinkStats {
        let failed_statuses = self.connections.iter().filter(|(_, status)| status.has_failed);
        LinkStats {
            degradations: self.list_degradations(key.transport),
            key,
            connection_count: self.connections.len(),
            failed_connection_count: failed_statuses.count(),
            oldest_request: self.find_oldest_request(now),
            window: self.compute_window_stats(now),
            latency: self.compute_latency_stats(),
            ..self.totals
        }
    }
}

/// Which transports have carried a connection of this process. It is maintained under
/// `NCCL_RUSTNET_STATS=0` too.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct TransportUsage {
    /// Whether a connection has used RDMA.
    pub has_rdma: bool,
    /// Whether a connection has used TCP.
    pub has_tcp: bool,
}

impl TransportUsage {
    /// The exported `extern "C" fn() -> TransportUsage`. Its suffix is this struct's revision.
    pub const SYMBOL: &str = "rustnet_get_transport_usage_1";
}

/// Merges the rows with no open connection into one row for each direction. This bounds the memory
/// of an elastic job, which keeps connecting to new peers whether or not the registry is read.
fn merge_unused_rows(rows: &mut Rows) {
    let unused_rows = rows.iter().filter(|(_, row)| Arc::strong_count(row) == 1);
    for key in Vec::from_iter(unused_rows.map(|(key, _)| key.clone())) {
        let Some(row) = rows.remove(&key) else { continue };
        let merged_key = LinkKey { direction: key.direction, ..LinkKey::default() };
        let (row, mut merged_row) = (row.lock(), rows.entry(merged_key).or_default().lock());
        merged_row.totals.byte_count += row.totals.byte_count;
        merged_row.totals.message_count += row.totals.message_count;
        merged_row.totals.failover_count += row.totals.failover_count;
        merged_row.totals.saved_bytes += row.totals.saved_bytes;
        merged_row.totals.reconnect_count += row.totals.reconnect_count;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn latency_samples_expire_without_a_reader() {
        let record_time = Instant::now() - 2 * WINDOW_DURATION;
        let sample = LatencySample { record_time, latency: Duration::ZERO };
        let row = Row { latency_samples: [sample].into(), ..Row::default() };
        let recorder = LinkRecorder { row: Arc::new(row.into()), connection_index: 0 };
        recorder.add_delta(CounterDelta::default());
        assert!(recorder.row.lock().latency_samples.is_empty());
    }

    #[test]
    fn unused_rows_are_bounded_and_keep_their_totals() {
        let registry = LinkRegistry::default();
        let open_link = |index: usize| {
            let recorder =
                registry.open_recorder(LinkKey { path: index.to_string(), ..LinkKey::default() });
            recorder.add_delta(CounterDelta { byte_count: 3, ..CounterDelta::default() });
            recorder
        };
        let _open_recorder = open_link(0);
        (1..2 * MAX_ROWS).for_each(|index| drop(open_link(index)));
        assert!(registry.rows.lock().len() <= MAX_ROWS);
        let (links, _) = registry.collect_links();
        assert_eq!(links.iter().map(|link| link.byte_count).sum::<u64>(), 3 * 2 * MAX_ROWS as u64);
        let open_links = links.iter().filter(|link| link.connection_count > 0);
        assert_eq!(
            Vec::from_iter(open_links.map(|link| (&*link.key.path, link.byte_count))),
            [("0", 3)]
        );
    }
}
