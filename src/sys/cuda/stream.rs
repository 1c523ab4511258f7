//! Copies between host and GPU memory that wait for no other stream.

use std::ffi::{c_uint, c_void};
use std::ptr;

use cudarc::driver::sys::{CUDA_MEMCPY2D, CUdeviceptr, CUmemorytype, CUstream, CUstream_flags};

use super::driver::{CudaError, call_with_output, declare_entry_points};
use super::{CopyDirection, CopyRequest};
use crate::sys::buffer::{LL128_LINE_BYTES, WORD_BYTES};

declare_entry_points! {
    fn cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    fn cuStreamSynchronize(stream: CUstream);
    fn cuStreamDestroy_v2(stream: CUstream);
    fn cuMemcpyHtoDAsync_v2(destination: CUdeviceptr, source: *const c_void, len: usize, stream: CUstream);
    fn cuMemcpyDtoHAsync_v2(destination: *mut c_void, source: CUdeviceptr, len: usize, stream: CUstream);
    fn cuMemcpy2DAsync_v2(copy: *const CUDA_MEMCPY2D, stream: CUstream);
}

const NON_BLOCKING: c_uint = CUstream_flags::CU_STREAM_NON_BLOCKING as c_uint;

/// A non-blocking stream. It must be used and dropped with its context current, as inside one
/// [`PrimaryContext::run_in_context`](super::PrimaryContext::run_in_context).
pub struct Stream(pub CUstream);

// SAFETY: the handle is opaque, and the driver accepts it on any thread.
unsafe impl Send for Stream {}
// SAFETY: as for `Send`; the driver serializes calls on one stream.
unsafe impl Sync for Stream {}

impl Stream {
    /// Creates a stream in the current context.
    pub fn new() -> Result<Self, CudaError> {
        // SAFETY: the call writes one handle.
        call_with_output(|stream| unsafe { cuStreamCreate(stream, NON_BLOCKING) }).map(Self)
    }

    /// Blocks until all work on the stream has completed.
    pub fn synchronize_stream(&self) -> Result<(), CudaError> {
        // SAFETY: `self` owns the stream.
        unsafe { cuStreamSynchronize(self.0) }
    }

    /// Performs `request`, and returns when no part of it is still running, even if it failed.
    ///
    /// # Safety
    /// The host range must be valid, and not otherwise in use, until then.
    pub unsafe fn execute_copy(&self, request: CopyRequest) -> Result<(), CudaError> {
        let (gpu_address, len) =
            (request.gpu_range.start() as CUdeviceptr, request.gpu_range.len());
        let host_address = request.host_address as *mut c_void;
        // SAFETY: the caller guarantees the host range, and the driver checks the GPU range.
        unsafe {
            let enqueue_result = match request.direction {
                _ if len == 0 => Ok(()),
                CopyDirection::FromGpu => {
                    cuMemcpyDtoHAsync_v2(host_address, gpu_address, len, self.0)
                }
                CopyDirection::ToGpu if request.is_ordered => {
                    self.enqueue_ordered_copy(gpu_address, host_address, len)
                }
                CopyDirection::ToGpu => {
                    cuMemcpyHtoDAsync_v2(gpu_address, host_address, len, self.0)
                }
            };
            enqueue_result.and(cuStreamSynchronize(self.0))
        }
    }

    /// Copies the data of every LL128 line, then every flag, then the tail. The bytes of one copy
    /// are written in any order, but the copies on a stream are ordered.
    ///
    /// # Safety
    /// As for [`execute_copy`](Self::enqueue_copy), until the stream is synchronized.
    unsafe fn enqueue_ordered_copy(
        &self,
        gpu_address: CUdeviceptr,
        host_address: *const c_void,
        len: usize,
    ) -> Result<(), CudaError> {
        let (line_count, tail_bytes) = (len / LL128_LINE_BYTES, len % LL128_LINE_BYTES);
        if line_count > 0 {
            for (column_offset, width_bytes) in
                [(0, LL128_LINE_BYTES - WORD_BYTES), (LL128_LINE_BYTES - WORD_BYTES, WORD_BYTES)]
            {
                let copy_2d = CUDA_MEMCPY2D {
                    srcXInBytes: column_offset,
                    srcY: 0,
                    srcMemoryType: CUmemorytype::CU_MEMORYTYPE_HOST,
                    srcHost: host_address,
                    srcDevice: 0,
                    srcArray: ptr::null_mut(),
                    srcPitch: LL128_LINE_BYTES,
                    dstXInBytes: column_offset,
                    dstY: 0,
                    dstMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
                    dstHost: ptr::null_mut(),
                    dstDevice: gpu_address,
                    dstArray: ptr::null_mut(),
                    dstPitch: LL128_LINE_BYTES,
                    WidthInBytes: width_bytes,
                    Height: line_count,
                };
                // SAFETY: the rows lie in the caller's ranges.
                unsafe { cuMemcpy2DAsync_v2(&copy_2d, self.0) }?;
            }
        }
        if tail_bytes > 0 {
            let offset = len - tail_bytes;
            let (gpu_address, host_address) =
                (gpu_address + offset as CUdeviceptr, host_address.wrapping_byte_add(offset));
            // SAFETY: the tail lies in the caller's ranges.
            unsafe { cuMemcpyHtoDAsync_v2(gpu_address, host_address, tail_bytes, self.0) }?;
        }
        Ok(())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: `self` owns the stream, which is idle.
        let _ = unsafe { cuStreamDestroy_v2(self.0) };
    }
}
