//! What the event calls record, and what they must not do.

use std::time::Duration;
use std::{fs, process, ptr, thread};

use rustnet_bindings::nccl::*;
use rustnet_test::{Env, Host, TestCase, assert_contains};
use serde_json::{Value, json};

use super::allocations::count_plugin_allocations;
use super::filter_by_communicator;
use super::model::{ALL_GATHER, ALL_REDUCE, Collective, CommunicatorSpec};
use crate::{run_top, run_top_json, wait_for_local_snapshot, wait_until_with_poll_delay};

pub fn list_cases() -> Vec<TestCase> {
    let make_env = |events| Env::default().set("NCCL_RUSTNET_PROFILER_EVENTS", events);
    vec![
        TestCase::new("profiler::events_are_recorded_in_fixed_memory")
            .with_host(make_env("network"), check_recording)
            .with_host(
                make_env("kernel").set("NCCL_RUSTNET_STATS_DIR", "{scratch}/kernel"),
                check_kernel_statistics,
            )
            .with_host(make_env("Calls").set("NCCL_RUSTNET_STATS", 0), |_| {
                let event_mask = CommunicatorSpec::new(1).init_rank(0).event_mask;
                assert_eq!(event_mask, ncclProfileCollApi | ncclProfileColl | ncclProfileP2p);
            }),
        TestCase::new("profiler::late_rank_is_a_straggler_and_slow_link_is_not")
            .with_host(make_env("network"), check_straggler),
    ]
}

fn find_state(snapshot: &Value, id: u64) -> &Value {
    filter_by_communicator(&snapshot["communicators"], "id", id).first().unwrap_or(&&Value::Null)
}

fn check_recording(_: &Host) {
    let network_mask = ncclProfileColl | ncclProfileP2p | ncclProfileProxyOp | ncclProfileProxyStep;
    let single_rank = CommunicatorSpec { rank_count: 1, ..CommunicatorSpec::new(9) }.init_rank(0);
    assert!(single_rank.context.is_null());
    single_rank.post_p2p(c"Send", 0).finish_events();

    // A shared proxy thread goes on with the events of a finalized communicator.
    let closed_rank = CommunicatorSpec::new(1).init_rank(2);
    let aborted_operation = closed_rank.enter_collective(ALL_REDUCE);
    closed_rank.finalize();
    closed_rank.finalize();
    let rank = CommunicatorSpec::new(2).init_rank(2);
    assert_eq!(rank.event_mask, network_mask | ncclProfileCollApi);
    let running_operation = rank.enter_collective(ALL_REDUCE);
    aborted_operation.finish_events();
    assert!(closed_rank.enter_collective(ALL_REDUCE).task.is_null());

    // Under PXN, another process's handles can equal this one's, or be another profiler's pointers.
    assert!(rank.queue_proxy_op(running_operation.task, process::id() + 1, 0, true).is_null());
    let mut foreign_rank = rank;
    foreign_rank.rank = 3;
    assert!(foreign_rank.queue_proxy_op(running_operation.task, process::id(), 0, true).is_null());
    foreign_rank.context = ptr::without_provenance_mut(0x7f00_dead_b000);
    assert!(foreign_rank.queue_proxy_op(foreign_rank.context, process::id(), 0, true).is_null());
    assert!(foreign_rank.start_step(ptr::null_mut(), 0).is_null());

    let v4_rank = CommunicatorSpec { abi_version: 4, ..CommunicatorSpec::new(3) }.init_rank(0);
    assert_eq!(v4_rank.event_mask, network_mask);
    let allocation_count = count_plugin_allocations(|| {
        // More than a ring holds, behind an operation that is still running.
        (0..2500).for_each(|_| {
            drop(rank.enqueue_collective(Collective { element_count: 4, ..ALL_REDUCE }))
        });
        let captured_call = rank.call_collective(ALL_GATHER, true);
        (0..3).for_each(|_| {
            rank.launch_collective(ALL_GATHER, captured_call)
                .start_ring()
                .start_gpu()
                .finish_events()
        });
        rank.post_p2p(c"Send", 0).finish_events();
        v4_rank.enter_collective(ALL_GATHER).finish_events();
    });
    assert_eq!(allocation_count, 0);

    let snapshot = wait_for_local_snapshot("the last operation", |snapshot| {
        find_state(snapshot, 3)["size_classes"][0]["latency"].is_object()
            && find_state(snapshot, 2)["launches"] == 3
            && find_state(snapshot, 2)["size_classes"][3]["latency"].is_object()
    });
    assert_eq!(find_state(&snapshot, 1)["closed"], true);
    assert_eq!(find_state(&snapshot, 1)["operations"][0]["stage"], "running");
    let state = find_state(&snapshot, 2);
    assert_eq!(
        [&state["name"], &state["calls"], &state["awaited_ranks"]],
        [&json!("tp"), &json!(2501), &json!([1])]
    );
    let expected_operation = json!({
        "sequence": "call", "seq": 1, "function": "AllReduce", "data_type": "bfloat16", "count": 2 << 20,
        "root": 0, "stage": "running", "gpu_started": true,
    });
    assert_eq!(state["operations"][0], expected_operation);
    let classes = state["size_classes"].as_array().unwrap().iter();
    let summaries = classes.map(|class| {
        json!([class["function"], class["max_bytes"], class["count"], class["data_types"]])
    });
    let expected_summaries = json!([
        ["AllReduce", 8, 2500, ["bfloat16"]],
        ["AllReduce", 4 << 20, 1, ["bfloat16"]],
        ["AllGather", 8192, 3, ["bfloat16"]],
        ["Send", 32, 1, ["float32"]],
    ]);
    assert_eq!(Value::from_iter(summaries), expected_summaries);
    assert_eq!(find_state(&snapshot, 3)["calls"], Value::Null);
    assert_eq!(find_state(&snapshot, 3)["operations"][0]["data_type"], "int8");
    assert_contains(
        run_top(&[]),
        &[
            "communicator 0x2 (tp): rank 2 of 4, last AllReduce 2501",
            "AllGather up to 8K: count 3, p50",
        ],
    );
}

