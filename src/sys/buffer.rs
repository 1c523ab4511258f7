//! Memory that NICs, GPUs and the kernel access outside Rust's aliasing rules.
//!
//! An [`AddressRange`] is only an address and a length, so safe code cannot access freed memory
//! through one:
//!
//! ```compile_fail,E0133
//! use rustnet::sys::buffer::{AnonymousMapping, write_bytes};
//! let dangling = AnonymousMapping::new(1 << 20).unwrap().range();
//! write_bytes(dangling, &[1]);
//! ```

use std::arch::asm;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, ptr, slice};

use memmap2::{Advice, MmapMut, MmapRaw};

use super::address_range::AddressRange;

/// The size of a line of NCCL's LL128 protocol. Its last word is a flag that a GPU kernel may be
/// polling.
pub const LL128_LINE_BYTES: usize = 128;
/// The size of that flag, and of an atomic store.
pub const WORD_BYTES: usize = 8;
const CACHE_LINE_BYTES: usize = 64;
/// The prefetch distance: about as many cache misses as a core can have outstanding.
const PREFETCH_BYTES: usize = 16 * CACHE_LINE_BYTES;

/// Copies `bytes` to the start of `destination`.
///
/// # Safety
/// `destination` must be writable host memory, with no Rust reference into it.
pub unsafe fn write_bytes(destination: AddressRange, bytes: &[u8]) {
    assert!(bytes.len() <= destination.len());
    // SAFETY: the bytes fit, and the caller guarantees that `destination` is writable.
    unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), destination.as_mut_ptr(), bytes.len()) }
}

/// As [`write_bytes()`], for a buffer that a GPU kernel polls: each 8-byte word is stored
/// atomically, and the last word of each LL128 line after the others. `memcpy` guarantees neither.
///
/// # Safety
/// As for [`write_bytes()`].
pub unsafe fn write_in_order(destination: AddressRange, bytes: &[u8]) {
    assert!(bytes.len() <= destination.len());
    if !destination.start().is_multiple_of(WORD_BYTES) {
        // SAFETY: the same contract.
        return unsafe { write_bytes(destination, bytes) };
    }
    let (words, trailing_bytes) = bytes.as_chunks::<WORD_BYTES>();
    prefetch_for_write(destination.get_subrange(0, PREFETCH_BYTES.min(bytes.len())));
    let (ll128_lines, offsets) =
        (words.chunks(LL128_LINE_BYTES / WORD_BYTES), (0..).step_by(LL128_LINE_BYTES));
    for (ll128_line, offset) in ll128_lines.zip(offsets) {
        prefetch_for_write(
            destination
                .get_subrange(0, bytes.len())
                .get_subrange(offset + PREFETCH_BYTES, LL128_LINE_BYTES),
        );
        for (word, offset) in ll128_line.iter().zip((offset..).step_by(WORD_BYTES)) {
            // SAFETY: the word is aligned and inside the target, as checked above.
            let target_word =
                unsafe { AtomicU64::from_ptr(destination.as_mut_ptr().add(offset).cast()) };
            target_word.store(u64::from_ne_bytes(*word), Ordering::Release);
        }
    }
    // SAFETY: the same contract, for the rest of the target.
    unsafe { write_bytes(destination.skip_bytes(words.len() * WORD_BYTES), trailing_bytes) }
}

/// Prefetches the cache lines of `range` in exclusive state. A GPU that polls them keeps revoking
/// that state, and ordered stores alone would wait for each cache line in turn.
#[inline(always)]
fn prefetch_for_write(range: AddressRange) {
    for line_address in (range.start()..range.end()).step_by(CACHE_LINE_BYTES) {
        // SAFETY: a prefetch changes no memory, and does not fault.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!("prefetchw [{}]", in(reg) line_address, options(nostack, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            asm!("prfm pstl1keep, [{}]", in(reg) line_address, options(nostack, preserves_flags));
        }
    }
}

/// Copies `source` to the start of `destination`, with [`write_in_order`] if `is_ordered` is set.
///
/// # Safety
/// As for [`write_bytes()`]. `source` must be readable host memory that nothing writes to
/// meanwhile.
pub unsafe fn copy_bytes(destination: AddressRange, source: AddressRange, is_ordered: bool) {
    if source.is_empty() {
        return;
    }
    // SAFETY: the caller guarantees that `source` is readable and `destination` is writable.
    unsafe {
        let bytes = borrow_slice(source);
        if is_ordered {
            write_in_order(destination, bytes)
        } else {
            write_bytes(destination, bytes)
        }
    }
}

/// Borrows `range` for reading.
///
/// # Safety
/// `range` must be readable host memory that is not empty, and that nothing writes to during `'a`.
pub unsafe fn borrow_slice<'a>(range: AddressRange) -> &'a [u8] {
    // SAFETY: the contracts are the same.
    unsafe { slice::from_raw_parts(range.as_mut_ptr(), range.len()) }
}

/// Borrows `range` for writing.
///
/// # Safety
/// `range` must be writable host memory that is not empty, and that nothing else accesses during `'a`.
pub unsafe fn borrow_slice_mut<'a>(range: AddressRange) -> &'a mut [u8] {
    // SAFETY: the contracts are the same.
    unsafe { slice::from_raw_parts_mut(range.as_mut_ptr(), range.len()) }
}

/// A private, zero-filled mapping. Its pages hold no other data, so registering them exposes
/// nothing else.
pub struct AnonymousMapping(MmapRaw);

impl AnonymousMapping {
    /// Maps `len` bytes, which forked children do not inherit.
    pub fn new(len: usize) -> io::Result<Self> {
        let mapping = MmapMut::map_anon(len)?;
        // A fork would make them copy-on-write under the NIC on older kernels.
        mapping.advise(Advice::DontFork)?;
        Ok(Self(mapping.into()))
    }

    /// The mapping's addresses, which are valid until it is dropped.
    pub fn range(&self) -> AddressRange {
        let range = AddressRange::new(self.0.as_mut_ptr().expose_provenance(), self.0.len());
        range.expect("a mapping lies inside the address space")
    }

    /// Copies `bytes` to the start of the mapping. Panics if they do not fit.
    pub fn write_bytes(&mut self, bytes: &[u8]) {
        // SAFETY: the mapping is writable, and `&mut self` excludes every reference into it.
        unsafe { write_bytes(self.range(), bytes) }
    }

    /// The mapping as 8-byte words, which a device may write at any time.
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned, initialized and lives as long as `self`. Atomics
        // allow it to change at any time.
        unsafe { slice::from_raw_parts(self.0.as_mut_ptr().cast(), self.0.len() / WORD_BYTES) }
    }

    /// Copies the content. The copy is consistent only if no transfer is writing to the mapping.
    pub fn to_vec(&self) -> Vec<u8> {
        self.words().iter().flat_map(|word| word.load(Ordering::Acquire).to_ne_bytes()).collect()
    }
}
