//! A model of `control::reactor`: drives the real [`Session`] and the real handshakes over simulated
//! sockets.

use std::io::{self, ErrorKind};
use std::mem;
use std::time::Duration;

use rustnet::config::get_settings;
use rustnet::control::ControlConfig;
use rustnet::control::retry::RetrySchedule;
use rustnet::control::session::{
    ChannelStatus, Session, SessionAction, SessionEvent, SocketCloseReason,
};
use rustnet::wire::control::{ConnectPolicy, ControlEvent, Role, SocketClosure, StreamRequest};
use rustnet::wire::handshake::{
    HELLO_BYTES, HelloError, MAC_BYTES, ServerHandshake, SocketPurpose,
};
use rustnet::wire::message::ControlMessage;

use crate::connector::{ConnectRound, RoundEvent, STAGGER_DELAY, get_interface_ip};
use crate::control::{CONNECTION_ID, EndpointState};
use crate::kernel::{Keepalive, SOCKET_BUFFER_BYTES, SocketId};
use crate::path_selection::decode_zeroed;
use crate::simulator::{RECEIVER, SENDER, Side, Simulator, from_millis};

// As in `control::socket` and `control::reactor::acceptor`.
const CONTROL_SEGMENT_BYTES: u16 = 536;
const CONTROL_KEEPALIVE: Keepalive =
    Keepalive { idle_seconds: 2, interval_seconds: 1, max_probe_count: 3 };
const STREAM_KEEPALIVE: Keepalive =
    Keepalive { idle_seconds: 20, interval_seconds: 20, max_probe_count: 11 };
const MAX_HEALTHY_ACK_AGE: Duration = from_millis(2600);
const HANDSHAKE_TIMEOUT: Duration = from_millis(10_000);

/// The control thread of one process. A session's socket id is the index of its flow.
#[derive(Default)]
pub struct Reactor {
    side: Side,
    pub session: Option<Session>,
    session_sockets: Vec<SocketId>,
    /// The interface of the session's newest socket.
    last_interface_index: usize,
    session_round: Option<ConnectRound>,
    stream_connects: Vec<StreamConnect>,
    clients: Vec<PendingClient>,
}

struct StreamConnect {
    request: StreamRequest,
    /// `None` until `round_start_time`.
    round: Option<ConnectRound>,
    round_start_time: Duration,
    retry_schedule: RetrySchedule,
}

/// An accepted socket whose handshake is incomplete.
struct PendingClient {
    socket: SocketId,
    deadline: Duration,
    handshake: Option<ServerHandshake>,
    received_bytes: Vec<u8>,
}

impl Simulator {
    /// Calls `apply_update` on the reactor of `side`, and then does what its session asks for.
    pub fn update_reactor(
        &mut self,
        side: Side,
        apply_update: impl FnOnce(&mut Reactor, &mut Self),
    ) {
        if self.hosts[side].has_exited {
            return;
        }
        let mut reactor = Reactor { side, ..mem::take(&mut self.hosts[side].reactor) };
        apply_update(&mut reactor, self);
        reactor.perform_actions(self);
        if let Some(deadline) = reactor.get_deadline(self) {
            self.wake_reactor(side, deadline);
        }
        self.hosts[side].reactor = reactor;
    }

    /// Polls the reactor of `side` at `time`, or once its thread can run again.
    pub fn wake_reactor(&mut self, side: Side, time: Duration) {
        let host = &mut self.hosts[side];
        if host.reactor_wake_time.is_some_and(|wake_time| wake_time <= time) {
            return;
        }
        host.reactor_wake_time = Some(time);
        self.schedule_event(time, move |simulator| {
            let host = &mut simulator.hosts[side];
            if host.reactor_wake_time.take_if(|wake_time| *wake_time == time).is_none() {
                return;
            }
            let resume_time = host.stop_end_time.max(host.reactor_block_end_time);
            if simulator.now < resume_time {
                simulator.wake_reactor(side, resume_time);
            } else {
                simulator.update_reactor(side, Reactor::poll);
            }
        });
    }

