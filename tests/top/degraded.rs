//! Links that are off their primary path, in every output of `rustnet top` and at both ends.

use std::time::Duration;
use std::{process, thread};

use rustnet_test::{Env, Host, TestCase, make_infiniband_hca, make_roce_hca};
use serde_json::{Value, json};

use crate::metrics::modify_port;
use crate::output::save_file;
use crate::{
    assert_contains, connect_to_peer, make_rdma_env, make_top_command, run_command, run_top,
    run_top_json, wait_for_local_snapshot,
};

/// A snapshot with the keys that version 0.1.0 writes.
const FORMAT_1_SNAPSHOT: &str = include_str!("format_1.json");
/// Longer than an idle connection takes to become parked.
const IDLE_DURATION: Duration = Duration::from_millis(2500);

pub fn list_cases() -> Vec<TestCase> {
    let make_case = |name: &str| TestCase::new(format!("degraded::{name}"));
    let make_pair_case = |name, envs: [Env; 2], body: fn(&Host)| {
        envs.into_iter().fold(make_case(name), |case, env| case.with_host(env, body))
    };
    let make_two_rail_env = |host_index| {
        let nics = [0, 1].map(|rail| make_infiniband_hca(host_index, rail));
        Env::default().with_nics(nics).set("RANK", host_index)
    };
    let roce_env = Env::default().with_nics([make_roce_hca(1, 0)]).set("RANK", 1);
    vec![
        make_pair_case("tcp_fallback_is_shown_until_failback", [0, 1].map(make_rdma_env), |host| {
            check_failover_and_failback(host, "tcp_fallback", "uses TCP instead of RDMA")
        }),
        make_pair_case(
            "alternate_nic_is_shown_until_failback",
            [0, 1].map(make_two_rail_env),
            |host| {
                check_failover_and_failback(
                    host,
                    "alternate_nic",
                    "uses other NICs than NCCL chose",
                )
            },
        ),
        make_pair_case("first_connect_over_tcp_is_shown", [make_rdma_env(0), roce_env], |host| {
            let _connection = connect_to_peer(host);
            assert_degraded(host, "tcp_fallback", &["uses TCP instead of RDMA", "RoCE"]);
        }),
        make_pair_case(
            "peer_without_rdma_is_shown",
            [make_rdma_env(0), Env::default().set("RANK", 1)],
            |host| {
                let _connection = connect_to_peer(host);
                assert_degraded(host, "tcp_fallback", &["has no RDMA"]);
            },
        ),
        make_pair_case("tcp_without_rdma_is_healthy", [Env::default(), Env::default()], |host| {
            let _connection = connect_to_peer(host);
            thread::sleep(IDLE_DURATION);
            assert_healthy(host);
        }),
        make_pair_case("parked_time_is_not_counted", [0, 1].map(make_rdma_env), check_parked_time),
        make_case("format_1_snapshot_loads_completely").with_host(Env::default(), check_format_1),
        make_case("saved_causes_and_reconnects_are_shown")
            .with_host(Env::default(), check_saved_causes),
    ]
}

fn list_causes(snapshot: &Value) -> Vec<&str> {
    let links = snapshot["links"].as_array().unwrap().iter();
    let degradations = links.flat_map(|link| link["degraded"].as_array().unwrap());
    degradations.map(|degradation| degradation["cause"].as_str().unwrap()).collect()
}

fn run_strict_check() -> i32 {
    run_command(&mut make_top_command(&["--check", "--fail-on-degraded"])).0
}

/// Asserts that every output reports `cause` for this host's link, and that this host's finding
/// contains `expected_texts`.
fn assert_degraded(host: &Host, cause: &str, expected_texts: &[&str]) {
    wait_for_local_snapshot(cause, |snapshot| list_causes(snapshot) == [cause]);
    let finding_prefix = format!("degraded: rank {} ", host.index());
    let check_output = make_top_command(&["--check"]).output().unwrap();
    assert!(check_output.status.success(), "a liveness probe must not restart a degraded job");
    let check_text = String::from_utf8(check_output.stdout).unwrap();
    assert!(!check_text.contains("healthy"), "{check_text}");
    let finding = check_text.lines().find(|line| line.starts_with(&finding_prefix)).unwrap();
    assert_contains(finding, expected_texts);
    assert_eq!(run_strict_check(), 1);

    let table = run_top(&[]);
    let marked_row = ["! -> rank 1 ", "! <- rank 0 "][host.index()];
    assert_contains(&table, &[&format!("! {finding_prefix}"), marked_row]);
    assert!(!table.contains("No failure"));

    let metrics = run_top(&["--prometheus"]);
    let mut samples = metrics.split("rustnet_").filter(|text| text.starts_with("link_degraded{"));
    let (pid_label, sample_suffix) =
        (format!(",pid=\"{}\"", process::id()), format!("cause=\"{cause}\"}} 1"));
    assert!(samples.any(|sample| sample.contains(&pid_label) && sample.contains(&sample_suffix)));
    host.peer().wait_at_barrier("degraded");
}

