//! Multiplexes the endpoints of many connections over one session with each peer process.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::queues::{Backlog, EndpointId, EndpointQueue, PendingEndpoint, QueuedEvent};
use super::session_driver::SessionDriver;
use super::{Key, Reactor};
use crate::control::session::{ChannelStatus, SessionEndReason};
use crate::sys;
use crate::wire::control::{ControlEvent, Role};
use crate::wire::frame::ListenerInfo;
use crate::wire::handle::{ConnectHandle, PeerId};
use crate::wire::handshake::SessionCredentials;
use crate::wire::message::ControlMessage;

/// The close reason for a sender whose handle no longer has, or never had, a listener.
pub const LISTENER_CLOSED: &str = "connection refused: the listener is closed";
/// How many connections may wait for `accept` on one listener. NCCL passes the same to `listen(2)`.
const MAX_BACKLOG: usize = 16_384;

pub(super) struct EndpointState {
    pub event_queue: Arc<EndpointQueue>,
    /// It matches no session once that has ended.
    pub session_key: Key,
    /// The receiver's process.
    pub peer_id: PeerId,
    pub credentials: SessionCredentials,
    pub stream_connect_keys: Vec<Key>,
    /// Set once a message could not be queued, after which `Close` is all that is sent.
    has_failed: bool,
}

impl Reactor {
    /// Queues in `backlog` each connection that is opened with `listener_token`.
    pub fn add_backlog(&mut self, listener_token: u64, backlog: Arc<Backlog>) {
        self.backlogs.insert(listener_token, backlog);
    }

    /// Refuses later connections with `listener_token`.
    pub fn remove_backlog(&mut self, listener_token: u64) {
        self.backlogs.remove(&listener_token);
    }

    /// Opens the connection of the sender `id` to the listener of `handle`, and a session with that
    /// process if there is none.
    pub fn open_sender(
        &mut self,
        id: EndpointId,
        event_queue: Arc<EndpointQueue>,
        handle: &ConnectHandle,
        now: Instant,
    ) {
        let peer_id = handle.identity.id;
        let key = self.session_by_peer.get(&peer_id).copied().unwrap_or_else(|| {
            let credentials =
                SessionCredentials::derive_credentials(&handle.identity, sys::generate_random());
            self.create_session(credentials, Some(ListenerInfo::from(handle)), now)
        });
        self.session_by_peer.insert(peer_id, key);
        self.update_session(key, now, |reactor, driver| {
            reactor.add_endpoint(driver, id, event_queue, peer_id, now);
        });
        self.send_message(id, ControlMessage::Open { listener_token: handle.token() }, now);
    }

    fn add_endpoint(
        &mut self,
        driver: &mut SessionDriver,
        id: EndpointId,
        event_queue: Arc<EndpointQueue>,
        peer_id: PeerId,
        now: Instant,
    ) {
        let endpoint = EndpointState {
            event_queue,
            session_key: driver.key,
            peer_id,
            credentials: driver.credentials,
            stream_connect_keys: Vec::new(),
            has_failed: false,
        };
        self.endpoints.insert(id, endpoint);
        driver.connection_ids.insert(id.connection_id);
        driver.session.set_connection_count(driver.connection_ids.len(), now);
        if *driver.session.status() != ChannelStatus::Reachable {
            self.deliver_event(id, driver.session.status().into());
        }
    }

    /// Queues `Close(error)` and removes `id`. The last sender of a session shuts it down.
    pub fn remove_endpoint(&mut self, id: EndpointId, error: Option<String>, now: Instant) {
        let Some(endpoint) = self.endpoints.remove(&id) else { return };
        for key in &endpoint.stream_connect_keys {
            self.stream_connects.remove(key);
            self.round_queue.remove_connector(*key);
        }
        self.update_session(endpoint.session_key, now, |reactor, driver| {
            if !endpoint.has_failed {
                _ = driver.session.send_message(id.connection_id, ControlMessage::Close(error));
            }
            driver.connection_ids.remove(&id.connection_id);
            driver.session.set_connection_count(driver.connection_ids.len(), now);
            if driver.connection_ids.is_empty() {
                reactor.retire_session(driver.key);
            }
        });
    }

    /// Makes new connections to the peer of session `key` open another session.
    fn retire_session(&mut self, key: Key) {
        self.session_by_peer.retain(|_, session_key| *session_key != key);
    }

