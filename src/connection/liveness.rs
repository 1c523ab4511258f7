//! Evaluates, from the control channel and the path, whether a connection can continue.
//!
//! Only the peer's kernel or NIC can show that it is dead. A peer that is slow, stopped or idle is
//! never timed out.

use std::collections::HashSet;
use std::mem;
use std::time::{Duration, Instant};

use super::comm::Comm;
use super::config::FailoverConfig;
use super::reachability::{CLOSE_GRACE_PERIOD, Observation, PathState, Reachability};
use crate::error::{Error, bail, error};
use crate::transport::{FailureSummary, PathFault, PathKind, TransportEvent};
use crate::wire::control::{ControlEvent, ControlIo};
use crate::wire::message::ControlMessage;

/// A path is stalled when data has been unacknowledged for this long.
pub const STALL_THRESHOLD: Duration = Duration::from_millis(600);

/// How long after a rejected request the peer is pinged, so that an exiting peer is seen first.
const PING_DELAY: Duration = Duration::from_secs(1);

/// How long a request waits before the control channel is probed, and the shortest time between probes.
const MIN_CHANNEL_PROBE_INTERVAL: Duration = Duration::from_millis(200);
/// The interval grows to this with a quarter of the wait.
const MAX_CHANNEL_PROBE_INTERVAL: Duration = Duration::from_secs(2);

/// A period in which a request is pending, and no message completes.
#[derive(Clone, Copy)]
struct RequestStall {
    start_time: Instant,
    next_probe_time: Instant,
}

/// The ping that finds out whether a [`PathFault::Rejected`] came from an exiting peer.
#[derive(Clone, Copy)]
enum PeerProbe {
    Idle,
    PingDue(Instant),
    AwaitingPong { deadline: Instant },
    Answered,
}

/// Detects a dead peer or path, for either end of a connection.
pub struct LivenessMonitor {
    config: FailoverConfig,
    probe: PeerProbe,
    is_pong_due: bool,
    /// The comm's message count at the last check.
    message_count: u64,
    request_stall: Option<RequestStall>,
    /// Set while a probe of the control channel is due.
    due_probe_interval: Option<Duration>,
    /// The sender has stopped, and only a `MigrateAck` restarts it.
    is_awaiting_migration: bool,
    /// The tags of a TCP path that only a control message resumes.
    paused_tags: HashSet<i32>,
    peer_close: Option<PeerClose>,
    reachability: Reachability,
    /// When a fault that cannot fail over was first seen.
    failed_since: Option<Instant>,
}

/// The peer has closed its comm, or its process has ended.
struct PeerClose {
    error: Error,
    /// When calls that need the peer start to return `error`.
    effective_time: Instant,
}

/// The result of a health check.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PathHealth {
    /// There is no reason to fail over.
    Healthy,
    /// Data has been unacknowledged for this long, which is at least [`STALL_THRESHOLD`].
    Stalled(Duration),
    /// The path has failed, and another can replace it.
    Failed(FailureSummary),
    /// The connection has ended or is about to, so nothing is negotiated any more.
    MigrationDisabled,
}

impl LivenessMonitor {
    /// Returns a monitor that has seen no fault.
    pub fn new(config: FailoverConfig) -> Self {
        Self {
            config,
            probe: PeerProbe::Idle,
            is_pong_due: false,
            message_count: 0,
            request_stall: None,
            due_probe_interval: None,
            is_awaiting_migration: false,
            paused_tags: HashSet::new(),
            peer_close: None,
            reachability: Reachability::new(config),
            failed_since: None,
        }
    }

    /// Consumes `event` if it concerns the liveness of the peer, and else returns it.
    pub fn handle_event(&mut self, event: ControlEvent, now: Instant) -> Option<ControlEvent> {
        let (error, effective_time) = match event {
            ControlEvent::Message(ControlMessage::Close(Some(reason))) => {
                (error!(Remote, "remote error: {reason}"), now)
            }
            ControlEvent::Message(ControlMessage::Close(None)) => {
                let reason = "closed by the peer. Look in that rank's log for the cause";
                (error!(Remote, "{reason}"), now + CLOSE_GRACE_PERIOD)
            }
            ControlEvent::ChannelFailed(cause) => {
                let error = error!(
                    Remote,
                    "the peer cannot be reached over TCP ({cause}). Its process may have ended or \
                     its host be down; if not, check firewalls and NCCL_SOCKET_IFNAME"
                );
                (error, now)
            }
            ControlEvent::ChannelDown(outage) => {
                self.reachability.handle_channel_down(outage);
                return None;
            }
            ControlEvent::PeerClosed(socket_closure) => {
                self.reachability.handle_refusal(socket_closure, now);
                return None;
            }
            ControlEvent::ChannelRestored => {
                self.reachability.handle_channel_restored();
                return None;
            }
            ControlEvent::Message(ControlMessage::Ping) => {
                self.is_pong_due = true;
                return None;
            }
            ControlEvent::Message(ControlMessage::Pong) => {
                if matches!(self.probe, PeerProbe::AwaitingPong { .. }) {
                    self.probe = PeerProbe::Answered;
                }
                return None;
            }
            ControlEvent::Message(ControlMessage::PauseTag { tag, is_paused }) => {
                if is_paused {
                    self.paused_tags.insert(tag);
                } else {
                    self.paused_tags.remove(&tag);
                }
                return Some(event);
            }
            event => return Some(event),
        };
        self.peer_close.get_or_insert(PeerClose { error, effective_time });
        None
    }

