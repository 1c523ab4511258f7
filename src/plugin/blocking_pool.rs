//! The threads that run the steps of a migration which block in verbs calls.
//!
//! A firmware command takes up to a millisecond, and an HCA runs several at once. A transition to RTR
//! can block for a second, which then occupies one thread and delays no other connection.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use super::handle::OpaqueHandle;
use crate::connection::StepPriority;
use crate::thread;

const THREAD_COUNT: usize = 16;

/// Runs `run_step` for each submitted comm, in order of priority and then of submission.
pub struct BlockingPool {
    shared_queue: Arc<SharedQueue>,
    run_step: fn(OpaqueHandle),
    /// The threads start at the first submission, so a job without a fault has none.
    thread_count: usize,
}

#[derive(Default)]
struct SharedQueue {
    queue: Mutex<StepQueue>,
    condvar: Condvar,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct QueueKey {
    priority: StepPriority,
    submission_index: u64,
}

#[derive(Default)]
struct StepQueue {
    comms: BTreeMap<QueueKey, OpaqueHandle>,
    keys: HashMap<OpaqueHandle, QueueKey>,
    submission_count: u64,
}

impl StepQueue {
    /// Queues `comm`, or raises its priority. Returns false if it was already queued.
    fn push(&mut self, comm: OpaqueHandle, priority: StepPriority) -> bool {
        let previous_key = self.keys.get(&comm).copied();
        if previous_key.is_none_or(|key| priority < key.priority) {
            if let Some(key) = previous_key {
                self.comms.remove(&key);
            }
            self.submission_count += 1;
            let key = QueueKey { priority, submission_index: self.submission_count };
            self.keys.insert(comm, key);
            self.comms.insert(key, comm);
        }
        previous_key.is_none()
    }

    fn pop(&mut self) -> Option<OpaqueHandle> {
        let (_, comm) = self.comms.pop_first()?;
        self.keys.remove(&comm);
        Some(comm)
    }
}

impl SharedQueue {
    fn wait_for_comm(&self) -> OpaqueHandle {
        let mut queue = self.queue.lock();
        loop {
            match queue.pop() {
                Some(comm) => return comm,
                None => self.condvar.wait(&mut queue),
            }
        }
    }
}

impl BlockingPool {
    /// Returns a pool that has no thread yet.
    pub fn new(run_step: fn(OpaqueHandle)) -> Self {
        Self { shared_queue: Arc::default(), run_step, thread_count: 0 }
    }

    /// Queues the next step of `comm`. If no thread can be started, runs it on the calling thread.
    pub fn submit_step(&mut self, comm: OpaqueHandle, priority: StepPriority) {
        self.start_threads();
        if self.thread_count == 0 {
            (self.run_step)(comm);
        } else if self.shared_queue.queue.lock().push(comm, priority) {
            self.shared_queue.condvar.notify_one();
        }
    }

    fn start_threads(&mut self) {
        while self.thread_count < THREAD_COUNT {
            let (shared_queue, run_step) = (self.shared_queue.clone(), self.run_step);
            let run_iteration = move || run_step(shared_queue.wait_for_comm());
            if thread::spawn_loop("rustnet-verbs", run_iteration).is_err() {
                return;
            }
            self.thread_count += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::iter;

    use super::*;

    #[test]
    fn comms_run_once_in_order_of_their_highest_priority() {
        use StepPriority::{BusyComm, IdleComm, InProgress};
        let mut queue = StepQueue::default();
        let submissions = [
            (1, IdleComm),
            (2, IdleComm),
            (3, BusyComm),
            (4, InProgress),
            (2, BusyComm),
            (3, IdleComm),
        ];
        for (comm, priority) in submissions {
            queue.push(OpaqueHandle(comm), priority);
        }
        let comms = Vec::from_iter(iter::from_fn(|| queue.pop()).map(|comm| comm.0));
        assert_eq!(comms, [4, 3, 2, 1]);
    }
}
