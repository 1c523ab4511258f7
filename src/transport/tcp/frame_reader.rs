//! Reads frames and stripes from a stream without blocking, and decompresses their payload.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::io;

use rustnet_codec::{Decoder, MAX_BLOCK_BYTES};
use zerocopy::FromBytes;

use super::byte_stream::ByteStream;
use super::frame::{CHUNK_HEADER_BYTES, Chunk, FrameHeader, HEADER_BYTES, SavedBytes};
use crate::sys::address_range::AddressRange;
use crate::sys::buffer::{self, WORD_BYTES};
use crate::sys::socket::map_would_block;

/// Up to this size, a copy from the read buffer costs less than another system call.
const SMALL_MESSAGE_BYTES: usize = 8 << 10;
/// The read buffer's payload capacity. It fits in the CPU's cache, so the copy out of it is cheap.
const MAX_READ_BYTES: usize = 64 << 10;

thread_local! {
    /// The decoder, and its output where that has to be copied on in order.
    static DECODER: RefCell<(Decoder, Vec<u8>)> = RefCell::default();
}

/// The remainder of one transfer.
#[derive(Clone, Copy)]
pub struct IoTask {
    /// The bytes that are still to be sent or received.
    pub buffer: AddressRange,
    /// An LL or LL128 kernel may be polling `buffer`, so it must be written in order.
    pub is_gpu_polled: bool,
}

/// Reads one stream, through a buffer where that saves a system call or orders the writes.
pub struct FrameReader {
    read_buffer: Vec<u8>,
    /// `read_buffer[start_offset..end_offset]` has not been consumed.
    start_offset: usize,
    end_offset: usize,
    /// Bytes that are in `read_buffer` and still in the kernel. Removing them makes the kernel send an
    /// ACK, which takes as long as the rest of a small receive, so that is deferred to the next read.
    peeked_bytes: usize,
    /// Predicts the next payload size. A large payload is best read directly into its buffer.
    last_payload_bytes: usize,
    /// The chunk being read. For a raw one, `wire_bytes` is what remains.
    chunk: Option<Chunk>,
    saved_bytes: SavedBytes,
}

impl FrameReader {
    /// Returns a reader that adds what compression has saved to `saved_bytes`.
    pub fn new(saved_bytes: SavedBytes) -> Self {
        Self {
            read_buffer: Vec::new(),
            start_offset: 0,
            end_offset: 0,
            peeked_bytes: 0,
            last_payload_bytes: 0,
            chunk: None,
            saved_bytes,
        }
    }

    /// Returns the next header, if all of it has arrived. The same system call reads ahead a small
    /// payload, or with `is_gpu_polled` a larger one, which must pass through `read_buffer` anyway.
    pub fn read_header(
        &mut self,
        stream: &impl ByteStream,
        is_gpu_polled: bool,
    ) -> io::Result<Option<FrameHeader>> {
        if !self.has_header() {
            let payload_bytes = if is_gpu_polled {
                MAX_READ_BYTES
            } else if self.last_payload_bytes > SMALL_MESSAGE_BYTES {
                0
            } else {
                SMALL_MESSAGE_BYTES
            };
            let free_space =
                self.prepare_read(stream, HEADER_BYTES + CHUNK_HEADER_BYTES + payload_bytes)?;
            self.peeked_bytes = map_would_block(stream.peek_bytes(free_space))?;
            self.end_offset += self.peeked_bytes;
        }
        let Ok((header, _)) =
            FrameHeader::read_from_prefix(&self.read_buffer[self.start_offset..self.end_offset])
        else {
            return Ok(None);
        };
        self.start_offset += HEADER_BYTES;
        self.last_payload_bytes = header.len.get() as usize;
        Ok(Some(header))
    }

    /// Between frames, whether the next header can be returned without a system call.
    pub fn has_header(&self) -> bool {
        self.end_offset - self.start_offset >= HEADER_BYTES
    }

    /// Reads some of `task`, never beyond its end, and advances it. Returns false if no byte was
    /// available. A malformed chunk is an `InvalidData` error.
    ///
    /// # Safety
    /// `task.buffer` must be writable host memory, with no Rust reference into it.
    #[inline]
    pub unsafe fn read_payload(
        &mut self,
        stream: &impl ByteStream,
        task: &mut IoTask,
    ) -> io::Result<bool> {
        let mut chunk = match self.chunk {
            Some(chunk) => chunk,
            None => {
                if !self.fill_buffer(stream, CHUNK_HEADER_BYTES)? {
                    return Ok(false);
                }
                let header = self.take_bytes(CHUNK_HEADER_BYTES).try_into().expect("its length");
                *self.chunk.insert(Chunk::from_header(header, task.buffer.len())?)
            }
        };
        if chunk.is_encoded {
            let has_block = self.fill_buffer(stream, chunk.wire_bytes)?;
            if has_block {
                // SAFETY: the contracts are the same.
                unsafe { self.decode_block(chunk.wire_bytes, task) }?;
            }
            return Ok(has_block);
        }
        let mut chunk_task =
            IoTask { buffer: task.buffer.get_subrange(0, chunk.wire_bytes), ..*task };
        // SAFETY: the contracts are the same.
        let has_progressed = unsafe { self.read_raw_bytes(stream, &mut chunk_task) }?;
        task.buffer = task.buffer.skip_bytes(chunk.wire_bytes - chunk_task.buffer.len());
        chunk.wire_bytes = chunk_task.buffer.len();
        self.chunk = (chunk.wire_bytes > 0).then_some(chunk);
        Ok(has_progressed)
    }

