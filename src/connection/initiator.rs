//! The sender's half of the migration protocol: selects a path, and migrates to it. The first
//! connect, a failover and a failback use the same exchange.
//!
//! All I/O goes through its type parameters and the comm's path, and the time is passed in, so a
//! simulation can put it through any order of faults.

use std::mem;
use std::task::Waker;
use std::time::Instant;

use super::comm::{Comm, CommBase};
use super::config::FailoverConfig;
use super::failover_policy::FailoverPolicy;
use super::liveness::{LivenessMonitor, PathHealth};
pub use super::path_selector::{
    NoPathReason, PathPriority, PathSelector, SelectedPath, SelectionGoal, SelectionResult,
    SelectionRole,
};
use super::sender::SendComm;
use super::{
    ConnectionManager, PollInterval, PollMode, StepPriority, log_connected, validate_peer,
};
use crate::error::Result;
use crate::sync::BiasedMutex;
use crate::transport::{FailureSummary, SendPath};
use crate::wire::control::{ControlEvent, ControlIo};
use crate::wire::message::{ControlMessage, MigrateRequest, RecvState};
use crate::wire::peer_info::PeerInfo;

/// The [`ConnectionManager`] of a send comm.
pub struct Initiator<Io, Selector> {
    control: Io,
    selector: Selector,
    local_info: PeerInfo,
    liveness: LivenessMonitor,
    policy: FailoverPolicy,
    state: State,
    /// The path that a graceful migration has left, until a poll that may block destroys it.
    drained_path: Option<Box<dyn SendPath>>,
    /// How many paths the connection has had.
    epoch: u32,
}

enum State {
    /// No selection or migration is in progress.
    Established,
    /// Another connection is selecting a path for this one too.
    AwaitingLeader,
    /// `Hello` or `PathInfoRequest` has been sent.
    AwaitingPathInfo,
    /// The selector is probing candidates. The goal is `None` once the selection is canceled.
    Selecting(Option<SelectionGoal>),
    /// The old path is healthy, and is completing the sends that were posted to it.
    Draining(SelectedPath),
    /// `Migrate` has been sent.
    Migrating(SelectedPath),
}

impl State {
    fn name(&self) -> &'static str {
        match self {
            Self::Established => "Established",
            Self::AwaitingLeader => "AwaitingLeader",
            Self::AwaitingPathInfo => "AwaitingPathInfo",
            Self::Selecting(_) => "Selecting",
            Self::Draining(_) => "Draining",
            Self::Migrating(_) => "Migrating",
        }
    }
}

impl<Io: ControlIo, Selector: PathSelector> Initiator<Io, Selector> {
    /// Starts a connection by sending `Hello` on `control`.
    pub fn new(
        control: Io,
        selector: Selector,
        local_info: PeerInfo,
        config: FailoverConfig,
        now: Instant,
    ) -> Self {
        control.send_message(ControlMessage::Hello(local_info.clone()));
        Self {
            control,
            selector,
            local_info,
            liveness: LivenessMonitor::new(config),
            policy: FailoverPolicy::new(config, PathPriority::TcpFallback, now),
            state: State::AwaitingPathInfo,
            drained_path: None,
            epoch: 0,
        }
    }

    fn get_goal(&self) -> Option<SelectionGoal> {
        if self.epoch == 0 {
            Some(SelectionGoal::Connect)
        } else {
            self.policy.decide_failover_or_failback()
        }
    }

