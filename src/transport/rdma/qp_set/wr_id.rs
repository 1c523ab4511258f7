//! The layout of the `wr_id` of a WR, which its CQE returns.

/// What a send CQE completes.
#[derive(Clone, Copy)]
pub enum SendKind {
    /// A whole message.
    Whole = 1,
    /// One stripe of a message.
    Stripe = 2,
    /// One stripe of a message that is large enough to measure its rail's throughput.
    LargeStripe = 3,
}

/// A `wr_id`. It holds indices and counts, never a pointer.
///
/// | Bits | Field |
/// |---|---|
/// | 0 to 7 | the index of the QP in its `QpSet` |
/// | 8 to 15 | the number of send WRs that the CQE retires: this and the unsignaled ones before it |
/// | 16 to 47 | the message's sequence number |
/// | 48 to 49 | the [`SendKind`], or 0 for a WR that completes no message |
/// | 63 | set for a receive WR |
#[derive(Clone, Copy)]
pub struct WrId(pub u64);

const RETIRED_COUNT_SHIFT: u32 = 8;
const SEQ_SHIFT: u32 = 16;
const KIND_SHIFT: u32 = 48;
const RECV_FLAG: u64 = 1 << 63;

impl WrId {
    /// For a send WR that is signaled only to free the send queue, or to show progress.
    pub const NO_MESSAGE: Self = Self(0);

    /// For the last send WR of message `seq`, or of one of its stripes.
    #[inline(always)]
    pub fn for_message(kind: SendKind, seq: u32) -> Self {
        Self((kind as u64) << KIND_SHIFT | u64::from(seq) << SEQ_SHIFT)
    }

    /// For a receive WR.
    pub fn for_recv(qp_index: usize) -> Self {
        Self(RECV_FLAG | qp_index as u64)
    }

    /// Adds the fields that are known when a send WR is posted. Both must be less than 256.
    #[inline(always)]
    pub fn with_send_queue(self, qp_index: usize, retired_count: usize) -> Self {
        Self(self.0 | (retired_count as u64) << RETIRED_COUNT_SHIFT | qp_index as u64)
    }

    /// The index of the QP.
    #[inline(always)]
    pub fn qp_index(self) -> usize {
        usize::from(self.0 as u8)
    }

    /// The number of send queue entries that the CQE frees.
    #[inline(always)]
    pub fn retired_count(self) -> usize {
        usize::from((self.0 >> RETIRED_COUNT_SHIFT) as u8)
    }

    /// The message's sequence number.
    #[inline(always)]
    pub fn seq(self) -> u32 {
        (self.0 >> SEQ_SHIFT) as u32
    }

    /// Whether this send WR completes a message or a stripe.
    #[inline(always)]
    pub fn has_message(self) -> bool {
        self.0 >> KIND_SHIFT != 0
    }

    /// Whether this send WR completes a `kind`.
    #[inline(always)]
    pub fn has_kind(self, kind: SendKind) -> bool {
        self.0 >> KIND_SHIFT == kind as u64
    }

    /// Whether this is a receive WR. The opcode of a failed CQE is undefined, so only this tells.
    pub fn is_recv(self) -> bool {
        self.0 & RECV_FLAG != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn maximum_values_do_not_overflow_into_other_fields() {
        for (seq, qp_index, retired_count) in [(u32::MAX, 0, 0), (0, 255, 0), (0, 0, 255)] {
            let wr_id =
                WrId::for_message(SendKind::Stripe, seq).with_send_queue(qp_index, retired_count);
            let decoded_fields = (wr_id.seq(), wr_id.qp_index(), wr_id.retired_count());
            assert_eq!(decoded_fields, (seq, qp_index, retired_count));
            assert!(wr_id.has_kind(SendKind::Stripe) && !wr_id.is_recv());
        }
        assert!(!WrId::NO_MESSAGE.with_send_queue(255, 255).has_message());
        assert!(WrId::for_recv(255).is_recv());
    }
}
