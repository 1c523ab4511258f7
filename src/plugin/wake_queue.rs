//! Wakes the connection worker from any thread. No wakeup is lost, and none allocates.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};
use std::time::Instant;

use super::handle::OpaqueHandle;
use crate::sync::{Condvar, Mutex};

/// Collects wakeups for the one thread that calls [`Self::wait_for_wakeups`].
#[derive(Default)]
pub struct WakeQueue {
    queued_wakers: Mutex<QueuedWakers>,
    condvar: Condvar,
}

#[derive(Default)]
struct QueuedWakers {
    /// It holds no waker twice, and has capacity for every waker that exists.
    wakers: Vec<Arc<CommWaker>>,
    wakes_all: bool,
}

/// The wakeups since the last [`WakeQueue::wait_for_wakeups`].
pub struct PendingWakeups {
    /// The comms whose wakers were called.
    pub comms: Vec<OpaqueHandle>,
    /// Whether every open comm is to be polled.
    pub wakes_all: bool,
}

struct CommWaker {
    queue: Arc<WakeQueue>,
    comm: OpaqueHandle,
    /// Accessed only under the queue's lock.
    is_queued: AtomicBool,
}

impl Wake for CommWaker {
    fn wake(self: Arc<Self>) {
        let mut queued_wakers = self.queue.queued_wakers.lock();
        if !self.is_queued.swap(true, Ordering::Relaxed) {
            queued_wakers.wakers.push(self.clone());
        }
        drop(queued_wakers);
        self.queue.condvar.notify_one();
    }
}

impl WakeQueue {
    /// Returns a waker that has the worker poll `comm`.
    pub fn make_waker(self: &Arc<Self>, comm: OpaqueHandle) -> Waker {
        let waker = CommWaker { queue: self.clone(), comm, is_queued: AtomicBool::new(false) };
        // Each waker holds one reference to the queue.
        self.queued_wakers.lock().wakers.reserve(Arc::strong_count(self));
        Arc::new(waker).into()
    }

    /// Has the worker poll every open comm.
    pub fn wake_all_comms(&self) {
        self.queued_wakers.lock().wakes_all = true;
        self.condvar.notify_one();
    }

    /// Takes the pending wakeups. If there are none, first blocks until there is one or `deadline`
    /// passes.
    pub fn wait_for_wakeups(&self, deadline: Option<Instant>) -> PendingWakeups {
        let mut pending_wakeups = self.queued_wakers.lock();
        if pending_wakeups.wakers.is_empty() && !pending_wakeups.wakes_all {
            match deadline {
                Some(deadline) => _ = self.condvar.wait_until(&mut pending_wakeups, deadline),
                None => self.condvar.wait(&mut pending_wakeups),
            }
        }
        let dequeue_waker = |waker: Arc<CommWaker>| {
            waker.is_queued.store(false, Ordering::Relaxed);
            waker.comm
        };
        let comms = pending_wakeups.wakers.drain(..).map(dequeue_waker).collect();
        PendingWakeups { comms, wakes_all: mem::take(&mut pending_wakeups.wakes_all) }
    }
}
