//! The sockets of a [`ControlPlane`](super::ControlPlane), and the dispatch of their readiness
//! events and deadlines.

mod acceptor;
mod multiplexer;
mod pair_history;
mod peer_exchange;
mod queues;
mod round_queue;
mod session_driver;
mod stream_connect;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Instant;

use acceptor::{ListenSocket, PendingHello, PendingProof};
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use multiplexer::EndpointState;
pub use multiplexer::LISTENER_CLOSED;
use pair_history::PairHistory;
pub use peer_exchange::{PeerMessage, PeerObserver, SessionKey};
pub use queues::{Backlog, EndpointId, EndpointQueue, PendingEndpoint, QueuedEvent};
use round_queue::RoundQueue;
use session_driver::SessionDriver;
use stream_connect::StreamConnect;

use super::address_book::AddressBook;
use super::config::{ControlConfig, SocketConfig};
use super::session::SessionConfig;
use crate::sys::process::CloseOnFork;
use crate::wire::control::Role;
use crate::wire::handle::{ListenerIdentity, PeerId};
use crate::wire::handshake::SessionId;

/// The epoll token of some sockets and of their state. Keys are never reused, so a stale event
/// matches nothing.
type Key = usize;

const SOCKET_INTEREST: Interest = Interest::READABLE.add(Interest::WRITABLE);

/// All socket state of the control plane. No method blocks.
pub struct Reactor {
    registry: CloseOnFork<Registry>,
    identity: ListenerIdentity,
    address_book: Arc<AddressBook>,
    socket_config: SocketConfig,
    session_config: SessionConfig,
    last_key: Key,
    deadlines: BTreeSet<(Instant, Key)>,
    /// When the reactor thread wakes if no socket is ready.
    wake_time: Option<Instant>,
    listeners: HashMap<Key, ListenSocket>,
    watchers: HashMap<Key, Box<dyn Fn() + Send>>,
    /// In order of key, which is the order of arrival.
    pending_hellos: BTreeMap<Key, PendingHello>,
    pending_proofs: BTreeMap<Key, PendingProof>,
    stream_connects: HashMap<Key, StreamConnect>,
    pair_history: PairHistory,
    round_queue: RoundQueue,
    /// A session is taken out while it is driven.
    sessions: HashMap<Key, Box<SessionDriver>>,
    session_by_id: HashMap<(SessionId, Role), Key>,
    /// The sender's sessions that new connections may use.
    session_by_peer: HashMap<PeerId, Key>,
    endpoints: HashMap<EndpointId, EndpointState>,
    /// By listener token.
    backlogs: HashMap<u64, Arc<Backlog>>,
    peer_observer: Option<PeerObserver>,
    /// By session, an upper bound on the stall reports in its replay buffer.
    unacked_report_bytes: HashMap<Key, usize>,
}

fn register_source(registry: &Registry, source: &impl AsRawFd, key: Key) -> io::Result<()> {
    registry.register(&mut SourceFd(&source.as_raw_fd()), Token(key), SOCKET_INTEREST)
}

impl Reactor {
    /// Returns a reactor that opens sessions only for clients with the secret of `identity`.
    pub fn new(
        registry: CloseOnFork<Registry>,
        identity: ListenerIdentity,
        address_book: Arc<AddressBook>,
        config: &ControlConfig,
    ) -> Self {
        Self {
            registry,
            identity,
            address_book,
            socket_config: config.socket,
            session_config: config.session,
            last_key: 0,
            deadlines: BTreeSet::new(),
            wake_time: None,
            listeners: HashMap::new(),
            watchers: HashMap::new(),
            pending_hellos: BTreeMap::new(),
            pending_proofs: BTreeMap::new(),
            stream_connects: HashMap::new(),
            pair_history: PairHistory::default(),
            round_queue: RoundQueue::from_rlimit(),
            sessions: HashMap::new(),
            session_by_id: HashMap::new(),
            session_by_peer: HashMap::new(),
            endpoints: HashMap::new(),
            backlogs: HashMap::new(),
            peer_observer: None,
            unacked_report_bytes: HashMap::new(),
        }
    }

    fn allocate_key(&mut self) -> Key {
        self.last_key += 1;
        self.last_key
    }

    /// Calls `on_ready` for each readiness event of `source`.
    pub fn add_watcher(
        &mut self,
        source: &impl AsRawFd,
        on_ready: Box<dyn Fn() + Send>,
    ) -> io::Result<()> {
        let key = self.allocate_key();
        register_source(&self.registry, source, key)?;
        self.watchers.insert(key, on_ready);
        Ok(())
    }

    /// Returns when [`process_events`](Self::process_events) must run even if no socket is ready.
    /// The reactor thread calls this before it sleeps.
    pub fn update_wake_time(&mut self) -> Option<Instant> {
        self.wake_time = self.get_next_deadline();
        self.wake_time
    }

    /// Returns true, once, if a deadline now precedes the time until which the reactor thread sleeps.
    /// Also returns true while a queued round can start.
    pub fn take_wakeup(&mut self) -> bool {
        let precedes_wake_time =
            |deadline| self.wake_time.is_none_or(|wake_time| deadline < wake_time);
        (self.get_next_deadline().is_some_and(precedes_wake_time)
            && self.update_wake_time().is_some())
            || self.round_queue.find_ready_key().is_some()
    }

    fn get_next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    /// Replaces the deadline of `key`, which its owner keeps in `timer`.
    fn set_deadline(&mut self, key: Key, timer: &mut Option<Instant>, deadline: Option<Instant>) {
        if let Some(old_deadline) = timer.filter(|_| *timer != deadline) {
            self.deadlines.remove(&(old_deadline, key));
        }
        *timer = deadline;
        self.deadlines.extend(deadline.map(|deadline| (deadline, key)));
    }

    /// Handles the sockets of `ready_tokens`, then each deadline up to `now`, and then the queued
    /// rounds.
    pub fn process_events(&mut self, ready_tokens: impl Iterator<Item = Token>, now: Instant) {
        for Token(key) in ready_tokens {
            self.dispatch_event(key, now);
        }
        while self.get_next_deadline().is_some_and(|deadline| deadline <= now)
            && let Some((_, key)) = self.deadlines.pop_first()
        {
            self.dispatch_event(key, now);
        }
        while let Some(key) = self.round_queue.pop_ready_key() {
            self.start_session_round(key, now);
            self.start_stream_round(key, now);
        }
    }

    fn dispatch_event(&mut self, key: Key, now: Instant) {
        if self.sessions.contains_key(&key) {
            self.poll_session(key, now);
        } else if let Some(on_ready) = self.watchers.get(&key) {
            on_ready();
        } else if self.listeners.contains_key(&key) {
            self.accept_clients(key, now);
        } else if self.pending_hellos.contains_key(&key) {
            self.read_hello(key, now);
        } else if self.pending_proofs.contains_key(&key) {
            self.read_proof(key, now);
        } else {
            self.poll_stream_connect(key, now);
        }
    }
}
