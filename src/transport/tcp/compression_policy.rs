//! Chooses a stream's compression level from what it measures. It does no I/O.
//!
//! Compression pays while the link is the limit and the encoder is faster than the link. It also
//! removes the backlog that showed the limit, so a level is held for a while and then tested again.

use std::time::Duration;

use rustnet_codec::Level;

use super::byte_stream::SendBacklog;
use crate::config::CompressionMode;

/// The kernel is queried once for so many bytes. The interval grows while it shows no backlog.
const MIN_SAMPLE_BYTES: usize = 32 << 10;
const MAX_SAMPLE_BYTES: usize = 2 << 20;
const COMPRESSING_SAMPLE_BYTES: usize = 128 << 10;
/// A write counts for at least this much, so that a stream of small messages is sampled too.
const MIN_WRITE_COST_BYTES: usize = 4 << 10;
/// The weight of a new sample in the link's average, and in the encoder's.
const LINK_SAMPLE_WEIGHT: f32 = 1.0 / 4.0;
const ENCODER_SAMPLE_WEIGHT: f32 = 1.0 / 32.0;
/// Compression starts when two samples this close together show a backlog.
const CONFIRMATION_SAMPLE_COUNT: u32 = 4;
/// It stops after this many with none. One in which the receiver is the limit counts several times.
const HOLD_SAMPLE_COUNT: u32 = 256;
const RECEIVER_LIMITED_WEIGHT: u32 = 8;
/// A full congestion window shows a slow link only if packets also queue somewhere on the path.
const MIN_CONGESTED_RTT: Duration = Duration::from_micros(500);
/// The encoder must be this many times faster than the link. It takes in more than it puts out, and
/// its thread also makes the system calls.
const MIN_SPEED_RATIO: f32 = 2.0;
/// A short block says little about the encoder's rate.
pub const MIN_TIMED_BLOCK_BYTES: usize = 32 << 10;
/// Up to this rate a message gains even if nothing overlaps its encoding and decoding.
const MAX_UNPIPELINED_MBPS: u32 = 10_000;
/// The same for the dense level over the fast one.
const MAX_UNPIPELINED_DENSE_MBPS: u32 = 2_500;
/// On a faster interface, packets in the device's queue do not show that the link is the limit.
const MAX_QUEUEING_MBPS: u32 = 25_000;
const BYTES_PER_MEGABIT: f32 = 125_000.0;
/// The encoder's rates in bytes per second, until they have been measured.
const INITIAL_FAST_RATE: f32 = 7e9;
const INITIAL_DENSE_RATE: f32 = 4e9;

/// The compression settings of a process.
#[derive(Clone, Copy, Debug)]
pub struct CompressionConfig {
    /// `NCCL_RUSTNET_COMPRESSION`.
    pub mode: CompressionMode,
    /// The speed of the fastest interface in use.
    pub interface_mbps: u32,
}

/// The compression state of one stream.
pub struct CompressionPolicy {
    config: CompressionConfig,
    level: Option<Level>,
    /// For how many more samples the last backlog counts.
    remaining_sample_count: u32,
    unsampled_bytes: usize,
    sample_interval_bytes: usize,
    /// Moving averages in bytes per second. The link's is from the samples with a backlog. The
    /// encoder's are in elapsed time, so they fall when its thread has to wait for a CPU.
    link_rate: Option<f32>,
    fast_rate: f32,
    dense_rate: f32,
}

/// Averages the time for each byte, which gives a preemption its full weight, and a burst little.
fn update_rate(average_rate: &mut f32, sample_rate: f32, weight: f32) {
    let seconds_per_byte = average_rate.recip();
    *average_rate = (seconds_per_byte + (sample_rate.recip() - seconds_per_byte) * weight).recip();
}

impl CompressionPolicy {
    /// Returns a policy that starts with no compression, unless `config` forces it.
    pub fn new(config: CompressionConfig) -> Self {
        let level = match config.mode {
            CompressionMode::Auto | CompressionMode::Off => None,
            CompressionMode::Fast => Some(Level::Fast),
            CompressionMode::Dense => Some(Level::Dense),
        };
        Self {
            config,
            level,
            remaining_sample_count: 0,
            sample_interval_bytes: MIN_SAMPLE_BYTES,
            unsampled_bytes: 0,
            link_rate: None,
            fast_rate: INITIAL_FAST_RATE,
            dense_rate: INITIAL_DENSE_RATE,
        }
    }

