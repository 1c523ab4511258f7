//! The queues through which the reactor passes events and connections to other threads.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::control::error::TcpConnectError;
use crate::control::event_queue::EventQueue;
use crate::sys::socket::Socket;
use crate::wire::control::{ConnectedStream, ControlEvent, Role};

/// Identifies an endpoint in this process, which may hold both ends of one connection.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct EndpointId {
    /// The sender's random id, which every frame of the connection carries.
    pub connection_id: u64,
    /// Which end of the connection this is.
    pub role: Role,
}

/// The undelivered events of one endpoint.
pub type EndpointQueue = EventQueue<QueuedEvent>;

/// An event, and the socket that it announces.
pub struct QueuedEvent {
    /// What `ControlIo::receive_event` returns.
    pub event: ControlEvent,
    /// Set only with [`ControlEvent::StreamReady`].
    pub stream: Option<Result<ConnectedStream<Socket>, TcpConnectError>>,
}

/// The connections that senders have opened with one listener's handle.
#[derive(Default)]
pub struct Backlog {
    /// Those that have not been accepted, oldest first.
    pub pending_endpoints: Mutex<VecDeque<PendingEndpoint>>,
    /// Why this process cannot accept a socket.
    pub accept_error: OnceLock<String>,
}

/// The receiver's endpoint of a connection that has not been accepted.
pub struct PendingEndpoint {
    /// Its id in the reactor.
    pub id: EndpointId,
    /// Collects events from the moment of the sender's `Open`.
    pub event_queue: Arc<EndpointQueue>,
}
