//! The main stream's reverse direction, which carries acknowledgements and CTS messages.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::{io, iter};

use zerocopy::{FromBytes, IntoBytes};

use super::byte_stream::{ByteStream, Segment};
use super::frame::{Feedback, FeedbackRecord, is_seq_after};
use crate::error::error;
use crate::sys::address_range::AddressRange;
use crate::sys::socket::map_would_block;
use crate::transport::{Cts, MAX_INFLIGHT, PathFault};

const RECORD_BYTES: usize = size_of::<FeedbackRecord>();
const READ_BUFFER_BYTES: usize = 32 * RECORD_BYTES;

/// The receiver's records that the stream has not accepted.
#[derive(Default)]
pub struct FeedbackWriter {
    unsent_bytes: Vec<u8>,
}

impl FeedbackWriter {
    /// Whether a record is waiting for [`Self::flush_records`].
    pub fn has_unsent_records(&self) -> bool {
        !self.unsent_bytes.is_empty()
    }

    /// Queues `feedback` for the next [`Self::flush_records`].
    pub fn push(&mut self, feedback: Feedback) {
        self.unsent_bytes.extend(FeedbackRecord::from(feedback).as_bytes());
    }

    /// Writes what `stream` accepts. If it has failed, the records are discarded: it may still
    /// hold frames, and its reader finds the failure after those.
    #[inline]
    pub fn flush_records(&mut self, stream: &impl ByteStream) {
        if self.unsent_bytes.is_empty() {
            return;
        }
        let segment = Segment { header: &self.unsent_bytes, payload: AddressRange::default() };
        // SAFETY: the payload is empty.
        let write_result = map_would_block(unsafe { stream.write_segments(iter::once(segment)) });
        let consumed_bytes = match write_result {
            Ok(written_bytes) => written_bytes,
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::ENOBUFS)) => 0,
            Err(_) => self.unsent_bytes.len(),
        };
        self.unsent_bytes.drain(..consumed_bytes);
    }
}

/// The sender's buffer for incoming records.
pub struct FeedbackReader {
    read_buffer: [u8; READ_BUFFER_BYTES],
    /// `read_buffer[start_offset..end_offset]` has not been consumed.
    start_offset: usize,
    end_offset: usize,
}

impl Default for FeedbackReader {
    fn default() -> Self {
        Self { read_buffer: [0; _], start_offset: 0, end_offset: 0 }
    }
}

impl FeedbackReader {
    /// Reads from `stream` once. Every whole record must have been popped.
    pub fn fill_buffer(&mut self, stream: &impl ByteStream) -> io::Result<()> {
        self.read_buffer.copy_within(self.start_offset..self.end_offset, 0);
        (self.start_offset, self.end_offset) = (0, self.end_offset - self.start_offset);
        self.end_offset +=
            map_would_block(stream.read_bytes(&mut self.read_buffer[self.end_offset..]))?;
        Ok(())
    }

    /// Takes the oldest record that has been read in full.
    pub fn pop(&mut self) -> Option<Feedback> {
        let (record, _) =
            FeedbackRecord::read_from_prefix(&self.read_buffer[self.start_offset..self.end_offset])
                .ok()?;
        self.start_offset += RECORD_BYTES;
        Some(record.into())
    }
}

/// The CTS messages that no send has taken.
#[derive(Default)]
pub struct CtsQueue {
    entries: VecDeque<Cts>,
    last_seq: Option<u32>,
    /// A fault that was found while polling for a CTS, and has not been returned.
    pub fault: Option<PathFault>,
}

impl CtsQueue {
    /// Whether [`pop`](Self::pop) would return nothing.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Appends `cts`, unless the receiver has repeated it after a reconnect.
    pub fn push(&mut self, cts: Cts) -> Result<(), PathFault> {
        if self.last_seq.is_some_and(|last_seq| !is_seq_after(cts.seq, last_seq)) {
            return Ok(());
        }
        if self.entries.len() == MAX_INFLIGHT {
            let error =
                error!(Remote, "the peer sent more than {MAX_INFLIGHT} unused CTS messages");
            return Err(PathFault::Fatal(error));
        }
        self.last_seq = Some(cts.seq);
        self.entries.push_back(cts);
        Ok(())
    }

    /// Takes the oldest CTS.
    pub fn pop(&mut self) -> Option<Cts> {
        self.entries.pop_front()
    }
}
