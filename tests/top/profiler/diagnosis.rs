//! `top`'s diagnosis of each kind of stall, where another transport carries the traffic. One process
//! has every rank, and each scenario has a communicator of its own.

use std::fs;

use rustnet_test::{Host, TestCase, assert_contains};
use serde_json::{Value, json};

use super::model::{ALL_GATHER, ALL_REDUCE, Collective, CommunicatorSpec, ModelledRank};
use super::{filter_by_communicator, find_cause, make_profiler_env};
use crate::{run_top, run_top_json, wait_until_with_poll_delay};

const TREE_ALL_REDUCE: Collective = Collective { algorithm: c"TREE", ..ALL_REDUCE };
const BROADCAST: Collective = Collective { function: c"Broadcast", ..ALL_REDUCE };
const SMALLER_ALL_REDUCE: Collective = Collective { element_count: 1 << 20, ..ALL_REDUCE };

struct Scenario {
    name: &'static str,
    node_count: i32,
    abi_version: u32,
    run_rank: fn(&ModelledRank),
    /// The cause and the suspects, or `None` if there is no stall.
    expected_result: Option<(&'static str, &'static [u64])>,
}

impl Scenario {
    fn new(name: &'static str, node_count: i32, run_rank: fn(&ModelledRank)) -> Self {
        Self { name, node_count, abi_version: 5, run_rank, expected_result: None }
    }

    fn expect_cause(self, cause: &'static str, ranks: &'static [u64]) -> Self {
        Self { expected_result: Some((cause, ranks)), ..self }
    }
}

pub fn list_cases() -> Vec<TestCase> {
    let env = make_profiler_env(1).set("NCCL_RUSTNET_CHECKS_ONLY", 1);
    let kernel_env = env
        .clone()
        .set("NCCL_RUSTNET_PROFILER_EVENTS", "kernel")
        .set("NCCL_RUSTNET_STATS_DIR", "{scratch}/kernel");
    vec![
        TestCase::new("profiler::top_names_each_cause_and_nobody_without_evidence")
            .with_host(env, |host| {
                assert!(host.open_plugin(None).init().is_err());
                let top_output = check_scenarios(&list_network_scenarios());
                check_saved_snapshots(host, &top_output);
            })
            .with_host(kernel_env, |_| drop(check_scenarios(&list_kernel_scenarios()))),
    ]
}

fn skip_all_reduce_on_rank_3(rank: &ModelledRank) {
    rank.enter_collective(ALL_GATHER).finish_events();
    if rank.rank != 3 {
        rank.enter_collective(ALL_REDUCE);
    }
}

/// Returns `collective` on rank 1, and [`ALL_REDUCE`] on the others.
fn select_collective_by_rank(rank: &ModelledRank, collective: Collective) -> Collective {
    if rank.rank == 1 { collective } else { ALL_REDUCE }
}

/// Every rank enqueues an all-reduce, which the GPU of rank 2 does not reach.
fn enqueue_with_rank_2_blocked(rank: &ModelledRank) {
    let operation = rank.enqueue_collective(ALL_REDUCE).start_ring();
    if rank.rank != 2 {
        operation.start_gpu();
    }
}

fn replay_graph(rank: &ModelledRank, collective: Collective) {
    rank.launch_collective(collective, rank.call_collective(collective, true))
        .start_ring()
        .start_gpu();
}

