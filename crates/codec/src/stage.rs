//! The vector kernels of a plane's code.
//!
//! Each byte is mapped to a rank, which is small for frequent bytes. A stage stores each rank as a
//! code of 1 to 4 bits. The largest code is an escape: the rank minus that code goes on to the next
//! stage. The codes of a group are stored as one 32-bit mask for each bit, lowest bit first.

use fearless_simd::prelude::*;
use fearless_simd::{i8x32, mask8x32, u8x16, u8x32};

use crate::simd::{GROUP_LENGTH, InstructionSet, with_simd};

pub const MAX_STAGE_BITS: usize = 4;
/// The number of indices that are reordered by frequency, which one byte shuffle can look up.
pub const WINDOW_LENGTH: usize = 16;
/// The number of low bits that a shifted alphabet leaves out of its symbols.
pub const LOW_BIT_COUNT: usize = 3;

type Mask = [u8; GROUP_LENGTH / 8];

pub const fn compute_escape_code(bits: usize) -> u8 {
    (1 << bits) - 1
}

/// Returns the size of `bits` for each of `symbol_count` symbols, padded to a whole group.
pub fn count_code_bytes(symbol_count: usize, bits: usize) -> usize {
    symbol_count.div_ceil(GROUP_LENGTH) * bits * size_of::<Mask>()
}

/// The mapping from bytes to symbols, to indices, to ranks.
#[derive(Clone, Copy)]
pub struct Alphabet {
    /// Whether a symbol is a byte without its `LOW_BIT_COUNT` low bits, or the whole byte.
    pub is_shifted: bool,
    /// Indices count down from this symbol. It is first exchanged with symbol 0, so that zeros and
    /// denormals have index 0, wherever the other exponents are.
    pub top_symbol: u8,
    /// The index of each of the first ranks. Any other rank equals its index.
    pub indices: [u8; WINDOW_LENGTH],
}

impl Alphabet {
    pub fn get_symbol(&self, index: u8) -> u8 {
        match index {
            0 => 0,
            _ if index == self.top_symbol => index,
            _ => self.top_symbol.wrapping_sub(index),
        }
    }
}

/// An `Alphabet` in vectors, for one direction.
#[derive(Clone, Copy)]
struct VectorAlphabet<S: Simd> {
    shift_bits: u32,
    top_symbols: u8x32<S>,
    /// The difference between output and input, for each input inside the window.
    window_offsets: u8x32<S>,
    /// The symbol of each rank inside the window.
    window_symbols: u8x32<S>,
}

impl<S: Simd> VectorAlphabet<S> {
    #[inline(always)]
    fn new(simd: S, alphabet: &Alphabet, is_encoding: bool) -> Self {
        let mut window_offsets = [0; WINDOW_LENGTH];
        for (rank, index) in (0..).zip(alphabet.indices) {
            let (input, output): (u8, u8) = if is_encoding { (index, rank) } else { (rank, index) };
            window_offsets[usize::from(input)] = output.wrapping_sub(input);
        }
        let window_symbols = alphabet.indices.map(|index| alphabet.get_symbol(index));
        Self {
            window_symbols: u8x32::block_splat(u8x16::load_array(simd, window_symbols)),
            shift_bits: if alphabet.is_shifted { LOW_BIT_COUNT as u32 } else { 0 },
            top_symbols: u8x32::splat(simd, alphabet.top_symbol),
            window_offsets: u8x32::block_splat(u8x16::load_array(simd, window_offsets)),
        }
    }

    #[inline(always)]
    fn permute_window(self, inputs: u8x32<S>) -> u8x32<S> {
        let clamped_inputs = inputs.min(WINDOW_LENGTH as u8 - 1);
        let is_in_window = clamped_inputs.simd_eq(inputs).to_vector().to_bytes();
        inputs + (self.window_offsets.swizzle_dyn_within_blocks(clamped_inputs) & is_in_window)
    }

    /// Maps symbols to indices. It is its own inverse, and the vector form of `get_symbol`.
    #[inline(always)]
    fn reflect_symbols(self, symbols: u8x32<S>) -> u8x32<S> {
        let is_fixed = symbols.simd_eq(0) | symbols.simd_eq(self.top_symbols);
        is_fixed.select(symbols, self.top_symbols - symbols)
    }
}

/// Evaluates `$body` with the constant `$name` equal to the run-time `$bits`.
macro_rules! with_constant_bits {
    ($bits:expr, $name:ident => $body:expr) => {
        with_constant_bits!($bits, $name => $body; 1 2 3 4)
    };
    ($bits:expr, $name:ident => $body:expr; $($value:literal)+) => {
        match $bits {
            $($value => {
                const $name: usize = $value;
                $body
            })+
            bits => unreachable!("a stage has {bits} bits, not 1 to {MAX_STAGE_BITS}"),
        }
    };
}

