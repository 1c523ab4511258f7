//! The statistics of one comm, for `rustnet top`.
//!
//! A message costs an addition and two comparisons. One request at a time is timed, and the ages of
//! requests come from the connection worker's samples.

use std::mem;
use std::time::{Duration, Instant};

use crate::error::Error;
use crate::stats::snapshot::{
    BlockedOn, Direction, LinkKey, MemoryPath, ProcessInfo, TransportKind,
};
use crate::stats::{
    ActivityFlags, ConnectionStatus, CounterDelta, DegradedFlags, LinkRecorder, LinkRegistry,
};
use crate::transport::{MAX_INFLIGHT, Path, PathKind};
use crate::wire::peer_info::ProcessIdentity;

/// The distance between timed requests. It exceeds `MAX_INFLIGHT`, so the next has not been posted
/// yet, and is prime, so that it does not alias with the steps of a collective.
const LATENCY_SAMPLE_STRIDE: u32 = 257;
const _: () = assert!(LATENCY_SAMPLE_STRIDE as usize > MAX_INFLIGHT);

/// Polls that come sooner were caused by traffic, and would bias the sample.
const MIN_SAMPLE_INTERVAL: Duration = Duration::from_millis(50);

/// A sample of a comm's requests.
pub struct QueueState {
    /// The sequence number of the next request.
    pub next_seq: u32,
    /// The oldest request that is not done.
    pub oldest_request: Option<BlockedRequest>,
    /// What the link's busy times count.
    pub activity: ActivityFlags,
}

impl QueueState {
    /// Whether no request is unfinished or deferred, and no data is in transit.
    pub(super) fn is_empty(&self) -> bool {
        let ActivityFlags { is_busy, has_partial_message } = self.activity;
        self.oldest_request.is_none() && !is_busy && !has_partial_message
    }
}

/// A request that is not done.
#[derive(Clone, Copy)]
pub struct BlockedRequest {
    /// Its sequence number.
    pub seq: u32,
    /// What it is waiting for.
    pub blocked_on: BlockedOn,
}

/// What a [`Path`] reports at one time.
#[derive(Clone, Copy)]
pub(super) struct PathSample {
    is_degraded: bool,
    reconnect_count: u64,
    saved_bytes: u64,
}

impl PathSample {
    pub(super) fn from_path(path: &dyn Path) -> Self {
        Self {
            is_degraded: path.is_degraded(),
            reconnect_count: path.reconnect_count(),
            saved_bytes: path.saved_bytes(),
        }
    }
}

/// A request, and the first sample in which it was the oldest.
struct ObservedRequest {
    seq: u32,
    first_observed_time: Instant,
}

/// Accumulates a comm's traffic, and flushes it to the row of its link.
#[derive(Default)]
pub struct CommCounters {
    flushed_message_count: u64,
    pending_delta: CounterDelta,
    /// The request that is being timed, or will be next.
    sampled_seq: u32,
    /// When `sampled_seq` was posted.
    sample_start_time: Option<Instant>,
    oldest_request: Option<ObservedRequest>,
    last_sample_time: Option<Instant>,
    /// The path's [`Path::reconnect_count`] at the last sample.
    sampled_reconnect_count: u64,
    /// The path's [`Path::saved_bytes`] at the last sample.
    sampled_saved_bytes: u64,
    degraded_flags: DegradedFlags,
    /// Whether either end has RDMA hardware. If not, TCP is the primary path.
    expects_rdma: bool,
    peer: ProcessInfo,
    direction: Direction,
    /// The key of `recorder`.
    link_key: LinkKey,
    recorder: Option<LinkRecorder>,
    registry: LinkRegistry,
}

impl CommCounters {
    /// Returns zeroed counters that report to `registry` once there is a path.
    pub fn new(direction: Direction, registry: LinkRegistry) -> Self {
        Self { direction, registry, ..Self::default() }
    }

    #[inline(always)]
    pub(super) fn record_post(&mut self, seq: u32) {
        if seq == self.sampled_seq {
            self.start_latency_sample();
        }
    }

    /// Records a message that is known to have been delivered or received.
    #[inline(always)]
    pub(super) fn record_completion(&mut self, seq: u32, size_bytes: usize) {
        self.pending_delta.byte_count += size_bytes as u64;
        if seq == self.sampled_seq {
            self.finish_latency_sample();
        }
    }

    #[cold]
    #[inline(never)]
    fn start_latency_sample(&mut self) {
        self.sample_start_time = (!self.pending_delta.latencies.is_full()).then(Instant::now);
    }

    #[cold]
    #[inline(never)]
    fn finish_latency_sample(&mut self) {
        if let Some(start_time) = self.sample_start_time.take() {
            _ = self.pending_delta.latencies.try_push(start_time.elapsed());
        }
        self.sampled_seq = self.sampled_seq.wrapping_add(LATENCY_SAMPLE_STRIDE);
    }

