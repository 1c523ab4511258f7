//! The stall lines in the log of four processes. The stats directory stands for the node, and
//! rustnet's sessions join the nodes in a ring.

use std::{process, thread};

use rustnet_host::log::find_records;
use rustnet_test::{Env, Host, Signal, TestCase, assert_contains, wait_until};
use serde_json::json;

use super::model::{ALL_GATHER, ALL_REDUCE, CommunicatorSpec};
use super::{find_cause, make_profiler_env};
use crate::ring::connect_ring;
use crate::{
    init_plugin, run_top, run_top_json, wait_for_local_snapshot, wait_until_with_poll_delay,
};

const RANK_COUNT: usize = 4;

pub fn list_cases() -> Vec<TestCase> {
    let make_case = |name: &str, get_node_index: fn(usize) -> usize, run_host: fn(&Host)| {
        let make_env = |rank| -> Env {
            make_profiler_env(1)
                .set("NCCL_RUSTNET_STATS_DIR", format!("{{scratch}}/node{}", get_node_index(rank)))
        };
        (0..RANK_COUNT).fold(TestCase::new(format!("profiler::{name}")), |case, rank| {
            case.with_host(make_env(rank), run_host)
        })
    };
    vec![
        make_case("log_follows_the_chain_of_waits_over_sessions", |rank| rank, run_blocked_rank),
        make_case("log_names_a_lagging_rank_within_a_node", |_| 0, run_lagging_rank),
        make_case("log_and_top_name_a_stopped_and_then_dead_rank", |rank| rank, run_stopped_rank)
            .expect_killed(),
    ]
}

/// A barrier of the first `rank_count` ranks. Returns their pids.
fn gather_pids(host: &Host, rank_count: usize) -> Vec<u32> {
    if host.index() != 0 {
        host.get_peer(0).send_value(&process::id());
        return host.get_peer(0).receive_value();
    }
    let peer_pids = (1..rank_count).map(|rank| host.get_peer(rank).receive_value());
    let pids = Vec::from_iter([process::id()].into_iter().chain(peer_pids));
    (1..rank_count).for_each(|rank| host.get_peer(rank).send_value(&pids));
    pids
}

fn wait_for_log_line(text: &str) -> String {
    wait_until(text, || find_records(text).pop()).text
}

fn format_rank(rank: usize, pid: u32) -> String {
    format!("Rank {rank} ({}, pid {pid})", rustnet::sys::get_host_name())
}

/// Rank 3 does not enter a collective of 0xa, because it waits in 0xb for rank 2, which is at other
/// work. Rank 1 has no session with rank 3, and is not in 0xb.
fn run_blocked_rank(host: &Host) {
    let rank = host.index();
    let [job_rank, idle_rank] =
        [0xa, 0xc].map(|id| CommunicatorSpec::new(id).init_rank(rank as i32));
    let pair_spec = CommunicatorSpec { rank_count: 2, node_count: 2, ..CommunicatorSpec::new(0xb) };
    let pair_rank = (rank >= 2).then(|| pair_spec.init_rank(rank as i32 - 2));
    let _comms = connect_ring(host);
    job_rank.enter_collective(ALL_GATHER).finish_events();
    idle_rank.post_p2p(c"Recv", (rank as i32 + 1) % 4);
    let operation = (rank != 3).then(|| job_rank.enqueue_collective(ALL_REDUCE));
    // Rank 3's stall begins first, so that its cause is known when the others ask.
    if let Some(pair_rank) = pair_rank.filter(|_| rank == 3) {
        pair_rank.enter_collective(ALL_REDUCE);
        assert_contains(wait_for_log_line("has not entered it."), &["on communicator 0xb"]);
    }
    let pids = gather_pids(host, RANK_COUNT);
    if let Some(operation) = operation {
        let operation = operation.start_ring().start_gpu();
        let expected_cause = format!(
            "{} has not entered it; its last operation was AllGather 1.",
            format_rank(3, pids[3])
        );
        let expected_root_cause = format!(
            "The process of rank 3 waits in AllReduce 1 (bfloat16, 2097152 elements) on communicator 0xb (2 ranks). {} has not entered it.",
            format_rank(0, pids[2])
        );
        let line = wait_for_log_line(&expected_root_cause);
        let expected_subject = "rustnet: AllReduce 2 (bfloat16, 2097152 elements) on communicator 0xa (4 ranks) has stalled for";
        assert_contains(&line, &[expected_subject, &expected_cause]);
        gather_pids(host, 3);
        operation.finish_events();
        wait_for_log_line("the stall of AllReduce 2 on communicator 0xa has ended after");
    }
    assert_eq!(find_records("has not entered it").len(), 1);
    assert!(find_records("communicator 0xc").is_empty());
    if rank == 1 {
        let snapshot =
            wait_for_local_snapshot("two links", |snapshot| snapshot["links"][1].is_object());
        let send_link = snapshot["links"]
            .as_array()
            .unwrap()
            .iter()
            .find(|link| link["direction"] == "send")
            .unwrap();
        assert_eq!(
            send_link["communicators"][0],
            json!({ "id": "0xa", "rank": 1, "peer_rank": 2 })
        );
        assert_contains(run_top(&[]), &["-> rank 2 on", "<- rank 0 on"]);
    }
    gather_pids(host, RANK_COUNT);
}