    /// Reads until `byte_count` bytes are buffered, and no further. Returns whether they are.
    #[inline]
    fn fill_buffer(&mut self, stream: &impl ByteStream, byte_count: usize) -> io::Result<bool> {
        if self.end_offset - self.start_offset < byte_count {
            let free_space = self.prepare_read(stream, byte_count)?;
            self.end_offset += map_would_block(stream.read_bytes(free_space))?;
        }
        Ok(self.end_offset - self.start_offset >= byte_count)
    }

    fn take_bytes(&mut self, byte_count: usize) -> &[u8] {
        self.start_offset += byte_count;
        &self.read_buffer[self.start_offset - byte_count..self.start_offset]
    }

    /// Decodes the next `wire_bytes` of the buffer into `task`, and advances it.
    ///
    /// # Safety
    /// As for [`read_payload`](Self::read_payload).
    #[inline(never)]
    unsafe fn decode_block(&mut self, wire_bytes: usize, task: &mut IoTask) -> io::Result<()> {
        let block = task.buffer.get_subrange(0, MAX_BLOCK_BYTES);
        let input = self.take_bytes(wire_bytes);
        let decode_result = DECODER.with_borrow_mut(|(decoder, decoded_bytes)| {
            if !task.is_gpu_polled {
                // SAFETY: the contracts are the same.
                return decoder.decode_block(input, unsafe { buffer::borrow_slice_mut(block) });
            }
            decoded_bytes.resize(MAX_BLOCK_BYTES, 0);
            let output = &mut decoded_bytes[..block.len()];
            // SAFETY: the contracts are the same.
            decoder
                .decode_block(input, output)
                .map(|()| unsafe { buffer::write_in_order(block, output) })
        });
        decode_result.map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
        self.saved_bytes.add_bytes(block.len() - wire_bytes);
        (task.buffer, self.chunk) = (task.buffer.skip_bytes(block.len()), None);
        Ok(())
    }

    /// As [`read_payload`](Self::read_payload), within one raw chunk.
    ///
    /// # Safety
    /// As for `read_payload`.
    #[inline]
    unsafe fn read_raw_bytes(
        &mut self,
        stream: &impl ByteStream,
        task: &mut IoTask,
    ) -> io::Result<bool> {
        // SAFETY: the contracts are the same.
        let has_copied = unsafe { self.copy_buffered_bytes(task) };
        if task.buffer.is_empty() {
            return Ok(true);
        }
        if !task.is_gpu_polled {
            self.discard_peeked_bytes(stream)?;
            // SAFETY: the contracts are the same.
            let read_byte_count = map_would_block(unsafe { stream.read_into_range(task.buffer) })?;
            task.buffer = task.buffer.skip_bytes(read_byte_count);
            return Ok(has_copied || read_byte_count > 0);
        }
        let free_space = self.prepare_read(stream, task.buffer.len().min(MAX_READ_BYTES))?;
        let read_byte_count = map_would_block(stream.read_bytes(free_space))?;
        self.end_offset += read_byte_count;
        // SAFETY: the contracts are the same.
        unsafe { self.copy_buffered_bytes(task) };
        Ok(has_copied || read_byte_count > 0)
    }

    /// Moves buffered bytes into `task`, and returns whether there were any. A GPU-polled buffer
    /// gets only whole words until its end.
    ///
    /// # Safety
    /// As for [`read_payload`](Self::read_payload).
    unsafe fn copy_buffered_bytes(&mut self, task: &mut IoTask) -> bool {
        let mut byte_count = task.buffer.len().min(self.end_offset - self.start_offset);
        if task.is_gpu_polled && byte_count < task.buffer.len() {
            byte_count -= byte_count % WORD_BYTES;
        }
        let bytes = &self.read_buffer[self.start_offset..][..byte_count];
        // SAFETY: the contracts are the same.
        unsafe {
            if task.is_gpu_polled {
                buffer::write_in_order(task.buffer, bytes)
            } else {
                buffer::write_bytes(task.buffer, bytes)
            }
        }
        task.buffer = task.buffer.skip_bytes(byte_count);
        self.start_offset += byte_count;
        byte_count > 0
    }

    /// Removes the peeked bytes from `stream`. Closing a socket with unread bytes would send an RST.
    pub fn discard_peeked_bytes(&mut self, stream: &impl ByteStream) -> io::Result<()> {
        while self.peeked_bytes > 0 {
            match stream.discard_bytes(self.peeked_bytes)? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                discarded_bytes => self.peeked_bytes -= discarded_bytes,
            }
        }
        Ok(())
    }

    /// Moves the unconsumed bytes to the front of `read_buffer`, and returns the space between them
    /// and `max_buffered_bytes`. The caller adds what it reads to `end_offset`.
    fn prepare_read(
        &mut self,
        stream: &impl ByteStream,
        max_buffered_bytes: usize,
    ) -> io::Result<&mut [u8]> {
        self.discard_peeked_bytes(stream)?;
        if self.start_offset > 0 {
            self.read_buffer.copy_within(self.start_offset..self.end_offset, 0);
            (self.start_offset, self.end_offset) = (0, self.end_offset - self.start_offset);
        }
        if self.read_buffer.len() < max_buffered_bytes {
            self.read_buffer.resize(max_buffered_bytes, 0);
        }
        Ok(&mut self.read_buffer[self.end_offset..max_buffered_bytes])
    }
}
