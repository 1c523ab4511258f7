//! Strict parsers, for `NCCL_RUSTNET_*` values.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::ValueError;
use super::nccl_value::{split_integer, trim_quotes};

type ParseResult<T> = Result<T, ValueError>;

/// Parses an integer in C syntax, as NCCL does: `0x` means hexadecimal, and a leading zero octal.
pub fn parse_integer(text: &str) -> ParseResult<i64> {
    match split_integer(trim_quotes(text), 0) {
        Some((value, "")) => Ok(value),
        _ => Err(ValueError::NotInteger),
    }
}

/// Parses `true`, `yes`, `on`, `false`, `no` or `off` in any case, or an integer.
pub fn parse_boolean(text: &str) -> ParseResult<bool> {
    match trim_quotes(text).to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" => Ok(true),
        "false" | "no" | "off" => Ok(false),
        _ => parse_integer(text).map(|value| value != 0).map_err(|_| ValueError::NotBoolean),
    }
}

/// Returns a parser for a number of seconds in `range`.
pub fn parse_seconds(range: RangeInclusive<i64>) -> impl Fn(&str) -> ParseResult<Duration> {
    move |text| match parse_integer(text).map_err(|_| ValueError::NotSeconds)? {
        duration_seconds if range.contains(&duration_seconds) => {
            Ok(Duration::from_secs(duration_seconds as u64))
        }
        _ => Err(ValueError::SecondsOutOfRange(range.clone())),
    }
}

/// Extends `parse_value` with -1 and -2, which mean unset in NCCL.
pub fn parse_value_or_unset<T>(
    parse_value: impl Fn(&str) -> ParseResult<T>,
) -> impl Fn(&str) -> ParseResult<Option<T>> {
    move |text| match parse_integer(text) {
        Ok(-2 | -1) => Ok(None),
        _ => parse_value(text).map(Some),
    }
}

/// Accepts any text, and trims its quotes.
pub fn parse_text(text: &str) -> ParseResult<Option<String>> {
    Ok(Some(trim_quotes(text).into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_parse_with_c_syntax() {
        for (text, value) in [("0", 0), ("0x1F", 31), ("010", 8), ("-1", -1), (" \"22\"\r", 22)] {
            assert_eq!(parse_integer(text), Ok(value), "{text:?}");
        }
        for text in ["", "abc", "1.5", "4k", "--1", "09", "99999999999999999999"] {
            assert!(parse_integer(text).is_err(), "{text:?}");
        }
    }
}
