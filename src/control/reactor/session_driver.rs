//! Runs each [`Session`] over real sockets. The sockets of one session share its epoll token.

use std::collections::HashSet;
use std::io::{self, Read};
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::time::Instant;

use mio::Token;
use mio::unix::SourceFd;

use super::{Key, Reactor, SOCKET_INTEREST, register_source};
use crate::control::address_pair::AddressPair;
use crate::control::config::SocketConfig;
use crate::control::connector::{ConnectEvent, ConnectTarget, Connector, RoundKind};
use crate::control::retry::RoundPriority;
use crate::control::session::{Session, SessionAction, SessionEvent, SocketCloseReason, SocketId};
use crate::control::socket::{self, CONTROL_SEGMENT_BYTES, MAX_HEALTHY_ACK_AGE};
use crate::netif::egress::find_socket_egress_index;
use crate::netif::is_interface_running;
use crate::sys::generate_random;
use crate::sys::socket::{Socket, map_would_block};
use crate::sys::tcp_state::{count_unacked_bytes, get_last_ack_age};
use crate::wire::control::{Role, SocketClosure};
use crate::wire::frame::ListenerInfo;
use crate::wire::handshake::SessionCredentials;

const READ_BUFFER_BYTES: usize = 16 << 10;
const MAX_KNOWN_ROUTES: usize = 64;

/// How a socket's packets left this host when it was connected.
#[derive(Clone, Copy, PartialEq)]
struct SocketRoute {
    peer_ip: IpAddr,
    /// `None` if the route has several next hops, or is unknown.
    egress_index: Option<u32>,
}

/// A session, with its sockets and connections.
pub(super) struct SessionDriver {
    pub key: Key,
    pub session: Session,
    pub credentials: SessionCredentials,
    pub connection_ids: HashSet<u64>,
    /// What the receiver's handle says. The receiver has none.
    handle_listener: Option<ListenerInfo>,
    sockets: Vec<(SocketId, Socket)>,
    /// The route of each socket that has proved the key.
    known_routes: Vec<SocketRoute>,
    /// The route of the newest such socket.
    last_route: Option<SocketRoute>,
    connector: Option<Connector>,
    round_count: u64,
    timer: Option<Instant>,
}

impl SessionDriver {
    /// Where the peer accepts sockets, if that is known.
    pub fn peer_listener(&self) -> Option<&ListenerInfo> {
        self.session.peer_listener().or(self.handle_listener.as_ref())
    }

    /// Returns the remote address of the socket in use.
    pub fn get_peer_ip(&self) -> Option<IpAddr> {
        get_peer_ip(self.find_socket(self.session.active_socket_id()?)?)
    }

    fn find_socket(&self, socket_id: SocketId) -> Option<&Socket> {
        self.sockets.iter().find(|(id, _)| *id == socket_id).map(|(_, socket)| socket)
    }

    fn add_known_route(&mut self, socket: &Socket, peer_ip: IpAddr) {
        let route =
            SocketRoute { peer_ip, egress_index: find_socket_egress_index(socket, peer_ip) };
        self.last_route = Some(route);
        if !self.known_routes.contains(&route) && self.known_routes.len() < MAX_KNOWN_ROUTES {
            self.known_routes.push(route);
        }
    }

    /// Whether a refusal on `pair` can be from the peer's host. When a link loses its route, the
    /// default gateway gets the SYN, and may reject it.
    fn is_refusal_from_peer_host(&self, pair: &AddressPair) -> bool {
        self.session.is_closed_by_peer()
            || self.known_routes.contains(&SocketRoute {
                peer_ip: pair.remote.ip(),
                egress_index: pair.find_egress_index(),
            })
    }

    /// Whether `socket_id` now leaves by an interface that has never carried the session.
    fn has_route_changed(&self, socket_id: SocketId) -> bool {
        self.find_socket(socket_id).zip(self.last_route).is_some_and(
            |(socket, SocketRoute { peer_ip, .. })| {
                let egress_index = find_socket_egress_index(socket, peer_ip);
                !self.known_routes.contains(&SocketRoute { peer_ip, egress_index })
            },
        )
    }

