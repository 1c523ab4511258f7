//! The threads, streams and copy process that all copy queues of one GPU share.
//!
//! A queue has at most one copy in flight, which keeps its order, and ready queues are served round
//! robin. No queue is bound to a worker, so a copy that blocks in the driver delays only its own
//! queue. Other queues wait only when CUDA has blocked the stream of every worker.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use slab::Slab;

use super::local_copier::LocalCopier;
use crate::sys::cuda::copy_process::{Channel, CopyProcess, CopyProcessError, ExportedRange};
use crate::sys::cuda::{CopyError, CopyRequest, CudaError, Gpu};
use crate::sys::get_host_name;

/// CUDA's default number of hardware queues (`CUDA_DEVICE_MAX_CONNECTIONS`). More streams would
/// share them.
const MAX_WORKERS: usize = 8;
/// As many as NCCL can have outstanding on a connection, so that a push never allocates.
const QUEUE_CAPACITY: usize = 256;
/// How long `stop_queue` waits for a submitted copy.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);
/// How long it then waits for the driver to destroy the context of the killed copy process.
const KILL_TIMEOUT: Duration = Duration::from_secs(30);

static POOLS: Mutex<Vec<Arc<Pool>>> = Mutex::new(Vec::new());

struct Pool {
    gpu: Gpu,
    /// Never held across a CUDA call.
    state: Mutex<PoolState>,
    /// Signalled when a queue becomes ready, and when the last queue is removed.
    work_condvar: Condvar,
    /// Signalled when a stopped queue's submitted copy has returned.
    stop_condvar: Condvar,
    has_warned: AtomicBool,
}

#[derive(Default)]
struct PoolState {
    queues: Slab<QueueState>,
    /// Indices of the queues that have pending copies and none in flight.
    ready_indices: VecDeque<usize>,
    worker_count: usize,
    /// Started for the first copy, and killed with the last queue. One that has failed is not
    /// replaced before then.
    process: Option<Arc<CopyProcess>>,
}

struct QueuedCopy {
    request: CopyRequest,
    exported_range: Option<ExportedRange>,
}

/// What is running for a queue's copy.
enum Executor {
    /// [`LocalCopier::wait_for_context`], during which the copy can still be canceled.
    ContextProbe,
    JobContext,
    Process(Arc<CopyProcess>),
}

/// What one worker thread copies with. Each is created at its first use.
#[derive(Default)]
struct WorkerResources {
    channel: Option<Channel>,
    local_copier: Option<LocalCopier>,
}

struct QueueState {
    pending_copies: VecDeque<QueuedCopy>,
    progress: Arc<Progress>,
    /// A worker has taken a copy from `pending_copies`.
    is_in_flight: bool,
    /// Set while the worker may access that copy's buffers.
    executor: Option<Executor>,
    /// That copy's allocations while its worker waits for the process. Stopping the queue drops them,
    /// so that a deregistration has the last reference and unmaps them before it returns.
    waiting_range: Option<ExportedRange>,
    is_stopped: bool,
    /// The `CopyQueue` was dropped with a copy in flight, so the worker removes this entry.
    is_dropped: bool,
}

/// What a queue's owner polls without a lock.
#[derive(Default)]
struct Progress {
    completed_count: AtomicU64,
    error: OnceLock<CopyError>,
}

/// An ordered sequence of copies. It ends at the first copy that fails.
pub(super) struct CopyQueue {
    pool: Arc<Pool>,
    queue_index: usize,
    progress: Arc<Progress>,
}

impl CopyQueue {
    /// Starts another worker if the GPU has fewer workers than queues, up to `MAX_WORKERS`.
    pub fn new(gpu: Gpu) -> Result<Self, CopyError> {
        let (pool, progress) = (Pool::get_or_create_pool(gpu), Arc::<Progress>::default());
        let mut pool_state = pool.state.lock();
        let queue_index = pool_state.queues.insert(QueueState {
            pending_copies: VecDeque::with_capacity(QUEUE_CAPACITY),
            progress: Arc::clone(&progress),
            is_in_flight: false,
            executor: None,
            waiting_range: None,
            is_stopped: false,
            is_dropped: false,
        });
        let queue_count = pool_state.queues.len();
        pool_state.ready_indices.reserve(queue_count);
        let needs_worker = pool_state.worker_count < queue_count.min(MAX_WORKERS);
        pool_state.worker_count += usize::from(needs_worker);
        drop(pool_state);

        if needs_worker && let Err(error) = pool.spawn_worker() {
            pool.remove_failed_worker(error);
        }
        let queue = Self { pool, queue_index, progress };
        queue.get_completed_count()?;
        Ok(queue)
    }

    /// # Safety
    /// The host range must stay valid, and otherwise unused, until `get_completed_count` counts
    /// this copy or `stop_queue` or `try_stop` returns true.
    pub unsafe fn push(&self, request: CopyRequest, exported_range: Option<ExportedRange>) {
        let pool_state = &mut *self.pool.state.lock();
        let queue = &mut pool_state.queues[self.queue_index];
        if queue.is_stopped || queue.progress.error.get().is_some() {
            return;
        }
        queue.pending_copies.push_back(QueuedCopy { request, exported_range });
        if queue.pending_copies.len() == 1 && !queue.is_in_flight {
            pool_state.ready_indices.push_back(self.queue_index);
            self.pool.work_condvar.notify_one();
        }
    }