    pub(super) fn set_peer(&mut self, peer: &ProcessIdentity, expects_rdma: bool) {
        self.expects_rdma = expects_rdma;
        let ProcessIdentity { id, host: host_name, pid, rank, .. } = peer.clone();
        self.peer = ProcessInfo { id, host: host_name, pid, rank };
    }

    pub(super) fn attach_path(&mut self, path: &dyn Path, port_names: Vec<String>) {
        let (transport, nics) = match path.path_info().kind {
            PathKind::Tcp => (TransportKind::Tcp, path.find_interfaces()),
            PathKind::Rdma => (TransportKind::Rdma, port_names),
        };
        (self.sampled_reconnect_count, self.degraded_flags.is_path_degraded) = (0, false);
        self.sampled_saved_bytes = 0;
        let (peer, direction) = (self.peer.clone(), self.direction);
        self.link_key = LinkKey { peer, direction, transport, nics, path: path.describe_path() };
        self.recorder = Some(self.registry.open_recorder(self.link_key.clone()));
    }

    /// Credits later traffic to `interfaces`, after a TCP path has gained a stream.
    pub(super) fn record_interfaces(&mut self, interfaces: Vec<String>) {
        if !interfaces.is_empty() && interfaces != self.link_key.nics {
            self.link_key.nics = interfaces;
            self.recorder = Some(self.registry.open_recorder(self.link_key.clone()));
        }
    }

    /// Counts a failover against the path that is about to be left.
    pub(super) fn record_failover(&self) {
        if let Some(recorder) = &self.recorder {
            recorder.record_failover();
        }
    }

    pub(super) fn record_failure(&self, error: &Error) {
        if let Some(recorder) = &self.recorder {
            recorder.record_failure(error.to_string());
        }
    }

    /// Records why path selection did not choose RDMA on the ports that NCCL chose, or `None` if it
    /// did. Call it after each migration.
    pub(super) fn record_fallback(&mut self, reason: Option<&str>) {
        self.degraded_flags.fallback_reason = reason.filter(|_| self.expects_rdma).map(Into::into);
    }

    /// Records the state and the totals that the path in use reports.
    pub(super) fn sample_path(&mut self, sample: PathSample) {
        let previous_count =
            mem::replace(&mut self.sampled_reconnect_count, sample.reconnect_count);
        self.pending_delta.reconnect_count += sample.reconnect_count.saturating_sub(previous_count);
        let previous_bytes = mem::replace(&mut self.sampled_saved_bytes, sample.saved_bytes);
        self.pending_delta.saved_bytes += sample.saved_bytes.saturating_sub(previous_bytes);
        self.degraded_flags.is_path_degraded = sample.is_degraded;
    }

    /// Records whether the control channel to the peer is connected. The next sample publishes it.
    pub fn record_control_state(&mut self, is_connected: bool) {
        self.degraded_flags.is_control_down = !is_connected;
    }

    /// Records that a data call has unparked the comm.
    pub(super) fn record_wakeup(&self) {
        if let Some(recorder) = &self.recorder {
            recorder.record_wakeup();
        }
    }

    pub(super) fn is_sample_due(&self, now: Instant) -> bool {
        self.last_sample_time.is_none_or(|sample_time| now >= sample_time + MIN_SAMPLE_INTERVAL)
    }

    pub(super) fn sample_queue(
        &mut self,
        queue_state: QueueState,
        has_failed: bool,
        is_parked: bool,
        now: Instant,
    ) {
        // With little traffic, a whole stride would take minutes.
        if self.sample_start_time.is_none() && self.pending_delta.latencies.is_empty() {
            self.sampled_seq = queue_state.next_seq;
        }
        self.last_sample_time = Some(now);
        let previous_oldest = self.oldest_request.take();
        let mut oldest_request_state = None;
        if let Some(BlockedRequest { seq, blocked_on }) = queue_state.oldest_request {
            let first_observed_time = match previous_oldest {
                Some(previous_request) if previous_request.seq == seq => {
                    previous_request.first_observed_time
                }
                _ => now,
            };
            self.oldest_request = Some(ObservedRequest { seq, first_observed_time });
            oldest_request_state = Some((first_observed_time, blocked_on));
        }
        if let Some(recorder) = &self.recorder {
            recorder.record_status(
                ConnectionStatus {
                    sample_time: now,
                    oldest_request: oldest_request_state,
                    has_failed,
                    is_parked,
                    degraded_flags: self.degraded_flags.clone(),
                },
                queue_state.activity,
            );
        }
    }

    /// Adds what has happened since the last flush to the link's row. `message_count` is the comm's
    /// total.
    pub(super) fn flush_counters(&mut self, message_count: u64, memory: MemoryPath) {
        if let Some(recorder) = &self.recorder {
            let message_count_delta =
                message_count - mem::replace(&mut self.flushed_message_count, message_count);
            recorder.add_delta(CounterDelta {
                message_count: message_count_delta,
                memory,
                ..mem::take(&mut self.pending_delta)
            });
        }
    }
}
