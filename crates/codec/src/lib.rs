//! Lossless compression of blocks of tensor data. `docs/compression.md` specifies the format.
//!
//! The encoder applies up to three steps, each chosen from a sample of the step's input:
//!
//! 1. `flags` removes the flags of NCCL's LL and LL128 lines.
//! 2. `zeros` removes the elements that are zero.
//! 3. `elements` splits the remainder into byte planes, and `plane` codes the predictable ones.
//!
//! Blocks are independent, and every CPU produces the same bytes for a block.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod block;
mod buffer;
mod code;
mod elements;
mod error;
mod flags;
mod plane;
mod sample;
mod simd;
mod stage;
#[cfg(test)]
mod tests;
mod zeros;

pub use block::{Decoder, Encoder};
pub use buffer::MAX_BLOCK_BYTES;
pub use code::Level;
pub use error::DecodeError;