    /// Makes progress on `comm`, and checks its path. If the connection cannot continue, fails
    /// `comm` and closes `control`.
    pub fn check_health(
        &mut self,
        comm: &mut impl Comm,
        control: &impl ControlIo,
        now: Instant,
    ) -> PathHealth {
        if let (Some(_), Some(path)) = (&self.peer_close, comm.path_mut()) {
            path.handle_event(TransportEvent::PeerClosed);
        }
        comm.make_progress();
        comm.base_mut().counters.record_control_state(!self.reachability.is_channel_down());
        comm.sample_metrics(now);
        let health = self.evaluate_health(comm, control, now).unwrap_or_else(|error| {
            comm.record_failure(error);
            PathHealth::MigrationDisabled
        });
        if let Some(failure) = &comm.base_mut().failure {
            control.close_connection(Some(failure.to_string()));
        } else if mem::take(&mut self.is_pong_due) {
            control.send_message(ControlMessage::Pong);
        } else if self.peer_close.is_none() {
            self.due_probe_interval = self.schedule_channel_probe(comm, now);
        }
        health
    }

    /// Sends the probe that [`Self::check_health`] found due, if any. It takes the reactor's lock, so
    /// the comm must be unlocked, or a data call would wait for the reactor.
    pub fn send_channel_probe(&mut self, control: &impl ControlIo) {
        if let Some(probe_interval) = self.due_probe_interval.take() {
            control.probe_channel(probe_interval);
        }
    }

    /// Returns the time to the next probe of the control channel, if a stalled request calls for one
    /// now. That finds an ended peer whose FIN was lost, and makes the reconnects of an outage urgent.
    fn schedule_channel_probe(&mut self, comm: &mut impl Comm, now: Instant) -> Option<Duration> {
        let message_count = comm.base_mut().message_count;
        if mem::replace(&mut self.message_count, message_count) != message_count
            || comm.base_mut().path_label.is_empty()
            || !comm.has_pending_request()
        {
            self.request_stall = None;
            return None;
        }
        let next_probe_time = now + MIN_CHANNEL_PROBE_INTERVAL;
        let stall =
            self.request_stall.get_or_insert(RequestStall { start_time: now, next_probe_time });
        if now < stall.next_probe_time {
            return None;
        }
        let probe_interval = (now.saturating_duration_since(stall.start_time) / 4)
            .clamp(MIN_CHANNEL_PROBE_INTERVAL, MAX_CHANNEL_PROBE_INTERVAL);
        stall.next_probe_time = now + probe_interval;
        Some(probe_interval)
    }

    /// Checks the path, with a probe if the control channel is down.
    fn check_path(&self, comm: &mut impl Comm, now: Instant) -> PathState {
        let is_pending = self.reachability.is_channel_down() && comm.has_pending_request();
        let should_probe =
            self.peer_close.is_none() && self.reachability.should_probe(is_pending, now);
        let stall_duration = comm.check_path_health(now, should_probe);
        let path_kind = comm.path_mut().map(|path| path.path_info().kind);
        let base = comm.base_mut();
        match path_kind {
            None if base.path_label.is_empty() => PathState::Connecting,
            None => PathState::Failed,
            Some(_) if self.is_awaiting_migration => PathState::Failed,
            Some(_) if !self.paused_tags.is_empty() && self.reachability.is_channel_down() => {
                PathState::Failed
            }
            Some(PathKind::Tcp) => PathState::Tcp(stall_duration),
            Some(_) if base.fault.is_some() => PathState::Retrying,
            Some(_) => PathState::Rdma(stall_duration),
        }
    }

