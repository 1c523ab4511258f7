//! Scratch memory, and bounds-checked cursors over an encoded block.

use std::ops::{Deref, DerefMut};

use crate::error::DecodeError;

/// The largest decoded length of a block.
pub const MAX_BLOCK_BYTES: usize = 128 << 10;

const CACHE_LINE_BYTES: usize = 64;
/// Vector loads and stores may extend this far past the last valid byte of a `Scratch`.
const PADDING_BYTES: usize = 64;

/// A cache-line-aligned buffer for one block and its padding.
pub struct Scratch {
    allocation: Box<[u8]>,
    start_offset: usize,
}

impl Default for Scratch {
    fn default() -> Self {
        let allocation: Box<[u8]> =
            vec![0; CACHE_LINE_BYTES + MAX_BLOCK_BYTES + PADDING_BYTES].into_boxed_slice();
        let start_offset = allocation.as_ptr().addr().wrapping_neg() % CACHE_LINE_BYTES;
        Self { allocation, start_offset }
    }
}

impl Deref for Scratch {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.allocation[self.start_offset..]
    }
}

impl DerefMut for Scratch {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.allocation[self.start_offset..]
    }
}

/// Appends to a slice. A method returns `None` if its bytes do not fit.
pub struct Writer<'a> {
    output: &'a mut [u8],
    written_bytes: usize,
}

impl<'a> Writer<'a> {
    pub fn new(output: &'a mut [u8]) -> Self {
        Self { output, written_bytes: 0 }
    }

    pub fn len(&self) -> usize {
        self.written_bytes
    }

    /// Discards everything after the first `length_bytes`.
    pub fn truncate(&mut self, length_bytes: usize) {
        self.written_bytes = self.written_bytes.min(length_bytes);
    }

    /// Appends `length_bytes`, which the caller must fill.
    pub fn reserve_bytes(&mut self, length_bytes: usize) -> Option<&mut [u8]> {
        let reserved_bytes = self.output[self.written_bytes..].get_mut(..length_bytes)?;
        self.written_bytes += length_bytes;
        Some(reserved_bytes)
    }

    pub fn write_bytes(&mut self, bytes: &[u8]) -> Option<()> {
        self.reserve_bytes(bytes.len())?.copy_from_slice(bytes);
        Some(())
    }

    /// Replaces the byte at `offset`, which has already been written.
    pub fn overwrite_byte(&mut self, offset: usize, byte: u8) {
        self.output[offset] = byte;
    }
}

/// Consumes a slice from its start.
#[derive(Clone)]
pub struct Reader<'a> {
    remaining_input: &'a [u8],
}

impl<'a> Reader<'a> {
    pub fn new(input: &'a [u8]) -> Self {
        Self { remaining_input: input }
    }

    pub fn read_bytes(&mut self, length_bytes: usize) -> Result<&'a [u8], DecodeError> {
        self.remaining_input.split_off(..length_bytes).ok_or(DecodeError::Truncated)
    }

    pub fn read_array<const N: usize>(&mut self) -> Result<[u8; N], DecodeError> {
        let (array, remaining_input) =
            self.remaining_input.split_first_chunk().ok_or(DecodeError::Truncated)?;
        self.remaining_input = remaining_input;
        Ok(*array)
    }

    pub fn check_end(&self) -> Result<(), DecodeError> {
        match self.remaining_input.len() {
            0 => Ok(()),
            trailing_bytes => Err(DecodeError::TrailingBytes(trailing_bytes)),
        }
    }
}