/// Encodes whole groups of `ranks`, or of bytes if there is an `alphabet`. Appends the escaped
/// ranks to `escapes`, which needs scratch padding, and returns their count.
pub fn encode_stage(
    instruction_set: InstructionSet,
    bits: usize,
    alphabet: Option<&Alphabet>,
    ranks: &[u8],
    codes: &mut [u8],
    escapes: &mut [u8],
) -> usize {
    with_constant_bits!(bits, BITS => with_simd!(instruction_set, simd => match alphabet {
        Some(alphabet) => {
            let alphabet = VectorAlphabet::new(simd, alphabet, true);
            encode_groups::<_, BITS>(simd, Some(alphabet), ranks, codes, escapes)
        }
        None => encode_groups::<_, BITS>(simd, None, ranks, codes, escapes),
    }))
}

/// The inverse of `encode_stage`, except that a shifted `alphabet` yields symbols, not bytes.
/// Returns how many `escapes` it has consumed, which is at most the length of `ranks`.
pub fn decode_stage(
    instruction_set: InstructionSet,
    bits: usize,
    alphabet: Option<&Alphabet>,
    codes: &[u8],
    escapes: &[u8],
    ranks: &mut [u8],
) -> usize {
    with_constant_bits!(bits, BITS => with_simd!(instruction_set, simd => match alphabet {
        Some(alphabet) => {
            let alphabet = VectorAlphabet::new(simd, alphabet, false);
            decode_groups::<_, BITS>(simd, Some(alphabet), codes, escapes, ranks)
        }
        None => decode_groups::<_, BITS>(simd, None, codes, escapes, ranks),
    }))
}

/// Stores the `LOW_BIT_COUNT` low bits of each byte of `plane`.
pub fn encode_low_bits(instruction_set: InstructionSet, plane: &[u8], codes: &mut [u8]) {
    let group_masks = codes.as_chunks_mut().0.as_chunks_mut::<LOW_BIT_COUNT>().0;
    with_simd!(instruction_set, simd => {
        for (group, masks) in plane.as_chunks().0.iter().zip(group_masks) {
            pack_bits(u8x32::load_array_ref(simd, group), masks);
        }
    });
}

/// Appends the stored low bits to each symbol of `plane`.
pub fn decode_low_bits(instruction_set: InstructionSet, codes: &[u8], plane: &mut [u8]) {
    let group_masks = codes.as_chunks().0.as_chunks::<LOW_BIT_COUNT>().0;
    with_simd!(instruction_set, simd => {
        for (group, masks) in plane.as_chunks_mut().0.iter_mut().zip(group_masks) {
            append_bits(simd, u8x32::load_array_ref(simd, group), masks).store_array(group);
        }
    });
}

/// Stores the low `BITS` of each lane, and returns the mask of lanes in which all of them are set.
#[inline(always)]
fn pack_bits<S: Simd, const BITS: usize>(codes: u8x32<S>, masks: &mut [Mask; BITS]) -> u32 {
    let mut escape_mask = u32::MAX;
    let mut shifted_codes = codes << (8 - BITS as u32);
    for mask in masks.iter_mut().rev() {
        let bits = i8x32::from_bytes(shifted_codes).simd_lt(0).to_bitmask() as u32;
        *mask = bits.to_le_bytes();
        escape_mask &= bits;
        shifted_codes += shifted_codes;
    }
    escape_mask
}

/// Shifts each lane left by `BITS`, and fills those bits from `masks`.
#[inline(always)]
fn append_bits<S: Simd, const BITS: usize>(
    simd: S,
    mut lanes: u8x32<S>,
    masks: &[Mask; BITS],
) -> u8x32<S> {
    for &mask in masks.iter().rev() {
        let is_set = mask8x32::from_bitmask(simd, u32::from_le_bytes(mask).into());
        lanes = lanes + lanes - is_set.to_vector().to_bytes();
    }
    lanes
}

/// Returns 0 if groups without escapes should skip the escape handling, and otherwise a mask that
/// forces it. That branch is predictable only for the widest codes of whole exponents.
#[inline(always)]
fn compute_forced_mask<S: Simd>(bits: usize, alphabet: Option<VectorAlphabet<S>>) -> u32 {
    match alphabet {
        Some(alphabet) if bits == MAX_STAGE_BITS => u32::from(alphabet.shift_bits > 0),
        _ => 1,
    }
}

