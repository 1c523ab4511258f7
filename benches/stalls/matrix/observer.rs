//! Runs one cell of the matrix. One host injects the fault and measures, and the other only keeps
//! up its end of the traffic.

use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, thread};

use rustnet_host::Error;
use rustnet_test::{Signal, TestCase, TestComm, poll_with_timeout};

use super::rows::Row;
use crate::fault_injection::{RECEIVER, SENDER};
use crate::fixture::{Fixture, Job};
use crate::network::{NetworkFault, prepare_for_many_sockets, set_network_fault};
use crate::sample::{Sample, SampleResult, exit_process_immediately};
use crate::stall_tracker::StallTracker;
use crate::stream::Stream;

/// Longer than the 34 s in which NCCL's IB transport exhausts its retries.
pub const RECOVERY_TIMEOUT: Duration = Duration::from_secs(40);
/// Includes the wait for the cases that are ahead in the queue for the CPUs.
const CASE_TIMEOUT_SECONDS: u64 = 600;
/// Traffic continues this long after a script, so that buffered messages cannot pass for recovery.
const DRAIN_SECONDS: f64 = 1.0;
/// Keeps the sender slower than the receiver, where a backlog would hide a stall.
const SEND_INTERVAL: Duration = Duration::from_millis(2);
/// The host that does not measure creates this file in the scratch directory after an error.
const ERROR_FILE_NAME: &str = "peer-error";

/// How a script ends early: with `SampleResult::Error` or `SampleResult::TimedOut`.
pub type ScriptResult = Result<(), SampleResult>;

pub struct Observer<'a, 'b> {
    pub job: &'a mut Job<'b>,
    fault_time: Instant,
    tracker: StallTracker,
    has_killed_peer: bool,
}

impl Observer<'_, '_> {
    /// Calls `apply_fault`, and measures stalls and errors from its return.
    pub fn inject_fault(&mut self, apply_fault: impl FnOnce(&Job)) {
        apply_fault(self.job);
        self.fault_time = Instant::now();
        self.restart_tracker(self.fault_time);
    }

    /// Calls `clear_fault`, and measures stalls from its return.
    pub fn repair_fault(&mut self, clear_fault: impl FnOnce(&Job)) {
        clear_fault(self.job);
        self.restart_tracker(Instant::now());
    }

    fn restart_tracker(&mut self, start_time: Instant) {
        self.tracker = StallTracker::start_tracking(&self.job.streams, start_time);
    }

    pub fn run_for(&mut self, duration_seconds: f64) -> ScriptResult {
        self.poll_with_timeout(Duration::from_secs_f64(duration_seconds), |_, _| false).map(drop)
    }

    /// Drives traffic until `is_satisfied` holds, and reports the whole wait as the stall.
    pub fn measure_time_until(&mut self, mut is_satisfied: impl FnMut() -> bool) -> ScriptResult {
        let start_time = Instant::now();
        self.wait_until(|_, _| is_satisfied())?;
        self.tracker.max_stall_duration = start_time.elapsed();
        Ok(())
    }

    /// Kills the other host's process, and drives traffic until an error.
    pub fn kill_peer(&mut self) -> ScriptResult {
        self.inject_fault(|job| job.host.peer().send_signal(Signal::KILL));
        self.has_killed_peer = true;
        self.wait_until(|_, _| false)
    }

    fn wait_for_recovery(&mut self) -> ScriptResult {
        self.run_for(DRAIN_SECONDS)?;
        self.wait_until(|job, tracker| tracker.has_recovered(&job.streams))
    }

    fn wait_until(
        &mut self,
        is_satisfied: impl FnMut(&Job, &mut StallTracker) -> bool,
    ) -> ScriptResult {
        self.poll_with_timeout(RECOVERY_TIMEOUT, is_satisfied)?
            .then_some(())
            .ok_or(SampleResult::TimedOut)
    }

    /// Like `Job::poll_with_timeout`, but an error on the other host counts too.
    fn poll_with_timeout(
        &mut self,
        timeout: Duration,
        mut is_satisfied: impl FnMut(&Job, &mut StallTracker) -> bool,
    ) -> Result<bool, SampleResult> {
        let error_path = self.job.host.scratch_dir().join(ERROR_FILE_NAME);
        let poll_result = self.job.poll_with_timeout(timeout, |job| {
            self.tracker.record_progress(&job.streams);
            error_path.exists() || is_satisfied(job, &mut self.tracker)
        });
        let poll_result = poll_result.inspect_err(|error| println!("{error}"));
        poll_result.ok().filter(|_| !error_path.exists()).ok_or(SampleResult::Error)
    }

