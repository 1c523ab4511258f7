//! Failover of many connections that share a route, and of routes that are slow to fail.

use std::time::{Duration, Instant};
use std::{env, fs, thread};

use mock_verbs::{Device, Gid};
use rustnet_test::{TestCase, assert_contains};

use crate::fault_injection::Fault::{Loss, PortDown};
use crate::fault_injection::{RECEIVER, SENDER, open_mock_nics};
use crate::fixture::{Fixture, Job, list_migrations};
use crate::migration::{FIRST_RAIL, create_failover_case};
use crate::stream::{MAX_INFLIGHT_ROUNDS, Stream};

pub fn list_cases() -> Vec<TestCase> {
    let connection_count = env::var("RUSTNET_TEST_CONNECTIONS").map_or(256, |count_text| {
        count_text.parse().expect("RUSTNET_TEST_CONNECTIONS must be an integer")
    });
    let mut many_connections_fixture =
        set_connection_count(create_switched_fixture(), connection_count);
    // The harness would store and print about 20 debug events for each migration.
    many_connections_fixture.envs =
        many_connections_fixture.envs.map(|env| env.unset("NCCL_DEBUG"));
    vec![
        set_connection_count(create_isolated_fixture(1000), 16)
            .create_case("rtr_timeout_blocks_once_for_all", assert_rtr_blocks_once),
        set_connection_count(create_isolated_fixture(12_000), 2).create_kill_case(
            "blocked_rtr_does_not_delay_dead_peer_detection",
            (SENDER, kill_during_blocked_rtr),
            assert_dead_peer_is_detected,
        ),
        many_connections_fixture.create_case("zero_latency_verbs_migrate_all_connections", |job| {
            _ = measure_failover_duration(job, Duration::ZERO)
        }),
        many_connections_fixture.create_case("slow_verbs_run_in_parallel", assert_parallel_verbs),
        many_connections_fixture
            .create_case("idle_connections_sleep_until_failback", assert_idle_connections_sleep),
        create_failover_case(&create_distant_fixture(), (SENDER, PortDown), &[(2, 0)]),
        create_failover_case(&create_distant_fixture(), (RECEIVER, PortDown), &[(2, 2)]),
        create_switched_fixture().create_two_host_case(
            "data_calls_wait_for_no_verb",
            assert_data_calls_do_not_block,
            assert_data_calls_do_not_block,
        ),
        create_switched_fixture()
            .create_case("lossy_rail_stays_unused_until_repaired", assert_lossy_rail_is_avoided),
        Fixture::new_mock(1).set_env("NCCL_RUSTNET_REQUIRE_RDMA", 1).create_case(
            "qps_survive_port_down_while_no_path_replaces_them",
            assert_qps_survive_port_down,
        ),
    ]
}

fn set_connection_count(fixture: Fixture, connection_count: usize) -> Fixture {
    fixture.with_variant(&format!("{connection_count}_connections"), |fixture| {
        (fixture.connection_count, fixture.traffic.max_message_bytes) = (connection_count, 1024);
    })
}

/// Two InfiniBand NICs on each host, all on one switch.
fn create_switched_fixture() -> Fixture {
    Fixture::new_mock(2).with_variant("switched", |_| {}).configure_hcas(
        |(host_index, rail_index), hca| {
            *hca = Device::new_infiniband(&hca.name, (16 * host_index + rail_index) as u8);
        },
    )
}

/// Three InfiniBand NICs on each host, of which the first and the last share a PCIe switch.
fn create_distant_fixture() -> Fixture {
    Fixture::new_mock(3).with_variant("nearest_last", |_| {}).configure_hcas(
        |(host_index, rail_index), hca| {
            *hca = Device::new_infiniband(&hca.name, (16 * host_index + rail_index) as u8);
            // Devices are listed in PCI order, which a hypervisor's bus numbers need not follow.
            let switch_path =
                ["0000:80:01.0/0000:81:00.0", "0000:80:02.0/0000:85:00.0"][rail_index % 2];
            hca.pci_path = Some(
                format!("pci0000:80/{switch_path}/0000:82:0{rail_index}.0/0000:9{rail_index}:00.0")
                    .into(),
            );
        },
    )
}

