//! Parsers for NCCL's own variables. No value is rejected, because NCCL rejects none.
//!
//! NCCL reads an integer with `strtoll` and ignores what follows it. A value with no digits is 0 up
//! to 2.31, and the default from 2.32. From 2.32.6 some IB variables also accept `AUTO`, `TRUE` and
//! `FALSE`, and take the default when out of range. These parsers keep the numeric prefix, which a
//! job on an older NCCL may depend on, and otherwise follow the newest release.

use std::fmt::Display;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;

use super::{AddressFamily, GdrLevel, ValueError};

/// Why a value does not mean what it appears to, and what is used instead.
#[derive(Debug, PartialEq)]
pub struct InvalidValue<T> {
    /// Why the value is invalid.
    pub reason: ValueError,
    /// The value to use, and its text for the warning. `None` selects the default.
    pub substitute: Option<(T, String)>,
}

type ParseResult<T> = Result<T, InvalidValue<T>>;

impl<T> From<ValueError> for InvalidValue<T> {
    fn from(reason: ValueError) -> Self {
        Self { reason, substitute: None }
    }
}

fn ignore_value<T>(reason: ValueError) -> ParseResult<T> {
    Err(reason.into())
}

fn substitute_value<T>(reason: ValueError, value: T, label: impl Display) -> ParseResult<T> {
    Err(InvalidValue { reason, substitute: Some((value, label.to_string())) })
}

/// Applies `convert_parsed` to the parsed value, or to its substitute.
fn convert_value<T, U>(
    parse_result: ParseResult<T>,
    convert_parsed: impl Fn(T) -> ParseResult<U>,
) -> ParseResult<U> {
    match parse_result {
        Ok(value) => convert_parsed(value),
        Err(InvalidValue { reason, substitute: None }) => Err(reason.into()),
        Err(InvalidValue { reason, substitute: Some((value, label)) }) => {
            substitute_value(reason, convert_parsed(value)?, label)
        }
    }
}

/// Removes the quotes and whitespace, such as carriage returns, that env files and YAML leave
/// around a value.
pub fn trim_quotes(text: &str) -> &str {
    text.trim().trim_matches(['"', '\'']).trim()
}

/// `strtoll`: the leading integer and the text after it, or `None` with no digits or on overflow.
/// A `radix` of 0 reads `0x` as hexadecimal and a leading zero as octal.
pub fn split_integer(text: &str, radix: u32) -> Option<(i64, &str)> {
    let signed_text = text.trim_start_matches([' ', '\t', '\n', '\x0b', '\x0c', '\r']);
    let unsigned_text = signed_text.strip_prefix(['-', '+']).unwrap_or(signed_text);
    let (digits, radix) = match (radix, unsigned_text.as_bytes()) {
        (0, [b'0', b'x' | b'X', digit, ..]) if digit.is_ascii_hexdigit() => {
            (&unsigned_text[2..], 16)
        }
        (0, [b'0', ..]) => (unsigned_text, 8),
        (0, _) => (unsigned_text, 10),
        _ => (unsigned_text, radix),
    };
    let digit_count = digits.chars().take_while(|digit| digit.is_digit(radix)).count();
    let (digits, suffix) = digits.split_at(digit_count);
    let magnitude = i128::from_str_radix(digits, radix).ok()?;
    let value = if signed_text.starts_with('-') { -magnitude } else { magnitude };
    Some((value.try_into().ok()?, suffix))
}

/// For a variable that NCCL applies itself, where quotes are part of the value.
fn parse_verbatim_integer(text: &str) -> ParseResult<i64> {
    match split_integer(text, 0) {
        Some((value, suffix)) if suffix.trim().is_empty() => Ok(value),
        Some((value, _)) => substitute_value(ValueError::NotInteger, value, value),
        None => ignore_value(ValueError::NotInteger),
    }
}

fn parse_integer(text: &str) -> ParseResult<i64> {
    parse_verbatim_integer(trim_quotes(text))
}

/// Parses an integer, of which any but 0 is true.
pub fn parse_int_flag(text: &str) -> ParseResult<bool> {
    convert_value(parse_integer(text), |value| Ok(value != 0))
}

