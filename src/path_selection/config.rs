//! The settings of path selection.

use std::time::Duration;

use crate::config::Settings;
use crate::connection::FailoverConfig;

/// NCCL's default for `NCCL_IB_MQP_RETRY_CNT`.
const DEFAULT_RTR_RETRY_COUNT: u32 = 34;

/// How one connection retries and reports candidate paths.
#[derive(Clone, Copy, Debug)]
pub struct SelectionConfig {
    /// `NCCL_IB_MQP_RETRY_CNT`: how often a transition to RTR is retried.
    pub max_rtr_retry_count: u32,
    /// `NCCL_IB_MQP_RETRY_SLEEP_MSEC`: the delay grows by this much with each retry.
    pub rtr_retry_step: Duration,
    /// `NCCL_IB_WARN_RAIL_LOCAL`.
    pub warns_on_cross_rail: bool,
    /// Whether `NCCL_IB_GID_INDEX` is set.
    pub has_gid_index: bool,
    /// As [`FailoverConfig::is_failover_enabled`].
    pub is_failover_enabled: bool,
}

impl SelectionConfig {
    /// Reads the configuration from `settings`.
    pub fn from_settings(settings: &Settings) -> Self {
        Self {
            max_rtr_retry_count: settings.ib_mqp_retry_cnt.unwrap_or(DEFAULT_RTR_RETRY_COUNT),
            rtr_retry_step: Duration::from_millis(settings.ib_mqp_retry_sleep_msec),
            warns_on_cross_rail: settings.ib_warn_rail_local,
            has_gid_index: settings.ib_gid_index.is_some(),
            is_failover_enabled: FailoverConfig::from_settings(settings).is_failover_enabled(),
        }
    }
}
