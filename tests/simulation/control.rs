//! Each end's access to its reactor. It asserts that control messages arrive once and in order.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use rustnet::wire::control::{
    ConnectedStream, ControlEvent, ControlIo, StreamProvider, StreamRequest,
};
use rustnet::wire::message::ControlMessage;

use crate::faults::Trigger;
use crate::kernel::SocketId;
use crate::simulator::{SENDER, SharedSimulator, Side, Simulator, get_peer_side};
use crate::tcp_stream::SimulatedStream;

/// The id of the only connection.
pub const CONNECTION_ID: u64 = 1;

/// The socket of a `StreamReady` event, and whether it is on the requested interface.
type ReadyStream = Option<(SocketId, bool)>;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum EndpointState {
    #[default]
    Listening,
    Open,
    Closed,
}

#[derive(Default)]
pub struct Endpoint {
    pub state: EndpointState,
    events: VecDeque<(ControlEvent, ReadyStream)>,
    /// The stream of the last event, until it is taken.
    pub ready_stream: ReadyStream,
    /// The encoded messages that this end has sent and the peer's session has not delivered.
    pub undelivered_messages: VecDeque<Vec<u8>>,
}

/// Returns `None` for a `FaultReport`, which a session may replace with a later one.
fn encode_reliable_message(message: &ControlMessage) -> Option<Vec<u8>> {
    let is_reliable = !matches!(message, ControlMessage::FaultReport { .. });
    is_reliable.then(|| postcard::to_extend(message, Vec::new()).unwrap())
}

impl Simulator {
    /// Creates the sender's session, and opens the connection on it.
    pub fn open_sender(&mut self) {
        self.hosts[SENDER].endpoint.state = EndpointState::Open;
        self.update_reactor(SENDER, |reactor, simulator| {
            reactor.create_session(simulator);
            reactor.set_connection_count(simulator, 1);
            reactor.send_message(ControlMessage::Open { listener_token: 1 });
        });
    }

    fn send_message(&mut self, side: Side, message: ControlMessage) {
        if self.hosts[side].endpoint.state != EndpointState::Open {
            return;
        }
        self.trace_event(format_args!("side {side} sends {message:?}"));
        if let ControlMessage::Migrate(request) = &message {
            self.fire_trigger(Trigger::Migration(self.selection.commit_count));
            let leaves_tcp =
                self.selection.commit_count > 0 && self.selection.current_rail.is_none();
            if leaves_tcp && request.drain_count.is_none() {
                self.record_coverage("migration: from a degraded TCP path");
            }
            if self.has_unread_tcp_data() {
                self.record_coverage("migration: began with data in TCP socket buffers");
            }
        }
        match message {
            ControlMessage::StreamReport(_) | ControlMessage::PauseTag { is_paused: false, .. } => {
            }
            ControlMessage::PauseTag { .. } => {
                self.record_coverage("tcp: tag paused for unexpected messages");
            }
            _ => {
                self.control_message_count += 1;
                self.fire_trigger(Trigger::ControlMessage(self.control_message_count));
            }
        }
        self.hosts[side].endpoint.undelivered_messages.extend(encode_reliable_message(&message));
        self.update_reactor(side, |reactor, _| reactor.send_message(message));
    }

    /// Takes a message from the session of `side`.
    pub fn deliver_message(&mut self, side: Side, message: ControlMessage) {
        if let Some(message_bytes) = encode_reliable_message(&message) {
            let expected_bytes =
                self.hosts[get_peer_side(side)].endpoint.undelivered_messages.pop_front();
            // Only the refusal of a closed listener is sent with no endpoint.
            let is_refusal =
                expected_bytes.is_none() && matches!(message, ControlMessage::Close(_));
            assert!(
                is_refusal || expected_bytes == Some(message_bytes),
                "a control message was lost or repeated before {message:?}"
            );
        }
        self.deliver_event(side, ControlEvent::Message(message), None);
    }

