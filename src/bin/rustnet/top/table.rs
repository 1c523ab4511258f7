//! The screen: the findings, and then each process with its NICs and their links.

use std::cmp::Reverse;

use itertools::Itertools;
use rustnet::log::escape_control_chars;
use rustnet::stats::snapshot::{Direction, LinkStats, MemoryPath, ProcessInfo, Snapshot};
use rustnet::stats::{CONGESTION_COUNTERS, RETRY_COUNTERS};

use super::collectives;
use super::findings::{WAIT_WARNING_SECONDS, list_findings};
use super::input::select_current_snapshots;
use crate::format::{
    abbreviate_name, format_count, format_duration, format_process_name, format_rate,
    get_variant_name,
};

const NO_PROCESS_MESSAGE: &str = "No process is using rustnet here. A job is shown from its first \
    communicator on, if it has this user and the same NCCL_RUSTNET_STATS_DIR.";
const FULL_COLUMNS: MetricColumns = MetricColumns {
    headings: "TRANSPORT GDR  THROUGHPUT LAT_P50 LAT_P99 FAILOVERS OLDEST_REQ",
    total_width: 58,
    p50_width: 7,
    age_width: 10,
};
/// Used when the peers' names would not fit beside [`FULL_COLUMNS`].
const COMPACT_COLUMNS: MetricColumns = MetricColumns {
    headings: "TRANSPORT GDR  THROUGHPUT    P50     P99 FAILOVERS  OLDEST",
    total_width: 54,
    p50_width: 6,
    age_width: 7,
};
const MIN_PEER_WIDTH: usize = 20;
const MIN_HEIGHT_LINES: usize = 4;
/// `OLDEST_REQ` has no value for a younger request.
const MIN_DISPLAYED_AGE_SECONDS: f64 = 0.5;
const NO_VALUE: &str = "-";

/// The columns to the right of the peer column. Widths are in characters.
#[derive(Clone, Copy)]
struct MetricColumns {
    /// Right-aligned with the rows. `TRANSPORT` extends into the peer column.
    headings: &'static str,
    total_width: usize,
    p50_width: usize,
    age_width: usize,
}

/// The widths of the screen and of its columns, in characters.
#[derive(Clone, Copy)]
struct Layout {
    width: usize,
    peer_width: usize,
    columns: MetricColumns,
}

/// Returns the lines of the screen. With a `height`, each process shows as many links as fit, in
/// the order of [`get_display_priority`].
pub fn render_screen(
    snapshots: &[Snapshot],
    warnings: &[String],
    width: usize,
    height: Option<usize>,
) -> Vec<String> {
    let width = width.max(COMPACT_COLUMNS.total_width + MIN_PEER_WIDTH);
    let height = height.unwrap_or(usize::MAX).max(MIN_HEIGHT_LINES);
    let findings =
        [collectives::list_findings(snapshots), list_findings(select_current_snapshots(snapshots))]
            .concat();
    let mut lines = wrap_text(&format_summary(snapshots, findings.is_empty()), "", width);
    lines.extend(findings.iter().chain(warnings).flat_map(|text| wrap_text(text, "! ", width)));
    if snapshots.is_empty() {
        return lines;
    }
    truncate_lines(&mut lines, height / 2);
    lines.push(String::new());
    lines.extend(render_body(snapshots, width, height - lines.len()));
    truncate_lines(&mut lines, height);
    lines
}

/// Returns the most detailed view that fits in `height` lines, or else one line for each process.
fn render_body(snapshots: &[Snapshot], width: usize, height: usize) -> Vec<String> {
    let links = snapshots.iter().flat_map(|snapshot| &snapshot.links);
    let peer_width = links.map(|link| format_peer(link).chars().count()).max().unwrap_or(0);
    let peer_width = peer_width.max(MIN_PEER_WIDTH);
    let columns =
        if peer_width + FULL_COLUMNS.total_width <= width { FULL_COLUMNS } else { COMPACT_COLUMNS };
    let layout = Layout { width, peer_width: peer_width.min(width - columns.total_width), columns };
    let count_rows = |snapshot: &Snapshot| {
        let class_counts = snapshot.communicators.iter().map(|state| state.size_classes.len());
        class_counts.fold(snapshot.links.len(), usize::max)
    };
    let max_row_count = snapshots.iter().map(count_rows).max().unwrap_or(0);
    let link_limits = Vec::from_iter(0..=max_row_count.min(height));
    let first_overflowing_limit = link_limits
        .partition_point(|&link_limit| render_table(snapshots, link_limit, layout).len() <= height);
    match first_overflowing_limit.checked_sub(1) {
        Some(link_limit) => render_table(snapshots, link_limit, layout),
        None => snapshots.iter().map(|snapshot| format_process_line(snapshot, width)).collect(),
    }
}

