//! An outgoing connect: rounds that race the address pairs to a peer, and yield one authenticated
//! socket.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};
use std::{io, mem};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::address_pair::AddressPair;
use super::attempt::Attempt;
use super::config::SocketConfig;
use super::error::{AttemptError, FailedAttempt, TcpConnectError};
use super::retry::FailureKind;
use super::socket;
use crate::sys::{self, socket::Socket};
use crate::wire::handle::PeerId;
use crate::wire::handshake::{ClientHandshake, SessionCredentials, SocketPurpose};

/// How long a round waits for the answer to a SYN. The kernel would repeat it after 1 s.
const SYN_TIMEOUT: Duration = Duration::from_millis(900);
/// The same when a first connect repeats its round. The job is waiting, and no false alarm can harm it.
const REPEATED_SYN_TIMEOUT: Duration = Duration::from_millis(400);
/// How long a socket may still win after its round has failed, for a network slower than that.
const MAX_ATTEMPT_DURATION: Duration = Duration::from_millis(3500);
const MAX_STAGGER_DELAY: Duration = Duration::from_millis(100);
/// The stagger shrinks so that every pair has started after this long.
const MAX_TOTAL_STAGGER_DELAY: Duration = Duration::from_millis(400);
/// Covers one lost SYN, so that a busy network does not move a first connect to another interface.
const FIRST_PAIR_STAGGER_DELAY: Duration = Duration::from_millis(1250);
/// How long the other pairs have to answer once an address of the peer has refused.
const REFUSAL_TIMEOUT: Duration = Duration::from_millis(250);
/// How long an accepted socket may be silent before its process counts as stopped.
const PROCESS_TIMEOUT: Duration = Duration::from_secs(1);

/// Whom a [`Connector`] connects to, and for what.
pub struct ConnectTarget {
    /// The peer process.
    pub peer_id: PeerId,
    /// The session that both ends prove.
    pub credentials: SessionCredentials,
    /// What the socket is for.
    pub purpose: SocketPurpose,
    /// The addresses at which a refusal ends a round early.
    pub known_ips: Vec<IpAddr>,
    /// The remote address whose failure says the most.
    pub preferred_ip: Option<IpAddr>,
    /// The options of each socket.
    pub config: SocketConfig,
}

/// Which round of a connect begins.
#[derive(Clone, Copy, PartialEq)]
pub enum RoundKind {
    /// The first of a first connect. Its first pair has time to repeat a lost SYN before any other starts.
    Initial,
    /// A later one of a first connect.
    Repeated,
    /// Any round that replaces or adds to working sockets.
    Reconnect,
}

impl RoundKind {
    /// Returns the kind of round `round_count`, which counts from 1.
    pub fn new(is_first_connect: bool, round_count: u64) -> Self {
        match (is_first_connect, round_count) {
            (true, 1) => Self::Initial,
            (true, _) => Self::Repeated,
            (false, _) => Self::Reconnect,
        }
    }
}

/// What a [`Connector`] reports.
pub enum ConnectEvent {
    /// A socket has won.
    Connected {
        /// The authenticated socket.
        socket: Socket,
        /// Its address pair.
        pair: AddressPair,
        /// The pairs of the round that were preferred to it.
        skipped_attempts: Vec<FailedAttempt>,
    },
    /// A kernel has accepted a socket, and its process is silent. The round continues.
    KernelAccepted,
    /// Each pair has failed or timed out.
    RoundFailed(TcpConnectError),
}

/// The state of one connect. The reactor polls it.
pub struct Connector {
    target: ConnectTarget,
    /// In order of preference.
    pairs: Vec<AddressPair>,
    /// Oldest first. It includes those that earlier rounds have given up.
    attempts: Vec<Attempt>,
    round: Option<Round>,
    /// Whether an attempt has got an ICMP error.
    has_rejected_attempt: bool,
}

struct Round {
    start_time: Instant,
    kind: RoundKind,
    next_pair_index: usize,
    next_start_time: Instant,
    /// Set once an address of the peer has refused.
    refusal_deadline: Option<Instant>,
    /// When to look for a stopped process next. `None` once one has been reported.
    process_check_time: Option<Instant>,
    /// By pair index.
    failures: BTreeMap<usize, FailedAttempt>,
}

impl Round {
    /// Returns when the round gives up `attempt`, if it is waiting for the answer to its SYN.
    fn get_syn_deadline(&self, attempt: &Attempt) -> Option<Instant> {
        let is_waiting = !attempt.is_accepted()
            && attempt.start_time >= self.start_time
            && !self.failures.contains_key(&attempt.pair_index);
        let timeout = match self.kind {
            RoundKind::Initial => FIRST_PAIR_STAGGER_DELAY,
            RoundKind::Repeated => REPEATED_SYN_TIMEOUT,
            RoundKind::Reconnect => SYN_TIMEOUT,
        };
        let deadline = attempt.start_time + timeout;
        is_waiting.then(|| {
            self.refusal_deadline
                .map_or(deadline, |refusal_deadline| refusal_deadline.min(deadline))
        })
    }
}

