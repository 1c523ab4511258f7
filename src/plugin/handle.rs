//! The values that NCCL holds in place of pointers, so that a stale or foreign one causes an error
//! and not a crash.

use crate::error::{Error, Result, error};

const COMM_SHIFT: u32 = u32::BITS;
const KIND_SHIFT: u32 = COMM_SHIFT + OpaqueHandle::COMM_BITS;

/// From the top: a [`HandleKind`] in 3 bits, a comm id in 29, and an object id in 32.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct OpaqueHandle(pub usize);

/// What a handle refers to. No kind is 0, so no handle is null.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HandleKind {
    /// From `connect`.
    SendComm = 1,
    /// From `accept`.
    RecvComm,
    /// From `isend`.
    SendRequest,
    /// From `irecv`.
    RecvRequest,
    /// From `iflush`.
    FlushRequest,
    /// From `regMr`.
    Mr,
    /// From `listen`.
    Listener,
}

impl OpaqueHandle {
    /// The width of a comm id.
    pub const COMM_BITS: u32 = 29;

    /// Packs a handle. `comm_id` must fit in [`Self::COMM_BITS`].
    #[inline]
    pub fn new(kind: HandleKind, comm_id: u32, object_id: u32) -> Self {
        Self((kind as usize) << KIND_SHIFT | (comm_id as usize) << COMM_SHIFT | object_id as usize)
    }

    /// Whether the handle is of `kind`.
    #[inline]
    pub fn has_kind(self, kind: HandleKind) -> bool {
        self.0 >> KIND_SHIFT == kind as usize
    }

    /// Returns the handle if it is of `kind`, and else `ncclInvalidArgument`.
    #[inline]
    pub fn ensure_kind(self, kind: HandleKind) -> Result<Self> {
        if !self.has_kind(kind) {
            return Err(self.make_kind_error(kind));
        }
        Ok(self)
    }

    #[cold]
    #[inline(never)]
    fn make_kind_error(self, kind: HandleKind) -> Error {
        error!(InvalidArgument, "{:#x} is not a handle of the kind {kind:?}", self.0)
    }

    /// Whether the handle is of `kind`, and belongs to the comm `comm_id`.
    #[inline]
    pub fn belongs_to(self, kind: HandleKind, comm_id: u32) -> bool {
        self.0 >> COMM_SHIFT == Self::new(kind, comm_id, 0).0 >> COMM_SHIFT
    }

    /// The id of the comm that the object belongs to, or 0 for a listener.
    #[inline]
    pub fn comm_id(self) -> u32 {
        (self.0 >> COMM_SHIFT) as u32 % (1 << Self::COMM_BITS)
    }

    /// The sequence number of a request, or the id of an MR or a listener.
    #[inline]
    pub fn object_id(self) -> u32 {
        self.0 as u32
    }
}
