//! The connection worker: the thread that polls the manager of each connection that is not
//! parked, because NCCL makes no call on a comm that has no request.
//!
//! It never blocks in a verbs call. Steps that do go to the [`BlockingPool`].

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, mem};

use super::blocking_pool::BlockingPool;
use super::handle::{HandleKind, OpaqueHandle};
use super::wake_queue::{PendingWakeups, WakeQueue};
use super::{RECV_COMMS, SEND_COMMS};
use crate::connection::PollInterval;
use crate::thread;

const SLOW_POLL_INTERVAL: Duration = Duration::from_millis(100);
const FAST_POLL_INTERVAL: Duration = Duration::from_micros(250);
/// Woken comms are polled after this many comms of a sweep, so that thousands of connections do not
/// delay the one that probes for them.
const SWEEP_BATCH_COMMS: usize = 64;

struct Worker {
    wake_queue: Arc<WakeQueue>,
    /// The comms whose managers returned [`PollInterval::Fast`].
    fast_poll_comms: HashSet<OpaqueHandle>,
    /// When `fast_poll_comms` are polled next. Wakeups do not advance it, since thousands of
    /// connections can be probing while thousands more are woken one at a time.
    next_fast_poll_time: Option<Instant>,
    /// The rest of the current pass over all active comms, or over all open ones after an HCA event.
    sweep_comms: Vec<OpaqueHandle>,
    blocking_pool: BlockingPool,
    /// The comms that are not parked.
    active_comms: HashSet<OpaqueHandle>,
    /// When `active_comms` are polled next. `None` while there is none, so that the thread sleeps
    /// until it is woken.
    next_slow_poll_time: Option<Instant>,
}

/// Starts the worker thread, and returns the queue that wakes it.
pub fn start_worker() -> io::Result<Arc<WakeQueue>> {
    let wake_queue = Arc::new(WakeQueue::default());
    let mut worker = Worker {
        wake_queue: wake_queue.clone(),
        fast_poll_comms: HashSet::new(),
        next_fast_poll_time: None,
        sweep_comms: Vec::new(),
        blocking_pool: BlockingPool::new(run_blocking_step),
        active_comms: HashSet::new(),
        next_slow_poll_time: None,
    };
    thread::spawn_loop("rustnet-worker", move || worker.run_iteration())?;
    Ok(wake_queue)
}

impl Worker {
    fn run_iteration(&mut self) {
        let deadline = if self.sweep_comms.is_empty() {
            self.next_fast_poll_time.or(self.next_slow_poll_time)
        } else {
            Some(Instant::now())
        };
        let PendingWakeups { comms, wakes_all } = self.wake_queue.wait_for_wakeups(deadline);
        let mut due_comms = HashSet::<_>::from_iter(comms);
        let now = Instant::now();
        if self.next_fast_poll_time.take_if(|poll_time| now >= *poll_time).is_some() {
            due_comms.extend(mem::take(&mut self.fast_poll_comms));
        }
        if wakes_all {
            self.sweep_comms = list_open_comms().collect();
        } else if self.sweep_comms.is_empty()
            && self.next_slow_poll_time.take_if(|poll_time| now >= *poll_time).is_some()
        {
            self.sweep_comms.extend(&self.active_comms);
        }
        let batch_start_index = self.sweep_comms.len().saturating_sub(SWEEP_BATCH_COMMS);
        due_comms.extend(self.sweep_comms.drain(batch_start_index..));
        // This precedes the polls, so that a panic in one of them loses no wakeup.
        self.active_comms.extend(&due_comms);
        self.next_slow_poll_time.get_or_insert(now + SLOW_POLL_INTERVAL);
        // The handoffs of a batch then take one pass of NCCL's progress thread, and not one each.
        due_comms.iter().copied().for_each(request_handoff);
        for comm in due_comms {
            match run_manager(comm) {
                PollInterval::Parked => _ = self.active_comms.remove(&comm),
                PollInterval::Slow => {}
                PollInterval::Fast => _ = self.fast_poll_comms.insert(comm),
                PollInterval::WouldBlock(priority) => {
                    self.blocking_pool.submit_step(comm, priority)
                }
            }
        }
        if !self.fast_poll_comms.is_empty() {
            self.next_fast_poll_time.get_or_insert_with(|| Instant::now() + FAST_POLL_INTERVAL);
        }
        if self.active_comms.is_empty() {
            self.next_slow_poll_time = None;
        }
    }
}

fn list_open_comms() -> impl Iterator<Item = OpaqueHandle> {
    let make_handles = |kind, comm_ids: Vec<u32>| {
        comm_ids.into_iter().map(move |comm_id| OpaqueHandle::new(kind, comm_id, 0))
    };
    make_handles(HandleKind::SendComm, SEND_COMMS.list_comm_ids())
        .chain(make_handles(HandleKind::RecvComm, RECV_COMMS.list_comm_ids()))
}

fn run_blocking_step(comm: OpaqueHandle) {
    if comm.has_kind(HandleKind::SendComm) {
        SEND_COMMS.run_blocking_step(comm.comm_id());
    } else {
        RECV_COMMS.run_blocking_step(comm.comm_id());
    }
}

fn request_handoff(comm: OpaqueHandle) {
    if comm.has_kind(HandleKind::SendComm) {
        SEND_COMMS.request_handoff(comm.comm_id());
    } else {
        RECV_COMMS.request_handoff(comm.comm_id());
    }
}

fn run_manager(comm: OpaqueHandle) -> PollInterval {
    if comm.has_kind(HandleKind::SendComm) {
        SEND_COMMS.run_manager(comm.comm_id())
    } else {
        RECV_COMMS.run_manager(comm.comm_id())
    }
}
