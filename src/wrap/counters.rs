//! The statistics of one of the vendor's comms, for `rustnet top`.

use std::mem;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use crate::stats::snapshot::{BlockedOn, Direction, MemoryPath};
use crate::stats::{ActivityFlags, ConnectionStatus, CounterDelta, DegradedFlags, LinkRecorder};

/// Counted by the one thread that makes a comm's data calls, and read by the sampler.
#[derive(Default)]
pub struct TrafficCounters {
    posted_count: AtomicU64,
    completed_count: AtomicU64,
    completed_bytes: AtomicU64,
    message_count: AtomicU64,
    /// Whether the vendor returned no request for the last post.
    is_deferred: AtomicBool,
    /// The sampler asks for one timed request at a time.
    is_latency_sample_due: AtomicBool,
    /// The latency of that request, or 0 once the sampler has taken it.
    latency_nanos: AtomicU64,
}

/// Cheaper than `fetch_add`, and correct for a counter with one writer.
#[inline]
fn add_to_counter(counter: &AtomicU64, count_delta: u64) {
    counter.store(counter.load(Relaxed) + count_delta, Relaxed);
}

impl TrafficCounters {
    /// Records that NCCL has to repeat a post.
    #[inline]
    pub fn record_deferral(&self) {
        self.is_deferred.store(true, Relaxed);
    }

    /// Records an accepted post. Returns the time if the request is to be timed.
    #[inline]
    pub fn record_post(&self) -> Option<Instant> {
        self.is_deferred.store(false, Relaxed);
        add_to_counter(&self.posted_count, 1);
        self.is_latency_sample_due.load(Relaxed).then(|| {
            self.is_latency_sample_due.store(false, Relaxed);
            Instant::now()
        })
    }

    /// Records the end of a request. `post_time` is what [`Self::record_post`] returned for it.
    #[inline]
    pub fn record_completion(
        &self,
        message_count: usize,
        size_bytes: usize,
        post_time: Option<Instant>,
    ) {
        add_to_counter(&self.completed_count, 1);
        add_to_counter(&self.message_count, message_count as u64);
        add_to_counter(&self.completed_bytes, size_bytes as u64);
        if let Some(post_time) = post_time {
            self.latency_nanos.store(post_time.elapsed().as_nanos() as u64, Relaxed);
        }
    }
}

/// Copies [`TrafficCounters`] to the row of a link.
pub struct CounterSampler {
    recorder: LinkRecorder,
    direction: Direction,
    sampled_bytes: u64,
    sampled_message_count: u64,
    /// `completed_count` while a request was pending, and the first sample with that value.
    oldest_request: Option<(u64, Instant)>,
    has_failed: bool,
}

impl CounterSampler {
    /// Returns a sampler that has seen no traffic.
    pub fn new(recorder: LinkRecorder, direction: Direction) -> Self {
        Self {
            recorder,
            direction,
            sampled_bytes: 0,
            sampled_message_count: 0,
            oldest_request: None,
            has_failed: false,
        }
    }

    /// Marks the connection as failed.
    pub fn record_failure(&mut self, error: String) {
        self.has_failed = true;
        self.recorder.record_failure(error);
    }

    /// Records what has happened since the last call, and the state of the requests.
    pub fn sample_counters(&mut self, counters: &TrafficCounters, memory: MemoryPath) {
        let (completed_bytes, message_count) =
            (counters.completed_bytes.load(Relaxed), counters.message_count.load(Relaxed));
        let latency = Duration::from_nanos(counters.latency_nanos.swap(0, Relaxed));
        counters.is_latency_sample_due.store(true, Relaxed);
        self.recorder.add_delta(CounterDelta {
            byte_count: completed_bytes
                .saturating_sub(mem::replace(&mut self.sampled_bytes, completed_bytes)),
            message_count: message_count
                .saturating_sub(mem::replace(&mut self.sampled_message_count, message_count)),
            memory,
            latencies: Some(latency).filter(|latency| !latency.is_zero()).into_iter().collect(),
            ..CounterDelta::default()
        });

        let (completed_count, now) = (counters.completed_count.load(Relaxed), Instant::now());
        let is_busy = counters.posted_count.load(Relaxed) > completed_count;
        let unchanged_request =
            self.oldest_request.filter(|(observed_count, _)| *observed_count == completed_count);
        self.oldest_request = (is_busy || counters.is_deferred.load(Relaxed))
            .then(|| unchanged_request.unwrap_or((completed_count, now)));
        let is_sending = is_busy && self.direction == Direction::Send;
        let blocked_on = if is_sending { BlockedOn::Network } else { BlockedOn::Peer };
        self.recorder.record_status(
            ConnectionStatus {
                sample_time: now,
                oldest_request: self
                    .oldest_request
                    .map(|(_, sample_time)| (sample_time, blocked_on)),
                has_failed: self.has_failed,
                is_parked: false,
                degraded_flags: DegradedFlags::default(),
            },
            ActivityFlags { is_busy, has_partial_message: false },
        );
    }
}