    /// Handles `Open`: queues the connection at its listener, or refuses it.
    fn open_receiver(
        &mut self,
        driver: &mut SessionDriver,
        id: EndpointId,
        listener_token: u64,
        now: Instant,
    ) {
        let reason = match self.backlogs.get(&listener_token).cloned() {
            Some(backlog) if backlog.pending_endpoints.lock().len() >= MAX_BACKLOG => format!(
                "the listener's backlog is full: {MAX_BACKLOG} connections are waiting for accept"
            ),
            Some(backlog) if !self.endpoints.contains_key(&id) => {
                let event_queue = Arc::<EndpointQueue>::default();
                self.add_endpoint(driver, id, event_queue.clone(), self.identity.id, now);
                backlog.pending_endpoints.lock().push_back(PendingEndpoint { id, event_queue });
                return;
            }
            _ => LISTENER_CLOSED.into(),
        };
        _ = driver.session.send_message(id.connection_id, ControlMessage::Close(Some(reason)));
    }

    fn find_session(&self, id: EndpointId) -> Option<&SessionDriver> {
        self.sessions.get(&self.endpoints.get(&id)?.session_key).map(Box::as_ref)
    }

    /// Returns the peer's address on the control socket of `id`.
    pub fn get_peer_ip(&self, id: EndpointId) -> Option<IpAddr> {
        self.find_session(id)?.get_peer_ip()
    }

    /// Returns every address at which the peer of `id` listens.
    pub fn get_peer_listener(&self, id: EndpointId) -> Option<ListenerInfo> {
        self.find_session(id)?.peer_listener().cloned()
    }

    /// Sends `message` from `id`. One that cannot be queued fails only that connection.
    pub fn send_message(&mut self, id: EndpointId, message: ControlMessage, now: Instant) {
        let Some(EndpointState { session_key, has_failed: false, .. }) = self.endpoints.get(&id)
        else {
            return;
        };
        self.update_session(*session_key, now, |reactor, driver| {
            let is_open = matches!(message, ControlMessage::Open { .. });
            let Err(error) = driver.session.send_message(id.connection_id, message) else { return };
            if !is_open {
                let close_message = ControlMessage::Close(Some(error.to_string()));
                _ = driver.session.send_message(id.connection_id, close_message);
            }
            reactor.endpoints.entry(id).and_modify(|endpoint| endpoint.has_failed = true);
            reactor.deliver_event(id, ControlEvent::ChannelFailed(error.to_string()));
        });
    }

    /// Probes the session of `id`.
    pub fn probe_session(&mut self, id: EndpointId, probe_interval: Duration, now: Instant) {
        if let Some(driver) =
            self.find_session(id).filter(|driver| driver.session.can_probe(probe_interval, now))
        {
            self.update_session(driver.key, now, |_, driver| {
                driver.session.send_probe(probe_interval, now)
            });
        }
    }

    /// Delivers a message that has arrived. Ignores one for the endpoint of another session.
    pub(super) fn deliver_message(
        &mut self,
        driver: &mut SessionDriver,
        connection_id: u64,
        message: ControlMessage,
        now: Instant,
    ) {
        let Some(message) = self.notify_observer(driver.key, message) else { return };
        let id = EndpointId { connection_id, role: driver.session.role() };
        match message {
            ControlMessage::Open { listener_token } if id.role == Role::Receiver => {
                self.open_receiver(driver, id, listener_token, now);
            }
            _ if driver.connection_ids.contains(&connection_id) => {
                self.deliver_event(id, ControlEvent::Message(message));
            }
            _ => {}
        }
    }

    pub(super) fn broadcast_status(&mut self, driver: &SessionDriver, status: &ChannelStatus) {
        tracing::debug!(session = driver.key, ?status, "control channel status changed");
        if status.has_peer_ended() {
            self.retire_session(driver.key);
        }
        self.broadcast_event(driver, || status.into());
    }

    /// Reports the end of a session to each of its endpoints.
    pub(super) fn end_session(&mut self, driver: &SessionDriver, reason: &SessionEndReason) {
        let (role, connection_count) = (driver.session.role(), driver.connection_ids.len());
        tracing::debug!(session = driver.key, ?role, connection_count, %reason, "control channel ended");
        if let SessionEndReason::Protocol(error) = reason {
            tracing::warn!("protocol error: closed a control channel after receiving {error}");
        }
        self.retire_session(driver.key);
        self.broadcast_event(driver, || ControlEvent::ChannelFailed(reason.to_string()));
    }

    fn broadcast_event(&self, driver: &SessionDriver, make_event: impl Fn() -> ControlEvent) {
        for &connection_id in &driver.connection_ids {
            self.deliver_event(
                EndpointId { connection_id, role: driver.session.role() },
                make_event(),
            );
        }
    }

    fn deliver_event(&self, id: EndpointId, event: ControlEvent) {
        if let Some(endpoint) = self.endpoints.get(&id) {
            endpoint.event_queue.push(QueuedEvent { event, stream: None });
        }
    }
}