    fn handle_event(
        &mut self,
        event: ControlEvent,
        comm: &BiasedMutex<SendComm>,
        now: Instant,
    ) -> Result<()> {
        let event = self.liveness.handle_event(event, now);
        let Some(event) = event.and_then(|event| self.selector.handle_event(event, now)) else {
            return Ok(());
        };
        self.state = match (event, mem::replace(&mut self.state, State::Established)) {
            (
                ControlEvent::Message(ControlMessage::PathInfoReply(path_info)),
                State::AwaitingPathInfo,
            ) => {
                if self.epoch == 0 {
                    validate_peer(
                        comm.lock().base_mut(),
                        &self.local_info,
                        &path_info.peer_info,
                        true,
                    )?;
                }
                let Some(goal) = self.get_goal() else { return Ok(()) };
                self.selector.begin_selection(path_info, goal, now);
                State::Selecting(Some(goal))
            }
            (
                ControlEvent::Message(ControlMessage::MigrateAck(recv_state)),
                State::Migrating(selected_path),
            ) => {
                self.complete_migration(&mut comm.lock(), selected_path, &recv_state, now)?;
                State::Established
            }
            (
                ControlEvent::Message(ControlMessage::FaultReport {
                    epoch,
                    cause,
                    is_unreachable,
                    unacked_duration,
                }),
                initiator_state,
            ) => {
                if epoch == self.epoch {
                    let cause = FailureSummary { description: cause, is_unreachable };
                    self.policy.handle_peer_fault(&cause, unacked_duration);
                }
                initiator_state
            }
            (
                ControlEvent::Message(ControlMessage::FinalRecvCount(received_count)),
                initiator_state,
            ) => {
                comm.lock().complete_from_peer_count(received_count);
                initiator_state
            }
            (event, initiator_state) => {
                comm.lock().handle_event(event);
                initiator_state
            }
        };
        Ok(())
    }

    /// Starts a failover, a failback or a repeated connect if one is due, and returns the next state.
    fn start_selection(&mut self, comm: &BiasedMutex<SendComm>, now: Instant) -> Result<State> {
        let Some(goal) = self.get_goal().filter(|_| self.policy.is_selection_due(now)) else {
            return Ok(State::Established);
        };
        let waker = comm.lock().base_mut().worker_waker.clone();
        let waker = waker.as_ref().unwrap_or(Waker::noop());
        let role = match goal {
            SelectionGoal::Connect => SelectionRole::Leader,
            _ => self.selector.request_selection(goal, waker, now),
        };
        Ok(match role {
            SelectionRole::Leader => {
                self.control.send_message(ControlMessage::PathInfoRequest);
                State::AwaitingPathInfo
            }
            SelectionRole::Waiter => State::AwaitingLeader,
            SelectionRole::Follower => State::Selecting(Some(goal)),
            SelectionRole::Finished(selection_result) => {
                self.handle_failed_selection(comm, &selection_result, now)?;
                State::Established
            }
        })
    }

    /// Polls the selector, and returns the next state. Cancels the selection if the goal has
    /// changed.
    fn poll_selection(
        &mut self,
        comm: &BiasedMutex<SendComm>,
        goal: Option<SelectionGoal>,
        mode: PollMode,
        now: Instant,
    ) -> Result<(State, PollInterval)> {
        let goal = goal.filter(|goal| Some(*goal) == self.get_goal());
        if goal.is_none() {
            self.selector.cancel_selection();
        }
        if mode == PollMode::Nonblocking {
            let priority = StepPriority::for_first_step(&mut *comm.lock());
            return Ok((State::Selecting(goal), self.selector.poll_nonblocking(priority, now)));
        }
        match (self.selector.poll(now), goal) {
            (SelectionResult::Pending(interval), _) => {
                return Ok((State::Selecting(goal), interval));
            }
            (SelectionResult::Selected(mut selected_path), _) => {
                if let (Some(reason), Some(cause)) =
                    (&mut selected_path.reason, self.policy.fault_cause())
                {
                    let separator = if reason.is_empty() { "" } else { ". Paths not used: " };
                    *reason = format!("failover after {cause}{separator}{reason}");
                }
                let next_path = selected_path.path.path_info();
                let registration = comm.lock().base_mut().memory.plan_registration(next_path);
                registration.register_buffers();
                return Ok(self.drain_path(comm, selected_path, mode));
            }
            (_, None) => {}
            (SelectionResult::NoPath(reason), Some(SelectionGoal::Connect)) => {
                let peer_host = comm.lock().base_mut().peer_host.clone();
                self.policy.handle_failed_connect(&reason, &peer_host, now)?;
            }
            (selection_result, _) => self.handle_failed_selection(comm, &selection_result, now)?,
        }
        self.control.send_message(ControlMessage::CancelMigration);
        Ok((State::Established, PollInterval::Fast))
    }

