//! Serializers that truncate free text, so that it cannot make a frame exceed `MAX_FRAME_BYTES`.

use std::borrow::Cow;

use serde::{Serialize, Serializer};

const MAX_TEXT_BYTES: usize = 4 << 10;

/// Truncates `text` to `MAX_TEXT_BYTES` at a character boundary, ending it with an ellipsis.
fn truncate_text(text: &str) -> Cow<'_, str> {
    const ELLIPSIS: &str = "...";
    if text.len() <= MAX_TEXT_BYTES {
        return text.into();
    }
    let text_prefix = (0..=MAX_TEXT_BYTES - ELLIPSIS.len()).rev().find_map(|len| text.get(..len));
    [text_prefix.unwrap_or_default(), ELLIPSIS].concat().into()
}

/// Serializes at most `MAX_TEXT_BYTES` of `text`.
pub fn serialize_text<S: Serializer>(text: &str, serializer: S) -> Result<S::Ok, S::Error> {
    truncate_text(text).serialize(serializer)
}

/// Like [`serialize_text`], for an optional field.
pub fn serialize_optional_text<S: Serializer>(
    text: &Option<String>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    text.as_deref().map(truncate_text).serialize(serializer)
}
