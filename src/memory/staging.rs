//! Copies between bounce buffers and GPU memory.
//!
//! A loopback QP copies where any port allows it. Otherwise CUDA does, in the copy process or, as the
//! last resort, in the job's context. Unfinished copies move to a port as soon as one is up.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{mem, slice};

use super::access::{BOUNCE_ACCESS_FLAGS, NicAccessPolicy};
use super::background::DropQueue;
use super::loopback_search::{LoopbackSearch, OpenLoopback};
use super::registered_buffer::RegisteredBuffer;
use crate::error::{Error, Result, error};
use crate::ib::loopback::LoopbackQp;
use crate::ib::port::IbPort;
use crate::sys::cuda::{CopyDirection, CopyError, CopyRequest, CopyWorker, Gpu};

/// How long copies wait for a search, which a self-test can delay, before CUDA starts them.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(1);
/// A port whose every failure raises an async event must leave CUDA time to complete copies.
const MIN_SEARCH_INTERVAL: Duration = Duration::from_millis(100);

/// One copy. Its buffers stay registered until it has completed or the engine has stopped.
#[derive(Clone, Copy)]
pub struct CopyJob {
    /// The direction and the virtual addresses.
    pub request: CopyRequest,
    /// Identifies the GPU buffer to [`StagingBuffers`].
    pub buffer_index: usize,
    /// Identifies the bounce buffer.
    pub bounce_key: usize,
}

/// The owner of the jobs' buffers.
pub trait StagingBuffers {
    /// Returns the GPU buffer and the bounce buffer of `job`.
    fn get_buffers(&mut self, job: &CopyJob) -> (&mut RegisteredBuffer, &mut RegisteredBuffer);
}

/// Runs one comm's copies in order, and switches between loopback QPs and CUDA as the ports' states
/// change.
pub struct StagingEngine {
    gpu: Gpu,
    policy: Arc<NicAccessPolicy>,
    engine: CopyEngine,
    /// The QPs of earlier engines. Each may still copy, so no job is repeated until it is destroyed.
    retired_loopbacks: DropQueue<OpenLoopback>,
    search: Option<LoopbackSearch>,
    search_start_time: Instant,
    /// The search's result, while CUDA has a copy that cannot be canceled.
    next_loopback: Option<OpenLoopback>,
    /// The ports on which a copy has failed since the last search of all ports.
    failed_ports: Vec<Arc<IbPort>>,
    /// The sum of all ports' async event counts at that search.
    total_event_count: u32,
    /// The unfinished copies, kept so that another engine can repeat them.
    pending_jobs: VecDeque<CopyJob>,
    completed_count: u64,
    /// The value of `completed_count` when `engine` started.
    engine_start_count: u64,
    /// The value that `completed_count` will have when `engine` has finished the jobs that it has.
    submitted_count: u64,
}

enum CopyEngine {
    /// The jobs wait for the search.
    None,
    Loopback(OpenLoopback),
    Cuda(CopyWorker),
}

fn convert_copy_error(error: CopyError) -> Error {
    error!(Cuda, "{error}")
}

fn sum_event_counts(policy: &NicAccessPolicy) -> u32 {
    policy.all_ports.iter().map(|port| port.hca.event_count()).fold(0, u32::wrapping_add)
}

impl StagingEngine {
    /// Starts to search for a port. The completion count continues from `completed_count`.
    pub fn new(gpu: Gpu, policy: Arc<NicAccessPolicy>, completed_count: u64) -> Self {
        Self {
            gpu,
            engine: CopyEngine::None,
            retired_loopbacks: DropQueue::default(),
            total_event_count: sum_event_counts(&policy),
            search: Some(LoopbackSearch::start_search(gpu, &policy, &[])),
            search_start_time: Instant::now(),
            policy,
            next_loopback: None,
            failed_ports: Vec::new(),
            pending_jobs: VecDeque::new(),
            completed_count,
            engine_start_count: completed_count,
            submitted_count: completed_count,
        }
    }

    /// Whether no copy is unfinished.
    pub fn is_idle(&self) -> bool {
        self.pending_jobs.is_empty()
    }

    /// Starts `job`, which is complete when [`Self::poll_completed`] reaches the returned count.
    pub fn start_copy(&mut self, job: CopyJob, buffers: &mut impl StagingBuffers) -> Result<u64> {
        self.pending_jobs.push_back(job);
        self.update_engine()?;
        self.submit_jobs(buffers);
        Ok(self.completed_count + self.pending_jobs.len() as u64)
    }

    /// Returns the number of copies that have completed.
    pub fn poll_completed(&mut self, buffers: &mut impl StagingBuffers) -> Result<u64> {
        let engine_completed_count = match &mut self.engine {
            CopyEngine::None => 0,
            CopyEngine::Cuda(worker) => worker.poll_completed().map_err(convert_copy_error)?,
            CopyEngine::Loopback(loopback) => match loopback.qp.poll_completed() {
                Ok(completed_count) => completed_count,
                Err(error) => {
                    self.handle_loopback_error(&error);
                    0
                }
            },
        };
        let completed_count = self.engine_start_count + engine_completed_count;
        self.pending_jobs.drain(..(completed_count - self.completed_count) as usize);
        self.completed_count = completed_count;
        self.update_engine()?;
        self.submit_jobs(buffers);
        Ok(completed_count)
    }