/// The modelled kernel takes exactly 1 ms.
fn check_kernel_statistics(host: &Host) {
    let rank = CommunicatorSpec { node_count: 1, ..CommunicatorSpec::new(4) }.init_rank(0);
    assert_ne!(rank.event_mask & ncclProfileKernelCh, 0);
    rank.enqueue_collective(ALL_REDUCE).start_gpu().finish_events();
    let get_latency =
        |snapshot: &Value| find_state(snapshot, 4)["size_classes"][0]["latency"].clone();
    let snapshot =
        wait_for_local_snapshot("a latency", |snapshot| get_latency(snapshot).is_object());
    let latency = get_latency(&snapshot);
    assert_eq!([&latency["p50"], &latency["p99"]], [0.001, 0.001]);
    let expected_bytes_per_second = f64::from(4 << 20) * 1.5 / 0.001;
    assert!(
        (latency["bus_bytes_per_second"].as_f64().unwrap() - expected_bytes_per_second).abs() < 1.0
    );
    let labels =
        r#"communicator="0x4",communicator_rank="0",function="AllReduce",max_bytes="4194304""#;
    assert_contains(
        run_top(&["--prometheus"]),
        &[
            "rustnet_collective_operations_total{",
            &format!("{labels}}} 1 "),
            &format!(r#"{labels},quantile="0.5"}} 0.001"#),
        ],
    );

    // A snapshot from before the profiler existed opens beside this one.
    let saved_path = host.scratch_dir().join("saved.json");
    fs::write(&saved_path, format!("{}{snapshot}", include_str!("../format_1.json"))).unwrap();
    let top_output = run_top_json(&[saved_path.to_str().unwrap()]);
    let processes = top_output["processes"].as_array().unwrap();
    assert!(processes.iter().any(|process| process["communicators"].is_null()));
    assert!(processes.iter().any(|process| get_latency(process).is_object()));
    assert_eq!(top_output["stalls"], json!([]));
}

fn check_straggler(_: &Host) {
    const STRAGGLER_DELAY: Duration = Duration::from_millis(20);
    let tree_all_reduce = Collective { algorithm: c"TREE", ..ALL_REDUCE };
    let [slow_link_ranks, slow_gpu_ranks, slow_host_ranks] =
        [1, 2, 3].map(|id| CommunicatorSpec::new(id).init_ranks());
    let top_output = wait_until_with_poll_delay("two stragglers", || {
        for _ in 0..6 {
            let mut operations = Vec::from_iter(
                slow_link_ranks.iter().map(|rank| rank.enter_collective(ALL_REDUCE)),
            );
            operations
                .extend([0, 1, 3].map(|rank| slow_gpu_ranks[rank].enter_collective(ALL_REDUCE)));
            let queued_operation = slow_gpu_ranks[2].enqueue_collective(ALL_REDUCE).start_ring();
            operations.extend(
                [0, 2, 3].map(|rank| slow_host_ranks[rank].enter_collective(tree_all_reduce)),
            );
            thread::sleep(STRAGGLER_DELAY);
            operations.extend([
                queued_operation.start_gpu(),
                slow_host_ranks[1].enter_collective(tree_all_reduce),
            ]);
            operations.into_iter().for_each(|operation| operation.finish_events());
        }
        Some(run_top_json(&[]))
            .filter(|top_output| top_output["stragglers"].as_array().unwrap().len() >= 2)
    });
    let stragglers = top_output["stragglers"].as_array().unwrap();
    let straggler_ids =
        stragglers.iter().map(|straggler| json!([straggler["communicator"], straggler["rank"]]));
    assert_eq!(Value::from_iter(straggler_ids), json!([["0x2", 2], ["0x3", 1]]));
    assert!(stragglers[0]["late_seconds"].as_f64().unwrap() > STRAGGLER_DELAY.as_secs_f64() / 2.0);
    assert_eq!(top_output["stalls"], json!([]));
}
