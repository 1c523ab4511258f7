//! Run-time selection of the instruction set.

use fearless_simd::prelude::*;
use fearless_simd::{Fallback, u8x32};

/// The number of elements or symbols that the format and the kernels process as a unit.
pub const GROUP_LENGTH: usize = 32;

/// The instruction sets that the tests run. A CPU with AVX-512 therefore uses AVX2.
#[derive(Clone, Copy, Debug)]
pub enum InstructionSet {
    #[cfg(target_arch = "x86_64")]
    Avx2(fearless_simd::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(fearless_simd::Neon),
    Scalar(Fallback),
}

impl Default for InstructionSet {
    fn default() -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(avx2) = fearless_simd::Level::new().as_avx2() {
            return Self::Avx2(avx2);
        }
        #[cfg(target_arch = "aarch64")]
        if let Some(neon) = fearless_simd::Level::new().as_neon() {
            return Self::Neon(neon);
        }
        Self::Scalar(Fallback::new())
    }
}

/// Compiles `$body` once for each instruction set, and runs the selected one with its token in
/// `$simd`. Only functions that are inlined into `$body` get the instruction set's features.
macro_rules! with_simd {
    ($instruction_set:expr, $simd:ident => $body:expr) => {
        match $instruction_set {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::InstructionSet::Avx2($simd) => $simd.vectorize(
                #[inline(always)]
                move || $body,
            ),
            #[cfg(target_arch = "aarch64")]
            $crate::simd::InstructionSet::Neon($simd) => $simd.vectorize(
                #[inline(always)]
                move || $body,
            ),
            $crate::simd::InstructionSet::Scalar($simd) => $simd.vectorize(
                #[inline(always)]
                move || $body,
            ),
        }
    };
}
pub(crate) use with_simd;

/// Loads the vector at `index` of `bytes`, counted in vectors.
#[inline(always)]
pub fn load_vector<S: Simd>(simd: S, bytes: &[u8], index: usize) -> u8x32<S> {
    u8x32::from_slice(simd, &bytes[index * GROUP_LENGTH..][..GROUP_LENGTH])
}

/// Stores `vector` at `index` of `bytes`, counted in vectors.
#[inline(always)]
pub fn store_vector<S: Simd>(vector: u8x32<S>, bytes: &mut [u8], index: usize) {
    vector.store_slice(&mut bytes[index * GROUP_LENGTH..][..GROUP_LENGTH]);
}
