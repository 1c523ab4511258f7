//! A session: the ordered exchange of control messages between a sending and a receiving process,
//! which outlives its sockets.
//!
//! [`Session`] does no I/O, reads no clock and needs no random numbers. Its driver reports
//! [`SessionEvent`]s, calls [`Session::handle_timeout`] at [`Session::poll_timeout`], and after any
//! call drains [`Session::poll_action`] and [`Session::poll_transmit`]. The driver authenticates each
//! socket with [`handshake`](crate::wire::handshake) first.
//!
//! Either end may connect a socket, and both may at once. The sender decides: it moves to each new
//! socket, and numbers it in a `Resume` frame. The receiver follows the highest number.

mod event;
mod reconnect;
mod replay;
mod socket_state;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::mem;
use std::net::IpAddr;
use std::time::{Duration, Instant};

pub use event::{
    ChannelStatus, ProtocolError, RoundFailure, SendError, SessionAction, SessionEndReason,
    SessionEvent, SocketCloseReason, SocketId,
};
use reconnect::Reconnector;
use replay::ReplayBuffer;
use socket_state::{SocketHealth, SocketState};

use super::retry::{FailureKind, RetryConfig, RetrySchedule, RoundPriority};
use crate::wire::control::{Role, SocketClosure};
use crate::wire::frame::{Frame, ListenerInfo, Resume};
use crate::wire::handshake::SocketPurpose;
use crate::wire::message::ControlMessage;

/// The replay buffer holds this much, and [`REPLAY_BYTES_PER_CONNECTION`] for each connection.
pub const REPLAY_BASE_BYTES: usize = 4 << 20;
/// Several times what a connection sends without an answer: a CTS for each posted receive.
pub const REPLAY_BYTES_PER_CONNECTION: usize = 64 << 10;
/// The least time for which keepalive has had no answer when it ends a control socket.
pub const MIN_KEEPALIVE_OUTAGE: Duration = Duration::from_secs(3);

const ACK_DELAY: Duration = Duration::from_millis(200);
/// An `Ack` that is this recent may still be unread in the socket of a process that ends.
const MAX_UNREAD_ACK_AGE: Duration = Duration::from_millis(500);
/// Limits the probes that a stopped peer accumulates.
const MAX_PROBED_REPLAY_BYTES: usize = 4 << 10;
/// This many unacknowledged frames are acknowledged at once.
const MAX_DELAYED_ACK_FRAMES: u64 = 256;
/// A socket's send buffer is filled with frames up to this size.
const TRANSMIT_BATCH_BYTES: usize = 64 << 10;
/// How many sockets may wait for the sender's `Resume`. One more closes the oldest.
const MAX_CANDIDATE_SOCKETS: usize = 4;
/// How long the receiver waits for that `Resume` before it starts another round.
const RESUME_TIMEOUT: Duration = Duration::from_secs(1);
/// Lets the sender reconnect first, so that one reset usually costs one socket.
const RECEIVER_ROUND_DELAY: Duration = Duration::from_millis(50);
/// The limit on the addresses that are taken from the peer.
const MAX_PEER_ADDRESSES: usize = 32;

/// The settings of a [`Session`].
#[derive(Clone, Copy, Debug)]
pub struct SessionConfig {
    /// The retries of the first connect.
    pub retry_config: RetryConfig,
    /// How long a session with no connection outlasts an outage, to deliver its last frames.
    pub linger_timeout: Duration,
}

/// One end of a session.
pub struct Session {
    role: Role,
    config: SessionConfig,
    local_listener: ListenerInfo,
    /// From the peer's last `Resume`.
    peer_listener: Option<ListenerInfo>,
    /// The socket that carries frames.
    active_socket: Option<SocketState>,
    /// The receiver's sockets that the sender has not selected, oldest first.
    candidate_sockets: VecDeque<SocketState>,
    socket_generation: u64,
    replay: ReplayBuffer,
    received_count: u64,
    /// The `received_count` that the peer was last told.
    acked_count: u64,
    ack_time: Option<Instant>,
    last_delayed_ack_time: Option<Instant>,
    /// The number of the last `Probe` frame, and when it was queued.
    last_probe: Option<(u64, Instant)>,
    reconnector: Reconnector,
    first_connect_schedule: RetrySchedule,
    notified_status: ChannelStatus,
    connection_count: usize,
    max_connection_count: usize,
    /// When `connection_count` last changed.
    last_connection_change_time: Instant,
    has_ended: bool,
    actions: VecDeque<SessionAction>,
}

