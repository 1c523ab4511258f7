//! The receiver's half of the migration protocol: answers the sender's selection, and fences the
//! old path before the sender resends.
//!
//! As in the initiator, I/O and the time are passed in.

use std::time::{Duration, Instant};

use super::comm::Comm;
use super::config::FailoverConfig;
use super::liveness::{LivenessMonitor, PathHealth};
use super::receiver::RecvComm;
use super::{
    ConnectionManager, PollInterval, PollMode, StepPriority, log_connected, validate_peer,
};
use crate::error::{Result, bail, error};
use crate::sync::BiasedMutex;
use crate::transport::{FailureSummary, RecvPath};
use crate::wire::control::{ControlEvent, ControlIo};
use crate::wire::message::{ControlMessage, MigrateRequest, PathId, PathInfoReply};
use crate::wire::peer_info::PeerInfo;

/// How often a stall that continues is reported to the sender.
const FAULT_REPORT_INTERVAL: Duration = Duration::from_millis(500);

/// Creates the receiver's half of each path that the sender probes.
pub trait PathAcceptor: Send {
    /// Returns this host's current ports and TCP addresses, with `peer_info` for this process.
    fn build_path_info(&mut self, peer_info: PeerInfo) -> PathInfoReply;
    /// Consumes `event` if it belongs to a selection, and else returns it. It does not block.
    fn handle_event(&mut self, event: ControlEvent) -> Option<ControlEvent>;
    /// Whether an event has left QPs to create or to destroy.
    fn has_pending_verbs(&self) -> bool {
        false
    }
    /// Creates and destroys those QPs, which may block.
    fn run_pending_verbs(&mut self) {}
    /// Returns the path that the sender selected, if it was the last to be created.
    fn take_path(&mut self, path_id: PathId) -> Option<Box<dyn RecvPath>>;
}

/// The [`ConnectionManager`] of a receive comm.
pub struct Responder<Io, Acceptor> {
    control: Io,
    acceptor: Acceptor,
    local_info: PeerInfo,
    config: FailoverConfig,
    liveness: LivenessMonitor,
    /// How many paths the connection has had.
    epoch: u32,
    /// A `Migrate` that waits for the old path to deliver its last messages.
    pending_migration: Option<MigrateRequest>,
    reported_state: ReportedState,
}

/// What the sender was last told about this epoch's path.
#[derive(Clone, Copy)]
enum ReportedState {
    Healthy,
    /// With the time of the report.
    Stalled(Instant),
    Failed,
}

impl ReportedState {
    fn as_str(self) -> &'static str {
        match self {
            Self::Healthy => "Healthy",
            Self::Stalled(_) => "Stalled",
            Self::Failed => "Failed",
        }
    }
}

impl<Io: ControlIo, Acceptor: PathAcceptor> Responder<Io, Acceptor> {
    /// Returns a responder that waits for the sender's `Hello` on `control`.
    pub fn new(
        control: Io,
        acceptor: Acceptor,
        local_info: PeerInfo,
        config: FailoverConfig,
    ) -> Self {
        let liveness = LivenessMonitor::new(config);
        Self {
            control,
            acceptor,
            local_info,
            config,
            liveness,
            epoch: 0,
            pending_migration: None,
            reported_state: ReportedState::Healthy,
        }
    }

    fn handle_event(
        &mut self,
        event: ControlEvent,
        comm: &BiasedMutex<RecvComm>,
        now: Instant,
    ) -> Result<()> {
        match self
            .liveness
            .handle_event(event, now)
            .and_then(|event| self.acceptor.handle_event(event))
        {
            Some(ControlEvent::Message(ControlMessage::Hello(peer))) => {
                self.send_path_info();
                validate_peer(comm.lock().base_mut(), &self.local_info, &peer, false)?;
            }
            Some(ControlEvent::Message(ControlMessage::PathInfoRequest)) => {
                self.send_path_info();
            }
            Some(ControlEvent::Message(ControlMessage::Migrate(request))) => {
                tracing::debug!(
                    epoch = self.epoch,
                    state = %"Draining",
                    drain_count = ?request.drain_count,
                    "responder state changed"
                );
                self.pending_migration = Some(request)
            }
            Some(event) => comm.lock().handle_event(event),
            None => {}
        }
        Ok(())
    }

    fn send_path_info(&mut self) {
        let path_info = self.acceptor.build_path_info(self.local_info.clone());
        self.control.send_message(ControlMessage::PathInfoReply(path_info));
    }

    /// Sends a `FaultReport` if `health` differs from what the sender was last told.
    fn report_fault(&mut self, health: PathHealth, now: Instant) {
        let (cause, unacked_duration);
        (self.reported_state, cause, unacked_duration) = match (health, self.reported_state) {
            (PathHealth::Failed(_), ReportedState::Failed) => return,
            (PathHealth::Failed(cause), _) => (ReportedState::Failed, cause, None),
            (PathHealth::Stalled(_), ReportedState::Stalled(report_time))
                if now < report_time + FAULT_REPORT_INTERVAL =>
            {
                return;
            }
            (PathHealth::Stalled(unacked_duration), _) if self.config.is_failover_enabled() => (
                ReportedState::Stalled(now),
                FailureSummary::new("CTS write timeout"),
                Some(unacked_duration),
            ),
            (_, ReportedState::Stalled(_) | ReportedState::Failed) => {
                (ReportedState::Healthy, FailureSummary::default(), Some(Duration::ZERO))
            }
            (_, ReportedState::Healthy) => return,
        };
        let FailureSummary { description: cause, is_unreachable } = cause;
        tracing::debug!(
            epoch = self.epoch,
            state = %self.reported_state.as_str(),
            ?unacked_duration,
            "responder reports path health"
        );
        self.control.send_message(ControlMessage::FaultReport {
            epoch: self.epoch,
            cause,
            is_unreachable,
            unacked_duration,
        });
    }

