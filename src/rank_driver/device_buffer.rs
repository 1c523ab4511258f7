//! GPU memory and a CUDA stream for one rank's collectives.

use std::ops::Range;

use cudarc::driver::sys::CUstream;

use crate::sys::address_range::AddressRange;
use crate::sys::cuda::{self, CopyDirection, CopyRequest, CudaError, Stream};

const WORD_BYTES: usize = size_of::<u32>();

/// An array of `u32` words in GPU memory, which is freed when the process exits. Call its methods
/// inside `PrimaryContext::run_in_context`.
pub struct DeviceBuffer {
    memory: AddressRange,
    stream: Stream,
}

impl DeviceBuffer {
    /// Allocates `word_count` words, and creates a non-blocking stream.
    pub fn new(word_count: usize) -> Result<Self, CudaError> {
        let memory = cuda::allocate_leaked_range(word_count * WORD_BYTES)?;
        Ok(Self { memory, stream: Stream::new()? })
    }

    /// Returns the device addresses of the words at `indices`. Panics if they are out of bounds.
    pub fn get_address_range(&self, indices: Range<usize>) -> AddressRange {
        assert!(indices.end * WORD_BYTES <= self.memory.len());
        self.memory.get_subrange(indices.start * WORD_BYTES, indices.len() * WORD_BYTES)
    }

    /// The stream for all operations on this buffer.
    pub fn stream(&self) -> CUstream {
        self.stream.0
    }

    /// Blocks until all work on the stream has completed.
    pub fn synchronize_stream(&self) -> Result<(), CudaError> {
        self.stream.synchronize_stream()
    }

    /// Copies `words` to the GPU, starting at word `offset`, and waits for the copy.
    pub fn write_words(&self, offset: usize, words: &[u32]) -> Result<(), CudaError> {
        let request = CopyRequest {
            direction: CopyDirection::ToGpu,
            gpu_range: self.get_address_range(offset..offset + words.len()),
            host_address: words.as_ptr() as usize,
            is_ordered: false,
        };
        // SAFETY: `words` is as long as the GPU range, and outlives the synchronous copy.
        unsafe { self.stream.execute_copy(request) }
    }

    /// Fills `words` from the GPU, starting at word `offset`, and waits for the copy.
    pub fn read_words(&self, offset: usize, words: &mut [u32]) -> Result<(), CudaError> {
        let request = CopyRequest {
            direction: CopyDirection::FromGpu,
            gpu_range: self.get_address_range(offset..offset + words.len()),
            host_address: words.as_mut_ptr() as usize,
            is_ordered: false,
        };
        // SAFETY: as in `write_words`.
        unsafe { self.stream.execute_copy(request) }
    }
}
