//! One outgoing socket, from its SYN to the end of its handshake.

use std::io;
use std::time::{Duration, Instant};

use super::socket::{self, read_to_length};
use crate::sys::socket::{Socket, map_would_block};
use crate::sys::tcp_state::count_unacked_bytes;
use crate::wire::handshake::{
    ClientHandshake, FinalExchange, HandshakeError, MAC_BYTES, REPLY_BYTES,
};

/// How long an accepted socket waits for the peer's kernel. It waits for the process indefinitely.
const KERNEL_TIMEOUT: Duration = Duration::from_secs(3);

/// A connect on one address pair.
pub struct Attempt {
    /// The index of the address pair.
    pub pair_index: usize,
    /// The socket.
    pub socket: Socket,
    /// When the SYN was sent.
    pub start_time: Instant,
    stage: HandshakeStage,
    received_bytes: Vec<u8>,
}

enum HandshakeStage {
    Connecting(ClientHandshake),
    AwaitingReply(ClientHandshake),
    AwaitingConfirmation(FinalExchange),
}

impl Attempt {
    /// `socket` must be connecting.
    pub fn new(
        pair_index: usize,
        socket: Socket,
        handshake: ClientHandshake,
        now: Instant,
    ) -> Self {
        let stage = HandshakeStage::Connecting(handshake);
        Self { pair_index, socket, start_time: now, stage, received_bytes: Vec::new() }
    }

    /// Whether a kernel has answered the SYN.
    pub fn is_accepted(&self) -> bool {
        !matches!(self.stage, HandshakeStage::Connecting(_))
    }

    /// Whether a kernel has acknowledged all that the handshake has sent.
    pub fn is_awaiting_process(&self) -> bool {
        self.is_accepted() && count_unacked_bytes(&self.socket).unwrap_or(0) == 0
    }

    /// Whether the proof has been sent, so that the peer may be using the socket.
    pub fn is_committed(&self) -> bool {
        matches!(self.stage, HandshakeStage::AwaitingConfirmation(_))
    }

    /// Advances the handshake, and returns whether it is complete.
    pub fn advance_handshake(&mut self) -> io::Result<Result<bool, HandshakeError>> {
        // The send buffer of a new socket takes each message whole.
        let send_bytes =
            |bytes: &[u8]| map_would_block(self.socket.send_with_flags(bytes, libc::MSG_NOSIGNAL));
        match &self.stage {
            HandshakeStage::Connecting(handshake) => {
                if send_bytes(handshake.hello())? > 0 {
                    socket::set_handshake_timeout(&self.socket, KERNEL_TIMEOUT);
                    self.stage = HandshakeStage::AwaitingReply(*handshake);
                }
            }
            HandshakeStage::AwaitingReply(handshake) => {
                if read_to_length(&self.socket, &mut self.received_bytes, REPLY_BYTES)? {
                    let exchange = match handshake.handle_reply(&self.received_bytes) {
                        Ok(exchange) => exchange,
                        Err(error) => return Ok(Err(error)),
                    };
                    send_bytes(&exchange.local_mac)?;
                    self.received_bytes.clear();
                    self.stage = HandshakeStage::AwaitingConfirmation(exchange);
                }
            }
            HandshakeStage::AwaitingConfirmation(exchange) => {
                if read_to_length(&self.socket, &mut self.received_bytes, MAC_BYTES)? {
                    let is_valid = exchange.verify_proof(&self.received_bytes);
                    return Ok(is_valid.then_some(true).ok_or(HandshakeError::InvalidReply));
                }
            }
        }
        Ok(Ok(false))
    }
}
