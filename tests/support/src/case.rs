//! Declares cases, starts their host processes, and checks their exit statuses.

use std::fmt::Write;
use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command, ExitCode, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, panic, thread};

use libtest_mimic::{Arguments, Completion, Failed, Trial};
use rustix::process::{Signal, set_parent_process_death_signal};
use rustnet_host::log;

use crate::host::SKIP_EXIT_CODE;
use crate::{Env, Host};

/// Set in a host's process to its index, case name and scratch directory, one on each line.
const HOST_ROLE_VARIABLE: &str = "RUSTNET_TEST_ROLE";
/// Prefix of each verbs violation that the mock NIC reports.
const VERBS_VIOLATION_PREFIX: &str = "mock-verbs: ";
/// Time that the other hosts get to write their output after one has failed.
const FAILURE_GRACE_PERIOD: Duration = Duration::from_secs(1);

/// The output of one host. `stdout` includes the lines passed to NCCL's logger.
pub struct Output {
    pub stdout: String,
    pub stderr: String,
}

struct HostSpec {
    env: Env,
    body: Box<dyn FnOnce(&Host) + Send>,
    expected_status: ExitStatus,
}

impl HostSpec {
    fn is_expected_status(&self, status: ExitStatus) -> bool {
        status == self.expected_status
    }
}

type OutputCheck = Box<dyn FnOnce(&[Output]) + Send>;

/// A named test, with one process for each host.
pub struct TestCase {
    name: String,
    hosts: Vec<HostSpec>,
    check_output: Option<OutputCheck>,
    timeout: Duration,
    ignore_reason: Option<String>,
}

impl TestCase {
    pub fn new(name: impl Into<String>) -> Self {
        let timeout = Duration::from_secs(60);
        Self {
            name: name.into(),
            hosts: Vec::new(),
            check_output: None,
            timeout,
            ignore_reason: None,
        }
    }

    /// Adds a host. All of a case's hosts start together.
    pub fn with_host(mut self, env: Env, body: impl FnOnce(&Host) + Send + 'static) -> Self {
        self.hosts.push(HostSpec {
            env,
            body: Box::new(body),
            expected_status: ExitStatus::default(),
        });
        self
    }

    /// Expects the most recently added host to be terminated by SIGKILL.
    pub fn expect_killed(self) -> Self {
        self.expect_wait_status(Signal::KILL.as_raw())
    }

    /// Expects the most recently added host to exit with `code`.
    pub fn expect_exit_code(self, code: u8) -> Self {
        self.expect_wait_status(i32::from(code) << 8)
    }

    fn expect_wait_status(mut self, wait_status: i32) -> Self {
        self.hosts.last_mut().expect("a host was added").expected_status =
            ExitStatus::from_raw(wait_status);
        self
    }

    /// Runs `check_outputs` on the hosts' output if every host exits with its expected status.
    pub fn check_output(self, check_outputs: impl FnOnce(&[Output]) + Send + 'static) -> Self {
        Self { check_output: Some(Box::new(check_outputs)), ..self }
    }

    /// Sets the time after which hosts that are still running are killed. The default is 60 s.
    pub fn with_timeout_seconds(self, duration_seconds: u64) -> Self {
        Self { timeout: Duration::from_secs(duration_seconds), ..self }
    }

    /// Reports the case as ignored with `reason` if `should_ignore` is true.
    pub fn ignore_if(self, should_ignore: bool, reason: &str) -> Self {
        Self { ignore_reason: self.ignore_reason.or(should_ignore.then(|| reason.into())), ..self }
    }

    fn start_host(&self, index: usize, scratch_dir: &Path) -> io::Result<HostProcess> {
        let host_dir = scratch_dir.join(format!("host{index}"));
        fs::create_dir(&host_dir)?;
        let mut command = Command::new(env::current_exe()?);
        self.hosts[index].env.apply_to_command(&mut command, scratch_dir, &host_dir)?;
        command
            .env(HOST_ROLE_VARIABLE, format!("{index}\n{}\n{}", self.name, scratch_dir.display()));
        command.stdin(Stdio::null());
        command
            .stdout(File::create(host_dir.join("stdout"))?)
            .stderr(File::create(host_dir.join("stderr"))?);
        command.spawn().map(HostProcess)
    }