    /// Returns the index of every interface, starting at `preferred_index`.
    fn list_interfaces(&self, preferred_index: usize) -> Vec<usize> {
        let interface_count = self.network.interface_count;
        (0..interface_count).map(|offset| (preferred_index + offset) % interface_count).collect()
    }

    fn configure_stream(&mut self, id: SocketId) {
        let socket = self.get_socket(id);
        (socket.is_payload, socket.is_scaled) = (true, id.side == SENDER);
        self.set_keepalive(id, Some(STREAM_KEEPALIVE));
    }
}

impl StreamConnect {
    /// Returns false once the sender has been given the result.
    fn poll(&mut self, simulator: &mut Simulator) -> bool {
        if simulator.now < self.round_start_time {
            return true;
        }
        let StreamRequest { id, device_index, policy, max_segment_bytes, .. } = self.request;
        let round = self.round.get_or_insert_with(|| {
            let interface_indices = match policy {
                ConnectPolicy::PreferredAddress => vec![device_index],
                _ => simulator.list_interfaces(device_index),
            };
            let purpose = SocketPurpose::Stream { connection_id: CONNECTION_ID, stream_id: id };
            ConnectRound::new(SENDER, purpose, &interface_indices, max_segment_bytes)
        });
        let stream = match round.poll(simulator) {
            None | Some(RoundEvent::KernelAccepted) => return true,
            Some(RoundEvent::Connected(socket)) => {
                simulator.configure_stream(socket);
                let interface_index = simulator.network.flows[socket.flow_index].interface_index;
                let is_preferred = interface_index == device_index;
                if policy == ConnectPolicy::PreferredAddress {
                    simulator.record_coverage("tcp: failback to the preferred interface");
                } else if !is_preferred {
                    simulator.record_coverage("tcp: connected over another interface");
                }
                if max_segment_bytes.is_some() {
                    simulator.record_coverage("tcp: connected with a reduced MSS");
                }
                Some((socket, is_preferred))
            }
            Some(RoundEvent::Failed(failure)) => {
                let config = ControlConfig::from_settings(get_settings()).session.retry_config;
                let (round_start_time, now) =
                    (simulator.start_time + self.round_start_time, simulator.get_instant());
                if policy == ConnectPolicy::Retry
                    && let Some(retry_time) = self.retry_schedule.schedule_retry(
                        &config,
                        failure.kind,
                        round_start_time,
                        now,
                    )
                {
                    self.round = None;
                    self.round_start_time = retry_time.max(now) - simulator.start_time;
                    return true;
                }
                None
            }
        };
        simulator.deliver_event(SENDER, ControlEvent::StreamReady(id), stream);
        false
    }
}

impl Reactor {
    pub fn create_session(&mut self, simulator: &Simulator) {
        let role = if self.side == SENDER { Role::Sender } else { Role::Receiver };
        let config = ControlConfig::from_settings(get_settings()).session;
        self.session = Some(Session::new(role, config, decode_zeroed(), simulator.get_instant()));
    }

    pub fn send_message(&mut self, message: ControlMessage) {
        if let Some(session) = &mut self.session {
            session.send_message(CONNECTION_ID, message).unwrap();
        }
    }

    pub fn set_connection_count(&mut self, simulator: &Simulator, connection_count: usize) {
        if let Some(session) = &mut self.session {
            session.set_connection_count(connection_count, simulator.get_instant());
        }
    }

    pub fn connect_stream(&mut self, simulator: &mut Simulator, request: StreamRequest) {
        let (round_start_time, retry_schedule) = (simulator.now, RetrySchedule::default());
        self.stream_connects.push(StreamConnect {
            request,
            round: None,
            round_start_time,
            retry_schedule,
        });
        simulator.wake_reactor(self.side, round_start_time);
    }

