//! One end of one connection, on the session that it shares with other connections.

use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::Duration;

use parking_lot::Mutex;

use super::ControlPlane;
use super::error::TcpConnectError;
use super::reactor::{EndpointId, EndpointQueue, QueuedEvent};
use crate::error::{Result, error};
use crate::sys;
use crate::sys::socket::Socket;
use crate::wire::control::{
    ConnectPolicy, ConnectedStream, ControlEvent, ControlIo, StreamProvider, StreamRequest,
};
use crate::wire::handle::{ConnectHandle, PeerId};
use crate::wire::message::{ControlMessage, StreamAddress};

/// A connection's access to the control plane. Dropping it closes the connection without an error.
pub struct ControlEndpoint {
    control: Arc<ControlPlane>,
    /// The handle of the receiver's listener.
    handle: ConnectHandle,
    id: EndpointId,
    event_queue: Arc<EndpointQueue>,
    /// The stream of the last event, until `take_stream` or the next `receive_event`.
    ready_stream: Mutex<Option<Result<ConnectedStream<Socket>, TcpConnectError>>>,
    closed_flag: OnceLock<()>,
}

impl ControlEndpoint {
    /// The reactor must already have an endpoint `id` that delivers to `event_queue`.
    pub(super) fn new(
        control: &Arc<ControlPlane>,
        handle: ConnectHandle,
        id: EndpointId,
        event_queue: Arc<EndpointQueue>,
    ) -> Arc<Self> {
        Arc::new(Self {
            control: control.clone(),
            handle,
            id,
            event_queue,
            ready_stream: Mutex::default(),
            closed_flag: OnceLock::new(),
        })
    }

    /// The id of the receiver's process.
    pub fn listener_id(&self) -> PeerId {
        self.handle.identity.id
    }

    /// Returns where the sender must connect the streams of local device `device_index`.
    pub fn get_stream_address(&self, device_index: usize) -> StreamAddress {
        let peer_ip = self.control.reactor.lock().get_peer_ip(self.id);
        self.control.get_stream_address(device_index, peer_ip)
    }

    /// Closes the connection and fails if this process cannot accept sockets. A connection that is
    /// being established would otherwise wait indefinitely.
    pub fn ensure_can_accept_sockets(&self) -> Result<()> {
        let Some(reason) = self.event_queue.accept_error.get() else { return Ok(()) };
        self.close_endpoint_once(Some(reason.clone()));
        Err(error!(System, "{reason}").mark_logged())
    }

    /// Sets the waker that each later event wakes.
    pub fn set_waker(&self, waker: Waker) {
        self.event_queue.set_waker(waker);
    }

    fn close_endpoint_once(&self, error: Option<String>) {
        if self.closed_flag.set(()).is_ok() {
            self.control
                .update_reactor(|reactor, now| reactor.remove_endpoint(self.id, error, now));
        }
    }
}

impl ControlIo for Arc<ControlEndpoint> {
    fn send_message(&self, message: ControlMessage) {
        if self.closed_flag.get().is_none() {
            self.control.update_reactor(|reactor, now| reactor.send_message(self.id, message, now));
        }
    }

    fn probe_channel(&self, probe_interval: Duration) {
        self.control
            .update_reactor(|reactor, now| reactor.probe_session(self.id, probe_interval, now));
    }

    fn receive_event(&self) -> Option<ControlEvent> {
        let (event, stream) = match self.event_queue.pop() {
            Some(QueuedEvent { event, stream }) => (Some(event), stream),
            None => (None, None),
        };
        *self.ready_stream.lock() = stream;
        event
    }

    fn close_connection(&self, error: Option<String>) {
        self.close_endpoint_once(error);
    }
}

impl StreamProvider for Arc<ControlEndpoint> {
    type Stream = Socket;
    type ConnectError = TcpConnectError;

    fn connect_stream(&self, request: StreamRequest) {
        let StreamRequest { device_index, address, policy, .. } = request;
        let (address_book, peer_ip) = (&self.control.address_book, address.address.ip());
        if policy == ConnectPolicy::Retry
            && let Some(fault) = address_book
                .select_source_interface(device_index, peer_ip)
                .plan_egress(peer_ip)
                .fault
        {
            tracing::warn!("on {}, {fault}. {}", sys::get_host_name(), fault.get_remedy());
        }
        let peer_listener = self.control.reactor.lock().get_peer_listener(self.id);
        let peer_listener = peer_listener.unwrap_or_else(|| (&self.handle).into());
        let preferred_address = Some((device_index, address));
        let pairs = match policy {
            ConnectPolicy::Retry => address_book.list_pairs(&peer_listener, preferred_address),
            ConnectPolicy::AnyAddress => {
                address_book.list_reconnect_pairs(&peer_listener, preferred_address)
            }
            ConnectPolicy::PreferredAddress => {
                address_book.list_device_pairs(device_index, address)
            }
        };
        self.control
            .update_reactor(|reactor, now| reactor.connect_stream(self.id, request, pairs, now));
    }

    fn wake_manager(&self) {
        self.event_queue.wake_consumer();
    }

    fn take_stream(&self) -> Option<Result<ConnectedStream<Socket>, TcpConnectError>> {
        self.ready_stream.lock().take()
    }
}

impl Drop for ControlEndpoint {
    fn drop(&mut self) {
        self.close_endpoint_once(None);
    }
}