impl Connector {
    /// Returns a connector with no round in progress.
    pub fn new(target: ConnectTarget, pairs: Vec<AddressPair>) -> Self {
        Self { target, pairs, attempts: Vec::new(), round: None, has_rejected_attempt: false }
    }

    /// Begins a round, which the next [`poll`](Self::poll) starts.
    pub fn start_round(&mut self, kind: RoundKind, now: Instant) {
        // A firewall limits its rate of ICMP errors, so more SYNs would make it look like an outage.
        let kind = if self.has_rejected_attempt { RoundKind::Reconnect } else { kind };
        self.round = Some(Round {
            start_time: now,
            kind,
            next_pair_index: 0,
            next_start_time: now,
            refusal_deadline: None,
            process_check_time: Some(now + PROCESS_TIMEOUT),
            failures: BTreeMap::new(),
        });
    }

    /// How many sockets a round can open.
    pub fn pair_count(&self) -> usize {
        self.pairs.len()
    }

    /// Counts the sockets whose SYN has no answer, and those that the round has yet to open. Once a
    /// kernel has answered, the round may wait indefinitely, and seldom opens another.
    pub fn count_reserved_sockets(&self) -> usize {
        let unanswered_count =
            self.attempts.iter().filter(|attempt| !attempt.is_accepted()).count();
        let round = self.round.as_ref().filter(|_| unanswered_count == self.attempts.len());
        unanswered_count
            + round.map_or(0, |round| self.pairs.len().saturating_sub(round.next_pair_index))
    }

    /// Closes the sockets that failed rounds have left open. No round may be in progress.
    pub fn close_unanswered_attempts(&mut self) {
        self.attempts.retain(Attempt::is_accepted);
    }

    /// Returns the error of a round that the limit on sockets has kept from starting.
    pub fn build_not_started_error(&self) -> TcpConnectError {
        let build_failure = |pair: &AddressPair| FailedAttempt {
            address_pair: pair.clone(),
            cause: AttemptError::NotStarted,
        };
        let attempts = self.pairs.iter().take(1).map(build_failure).collect();
        TcpConnectError { attempts, preferred_ip: self.target.preferred_ip }
    }

    /// Whether a socket has sent its proof, so that the peer may be using it.
    pub fn is_committed(&self) -> bool {
        self.attempts.iter().any(Attempt::is_committed)
    }

    /// Returns when [`poll`](Self::poll) must run even if no socket is ready.
    pub fn get_deadline(&self) -> Option<Instant> {
        let unaccepted_attempts = self.attempts.iter().filter(|attempt| !attempt.is_accepted());
        let expiry_time =
            unaccepted_attempts.map(|attempt| attempt.start_time + MAX_ATTEMPT_DURATION).min();
        let Some(round) = &self.round else { return expiry_time };
        let start_time = (round.next_pair_index < self.pairs.len() && !self.is_committed())
            .then_some(round.next_start_time);
        let syn_deadlines = self.attempts.iter().map(|attempt| round.get_syn_deadline(attempt));
        syn_deadlines.chain([expiry_time, start_time, round.process_check_time]).flatten().min()
    }

    /// Advances the connect. `register_socket` gets each new socket, and must arrange for another
    /// call when that socket is ready. After `Connected`, the connector has no further use.
    pub fn poll(
        &mut self,
        now: Instant,
        register_socket: impl Fn(&Socket) -> io::Result<()>,
    ) -> Option<ConnectEvent> {
        if self.has_ready_attempt()
            && let Some(attempt) = self.advance_attempts(now)
        {
            return Some(self.finish_connect(attempt));
        }
        self.expire_attempts(now);
        while self.is_next_pair_due(now) {
            self.start_next_pair(now, &register_socket);
        }
        let round = self.round.as_mut()?;
        if !self.attempts.iter().any(|attempt| is_attempt_pending(round, attempt)) {
            let attempts = mem::take(&mut round.failures).into_values().collect();
            self.round = None;
            let preferred_ip = self.target.preferred_ip;
            return Some(ConnectEvent::RoundFailed(TcpConnectError { attempts, preferred_ip }));
        }
        if round.process_check_time.is_some_and(|check_time| now >= check_time) {
            let is_stopped = self.attempts.iter().any(|attempt| {
                now >= attempt.start_time + PROCESS_TIMEOUT && attempt.is_awaiting_process()
            });
            round.process_check_time = (!is_stopped).then(|| now + PROCESS_TIMEOUT / 4);
            return is_stopped.then_some(ConnectEvent::KernelAccepted);
        }
        None
    }

