//! `rustnet tune`: times real collectives, and writes a profile of the configurations that are
//! faster than NCCL's defaults.

mod launcher;
mod output;
mod search;
#[cfg(test)]
mod search_tests;
mod tuned_group;
mod workload;

use std::iter;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use rustnet::rank_driver::LaunchConfig;
use rustnet::tuner::profile::Profile;
use rustnet::tuner::{CollConfig, CollQuery, Collective, CommSize, Rules};

use self::launcher::RankInfo;
use self::search::{BenchCase, Benchmark, ConfigSearch, SIZE_ALIGNMENT, SizeResult};
use self::tuned_group::TunedGroup;
use self::workload::{JobWorkload, SizeRun};
use crate::bench::parse_size;
use crate::console::print_status;
use crate::doctor::loader::locate_library;
use crate::doctor::python::{NCCL_LIBRARY_NAME, PythonEnvironment};
use crate::format::format_size;
use crate::run::{find_library, read_profile};

const DEFAULT_SAMPLE_MS: u32 = 10;
/// Keeps the sizes of a job's snapshots to about a minute.
const JOB_SAMPLE_MS: u32 = 3;
const PROGRESS_BAR_WIDTH: usize = 12;

/// The arguments of `rustnet tune`.
#[derive(clap::Args)]
pub struct Options {
    /// The profile to write. The plot is written beside it, as .svg
    #[arg(long = "out", value_name = "FILE", default_value = "rustnet-profile.csv")]
    output_path: PathBuf,
    /// Write nothing, and time this profile at sizes between those that tuning measures
    #[arg(long = "check", value_name = "FILE", conflicts_with = "output_path")]
    profile_to_check: Option<PathBuf>,
    /// Measure only the collectives and sizes that a job uses most. Each PATH is a directory of its
    /// snapshots, or a file saved from `rustnet top --json`
    #[arg(long = "from", value_name = "PATH", num_args = 1.., conflicts_with_all = ["collectives", "min_bytes"])]
    snapshot_paths: Vec<PathBuf>,
    /// The collectives to tune; broadcast and reduce are also supported
    #[arg(long, value_delimiter = ',', default_value = "allreduce,allgather,reducescatter")]
    collectives: Vec<Collective>,
    /// Powers of two are measured from this size of the larger buffer
    #[arg(long, value_name = "SIZE", default_value = "256", value_parser = parse_size)]
    min_bytes: usize,
    /// The largest size to measure
    #[arg(long, value_name = "SIZE", default_value = "256M", value_parser = parse_size)]
    max_bytes: usize,
    /// The duration of one sample [default: 10, or 3 with --from]
    #[arg(long = "milliseconds", value_name = "MILLISECONDS")]
    sample_ms: Option<u32>,
    /// The address on which rank 0 listens [default: from the launcher]
    #[arg(long = "root", value_name = "HOST:PORT")]
    root_address: Option<String>,
    /// With no launcher: emulate this many hosts on one GPU, over loopback
    #[arg(long, value_name = "COUNT", conflicts_with = "root_address")]
    #[arg(value_parser = clap::value_parser!(u8).range(2..=8))]
    ranks_on_one_gpu: Option<u8>,
    /// The libnccl.so.2 that the jobs use [default: that of python3, or the dynamic loader's]
    #[arg(long, value_name = "FILE")]
    nccl: Option<PathBuf>,
    /// The plugin [default: the one installed with this command, or else the dynamic loader's]
    #[arg(long, value_name = "FILE")]
    library: Option<PathBuf>,
    /// Fail when one step takes this long
    #[arg(long = "timeout", value_name = "SECONDS", default_value_t = 300)]
    timeout_seconds: u64,
}