    /// Schedules the next failover or failback, after one that ended with no new path.
    fn handle_failed_selection(
        &mut self,
        comm: &BiasedMutex<SendComm>,
        selection_result: &SelectionResult,
        now: Instant,
    ) -> Result<()> {
        if let SelectionResult::NoPath(reason) = selection_result {
            return self.policy.handle_no_path(reason, comm.lock().has_pending_request(), now);
        }
        self.policy.handle_congestion(now);
        Ok(())
    }

    /// Pauses the sender, and sends `Migrate` once the old path is idle, or destroyed if it has a
    /// fault.
    fn drain_path(
        &mut self,
        comm: &BiasedMutex<SendComm>,
        selected_path: SelectedPath,
        mode: PollMode,
    ) -> (State, PollInterval) {
        let mut sender = comm.lock();
        sender.set_paused(true);
        let is_graceful = self.policy.is_healthy()
            && self.epoch > 0
            && !sender.path_mut().is_some_and(|path| path.is_degraded());
        if is_graceful && !sender.is_idle() {
            return (State::Draining(selected_path), PollInterval::Fast);
        }
        let drain_count = is_graceful.then(|| sender.completed_count());
        drop(sender);
        if !is_graceful {
            if mode == PollMode::Nonblocking {
                let interval = PollInterval::WouldBlock(StepPriority::InProgress);
                return (State::Draining(selected_path), interval);
            }
            SendComm::stop_path(comm);
        }
        self.control.send_message(ControlMessage::Migrate(MigrateRequest {
            path_id: selected_path.path_id,
            drain_count,
            reason: selected_path.reason.clone(),
        }));
        (State::Migrating(selected_path), PollInterval::Slow)
    }

    /// Handles `MigrateAck`: resumes `sender` on the new path with what `recv_state` lacks.
    fn complete_migration(
        &mut self,
        sender: &mut SendComm,
        selected_path: SelectedPath,
        recv_state: &RecvState,
        now: Instant,
    ) -> Result<()> {
        let previous_label = sender.base_mut().path_label.clone();
        if self.epoch > 0 && !self.policy.is_healthy() {
            sender.base_mut().counters.record_failover();
        }
        self.drained_path = sender.take_drained_path();
        sender.resume_on_path(selected_path.path, recv_state)?;
        sender.base_mut().counters.record_fallback(selected_path.reason.as_deref());
        let failure = self.policy.handle_migration(selected_path.priority, now);
        self.selector.commit_decision(failure.as_ref(), now);
        self.liveness.clear_fault();
        if self.epoch == 0 {
            log_connected(sender.base_mut(), &self.local_info, selected_path.reason.as_deref());
        } else {
            self.log_migration(sender.base_mut(), &previous_label, failure.as_ref());
        }
        self.epoch += 1;
        Ok(())
    }

    /// Logs a failover if the previous path had a `failure`, and else a failback. Many connections
    /// give the same warning, which is printed once.
    fn log_migration(
        &self,
        base: &CommBase,
        previous_label: &str,
        failure: Option<&FailureSummary>,
    ) {
        let CommBase { peer_host, path_label, .. } = base;
        let (local_host, epoch) = (&self.local_info.host, self.epoch);
        match failure {
            Some(cause) => tracing::warn!(
                "failover {epoch}, {local_host} -> {peer_host}: path {previous_label} failed: \
                 {cause}; migrated to {path_label} with no data loss"
            ),
            None => tracing::warn!(
                "failback, {local_host} -> {peer_host}: migrated to {path_label} (epoch {epoch})"
            ),
        }
    }

    /// Emits a debug event if the state is no longer `previous_state`. `comm` must not be locked.
    fn log_transition(&self, comm: &BiasedMutex<SendComm>, previous_state: &str) {
        if self.state.name() != previous_state && tracing::enabled!(tracing::Level::DEBUG) {
            let mut sender = comm.lock();
            let CommBase { id, peer_host, .. } = sender.base_mut();
            tracing::debug!(
                comm_id = *id,
                peer = %peer_host,
                epoch = self.epoch,
                previous_state = %previous_state,
                state = %self.state.name(),
                goal = ?self.get_goal(),
                "initiator state changed"
            );
        }
    }

