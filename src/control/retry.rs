//! When a first connect repeats a round that has failed, and when it gives up.

use std::time::{Duration, Instant};

use crate::config::Settings;
use crate::wire::control::compute_socket_retry_budget;

/// The retries after a failure that an outage does not explain.
const MAX_FAST_RETRIES: u32 = 3;
/// The longest time between the starts of two rounds, unless a round takes longer.
pub const MAX_ROUND_INTERVAL: Duration = Duration::from_millis(500);
/// The shortest time between the starts of two rounds.
pub const MIN_ROUND_INTERVAL: Duration = Duration::from_millis(10);

/// Why a round failed, from the least conclusive cause to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FailureKind {
    /// A timeout or a missing route, as in an outage.
    Unreachable,
    /// An ICMP error or a local firewall rule, or a listener that did not complete the handshake.
    Rejected,
    /// This process lacks a resource, such as a file descriptor.
    Local,
    /// A TCP RST, or a listener with another peer id.
    Refused,
    /// The peer process has answered that it no longer has the session.
    UnknownSession,
}

/// The order in which rounds start when they exceed the process's limit on sockets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RoundPriority {
    /// A session that has frames to send, or whose peer may just have ended.
    Urgent,
    /// A payload stream, or an idle session's first round.
    Normal,
    /// A failback, or an idle session's later rounds.
    Background,
}

/// NCCL's settings for the retries of a connect.
#[derive(Clone, Copy, Debug)]
pub struct RetryConfig {
    /// `NCCL_SOCKET_RETRY_CNT`.
    pub retry_count: u32,
    /// `NCCL_SOCKET_RETRY_SLEEP_MSEC`. Retry `n` waits `n` times as long.
    pub retry_delay: Duration,
    /// The sum of those delays, after which NCCL gives up.
    pub time_budget: Duration,
}

impl RetryConfig {
    /// Reads `NCCL_SOCKET_RETRY_*` from `settings`.
    pub fn from_settings(settings: &Settings) -> Self {
        Self {
            retry_count: settings.socket_retry_cnt,
            retry_delay: Duration::from_millis(settings.socket_retry_sleep_msec),
            time_budget: compute_socket_retry_budget(settings),
        }
    }
}

/// The failures of one connect.
#[derive(Default)]
pub struct RetrySchedule {
    failure_count: u32,
    /// How many consecutive failures have been `Local` or `Refused`.
    fast_retry_count: u32,
    /// The time of the first of the consecutive `Rejected` failures.
    rejected_since: Option<Instant>,
}

impl RetrySchedule {
    /// Returns when to repeat the round that began at `round_start_time`, or `None` to give up. It
    /// never gives up on [`FailureKind::Unreachable`], for which the caller has a timeout.
    pub fn schedule_retry(
        &mut self,
        config: &RetryConfig,
        kind: FailureKind,
        round_start_time: Instant,
        now: Instant,
    ) -> Option<Instant> {
        self.failure_count = self.failure_count.saturating_add(1);
        let (fast_retry_count, rejected_since) = (self.fast_retry_count, self.rejected_since);
        (self.fast_retry_count, self.rejected_since) = (0, None);
        let retry_interval = config.retry_delay.saturating_mul(self.failure_count);
        let retry_time =
            round_start_time + retry_interval.clamp(MIN_ROUND_INTERVAL, MAX_ROUND_INTERVAL);
        match kind {
            FailureKind::Unreachable => Some(retry_time),
            FailureKind::Rejected => {
                let first_rejection_time =
                    *self.rejected_since.insert(rejected_since.unwrap_or(now));
                (now.saturating_duration_since(first_rejection_time) < config.time_budget)
                    .then_some(retry_time)
            }
            FailureKind::Local | FailureKind::Refused => {
                self.fast_retry_count = fast_retry_count + 1;
                (fast_retry_count < config.retry_count.min(MAX_FAST_RETRIES))
                    .then(|| now + config.retry_delay * self.fast_retry_count)
            }
            FailureKind::UnknownSession => None,
        }
    }
}
