//! Where failover and failback are decided: when a sender selects another path, with what goal, and
//! when it gives up. This is the counterpart of the resiliency code in NCCL's `net_ib`.
//!
//! [`LivenessMonitor`](super::liveness::LivenessMonitor) supplies the health of the path, and
//! [`Initiator`](super::initiator::Initiator) carries out the decision.

use std::mem;
use std::time::{Duration, Instant};

use super::config::FailoverConfig;
use super::liveness::{PathHealth, STALL_THRESHOLD};
use super::path_selector::{NoPathReason, PathPriority, SelectionGoal};
use crate::error::{Result, bail};
use crate::transport::FailureSummary;

/// A QP that is stalled for this long leaves its path, even one that passes probes slowly.
const QP_REPLACE_TIMEOUT: Duration = Duration::from_secs(10);
/// The time between selections while no path works.
const OUTAGE_RETRY_INTERVAL: Duration = Duration::from_millis(200);
const MIN_FAILBACK_INTERVAL: Duration = Duration::from_secs(1);
const MAX_FAILBACK_INTERVAL: Duration = Duration::from_secs(64);
const DEGRADED_WARNING_INTERVAL: Duration = Duration::from_secs(600);

/// The failover state of one send comm.
pub struct FailoverPolicy {
    config: FailoverConfig,
    /// The priority of the path in use.
    priority: PathPriority,
    /// The best priority that the connection has had.
    best_priority: PathPriority,
    /// The worse of the fault that this end sees and `peer_fault`.
    fault: Option<FaultReport>,
    /// The fault that the receiver last reported.
    peer_fault: Option<FaultReport>,
    /// When a selection first found no path during `fault`.
    no_path_since: Option<Instant>,
    /// When a selection first failed to find the connection's first path.
    connect_outage_start_time: Option<Instant>,
    next_selection_time: Instant,
    failback_interval: Duration,
    /// Set while a fault keeps the connection below `best_priority`.
    degraded_state: Option<DegradedState>,
}

#[derive(Clone)]
struct FaultReport {
    cause: FailureSummary,
    /// How long the path has been stalled, or `None` if it has failed.
    unacked_duration: Option<Duration>,
}

#[derive(Clone, Copy)]
struct DegradedState {
    start_time: Instant,
    next_warning_time: Instant,
}

impl FailoverPolicy {
    /// Returns the policy for a healthy path of `priority`.
    pub fn new(config: FailoverConfig, priority: PathPriority, now: Instant) -> Self {
        Self {
            config,
            priority,
            best_priority: priority,
            fault: None,
            peer_fault: None,
            no_path_since: None,
            connect_outage_start_time: None,
            next_selection_time: now + MIN_FAILBACK_INTERVAL,
            failback_interval: MIN_FAILBACK_INTERVAL,
            degraded_state: None,
        }
    }

    /// Resets the state for a new path of `priority`. Returns the fault of the old one, if any.
    pub fn handle_migration(
        &mut self,
        priority: PathPriority,
        now: Instant,
    ) -> Option<FailureSummary> {
        let previous_policy = mem::replace(self, Self::new(self.config, priority, now));
        if priority > previous_policy.best_priority {
            self.best_priority = previous_policy.best_priority;
            let next_warning_time = now + DEGRADED_WARNING_INTERVAL;
            self.degraded_state = previous_policy
                .degraded_state
                .or(Some(DegradedState { start_time: now, next_warning_time }));
        }
        previous_policy.fault.map(|fault| fault.cause)
    }

    /// Records the receiver's `FaultReport`. An `unacked_duration` of zero withdraws the last one.
    pub fn handle_peer_fault(
        &mut self,
        cause: &FailureSummary,
        unacked_duration: Option<Duration>,
    ) {
        self.peer_fault = (unacked_duration != Some(Duration::ZERO)).then(|| FaultReport {
            cause: cause.with_prefix("at the receiver, "),
            unacked_duration,
        });
    }

    /// Records a health check. A fault that changes the goal makes a selection due at once.
    pub fn record_health(&mut self, health: PathHealth, now: Instant) {
        let local_fault = match health {
            PathHealth::Failed(cause) => Some(FaultReport { cause, unacked_duration: None }),
            // The text is the same for every connection of a rail, so that it is logged once.
            PathHealth::Stalled(unacked_duration) => Some(FaultReport {
                cause: FailureSummary::new(format_args!(
                    "send timeout: no completion for {} ms",
                    STALL_THRESHOLD.as_millis()
                )),
                unacked_duration: Some(unacked_duration),
            }),
            PathHealth::Healthy | PathHealth::MigrationDisabled => None,
        };
        let previous_goal = self.decide_failover_or_failback();
        let faults = self.peer_fault.clone().into_iter().chain(local_fault);
        self.fault = faults
            .filter(|fault| fault.unacked_duration.is_none() || self.config.is_failover_enabled())
            .max_by_key(|fault| fault.unacked_duration.unwrap_or(Duration::MAX));
        if self.fault.is_none() {
            self.no_path_since = None;
        } else if self.decide_failover_or_failback() != previous_goal {
            self.next_selection_time = now;
        }
    }

