//! Settings that turn a fault into an error, and aborts during a migration.

use std::thread;
use std::time::{Duration, Instant};

use rustnet_host::log;
use rustnet_test::{TestCase, assert_contains};

use crate::fault_injection::Fault::{self, Loss, PortDown};
use crate::fault_injection::{RECEIVER, SENDER};
use crate::fixture::{Fixture, Job, WAIT_TIMEOUT, list_migrations};
use crate::migration::{FIRST_RAIL, TCP};
use crate::network::NetworkFault;

pub fn list_cases() -> Vec<TestCase> {
    let require_rdma = |fixture: Fixture| {
        fixture.with_variant("required", |_| {}).set_env("NCCL_RUSTNET_REQUIRE_RDMA", 1)
    };
    let short_timeout_fixture = require_rdma(Fixture::new_mock(1))
        .set_env("NCCL_RUSTNET_PEER_TIMEOUT", 3)
        .set_env("NCCL_IB_TIMEOUT", 16);
    let degraded_limit_fixture = Fixture::new_mock(1).set_env("NCCL_RUSTNET_DEGRADED_LIMIT", 5);
    let no_logging_fixture =
        Fixture::new_mock(1).set_env("NCCL_RUSTNET_DEGRADED_LIMIT", 0).set_env("NCCL_DEBUG", "");
    let expect_error_text = |expected_text: &'static str| {
        move |job: &mut Job| assert_contains(&job.wait_for_error().reason, &[expected_text])
    };
    let mut cases = vec![
        require_rdma(Fixture::new_soft_roce(1))
            .create_case("port_flaps_do_not_fail_over_to_tcp", |job| flap_port(job, 2, 2.0)),
        require_rdma(Fixture::new_mock(1)).create_case(
            "port_flaps_do_not_fail_over_to_tcp",
            |job| {
                flap_port(job, 5, 0.4);
                assert_eq!(log::find_records("went down, outage").len(), 3, "outages 1, 2 and 4");
            },
        ),
        short_timeout_fixture.create_two_host_case(
            "port_down_past_peer_timeout_returns_error",
            |job| assert_outage_times_out(job, PortDown, "has gone down 2 times"),
            expect_error_text("NCCL_RUSTNET_PEER_TIMEOUT"),
        ),
        short_timeout_fixture.create_two_host_case(
            "packet_loss_past_peer_timeout_returns_error",
            |job| assert_outage_times_out(job, Loss(100), "path probe timed out"),
            expect_error_text("NCCL_RUSTNET_PEER_TIMEOUT"),
        ),
        degraded_limit_fixture.create_two_host_case(
            "fallback_past_degraded_limit_returns_error",
            assert_degraded_limit_expires,
            expect_error_text("DEGRADED_LIMIT"),
        ),
        Fixture::new_mock(2)
            .with_namespaces()
            .set_env("NCCL_RUSTNET_DEGRADED_LIMIT", 5)
            .create_two_host_case(
                "degraded_limit_applies_with_no_control_channel",
                assert_degraded_limit_needs_no_control_channel,
                expect_error_text("DEGRADED_LIMIT"),
            ),
        create_ignored_error_case(
            no_logging_fixture.clone().set_env("NCCL_RUSTNET_EXIT_AFTER_ERROR", 1),
        ),
        no_logging_fixture.set_env("NCCL_RUSTNET_EXIT_AFTER_ERROR", 1).create_two_host_case(
            "abort_before_exit_timeout_cancels_exit",
            |job| {
                job.inject_fault((SENDER, 0), PortDown);
                abort_after_error(job);
            },
            abort_after_error,
        ),
    ];
    cases.extend([SENDER, RECEIVER].map(create_abort_case));
    cases
}

fn flap_port(job: &mut Job, flap_count: usize, down_seconds: f64) {
    for _ in 0..flap_count {
        job.inject_fault((SENDER, 0), PortDown);
        job.run_traffic_for(down_seconds);
        job.clear_faults();
        job.wait_for_traffic();
    }
    assert!(
        list_migrations().iter().all(|message| !message.contains("migrated to TCP")),
        "{:#?}",
        list_migrations()
    );
}