/// Two RoCE rails on one subnet with no link between them, so a transition to RTR across rails
/// blocks for `route_timeout_ms` and fails.
fn create_isolated_fixture(route_timeout_ms: u32) -> Fixture {
    Fixture::new_mock(2).with_variant("isolated", |_| {}).configure_hcas(
        |(host_index, rail_index), hca| {
            let port = &mut hca.ports[0];
            // The first candidate of a failover keeps the receiver's port, and so crosses rails.
            port.gids
                .insert(3, Gid::new_v2(&format!("10.77.0.{}", 10 * rail_index + host_index + 1)));
            (port.network, port.resolves_routes) = (rail_index as u32, true);
            port.route_timeout_ms = route_timeout_ms;
        },
    )
}

fn assert_rtr_blocks_once(job: &mut Job) {
    let fault_time = Instant::now();
    job.inject_fault((SENDER, 0), PortDown);
    job.wait_for_path(&[(1, 1)]);
    let stall_duration = fault_time.elapsed();
    assert!(
        (1..6).contains(&stall_duration.as_secs()),
        "16 connections stalled for {stall_duration:?}"
    );
}

fn kill_during_blocked_rtr(job: &mut Job) {
    job.host.peer().wait_at_barrier("traffic started");
    job.inject_fault((SENDER, 0), PortDown);
    job.run_traffic_for(1.0);
    job.host.peer().wait_at_barrier("blocked");
    thread::sleep(Duration::MAX);
}

fn assert_dead_peer_is_detected(job: &mut Job) {
    job.host.peer().wait_at_barrier("traffic started");
    job.host.peer().wait_at_barrier("blocked");
    let kill_time = Instant::now();
    job.host.peer().kill_process();
    assert_contains(&job.wait_for_error().reason, &["process has ended"]);
    assert!(kill_time.elapsed() < Duration::from_secs(6), "took {:?}", kill_time.elapsed());
}

/// Completes the sends in flight, and posts no more.
fn pause_traffic(job: &mut Job) {
    for _ in 0..10 {
        thread::sleep(Duration::from_millis(100));
        job.streams.iter_mut().try_for_each(|stream| stream.advance_stream(false)).unwrap();
    }
}

/// Takes the sender's port down while each verb takes `verb_latency`, and returns the time until
/// every connection has completed a send.
fn measure_failover_duration(job: &mut Job, verb_latency: Duration) -> Duration {
    let set_latency = |job: &Job, latency: Duration| {
        for nic in [(SENDER, 0), (SENDER, 1), (RECEIVER, 0), (RECEIVER, 1)] {
            job.modify_hca(nic, |hca| hca.verb_latency_us = latency.as_micros() as u32);
        }
    };
    pause_traffic(job);
    set_latency(job, verb_latency);
    let round_counts = Vec::from_iter(job.streams.iter().map(|stream| stream.round_count()));
    let stderr_path = job.host.scratch_dir().join(format!("host{SENDER}/stderr"));
    let (initial_cpu_time, fault_time) = (read_plugin_cpu_time(), Instant::now());
    let first_migration_thread = thread::spawn(move || {
        rustnet_test::wait_until("a migration", || {
            fs::read_to_string(&stderr_path).unwrap().contains(" migrated to ").then_some(())
        });
        fault_time.elapsed()
    });
    job.inject_fault((SENDER, 0), PortDown);
    let mut stalled_streams = Vec::from_iter(job.streams.iter_mut().zip(round_counts));
    rustnet_test::wait_until("a send on every connection", || {
        thread::sleep(Duration::from_millis(20));
        stalled_streams.retain_mut(|(stream, round_count)| {
            stream.advance_stream(true).unwrap();
            stream.round_count() == *round_count
        });
        stalled_streams.is_empty().then_some(())
    });
    let (last_stall_duration, first_stall_duration) =
        (fault_time.elapsed(), first_migration_thread.join().unwrap());
    let cpu_time = read_plugin_cpu_time() - initial_cpu_time;
    println!(
        "verbs of {verb_latency:?}: first {first_stall_duration:?}, last {last_stall_duration:?}, \
         CPU time of the sender's plugin threads {cpu_time:?}"
    );
    set_latency(job, Duration::ZERO);
    for (host_index, expected_device) in [(SENDER, "mlx5_1"), (RECEIVER, "mlx5_0")] {
        let qps = open_mock_nics(job.host.scratch_dir(), host_index).collect_report().queue_pairs;
        let moved_qp_count = qps.iter().filter(|qp| qp.device == expected_device).count();
        assert!(moved_qp_count >= job.streams.len(), "{moved_qp_count} QPs on {expected_device}");
    }
    last_stall_duration
}

