//! The settings of the failover state machines.

use std::time::Duration;

use crate::config::Settings;
use crate::wire::control::compute_connect_timeout;

/// Timeouts and limits of one connection.
#[derive(Clone, Copy, Debug)]
pub struct FailoverConfig {
    /// How long a request may wait with no working RDMA path: `NCCL_RUSTNET_PEER_TIMEOUT`, or the
    /// NIC's retry budget if that is longer.
    pub peer_timeout: Duration,
    /// `NCCL_RUSTNET_PEER_TIMEOUT`: how long a TCP path may be unable to reach the peer's host, and
    /// how long a ping may go unanswered.
    pub host_timeout: Duration,
    /// How long a connect may wait for an unreachable peer.
    pub connect_timeout: Duration,
    /// `NCCL_RUSTNET_DEGRADED_LIMIT`: how long a fault may keep a connection on a slower path. Zero
    /// disables failover.
    pub degraded_limit: Option<Duration>,
}

impl FailoverConfig {
    /// Reads the configuration from `settings`.
    pub fn from_settings(settings: &Settings) -> Self {
        Self {
            peer_timeout: settings
                .peer_timeout
                .max(compute_nic_retry_budget(settings.ib_timeout, settings.ib_retry_cnt)),
            host_timeout: settings.peer_timeout,
            connect_timeout: compute_connect_timeout(settings),
            degraded_limit: settings.degraded_limit,
        }
    }

    /// Whether a connection may migrate to another path.
    pub fn is_failover_enabled(&self) -> bool {
        self.degraded_limit != Some(Duration::ZERO)
    }
}

/// Returns how long a QP retransmits, rounded up to seconds. Each try takes 4.096 us times 2 to the
/// power of `ib_timeout`, and an `ib_timeout` of 0 disables the timer.
fn compute_nic_retry_budget(ib_timeout: u8, ib_retry_count: u8) -> Duration {
    const UNLIMITED_BUDGET: Duration = Duration::from_secs(365 * 86_400);
    if ib_timeout == 0 {
        return UNLIMITED_BUDGET;
    }
    let budget_nanos = (4096_u64 << ib_timeout) * (u64::from(ib_retry_count) + 1);
    Duration::from_secs(budget_nanos.div_ceil(1_000_000_000))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nic_retry_budget_follows_the_infiniband_formula() {
        assert_eq!(compute_nic_retry_budget(20, 7).as_secs(), 35);
        assert_eq!(compute_nic_retry_budget(24, 7).as_secs(), 550);
        assert!(compute_nic_retry_budget(0, 7) > compute_nic_retry_budget(31, 7));
    }
}
