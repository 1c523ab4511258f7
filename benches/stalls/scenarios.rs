//! The fault scenarios, and the measurement of each.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustnet_host::Error;
use rustnet_test::{Signal, TestCase};

use crate::fault_injection::{
    Fault, FaultInjector, MANAGEMENT_INTERFACE, Nic, RECEIVER, SENDER, open_mock_nics,
    set_link_state,
};
use crate::fixture::{Fixture, Job};
use crate::sample::{Sample, SampleResult, exit_process_immediately};
use crate::stall_tracker::StallTracker;

/// NCCL exhausts its retries after 34 s, and its two sides may do so sequentially.
pub const MEASUREMENT_TIMEOUT: Duration = Duration::from_secs(80);
const FAULTY_NIC: Nic = (SENDER, 0);

type InjectFn = fn(FaultInjector, &Path);

pub fn list_cases(fixture: &Fixture) -> Vec<TestCase> {
    let mut scenarios: Vec<(&str, InjectFn)> = vec![
        ("no fault", |_, _| {}),
        ("port down", |injector, fabric_dir| {
            injector.set_fault(fabric_dir, FAULTY_NIC, Fault::PortDown, true)
        }),
        ("silent loss", |injector, fabric_dir| {
            injector.set_fault(fabric_dir, FAULTY_NIC, Fault::Loss(100), true)
        }),
    ];
    let is_mock = fixture.injector == FaultInjector::Mock;
    if is_mock {
        scenarios.extend::<[(_, InjectFn); _]>([
            ("GID change", |injector, fabric_dir| {
                injector.set_fault(fabric_dir, FAULTY_NIC, Fault::NoAddress, true)
            }),
            ("device fatal", |injector, fabric_dir| {
                open_mock_nics(fabric_dir, SENDER)
                    .modify_device(&injector.get_device_name(FAULTY_NIC), |hca| {
                        hca.is_fatal = true
                    });
            }),
        ]);
    }
    let mut cases = Vec::new();
    let repeat_count = if fixture.baseline_library.is_some() { 1 } else { 3 };
    for repeat_index in 0..repeat_count {
        let format_name =
            |row_label: &str| format!("{}::{repeat_index}", row_label.replace(' ', "_"));
        cases.extend(scenarios.iter().map(|&(row_label, inject_fault)| {
            fixture.create_kill_case(
                &format_name(row_label),
                (RECEIVER, receive_until_killed),
                move |job| measure_stall(job, row_label, inject_fault),
            )
        }));
        cases.push(fixture.create_kill_case(
            &format_name("peer killed"),
            (SENDER, sleep_until_killed),
            |job| {
                measure_error_latency(job, "sender killed", |job| {
                    job.host.peer().send_signal(Signal::KILL)
                });
                exit_process_immediately();
            },
        ));
    }
    if is_mock {
        cases.push(fixture.clone().with_namespaces().create_kill_case(
            "unreachable",
            (SENDER, sleep_until_killed),
            |job| {
                measure_error_latency(job, "sender's host unreachable", |job| {
                    (0..job.fixture.rail_count).for_each(|rail_index| {
                        job.inject_fault((SENDER, rail_index), Fault::Loss(100))
                    });
                    set_link_state(MANAGEMENT_INTERFACE, false);
                });
                job.host.peer().kill_process();
                exit_process_immediately();
            },
        ));
    }
    cases
}

fn receive_until_killed(job: &mut Job) {
    _ = job.poll_with_timeout(Duration::MAX, |_| false);
    thread::sleep(Duration::MAX);
}

fn sleep_until_killed(job: &mut Job) {
    job.host.peer().wait_at_barrier("idle");
    thread::sleep(Duration::MAX);
}

fn print_sample(row_label: &str, poll_result: &Result<bool, Error>, duration: Duration) {
    let sample_result = match poll_result {
        Ok(true) => SampleResult::Recovered,
        Ok(false) => SampleResult::TimedOut,
        Err(_) => SampleResult::Error,
    };
    Sample { row: row_label.into(), result: sample_result, duration }.print_sample();
}