    /// Starts a search after async events, and applies the result of one that has finished.
    fn update_engine(&mut self) -> Result<()> {
        match &self.engine {
            CopyEngine::Loopback(loopback) => {
                if !loopback.is_stale() {
                    return Ok(());
                }
                self.set_engine(CopyEngine::None);
                self.search_all_ports();
            }
            CopyEngine::Cuda(_)
                if self.search.is_none()
                    && self.next_loopback.is_none()
                    && self.total_event_count != sum_event_counts(&self.policy)
                    && self.search_start_time.elapsed() >= MIN_SEARCH_INTERVAL =>
            {
                self.search_all_ports();
            }
            _ => {}
        }
        if let Some(loopback) = self.search.as_ref().and_then(LoopbackSearch::poll_result) {
            (self.search, self.next_loopback) = (None, loopback);
        }
        let can_switch_engine = |_: &mut OpenLoopback| match &mut self.engine {
            CopyEngine::Cuda(worker) => worker.try_stop(),
            _ => true,
        };
        if let Some(loopback) = self.next_loopback.take_if(can_switch_engine) {
            tracing::debug!(gpu = %self.gpu, port = %loopback.qp.port(), "staging uses a loopback QP");
            self.set_engine(CopyEngine::Loopback(loopback));
        } else if matches!(self.engine, CopyEngine::None)
            && (self.search.is_none() || self.search_start_time.elapsed() >= SEARCH_TIMEOUT)
        {
            let is_searching = self.search.is_some();
            tracing::debug!(gpu = %self.gpu, is_searching, "staging has no port, and uses CUDA");
            let worker = CopyWorker::new(self.gpu).map_err(convert_copy_error)?;
            self.set_engine(CopyEngine::Cuda(worker));
        }
        Ok(())
    }

    fn search_all_ports(&mut self) {
        self.failed_ports.clear();
        self.total_event_count = sum_event_counts(&self.policy);
        self.start_search();
    }

    fn start_search(&mut self) {
        self.search =
            Some(LoopbackSearch::start_search(self.gpu, &self.policy, &self.failed_ports));
        self.search_start_time = Instant::now();
    }

    fn handle_loopback_error(&mut self, error: &Error) {
        tracing::info!("staging for {} looks for another port: {error}", self.gpu);
        if let CopyEngine::Loopback(loopback) = &self.engine {
            self.failed_ports.push(Arc::clone(loopback.qp.port()));
        }
        self.set_engine(CopyEngine::None);
        self.start_search();
    }

    /// Replaces the engine. The old one is stopped before `engine` repeats the pending jobs.
    fn set_engine(&mut self, engine: CopyEngine) {
        if let CopyEngine::Loopback(loopback) = mem::replace(&mut self.engine, engine) {
            self.retired_loopbacks.push(loopback);
        }
        (self.engine_start_count, self.submitted_count) =
            (self.completed_count, self.completed_count);
    }

    /// Passes the engine the pending jobs that it lacks, up to the first that waits for an MR.
    #[allow(unsafe_code)]
    fn submit_jobs(&mut self, buffers: &mut impl StagingBuffers) {
        if !self.retired_loopbacks.poll_pending_drops() {
            return;
        }
        while let Some(job) =
            self.pending_jobs.get((self.submitted_count - self.completed_count) as usize)
        {
            let (gpu_buffer, bounce_buffer) = buffers.get_buffers(job);
            match &mut self.engine {
                CopyEngine::None => return,
                // SAFETY: the host side is a bounce buffer. `MemoryManager` releases one only after
                // its copy has completed, and leaks them all if `stop_engine` returns false.
                CopyEngine::Cuda(worker) => unsafe {
                    worker.start_copy(job.request, gpu_buffer.get_exported_range().cloned())
                },
                CopyEngine::Loopback(OpenLoopback { qp, .. }) => {
                    let post_result = if gpu_buffer.gpu() == Some(self.gpu) {
                        post_copy(qp, &self.policy, job.request, gpu_buffer, bounce_buffer)
                    } else {
                        Err(error!(System, "{} was selected for another GPU", qp.port()))
                    };
                    match post_result {
                        Ok(true) => {}
                        Ok(false) => return,
                        Err(error) => return self.handle_loopback_error(&error),
                    }
                }
            }
            self.submitted_count += 1;
        }
    }

    /// Returns false if a copy is blocked in the CUDA driver, and may still access its bounce buffer.
    pub fn stop_engine(self) -> bool {
        match self.engine {
            CopyEngine::None | CopyEngine::Loopback(_) => true,
            CopyEngine::Cuda(mut worker) => worker.stop_copies(),
        }
    }
}

/// Returns false while either buffer is being registered with the port of `qp`.
fn post_copy(
    qp: &mut LoopbackQp,
    policy: &NicAccessPolicy,
    request: CopyRequest,
    gpu_buffer: &mut RegisteredBuffer,
    bounce_buffer: &mut RegisteredBuffer,
) -> Result<bool> {
    let (ports, gpu_access_flags) = (slice::from_ref(qp.port()), policy.get_access_flags(true));
    if !gpu_buffer.poll_registration(ports, gpu_access_flags) {
        return Ok(false);
    }
    let gpu_mr = gpu_buffer.get_or_register_mr(qp.port(), gpu_access_flags, None)?;
    if !bounce_buffer.poll_registration(ports, BOUNCE_ACCESS_FLAGS) {
        return Ok(false);
    }
    let host_range = bounce_buffer.range.get_subrange(0, request.gpu_range.len());
    let host_mr = bounce_buffer.get_or_register_mr(qp.port(), BOUNCE_ACCESS_FLAGS, None)?;
    let (host_sge, gpu_address) =
        (host_mr.make_sge(host_range), gpu_mr.make_remote_address(request.gpu_range));
    match request.direction {
        CopyDirection::ToGpu => qp.post_write(host_sge, gpu_address),
        CopyDirection::FromGpu => qp.post_read(host_sge, gpu_address),
    }?;
    Ok(true)
}