    /// The level for the next block.
    pub fn level(&self) -> Option<Level> {
        self.level
    }

    /// Records a write, and returns whether [`record_backlog`](Self::record_backlog) is due.
    #[inline]
    pub fn record_write(&mut self, written_bytes: usize) -> bool {
        if written_bytes == 0 || self.config.mode != CompressionMode::Auto {
            return false;
        }
        self.unsampled_bytes += written_bytes.max(MIN_WRITE_COST_BYTES);
        self.unsampled_bytes >= self.sample_interval_bytes
    }

    /// Records that `level` took `duration` to encode `block_bytes`.
    pub fn record_encoding(&mut self, level: Level, block_bytes: usize, duration: Duration) {
        let average_rate = match level {
            Level::Fast => &mut self.fast_rate,
            Level::Dense => &mut self.dense_rate,
        };
        update_rate(
            average_rate,
            block_bytes as f32 / duration.as_secs_f32(),
            ENCODER_SAMPLE_WEIGHT,
        );
    }

    /// Updates the level from the kernel's state just after a write.
    pub fn record_backlog(&mut self, backlog: SendBacklog) {
        self.unsampled_bytes = 0;
        // A level that is out of use is not measured, so its estimate recovers.
        if self.level != Some(Level::Dense) {
            update_rate(&mut self.dense_rate, INITIAL_DENSE_RATE, ENCODER_SAMPLE_WEIGHT);
        }
        if self.level != Some(Level::Fast) {
            update_rate(&mut self.fast_rate, INITIAL_FAST_RATE, ENCODER_SAMPLE_WEIGHT);
        }
        let is_link_limited = self.is_link_limited(backlog);
        if is_link_limited {
            let delivery_rate = backlog.delivery_rate as f32;
            update_rate(
                self.link_rate.get_or_insert(delivery_rate),
                delivery_rate,
                LINK_SAMPLE_WEIGHT,
            );
            if self.remaining_sample_count > 0 {
                self.level = self.select_level(backlog.has_unsent_bytes);
            }
            self.remaining_sample_count =
                if self.level.is_some() { HOLD_SAMPLE_COUNT } else { CONFIRMATION_SAMPLE_COUNT };
        } else {
            let is_receiver_limited = backlog.has_unsent_bytes && backlog.is_receiver_limited;
            let weight = if is_receiver_limited { RECEIVER_LIMITED_WEIGHT } else { 1 };
            self.remaining_sample_count = self.remaining_sample_count.saturating_sub(weight);
            if self.level.is_some_and(|level| {
                self.remaining_sample_count == 0 || !self.is_encode_rate_sufficient(level)
            }) {
                (self.level, self.remaining_sample_count) = (None, CONFIRMATION_SAMPLE_COUNT);
            }
        }
        self.sample_interval_bytes = match self.level {
            Some(_) => COMPRESSING_SAMPLE_BYTES,
            None if self.remaining_sample_count > 0 => {
                COMPRESSING_SAMPLE_BYTES.min(self.sample_interval_bytes)
            }
            None => MAX_SAMPLE_BYTES.min(self.sample_interval_bytes * 2),
        };
    }

    fn is_link_limited(&self, backlog: SendBacklog) -> bool {
        let max_mbps =
            if backlog.has_unsent_bytes { MAX_QUEUEING_MBPS } else { MAX_UNPIPELINED_MBPS };
        let is_queueing_locally =
            backlog.has_queued_packets && self.config.interface_mbps <= max_mbps;
        // On loopback a long round trip means only that the receiver waits for a CPU.
        let is_congested = backlog.has_unsent_bytes
            && !backlog.is_loopback
            && !backlog.is_receiver_limited
            && backlog.rtt >= MIN_CONGESTED_RTT;
        backlog.delivery_rate > 0 && (is_queueing_locally || is_congested)
    }

    fn is_encode_rate_sufficient(&self, level: Level) -> bool {
        let encode_rate = match level {
            Level::Fast => self.fast_rate,
            Level::Dense => self.dense_rate,
        };
        self.link_rate.is_some_and(|link_rate| encode_rate >= link_rate * MIN_SPEED_RATIO)
    }

