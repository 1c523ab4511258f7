//! Matches incoming messages to posted buffers, and stores those that are ahead of their buffer.

#![allow(unsafe_code)]

use std::collections::VecDeque;

use slab::Slab;

use super::frame_reader::IoTask;
use crate::error::IoContext;
use crate::sys::buffer::{self, AnonymousMapping};
use crate::transport::{
    Cts, PathFault, RecvCallback, RecvDescriptor, TagMatcher, make_truncation_error,
};
use crate::wire::control::ControlIo;
use crate::wire::message::ControlMessage;

/// An unexpected message occupies at least one page.
const MIN_UNEXPECTED_COST_BYTES: usize = 4 << 10;

/// The receives of one path, and the messages that have begun to arrive for them.
pub struct MessageMatcher {
    /// The posted buffers that `tag_matcher` has not taken.
    posted_buffers: VecDeque<RecvDescriptor>,
    tag_matcher: TagMatcher<RecvDescriptor>,
    /// How many posted buffers have not been reported.
    pending_recv_count: usize,
    messages: Slab<InboundMessage>,
    /// The indexes in `messages` of those that have matched no buffer, oldest first.
    unexpected_indices: VecDeque<usize>,
    max_unexpected_bytes: usize,
    paused_tags: Vec<i32>,
}

/// A message whose header has been read, and whose receive has not completed.
struct InboundMessage {
    tag: i32,
    payload_bytes: usize,
    has_arrived: bool,
    target: Option<RecvDescriptor>,
    /// The sends of a group arrive in any order. One that matches no buffer yet is stored here, so
    /// that it does not block the others.
    unexpected_buffer: Option<AnonymousMapping>,
}

impl MessageMatcher {
    /// Above `max_unexpected_bytes` of unexpected messages, the matcher pauses their tags.
    pub fn new(max_unexpected_bytes: usize) -> Self {
        Self {
            posted_buffers: VecDeque::new(),
            tag_matcher: TagMatcher::default(),
            pending_recv_count: 0,
            messages: Slab::new(),
            unexpected_indices: VecDeque::new(),
            max_unexpected_bytes,
            paused_tags: Vec::new(),
        }
    }

    /// Appends `buffers`.
    ///
    /// # Safety
    /// As for [`RecvPath::post_recv`](crate::transport::RecvPath::post_recv).
    #[inline]
    pub unsafe fn post_buffers(&mut self, buffers: &[RecvDescriptor]) {
        self.posted_buffers.extend(buffers);
        self.pending_recv_count += buffers.len();
    }

    /// Whether a posted buffer has not been reported.
    pub fn has_pending_recv(&self) -> bool {
        self.pending_recv_count > 0
    }

    /// Returns the oldest buffer that no message has matched.
    #[inline]
    pub fn get_oldest_unmatched(&self) -> Option<&RecvDescriptor> {
        self.tag_matcher.unmatched_recvs().first().or(self.posted_buffers.front())
    }

    /// Yields each CTS that no message has shown the sender to have.
    pub fn iter_unconfirmed_cts(&self) -> impl Iterator<Item = Cts> {
        self.posted_buffers.iter().map(|descriptor| descriptor.cts)
    }

    /// Returns a new message's index, and its destination, which stays valid until
    /// [`finish_message`](Self::finish_message) or the matcher's drop.
    #[inline]
    pub fn begin_message(
        &mut self,
        tag: i32,
        payload_bytes: usize,
        control: &impl ControlIo,
    ) -> Result<(usize, IoTask), PathFault> {
        // Messages with one tag must match in order.
        let target = if self.has_unexpected_with_tag(tag) {
            None
        } else {
            self.match_tag(tag, payload_bytes)?
        };
        let (buffer, is_gpu_polled, unexpected_buffer) = match &target {
            Some(target) => (target.buffer, target.is_gpu_polled, None),
            None => {
                let mapping = AnonymousMapping::new(payload_bytes.max(1))
                    .context(format_args!("map {payload_bytes} bytes for an unexpected message"))
                    .map_err(PathFault::Fatal)?;
                (mapping.range(), false, Some(mapping))
            }
        };
        let message =
            InboundMessage { tag, payload_bytes, has_arrived: false, target, unexpected_buffer };
        let message_index = self.messages.insert(message);
        if target.is_none() {
            self.queue_unexpected_message(message_index, control);
        }
        Ok((message_index, IoTask { buffer: buffer.get_subrange(0, payload_bytes), is_gpu_polled }))
    }

