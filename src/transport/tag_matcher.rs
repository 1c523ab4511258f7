//! NCCL's rule for matching sends to the buffers of grouped receives.

use arrayvec::ArrayVec;

use crate::wire::cts::{Cts, MAX_RECVS};

/// Matches a tag to a buffer of the oldest `irecv` that still has an unmatched buffer.
pub struct TagMatcher<T> {
    unmatched_recvs: ArrayVec<T, MAX_RECVS>,
    /// Whether the last buffer of the current `irecv` has been read.
    has_whole_group: bool,
}

impl<T> Default for TagMatcher<T> {
    fn default() -> Self {
        Self { unmatched_recvs: ArrayVec::new(), has_whole_group: false }
    }
}

impl<T: AsRef<Cts>> TagMatcher<T> {
    /// Takes the buffer for `tag`, if it is posted. `take_next_buffer` yields posted buffers in order.
    #[inline(always)]
    pub fn match_tag(
        &mut self,
        tag: i32,
        mut take_next_buffer: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        if let Some(index) =
            self.unmatched_recvs.iter().position(|buffer| buffer.as_ref().tag == tag)
        {
            return Some(self.unmatched_recvs.remove(index));
        }
        self.has_whole_group &= !self.unmatched_recvs.is_empty();
        while !self.has_whole_group && !self.unmatched_recvs.is_full() {
            let buffer = take_next_buffer()?;
            self.has_whole_group = buffer.as_ref().ends_group;
            if buffer.as_ref().tag == tag {
                return Some(buffer);
            }
            self.unmatched_recvs.push(buffer);
        }
        None
    }

    /// The buffers that were skipped, and still wait for a send with their tag.
    pub fn unmatched_recvs(&self) -> &[T] {
        &self.unmatched_recvs
    }
}