    pub fn cancel_stream_connects(&mut self, simulator: &mut Simulator) {
        let rounds = self.stream_connects.drain(..).filter_map(|connect| connect.round);
        rounds.for_each(|mut round| round.cancel_round(simulator));
    }

    fn get_deadline(&self, simulator: &Simulator) -> Option<Duration> {
        let session_timeout = self.session.as_ref().and_then(Session::poll_timeout);
        let is_connecting = self.session_round.is_some() || !self.stream_connects.is_empty();
        let deadlines = [
            session_timeout.map(|wake_time| wake_time - simulator.start_time),
            is_connecting.then_some(simulator.now + STAGGER_DELAY),
            self.clients.first().map(|client| client.deadline),
        ];
        deadlines.into_iter().flatten().min()
    }

    fn poll(&mut self, simulator: &mut Simulator) {
        let deadline = simulator.now + HANDSHAKE_TIMEOUT;
        for socket in simulator.network.accept_queues[self.side].drain(..) {
            let (handshake, received_bytes) = (None, Vec::new());
            self.clients.push(PendingClient { socket, deadline, handshake, received_bytes });
        }
        for mut client in mem::take(&mut self.clients) {
            match self.poll_client(simulator, &mut client) {
                Ok(true) => {}
                Ok(false) if simulator.now < client.deadline => self.clients.push(client),
                _ => simulator.close_socket(client.socket),
            }
        }
        self.stream_connects.retain_mut(|connect| connect.poll(simulator));
        self.poll_session_round(simulator);
        for socket in self.session_sockets.clone() {
            let error = self.read_session_socket(simulator, socket);
            if error.kind() != ErrorKind::WouldBlock {
                self.fail_session_socket(simulator, socket, &error);
            }
        }
        if let Some(session) = &mut self.session {
            session.handle_timeout(simulator.get_instant());
        }
    }

    /// Advances the server's handshake, and returns whether the socket has been passed on.
    fn poll_client(
        &mut self,
        simulator: &mut Simulator,
        client: &mut PendingClient,
    ) -> io::Result<bool> {
        let PendingClient { socket, handshake, received_bytes, .. } = client;
        let target_len = if handshake.is_some() { MAC_BYTES } else { HELLO_BYTES };
        if !simulator.fill_read_buffer(*socket, received_bytes, target_len)? {
            return Ok(false);
        }
        let message_bytes = mem::take(received_bytes);
        let Some(ServerHandshake { purpose, exchange, .. }) = handshake else {
            let nonce = simulator.generate_nonce();
            let find_session = |_, _| self.session.is_some().then_some(simulator.credentials);
            match ServerHandshake::new(&message_bytes, &simulator.identity, find_session, nonce) {
                Ok(challenge) => {
                    simulator.write_socket(*socket, &handshake.insert(challenge).reply)?
                }
                Err(HelloError::Refused(reply)) => {
                    simulator.write_socket(*socket, &reply)?;
                    return Err(ErrorKind::ConnectionRefused.into());
                }
                Err(HelloError::Invalid) => panic!("invalid Hello"),
            };
            return Ok(false);
        };
        assert!(exchange.verify_proof(&message_bytes), "invalid proof");
        if self.session.is_none() && *purpose != SocketPurpose::Open {
            return Err(ErrorKind::NotFound.into());
        }
        simulator.write_socket(*socket, &exchange.local_mac)?;
        if let SocketPurpose::Stream { stream_id, .. } = *purpose {
            simulator.configure_stream(*socket);
            let event = ControlEvent::StreamReady(stream_id);
            simulator.deliver_event(RECEIVER, event, Some((*socket, true)));
        } else {
            if self.session.is_none() {
                self.create_session(simulator);
            }
            self.add_session_socket(simulator, *socket);
            self.perform_actions(simulator);
        }
        Ok(true)
    }

    fn report_event(&mut self, simulator: &Simulator, event: SessionEvent<'_>) {
        if let Some(session) = &mut self.session {
            session.handle_event(event, simulator.get_instant());
        }
    }