    /// Records that the message has arrived. If it has matched a buffer, completes that receive and
    /// returns true.
    ///
    /// # Safety
    /// Nothing may write to the message's destination any more.
    #[inline]
    pub unsafe fn finish_message(
        &mut self,
        message_index: usize,
        on_received: RecvCallback<'_>,
    ) -> bool {
        let message = &mut self.messages[message_index];
        message.has_arrived = true;
        let Some(target) = message.target else { return false };
        let InboundMessage { payload_bytes, unexpected_buffer, .. } =
            self.messages.remove(message_index);
        if let Some(mapping) = unexpected_buffer {
            let payload = mapping.range().get_subrange(0, payload_bytes);
            // SAFETY: nothing writes to `payload`. The contract of `post_buffers` covers the target
            // until it is reported below.
            unsafe { buffer::copy_bytes(target.buffer, payload, target.is_gpu_polled) };
        }
        self.pending_recv_count -= 1;
        on_received(target.cts.seq as u8, payload_bytes);
        true
    }

    fn has_unexpected_with_tag(&self, tag: i32) -> bool {
        self.unexpected_indices.iter().any(|index| self.messages[*index].tag == tag)
    }

    /// Takes the buffer for `tag`, and fails if it is smaller than `payload_bytes`.
    #[inline]
    fn match_tag(
        &mut self,
        tag: i32,
        payload_bytes: usize,
    ) -> Result<Option<RecvDescriptor>, PathFault> {
        match self.tag_matcher.match_tag(tag, || self.posted_buffers.pop_front()) {
            Some(RecvDescriptor { buffer, .. }) if payload_bytes > buffer.len() => {
                Err(PathFault::Fatal(make_truncation_error(payload_bytes, buffer.len())))
            }
            target => Ok(target),
        }
    }

    /// Queues the message, and pauses its tag if the queue is over `max_unexpected_bytes`.
    #[cold]
    fn queue_unexpected_message(&mut self, message_index: usize, control: &impl ControlIo) {
        self.unexpected_indices.push_back(message_index);
        let messages = self.unexpected_indices.iter().map(|index| &self.messages[*index]);
        let total_bytes: usize =
            messages.map(|message| message.payload_bytes.max(MIN_UNEXPECTED_COST_BYTES)).sum();
        let tag = self.messages[message_index].tag;
        if total_bytes > self.max_unexpected_bytes && !self.paused_tags.contains(&tag) {
            self.paused_tags.push(tag);
            control.send_message(ControlMessage::PauseTag { tag, is_paused: true });
        }
    }

    /// Matches unexpected messages to posted buffers, and resumes each tag that has none left.
    #[inline]
    pub fn match_unexpected_messages(
        &mut self,
        control: &impl ControlIo,
        on_received: RecvCallback<'_>,
    ) -> Result<(), PathFault> {
        let mut queue_position = 0;
        while let Some(&message_index) = self.unexpected_indices.get(queue_position) {
            let InboundMessage { tag, payload_bytes, has_arrived, .. } =
                self.messages[message_index];
            let Some(target) = self.match_tag(tag, payload_bytes)? else {
                queue_position += 1;
                continue;
            };
            self.messages[message_index].target = Some(target);
            self.unexpected_indices.remove(queue_position);
            if has_arrived {
                // SAFETY: the earlier call that set `has_arrived` had the same contract.
                unsafe { self.finish_message(message_index, on_received) };
            }
            // The match may have ended a group, and the next group may match an earlier message.
            queue_position = 0;
            if self.paused_tags.contains(&tag) && !self.has_unexpected_with_tag(tag) {
                self.paused_tags.retain(|paused_tag| *paused_tag != tag);
                control.send_message(ControlMessage::PauseTag { tag, is_paused: false });
            }
        }
        Ok(())
    }
}