    pub fn get_completed_count(&self) -> Result<u64, CopyError> {
        match self.progress.error.get() {
            Some(error) => Err(error.clone()),
            None => Ok(self.progress.completed_count.load(Ordering::Acquire)),
        }
    }

    /// Cancels the copies that have not been submitted, and returns whether none is submitted.
    pub fn try_stop(&self) -> bool {
        let mut pool_state = self.pool.state.lock();
        pool_state.stop_queue(self.queue_index);
        !pool_state.queues[self.queue_index].is_submitted()
    }

    /// As `try_stop`, but waits for a submitted copy, and kills a process that does not complete it.
    pub fn stop_queue(&self) -> bool {
        let mut pool_state = self.pool.state.lock();
        pool_state.stop_queue(self.queue_index);
        let is_running =
            |pool_state: &mut PoolState| pool_state.queues[self.queue_index].executor.is_some();
        self.pool.stop_condvar.wait_while_for(&mut pool_state, is_running, STOP_TIMEOUT);
        if let Some(Executor::Process(process)) = &pool_state.queues[self.queue_index].executor {
            let timeout_error = Arc::new(std::io::ErrorKind::TimedOut.into());
            process.request_kill(CopyProcessError::Unresponsive(timeout_error));
            self.pool.stop_condvar.wait_while_for(&mut pool_state, is_running, KILL_TIMEOUT);
        }
        !pool_state.queues[self.queue_index].is_submitted()
    }
}

impl Drop for CopyQueue {
    fn drop(&mut self) {
        let mut pool_state = self.pool.state.lock();
        pool_state.stop_queue(self.queue_index);
        pool_state.queues[self.queue_index].is_dropped = true;
        if pool_state.queues.iter().all(|(_, queue)| queue.is_dropped)
            && let Some(process) = pool_state.process.take()
        {
            process.request_kill(CopyProcessError::Stopped);
        }
        self.pool.remove_queue_if_unused(&mut pool_state, self.queue_index);
    }
}

impl PoolState {
    fn stop_queue(&mut self, queue_index: usize) {
        self.queues[queue_index].is_stopped = true;
        self.queues[queue_index].pending_copies.clear();
        self.queues[queue_index].waiting_range = None;
        self.ready_indices.retain(|&ready_index| ready_index != queue_index);
    }
}

impl Pool {
    fn get_or_create_pool(gpu: Gpu) -> Arc<Self> {
        let mut pools = POOLS.lock();
        if let Some(pool) = pools.iter().find(|pool| pool.gpu == gpu) {
            return Arc::clone(pool);
        }
        let pool = Arc::new(Self {
            gpu,
            state: Mutex::default(),
            work_condvar: Condvar::new(),
            stop_condvar: Condvar::new(),
            has_warned: AtomicBool::new(false),
        });
        pools.push(Arc::clone(&pool));
        pool
    }

    fn spawn_worker(self: &Arc<Self>) -> Result<(), CopyError> {
        let (pool, gpu) = (Arc::clone(self), self.gpu);
        let spawn_result =
            thread::Builder::new().name("rustnet-copy".into()).spawn(move || pool.run_worker());
        spawn_result.map(drop).map_err(|error| CopyError::Thread(gpu, Arc::new(error)))
    }

    /// A worker that could not start fails the queues only if no other worker remains.
    fn remove_failed_worker(&self, error: CopyError) {
        let pool_state = &mut *self.state.lock();
        pool_state.worker_count -= 1;
        if pool_state.worker_count == 0 {
            pool_state.ready_indices.clear();
            for (_, queue) in &mut pool_state.queues {
                queue.record_failure(error.clone());
            }
        }
    }

    /// Runs copies until the GPU has no queue.
    fn run_worker(&self) {
        let mut resources = WorkerResources::default();
        let mut pool_state = self.state.lock();
        while !pool_state.queues.is_empty() {
            let Some(queue_index) = pool_state.ready_indices.pop_front() else {
                self.work_condvar.wait(&mut pool_state);
                continue;
            };
            let Some(copy) = pool_state.queues[queue_index].pending_copies.pop_front() else {
                continue;
            };
            pool_state.queues[queue_index].is_in_flight = true;
            let copy_result = MutexGuard::unlocked(&mut pool_state, || {
                self.run_copy(queue_index, copy, &mut resources)
            });
            self.complete_copy(&mut pool_state, queue_index, copy_result);
        }
        pool_state.worker_count -= 1;
        drop(pool_state);
    }

