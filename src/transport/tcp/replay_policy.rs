//! Decides which sends of a path are copied, and which wait for their acknowledgement. It does no I/O.
//!
//! A copy costs CPU time for each byte. An acknowledgement costs a round trip, which includes the
//! time until the receiver's thread runs: milliseconds, on a host with more busy threads than CPUs.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// From this round-trip time on, NCCL's own buffers are too small to keep a link busy while each
/// send waits for its acknowledgement.
const LONG_RTT: Duration = Duration::from_micros(250);
/// An acknowledgement is slow if it takes longer than this, and than a nanosecond for each byte that
/// the [`TrafficCounter`] gains meanwhile. A process with more traffic has no time for copies, and
/// loses nothing by the wait.
const MIN_SLOW_ACK_DURATION: Duration = Duration::from_millis(1);
/// How many of the last eight must be slow. A rank that is late for a collective makes only one so.
const MIN_SLOW_ACK_COUNT: u32 = 3;
/// After so many sends with the larger limits, acknowledgements are measured again.
const SLOW_ACK_SEND_COUNT: u32 = 256;

/// Which sends one path copies. The others complete when they are acknowledged.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ReplayLimits {
    /// Only a smaller message is copied.
    pub message_bytes: usize,
    /// The size of the buffer.
    pub capacity_bytes: usize,
    /// An acknowledgement is requested whenever more than this has been copied.
    pub ack_interval_bytes: usize,
    /// Whether that one comes over the control channel. It costs more, but no send waits for it.
    pub uses_reports: bool,
}

/// The limits that a path chooses between. The default copies nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReplayConfig {
    /// For a path whose acknowledgements are fast.
    pub fast_ack_limits: ReplayLimits,
    /// For any other.
    pub slow_ack_limits: ReplayLimits,
}

impl ReplayConfig {
    /// Copies a message where that costs less than an acknowledgement.
    pub const STANDARD: Self = Self {
        fast_ack_limits: ReplayLimits {
            message_bytes: 64 << 10,
            capacity_bytes: 512 << 10,
            ack_interval_bytes: 256 << 10,
            uses_reports: false,
        },
        slow_ack_limits: ReplayLimits {
            message_bytes: 8 << 20,
            capacity_bytes: 16 << 20,
            ack_interval_bytes: 3 << 20,
            uses_reports: true,
        },
    };
}

/// The bytes that all paths of a process have sent, plus those that have been acknowledged. It wraps.
#[derive(Clone, Default)]
pub struct TrafficCounter(Arc<AtomicUsize>);

impl TrafficCounter {
    /// Returns the new total.
    #[inline]
    fn add_bytes(&self, byte_count: usize) -> usize {
        self.0.fetch_add(byte_count, Relaxed).wrapping_add(byte_count)
    }
}

/// The state at the first poll for an acknowledgement.
struct AckWait {
    start_time: Instant,
    start_traffic_bytes: usize,
}

/// What one path has measured of its acknowledgements.
pub struct ReplayPolicy {
    config: ReplayConfig,
    traffic_counter: TrafficCounter,
    has_long_rtt: bool,
    /// A bit for each of the last acknowledgements, set if it was slow.
    slow_ack_history: u8,
    /// For how many more sends the slow acknowledgements count.
    remaining_send_count: u32,
    ack_wait: Option<AckWait>,
}

impl ReplayPolicy {
    /// Returns the policy for a path whose shortest round trip takes `min_rtt`.
    pub fn new(config: ReplayConfig, traffic_counter: TrafficCounter, min_rtt: Duration) -> Self {
        Self {
            config,
            traffic_counter,
            has_long_rtt: min_rtt >= LONG_RTT,
            slow_ack_history: 0,
            remaining_send_count: 0,
            ack_wait: None,
        }
    }

    /// Counts a send of `message_bytes`, and returns its limits.
    #[inline]
    pub fn select_limits(&mut self, message_bytes: usize) -> ReplayLimits {
        self.traffic_counter.add_bytes(message_bytes);
        if self.has_long_rtt || self.remaining_send_count > 0 {
            self.remaining_send_count = self.remaining_send_count.saturating_sub(1);
            self.config.slow_ack_limits
        } else {
            self.config.fast_ack_limits
        }
    }

