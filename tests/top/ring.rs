//! Four nodes pass data around a ring, so one throttled link slows all of them.

use std::collections::VecDeque;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use rustnet_test::{Env, Host, TestCase, TestComm};
use serde_json::json;

use crate::metrics::modify_port;
use crate::namespaces::Network;
use crate::{assert_contains, init_plugin, make_rdma_env, run_top, run_top_json};

const RANK_COUNT: usize = 4;
const CHUNK_BYTES: usize = 256 << 10;
/// Number of chunks that a rank may send before it receives one, and of receives that it posts.
const PIPELINE_DEPTH: usize = 4;

pub fn list_cases() -> Vec<TestCase> {
    let make_network = || Network::new(&[("eth0", 0, "198.18.0.#/24")]);
    let make_tcp_case = |name: &str, network: Network, is_slow, delayed_rank| {
        let run_host = move |host: &Host| run_ring(host, |_| {}, is_slow, delayed_rank);
        network.create_multi_node_case(RANK_COUNT, &format!("ring::tcp::{name}"), run_host)
    };
    let make_mock_case = |name: &str, is_slow: bool| {
        let run_host = move |host: &Host| {
            let set_delay = |host: &Host| {
                let is_delayed = is_slow && host.index() == 2;
                modify_port(host, |port| port.delay_ms = if is_delayed { 100 } else { 0 });
            };
            run_ring(host, set_delay, is_slow, None);
        };
        let case = TestCase::new(format!("ring::mock::{name}"));
        (0..RANK_COUNT as u8)
            .map(make_rdma_env)
            .fold(case, |case, env: Env| case.with_host(env, run_host))
    };
    macro_rules! make_throttle_script {
        ($prefix:literal, $port:literal) => {
            concat!(
                $prefix,
                "tc qdisc add dev ",
                $port,
                " root tbf rate 40mbit burst 16k limit 2m || exit 77"
            )
        };
    }
    let throttled_switch_network =
        Network { switch_script: make_throttle_script!("", "2eth0"), ..make_network() };
    vec![
        make_tcp_case(
            "throttled_sender_is_reported",
            make_network().with_script(make_throttle_script!("[ $n != 2 ] || ", "eth0")),
            true,
            None,
        ),
        make_tcp_case("throttled_switch_port_is_reported", throttled_switch_network, true, None),
        make_tcp_case(
            "equally_throttled_links_are_not_reported",
            make_network().with_script(make_throttle_script!("", "eth0")),
            false,
            None,
        ),
        make_tcp_case("healthy_ring_reports_no_link", make_network(), false, None),
        make_tcp_case("slow_rank_reports_no_link", make_network(), false, Some(2)),
        make_mock_case("delayed_link_is_reported", true),
        make_mock_case("healthy_ring_reports_no_link", false),
    ]
}

/// Returns the comms to the next rank and from the previous rank.
pub fn connect_ring(host: &Host) -> (TestComm, TestComm) {
    let (net, rank) = (init_plugin(host), host.index());
    let connect_to_next =
        || TestComm::connect_to_peer(&net, 0, host.get_peer((rank + 1) % RANK_COUNT));
    let accept_from_previous =
        || TestComm::accept_from_peer(&net, 0, host.get_peer((rank + RANK_COUNT - 1) % RANK_COUNT));
    if rank == 0 {
        return (connect_to_next(), accept_from_previous());
    }
    let recv_connection = accept_from_previous();
    (connect_to_next(), recv_connection)
}

/// Waits until every rank has called it.
pub fn wait_at_barrier(host: &Host) {
    match host.index() {
        0 => {
            (1..RANK_COUNT).for_each(|rank| host.get_peer(rank).receive_value::<()>());
            (1..RANK_COUNT).for_each(|rank| host.get_peer(rank).send_value(&()));
        }
        _ => {
            host.get_peer(0).send_value(&());
            host.get_peer(0).receive_value::<()>();
        }
    }
}

fn run_traffic(
    (send_connection, recv_connection): &(TestComm, TestComm),
    poll_interval: Duration,
    duration: Duration,
) {
    let [send_region, recv_region] = [send_connection, recv_connection]
        .map(|connection| connection.allocate_region(CHUNK_BYTES, 0));
    let (mut send_requests, mut receive_requests) = (VecDeque::new(), VecDeque::new());
    let (mut send_credits, start_time) = (PIPELINE_DEPTH, Instant::now());
    while start_time.elapsed() < duration {
        if receive_requests.len() < PIPELINE_DEPTH {
            receive_requests.extend(recv_connection.try_post_request(recv_region, 0).unwrap());
        }
        if send_credits > 0
            && let Some(send_request) = send_connection.try_post_request(send_region, 0).unwrap()
        {
            send_requests.push_back(send_request);
            send_credits -= 1;
        }
        if send_requests
            .front()
            .is_some_and(|send_request| send_connection.net.test(*send_request).unwrap().is_some())
        {
            send_requests.pop_front();
        }
        if receive_requests.front().is_some_and(|receive_request| {
            send_connection.net.test(*receive_request).unwrap().is_some()
        }) {
            receive_requests.pop_front();
            send_credits += 1;
        }
        thread::sleep(poll_interval);
    }
}

/// If `is_slow`, the slow link is the one from rank 1 to rank 2.
fn run_ring(host: &Host, prepare_host: impl Fn(&Host), is_slow: bool, delayed_rank: Option<usize>) {
    let get_report_path =
        |rank| host.scratch_dir().join(format!("node{rank}.json")).display().to_string();
    let stats_dir = host.scratch_dir().join(format!("node{}", host.index()));
    // SAFETY: no other thread has started.
    unsafe { env::set_var("NCCL_RUSTNET_STATS_DIR", stats_dir) };
    let connections = connect_ring(host);
    prepare_host(host);
    wait_at_barrier(host);
    let poll_interval =
        Duration::from_millis(if delayed_rank == Some(host.index()) { 50 } else { 2 });
    run_traffic(&connections, poll_interval, Duration::from_millis(4500));
    fs::write(get_report_path(host.index()), run_top_json(&[]).to_string()).unwrap();
    wait_at_barrier(host);
    if host.index() != 0 {
        return;
    }
    let report_paths = Vec::from_iter((0..RANK_COUNT).map(get_report_path));
    let report_paths = Vec::from_iter(report_paths.iter().map(String::as_str));
    let (table_text, report) = (run_top(&report_paths), run_top_json(&report_paths));
    for snapshot in report["processes"].as_array().unwrap() {
        let links = snapshot["links"].as_array().unwrap();
        links.iter().for_each(|link| {
            println!("{} {} {}", snapshot["rank"], link["direction"], link["recent"])
        });
        assert!(
            snapshot["sent_bytes"].as_u64() > Some(16 * CHUNK_BYTES as u64),
            "sent_bytes should exceed 16 chunks"
        );
    }
    let slow_links = report["slow_links"].as_array().unwrap().iter();
    let slow_links =
        Vec::from_iter(slow_links.map(|link| [&link["from"]["rank"], &link["to"]["rank"]]));
    assert_eq!(json!(slow_links), if is_slow { json!([[1, 2]]) } else { json!([]) });
    assert_contains(
        &table_text,
        &[if is_slow { "slow link: rank 1 on" } else { "No failure, slow link" }],
    );
}
