//! Writes frames and stripes to a stream without blocking, and compresses their payload.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::time::Instant;

use rustnet_codec::{Encoder, MAX_BLOCK_BYTES};
use zerocopy::IntoBytes;

use super::byte_stream::{ByteStream, Segment};
use super::compression_policy::{CompressionConfig, CompressionPolicy, MIN_TIMED_BLOCK_BYTES};
use super::frame::{CHUNK_HEADER_BYTES, Chunk, FrameHeader, HEADER_BYTES, SavedBytes};
use crate::sys::address_range::AddressRange;
use crate::sys::buffer::{self, AnonymousMapping};
use crate::sys::socket::map_would_block;

/// A shorter payload shares its packet with the header either way.
const MIN_BLOCK_BYTES: usize = 512;
/// One system call takes no more.
const MAX_FRAMES_PER_WRITE: usize = 16;
const PREFIX_BYTES: usize = HEADER_BYTES + CHUNK_HEADER_BYTES;

thread_local! {
    static ENCODER: RefCell<Encoder> = RefCell::default();
}

/// What one stream has not fully accepted, oldest first.
pub struct FrameWriter {
    queue: VecDeque<Frame>,
    compressor: Compressor,
}

struct Frame {
    seq: u32,
    /// The frame's header, and that of its current chunk. The bytes between the two offsets are unsent.
    prefix: [u8; PREFIX_BYTES],
    prefix_start_offset: usize,
    prefix_end_offset: usize,
    /// The unsent bytes of the current chunk, in the payload or in the compressor's buffer.
    chunk: AddressRange,
    is_chunk_encoded: bool,
    /// The payload after the current chunk.
    unsent_range: AddressRange,
}

impl Frame {
    fn needs_chunk(&self) -> bool {
        self.prefix_end_offset == HEADER_BYTES && !self.unsent_range.is_empty()
    }
}

/// Cuts payloads into chunks, and holds the encoded ones until they are written.
struct Compressor {
    policy: CompressionPolicy,
    /// Mapped for the first block.
    encoded_buffer: Option<AnonymousMapping>,
    used_bytes: usize,
    encoded_chunk_count: usize,
    saved_bytes: SavedBytes,
}

impl Compressor {
    /// Makes the next chunk of `frame`. Returns false if that has to wait for earlier chunks.
    ///
    /// # Safety
    /// `frame.unsent_range` must be readable host memory that nothing writes to.
    #[inline]
    unsafe fn start_chunk(&mut self, frame: &mut Frame) -> bool {
        let (mut consumed_bytes, mut encoded_range) = (frame.unsent_range.len(), None);
        if self.policy.level().is_some() && consumed_bytes >= MIN_BLOCK_BYTES {
            consumed_bytes = consumed_bytes.min(MAX_BLOCK_BYTES);
            if self.used_bytes + consumed_bytes > MAX_BLOCK_BYTES {
                return false;
            }
            // SAFETY: the contracts are the same.
            encoded_range =
                unsafe { self.encode_block(frame.unsent_range.get_subrange(0, consumed_bytes)) };
        }
        frame.chunk = encoded_range.unwrap_or(frame.unsent_range.get_subrange(0, consumed_bytes));
        frame.is_chunk_encoded = encoded_range.is_some();
        frame.unsent_range = frame.unsent_range.skip_bytes(consumed_bytes);
        let chunk = Chunk { is_encoded: frame.is_chunk_encoded, wire_bytes: frame.chunk.len() };
        frame.prefix[HEADER_BYTES..].copy_from_slice(&chunk.to_header());
        frame.prefix_end_offset = PREFIX_BYTES;
        true
    }

    /// Returns where the encoded `block` is, or `None` if it is to be sent raw.
    ///
    /// # Safety
    /// `block` must be readable host memory that nothing writes to.
    #[inline(never)]
    unsafe fn encode_block(&mut self, block: AddressRange) -> Option<AddressRange> {
        let level = self.policy.level()?;
        if self.encoded_buffer.is_none() {
            self.encoded_buffer = AnonymousMapping::new(MAX_BLOCK_BYTES).ok();
        }
        let free_range = self.encoded_buffer.as_ref()?.range().skip_bytes(self.used_bytes);
        // SAFETY: the caller's contract covers `block`, and no chunk is in the free part of the buffer.
        let (input, output) =
            unsafe { (buffer::borrow_slice(block), buffer::borrow_slice_mut(free_range)) };
        let start_time = (block.len() >= MIN_TIMED_BLOCK_BYTES).then(Instant::now);
        let encoded_bytes =
            ENCODER.with_borrow_mut(|encoder| encoder.encode_block(input, level, output))?;
        if let Some(start_time) = start_time {
            self.policy.record_encoding(level, block.len(), start_time.elapsed());
        }
        self.used_bytes += encoded_bytes;
        self.encoded_chunk_count += 1;
        self.saved_bytes.add_bytes(block.len() - encoded_bytes);
        Some(free_range.get_subrange(0, encoded_bytes))
    }