    fn add_session_socket(&mut self, simulator: &mut Simulator, socket: SocketId) {
        simulator.set_keepalive(socket, Some(CONTROL_KEEPALIVE));
        let interface_index = simulator.network.flows[socket.flow_index].interface_index;
        if self.session.as_ref().is_some_and(|session| session.peer_listener().is_some()) {
            simulator.record_coverage("session: reconnected");
            if !simulator.hosts[self.side].endpoint.undelivered_messages.is_empty() {
                simulator.record_coverage("session: reconnected with undelivered messages");
            }
            if self.session_sockets.len() > 1 {
                simulator.record_coverage("session: two new sockets raced");
            }
        }
        self.session_sockets.push(socket);
        self.last_interface_index = interface_index;
        let (socket_id, peer_ip) = (socket.flow_index, Some(get_interface_ip(interface_index)));
        self.report_event(simulator, SessionEvent::SocketConnected { socket_id, peer_ip });
    }

    fn poll_session_round(&mut self, simulator: &mut Simulator) {
        match self.session_round.as_mut().and_then(|round| round.poll(simulator)) {
            None => {}
            Some(RoundEvent::KernelAccepted) => {
                self.report_event(simulator, SessionEvent::KernelAccepted);
            }
            Some(RoundEvent::Connected(socket)) => {
                self.session_round = None;
                self.add_session_socket(simulator, socket);
            }
            Some(RoundEvent::Failed(mut failure)) => {
                self.session_round = None;
                failure.is_local_link_down = !simulator.has_carrier(self.last_interface_index);
                if !failure.refused_ips.is_empty()
                    && self.session.as_ref().and_then(Session::active_socket_id).is_some()
                    && !mem::replace(&mut simulator.faults.has_open_socket_refusal, true)
                {
                    simulator.record_coverage("session: refused while its socket was open");
                }
                self.report_event(simulator, SessionEvent::RoundFailed(failure));
            }
        }
    }

    /// Gives the session all that `socket` has received, and returns the error that follows it.
    fn read_session_socket(&mut self, simulator: &mut Simulator, socket: SocketId) -> io::Error {
        let mut buffer = [0; SOCKET_BUFFER_BYTES];
        loop {
            let bytes = match simulator.read_socket(socket, &mut buffer) {
                Ok(0) => return ErrorKind::UnexpectedEof.into(),
                Ok(byte_count) => &buffer[..byte_count],
                Err(error) => return error,
            };
            self.report_event(simulator, SessionEvent::BytesReceived(socket.flow_index, bytes));
        }
    }

    /// Writes what the socket in use takes. Returns false if it has failed.
    fn write_session_socket(&mut self, simulator: &mut Simulator) -> bool {
        while let Some(session) = &mut self.session
            && let Some((flow_index, bytes)) = session.poll_transmit()
        {
            let socket = SocketId { flow_index, side: self.side };
            if !self.session_sockets.contains(&socket) {
                break;
            }
            match simulator.write_socket(socket, bytes) {
                Ok(sent_bytes) => session.record_sent(sent_bytes, simulator.get_instant()),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(_) => {
                    let error = self.read_session_socket(simulator, socket);
                    self.fail_session_socket(simulator, socket, &error);
                    return false;
                }
            }
        }
        true
    }

    fn fail_session_socket(
        &mut self,
        simulator: &mut Simulator,
        socket: SocketId,
        error: &io::Error,
    ) {
        let was_healthy = simulator.query_socket(socket).recv_idle_duration < MAX_HEALTHY_ACK_AGE;
        let is_being_replaced = self.session_round.as_ref().is_some_and(ConnectRound::is_committed)
            && self.session.as_ref().and_then(Session::active_socket_id) == Some(socket.flow_index);
        let socket_end = match error.kind() {
            _ if is_being_replaced => SocketCloseReason::Failed,
            ErrorKind::UnexpectedEof => SocketCloseReason::ClosedByPeer(SocketClosure::Fin),
            ErrorKind::ConnectionReset if was_healthy => {
                SocketCloseReason::ClosedByPeer(SocketClosure::Reset)
            }
            ErrorKind::TimedOut => SocketCloseReason::TimedOut,
            _ => SocketCloseReason::Failed,
        };
        simulator.trace_event(format_args!("{socket:?} ended: {socket_end:?}"));
        self.close_session_socket(simulator, socket.flow_index);
        self.report_event(simulator, SessionEvent::SocketClosed(socket.flow_index, socket_end));
    }

