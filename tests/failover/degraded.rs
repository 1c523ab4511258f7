//! `rustnet top` shows a lost control channel, a degraded TCP path and TCP reconnects.

use std::process::Command;

use rustnet_test::TestCase;
use serde_json::Value;

use crate::fault_injection::SENDER;
use crate::fixture::{Fixture, Job};
use crate::network::NetworkFault;
use crate::sockets::SocketKind;
use crate::tcp_fixture::{Traffic, create_receiver_case, reset_connected_sockets};

pub fn list_cases() -> Vec<TestCase> {
    let tcp_fixture = Traffic::Mixed.create_fixture();
    vec![
        Fixture::new_mock(1).with_namespaces().create_case(
            "top_shows_lost_control_channel",
            |job| {
                check_cause(job, NetworkFault::Outage, "no_control_channel", 2);
            },
        ),
        create_receiver_case(&tcp_fixture, "top_shows_path_on_another_interface", |job| {
            // Only the sender knows which interface it prefers.
            check_cause(job, NetworkFault::LinkLoss(0), "tcp_degraded", 1);
        }),
        create_receiver_case(&tcp_fixture, "top_counts_reconnects", |job| {
            let get_reconnect_count = |link: &Value| link["reconnects"].as_u64().unwrap();
            let count_reconnects =
                |links: &[Value]| links.iter().map(get_reconnect_count).sum::<u64>();
            wait_for_both_ends(job, "no reconnect", |links| count_reconnects(links) == 0);
            reset_connected_sockets(job, SENDER, SocketKind::Payload);
            wait_for_both_ends(job, "one reconnect", |links| count_reconnects(links) == 1);
        }),
    ]
}

/// Asserts that `end_count` ends report `cause` during `fault`, and nothing before or after it.
fn check_cause(job: &mut Job, fault: NetworkFault, cause: &str, end_count: usize) {
    wait_for_both_ends(job, "healthy links", |links| list_causes(links).is_empty());
    job.inject_network_fault(fault);
    wait_for_ends(job, cause, end_count, |links| list_causes(links).contains(&cause));
    job.clear_faults();
    wait_for_both_ends(job, "the recovery", |links| list_causes(links).is_empty());
}

fn list_causes(links: &[Value]) -> Vec<&str> {
    let degradations = links.iter().flat_map(|link| link["degraded"].as_array().unwrap());
    degradations.map(|degradation| degradation["cause"].as_str().unwrap()).collect()
}

/// Drives traffic until the links of each process satisfy `is_expected`.
#[track_caller]
fn wait_for_both_ends(job: &mut Job, description: &str, is_expected: impl Fn(&[Value]) -> bool) {
    wait_for_ends(job, description, 2, is_expected);
}

#[track_caller]
fn wait_for_ends(
    job: &mut Job,
    description: &str,
    end_count: usize,
    is_expected: impl Fn(&[Value]) -> bool,
) {
    job.wait_until(description, |_| {
        let output = Command::new(env!("CARGO_BIN_EXE_rustnet")).args(["top", "--json"]).output();
        let report: Value = serde_json::from_slice(&output.unwrap().stdout).unwrap();
        let processes = report["processes"].as_array().unwrap().iter();
        let link_lists = processes.map(|process| process["links"].as_array().unwrap());
        link_lists.filter(|links| !links.is_empty() && is_expected(links)).count() == end_count
    });
}
