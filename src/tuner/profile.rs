//! The profile file. `docs/tuner.md` states the format.

use std::fmt::{self, Display};
use std::fs::File;
use std::hash::Hasher;
use std::io::Read;
use std::ops::RangeInclusive;
use std::path::Path;
use std::str::FromStr;

use itertools::Itertools;

pub use super::columns::{COLUMNS, REQUIRED_COLUMN_COUNT};
use super::config::{CollConfig, Collective, normalize_name};
use super::error::{FieldError, HeaderError, ProfileError, RowError, SkippedRow};
use crate::compat::NcclVersion;
use crate::wire::peer_info::Digest;

/// Begins the comment that has [`Profile::nccl_version`].
pub const NCCL_VERSION_PREFIX: &str = "# nccl_version: ";
const MAX_FILE_BYTES: u64 = 1 << 20;
/// NCCL's `MAXCHANNELS`. NCCL stores the count in a signed byte.
const MAX_CHANNELS: usize = 64;
/// NCCL rounds a chunk size down to its protocol's granularity, and cannot run if the result is 0.
const CHUNK_BYTES_RANGE: RangeInclusive<usize> = 4096..=1 << 30;

/// One row of a profile. A condition that is `None` matches any value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProfileRow {
    /// The `collective` column.
    pub collective: Option<Collective>,
    /// The `min_bytes` and `max_bytes` columns.
    pub size_range: RangeInclusive<usize>,
    /// The `algorithm`, `protocol` and `channels` columns.
    pub config: CollConfig,
    /// The `nNodes` column.
    pub node_count: Option<usize>,
    /// The `nRanks` column.
    pub rank_count: Option<usize>,
    /// The `numPipeOps` column.
    pub pipe_op_count: Option<usize>,
    /// The `regBuff` column.
    pub is_registered: Option<bool>,
    /// The `chunk_bytes` column. `None` keeps NCCL's chunk size.
    pub chunk_bytes: Option<usize>,
}

/// A parsed profile.
#[derive(Debug, Default)]
pub struct Profile {
    /// The usable rows, in file order.
    pub rows: Vec<ProfileRow>,
    /// The line number and the cause of each row that is not applied.
    pub skipped_rows: Vec<SkippedRow>,
    /// The release that it was measured on, if it says. It is not part of the digest.
    pub nccl_version: Option<NcclVersion>,
}

impl Profile {
    /// Reads and parses a file in UTF-8, or in UTF-16 with a byte-order mark.
    pub fn read_file(path: &Path) -> Result<Self, ProfileError> {
        let mut bytes = Vec::new();
        let read_result =
            File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
        if read_result? as u64 > MAX_FILE_BYTES {
            return Err(ProfileError::TooLarge);
        }
        Self::parse(&encoding_rs::UTF_8.decode(&bytes).0)
    }

    /// Parses CSV text. An invalid row is skipped; that is an error only if no row is usable.
    pub fn parse(text: &str) -> Result<Self, ProfileError> {
        if text.trim().is_empty() {
            return Err(ProfileError::Empty);
        }
        let (mut profile, mut first_invalid_row) = (Self::default(), None);
        for (line, line_number) in text.replace("\r\n", "\n").split(['\n', '\r']).zip(1..) {
            if let Some(version_text) = line.strip_prefix(NCCL_VERSION_PREFIX) {
                profile.nccl_version = NcclVersion::parse(version_text);
            }
            let fields =
                split_fields(line).map_err(|cause| ProfileError::Csv { line_number, cause })?;
            if fields.is_empty()
                || is_header(&fields)
                    .map_err(|cause| ProfileError::Header { line_number, cause })?
            {
                continue;
            }
            match ProfileRow::parse(&fields) {
                Ok(row)
                    if row.is_registered.is_some()
                        && row.collective.is_some_and(Collective::has_root) =>
                {
                    profile
                        .skipped_rows
                        .push(SkippedRow { line_number, cause: RowError::RegBuffWithRoot });
                }
                Ok(row) => profile.rows.push(row),
                Err(cause) => {
                    let skipped_row = SkippedRow { line_number, cause };
                    first_invalid_row.get_or_insert_with(|| skipped_row.clone());
                    profile.skipped_rows.push(skipped_row);
                }
            }
        }
        match first_invalid_row {
            Some(skipped_row) if profile.rows.is_empty() => {
                Err(ProfileError::NoUsableRow(skipped_row))
            }
            _ => Ok(profile),
        }
    }

    /// Hashes the parsed rows, so formatting does not affect the result. Users store digests, so
    /// the result must not change between releases.
    pub fn compute_digest(&self) -> Digest {
        let mut hasher = fnv::FnvHasher::default();
        self.rows.iter().for_each(|row| hasher.write(format!("{row}\n").as_bytes()));
        Digest(hasher.finish())
    }
}

