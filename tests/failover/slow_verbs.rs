//! Staging and flushes must make no slow verbs call on a thread that holds a comm's lock.

use rustnet_test::TestCase;

use crate::fault_injection::Fault::{Loss, PortDown};
use crate::fault_injection::{RECEIVER, SENDER, open_mock_nics};
use crate::fixture::{Fixture, GdrLevel, Job, get_pci_path_on_switch};
use crate::migration::FIRST_RAIL;

/// Long enough that requests are polled while they wait.
const VERB_LATENCY_US: u32 = 3000;

pub fn list_cases() -> Vec<TestCase> {
    let fixture = Fixture::new_mock(2).with_gpu(GdrLevel::Default);
    let grouped_fixture =
        fixture.clone().with_variant("grouped", |fixture| fixture.traffic.group_size = 4);
    // A bounce buffer of over 4 MiB is registered and deregistered for each message.
    let large_fixture = fixture
        .clone()
        .with_variant("large", |fixture| fixture.traffic.max_message_bytes = (4 << 20) + 128);
    let flush_fixture = fixture
        .with_variant("ampere", |fixture| fixture.traffic.needs_flush = true)
        .configure_hcas(|(_, rail_index), hca| {
            (hca.pci_path, hca.needs_flush) = (Some(get_pci_path_on_switch(rail_index)), true);
        });
    vec![
        grouped_fixture.create_case("staging_verbs_run_in_background", |job| {
            start_staging(job);
            // The event replaces the loopback QP.
            job.modify_hca((RECEIVER, 0), |hca| hca.ports[0].pkeys.push(0x8001));
            job.wait_for_traffic();
            job.clear_faults();
            job.wait_for_path(FIRST_RAIL);
            assert_verbs_ran_in_background(job);
        }),
        large_fixture.create_case("staging_verbs_run_in_background", |job| {
            start_staging(job);
            assert_verbs_ran_in_background(job);
        }),
        flush_fixture.create_case("flush_verbs_run_in_background", |job| {
            enable_verb_latency(job);
            job.inject_fault((RECEIVER, 0), PortDown);
            job.wait_for_path(&[(1, 1)]);
            assert_verbs_ran_in_background(job);
        }),
    ]
}

fn enable_verb_latency(job: &Job) {
    for nic in [(SENDER, 0), (SENDER, 1), (RECEIVER, 0), (RECEIVER, 1)] {
        job.modify_hca(nic, |hca| hca.verb_latency_us = VERB_LATENCY_US);
    }
}

/// Moves traffic to the NICs that are beyond the GPUDirect level. The first NICs stage it.
fn start_staging(job: &mut Job) {
    enable_verb_latency(job);
    job.inject_fault((RECEIVER, 0), Loss(100));
    job.wait_for_path(&[(1, 1)]);
}

fn assert_verbs_ran_in_background(job: &Job) {
    const BACKGROUND_THREADS: [&str; 3] = ["rustnet-memory", "rustnet-staging", "rustnet-verbs"];
    let [sender_threads, receiver_threads] = [SENDER, RECEIVER].map(|host_index| {
        open_mock_nics(job.host.scratch_dir(), host_index).collect_report().slow_verb_threads
    });
    for name in sender_threads.union(&receiver_threads) {
        assert!(
            BACKGROUND_THREADS.contains(&name.as_str()),
            "thread {name} made a slow verbs call"
        );
    }
    assert!(receiver_threads.contains("rustnet-memory"), "{receiver_threads:?}");
}
