//! A dead or unreachable peer causes an error. A slow peer does not.

use std::thread;
use std::time::{Duration, Instant};

use rustnet::sys::get_host_name;
use rustnet_host::Status;
use rustnet_test::{
    Host, Signal, TestCase, TestComm, assert_contains, count_open_descriptors, poll_with_timeout,
    wait_until,
};

use crate::fault_injection::Fault::{Loss, PortDown};
use crate::fault_injection::{MANAGEMENT_INTERFACE, RECEIVER, SENDER, set_link_state};
use crate::fixture::{Fixture, Job, WAIT_TIMEOUT, list_migrations};
use crate::migration::TCP;

/// The minimum of `NCCL_RUSTNET_PEER_TIMEOUT`, and a duration well above it.
const PEER_TIMEOUT_SECONDS: u64 = 3;
const LONG_PAUSE_DURATION: Duration = Duration::from_secs(PEER_TIMEOUT_SECONDS + 2);

pub fn list_cases() -> Vec<TestCase> {
    let set_short_timeout =
        |fixture: Fixture| fixture.set_env("NCCL_RUSTNET_PEER_TIMEOUT", PEER_TIMEOUT_SECONDS);
    let mut cases = Vec::new();
    for fixture in
        [Fixture::new_tcp(), Fixture::new_mock(1), Fixture::new_soft_roce(1)].map(set_short_timeout)
    {
        cases.extend([
            fixture.create_kill_case(
                "killed_receiver_returns_remote_error",
                (RECEIVER, run_until_killed),
                kill_peer,
            ),
            fixture.create_kill_case(
                "killed_sender_with_live_child_returns_remote_error",
                (SENDER, fork_sleeping_child),
                |job| {
                    job.host.peer().wait_at_barrier("forked");
                    job.run_traffic_for(0.1);
                    kill_peer(job);
                },
            ),
            fixture.create_case("stopped_receiver_does_not_time_out", |job| {
                job.host.peer().send_signal(Signal::STOP);
                job.run_traffic_for(LONG_PAUSE_DURATION.as_secs_f64());
                job.host.peer().send_signal(Signal::CONT);
                job.wait_for_traffic();
                assert_eq!(list_migrations(), [""; 0]);
            }),
        ]);
    }
    let [tcp_fixture, rdma_fixture] = [Fixture::new_tcp(), Fixture::new_mock(1)].map(|fixture| {
        // The timeout never undercuts the NIC's retries, which take 2 s with this setting.
        set_short_timeout(fixture.with_namespaces()).set_env("NCCL_IB_TIMEOUT", 16)
    });
    cases.extend([
        set_short_timeout(Fixture::new_mock(1)).create_case(
            "idle_sender_does_not_time_out",
            |job| {
                thread::sleep(LONG_PAUSE_DURATION);
                job.wait_for_traffic();
                assert_eq!(list_migrations(), [""; 0]);
            },
        ),
        tcp_fixture.create_two_host_case(
            "unreachable_host_returns_remote_error",
            disconnect_host,
            assert_peer_unreachable,
        ),
        rdma_fixture.create_two_host_case(
            "unreachable_host_returns_remote_error",
            |job| {
                job.inject_fault((SENDER, 0), Loss(100));
                disconnect_host(job);
            },
            assert_peer_unreachable,
        ),
        rdma_fixture.create_two_host_case(
            "unreachable_idle_sender_returns_remote_error",
            |job| {
                thread::sleep(Duration::from_millis(500));
                set_link_state(MANAGEMENT_INTERFACE, false);
                job.inject_fault((SENDER, 0), Loss(100));
                job.host.peer().wait_at_barrier("failed");
            },
            assert_peer_unreachable,
        ),
        rdma_fixture.create_two_host_case(
            "unreachable_host_after_failover_returns_remote_error",
            |job| {
                job.inject_fault((SENDER, 0), PortDown);
                job.wait_for_path(TCP);
                disconnect_host(job);
            },
            assert_peer_unreachable,
        ),
        rdma_fixture.create_case("management_link_down_keeps_rdma_traffic", |job| {
            set_link_state(MANAGEMENT_INTERFACE, false);
            job.run_traffic_for(LONG_PAUSE_DURATION.as_secs_f64());
            job.wait_for_traffic();
            assert_eq!(list_migrations(), [""; 0]);
        }),
    ]);
    cases.extend([SENDER, RECEIVER].map(create_handshake_kill_case));
    cases
}