fn assert_healthy(host: &Host) {
    wait_for_local_snapshot("a healthy link", |snapshot| {
        snapshot["links"][0].is_object() && list_causes(snapshot).is_empty()
    });
    host.peer().wait_at_barrier("published");
    assert_eq!(run_strict_check(), 0);
    assert_contains(run_top(&[]), &["No failure"]);
    host.peer().wait_at_barrier("healthy");
}

/// The connection is parked when the port goes down, and makes no data call.
fn check_failover_and_failback(host: &Host, cause: &str, expected_text: &str) {
    let connection = connect_to_peer(host);
    thread::sleep(IDLE_DURATION);
    assert_healthy(host);
    if connection.is_sender {
        modify_port(host, |port| port.is_active = false);
    }
    assert_degraded(host, cause, &[expected_text, "mlx5_0", "IBV_PORT_DOWN"]);
    modify_port(host, |port| port.is_active = true);
    assert_healthy(host);
}

/// A parked connection is neither unattended nor, once it is woken, busy in retrospect.
fn check_parked_time(host: &Host) {
    let connection = connect_to_peer(host);
    let region = connection.allocate_region(8, 0);
    thread::sleep(3 * IDLE_DURATION);
    let snapshot = wait_for_local_snapshot("a snapshot", |_| true);
    assert_eq!(snapshot["unattended_seconds"], 0.0);
    if !connection.is_sender {
        connection.post_request(region, 0);
        let snapshot = wait_for_local_snapshot("the request", |snapshot| {
            snapshot["links"][0]["waiting"].is_object()
        });
        let get_seconds = |pointer| snapshot.pointer(pointer).unwrap().as_f64().unwrap();
        let waiting_seconds = get_seconds("/links/0/waiting/seconds");
        assert!(get_seconds("/links/0/recent/busy_seconds") < waiting_seconds + 2.0, "{snapshot}");
    }
    host.peer().wait_at_barrier("read");
}

fn check_format_1(host: &Host) {
    let snapshot_path = save_file(host, "format_1.json", FORMAT_1_SNAPSHOT);
    let mut expected_snapshot: Value = serde_json::from_str(FORMAT_1_SNAPSHOT).unwrap();
    expected_snapshot["links"][0]["reconnects"] = 0.into();
    expected_snapshot["links"][0]["saved_bytes"] = 0.into();
    expected_snapshot["links"][0]["degraded"] = json!([]);
    assert_eq!(run_top_json(&[&snapshot_path])["processes"], json!([expected_snapshot]));
}

fn check_saved_causes(host: &Host) {
    let mut snapshot: Value = serde_json::from_str(FORMAT_1_SNAPSHOT).unwrap();
    snapshot["links"][0]["reconnects"] = 3.into();
    (snapshot["links"][0]["bytes"], snapshot["links"][0]["saved_bytes"]) =
        (3000.into(), 1000.into());
    snapshot["links"][0]["degraded"] = json!([
        { "cause": "tcp_fallback", "connections": 1, "reason": "a\nb\x1b[2J" },
        { "cause": "tcp_degraded", "connections": 1, "reason": null },
        { "cause": "no_control_channel", "connections": 2, "reason": null },
    ]);
    let snapshot_path = save_file(host, "degraded.json", snapshot.to_string());
    for format in ["--once", "--check"] {
        let top_output = run_top(&[format, &snapshot_path]);
        assert_contains(
            &top_output,
            &["reduced MSS", "no control channel for traffic to rank 1 on node2"],
        );
        assert!(!top_output.contains('\x1b') && !top_output.contains("a b"), "{top_output:?}");
    }
    assert_contains(run_top(&[&snapshot_path]), &["reconnects 3, compression 1.50x"]);
    assert_contains(
        run_top(&["--prometheus", &snapshot_path]),
        &[r#"cause="tcp_degraded"} 1"#, r#"198.18.0.2"} 3 # HELP rustnet_link_saved_bytes_total"#],
    );
}