    /// Whether neither end reports a fault on the path in use.
    pub fn is_healthy(&self) -> bool {
        self.fault.is_none()
    }

    /// The fault that either end reports on the path in use.
    pub fn fault_cause(&self) -> Option<&FailureSummary> {
        self.fault.as_ref().map(|fault| &fault.cause)
    }

    /// Decides whether the connection should fail over, fail back, or stay on its path.
    pub fn decide_failover_or_failback(&self) -> Option<SelectionGoal> {
        if let Some(fault) = &self.fault {
            let should_reprobe_current = fault
                .unacked_duration
                .is_some_and(|unacked_duration| unacked_duration < QP_REPLACE_TIMEOUT);
            Some(SelectionGoal::Failover { should_reprobe_current })
        } else if self.priority != PathPriority::Primary && self.config.is_failover_enabled() {
            Some(SelectionGoal::Failback(self.priority))
        } else {
            None
        }
    }

    /// Whether it is time to start a selection, if there is a goal.
    pub fn is_selection_due(&self, now: Instant) -> bool {
        now >= self.next_selection_time
    }

    /// Schedules the next selection after one that found no first path to `peer_host`. Fails if
    /// `reason` is permanent, or has lasted for [`FailoverConfig::peer_timeout`].
    pub fn handle_failed_connect(
        &mut self,
        reason: &NoPathReason,
        peer_host: &str,
        now: Instant,
    ) -> Result<()> {
        let timeout = self.config.peer_timeout;
        match (reason, self.connect_outage_start_time) {
            (NoPathReason::ConnectOutage { .. }, None) => {
                self.connect_outage_start_time = Some(now);
                tracing::warn!(
                    "no RDMA path to {peer_host} has passed its probe yet: {reason}. Retrying for up \
                     to {timeout:?} (NCCL_RUSTNET_PEER_TIMEOUT)"
                );
            }
            // As in `handle_no_path`, only a selection that began after the timeout counts.
            (NoPathReason::ConnectOutage { .. }, Some(outage_start_time)) => {
                if self.next_selection_time >= outage_start_time + timeout {
                    bail!(
                        System,
                        "no RDMA path has worked in {timeout:?} (NCCL_RUSTNET_PEER_TIMEOUT): {reason}"
                    );
                }
            }
            _ => bail!(System, "{reason}"),
        }
        self.next_selection_time = now + OUTAGE_RETRY_INTERVAL;
        Ok(())
    }

    /// Postpones the next selection, since the stalled path has passed a probe.
    pub fn handle_congestion(&mut self, now: Instant) {
        self.no_path_since = None;
        self.next_selection_time = now + MIN_FAILBACK_INTERVAL;
    }

    /// Schedules the next selection after one that found no path. Fails once a fault has had no
    /// alternative for [`FailoverConfig::peer_timeout`], while the comm had a pending request.
    pub fn handle_no_path(
        &mut self,
        reason: &NoPathReason,
        has_pending_request: bool,
        now: Instant,
    ) -> Result<()> {
        if matches!(reason, NoPathReason::DecisionRevoked) {
            return Ok(());
        }
        if !has_pending_request {
            self.no_path_since = None;
        }
        let Some(FaultReport { cause, .. }) = &self.fault else {
            if matches!(reason, NoPathReason::NoBetterPath) {
                self.priority = PathPriority::Primary;
                self.best_priority = PathPriority::Primary;
                self.degraded_state = None;
            }
            // A path that has never worked is unlikely to start now.
            if self.degraded_state.is_none() {
                self.failback_interval = MAX_FAILBACK_INTERVAL.min(self.failback_interval * 2);
            }
            self.next_selection_time = now + self.failback_interval;
            return Ok(());
        };
        // Only a selection that began after the timeout counts, as either process may have been
        // stopped.
        let timeout = self.config.peer_timeout;
        if self.next_selection_time >= *self.no_path_since.get_or_insert(now) + timeout {
            bail!(
                System,
                "{cause}, and in {timeout:?} (NCCL_RUSTNET_PEER_TIMEOUT) no other path has worked: \
                 {reason}"
            );
        }
        self.next_selection_time = now + OUTAGE_RETRY_INTERVAL;
        Ok(())
    }

    /// Enforces [`FailoverConfig::degraded_limit`]. Returns the time spent on a slower path when a
    /// warning about that is due.
    pub fn check_degraded_limit(&mut self, now: Instant) -> Result<Option<Duration>> {
        let Some(degraded_state) = &mut self.degraded_state else { return Ok(None) };
        let degraded_duration = now.saturating_duration_since(degraded_state.start_time);
        if let Some(degraded_limit) = self.config.degraded_limit
            && degraded_duration >= degraded_limit
        {
            bail!(
                System,
                "on a slower path for the limit of {degraded_limit:?} (NCCL_RUSTNET_DEGRADED_LIMIT)"
            );
        }
        if now < degraded_state.next_warning_time {
            return Ok(None);
        }
        degraded_state.next_warning_time = now + DEGRADED_WARNING_INTERVAL;
        Ok(Some(degraded_duration))
    }
}
