//! What a [`Session`](super::Session) and its driver tell each other.

use std::net::IpAddr;

use crate::control::retry::FailureKind;
use crate::wire::control::{ChannelOutage, ControlEvent, SocketClosure};
use crate::wire::frame::FrameError;
use crate::wire::message::ControlMessage;

/// The driver's name for an authenticated control socket. It must not be reused.
pub type SocketId = usize;

/// What the driver reports.
pub enum SessionEvent<'a> {
    /// A socket has completed its handshake. If this end connected it, the round has ended.
    SocketConnected {
        /// The new socket.
        socket_id: SocketId,
        /// Its remote address, which is now known to be the peer's.
        peer_ip: Option<IpAddr>,
    },
    /// A socket has received these bytes.
    BytesReceived(SocketId, &'a [u8]),
    /// A socket has ended, and the driver has closed it.
    SocketClosed(SocketId, SocketCloseReason),
    /// Answers [`SessionAction::CheckSocket`].
    SocketChecked {
        /// The socket.
        socket_id: SocketId,
        /// How many of the bytes written to it have no TCP acknowledgement.
        unacked_bytes: usize,
    },
    /// A kernel has accepted a socket of the round, and its process has not answered for a second.
    /// The round continues.
    KernelAccepted,
    /// Every attempt of the round has failed.
    RoundFailed(RoundFailure),
}

/// How a socket ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SocketCloseReason {
    /// A FIN or an RST arrived while the socket was working.
    ClosedByPeer(SocketClosure),
    /// Keepalive probes or retransmissions were not answered.
    TimedOut,
    /// Any other error.
    Failed,
}

/// The result of a round that connected no socket.
#[derive(Clone, Debug)]
pub struct RoundFailure {
    /// The most conclusive cause.
    pub kind: FailureKind,
    /// The addresses at which a TCP RST or another peer id answered. Unless the session
    /// [is closed by the peer](super::Session::is_closed_by_peer), the driver omits an answer over a
    /// route that has never carried the session.
    pub refused_ips: Vec<IpAddr>,
    /// Whether the interface of the session's newest socket has no carrier. The driver need check
    /// that only after a close by the peer.
    pub is_local_link_down: bool,
    /// Each attempt's error, only for display.
    pub description: String,
}

/// What the session asks of its driver.
#[derive(Debug)]
pub enum SessionAction {
    /// Race connects to the peer's addresses, until `SocketConnected` or `RoundFailed`.
    StartRound,
    /// Close the sockets of every round, except one that has sent its proof: the peer may have
    /// moved to that one.
    CancelRound,
    /// Answer with [`SessionEvent::SocketChecked`].
    CheckSocket(SocketId),
    /// Close the socket, and report nothing more about it.
    CloseSocket(SocketId),
    /// Give the message to the connection with this id.
    Deliver(u64, ControlMessage),
    /// Give the new status to every connection.
    Notify(ChannelStatus),
    /// Write what [`poll_transmit`](super::Session::poll_transmit) still has, close every socket,
    /// fail the remaining connections, and drop the session.
    End(SessionEndReason),
}

/// What a session knows about its peer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ChannelStatus {
    /// The peer's kernel answers, or no round has failed yet.
    Reachable,
    /// A round has failed.
    Down(ChannelOutage),
    /// A reconnect was refused at an address that is known to be the peer's. It says how the far
    /// end closed the last socket, if it did.
    PeerEnded(Option<SocketClosure>),
}

impl ChannelStatus {
    /// Whether this is [`Self::PeerEnded`].
    pub fn has_peer_ended(&self) -> bool {
        matches!(self, Self::PeerEnded(_))
    }
}

impl From<&ChannelStatus> for ControlEvent {
    fn from(status: &ChannelStatus) -> Self {
        match status {
            ChannelStatus::Reachable => Self::ChannelRestored,
            ChannelStatus::Down(outage) => Self::ChannelDown(outage.clone()),
            ChannelStatus::PeerEnded(socket_closure) => Self::PeerClosed(*socket_closure),
        }
    }
}

/// Why a session has ended.
#[derive(Clone, Debug, thiserror::Error)]
pub enum SessionEndReason {
    /// It has no connection, or the peer has dropped it.
    #[error("the peer has ended the session")]
    Closed,
    /// The first connect has given up. The text is only for display.
    #[error("{0}")]
    ConnectFailed(String),
    /// The peer has broken the protocol.
    #[error(transparent)]
    Protocol(#[from] ProtocolError),
}

/// An invalid frame from an authenticated peer.
#[derive(Clone, Debug, thiserror::Error)]
pub enum ProtocolError {
    /// The frame cannot be decoded.
    #[error(transparent)]
    Frame(#[from] FrameError),
    /// A socket did not begin with `Resume`, or had a second one.
    #[error("a control frame out of order")]
    UnexpectedFrame,
    /// The peer has acknowledged this many frames, which is more than were sent.
    #[error("an acknowledgement of {0} control frames, which were not all sent")]
    InvalidAck(u64),
    /// The peer has resumed at this frame, and an earlier one has not arrived.
    #[error("a resume at control frame {0}, which skips a frame")]
    SkippedFrame(u64),
}

/// Why a message was not queued.
#[derive(Debug, thiserror::Error)]
pub enum SendError {
    /// The message cannot be encoded.
    #[error("cannot send a control message in {0}. Report it as a bug")]
    Frame(#[from] FrameError),
    /// The replay buffer has reached its limit of this many bytes.
    #[error("the peer has not acknowledged {0} bytes of control messages")]
    ReplayBufferFull(usize),
}
