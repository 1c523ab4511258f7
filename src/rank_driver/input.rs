//! The contents of every rank's send buffer.

use super::nccl::DataType;

/// The words that are compared at once. They fit in the L1 cache.
const COMPARISON_CHUNK_WORDS: usize = 1024;

/// A sequence of words that an [`InputSource`] defines.
#[derive(Clone, Copy)]
pub enum Sequence {
    /// The input of this rank.
    RankInput(usize),
    /// The element-wise sum of all ranks' inputs.
    Sum,
}

/// Defines every rank's input and their sum at any index, so that a rank can verify its output
/// without communication.
pub trait InputSource: Send + Sync {
    /// The type in which NCCL must add the inputs.
    fn data_type(&self) -> DataType;

    /// Fills `words` with `sequence`, starting at word `first_index`.
    fn fill_words(&self, sequence: Sequence, first_index: usize, words: &mut [u32]);

    /// Returns the first index at which `words` differs from `sequence` from `first_index`.
    fn find_mismatch(
        &self,
        sequence: Sequence,
        first_index: usize,
        words: &[u32],
    ) -> Option<usize> {
        let mut expected_words = [0; COMPARISON_CHUNK_WORDS];
        words.chunks(COMPARISON_CHUNK_WORDS).enumerate().find_map(|(chunk_index, chunk)| {
            let offset = chunk_index * COMPARISON_CHUNK_WORDS;
            let expected_chunk = &mut expected_words[..chunk.len()];
            self.fill_words(sequence, first_index + offset, expected_chunk);
            if chunk == expected_chunk {
                return None;
            }
            let mut word_pairs = chunk.iter().zip(expected_chunk);
            Some(offset + word_pairs.position(|(word, expected_word)| word != expected_word)?)
        })
    }
}

/// Pseudorandom `u32` words, which no transport can compress. Each is linear in the rank, so their
/// sum has a closed form.
pub(super) struct RandomInput {
    pub rank_count: usize,
}

/// Returns the intercept and the slope of word `index` as a function of the rank. The slope is odd,
/// so no two ranks have the same word.
fn compute_coefficients(index: usize) -> (u32, u32) {
    let mut hash = (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    hash = (hash ^ (hash >> 32)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    ((hash ^ (hash >> 32)) as u32, (hash >> 32) as u32 | 1)
}

impl InputSource for RandomInput {
    fn data_type(&self) -> DataType {
        DataType::Uint32
    }

    fn fill_words(&self, sequence: Sequence, first_index: usize, words: &mut [u32]) {
        let (term_count, sum_of_ranks) = match sequence {
            Sequence::RankInput(rank) => (1, rank),
            Sequence::Sum => (self.rank_count, self.rank_count * (self.rank_count - 1) / 2),
        };
        for (word, index) in words.iter_mut().zip(first_index..) {
            let (intercept, slope) = compute_coefficients(index);
            *word = intercept
                .wrapping_mul(term_count as u32)
                .wrapping_add(slope.wrapping_mul(sum_of_ranks as u32));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn find_mismatch_returns_the_first_incorrect_word_of_a_sum() {
        let (input, first_index) = (RandomInput { rank_count: 5 }, 77);
        let (mut sums, mut words) = (vec![0u32; 2500], vec![0; 2500]);
        for rank in 0..input.rank_count {
            input.fill_words(Sequence::RankInput(rank), first_index, &mut words);
            sums.iter_mut().zip(&words).for_each(|(sum, word)| *sum = sum.wrapping_add(*word));
        }
        assert_eq!(input.find_mismatch(Sequence::Sum, first_index, &sums), None);
        for index in [2499, 1024, 1023, 0] {
            sums[index] ^= 1;
            assert_eq!(input.find_mismatch(Sequence::Sum, first_index, &sums), Some(index));
        }
    }
}
