//! The table of RDMA stalls that `make stalls` prints. It uses the mock NIC, or Soft-RoCE inside
//! `ci/guest`.

use std::path::PathBuf;
use std::process::ExitCode;

use itertools::Itertools;
use parking_lot::Mutex;

use crate::fixture::Fixture;
use crate::sample::{Sample, SampleResult};
use crate::scenarios;

static SAMPLES: Mutex<Vec<(usize, Sample)>> = Mutex::new(Vec::new());

fn list_columns(is_guest: bool, baseline_library: Option<PathBuf>) -> Vec<(&'static str, Fixture)> {
    let create_fixture = |rail_count| match is_guest {
        true => Fixture::new_soft_roce(rail_count),
        false => Fixture { connection_count: 64, ..Fixture::new_mock(rail_count) },
    };
    let mut columns = vec![
        ("rustnet, one NIC", create_fixture(1)),
        ("rustnet, two fused", create_fixture(2).with_fused_nics()),
    ];
    if let Some(libnccl) = baseline_library {
        let mut nccl_fixture = create_fixture(2)
            .with_fused_nics()
            .with_variant("nccl", |fixture| fixture.baseline_library = Some(libnccl));
        if !is_guest {
            // NCCL reads GID types from the real sysfs.
            nccl_fixture = nccl_fixture.set_env("NCCL_IB_GID_INDEX", 3);
        }
        // NCCL's port recovery needs unreliable QPs, which the mock lacks.
        let nccl_failover_fixture = (nccl_fixture.clone().with_variant("failover", |_| {}))
            .set_env("NCCL_IB_RESILIENCY_PORT_FAILOVER", 1)
            .set_env("NCCL_IB_RESILIENCY_PORT_RECOVERY", u8::from(is_guest));
        columns.extend([
            ("NCCL, two fused", nccl_fixture),
            ("the same, failover on", nccl_failover_fixture),
        ]);
    }
    columns.iter_mut().for_each(|(_, fixture)| fixture.traffic.max_message_bytes = 16 << 10);
    columns
}

pub fn measure_stalls(baseline_library: Option<PathBuf>) -> ExitCode {
    let columns = list_columns(rustnet_test::is_guest(), baseline_library);
    let cases = columns.iter().enumerate().flat_map(|(column_index, (_, fixture))| {
        scenarios::list_cases(fixture).into_iter().map(move |case| {
            case.with_timeout_seconds(200).check_output(move |outputs| {
                let samples = Sample::parse_samples(outputs);
                SAMPLES.lock().extend(samples.map(|sample| (column_index, sample)));
            })
        })
    });
    let status = rustnet_test::run_cases(cases);
    let samples = SAMPLES.lock();
    if !samples.is_empty() {
        println!("| | {} |", columns.iter().map(|(title, _)| title).join(" | "));
        println!("|---{}|", "|---".repeat(columns.len()));
    }
    for row_label in samples.iter().map(|(_, sample)| &sample.row).unique() {
        let format_column = |column_index| {
            let cell_samples = samples.iter().filter(|(sample_column, sample)| {
                *sample_column == column_index && sample.row == *row_label
            });
            format_cell(cell_samples.map(|(_, sample)| sample).collect())
        };
        println!("| {row_label} | {} |", (0..columns.len()).map(format_column).join(" | "));
    }
    status
}

/// Formats the median and the maximum, or only the worst sample if the results differ.
fn format_cell(mut samples: Vec<&Sample>) -> String {
    samples.sort_by_key(|sample| (sample.result, sample.duration));
    let Some(worst_sample) = samples.last() else { return "-".into() };
    let duration_text = match samples.len() > 1 && samples[0].result == worst_sample.result {
        true => {
            format!(
                "{} ({})",
                samples[samples.len() / 2].format_duration(),
                worst_sample.format_duration()
            )
        }
        false => worst_sample.format_duration(),
    };
    match worst_sample.result {
        SampleResult::Recovered => duration_text,
        SampleResult::Error => format!("error after {duration_text}"),
        SampleResult::TimedOut => {
            format!("nothing in {} s", scenarios::MEASUREMENT_TIMEOUT.as_secs())
        }
    }
}
