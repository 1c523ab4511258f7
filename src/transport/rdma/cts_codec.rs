//! The encoding of a CTS in a slot of the sender's CTS FIFO.
//!
//! | Word | Low 32 bits | High 32 bits |
//! |---|---|---|
//! | 0 | `seq` | `capacity`, with `ends_group` in the top bit |
//! | 1 | FIFO position | `tag` |
//! | 2 | `address` | `address` |
//! | 3 to 6 | rkey of an even rail | rkey of the next rail |
//! | 7 | checksum | checksum |
//!
//! A path of one or two rails neither writes nor reads words 4 to 6.

use std::array;
use std::sync::atomic::Ordering;

use crate::sync::AtomicWord;
use crate::wire::cts::Cts;

/// The number of 64-bit words in a slot.
pub const CTS_WORDS: usize = 8;
const POSITION_WORD: usize = 1;
const FIRST_RKEY_WORD: usize = 3;
/// The words of a path that has no more than [`MAX_COMPACT_RAIL_COUNT`] rails, without the
/// checksum.
const COMPACT_WORD_COUNT: usize = FIRST_RKEY_WORD + 1;
const MAX_COMPACT_RAIL_COUNT: usize = 2;
const CHECKSUM_WORD: usize = CTS_WORDS - 1;
const ENDS_GROUP_FLAG: u32 = 1 << 31;
/// 2^64 divided by the golden ratio. Its multiples give each word a different key.
const WORD_KEY_STEP: u64 = 0x9e37_79b9_7f4a_7c15;

/// Encodes and decodes the CTS messages of one path. Both ends must pass the same `rail_count`.
///
/// Verbs does not define the order in which the bytes of an RDMA write are placed, and a slot still
/// holds an older CTS of this path or of an earlier one. So a CTS is valid only if its last word is
/// the checksum of the salt and the other words, which include its FIFO position.
#[derive(Clone, Copy)]
pub struct CtsCodec {
    /// Derived from the salt.
    word_keys: [u64; CTS_WORDS],
}

#[inline(always)]
fn join_halves(low_half: u32, high_half: u32) -> u64 {
    u64::from(low_half) | u64::from(high_half) << u32::BITS
}

#[inline(always)]
fn get_high_half(word: u64) -> u32 {
    (word >> u32::BITS) as u32
}

/// The number of words that precede the checksum and are used.
#[inline(always)]
fn count_used_words(rail_count: usize) -> usize {
    if rail_count <= MAX_COMPACT_RAIL_COUNT { COMPACT_WORD_COUNT } else { CHECKSUM_WORD }
}

impl CtsCodec {
    /// Returns the codec of the path whose random salt is `salt`.
    pub fn new(salt: u64) -> Self {
        let make_key = |index| salt ^ WORD_KEY_STEP.wrapping_mul(index as u64 + 1);
        Self { word_keys: array::from_fn(make_key) }
    }

    /// The multiplications are independent, so the CPU overlaps them. The last of `words` is 0.
    #[inline(always)]
    fn compute_checksum(&self, words: &[u64; CTS_WORDS], rail_count: usize) -> u64 {
        let get_keyed_word = |index: usize| u128::from(words[index] ^ self.word_keys[index]);
        let multiply_pair = |index| get_keyed_word(index) * get_keyed_word(index + 1);
        let mut checksum = multiply_pair(0).wrapping_add(multiply_pair(2));
        if rail_count > MAX_COMPACT_RAIL_COUNT {
            checksum = checksum.wrapping_add(multiply_pair(4)).wrapping_add(multiply_pair(6));
        }
        (checksum >> u64::BITS) as u64 ^ checksum as u64
    }

    /// Writes `cts` to `slot`, which is that of `fifo_position`.
    #[inline(always)]
    pub fn encode_cts(
        &self,
        fifo_position: u32,
        cts: &Cts,
        rail_count: usize,
        slot: &[impl AtomicWord; CTS_WORDS],
    ) {
        let join_rkeys = |rail: usize| join_halves(cts.rkeys[rail], cts.rkeys[rail + 1]);
        let words = [
            join_halves(
                cts.seq,
                cts.capacity_bytes | (u32::from(cts.ends_group) * ENDS_GROUP_FLAG),
            ),
            join_halves(fifo_position, cts.tag as u32),
            cts.address,
            join_rkeys(0),
            join_rkeys(2),
            join_rkeys(4),
            join_rkeys(6),
            0,
        ];
        for index in 0..count_used_words(rail_count) {
            slot[index].store(words[index], Ordering::Relaxed);
        }
        slot[CHECKSUM_WORD].store(self.compute_checksum(&words, rail_count), Ordering::Relaxed);
    }

    /// Returns the CTS at `fifo_position`, or `None` until all of it has been placed in `slot`.
    #[inline(always)]
    pub fn decode_cts(
        &self,
        fifo_position: u32,
        rail_count: usize,
        slot: &[impl AtomicWord; CTS_WORDS],
    ) -> Option<Cts> {
        let position_word = slot[POSITION_WORD].load(Ordering::Acquire);
        if position_word as u32 != fifo_position {
            return None;
        }
        let mut words = [0; CTS_WORDS];
        words[POSITION_WORD] = position_word;
        for index in (0..count_used_words(rail_count)).filter(|&index| index != POSITION_WORD) {
            words[index] = slot[index].load(Ordering::Acquire);
        }
        let is_valid = slot[CHECKSUM_WORD].load(Ordering::Acquire)
            == self.compute_checksum(&words, rail_count);
        is_valid.then(|| Cts {
            seq: words[0] as u32,
            capacity_bytes: get_high_half(words[0]) & !ENDS_GROUP_FLAG,
            ends_group: get_high_half(words[0]) & ENDS_GROUP_FLAG != 0,
            tag: get_high_half(words[POSITION_WORD]) as i32,
            address: words[2],
            rkeys: array::from_fn(|rail| {
                let word = words[FIRST_RKEY_WORD + rail / 2];
                if rail % 2 == 0 { word as u32 } else { get_high_half(word) }
            }),
        })
    }
}
