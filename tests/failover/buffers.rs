//! Migration with GPU buffers, and with each kind of receive.

use mock_verbs::{Device, GpuFault};
use rustnet_test::{TestCase, assert_contains, wait_until};

use crate::fault_injection::Fault::{Loss, PortDown};
use crate::fault_injection::{RECEIVER, SENDER, open_mock_nics};
use crate::fixture::{Fixture, GdrLevel, Job, get_pci_path_on_switch, list_migrations};
use crate::migration::{FIRST_RAIL, TCP, create_failover_case};

pub fn list_cases() -> Vec<TestCase> {
    let use_large_messages = |fixture: Fixture| {
        fixture.with_variant("large", |fixture| fixture.traffic.max_message_bytes = 3 << 20)
    };
    let adaptive_routing_fixture =
        Fixture::new_mock(2).configure_hcas(|_, hca| hca.has_adaptive_routing = true);
    let mut cases = vec![
        create_failover_case(
            &use_grouped_receives(Fixture::new_soft_roce(1)),
            (RECEIVER, PortDown),
            TCP,
        ),
        create_failover_case(
            &use_polled_receives(Fixture::new_soft_roce(2)),
            (SENDER, PortDown),
            &[(1, 1)],
        ),
        create_failover_case(
            &use_large_messages(adaptive_routing_fixture.with_fused_nics()),
            (SENDER, PortDown),
            &[(1, 1)],
        ),
    ];
    cases.push(Fixture::new_mock(2).with_gpu(GdrLevel::Default).create_case(
        "sender_nic_beyond_gdr_level_is_never_given_gpu_memory",
        |job| {
            job.inject_fault((SENDER, 0), PortDown);
            job.wait_for_path(&[(1, 1)]);
            let report = job.host.open_mock_nics().collect_report();
            let mrs = report.registrations.iter().filter(|mr| mr.is_gpu && mr.device == "mlx5_1");
            assert_eq!((mrs.count(), report.devices["mlx5_1"].gpu_bytes_sent), (0, 0));
        },
    ));
    cases.push(create_spare_nic_case());
    for gdr_level in [GdrLevel::Default, GdrLevel::Sys] {
        cases.extend(
            [false, true]
                .into_iter()
                .flat_map(|needs_flush| create_simple_cases(gdr_level, needs_flush)),
        );
        cases.extend(create_polled_cases(gdr_level));
    }
    cases
}

/// A NIC of the other link layer is a spare, and is not reported to NCCL.
fn create_spare_nic_case() -> TestCase {
    let fixture = Fixture::new_mock(2).with_gpu(GdrLevel::Default).configure_hcas(
        |(host_index, rail_index), hca| {
            if rail_index == 0 {
                *hca = Device::new_infiniband(&hca.name, 16 * host_index as u8);
            }
            hca.pci_path = Some(get_pci_path_on_switch(rail_index));
        },
    );
    fixture.create_case("spare_nic_is_tested_before_any_fault", |job| {
        assert_eq!(job.streams[0].comm.net.get_device_count().unwrap(), 1);
        let devices = job.host.open_mock_nics().collect_report().devices;
        assert!(devices.values().all(|counters| counters.gpu_bytes_sent > 0));
    })
}

fn use_grouped_receives(fixture: Fixture) -> Fixture {
    fixture.with_variant("grouped", |fixture| fixture.traffic.group_size = 8)
}

fn use_polled_receives(fixture: Fixture) -> Fixture {
    fixture.with_variant("polled", |fixture| fixture.traffic.is_gpu_polled = true)
}

/// Protocols LL and LL128.
fn create_polled_cases(gdr_level: GdrLevel) -> [TestCase; 2] {
    let [one_nic_fixture, two_nic_fixture] = [1, 2]
        .map(|rail_count| use_polled_receives(Fixture::new_mock(rail_count).with_gpu(gdr_level)));
    let cross_switch_nic_fixture =
        two_nic_fixture.configure_hcas(|(_, rail_index), hca| hca.tears_lines = rail_index == 1);
    [
        create_failover_case(&one_nic_fixture, (SENDER, PortDown), TCP),
        cross_switch_nic_fixture.create_case("failover_to_nic_behind_cpu_uses_staging", |job| {
            assert_failover_to_second_nic(job, false)
        }),
    ]
}