impl Session {
    /// Returns a session with no socket and no connection. A sender's first round is due at once.
    pub fn new(
        role: Role,
        config: SessionConfig,
        local_listener: ListenerInfo,
        now: Instant,
    ) -> Self {
        let mut reconnector = Reconnector::new();
        reconnector.begin_outage(now);
        Self {
            role,
            config,
            local_listener,
            peer_listener: None,
            active_socket: None,
            candidate_sockets: VecDeque::new(),
            socket_generation: 0,
            replay: ReplayBuffer::default(),
            received_count: 0,
            acked_count: 0,
            ack_time: None,
            last_delayed_ack_time: None,
            last_probe: None,
            reconnector,
            first_connect_schedule: RetrySchedule::default(),
            notified_status: ChannelStatus::Reachable,
            connection_count: 0,
            max_connection_count: 0,
            last_connection_change_time: now,
            has_ended: false,
            actions: VecDeque::new(),
        }
    }

    /// The role of each local endpoint on this session.
    pub fn role(&self) -> Role {
        self.role
    }

    /// The last status that [`SessionAction::Notify`] has carried.
    pub fn status(&self) -> &ChannelStatus {
        &self.notified_status
    }

    /// Where the peer accepts sockets. It is `None` until the peer's first frame.
    pub fn peer_listener(&self) -> Option<&ListenerInfo> {
        self.peer_listener.as_ref()
    }

    /// The addresses at which a refusal shows that the peer process has ended.
    pub fn known_ips(&self) -> &[IpAddr] {
        self.reconnector.known_ips()
    }

    /// Whether the far end has closed the last socket, and nothing has answered since.
    pub fn is_closed_by_peer(&self) -> bool {
        self.reconnector.is_closed_by_peer()
    }

    /// Returns the priority of this session's round among the rounds of the process.
    pub fn get_round_priority(&self) -> RoundPriority {
        let is_first_round = self.notified_status == ChannelStatus::Reachable;
        if !self.replay.is_empty() || (is_first_round && self.is_closed_by_peer()) {
            RoundPriority::Urgent
        } else if is_first_round {
            RoundPriority::Normal
        } else {
            RoundPriority::Background
        }
    }

    /// Shortens the backoff by up to a quarter. A random `jitter` for each round separates the
    /// sessions that one outage has synchronized.
    pub fn set_round_jitter(&mut self, jitter: u8) {
        self.reconnector.set_jitter(jitter);
    }

    /// The socket that carries frames.
    pub fn active_socket_id(&self) -> Option<SocketId> {
        self.active_socket.as_ref().map(|socket| socket.id)
    }

    /// Returns the purpose for the handshakes of a round.
    pub fn get_socket_purpose(&self) -> SocketPurpose {
        match (self.role, &self.peer_listener) {
            (Role::Sender, None) => SocketPurpose::Open,
            (role, _) => SocketPurpose::Resume(role),
        }
    }

    /// Records how many connections use the session. Once a sender has set 0, the session delivers
    /// its remaining frames and ends, and no connection may be added.
    pub fn set_connection_count(&mut self, connection_count: usize, now: Instant) {
        (self.connection_count, self.last_connection_change_time) = (connection_count, now);
        self.max_connection_count = self.max_connection_count.max(connection_count);
        if self.role == Role::Sender && connection_count == 0 {
            self.replay.push(0, encode_session_frame(&Frame::Shutdown), false);
        }
    }

