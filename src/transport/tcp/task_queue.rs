//! The task queue of a data stream, shared between its path and the workers.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::{io, mem};

use crate::sync::{AtomicUsize, Mutex};

/// A FIFO of tasks `T` with one producer. `S` is state that workers keep from one task to the next.
pub struct TaskQueue<T, S> {
    /// Never held across a system call, so `push` does not wait for a worker's copy.
    queue: Mutex<PendingTasks<T>>,
    /// Held by a worker for as long as it may access a task's buffer.
    active_task: Mutex<ActiveTask<T, S>>,
    completed_count: AtomicUsize,
}

struct PendingTasks<T> {
    tasks: VecDeque<T>,
    /// The stream is armed, or a worker is processing it.
    is_scheduled: bool,
}

struct ActiveTask<T, S> {
    task: Option<T>,
    worker_state: S,
}

impl<T, S> TaskQueue<T, S> {
    /// Returns an empty queue.
    pub fn new(worker_state: S) -> Self {
        Self {
            queue: Mutex::new(PendingTasks { tasks: VecDeque::new(), is_scheduled: false }),
            active_task: Mutex::new(ActiveTask { task: None, worker_state }),
            completed_count: AtomicUsize::new(0),
        }
    }

    /// Appends `task`. Returns true if the caller must arm the stream.
    pub fn push(&self, task: T) -> bool {
        let mut queue = self.queue.lock();
        queue.tasks.push_back(task);
        !mem::replace(&mut queue.is_scheduled, true)
    }

    /// The number of tasks completed so far. No worker accesses their buffers again.
    pub fn completed_count(&self) -> usize {
        self.completed_count.load(Ordering::Acquire)
    }

    /// Passes each task in order to `run_task`, for as long as that returns true for "completed".
    /// Returns true if a task is unfinished, in which case the caller must arm the stream again.
    pub fn process_tasks(
        &self,
        mut run_task: impl FnMut(&mut T, &mut S) -> io::Result<bool>,
    ) -> io::Result<bool> {
        let active_task = &mut *self.active_task.lock();
        loop {
            if active_task.task.is_none() {
                let mut queue = self.queue.lock();
                active_task.task = queue.tasks.pop_front();
                queue.is_scheduled = active_task.task.is_some();
            }
            let Some(task) = &mut active_task.task else { return Ok(false) };
            if !run_task(task, &mut active_task.worker_state)? {
                return Ok(true);
            }
            active_task.task = None;
            self.completed_count.fetch_add(1, Ordering::Release);
        }
    }

    /// Discards all tasks, and waits for a worker that is running one.
    pub fn cancel_tasks(&self) {
        self.queue.lock().tasks.clear();
        self.active_task.lock().task = None;
    }
}