/// Runs the subcommand in this rank's process.
pub fn run_subcommand(options: &Options) -> Result<ExitCode> {
    let min_bytes = options.min_bytes.max(SIZE_ALIGNMENT).next_power_of_two();
    let message_sizes = iter::successors(Some(min_bytes), |message_bytes| Some(message_bytes * 2))
        .take_while(|&message_bytes| message_bytes <= options.max_bytes)
        .collect_vec();
    ensure!(
        message_sizes.len() > 1,
        "--min-bytes and --max-bytes must span at least two powers of two"
    );
    ensure!(
        options.output_path.extension().is_none_or(|extension| extension != "svg"),
        "--out names the profile, not its plot"
    );
    let profile_to_check = options.profile_to_check.as_deref().map(read_profile).transpose()?;
    let has_snapshots = !options.snapshot_paths.is_empty();
    let workload =
        has_snapshots.then(|| JobWorkload::read_snapshots(&options.snapshot_paths)).transpose()?;
    let mut group = start_ranks(options)?;
    let (node_count, rank_count) = (group.query_node_count()?, group.ranks.rank_count);
    let title = format!("{rank_count} ranks on {node_count} nodes, {}", group.ranks.description);
    let comm_size = CommSize { node_count, rank_count };
    let mut session = TuningSession { options, group, comm_size, start_time: Instant::now() };
    session.print_progress(&title);
    let runs = match workload {
        Some(workload) => session.select_job_runs(&workload)?,
        None => {
            let make_run =
                |&collective| SizeRun { collective, message_sizes: message_sizes.clone() };
            options.collectives.iter().unique().map(make_run).collect()
        }
    };
    match profile_to_check {
        Some(profile) => Ok(session.check_profile(&profile, &runs)),
        None => session.generate_profile(&title, &runs).map(|()| ExitCode::SUCCESS),
    }
}

/// Returns the libnccl of `python3`, or else the dynamic loader's.
fn find_default_nccl() -> Option<PathBuf> {
    match PythonEnvironment::query_interpreter(Path::new("python3"))
        .and_then(|python| python.find_nccl())
    {
        Ok(library) => Some(library.path),
        Err(_) => locate_library(NCCL_LIBRARY_NAME),
    }
}

fn start_ranks(options: &Options) -> Result<TunedGroup> {
    let nccl_path = options.nccl.clone().or_else(find_default_nccl);
    let nccl_path = nccl_path.context("found no libnccl.so.2. Name it with --nccl")?;
    let plugin_path = find_library(options.library.as_deref())?;
    let create_config = |rank_count| LaunchConfig {
        nccl_path: &nccl_path,
        rank_count,
        max_bytes: options.max_bytes,
        activity_name: "tuning",
        step_timeout: Duration::from_secs(options.timeout_seconds),
    };
    if let Some(rank_count) = options.ranks_on_one_gpu {
        return TunedGroup::start_on_one_gpu(&create_config(rank_count.into()), &plugin_path);
    }
    let rank_info = RankInfo::from_environment(options.root_address.as_deref())?;
    TunedGroup::join_job(&create_config(rank_info.rank_count), &plugin_path, &rank_info)
}

struct TuningSession<'a> {
    options: &'a Options,
    group: TunedGroup,
    comm_size: CommSize,
    start_time: Instant,
}

