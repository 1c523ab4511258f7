//! `rustnet top`: the traffic and health of the processes that use the plugin. See
//! `docs/monitoring.md`.

mod collectives;
mod findings;
pub mod input;
mod prometheus;
mod slow_link;
mod table;

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use rustix::process::geteuid;
use rustnet::config::get_settings;
use rustnet::log::escape_control_chars;
use rustnet::profiler::find_stragglers;
use rustnet::stats::snapshot::{HostNamespace, Snapshot};
use serde_json::json;

use crate::console::print_diagnostic;
use crate::format::format_count;
use input::{OwnerFilter, SnapshotSet};

const REFRESH_INTERVAL: Duration = Duration::from_secs(1);
/// The exit code when the input cannot be read. `--check` uses 1 for an unhealthy process.
const EXIT_CODE_ERROR: u8 = 2;

// ANSI escape sequences.
const CURSOR_HOME: &str = "\x1b[H";
const ERASE_TO_END_OF_LINE: &str = "\x1b[K";
const ERASE_TO_END_OF_SCREEN: &str = "\x1b[J";

/// The arguments of `rustnet top`.
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("output").args([
    "should_print_once", "is_json", "is_prometheus", "should_check_health",
]))]
pub struct Options {
    /// Directories of snapshots, or files saved from --json on any nodes
    /// [default: $NCCL_RUSTNET_STATS_DIR, or /dev/shm]
    paths: Vec<PathBuf>,
    /// Print every link once, which is the default when the output is not a terminal
    #[arg(long = "once")]
    should_print_once: bool,
    /// Print the metrics as JSON
    #[arg(long = "json")]
    is_json: bool,
    /// Print the metrics as Prometheus text
    #[arg(long = "prometheus")]
    is_prometheus: bool,
    /// Run as a liveness probe: exit with 1 if a process is stopped or has a failed connection
    #[arg(long = "check")]
    should_check_health: bool,
    /// With --check, also fail if a request has been pending this long
    #[arg(long = "max-wait", value_name = "SECONDS", requires = "should_check_health")]
    max_wait_seconds: Option<u32>,
    /// With --check, also fail if a link is off its primary path or has no control channel
    #[arg(long = "fail-on-degraded", requires = "should_check_health")]
    fails_on_degraded: bool,
}

/// The size of a terminal, in characters.
struct TerminalSize {
    width: usize,
    height: usize,
}

/// Runs the subcommand, and prints any error.
pub fn run_top(options: &Options) -> ExitCode {
    match print_output(options) {
        Ok(exit_code) => exit_code,
        Err(error) if is_broken_pipe(&error) && !options.should_check_health => ExitCode::SUCCESS,
        Err(error) => {
            print_diagnostic!("rustnet top: {}", escape_control_chars(&format!("{error:#}")));
            ExitCode::from(EXIT_CODE_ERROR)
        }
    }
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|cause: &io::Error| cause.kind() == io::ErrorKind::BrokenPipe)
}

/// Loads the paths on the command line, or else the statistics directory.
fn load_input(options: &Options) -> Result<SnapshotSet> {
    if !options.paths.is_empty() {
        return input::load_snapshots(&options.paths, OwnerFilter::AnyUser);
    }
    let directory = get_settings().resolve_stats_directory();
    // The first job creates the directory.
    if !directory.try_exists().unwrap_or(true) {
        return Ok(SnapshotSet::default());
    }
    let is_unprivileged_check = options.should_check_health && !geteuid().is_root();
    let filter =
        if is_unprivileged_check { OwnerFilter::CurrentUser } else { OwnerFilter::AnyUser };
    input::load_snapshots(&[directory], filter)
}

fn print_output(options: &Options) -> Result<ExitCode> {
    let mut output = io::stdout().lock();
    let is_batch_mode = options.should_print_once
        || options.is_json
        || options.is_prometheus
        || options.should_check_health;
    if !is_batch_mode && output.is_terminal() && options.paths.iter().all(|path| path.is_dir()) {
        return run_refresh_loop(options, &mut output);
    }
    let SnapshotSet { snapshots, warnings } = load_input(options)?;
    for warning in &warnings {
        print_diagnostic!("rustnet top: {}", escape_control_chars(warning));
    }
    if options.should_check_health {
        return check_liveness(options, snapshots, &mut output);
    } else if options.is_json {
        let slow_links = slow_link::find_slow_links(input::select_current_snapshots(&snapshots));
        let document = json!({
            "processes": snapshots,
            "slow_links": slow_links,
            "stalls": collectives::find_stalls(&snapshots),
            "stragglers": find_stragglers(&snapshots),
        });
        writeln!(output, "{document:#}")?;
    } else if options.is_prometheus {
        write!(output, "{}", prometheus::format_metrics(&snapshots))?;
    } else {
        let lines = table::render_screen(&snapshots, &[], get_terminal_size().width, None);
        writeln!(output, "{}", lines.join("\n"))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Redraws the screen until the process is killed. It changes no terminal mode, so SIGINT needs
/// no handler.
fn run_refresh_loop(options: &Options, output: &mut impl Write) -> Result<ExitCode> {
    loop {
        let SnapshotSet { snapshots, warnings } = load_input(options)?;
        let TerminalSize { width, height } = get_terminal_size();
        let lines = table::render_screen(&snapshots, &warnings, width - 1, Some(height));
        let text = lines.join(&format!("{ERASE_TO_END_OF_LINE}\n"));
        write!(output, "{CURSOR_HOME}{text}{ERASE_TO_END_OF_SCREEN}")?;
        output.flush()?;
        thread::sleep(REFRESH_INTERVAL);
    }
}

/// Returns the size of stdout's terminal, or a default if there is none.
fn get_terminal_size() -> TerminalSize {
    match rustix::termios::tcgetwinsize(io::stdout()) {
        Ok(window_size) if window_size.ws_col > 1 && window_size.ws_row > 0 => {
            TerminalSize { width: window_size.ws_col.into(), height: window_size.ws_row.into() }
        }
        _ => TerminalSize { width: 100, height: 24 },
    }
}

/// Implements `--check`. Pods may share the directory, and a pod must not be restarted for a fault
/// in another pod or in its own previous container. So with no paths, only the live processes of
/// this PID namespace count.
fn check_liveness(
    options: &Options,
    mut snapshots: Vec<Snapshot>,
    output: &mut impl Write,
) -> Result<ExitCode> {
    let local_namespace = HostNamespace::read_current();
    snapshots.retain(|snapshot| {
        snapshot.state.is_alive()
            && (snapshot.namespace == local_namespace || !options.paths.is_empty())
    });
    let faults = findings::list_faults(&snapshots, options.max_wait_seconds.map(f64::from));
    let degradations = findings::list_degradations(&snapshots);
    if faults.is_empty() && degradations.is_empty() {
        let process_count_text = format_count(snapshots.len(), "process", "processes");
        writeln!(output, "healthy: {process_count_text} running")?;
        return Ok(ExitCode::SUCCESS);
    }
    for fault in &faults {
        writeln!(output, "unhealthy: {}", escape_control_chars(fault))?;
    }
    for degradation in &degradations {
        writeln!(output, "{}", escape_control_chars(degradation))?;
    }
    // A liveness probe that failed by default would restart a job that has survived a fault.
    let has_failed = !faults.is_empty() || options.fails_on_degraded;
    Ok(if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
