//! Implements `iflush`: makes a NIC's writes visible to the GPU, with an RDMA read through that
//! NIC.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;

use super::background::{DropQueue, MEMORY_THREAD, TaskHandle};
use super::loopback_search::OpenLoopback;
use crate::error::{Error, Result};
use crate::ib::port::IbPort;
use crate::sys::verbs::RemoteAddress;

/// How long a flush waits when its port is down and cannot read. The NIC issued its writes before
/// their CQE, and this is the longest that PCIe allows a transaction to take by default.
const PCIE_COMPLETION_TIMEOUT: Duration = Duration::from_millis(50);
/// Enough for the rails of two paths, since the previous path may have written too.
const MAX_FLUSH_READS: usize = 16;

/// One comm's loopback QPs for flushing. Each is opened in the background at the first flush through
/// its port, which from Hopper on occurs only on Grace.
#[derive(Default)]
pub struct Flusher {
    qps: Vec<FlushQp>,
    opening_qps: Vec<OpeningQp>,
    discarded_qps: DropQueue<FlushQp>,
    created_qp_count: u64,
}

struct OpeningQp {
    port: Arc<IbPort>,
    /// The HCA's async event count when `task` was queued.
    event_count: u32,
    task: TaskHandle<OpenLoopback>,
}

struct FlushQp {
    /// Unique within the [`Flusher`], unlike a `qp_num`, which can be reused.
    id: u64,
    loopback: OpenLoopback,
}

/// The unfinished reads of one `iflush`, one for each port.
pub type FlushRequest = ArrayVec<FlushRead, MAX_FLUSH_READS>;

/// One RDMA read of GPU memory through one port.
pub struct FlushRead {
    port: Arc<IbPort>,
    target: RemoteAddress,
    /// The HCA's async event count when the flush began.
    event_count: u32,
    state: FlushState,
}

impl FlushRead {
    /// Whether this read goes through `port`.
    pub fn uses_port(&self, port: &Arc<IbPort>) -> bool {
        Arc::ptr_eq(&self.port, port)
    }
}

enum FlushState {
    /// The port's QP is being opened.
    AwaitingQp,
    /// The read is complete when the QP's completion count reaches `seq`.
    Reading { qp_id: u64, seq: u64 },
    /// The read failed with `error`, and the flush waits for [`PCIE_COMPLETION_TIMEOUT`] instead.
    AwaitingTimeout { deadline: Instant, error: Error },
}

impl FlushState {
    #[cold]
    fn from_error(error: Error) -> Self {
        tracing::debug!(%error, "flush read failed; waiting for the PCIe completion timeout");
        Self::AwaitingTimeout { deadline: Instant::now() + PCIE_COMPLETION_TIMEOUT, error }
    }
}

impl Flusher {
    /// Posts a read of `target` through `port`. [`Self::poll_read`] reports any failure.
    pub fn start_flush(&mut self, port: &Arc<IbPort>, target: RemoteAddress) -> FlushRead {
        let event_count = port.hca.event_count();
        FlushRead { port: port.clone(), target, event_count, state: self.post_read(port, target) }
    }

    fn post_read(&mut self, port: &Arc<IbPort>, target: RemoteAddress) -> FlushState {
        self.discard_stale_qps();
        let uses_port = |qp: &FlushQp| Arc::ptr_eq(qp.loopback.qp.port(), port);
        let qp_index = match self.qps.iter().position(uses_port) {
            Some(qp_index) => qp_index,
            None => match self.poll_new_qp(port) {
                Some(Ok(qp_index)) => qp_index,
                Some(Err(error)) => return FlushState::from_error(error),
                None => return FlushState::AwaitingQp,
            },
        };
        let qp = &mut self.qps[qp_index];
        match qp.loopback.qp.post_flush(target) {
            Ok(seq) => FlushState::Reading { qp_id: qp.id, seq },
            Err(error) => self.discard_qp(qp_index, error),
        }
    }

    /// Has a QP opened on `port`, and returns its index in `qps` once it is ready.
    #[cold]
    fn poll_new_qp(&mut self, port: &Arc<IbPort>) -> Option<Result<usize>> {
        let task_index = self.opening_qps.iter().position(|qp| Arc::ptr_eq(&qp.port, port));
        let Some(task_index) = task_index else {
            let (task_port, event_count) = (port.clone(), port.hca.event_count());
            let task = MEMORY_THREAD.start_task(move || OpenLoopback::new(&task_port));
            self.opening_qps.push(OpeningQp { port: port.clone(), event_count, task });
            return None;
        };
        let open_result = self.opening_qps[task_index].task.poll_output()?;
        let OpeningQp { event_count, .. } = self.opening_qps.swap_remove(task_index);
        // The event that explains this error may precede the flush that would have to report it.
        if open_result.is_err() && event_count != port.hca.event_count() {
            return None;
        }
        Some(open_result.map(|loopback| {
            self.created_qp_count += 1;
            self.qps.push(FlushQp { id: self.created_qp_count, loopback });
            self.qps.len() - 1
        }))
    }

    fn discard_qp(&mut self, qp_index: usize, error: Error) -> FlushState {
        self.discarded_qps.push(self.qps.swap_remove(qp_index));
        FlushState::from_error(error)
    }

    fn discard_stale_qps(&mut self) {
        for qp in self.qps.extract_if(.., |qp| qp.loopback.is_stale()) {
            self.discarded_qps.push(qp);
        }
    }

    /// Returns whether `flush_read` is complete, and posts it again if its QP was discarded. A
    /// failed read is an error only if neither an async event nor the port's state explains it.
    pub fn poll_read(&mut self, flush_read: &mut FlushRead) -> Result<bool> {
        let (qp_id, seq) = match &flush_read.state {
            FlushState::Reading { qp_id, seq } => (*qp_id, *seq),
            FlushState::AwaitingQp => {
                flush_read.state = self.post_read(&flush_read.port, flush_read.target);
                return Ok(false);
            }
            FlushState::AwaitingTimeout { deadline, .. } if Instant::now() < *deadline => {
                return Ok(false);
            }
            // A failure can precede the async event that explains it, so it is evaluated only now.
            FlushState::AwaitingTimeout { error, .. } => {
                flush_read.port.hca.read_async_events();
                let is_explained = flush_read.event_count != flush_read.port.hca.event_count()
                    || flush_read.port.query_port_info().is_err();
                return if is_explained { Ok(true) } else { Err(error.clone()) };
            }
        };
        self.discard_stale_qps();
        flush_read.state = match self.qps.iter().position(|qp| qp.id == qp_id) {
            None => self.post_read(&flush_read.port, flush_read.target),
            Some(qp_index) => match self.qps[qp_index].loopback.qp.poll_completed() {
                Ok(completed_count) => return Ok(completed_count >= seq),
                Err(error) => self.discard_qp(qp_index, error),
            },
        };
        Ok(false)
    }
}