/// Protocol Simple, on Ampere if `needs_flush`, and else on Hopper.
fn create_simple_cases(gdr_level: GdrLevel, needs_flush: bool) -> Vec<TestCase> {
    let [one_nic_fixture, two_nic_fixture] = [1, 2].map(|rail_count| {
        let name = if needs_flush { "ampere" } else { "hopper" };
        let fixture = Fixture::new_mock(rail_count)
            .with_gpu(gdr_level)
            .with_variant(name, |fixture| fixture.traffic.needs_flush = needs_flush);
        fixture.configure_hcas(|_, hca| hca.needs_flush = needs_flush)
    });
    let same_switch_fixture = two_nic_fixture.clone().configure_hcas(|(_, rail_index), hca| {
        hca.pci_path = Some(get_pci_path_on_switch(rail_index));
        hca.needs_flush = needs_flush;
    });
    vec![
        create_failover_case(
            &use_grouped_receives(one_nic_fixture.clone()),
            (RECEIVER, PortDown),
            TCP,
        ),
        create_failover_case(&two_nic_fixture, (SENDER, PortDown), &[(1, 1)]),
        create_failover_case(&two_nic_fixture, (RECEIVER, Loss(100)), &[(1, 1)]),
        one_nic_fixture.create_case("staging_survives_loopback_port_down", |job| {
            job.inject_fault((RECEIVER, 0), Loss(100));
            job.wait_for_path(TCP);
            assert!(is_nic_writing_to_gpu(job, 0), "staging must use RDMA loopback");
            for host_index in [SENDER, RECEIVER] {
                job.inject_fault((host_index, 0), PortDown);
                job.wait_for_traffic();
            }
            job.modify_hca((RECEIVER, 0), |hca| hca.ports[0].is_active = true);
            wait_until("staging by RDMA loopback after the port recovers", || {
                is_nic_writing_to_gpu(job, 0).then_some(())
            });
        }),
        one_nic_fixture.create_case("staging_and_flush_survive_fatal_device_error", |job| {
            job.inject_fault((RECEIVER, 0), Loss(100));
            job.wait_for_path(TCP);
            for host_index in [SENDER, RECEIVER] {
                job.modify_hca((host_index, 0), |hca| hca.is_fatal = true);
                job.wait_for_traffic();
            }
        }),
        same_switch_fixture.create_case("failover_to_nic_on_gpu_switch_uses_gpudirect", |job| {
            assert_failover_to_second_nic(job, true)
        }),
        two_nic_fixture.create_two_host_case(
            "protection_error_is_reported_without_failover",
            |job| {
                job.modify_hca((SENDER, 0), |hca| hca.gpu_fault = Some(GpuFault::ProtectionError));
                assert_contains(&job.wait_for_error().reason, &["mlx5_0", "protection error"]);
                assert_eq!(list_migrations(), [""; 0]);
            },
            |job| assert_contains(&job.wait_for_error().reason, &["protection error"]),
        ),
    ]
}

fn is_nic_writing_to_gpu(job: &mut Job, rail_index: usize) -> bool {
    let get_gpu_bytes = |job: &Job| {
        let devices = open_mock_nics(job.host.scratch_dir(), RECEIVER).collect_report().devices;
        devices[&job.fixture.injector.get_device_name((RECEIVER, rail_index))].gpu_bytes_received
    };
    let initial_gpu_bytes = get_gpu_bytes(job);
    job.wait_for_traffic();
    job.wait_for_traffic();
    get_gpu_bytes(job) > initial_gpu_bytes
}

fn assert_failover_to_second_nic(job: &mut Job, expects_gpudirect: bool) {
    job.inject_fault((RECEIVER, 0), PortDown);
    job.wait_for_path(&[(1, 1)]);
    assert_eq!(is_nic_writing_to_gpu(job, 1), expects_gpudirect);
    job.clear_faults();
    job.wait_for_path(FIRST_RAIL);
    assert!(is_nic_writing_to_gpu(job, 0));
}