fn run_until_killed(job: &mut Job) {
    job.run_traffic_for(WAIT_TIMEOUT.as_secs_f64());
}

/// The child runs until the scratch directory is removed, like a data loader worker that outlives
/// its rank.
fn fork_sleeping_child(job: &mut Job) {
    // Under emulation the fork guard's scans can exceed their CPU budget, and are then deferred.
    if rustnet_test::is_guest() {
        thread::sleep(Duration::from_secs(3));
    }
    let scratch_directory =
        std::ffi::CString::new(job.host.scratch_dir().to_str().unwrap()).unwrap();
    // SAFETY: the child calls only async-signal-safe functions.
    unsafe {
        if libc::fork() == 0 {
            while libc::access(scratch_directory.as_ptr(), libc::F_OK) == 0 {
                libc::usleep(100_000);
            }
            libc::_exit(0);
        }
    }
    job.host.peer().wait_at_barrier("forked");
    thread::sleep(WAIT_TIMEOUT);
}

fn kill_peer(job: &mut Job) {
    job.host.peer().send_signal(Signal::KILL);
    let error = job.wait_for_error();
    assert_eq!(error.status, Status::RemoteError, "{error}");
    assert_contains(&error.reason, &[&get_host_name(), "process has ended"]);
    job.close_comms();
}

fn disconnect_host(job: &mut Job) {
    let fault_time = Instant::now();
    set_link_state(MANAGEMENT_INTERFACE, false);
    assert_peer_unreachable(job);
    assert!(
        fault_time.elapsed() >= Duration::from_secs(PEER_TIMEOUT_SECONDS) / 2,
        "error returned too early, after {:?}",
        fault_time.elapsed()
    );
}

fn assert_peer_unreachable(job: &mut Job) {
    let error = job.wait_for_error();
    assert_eq!(error.status, Status::RemoteError, "{error}");
    assert_contains(&error.reason, &[&get_host_name()]);
    job.host.peer().wait_at_barrier("failed");
    job.close_comms();
}

/// Kills host `killed_host_index` after it has started the handshake and before it can complete it.
fn create_handshake_kill_case(killed_host_index: usize) -> TestCase {
    let run_host = move |host: &Host| {
        let net = Fixture::new_mock(1).start_plugin(host);
        // The first connection starts the threads and the listener, which persist.
        let open_comm = if host.index() == SENDER {
            TestComm::connect_to_peer
        } else {
            TestComm::accept_from_peer
        };
        let first_comm = open_comm(&net, 0, host.peer());
        host.peer().wait_at_barrier("connected");
        let descriptor_count = count_open_descriptors();
        first_comm.close_comm();
        let (listener, local_handle) = net.listen(0).unwrap();
        host.peer().send_value(&local_handle);
        let mut peer_handle = host.peer().receive_value();
        let mut poll_handshake = || match host.index() {
            SENDER => net.connect(0, &mut peer_handle),
            _ => net.accept(listener),
        };
        for active_host_index in [SENDER, RECEIVER, SENDER] {
            if active_host_index == host.index() {
                assert_eq!(poll_handshake().unwrap(), None);
                thread::sleep(Duration::from_millis(200));
            }
            host.peer().wait_at_barrier("stepped");
        }
        if host.index() == killed_host_index {
            thread::sleep(WAIT_TIMEOUT);
        }
        host.peer().kill_process();
        let error = wait_until("an error", || poll_handshake().transpose()).unwrap_err();
        assert_eq!(error.status, Status::RemoteError, "{error}");
        net.close_listen(listener).unwrap();
        let report = host.open_mock_nics().collect_report();
        assert_eq!((report.queue_pairs.len(), report.cq_count), (0, 0));
        poll_with_timeout(WAIT_TIMEOUT, || {
            (count_open_descriptors() < descriptor_count).then_some(())
        })
        .expect("the connection's descriptors must be closed");
    };
    let fixture = Fixture::new_mock(1);
    let name = format!(
        "{}_killed_during_handshake_returns_remote_error",
        ["sender", "receiver"][killed_host_index]
    );
    [SENDER, RECEIVER].into_iter().fold(fixture.create_empty_case(&name), |case, host_index| {
        let case = case.with_host(fixture.envs[host_index].clone(), run_host);
        if host_index == killed_host_index { case.expect_killed() } else { case }
    })
}