    /// Fences the old path, sends `MigrateAck`, and posts the empty buffers on the new path.
    fn complete_migration(
        &mut self,
        request: MigrateRequest,
        comm: &BiasedMutex<RecvComm>,
    ) -> Result<()> {
        if let (PathId::Tcp { .. }, Some(reason)) =
            (request.path_id, self.local_info.get_tcp_prohibition())
        {
            bail!(Remote, "the peer chose TCP, but {reason}");
        }
        let path = self.acceptor.take_path(request.path_id).ok_or_else(|| {
            error!(Remote, "the peer chose path {:?}, which was not created", request.path_id)
        })?;
        RecvComm::fence_path(comm);
        let advance_registration =
            comm.lock().base_mut().memory.plan_registration(path.path_info());
        advance_registration.register_buffers();
        let mut receiver = comm.lock();
        receiver.base_mut().ensure_not_failed()?;
        // This goes ahead of the new path's CTS messages, which on TCP share its channel.
        self.control.send_message(ControlMessage::MigrateAck(receiver.get_recv_state()));
        if self.epoch > 0 && request.drain_count.is_none() {
            receiver.base_mut().counters.record_failover();
        }
        receiver.resume_on_path(path);
        receiver.base_mut().counters.record_fallback(request.reason.as_deref());
        if self.epoch == 0 {
            log_connected(receiver.base_mut(), &self.local_info, request.reason.as_deref());
        }
        self.liveness.clear_fault();
        (self.epoch, self.reported_state) = (self.epoch + 1, ReportedState::Healthy);
        let comm_id = receiver.base_mut().id;
        tracing::debug!(
            comm_id,
            epoch = self.epoch,
            state = %"Established",
            received_count = receiver.received_count(),
            "responder state changed"
        );
        Ok(())
    }

    fn try_poll(
        &mut self,
        comm: &BiasedMutex<RecvComm>,
        mode: PollMode,
        now: Instant,
    ) -> Result<PollInterval> {
        while let Some(event) = self.control.receive_event() {
            self.handle_event(event, comm, now)?;
        }
        let mut receiver = comm.lock();
        let health = self.liveness.check_health(&mut *receiver, &self.control, now);
        let is_drained = |request: &MigrateRequest| {
            // An RDMA sender counts only what was acknowledged, so a fence finds all of that.
            matches!(health, PathHealth::Failed(_))
                || request
                    .drain_count
                    .is_none_or(|sent_count| receiver.received_count() >= sent_count)
        };
        self.pending_migration.take_if(|_| health == PathHealth::MigrationDisabled);
        let can_migrate = self.pending_migration.as_ref().is_some_and(is_drained);
        if !can_migrate && health != PathHealth::MigrationDisabled {
            self.report_fault(health, now);
        }
        if can_migrate || self.acceptor.has_pending_verbs() {
            if mode == PollMode::Nonblocking {
                return Ok(PollInterval::WouldBlock(if can_migrate {
                    StepPriority::InProgress
                } else {
                    StepPriority::for_first_step(&mut *receiver)
                }));
            }
            drop(receiver);
            self.acceptor.run_pending_verbs();
            if let Some(request) = self.pending_migration.take_if(|_| can_migrate) {
                self.complete_migration(request, comm)?;
            }
            receiver = comm.lock();
        }
        if self.pending_migration.is_some() {
            return Ok(PollInterval::Fast);
        }
        let has_running_timer = self.liveness.has_running_timer(now)
            || matches!(self.reported_state, ReportedState::Stalled(_));
        let poll_interval = receiver.select_poll_interval(has_running_timer, now);
        drop(receiver);
        self.liveness.send_channel_probe(&self.control);
        Ok(poll_interval)
    }
}

impl<Io: ControlIo + Send, Acceptor: PathAcceptor> ConnectionManager<RecvComm>
    for Responder<Io, Acceptor>
{
    fn poll(&mut self, comm: &BiasedMutex<RecvComm>, now: Instant) -> PollInterval {
        self.try_poll(comm, PollMode::Blocking, now)
            .unwrap_or_else(|error| super::abort_connection(comm, &self.control, error))
    }

    fn poll_nonblocking(&mut self, comm: &BiasedMutex<RecvComm>, now: Instant) -> PollInterval {
        self.try_poll(comm, PollMode::Nonblocking, now)
            .unwrap_or_else(|error| super::abort_connection(comm, &self.control, error))
    }

    fn is_connected(&self) -> bool {
        self.epoch > 0
    }

    fn close_comm(&self, receiver: &mut RecvComm) {
        self.control.send_message(ControlMessage::FinalRecvCount(receiver.received_count()));
        self.control.close_connection(receiver.base_mut().get_close_reason());
    }
}
