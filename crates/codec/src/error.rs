//! The decoder's error.

/// Why a block cannot be decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    /// The decoded length exceeds `MAX_BLOCK_BYTES`, or is not a whole number of the block's lines.
    #[error("a decoded length of {0} bytes is invalid for the compressed block")]
    InvalidLength(usize),
    /// The input ends inside a field.
    #[error("the compressed block is truncated")]
    Truncated,
    /// The input continues after the last field.
    #[error("the compressed block has {0} trailing bytes")]
    TrailingBytes(usize),
    /// The header of the block or of a plane has an undefined value.
    #[error("the compressed block has the undefined header byte {0:#04x}")]
    InvalidHeader(u8),
    /// A run of the zero map has an undefined kind, or ends after the last group.
    #[error("the compressed block has the invalid zero-map run {0:#04x}")]
    InvalidRun(u8),
    /// A stage's escape count differs from the number of escapes among its codes.
    #[error("the compressed block's escape count of {0} does not match its codes")]
    InvalidEscapeCount(usize),
}