fn assert_outage_times_out(job: &mut Job, fault: Fault, expected_text: &str) {
    flap_port(job, 1, 0.1);
    // A health check has to see the recovery, or the two outages count as one.
    job.run_traffic_for(0.3);
    let fault_time = Instant::now();
    job.inject_fault((SENDER, 0), fault);
    let error = job.wait_for_error();
    assert!(
        fault_time.elapsed() >= Duration::from_secs(3),
        "error returned too early, after {:?}",
        fault_time.elapsed()
    );
    assert_contains(&error.reason, &["mlx5_0", "PEER_TIMEOUT", "REQUIRE_RDMA", expected_text]);
}

/// Failback resets the `NCCL_RUSTNET_DEGRADED_LIMIT` timer.
fn assert_degraded_limit_expires(job: &mut Job) {
    job.inject_fault((SENDER, 0), PortDown);
    job.wait_for_path(TCP);
    job.clear_faults();
    job.wait_for_path(FIRST_RAIL);
    let fault_time = Instant::now();
    job.inject_fault((SENDER, 0), PortDown);
    assert_contains(&job.wait_for_error().reason, &["NCCL_RUSTNET_DEGRADED_LIMIT", "over TCP"]);
    assert!(
        fault_time.elapsed() >= Duration::from_secs(5),
        "error returned too early, after {:?}",
        fault_time.elapsed()
    );
}

fn assert_degraded_limit_needs_no_control_channel(job: &mut Job) {
    job.inject_fault((SENDER, 0), PortDown);
    job.wait_for_path(&[(1, 1)]);
    job.inject_network_fault(NetworkFault::CarrierLoss((SENDER, 0)));
    assert_contains(&job.wait_for_error().reason, &["NCCL_RUSTNET_DEGRADED_LIMIT"]);
    job.clear_faults();
    job.host.peer().wait_for_exit();
}

/// The receiver keeps running, like a framework that never queries NCCL's async error.
fn create_ignored_error_case(fixture: Fixture) -> TestCase {
    let run_sender = |job: &mut Job| {
        job.inject_fault((SENDER, 0), PortDown);
        job.wait_for_error();
        job.close_comms();
    };
    let run_receiver = |job: &mut Job| {
        job.wait_for_error();
        thread::sleep(WAIT_TIMEOUT);
    };
    fixture
        .create_two_host_case("ignored_error_exits_process", run_sender, run_receiver)
        .expect_exit_code(1)
        .check_output(|hosts| {
            assert_contains(&hosts[SENDER].stderr, &["rustnet: the connection from", "mlx5_0"]);
            assert_contains(&hosts[RECEIVER].stderr, &["the connection from", "EXIT_AFTER_ERROR"]);
        })
}

fn abort_after_error(job: &mut Job) {
    job.wait_for_error();
    job.close_comms();
    thread::sleep(Duration::from_millis(1500));
}

/// Closes connections one by one during migration, so that each closes in a different state.
fn create_abort_case(aborting_host_index: usize) -> TestCase {
    let run_host = move |job: &mut Job| {
        job.host.peer().wait_at_barrier("traffic started");
        if job.host.index() == aborting_host_index {
            job.inject_fault((aborting_host_index, 0), PortDown);
            let mut closed_streams = Vec::new();
            for stream in job.streams.drain(..) {
                stream.comm.deregister_all_mrs();
                closed_streams.push((stream.read_all_buffers(), stream));
                thread::sleep(Duration::from_micros(500));
            }
            thread::sleep(Duration::from_millis(200));
            for (snapshot, stream) in closed_streams {
                assert!(
                    stream.read_all_buffers() == snapshot,
                    "memory was written after its abort"
                );
                stream.comm.close_comm();
            }
        } else {
            for stream in &mut job.streams {
                rustnet_test::wait_until("an error", || stream.advance_stream(true).err());
            }
            job.close_comms();
        }
        job.host.peer().wait_at_barrier("closed");
        let report = job.host.open_mock_nics().collect_report();
        assert_eq!((report.queue_pairs.len(), report.cq_count), (0, 0));
    };
    let fixture = Fixture::new_mock(1)
        .with_variant("16_connections", |fixture| fixture.connection_count = 16);
    fixture.create_two_host_case(
        &format!(
            "{}_abort_during_migration_releases_resources",
            ["sender", "receiver"][aborting_host_index]
        ),
        run_host,
        run_host,
    )
}
