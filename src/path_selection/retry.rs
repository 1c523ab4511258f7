//! Retrying a transition to RTR whose address resolution timed out, as it does when many ranks
//! start at once. Only the last paths that are left get all of `NCCL_IB_MQP_RETRY_CNT`.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::candidate::Candidate;
use super::config::SelectionConfig;

/// While another path is untried, the delays add up to no more than this ...
const MAX_EARLY_DELAY: Duration = Duration::from_millis(500);
/// ... and no retry starts later than this after the first failure. One attempt can block for 1 s.
const EARLY_RETRY_WINDOW: Duration = Duration::from_secs(2);

/// The retry budget of one selection round.
pub struct RtrRetries {
    config: SelectionConfig,
    retry_count: u32,
    total_delay: Duration,
    first_failure_time: Option<Instant>,
    /// Candidates to retry once every other path has failed.
    deferred_candidates: VecDeque<Candidate>,
}

impl RtrRetries {
    /// Returns an unspent budget.
    pub fn new(config: SelectionConfig) -> Self {
        Self {
            config,
            retry_count: 0,
            total_delay: Duration::ZERO,
            first_failure_time: None,
            deferred_candidates: VecDeque::new(),
        }
    }

    /// Returns when to retry `candidate`, or `None` if other paths are to be tried first.
    pub fn schedule_early_retry(&mut self, candidate: &Candidate, now: Instant) -> Option<Instant> {
        let delay = self.compute_next_delay()?;
        let window_end_time = *self.first_failure_time.get_or_insert(now) + EARLY_RETRY_WINDOW;
        if self.total_delay + delay > MAX_EARLY_DELAY || now + delay > window_end_time {
            self.deferred_candidates.push_back(candidate.clone());
            return None;
        }
        self.record_retry(delay);
        Some(now + delay)
    }

    /// Returns a deferred candidate and when to retry it, while the budget lasts.
    pub fn schedule_deferred_retry(&mut self, now: Instant) -> Option<(Candidate, Instant)> {
        let delay = self.compute_next_delay()?;
        let candidate = self.deferred_candidates.pop_front()?;
        self.record_retry(delay);
        Some((candidate, now + delay))
    }

    /// As in NCCL, the delay grows with each retry. `None` once the budget is spent.
    fn compute_next_delay(&self) -> Option<Duration> {
        let delay = self.config.rtr_retry_step * (self.retry_count + 1);
        (self.retry_count < self.config.max_rtr_retry_count).then_some(delay)
    }

    fn record_retry(&mut self, delay: Duration) {
        self.retry_count += 1;
        self.total_delay += delay;
    }
}