    /// Queues `message` of `connection_id`. A `Close` is queued even if the replay buffer is full.
    pub fn send_message(
        &mut self,
        connection_id: u64,
        message: ControlMessage,
    ) -> Result<(), SendError> {
        let limit_bytes =
            REPLAY_BASE_BYTES + self.max_connection_count * REPLAY_BYTES_PER_CONNECTION;
        let is_close = matches!(message, ControlMessage::Close(_));
        // It is the only message that is repeated with no answer, and only the last one matters.
        let is_replaceable = matches!(message, ControlMessage::FaultReport { .. });
        let frame = Frame::Message(connection_id, message).encode_frame()?;
        if !is_close && self.replay.size_bytes() + frame.len() > limit_bytes {
            return Err(SendError::ReplayBufferFull(limit_bytes));
        }
        self.replay.push(connection_id, frame, is_replaceable);
        // A delayed `Ack` would cost a segment of its own, and a wakeup at each end.
        self.send_ack();
        Ok(())
    }

    /// Whether [`Self::send_probe`] would queue a frame. One that the peer's kernel has not
    /// acknowledged is a probe already, and so is one of the last three quarters of `probe_interval`.
    pub fn can_probe(&self, probe_interval: Duration, now: Instant) -> bool {
        let is_socket_idle =
            self.active_socket.as_ref().is_some_and(|socket| socket.check_time.is_none());
        (self.replay.is_empty()
            || (is_socket_idle && self.replay.size_bytes() < MAX_PROBED_REPLAY_BYTES))
            && self
                .last_probe
                .is_none_or(|(_, probe_time)| now >= probe_time + probe_interval * 3 / 4)
    }

    /// Queues a frame that the kernel of an ended process answers with an RST, and whose loss starts
    /// a reconnect. Keepalive takes seconds, and a closed socket whose FIN is lost still answers it.
    pub fn send_probe(&mut self, probe_interval: Duration, now: Instant) {
        if self.can_probe(probe_interval, now) {
            self.last_probe =
                Some((self.replay.push(0, encode_session_frame(&Frame::Probe), false), now));
        }
    }

    /// Returns the next thing for the driver to do.
    pub fn poll_action(&mut self) -> Option<SessionAction> {
        self.actions.pop_front()
    }

    /// Returns the bytes to write, and their socket. They are returned again until
    /// [`Self::record_sent`].
    pub fn poll_transmit(&mut self) -> Option<(SocketId, &[u8])> {
        let socket = self.active_socket.as_mut()?;
        while socket.send_buffer.len() < TRANSMIT_BATCH_BYTES
            && socket.append_frame(&mut self.replay)
        {}
        (!socket.send_buffer.is_empty()).then_some((socket.id, &socket.send_buffer))
    }

    /// Records that the socket has taken the first `sent_bytes` of the last [`Self::poll_transmit`].
    pub fn record_sent(&mut self, sent_bytes: usize, now: Instant) {
        if let Some(socket) = &mut self.active_socket {
            socket.record_sent(sent_bytes, now);
        }
    }

    /// Records, before the `SocketClosed` of an RST, that TCP had acknowledged every written byte.
    pub fn record_output_acknowledged(&mut self, socket_id: SocketId, now: Instant) {
        if let Some(socket) = self.find_socket(socket_id) {
            socket.record_check(0, now);
        }
    }

    /// Returns when to call [`Self::handle_timeout`]. A healthy idle session has no such time.
    pub fn poll_timeout(&self) -> Option<Instant> {
        let check_time = self.active_socket.as_ref().and_then(|socket| socket.check_time);
        let deadlines = [check_time, self.ack_time, self.get_round_time(), self.get_expiry_time()];
        deadlines.into_iter().flatten().min().filter(|_| !self.has_ended)
    }

    /// Handles each timer that is due at `now`.
    pub fn handle_timeout(&mut self, now: Instant) {
        let is_due = |deadline: Option<Instant>| deadline.is_some_and(|deadline| deadline <= now);
        if self.has_ended || is_due(self.get_expiry_time()) {
            return self.end_session(SessionEndReason::Closed);
        }
        if let Some(socket) = &mut self.active_socket
            && is_due(socket.check_time)
        {
            socket.check_time = None;
            self.actions.push_back(SessionAction::CheckSocket(socket.id));
        }
        if is_due(self.ack_time) {
            self.last_delayed_ack_time = Some(now);
            self.send_ack();
        }
        if is_due(self.get_round_time()) {
            self.reconnector.start_round(now);
            self.actions.push_back(SessionAction::StartRound);
        }
    }

