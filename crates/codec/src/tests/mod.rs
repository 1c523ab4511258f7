//! Compares the vector code, the scalar code and an independent reference decoder.

mod generators;
mod reference;

use fastrand::Rng;
use fearless_simd::Fallback;

use crate::simd::InstructionSet;
use crate::{DecodeError, Decoder, Encoder, Level, MAX_BLOCK_BYTES};
use generators::{
    DataType, generate_block, generate_random_bytes, generate_tensor, insert_flags, scatter_pattern,
};

const LEVELS: [Level; 2] = [Level::Fast, Level::Dense];

/// An encoder and a decoder for the CPU's instruction set, and for the scalar one.
struct Codecs {
    encoders: [Encoder; 2],
    decoders: [Decoder; 2],
}

impl Codecs {
    fn new() -> Self {
        let mut codecs = Self { encoders: Default::default(), decoders: Default::default() };
        codecs.encoders[1].instruction_set = InstructionSet::Scalar(Fallback::new());
        codecs.decoders[1].instruction_set = InstructionSet::Scalar(Fallback::new());
        codecs
    }

    /// Asserts that all the decoders agree, and returns their output.
    fn decode_block(&mut self, encoded_block: &[u8], decoded_bytes: usize) -> Option<Vec<u8>> {
        let expected_block = reference::decode_block(encoded_block, decoded_bytes);
        for decoder in &mut self.decoders {
            let mut output = vec![0xa5; decoded_bytes];
            let status = decoder.decode_block(encoded_block, &mut output);
            assert!(
                status.ok().map(|()| output) == expected_block,
                "{:?} returned {status:?} for {decoded_bytes} bytes, and differs from the reference",
                decoder.instruction_set
            );
        }
        expected_block
    }

    /// Asserts that the encoders agree and that their output decodes to `block`, and returns it.
    fn check_round_trip(&mut self, block: &[u8], level: Level) -> Option<Vec<u8>> {
        let [encoded_block, scalar_block] = self.encoders.each_mut().map(|encoder| {
            let mut output = vec![0x5a; block.len()];
            let encoded_bytes = encoder.encode_block(block, level, &mut output)?;
            output.truncate(encoded_bytes);
            Some(output)
        });
        assert!(encoded_block == scalar_block, "the encoders differ for {} bytes", block.len());
        let encoded_block = encoded_block?;
        assert!(
            encoded_block.len() * 32 < block.len() * 31,
            "{} of {}",
            encoded_block.len(),
            block.len()
        );
        assert!(self.decode_block(&encoded_block, block.len()).as_deref() == Some(block));
        Some(encoded_block)
    }

    #[track_caller]
    fn assert_ratios(&mut self, block: &[u8], max_ratios: [f64; 2]) {
        for (level, max_ratio) in LEVELS.into_iter().zip(max_ratios) {
            let encoded_block = self.check_round_trip(block, level);
            let ratio = encoded_block
                .map_or(1.0, |encoded_block| encoded_block.len() as f64 / block.len() as f64);
            assert!(ratio <= max_ratio, "{level:?} has the ratio {ratio}, above {max_ratio}");
        }
    }
}

/// The digest also shows that hosts of different architectures produce the same bytes. If only the
/// encoder's choices change, update it. If the format changes, raise `WIRE_VERSION` too.
#[test]
fn generated_blocks_round_trip_with_the_same_bytes_on_every_cpu() {
    let (mut codecs, mut rng) = (Codecs::new(), Rng::with_seed(1));
    let mut digest = 0u64;
    let mut headers = std::collections::BTreeSet::new();
    for case_index in 0..3000 {
        let max_bytes = if case_index % 20 == 0 { 2 * MAX_BLOCK_BYTES } else { 8192 };
        let block = generate_block(&mut rng, max_bytes);
        for encoded_block in
            LEVELS.into_iter().filter_map(|level| codecs.check_round_trip(&block, level))
        {
            headers.insert(encoded_block[0]);
            digest = encoded_block
                .iter()
                .fold(digest, |hash, &byte| hash.wrapping_mul(1_000_003).wrapping_add(byte.into()));
        }
    }
    assert_eq!(headers.len(), 3 * 3 * 4 - 1, "not every combination of steps occurred");
    assert_eq!(digest, 12247667371116675395);
}

#[test]
fn every_short_length_and_alignment_round_trips() {
    let (mut codecs, mut rng) = (Codecs::new(), Rng::with_seed(2));
    for data_type in DataType::ALL {
        let tensor = generate_tensor(&mut rng, data_type, 1200);
        let encoded_count = (0..1100)
            .filter_map(|length| {
                codecs.check_round_trip(&tensor[length % 8..][..length], Level::Dense)
            })
            .count();
        assert!(encoded_count > 100, "{data_type:?} was encoded {encoded_count} times");
    }
}