    /// Unless `is_pipelined`, the link is idle during the encoding and the decoding.
    fn select_level(&self, is_pipelined: bool) -> Option<Level> {
        let link_mbps = self.link_rate? / BYTES_PER_MEGABIT;
        [(Level::Dense, MAX_UNPIPELINED_DENSE_MBPS), (Level::Fast, MAX_UNPIPELINED_MBPS)]
            .into_iter()
            .find(|&(level, max_mbps)| {
                self.is_encode_rate_sufficient(level)
                    && (is_pipelined || link_mbps <= max_mbps as f32)
            })
            .map(|(level, _)| level)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LINK_LIMITED_BACKLOG: SendBacklog = SendBacklog {
        has_unsent_bytes: true,
        has_queued_packets: true,
        is_receiver_limited: false,
        is_loopback: false,
        delivery_rate: 125_000_000,
        rtt: Duration::from_millis(1),
    };

    fn create_policy(interface_mbps: u32) -> CompressionPolicy {
        CompressionPolicy::new(CompressionConfig { mode: CompressionMode::Auto, interface_mbps })
    }

    fn run_until_steady_state(
        policy: &mut CompressionPolicy,
        backlog: SendBacklog,
    ) -> Option<Level> {
        (0..HOLD_SAMPLE_COUNT).for_each(|_| policy.record_backlog(backlog));
        policy.level()
    }

    #[test]
    fn level_follows_the_link_rate() {
        let mut policy = create_policy(100_000);
        for (delivery_rate, expected_level) in
            [(125e6, Some(Level::Dense)), (3e9, Some(Level::Fast)), (12e9, None)]
        {
            let backlog =
                SendBacklog { delivery_rate: delivery_rate as u64, ..LINK_LIMITED_BACKLOG };
            assert_eq!(
                run_until_steady_state(&mut policy, backlog),
                expected_level,
                "{delivery_rate}"
            );
        }
    }

    #[test]
    fn slow_receiver_or_idle_link_disables_compression() {
        let backlog_without_queue =
            SendBacklog { has_queued_packets: false, ..LINK_LIMITED_BACKLOG };
        for backlog in [
            SendBacklog { is_receiver_limited: true, ..backlog_without_queue },
            SendBacklog { has_unsent_bytes: false, ..backlog_without_queue },
            SendBacklog { is_loopback: true, ..backlog_without_queue },
        ] {
            let mut policy = create_policy(10_000);
            assert_eq!(
                run_until_steady_state(&mut policy, LINK_LIMITED_BACKLOG),
                Some(Level::Dense)
            );
            assert_eq!(run_until_steady_state(&mut policy, backlog), None);
        }
    }

    #[test]
    fn level_persists_after_its_backlog_drains() {
        let mut policy = create_policy(10_000);
        policy.record_backlog(LINK_LIMITED_BACKLOG);
        assert_eq!(policy.level(), None);
        policy.record_backlog(LINK_LIMITED_BACKLOG);
        (1..HOLD_SAMPLE_COUNT).for_each(|_| policy.record_backlog(SendBacklog::default()));
        assert_eq!(policy.level(), Some(Level::Dense));
    }

    #[test]
    fn small_messages_are_compressed_only_on_a_slow_interface() {
        let backlog = SendBacklog { has_unsent_bytes: false, ..LINK_LIMITED_BACKLOG };
        assert_eq!(run_until_steady_state(&mut create_policy(1000), backlog), Some(Level::Dense));
        assert_eq!(run_until_steady_state(&mut create_policy(100_000), backlog), None);
    }

    #[test]
    fn encoder_that_waits_for_a_cpu_lowers_the_level() {
        let mut policy = create_policy(10_000);
        run_until_steady_state(&mut policy, LINK_LIMITED_BACKLOG);
        for _ in 0..20 {
            policy.record_encoding(Level::Dense, 128 << 10, Duration::from_millis(4));
            policy.record_backlog(LINK_LIMITED_BACKLOG);
            if policy.level() == Some(Level::Fast) {
                return;
            }
        }
        panic!("the level is still {:?}", policy.level());
    }
}
