//! The sender's side of path selection: probes each RDMA candidate until one works, and then falls
//! back to TCP.

mod attempt;
mod selected_path;

use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use super::address_settings::AddressSettingsState;
use super::backoff::QpReplacementBackoff;
use super::candidate::Candidate;
use super::config::SelectionConfig;
use super::round::{CandidateState, SelectionRound, TcpExclusion};
use super::route::{
    Decision, DevicePair, MemberRole, PathChoice, RoundFailure, RouteKey, RouteMember,
};
use super::{LocalDevices, SharedSelectionState};
use crate::connection::initiator::{
    NoPathReason, PathPriority, PathSelector, SelectionGoal, SelectionResult, SelectionRole,
};
use crate::connection::{PollInterval, StepPriority};
use crate::control::ControlEndpoint;
use crate::transport::FailureSummary;
use crate::transport::rdma::qp_set::ProbeError;
use crate::wire::control::{ControlEvent, StreamProvider};
use crate::wire::handle::StreamId;
use crate::wire::message::{ControlMessage, PathInfoReply};
use crate::wire::qp_connect::QosParams;

/// The [`PathSelector`] of one real connection.
pub struct ProbingSelector {
    control: Arc<ControlEndpoint>,
    local_devices: LocalDevices,
    config: SelectionConfig,
    shared_state: Arc<SharedSelectionState>,
    /// Its `remote_ports`, and `stream_addresses`, are from the peer's last `PathInfoReply`.
    devices: DevicePair,
    stream_addresses: Vec<SocketAddr>,
    qos: QosParams,
    is_reg_global: bool,
    tcp_attempt_count: u32,
    /// Whether a round has begun for the connection's first path.
    has_begun_connect: bool,
    /// The path in use. `None` for TCP.
    current_candidate: Option<Candidate>,
    /// The path that the last round selected, until it is committed. `None` for TCP.
    selected_candidate: Option<Candidate>,
    /// Whether `selected_candidate` is the path in use, with new QPs.
    replaces_qps: bool,
    qp_replacement: QpReplacementBackoff,
    address_settings: AddressSettingsState,
    /// Set while the connection leads its route, or waits for the leader.
    route_member: Option<RouteMember>,
    /// Published once the leader has migrated, so that the followers do not delay that.
    pending_decision: Option<Decision>,
    /// When the connection last joined a route.
    goal_start_time: Instant,
    round: Option<SelectionRound>,
}

impl ProbingSelector {
    /// Returns a selector for the connection on `control`. `is_reg_global` is the device's
    /// [property](crate::compat::NetAbiQuirks::is_reg_global).
    pub fn new(
        control: Arc<ControlEndpoint>,
        local_devices: LocalDevices,
        config: SelectionConfig,
        shared_state: Arc<SharedSelectionState>,
        qos: QosParams,
        is_reg_global: bool,
    ) -> Self {
        let devices = DevicePair {
            peer: control.listener_id(),
            local_devices: local_devices.primary_devices.clone(),
            remote_ports: Vec::new(),
        };
        Self {
            control,
            local_devices,
            config,
            shared_state,
            devices,
            stream_addresses: Vec::new(),
            qos,
            is_reg_global,
            tcp_attempt_count: 0,
            has_begun_connect: false,
            current_candidate: None,
            selected_candidate: None,
            replaces_qps: false,
            qp_replacement: QpReplacementBackoff::default(),
            address_settings: AddressSettingsState::Untested,
            route_member: None,
            pending_decision: None,
            goal_start_time: Instant::now(),
            round: None,
        }
    }

    fn join_route(&mut self, goal: SelectionGoal, now: Instant) -> RouteMember {
        self.goal_start_time = now;
        let current_rails = self.current_candidate.as_ref().map(|candidate| &candidate.rails);
        let key = RouteKey {
            devices: self.devices.clone(),
            stream_addresses: self.stream_addresses.clone(),
            current_rails: current_rails.cloned().unwrap_or_default(),
            address_settings: self.address_settings,
            goal,
        };
        self.shared_state.routes.join_route(key, now)
    }

    /// Starts a round that tries only the path of `decision`.
    fn follow_decision(
        &mut self,
        decision: Arc<Decision>,
        goal: SelectionGoal,
        now: Instant,
    ) -> SelectionRole {
        match &decision.choice {
            PathChoice::NoBetterPath => {
                self.address_settings = AddressSettingsState::Stale;
                return SelectionRole::Finished(SelectionResult::NoPath(
                    NoPathReason::NoBetterPath,
                ));
            }
            PathChoice::Rdma(candidate) | PathChoice::NewQps(candidate) => {
                let mut rails = candidate.rails.iter();
                if rails.any(|rail| {
                    self.local_devices.ports[rail.port_index].validate_path(&rail.path).is_err()
                }) {
                    decision.revoke_decision();
                }
            }
            PathChoice::Tcp => {}
        }
        self.round = Some(SelectionRound::from_decision(self.config, decision, goal, now));
        SelectionRole::Follower
    }

    /// Returns `None` unless this connection leads its route.
    fn make_decision(&self, round: &SelectionRound, choice: PathChoice) -> Option<Decision> {
        let make_decision =
            |_| Decision::new(choice, round.path_info.clone(), round.describe_failures());
        self.route_member.as_ref().map(make_decision)
    }

    /// Leaves the route, and has its other connections adopt `decision`.
    fn publish_decision(&mut self, decision: Option<Decision>, now: Instant) {
        if let (Some(member), Some(decision)) = (self.route_member.take(), decision) {
            member.publish_decision(decision, now);
        }
    }

