//! Removes and restores the flags of NCCL's LL and LL128 protocols.
//!
//! A flag is derived from the step's number, so all the flags of one send are equal.

use fearless_simd::prelude::*;
use fearless_simd::u32x8;

use crate::simd::{InstructionSet, load_vector, store_vector, with_simd};

/// A layout of lines, each of which has data and then a flag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// 4 data bytes and a 4-byte flag: half of an `ncclLLFifoLine`.
    Ll = 1,
    /// 120 data bytes and an 8-byte flag.
    Ll128 = 2,
}

impl Protocol {
    pub const fn line_bytes(self) -> usize {
        match self {
            Self::Ll => 8,
            Self::Ll128 => 128,
        }
    }

    pub const fn flag_bytes(self) -> usize {
        match self {
            Self::Ll => 4,
            Self::Ll128 => 8,
        }
    }

    const fn data_bytes(self) -> usize {
        self.line_bytes() - self.flag_bytes()
    }

    /// Returns the length of `block_bytes` without flags, if that is a whole number of lines.
    pub fn count_data_bytes(self, block_bytes: usize) -> Option<usize> {
        block_bytes
            .is_multiple_of(self.line_bytes())
            .then(|| block_bytes / self.line_bytes() * self.data_bytes())
    }

    /// Returns the flag if the first two lines of `block` and its last have the same nonzero one.
    #[inline(always)]
    fn detect_flag(self, block: &[u8]) -> Option<&[u8]> {
        self.count_data_bytes(block.len())?;
        let mut flags =
            block.chunks_exact(self.line_bytes()).map(|line| &line[self.data_bytes()..]);
        let flag = flags.next()?;
        (flags.next()? == flag && block.ends_with(flag) && flag.iter().any(|&byte| byte != 0))
            .then_some(flag)
    }
}

/// A block whose flags were all equal.
pub struct Lines<'a> {
    pub protocol: Protocol,
    pub flag: &'a [u8],
    pub payload: &'a [u8],
}

/// Copies the data of `block` to `scratch`, if `block` consists of lines with equal flags.
pub fn remove_flags<'a>(
    instruction_set: InstructionSet,
    block: &'a [u8],
    scratch: &'a mut [u8],
) -> Option<Lines<'a>> {
    let (protocol, flag) = match Protocol::Ll.detect_flag(block) {
        Some(flag) => (Protocol::Ll, flag),
        None => (Protocol::Ll128, Protocol::Ll128.detect_flag(block)?),
    };
    let payload = &mut scratch[..protocol.count_data_bytes(block.len())?];
    let destination = &mut *payload;
    let are_flags_equal = with_simd!(instruction_set, simd => match protocol {
        Protocol::Ll => remove_ll_flags(simd, block, flag, destination),
        Protocol::Ll128 => remove_line_flags(Protocol::Ll128, block, flag, destination),
    });
    are_flags_equal.then_some(Lines { protocol, flag, payload })
}

/// Writes `lines` with their flags to `block`, which must have exactly their length.
pub fn restore_flags(instruction_set: InstructionSet, lines: Lines, block: &mut [u8]) {
    let Lines { protocol, flag, payload } = lines;
    with_simd!(instruction_set, simd => match protocol {
        Protocol::Ll => restore_ll_flags(simd, payload, flag, block),
        Protocol::Ll128 => restore_line_flags(Protocol::Ll128, payload, flag, block),
    });
}

/// Returns whether every line of `block` has `flag`.
#[inline(always)]
fn remove_line_flags(protocol: Protocol, block: &[u8], flag: &[u8], payload: &mut [u8]) -> bool {
    let mut are_flags_equal = true;
    let lines = block.chunks_exact(protocol.line_bytes());
    for (line, destination) in lines.zip(payload.chunks_exact_mut(protocol.data_bytes())) {
        let (line_payload, line_flag) = line.split_at(protocol.data_bytes());
        destination.copy_from_slice(line_payload);
        are_flags_equal &= line_flag == flag;
    }
    are_flags_equal
}

#[inline(always)]
fn restore_line_flags(protocol: Protocol, payload: &[u8], flag: &[u8], block: &mut [u8]) {
    let lines = block.chunks_exact_mut(protocol.line_bytes());
    for (line, source) in lines.zip(payload.chunks_exact(protocol.data_bytes())) {
        let (line_payload, line_flag) = line.split_at_mut(protocol.data_bytes());
        line_payload.copy_from_slice(source);
        line_flag.copy_from_slice(flag);
    }
}

#[inline(always)]
fn splat_ll_flag<S: Simd>(simd: S, flag: &[u8]) -> u32x8<S> {
    u32x8::splat(simd, u32::from_ne_bytes([flag[0], flag[1], flag[2], flag[3]]))
}

#[inline(always)]
fn remove_ll_flags<S: Simd>(simd: S, block: &[u8], flag: &[u8], payload: &mut [u8]) -> bool {
    let expected_flags = splat_ll_flag(simd, flag);
    let mut difference_bits = u32x8::splat(simd, 0);
    let (sources, source_tail) = block.as_chunks::<64>();
    let (destinations, destination_tail) = payload.as_chunks_mut::<32>();
    for (source, destination) in sources.iter().zip(destinations) {
        let (words, flags) = u32x8::from_bytes(load_vector(simd, source, 0))
            .deinterleave(u32x8::from_bytes(load_vector(simd, source, 1)));
        difference_bits |= flags ^ expected_flags;
        store_vector(words.to_bytes(), destination, 0);
    }
    difference_bits.simd_eq(0).all_true()
        && remove_line_flags(Protocol::Ll, source_tail, flag, destination_tail)
}

#[inline(always)]
fn restore_ll_flags<S: Simd>(simd: S, payload: &[u8], flag: &[u8], block: &mut [u8]) {
    let flags = splat_ll_flag(simd, flag);
    let (sources, source_tail) = payload.as_chunks::<32>();
    let (destinations, destination_tail) = block.as_chunks_mut::<64>();
    for (source, destination) in sources.iter().zip(destinations) {
        let (first_vector, second_vector) =
            u32x8::from_bytes(load_vector(simd, source, 0)).interleave(flags);
        store_vector(first_vector.to_bytes(), destination, 0);
        store_vector(second_vector.to_bytes(), destination, 1);
    }
    restore_line_flags(Protocol::Ll, source_tail, flag, destination_tail);
}
