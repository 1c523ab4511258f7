//! The interface between one end of a connection and the control plane.
//!
//! Events are plain data. `control` implements the traits with sockets, and the simulation with queues.

use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::handle::StreamId;
use super::message::{ControlMessage, StreamAddress};
use crate::config::Settings;

/// Returns the sum of the delays between the connect retries of NCCL's Socket transport.
pub fn compute_socket_retry_budget(settings: &Settings) -> Duration {
    const MAX_BUDGET: Duration = Duration::from_secs(86_400);
    let retry_count = u64::from(settings.socket_retry_cnt);
    let step_count = retry_count * (retry_count + 1) / 2;
    Duration::from_millis(step_count.saturating_mul(settings.socket_retry_sleep_msec))
        .min(MAX_BUDGET)
}

/// Returns how long a connect waits for an outage to end: the peer timeout, or NCCL's retries if
/// those take longer.
pub fn compute_connect_timeout(settings: &Settings) -> Duration {
    settings.peer_timeout.max(compute_socket_retry_budget(settings))
}

/// Which end of a connection this is. Payload goes from the sender to the receiver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// The end that called `connect`.
    Sender,
    /// The end that called `accept`.
    Receiver,
}

/// What the control plane delivers to one end of a connection.
pub enum ControlEvent {
    /// A message from the other end.
    Message(ControlMessage),
    /// A payload stream was accepted, or its connect ended. [`StreamProvider::take_stream`] returns
    /// the result.
    StreamReady(StreamId),
    /// A reconnect has failed, and others will follow. Messages are kept until then. The peer may
    /// be alive, and reachable over RDMA.
    ChannelDown(ChannelOutage),
    /// A reconnect was refused at the peer's address, so its process has exited, or a firewall
    /// sends RSTs. Reconnects continue. It says how the far end closed the last socket, if it did.
    PeerClosed(Option<SocketClosure>),
    /// The peer's kernel answers again, which withdraws `ChannelDown` and `PeerClosed`.
    ChannelRestored,
    /// The channel has ended permanently, for this reason.
    ChannelFailed(String),
}

/// The segment with which the far end closed a control socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SocketClosure {
    /// A FIN, from an ending process or from a proxy.
    Fin,
    /// An RST, from an ending process that had unread input, or from a firewall.
    Reset,
}

/// A period in which the control channel cannot be reconnected.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ChannelOutage {
    /// Counts the outages of the session, from 1.
    pub outage_number: u32,
    /// When the channel last worked.
    pub start_time: Instant,
    /// Whether the deletion of the peer's pod explains it: the far end closed a working socket as
    /// an ending process does, and the local link has been up since.
    pub is_closed_by_peer: bool,
    /// Whether reconnects have kept failing for long enough after that close to give the peer up.
    /// The outage is reported again when this becomes true.
    pub is_close_confirmed: bool,
    /// Why the reconnect failed, only for display.
    pub cause: Arc<str>,
}

/// One end's access to the control channel. No method blocks.
pub trait ControlIo {
    /// Queues `message` for the other end, which receives messages in order.
    fn send_message(&self, message: ControlMessage);

    /// Makes the session find out whether its socket still reaches the peer's process. The
    /// connections of a session share their probes: one within most of `probe_interval`, the caller's
    /// time between calls, is not repeated.
    fn probe_channel(&self, probe_interval: Duration);

    /// Returns the oldest undelivered event.
    fn receive_event(&self) -> Option<ControlEvent>;

    /// Sends [`ControlMessage::Close`] with `error`. Nothing is sent or received afterwards.
    fn close_connection(&self, error: Option<String>);
}

/// Which address pairs a connect tries, and for how long.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConnectPolicy {
    /// A first connect, which repeats its rounds through an outage.
    Retry,
    /// One round that races every allowed address pair. It gives up after about 1 s, so that the
    /// next round sends new SYNs. Once the peer's kernel has accepted a socket, the round waits for
    /// as long as that kernel is reachable, since the peer process may be stopped.
    AnyAddress,
    /// As `AnyAddress`, but only over the requested address.
    PreferredAddress,
}

/// The parameters of [`StreamProvider::connect_stream`].
#[derive(Clone, Copy, Debug)]
pub struct StreamRequest {
    /// The id that both ends get in [`ControlEvent::StreamReady`].
    pub id: StreamId,
    /// The local device whose interface is the preferred source.
    pub device_index: usize,
    /// The preferred address of the receiver.
    pub address: StreamAddress,
    /// Which other address pairs to try, and for how long.
    pub policy: ConnectPolicy,
    /// `TCP_MAXSEG`, which is set before the connect.
    pub max_segment_bytes: Option<u16>,
}

/// The result of a successful connect or accept.
pub struct ConnectedStream<Stream> {
    /// The authenticated stream.
    pub stream: Stream,
    /// Whether it is on the requested interfaces, with any binding. Always true at the receiver.
    pub is_preferred: bool,
}

/// A control endpoint that also opens the byte streams of a TCP path.
pub trait StreamProvider: ControlIo {
    /// A connected and authenticated byte stream.
    type Stream;
    /// Why a connect failed.
    type ConnectError: Display;

    /// Starts to connect a stream. The sender gets one [`ControlEvent::StreamReady`] in any case,
    /// and the receiver gets one on success.
    fn connect_stream(&self, request: StreamRequest);

    /// Has this connection's manager polled soon, and with it the path's health check. Unlike a send,
    /// it allocates nothing and does not wait for the reactor.
    fn wake_manager(&self);

    /// Takes the stream of the [`ControlEvent::StreamReady`] that [`ControlIo::receive_event`]
    /// returned last. The next `receive_event` closes a stream that was not taken.
    fn take_stream(&self) -> Option<Result<ConnectedStream<Self::Stream>, Self::ConnectError>>;
}