fn list_network_scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new("no event shows the cause", 4, |rank| {
            drop(rank.enter_collective(ALL_REDUCE))
        })
        .expect_cause("unknown", &[]),
        Scenario::new("skipped collective", 4, skip_all_reduce_on_rank_3)
            .expect_cause("not_entered", &[3]),
        Scenario {
            abi_version: 4,
            ..Scenario::new("skipped, v4", 4, skip_all_reduce_on_rank_3)
                .expect_cause("not_entered", &[3])
        },
        Scenario {
            abi_version: 4,
            ..Scenario::new("skipped, v4, shared nodes", 2, skip_all_reduce_on_rank_3)
                .expect_cause("unknown", &[])
        },
        Scenario::new("skipped, within a node", 1, |rank| {
            (0..if rank.rank == 2 { 5 } else { 40 })
                .for_each(|_| drop(rank.enqueue_collective(ALL_REDUCE)))
        })
        .expect_cause("not_entered", &[2]),
        Scenario::new("skipped, and the next one entered", 4, |rank| {
            drop(rank.enter_collective(select_collective_by_rank(rank, ALL_GATHER)))
        })
        .expect_cause("mismatch", &[1]),
        Scenario::new("count, with the hosts far ahead", 4, |rank| {
            rank.enter_collective(select_collective_by_rank(rank, SMALLER_ALL_REDUCE));
            (0..1500).for_each(|_| drop(rank.enqueue_collective(ALL_GATHER)));
        })
        .expect_cause("mismatch", &[1]),
        Scenario::new("data type, within a node", 1, |rank| {
            rank.enqueue_collective(select_collective_by_rank(
                rank,
                Collective { data_type: c"ncclFloat16", ..ALL_REDUCE },
            ));
        })
        .expect_cause("mismatch", &[1]),
        Scenario::new("no majority", 4, |rank| {
            drop(rank.enter_collective(if rank.rank < 2 { ALL_REDUCE } else { SMALLER_ALL_REDUCE }))
        })
        .expect_cause("mismatch", &[0, 1, 2, 3]),
        Scenario::new("all-gathers of equal bytes", 1, |rank| {
            let float_all_gather = Collective {
                data_type: c"ncclFloat32",
                element_bytes: 4,
                element_count: 512,
                ..ALL_GATHER
            };
            rank.enqueue_collective(if rank.rank == 0 { float_all_gather } else { ALL_GATHER });
        }),
        Scenario::new("GPU at earlier work", 4, enqueue_with_rank_2_blocked)
            .expect_cause("gpu_not_reached", &[2]),
        Scenario::new("GPU in a receive", 4, |rank| {
            if rank.rank == 2 {
                rank.post_p2p(c"Recv", 0);
            }
            enqueue_with_rank_2_blocked(rank);
        })
        .expect_cause("unknown", &[]),
        Scenario::new("GPU in a replay", 4, |rank| {
            if rank.rank == 2 {
                replay_graph(rank, ALL_GATHER);
            }
            enqueue_with_rank_2_blocked(rank);
        })
        .expect_cause("unknown", &[]),
        Scenario::new("GPU in a broadcast that has only its API event", 4, |rank| {
            rank.call_collective(BROADCAST, false);
            enqueue_with_rank_2_blocked(rank);
        })
        .expect_cause("unknown", &[]),
        Scenario::new("a tree's root sends last", 4, |rank| {
            let operation = rank.enqueue_collective(TREE_ALL_REDUCE).start_ring();
            if rank.rank != 0 {
                operation.start_gpu();
            }
        })
        .expect_cause("unknown", &[]),
        Scenario::new("skipped replay", 4, |rank| {
            (0..i32::from(rank.rank != 3)).for_each(|_| replay_graph(rank, ALL_REDUCE))
        })
        .expect_cause("not_entered", &[3]),
        Scenario::new("mismatched graph", 4, |rank| {
            replay_graph(rank, select_collective_by_rank(rank, SMALLER_ALL_REDUCE))
        })
        .expect_cause("mismatch", &[1]),
        Scenario::new("replay with no network work on odd ranks", 2, |rank| {
            (0..1 - rank.rank % 2).for_each(|_| replay_graph(rank, ALL_REDUCE))
        })
        .expect_cause("unknown", &[]),
        Scenario::new("one rank has not captured yet", 1, |rank| {
            if rank.rank != 0 {
                rank.launch_collective(ALL_REDUCE, rank.call_collective(ALL_REDUCE, true));
            }
        }),
        Scenario::new("healthy and then idle", 4, |rank| {
            rank.enter_collective(ALL_REDUCE).finish_events()
        }),
        Scenario::new("idle with a receive posted", 4, |rank| {
            (0..rank.rank.min(1)).for_each(|_| drop(rank.post_p2p(c"Recv", 0)))
        }),
        Scenario::new("idle in a broadcast", 4, |rank| {
            (0..rank.rank.min(1)).for_each(|_| drop(rank.enter_collective(BROADCAST)))
        }),
        Scenario::new("broadcast that the root has sent", 4, |rank| match rank.rank {
            0 => rank.enter_collective(BROADCAST).finish_events(),
            1 => {}
            _ => drop(rank.enter_collective(BROADCAST)),
        })
        .expect_cause("not_entered", &[1]),
        Scenario::new("send with no receive", 4, |rank| {
            (0..i32::from(rank.rank == 0)).for_each(|_| drop(rank.post_p2p(c"Send", 2)))
        })
        .expect_cause("unknown", &[]),
        Scenario::new("CollNet's proxy operations never stop", 4, |rank| {
            rank.queue_proxy_op(
                rank.enqueue_collective(TREE_ALL_REDUCE).task,
                std::process::id(),
                0,
                true,
            );
        }),
    ]
}

fn list_kernel_scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new("skipped replay within a node", 1, |rank| {
            let call = rank.call_collective(TREE_ALL_REDUCE, true);
            if rank.rank != 1 {
                rank.launch_collective(TREE_ALL_REDUCE, call).start_gpu();
            }
        })
        .expect_cause("not_entered", &[1]),
        Scenario::new("GPU at earlier work within a node", 1, |rank| {
            let operation = rank.enqueue_collective(TREE_ALL_REDUCE);
            if rank.rank != 3 {
                operation.start_gpu();
            }
        })
        .expect_cause("gpu_not_reached", &[3]),
        Scenario::new("healthy and then idle", 1, |rank| {
            rank.enqueue_collective(TREE_ALL_REDUCE).start_gpu().finish_events()
        }),
    ]
}

