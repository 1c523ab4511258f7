//! The traits through which a connection uses a path, whether RDMA or TCP.
//!
//! A path moves messages into buffers and reports their completion. It keeps no state that the
//! connection could not give to another path, and accesses no buffer after it is dropped.

use std::any::Any;
use std::time::{Duration, Instant};

use super::fault::PathFault;
use crate::sys::address_range::AddressRange;
use crate::wire::cts::{Cts, RailKeys};
use crate::wire::handle::StreamId;
use crate::wire::message::StreamReport;

/// The transport of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PathKind {
    /// RDMA writes into registered host or GPU memory.
    Rdma,
    /// TCP streams, which carry only host memory.
    Tcp,
}

/// The properties of a path, which do not change during its life.
#[derive(Clone, Debug)]
pub struct PathInfo {
    /// The transport.
    pub kind: PathKind,
    /// For each rail, the index of its local port in the list from which the path was created.
    pub port_indices: Vec<usize>,
}

impl PathInfo {
    /// The properties of every TCP path.
    pub const TCP: &'static Self = &Self { kind: PathKind::Tcp, port_indices: Vec::new() };
}

/// An out-of-band event for the current path.
#[derive(Clone, Copy, Debug)]
pub enum TransportEvent {
    /// The state of the receiver's TCP streams.
    StreamReport(StreamReport),
    /// The peer has closed its comm, or its process has ended.
    PeerClosed,
    /// The receiver's flow control for one tag.
    PauseTag {
        /// The tag of the sends.
        tag: i32,
        /// Whether to pause or to resume them.
        is_paused: bool,
    },
    /// A TCP stream was accepted, or its connect has ended.
    StreamReady(StreamId),
}

/// How far a path's sends have got, beyond what their completion shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeliveryState {
    /// The receiver has them all, or has closed.
    Delivered,
    /// They are in socket buffers, which a reset would discard.
    Unacknowledged,
    /// They are waiting for the network, and may need a reconnect.
    InTransit,
}

/// A receive buffer to post.
#[derive(Clone, Copy)]
pub struct RecvDescriptor {
    /// Describes the buffer to the sender.
    pub cts: Cts,
    /// The memory that receives the message.
    pub buffer: AddressRange,
    /// Whether an LL or LL128 kernel may be polling the buffer, so that its bytes must be placed in
    /// order.
    pub is_gpu_polled: bool,
}

impl AsRef<Cts> for RecvDescriptor {
    fn as_ref(&self) -> &Cts {
        &self.cts
    }
}

/// A message to post.
#[derive(Clone, Copy)]
pub struct SendDescriptor {
    /// The sequence number that [`SendPath::poll`] reports on completion.
    pub seq: u32,
    /// NCCL's tag.
    pub tag: i32,
    /// The payload.
    pub buffer: AddressRange,
    /// The lkey of `buffer` on each rail.
    pub lkeys: RailKeys,
    /// Whether the CPU can read `buffer`.
    pub is_host_memory: bool,
    /// The matched receive buffer, if the path [needs a CTS](SendPath::needs_cts).
    pub cts: Cts,
}

/// The methods that both ends of a path have.
pub trait Path: Send {
    /// The path's transport and local ports.
    fn path_info(&self) -> &PathInfo;

    /// Returns `self`, if a comm may call the path through its concrete type.
    fn as_any(&self) -> Option<&dyn Any> {
        None
    }

    /// Describes the path for messages, as in "RDMA, mlx5_0 to mlx5_1".
    fn describe_path(&self) -> String;

    /// Returns the names of the IP interfaces that carry a TCP path's payload, in order.
    fn find_interfaces(&self) -> Vec<String> {
        Vec::new()
    }

    /// Runs the slow checks, a few times a second. Returns how long posted data has been
    /// unacknowledged. With `should_probe_peer`, the peer's host may be down, and the path must
    /// test that.
    fn check_health(
        &mut self,
        now: Instant,
        should_probe_peer: bool,
    ) -> Result<Duration, PathFault>;