/// Each line is parsed separately, so that an unmatched quote cannot affect later rows.
fn split_fields(line: &str) -> csv::Result<Vec<String>> {
    let line = line.split('#').next().unwrap_or_default();
    let delimiter = [b';', b','].into_iter().find(|byte| line.as_bytes().contains(byte));
    let mut reader = csv::ReaderBuilder::new()
        .has_headers(false)
        .delimiter(delimiter.unwrap_or(b'\t'))
        .from_reader(line.as_bytes());
    let record = reader.records().next().transpose()?.unwrap_or_default();
    let mut fields =
        record.iter().map(|field| field.trim().trim_matches('"').to_owned()).collect_vec();
    while fields.pop_if(|field| field.is_empty()).is_some() {}
    Ok(fields)
}

/// Whether `fields` is a header. Columns are identified by position, so a header in another order
/// is an error.
fn is_header(fields: &[String]) -> Result<bool, HeaderError> {
    let find_column_index = |field: &String| match normalize_name(field).as_str() {
        "collectivetype" | "colltype" => Some(0),
        "nchannels" => Some(5),
        "nodes" => Some(6),
        "ranks" => Some(7),
        "pipeops" => Some(8),
        name => COLUMNS.iter().position(|column_name| normalize_name(column_name) == name),
    };
    if fields.iter().filter_map(find_column_index).count() < 2 {
        return Ok(false);
    }
    match fields.iter().enumerate().find(|(index, field)| find_column_index(field) != Some(*index))
    {
        None => Ok(true),
        Some((column_index, name)) => Err(HeaderError { column_index, name: name.clone() }),
    }
}

/// Returns `None` for -1, and for an optional column that is empty or absent.
fn parse_field<T>(
    fields: &[String],
    column_index: usize,
    parse_value: impl Fn(&str) -> Result<T, FieldError>,
) -> Result<Option<T>, RowError> {
    match fields.get(column_index).map_or("", String::as_str) {
        "-1" | "-1.0" => Ok(None),
        "" if column_index >= REQUIRED_COLUMN_COUNT => Ok(None),
        text => parse_value(text).map(Some).map_err(|cause| RowError::InvalidField {
            column: COLUMNS[column_index],
            text: text.into(),
            cause,
        }),
    }
}

fn parse_in_range(range: RangeInclusive<usize>) -> impl Fn(&str) -> Result<usize, FieldError> {
    // pandas writes 4.0 for 4. With more zeros, the point could be a thousands separator.
    move |text| match text.strip_suffix(".0").unwrap_or(text).parse() {
        Ok(value) if range.contains(&value) => Ok(value),
        Ok(value) if value < *range.start() => Err(FieldError::BelowMinimum(*range.start())),
        Ok(_) => Err(FieldError::AboveMaximum(*range.end())),
        Err(_) => Err(FieldError::NotInteger),
    }
}

impl ProfileRow {
    fn parse(fields: &[String]) -> Result<Self, RowError> {
        if !(REQUIRED_COLUMN_COUNT..=COLUMNS.len()).contains(&fields.len()) {
            return Err(RowError::FieldCount(fields.len()));
        }
        let parse_at_least = |min_value, column_index| {
            parse_field(fields, column_index, parse_in_range(min_value..=usize::MAX))
        };
        let row = Self {
            collective: parse_field(fields, 0, FromStr::from_str)?,
            size_range: parse_at_least(0, 1)?.unwrap_or(0)
                ..=parse_at_least(0, 2)?.unwrap_or(usize::MAX),
            config: CollConfig {
                algorithm: parse_field(fields, 3, FromStr::from_str)?,
                protocol: parse_field(fields, 4, FromStr::from_str)?,
                channel_count: parse_at_least(0, 5)?
                    .filter(|&channel_count| channel_count > 0)
                    .map(|channel_count| channel_count.min(MAX_CHANNELS) as u8),
            },
            node_count: parse_at_least(1, 6)?,
            rank_count: parse_at_least(1, 7)?,
            pipe_op_count: parse_at_least(0, 8)?,
            is_registered: parse_field(fields, 9, parse_in_range(0..=1))?.map(|flag| flag == 1),
            chunk_bytes: parse_field(fields, 10, parse_in_range(CHUNK_BYTES_RANGE))?,
        };
        if row.size_range.is_empty() {
            return Err(RowError::EmptyByteRange);
        }
        Ok(row)
    }
}

/// The canonical form of a row, from which the digest is computed.
impl Display for ProfileRow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn format_optional_value(value: Option<impl Display>) -> String {
            value.map_or("-1".into(), |value| value.to_string())
        }
        let mut fields = vec![
            format_optional_value(self.collective),
            self.size_range.start().to_string(),
            format_optional_value(
                Some(self.size_range.end()).filter(|&&max_bytes| max_bytes != usize::MAX),
            ),
            format_optional_value(self.config.algorithm),
            format_optional_value(self.config.protocol),
            format_optional_value(self.config.channel_count),
        ];
        let reg_buff = self.is_registered.map(usize::from);
        fields.extend(
            [self.node_count, self.rank_count, self.pipe_op_count, reg_buff, self.chunk_bytes]
                .map(format_optional_value),
        );
        while fields.len() > REQUIRED_COLUMN_COUNT && fields.pop_if(|field| field == "-1").is_some()
        {
        }
        f.write_str(&fields.join(","))
    }
}
