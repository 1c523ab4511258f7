//! The fault matrix: each fault on rustnet and on NCCL's own transport, with default settings.

mod observer;
mod rows;

use std::collections::BTreeMap;
use std::path::Path;
use std::process::ExitCode;

use itertools::Itertools;
use parking_lot::Mutex;

use self::observer::{RECOVERY_TIMEOUT, create_case};
use self::rows::{Expectation, Row, list_rows};
use crate::sample::{Sample, SampleResult};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Column {
    Rustnet,
    Nccl,
}

/// Keyed by row name. A cell is missing if its case was filtered out, was skipped or crashed.
static SAMPLES: Mutex<BTreeMap<(String, Column), Sample>> = Mutex::new(BTreeMap::new());

/// Prints the table. Fails if NCCL survives a row that rustnet must survive too, and does not.
pub fn run_matrix(baseline_library: &Path) -> ExitCode {
    let rows = list_rows();
    let cells = (rows.iter().cartesian_product([Column::Rustnet, Column::Nccl]))
        .filter(|(row, column)| *column == Column::Rustnet || row.has_baseline);
    // Cases start in this order. Those that load the CPUs must not overlap one that times rustnet.
    let cells = cells.sorted_by_key(|(row, column)| match (column, row.is_cpu_bound()) {
        (Column::Rustnet, false) => 0,
        (Column::Nccl, false) => 1,
        (Column::Nccl, true) => 2,
        (Column::Rustnet, true) => 3,
    });
    let cases = cells.map(|(row, column)| {
        let key = (row.name.to_owned(), column);
        let case = create_case(row, (column == Column::Nccl).then_some(baseline_library));
        case.check_output(move |outputs| {
            SAMPLES.lock().insert(key, Sample::parse_samples(outputs).next().expect("a sample"));
        })
    });
    let mut status = rustnet_test::run_cases(cases);
    let samples = SAMPLES.lock();
    if samples.is_empty() {
        eprintln!("no row was measured");
        return ExitCode::FAILURE;
    }
    println!("| Fault | Transport | rustnet | NCCL |\n|---|---|---|---|");
    let mut regressed_rows = Vec::new();
    for row in &rows {
        let cells =
            [Column::Rustnet, Column::Nccl].map(|column| samples.get(&(row.name.into(), column)));
        if cells.iter().all(Option::is_none) {
            continue;
        }
        let transport = if row.fixture.rail_count == 0 { "TCP" } else { "RDMA" };
        let [rustnet_text, nccl_text] = cells.map(|sample| format_cell(row, sample));
        println!("| {} | {transport} | {rustnet_text} | {nccl_text} |", row.label);
        let has_recovered = cells.map(|cell| Some(cell?.result == SampleResult::Recovered));
        if has_recovered == [Some(false), Some(true)] && row.expectation != Expectation::PeerTimeout
        {
            regressed_rows.push(row.name);
        }
    }
    if !regressed_rows.is_empty() {
        eprintln!("NCCL survives and rustnet does not: {}", regressed_rows.join(", "));
        status = ExitCode::FAILURE;
    }
    status
}

fn format_cell(row: &Row, sample: Option<&Sample>) -> String {
    let Some(sample) = sample else { return "-".into() };
    let duration = sample.format_duration();
    match (sample.result, row.expectation) {
        (SampleResult::Recovered, Expectation::Stall) => format!("stall of {duration}"),
        (SampleResult::Recovered, _) => format!("{duration} after the repair"),
        (SampleResult::Error, _) => format!("error after {duration}"),
        (SampleResult::TimedOut, _) => format!("nothing in {} s", RECOVERY_TIMEOUT.as_secs()),
    }
}