    /// Handles a report from the driver.
    pub fn handle_event(&mut self, event: SessionEvent<'_>, now: Instant) {
        if self.has_ended {
            return;
        }
        match event {
            SessionEvent::SocketConnected { socket_id, peer_ip } => {
                peer_ip.into_iter().for_each(|ip| self.reconnector.add_known_ip(ip));
                self.add_socket(SocketState::new(socket_id, now), now);
            }
            SessionEvent::BytesReceived(socket_id, bytes) => {
                if let Err(error) = self.receive_bytes(socket_id, bytes, now) {
                    self.end_session(error.into());
                }
            }
            SessionEvent::SocketClosed(socket_id, socket_end) => {
                self.remove_socket(socket_id, socket_end, now)
            }
            SessionEvent::SocketChecked { socket_id, unacked_bytes } => {
                let socket = self.active_socket.as_mut().filter(|socket| socket.id == socket_id);
                match socket.map(|socket| socket.record_check(unacked_bytes, now)) {
                    Some(SocketHealth::Acknowledged) => self.end_outage(),
                    Some(SocketHealth::Stalled(stall_start_time)) => {
                        self.reconnector.begin_outage(stall_start_time);
                    }
                    Some(SocketHealth::Waiting) | None => {}
                }
            }
            SessionEvent::KernelAccepted => self.reconnector.handle_kernel_accept(),
            SessionEvent::RoundFailed(failure) => self.handle_round_failure(failure, now),
        }
        let status = self.reconnector.status();
        if *status != self.notified_status && !self.has_ended {
            self.notified_status = status.clone();
            self.actions.push_back(SessionAction::Notify(status.clone()));
        }
        let is_shut_down =
            self.role == Role::Sender && self.max_connection_count > 0 && self.replay.is_empty();
        let has_peer_ended = self.notified_status.has_peer_ended();
        if self.connection_count == 0 && (is_shut_down || has_peer_ended) {
            self.end_session(SessionEndReason::Closed);
        }
    }

    fn get_round_time(&self) -> Option<Instant> {
        let has_frames = !self.replay.is_empty();
        let is_channel_needed = has_frames || self.connection_count > 0;
        self.reconnector.get_round_time(has_frames).filter(|_| is_channel_needed)
    }

    fn get_expiry_time(&self) -> Option<Instant> {
        let outage_start_time =
            self.reconnector.get_outage_start().filter(|_| self.connection_count == 0)?;
        Some(outage_start_time.max(self.last_connection_change_time) + self.config.linger_timeout)
    }

    fn end_session(&mut self, reason: SessionEndReason) {
        if !mem::replace(&mut self.has_ended, true) {
            self.actions.push_back(SessionAction::End(reason));
        }
    }

    fn end_outage(&mut self) {
        if self.reconnector.end_outage() {
            self.actions.push_back(SessionAction::CancelRound);
        }
    }

    fn handle_round_failure(&mut self, failure: RoundFailure, now: Instant) {
        if failure.kind == FailureKind::UnknownSession {
            return self.end_session(SessionEndReason::Closed);
        }
        if self.socket_generation > 0 {
            return self.reconnector.handle_failure(failure, self.active_socket.is_some(), now);
        }
        let round_start_time = self.reconnector.last_round_start_time().unwrap_or(now);
        let retry_config = &self.config.retry_config;
        match self.first_connect_schedule.schedule_retry(
            retry_config,
            failure.kind,
            round_start_time,
            now,
        ) {
            Some(retry_time) => {
                self.reconnector.handle_failure(failure, false, now);
                self.reconnector.defer_round(retry_time);
            }
            None => self.end_session(SessionEndReason::ConnectFailed(failure.description)),
        }
    }

    fn add_socket(&mut self, socket: SocketState, now: Instant) {
        self.actions.push_back(SessionAction::CancelRound);
        if self.role == Role::Sender {
            // The outage lasts until this socket has worked, and so does its backoff.
            self.reconnector.begin_outage(now);
            self.activate_socket(socket, self.socket_generation + 1);
        } else {
            if self.candidate_sockets.len() == MAX_CANDIDATE_SOCKETS {
                let oldest_socket = self.candidate_sockets.pop_front();
                self.actions.extend(
                    oldest_socket.map(|closed_socket| SessionAction::CloseSocket(closed_socket.id)),
                );
            }
            self.candidate_sockets.push_back(socket);
        }
        self.reconnector.handle_handshake_completion(now);
        self.reconnector.defer_round(now + RESUME_TIMEOUT);
    }