impl TuningSession<'_> {
    /// Prints only in the process that has rank 0.
    fn print_progress(&self, text: &str) {
        if self.group.ranks.has_rank_zero {
            print_status!("[{:4.0} s] {text}", self.start_time.elapsed().as_secs_f64());
        }
    }

    /// Returns the sizes of `workload`. Ranks that measured different sizes would hang, and a running
    /// job's snapshots can change between two ranks' reads.
    fn select_job_runs(&mut self, workload: &JobWorkload) -> Result<Vec<SizeRun>> {
        let selection = workload.select_runs(self.comm_size, self.options.max_bytes);
        let hash = rustnet::sys::compute_stable_hash(selection.as_ref().ok().map(|(runs, _)| runs));
        ensure!(
            self.group.is_equal_on_all_ranks(hash),
            "the ranks have read different snapshots. Give each the same file, saved from `rustnet top --json`"
        );
        let (runs, omitted_count) = selection?;
        if omitted_count > 0 {
            self.print_progress(&format!(
                "leaving out {omitted_count} size classes, which take the least time or exceed --max-bytes"
            ));
        }
        Ok(runs)
    }

    fn create_search(&self, run: &SizeRun) -> ConfigSearch {
        let default_ms =
            if self.options.snapshot_paths.is_empty() { DEFAULT_SAMPLE_MS } else { JOB_SAMPLE_MS };
        ConfigSearch::new(
            run.collective,
            f64::from(self.options.sample_ms.unwrap_or(default_ms)) / 1000.0,
        )
    }

    /// Returns a bar, and the time left if the remaining steps take as long as the finished ones.
    fn format_progress_bar(&self, finished_count: usize, step_count: usize) -> String {
        let bar = "#".repeat(PROGRESS_BAR_WIDTH * finished_count / step_count);
        let step_seconds = self.start_time.elapsed().as_secs_f64() / finished_count as f64;
        format!(
            "[{bar:-<PROGRESS_BAR_WIDTH$}] {:3.0} s left",
            step_seconds * (step_count - finished_count) as f64
        )
    }

    /// Measures each size of `runs`, and saves the profile after every step.
    fn generate_profile(&mut self, title: &str, runs: &[SizeRun]) -> Result<()> {
        let mut searches = runs.iter().map(|run| self.create_search(run)).collect_vec();
        let output_path = &self.options.output_path;
        let steps = runs
            .iter()
            .enumerate()
            .flat_map(|(index, run)| iter::repeat(index).zip(&run.message_sizes))
            .collect_vec();
        let step_count = steps.len();
        for ((search_index, &message_bytes), step_number) in steps.into_iter().zip(1..) {
            let collective = searches[search_index].collective;
            let size_result =
                searches[search_index].measure_next_size(&mut self.group, message_bytes);
            let speedup_text = match size_result.best_config {
                Some(best_config) => {
                    format!(
                        "{:.2}x with {best_config}",
                        1.0 / size_result.get_time_ratio(Some(best_config))
                    )
                }
                None => "no speedup".into(),
            };
            let (size_text, baseline_text) =
                (format_size(message_bytes), format_baseline(size_result));
            if self.group.ranks.has_rank_zero {
                output::save_profile(
                    output_path,
                    title,
                    &searches[..=search_index],
                    self.comm_size,
                    self.group.ranks.nccl_version,
                )?;
            }
            self.print_progress(&format!(
                "{} {step_number:2}/{step_count} {collective} {size_text:>4}: {baseline_text}  {speedup_text}",
                self.format_progress_bar(step_number, step_count)
            ));
        }
        let rows = output::build_rows(&searches, self.comm_size);
        let row_count = rows.len();
        let digest = Profile { rows, ..Profile::default() }.compute_digest();
        let (plot_path, output_path) = (output_path.with_extension("svg"), output_path.display());
        self.print_progress(&format!(
            "wrote {output_path} ({row_count} rows, digest {digest}) and {}",
            plot_path.display()
        ));
        self.print_progress(&match row_count {
            0 => "nothing beat NCCL's choices, so run without a profile".into(),
            _ => format!("use it with: rustnet run --profile {output_path} -- COMMAND"),
        });
        Ok(())
    }

    /// Fails if the profile is significantly slower than NCCL's default at some size.
    fn check_profile(&mut self, profile: &Profile, runs: &[SizeRun]) -> ExitCode {
        let rules = Rules::new(&profile.rows, self.comm_size);
        let (mut slowdown_count, mut max_slowdown) = (0, 0.0);
        for run in runs {
            let (mut search, collective) = (self.create_search(run), run.collective);
            // No bisection during tuning measures 11/16 of a power of two.
            for message_bytes in
                run.message_sizes[1..].iter().map(|size_bytes| size_bytes / 16 * 11)
            {
                let mut last_query =
                    self.group.capture_query(BenchCase { collective, message_bytes });
                let query = CollQuery {
                    collective,
                    message_bytes,
                    pipe_op_count: 1,
                    is_registered: Some(false),
                };
                let selected_config = rules.select_config(query, &mut last_query.as_cost_table());
                let size_result =
                    search.verify_config(&mut self.group, message_bytes, selected_config);
                let fastest_config = Some(size_result.find_fastest_config());
                let slowdown = size_result.get_time_ratio(selected_config)
                    / size_result.get_time_ratio(fastest_config)
                    - 1.0;
                max_slowdown = slowdown.max(max_slowdown);
                if selected_config.is_some_and(|config| size_result.scores[&config].is_slowdown()) {
                    slowdown_count += 1;
                }
                self.print_progress(&format!(
                    "{collective} {message_bytes:9}: {}  profile {}  best {}",
                    format_baseline(&size_result),
                    format_speedup(&size_result, selected_config),
                    format_speedup(&size_result, fastest_config)
                ));
            }
        }
        self.print_progress(&format!(
            "the profile is clearly slower than NCCL's choice at {slowdown_count} sizes, and at most \
             {:.1}% slower than the best",
            100.0 * max_slowdown
        ));
        if slowdown_count == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
    }
}

fn format_baseline(size_result: &SizeResult) -> String {
    format!("{:9.1} us with {:11}", size_result.default_seconds * 1e6, size_result.default_config)
}

/// `None` stands for NCCL's default.
fn format_speedup(size_result: &SizeResult, config: Option<CollConfig>) -> String {
    let speedup = 1.0 / size_result.get_time_ratio(config);
    format!("{speedup:5.2}x {:16}", config.unwrap_or(size_result.default_config))
}
