//! Writing the profile and its plot.

use std::fmt::Write;
use std::ops::Range;
use std::path::Path;

use anyhow::Result;
use itertools::Itertools;
use plotters::coord::Shift;
use plotters::coord::types::{RangedCoordf64, RangedCoordu32};
use plotters::prelude::*;
use rustnet::compat::NcclVersion;
use rustnet::tuner::CommSize;
use rustnet::tuner::profile::{COLUMNS, NCCL_VERSION_PREFIX, ProfileRow, REQUIRED_COLUMN_COUNT};

use super::search::{ConfigSearch, TunedRange};
use crate::atomic_file::replace_file;
use crate::format::format_size;

const DEFAULT_COLOR: RGBColor = RGBColor(0xd5, 0x5e, 0x00);
const TUNED_COLOR: RGBColor = RGBColor(0x00, 0x72, 0xb2);
const CHART_WIDTH_PIXELS: u32 = 500;
const CHART_HEIGHT_PIXELS: u32 = 320;
const TITLE_HEIGHT_PIXELS: u32 = 40;

/// The points of one line. x is the base-2 logarithm of the size in bytes.
type Series = Vec<(u32, f64)>;
type SvgArea<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Chart<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordu32, RangedCoordf64>>;

struct YAxis {
    range: Range<f64>,
    tick_count: usize,
    format_label: fn(&f64) -> String,
}

/// Returns one row for each tuned range, which applies only to communicators of `comm_size`.
pub fn build_rows(searches: &[ConfigSearch], comm_size: CommSize) -> Vec<ProfileRow> {
    let rows = searches.iter().flat_map(|search| {
        search.list_ranges().map(|TunedRange { size_range, config }| ProfileRow {
            collective: Some(search.collective),
            size_range,
            config,
            node_count: Some(comm_size.node_count),
            rank_count: Some(comm_size.rank_count),
            pipe_op_count: None,
            is_registered: None,
            chunk_bytes: None,
        })
    });
    rows.collect()
}

/// Atomically replaces the profile at `path`, and the `.svg` plot beside it.
pub fn save_profile(
    path: &Path,
    title: &str,
    searches: &[ConfigSearch],
    comm_size: CommSize,
    nccl_version: NcclVersion,
) -> Result<()> {
    let mut profile = format!("# rustnet tune: {title}\n{NCCL_VERSION_PREFIX}{nccl_version}\n");
    for search in searches {
        if let (Some(first_result), Some(last_result)) =
            (search.size_results.first(), search.size_results.last())
        {
            let (first_size_text, last_size_text) =
                (format_size(first_result.message_bytes), format_size(last_result.message_bytes));
            writeln!(
                profile,
                "# Measured {} from {first_size_text} to {last_size_text}.",
                search.collective
            )?;
        }
    }
    writeln!(profile, "# {}", COLUMNS[..REQUIRED_COLUMN_COUNT].join(","))?;
    for row in build_rows(searches, comm_size) {
        writeln!(profile, "{row}")?;
    }
    replace_file(path, profile.as_bytes(), None)?;
    replace_file(&path.with_extension("svg"), render_plot(title, searches)?.as_bytes(), None)
}

fn render_plot(title: &str, searches: &[ConfigSearch]) -> Result<String> {
    let mut svg = String::new();
    let height = TITLE_HEIGHT_PIXELS + CHART_HEIGHT_PIXELS * searches.len() as u32;
    let root =
        SVGBackend::with_string(&mut svg, (2 * CHART_WIDTH_PIXELS, height)).into_drawing_area();
    root.fill(&WHITE)?;
    let row_areas = root.titled(title, ("sans-serif", 20))?.split_evenly((searches.len(), 1));
    for (search, row_area) in searches.iter().zip(row_areas) {
        draw_collective(search, &row_area)?;
    }
    root.present()?;
    drop(root);
    Ok(svg)
}

/// Draws the times on the left of `area`, and their ratio on the right.
fn draw_collective(search: &ConfigSearch, area: &SvgArea<'_>) -> Result<()> {
    let (mut default_series, mut tuned_series, mut speedups) = (Vec::new(), Vec::new(), Vec::new());
    for size_result in &search.size_results {
        let time_ratio = size_result.get_time_ratio(search.find_config(size_result.message_bytes));
        let (x, default_us) =
            (size_result.message_bytes.ilog2(), size_result.default_seconds * 1e6);
        default_series.push((x, default_us.log10()));
        tuned_series.push((x, (default_us * time_ratio).log10()));
        speedups.push((x, 1.0 / time_ratio));
    }
    let (left_area, right_area) = area.split_horizontally(CHART_WIDTH_PIXELS);

    let range =
        find_y_range(&tuned_series).start.floor()..find_y_range(&default_series).end.floor() + 1.0;
    let axis = YAxis {
        tick_count: (range.end - range.start) as usize + 1,
        range,
        format_label: |y| format!("{:.0}", 10_f64.powf(*y)),
    };
    let mut time_chart = create_chart(&left_area, search, "microseconds", axis)?;
    for (name, series, color) in
        [("NCCL's choice", default_series, DEFAULT_COLOR), ("tuned", tuned_series, TUNED_COLOR)]
    {
        let style = color.filled().stroke_width(2);
        time_chart
            .draw_series(LineSeries::new(series, style).point_size(2))?
            .label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    time_chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(("sans-serif", 14))
        .background_style(WHITE)
        .draw()?;

    let axis = YAxis {
        range: 0.9..find_y_range(&speedups).end.max(1.2) * 1.05,
        tick_count: 8,
        format_label: |y| format!("{y:.2}x"),
    };
    create_chart(&right_area, search, "speed-up", axis)?.draw_series(
        LineSeries::new(speedups, TUNED_COLOR.filled().stroke_width(2)).point_size(2),
    )?;
    Ok(())
}

/// Draws the caption and the axes of a chart over the sizes that `search` has measured.
fn create_chart<'a, 'b>(
    area: &'a SvgArea<'b>,
    search: &ConfigSearch,
    axis_label: &str,
    y_axis: YAxis,
) -> Result<Chart<'a, 'b>> {
    let x_range = match search
        .size_results
        .iter()
        .map(|size_result| size_result.message_bytes.ilog2())
        .minmax()
        .into_option()
    {
        Some((min_exponent, max_exponent)) => min_exponent..max_exponent.max(min_exponent + 1),
        None => 0..1,
    };
    let mut chart = ChartBuilder::on(area)
        .caption(format!("{}: {axis_label}", search.collective), ("sans-serif", 17))
        .margin(14)
        .x_label_area_size(40)
        .y_label_area_size(55)
        .build_cartesian_2d(x_range, y_axis.range)?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .label_style(("sans-serif", 14))
        .x_desc("bytes")
        .x_label_formatter(&|exponent| format_size(1 << exponent))
        .y_labels(y_axis.tick_count)
        .y_label_formatter(&y_axis.format_label)
        .draw()?;
    Ok(chart)
}

/// Returns the minimum and the maximum y.
fn find_y_range(series: &Series) -> Range<f64> {
    let (min_value, max_value) =
        series.iter().map(|(_, y)| *y).minmax().into_option().unwrap_or((1.0, 1.0));
    min_value..max_value
}