/// Measures the time from `inject_fault` to an error, on a receiver with posted receives.
fn measure_error_latency(job: &mut Job, row_label: &str, inject_fault: impl FnOnce(&Job)) {
    job.host.peer().wait_at_barrier("idle");
    job.run_traffic_for(0.5);
    inject_fault(job);
    let fault_time = Instant::now();
    print_sample(
        row_label,
        &job.poll_with_timeout(MEASUREMENT_TIMEOUT, |_| false),
        fault_time.elapsed(),
    );
}

/// Reports the longest interval in which any connection completed no send.
fn measure_stall(job: &mut Job, row_label: &str, inject_fault: InjectFn) {
    job.run_traffic_for(0.5);
    let (injector, fabric_dir) = (job.fixture.injector, job.host.scratch_dir().to_owned());
    // Running `ip` in the guest is slow, and traffic must continue meanwhile.
    let injection_thread = thread::spawn(move || inject_fault(injector, &fabric_dir));
    let mut tracker = StallTracker::start_tracking(&job.streams, Instant::now());
    let poll_result = job.poll_with_timeout(MEASUREMENT_TIMEOUT, |job| {
        tracker.record_progress(&job.streams);
        injection_thread.is_finished() && tracker.has_recovered(&job.streams)
    });
    print_sample(row_label, &poll_result, tracker.max_stall_duration);
    let supports_failback =
        job.fixture.baseline_library.is_none() || injector == FaultInjector::SoftRoce;
    let has_recovered = supports_failback && matches!(poll_result, Ok(true));
    match row_label {
        "port down" => measure_failback(
            job,
            Fault::PortDown,
            has_recovered.then_some("return after port down"),
        ),
        "silent loss" => {
            measure_failback(job, Fault::Loss(100), has_recovered.then_some("return after loss"))
        }
        _ => {}
    }
    job.host.peer().kill_process();
    exit_process_immediately();
}

/// Clears `fault`. With a `row_label`, reports the time until every connection has failed back.
fn measure_failback(job: &mut Job, fault: Fault, row_label: Option<&str>) {
    job.fixture.injector.set_fault(job.host.scratch_dir(), FAULTY_NIC, fault, false);
    let Some(row_label) = row_label else { return };
    let (repair_time, initial_bytes_sent) = (Instant::now(), get_bytes_sent(job));
    let mut last_check_time = repair_time;
    let poll_result = job.poll_with_timeout(MEASUREMENT_TIMEOUT, |job| {
        if last_check_time.elapsed() < Duration::from_millis(100) {
            return false;
        }
        last_check_time = Instant::now();
        // The threshold exceeds what any probe sends.
        let get_min_bytes = |qp_num| {
            initial_bytes_sent.get(qp_num).unwrap_or(&0)
                + 4 * job.fixture.traffic.max_message_bytes as u64
        };
        let bytes_by_qp = get_bytes_sent(job);
        bytes_by_qp
            .iter()
            .filter(|(qp_num, sent_bytes)| **sent_bytes > get_min_bytes(qp_num))
            .count()
            >= job.streams.len()
    });
    print_sample(row_label, &poll_result, repair_time.elapsed());
}

/// Returns the bytes sent by `FAULTY_NIC` for each QP, or in the guest for its one connection.
fn get_bytes_sent(job: &Job) -> BTreeMap<u32, u64> {
    if job.fixture.injector == FaultInjector::SoftRoce {
        let sent_bytes = fs::read_to_string("/sys/class/net/a0/statistics/tx_bytes").unwrap();
        return [(0, sent_bytes.trim().parse().unwrap())].into();
    }
    let qps = job.host.open_mock_nics().collect_report().queue_pairs.into_iter();
    let faulty_nic_qps =
        qps.filter(|qp| qp.device == job.fixture.injector.get_device_name(FAULTY_NIC));
    faulty_nic_qps.map(|qp| (qp.qp_num, qp.counters.bytes_sent)).collect()
}
