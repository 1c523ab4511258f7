//! The host memory of a path that the peer writes to: the CTS FIFO, and a table of message sizes.
//!
//! Both ends have the same layout. Each end fills a slot in its own buffer, and RDMA-writes it to
//! the same offset in the peer's: the receiver for a CTS, and the sender for a size.

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::{io, mem};

use super::cts_codec::CTS_WORDS;
use crate::ib::buffer_pool::PooledBuffer;
use crate::ib::hca::Hca;
use crate::sys::address_range::AddressRange;
use crate::sys::buffer::{AnonymousMapping, WORD_BYTES};
use crate::wire::cts::MAX_INFLIGHT;

/// The size of one slot of the CTS FIFO.
pub const CTS_BYTES: usize = CTS_WORDS * WORD_BYTES;
const CTS_FIFO_BYTES: usize = mem::offset_of!(ControlWords, message_sizes);
const CONTROL_BUFFER_BYTES: usize = size_of::<ControlWords>();

#[repr(C)]
struct ControlWords {
    cts_fifo: [[AtomicU64; CTS_WORDS]; MAX_INFLIGHT],
    message_sizes: [AtomicU64; MAX_INFLIGHT],
}

/// One end's control buffer. Its QPs must be destroyed before it is dropped.
pub struct ControlBuffer {
    /// Points into `allocation`, so that an access needs no lookup in the slab.
    words: NonNull<ControlWords>,
    range: AddressRange,
    allocation: PooledBuffer,
}

// SAFETY: `words` points to atomics, in memory that `allocation` owns.
unsafe impl Send for ControlBuffer {}

impl ControlBuffer {
    /// Allocates from the pool of `hca`, so that most connections register no memory.
    pub fn allocate_for_hca(hca: &Hca) -> io::Result<Self> {
        let allocation = hca.control_buffer_pool.allocate_buffer(CONTROL_BUFFER_BYTES)?;
        let (mapping, offset) = (allocation.slab_mapping(), allocation.offset());
        let words = &mapping.words()[offset / WORD_BYTES..][..CONTROL_BUFFER_BYTES / WORD_BYTES];
        let range = mapping.range().get_subrange(offset, CONTROL_BUFFER_BYTES);
        Ok(Self { words: NonNull::from(words).cast(), range, allocation })
    }

    #[inline(always)]
    fn words(&self) -> &ControlWords {
        // SAFETY: `allocate_for_hca` took the pointer from a slice of as many atomics, which `self`
        // keeps mapped.
        unsafe { self.words.as_ref() }
    }

    /// The memory to register, which other buffers share.
    #[inline(always)]
    pub fn slab_mapping(&self) -> &AnonymousMapping {
        self.allocation.slab_mapping()
    }

    /// The `len` bytes at `offset`, clamped to this buffer.
    #[inline(always)]
    pub fn get_subrange(&self, offset: usize, len: usize) -> AddressRange {
        self.range.get_subrange(offset, len)
    }

    /// The byte offset of the slot for the CTS at `fifo_position`, which counts without wrapping.
    pub fn get_cts_offset(fifo_position: u32) -> usize {
        fifo_position as usize % MAX_INFLIGHT * CTS_BYTES
    }

    /// The words of the slot for the CTS at `fifo_position`.
    #[inline(always)]
    pub fn get_cts_slot(&self, fifo_position: u32) -> &[AtomicU64; CTS_WORDS] {
        &self.words().cts_fifo[fifo_position as usize % MAX_INFLIGHT]
    }

    /// The byte offset of the message size for the receive buffer in `slot_index`.
    pub fn get_size_offset(slot_index: u8) -> usize {
        CTS_FIFO_BYTES + usize::from(slot_index) * WORD_BYTES
    }

    /// The size in bytes of the striped message for the receive buffer in `slot_index`.
    pub fn get_size_slot(&self, slot_index: u8) -> &AtomicU64 {
        &self.words().message_sizes[usize::from(slot_index)]
    }
}
