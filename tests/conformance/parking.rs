//! An idle connection is not polled, and works as before at its next call.
//!
//! `RUSTNET_TEST_IDLE_CONNECTIONS` is the number of connections whose cost is measured.

use std::time::{Duration, Instant};
use std::{env, fs, thread};

use rustnet_host::Status;
use rustnet_test::{TestCase, TestComm, assert_never, wait_until};

use crate::allocations::count_plugin_allocations;
use crate::fixture::{Fixture, HostContext, KIB};

/// Several of the worker's poll intervals.
const OBSERVATION_PERIOD: Duration = Duration::from_millis(400);

pub fn list_cases() -> Vec<TestCase> {
    let list_fixture_cases = |fixture: Fixture| {
        [
            fixture.make_single_host_case("idle_connections_cost_no_cpu", measure_idle_cost),
            fixture.make_single_host_case("parked_comms_wake_without_allocation", check_wakeups),
            fixture.make_single_host_case("parked_sender_gets_peer_close_error", |context| {
                let (sender, receiver) = TestComm::connect_pair(&context.net, 0, 0);
                check_peer_close(sender, receiver);
            }),
            fixture.make_single_host_case("parked_receiver_gets_peer_close_error", |context| {
                let (sender, receiver) = TestComm::connect_pair(&context.net, 0, 0);
                check_peer_close(receiver, sender);
            }),
        ]
    };
    let mut cases = Vec::from_iter(
        [Fixture::new_infiniband(), Fixture::new_tcp()].into_iter().flat_map(list_fixture_cases),
    );
    cases.push(
        Fixture::new_infiniband()
            .make_single_host_case("deferred_isend_ends_parking", check_deferred_isend),
    );
    cases
}

/// Returns the total time on a CPU of this process's threads whose names start with `name_prefix`.
fn read_thread_cpu_time(name_prefix: &str) -> Duration {
    let task_directories =
        fs::read_dir("/proc/self/task").unwrap().map(|entry| entry.unwrap().path());
    let cpu_times = Vec::from_iter(task_directories.filter_map(|task_directory| {
        fs::read_to_string(task_directory.join("comm"))
            .ok()
            .filter(|name| name.starts_with(name_prefix))?;
        let schedstat = fs::read_to_string(task_directory.join("schedstat")).unwrap();
        Some(Duration::from_nanos(schedstat.split(' ').next().unwrap().parse().unwrap()))
    }));
    assert!(!cpu_times.is_empty(), "no thread is named {name_prefix}");
    cpu_times.into_iter().sum()
}

fn is_worker_polling() -> bool {
    let initial_cpu_time = read_thread_cpu_time("rustnet-worker");
    thread::sleep(OBSERVATION_PERIOD);
    read_thread_cpu_time("rustnet-worker") != initial_cpu_time
}

#[track_caller]
fn wait_until_parked() {
    // The second period allows for a worker that other processes keep off the CPU.
    let is_parked = || !is_worker_polling() && !is_worker_polling();
    wait_until("the worker to stop polling", || is_parked().then_some(()));
}

fn measure_idle_cost(context: &HostContext) {
    let connection_count =
        env::var("RUSTNET_TEST_IDLE_CONNECTIONS").map_or(200, |text| text.parse().unwrap());
    let _connections =
        Vec::from_iter((0..connection_count).map(|_| TestComm::connect_pair(&context.net, 0, 0)));
    wait_until_parked();
    let (start_time, initial_cpu_time) = (Instant::now(), read_thread_cpu_time("rustnet-"));
    thread::sleep(Duration::from_secs(5));
    let cpu_time = read_thread_cpu_time("rustnet-") - initial_cpu_time;
    let cpu_percent = 100.0 * cpu_time.div_duration_f64(start_time.elapsed());
    println!("{} idle connection ends take {cpu_percent:.3}% of a core", 2 * connection_count);
    assert!(cpu_percent < 0.5);
}

fn check_wakeups(context: &HostContext) {
    let connections = Vec::from_iter((0..40).map(|_| {
        let (sender, receiver) = TestComm::connect_pair(&context.net, 0, 0);
        [receiver, sender].map(|comm| {
            let region = comm.allocate_region(KIB, 1);
            (comm, region)
        })
    }));
    let transfer_on_each_comm = || {
        for comms in &connections {
            let requests = comms.each_ref().map(|(comm, region)| comm.post_request(*region, 0));
            comms[1].0.wait_for_request(requests[1]);
            comms[0].0.wait_for_request(requests[0]);
        }
    };
    transfer_on_each_comm();
    wait_until_parked();
    assert_eq!(count_plugin_allocations(transfer_on_each_comm), 0);
    wait_until_parked();
    let (receiver, region) = &connections[0][0];
    receiver.post_request(*region, 0);
    assert_worker_keeps_polling();
}

/// Waits for longer than an idle comm takes to become parked.
#[track_caller]
fn assert_worker_keeps_polling() {
    thread::sleep(Duration::from_secs(2));
    wait_until("the worker to poll", || is_worker_polling().then_some(()));
}

fn check_deferred_isend(context: &HostContext) {
    let (sender, _receiver) = TestComm::connect_pair(&context.net, 0, 0);
    let region = sender.allocate_region(KIB, 1);
    wait_until_parked();
    assert_never("a send with no CTS", || sender.try_post_request(region, 0).unwrap());
    assert_worker_keeps_polling();
}

fn check_peer_close(local_comm: TestComm, peer_comm: TestComm) {
    let region = local_comm.allocate_region(KIB, 1);
    wait_until_parked();
    peer_comm.close_comm();
    wait_until_parked();
    assert_eq!(local_comm.try_transfer(region).unwrap_err().status, Status::RemoteError);
}