/// There is no connection, and no event after the launch.
fn run_lagging_rank(host: &Host) {
    init_plugin(host);
    let rank = CommunicatorSpec { node_count: 1, ..CommunicatorSpec::new(0xd) }
        .init_rank(host.index() as i32);
    rank.enqueue_collective(ALL_GATHER);
    let pids = gather_pids(host, RANK_COUNT);
    if host.index() != 2 {
        rank.enqueue_collective(ALL_REDUCE);
        // A rank that the machine's load has delayed for a second is listed too.
        assert_contains(
            wait_for_log_line("has stalled"),
            &[&format!("pid {})", pids[2]), "not entered it"],
        );
    }
    gather_pids(host, RANK_COUNT);
    assert_eq!(find_records("stalled").len(), usize::from(host.index() != 2));
}

fn run_stopped_rank(host: &Host) {
    let rank = CommunicatorSpec::new(0xe).init_rank(host.index() as i32);
    let _comms = connect_ring(host);
    rank.enter_collective(ALL_GATHER).finish_events();
    let operation = (host.index() != 3).then(|| rank.enqueue_collective(ALL_REDUCE));
    if host.index() == 3 {
        wait_for_local_snapshot("the operation", |snapshot| {
            snapshot["communicators"][0]["calls"] == 1
        });
    }
    let pids = gather_pids(host, RANK_COUNT);
    match host.index() {
        0 => host.get_peer(3).send_signal(Signal::STOP),
        3 => loop {
            thread::park();
        },
        _ => {}
    }
    gather_pids(host, 3);
    // Rank 1 has no session with rank 3, and learns the cause from its neighbors.
    operation.unwrap().start_ring().start_gpu();
    wait_for_log_line(&format!("{} is stopped", format_rank(3, pids[3])));
    gather_pids(host, 3);
    if host.index() == 0 {
        let directories = [0, 1, 2, 3].map(|node| host.scratch_dir().join(format!("node{node}")));
        let paths = directories.each_ref().map(|directory| directory.to_str().unwrap());
        let wait_for_cause = |cause| {
            wait_until_with_poll_delay(cause, || {
                (find_cause(&run_top_json(&paths), 0xe)? == (cause, vec![3])).then_some(())
            })
        };
        wait_for_cause("stopped");
        host.get_peer(3).kill_process();
        wait_for_cause("dead");
        assert_contains(
            run_top(&paths[3..]),
            &["killed", "last AllGather 1 (bfloat16, 1024 elements) finished"],
        );
    }
    gather_pids(host, 3);
}