    /// Whether any handshake can continue. It takes one system call for all sockets.
    fn has_ready_attempt(&self) -> bool {
        let mut poll_fds = Vec::from_iter(self.attempts.iter().map(|attempt| {
            let flags = if attempt.is_accepted() { PollFlags::IN } else { PollFlags::OUT };
            PollFd::new(&*attempt.socket, flags)
        }));
        !poll_fds.is_empty() && poll(&mut poll_fds, Some(&Timespec::default())) != Ok(0)
    }

    /// Continues each handshake, and returns the one that is complete.
    fn advance_attempts(&mut self, now: Instant) -> Option<Attempt> {
        let mut index = 0;
        while let Some(attempt) = self.attempts.get_mut(index) {
            let (pair_index, was_accepted) = (attempt.pair_index, attempt.is_accepted());
            let error = match attempt.advance_handshake() {
                Ok(Ok(true)) => return Some(self.attempts.swap_remove(index)),
                Ok(Ok(false)) if attempt.is_committed() => {
                    // The peer must get no second proof, or it could deliver two sockets.
                    self.attempts = vec![self.attempts.swap_remove(index)];
                    self.round.iter_mut().for_each(|round| round.next_pair_index = usize::MAX);
                    return None;
                }
                Ok(Ok(false)) if attempt.is_accepted() && !was_accepted => {
                    // The process will answer, so more sockets would only be wasted.
                    if let Some(round) = &mut self.round {
                        round.next_start_time = now + PROCESS_TIMEOUT;
                    }
                    continue;
                }
                Ok(Ok(false)) => {
                    index += 1;
                    continue;
                }
                Ok(Err(error)) => error.into(),
                Err(error) => {
                    AttemptError::new(error, &self.pairs[pair_index], Some(&attempt.socket))
                }
            };
            let attempt = self.attempts.remove(index);
            let is_in_current_round = |round: &Round| attempt.start_time >= round.start_time;
            if attempt.is_accepted() || self.round.as_ref().is_some_and(is_in_current_round) {
                self.record_failure(pair_index, error, now);
            }
        }
        None
    }

    fn expire_attempts(&mut self, now: Instant) {
        self.attempts.retain(|attempt| {
            attempt.is_accepted() || now < attempt.start_time + MAX_ATTEMPT_DURATION || {
                // A process that was stopped finds an attempt of the current round this old.
                self.round.as_ref().is_some_and(|round| round.get_syn_deadline(attempt).is_some())
            }
        });
        for index in 0..self.attempts.len() {
            let attempt = &self.attempts[index];
            let deadline = self.round.as_ref().and_then(|round| round.get_syn_deadline(attempt));
            if deadline.is_some_and(|deadline| now >= deadline) {
                // An ICMP error that arrived during the `connect` call has woken nobody.
                let error = attempt.socket.take_error().ok().flatten();
                let error = error.unwrap_or(io::ErrorKind::TimedOut.into());
                let pair_index = attempt.pair_index;
                let error =
                    AttemptError::new(error, &self.pairs[pair_index], Some(&attempt.socket));
                self.record_failure(pair_index, error, now);
            }
        }
    }

    fn record_failure(&mut self, pair_index: usize, cause: AttemptError, now: Instant) {
        let Some(round) = &mut self.round else { return };
        let failure = FailedAttempt { address_pair: self.pairs[pair_index].clone(), cause };
        tracing::debug!(address_pair = %failure.address_pair, error = %failure.cause, "TCP connect attempt failed");
        if failure.get_kind() >= FailureKind::Refused
            && self.target.known_ips.contains(&failure.address_pair.remote.ip())
        {
            round.refusal_deadline.get_or_insert(now + REFUSAL_TIMEOUT);
        }
        self.has_rejected_attempt |= failure.get_kind() == FailureKind::Rejected;
        round.failures.insert(pair_index, failure);
    }

    fn is_next_pair_due(&self, now: Instant) -> bool {
        self.round.as_ref().is_some_and(|round| {
            round.next_pair_index < self.pairs.len()
                && !self.is_committed()
                && (now >= round.next_start_time
                    || round.refusal_deadline.is_some()
                    || !self.attempts.iter().any(|attempt| is_attempt_pending(round, attempt)))
        })
    }

