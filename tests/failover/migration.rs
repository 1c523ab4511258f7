//! Failover from a failed rail, and failback after it recovers.

use std::thread;
use std::time::{Duration, Instant};

use mock_verbs::{Device, Gid};
use rustnet::sys::get_host_name;
use rustnet_host::log;
use rustnet_test::{TestCase, assert_contains};

use crate::fault_injection::Fault::{self, Congestion, Loss, NoAddress, PortDown};
use crate::fault_injection::{Nic, RECEIVER, SENDER, open_mock_nics};
use crate::fixture::{Fixture, Job, get_active_nics, list_migrations};

pub const TCP: &[(usize, usize)] = &[];
pub const FIRST_RAIL: &[(usize, usize)] = &[(0, 0)];
const BOTH_RAILS: &[(usize, usize)] = &[(0, 0), (1, 1)];

/// Injects `fault` on the first rail of `host_index`, and expects failover to `fallback_path`, then
/// failback.
pub fn create_failover_case(
    fixture: &Fixture,
    (host_index, fault): (usize, Fault),
    fallback_path: &'static [(usize, usize)],
) -> TestCase {
    let path_name = if fallback_path.is_empty() { "tcp" } else { "other_nic" };
    let fault_name = match fault {
        PortDown => "port_down".into(),
        Loss(percent) => format!("loss_{percent}"),
        NoAddress => "address_removal".into(),
        Congestion => "congestion".into(),
    };
    let host_name = ["sender", "receiver"][host_index];
    let name = format!("{host_name}_{fault_name}_fails_over_to_{path_name}");
    fixture.create_case(&name, move |job| {
        job.inject_fault((host_index, 0), fault);
        job.wait_for_path(fallback_path);
        job.clear_faults();
        job.wait_for_path(if job.fixture.is_fused { BOTH_RAILS } else { FIRST_RAIL });
    })
}

pub fn list_cases() -> Vec<TestCase> {
    let [one_nic_fixture, two_nic_fixture] = [1, 2].map(Fixture::new_mock);
    let [two_infiniband_fixture, eight_nic_fixture] = [2, 8].map(|rail_count| {
        Fixture::new_mock(rail_count).with_variant("infiniband", |_| {}).configure_hcas(
            |(host_index, rail_index), hca| {
                *hca = Device::new_infiniband(&hca.name, (16 * host_index + rail_index) as u8);
            },
        )
    });
    let [one_rxe_fixture, two_rxe_fixture] = [1, 2].map(Fixture::new_soft_roce);
    let many_connection_fixture =
        one_nic_fixture.clone().with_variant("64_connections", |fixture| {
            (fixture.connection_count, fixture.traffic.max_message_bytes) = (64, 4096);
        });
    let no_retry_fixture =
        one_nic_fixture.clone().set_env("NCCL_IB_TIMEOUT", 1).set_env("NCCL_IB_RETRY_CNT", 0);
    vec![
        create_failover_case(&one_rxe_fixture, (SENDER, PortDown), TCP),
        create_failover_case(&one_rxe_fixture, (RECEIVER, NoAddress), TCP),
        create_failover_case(&one_rxe_fixture, (SENDER, Loss(100)), TCP),
        create_failover_case(&two_rxe_fixture, (RECEIVER, PortDown), &[(1, 1)]),
        create_failover_case(&two_rxe_fixture.with_fused_nics(), (RECEIVER, Loss(100)), &[(1, 1)]),
        one_rxe_fixture
            .create_case("congestion_causes_no_failover", assert_congestion_is_tolerated),
        create_failover_case(&one_nic_fixture, (RECEIVER, PortDown), TCP),
        create_failover_case(&one_nic_fixture, (SENDER, NoAddress), TCP),
        create_failover_case(&one_nic_fixture, (RECEIVER, Loss(100)), TCP),
        create_failover_case(&two_nic_fixture, (SENDER, PortDown), &[(1, 1)]),
        create_failover_case(&two_nic_fixture, (RECEIVER, NoAddress), &[(1, 1)]),
        create_failover_case(
            &two_nic_fixture.clone().with_fused_nics(),
            (RECEIVER, PortDown),
            &[(1, 1)],
        ),
        eight_nic_fixture
            .create_case("packet_loss_fails_over_directly_to_other_nic", assert_direct_failover),
        one_nic_fixture
            .create_case("congestion_causes_no_failover", assert_congestion_is_tolerated),
        one_nic_fixture.create_case("qp_error_on_either_side_fails_over", fail_qp_on_each_host),
        two_infiniband_fixture
            .create_case("fatal_device_error_on_either_side_fails_over", fail_device_on_each_host),
        one_nic_fixture.create_case("lost_acks_cause_no_duplicates", drop_acks),
        one_nic_fixture.create_case("late_writes_on_old_path_are_fenced", delay_writes),
        two_nic_fixture
            .create_case("second_fault_during_migration_fails_over_to_tcp", inject_second_fault),
        one_nic_fixture.create_case("unpolled_sender_migrates", |job| {
            job.inject_fault((RECEIVER, 0), PortDown);
            rustnet_test::wait_until("a migration", || list_migrations().pop());
        }),
        one_nic_fixture.create_two_host_case(
            "unpolled_receiver_migrates",
            migrate_with_unpolled_receiver,
            |job| {
                job.host.peer().wait_at_barrier("idle");
                job.host.peer().wait_at_barrier("migrated");
                job.finish_streams();
            },
        ),
        Fixture::new_mock(1)
            .configure_hcas(|(host_index, _), hca| {
                hca.ports[0].gids.insert(1, Gid::new_v2(&format!("fe80::{}", host_index + 1)));
            })
            .create_case("flapping_rail_doubles_failback_backoff", assert_failback_backoff),
        many_connection_fixture.create_case(
            "port_down_migrates_all_with_deduplicated_warnings",
            assert_all_connections_migrate,
        ),
        no_retry_fixture.create_case("exceeded_retry_count_fails_over", |job| {
            job.inject_fault((SENDER, 0), Loss(5));
            job.wait_until("a migration", |_| !list_migrations().is_empty());
            assert_contains(&list_migrations()[0], &["mlx5_0", "retry"]);
            job.run_traffic_for(1.5);
        }),
    ]
}

