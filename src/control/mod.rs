//! The control plane: one listener for each interface, one session with each peer process, and one
//! reactor thread that sleeps until a socket is ready or a deadline expires.

mod address_book;
mod address_pair;
mod attempt;
mod config;
mod connector;
mod endpoint;
mod error;
pub mod event_queue;
mod interface_listener;
mod listener;
mod reactor;
pub mod retry;
pub mod session;
mod socket;

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use address_book::AddressBook;
pub use config::{ControlConfig, SocketConfig};
pub use endpoint::ControlEndpoint;
pub use error::TcpConnectError;
use interface_listener::InterfaceListeners;
pub use listener::Listener;
use parking_lot::Mutex;
use reactor::{EndpointId, EndpointQueue, Reactor};
pub use reactor::{PeerMessage, PeerObserver, SessionKey};
use rustix::event::{EventfdFlags, eventfd};

use crate::error::{IoContext, Result, bail};
use crate::netif::egress::Binding;
use crate::netif::{Interface, route};
use crate::sys::process::CloseOnFork;
use crate::sys::socket::Socket;
use crate::wire::control::Role;
use crate::wire::handle::{ConnectHandle, ListenerIdentity};
use crate::wire::message::StreamAddress;
use crate::{sys, thread};

const MAX_EVENTS_PER_POLL: usize = 256;

/// This process's listeners and sessions, and the thread that serves them.
pub struct ControlPlane {
    identity: ListenerIdentity,
    socket_config: SocketConfig,
    listeners: InterfaceListeners,
    address_book: Arc<AddressBook>,
    /// Held only across calls that do not block.
    reactor: Mutex<Reactor>,
    /// An eventfd that interrupts the reactor thread's `epoll_wait`.
    wake_fd: CloseOnFork<OwnedFd>,
}

impl ControlPlane {
    /// Listens on each of `interfaces`, and starts a thread that runs until the process exits.
    pub fn start_reactor(interfaces: &[Interface], config: ControlConfig) -> Result<Arc<Self>> {
        let identity = ListenerIdentity::generate_identity();
        let mut listen_sockets = Vec::new();
        let listeners =
            InterfaceListeners::open_listeners(interfaces, &config, &mut listen_sockets)?;
        let address_book = Arc::new(listeners.build_address_book(&identity));
        let (poll, reactor, wake_fd) =
            create_reactor(identity, address_book.clone(), listen_sockets, &config)
                .context("create the control plane's epoll instance")?;
        let control = Arc::new(Self {
            identity,
            socket_config: config.socket,
            listeners,
            address_book,
            reactor: reactor.into(),
            wake_fd,
        });
        route::open_shared_socket();
        control.clone().spawn_reactor_thread(poll).context("start a thread")?;
        Ok(control)
    }

    fn spawn_reactor_thread(self: Arc<Self>, mut poll: CloseOnFork<mio::Poll>) -> io::Result<()> {
        let mut events = mio::Events::with_capacity(MAX_EVENTS_PER_POLL);
        thread::spawn_loop("rustnet-control", move || {
            let deadline = self.reactor.lock().update_wake_time();
            let timeout =
                deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            // The only failure is EINTR, which leaves `events` empty.
            _ = poll.poll(&mut events, timeout);
            let tokens = events.iter().map(mio::event::Event::token);
            self.reactor.lock().process_events(tokens, Instant::now());
        })
    }

    /// Calls `update` with the reactor and the time, and wakes the reactor thread if that has added
    /// an earlier deadline. `wake_fd` is edge-triggered, so it is never read.
    fn update_reactor(&self, update: impl FnOnce(&mut Reactor, Instant)) {
        let mut reactor = self.reactor.lock();
        update(&mut reactor, Instant::now());
        if reactor.take_wakeup() {
            drop(reactor);
            _ = rustix::io::write(&*self.wake_fd, &1_u64.to_ne_bytes());
        }
    }