#[test]
fn every_16_bit_pattern_round_trips_among_normal_values() {
    let (mut codecs, mut rng) = (Codecs::new(), Rng::with_seed(3));
    for data_type in DataType::ALL {
        let mut block = generate_tensor(&mut rng, data_type, MAX_BLOCK_BYTES);
        for first_pattern in (0..=u16::MAX).step_by(2048) {
            for (chunk, pattern) in block.chunks_mut(64).zip(first_pattern..=u16::MAX) {
                chunk[2..4].copy_from_slice(&pattern.to_le_bytes());
            }
            assert!(codecs.check_round_trip(&block, Level::Dense).is_some(), "{data_type:?}");
        }
    }
}

#[test]
fn each_data_type_is_inferred_in_each_protocol() {
    let (mut codecs, mut rng) = (Codecs::new(), Rng::with_seed(4));
    let max_ratios = [[0.76, 0.67], [0.94, 0.86], [0.88, 0.84], [0.38, 0.34], [0.91, 0.86]];
    for (data_type, max_ratios) in DataType::ALL.into_iter().zip(max_ratios) {
        let tensor = generate_tensor(&mut rng, data_type, MAX_BLOCK_BYTES / 2);
        codecs.assert_ratios(&tensor, max_ratios);
        let ll_lines = insert_flags(&tensor, 4, &7u32.to_le_bytes());
        codecs.assert_ratios(&ll_lines, max_ratios.map(|ratio| ratio / 2.0));
        let ll128_lines = insert_flags(&tensor, 120, &7u64.to_le_bytes());
        codecs.assert_ratios(&ll128_lines, max_ratios.map(|ratio| ratio * 120.0 / 128.0));
    }
}

#[test]
fn small_blocks_have_small_headers() {
    let tensor = generate_tensor(&mut Rng::with_seed(5), DataType::Bf16, 1024);
    Codecs::new().assert_ratios(&tensor, [0.77, 0.71]);
    Codecs::new().assert_ratios(&insert_flags(&tensor[..512], 4, &[1, 0, 0, 0]), [0.40, 0.38]);
}

#[test]
fn one_different_flag_in_any_line_is_preserved() {
    let (mut codecs, mut rng) = (Codecs::new(), Rng::with_seed(6));
    for (data_bytes, flag) in [(4, &[9, 0, 0, 0][..]), (120, &[9, 0, 0, 0, 0, 0, 0, 0])] {
        let tensor = generate_tensor(&mut rng, DataType::Bf16, 37 * data_bytes);
        let lines = insert_flags(&tensor, data_bytes, flag);
        assert_ne!(codecs.check_round_trip(&lines, Level::Fast).unwrap()[0] & 3, 0);
        for offset in
            (0..lines.len()).filter(|offset| offset % (data_bytes + flag.len()) >= data_bytes)
        {
            let mut block = lines.clone();
            block[offset] ^= 0x40;
            let encoded_block = codecs.check_round_trip(&block, Level::Fast);
            assert_eq!(
                encoded_block.map_or(0, |encoded_block| encoded_block[0] & 3),
                0,
                "offset {offset}"
            );
        }
    }
}

#[test]
fn zero_rows_compress_to_almost_no_bytes() {
    let (mut codecs, mut rng) = (Codecs::new(), Rng::with_seed(7));
    codecs.assert_ratios(&vec![0; MAX_BLOCK_BYTES], [0.0003; 2]);
    for zero_percent in [5, 50, 95] {
        let mut block = generate_tensor(&mut rng, DataType::Bf16, MAX_BLOCK_BYTES);
        scatter_pattern(&mut rng, &mut block, &[0; 1152], zero_percent);
        let nonzero_fraction =
            block.chunks(2).filter(|element| element != &[0, 0]).count() as f64 / 65536.0;
        codecs.assert_ratios(&block, [0.76, 0.675].map(|ratio| ratio * nonzero_fraction + 0.002));
    }
}

#[test]
fn scattered_zeros_of_either_sign_do_not_raise_the_ratio() {
    let (mut codecs, mut rng) = (Codecs::new(), Rng::with_seed(8));
    for (data_type, zero_pattern, percent, max_ratios) in [
        (DataType::Bf16, &[0, 0][..], 2, [0.76, 0.68]),
        (DataType::Bf16, &[0, 0], 10, [0.76, 0.69]),
        (DataType::Bf16, &[0, 0], 50, [0.45, 0.40]),
        (DataType::Bf16, &[0, 0], 90, [0.15, 0.14]),
        (DataType::Bf16, &[0, 0x80], 10, [0.76, 0.69]),
        (DataType::Bf16, &[0, 0x80], 50, [0.76, 0.68]),
        (DataType::Fp32, &[0; 4], 50, [0.48, 0.46]),
    ] {
        let mut block = generate_tensor(&mut rng, data_type, MAX_BLOCK_BYTES);
        scatter_pattern(&mut rng, &mut block, zero_pattern, percent);
        codecs.assert_ratios(&block, max_ratios);
    }
}