fn assert_parallel_verbs(job: &mut Job) {
    // At least this many verbs of each connection run on the sender.
    const SENDER_VERB_COUNT: u32 = 7;
    let verb_latency = Duration::from_micros(if job.streams.len() > 256 { 300 } else { 10_000 });
    let serial_duration = verb_latency * SENDER_VERB_COUNT * job.streams.len() as u32;
    let stall_duration = measure_failover_duration(job, verb_latency);
    assert!(
        stall_duration < serial_duration * 2 / 3,
        "the last connection moved after {stall_duration:?}"
    );
}

/// Both hosts move to their second NIC, so both destroy QPs, create QPs and register their buffers.
fn assert_data_calls_do_not_block(job: &mut Job) {
    const VERB_LATENCY: Duration = Duration::from_millis(600);
    let host_index = job.host.index();
    let set_latency = |job: &Job, latency: Duration| {
        for nic in [(host_index, 0), (host_index, 1)] {
            job.modify_hca(nic, |hca| hca.verb_latency_us = latency.as_micros() as u32);
        }
    };
    job.host.peer().wait_at_barrier("traffic started");
    set_latency(job, VERB_LATENCY);
    job.inject_fault((host_index, 0), PortDown);
    job.host.peer().wait_at_barrier("ports are down");
    let target_round_count = job.streams[0].round_count() + 2 * MAX_INFLIGHT_ROUNDS;
    let mut max_call_duration = Duration::ZERO;
    rustnet_test::wait_until("traffic", || {
        let start_time = Instant::now();
        job.streams[0].advance_stream(true).unwrap();
        max_call_duration = max_call_duration.max(start_time.elapsed());
        (job.streams[0].round_count() >= target_round_count).then_some(())
    });
    assert!(max_call_duration < VERB_LATENCY * 9 / 10, "a data call took {max_call_duration:?}");
    set_latency(job, Duration::ZERO);
    job.finish_streams();
}

/// Returns the CPU time of the plugin's threads in this process.
fn read_plugin_cpu_time() -> Duration {
    let read_thread_time = |task: fs::DirEntry| {
        let read_file = |name| fs::read_to_string(task.path().join(name)).ok();
        read_file("comm").filter(|name| name.starts_with("rustnet"))?;
        read_file("schedstat")?.split(' ').next()?.parse().ok().map(Duration::from_nanos)
    };
    fs::read_dir("/proc/self/task").unwrap().flatten().filter_map(read_thread_time).sum()
}

fn assert_idle_connections_sleep(job: &mut Job) {
    const SAMPLE_DURATION: Duration = Duration::from_secs(3);
    measure_failover_duration(job, Duration::ZERO);
    // After a mere pause, a send that was not accepted would count as pending.
    job.streams.iter_mut().for_each(Stream::stop_posting);
    job.wait_until("the last sends", |job| job.streams.iter().all(|stream| stream.has_ended));
    thread::sleep(Duration::from_secs(2));
    let initial_cpu_time = read_plugin_cpu_time();
    thread::sleep(SAMPLE_DURATION);
    let cpu_time = read_plugin_cpu_time() - initial_cpu_time;
    println!("{cpu_time:?} of CPU time in {SAMPLE_DURATION:?}");
    assert!(!initial_cpu_time.is_zero() && cpu_time < SAMPLE_DURATION / 50, "{cpu_time:?}");
    job.clear_faults();
    rustnet_test::wait_until("a failback of every connection, with no data call", || {
        thread::sleep(Duration::from_millis(200));
        let qps = job.host.open_mock_nics().collect_report().queue_pairs;
        qps.iter().all(|qp| qp.device == "mlx5_0").then_some(())
    });
}

/// The first alternate shares the lossy port, and has to be rejected too.
fn assert_lossy_rail_is_avoided(job: &mut Job) {
    job.inject_fault((RECEIVER, 0), Loss(2));
    job.wait_for_path(&[(1, 1)]);
    let migrations = list_migrations();
    job.run_traffic_for(8.0);
    assert_eq!(list_migrations(), migrations);
    job.clear_faults();
    job.wait_for_path(FIRST_RAIL);
}

/// A NIC's own retries are all that is left if the control channel is down too.
fn assert_qps_survive_port_down(job: &mut Job) {
    let list_qps = |job: &Job| {
        let qps = job.host.open_mock_nics().collect_report().queue_pairs;
        Vec::from_iter(qps.iter().map(|qp| (qp.qp_num, qp.state)))
    };
    let initial_qps = list_qps(job);
    job.inject_fault((SENDER, 0), PortDown);
    job.run_traffic_for(1.0);
    assert_eq!(list_qps(job), initial_qps);
    job.clear_faults();
    job.wait_for_traffic();
}
