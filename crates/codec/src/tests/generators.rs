//! Seeded blocks. They exercise the format, and are no basis for measurements.

use fastrand::Rng;

use crate::MAX_BLOCK_BYTES;

#[derive(Clone, Copy, Debug)]
pub enum DataType {
    Bf16,
    Fp16,
    Fp32,
    WidenedBf16,
    Fp8,
}

impl DataType {
    pub const ALL: [Self; 5] = [Self::Bf16, Self::Fp16, Self::Fp32, Self::WidenedBf16, Self::Fp8];

    pub fn element_bytes(self) -> usize {
        match self {
            Self::Fp8 => 1,
            Self::Bf16 | Self::Fp16 => 2,
            Self::Fp32 | Self::WidenedBf16 => 4,
        }
    }

    /// Truncates `value`, and flushes it to zero if the type would make it denormal.
    fn convert_value(self, value: f32) -> u32 {
        let (sign, magnitude) = (value.to_bits() >> 31, value.abs().to_bits());
        match self {
            Self::Bf16 => value.to_bits() >> 16,
            Self::Fp16 => sign << 15 | (magnitude >> 13).saturating_sub((127 - 15) << 10),
            Self::Fp32 => value.to_bits(),
            Self::WidenedBf16 => value.to_bits() & 0xffff_0000,
            Self::Fp8 => sign << 7 | (magnitude >> 20).saturating_sub((127 - 12) << 3),
        }
    }
}

/// Returns approximately normal values. IEEE 754 makes them the same on every CPU.
pub fn generate_tensor(rng: &mut Rng, data_type: DataType, length_bytes: usize) -> Vec<u8> {
    let mut tensor = Vec::new();
    while tensor.len() < length_bytes {
        let value = ((0..4).map(|_| rng.i32(..) as f64).sum::<f64>() / 3e9) as f32;
        tensor.extend(&data_type.convert_value(value).to_le_bytes()[..data_type.element_bytes()]);
    }
    tensor.truncate(length_bytes);
    tensor
}

pub fn generate_random_bytes(rng: &mut Rng, length_bytes: usize) -> Vec<u8> {
    (0..length_bytes).map(|_| rng.u8(..)).collect()
}

/// Overwrites about `percent` of the runs of `pattern.len()` bytes with `pattern`.
pub fn scatter_pattern(rng: &mut Rng, tensor: &mut [u8], pattern: &[u8], percent: u8) {
    for run in tensor.chunks_exact_mut(pattern.len()) {
        if rng.u8(..100) < percent {
            run.copy_from_slice(pattern);
        }
    }
}

pub fn insert_flags(tensor: &[u8], data_bytes: usize, flag: &[u8]) -> Vec<u8> {
    tensor.chunks_exact(data_bytes).flat_map(|line| line.iter().chain(flag)).copied().collect()
}

/// Returns a block with a random type, length, zeros, outliers, protocol and misalignment.
pub fn generate_block(rng: &mut Rng, max_bytes: usize) -> Vec<u8> {
    let length_bytes = rng.u32(..=max_bytes as u32) as usize >> rng.u8(..5);
    let data_type = DataType::ALL[usize::from(rng.u8(..5))];
    let mut block = match rng.u8(..10) {
        0 => generate_random_bytes(rng, length_bytes),
        1 => generate_random_bytes(rng, 4).repeat(length_bytes / 4),
        // A geometric distribution needs the most stages.
        2 => (0..length_bytes).map(|_| 255 - rng.u32(..).leading_zeros() as u8).collect(),
        _ => generate_tensor(rng, data_type, length_bytes),
    };
    for _ in 0..rng.u8(..3) {
        let pattern = match rng.u8(..4) {
            0 => vec![0; data_type.element_bytes()],
            1 => vec![0; 2 * usize::from(rng.u16(1..600))],
            2 => vec![0xff; data_type.element_bytes()],
            _ => generate_random_bytes(rng, data_type.element_bytes()),
        };
        let percent = rng.u8(..=100) >> rng.u8(..4);
        scatter_pattern(rng, &mut block, &pattern, percent);
    }
    block = match rng.u8(..5) {
        0 => insert_flags(&block, 4, &rng.u32(..).to_le_bytes()),
        1 => insert_flags(&block, 120, &rng.u64(..).to_le_bytes()),
        _ => block,
    };
    block.truncate(MAX_BLOCK_BYTES);
    match rng.u8(..10) {
        0 if !block.is_empty() => drop(block.remove(0)),
        1 if !block.is_empty() => {
            let index = rng.u32(..block.len() as u32) as usize;
            block[index] ^= 1;
        }
        _ => {}
    }
    block
}