#[test]
fn constant_tensors_compress_to_almost_no_bytes() {
    for element in [&[0x80, 0x3f][..], &1.5f32.to_le_bytes(), &[0xff]] {
        Codecs::new().assert_ratios(&element.repeat(16384), [0.002; 2]);
    }
}

#[test]
fn random_bytes_are_rejected_before_anything_is_written() {
    let (mut encoder, mut rng) = (Encoder::new(), Rng::with_seed(9));
    let random_bytes = generate_random_bytes(&mut rng, 2 * MAX_BLOCK_BYTES);
    let mut output = vec![0; MAX_BLOCK_BYTES];
    for _ in 0..1000 {
        let block = &random_bytes[rng.usize(..MAX_BLOCK_BYTES)..][..MAX_BLOCK_BYTES >> rng.u8(..8)];
        assert_eq!(encoder.encode_block(block, Level::Dense, &mut output), None);
    }
    assert!(output.iter().all(|&byte| byte == 0));
}

#[test]
fn lengths_out_of_range_are_rejected() {
    let mut oversized_block = vec![0; MAX_BLOCK_BYTES + 1];
    assert_eq!(Encoder::new().encode_block(&oversized_block, Level::Fast, &mut [0; 4096]), None);
    assert_eq!(Encoder::new().encode_block(&oversized_block[1..], Level::Fast, &mut [0; 4]), None);
    assert_eq!(
        Decoder::new().decode_block(&[0], &mut oversized_block),
        Err(DecodeError::InvalidLength(MAX_BLOCK_BYTES + 1))
    );
}

#[test]
fn each_malformed_field_has_its_error() {
    let coded_plane = [&[0x10, 1, 0][..], &[0; 8]].concat();
    for (encoded_block, decoded_bytes, expected_error) in [
        (vec![], 0, DecodeError::Truncated),
        (vec![0, 1, 2], 1, DecodeError::TrailingBytes(1)),
        (vec![0x03], 0, DecodeError::InvalidHeader(0x03)),
        (vec![0x10, 9], 32, DecodeError::InvalidHeader(9)),
        (vec![0x01, 1, 0, 0, 0], 12, DecodeError::InvalidLength(12)),
        (vec![0x04, 0xc0], 64, DecodeError::InvalidRun(0xc0)),
        (vec![0x04, 0x01], 64, DecodeError::InvalidRun(0x01)),
        ([&coded_plane[..], &[33 << 2, 0, 0]].concat(), 32, DecodeError::InvalidEscapeCount(33)),
        (
            [&coded_plane[..], &[0, 0, 0, 1, 0, 0, 0]].concat(),
            32,
            DecodeError::InvalidEscapeCount(0),
        ),
    ] {
        let status = Decoder::new().decode_block(&encoded_block, &mut vec![0; decoded_bytes]);
        assert_eq!(status, Err(expected_error), "{encoded_block:02x?}");
    }
}

/// The decoders are reused, so agreement with the reference also shows that no byte of an earlier
/// block reaches the output.
#[test]
fn mutated_blocks_fail_or_decode_as_the_reference_does() {
    let (mut codecs, mut rng) = (Codecs::new(), Rng::with_seed(10));
    let mut rejected_count = 0;
    for case_index in 0..1000 {
        let max_bytes = if case_index % 100 == 0 { 4 * MAX_BLOCK_BYTES } else { 4096 };
        let block = generate_block(&mut rng, max_bytes);
        let Some(encoded_block) = codecs.check_round_trip(&block, LEVELS[case_index % 2]) else {
            continue;
        };
        assert_eq!(
            codecs.decode_block(&encoded_block[..rng.usize(..encoded_block.len())], block.len()),
            None
        );
        for _ in 0..20 {
            let (mut mutated_block, mut decoded_bytes) = (encoded_block.clone(), block.len());
            let offset = rng.usize(..mutated_block.len()) >> (rng.u8(..2) * rng.u8(..10));
            match rng.u8(..5) {
                0 => mutated_block[offset] = rng.u8(..),
                1 => mutated_block[offset] ^= 1 << rng.u8(..8),
                2 => mutated_block[offset..].fill(0xff),
                3 => mutated_block.insert(offset, rng.u8(..)),
                _ => decoded_bytes = rng.usize(..=2 * decoded_bytes),
            }
            rejected_count +=
                usize::from(codecs.decode_block(&mutated_block, decoded_bytes).is_none());
        }
    }
    assert!(rejected_count > 5000, "only {rejected_count} mutations were rejected");
}
