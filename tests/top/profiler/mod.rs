//! The profiler, driven through its exported tables by a model of NCCL's calls.

#[path = "../../conformance/allocations.rs"]
mod allocations;
mod diagnosis;
mod job_log;
mod model;
mod recording;

use rustnet_test::{Env, TestCase};
use serde_json::Value;

pub fn list_cases() -> Vec<TestCase> {
    [recording::list_cases(), diagnosis::list_cases(), job_log::list_cases()]
        .into_iter()
        .flatten()
        .collect()
}

fn make_profiler_env(stall_timeout_seconds: u32) -> Env {
    Env::default()
        .set("NCCL_RUSTNET_PROFILER_EVENTS", "network")
        .set("NCCL_RUSTNET_STALL_TIMEOUT", stall_timeout_seconds)
}

/// Returns the entries of the JSON array `entries` whose `key` is the communicator `id`.
fn filter_by_communicator<'a>(entries: &'a Value, key: &str, id: u64) -> Vec<&'a Value> {
    entries
        .as_array()
        .into_iter()
        .flatten()
        .filter(|entry| entry[key] == format!("{id:#x}"))
        .collect()
}

/// Returns the cause and the suspects' ranks of the stall of communicator `id` in `top`'s JSON.
fn find_cause(top_output: &Value, id: u64) -> Option<(&str, Vec<u64>)> {
    let stall = *filter_by_communicator(&top_output["stalls"], "communicator", id).first()?;
    let ranks = stall["suspects"].as_array()?.iter().filter_map(|suspect| suspect["rank"].as_u64());
    Some((stall["cause"].as_str()?, ranks.collect()))
}
