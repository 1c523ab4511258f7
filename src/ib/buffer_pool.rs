//! A slab allocator for small host buffers that an HCA accesses.
//!
//! A slab is registered whole, so most buffers find their MR in the cache. Each HCA has its own
//! pool, because every HCA that registers a page pins it again.

use std::io;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::sys::buffer::AnonymousMapping;

/// The first slabs are small, to fit the lowest `RLIMIT_MEMLOCK`. Later ones grow with their count.
const MIN_BUFFERS_PER_SLAB: usize = 2;
const MAX_BUFFERS_PER_SLAB: usize = 32;

/// The slabs of one HCA. A slab is unmapped when its last buffer is dropped.
#[derive(Default)]
pub struct BufferPool {
    slabs: Mutex<Vec<Weak<Slab>>>,
}

struct Slab {
    mapping: AnonymousMapping,
    buffer_bytes: usize,
    free_offsets: Mutex<Vec<usize>>,
}

/// A buffer in a slab. It is not cleared, so it may hold the data of its previous user.
pub struct PooledBuffer {
    slab: Arc<Slab>,
    offset: usize,
}

impl BufferPool {
    /// Takes a free buffer of `buffer_bytes`, or maps a new slab.
    pub fn allocate_buffer(&self, buffer_bytes: usize) -> io::Result<PooledBuffer> {
        let mut slabs = self.slabs.lock();
        slabs.retain(|slab| slab.strong_count() > 0);
        let live_slabs = slabs.iter().rev().filter_map(Weak::upgrade);
        for slab in live_slabs.filter(|slab| slab.buffer_bytes == buffer_bytes) {
            let free_offset = slab.free_offsets.lock().pop();
            if let Some(offset) = free_offset {
                return Ok(PooledBuffer { slab, offset });
            }
        }
        let buffer_count = slabs.len().clamp(MIN_BUFFERS_PER_SLAB, MAX_BUFFERS_PER_SLAB);
        let free_offsets = (1..buffer_count).rev().map(|index| index * buffer_bytes).collect();
        let slab = Arc::new(Slab {
            mapping: AnonymousMapping::new(buffer_count * buffer_bytes)?,
            buffer_bytes,
            free_offsets: Mutex::new(free_offsets),
        });
        slabs.push(Arc::downgrade(&slab));
        Ok(PooledBuffer { slab, offset: 0 })
    }
}

impl PooledBuffer {
    /// The memory of the whole slab, which is what to register.
    #[inline(always)]
    pub fn slab_mapping(&self) -> &AnonymousMapping {
        &self.slab.mapping
    }

    /// The buffer's offset in the slab, in bytes.
    #[inline(always)]
    pub fn offset(&self) -> usize {
        self.offset
    }
}

impl Drop for PooledBuffer {
    fn drop(&mut self) {
        self.slab.free_offsets.lock().push(self.offset);
    }
}
