//! The frames on the control socket of a session.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::handle::{BootId, ConnectHandle, PeerId};
use super::message::ControlMessage;

/// The maximum size of a frame, excluding its 4-byte length prefix.
pub const MAX_FRAME_BYTES: usize = 64 << 10;

/// `Message`, `Shutdown` and `Probe` are numbered from 0 in each direction, and are sent again on each
/// new socket until they are acknowledged.
#[derive(Debug, Serialize, Deserialize)]
pub enum Frame {
    /// The first frame in each direction of a socket. The sender's selects the socket.
    Resume(Resume),
    /// The count of numbered frames that have been received.
    Ack(u64),
    /// A connection id, and a message of that connection.
    Message(u64, ControlMessage),
    /// The sender has closed its last connection, and ends the session.
    Shutdown,
    /// Requests only an immediate `Ack`.
    Probe,
}

/// Continues a session on a new socket.
#[derive(Debug, Serialize, Deserialize)]
pub struct Resume {
    /// Counts the sockets that the sender has selected. The highest is the one in use.
    pub socket_generation: u64,
    /// The number of the first numbered frame that follows.
    pub first_seq: u64,
    /// As in [`Frame::Ack`].
    pub received_count: u64,
    /// Where the process that sends this frame accepts a reconnect.
    pub listener: ListenerInfo,
}

/// Where a process accepts sockets.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListenerInfo {
    /// The process.
    pub id: PeerId,
    /// Its host.
    pub boot_id: BootId,
    /// Its listening addresses, in order of preference.
    pub addresses: Vec<SocketAddr>,
}

impl From<&ConnectHandle> for ListenerInfo {
    fn from(handle: &ConnectHandle) -> Self {
        let (id, boot_id) = (handle.identity.id, handle.identity.boot_id);
        Self { id, boot_id, addresses: handle.iter_addresses().collect() }
    }
}

/// Why a frame cannot be encoded or decoded.
#[derive(Clone, Debug, thiserror::Error)]
pub enum FrameError {
    /// The frame has this size in bytes.
    #[error("control frame of {0} bytes exceeds the limit of {MAX_FRAME_BYTES}")]
    TooLarge(usize),
    /// The body is not a frame.
    #[error("malformed control frame: {0}")]
    Malformed(postcard::Error),
}

impl Frame {
    /// Returns the frame's length prefix and body.
    pub fn encode_frame(&self) -> Result<Vec<u8>, FrameError> {
        let body = postcard::to_stdvec(self).map_err(FrameError::Malformed)?;
        if body.len() > MAX_FRAME_BYTES {
            return Err(FrameError::TooLarge(body.len()));
        }
        Ok([&(body.len() as u32).to_le_bytes(), &body[..]].concat())
    }

    /// Consumes one frame from the front of `input`. Returns `None`, and consumes nothing, if the
    /// frame is incomplete.
    pub fn decode_frame(input: &mut &[u8]) -> Result<Option<Self>, FrameError> {
        let Some((length_prefix, remaining_bytes)) = input.split_first_chunk() else {
            return Ok(None);
        };
        let body_len = u32::from_le_bytes(*length_prefix) as usize;
        if body_len > MAX_FRAME_BYTES {
            return Err(FrameError::TooLarge(body_len));
        }
        let Some((body, remaining_bytes)) = remaining_bytes.split_at_checked(body_len) else {
            return Ok(None);
        };
        *input = remaining_bytes;
        postcard::from_bytes(body).map(Some).map_err(FrameError::Malformed)
    }
}
