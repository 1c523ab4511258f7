//! The frames that the receiver has not acknowledged, and the rule for when each send completes.
//!
//! A small send is copied, and completes once the kernel has all of it. Any other send completes
//! when it is acknowledged. Either way the frame can be written again on a new stream.

#![allow(unsafe_code)]

use std::collections::VecDeque;

use super::frame::{FrameHeader, REPORT_FLAG, STREAM_ACK_FLAG, StreamMask, is_seq_after};
use super::replay_buffer::{ReplayBudget, ReplayBuffer, ReplaySlot};
use super::replay_policy::ReplayLimits;
use crate::error::error;
use crate::sys::address_range::AddressRange;
use crate::sys::buffer;
use crate::transport::{MAX_INFLIGHT, PathFault, SendDescriptor};

/// At most this many copied frames follow each other.
const MAX_FRAMES_PER_ACK: usize = 256;
/// No more reports are requested until one arrives, so they cannot fill a session that has no socket.
const MAX_REQUESTED_REPORT_COUNT: u32 = 4;

struct QueuedFrame {
    tag: i32,
    flags: u16,
    /// The caller's buffer, until it has been copied.
    payload: AddressRange,
    replay_slot: Option<ReplaySlot>,
    /// The send, until it is complete.
    send_seq: Option<u32>,
    /// The header and the stripes that the kernel has not fully accepted. While it is not 0, a stream
    /// may read `payload`.
    unsent_part_count: u32,
}

impl QueuedFrame {
    fn make_header(&self, frame_seq: u32, stream_mask: StreamMask) -> FrameHeader {
        FrameHeader {
            seq: frame_seq.into(),
            tag: self.tag.into(),
            len: (self.payload.len() as u32).into(),
            stream_mask: stream_mask.into(),
            flags: self.flags.into(),
        }
    }
}

/// The sender's record of one path's frames. It does no I/O.
pub struct SendQueue {
    frames: VecDeque<QueuedFrame>,
    first_seq: u32,
    /// The receiver has every frame before this.
    acked_seq: u32,
    /// How many frames at the back have not been through [`Self::copy_new_frames`].
    new_frame_count: usize,
    replay_buffer: ReplayBuffer,
    /// What has been copied since the last frame that requested an acknowledgement.
    copied_bytes: usize,
    /// The same, since the last that requested it in the stream.
    copied_frame_count: usize,
    /// How many reports have been requested since the last one arrived.
    requested_report_count: u32,
    /// The sends that wait for an acknowledgement.
    awaiting_ack_count: usize,
    completed_send_seqs: Vec<u32>,
}

impl SendQueue {
    /// Returns an empty queue that copies within `budget`.
    pub fn new(budget: ReplayBudget) -> Self {
        Self {
            frames: VecDeque::new(),
            first_seq: 0,
            acked_seq: 0,
            new_frame_count: 0,
            replay_buffer: ReplayBuffer::new(0, budget),
            copied_bytes: 0,
            copied_frame_count: 0,
            requested_report_count: 0,
            awaiting_ack_count: 0,
            completed_send_seqs: Vec::new(),
        }
    }

    /// Whether every frame has been acknowledged.
    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    /// The receiver has every frame before this sequence number.
    pub fn acked_seq(&self) -> u32 {
        self.acked_seq
    }

    /// Whether a send cannot complete without an acknowledgement.
    pub fn is_awaiting_ack(&self) -> bool {
        self.awaiting_ack_count > 0
    }

    /// Whether the newest frame has a part that the kernel has not accepted.
    pub fn is_writing(&self) -> bool {
        self.frames.back().is_some_and(|frame| frame.unsent_part_count > 0)
    }

    /// Whether a completed send is held only by this process, and not by the kernel.
    pub fn has_unwritten_copies(&self) -> bool {
        self.frames.iter().any(|frame| frame.send_seq.is_none() && frame.unsent_part_count > 0)
    }

    /// Appends a frame with a stripe for each stream in `stream_mask`, and returns its header.
    /// It is copied if `limits` allow that.
    ///
    /// # Safety
    /// `message.buffer` must be host memory that stays readable until
    /// [`drain_completed`](Self::drain_completed) reports it or the queue is dropped.
    #[inline]
    pub unsafe fn push(
        &mut self,
        message: &SendDescriptor,
        stream_mask: StreamMask,
        limits: ReplayLimits,
    ) -> FrameHeader {
        let (replay_slot, flags) = self.allocate_replay_slot(message.buffer.len(), limits);
        let frame = QueuedFrame {
            tag: message.tag,
            flags,
            payload: message.buffer,
            replay_slot,
            send_seq: Some(message.seq),
            unsent_part_count: 1 + stream_mask.count_ones(),
        };
        let header = frame.make_header(self.get_end_seq(), stream_mask);
        if self.frames.capacity() == 0 {
            // Its full size, so that a warm connection never allocates.
            self.frames.reserve_exact(MAX_FRAMES_PER_ACK + MAX_INFLIGHT);
        }
        self.frames.push_back(frame);
        self.new_frame_count += 1;
        header
    }