    fn close_session_socket(&mut self, simulator: &mut Simulator, flow_index: usize) {
        let sockets = self.session_sockets.extract_if(.., |socket| socket.flow_index == flow_index);
        sockets.for_each(|socket| simulator.close_socket(socket));
    }

    fn perform_actions(&mut self, simulator: &mut Simulator) {
        while let Some(session) = &mut self.session {
            match session.poll_action() {
                Some(action) => self.perform_action(simulator, action),
                None if self.write_session_socket(simulator) => break,
                None => {}
            }
        }
    }

    fn perform_action(&mut self, simulator: &mut Simulator, action: SessionAction) {
        simulator.trace_event(format_args!("side {} {action:?}", self.side));
        match action {
            SessionAction::StartRound => self.start_session_round(simulator),
            SessionAction::CancelRound => {
                if let Some(mut round) = self.session_round.take_if(|round| !round.is_committed()) {
                    round.cancel_round(simulator);
                }
            }
            SessionAction::CheckSocket(socket_id) => {
                let socket = SocketId { flow_index: socket_id, side: self.side };
                let unacked_bytes = simulator.get_socket(socket).send_buffer.len();
                self.report_event(
                    simulator,
                    SessionEvent::SocketChecked { socket_id, unacked_bytes },
                );
            }
            SessionAction::CloseSocket(socket_id) => {
                self.close_session_socket(simulator, socket_id)
            }
            SessionAction::Deliver(_, ControlMessage::Open { .. }) => self.open_receiver(simulator),
            SessionAction::Deliver(_, message) => simulator.deliver_message(self.side, message),
            SessionAction::Notify(status) => {
                simulator.record_coverage(match status {
                    ChannelStatus::Reachable => "session: restored",
                    ChannelStatus::Down(_) => "session: down",
                    ChannelStatus::PeerEnded(_) => "session: found the peer ended",
                });
                simulator.deliver_event(self.side, (&status).into(), None);
            }
            SessionAction::End(reason) => {
                self.write_session_socket(simulator);
                self.session = None;
                self.session_sockets.drain(..).for_each(|socket| simulator.close_socket(socket));
                self.session_round
                    .take()
                    .into_iter()
                    .for_each(|mut round| round.cancel_round(simulator));
                let event = ControlEvent::ChannelFailed(reason.to_string());
                simulator.deliver_event(self.side, event, None);
            }
        }
    }

    /// A receiver can connect only once it has learned the sender's addresses.
    fn start_session_round(&mut self, simulator: &mut Simulator) {
        if let (Some(session), None) = (&mut self.session, &self.session_round)
            && (self.side == SENDER || session.peer_listener().is_some())
        {
            session.set_round_jitter(simulator.rng.u8(..));
            self.session_round = Some(ConnectRound::new(
                self.side,
                session.get_socket_purpose(),
                &simulator.list_interfaces(0),
                Some(CONTROL_SEGMENT_BYTES),
            ));
        }
        self.poll_session_round(simulator);
    }

    fn open_receiver(&mut self, simulator: &mut Simulator) {
        let endpoint = &mut simulator.hosts[RECEIVER].endpoint;
        if endpoint.state == EndpointState::Listening {
            endpoint.state = EndpointState::Open;
            self.set_connection_count(simulator, 1);
        } else {
            self.send_message(ControlMessage::Close(Some("the listener is closed".into())));
        }
    }
}
