//! A model of `control::connector`: a round races the interfaces, and runs the real handshake on each
//! socket that a kernel accepts.

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::time::Duration;
use std::{array, mem};

use rustnet::control::retry::FailureKind;
use rustnet::control::session::RoundFailure;
use rustnet::wire::handshake::{
    ClientHandshake, FinalExchange, HandshakeError, MAC_BYTES, Nonce, REPLY_BYTES, SocketPurpose,
};

use crate::kernel::{Keepalive, SocketId, SocketState};
use crate::simulator::{Side, Simulator, from_millis};

/// The time between the SYNs of a round, and between its polls.
pub const STAGGER_DELAY: Duration = from_millis(100);
const SYN_TIMEOUT: Duration = from_millis(900);
/// How long the other interfaces have to answer once one has refused.
const REFUSAL_TIMEOUT: Duration = from_millis(200);
const PROCESS_TIMEOUT: Duration = from_millis(1000);
/// The retransmissions that fit in a handshake's `TCP_USER_TIMEOUT` of 3 s.
const MAX_RETRANSMIT_COUNT: u32 = 4;
const HANDSHAKE_KEEPALIVE: Keepalive =
    Keepalive { idle_seconds: 1, interval_seconds: 1, max_probe_count: 3 };

pub fn get_interface_ip(interface_index: usize) -> IpAddr {
    IpAddr::from([192, 0, 2, interface_index as u8 + 1])
}

pub enum RoundEvent {
    Connected(SocketId),
    KernelAccepted,
    Failed(RoundFailure),
}

pub struct ConnectRound {
    side: Side,
    purpose: SocketPurpose,
    max_segment_bytes: Option<u16>,
    preferred_index: usize,
    /// The next is the last.
    untried_indices: Vec<usize>,
    next_start_time: Duration,
    refusal_deadline: Duration,
    attempts: Vec<Attempt>,
    /// Each failed interface, with the cause.
    failures: Vec<(usize, FailureKind)>,
    has_reported_accept: bool,
}

struct Attempt {
    socket: SocketId,
    start_time: Duration,
    stage: Stage,
    received_bytes: Vec<u8>,
}

enum Stage {
    Connecting,
    AwaitingReply(ClientHandshake),
    AwaitingConfirmation(FinalExchange),
}

impl Simulator {
    pub fn generate_nonce(&mut self) -> Nonce {
        array::from_fn(|_| self.rng.u8(..))
    }

    /// Appends input to `buffer` until it has `target_len` bytes, and returns whether it has.
    pub fn fill_read_buffer(
        &mut self,
        socket: SocketId,
        buffer: &mut Vec<u8>,
        target_len: usize,
    ) -> io::Result<bool> {
        while buffer.len() < target_len {
            let mut bytes = vec![0; target_len - buffer.len()];
            match self.read_socket(socket, &mut bytes) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(byte_count) => buffer.extend(&bytes[..byte_count]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                Err(error) => return Err(error),
            }
        }
        Ok(true)
    }
}

fn classify_error(error: io::Error) -> FailureKind {
    match error.kind() {
        ErrorKind::ConnectionRefused => FailureKind::Refused,
        ErrorKind::TimedOut => FailureKind::Unreachable,
        _ => FailureKind::Rejected,
    }
}

impl Attempt {
    fn is_accepted(&self) -> bool {
        !matches!(self.stage, Stage::Connecting)
    }

    fn is_committed(&self) -> bool {
        matches!(self.stage, Stage::AwaitingConfirmation(_))
    }

    /// Advances the handshake, and returns whether it is complete.
    fn advance_handshake(
        &mut self,
        simulator: &mut Simulator,
        purpose: SocketPurpose,
    ) -> Result<bool, FailureKind> {
        let (socket, received_bytes) = (self.socket, &mut self.received_bytes);
        match &self.stage {
            Stage::Connecting if simulator.get_socket(socket).state == SocketState::Connecting => {
                return Ok(false);
            }
            Stage::Connecting => {
                let nonce = simulator.generate_nonce();
                let (server_id, credentials) = (simulator.identity.id, simulator.credentials);
                let handshake = ClientHandshake::new(server_id, credentials, purpose, nonce);
                simulator.write_socket(socket, handshake.hello()).map_err(classify_error)?;
                simulator.set_keepalive(socket, Some(HANDSHAKE_KEEPALIVE));
                self.stage = Stage::AwaitingReply(handshake);
            }
            Stage::AwaitingReply(handshake) => {
                let read_result = simulator.fill_read_buffer(socket, received_bytes, REPLY_BYTES);
                if read_result.map_err(classify_error)? {
                    let exchange = match handshake.handle_reply(&mem::take(received_bytes)) {
                        Ok(exchange) => exchange,
                        Err(HandshakeError::UnknownSession) => {
                            return Err(FailureKind::UnknownSession);
                        }
                        Err(error) => panic!("handshake failed: {error}"),
                    };
                    simulator.write_socket(socket, &exchange.local_mac).map_err(classify_error)?;
                    self.stage = Stage::AwaitingConfirmation(exchange);
                }
            }
            Stage::AwaitingConfirmation(exchange) => {
                let read_result = simulator.fill_read_buffer(socket, received_bytes, MAC_BYTES);
                if read_result.map_err(classify_error)? {
                    assert!(exchange.verify_proof(received_bytes), "invalid confirmation");
                    return Ok(true);
                }
            }
        }
        let has_timed_out = simulator.get_socket(socket).retransmit_count >= MAX_RETRANSMIT_COUNT;
        if has_timed_out { Err(FailureKind::Unreachable) } else { Ok(false) }
    }
}