/// Returns the headings, and each process with at most `link_limit` links, and as many size
/// classes for each communicator.
fn render_table(snapshots: &[Snapshot], link_limit: usize, layout: Layout) -> Vec<String> {
    let mut lines = Vec::new();
    if link_limit > 0 && snapshots.iter().any(|snapshot| !snapshot.links.is_empty()) {
        let MetricColumns { headings, total_width, .. } = layout.columns;
        let padded_width = layout.peer_width + total_width - headings.len();
        lines.push(format!("{:padded_width$}{headings}", "    PEER"));
    }
    lines
        .extend(snapshots.iter().flat_map(|snapshot| render_process(snapshot, link_limit, layout)));
    lines
}

fn format_process_line(snapshot: &Snapshot, width: usize) -> String {
    let links = snapshot.links.iter().collect_vec();
    let failover_count = links.iter().map(|link| link.failover_count).fold(0, u64::saturating_add);
    let open_links = links.iter().filter(|link| link.connection_count > 0);
    let mut fields = vec![get_variant_name(snapshot.state)];
    if links.iter().any(|link| !link.degradations.is_empty()) {
        fields.push("degraded".into());
    }
    fields.extend(open_links.map(|link| format_transport(link)).unique());
    fields.extend([format_total_rates(&links), format!("failovers {failover_count}")]);
    let line = format!("{}: {}", format_process_name(&snapshot.process), fields.join(", "));
    format!("{:.width$}", escape_control_chars(&line))
}

fn format_summary(snapshots: &[Snapshot], is_healthy: bool) -> String {
    if snapshots.is_empty() {
        return NO_PROCESS_MESSAGE.into();
    }
    let state_names = snapshots.iter().map(|snapshot| get_variant_name(snapshot.state));
    let host_count = snapshots.iter().map(|snapshot| &snapshot.process.host).unique().count();
    let is_any_alive = snapshots.iter().any(|snapshot| snapshot.state.is_alive());
    format!(
        "{} on {}: {}.{}",
        format_count(snapshots.len(), "process", "processes"),
        format_count(host_count, "host", "hosts"),
        state_names
            .sorted()
            .dedup_with_count()
            .map(|(process_count, process_state)| format!("{process_count} {process_state}"))
            .join(", "),
        if is_healthy && is_any_alive { " No failure, slow link or long wait now." } else { "" }
    )
}

fn format_process_title(snapshot: &Snapshot) -> String {
    let mut title = format_process_name(&snapshot.process);
    if snapshot.process.rank.is_some() {
        title += &format!(", pid {}", snapshot.process.pid);
    }
    title += &format!(" ({}): {}", snapshot.command, get_variant_name(snapshot.state));
    let age_seconds = snapshot.age_seconds();
    if age_seconds > WAIT_WARNING_SECONDS {
        title += &format!(", as of {} ago", format_duration(age_seconds));
    }
    title
}

fn render_process(snapshot: &Snapshot, link_limit: usize, layout: Layout) -> Vec<String> {
    let mut lines = wrap_text(&format_process_title(snapshot), "", layout.width);
    if let Some(error) = &snapshot.error {
        lines.extend(wrap_text(error, "  last error: ", layout.width));
    }
    let is_relevant = |link: &&LinkStats| {
        link.connection_count > 0
            || link.failover_count > 0
            || link.error.is_some()
            || !snapshot.state.is_alive()
    };
    let mut links = snapshot.links.iter().filter(is_relevant).collect_vec();
    links.sort_by_key(|link| Reverse(get_display_priority(link)));
    let links_by_nics = links.into_iter().enumerate().into_group_map_by(|(_, link)| &link.key.nics);
    for (nics, indexed_links) in links_by_nics.into_iter().sorted_by_key(|(nics, _)| *nics) {
        let visible_count = indexed_links.partition_point(|(index, _)| *index < link_limit);
        let mut links = indexed_links.into_iter().map(|(_, link)| link).collect_vec();
        let nic_line = format_nic_line(snapshot, nics, &links, links.len() - visible_count);
        lines.extend(wrap_text(&nic_line, "  ", layout.width));
        links.truncate(visible_count);
        links.sort_by_key(|LinkStats { key, .. }| {
            (key.peer.rank, &key.peer.host, key.peer.pid, key.direction)
        });
        lines.extend(links.iter().map(|link| format_link_row(link, layout)));
    }
    for (indent_width, text) in collectives::list_communicator_lines(snapshot, link_limit) {
        lines.extend(wrap_text(&text, &" ".repeat(indent_width), layout.width));
    }
    lines
}

/// Returns a key that is greater for a link with a fault, and then for one with more traffic. It
/// changes little between refreshes, so that the same rows stay visible.
fn get_display_priority(link: &LinkStats) -> impl Ord {
    let is_stalled =
        link.oldest_request.is_some_and(|request| request.age_seconds >= WAIT_WARNING_SECONDS);
    let is_degraded = !link.degradations.is_empty();
    (
        link.error.is_some(),
        is_stalled,
        is_degraded,
        link.failover_count > 0,
        link.window.byte_count.checked_ilog10(),
    )
}

fn compute_bytes_per_second(link: &LinkStats) -> f64 {
    link.window.byte_count as f64 / link.window.duration_seconds.max(1e-3)
}

