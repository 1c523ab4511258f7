//! Removes and restores the elements that are zero.
//!
//! The zero map is a sequence of runs of groups. A run is one byte, with the kind of its groups in
//! the high 2 bits and their count minus 1 below. A mixed run is followed by a mask for each group.

use fearless_simd::prelude::*;
use fearless_simd::{u8x16, u8x32, u16x8, u32x4};

use crate::buffer::{Reader, Writer};
use crate::error::DecodeError;
use crate::simd::{GROUP_LENGTH, InstructionSet, load_vector, with_simd};

const RUN_LENGTH_BITS: u32 = 6;
const MAX_RUN_LENGTH: usize = 1 << RUN_LENGTH_BITS;
const MASK_BYTES: usize = GROUP_LENGTH / 8;
const VECTOR_BYTES: usize = 16;

/// The size in bytes of the elements that are compared with zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ZeroWidth {
    Two = 1,
    Four = 2,
}

impl ZeroWidth {
    fn element_bytes(self) -> usize {
        1 << self as usize
    }

    fn group_bytes(self) -> usize {
        self.element_bytes() * GROUP_LENGTH
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum GroupKind {
    Zero = 0,
    Nonzero = 1,
    Mixed = 2,
}

/// A vector of `VECTOR_BYTES`, whose lanes are elements.
trait ElementVector<S: Simd>: SimdInt<S> + SimdBase<S, ByteVector = u8x16<S>> {
    const ELEMENT_BYTES: usize = VECTOR_BYTES / Self::LEN;
    const GROUP_BYTES: usize = Self::ELEMENT_BYTES * GROUP_LENGTH;

    #[inline(always)]
    fn load_elements(simd: S, bytes: &[u8]) -> Self {
        Self::from_bytes(u8x16::from_slice(simd, &bytes[..VECTOR_BYTES]))
    }

    #[inline(always)]
    fn find_nonzero_lanes(self, simd: S) -> Self::Mask {
        self.simd_ne(Self::from_bytes(u8x16::splat(simd, 0)))
    }
}

impl<S: Simd> ElementVector<S> for u16x8<S> {}
impl<S: Simd> ElementVector<S> for u32x4<S> {}

/// Writes the zero map of `input`, and returns the length of what it has copied to `scratch`: the
/// nonzero elements, and then the bytes after the last whole group.
pub fn remove_zeros(
    instruction_set: InstructionSet,
    width: ZeroWidth,
    input: &[u8],
    scratch: &mut [u8],
    writer: &mut Writer,
) -> Option<usize> {
    with_simd!(instruction_set, simd => match width {
        ZeroWidth::Two => compact_groups::<_, u16x8<_>>(simd, input, scratch, writer),
        ZeroWidth::Four => compact_groups::<_, u32x4<_>>(simd, input, scratch, writer),
    })
}

#[inline(always)]
fn compact_groups<S: Simd, V: ElementVector<S>>(
    simd: S,
    input: &[u8],
    scratch: &mut [u8],
    writer: &mut Writer,
) -> Option<usize> {
    let mut compacted_bytes = 0;
    let (mut run_kind, mut run_length, mut run_offset) = (GroupKind::Zero, MAX_RUN_LENGTH, 0);
    let groups = input.chunks_exact(V::GROUP_BYTES);
    let partial_group = groups.remainder();
    for group in groups {
        let kind = classify_group::<S, V>(simd, group);
        if kind != run_kind || run_length == MAX_RUN_LENGTH {
            (run_kind, run_length, run_offset) = (kind, 0, writer.len());
            writer.reserve_bytes(1)?;
        }
        writer.overwrite_byte(run_offset, (kind as u8) << RUN_LENGTH_BITS | run_length as u8);
        run_length += 1;
        match kind {
            GroupKind::Zero => {}
            GroupKind::Nonzero => {
                scratch[compacted_bytes..][..V::GROUP_BYTES].copy_from_slice(group);
                compacted_bytes += V::GROUP_BYTES;
            }
            GroupKind::Mixed => {
                let mut group_mask = 0;
                for (index, source) in group.chunks_exact(VECTOR_BYTES).enumerate() {
                    let elements = V::load_elements(simd, source);
                    let nonzero_lanes = elements.find_nonzero_lanes(simd);
                    let destination = &mut scratch[compacted_bytes..][..VECTOR_BYTES];
                    elements.compress(nonzero_lanes).to_bytes().store_slice(destination);
                    let lane_mask = nonzero_lanes.to_bitmask() as u32;
                    compacted_bytes += lane_mask.count_ones() as usize * V::ELEMENT_BYTES;
                    group_mask |= lane_mask << (index * V::LEN);
                }
                writer.write_bytes(&group_mask.to_le_bytes())?;
            }
        }
    }
    scratch[compacted_bytes..][..partial_group.len()].copy_from_slice(partial_group);
    Some(compacted_bytes + partial_group.len())
}

#[inline(always)]
fn classify_group<S: Simd, V: ElementVector<S>>(simd: S, group: &[u8]) -> GroupKind {
    let mut set_bits = u8x32::splat(simd, 0);
    for index in 0..V::ELEMENT_BYTES {
        set_bits |= load_vector(simd, group, index);
    }
    if set_bits.simd_eq(0).all_true() {
        return GroupKind::Zero;
    }
    let mut nonzero_lanes = V::Mask::splat(simd, true);
    for source in group.chunks_exact(VECTOR_BYTES) {
        nonzero_lanes &= V::load_elements(simd, source).find_nonzero_lanes(simd);
    }
    if nonzero_lanes.all_true() { GroupKind::Nonzero } else { GroupKind::Mixed }
}

struct Run<'a> {
    kind: GroupKind,
    group_count: usize,
    masks: &'a [[u8; MASK_BYTES]],
}

#[inline(always)]
fn read_run<'a>(reader: &mut Reader<'a>, max_group_count: usize) -> Result<Run<'a>, DecodeError> {
    let [header] = reader.read_array()?;
    let group_count = usize::from(header) % MAX_RUN_LENGTH + 1;
    let (kind, mask_count) = match header >> RUN_LENGTH_BITS {
        _ if group_count > max_group_count => return Err(DecodeError::InvalidRun(header)),
        0 => (GroupKind::Zero, 0),
        1 => (GroupKind::Nonzero, 0),
        2 => (GroupKind::Mixed, group_count),
        _ => return Err(DecodeError::InvalidRun(header)),
    };
    Ok(Run { kind, group_count, masks: reader.read_bytes(mask_count * MASK_BYTES)?.as_chunks().0 })
}

