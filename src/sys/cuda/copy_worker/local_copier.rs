//! Copies in the job's own CUDA context: the last resort, since they can queue behind the job's calls.

use std::mem::ManuallyDrop;

use crate::sys::cuda::stream::Stream;
use crate::sys::cuda::{CopyDirection, CopyRequest, CudaError, Gpu, PrimaryContext};

/// One worker thread's stream.
pub(super) struct LocalCopier {
    context: PrimaryContext,
    stream: ManuallyDrop<Stream>,
}

impl LocalCopier {
    /// The primary context of `gpu` must be active.
    pub fn new(gpu: Gpu) -> Result<Self, CudaError> {
        let context = PrimaryContext::retain_existing_context(gpu)?;
        let stream = ManuallyDrop::new(context.run_in_context(Stream::new)??);
        Ok(Self { context, stream })
    }

    /// Blocks while the context is blocked, by reading one byte of the GPU range of `request`.
    ///
    /// A copy that the driver has accepted cannot be canceled, and would overwrite later data if a NIC
    /// completed it first. This read harms nothing, so `request` stays cancelable until it returns.
    pub fn wait_for_context(&self, request: CopyRequest) {
        let mut scratch_byte = 0u8;
        let read_request = CopyRequest {
            direction: CopyDirection::FromGpu,
            gpu_range: request.gpu_range.get_subrange(0, 1),
            host_address: (&raw mut scratch_byte).expose_provenance(),
            is_ordered: false,
        };
        // SAFETY: `scratch_byte` outlives the call. An error recurs in the copy itself.
        _ = unsafe { self.execute_copy(read_request) };
    }

    /// # Safety
    /// As for [`Stream::enqueue_copy`].
    pub unsafe fn execute_copy(&self, request: CopyRequest) -> Result<(), CudaError> {
        // SAFETY: guaranteed by the caller.
        self.context.run_in_context(|| unsafe { self.stream.execute_copy(request) })?
    }
}

impl Drop for LocalCopier {
    fn drop(&mut self) {
        // SAFETY: the stream is not used again.
        _ = self.context.run_in_context(|| unsafe { ManuallyDrop::drop(&mut self.stream) });
    }
}
