//! Host buffers through which GPU memory is staged on a path that cannot access it.

#![allow(unsafe_code)]

use slab::Slab;

use super::background::DropQueue;
use super::registered_buffer::RegisteredBuffer;
use crate::error::{IoContext, Result};
use crate::sys::buffer::AnonymousMapping;

const MIN_BUFFER_BYTES: usize = 64 << 10;
/// A larger buffer is allocated for one message, and freed after it.
const MAX_POOLED_BUFFER_BYTES: usize = 4 << 20;
/// A message that would exceed this total waits, unless no other buffer is in use.
const MAX_BYTES_IN_USE: usize = 64 << 20;

/// One comm's bounce buffers. Pooled sizes are powers of two.
#[derive(Default)]
pub struct BouncePool {
    buffers: Slab<BounceBuffer>,
    free_keys: Vec<usize>,
    bytes_in_use: usize,
    /// The large buffers whose MRs have yet to be deregistered.
    freed_buffers: DropQueue<BounceBuffer>,
}

struct BounceBuffer {
    registration: RegisteredBuffer,
    _mapping: AnonymousMapping,
}

impl BounceBuffer {
    fn new(size_bytes: usize) -> Result<Self> {
        let mapping = AnonymousMapping::new(size_bytes)
            .context(format_args!("map {size_bytes} bytes for staging"))?;
        Ok(Self {
            // SAFETY: `mapping` lives as long as the registration, and nothing borrows its memory.
            registration: unsafe { RegisteredBuffer::from_host_range(mapping.range()) },
            _mapping: mapping,
        })
    }
}

impl Drop for BounceBuffer {
    /// The MR cache must drop its entry before the address can be mapped again.
    fn drop(&mut self) {
        self.registration.deregister_all_mrs();
    }
}

impl BouncePool {
    /// Whether a message holds a buffer.
    pub fn is_in_use(&self) -> bool {
        self.bytes_in_use > 0
    }

    /// Whether a message of `len` bytes may acquire a buffer now.
    pub fn has_capacity(&self, len: usize) -> bool {
        self.bytes_in_use == 0 || self.bytes_in_use + len <= MAX_BYTES_IN_USE
    }

    /// Returns the key of a buffer of at least `len` bytes, which is in use until
    /// [`Self::release_buffer`].
    pub fn acquire_buffer(&mut self, len: usize) -> Result<usize> {
        let size_bytes = if len > MAX_POOLED_BUFFER_BYTES {
            len
        } else {
            len.next_power_of_two().max(MIN_BUFFER_BYTES)
        };
        let has_size = |key: &usize| self.buffers[*key].registration.range.len() == size_bytes;
        let key = match self.free_keys.iter().rposition(has_size) {
            Some(free_index) => self.free_keys.swap_remove(free_index),
            None => self.buffers.insert(BounceBuffer::new(size_bytes)?),
        };
        self.bytes_in_use += size_bytes;
        Ok(key)
    }

    /// Returns the buffer for a `key` from [`Self::acquire_buffer`].
    pub fn get_mut(&mut self, key: usize) -> &mut RegisteredBuffer {
        &mut self.buffers[key].registration
    }

    /// Returns every buffer, whether in use or free.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut RegisteredBuffer> {
        self.buffers.iter_mut().map(|(_, buffer)| &mut buffer.registration)
    }

    /// Returns the buffer to the pool, or frees it. No NIC or copy may still access it.
    pub fn release_buffer(&mut self, key: usize) {
        let size_bytes = self.get_mut(key).range.len();
        self.bytes_in_use -= size_bytes;
        if size_bytes > MAX_POOLED_BUFFER_BYTES {
            let buffer = self.buffers.remove(key);
            if buffer.registration.may_have_mrs() {
                self.freed_buffers.push(buffer);
            }
        } else {
            self.free_keys.push(key);
        }
    }
}
