//! A file of floating-point numbers as the input of every rank.

use std::fs;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use rustnet::rank_driver::{DataType, InputSource, Sequence};

/// The only rank count at which a floating-point sum is independent of NCCL's order of additions.
pub const REDUCTION_RANK_COUNT: usize = 2;

/// An IEEE 754 binary format of at most 32 bits.
#[derive(Clone, Copy)]
struct FloatFormat {
    exponent_bits: u32,
    mantissa_bits: u32,
}

fn compute_power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

impl FloatFormat {
    fn sign_mask(self) -> u32 {
        1 << (self.exponent_bits + self.mantissa_bits)
    }

    /// The encoding of positive infinity.
    fn infinity_bits(self) -> u32 {
        self.sign_mask() - (1 << self.mantissa_bits)
    }

    /// The exponent of the smallest normal number.
    fn min_exponent(self) -> i32 {
        2 - (1 << (self.exponent_bits - 1))
    }

    /// Returns the bit offset of each element in a word.
    fn list_shifts(self) -> impl Iterator<Item = u32> {
        (0..u32::BITS).step_by(1 + (self.exponent_bits + self.mantissa_bits) as usize)
    }

    /// Decodes the finite number in the low bits of `bits`.
    fn decode_element(self, bits: u32) -> f64 {
        let magnitude_bits = bits & (self.sign_mask() - 1);
        let binade = (magnitude_bits >> self.mantissa_bits).saturating_sub(1);
        let significand = magnitude_bits - (binade << self.mantissa_bits);
        let ulp_exponent = self.min_exponent() + binade as i32 - self.mantissa_bits as i32;
        let magnitude = f64::from(significand) * compute_power_of_two(ulp_exponent);
        if bits & self.sign_mask() == 0 { magnitude } else { -magnitude }
    }

    /// Rounds to nearest, with ties to even.
    fn encode_element(self, value: f64) -> u32 {
        let exponent = ((value.abs().to_bits() >> 52) as i32 - 1023).max(self.min_exponent());
        let significand = value.abs() * compute_power_of_two(self.mantissa_bits as i32 - exponent);
        let binade = (exponent - self.min_exponent()) as u32;
        let magnitude_bits = (binade << self.mantissa_bits) + significand.round_ties_even() as u32;
        let sign = if value.is_sign_negative() { self.sign_mask() } else { 0 };
        sign | magnitude_bits.min(self.infinity_bits())
    }

    /// Adds the elements of two words as a GPU does. Rounding to `f64` first changes no result,
    /// because it has over twice the precision of each format.
    fn add_words(self, left_word: u32, right_word: u32) -> u32 {
        self.list_shifts().fold(0, |sum_word, shift| {
            let [left_operand, right_operand] =
                [left_word, right_word].map(|word| self.decode_element(word >> shift));
            sum_word | self.encode_element(left_operand + right_operand) << shift
        })
    }

    fn is_word_finite(self, word: u32) -> bool {
        self.list_shifts()
            .all(|shift| (word >> shift) & self.infinity_bits() != self.infinity_bits())
    }
}

/// The file, repeated without end. The ranks start at equally spaced offsets in it.
pub struct TensorInput {
    data_type: DataType,
    rank_count: usize,
    words: Vec<u32>,
    /// One period of the sum. Empty unless there are [`REDUCTION_RANK_COUNT`] ranks.
    sum_words: Vec<u32>,
}

impl TensorInput {
    /// Reads a little-endian array, whose type is the extension of `path`.
    pub fn read_file(path: &Path, rank_count: usize) -> Result<Self> {
        let (data_type, exponent_bits, mantissa_bits) =
            match path.extension().and_then(|extension| extension.to_str()) {
                Some("bf16") => (DataType::Bfloat16, 8, 7),
                Some("fp16") => (DataType::Float16, 5, 10),
                Some("fp32") => (DataType::Float32, 8, 23),
                _ => bail!("the extension must be bf16, fp16 or fp32"),
            };
        let format = FloatFormat { exponent_bits, mantissa_bits };
        let bytes = fs::read(path)?;
        let words = Vec::from_iter(bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes));
        ensure!(words.len() >= rank_count, "{} bytes are under 4 for each rank", bytes.len());
        let mut input = Self { data_type, rank_count, words, sum_words: Vec::new() };
        if rank_count == REDUCTION_RANK_COUNT {
            if let Some(index) = input.words.iter().position(|word| !format.is_word_finite(*word)) {
                bail!("word {index} has an infinity or a NaN, whose sum cannot be verified");
            }
            let mut sum_words = vec![0; input.words.len()];
            input.fill_words(Sequence::RankInput(1), 0, &mut sum_words);
            for (sum_word, word) in sum_words.iter_mut().zip(&input.words) {
                *sum_word = format.add_words(*sum_word, *word);
            }
            input.sum_words = sum_words;
        }
        Ok(input)
    }
}

impl InputSource for TensorInput {
    fn data_type(&self) -> DataType {
        self.data_type
    }

    fn fill_words(&self, sequence: Sequence, first_index: usize, mut words: &mut [u32]) {
        let (period, rank_offset) = match sequence {
            Sequence::RankInput(rank) => (&self.words, self.words.len() * rank / self.rank_count),
            Sequence::Sum => (&self.sum_words, 0),
        };
        let mut source = &period[(first_index + rank_offset) % period.len()..];
        while !words.is_empty() {
            let (destination, remaining_words) = words.split_at_mut(source.len().min(words.len()));
            destination.copy_from_slice(&source[..destination.len()]);
            (source, words) = (period, remaining_words);
        }
    }
}