/// Consumes the zero map of `decoded_bytes`, and returns their length without the zeros.
pub fn count_compacted_bytes(
    instruction_set: InstructionSet,
    width: ZeroWidth,
    decoded_bytes: usize,
    reader: &mut Reader,
) -> Result<usize, DecodeError> {
    // The instruction set provides the population count.
    with_simd!(instruction_set, simd => {
        let mut remaining_group_count = decoded_bytes / width.group_bytes();
        let mut compacted_bytes = decoded_bytes % width.group_bytes();
        while remaining_group_count > 0 {
            let run = read_run(reader, remaining_group_count)?;
            remaining_group_count -= run.group_count;
            if run.kind == GroupKind::Nonzero {
                compacted_bytes += run.group_count * width.group_bytes();
            }
            for &mask in run.masks {
                let element_count = u32::from_le_bytes(mask).count_ones() as usize;
                compacted_bytes += element_count * width.element_bytes();
            }
        }
        Ok(compacted_bytes)
    })
}

/// Fills `output` from `zero_map` and from `compacted_elements`, which must include its scratch
/// padding.
pub fn restore_zeros(
    instruction_set: InstructionSet,
    width: ZeroWidth,
    zero_map: Reader,
    compacted_elements: &[u8],
    output: &mut [u8],
) -> Result<(), DecodeError> {
    with_simd!(instruction_set, simd => match width {
        ZeroWidth::Two => expand_groups::<_, u16x8<_>>(simd, zero_map, compacted_elements, output),
        ZeroWidth::Four => expand_groups::<_, u32x4<_>>(simd, zero_map, compacted_elements, output),
    })
}

#[inline(always)]
fn expand_groups<S: Simd, V: ElementVector<S>>(
    simd: S,
    mut zero_map: Reader,
    mut compacted_elements: &[u8],
    mut output: &mut [u8],
) -> Result<(), DecodeError> {
    while output.len() >= V::GROUP_BYTES {
        let run = read_run(&mut zero_map, output.len() / V::GROUP_BYTES)?;
        let groups;
        (groups, output) = output.split_at_mut(run.group_count * V::GROUP_BYTES);
        match run.kind {
            GroupKind::Zero => groups.fill(0),
            GroupKind::Nonzero => {
                groups.copy_from_slice(&compacted_elements[..groups.len()]);
                compacted_elements = &compacted_elements[groups.len()..];
            }
            GroupKind::Mixed => {
                for (group, &mask) in groups.chunks_exact_mut(V::GROUP_BYTES).zip(run.masks) {
                    let group_mask = u64::from(u32::from_le_bytes(mask));
                    for (index, destination) in group.chunks_exact_mut(VECTOR_BYTES).enumerate() {
                        let lane_mask = group_mask >> (index * V::LEN) & ((1 << V::LEN) - 1);
                        let elements = V::load_elements(simd, compacted_elements)
                            .expand(V::Mask::from_bitmask(simd, lane_mask));
                        elements.to_bytes().store_slice(destination);
                        compacted_elements = &compacted_elements
                            [lane_mask.count_ones() as usize * V::ELEMENT_BYTES..];
                    }
                }
            }
        }
    }
    output.copy_from_slice(&compacted_elements[..output.len()]);
    Ok(())
}
