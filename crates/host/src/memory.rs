//! Memory to pass to a plugin, and payloads that reveal a corrupted or misplaced byte.

use std::sync::LazyLock;
use std::{io, mem, slice};

use memmap2::MmapMut;
use rustnet_bindings::nccl;

use crate::plugin::to_pointer;

/// The `type` argument of `regMr`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum MemoryType {
    /// `NCCL_PTR_HOST`.
    Host = nccl::NCCL_PTR_HOST,
    /// `NCCL_PTR_CUDA`.
    Cuda = nccl::NCCL_PTR_CUDA,
}

/// A range of memory that stays valid for as long as a plugin may use it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer {
    address: usize,
    len: usize,
    memory_type: MemoryType,
}

/// The first wrong byte of a buffer.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("byte {offset} of {len} is {actual_byte:#04x}, expected {expected_byte:#04x}")]
pub struct Mismatch {
    /// Its offset in the buffer.
    pub offset: usize,
    /// The buffer's length in bytes.
    pub len: usize,
    /// The byte in the buffer.
    pub actual_byte: u8,
    /// The byte of the payload.
    pub expected_byte: u8,
}

/// A prime, so that data misplaced by any power of two differs from what belongs there.
const PATTERN_PERIOD: usize = 65521;

/// Two periods of pseudo-random bytes, so that a whole period can start anywhere in the first.
static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = Vec::with_capacity(PATTERN_PERIOD + 8);
    // xorshift64.
    let mut rng_state = 0x9e37_79b9_7f4a_7c15_u64;
    while bytes.len() < PATTERN_PERIOD {
        rng_state ^= rng_state << 13;
        rng_state ^= rng_state >> 7;
        rng_state ^= rng_state << 17;
        bytes.extend_from_slice(&rng_state.to_le_bytes());
    }
    bytes[..PATTERN_PERIOD].repeat(2)
});

fn generate_payload(seed: usize) -> &'static [u8] {
    &PATTERN[seed % PATTERN_PERIOD * 251 % PATTERN_PERIOD..][..PATTERN_PERIOD]
}

impl Buffer {
    /// A null pointer, as NCCL passes for some empty messages.
    pub const NULL: Self = Self { address: 0, len: 0, memory_type: MemoryType::Host };

    /// Maps zeroed host memory, starting at a page. It is never unmapped.
    pub fn allocate_host(len: usize) -> io::Result<Self> {
        let mut mapping = MmapMut::map_anon(len)?;
        let address = mapping.as_mut_ptr().expose_provenance();
        mem::forget(mapping);
        Ok(Self { address, len, memory_type: MemoryType::Host })
    }

    /// Wraps memory that the caller allocated.
    ///
    /// # Safety
    /// The range is memory of that type for as long as a plugin or this type may access it.
    pub unsafe fn from_raw(address: usize, len: usize, memory_type: MemoryType) -> Self {
        Self { address, len, memory_type }
    }

    /// The address of the first byte.
    pub fn address(self) -> usize {
        self.address
    }

    /// The length in bytes.
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether the length is 0.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Whether this is host or GPU memory.
    pub fn memory_type(self) -> MemoryType {
        self.memory_type
    }

    /// Returns `len` bytes from `offset`. Panics if they are out of bounds.
    pub fn slice(self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset, "slice is outside its buffer");
        Self { address: self.address + offset, len, ..self }
    }

    /// Calls `access_bytes` with the bytes of a host buffer. No request may be using them.
    fn with_bytes<T>(self, access_bytes: impl FnOnce(&mut [u8]) -> T) -> T {
        assert_eq!(self.memory_type, MemoryType::Host, "the CPU cannot access GPU memory");
        if self.is_empty() {
            return access_bytes(&mut []);
        }
        // SAFETY: the range is mapped, and this module borrows it for one copy or comparison only.
        access_bytes(unsafe {
            slice::from_raw_parts_mut(to_pointer(self.address).cast(), self.len)
        })
    }

    /// Returns a copy of a host buffer.
    pub fn read_bytes(self) -> Vec<u8> {
        self.with_bytes(|bytes| bytes.to_vec())
    }

    /// Overwrites a host buffer with `contents`, which has the same length.
    pub fn write_bytes(self, contents: &[u8]) {
        self.with_bytes(|bytes| bytes.copy_from_slice(contents));
    }

    /// Fills a host buffer with the payload for `seed`.
    pub fn fill_pattern(self, seed: usize) {
        self.with_bytes(|bytes| {
            for chunk in bytes.chunks_mut(PATTERN_PERIOD) {
                chunk.copy_from_slice(&generate_payload(seed)[..chunk.len()]);
            }
        });
    }

    /// Compares every byte of a host buffer with what [`Buffer::fill_pattern`] writes for `seed`.
    pub fn verify_pattern(self, seed: usize) -> Result<(), Mismatch> {
        let payload = generate_payload(seed);
        self.with_bytes(|bytes| {
            if bytes.chunks(PATTERN_PERIOD).all(|chunk| *chunk == payload[..chunk.len()]) {
                return Ok(());
            }
            let mut byte_pairs = bytes.iter().zip(payload.iter().cycle()).enumerate();
            // No mismatch is found now only if the byte arrived late, which is also an error.
            let (offset, (&actual_byte, &expected_byte)) = byte_pairs
                .find(|(_, (actual_byte, expected_byte))| actual_byte != expected_byte)
                .unwrap_or((self.len, (&0, &0)));
            Err(Mismatch { offset, len: self.len, actual_byte, expected_byte })
        })
    }
}
