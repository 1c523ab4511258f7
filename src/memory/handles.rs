//! The `mhandle` values by which NCCL refers to registered buffers.

use super::registered_buffer::RegisteredBuffer;
use super::{BufferEntry, MemoryManager};
use crate::error::{Result, bail};

const INDEX_BITS: u32 = 20;
const INDEX_MASK: u32 = (1 << INDEX_BITS) - 1;

/// A buffer's index in the low 20 bits, and above it a generation that detects a stale handle.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct MrHandle(pub u32);

impl MemoryManager {
    /// Takes ownership of `buffer`, and returns its handle.
    pub fn insert(&mut self, buffer: RegisteredBuffer) -> Result<MrHandle> {
        let buffer_index = self.buffers.vacant_key() as u32;
        if buffer_index > INDEX_MASK {
            bail!(
                InvalidUsage,
                "more than {buffer_index} buffers are registered on one connection"
            );
        }
        self.generation = self.generation.wrapping_add(1);
        let handle = MrHandle(self.generation << INDEX_BITS | buffer_index);
        self.buffers.insert(BufferEntry { handle, buffer });
        Ok(handle)
    }

    /// Returns the index and the buffer of `handle`, unless it is stale.
    #[inline(always)]
    pub(super) fn find_buffer(&self, handle: MrHandle) -> Option<(usize, &RegisteredBuffer)> {
        let buffer_index = (handle.0 & INDEX_MASK) as usize;
        let entry = self.buffers.get(buffer_index).filter(|entry| entry.handle == handle)?;
        Some((buffer_index, &entry.buffer))
    }

    pub(super) fn resolve_index(&self, handle: MrHandle) -> Result<usize> {
        match self.find_buffer(handle) {
            Some((buffer_index, _)) => Ok(buffer_index),
            None => bail!(InvalidArgument, "the memory handle has been deregistered"),
        }
    }

    /// Whether an unfinished request uses the buffer of `handle`.
    pub fn is_in_use(&self, handle: MrHandle) -> Result<bool> {
        Ok(self.buffers[self.resolve_index(handle)?].buffer.transfer_count > 0)
    }

    /// Invalidates `handle`. The caller drops the result with no lock held, since `ibv_dereg_mr` is
    /// slow.
    pub(crate) fn remove(&mut self, handle: MrHandle) -> Result<RegisteredBuffer> {
        Ok(self.buffers.remove(self.resolve_index(handle)?).buffer)
    }
}