    /// Returns false if the copy was canceled.
    fn run_copy(
        &self,
        queue_index: usize,
        QueuedCopy { request, exported_range }: QueuedCopy,
        resources: &mut WorkerResources,
    ) -> Result<bool, CudaError> {
        if let Some(exported_range) = exported_range {
            match self.run_in_copy_process(queue_index, request, exported_range, resources) {
                Ok(is_complete) => return Ok(is_complete),
                Err(error) => {
                    if !self.set_executor(queue_index, None) {
                        return Ok(false);
                    }
                    self.log_fallback(&error);
                }
            }
        }
        let local_copier = match &mut resources.local_copier {
            Some(local_copier) => local_copier,
            empty_slot => empty_slot.insert(LocalCopier::new(self.gpu)?),
        };
        if !self.set_executor(queue_index, Some(Executor::ContextProbe)) {
            return Ok(false);
        }
        local_copier.wait_for_context(request);
        if !self.set_executor(queue_index, Some(Executor::JobContext)) {
            return Ok(false);
        }
        // SAFETY: the caller of `push` keeps the host range valid while `executor` is set.
        unsafe { local_copier.execute_copy(request) }.map(|()| true)
    }

    /// Returns false if the copy was canceled. After an error, no part of it is still running.
    fn run_in_copy_process(
        &self,
        queue_index: usize,
        request: CopyRequest,
        exported_range: ExportedRange,
        resources: &mut WorkerResources,
    ) -> Result<bool, CopyProcessError> {
        let pci_address = exported_range.prepare_copy(self.gpu, request.gpu_range)?;
        let mut pool_state = self.state.lock();
        let process = match &mut *pool_state {
            pool_state if pool_state.queues[queue_index].is_stopped => return Ok(false),
            PoolState { process: Some(process), .. } => Arc::clone(process),
            PoolState { process: empty_slot, .. } => Arc::clone(
                empty_slot.insert(CopyProcess::start_process(self.gpu, pci_address.into())?),
            ),
        };
        pool_state.queues[queue_index].waiting_range = Some(exported_range);
        drop(pool_state);
        resources.channel.take_if(|channel| !channel.is_connected_to(&process));
        process.wait_until_running()?;
        let channel = match &mut resources.channel {
            Some(channel) => channel,
            empty_slot => empty_slot.insert(Channel::open_channel(&process)?),
        };
        if !self.set_executor(queue_index, Some(Executor::Process(process))) {
            return Ok(false);
        }
        let waiting_range = self.state.lock().queues[queue_index].waiting_range.take();
        let Some(exported_range) = waiting_range else { return Ok(false) };
        // SAFETY: the caller of `push` keeps the host range valid while `executor` is set.
        unsafe { channel.copy_bytes(request, &exported_range) }.map(|()| true)
    }

    /// Returns false, and leaves no executor, if the queue has been stopped.
    fn set_executor(&self, queue_index: usize, executor: Option<Executor>) -> bool {
        let queue = &mut self.state.lock().queues[queue_index];
        queue.executor = executor.filter(|_| !queue.is_stopped);
        if queue.is_stopped {
            self.stop_condvar.notify_all();
        }
        !queue.is_stopped
    }

    fn log_fallback(&self, error: &CopyProcessError) {
        if self.has_warned.swap(true, Ordering::Relaxed) {
            return tracing::debug!(gpu = %self.gpu, %error, "a copy bypasses the copy process");
        }
        tracing::warn!(
            "staging for {} ({}) cannot use the copy process, because {error}. It copies in the \
             job's CUDA context, where a call such as cudaFree can stall it until a NIC is up",
            self.gpu,
            get_host_name()
        );
    }

    fn complete_copy(
        &self,
        pool_state: &mut PoolState,
        queue_index: usize,
        copy_result: Result<bool, CudaError>,
    ) {
        let queue = &mut pool_state.queues[queue_index];
        queue.is_in_flight = false;
        (queue.executor, queue.waiting_range) = (None, None);
        match copy_result {
            Ok(true) => _ = queue.progress.completed_count.fetch_add(1, Ordering::Release),
            Ok(false) => {}
            Err(error) => queue.record_failure(CopyError::Cuda(self.gpu, error)),
        }
        if queue.is_stopped {
            self.stop_condvar.notify_all();
            self.remove_queue_if_unused(pool_state, queue_index);
        } else if !queue.pending_copies.is_empty() {
            // No notification is needed: the calling worker takes a ready queue next.
            pool_state.ready_indices.push_back(queue_index);
        }
    }

    fn remove_queue_if_unused(&self, pool_state: &mut PoolState, queue_index: usize) {
        if pool_state.queues[queue_index].is_dropped && !pool_state.queues[queue_index].is_in_flight
        {
            pool_state.queues.remove(queue_index);
            if pool_state.queues.is_empty() {
                self.work_condvar.notify_all();
            }
        }
    }
}

impl QueueState {
    /// Whether a copy has passed the point at which it can be canceled.
    fn is_submitted(&self) -> bool {
        matches!(self.executor, Some(Executor::JobContext | Executor::Process(_)))
    }

    fn record_failure(&mut self, error: CopyError) {
        self.pending_copies.clear();
        self.progress.error.get_or_init(|| error);
    }
}
