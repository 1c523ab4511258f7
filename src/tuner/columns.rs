//! The columns of a profile.

/// The column names, in file order.
pub const COLUMNS: [&str; 11] = [
    "collective",
    "min_bytes",
    "max_bytes",
    "algorithm",
    "protocol",
    "channels",
    "nNodes",
    "nRanks",
    "numPipeOps",
    "regBuff",
    "chunk_bytes",
];
/// The number of leading [`COLUMNS`] that every row must have.
pub const REQUIRED_COLUMN_COUNT: usize = 8;
