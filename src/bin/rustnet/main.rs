//! The `rustnet` command. Each subcommand has its own module.

// These macros panic on a closed pipe: see `console`.
#![deny(clippy::print_stdout, clippy::print_stderr)]

mod atomic_file;
mod bench;
mod conf_file;
mod console;
mod doctor;
mod format;
mod install;
mod run;
mod top;
mod tune;

use std::path::Path;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use rustnet::config::get_settings;

/// Tools for the rustnet NCCL plugin.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Measure latency, bandwidth and set-up time, with every byte verified
    Bench(bench::Options),
    /// Check this node's GPUs, NICs, limits, settings and libraries
    Doctor(doctor::Options),
    #[command(name = doctor::WORKER_SUBCOMMAND, hide = true)]
    DoctorWorker,
    /// Let every program on this machine find the plugin by name (needs root)
    Install(install::Options),
    /// Undo `install`
    Uninstall,
    /// Start a job with the variables that make any NCCL use the plugin
    Run(run::Options),
    /// Show the traffic and the health of the jobs on this node
    Top(top::Options),
    /// Time real collectives, and write a profile of the choices that beat NCCL's
    Tune(tune::Options),
}

/// Applies NCCL's configuration files, so that `command` has the settings that a job would have.
fn load_settings(command: &Command) {
    let root = Path::new("/");
    match command {
        // It inherits the variables from `doctor`.
        Command::DoctorWorker => {}
        // These run the plugin or its checks, which read the environment.
        Command::Doctor(options) => _ = conf_file::load_variables(&options.sysroot),
        Command::Bench(_) | Command::Tune(_) => _ = conf_file::load_variables(root),
        // A launcher copies its environment to other nodes, where this node's values would
        // override those of their own files. So the values are kept only in `get_settings()`.
        Command::Run(_) | Command::Top(_) | Command::Install(_) | Command::Uninstall => {
            let variables = conf_file::load_variables(root);
            get_settings();
            variables.unload_variables();
        }
    }
}

fn main() -> anyhow::Result<ExitCode> {
    let command = Arguments::parse().command;
    load_settings(&command);
    match command {
        Command::Bench(options) => bench::run_subcommand(&options),
        Command::Doctor(options) => doctor::run_subcommand(&options),
        Command::DoctorWorker => doctor::run_worker(),
        Command::Install(options) => install::install_plugin(&options),
        Command::Uninstall => install::uninstall_plugin(),
        Command::Run(options) => run::run_subcommand(&options),
        Command::Top(options) => Ok(top::run_top(&options)),
        Command::Tune(options) => tune::run_subcommand(&options),
    }
}