    /// Whether the path needs no polling until the next post or event. A comm with no request
    /// becomes parked only while this is true.
    fn is_quiescent(&self) -> bool {
        true
    }

    /// Whether the path is reconnecting, off its preferred interface, or limited to a reduced MSS.
    fn is_degraded(&self) -> bool {
        false
    }

    /// Whether the path has TCP streams, and has not seen them closed or reset.
    fn has_open_streams(&self) -> bool {
        false
    }

    /// How many times the path has reconnected beneath the migration protocol.
    fn reconnect_count(&self) -> u64 {
        0
    }

    /// How many payload bytes compression has kept off the wire.
    fn saved_bytes(&self) -> u64 {
        0
    }

    /// Consumes an out-of-band event.
    fn handle_event(&mut self, _event: TransportEvent) {}
}

/// The sender's end of a path.
pub trait SendPath: Path {
    /// Whether each send waits for a CTS. If not, the receiver matches tags.
    fn needs_cts(&self) -> bool {
        true
    }

    /// Takes the next CTS, in the order in which the receiver posted its buffers.
    fn poll_cts(&mut self) -> Option<Cts>;

    /// Whether a message of any size can be posted now.
    fn has_capacity(&self) -> bool {
        true
    }

    /// Whether `isend` should refuse new sends with this tag. A send that it has accepted must
    /// still be posted, or it would block the other tags behind it.
    fn is_tag_paused(&self, _tag: i32) -> bool {
        false
    }

    /// Whether data is waiting for the network, and not for the receiver. `is_posted` is true if a
    /// posted message has not been reported complete.
    fn has_unacked_data(&self, is_posted: bool) -> bool {
        is_posted
    }

    /// Returns how far the sends have got. The path must be polled until they are delivered.
    fn get_delivery_state(&self) -> DeliveryState {
        DeliveryState::Delivered
    }

    /// Starts to send `message`. The caller must have checked [`has_capacity`](Self::has_capacity).
    ///
    /// # Safety
    /// `message.buffer` must stay valid until [`poll`](Self::poll) reports the message or the path
    /// is dropped. It must be host memory if `message.is_host_memory`, and on a TCP path.
    #[allow(unsafe_code)]
    unsafe fn post_send(&mut self, message: &SendDescriptor) -> Result<(), PathFault>;

    /// Makes progress, and calls `on_complete` with the `seq` of each message that has completed.
    fn poll(&mut self, on_complete: &mut dyn FnMut(u32)) -> Result<(), PathFault>;
}

/// Is called with a buffer's [`Cts::seq`] modulo [`MAX_INFLIGHT`](crate::wire::cts::MAX_INFLIGHT),
/// and the size in bytes of the message that it has received.
pub type RecvCallback<'a> = &'a mut dyn FnMut(u8, usize);

/// The receiver's end of a path.
pub trait RecvPath: Path {
    /// Posts `buffers`, in order.
    ///
    /// # Safety
    /// Each buffer must stay writable, with no Rust reference into it, until its completion is
    /// reported or the path is dropped. It must be host memory on a TCP path.
    #[allow(unsafe_code)]
    unsafe fn post_recv(&mut self, buffers: &[RecvDescriptor]) -> Result<(), PathFault>;

    /// Makes progress, and calls `on_complete` for each buffer whose message has arrived.
    fn poll(&mut self, on_complete: RecvCallback<'_>) -> Result<(), PathFault>;

    /// Whether part of a message has arrived, on a path that can detect that.
    fn has_partial_message(&self) -> bool {
        false
    }

    /// Whether messages can still arrive after the sender has closed.
    fn delivers_after_peer_close(&self) -> bool {
        false
    }

    /// Reports every message that has arrived, even after a fault, and posts nothing.
    fn drain_completions(&mut self, _on_complete: RecvCallback<'_>) {}

    /// Ensures that no more data is placed, and reports every message that has arrived.
    fn fence_writes(&mut self, _on_complete: RecvCallback<'_>) {}
}