    /// Opens the first connections while the network is out for `duration`.
    fn connect_during_outage(&mut self, stream_count: usize, duration: Duration) -> ScriptResult {
        self.inject_fault(|_| set_network_fault(NetworkFault::Outage, true));
        // NCCL's `connect` can block.
        let repair_thread = thread::spawn(move || {
            thread::sleep(duration);
            set_network_fault(NetworkFault::Outage, false);
            Instant::now()
        });
        open_streams(self.job, stream_count, duration + RECOVERY_TIMEOUT)?;
        self.restart_tracker(repair_thread.join().unwrap());
        Ok(())
    }
}

/// Creates the case that runs `row` on the plugin, or on a transport of `baseline_library`.
pub fn create_case(row: &Row, baseline_library: Option<&Path>) -> TestCase {
    let mut fixture = Fixture {
        name: row.name.into(),
        connection_count: 0,
        baseline_library: baseline_library.map(Into::into),
        ..row.fixture.clone()
    };
    if baseline_library.is_some() {
        // NCCL reads GID types from the real sysfs.
        fixture = fixture.set_env("NCCL_IB_GID_INDEX", 3);
    }
    let (row, column_name) = (row.clone(), baseline_library.map_or("rustnet", |_| "nccl"));
    let passive_host_index = if row.observer_host_index == SENDER { RECEIVER } else { SENDER };
    fixture
        .create_kill_case(column_name, (passive_host_index, run_passive_host), move |job| {
            observe_row(job, &row)
        })
        .with_timeout_seconds(CASE_TIMEOUT_SECONDS)
}

fn observe_row(job: &mut Job, row: &Row) {
    let _cpu_lock = lock_cpus(row.is_cpu_bound() && job.fixture.baseline_library.is_none());
    let stream_count = row.fixture.connection_count;
    job.host.peer().send_value(&stream_count);
    let start_time = Instant::now();
    let tracker = StallTracker::start_tracking(&[], start_time);
    let mut observer = Observer { job, fault_time: start_time, tracker, has_killed_peer: false };
    let connect_result = match row.initial_outage_duration {
        Some(duration) => observer.connect_during_outage(stream_count, duration),
        None => {
            assert!(
                open_streams(observer.job, stream_count, RECOVERY_TIMEOUT).is_ok(),
                "cannot connect"
            );
            observer.job.wait_for_traffic();
            observer.job.run_traffic_for(0.3);
            observer.inject_fault(|_| {});
            Ok(())
        }
    };
    let script_result = connect_result
        .and_then(|()| (row.run_script)(&mut observer))
        .and_then(|()| observer.wait_for_recovery());
    let (sample_result, duration) = match script_result {
        Ok(()) => (SampleResult::Recovered, observer.tracker.max_stall_duration),
        Err(sample_result) => (sample_result, observer.fault_time.elapsed()),
    };
    Sample { row: row.name.into(), result: sample_result, duration }.print_sample();
    if !observer.has_killed_peer {
        job.host.peer().kill_process();
    }
    exit_process_immediately();
}

fn run_passive_host(job: &mut Job) {
    let stream_count = job.host.peer().receive_value();
    let interval = if job.host.index() == SENDER { SEND_INTERVAL } else { Duration::ZERO };
    if open_streams(job, stream_count, Duration::MAX).is_ok() {
        let poll_result = job.poll_with_timeout(Duration::MAX, |_| {
            thread::sleep(interval);
            false
        });
        println!("{}", poll_result.unwrap_err());
    }
    fs::write(job.host.scratch_dir().join(ERROR_FILE_NAME), "").unwrap();
    thread::sleep(Duration::MAX);
}

/// Locks the benchmark's executable, which every case of this run shares.
fn lock_cpus(is_exclusive: bool) -> File {
    let executable = File::open(env::current_exe().unwrap()).unwrap();
    if is_exclusive { executable.lock() } else { executable.lock_shared() }.unwrap();
    executable
}

/// Like `Job::open_streams`, but returns an error or a timeout instead of panicking.
fn open_streams(job: &mut Job, stream_count: usize, timeout: Duration) -> ScriptResult {
    if stream_count > 1 {
        prepare_for_many_sockets();
    }
    for _ in 0..stream_count {
        let comm = open_comm(job, timeout).ok_or(SampleResult::TimedOut)?;
        let comm =
            comm.inspect_err(|error| println!("{error}")).map_err(|_| SampleResult::Error)?;
        job.streams.push(Stream::new(comm, job.fixture.traffic));
    }
    Ok(())
}

fn open_comm(job: &Job, timeout: Duration) -> Option<Result<TestComm, Error>> {
    let (net, is_sender) = (&job.net, job.host.index() == SENDER);
    let comm = if is_sender {
        let mut handle = job.host.peer().receive_value();
        poll_with_timeout(timeout, || net.connect(job.device_index, &mut handle).transpose())
    } else {
        let (listener, handle) = net.listen(job.device_index).unwrap();
        job.host.peer().send_value(&handle);
        let comm = poll_with_timeout(timeout, || net.accept(listener).transpose());
        net.close_listen(listener).unwrap();
        comm
    };
    Some(comm?.map(|comm| TestComm::new(net, comm, is_sender)))
}
