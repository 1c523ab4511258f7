//! The 32 bits of immediate data that tell the receiver that a message, or a stripe, has arrived.

/// Bits 0 to 7 are `slot_index`, the buffer's `Cts::seq` modulo `MAX_INFLIGHT`. Bits 8 to 30 are
/// `message_bytes` or `stripe_count`, and bit 31 is set for a stripe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImmData {
    /// A whole message of `message_bytes` bytes.
    Whole { slot_index: u8, message_bytes: usize },
    /// One of `stripe_count` stripes. Its WR writes the message size to the control buffer.
    Stripe { slot_index: u8, stripe_count: u8 },
}

const SLOT_BITS: u32 = u8::BITS;
const STRIPE_FLAG: u32 = 1 << 31;

impl ImmData {
    /// The maximum `message_bytes` of [`Whole`](Self::Whole).
    pub const MAX_WHOLE_BYTES: usize = (!STRIPE_FLAG >> SLOT_BITS) as usize;

    /// Returns the value in host byte order.
    pub fn to_bits(self) -> u32 {
        match self {
            Self::Whole { slot_index, message_bytes } => {
                (message_bytes as u32) << SLOT_BITS | u32::from(slot_index)
            }
            Self::Stripe { slot_index, stripe_count } => {
                STRIPE_FLAG | u32::from(stripe_count) << SLOT_BITS | u32::from(slot_index)
            }
        }
    }

    /// The inverse of [`to_bits`](Self::to_bits).
    pub fn from_bits(value: u32) -> Self {
        let slot_index = value as u8;
        if value & STRIPE_FLAG == 0 {
            Self::Whole { slot_index, message_bytes: value as usize >> SLOT_BITS }
        } else {
            Self::Stripe { slot_index, stripe_count: (value >> SLOT_BITS) as u8 }
        }
    }
}
