//! Formatting of names and quantities for people.

use rustnet::stats::snapshot::ProcessInfo;
use serde::Serialize;

/// Fits `text`, which ends in the output of [`format_process_name`], into `width` characters. The
/// host's domain is dropped first and then the start of its name, since the pods of one job differ
/// at the end.
pub fn abbreviate_name(text: &str, width: usize) -> String {
    const ELLIPSIS: &str = "...";
    let (prefix, host_name) = text.split_at(text.rfind(' ').map_or(0, |index| index + 1));
    let host_width = width.saturating_sub(prefix.chars().count());
    let first_label = host_name.split('.').next().unwrap_or(host_name);
    let abbreviated_host = if host_name.chars().count() <= host_width {
        host_name.into()
    } else if first_label.chars().count() <= host_width {
        first_label.into()
    } else {
        let skipped_count = first_label.chars().count() + ELLIPSIS.len() - host_width;
        String::from_iter(ELLIPSIS.chars().chain(first_label.chars().skip(skipped_count)))
    };
    format!("{:.width$}", format!("{prefix}{abbreviated_host}"))
}

/// Returns `rank 3 on HOST`, or `pid 1234 on HOST` if the rank is unknown. An empty id stands for
/// the merged statistics of peers whose connections have closed.
pub fn format_process_name(process: &ProcessInfo) -> String {
    match process.rank {
        _ if process.id.is_empty() => "earlier peers".into(),
        _ if process.is_unidentified() => "its peers".into(),
        Some(rank) => format!("rank {rank} on {}", process.host),
        None => format!("pid {} on {}", process.pid, process.host),
    }
}

/// Returns the name that a unit variant has in JSON.
pub fn get_variant_name(variant: impl Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().into()
}

/// Returns `item_count` and the matching form of the noun.
pub fn format_count(item_count: usize, singular_noun: &str, plural_noun: &str) -> String {
    format!("{item_count} {}", if item_count == 1 { singular_noun } else { plural_noun })
}

/// Formats `size_bytes` with the largest of G, M and K that divides it.
pub fn format_size(size_bytes: usize) -> String {
    let units = [(1 << 30, "G"), (1 << 20, "M"), (1 << 10, "K")];
    match units.into_iter().find(|&(unit_bytes, _)| size_bytes.is_multiple_of(unit_bytes)) {
        Some((unit_bytes, suffix)) => format!("{}{suffix}", size_bytes / unit_bytes),
        None => size_bytes.to_string(),
    }
}

/// Formats a throughput with a decimal unit, such as `5.4 MB/s`.
pub fn format_rate(bytes_per_second: f64) -> String {
    format_scaled_value(
        bytes_per_second,
        &[(1e9, "GB/s"), (1e6, "MB/s"), (1e3, "kB/s"), (1.0, "B/s")],
    )
}

/// Formats a duration with a unit from `us` to `h`.
pub fn format_duration(duration_seconds: f64) -> String {
    format_scaled_value(
        duration_seconds,
        &[(3600.0, "h"), (60.0, "min"), (1.0, "s"), (1e-3, "ms"), (1e-6, "us")],
    )
}

/// `units` has each unit's scale and symbol, the largest first. A value that rounds to less than
/// 10 units gets one decimal.
fn format_scaled_value(value: f64, units: &[(f64, &str)]) -> String {
    let smallest_unit = &units[units.len() - 1];
    let (scale, symbol) = units.iter().find(|(scale, _)| value >= *scale).unwrap_or(smallest_unit);
    let precision = usize::from(value > 0.0 && value / scale < 9.95);
    format!("{:.precision$} {symbol}", value / scale)
}
