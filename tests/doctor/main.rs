//! `rustnet doctor`, with mock drivers and a synthetic sysroot.

mod command;
mod conf_file;
mod default_plugin;
mod gpus;
mod network;
mod nics;
mod node;
mod software;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use rustnet_test::{Env, Host, TestCase, get_artifact_path, run_cases};
use serde::Deserialize;

#[derive(Debug, Deserialize)]
struct Finding {
    #[serde(rename = "check")]
    check_name: String,
    status: String,
    evidence: String,
    fix: Option<String>,
}

#[derive(Debug, Deserialize)]
struct Report {
    findings: Vec<Finding>,
    #[serde(skip)]
    has_failed: bool,
}

impl Report {
    /// Asserts that a finding has `check_name` and `status`, and that its evidence or fix contains
    /// `expected_text`.
    #[track_caller]
    fn assert_finding(&self, check_name: &str, status: &str, expected_text: &str) -> &Self {
        let is_match = |finding: &Finding| {
            let finding_text =
                format!("{} {}", finding.evidence, finding.fix.as_deref().unwrap_or_default());
            finding.check_name == check_name
                && finding.status == status
                && finding_text.contains(expected_text)
        };
        assert!(
            self.findings.iter().any(is_match),
            "no finding with check={check_name:?}, status={status:?} and text {expected_text:?} in \
             {self:#?}"
        );
        self
    }

    #[track_caller]
    fn assert_all_ok(&self) -> &Self {
        let are_all_ok = self.findings.iter().all(|finding| finding.status == "ok");
        assert!(are_all_ok && !self.findings.is_empty() && !self.has_failed, "{self:#?}");
        self
    }
}

/// Returns the path of `file_path` under the case's sysroot.
fn get_sysroot_path(host: &Host, file_path: impl AsRef<Path>) -> PathBuf {
    host.scratch_dir().join("root").join(file_path)
}

fn write_file(host: &Host, file_path: impl AsRef<Path>, contents: impl AsRef<[u8]>) {
    let file_path = get_sysroot_path(host, file_path);
    fs::create_dir_all(file_path.parent().unwrap()).unwrap();
    fs::write(file_path, contents).unwrap();
}

fn create_symlink(host: &Host, name: &str, target: impl AsRef<Path>) {
    let link_path = get_sysroot_path(host, name);
    fs::create_dir_all(link_path.parent().unwrap()).unwrap();
    std::os::unix::fs::symlink(get_sysroot_path(host, target), link_path).unwrap();
}

fn create_command(host: &Host, arguments: &str) -> Command {
    fs::create_dir_all(get_sysroot_path(host, "")).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_rustnet"));
    command.args(["doctor", "--sysroot"]).arg(get_sysroot_path(host, ""));
    command
        .arg("--python")
        .arg(get_sysroot_path(host, "env/bin/python"))
        .args(arguments.split_whitespace());
    command.env("HOME", host.scratch_dir());
    command
}

fn capture_report(command: &mut Command) -> Report {
    let output = command.arg("--json").output().unwrap();
    let report: Report = serde_json::from_slice(&output.stdout).expect("a JSON report");
    for finding in &report.findings {
        let needs_fix = ["warn", "fail"].contains(&&*finding.status);
        assert!(finding.fix.is_some() || !needs_fix, "no fix in {finding:?}");
    }
    Report { has_failed: !output.status.success(), ..report }
}

fn run_doctor(host: &Host, area: &str) -> Report {
    capture_report(&mut create_command(host, &format!("--only {area}")))
}

fn create_case(name: &str, env: Env, body: impl FnOnce(&Host) + Send + 'static) -> TestCase {
    TestCase::new(name).with_host(env, body)
}

/// Creates a case that expects one finding in `area`, and a failing exit code only for status
/// "fail".
fn create_finding_case(
    name: &str,
    env: Env,
    area: &'static str,
    [check_name, status, expected_text]: [&'static str; 3],
) -> TestCase {
    create_case(name, env, move |host| {
        assert_eq!(
            run_doctor(host, area).assert_finding(check_name, status, expected_text).has_failed,
            status == "fail"
        );
    })
}

/// Returns an environment with two mock GPUs on a healthy NVSwitch.
fn create_two_gpu_env() -> Env {
    Env::default()
        .with_mock_gpu()
        .with_library("libnvidia-ml.so.1", get_artifact_path("libmock_cuda.so"))
        .set("MOCK_CUDA_GPUS", "0000:10:00.0,0000:20:00.0")
        .set("MOCK_CUDA_NVSWITCH", "healthy")
        .set("MOCK_NVML_FABRIC", "3,0,170")
}

fn main() -> ExitCode {
    run_cases(
        [
            command::list_cases(),
            conf_file::list_cases(),
            default_plugin::list_cases(),
            gpus::list_cases(),
            network::list_cases(),
            nics::list_cases(),
            node::list_cases(),
            software::list_cases(),
        ]
        .into_iter()
        .flatten(),
    )
}
