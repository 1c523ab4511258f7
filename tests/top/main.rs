//! Tests the output of `rustnet top` for processes that use the built plugin.

mod degraded;
mod directory;
mod health;
mod metrics;
#[path = "../fabric/namespaces.rs"]
#[allow(dead_code)]
mod namespaces;
mod output;
mod profiler;
mod ring;
mod slow;

use std::path::PathBuf;
use std::process::{self, Command, ExitCode};
use std::time::Duration;
use std::{env, thread};

use mock_verbs::Device;
use rustnet_host::NetContext;
use rustnet_test::{Env, Host, TestComm, assert_contains, wait_until};
use serde_json::Value;

fn main() -> ExitCode {
    let case_listers = [
        metrics::list_cases,
        health::list_cases,
        degraded::list_cases,
        directory::list_cases,
        output::list_cases,
        profiler::list_cases,
        ring::list_cases,
        slow::list_cases,
    ];
    rustnet_test::run_cases(case_listers.iter().flat_map(|list_cases| list_cases()))
}

/// A host with one mock NIC.
fn make_rdma_env(rank: u8) -> Env {
    Env::default().with_nics([Device::new_infiniband("mlx5_0", rank)]).set("RANK", rank)
}

fn init_plugin(host: &Host) -> NetContext {
    host.open_plugin(None).init().unwrap()
}

/// Connects host 0, the sender, to host 1.
fn connect_to_peer(host: &Host) -> TestComm {
    [TestComm::connect_to_peer, TestComm::accept_from_peer][host.index()](
        &init_plugin(host),
        0,
        host.peer(),
    )
}

/// Sends one message from this host to itself.
fn transfer_loopback(net: &NetContext, len: usize) -> (TestComm, TestComm) {
    let (sender, receiver) = TestComm::connect_pair(net, 0, 0);
    let requests = [&receiver, &sender]
        .map(|connection| connection.post_request(connection.allocate_region(len, 1), 0));
    sender.wait_for_request(requests[1]);
    receiver.wait_for_request(requests[0]);
    (sender, receiver)
}

fn get_stats_directory() -> PathBuf {
    env::var_os("NCCL_RUSTNET_STATS_DIR").unwrap().into()
}

fn make_top_command(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rustnet"));
    command.arg("top").args(arguments);
    command
}

/// Returns the exit code and the output, with each run of whitespace collapsed to one space.
fn run_command(command: &mut Command) -> (i32, String) {
    let output = command.output().unwrap();
    let output_text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    println!("{output_text}");
    (output.status.code().unwrap(), Vec::from_iter(output_text.split_whitespace()).join(" "))
}

#[track_caller]
fn run_top(arguments: &[&str]) -> String {
    let (exit_code, output_text) = run_command(&mut make_top_command(arguments));
    assert_eq!(exit_code, 0);
    output_text
}

fn run_top_json(arguments: &[&str]) -> Value {
    let output = make_top_command(arguments).arg("--json").output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

fn list_processes() -> Vec<Value> {
    run_top_json(&[])["processes"].as_array().unwrap().clone()
}

/// Like `wait_until`, with 200 ms between polls, since each may start a process.
#[track_caller]
fn wait_until_with_poll_delay<T>(
    description: &str,
    mut poll_value: impl FnMut() -> Option<T>,
) -> T {
    wait_until(description, || {
        thread::sleep(Duration::from_millis(200));
        poll_value()
    })
}

/// Waits for a snapshot of this process that satisfies `is_ready`.
#[track_caller]
fn wait_for_local_snapshot(description: &str, is_ready: impl Fn(&Value) -> bool) -> Value {
    let is_match = |snapshot: &Value| snapshot["pid"] == process::id() && is_ready(snapshot);
    wait_until_with_poll_delay(description, || list_processes().into_iter().find(is_match))
}
