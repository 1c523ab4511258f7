//! Takes the candidates of a round one at a time: creates QPs, connects them, and probes the path.

use std::time::{Duration, Instant};

use super::ProbingSelector;
use crate::connection::initiator::{NoPathReason, PathPriority, SelectionGoal, SelectionResult};
use crate::connection::{PollInterval, StepPriority};
use crate::path_selection::LocalDevices;
use crate::path_selection::candidate::Candidate;
use crate::path_selection::probe::{LossTest, PathProbe};
use crate::path_selection::round::{CandidateState, SelectionRound, TcpExclusion};
use crate::path_selection::route::{PathChoice, RoundFailure};
use crate::transport::FailureSummary;
use crate::transport::rdma::qp_set::{ProbeError, QpSet};
use crate::wire::control::{ConnectPolicy, ControlIo, StreamProvider, StreamRequest};
use crate::wire::handle::StreamId;
use crate::wire::message::ControlMessage;
use crate::wire::qp_connect::ConnectReply;

/// The first primary probe that times out is repeated on new QPs, since a NIC may take 8 s or more
/// to retransmit a lost packet.
const PRIMARY_PROBE_TIMEOUT: Duration = Duration::from_millis(2500);
const ALTERNATE_PROBE_TIMEOUT: Duration = Duration::from_millis(1500);
const FAILOVER_PROBE_TIMEOUT: Duration = Duration::from_millis(250);
const REPROBE_TIMEOUT: Duration = Duration::from_millis(500);
/// A follower's path has just worked, and its probe competes with those of all other followers.
const FOLLOWER_PROBE_TIMEOUT: Duration = Duration::from_millis(500);

/// A path that loses 2% of its packets in one direction passes this with a probability of 7% ...
const FAILOVER_LOSS_TEST: LossTest =
    LossTest { round_trip_count: 128, max_duration: Duration::from_millis(200) };
/// ... and this with a probability of 0.003%.
const FAILBACK_LOSS_TEST: LossTest =
    LossTest { round_trip_count: 512, max_duration: Duration::from_secs(1) };
/// If no round trip is faster than this, queueing can explain a stall on the same path.
const MAX_UNCONGESTED_ROUND_TRIP: Duration = Duration::from_millis(100);

impl ProbingSelector {
    fn send_connect_request(&self, round: &mut SelectionRound, candidate: Candidate, now: Instant) {
        tracing::debug!(
            peer = %round.path_info.peer_info.host,
            goal = ?round.goal,
            priority = ?candidate.priority,
            %candidate,
            "probing candidate"
        );
        let rails = candidate.rails.iter();
        let rails = rails.map(|rail| (rail.port_index, rail.path.clone()));
        let LocalDevices { ports, rdma_config, .. } = &self.local_devices;
        match QpSet::create_initiator(ports, &Vec::from_iter(rails), self.qos, *rdma_config) {
            Ok((qp_set, request)) => {
                self.control.send_message(ControlMessage::ConnectRequest(request));
                round.attempt = Some(CandidateState::AwaitingReply(candidate, qp_set));
            }
            Err(error) => self.handle_probe_error(round, candidate, error.into(), now),
        }
    }

    fn start_probe(
        &self,
        round: &mut SelectionRound,
        candidate: Candidate,
        qp_set: QpSet,
        reply: &ConnectReply,
        now: Instant,
    ) {
        let (timeout, loss_test) = match (round.goal, candidate.priority) {
            _ if round.followed_decision.is_some() => (FOLLOWER_PROBE_TIMEOUT, None),
            _ if round.is_reprobe => (REPROBE_TIMEOUT, Some(FAILOVER_LOSS_TEST)),
            // After a stall, a candidate may share the lossy port with the path in use.
            (SelectionGoal::Failover { should_reprobe_current }, _) => {
                (FAILOVER_PROBE_TIMEOUT, should_reprobe_current.then_some(FAILOVER_LOSS_TEST))
            }
            (SelectionGoal::Failback(_), _) => (ALTERNATE_PROBE_TIMEOUT, Some(FAILBACK_LOSS_TEST)),
            (SelectionGoal::Connect, PathPriority::Primary) if !round.is_repeated_connect => {
                (PRIMARY_PROBE_TIMEOUT, None)
            }
            (SelectionGoal::Connect, _) => (ALTERNATE_PROBE_TIMEOUT, None),
        };
        match PathProbe::start_probe(qp_set, reply, &candidate.rails[0].path, timeout) {
            Ok(probe) => {
                let probe = probe.with_loss_test(loss_test);
                round.attempt = Some(CandidateState::Probing(candidate, probe));
            }
            Err(error) => self.handle_probe_error(round, candidate, error, now),
        }
    }