    /// If this connection leads a failover, lets the others run their peer timeouts. Those that wait
    /// for a failback have none.
    fn publish_failure(&self, round: &SelectionRound, failure: RoundFailure) {
        if let (Some(member), SelectionGoal::Failover { .. }) = (&self.route_member, round.goal) {
            member.publish_failure(failure, round.start_time);
        }
    }
}

impl PathSelector for ProbingSelector {
    fn request_selection(
        &mut self,
        goal: SelectionGoal,
        waker: &Waker,
        now: Instant,
    ) -> SelectionRole {
        let mut member = self.route_member.take().unwrap_or_else(|| self.join_route(goal, now));
        let role = match member.request_role(waker, now) {
            MemberRole::Follower(decision) => return self.follow_decision(decision, goal, now),
            MemberRole::Leader => SelectionRole::Leader,
            MemberRole::Waiter => SelectionRole::Waiter,
            MemberRole::Failed(RoundFailure::Congested) => {
                SelectionRole::Finished(SelectionResult::Congested)
            }
            MemberRole::Failed(RoundFailure::Exhausted(explanation)) => {
                SelectionRole::Finished(SelectionResult::NoPath(NoPathReason::Exhausted {
                    explanation,
                }))
            }
        };
        self.route_member = Some(member);
        role
    }

    fn update_goal(&mut self, goal: Option<SelectionGoal>) {
        self.route_member.take_if(|member| Some(member.goal) != goal);
    }

    fn begin_selection(&mut self, path_info: PathInfoReply, goal: SelectionGoal, now: Instant) {
        self.devices.remote_ports.clone_from(&path_info.primary_ports);
        self.stream_addresses =
            path_info.stream_addresses.iter().map(|stream| stream.address).collect();
        let mut backoff = self.shared_state.backoff.lock();
        let address_history = backoff.get_address_history(&self.devices);
        self.address_settings.update_from_history(address_history, now);
        let is_retest_deferred = self.is_address_retest(goal) && !address_history.begin_retest(now);
        drop(backoff);
        let mut round = SelectionRound::new(
            self.config,
            &self.local_devices,
            path_info,
            goal,
            self.current_candidate.as_ref(),
            self.address_settings,
            now,
        );
        if is_retest_deferred {
            round.remaining_attempt_count = 0;
        }
        if goal == SelectionGoal::Connect && mem::replace(&mut self.has_begun_connect, true) {
            round.mark_repeated_connect(self.config);
        }
        self.round = Some(round);
    }

    fn handle_event(&mut self, event: ControlEvent, _now: Instant) -> Option<ControlEvent> {
        let Some(mut round) = self.round.take() else { return Some(event) };
        let mut unhandled_event = None;
        match (event, round.attempt.take()) {
            (
                ControlEvent::Message(ControlMessage::ConnectReply(reply)),
                Some(CandidateState::AwaitingReply(candidate, qp_set)),
            ) => round.attempt = Some(CandidateState::Replied(candidate, qp_set, reply)),
            (
                ControlEvent::Message(ControlMessage::ConnectReject(rejection)),
                Some(CandidateState::AwaitingReply(candidate, qp_set)),
            ) => {
                let host_name = round.path_info.peer_info.host.clone();
                let error =
                    ProbeError::RejectedByPeer { host_name: host_name.into(), error: rejection };
                round.attempt = Some(CandidateState::Failed(candidate, qp_set, error));
            }
            (
                ControlEvent::StreamReady(StreamId { generation: 0, stream_index: 0, .. }),
                Some(CandidateState::Connecting),
            ) => match self.control.take_stream() {
                Some(Ok(connected_stream)) => {
                    round.attempt = Some(CandidateState::Connected(connected_stream.stream))
                }
                Some(Err(error)) => {
                    round.tcp_exclusion = Some(TcpExclusion::ConnectFailed(error.to_string()));
                }
                None => {}
            },
            (event, attempt) => (unhandled_event, round.attempt) = (Some(event), attempt),
        }
        self.round = Some(round);
        unhandled_event
    }

    fn poll(&mut self, now: Instant) -> SelectionResult {
        let Some(mut round) = self.round.take() else {
            return SelectionResult::NoPath(NoPathReason::Abandoned);
        };
        if round.goal == SelectionGoal::Failback(PathPriority::DeselectedAddress)
            && self.address_settings == AddressSettingsState::Stale
        {
            self.publish_decision(self.make_decision(&round, PathChoice::NoBetterPath), now);
            return SelectionResult::NoPath(NoPathReason::NoBetterPath);
        }
        let selection_result = self.poll_round(&mut round, now);
        if matches!(selection_result, SelectionResult::Pending(_)) {
            self.round = Some(round);
        }
        selection_result
    }

    fn poll_nonblocking(
        &mut self,
        first_step_priority: StepPriority,
        now: Instant,
    ) -> PollInterval {
        match &mut self.round {
            Some(round) if round.attempt.is_some() || round.followed_decision.is_none() => {
                Self::poll_attempt(round, now)
            }
            _ => PollInterval::WouldBlock(first_step_priority),
        }
    }

    fn cancel_selection(&mut self) {
        if let Some(round) = &mut self.round {
            round.is_cancelled = true;
        }
    }

    fn commit_decision(&mut self, previous_failure: Option<&FailureSummary>, now: Instant) {
        if self.replaces_qps {
            self.qp_replacement.record_replacement(now);
        } else if let (Some(previous_candidate), Some(failure)) =
            (&self.current_candidate, previous_failure)
        {
            let reason = failure
                .with_prefix(format_args!("{previous_candidate} is in backoff after a failure: "));
            self.shared_state.backoff.lock().record_failure(
                self.devices.peer,
                previous_candidate,
                reason,
                now,
            );
        }
        self.current_candidate = self.selected_candidate.take();
        let decision = self.pending_decision.take();
        self.publish_decision(decision, now);
    }
}