#[inline(always)]
fn encode_groups<S: Simd, const BITS: usize>(
    simd: S,
    alphabet: Option<VectorAlphabet<S>>,
    ranks: &[u8],
    codes: &mut [u8],
    escapes: &mut [u8],
) -> usize {
    let escape_code = compute_escape_code(BITS);
    let forced_mask = compute_forced_mask(BITS, alphabet);
    let mut escape_count = 0;
    let group_masks = codes.as_chunks_mut().0.as_chunks_mut::<BITS>().0;
    for (group, masks) in ranks.as_chunks().0.iter().zip(group_masks) {
        let mut ranks = u8x32::load_array_ref(simd, group);
        if let Some(alphabet) = alphabet {
            ranks = alphabet.permute_window(alphabet.reflect_symbols(ranks >> alphabet.shift_bits));
        }
        let escape_mask = pack_bits(ranks.min(escape_code), masks);
        if escape_mask | forced_mask != 0 {
            compress_lanes(simd, ranks - escape_code, escape_mask, &mut escapes[escape_count..]);
            escape_count += escape_mask.count_ones() as usize;
        }
    }
    escape_count
}

#[inline(always)]
fn decode_groups<S: Simd, const BITS: usize>(
    simd: S,
    alphabet: Option<VectorAlphabet<S>>,
    codes: &[u8],
    escapes: &[u8],
    ranks: &mut [u8],
) -> usize {
    let forced_mask = compute_forced_mask(BITS, alphabet);
    let mut escape_count = 0;
    let group_masks = codes.as_chunks().0.as_chunks::<BITS>().0;
    for (group, masks) in ranks.as_chunks_mut().0.iter_mut().zip(group_masks) {
        let mut ranks = append_bits(simd, u8x32::splat(simd, 0), masks);
        let escape_mask = masks
            .iter()
            .fold(u32::MAX, |combined_mask, &mask| combined_mask & u32::from_le_bytes(mask));
        if escape_mask | forced_mask != 0 {
            let is_escape = ranks.simd_eq(compute_escape_code(BITS));
            ranks += expand_lanes(simd, &escapes[escape_count..], is_escape, escape_mask);
            escape_count += escape_mask.count_ones() as usize;
            if let Some(alphabet) = alphabet {
                ranks = alphabet.reflect_symbols(alphabet.permute_window(ranks));
            }
        } else if let Some(alphabet) = alphabet {
            ranks = alphabet.window_symbols.swizzle_dyn_within_blocks(ranks);
        }
        ranks.store_array(group);
    }
    escape_count
}

/// For each half of a 16-byte vector and each 8-bit mask, the indices of the selected lanes.
#[repr(align(64))]
struct CompressShuffles([[[u8; 16]; 256]; 2]);

static COMPRESS_SHUFFLES: CompressShuffles = {
    let mut shuffles = [[[0; 16]; 256]; 2];
    let mut mask = 0;
    while mask < 256 {
        let (mut lane, mut selected_count) = (0, 0);
        while lane < 8 {
            if mask >> lane & 1 == 1 {
                shuffles[0][mask][selected_count] = lane;
                shuffles[1][mask][selected_count] = lane + 8;
                selected_count += 1;
            }
            lane += 1;
        }
        mask += 1;
    }
    CompressShuffles(shuffles)
};

/// Stores the lanes that `mask` selects at the start of `output`, followed by unspecified bytes.
#[inline(always)]
fn compress_lanes<S: Simd>(simd: S, lanes: u8x32<S>, mask: u32, output: &mut [u8]) {
    let output = &mut output[..GROUP_LENGTH + 8];
    let (low_half, high_half) = lanes.split();
    for (quarter, half) in [low_half, low_half, high_half, high_half].into_iter().enumerate() {
        let shuffle = &COMPRESS_SHUFFLES.0[quarter % 2][usize::from((mask >> (8 * quarter)) as u8)];
        let offset = (mask & ((1 << (8 * quarter)) - 1)).count_ones() as usize;
        half.swizzle_dyn(u8x16::load_array_ref(simd, shuffle))
            .store_slice(&mut output[offset..][..16]);
    }
}

/// Distributes the first bytes of `input` to the selected lanes, and zeroes the others. `mask` is
/// the bitmask of `is_selected`.
#[inline(always)]
fn expand_lanes<S: Simd>(simd: S, input: &[u8], is_selected: mask8x32<S>, mask: u32) -> u8x32<S> {
    let input = &input[..GROUP_LENGTH];
    let high_offset = (mask as u16).count_ones() as usize;
    let halves = u8x16::from_slice(simd, &input[..16])
        .combine(u8x16::from_slice(simd, &input[high_offset..][..16]));
    // A selected lane is -1, so the complement of the prefix sum is its index within its half.
    let selection_mask = is_selected.to_vector().to_bytes();
    let zeros = u8x32::splat(simd, 0);
    let mut sums = selection_mask;
    sums += zeros.slide_within_blocks::<15>(sums);
    sums += zeros.slide_within_blocks::<14>(sums);
    sums += zeros.slide_within_blocks::<12>(sums);
    sums += zeros.slide_within_blocks::<8>(sums);
    halves.swizzle_dyn_within_blocks(!sums) & selection_mask
}
