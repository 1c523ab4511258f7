//! Failover on NICs with slow verbs, late flushes, reused QP numbers, dropped completions, and
//! loss of one flow.

use std::time::{Duration, Instant};

use mock_verbs::Device;
use rustnet_test::TestCase;

use crate::fault_injection::Fault::{Loss, PortDown};
use crate::fault_injection::{RECEIVER, SENDER, open_mock_nics};
use crate::fixture::{Fixture, Job, list_migrations};
use crate::migration::{FIRST_RAIL, create_failover_case};

pub fn list_cases() -> Vec<TestCase> {
    let fixtures = [
        create_fixture("slow_verbs", |hca| hca.verb_latency_us = 3000),
        create_fixture("late_flush", |hca| hca.flush_delay_ms = 50),
        create_fixture("reused_qp_numbers", |hca| hca.reuses_qp_numbers = true),
        create_fixture("dropped_completions", |hca| {
            (hca.drops_completions_in_error_state, hca.verb_latency_us) = (true, 3000);
        }),
    ];
    let mut cases = vec![
        Fixture::new_mock(2).create_case("blackholed_flow_gets_new_qp_on_same_nic", blackhole_flow),
    ];
    for fixture in fixtures {
        cases.extend([
            create_failover_case(&fixture, (SENDER, PortDown), &[(1, 0)]),
            create_failover_case(&fixture, (RECEIVER, Loss(100)), &[(1, 1)]),
            fixture.create_case("fence_under_traffic_loses_no_message", change_pkey),
        ]);
    }
    cases
}

/// Two InfiniBand NICs on each host, all on one switch.
fn create_fixture(name: &str, configure_hca: fn(&mut Device)) -> Fixture {
    Fixture::new_mock(2).with_variant(name, |_| {}).configure_hcas(
        |(host_index, rail_index), hca| {
            *hca = Device::new_infiniband(&hca.name, (16 * host_index + rail_index) as u8);
            configure_hca(hca);
        },
    )
}

/// The receiver fences while its QPs still carry traffic: a limited member reaches a full one.
fn change_pkey(job: &mut Job) {
    for pkey in [0x7fff, 0xffff] {
        let migration_count = list_migrations().len();
        job.modify_hca((RECEIVER, 0), |hca| hca.ports[0].pkeys = vec![pkey]);
        job.wait_until("a migration", |_| list_migrations().len() > migration_count);
        job.wait_for_path(FIRST_RAIL);
    }
}

/// Drops every packet of the QPs in use, and none of later QPs.
fn blackhole_flow(job: &mut Job) {
    let qps = open_mock_nics(job.host.scratch_dir(), RECEIVER).collect_report().queue_pairs;
    job.modify_hca((RECEIVER, 0), |hca| {
        hca.ports[0].blackholed_qps = qps.iter().map(|qp| qp.qp_num).collect();
    });
    let fault_time = Instant::now();
    job.wait_for_path(FIRST_RAIL);
    let stall_duration = fault_time.elapsed();
    println!("stalled for {stall_duration:?}");
    assert!(
        stall_duration < Duration::from_secs(6) && list_migrations().len() == 1,
        "{stall_duration:?}"
    );
}
