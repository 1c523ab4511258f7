//! A connection's CUDA copies. They run on other threads, because any CUDA call can queue behind
//! the job's. Those threads pass them to the copy process where possible.

mod local_copier;
mod pool;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{CudaError, ExportedRange, Gpu};
use crate::sys::address_range::AddressRange;
use pool::CopyQueue;

const COPY_TIMEOUT: Duration = Duration::from_secs(30);
/// A longer gap between polls means that the process was suspended, so it does not count toward
/// `COPY_TIMEOUT`.
const MAX_POLL_GAP: Duration = Duration::from_secs(1);

/// The direction of a [`CopyRequest`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyDirection {
    /// Host to device.
    ToGpu,
    /// Device to host.
    FromGpu,
}

/// One copy between host and GPU memory.
#[derive(Clone, Copy, Debug)]
pub struct CopyRequest {
    /// Which range is the source.
    pub direction: CopyDirection,
    /// The GPU range, whose length is that of the copy.
    pub gpu_range: AddressRange,
    /// The start address of the host range.
    pub host_address: usize,
    /// Whether the last 8 of each 128 bytes, counted from the start, must reach the GPU after the
    /// others, as LL128 requires.
    pub is_ordered: bool,
}

/// Why a [`CopyWorker`] failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum CopyError {
    /// No worker thread could be spawned.
    #[error("cannot start a thread for CUDA copies on {0}: {1}")]
    Thread(Gpu, Arc<io::Error>),
    /// A CUDA call failed.
    #[error("cannot copy between host memory and {0}: {1}")]
    Cuda(Gpu, CudaError),
    /// No copy has completed for 30 s.
    #[error(
        "a copy between host memory and {0} timed out after {COPY_TIMEOUT:?}. It is probably queued \
         behind one of the job's CUDA calls, such as cudaFree or a kernel's first launch, which is \
         waiting for this collective. Set CUDA_MODULE_LOADING=EAGER, or avoid CUDA copies with \
         NCCL_NET_GDR_LEVEL=LOC"
    )]
    TimedOut(Gpu),
}

/// Runs copies in submission order. Neither `start_copy` nor `poll_completed` makes a CUDA call.
pub struct CopyWorker {
    gpu: Gpu,
    queue: CopyQueue,
    started_count: u64,
    completed_count: u64,
    last_poll_time: Instant,
    stall_duration: Duration,
    /// `stop_copies` has waited, or `try_stop` has succeeded.
    skips_wait: bool,
}

impl CopyWorker {
    /// Creates a queue in the thread pool of `gpu`, whose primary context must be active.
    pub fn new(gpu: Gpu) -> Result<Self, CopyError> {
        Ok(Self {
            gpu,
            queue: CopyQueue::new(gpu)?,
            started_count: 0,
            completed_count: 0,
            last_poll_time: Instant::now(),
            stall_duration: Duration::ZERO,
            skips_wait: false,
        })
    }

    /// Queues `request` behind the earlier copies. With no `exported_range`, it is copied in the
    /// job's own context.
    ///
    /// # Safety
    /// The host range must stay valid, and otherwise unused, until `poll_completed` counts this copy
    /// or `stop_copies` or `try_stop` returns true.
    pub unsafe fn start_copy(
        &mut self,
        request: CopyRequest,
        exported_range: Option<ExportedRange>,
    ) {
        if self.completed_count == self.started_count {
            self.last_poll_time = Instant::now();
        }
        self.started_count += 1;
        // SAFETY: `push` has the same contract.
        unsafe { self.queue.push(request, exported_range) };
    }

    /// Returns the number of copies that have completed since `new`.
    pub fn poll_completed(&mut self) -> Result<u64, CopyError> {
        let completed_count = self.queue.get_completed_count()?;
        if completed_count > self.completed_count {
            (self.completed_count, self.stall_duration) = (completed_count, Duration::ZERO);
        } else if completed_count < self.started_count {
            let now = Instant::now();
            self.stall_duration += (now - self.last_poll_time).min(MAX_POLL_GAP);
            self.last_poll_time = now;
            if self.stall_duration > COPY_TIMEOUT {
                return Err(CopyError::TimedOut(self.gpu));
            }
        }
        Ok(completed_count)
    }

    /// Cancels the copies that have not been submitted, and returns true if no copy can still access
    /// its buffers. It does not block.
    pub fn try_stop(&mut self) -> bool {
        let is_stopped = self.queue.try_stop();
        self.skips_wait |= is_stopped;
        is_stopped
    }

    /// As [`try_stop`](Self::try_stop), but the first call waits for a submitted copy, and kills a copy
    /// process that does not complete it.
    pub fn stop_copies(&mut self) -> bool {
        if std::mem::replace(&mut self.skips_wait, true) {
            self.try_stop()
        } else {
            self.queue.stop_queue()
        }
    }
}

impl Drop for CopyWorker {
    fn drop(&mut self) {
        self.stop_copies();
    }
}
