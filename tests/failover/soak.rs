//! Repeated faults, which must cause no data loss and no resource leak.

use std::time::Duration;
use std::{env, fs, process};

use rustnet_host::log;
use rustnet_test::TestCase;

use crate::fault_injection::Fault::{NoAddress, PortDown};
use crate::fault_injection::{RECEIVER, SENDER, open_mock_nics};
use crate::fixture::{Fixture, GdrLevel, Job, WAIT_TIMEOUT, get_active_nics, list_migrations};

/// Enough NIC pairs that one is usually available, although each is in backoff after a fault.
const RAIL_COUNT: usize = 8;
const MAX_BACKOFF: Duration = Duration::from_secs(128);
/// The fault sequence repeats after this many faults.
const CYCLE_FAULT_COUNT: usize = 10;
/// Allows for the MRs on each NIC, the metrics of each pair of NICs, and heap fragmentation.
const MAX_RSS_GROWTH_KIB: usize = 1536;

pub fn list_cases() -> Vec<TestCase> {
    let fault_count = get_fault_count();
    let run_receiver = |job: &mut Job| {
        limit_log();
        job.host.peer().send_value(&process::id());
        job.finish_streams();
    };
    let create_case = |gdr_level| {
        let fixture = disable_malloc_caches(Fixture::new_mock(RAIL_COUNT))
            .with_gpu(gdr_level)
            .with_variant("grouped", |fixture| fixture.traffic.group_size = 2);
        fixture
            .create_two_host_case("soak", move |job| run_soak(job, fault_count), run_receiver)
            .with_timeout_seconds(60 + 3 * fault_count as u64)
    };
    [GdrLevel::Default, GdrLevel::Sys].map(create_case).into()
}

/// glibc keeps up to 240 KiB of freed chunks for each thread, and free pages in each arena. With 30
/// threads, that takes hundreds of faults to fill and would hide a leak of megabytes.
pub fn disable_malloc_caches(fixture: Fixture) -> Fixture {
    fixture.set_env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0:glibc.malloc.arena_max=1")
}

/// Stops the test host from keeping a copy of the log in the memory that is being measured.
pub fn limit_log() {
    log::retain_last_record(" migrated to ");
}

fn run_soak(job: &mut Job, fault_count: usize) {
    limit_log();
    let hosts = [(SENDER, process::id()), (RECEIVER, job.host.peer().receive_value())];
    // One fault of each kind on each host first creates the threads and buffers that persist.
    (0..CYCLE_FAULT_COUNT).for_each(|iteration_index| run_fault_cycle(job, iteration_index));
    let initial_resources = hosts.map(|host| measure_resources(job, host));
    (0..fault_count).for_each(|iteration_index| run_fault_cycle(job, iteration_index));
    for (host, (resource_counts, rss_kib)) in hosts.into_iter().zip(initial_resources) {
        let (final_counts, final_rss_kib) = measure_resources(job, host);
        println!(
            "after {fault_count} faults: counts {resource_counts:?} -> {final_counts:?}, RSS {rss_kib} -> {final_rss_kib} KiB"
        );
        assert!(
            final_counts
                .iter()
                .zip(resource_counts)
                .all(|(final_count, initial_count)| *final_count <= initial_count)
        );
        assert!(final_rss_kib < rss_kib + MAX_RSS_GROWTH_KIB);
    }
    job.finish_streams();
}

/// Injects a fault into the active path and recovers. Every fifth fault leaves only TCP.
fn run_fault_cycle(job: &mut Job, iteration_index: usize) {
    let (host_index, last_migration) = (iteration_index % 2, list_migrations().pop());
    open_mock_nics(job.host.scratch_dir(), host_index).clear_registrations();
    let active_rail_index =
        get_active_nics().map_or(0, |nics| nics[host_index]["mlx5_".len()..].parse().unwrap());
    match iteration_index % 5 {
        4 => (0..RAIL_COUNT)
            .for_each(|rail_index| job.inject_fault((host_index, rail_index), PortDown)),
        3 => job.inject_fault((host_index, active_rail_index), NoAddress),
        2 => {
            let nics = open_mock_nics(job.host.scratch_dir(), host_index);
            nics.collect_report().queue_pairs.iter().for_each(|qp| nics.fail_queue_pair(qp.qp_num));
        }
        _ => job.inject_fault((host_index, active_rail_index), PortDown),
    }
    job.wait_until("a migration", |_| list_migrations().pop() != last_migration);
    job.wait_for_traffic();
    job.clear_faults();
    wait_for_rdma(job);
    job.wait_for_traffic();
}

/// After hundreds of faults, every pair of NICs can be in its longest backoff.
fn wait_for_rdma(job: &mut Job) {
    let timeout = MAX_BACKOFF + WAIT_TIMEOUT;
    let is_on_rdma = |_: &Job| get_active_nics().is_some_and(|nics| !nics.is_empty());
    assert!(job.poll_with_timeout(timeout, is_on_rdma).unwrap(), "no failback within {timeout:?}");
}

/// Returns the counts of descriptors, threads, QPs and CQs, and the anonymous RSS in KiB.
/// Measures on TCP with every port down, when path selection holds no resources.
fn measure_resources(job: &mut Job, (host_index, pid): (usize, u32)) -> ([usize; 4], usize) {
    for rail_index in 0..RAIL_COUNT {
        [SENDER, RECEIVER]
            .into_iter()
            .for_each(|host_index| job.inject_fault((host_index, rail_index), PortDown));
    }
    job.wait_for_path(&[]);
    job.run_traffic_for(0.3);
    let ([descriptor_count, thread_count], rss_kib) = measure_process(pid);
    let report = open_mock_nics(job.host.scratch_dir(), host_index).collect_report();
    let resource_counts =
        [descriptor_count, thread_count, report.queue_pairs.len(), report.cq_count];
    job.clear_faults();
    wait_for_rdma(job);
    (resource_counts, rss_kib)
}

pub fn get_fault_count() -> usize {
    env::var("RUSTNET_TEST_CUTS").map_or(20, |fault_count| {
        fault_count.parse().expect("RUSTNET_TEST_CUTS must be an integer")
    })
}

/// Returns the counts of descriptors and threads, and the anonymous RSS in KiB.
///
/// It leaves out the TCP workers, whose bounded pool grows whenever all are busy.
pub fn measure_process(pid: u32) -> ([usize; 2], usize) {
    let list_entries = |directory| fs::read_dir(format!("/proc/{pid}/{directory}")).unwrap();
    let thread_count = list_entries("task")
        .filter_map(|task| fs::read_to_string(task.unwrap().path().join("comm")).ok())
        .filter(|thread_name| thread_name.trim() != "rustnet-tcp")
        .count();
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let rss_text =
        status.split("RssAnon:").nth(1).and_then(|suffix| suffix.split_whitespace().next());
    ([list_entries("fd").count(), thread_count], rss_text.unwrap().parse().unwrap())
}
