//! The control messages of a connection.
//!
//! The sender initiates. Connection setup, failover and failback all use this exchange:
//!
//! ```text
//! sender                           receiver
//! Open                        ->                    once, to enter the listener's backlog
//! Hello or PathInfoRequest    ->
//!                             <-   PathInfoReply
//! ConnectRequest              ->                    for each RDMA candidate
//!                             <-   ConnectReply or ConnectReject
//! Migrate or CancelMigration  ->
//!                             <-   MigrateAck       after Migrate, once the old path is fenced
//! ```

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::address::PortInfo;
use super::peer_info::PeerInfo;
use super::qp_connect::{ConnectError, ConnectReply, ConnectRequest};
use super::text::{serialize_optional_text, serialize_text};

/// A message on the control channel.
#[derive(Debug, Serialize, Deserialize)]
pub enum ControlMessage {
    /// Introduces the sender, and requests the first `PathInfoReply`.
    Hello(PeerInfo),
    /// Requests the receiver's current addresses, to begin a failover or failback.
    PathInfoRequest,
    /// Answers `Hello` or `PathInfoRequest`.
    PathInfoReply(PathInfoReply),
    /// Asks the receiver to connect QPs for a candidate path.
    ConnectRequest(ConnectRequest),
    /// The receiver's QPs are in RTS.
    ConnectReply(ConnectReply),
    /// The receiver could not connect its QPs.
    ConnectReject(ConnectError),
    /// Asks the receiver to fence the old path and to use a new one.
    Migrate(MigrateRequest),
    /// Ends path selection with no migration. The receiver drops its candidate path.
    CancelMigration,
    /// The receiver has fenced the old path.
    MigrateAck(RecvState),
    /// The receiver reports that its path has failed or stalled.
    FaultReport {
        /// The epoch of the path.
        epoch: u32,
        /// The fault, only for display.
        #[serde(serialize_with = "serialize_text")]
        cause: String,
        /// Whether the fabric did not deliver packets, so that advice on routing applies.
        is_unreachable: bool,
        /// How long the path has been stalled, or `None` if it has failed. Zero withdraws the report.
        unacked_duration: Option<Duration>,
    },
    /// TCP only: the state of the receiver's streams.
    StreamReport(StreamReport),
    /// TCP only: flow control for a tag whose unexpected messages accumulate at the receiver.
    PauseTag {
        /// The tag of the sends.
        tag: i32,
        /// Whether to pause or to resume them.
        is_paused: bool,
    },
    /// The number of messages that a closing receiver has received, acknowledged or not.
    FinalRecvCount(u64),
    /// The last message of one end, with its error if it failed.
    Close(#[serde(serialize_with = "serialize_optional_text")] Option<String>),
    /// Opens the connection whose id is in this frame.
    Open {
        /// The [token](super::handle::ConnectHandle::token) of the listener to connect to.
        listener_token: u64,
    },
    /// Requests a `Pong`.
    Ping,
    /// Answers `Ping`. An end that has failed or closed does not send it.
    Pong,
    /// The profiler's report on a stall, as JSON. It is for the peer process, and has no connection.
    StallReport(String),
}

/// The receiver's current addresses.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PathInfoReply {
    /// Introduces the receiver.
    pub peer_info: PeerInfo,
    /// Every RDMA port in order. An unusable port is a message with its name and the reason.
    pub ports: Vec<Result<PortInfo, String>>,
    /// The indices in `ports` of the device that NCCL chose.
    pub primary_ports: Vec<u8>,
    /// For each of `ports`, its PCI distance from that device. A lower value is nearer.
    pub port_distances: Vec<u8>,
    /// The addresses that accept TCP streams for that device.
    pub stream_addresses: Vec<StreamAddress>,
    /// The most TCP data streams that the receiver would use.
    pub data_stream_count: u8,
}

/// Where a receiver accepts the TCP streams of one device.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct StreamAddress {
    /// The address of the listening socket.
    pub address: SocketAddr,
    /// The port of a second listener, whose replies leave by the device's interface where routing
    /// would take another. It is unreachable if packets arrive on another interface.
    pub device_bound_port: Option<u16>,
}

impl From<SocketAddr> for StreamAddress {
    fn from(address: SocketAddr) -> Self {
        Self { address, device_bound_port: None }
    }
}

/// Sent when the receiver's streams change state, and to acknowledge frames on an idle path.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct StreamReport {
    /// The path, as in [`StreamId`](super::handle::StreamId).
    pub attempt_number: u32,
    /// The newest streams that the receiver has had.
    pub generation: u32,
    /// Every frame before this sequence number has arrived.
    pub arrived_seq: u32,
    /// The state of those streams.
    pub health: StreamHealth,
}

/// The state of a receiver's TCP streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StreamHealth {
    /// No fault has been seen.
    Healthy,
    /// The receiver's segments or probes are not acknowledged.
    Stalled,
    /// The receiver has closed the streams after a failure.
    Closed,
}

/// The sender's request to migrate the connection.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MigrateRequest {
    /// The new path.
    pub path_id: PathId,
    /// If the old path is healthy, the total message count that the receiver waits for first.
    pub drain_count: Option<u64>,
    /// For the log: why the new path is not the primary one, if it is not.
    #[serde(serialize_with = "serialize_optional_text")]
    pub reason: Option<String>,
}

/// Identifies a candidate path that the receiver has prepared.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum PathId {
    /// The QPs of the last `ConnectReply`.
    Rdma,
    /// A set of TCP streams.
    Tcp {
        /// The `attempt_number` in each stream's [`StreamId`](super::handle::StreamId).
        attempt_number: u32,
        /// Whether each send waits for a CTS.
        uses_cts: bool,
    },
}

/// The receiver's state after it has fenced the old path.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RecvState {
    /// The number of messages received since the connection was established.
    pub received_count: u64,
    /// The [`Cts::seq`](super::cts::Cts::seq) of each posted buffer that has received no message.
    pub empty_slot_seqs: Vec<u32>,
}