    /// Records a poll for an acknowledgement that a send needs.
    #[inline]
    pub fn record_wait(&mut self, read_clock: impl FnOnce() -> Instant) {
        self.ack_wait.get_or_insert_with(|| AckWait {
            start_time: read_clock(),
            start_traffic_bytes: self.traffic_counter.add_bytes(0),
        });
    }

    /// Records an acknowledgement of `acked_bytes` more bytes.
    pub fn record_ack(&mut self, acked_bytes: usize, read_clock: impl FnOnce() -> Instant) {
        let total_bytes = self.traffic_counter.add_bytes(acked_bytes);
        let Some(AckWait { start_time, start_traffic_bytes }) = self.ack_wait.take() else {
            return;
        };
        let busy_duration =
            Duration::from_nanos(total_bytes.wrapping_sub(start_traffic_bytes) as u64);
        let is_slow = read_clock() - start_time > MIN_SLOW_ACK_DURATION.max(busy_duration);
        self.slow_ack_history = self.slow_ack_history << 1 | u8::from(is_slow);
        if is_slow && self.slow_ack_history.count_ones() >= MIN_SLOW_ACK_COUNT {
            self.remaining_send_count = SLOW_ACK_SEND_COUNT;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONFIG: ReplayConfig = ReplayConfig::STANDARD;
    const MESSAGE_BYTES: usize = 512 << 10;

    fn create_policy(min_rtt_us: u64) -> ReplayPolicy {
        ReplayPolicy::new(CONFIG, TrafficCounter::default(), Duration::from_micros(min_rtt_us))
    }

    /// Other paths move `other_path_bytes` during each wait.
    fn record_acks(
        policy: &mut ReplayPolicy,
        ack_count: usize,
        wait_us: u64,
        other_path_bytes: usize,
    ) {
        let start_time = Instant::now();
        for _ in 0..ack_count {
            policy.record_wait(|| start_time);
            policy.traffic_counter.add_bytes(other_path_bytes);
            policy.record_ack(MESSAGE_BYTES, || start_time + Duration::from_micros(wait_us));
        }
    }

    #[test]
    fn slow_acks_select_copies_until_the_next_measurement() {
        let mut policy = create_policy(20);
        record_acks(&mut policy, 3, 3000, 0);
        for _ in 0..SLOW_ACK_SEND_COUNT {
            assert_eq!(policy.select_limits(MESSAGE_BYTES), CONFIG.slow_ack_limits);
        }
        record_acks(&mut policy, 1, 200, 0);
        assert_eq!(policy.select_limits(MESSAGE_BYTES), CONFIG.fast_ack_limits);
        record_acks(&mut policy, 1, 3000, 0);
        assert_eq!(policy.select_limits(MESSAGE_BYTES), CONFIG.slow_ack_limits);
    }

    #[test]
    fn wait_during_other_traffic_is_not_slow() {
        let mut policy = create_policy(20);
        record_acks(&mut policy, 8, 3000, 8 * MESSAGE_BYTES);
        assert_eq!(policy.select_limits(MESSAGE_BYTES), CONFIG.fast_ack_limits);
    }

    #[test]
    fn late_start_of_each_collective_selects_no_copies() {
        let mut policy = create_policy(20);
        for _ in 0..10 {
            record_acks(&mut policy, 1, 50_000, 0);
            assert_eq!(policy.select_limits(MESSAGE_BYTES), CONFIG.fast_ack_limits);
            record_acks(&mut policy, 3, 200, 0);
        }
    }

    #[test]
    fn long_round_trip_always_selects_copies() {
        let mut policy = create_policy(250);
        record_acks(&mut policy, 8, 300, 0);
        assert_eq!(policy.select_limits(MESSAGE_BYTES), CONFIG.slow_ack_limits);
    }
}
