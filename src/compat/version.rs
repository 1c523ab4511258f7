//! NCCL's release number.

use std::fmt;

use crate::sys::loader;

/// An NCCL release. Versions compare in release order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NcclVersion {
    /// The 2 of 2.28.9.
    pub major: u32,
    /// The 28 of 2.28.9.
    pub minor: u32,
    /// The 9 of 2.28.9.
    pub patch: u32,
}

impl NcclVersion {
    /// Returns the version `major.minor.patch`.
    pub const fn new(major: u32, minor: u32, patch: u32) -> Self {
        Self { major, minor, patch }
    }

    /// Decodes the output of `ncclGetVersion`: 22809 for 2.28.9, but 2804 for 2.8.4.
    pub const fn from_code(code: i32) -> Self {
        let code = code.unsigned_abs();
        let major_unit = if code < 10_000 { 1000 } else { 10_000 };
        Self::new(code / major_unit, code % major_unit / 100, code % 100)
    }

    /// Parses the output of `Display`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut numbers = text.trim().splitn(3, '.').map(|number| number.parse().ok());
        Some(Self::new(numbers.next()??, numbers.next()??, numbers.next()??))
    }

    /// Returns the version of the `libnccl.so.2` that this process has loaded, or `None` if NCCL is
    /// absent or linked statically.
    pub fn detect_version() -> Option<Self> {
        loader::get_nccl_version().map(Self::from_code)
    }
}

impl fmt::Display for NcclVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_code_formats_are_decoded() {
        assert_eq!(NcclVersion::from_code(22809).to_string(), "2.28.9");
        assert_eq!(NcclVersion::from_code(2804).to_string(), "2.8.4");
    }
}
