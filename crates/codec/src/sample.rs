//! Infers the data type from a few cache lines. A wrong inference costs size, never correctness.

use fearless_simd::prelude::*;
use fearless_simd::{u8x32, u32x8};

use crate::elements::{ElementWidth, Layout};
use crate::simd::{InstructionSet, load_vector, with_simd};
use crate::zeros::ZeroWidth;

const CHUNK_BYTES: usize = 64;
const MAX_CHUNK_COUNT: usize = 8;
/// Distances are divided by 4, so that the sum over all chunks fits a byte.
const DISTANCE_SHIFT: u32 = 2;
/// The mean distance is about 41 for random bytes, 13 for fp8, and 7 for the high byte of fp16.
const MIN_RANDOM_DISTANCE: u32 = 26;
/// The mean distance is under 2 for the high byte of bf16 and fp32.
const MIN_FP8_DISTANCE: u32 = 4;
const ZERO_PROBE_STRIDE_BYTES: usize = 1000;

/// Statistics of up to `MAX_CHUNK_COUNT` evenly spaced chunks.
#[derive(Default)]
pub struct Sample {
    /// For each byte of a 4-byte word, the mean absolute difference between the low 7 bits of two
    /// nearby words. Pairs with a zero are excluded, and the mean is 0 if few pairs remain.
    distances: [u32; 4],
    word_count: u32,
    zero_word_count: u32,
    /// Counts the words whose high 16 bits are zero, including the zero words.
    zero_high_half_count: u32,
}

impl Sample {
    pub fn new(instruction_set: InstructionSet, bytes: &[u8]) -> Self {
        with_simd!(instruction_set, simd => measure_chunks(simd, bytes))
    }

    /// Returns how to split the bytes into planes, or `None` if they appear to be random.
    pub fn infer_layout(&self) -> Option<Layout> {
        let is_plane_predictable = self.distances.map(|distance| distance < MIN_RANDOM_DISTANCE);
        if self.word_count == 0 || is_plane_predictable == [false; 4] {
            return None;
        }
        let fp8_distances = MIN_FP8_DISTANCE..MIN_RANDOM_DISTANCE;
        let width = if self.distances.iter().all(|distance| fp8_distances.contains(distance)) {
            ElementWidth::One
        } else if is_plane_predictable[1]
            && is_plane_predictable[3]
            && self.distances[0] > 0
            && self.distances[2] > 0
        {
            ElementWidth::Two
        } else {
            ElementWidth::Four
        };
        Some(Layout { width, is_plane_predictable })
    }

    /// Returns the element width at which to remove zeros from the sampled `bytes`, if any.
    pub fn infer_zero_width(&self, bytes: &[u8]) -> Option<ZeroWidth> {
        // Below this share, the zero map is larger than the scattered zeros that it replaces.
        let has_many_zeros = self.zero_high_half_count * 12 > self.word_count;
        if !has_many_zeros && (self.infer_layout().is_none() || !probe_zero_runs(bytes)) {
            return None;
        }
        // Removing 2-byte zeros from 4-byte elements would misalign the remaining elements.
        let half_zero_count = self.zero_high_half_count - self.zero_word_count;
        Some(if half_zero_count * 32 > self.word_count - self.zero_word_count {
            ZeroWidth::Two
        } else {
            ZeroWidth::Four
        })
    }
}

/// Looks for rows of zeros that lie between the sampled chunks.
fn probe_zero_runs(bytes: &[u8]) -> bool {
    bytes.chunks(ZERO_PROBE_STRIDE_BYTES).any(|chunk| chunk.first_chunk() == Some(&[0; 16]))
}

#[inline(always)]
fn measure_chunks<S: Simd>(simd: S, bytes: &[u8]) -> Sample {
    let chunks = bytes.as_chunks::<CHUNK_BYTES>().0;
    // An odd stride avoids sampling the same columns of every row.
    let stride = (chunks.len() / MAX_CHUNK_COUNT).saturating_sub(1) | 1;
    let zeros = u8x32::splat(simd, 0);
    let (mut distance_sums, mut pair_counts) = (zeros, zeros);
    let mut sample = Sample::default();
    for chunk in chunks.iter().skip(stride / 2).step_by(stride).take(MAX_CHUNK_COUNT) {
        let vectors = [load_vector(simd, chunk, 0), load_vector(simd, chunk, 1)];
        for vector in vectors {
            let words = u32x8::from_bytes(vector);
            sample.word_count += 8;
            sample.zero_word_count += words.simd_eq(0).to_bitmask().count_ones();
            sample.zero_high_half_count += (words >> 16).simd_eq(0).to_bitmask().count_ones();
        }
        let (first_vector, second_vector) = (vectors[0] & 0x7f, vectors[1] & 0x7f);
        let min_vector = first_vector.min(second_vector);
        let has_zero = min_vector.simd_eq(0);
        distance_sums += has_zero
            .select(zeros, (first_vector.max(second_vector) - min_vector) >> DISTANCE_SHIFT);
        pair_counts += has_zero.select(zeros, u8x32::splat(simd, 1));
    }
    for byte_index in 0..4 {
        let shift = 8 * byte_index as u32;
        let distance_sum = ((u32x8::from_bytes(distance_sums) >> shift) & 0xff).reduce_sum();
        let pair_count = ((u32x8::from_bytes(pair_counts) >> shift) & 0xff).reduce_sum();
        if pair_count * 16 > sample.word_count {
            sample.distances[byte_index] = (distance_sum << DISTANCE_SHIFT) / pair_count;
        }
    }
    sample
}