    /// Returns each host's exit status, or `None` for a host that had to be killed.
    fn wait_for_hosts(&self, scratch_dir: &Path) -> io::Result<Vec<Option<ExitStatus>>> {
        let start_host = |index| self.start_host(index, scratch_dir);
        let mut hosts = (0..self.hosts.len()).map(start_host).collect::<io::Result<Vec<_>>>()?;
        let mut deadline = Instant::now() + self.timeout;
        loop {
            thread::sleep(Duration::from_millis(5));
            let statuses = hosts.iter_mut().map(|host| host.0.try_wait());
            let statuses = statuses.collect::<io::Result<Vec<_>>>()?;
            let mut host_statuses = self.hosts.iter().zip(&statuses);
            if host_statuses.any(|(host_spec, status)| {
                status.is_some_and(|status| !host_spec.is_expected_status(status))
            }) {
                deadline = deadline.min(Instant::now() + FAILURE_GRACE_PERIOD);
            }
            if statuses.iter().all(Option::is_some) || Instant::now() > deadline {
                return Ok(statuses);
            }
        }
    }

    fn run_case(self, should_show_output: bool) -> Result<Completion, Failed> {
        if let Some(reason) = self.ignore_reason {
            return Ok(Completion::ignored_with(reason));
        }
        assert!(!self.hosts.is_empty(), "the case has no host");
        let scratch_dir = tempfile::Builder::new().prefix("rustnet-").tempdir()?;
        let statuses = self.wait_for_hosts(scratch_dir.path())?;
        let (mut outputs, mut report, mut has_passed) = (Vec::new(), String::new(), true);
        for (index, (host_spec, status)) in self.hosts.iter().zip(statuses).enumerate() {
            let read_output = |file| {
                let bytes = fs::read(scratch_dir.path().join(format!("host{index}/{file}")))?;
                io::Result::Ok(String::from_utf8_lossy(&bytes).into_owned())
            };
            let (stdout, stderr) = (read_output("stdout")?, read_output("stderr")?);
            if status.and_then(|status| status.code()) == Some(SKIP_EXIT_CODE) {
                return Ok(Completion::ignored_with(stdout.lines().last().unwrap_or_default()));
            }
            has_passed &= status.is_some_and(|status| host_spec.is_expected_status(status));
            has_passed &= !(host_spec.env.has_nics() && stderr.contains(VERBS_VIOLATION_PREFIX));
            let status_text =
                status.map_or("killed while still running".into(), |status| status.to_string());
            write!(report, "--- host {index}: {status_text}\n{stdout}--- stderr\n{stderr}")?;
            outputs.push(Output { stdout, stderr });
        }
        if let Some(check_outputs) = self.check_output.filter(|_| has_passed) {
            // The panic message is already printed. The report adds the hosts' output.
            has_passed =
                panic::catch_unwind(panic::AssertUnwindSafe(|| check_outputs(&outputs))).is_ok();
        }
        if has_passed && should_show_output {
            print!("\n{report}");
        }
        if has_passed { Ok(Completion::Completed) } else { Err(report.into()) }
    }
}

/// A host's process, which is killed on drop.
struct HostProcess(Child);

impl Drop for HostProcess {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Implements a test binary's `main`, and accepts the arguments of `cargo test`.
pub fn run_cases(cases: impl IntoIterator<Item = TestCase>) -> ExitCode {
    if let Ok(role) = env::var(HOST_ROLE_VARIABLE) {
        run_host(&role, cases);
        return ExitCode::SUCCESS;
    }
    // `cargo bench` passes `--bench`, but a benchmark's cases must run as ordinary tests.
    let arguments = Arguments { bench: false, ..Arguments::from_args() };
    let should_show_output = arguments.nocapture;
    let make_trial = |case: TestCase| {
        Trial::ignorable_test(case.name.clone(), move || case.run_case(should_show_output))
    };
    let trials: Vec<_> = cases.into_iter().map(make_trial).collect();
    let mut names = std::collections::HashSet::new();
    for trial in &trials {
        assert!(names.insert(trial.name()), "two cases are named {}", trial.name());
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}

fn run_host(role: &str, cases: impl IntoIterator<Item = TestCase>) {
    set_parent_process_death_signal(Some(Signal::KILL)).expect("prctl(PR_SET_PDEATHSIG) failed");
    let [index, name, scratch_dir] = role.splitn(3, '\n').collect::<Vec<_>>()[..] else {
        panic!("{HOST_ROLE_VARIABLE} is malformed; only the harness may set it");
    };
    let index = index.parse().expect("a host's index");
    let mut case = cases.into_iter().find(|case| case.name == name).expect("the case exists");
    log::set_echo_callback(|record| {
        println!("{} {}", if record.is_warning() { "WARN" } else { "INFO" }, record.text)
    });
    let host = Host::new(index, case.hosts.len(), scratch_dir.into());
    (case.hosts.swap_remove(index).body)(&host);
}