    pub fn deliver_event(&mut self, side: Side, event: ControlEvent, stream: ReadyStream) {
        let endpoint = &mut self.hosts[side].endpoint;
        if endpoint.state == EndpointState::Open {
            endpoint.events.push_back((event, stream));
            self.wake_manager(side);
        } else if let Some((socket, _)) = stream {
            self.close_socket(socket);
        }
    }

    fn close_endpoint(&mut self, side: Side, error: Option<String>) {
        self.send_message(side, ControlMessage::Close(error));
        let previous_state =
            mem::replace(&mut self.hosts[side].endpoint.state, EndpointState::Closed);
        if previous_state == EndpointState::Open {
            self.update_reactor(side, |reactor, simulator| {
                reactor.cancel_stream_connects(simulator);
                reactor.set_connection_count(simulator, 0);
            });
        }
    }

    /// Closes the streams that the manager of `side` has not taken.
    pub fn drop_endpoint(&mut self, side: Side) {
        let endpoint = &mut self.hosts[side].endpoint;
        let queued_streams = mem::take(&mut endpoint.events).into_iter().map(|(_, stream)| stream);
        for (socket, _) in queued_streams.chain([endpoint.ready_stream.take()]).flatten() {
            self.close_socket(socket);
        }
    }
}

#[derive(Clone)]
pub struct SimulatedEndpoint {
    pub simulator: SharedSimulator,
    pub side: Side,
    /// May make NCCL's next call. It runs where the manager holds no lock, as NCCL's thread could.
    pub yield_to_nccl: Arc<dyn Fn() + Send + Sync>,
    pub is_comm_locked: Arc<dyn Fn() -> bool + Send + Sync>,
}

impl ControlIo for SimulatedEndpoint {
    fn send_message(&self, message: ControlMessage) {
        self.simulator.lock().send_message(self.side, message);
    }

    fn probe_channel(&self, probe_interval: Duration) {
        assert!(!(self.is_comm_locked)(), "a probe takes the reactor's lock under the comm's");
        self.simulator.lock().update_reactor(self.side, |reactor, simulator| {
            if let Some(session) = &mut reactor.session {
                session.send_probe(probe_interval, simulator.get_instant());
            }
        });
    }

    fn receive_event(&self) -> Option<ControlEvent> {
        (self.yield_to_nccl)();
        // Closes the previous event's stream if it was not taken.
        drop(self.take_stream());
        let endpoint = &mut self.simulator.lock().hosts[self.side].endpoint;
        let (event, stream) = endpoint.events.pop_front()?;
        endpoint.ready_stream = stream;
        Some(event)
    }

    fn close_connection(&self, error: Option<String>) {
        self.simulator.lock().close_endpoint(self.side, error);
    }
}

#[derive(Debug, thiserror::Error)]
#[error("no interface could be connected")]
pub struct ConnectFailed;

impl StreamProvider for SimulatedEndpoint {
    type Stream = SimulatedStream;
    type ConnectError = ConnectFailed;

    fn connect_stream(&self, request: StreamRequest) {
        let mut simulator = self.simulator.lock();
        if simulator.hosts[self.side].endpoint.state != EndpointState::Open {
            return;
        }
        simulator.trace_event(format_args!("connect {:?} {:?}", request.id, request.policy));
        if request.id.generation > 0 && request.id.stream_index == 0 {
            simulator.fire_trigger(Trigger::Reconnect(request.id.generation));
        }
        simulator.update_reactor(self.side, |reactor, simulator| {
            reactor.connect_stream(simulator, request);
        });
    }

    fn wake_manager(&self) {
        self.simulator.lock().wake_manager(self.side);
    }

    fn take_stream(&self) -> Option<Result<ConnectedStream<SimulatedStream>, ConnectFailed>> {
        let ready_stream = self.simulator.lock().hosts[self.side].endpoint.ready_stream.take();
        Some(ready_stream.ok_or(ConnectFailed).map(|(socket, is_preferred)| ConnectedStream {
            stream: SimulatedStream::new(&self.simulator, socket),
            is_preferred,
        }))
    }
}