fn format_total_rates(links: &[&LinkStats]) -> String {
    let [tx_rate, rx_rate] = [Direction::Send, Direction::Receive].map(|direction| {
        let links = links.iter().filter(|link| link.key.direction == direction);
        format_rate(links.fold(0.0, |total_rate, link| total_rate + compute_bytes_per_second(link)))
    });
    format!("tx {tx_rate}, rx {rx_rate}")
}

fn format_nic_line(
    snapshot: &Snapshot,
    nics: &[String],
    links: &[&LinkStats],
    hidden_link_count: usize,
) -> String {
    let [retry_count, congestion_count] =
        [RETRY_COUNTERS, CONGESTION_COUNTERS].map(|counter_paths| {
            nics.iter()
                .filter_map(|nic| snapshot.nics.get(nic))
                .flatten()
                .filter(|(name, _)| counter_paths.iter().any(|path| path.ends_with(*name)))
                .map(|(_, counter)| counter.count_delta)
                .reduce(u64::saturating_add)
                .map_or(NO_VALUE.into(), |count_delta| count_delta.to_string())
        });
    let name = if nics.is_empty() { "TCP".into() } else { nics.join("+") };
    let rates = format_total_rates(links);
    let mut line = format!("{name}: {rates}, retries {retry_count}, congestion {congestion_count}");
    let reconnect_count =
        links.iter().map(|link| link.reconnect_count).fold(0, u64::saturating_add);
    if reconnect_count > 0 {
        line += &format!(", reconnects {reconnect_count}");
    }
    let saved_bytes: f64 = links.iter().map(|link| link.saved_bytes as f64).sum();
    let payload_bytes: f64 = links.iter().map(|link| link.byte_count as f64).sum();
    if 0.0 < saved_bytes && saved_bytes < payload_bytes {
        line += &format!(", compression {:.2}x", payload_bytes / (payload_bytes - saved_bytes));
    }
    if hidden_link_count > 0 {
        line += &format!(" (+{hidden_link_count} links)");
    }
    line
}

fn format_peer(link: &LinkStats) -> String {
    let direction_symbol = if link.key.direction == Direction::Send { "->" } else { "<-" };
    // With no launcher's rank, the rank in the oldest shared communicator identifies the peer.
    let rank = link
        .key
        .peer
        .rank
        .or(link.communicators.first().map(|communicator| communicator.peer_rank));
    let peer = ProcessInfo { rank, ..link.key.peer.clone() };
    let degraded_marker = if link.degradations.is_empty() { ' ' } else { '!' };
    // A wrapped plugin's rows differ only in their device.
    let device_suffix = match link.key.peer.is_unidentified() {
        true => format!(" via {}", link.key.nics.join("+")),
        false => String::new(),
    };
    escape_control_chars(&format!(
        "  {degraded_marker} {direction_symbol} {}{device_suffix}",
        format_process_name(&peer)
    ))
}

fn format_transport(link: &LinkStats) -> String {
    get_variant_name(link.key.transport).to_uppercase()
}

fn format_link_row(link: &LinkStats, layout: Layout) -> String {
    let Layout { peer_width, columns: MetricColumns { p50_width, age_width, .. }, .. } = layout;
    let peer = abbreviate_name(&format_peer(link), peer_width);
    let transport = format_transport(link);
    let gdr = match link.memory {
        MemoryPath::Host => NO_VALUE,
        MemoryPath::GpuDirect => "direct",
        MemoryPath::Staged => "staged",
    };
    let throughput = if link.failed_connection_count > 0 {
        "failed".into()
    } else if link.connection_count == 0 {
        "closed".into()
    } else {
        format_rate(compute_bytes_per_second(link))
    };
    let age_seconds = link.oldest_request.map(|request| request.age_seconds);
    let age_seconds =
        age_seconds.filter(|duration_seconds| *duration_seconds >= MIN_DISPLAYED_AGE_SECONDS);
    let [p50, p99, age_text] = [link.latency.p50, link.latency.p99, age_seconds]
        .map(|duration_seconds| duration_seconds.map_or(NO_VALUE.into(), format_duration));
    format!(
        "{peer:peer_width$} {transport:4} {gdr:6} {throughput:>8} {p50:>p50_width$} {p99:>7} {:>9} \
         {age_text:>age_width$}",
        link.failover_count
    )
}

/// Escapes `text` and wraps it at `width`, with `prefix` before its first line.
fn wrap_text(text: &str, prefix: &str, width: usize) -> Vec<String> {
    let indent = " ".repeat(prefix.len().clamp(2, 4));
    let options = textwrap::Options::new(width).initial_indent(prefix).subsequent_indent(&indent);
    textwrap::wrap(&escape_control_chars(text), options).into_iter().map(String::from).collect()
}

fn truncate_lines(lines: &mut Vec<String>, height: usize) {
    if lines.len() > height {
        let hidden_count = lines.drain(height - 1..).len();
        lines.push(format!("({hidden_count} more lines: `rustnet top --once` prints all)"));
    }
}
