//! The clear-to-send (CTS) message, and the limits on which both ends of a connection rely.

use rustnet_bindings::nccl::NCCL_NET_MAX_REQUESTS;
use serde::{Deserialize, Serialize};

/// The maximum size of one message.
pub const MAX_MESSAGE_BYTES: usize = 1 << 30;
/// The maximum number of buffers in one `irecv`, reported to NCCL as `maxRecvs`.
pub const MAX_RECVS: usize = 8;
/// The maximum number of incomplete sends, or receive buffers, of one comm.
pub const MAX_INFLIGHT: usize = NCCL_NET_MAX_REQUESTS as usize * MAX_RECVS;
/// The maximum number of local ports that one path uses.
pub const MAX_RAILS: usize = 8;

/// A buffer's MR key on each rail: lkeys for a send, and rkeys for a receive.
pub type RailKeys = [u32; MAX_RAILS];

/// Tells the sender that a receive buffer is posted, like NCCL's `ncclIbSendFifo`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cts {
    /// The buffer's sequence number in posting order. It continues across migrations.
    pub seq: u32,
    /// The tag that a send must have to match this buffer.
    pub tag: i32,
    /// Whether this is the last buffer of its `irecv`.
    pub ends_group: bool,
    /// The size of the buffer in bytes.
    pub capacity_bytes: u32,
    /// The virtual address of the buffer in the receiver.
    pub address: u64,
    /// The buffer's rkey on each rail.
    pub rkeys: RailKeys,
}

impl AsRef<Cts> for Cts {
    fn as_ref(&self) -> &Cts {
        self
    }
}
