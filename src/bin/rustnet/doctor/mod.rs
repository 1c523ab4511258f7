//! `rustnet doctor`: checks this node with the plugin's own checks.
//!
//! Each [`CheckGroup`] runs in its own process, and all run concurrently. A driver that hangs or
//! crashes then loses only that group's findings, and cannot delay the report past the deadline.

mod acs;
mod connectivity;
mod gpudirect;
mod gpus;
mod libraries;
mod limits;
pub mod loader;
mod multicast;
mod network;
mod nics;
mod peermem;
pub mod python;
mod report;
mod settings;
mod sysroot;
mod versions;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use clap::ValueEnum;
use rustnet::sys::subprocess;
use serde::{Deserialize, Serialize};

use self::report::{Finding, PartialReport, Report, Status};
use self::sysroot::Sysroot;

/// The hidden subcommand that runs one [`CheckGroup`].
pub const WORKER_SUBCOMMAND: &str = "doctor-worker";

/// The arguments of `rustnet doctor`.
#[derive(clap::Args, Serialize, Deserialize)]
pub struct Options {
    /// Print the findings as JSON
    #[arg(long = "json")]
    #[serde(rename = "json")]
    is_json: bool,
    /// Exit with 1 if any finding is at least this severe
    #[arg(long = "fail-on", value_name = "STATUS", default_value = "fail")]
    #[serde(rename = "fail_on")]
    min_failing_status: Status,
    /// Fail unless the plugin can use at least this many RDMA ports
    #[arg(long = "expect-nics", value_name = "COUNT")]
    expected_nic_count: Option<usize>,
    /// Report each check that has not finished within this time as unknown
    #[arg(long = "deadline", value_name = "SECONDS", default_value_t = 15)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    timeout_seconds: u16,
    /// Check only these areas
    #[arg(long = "only", value_name = "AREA", value_delimiter = ',')]
    selected_groups: Vec<CheckGroup>,
    /// The interpreter of the Python environment that jobs use
    #[arg(long, value_name = "PROGRAM", default_value = "python3")]
    python: PathBuf,
    /// Read sys, proc and etc under this directory, where a host's are mounted or copied
    #[arg(long, value_name = "DIR", default_value = "/", value_parser = parse_directory)]
    pub sysroot: PathBuf,
    #[command(flatten)]
    #[serde(skip)]
    connectivity: connectivity::Options,
}

impl Options {
    fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout_seconds.into())
    }

    fn is_selected(&self, group: CheckGroup) -> bool {
        self.selected_groups.is_empty()
            || self.selected_groups.contains(&group)
            || (group == CheckGroup::Nics && self.expected_nic_count.is_some())
    }
}

/// The checks of one module. The names are the values of `--only`, and of `area` in the JSON.
#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum CheckGroup {
    Gpus,
    Multicast,
    Gpudirect,
    Peermem,
    Acs,
    Nics,
    Network,
    Limits,
    Settings,
    Libraries,
    Versions,
}

/// Runs the subcommand. The exit code is 1 if a status reaches `--fail-on`.
pub fn run_subcommand(options: &Options) -> anyhow::Result<ExitCode> {
    let deadline = Instant::now() + options.timeout();
    let worst_status = if options.connectivity.is_enabled() {
        connectivity::run_tests(&options.connectivity, deadline, options.is_json)?
    } else {
        report::print_findings(&run_selected_groups(options, deadline), options.is_json)?
    };
    Ok(ExitCode::from(u8::from(worst_status >= options.min_failing_status)))
}

fn run_selected_groups(options: &Options, deadline: Instant) -> Vec<Finding> {
    thread::scope(|scope| {
        let threads: Vec<_> = CheckGroup::value_variants()
            .iter()
            .filter(|&&group| options.is_selected(group))
            .map(|&group| scope.spawn(move || collect_findings(group, options, deadline)))
            .collect();
        threads
            .into_iter()
            .flat_map(|thread| thread.join().expect("collect_findings does not panic"))
            .collect()
    })
}

/// Returns the findings of `group`. If its process does not finish, the last finding says so.
fn collect_findings(group: CheckGroup, options: &Options, deadline: Instant) -> Vec<Finding> {
    let (mut findings, reason) = match spawn_worker(group, options, deadline) {
        Ok(PartialReport { findings, is_finished: true }) => return findings,
        Ok(PartialReport { findings, .. }) => (findings, "crashed or timed out".into()),
        Err(error) => (Vec::new(), format!("could not start: {error}")),
    };
    findings.push(
        Finding::new_unknown("unfinished", format!("this area's checks {reason}"))
            .with_fix("Look for driver errors in `dmesg`, or allow a longer --deadline.")
            .with_group(group),
    );
    findings
}

/// Runs [`WORKER_SUBCOMMAND`], and returns the last report that it sent before `deadline`.
fn spawn_worker(
    group: CheckGroup,
    options: &Options,
    deadline: Instant,
) -> io::Result<PartialReport> {
    let mut command = Command::new(env::current_exe()?);
    command.arg(WORKER_SUBCOMMAND);
    if options.sysroot != Path::new("/") {
        // The plugin's own checks, like libibverbs, locate sysfs with this variable.
        command.env("SYSFS_PATH", options.sysroot.join("sys"));
    }
    Ok(subprocess::run_request(command, &(group, options), deadline)?.unwrap_or_default())
}

/// The `main` of [`WORKER_SUBCOMMAND`].
pub fn run_worker() -> anyhow::Result<ExitCode> {
    let (group, options): (CheckGroup, Options) = subprocess::read_request()?;
    let sysroot = &Sysroot::new(&options.sysroot);
    let report = &mut Report::new(group);
    match group {
        CheckGroup::Gpus => gpus::run_checks(sysroot, report),
        CheckGroup::Multicast => multicast::run_checks(options.timeout(), report),
        CheckGroup::Gpudirect => gpudirect::run_checks(report),
        CheckGroup::Peermem => peermem::run_checks(sysroot, report),
        CheckGroup::Acs => acs::run_checks(sysroot, report),
        CheckGroup::Nics => nics::run_checks(sysroot, options.expected_nic_count, report),
        CheckGroup::Network => network::run_checks(report),
        CheckGroup::Limits => limits::run_checks(sysroot, report),
        CheckGroup::Settings => settings::run_checks(&options.python, &options.sysroot, report),
        CheckGroup::Libraries => libraries::run_checks(&options.python, report),
        CheckGroup::Versions => versions::run_checks(&options.python, report),
    }
    report.finish_group();
    Ok(ExitCode::SUCCESS)
}

fn parse_directory(text: &str) -> Result<PathBuf, &'static str> {
    Path::new(text).canonicalize().ok().filter(|path| path.is_dir()).ok_or("no such directory")
}