    /// Gives the session all that `socket_id` has received, and returns the error that follows it.
    fn read_socket(&mut self, socket_id: SocketId, now: Instant) -> io::Result<()> {
        let mut buffer = [0; READ_BUFFER_BYTES];
        while let Some(socket) = self.find_socket(socket_id) {
            let read_bytes = map_would_block((&**socket).read(&mut buffer))?;
            if read_bytes == 0 {
                break;
            }
            self.session
                .handle_event(SessionEvent::BytesReceived(socket_id, &buffer[..read_bytes]), now);
        }
        Ok(())
    }

    /// Writes what the socket in use takes. Returns false if it has failed.
    fn write_socket(&mut self, now: Instant) -> bool {
        while let Some((socket_id, bytes)) = self.session.poll_transmit() {
            let Some((_, socket)) = self.sockets.iter().find(|(id, _)| *id == socket_id) else {
                break;
            };
            match map_would_block(socket.send_with_flags(bytes, libc::MSG_NOSIGNAL)) {
                Ok(0) => break,
                Ok(sent_bytes) => self.session.record_sent(sent_bytes, now),
                Err(error) => {
                    // The peer's final frames may still be in the socket's receive buffer.
                    _ = self.read_socket(socket_id, now);
                    self.fail_socket(socket_id, &error, now);
                    return false;
                }
            }
        }
        true
    }

    fn fail_socket(&mut self, socket_id: SocketId, error: &io::Error, now: Instant) {
        let last_ack_age = self.find_socket(socket_id).and_then(get_last_ack_age);
        let is_being_replaced = self.connector.as_ref().is_some_and(Connector::is_committed);
        let socket_end = match error.kind() {
            // The sender closes the old socket once it has the proof of the new one.
            _ if is_being_replaced && Some(socket_id) == self.session.active_socket_id() => {
                SocketCloseReason::Failed
            }
            // Linux reports an RST that follows a FIN as EPIPE.
            io::ErrorKind::UnexpectedEof | io::ErrorKind::BrokenPipe => {
                SocketCloseReason::ClosedByPeer(SocketClosure::Fin)
            }
            // When a link loses its route, the default gateway gets the next segment, and may reset it.
            io::ErrorKind::ConnectionReset if self.has_route_changed(socket_id) => {
                SocketCloseReason::Failed
            }
            // After a silence, the RST only says that keepalive has expired at the other end.
            io::ErrorKind::ConnectionReset
                if last_ack_age.is_none_or(|age| age < MAX_HEALTHY_ACK_AGE) =>
            {
                SocketCloseReason::ClosedByPeer(SocketClosure::Reset)
            }
            io::ErrorKind::TimedOut
            | io::ErrorKind::HostUnreachable
            | io::ErrorKind::NetworkUnreachable => SocketCloseReason::TimedOut,
            _ => SocketCloseReason::Failed,
        };
        if socket_end == SocketCloseReason::ClosedByPeer(SocketClosure::Reset)
            && self.find_socket(socket_id).and_then(count_unacked_bytes) == Some(0)
        {
            self.session.record_output_acknowledged(socket_id, now);
        }
        tracing::debug!(session = self.key, socket_id, %error, end = ?socket_end, "control socket ended");
        self.sockets.retain(|(id, _)| *id != socket_id);
        self.session.handle_event(SessionEvent::SocketClosed(socket_id, socket_end), now);
    }
}

fn get_peer_ip(socket: &Socket) -> Option<IpAddr> {
    Some(socket.peer_addr().ok()?.as_socket()?.ip())
}

