//! Why a profile, one of its rows or one of its fields is rejected.

use std::io;

use thiserror::Error;

use super::columns::{COLUMNS, REQUIRED_COLUMN_COUNT};
use crate::wire::peer_info::Digest;

/// Why the profile that the environment names cannot be used.
#[derive(Debug, Error)]
pub(super) enum ProfileLoadError {
    #[error("NCCL_RUSTNET_PROFILE_DIGEST is set, but NCCL_TUNER_CONFIG_FILE is not")]
    DigestWithoutFile,
    #[error("NCCL_TUNER_CONFIG_FILE={path}: {cause}")]
    Invalid { path: String, cause: ProfileError },
    #[error(
        "NCCL_TUNER_CONFIG_FILE={path}: its digest is {actual_digest}, but \
         NCCL_RUSTNET_PROFILE_DIGEST is {expected_digest}"
    )]
    DigestMismatch { path: String, actual_digest: Digest, expected_digest: String },
}

/// Why a whole profile is rejected.
#[derive(Debug, Error)]
pub enum ProfileError {
    /// The file could not be read.
    #[error(transparent)]
    Read(#[from] io::Error),
    /// The file exceeds the size limit.
    #[error("the file is larger than 1 MiB")]
    TooLarge,
    /// The file contains only whitespace.
    #[error("the file is empty")]
    Empty,
    /// A line is not valid CSV.
    #[error("line {line_number}: {cause}")]
    Csv {
        /// Starts at 1.
        line_number: usize,
        /// The CSV reader's error.
        cause: csv::Error,
    },
    /// A header names the columns in another order.
    #[error("line {line_number}: {cause}")]
    Header {
        /// Starts at 1.
        line_number: usize,
        /// The first column that differs.
        cause: HeaderError,
    },
    /// No row parsed. Holds the first that did not.
    #[error("the file has no usable row ({0})")]
    NoUsableRow(SkippedRow),
}

/// The header has `name` at `column_index`, where another column is expected.
#[derive(Debug, Error)]
#[error(
    "column {} of the header is {}, but the columns must be {}",
    .column_index + 1, quote_text(.name), COLUMNS.join(",")
)]
pub struct HeaderError {
    /// Starts at 0.
    pub column_index: usize,
    /// The text of the header field.
    pub name: String,
}

/// A row that is not applied.
#[derive(Clone, Debug, Error)]
#[error("line {line_number}: {cause}{}", .cause.get_remedy().map_or(String::new(), |remedy| format!(". {remedy}")))]
pub struct SkippedRow {
    /// Starts at 1.
    pub line_number: usize,
    /// Why the row is skipped.
    pub cause: RowError,
}

/// Why a row is skipped.
#[derive(Clone, Debug, Error)]
pub enum RowError {
    /// The row has this many fields, which is too few or too many.
    #[error("a row has {REQUIRED_COLUMN_COUNT} to {max} fields, not {0}", max = COLUMNS.len())]
    FieldCount(usize),
    /// A field does not parse.
    #[error("{column} is {}, which is {cause}", quote_text(.text))]
    InvalidField {
        /// The name of the field's column.
        column: &'static str,
        /// The field's text.
        text: String,
        /// Why it does not parse.
        cause: FieldError,
    },
    /// The row covers no message size.
    #[error("min_bytes is more than max_bytes")]
    EmptyByteRange,
    /// The row sets `regBuff` for a collective that has a root rank.
    #[error(
        "it depends on regBuff, which for broadcast and reduce can differ between the root and the \
         other ranks"
    )]
    RegBuffWithRoot,
}

impl RowError {
    /// What to change in the row, where the message does not imply it.
    pub fn get_remedy(&self) -> Option<&'static str> {
        matches!(self, Self::RegBuffWithRoot).then_some("Set regBuff to -1")
    }
}

/// Why a field does not parse. The message completes "COLUMN is VALUE, which is ...".
#[derive(Clone, Copy, Debug, PartialEq, Eq, Error)]
pub enum FieldError {
    /// The text is not the name of a collective, algorithm or protocol.
    #[error("not one of {}", .expected_names.join(", "))]
    UnknownName {
        /// The valid names.
        expected_names: &'static [&'static str],
    },
    /// The value is below this minimum.
    #[error("less than {0}")]
    BelowMinimum(usize),
    /// The value is above this maximum.
    #[error("more than {0}")]
    AboveMaximum(usize),
    /// The text is not a non-negative integer.
    #[error("neither -1 nor a whole number in plain digits")]
    NotInteger,
}

fn quote_text(text: &str) -> String {
    format!("{:?}", text.chars().take(40).collect::<String>())
}