    /// Schedules a retry of `candidate`, or records its failure.
    fn handle_probe_error(
        &self,
        round: &mut SelectionRound,
        candidate: Candidate,
        error: ProbeError,
        now: Instant,
    ) {
        tracing::debug!(peer = %round.path_info.peer_info.host, %candidate, %error, "probe failed");
        if round.goal == SelectionGoal::Connect && candidate.priority == PathPriority::Primary {
            if matches!(error, ProbeError::Timeout { .. }) && round.may_repeat_probe {
                round.may_repeat_probe = false;
                return self.send_connect_request(round, candidate, now);
            }
            // The failed transition may have blocked, so `now` is out of date.
            if error.is_transient()
                && let Some(retry_time) =
                    round.rtr_retries.schedule_early_retry(&candidate, Instant::now())
            {
                round.attempt = Some(CandidateState::BackingOff(candidate, retry_time));
                return;
            }
        }
        if error.is_transient()
            && !candidate.is_fallback()
            && candidate.priority == PathPriority::Primary
        {
            self.shared_state
                .backoff
                .lock()
                .get_address_history(&self.devices)
                .record_rtr_timeout(Instant::now());
        }
        let failure = FailureSummary {
            description: format!("{candidate}: {error}"),
            is_unreachable: error.is_unreachable(),
        };
        if round.is_reprobe {
            round.is_reprobe = false;
        } else {
            round.remaining_attempt_count = round.remaining_attempt_count.saturating_sub(1);
            // The timeouts of a failover or a follower are too short to keep other connections off
            // the path. A transition to RTR that timed out has had the kernel's whole time.
            let has_short_timeout = matches!(round.goal, SelectionGoal::Failover { .. })
                || round.followed_decision.is_some();
            if !has_short_timeout || error.is_transient() {
                let (peer, mut backoff) = (self.devices.peer, self.shared_state.backoff.lock());
                backoff.record_probe_failure(peer, &candidate, failure.clone(), now);
            }
        }
        round.failures.push(failure);
        round.can_be_outage |= error.can_be_outage();
    }

    /// Whether a round with `goal` retests the selected addresses. That has a schedule of its own,
    /// in place of the backoff.
    pub(super) fn is_address_retest(&self, goal: SelectionGoal) -> bool {
        goal == SelectionGoal::Failback(PathPriority::DeselectedAddress)
            && self.address_settings.is_retesting()
    }

    /// Returns the earlier failure for which `candidate` is skipped, if any.
    fn check_backoff(
        &self,
        round: &SelectionRound,
        candidate: &Candidate,
        now: Instant,
    ) -> Option<FailureSummary> {
        // With no other path, even one that keeps failing is better than none.
        let has_other_path =
            round.tcp_exclusion.is_none() || matches!(round.goal, SelectionGoal::Failback(_));
        let is_validated_by_leader = round.followed_decision.is_some();
        if round.is_reprobe
            || is_validated_by_leader
            || !has_other_path
            || self.is_address_retest(round.goal)
        {
            return None;
        }
        self.shared_state.backoff.lock().check_backoff(self.devices.peer, candidate, now)
    }

    /// Starts the next RDMA candidate, or else TCP, or else a deferred retry. Returns false if
    /// nothing is left to try.
    fn start_next_attempt(&mut self, round: &mut SelectionRound, now: Instant) -> bool {
        while let Some(candidate) = round.pop_candidate(&self.local_devices) {
            match self.check_backoff(round, &candidate, now) {
                Some(failure) => round.failures.push(failure),
                None => {
                    self.send_connect_request(round, candidate, now);
                    return true;
                }
            }
        }
        round.attempt = if self.start_tcp_connect(round) {
            Some(CandidateState::Connecting)
        } else {
            let deferred_retry = round.rtr_retries.schedule_deferred_retry(now);
            deferred_retry
                .map(|(candidate, retry_time)| CandidateState::BackingOff(candidate, retry_time))
        };
        round.attempt.is_some()
    }

    /// Returns false if the round cannot use TCP.
    fn start_tcp_connect(&mut self, round: &SelectionRound) -> bool {
        let (None, Some(&address)) =
            (&round.tcp_exclusion, round.path_info.stream_addresses.first())
        else {
            return false;
        };
        self.tcp_attempt_count += 1;
        // A failover repeats its whole round, so retries would only delay the RDMA candidates.
        let is_failover = matches!(round.goal, SelectionGoal::Failover { .. });
        self.control.connect_stream(StreamRequest {
            id: StreamId { attempt_number: self.tcp_attempt_count, generation: 0, stream_index: 0 },
            device_index: self.local_devices.primary_devices[0],
            address,
            policy: if is_failover { ConnectPolicy::AnyAddress } else { ConnectPolicy::Retry },
            max_segment_bytes: None,
        });
        true
    }