    fn try_poll(
        &mut self,
        comm: &BiasedMutex<SendComm>,
        mode: PollMode,
        now: Instant,
    ) -> Result<PollInterval> {
        while let Some(event) = self.control.receive_event() {
            let previous_state = self.state.name();
            self.handle_event(event, comm, now)?;
            self.log_transition(comm, previous_state);
        }
        if self.drained_path.is_some() && mode == PollMode::Blocking {
            self.drained_path = None;
        }
        let previous_state = self.state.name();
        let interval = self.advance_state(comm, mode, now)?;
        self.log_transition(comm, previous_state);
        if interval != PollInterval::Slow {
            return Ok(interval);
        }
        if self.drained_path.is_some() {
            return Ok(PollInterval::WouldBlock(StepPriority::IdleComm));
        }
        Ok(comm.lock().select_poll_interval(self.has_running_timer(now), now))
    }

    /// Whether a liveness check, a selection or a failback needs further polls.
    fn has_running_timer(&self, now: Instant) -> bool {
        self.liveness.has_running_timer(now)
            || match self.state {
                State::Established => {
                    self.get_goal().is_some() && !self.liveness.is_peer_closed(now)
                }
                State::AwaitingLeader => false,
                _ => true,
            }
    }

    /// Fails once `NCCL_RUSTNET_DEGRADED_LIMIT` has passed, and repeats the warning until then.
    fn check_degraded_limit(&mut self, comm: &BiasedMutex<SendComm>, now: Instant) -> Result<()> {
        if let Some(degraded_duration) = self.policy.check_degraded_limit(now)? {
            let (mut sender, duration_minutes) = (comm.lock(), degraded_duration.as_secs() / 60);
            let CommBase { endpoints_label, path_label, .. } = sender.base_mut();
            tracing::warn!(
                "traffic {endpoints_label} has been on a slower path for {duration_minutes} \
                 minutes, now over {path_label}"
            );
        }
        Ok(())
    }

    /// Checks the path's health, and takes the next step that does not wait for an event.
    fn advance_state(
        &mut self,
        comm: &BiasedMutex<SendComm>,
        mode: PollMode,
        now: Instant,
    ) -> Result<PollInterval> {
        self.liveness.set_awaiting_migration(matches!(self.state, State::Migrating(_)));
        let health = self.liveness.check_health(&mut *comm.lock(), &self.control, now);
        self.liveness.send_channel_probe(&self.control);
        if health == PathHealth::MigrationDisabled {
            self.state = State::Established;
            self.selector.update_goal(None);
            self.selector.cancel_selection();
            comm.lock().set_paused(false);
            return Ok(PollInterval::Slow);
        }
        // Once `Migrate` has been sent, a stall or recovery of the old path changes nothing.
        if !matches!(self.state, State::Migrating(_)) {
            self.policy.record_health(health, now);
        }
        self.check_degraded_limit(comm, now)?;
        self.selector.update_goal(self.get_goal());
        if matches!(self.state, State::Established | State::AwaitingLeader) {
            self.state = self.start_selection(comm, now)?;
        }
        let interval;
        (self.state, interval) = match mem::replace(&mut self.state, State::Established) {
            State::Selecting(goal) => self.poll_selection(comm, goal, mode, now)?,
            State::Draining(selected_path) => self.drain_path(comm, selected_path, mode),
            initiator_state => (initiator_state, PollInterval::Slow),
        };
        Ok(interval)
    }
}

impl<Io: ControlIo + Send, Selector: PathSelector> ConnectionManager<SendComm>
    for Initiator<Io, Selector>
{
    fn poll(&mut self, comm: &BiasedMutex<SendComm>, now: Instant) -> PollInterval {
        self.try_poll(comm, PollMode::Blocking, now)
            .unwrap_or_else(|error| super::abort_connection(comm, &self.control, error))
    }

    fn poll_nonblocking(&mut self, comm: &BiasedMutex<SendComm>, now: Instant) -> PollInterval {
        self.try_poll(comm, PollMode::Nonblocking, now)
            .unwrap_or_else(|error| super::abort_connection(comm, &self.control, error))
    }

    fn is_connected(&self) -> bool {
        self.epoch > 0
    }

    fn close_comm(&self, sender: &mut SendComm) {
        self.control.close_connection(sender.base_mut().get_close_reason());
    }
}
