//! The values of `NCCL_RUSTNET_COMPRESSION`.

use super::ValueError;
use super::nccl_value::trim_quotes;
use super::parse::parse_boolean;

/// When a sender compresses TCP payloads. A receiver always decodes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CompressionMode {
    /// Each stream chooses by what it measures.
    Auto,
    /// Never.
    Off,
    /// Always, at the faster level.
    Fast,
    /// Always, at the denser level.
    Dense,
}

/// Parses a mode's name in any case, or a boolean, of which true forces the fast level.
pub fn parse_compression_mode(text: &str) -> Result<CompressionMode, ValueError> {
    match trim_quotes(text).to_ascii_lowercase().as_str() {
        "auto" => Ok(CompressionMode::Auto),
        "none" => Ok(CompressionMode::Off),
        "fast" => Ok(CompressionMode::Fast),
        "dense" => Ok(CompressionMode::Dense),
        _ => match parse_boolean(text) {
            Ok(true) => Ok(CompressionMode::Fast),
            Ok(false) => Ok(CompressionMode::Off),
            Err(_) => Err(ValueError::NotCompressionMode),
        },
    }
}