/// Returns `top`'s JSON from when every rank of `scenarios` had passed its timeout.
fn check_scenarios(scenarios: &[Scenario]) -> Value {
    const LONG_OPERATION_ID: u64 = 0x100;
    for (scenario, id) in scenarios.iter().zip(1..) {
        let spec = CommunicatorSpec {
            node_count: scenario.node_count,
            abi_version: scenario.abi_version,
            ..CommunicatorSpec::new(id)
        };
        spec.init_ranks().iter().for_each(scenario.run_rank);
    }
    // This one outlasts the timeout, and keeps taking steps.
    let long_operation =
        CommunicatorSpec::new(LONG_OPERATION_ID).init_rank(0).enter_collective(ALL_REDUCE);
    let top_output = wait_until_with_poll_delay("every rank to pass its timeout", || {
        long_operation.advance_steps(1);
        let top_output = run_top_json(&[]);
        let states = top_output["processes"][0]["communicators"].as_array()?;
        let idle_states = states.iter().map(|state| state["idle_seconds"].as_f64() >= Some(1.0));
        let is_expected =
            idle_states.eq((0..=4 * scenarios.len()).map(|index| index < 4 * scenarios.len()));
        (is_expected && top_output["processes"][0]["state"] == "running").then_some(top_output)
    });
    for (scenario, id) in scenarios.iter().zip(1..) {
        let expected_result =
            scenario.expected_result.map(|(cause, ranks)| (cause, ranks.to_vec()));
        assert_eq!(find_cause(&top_output, id), expected_result, "{}", scenario.name);
    }
    assert_eq!(find_cause(&top_output, LONG_OPERATION_ID), None);
    top_output
}

/// Splits the ranks of communicators 1 and 2 into four saved processes, and varies those.
fn check_saved_snapshots(host: &Host, top_output: &Value) {
    let template = &top_output["processes"][0];
    let save_processes = |id: u64, modify_processes: &dyn Fn(&mut Vec<Value>)| {
        let states = filter_by_communicator(&template["communicators"], "id", id);
        let mut processes = Vec::from_iter(states.iter().zip(0..).map(|(state, rank)| {
            let mut process = template.clone();
            (process["id"], process["pid"], process["host"]) =
                (json!(format!("p{rank}")), json!(9000 + rank), json!(format!("node{rank}")));
            // The hosts' clocks are hours apart.
            (process["time"], process["communicators"]) =
                (json!(1e9 + 7200.0 * f64::from(rank)), json!([state]));
            process
        }));
        modify_processes(&mut processes);
        let path = host.scratch_dir().join("saved.json");
        fs::write(&path, json!({ "processes": processes }).to_string()).unwrap();
        path.to_str().unwrap().to_owned()
    };
    let path = save_processes(2, &|_| {});
    assert_contains(
        run_top(&[&path]),
        &[
            "AllReduce 2 (bfloat16, 2097152 elements) on communicator 0x2 (4 ranks) has stalled for",
            "Rank 3 (node3, pid 9003) has not entered it; its last operation was AllGather 1.",
        ],
    );
    assert_contains(
        run_top(&["--prometheus", &path]),
        &[
            r#"rustnet_stall_suspect{host="node3",rank="",pid="9003",id="p3",communicator="0x2",communicator_rank="3",cause="not_entered"} 1"#,
        ],
    );
    let path = save_processes(2, &|processes| drop(processes.pop()));
    assert_contains(
        run_top(&[&path]),
        &["The cause is unknown, from the state of 3 of its ranks. They wait for rank 3."],
    );

    // A killed process had rank 3 on the host of rank 0. It is listed first.
    let add_killed_process = |processes: &mut Vec<Value>, seconds_after_start: f64| {
        let mut process = processes[3].clone();
        processes[0]["start_time"] = json!(1e9 - 100.0);
        (process["id"], process["pid"], process["host"]) =
            (json!("killed"), json!(1), json!("node0"));
        (process["state"], process["time"]) =
            (json!("killed"), json!(1e9 - 100.0 + seconds_after_start));
        processes.insert(0, process);
    };
    for (seconds_after_start, has_running_rank_3, expected_result) in [
        (10.0, true, ("not_entered", vec![3])),
        (10.0, false, ("dead", vec![3])),
        (-10.0, false, ("unknown", vec![])),
    ] {
        let path = save_processes(2, &|processes| {
            add_killed_process(processes, seconds_after_start);
            processes.truncate(4 + usize::from(has_running_rank_3));
        });
        assert_eq!(find_cause(&run_top_json(&[&path]), 2), Some(expected_result));
    }

    let mut link = serde_json::from_str::<Value>(include_str!("../format_1.json")).unwrap();
    link = link.get("processes").map_or(&link, |processes| &processes[0])["links"][0].clone();
    (link["peer"]["id"], link["direction"], link["waiting"]) =
        (json!("p2"), json!("send"), json!({ "seconds": 9.0, "on": "network" }));
    // A TCP send also waits for the network while its receiver has posted no buffer.
    for (transport, expected_result) in
        [("rdma", ("stalled_link", vec![1, 2])), ("tcp", ("unknown", vec![]))]
    {
        link["transport"] = json!(transport);
        let path = save_processes(1, &|processes| processes[1]["links"] = json!([link]));
        assert_eq!(find_cause(&run_top_json(&[&path]), 1), Some(expected_result));
    }
}