    /// Advances `round` as far as needs no verbs call that blocks. Returns
    /// [`PollInterval::WouldBlock`] if [`Self::poll_round`] has a step to take.
    pub(super) fn poll_attempt(round: &mut SelectionRound, now: Instant) -> PollInterval {
        let would_block = PollInterval::WouldBlock(StepPriority::InProgress);
        let interval;
        (round.attempt, interval) = match round.attempt.take() {
            attempt @ Some(CandidateState::AwaitingReply(..) | CandidateState::Connecting) => {
                (attempt, PollInterval::Slow)
            }
            attempt if round.is_cancelled => (attempt, would_block),
            attempt @ Some(
                CandidateState::BackingOff(_, due_time) | CandidateState::Standby(_, _, due_time),
            ) if now < due_time => (attempt, PollInterval::Slow),
            Some(CandidateState::Probing(candidate, mut probe)) => match probe.poll(now) {
                Ok(false) => (Some(CandidateState::Probing(candidate, probe)), PollInterval::Fast),
                Ok(true) => (Some(CandidateState::Passed(candidate, probe)), would_block),
                Err(error) => {
                    let attempt = CandidateState::Failed(candidate, probe.into_qp_set(), error);
                    (Some(attempt), would_block)
                }
            },
            attempt => (attempt, would_block),
        };
        interval
    }

    /// Takes the steps of `round` until it has to wait, or has ended.
    pub(super) fn poll_round(
        &mut self,
        round: &mut SelectionRound,
        now: Instant,
    ) -> SelectionResult {
        loop {
            let interval = Self::poll_attempt(round, now);
            if !matches!(interval, PollInterval::WouldBlock(_)) {
                return SelectionResult::Pending(interval);
            }
            match round.attempt.take() {
                _ if round.is_cancelled => return SelectionResult::NoPath(NoPathReason::Abandoned),
                Some(CandidateState::BackingOff(candidate, _)) => {
                    self.send_connect_request(round, candidate, now);
                }
                Some(CandidateState::Passed(candidate, probe)) => {
                    if let Some(selection_result) =
                        self.handle_probe_success(round, candidate, probe, now)
                    {
                        return selection_result;
                    }
                }
                Some(CandidateState::Standby(candidate, qp_set, _)) => {
                    return self.select_rdma_path(round, candidate, qp_set);
                }
                Some(CandidateState::Failed(candidate, qp_set, error)) => {
                    drop(qp_set);
                    self.handle_probe_error(round, candidate, error, now);
                }
                Some(CandidateState::Connected(socket)) => {
                    self.pending_decision = self.make_decision(round, PathChoice::Tcp);
                    return self.select_tcp_path(round, socket);
                }
                _ if round.is_decision_revoked() => {
                    return SelectionResult::NoPath(NoPathReason::DecisionRevoked);
                }
                Some(CandidateState::Replied(candidate, qp_set, reply)) => {
                    self.start_probe(round, candidate, qp_set, &reply, now);
                }
                Some(
                    CandidateState::AwaitingReply(..)
                    | CandidateState::Connecting
                    | CandidateState::Probing(..),
                ) => unreachable!("poll_attempt waits in these states"),
                None if self.start_next_attempt(round, now) => {}
                None => return self.end_exhausted_round(round),
            }
        }
    }

    /// Returns `None` if the QPs wait for a stall on the same path to persist.
    fn handle_probe_success(
        &mut self,
        round: &mut SelectionRound,
        candidate: Candidate,
        probe: PathProbe,
        now: Instant,
    ) -> Option<SelectionResult> {
        if !round.is_reprobe {
            self.pending_decision = self.make_decision(round, PathChoice::Rdma(candidate.clone()));
            return Some(self.select_rdma_path(round, candidate, probe.into_qp_set()));
        }
        let is_follower = round.followed_decision.is_some();
        if !is_follower && probe.min_round_trip_time() > MAX_UNCONGESTED_ROUND_TRIP {
            self.publish_failure(round, RoundFailure::Congested);
            return Some(SelectionResult::Congested);
        }
        // The fabric hashes each pair of QP numbers to its own ECMP path.
        self.publish_decision(
            self.make_decision(round, PathChoice::NewQps(candidate.clone())),
            now,
        );
        let due_time = self.goal_start_time + self.qp_replacement.compute_delay(now);
        round.attempt = Some(CandidateState::Standby(candidate, probe.into_qp_set(), due_time));
        None
    }

    fn end_exhausted_round(&self, round: &SelectionRound) -> SelectionResult {
        if let Some(decision) = &round.followed_decision {
            decision.revoke_decision();
            return SelectionResult::NoPath(NoPathReason::DecisionRevoked);
        }
        let explanation = round.describe_failures();
        if round.goal == SelectionGoal::Connect
            && round.can_be_outage
            && matches!(round.tcp_exclusion, Some(TcpExclusion::Prohibited(_)))
        {
            return SelectionResult::NoPath(NoPathReason::ConnectOutage { explanation });
        }
        self.publish_failure(round, RoundFailure::Exhausted(explanation.clone()));
        SelectionResult::NoPath(NoPathReason::Exhausted { explanation })
    }
}
