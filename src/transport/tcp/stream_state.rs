//! The part of a data stream that its path shares with the workers, and the workers' interface.

#![allow(unsafe_code)]

use std::sync::{Arc, OnceLock};
use std::{io, mem};

use super::byte_stream::ByteStream;
use super::frame_reader::{FrameReader, IoTask};
use super::frame_writer::FrameWriter;
use super::task_queue::TaskQueue;
use crate::thread;
use crate::wire::control::Role;

/// After this many bytes a stream goes to the back of the run queue, so that no other is starved.
const MAX_BYTES_PER_POLL: usize = 2 << 20;

/// Runs the tasks of data streams off the calling thread.
pub trait StreamWorkers: Send + Sync {
    /// The type of the streams.
    type Stream: ByteStream;
    /// Identifies a registered stream.
    type Registration: Send;

    /// Records that a message is large enough for data streams, and returns how many of them there
    /// are CPUs for.
    fn record_large_message(&self) -> usize {
        usize::MAX
    }

    /// Adds `stream_state`, unarmed.
    fn register_stream(
        &self,
        stream_state: &Arc<StreamState<Self::Stream>>,
    ) -> io::Result<Self::Registration>;

    /// Makes a worker call [`StreamState::process_tasks`] once, when the stream is ready.
    fn arm_stream(
        registration: &Self::Registration,
        stream_state: &StreamState<Self::Stream>,
    ) -> io::Result<()>;

    /// Removes the stream. A worker that is already processing it may continue.
    fn unregister_stream(registration: &Self::Registration);
}

/// What a data stream's worker keeps from one task to the next.
pub enum StreamIo {
    /// The sender only writes.
    Writer(FrameWriter),
    /// The receiver only reads.
    Reader(FrameReader),
}

/// A data stream's byte stream and task queue.
pub struct StreamState<S> {
    pub(super) stream: S,
    pub(super) role: Role,
    pub(super) tasks: TaskQueue<IoTask, StreamIo>,
    /// The first I/O error. The stream is not armed again after it.
    pub(super) error: OnceLock<io::Error>,
}

impl<S: ByteStream> StreamState<S> {
    pub(super) fn new(stream: S, stream_io: StreamIo) -> Self {
        let role =
            if matches!(stream_io, StreamIo::Writer(_)) { Role::Sender } else { Role::Receiver };
        Self { stream, role, tasks: TaskQueue::new(stream_io), error: OnceLock::new() }
    }

    /// Runs tasks until none is left, or else calls `rearm_stream` to be scheduled again. An error or a
    /// panic is stored for the path.
    pub fn process_tasks(&self, rearm_stream: impl FnOnce() -> io::Result<()>) {
        let transfer_result = match thread::catch_panic(|| Ok(self.transfer_bytes())) {
            Ok(Ok(true)) => rearm_stream(),
            Ok(Ok(false)) => Ok(()),
            Ok(Err(error)) => Err(error),
            Err(panic_error) => Err(io::Error::other(panic_error)),
        };
        if let Err(error) = transfer_result {
            _ = self.error.set(error);
        }
    }

    /// Returns whether a task is unfinished.
    fn transfer_bytes(&self) -> io::Result<bool> {
        let mut transferred_bytes = 0;
        self.tasks.process_tasks(|task, stream_io| {
            while transferred_bytes < MAX_BYTES_PER_POLL {
                // SAFETY: the task is unfinished and the queue has not been stopped, so the contract
                // of `DataStream::submit_task` covers its buffer.
                let (step_bytes, is_done) =
                    unsafe { stream_io.transfer_step_bytes(&self.stream, task) }?;
                transferred_bytes += step_bytes;
                if is_done || step_bytes == 0 {
                    return Ok(is_done);
                }
            }
            Ok(false)
        })
    }
}

impl StreamIo {
    /// Advances `task`. Returns about how many bytes were moved, or 0 if none can be, and whether the
    /// task is done.
    ///
    /// # Safety
    /// As for `DataStream::submit_task`.
    unsafe fn transfer_step_bytes(
        &mut self,
        stream: &impl ByteStream,
        task: &mut IoTask,
    ) -> io::Result<(usize, bool)> {
        match self {
            Self::Writer(writer) => {
                if !task.buffer.is_empty() {
                    // SAFETY: the task is done only once the writer is empty.
                    unsafe { writer.push(None, mem::take(&mut task.buffer)) };
                }
                Ok((writer.flush_frames(stream, |_| {})?, writer.is_empty()))
            }
            Self::Reader(_) if task.buffer.is_empty() => Ok((0, true)),
            Self::Reader(reader) => {
                let remaining_bytes = task.buffer.len();
                // SAFETY: the contracts are the same.
                let has_progressed = unsafe { reader.read_payload(stream, task) }?;
                let read_byte_count =
                    (remaining_bytes - task.buffer.len()).max(has_progressed.into());
                Ok((read_byte_count, task.buffer.is_empty()))
            }
        }
    }
}