fn assert_direct_failover(job: &mut Job) {
    job.inject_fault((RECEIVER, 0), Loss(100));
    job.wait_for_path(&[(1, 1)]);
    assert_eq!(list_migrations().len(), 1);
}

fn assert_congestion_is_tolerated(job: &mut Job) {
    job.inject_fault((RECEIVER, 0), Congestion);
    job.run_traffic_for(3.0);
    job.wait_for_traffic();
    job.clear_faults();
    assert_eq!(list_migrations(), [""; 0]);
}

fn fail_qp_on_each_host(job: &mut Job) {
    for host_index in [SENDER, RECEIVER] {
        let nics = open_mock_nics(job.host.scratch_dir(), host_index);
        nics.fail_queue_pair(nics.collect_report().queue_pairs[0].qp_num);
        job.wait_for_path(TCP);
        job.wait_for_path(FIRST_RAIL);
    }
}

fn fail_device_on_each_host(job: &mut Job) {
    job.modify_hca((SENDER, 0), |hca| hca.is_fatal = true);
    job.wait_for_path(&[(1, 0)]);
    job.modify_hca((RECEIVER, 0), |hca| hca.is_fatal = true);
    job.wait_for_path(&[(1, 1)]);
    assert_contains(
        &log::find_records("fatal device error")[0].text,
        &["mlx5_0", &get_host_name()],
    );
}

fn drop_acks(job: &mut Job) {
    job.modify_hca((RECEIVER, 0), |hca| hca.ports[0].loses_acks = true);
    job.wait_for_path(TCP);
}

fn delay_writes(job: &mut Job) {
    job.modify_hca((RECEIVER, 0), |hca| hca.ports[0].delay_ms = u32::MAX);
    job.wait_for_path(TCP);
    job.modify_hca((RECEIVER, 0), |hca| hca.ports[0].delay_ms = 0);
    job.wait_for_traffic();
}

/// The failover target starts dropping packets just as both sides detect the first fault.
fn inject_second_fault(job: &mut Job) {
    let failed_nics: [Nic; 2] = [(SENDER, 0), (RECEIVER, 0)];
    job.modify_hca((RECEIVER, 1), |hca| hca.ports[0].delay_ms = 100);
    failed_nics.into_iter().for_each(|nic| job.inject_fault(nic, PortDown));
    thread::sleep(Duration::from_millis(50));
    job.inject_fault((SENDER, 1), Loss(100));
    job.wait_for_path(TCP);
    job.clear_faults();
    job.wait_for_path(FIRST_RAIL);
}

fn migrate_with_unpolled_receiver(job: &mut Job) {
    job.host.peer().wait_at_barrier("idle");
    job.inject_fault((RECEIVER, 0), PortDown);
    job.wait_until("a migration", |_| get_active_nics().is_some());
    job.host.peer().wait_at_barrier("migrated");
    job.finish_streams();
}

/// The port has several GIDs, and none of them may bypass the failback backoff.
fn assert_failback_backoff(job: &mut Job) {
    for backoff in [1, 2, 4].map(Duration::from_secs) {
        let fault_time = Instant::now();
        job.inject_fault((SENDER, 0), PortDown);
        job.wait_for_path(TCP);
        job.clear_faults();
        job.wait_for_path(FIRST_RAIL);
        assert!(
            fault_time.elapsed() >= backoff,
            "failback after {:?}, expected at least {backoff:?}",
            fault_time.elapsed()
        );
    }
}

fn assert_all_connections_migrate(job: &mut Job) {
    job.inject_fault((SENDER, 0), PortDown);
    job.wait_for_path(TCP);
    job.clear_faults();
    job.wait_until("every connection", |job| {
        job.host.open_mock_nics().collect_report().queue_pairs.len() == 64
    });
    job.wait_for_path(FIRST_RAIL);
    let (migrations, endpoints_label) =
        (list_migrations(), format!("failover 1, {0} -> {0}", get_host_name()));
    assert_contains(
        &migrations[0],
        &[&endpoints_label, "mlx5_0 (", "not active", "migrated to TCP"],
    );
    // Either side may detect the fault first, and each reports a different reason.
    assert!(migrations.len() <= 8, "{migrations:#?}");
    assert!(
        log::get_records().iter().all(|record| !record.is_warning()),
        "a migration must not log at NCCL's WARN level"
    );
}
