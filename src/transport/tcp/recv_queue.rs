//! The frames that have begun to arrive. They complete in order, so one number acknowledges them.

#![allow(unsafe_code)]

use std::collections::VecDeque;

use super::frame::{FrameHeader, REPORT_FLAG, STREAM_ACK_FLAG};
use super::frame_reader::IoTask;
use super::matching::MessageMatcher;
use crate::error::error;
use crate::transport::{MAX_MESSAGE_BYTES, PathFault, RecvCallback};
use crate::wire::control::ControlIo;

/// A frame keeps its destination across a reconnect, and is then received again from its start.
struct InboundFrame {
    message_index: usize,
    tag: i32,
    destination: IoTask,
    /// The stripes, or the one inline payload, that have not fully arrived.
    missing_part_count: u32,
    flags: u16,
}

/// The receiver's record of one path's frames. It does no I/O.
pub struct RecvQueue {
    /// Gives each frame its destination.
    pub matcher: MessageMatcher,
    frames: VecDeque<InboundFrame>,
    /// The sequence number of the first of `frames`.
    arrived_seq: u32,
    /// How many of `frames` have had their header on the main stream in use.
    started_count: usize,
    /// A frame that requested an acknowledgement has arrived since the last one.
    pub is_ack_due: bool,
    /// The same for a report.
    pub is_report_due: bool,
}

impl RecvQueue {
    /// Returns a queue that expects frame 0.
    pub fn new(matcher: MessageMatcher) -> Self {
        Self {
            matcher,
            frames: VecDeque::new(),
            arrived_seq: 0,
            started_count: 0,
            is_ack_due: false,
            is_report_due: false,
        }
    }

    /// Every frame before this sequence number has arrived.
    pub fn arrived_seq(&self) -> u32 {
        self.arrived_seq
    }

    /// Whether part of a frame has arrived.
    pub fn has_partial_frame(&self) -> bool {
        !self.frames.is_empty()
    }

    /// Returns `None` if no header should be read now, and else whether a GPU is likely to poll the
    /// next frame's destination.
    #[inline]
    pub fn predict_gpu_polling(&self) -> Option<bool> {
        match self.frames.get(self.started_count) {
            Some(frame) => Some(frame.destination.is_gpu_polled),
            None => self.matcher.get_oldest_unmatched().map(|descriptor| descriptor.is_gpu_polled),
        }
    }

    /// Validates `header`, and returns the frame's destination. That stays valid until
    /// [`complete_part`](Self::complete_part) has been called for each part, or the queue is dropped.
    #[inline]
    pub fn begin_frame(
        &mut self,
        header: FrameHeader,
        control: &impl ControlIo,
    ) -> Result<IoTask, PathFault> {
        let (tag, payload_bytes) = (header.tag.get(), header.len.get() as usize);
        let expected_seq = self.arrived_seq.wrapping_add(self.started_count as u32);
        let differs_from_earlier_frame = self.frames.get(self.started_count).is_some_and(|frame| {
            (frame.tag, frame.destination.buffer.len()) != (tag, payload_bytes)
        });
        if header.seq != expected_seq
            || payload_bytes > MAX_MESSAGE_BYTES
            || differs_from_earlier_frame
        {
            return Err(PathFault::Fatal(error!(
                Remote,
                "invalid TCP frame header: seq={} (expected {expected_seq}) tag={tag} \
                 len={payload_bytes} (maximum {MAX_MESSAGE_BYTES})",
                header.seq
            )));
        }
        if self.started_count == self.frames.len() {
            let (message_index, destination) =
                self.matcher.begin_message(tag, payload_bytes, control)?;
            self.frames.push_back(InboundFrame {
                message_index,
                tag,
                destination,
                missing_part_count: 0,
                flags: 0,
            });
        }
        let frame = &mut self.frames[self.started_count];
        frame.missing_part_count = header.stream_mask.get().count_ones().max(1);
        frame.flags = header.flags.get();
        self.started_count += 1;
        Ok(frame.destination)
    }

    /// Records the arrival of one part of frame `frame_seq`. Returns whether a receive has completed.
    ///
    /// # Safety
    /// Nothing may write to that part any more.
    #[inline]
    pub unsafe fn complete_part(&mut self, frame_seq: u32, on_received: RecvCallback<'_>) -> bool {
        self.frames[frame_seq.wrapping_sub(self.arrived_seq) as usize].missing_part_count -= 1;
        let mut has_completed = false;
        while self.started_count > 0
            && self.frames[0].missing_part_count == 0
            && let Some(frame) = self.frames.pop_front()
        {
            (self.arrived_seq, self.started_count) =
                (self.arrived_seq.wrapping_add(1), self.started_count - 1);
            self.is_ack_due |= frame.flags & STREAM_ACK_FLAG != 0;
            self.is_report_due |= frame.flags & REPORT_FLAG != 0;
            // SAFETY: this function has been called for each part of the frame.
            has_completed |=
                unsafe { self.matcher.finish_message(frame.message_index, on_received) };
        }
        has_completed
    }

    /// Expects every incomplete frame again. No stream may hold a part of one.
    pub fn rewind_frames(&mut self) {
        (self.started_count, self.is_ack_due) = (0, false);
    }
}
