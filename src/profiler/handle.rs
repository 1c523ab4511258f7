//! The values that NCCL holds as profiler contexts and event handles.
//!
//! A handle is a set of bit fields, and never a pointer. NCCL passes handles of other processes
//! under PXN, and a shared proxy thread can pass those of a finalized communicator.

/// What a handle stands for. No user-space pointer has any of these in its top bits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum HandleKind {
    /// A communicator, or a `Group` event of it.
    Context = 1,
    /// A `CollApi`, `Coll` or `P2p` event.
    Operation,
    /// A `CollApi` event during graph capture, which is the parent of each replay.
    CapturedCall,
    /// A `ProxyOp` event that receives.
    ProxyRecv,
    /// A `ProxyOp` event that sends.
    ProxySend,
    /// The `ProxyStep` event of a send that waits only for the local GPU.
    FirstStep,
    /// A `KernelCh` event.
    Kernel,
}

/// A bit field of a 64-bit word.
#[derive(Clone, Copy)]
pub struct BitField {
    shift: u32,
    bit_count: u32,
}

impl BitField {
    /// The lowest `bit_count` bits.
    pub const fn new(bit_count: u32) -> Self {
        Self { shift: 0, bit_count }
    }

    /// Returns the `bit_count` bits above this field.
    pub const fn append_field(self, bit_count: u32) -> Self {
        assert!(self.shift + self.bit_count + bit_count <= u64::BITS);
        Self { shift: self.shift + self.bit_count, bit_count }
    }

    /// The largest value that the field holds.
    pub const fn max_value(self) -> u64 {
        (1 << self.bit_count) - 1
    }

    /// Returns the field's value in `word`.
    #[inline(always)]
    pub const fn get(self, word: u64) -> u64 {
        word >> self.shift & self.max_value()
    }

    /// Returns `word` with the field set to the low bits of `value`.
    #[inline(always)]
    pub const fn set(self, word: u64, value: u64) -> u64 {
        word & !(self.max_value() << self.shift) | (value & self.max_value()) << self.shift
    }
}

/// The low bits of the operation's number.
pub const SEQ: BitField = BitField::new(26);
/// The discriminant of the operation's `Sequence`.
pub const SEQUENCE_KIND: BitField = SEQ.append_field(2);
/// The peer of a proxy operation, or the data type of a captured call.
pub const DETAIL: BitField = SEQUENCE_KIND.append_field(14);
/// The index of the communicator's recorder.
pub const RECORDER_INDEX: BitField = DETAIL.append_field(10);
/// Counts the communicators that have used that recorder.
pub const GENERATION: BitField = RECORDER_INDEX.append_field(9);
const KIND: BitField = GENERATION.append_field(3);

/// A context or an event. The default is NCCL's null, which means "not interested".
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct EventHandle(pub u64);

impl EventHandle {
    /// Whether this is a handle of `kind`.
    #[inline(always)]
    pub fn is_kind(self, kind: HandleKind) -> bool {
        KIND.get(self.0) == kind as u64
    }

    /// Whether this is the handle of a `ProxyOp` event.
    #[inline(always)]
    pub fn is_proxy_op(self) -> bool {
        self.is_kind(HandleKind::ProxyRecv) || self.is_kind(HandleKind::ProxySend)
    }

    /// Returns a handle of `kind` with the same other fields.
    #[inline(always)]
    pub fn with_kind(self, kind: HandleKind) -> Self {
        Self(KIND.set(self.0, kind as u64))
    }

    /// Returns the value of `field`.
    #[inline(always)]
    pub fn get(self, field: BitField) -> u64 {
        field.get(self.0)
    }

    /// Returns this handle with `field` set to `value`.
    #[inline(always)]
    pub fn with_field(self, field: BitField, value: u64) -> Self {
        Self(field.set(self.0, value))
    }

    /// Returns the context of the communicator that this handle belongs to.
    #[inline(always)]
    pub fn to_context(self) -> Self {
        self.with_field(SEQ, 0)
            .with_field(SEQUENCE_KIND, 0)
            .with_field(DETAIL, 0)
            .with_kind(HandleKind::Context)
    }
}