impl ConnectRound {
    /// `interface_indices` is in order of preference.
    pub fn new(
        side: Side,
        purpose: SocketPurpose,
        interface_indices: &[usize],
        max_segment_bytes: Option<u16>,
    ) -> Self {
        Self {
            side,
            purpose,
            max_segment_bytes,
            preferred_index: interface_indices[0],
            untried_indices: interface_indices.iter().rev().copied().collect(),
            next_start_time: Duration::ZERO,
            refusal_deadline: Duration::MAX,
            attempts: Vec::new(),
            failures: Vec::new(),
            has_reported_accept: false,
        }
    }

    /// Whether a socket has sent its proof, so that the peer may be using it.
    pub fn is_committed(&self) -> bool {
        self.attempts.iter().any(Attempt::is_committed)
    }

    /// Closes every socket of the round.
    pub fn cancel_round(&mut self, simulator: &mut Simulator) {
        self.untried_indices.clear();
        self.attempts.drain(..).for_each(|attempt| simulator.close_socket(attempt.socket));
    }

    /// The round is over after `Connected` or `Failed`.
    pub fn poll(&mut self, simulator: &mut Simulator) -> Option<RoundEvent> {
        let now = simulator.now;
        if let Some(socket) = self.advance_attempts(simulator) {
            return Some(RoundEvent::Connected(socket));
        }
        while (now >= self.next_start_time || self.attempts.is_empty())
            && let Some(interface_index) = self.untried_indices.pop()
        {
            self.start_attempt(simulator, interface_index);
        }
        if self.attempts.is_empty() {
            return Some(RoundEvent::Failed(self.summarize_failures()));
        }
        let is_process_stopped = self.attempts.iter().any(|attempt| {
            attempt.is_accepted()
                && now >= attempt.start_time + PROCESS_TIMEOUT
                && simulator.get_socket(attempt.socket).send_buffer.is_empty()
        });
        if !is_process_stopped || mem::replace(&mut self.has_reported_accept, true) {
            return None;
        }
        simulator.record_coverage("connect: waited for a stopped process");
        Some(RoundEvent::KernelAccepted)
    }

    fn start_attempt(&mut self, simulator: &mut Simulator, interface_index: usize) {
        if !simulator.has_carrier(interface_index) {
            return self.failures.push((interface_index, FailureKind::Unreachable));
        }
        let is_control = !matches!(self.purpose, SocketPurpose::Stream { .. });
        let socket = simulator.connect_socket(
            self.side,
            interface_index,
            is_control,
            self.max_segment_bytes,
        );
        let (start_time, stage) = (simulator.now, Stage::Connecting);
        self.attempts.push(Attempt { socket, start_time, stage, received_bytes: Vec::new() });
        self.next_start_time = start_time + STAGGER_DELAY;
    }

    /// Continues each handshake, and returns the socket of one that is complete.
    fn advance_attempts(&mut self, simulator: &mut Simulator) -> Option<SocketId> {
        let (now, mut index) = (simulator.now, 0);
        while let Some(attempt) = self.attempts.get_mut(index) {
            let was_accepted = attempt.is_accepted();
            let syn_deadline = self.refusal_deadline.min(attempt.start_time + SYN_TIMEOUT);
            let failure_kind = match attempt.advance_handshake(simulator, self.purpose) {
                Ok(true) => return Some(self.attempts.remove(index).socket),
                Ok(false) if attempt.is_committed() => {
                    let committed_attempt = self.attempts.remove(index);
                    self.cancel_round(simulator);
                    self.attempts.push(committed_attempt);
                    return None;
                }
                Ok(false) if attempt.is_accepted() || now < syn_deadline => {
                    if attempt.is_accepted() && !was_accepted {
                        self.next_start_time = now + PROCESS_TIMEOUT;
                    }
                    index += 1;
                    continue;
                }
                Ok(false) => FailureKind::Unreachable,
                Err(failure_kind) => failure_kind,
            };
            let socket = self.attempts.remove(index).socket;
            let flow = &simulator.network.flows[socket.flow_index];
            self.failures.push((flow.interface_index, failure_kind));
            if flow.sockets[socket.to_remote().side].is_payload {
                simulator.record_coverage("connect: succeeded only at the receiver");
            }
            if failure_kind == FailureKind::Refused {
                simulator.record_coverage("connect: refused");
                self.refusal_deadline = self.refusal_deadline.min(now + REFUSAL_TIMEOUT);
            }
            simulator.close_socket(socket);
        }
        None
    }

    fn summarize_failures(&self) -> RoundFailure {
        let relevant_failures = self.failures.iter().filter(|(interface_index, kind)| {
            *interface_index == self.preferred_index || *kind == FailureKind::UnknownSession
        });
        let refusals = self.failures.iter().filter(|(_, kind)| *kind == FailureKind::Refused);
        RoundFailure {
            kind: relevant_failures
                .map(|(_, kind)| *kind)
                .max()
                .unwrap_or(FailureKind::Unreachable),
            refused_ips: refusals.map(|(index, _)| get_interface_ip(*index)).collect(),
            is_local_link_down: false,
            description: format!("{:?}", self.failures),
        }
    }
}
