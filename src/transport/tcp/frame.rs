//! What crosses the main stream in each direction, and the stripe layout that a header implies.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustnet_codec::MAX_BLOCK_BYTES;
use zerocopy::little_endian::{I32, U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::sys::address_range::AddressRange;
use crate::sys::buffer::LL128_LINE_BYTES;
use crate::wire::cts::Cts;

/// Bit `n` stands for the data stream with index `n`.
pub type StreamMask = u16;

/// The maximum number of data streams of one path.
pub const MAX_DATA_STREAMS: usize = StreamMask::BITS as usize;

/// Precedes each message on the main stream.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct FrameHeader {
    /// The message's position on this path. It continues across reconnects.
    pub seq: U32,
    /// NCCL's tag.
    pub tag: I32,
    /// The payload size in bytes.
    pub len: U32,
    /// The data streams that carry a stripe. If it is 0, the payload follows the header.
    pub stream_mask: U16,
    /// 0, [`STREAM_ACK_FLAG`] or [`REPORT_FLAG`].
    pub flags: U16,
}

/// The send completes only when the receiver acknowledges this frame in the stream.
pub const STREAM_ACK_FLAG: u16 = 1;
/// No send waits, but replay memory does. The receiver acknowledges over the control channel.
pub const REPORT_FLAG: u16 = 2;

/// The size of a [`FrameHeader`].
pub const HEADER_BYTES: usize = size_of::<FrameHeader>();
/// The size of the header of a [`Chunk`].
pub const CHUNK_HEADER_BYTES: usize = size_of::<u32>();
const ENCODED_BIT: u32 = 1 << 31;

/// A part of a payload or a stripe. A raw chunk has any length. An encoded one stands for the next
/// [`MAX_BLOCK_BYTES`], or for all that remains.
#[derive(Clone, Copy)]
pub struct Chunk {
    /// Whether the bytes are a block of the codec.
    pub is_encoded: bool,
    /// How many bytes follow the header.
    pub wire_bytes: usize,
}

impl Chunk {
    /// Returns the bytes that precede the chunk.
    pub fn to_header(self) -> [u8; CHUNK_HEADER_BYTES] {
        (self.wire_bytes as u32 | if self.is_encoded { ENCODED_BIT } else { 0 }).to_le_bytes()
    }

    /// Parses `header`, and checks it against the `remaining_bytes` of its payload.
    #[inline]
    pub fn from_header(
        header: [u8; CHUNK_HEADER_BYTES],
        remaining_bytes: usize,
    ) -> io::Result<Self> {
        let header = u32::from_le_bytes(header);
        let (is_encoded, wire_bytes) =
            (header & ENCODED_BIT != 0, (header & !ENCODED_BIT) as usize);
        let max_bytes =
            if is_encoded { remaining_bytes.min(MAX_BLOCK_BYTES) } else { remaining_bytes };
        if !(1..=max_bytes).contains(&wire_bytes) {
            let reason = format!("chunk of {wire_bytes} bytes, where 1 to {max_bytes} are valid");
            return Err(io::Error::new(io::ErrorKind::InvalidData, reason));
        }
        Ok(Self { is_encoded, wire_bytes })
    }
}

/// How many payload bytes compression has kept off the wire, over all streams of a path.
#[derive(Clone, Default)]
pub struct SavedBytes(Arc<AtomicU64>);

impl SavedBytes {
    /// Adds `byte_count`.
    pub fn add_bytes(&self, byte_count: usize) {
        self.0.fetch_add(byte_count as u64, Relaxed);
    }

    /// The total so far.
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// What the receiver writes to the main stream.
///
/// A socket that is closed with unread input, or gets input afterwards, discards its unsent output.
/// So the receiver writes only while the sender has a send that cannot complete without it.
#[derive(Clone, Copy)]
pub enum Feedback {
    /// Every frame before this sequence number has arrived. It is also the first record on a
    /// reconnected stream, and tells the sender where to resume.
    Ack(u32),
    /// A buffer has been posted, on a path that uses CTS.
    Cts(Cts),
}

/// The wire format of [`Feedback`].
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct FeedbackRecord {
    is_cts: U16,
    ends_group: U16,
    seq: U32,
    tag: I32,
    capacity_bytes: U32,
}

impl From<Feedback> for FeedbackRecord {
    fn from(feedback: Feedback) -> Self {
        match feedback {
            Feedback::Ack(seq) => Self { seq: seq.into(), ..Self::default() },
            Feedback::Cts(cts) => Self {
                is_cts: 1.into(),
                ends_group: u16::from(cts.ends_group).into(),
                seq: cts.seq.into(),
                tag: cts.tag.into(),
                capacity_bytes: cts.capacity_bytes.into(),
            },
        }
    }
}

impl From<FeedbackRecord> for Feedback {
    fn from(record: FeedbackRecord) -> Self {
        if record.is_cts == 0 {
            return Self::Ack(record.seq.get());
        }
        Self::Cts(Cts {
            seq: record.seq.get(),
            tag: record.tag.get(),
            ends_group: record.ends_group != 0,
            capacity_bytes: record.capacity_bytes.get(),
            ..Cts::default()
        })
    }
}

/// Whether sequence number `seq` comes after `other_seq`, allowing for wrap-around.
pub fn is_seq_after(seq: u32, other_seq: u32) -> bool {
    seq.wrapping_sub(other_seq).cast_signed() > 0
}

/// Returns the mask of the one data stream `stream_index`.
pub fn get_stream_bit(stream_index: usize) -> StreamMask {
    1 << stream_index
}

/// Yields the index of each stream in `stream_mask` with its stripe of `payload`. No LL128 line is split.
pub fn split_into_stripes(
    payload: AddressRange,
    stream_mask: StreamMask,
) -> impl Iterator<Item = (usize, AddressRange)> {
    let stripe_count = stream_mask.count_ones().max(1) as usize;
    let stripe_bytes = payload.len().div_ceil(stripe_count).next_multiple_of(LL128_LINE_BYTES);
    let stream_indices =
        (0..MAX_DATA_STREAMS).filter(move |index| stream_mask & get_stream_bit(*index) != 0);
    stream_indices.enumerate().map(move |(stripe_index, stream_index)| {
        (stream_index, payload.get_subrange(stripe_index * stripe_bytes, stripe_bytes))
    })
}
