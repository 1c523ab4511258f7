//! The tuner, called as NCCL calls it, and the commands `rustnet run` and `rustnet tune`.

mod config_selection;
mod consistency;
mod mock_nccl;
mod profile_files;
mod reg_buff;
mod run;
mod tune;
mod unsafe_rows;

use std::process::{Command, ExitCode};

use rustnet_test::{Host, get_artifact_path};

fn main() -> ExitCode {
    let case_listers = [
        config_selection::list_cases,
        profile_files::list_cases,
        unsafe_rows::list_cases,
        reg_buff::list_cases,
        consistency::list_cases,
        run::list_cases,
        tune::list_cases,
    ];
    rustnet_test::run_cases(case_listers.into_iter().flat_map(|list_cases| list_cases()))
}

fn create_command(host: &Host, subcommand: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rustnet"));
    command
        .current_dir(host.scratch_dir())
        .args([subcommand, "--library"])
        .arg(get_artifact_path("librustnet.so"));
    command
}

/// Runs `command` with the space-separated `arguments`. Returns whether it succeeded, and its
/// stdout followed by its stderr.
fn run_command(command: &mut Command, arguments: &str) -> (bool, String) {
    let output = command.args(arguments.split(' ')).output().unwrap();
    let output_text =
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    println!("{output_text}");
    (output.status.success(), output_text)
}