    /// Returns the frame's slot and flags. A send with no slot has to wait for its acknowledgement.
    #[inline]
    fn allocate_replay_slot(
        &mut self,
        message_bytes: usize,
        limits: ReplayLimits,
    ) -> (Option<ReplaySlot>, u16) {
        self.replay_buffer.try_resize_ring(limits.capacity_bytes);
        self.copied_bytes += message_bytes;
        self.copied_frame_count += 1;
        let is_ack_due = self.copied_bytes > limits.ack_interval_bytes;
        if is_ack_due {
            self.copied_bytes = 0;
        }
        let can_request_report =
            limits.uses_reports && self.requested_report_count < MAX_REQUESTED_REPORT_COUNT;
        if message_bytes < limits.message_bytes
            && (!is_ack_due || can_request_report)
            && self.copied_frame_count <= MAX_FRAMES_PER_ACK
            && let Some(replay_slot) = self.replay_buffer.allocate_slot(message_bytes)
        {
            self.requested_report_count += u32::from(is_ack_due);
            return (Some(replay_slot), if is_ack_due { REPORT_FLAG } else { 0 });
        }
        (self.copied_bytes, self.copied_frame_count) = (0, 0);
        self.awaiting_ack_count += 1;
        (None, STREAM_ACK_FLAG)
    }

    fn get_frame_index(&self, frame_seq: u32) -> usize {
        frame_seq.wrapping_sub(self.first_seq) as usize
    }

    fn get_end_seq(&self) -> u32 {
        self.first_seq.wrapping_add(self.frames.len() as u32)
    }

    /// Records that the kernel has accepted one part of the frame `frame_seq`.
    #[inline]
    pub fn complete_part(&mut self, frame_seq: u32) {
        let frame_index = self.get_frame_index(frame_seq);
        let frame = &mut self.frames[frame_index];
        frame.unsent_part_count -= 1;
        if frame.unsent_part_count == 0 && frame.replay_slot.is_some() {
            self.completed_send_seqs.extend(frame.send_seq.take());
        }
    }

    /// Records that a report has arrived over the control channel.
    pub fn record_report(&mut self) {
        self.requested_report_count = 0;
    }

    /// Records that the receiver has every frame before `acked_seq`. An older value is ignored.
    /// Returns the payload bytes of the frames that were not acknowledged before.
    pub fn handle_ack(&mut self, acked_seq: u32) -> Result<usize, PathFault> {
        let mut acked_bytes = 0;
        if acked_seq.wrapping_sub(self.acked_seq) <= self.get_end_seq().wrapping_sub(self.acked_seq)
        {
            let acked_frames = self
                .frames
                .range(self.get_frame_index(self.acked_seq)..self.get_frame_index(acked_seq));
            acked_bytes = acked_frames.map(|frame| frame.payload.len()).sum();
            self.acked_seq = acked_seq;
            self.copy_new_frames();
            self.remove_acked_frames();
        } else if !is_seq_after(self.acked_seq, acked_seq) {
            return Err(PathFault::Fatal(error!(
                Remote,
                "invalid TCP acknowledgement: seq={acked_seq}, but the next frame is {}",
                self.get_end_seq()
            )));
        }
        Ok(acked_bytes)
    }

    /// Calls `on_complete` with the sequence number of each send that has completed.
    #[inline]
    pub fn drain_completed(&mut self, on_complete: &mut dyn FnMut(u32)) {
        self.copy_new_frames();
        if self.first_seq != self.acked_seq {
            self.remove_acked_frames();
        }
        self.completed_send_seqs.drain(..).for_each(on_complete);
    }

    /// Fills the replay slots. This waits until after the system call, so it delays no message.
    #[inline]
    fn copy_new_frames(&mut self) {
        while self.new_frame_count > 0 {
            let frame_index = self.frames.len() - self.new_frame_count;
            let frame = &mut self.frames[frame_index];
            if let Some(ReplaySlot { range, .. }) = frame.replay_slot {
                // SAFETY: the send has not been reported, so the contract of `push` covers the
                // payload. The slot is allocated, and nothing reads it yet.
                unsafe { buffer::copy_bytes(range, frame.payload, false) };
                frame.payload = range;
            }
            self.new_frame_count -= 1;
        }
    }

    /// An acknowledgement can overtake a worker's report, so a frame also waits for that.
    fn remove_acked_frames(&mut self) {
        while self.first_seq != self.acked_seq
            && self.frames[0].unsent_part_count == 0
            && let Some(frame) = self.frames.pop_front()
        {
            self.first_seq = self.first_seq.wrapping_add(1);
            self.completed_send_seqs.extend(frame.send_seq);
            match frame.replay_slot {
                Some(replay_slot) => self.replay_buffer.free_slot(replay_slot),
                None => self.awaiting_ack_count -= 1,
            }
        }
        if self.frames.is_empty() {
            (self.copied_bytes, self.copied_frame_count) = (0, 0);
        }
    }

    /// Marks every unacknowledged frame as unsent, and calls `write_frame` with the header and the
    /// payload of each, for the main stream. No stream may hold a frame of this queue.
    ///
    /// A payload is valid until [`complete_part`](Self::complete_part) is called for its frame.
    pub fn rewind_frames(&mut self, mut write_frame: impl FnMut(FrameHeader, AddressRange)) {
        self.copy_new_frames();
        let acked_count = self.get_frame_index(self.acked_seq);
        for (frame_index, frame) in self.frames.iter_mut().enumerate() {
            frame.unsent_part_count = u32::from(frame_index >= acked_count);
            if frame_index >= acked_count {
                let frame_seq = self.first_seq.wrapping_add(frame_index as u32);
                write_frame(frame.make_header(frame_seq, 0), frame.payload);
            }
        }
    }

    /// Returns the replay memory of an empty queue, if other paths are short of it.
    pub fn release_memory_under_pressure(&mut self) {
        self.replay_buffer.release_under_memory_pressure();
    }
}