/// As [`parse_int_flag`], with quotes as part of the value.
pub fn parse_verbatim_flag(text: &str) -> ParseResult<bool> {
    convert_value(parse_verbatim_integer(text), |value| Ok(value != 0))
}

/// A verbatim flag that is off wherever some NCCL release reads it as 0.
pub fn parse_verbatim_flag_or_off(text: &str) -> ParseResult<bool> {
    match parse_verbatim_flag(text) {
        Err(InvalidValue { reason, substitute: None }) => substitute_value(reason, false, 0),
        parse_result => parse_result,
    }
}

/// Parses `T`, `TRUE`, `F` or `FALSE` in any case, or an integer.
pub fn parse_bool(text: &str) -> ParseResult<bool> {
    match trim_quotes(text).to_ascii_uppercase().as_str() {
        "T" | "TRUE" => Ok(true),
        "F" | "FALSE" => Ok(false),
        _ => parse_int_flag(text),
    }
}

/// A flag for which only -2 is automatic.
pub fn parse_optional_flag(text: &str) -> ParseResult<Option<bool>> {
    convert_value(parse_integer(text), |value| Ok((value != -2).then_some(value != 0)))
}

fn check_range<T: TryFrom<i64>>(value: i64, range: &RangeInclusive<i64>) -> ParseResult<T> {
    let converted_value = T::try_from(value).ok().filter(|_| range.contains(&value));
    converted_value.ok_or_else(|| ValueError::OutOfRange(range.clone()).into())
}

/// A value outside `range` selects the default.
pub fn parse_in_range<T: TryFrom<i64>>(
    range: RangeInclusive<i64>,
) -> impl Fn(&str) -> ParseResult<T> {
    move |text| convert_value(parse_integer(text), |value| check_range(value, &range))
}

fn clamp_value<T: TryFrom<i64>>(value: i64, range: &RangeInclusive<i64>) -> ParseResult<T> {
    let clamped_value = value.clamp(*range.start(), *range.end());
    let converted_value = check_range(clamped_value, range)?;
    if clamped_value == value {
        Ok(converted_value)
    } else {
        substitute_value(ValueError::OutOfRange(range.clone()), converted_value, clamped_value)
    }
}

/// A value outside `range` counts as the nearest bound.
pub fn parse_clamped<T: TryFrom<i64>>(
    range: RangeInclusive<i64>,
) -> impl Fn(&str) -> ParseResult<T> {
    move |text| convert_value(parse_integer(text), |value| clamp_value(value, &range))
}

/// A value above `max_value` counts as `max_value`, and a negative one selects the default.
pub fn parse_at_most<T: TryFrom<i64>>(max_value: i64) -> impl Fn(&str) -> ParseResult<T> {
    move |text| {
        let apply_range = if split_integer(trim_quotes(text), 0).is_some_and(|(value, _)| value < 0)
        {
            check_range
        } else {
            clamp_value
        };
        convert_value(parse_integer(text), |value| apply_range(value, &(0..=max_value)))
    }
}

/// Extends `parse_value` with -1, -2 and `AUTO`, which mean automatic in NCCL.
pub fn parse_value_or_auto<T>(
    parse_value: impl Fn(&str) -> ParseResult<T>,
) -> impl Fn(&str) -> ParseResult<Option<T>> {
    move |text| match parse_integer(text) {
        Ok(-2 | -1) => Ok(None),
        _ if trim_quotes(text).eq_ignore_ascii_case("auto") => Ok(None),
        _ => convert_value(parse_value(text), |value| Ok(Some(value))),
    }
}

/// NCCL turns relaxed ordering on for 1 and 2 only.
pub fn parse_relaxed_ordering(text: &str) -> ParseResult<u8> {
    convert_value(parse_integer(text), |mode| match mode {
        0..=2 => Ok(mode as u8),
        _ => substitute_value(ValueError::OutOfRange(0..=2), 0, 0),
    })
}

/// NCCL leaves the kernel's buffer size unless the value is positive.
pub fn parse_socket_buffer_bytes(text: &str) -> ParseResult<Option<usize>> {
    convert_value(parse_integer(text), |value| {
        Ok((value > 0).then(|| value.min(i32::MAX.into()) as usize))
    })
}

