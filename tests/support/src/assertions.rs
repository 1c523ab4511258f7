//! Assertions on text.

use std::fmt::Display;

/// Asserts that `text` contains each of `expected_substrings`.
#[track_caller]
pub fn assert_contains(text: impl Display, expected_substrings: &[&str]) {
    let text = text.to_string();
    for substring in expected_substrings {
        assert!(text.contains(substring), "{substring:?} is missing from: {text}");
    }
}
