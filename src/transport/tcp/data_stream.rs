//! A path's handle on a data stream, whose tasks the path queues and a worker runs in order.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use super::frame_reader::IoTask;
use super::stream_state::{StreamIo, StreamState, StreamWorkers};
use crate::sys::rlimit;

/// An additional stream for the stripes of large messages. Once it has been dropped, no worker
/// accesses a buffer that was submitted to it.
pub struct DataStream<W: StreamWorkers> {
    /// The stream's bit position in a frame header's mask.
    pub index: usize,
    state: Arc<StreamState<W::Stream>>,
    /// `None` if no worker could be started. [`poll`](Self::poll) then runs the tasks.
    registration: Option<W::Registration>,
    /// The frame sequence number of each unreported task, oldest first.
    frame_seqs: VecDeque<u32>,
    /// The queue's `completed_count` at the last poll.
    reported_count: usize,
}

impl<W: StreamWorkers> DataStream<W> {
    /// Registers `stream` with `workers`.
    pub fn new(workers: &W, stream: W::Stream, index: usize, stream_io: StreamIo) -> Self {
        let stream_state = Arc::new(StreamState::new(stream, stream_io));
        let registration = workers
            .register_stream(&stream_state)
            .inspect_err(|error| {
                let reason = rlimit::describe_errno(error);
                tracing::warn!("cannot start a TCP worker, so throughput may be lower: {reason}");
            })
            .ok();
        tracing::debug!(stream_index = index, role = ?stream_state.role, "TCP data stream added");
        Self {
            index,
            state: stream_state,
            registration,
            frame_seqs: VecDeque::new(),
            reported_count: 0,
        }
    }

    /// The underlying byte stream.
    pub fn stream(&self) -> &W::Stream {
        &self.state.stream
    }

    /// The number of tasks that [`poll`](Self::poll) has not reported.
    pub fn pending_count(&self) -> usize {
        self.frame_seqs.len()
    }

    /// Queues `task` behind the earlier ones.
    ///
    /// # Safety
    /// `task.buffer` must be host memory that stays valid until [`poll`](Self::poll) reports
    /// `frame_seq` or the stream is dropped. For a receive, no Rust reference may point into it.
    pub unsafe fn submit_task(&mut self, task: IoTask, frame_seq: u32) -> io::Result<()> {
        self.frame_seqs.push_back(frame_seq);
        if self.state.tasks.push(task)
            && let Some(registration) = &self.registration
        {
            W::arm_stream(registration, &self.state)?;
        }
        Ok(())
    }

    /// Calls `on_complete` with the frame sequence number of each newly completed task. Fails if the stream
    /// has failed with a task unfinished.
    pub fn poll(&mut self, on_complete: impl FnMut(u32)) -> Result<(), &io::Error> {
        if self.frame_seqs.is_empty() {
            return Ok(());
        }
        if self.registration.is_none() && self.state.error.get().is_none() {
            self.state.process_tasks(|| Ok(()));
        }
        // Loaded before the count, so that each task that completed before the error is reported.
        let error = self.state.error.get();
        let completed_count = self.state.tasks.completed_count();
        let new_count = completed_count.wrapping_sub(self.reported_count);
        self.frame_seqs.drain(..new_count).for_each(on_complete);
        self.reported_count = completed_count;
        match error {
            Some(error) if !self.frame_seqs.is_empty() => Err(error),
            _ => Ok(()),
        }
    }
}

impl<W: StreamWorkers> Drop for DataStream<W> {
    fn drop(&mut self) {
        self.registration.iter().for_each(W::unregister_stream);
        self.state.tasks.cancel_tasks();
    }
}