    fn finish_encoded_chunk(&mut self) {
        self.encoded_chunk_count -= 1;
        if self.encoded_chunk_count == 0 {
            self.used_bytes = 0;
        }
    }
}

impl FrameWriter {
    /// Returns a writer that adds what compression saves to `saved_bytes`.
    pub fn new(config: CompressionConfig, saved_bytes: SavedBytes) -> Self {
        let compressor = Compressor {
            policy: CompressionPolicy::new(config),
            encoded_buffer: None,
            used_bytes: 0,
            encoded_chunk_count: 0,
            saved_bytes,
        };
        Self { queue: VecDeque::new(), compressor }
    }

    /// Whether everything has been written.
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Queues `payload` for the next [`Self::flush_frames`], after `header` if there is one.
    ///
    /// # Safety
    /// `payload` must be host memory that stays readable and unchanged until `flush_frames` has
    /// written all of it, or until the last call of `flush_frames`.
    #[inline]
    pub unsafe fn push(&mut self, header: Option<FrameHeader>, payload: AddressRange) {
        let mut frame = Frame {
            seq: 0,
            prefix: [0; _],
            prefix_start_offset: HEADER_BYTES,
            prefix_end_offset: HEADER_BYTES,
            chunk: AddressRange::default(),
            is_chunk_encoded: false,
            unsent_range: payload,
        };
        if let Some(header) = header {
            frame.prefix[..HEADER_BYTES].copy_from_slice(header.as_bytes());
            (frame.seq, frame.prefix_start_offset) = (header.seq.get(), 0);
        }
        self.queue.push_back(frame);
    }

    /// Makes one system call, and returns how many bytes the stream accepted. Calls `on_sent` with the
    /// sequence number of each frame that it has now fully accepted.
    #[inline]
    pub fn flush_frames(
        &mut self,
        stream: &impl ByteStream,
        on_sent: impl FnMut(u32),
    ) -> io::Result<usize> {
        if self.queue.is_empty() {
            return Ok(0);
        }
        let ready_count = self.start_chunks();
        let segments = self.queue.iter().take(ready_count).map(|frame| Segment {
            header: &frame.prefix[frame.prefix_start_offset..frame.prefix_end_offset],
            payload: frame.chunk,
        });
        // SAFETY: each chunk is in the compressor's buffer, or the contract of `push` covers it.
        let written_bytes = map_would_block(unsafe { stream.write_segments(segments) })?;
        if self.compressor.policy.record_write(written_bytes) {
            self.compressor.policy.record_backlog(stream.query_backlog());
        }
        self.consume_bytes(written_bytes, on_sent);
        Ok(written_bytes)
    }

    /// Returns how many frames have bytes that can be written in one call.
    #[inline]
    fn start_chunks(&mut self) -> usize {
        let mut ready_count = 0;
        for frame in self.queue.iter_mut().take(MAX_FRAMES_PER_WRITE) {
            // SAFETY: the contract of `push` covers the remainder.
            if frame.needs_chunk() && !unsafe { self.compressor.start_chunk(frame) } {
                break;
            }
            ready_count += 1;
            if !frame.unsent_range.is_empty() {
                break;
            }
        }
        ready_count
    }

    #[inline]
    fn consume_bytes(&mut self, mut byte_count: usize, mut on_sent: impl FnMut(u32)) {
        while byte_count > 0
            && let Some(frame) = self.queue.front_mut()
        {
            let prefix_bytes = byte_count.min(frame.prefix_end_offset - frame.prefix_start_offset);
            let chunk_bytes = (byte_count - prefix_bytes).min(frame.chunk.len());
            frame.prefix_start_offset += prefix_bytes;
            frame.chunk = frame.chunk.skip_bytes(chunk_bytes);
            byte_count -= prefix_bytes + chunk_bytes;
            if frame.prefix_start_offset < frame.prefix_end_offset || !frame.chunk.is_empty() {
                return;
            }
            if frame.is_chunk_encoded {
                self.compressor.finish_encoded_chunk();
            }
            (frame.prefix_start_offset, frame.prefix_end_offset) = (HEADER_BYTES, HEADER_BYTES);
            if frame.unsent_range.is_empty() {
                on_sent(frame.seq);
                self.queue.pop_front();
            }
        }
    }
}