    /// Calls `on_readable` on the reactor thread, with the reactor locked, whenever `source` becomes
    /// readable.
    pub fn watch_fd(
        &self,
        source: &impl AsRawFd,
        on_readable: impl Fn() + Send + 'static,
    ) -> io::Result<()> {
        self.reactor.lock().add_watcher(source, Box::new(on_readable))
    }

    /// Passes each later identity and stall report of a peer to `observer`.
    pub fn set_peer_observer(&self, observer: PeerObserver) {
        self.reactor.lock().set_peer_observer(observer);
    }

    /// Returns the status of session `key`, or `None` if it has ended or has no connection.
    pub fn get_session_status(&self, key: SessionKey) -> Option<session::ChannelStatus> {
        self.reactor.lock().get_session_status(key)
    }

    /// Sends `text` to the observer at the other end of session `key`. Returns whether it was queued.
    pub fn send_stall_report(&self, key: SessionKey, text: &str) -> bool {
        let mut is_queued = false;
        self.update_reactor(|reactor, now| is_queued = reactor.send_stall_report(key, text, now));
        is_queued
    }

    /// Opens a connection to the listener of `handle`, and returns the sender's endpoint at once.
    /// Its messages are buffered until the channel to the peer is connected.
    pub fn connect_endpoint(
        self: &Arc<Self>,
        handle: ConnectHandle,
    ) -> Result<Arc<ControlEndpoint>> {
        let is_same_host = handle.identity.boot_id == self.identity.boot_id;
        if !is_same_host && handle.iter_addresses().all(|address| address.ip().is_loopback()) {
            bail!(
                InvalidUsage,
                "{} is another host and listens only on loopback. Set NCCL_SOCKET_IFNAME there to \
                 an interface that {} can reach",
                handle.decode_host_name(),
                sys::get_host_name()
            );
        }
        let id = EndpointId { connection_id: generate_nonzero_id(), role: Role::Sender };
        let event_queue = Arc::<EndpointQueue>::default();
        self.update_reactor(|reactor, now| {
            reactor.open_sender(id, event_queue.clone(), &handle, now)
        });
        Ok(ControlEndpoint::new(self, handle, id, event_queue))
    }

    /// Returns where this host accepts the streams of `device_index`. `peer_ip` is the sender's
    /// address on the control channel, which approximates the source address of its streams.
    fn get_stream_address(&self, device_index: usize, peer_ip: Option<IpAddr>) -> StreamAddress {
        let listener = self.listeners.get_device_listener(device_index);
        let needs_device_binding =
            peer_ip.is_some_and(|ip| listener.interface.plan_egress(ip).binding == Binding::Device);
        let device_bound_port = if needs_device_binding {
            listener.get_device_bound_port(&self.socket_config, &self.reactor)
        } else {
            None
        };
        StreamAddress { address: listener.address, device_bound_port }
    }
}

/// Returns an epoll instance, a reactor that accepts on `listen_sockets`, and the eventfd that
/// wakes it.
fn create_reactor(
    identity: ListenerIdentity,
    address_book: Arc<AddressBook>,
    listen_sockets: Vec<Socket>,
    config: &ControlConfig,
) -> io::Result<(CloseOnFork<mio::Poll>, Reactor, CloseOnFork<OwnedFd>)> {
    let poll = mio::Poll::new()?;
    let wake_fd = CloseOnFork::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
    let registry = CloseOnFork::new(poll.registry().try_clone()?);
    let mut reactor = Reactor::new(registry, identity, address_book, config);
    reactor.add_watcher(&*wake_fd, Box::new(|| {}))?;
    listen_sockets.into_iter().try_for_each(|socket| reactor.add_listener(socket))?;
    Ok((CloseOnFork::new(poll), reactor, wake_fd))
}

/// Returns a random connection id or listener token.
fn generate_nonzero_id() -> u64 {
    sys::generate_random::<u64>() | 1
}