    /// Replaces the active socket with `socket`, and queues `Resume` and the replay on it.
    fn activate_socket(&mut self, mut socket: SocketState, socket_generation: u64) {
        socket.next_send_seq = self.replay.first_seq();
        socket.send_buffer = encode_session_frame(&Frame::Resume(Resume {
            socket_generation,
            first_seq: socket.next_send_seq,
            received_count: self.received_count,
            listener: self.local_listener.clone(),
        }));
        (self.socket_generation, self.acked_count) = (socket_generation, self.received_count);
        let old_socket = self.active_socket.replace(socket);
        self.actions
            .extend(old_socket.map(|closed_socket| SessionAction::CloseSocket(closed_socket.id)));
    }

    fn remove_socket(&mut self, socket_id: SocketId, socket_end: SocketCloseReason, now: Instant) {
        let is_known_socket = self.find_socket(socket_id).is_some();
        self.candidate_sockets.retain(|socket| socket.id != socket_id);
        let closed_socket = self.active_socket.take_if(|socket| socket.id == socket_id);
        let is_output_acknowledged =
            closed_socket.is_some_and(|socket| socket.is_output_acknowledged());
        if !is_known_socket || self.active_socket.is_some() {
            return self.reschedule_round(now);
        }
        match socket_end {
            // The sender closes the old socket when it moves to a candidate.
            SocketCloseReason::ClosedByPeer(socket_closure)
                if self.candidate_sockets.is_empty() =>
            {
                let can_be_exit = socket_closure == SocketClosure::Fin
                    || self.may_have_unread_output(is_output_acknowledged, now);
                self.reconnector.handle_closure(socket_closure, can_be_exit, now);
                if can_be_exit {
                    return self.reconnector.reschedule_round(now);
                }
            }
            SocketCloseReason::ClosedByPeer(_) | SocketCloseReason::Failed => {
                self.reconnector.begin_outage(now)
            }
            SocketCloseReason::TimedOut => {
                self.reconnector.begin_outage(now.checked_sub(MIN_KEEPALIVE_OUTAGE).unwrap_or(now));
            }
        }
        self.reschedule_round(now);
    }

    /// Whether the peer's process may have left bytes unread. Only then does its end cause an RST. A
    /// firewall that has lost its state answers a probe with an RST too, so a probe alone counts
    /// only if TCP has acknowledged it.
    fn may_have_unread_output(&self, is_output_acknowledged: bool, now: Instant) -> bool {
        let has_only_probe = self.replay.len() == 1
            && self.last_probe.is_some_and(|(probe_seq, _)| probe_seq == self.replay.first_seq());
        (!self.replay.is_empty() && (is_output_acknowledged || !has_only_probe))
            || self
                .last_delayed_ack_time
                .is_some_and(|ack_time| now < ack_time + MAX_UNREAD_ACK_AGE)
    }

    /// Brings forward a round that was deferred for a socket that has now ended.
    fn reschedule_round(&mut self, now: Instant) {
        let round_delay =
            if self.role == Role::Sender { Duration::ZERO } else { RECEIVER_ROUND_DELAY };
        self.reconnector.reschedule_round(now + round_delay);
    }

    fn find_socket(&mut self, socket_id: SocketId) -> Option<&mut SocketState> {
        let mut sockets = self.active_socket.iter_mut().chain(&mut self.candidate_sockets);
        sockets.find(|socket| socket.id == socket_id)
    }