/// A size or count that NCCL applies itself. Zero and negative values count as unset.
pub fn parse_verbatim_positive(text: &str) -> ParseResult<Option<i64>> {
    convert_value(parse_verbatim_integer(text), |value| Ok((value > 0).then_some(value)))
}

/// Accepts any text unchanged.
pub fn parse_verbatim_text(text: &str) -> ParseResult<Option<String>> {
    Ok(Some(text.into()))
}

/// Parses exactly `AF_INET` or `AF_INET6`.
pub fn parse_verbatim_family(text: &str) -> ParseResult<Option<AddressFamily>> {
    match text {
        "AF_INET" => Ok(Some(AddressFamily::V4)),
        "AF_INET6" => Ok(Some(AddressFamily::V6)),
        _ => ignore_value(ValueError::NotAddressFamily),
    }
}

/// As [`parse_verbatim_family`], ignoring case and quotes.
pub fn parse_family(text: &str) -> ParseResult<Option<AddressFamily>> {
    parse_verbatim_family(&trim_quotes(text).to_ascii_uppercase())
}

/// NCCL stops reading after the prefix length, so only the first subnet of a list counts.
pub fn parse_subnet(text: &str) -> ParseResult<Option<IpNet>> {
    let split_subnet = || {
        let (address, prefix_text) = trim_quotes(text).split_once('/')?;
        let (prefix_len, suffix) = split_integer(prefix_text, 10)?;
        let address = address.parse::<IpAddr>().ok()?;
        Some((IpNet::new(address, prefix_len.try_into().ok()?).ok()?, suffix))
    };
    match split_subnet() {
        Some((subnet, "")) => Ok(Some(subnet)),
        Some((subnet, _)) => substitute_value(ValueError::TextAfterSubnet, Some(subnet), subnet),
        None => ignore_value(ValueError::NotSubnet),
    }
}

/// NCCL matches a level's name exactly, and reads a number only if the value starts with a digit.
pub fn parse_gdr_level(text: &str) -> ParseResult<Option<GdrLevel>> {
    let parse_level = |level: &str| match GdrLevel::parse(level) {
        Some(level) => Ok(Some(level)),
        None => ignore_value(ValueError::NotGdrLevel),
    };
    if text.starts_with(|first_char: char| first_char.is_ascii_digit()) {
        convert_value(parse_verbatim_integer(text), |level_code| {
            parse_level(&level_code.to_string())
        })
    } else {
        parse_level(text)
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::CString;

    use super::*;

    #[test]
    #[allow(unsafe_code, reason = "the C library is the reference")]
    fn split_integer_matches_strtoll() {
        let alphabet =
            ["", "0", "1", "9", "x", "F", "-", "+", " ", "\"", "é", "9223372036854775807"];
        let texts = itertools::iproduct!(alphabet, alphabet, alphabet, alphabet, [0, 10]);
        for (first_part, second_part, third_part, fourth_part, radix) in texts {
            let text = [first_part, second_part, third_part, fourth_part].concat();
            let (c_text, mut end_pointer) = (CString::new(&*text).unwrap(), std::ptr::null_mut());
            // SAFETY: errno is thread-local, and `end_pointer` points into the NUL-terminated
            // `c_text`.
            let (value, errno, parsed_len) = unsafe {
                *libc::__errno_location() = 0;
                let value = libc::strtoll(c_text.as_ptr(), &raw mut end_pointer, radix);
                (
                    value,
                    *libc::__errno_location(),
                    end_pointer.offset_from_unsigned(c_text.as_ptr()),
                )
            };
            let expected = (errno == 0 && parsed_len > 0).then(|| (value, &text[parsed_len..]));
            assert_eq!(split_integer(&text, radix as u32), expected, "{text:?}, radix {radix}");
        }
    }

    /// If NCCL reads 0, it marks no receive as polled, and placing one out of order corrupts it.
    #[test]
    fn optional_completion_is_off_if_any_release_reads_zero() {
        for text in ["\"1\"", "true", "0k", " "] {
            let substitute = parse_verbatim_flag_or_off(text).unwrap_err().substitute;
            assert_eq!(substitute, Some((false, "0".into())), "{text:?}");
        }
        assert_eq!(parse_verbatim_flag_or_off("1\r"), Ok(true));
    }
}
