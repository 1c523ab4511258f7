//! Instructions inside `isend`, `irecv` and `test`, counted by callgrind.
//!
//! The benchmark runs itself under valgrind, which dumps a profile at each [`end_sample`]. What a
//! transport's library calls is counted too, except the verbs hooks and the CUDA driver.
//!
//! A row is the cheapest of its samples. Under valgrind so few messages pass between two polls of
//! rustnet's connection worker that its takeovers would count, by an amount that depends on the load.

use std::hint::black_box;
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use crate::print_single_sample;

/// Set in the process that runs under valgrind.
const CHILD_VARIABLE: &str = "RUSTNET_BENCH_UNDER_CALLGRIND";
/// Starts the child's line for each sample, which continues with a divisor and a label.
const SAMPLE_PREFIX: &str = "callgrind sample: ";
/// Parts of the file names of rustnet's library and of the baseline's.
const LIBRARY_NAMES: [&str; 2] = ["librustnet", "libnccl"];

/// What one library did in one sample.
#[derive(Default)]
struct LibraryCost {
    instruction_count: u64,
    cuda_call_count: u64,
}

/// Whether this process is the one that makes the calls.
pub fn is_under_callgrind() -> bool {
    env::var_os(CHILD_VARIABLE).is_some()
}

/// Ends a sample of `unit_count` messages or polls. One with an empty `label` is not printed, and
/// consecutive ones with the same `label` are one row.
#[inline(never)]
pub fn end_sample(label: &str, unit_count: usize) {
    println!("{SAMPLE_PREFIX}{} {label}", black_box(unit_count));
}

/// Runs this program again under callgrind, and prints a row for each of its samples.
pub fn compare_instructions() -> Result<()> {
    let (output_directory, program) = (tempfile::tempdir()?, env::current_exe()?);
    let profile_path = output_directory.path().join("profile").display().to_string();
    let output = Command::new("valgrind")
        .args(["--tool=callgrind", "--quiet", "--compress-strings=no", "--compress-pos=no"])
        .args(["--toggle-collect=*::issue_call", "--dump-before=*::end_sample"])
        .arg(format!("--callgrind-out-file={profile_path}"))
        .arg(&program)
        .args(env::args_os().skip(1))
        .env(CHILD_VARIABLE, "1")
        .stderr(Stdio::inherit())
        .output()
        .context("cannot run valgrind")?;
    ensure!(output.status.success(), "valgrind failed: {}", output.status);
    let (stdout, program) = (String::from_utf8(output.stdout)?, program.display().to_string());
    let samples =
        stdout.lines().filter_map(|line| line.strip_prefix(SAMPLE_PREFIX)?.split_once(' '));
    let labeled_samples = samples.zip(1..).filter(|((_, label), _)| !label.is_empty());
    for ((unit_count, label), row_samples) in &labeled_samples.chunk_by(|(sample, _)| *sample) {
        let read_profile =
            |(_, dump_number)| fs::read_to_string(format!("{profile_path}.{dump_number}"));
        let profiles: Vec<_> = row_samples.map(read_profile).try_collect()?;
        let costs = LIBRARY_NAMES.map(|name| {
            let costs = profiles.iter().map(|profile| sum_library_cost(profile, name, &program));
            costs.min_by_key(|cost| cost.instruction_count).unwrap_or_default()
        });
        let unit_count: f64 = unit_count.parse()?;
        let instruction_counts =
            costs.each_ref().map(|cost| cost.instruction_count as f64 / unit_count);
        print_single_sample(&format!("{label}: instructions"), instruction_counts);
        if costs[0].cuda_call_count > 0 {
            let call_counts = costs.map(|cost| cost.cuda_call_count as f64 / unit_count);
            print_single_sample(&format!("{label}: CUDA calls"), call_counts);
        }
    }
    Ok(())
}

/// Reads callgrind's format: a cost line belongs to the last `ob=`, and one that follows `calls=` is
/// the inclusive cost of a call, into the object of a preceding `cob=` or else into the same one.
fn sum_library_cost(profile: &str, library_name: &str, program: &str) -> LibraryCost {
    let mut cost = LibraryCost::default();
    let (mut object, mut callee_object, mut call_count) = ("", None, None);
    for line in profile.lines() {
        if let Some(path) = line.strip_prefix("ob=") {
            object = path;
        } else if let Some(path) = line.strip_prefix("cob=") {
            callee_object = Some(path);
        } else if let Some(fields) = line.strip_prefix("calls=") {
            call_count = Some(parse_field(fields, 0));
        } else if line.starts_with(|character: char| character.is_ascii_digit()) {
            let call = call_count
                .take()
                .map(|call_count| (call_count, callee_object.take().unwrap_or(object)));
            match call {
                _ if !object.contains(library_name) => {}
                Some((_, callee)) if callee == object || callee == program => {}
                Some((call_count, callee)) if is_cuda_driver(callee) => {
                    cost.cuda_call_count += call_count
                }
                _ => cost.instruction_count += parse_field(line, 1),
            }
        }
    }
    cost
}

fn is_cuda_driver(path: &str) -> bool {
    path.contains("libcuda.so") || path.contains("libmock_cuda")
}

/// Callgrind omits a trailing count of 0.
fn parse_field(fields: &str, index: usize) -> u64 {
    fields.split(' ').nth(index).and_then(|field| field.parse().ok()).unwrap_or(0)
}
