//! Threads that make the slow verbs calls of data calls, while the request waits and no comm is
//! locked.

use std::sync::Arc;
use std::sync::mpsc::{self, Sender};

use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use crate::error::{IoContext, Result};
use crate::thread::{catch_panic, spawn_loop};

/// Registers and frees buffers, opens flush QPs, and destroys loopback QPs.
pub static MEMORY_THREAD: BackgroundThread = BackgroundThread::new("rustnet-memory");
/// Searches for staging ports. A search can wait for a self-test, which must delay no registration.
pub static STAGING_THREAD: BackgroundThread = BackgroundThread::new("rustnet-staging");

type Task = Box<dyn FnOnce() + Send>;

/// Runs tasks in order of submission. It starts with the first task, so most jobs never have it.
pub struct BackgroundThread {
    name: &'static str,
    task_sender: OnceCell<Sender<Task>>,
}

impl BackgroundThread {
    const fn new(name: &'static str) -> Self {
        Self { name, task_sender: OnceCell::new() }
    }

    /// Queues `task`, or runs it at once if the thread cannot be started.
    pub fn submit_task(&self, task: impl FnOnce() + Send + 'static) {
        let spawn_thread = || {
            let (task_sender, task_receiver) = mpsc::channel::<Task>();
            spawn_loop(self.name, move || _ = task_receiver.recv().map(|task| task()))
                .context(format_args!("start the thread {}", self.name))
                .map(|()| task_sender)
        };
        match self.task_sender.get_or_try_init(spawn_thread) {
            // The thread never ends, so the channel stays open.
            Ok(task_sender) => _ = task_sender.send(Box::new(task)),
            Err(error) => {
                tracing::info!("{error}");
                task();
            }
        }
    }

    /// Queues `compute_output`, which is skipped if the handle is dropped before it starts.
    pub fn start_task<T: Send + 'static>(
        &self,
        compute_output: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> TaskHandle<T> {
        let output = Arc::new(Mutex::new(None));
        let weak_output = Arc::downgrade(&output);
        self.submit_task(move || {
            if let Some(output) = weak_output.upgrade() {
                let computed_output = catch_panic(compute_output);
                *output.lock() = Some(computed_output);
            }
        });
        TaskHandle(output)
    }
}

/// The output of [`BackgroundThread::start_task`].
pub struct TaskHandle<T>(Arc<Mutex<Option<Result<T>>>>);

impl<T> TaskHandle<T> {
    /// Takes the output, if the task has finished.
    pub fn poll_output(&self) -> Option<Result<T>> {
        self.0.try_lock()?.take()
    }
}

/// Values that [`MEMORY_THREAD`] is to drop. Dropping the queue drops those that are left and waits
/// for the one in progress, so that none outlives its comm.
pub struct DropQueue<T>(Vec<Arc<Mutex<Option<T>>>>);

impl<T> Default for DropQueue<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Send + 'static> DropQueue<T> {
    /// Has `value` dropped before any later task of [`MEMORY_THREAD`] starts.
    pub fn push(&mut self, value: T) {
        self.poll_pending_drops();
        let slot = Arc::new(Mutex::new(Some(value)));
        self.0.push(slot.clone());
        MEMORY_THREAD.submit_task(move || *slot.lock() = None);
    }

    /// Returns whether every value has been dropped, without blocking.
    pub fn poll_pending_drops(&mut self) -> bool {
        self.0.retain(|slot| slot.try_lock().is_none_or(|value| value.is_some()));
        self.0.is_empty()
    }
}

impl<T> Drop for DropQueue<T> {
    fn drop(&mut self) {
        self.0.iter().for_each(|slot| *slot.lock() = None);
    }
}
