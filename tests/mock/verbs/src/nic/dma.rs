//! Batched reads and writes of registered memory.

use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Release};

use super::gpu::{self, GpuPages};

/// A range inside a live MR. Valid only while the NIC stays locked, or `key` stays registered.
#[derive(Clone)]
pub struct Extent {
    pub key: u32,
    pub address: u64,
    pub length_bytes: usize,
    pub gpu_pages: Option<Arc<GpuPages>>,
    pub is_corrupting: bool,
    pub tears_writes: bool,
}

impl Extent {
    /// Returns at most `length_bytes`, starting at `offset`.
    pub fn slice(&self, offset: usize, length_bytes: usize) -> Self {
        Self {
            address: self.address + offset as u64,
            length_bytes: length_bytes.min(self.length_bytes - offset),
            ..self.clone()
        }
    }

    /// Each direction uses a different `xor_mask`, so that a round trip does not undo the
    /// corruption.
    fn apply_corruption(&self, bytes: &mut [u8], xor_mask: u8) {
        if self.is_corrupting {
            bytes.iter_mut().for_each(|byte| *byte ^= xor_mask);
        }
    }
}

/// Bytes to be stored in `extent`.
pub struct Write {
    pub extent: Extent,
    pub bytes: Vec<u8>,
}

/// Returns the contents of each extent.
pub fn read_extents(extents: &[&Extent]) -> Vec<Vec<u8>> {
    let gpu_extents: Vec<_> =
        extents.iter().copied().filter(|extent| extent.gpu_pages.is_some()).collect();
    let mut gpu_payloads = gpu::read_extents(&gpu_extents).into_iter();
    let read_extent = |extent: &&Extent| {
        let mut bytes = match extent.gpu_pages {
            Some(_) => gpu_payloads.next().expect("one result for each extent"),
            None => {
                // SAFETY: the owner of an MR keeps its memory mapped.
                unsafe { slice::from_raw_parts(extent.address as *const u8, extent.length_bytes) }
                    .to_vec()
            }
        };
        extent.apply_corruption(&mut bytes, 0x11);
        bytes
    };
    extents.iter().map(read_extent).collect()
}

/// Writes GPU memory first, since a write to host memory may be the flag for that data.
pub fn write_extents(mut writes: Vec<Write>) {
    writes.iter_mut().for_each(|write| write.extent.apply_corruption(&mut write.bytes, 0x44));
    let (gpu_writes, host_writes): (Vec<_>, Vec<_>) =
        writes.into_iter().partition(|write| write.extent.gpu_pages.is_some());
    gpu::write_extents(&gpu_writes);
    host_writes.iter().for_each(store_words_in_order);
}

/// Stores whole words in ascending order. Readers that poll a flag rely on it, and `memcpy` does
/// not guarantee it.
fn store_words_in_order(write: &Write) {
    // SAFETY: the owner of an MR keeps its memory mapped, and any bytes are valid atomics.
    let (head, words, tail) = unsafe {
        slice::from_raw_parts(write.extent.address as *const AtomicU8, write.bytes.len())
            .align_to::<AtomicU64>()
    };
    let (head_bytes, remaining_bytes) = write.bytes.split_at(head.len());
    let (word_bytes, tail_bytes) = remaining_bytes.as_chunks();
    head.iter().zip(head_bytes).for_each(|(destination, &byte)| destination.store(byte, Release));
    words
        .iter()
        .zip(word_bytes)
        .for_each(|(destination, &word)| destination.store(u64::from_ne_bytes(word), Release));
    tail.iter().zip(tail_bytes).for_each(|(destination, &byte)| destination.store(byte, Release));
}