    fn receive_bytes(
        &mut self,
        socket_id: SocketId,
        bytes: &[u8],
        now: Instant,
    ) -> Result<(), ProtocolError> {
        let Some(socket) = self.find_socket(socket_id) else { return Ok(()) };
        let mut buffer = mem::take(&mut socket.recv_buffer);
        buffer.extend(bytes);
        let mut undecoded_bytes = buffer.as_slice();
        while !self.has_ended
            && let Some(frame) = Frame::decode_frame(&mut undecoded_bytes)?
        {
            self.receive_frame(socket_id, frame, now)?;
        }
        buffer.drain(..buffer.len() - undecoded_bytes.len());
        if let Some(socket) = self.find_socket(socket_id) {
            socket.recv_buffer = buffer;
        }
        Ok(())
    }

    fn receive_frame(
        &mut self,
        socket_id: SocketId,
        frame: Frame,
        now: Instant,
    ) -> Result<(), ProtocolError> {
        let (received_count, is_shutdown) = (self.received_count, matches!(frame, Frame::Shutdown));
        let Some(socket) = self.find_socket(socket_id) else { return Ok(()) };
        let (seq, delivery_action) = match (frame, socket.next_recv_seq) {
            (Frame::Resume(resume_frame), None) => {
                socket.next_recv_seq = Some(resume_frame.first_seq);
                return self.handle_resume(socket_id, resume_frame);
            }
            (Frame::Resume(_), Some(_)) | (_, None) => return Err(ProtocolError::UnexpectedFrame),
            (Frame::Ack(acked_count), _) => return self.handle_ack(acked_count),
            (Frame::Message(connection_id, message), Some(seq)) => {
                (seq, Some(SessionAction::Deliver(connection_id, message)))
            }
            (Frame::Shutdown | Frame::Probe, Some(seq)) => (seq, None),
        };
        socket.next_recv_seq = Some(seq + 1);
        if seq < received_count {
            return Ok(());
        }
        self.received_count += 1;
        self.ack_time.get_or_insert(now + ACK_DELAY);
        if delivery_action.is_none()
            || self.received_count - self.acked_count >= MAX_DELAYED_ACK_FRAMES
        {
            self.send_ack();
        }
        self.actions.extend(delivery_action);
        if is_shutdown {
            self.end_session(SessionEndReason::Closed);
        }
        Ok(())
    }

    fn handle_resume(
        &mut self,
        socket_id: SocketId,
        resume_frame: Resume,
    ) -> Result<(), ProtocolError> {
        let Resume { socket_generation, first_seq, received_count, mut listener } = resume_frame;
        let candidate_index =
            self.candidate_sockets.iter().position(|socket| socket.id == socket_id);
        let candidate_socket = candidate_index
            .and_then(|candidate_index| self.candidate_sockets.remove(candidate_index));
        if candidate_socket.is_some() && socket_generation <= self.socket_generation {
            self.actions.push_back(SessionAction::CloseSocket(socket_id));
            return Ok(());
        }
        if first_seq > self.received_count {
            return Err(ProtocolError::SkippedFrame(first_seq));
        }
        if let Some(socket) = candidate_socket {
            self.replay.handle_ack(received_count)?;
            self.activate_socket(socket, socket_generation);
        } else {
            self.handle_ack(received_count)?;
        }
        listener.addresses.truncate(MAX_PEER_ADDRESSES);
        self.peer_listener = Some(listener);
        self.end_outage();
        Ok(())
    }

    /// Drops the frames below `acked_count`. Those that the active socket has yet to carry move to
    /// its send buffer, since the peer numbers the frames of a socket by counting them.
    fn handle_ack(&mut self, acked_count: u64) -> Result<(), ProtocolError> {
        self.replay.ensure_sent(acked_count)?;
        if let Some(socket) = &mut self.active_socket {
            while socket.next_send_seq < acked_count && socket.append_frame(&mut self.replay) {}
        }
        self.replay.handle_ack(acked_count)
    }

    fn send_ack(&mut self) {
        self.ack_time = None;
        if let Some(socket) = &mut self.active_socket
            && self.acked_count < self.received_count
        {
            socket.send_buffer.extend(encode_session_frame(&Frame::Ack(self.received_count)));
            self.acked_count = self.received_count;
        }
    }
}

/// Encodes a frame that holds no message, and so cannot exceed the size limit.
fn encode_session_frame(frame: &Frame) -> Vec<u8> {
    frame.encode_frame().unwrap_or_default()
}