    /// Runs the outage timers, and sets `peer_close` once the peer's process is known to have ended.
    fn check_reachability(
        &mut self,
        comm: &mut impl Comm,
        path_state: PathState,
        now: Instant,
    ) -> Result<(), Error> {
        let is_in_outage = self.reachability.is_channel_down()
            || matches!(path_state, PathState::Tcp(stall_duration) if !stall_duration.is_zero());
        let is_pending =
            path_state == PathState::Connecting || (is_in_outage && comm.has_pending_request());
        let has_open_streams = comm.path_mut().is_some_and(|path| path.has_open_streams());
        let base = comm.base_mut();
        let (message_count, endpoints_label) = (base.message_count, &base.endpoints_label);
        let observation = Observation {
            path_state,
            has_open_streams,
            is_pending,
            message_count,
            endpoints_label,
        };
        if self.reachability.update_state(&observation, now)? {
            let error = error!(
                Remote,
                "the peer's process has ended. Look in that rank's log for the cause"
            );
            self.peer_close = Some(PeerClose { error, effective_time: now });
        }
        Ok(())
    }

    fn evaluate_health(
        &mut self,
        comm: &mut impl Comm,
        control: &impl ControlIo,
        now: Instant,
    ) -> Result<PathHealth, Error> {
        let path_state = self.check_path(comm, now);
        if comm.base_mut().failure.is_some() {
            return Ok(PathHealth::MigrationDisabled);
        }
        if self.peer_close.is_none() {
            self.check_reachability(comm, path_state, now)?;
        }
        let base = comm.base_mut();
        if let Some(PeerClose { error, effective_time }) = &self.peer_close {
            base.peer_close_error = (now >= *effective_time).then(|| error.clone());
            return Ok(PathHealth::MigrationDisabled);
        }
        let (cause, can_fail_over) = match (&base.fault, path_state) {
            (None, PathState::Rdma(stall_duration)) if stall_duration >= STALL_THRESHOLD => {
                return Ok(PathHealth::Stalled(stall_duration));
            }
            (None, _) => return Ok(PathHealth::Healthy),
            (Some(PathFault::Fatal(error)), _) => return Err(error.clone()),
            (Some(PathFault::Rejected(rejection)), _) => {
                return self
                    .probe_peer(rejection, control, now)
                    .map(|()| PathHealth::MigrationDisabled);
            }
            (Some(cause), _) => (cause, self.config.is_failover_enabled()),
        };
        if can_fail_over {
            return Ok(PathHealth::Failed(cause.into()));
        }
        let failed_since = *self.failed_since.get_or_insert(now);
        if now >= failed_since + CLOSE_GRACE_PERIOD && !self.reachability.is_refused() {
            return Err(error!(Remote, "{cause}"));
        }
        Ok(PathHealth::Healthy)
    }

    /// Fails with `rejection` once the peer has answered a ping. The kernel can take seconds between
    /// destroying a killed process's MRs and closing its sockets, so no fixed delay would do.
    fn probe_peer(
        &mut self,
        rejection: &Error,
        control: &impl ControlIo,
        now: Instant,
    ) -> Result<(), Error> {
        let timeout = self.config.host_timeout;
        self.probe = match self.probe {
            PeerProbe::Idle => PeerProbe::PingDue(now + PING_DELAY),
            PeerProbe::PingDue(due_time) if now >= due_time => {
                control.send_message(ControlMessage::Ping);
                PeerProbe::AwaitingPong { deadline: now + timeout }
            }
            PeerProbe::AwaitingPong { deadline } if now >= deadline => bail!(
                Remote,
                "{rejection}, and its process did not answer a ping within {timeout:?} \
                 (NCCL_RUSTNET_PEER_TIMEOUT). It is probably exiting: look in that rank's log \
                 for the cause"
            ),
            PeerProbe::Answered => bail!(
                System,
                "{rejection}, though the peer is running. With GPU memory, PCIe ACS or an IOMMU on \
                 that host is the usual cause, and `rustnet doctor` looks for it; otherwise report \
                 it as a bug"
            ),
            other_state => other_state,
        };
        Ok(())
    }

    /// Whether the peer has closed, and calls that need it return the error as of `now`.
    pub fn is_peer_closed(&self, now: Instant) -> bool {
        self.peer_close.as_ref().is_some_and(|peer_close| now >= peer_close.effective_time)
    }

    /// Whether [`Self::check_health`] has to run again on a comm that has no request and no fault.
    pub fn has_running_timer(&self, now: Instant) -> bool {
        !self.is_peer_closed(now)
            && (self.peer_close.is_some() || self.reachability.has_running_timer(now))
    }

    /// Records whether the sender waits for a `MigrateAck`. Its path then carries nothing, however
    /// healthy it is.
    pub fn set_awaiting_migration(&mut self, is_awaiting_migration: bool) {
        self.is_awaiting_migration = is_awaiting_migration;
    }

    /// Forgets the fault of a path that the connection has left.
    pub fn clear_fault(&mut self) {
        (self.failed_since, self.probe) = (None, PeerProbe::Idle);
        self.paused_tags.clear();
    }
}
