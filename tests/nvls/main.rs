//! The NVLS guard, through the plugin's init, on the mock driver.

mod environment;
mod frameworks;
mod host_process;
mod launcher;
mod probe_results;
mod shared_probe;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{env, fs};

use rustnet_host::{Plugin, log};
use rustnet_test::{Env, Host, TestCase, assert_contains, get_artifact_path, gpu, run_cases};

const GPU_ADDRESSES: [&str; 4] = ["0000:10:00.0", "0000:20:00.0", "0000:30:00.0", "0000:40:00.0"];
const ENABLE_VARIABLE: &str = "NCCL_NVLS_ENABLE";
const REFUSED_VARIABLE: &str = "NCCL_RUSTNET_NVLS_REFUSED";
const TORCH_VARIABLE: &str = "TORCH_SYMM_MEM_DISABLE_MULTICAST";
const TORCH_MARKER_VARIABLE: &str = "NCCL_RUSTNET_SYMM_MEM_REFUSED";
const FLASHINFER_VARIABLE: &str = "VLLM_FLASHINFER_ALLREDUCE_BACKEND";

/// Four GPUs on a healthy NVSwitch.
fn make_healthy_env() -> Env {
    Env::default()
        .with_mock_gpu()
        .with_library("libnvidia-ml.so.1", get_artifact_path("libmock_cuda.so"))
        .set("MOCK_CUDA_GPUS", GPU_ADDRESSES.join(","))
        .set("MOCK_CUDA_NVSWITCH", "healthy")
        .set("MOCK_CUDA_JOURNAL", "{scratch}/journal")
        .set("TMPDIR", "{scratch}")
}

/// `failure` is `CALL=ERROR_CODE` or `CALL=hang`.
fn make_failing_env(failure: &str) -> Env {
    make_healthy_env().set("MOCK_CUDA_FAIL", failure)
}

/// The failure that follows a GPU reset without a restart of Fabric Manager.
fn make_stale_fabric_env() -> Env {
    make_failing_env("cuMulticastBindMem=1")
}

fn with_multi_node_domain(env: Env) -> Env {
    env.set("MOCK_NVML_FABRIC", "3,0,170").set("MOCK_NVML_CLUSTER", 7)
}

/// As under Ray: the rank sees one GPU, and every GPU has a context on it.
fn with_single_visible_gpu(env: Env, gpu_index: usize) -> Env {
    env.set("CUDA_VISIBLE_DEVICES", gpu_index).set("MOCK_NVML_BUSY", GPU_ADDRESSES.join(","))
}

/// Initializes CUDA first, as NCCL does before it opens a plugin.
fn load_plugin(host: &Host) -> Plugin {
    gpu::init_cuda();
    host.open_plugin(None)
}

/// Calls `init` twice, and asserts that the first call returns within the documented limit.
fn init_plugin(host: &Host) {
    let (plugin, start_time) = (load_plugin(host), Instant::now());
    plugin.init().unwrap();
    assert!(start_time.elapsed() < Duration::from_secs(15), "init took 15 s or more");
    plugin.init().unwrap();
}

fn get_nvls_enable() -> Option<String> {
    env::var(ENABLE_VARIABLE).ok()
}

/// Asserts that exactly one log record mentions NVLS, and that it has all of `expected_substrings`.
#[track_caller]
fn assert_logged_once(expected_substrings: &[&str]) {
    let records = log::find_records("NVLS");
    assert!(
        records.len() == 1 && !records[0].is_warning(),
        "expected one record below NCCL's WARN level: {records:?}"
    );
    assert_contains(&records[0].text, expected_substrings);
}

/// The calls of one kind in the mock driver's journal.
#[derive(Debug, PartialEq)]
struct JournalSummary {
    process_count: usize,
    gpu_addresses: Vec<String>,
}

fn read_journal(host: &Host, event: &str) -> JournalSummary {
    let journal_text = fs::read_to_string(host.scratch_dir().join("journal")).unwrap_or_default();
    // Each row is `PID EVENT GPU_ADDRESS`.
    let rows = journal_text.lines().map(|line| line.split(' ').collect::<Vec<_>>());
    let (pids, gpu_addresses): (BTreeSet<_>, BTreeSet<_>) =
        rows.filter(|row| row[1] == event).map(|row| (row[0], row[2].to_owned())).unzip();
    assert!(!pids.contains(&*std::process::id().to_string()), "the job's process bound memory");
    JournalSummary { process_count: pids.len(), gpu_addresses: gpu_addresses.into_iter().collect() }
}

fn count_probes(host: &Host) -> usize {
    read_journal(host, "bind").process_count
}

fn find_shared_directory(host: &Host) -> Option<PathBuf> {
    let mut paths = fs::read_dir(host.scratch_dir()).unwrap().map(|entry| entry.unwrap().path());
    paths.find(|path| path.to_string_lossy().contains("/rustnet-nvls-"))
}

/// A case with one rank, after whose init `NCCL_NVLS_ENABLE` is `expected_enable`.
fn create_rank_case(
    name: &str,
    env: Env,
    expected_enable: Option<&'static str>,
    expected_substrings: &'static [&str],
) -> TestCase {
    TestCase::new(name).with_host(env, move |host| {
        init_plugin(host);
        assert_eq!(get_nvls_enable().as_deref(), expected_enable);
        assert_logged_once(expected_substrings);
        let wait_result = rustix::process::wait(rustix::process::WaitOptions::NOHANG);
        assert!(wait_result.is_err(), "the probe process was not reaped");
    })
}

fn main() -> ExitCode {
    let case_listers = [
        probe_results::list_cases,
        probe_results::list_multi_node_cases,
        probe_results::list_slow_call_cases,
        probe_results::list_repeated_init_cases,
        frameworks::list_cases,
        launcher::list_cases,
        environment::list_cases,
        host_process::list_cases,
        shared_probe::list_cases,
        shared_probe::list_single_gpu_cases,
    ];
    run_cases(case_listers.into_iter().flat_map(|list_cases| list_cases()))
}