    fn start_next_pair(
        &mut self,
        now: Instant,
        register_socket: impl Fn(&Socket) -> io::Result<()>,
    ) {
        let Some(round) = &mut self.round else { return };
        let pair_index = round.next_pair_index;
        let pair = &self.pairs[pair_index];
        round.next_pair_index += 1;
        let mut accepted_attempts = self.attempts.iter().filter(|attempt| attempt.is_accepted());
        if accepted_attempts.any(|other_attempt| {
            self.pairs[other_attempt.pair_index].remote.ip() == pair.remote.ip()
        }) {
            return;
        }
        let stagger_delay =
            MAX_STAGGER_DELAY.min(MAX_TOTAL_STAGGER_DELAY / self.pairs.len() as u32);
        let prefers_first_pair = round.kind == RoundKind::Initial && pair_index == 0;
        round.next_start_time =
            now + if prefers_first_pair { FIRST_PAIR_STAGGER_DELAY } else { stagger_delay };
        let ConnectTarget { peer_id, credentials, purpose, config, .. } = &self.target;
        let connect_result =
            socket::start_connect(&pair.local_interface, pair.binding, pair.remote, config)
                .and_then(|socket| register_socket(&socket).map(|()| socket));
        match connect_result {
            Ok(socket) => {
                let nonce = sys::generate_random();
                let handshake = ClientHandshake::new(*peer_id, *credentials, *purpose, nonce);
                self.attempts.push(Attempt::new(pair_index, socket, handshake, now));
            }
            Err(error) => {
                let error = AttemptError::new(error, pair, None);
                self.record_failure(pair_index, error, now);
            }
        }
    }

    fn finish_connect(&mut self, attempt: Attempt) -> ConnectEvent {
        let pair = self.pairs[attempt.pair_index].clone();
        tracing::debug!(address_pair = %pair, "TCP socket authenticated");
        let mut failures = self.round.take().map(|round| round.failures).unwrap_or_default();
        let get_failure = |(pair_index, address_pair): (usize, &AddressPair)| {
            failures.remove(&pair_index).unwrap_or_else(|| FailedAttempt {
                address_pair: address_pair.clone(),
                cause: AttemptError::Unreachable(io::ErrorKind::TimedOut.into()),
            })
        };
        let skipped_pairs = self.pairs[..attempt.pair_index].iter().enumerate();
        let skipped_attempts = skipped_pairs.map(get_failure).collect();
        ConnectEvent::Connected { socket: attempt.socket, pair, skipped_attempts }
    }
}

/// Whether `round` is waiting for `attempt`.
fn is_attempt_pending(round: &Round, attempt: &Attempt) -> bool {
    attempt.is_accepted() || round.get_syn_deadline(attempt).is_some()
}

#[cfg(test)]
mod tests {
    use std::net::{SocketAddr, TcpStream};

    use socket2::{Domain, Type};
    use zerocopy::FromZeros;

    use super::*;
    use crate::netif::{Interface, InterfaceClass, SubnetSharing};
    use crate::wire::handle::ListenerIdentity;
    use crate::wire::handshake::SessionId;

    /// The listener's accept queue is full, so the kernel drops each SYN.
    #[test]
    fn repeated_round_of_a_first_connect_ends_within_half_a_second() {
        let listener = socket2::Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        listener.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
        listener.listen(0).unwrap();
        let address = listener.local_addr().unwrap().as_socket().unwrap();
        let _queued_client = TcpStream::connect(address).unwrap();
        poll(&mut [PollFd::new(&listener, PollFlags::IN)], None).unwrap();
        let loopback_interface = Interface {
            name: "lo".into(),
            index: 1,
            subnet: address.ip().into(),
            class: InterfaceClass::Loopback,
            subnet_sharing: SubnetSharing::Exclusive,
            is_node_address: false,
            has_strict_rp_filter: false,
        };
        let identity = ListenerIdentity::new_zeroed();
        for (is_first_connect, is_failure_expected) in [(true, true), (false, false)] {
            let target = ConnectTarget {
                peer_id: identity.id,
                credentials: SessionCredentials::derive_credentials(&identity, SessionId([0; 16])),
                purpose: SocketPurpose::Open,
                known_ips: Vec::new(),
                preferred_ip: None,
                config: SocketConfig {
                    keepalive_timeout: Duration::ZERO,
                    connect_timeout: Duration::ZERO,
                    send_buffer_bytes: None,
                    recv_buffer_bytes: None,
                    max_segment_bytes: None,
                },
            };
            let mut connector = Connector::new(
                target,
                AddressPair::list_candidates(&loopback_interface, address.into()),
            );
            let start_time = Instant::now();
            connector.start_round(RoundKind::new(is_first_connect, 2), start_time);
            assert!(connector.poll(start_time, |_| Ok(())).is_none());
            let event = connector.poll(start_time + Duration::from_millis(500), |_| Ok(()));
            assert_eq!(matches!(event, Some(ConnectEvent::RoundFailed(_))), is_failure_expected);
        }
    }
}
