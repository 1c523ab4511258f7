//! Writes and reads one byte plane: raw, constant, or as stages of codes.

use std::mem::swap;

use crate::buffer::{Reader, Scratch, Writer};
use crate::code::{Code, Histogram, Level, MAX_STAGE_COUNT};
use crate::error::DecodeError;
use crate::simd::{GROUP_LENGTH, InstructionSet};
use crate::stage::{
    Alphabet, LOW_BIT_COUNT, WINDOW_LENGTH, count_code_bytes, decode_low_bits, decode_stage,
    encode_low_bits, encode_stage,
};

const RAW_HEADER: u8 = 0;
const CONSTANT_HEADER: u8 = 0x20;
/// A coded plane's header is its stage count, with this bit if its alphabet is shifted.
const SHIFTED_BIT: u8 = 0x10;
/// A stage's header has its width minus 1 in these low bits, and its escape count above them.
const STAGE_WIDTH_BITS: u32 = 2;
const STAGE_HEADER_BYTES: usize = 3;

/// The buffers that pass escaped ranks from one stage to the next.
#[derive(Default)]
pub struct PlaneCoder {
    ranks: Scratch,
    escapes: Scratch,
}

pub fn write_raw_plane(plane: &[u8], writer: &mut Writer) -> Option<()> {
    reserve_raw_planes(1, plane.len(), writer)?.next()?.copy_from_slice(plane);
    Some(())
}

/// Appends `plane_count` raw planes, which the caller must fill.
pub fn reserve_raw_planes<'a>(
    plane_count: usize,
    plane_bytes: usize,
    writer: &'a mut Writer,
) -> Option<impl Iterator<Item = &'a mut [u8]>> {
    let reserved_bytes = writer.reserve_bytes(plane_count * (1 + plane_bytes))?;
    Some(reserved_bytes.chunks_exact_mut(1 + plane_bytes).map(|field| {
        field[0] = RAW_HEADER;
        &mut field[1..]
    }))
}

impl PlaneCoder {
    /// Writes `plane`, which is a nonzero number of groups, in its smallest form.
    pub fn write_plane(
        &mut self,
        instruction_set: InstructionSet,
        plane: &[u8],
        level: Level,
        writer: &mut Writer,
    ) -> Option<()> {
        let histogram = Histogram::new(plane, level);
        if histogram.has_only_byte(plane[0]) && plane[1..] == plane[..plane.len() - 1] {
            return writer.write_bytes(&[CONSTANT_HEADER, plane[0]]);
        }
        let start_offset = writer.len();
        if let Some(code) = histogram.select_code(level)
            && self.write_coded_plane(instruction_set, plane, &code, writer).is_some()
            && writer.len() - start_offset <= plane.len()
        {
            return Some(());
        }
        writer.truncate(start_offset);
        write_raw_plane(plane, writer)
    }

    fn write_coded_plane(
        &mut self,
        instruction_set: InstructionSet,
        plane: &[u8],
        code: &Code,
        writer: &mut Writer,
    ) -> Option<()> {
        let alphabet = &code.alphabet;
        let shifted_bit = if alphabet.is_shifted { SHIFTED_BIT } else { 0 };
        writer.write_bytes(&[code.stage_bits().len() as u8 | shifted_bit, alphabet.top_symbol])?;
        for [low_nibble, high_nibble] in alphabet.indices.as_chunks().0 {
            writer.write_bytes(&[low_nibble | high_nibble << 4])?;
        }
        if alphabet.is_shifted {
            let codes = writer.reserve_bytes(count_code_bytes(plane.len(), LOW_BIT_COUNT))?;
            encode_low_bits(instruction_set, plane, codes);
        }

        let (mut ranks, mut escapes) = (&mut *self.ranks, &mut *self.escapes);
        let mut rank_count = plane.len();
        for (stage_index, &bits) in code.stage_bits().iter().enumerate() {
            let bits = usize::from(bits);
            let (header, codes) = writer
                .reserve_bytes(STAGE_HEADER_BYTES + count_code_bytes(rank_count, bits))?
                .split_at_mut(STAGE_HEADER_BYTES);
            let (input, alphabet) = match stage_index {
                0 => (plane, Some(alphabet)),
                _ => (&ranks[..rank_count.next_multiple_of(GROUP_LENGTH)], None),
            };
            rank_count = encode_stage(instruction_set, bits, alphabet, input, codes, escapes);
            let header_value = rank_count << STAGE_WIDTH_BITS | (bits - 1);
            header.copy_from_slice(&header_value.to_le_bytes()[..STAGE_HEADER_BYTES]);
            // Rank 0 pads the last group, because it never escapes.
            escapes[rank_count..][..GROUP_LENGTH].fill(0);
            swap(&mut ranks, &mut escapes);
        }
        writer.write_bytes(&ranks[..rank_count])
    }