impl Reactor {
    /// Adds a session with no socket. It is a sender's if it has the `handle_listener` to connect to.
    pub(super) fn create_session(
        &mut self,
        credentials: SessionCredentials,
        handle_listener: Option<ListenerInfo>,
        now: Instant,
    ) -> Key {
        let key = self.allocate_key();
        let role = if handle_listener.is_some() { Role::Sender } else { Role::Receiver };
        let local_listener = self.address_book.listener.clone();
        let driver = SessionDriver {
            key,
            session: Session::new(role, self.session_config, local_listener, now),
            credentials,
            connection_ids: HashSet::new(),
            handle_listener,
            sockets: Vec::new(),
            known_routes: Vec::new(),
            last_route: None,
            connector: None,
            round_count: 0,
            timer: None,
        };
        self.sessions.insert(key, Box::new(driver));
        self.session_by_id.insert((credentials.id, role), key);
        key
    }

    /// Calls `update` on session `key`, if it exists, and then does what the session asks for.
    pub(super) fn update_session(
        &mut self,
        key: Key,
        now: Instant,
        update: impl FnOnce(&mut Self, &mut SessionDriver),
    ) {
        let Some(mut driver) = self.sessions.remove(&key) else { return };
        update(self, &mut driver);
        loop {
            match driver.session.poll_action() {
                Some(SessionAction::End(reason)) => {
                    driver.write_socket(now);
                    self.set_deadline(key, &mut driver.timer, None);
                    self.round_queue.remove_connector(key);
                    self.session_by_id.remove(&(driver.credentials.id, driver.session.role()));
                    return self.end_session(&driver, &reason);
                }
                Some(action) => self.perform_action(&mut driver, action, now),
                None if driver.write_socket(now) => break,
                None => {}
            }
        }
        if let Some(connector) = &driver.connector {
            self.round_queue.set_reservation(key, connector.count_reserved_sockets());
            self.round_queue.set_priority(key, driver.session.get_round_priority());
        } else {
            self.round_queue.remove_connector(key);
        }
        let connect_deadline = driver.connector.as_ref().and_then(Connector::get_deadline);
        let deadline = driver.session.poll_timeout().into_iter().chain(connect_deadline).min();
        self.set_deadline(key, &mut driver.timer, deadline);
        self.sessions.insert(key, driver);
    }

    /// Handles a readiness event or a deadline of session `key`.
    pub(super) fn poll_session(&mut self, key: Key, now: Instant) {
        self.update_session(key, now, |reactor, driver| {
            reactor.poll_session_connector(driver, now);
            for socket_id in Vec::from_iter(driver.sockets.iter().map(|(id, _)| *id)) {
                if let Err(error) = driver.read_socket(socket_id, now) {
                    driver.fail_socket(socket_id, &error, now);
                }
            }
            driver.session.handle_timeout(now);
        });
    }

    /// Gives the authenticated `socket`, which is registered with epoll, to the session of `driver`.
    pub(super) fn add_session_socket(
        &mut self,
        driver: &mut SessionDriver,
        socket: Socket,
        now: Instant,
    ) {
        let mut source = SourceFd(&socket.as_raw_fd());
        if self.registry.reregister(&mut source, Token(driver.key), SOCKET_INTEREST).is_err() {
            return;
        }
        socket::configure_control_socket(&socket);
        let (socket_id, peer_ip) = (self.allocate_key(), get_peer_ip(&socket));
        if let (Some(_), Some(peer_ip)) = (driver.session.peer_listener(), peer_ip) {
            tracing::info!("the control channel to {peer_ip} has reconnected");
        } else {
            tracing::debug!(session = driver.key, role = ?driver.session.role(), "control channel established");
        }
        peer_ip.into_iter().for_each(|peer_ip| driver.add_known_route(&socket, peer_ip));
        driver.sockets.push((socket_id, socket));
        driver.session.handle_event(SessionEvent::SocketConnected { socket_id, peer_ip }, now);
    }

