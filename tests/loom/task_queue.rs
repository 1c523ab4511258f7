//! A TCP data stream's owner and its workers. Loom reports any two buffer accesses that can race.

use std::mem;
use std::sync::Arc;

use loom::cell::UnsafeCell;
use rustnet::loom_exports::{Mutex, TaskQueue};

use crate::{check_model, spawn_thread};

struct MockDataStream {
    /// A task is a buffer index. The worker's state is whether the socket is ready, so that the
    /// next task completes in one call.
    tasks: TaskQueue<usize, bool>,
    buffers: [UnsafeCell<()>; 2],
    /// As in epoll, arming twice produces one event.
    is_armed: Mutex<bool>,
}

// SAFETY: the cells hold nothing, and are never dereferenced.
unsafe impl Sync for MockDataStream {}

impl MockDataStream {
    fn new() -> Arc<Self> {
        let (buffers, is_armed) = Default::default();
        Arc::new(Self { tasks: TaskQueue::new(false), buffers, is_armed })
    }

    fn access_buffer(&self, index: usize) {
        self.buffers[index].with_mut(|_| {});
    }

    fn submit_task(&self, buffer_index: usize) {
        self.access_buffer(buffer_index);
        if self.tasks.push(buffer_index) {
            *self.is_armed.lock() = true;
        }
    }

    fn process_tasks(&self) {
        let needs_rearm = self.tasks.process_tasks(|buffer_index, is_ready| {
            self.access_buffer(*buffer_index);
            Ok(mem::replace(is_ready, true))
        });
        if needs_rearm.unwrap() {
            *self.is_armed.lock() = true;
        }
    }

    fn process_while_armed(&self) {
        while mem::take(&mut *self.is_armed.lock()) {
            self.process_tasks();
        }
    }

    /// The second worker runs without the stream being armed, as after `EPOLLHUP`.
    fn start_workers(self: &Arc<Self>) -> [loom::thread::JoinHandle<()>; 2] {
        [Self::process_while_armed, Self::process_tasks].map(|run_worker| {
            let stream = self.clone();
            spawn_thread(move || run_worker(&stream))
        })
    }
}

#[test]
fn submitted_tasks_complete_and_release_their_buffers() {
    check_model(|| {
        let stream = MockDataStream::new();
        stream.submit_task(0);
        let workers = stream.start_workers();
        stream.submit_task(1);
        (0..stream.tasks.completed_count()).for_each(|index| stream.access_buffer(index));
        workers.into_iter().for_each(|worker| worker.join().unwrap());
        stream.process_while_armed();
        assert_eq!(stream.tasks.completed_count(), 2);
    });
}

#[test]
fn stopped_queue_accesses_no_buffer() {
    check_model(|| {
        let stream = MockDataStream::new();
        (0..2).for_each(|index| stream.submit_task(index));
        stream.start_workers();
        stream.tasks.cancel_tasks();
        (0..2).for_each(|index| stream.access_buffer(index));
    });
}