    /// Returns the next plane, which has the length of `scratch`: a nonzero number of groups.
    pub fn read_plane<'output, 'input: 'output>(
        &mut self,
        instruction_set: InstructionSet,
        reader: &mut Reader<'input>,
        scratch: &'output mut [u8],
    ) -> Result<&'output [u8], DecodeError> {
        match reader.read_array()? {
            [RAW_HEADER] => return reader.read_bytes(scratch.len()),
            [CONSTANT_HEADER] => scratch.fill(reader.read_array::<1>()?[0]),
            [header] => self.read_coded_plane(instruction_set, header, reader, scratch)?,
        }
        Ok(scratch)
    }

    fn read_coded_plane(
        &mut self,
        instruction_set: InstructionSet,
        header: u8,
        reader: &mut Reader,
        plane: &mut [u8],
    ) -> Result<(), DecodeError> {
        let stage_count = usize::from(header & !SHIFTED_BIT);
        if !(1..=MAX_STAGE_COUNT).contains(&stage_count) {
            return Err(DecodeError::InvalidHeader(header));
        }
        let alphabet = read_alphabet(header & SHIFTED_BIT != 0, reader)?;
        let low_bit_count = if alphabet.is_shifted { LOW_BIT_COUNT } else { 0 };
        let low_bits = reader.read_bytes(count_code_bytes(plane.len(), low_bit_count))?;
        let mut stages = [Stage::default(); MAX_STAGE_COUNT];
        let mut rank_count = plane.len();
        for stage in &mut stages[..stage_count] {
            *stage = read_stage(rank_count, reader)?;
            rank_count = stage.escape_count;
        }

        let (mut ranks, mut escapes) = (&mut *self.ranks, &mut *self.escapes);
        escapes[..rank_count].copy_from_slice(reader.read_bytes(rank_count)?);
        for (stage_index, stage) in stages[..stage_count].iter().enumerate().rev() {
            let (output, alphabet) = match stage_index {
                0 => (&mut *plane, Some(&alphabet)),
                _ => (&mut ranks[..stage.rank_count.next_multiple_of(GROUP_LENGTH)], None),
            };
            // Excess escapes read bytes of earlier blocks, so this check must fail the block.
            if decode_stage(
                instruction_set,
                stage.code_bits,
                alphabet,
                stage.codes,
                escapes,
                output,
            ) != stage.escape_count
            {
                return Err(DecodeError::InvalidEscapeCount(stage.escape_count));
            }
            swap(&mut ranks, &mut escapes);
        }
        if alphabet.is_shifted {
            decode_low_bits(instruction_set, low_bits, plane);
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Default)]
struct Stage<'a> {
    code_bits: usize,
    rank_count: usize,
    escape_count: usize,
    codes: &'a [u8],
}

fn read_alphabet(is_shifted: bool, reader: &mut Reader) -> Result<Alphabet, DecodeError> {
    let [top_symbol] = reader.read_array()?;
    let nibbles = reader.read_array::<{ WINDOW_LENGTH / 2 }>()?;
    let indices = std::array::from_fn(|rank| nibbles[rank / 2] >> (rank % 2 * 4) & 0xf);
    Ok(Alphabet { is_shifted, top_symbol, indices })
}

fn read_stage<'a>(rank_count: usize, reader: &mut Reader<'a>) -> Result<Stage<'a>, DecodeError> {
    let [low_byte, middle_byte, high_byte] = reader.read_array::<STAGE_HEADER_BYTES>()?;
    let header_value = u32::from_le_bytes([low_byte, middle_byte, high_byte, 0]) as usize;
    let code_bits = header_value % (1 << STAGE_WIDTH_BITS) + 1;
    let escape_count = header_value >> STAGE_WIDTH_BITS;
    if escape_count > rank_count {
        return Err(DecodeError::InvalidEscapeCount(escape_count));
    }
    let codes = reader.read_bytes(count_code_bytes(rank_count, code_bits))?;
    Ok(Stage { code_bits, rank_count, escape_count, codes })
}