    fn poll_session_connector(&mut self, driver: &mut SessionDriver, now: Instant) {
        let Some(connector) = &mut driver.connector else { return };
        let register_socket =
            |socket: &Socket| register_source(&self.registry, &**socket, driver.key);
        match connector.poll(now, register_socket) {
            Some(ConnectEvent::Connected { socket, pair, skipped_attempts }) => {
                driver.connector = None;
                self.pair_history.record_success(&pair);
                if driver.round_count == 1 && driver.session.peer_listener().is_none() {
                    self.pair_history.record_fallback(&pair, &skipped_attempts, now);
                }
                self.add_session_socket(driver, socket, now);
            }
            Some(ConnectEvent::KernelAccepted) => {
                driver.session.handle_event(SessionEvent::KernelAccepted, now);
            }
            Some(ConnectEvent::RoundFailed(error)) => {
                if driver.session.get_round_priority() != RoundPriority::Urgent {
                    connector.close_unanswered_attempts();
                }
                let mut failure =
                    error.summarize_attempts(|pair| driver.is_refusal_from_peer_host(pair));
                failure.is_local_link_down = driver.session.is_closed_by_peer()
                    && driver
                        .last_route
                        .and_then(|route| route.egress_index)
                        .is_some_and(|index| !is_interface_running(index));
                driver.session.handle_event(SessionEvent::RoundFailed(failure), now);
            }
            None => {}
        }
    }

    fn perform_action(&mut self, driver: &mut SessionDriver, action: SessionAction, now: Instant) {
        match action {
            SessionAction::StartRound => self.queue_session_round(driver, now),
            SessionAction::CancelRound => {
                self.round_queue.cancel_round(driver.key);
                driver.connector.take_if(|connector| !connector.is_committed());
            }
            SessionAction::CheckSocket(socket_id) => {
                let unacked_bytes =
                    driver.find_socket(socket_id).and_then(count_unacked_bytes).unwrap_or(0);
                driver
                    .session
                    .handle_event(SessionEvent::SocketChecked { socket_id, unacked_bytes }, now);
            }
            SessionAction::CloseSocket(socket_id) => {
                driver.sockets.retain(|(id, _)| *id != socket_id)
            }
            SessionAction::Deliver(connection_id, message) => {
                self.deliver_message(driver, connection_id, message, now);
            }
            SessionAction::Notify(status) => self.broadcast_status(driver, &status),
            SessionAction::End(_) => {}
        }
    }

    /// Rounds after the first of an outage reuse its connector, which saves the route look-ups.
    fn queue_session_round(&mut self, driver: &mut SessionDriver, now: Instant) {
        let is_first_connect = driver.session.peer_listener().is_none();
        driver.round_count += 1;
        driver.session.set_round_jitter(generate_random());
        if driver.connector.is_none()
            && let Some(peer) = driver.peer_listener()
        {
            let mut pairs = match is_first_connect {
                true => self.address_book.list_pairs(peer, None),
                false => self.address_book.list_reconnect_pairs(peer, None),
            };
            let target = ConnectTarget {
                peer_id: peer.id,
                credentials: driver.credentials,
                purpose: driver.session.get_socket_purpose(),
                known_ips: driver.session.known_ips().into(),
                preferred_ip: pairs.first().map(|pair| pair.remote.ip()),
                config: SocketConfig {
                    max_segment_bytes: Some(CONTROL_SEGMENT_BYTES),
                    ..self.socket_config
                },
            };
            self.pair_history.sort_pairs(&mut pairs, now);
            driver.connector = Some(Connector::new(target, pairs));
        }
        let priority = driver.session.get_round_priority();
        if let Some(connector) = &mut driver.connector
            && self.round_queue.push(driver.key, priority, connector.pair_count())
        {
            connector.close_unanswered_attempts();
        }
    }

    /// Starts the queued round of `key`, if that is a session.
    pub(super) fn start_session_round(&mut self, key: Key, now: Instant) {
        self.update_session(key, now, |reactor, driver| {
            let kind = RoundKind::new(driver.session.peer_listener().is_none(), driver.round_count);
            if let Some(connector) = &mut driver.connector {
                connector.start_round(kind, now);
            }
            reactor.poll_session_connector(driver, now);
        });
    }
}
