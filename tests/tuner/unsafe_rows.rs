//! Rows that would corrupt data, fail a job or lose precision if they were applied as written.

use itertools::iproduct;
use rustnet_test::{Host, Output, TestCase};

use crate::mock_nccl::*;

const NCCL_CHUNK_BYTES: usize = 128 << 10;
const COLLECTIVES: [i32; 5] = [BROADCAST, REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE];
const SLOT_ALGORITHMS: [usize; 5] = [COLLNET_DIRECT, COLLNET_CHAIN, NVLS, NVLS_TREE, PAT];

pub fn list_cases() -> Vec<TestCase> {
    let create_case =
        |name, body: fn(&Host)| TestCase::new(name).with_host(make_profile_env(), body);
    vec![
        create_case("chunk_bytes_never_exceeds_a_slot", check_slot_algorithms).check_output(
            expect_warnings("chunk_bytes=262144 is not applied", SLOT_ALGORITHMS.len()),
        ),
        create_case("chunk_bytes_skips_rings_that_can_be_registered", check_rings_and_trees)
            .check_output(expect_warnings("is not applied", 1)),
        create_case("chunk_bytes_skips_conditional_rows", |_| {
            write_profile("-1,0,-1,-1,-1,-1,-1,-1,1,-1,8192\n-1,0,-1,-1,-1,-1,-1,-1,-1,1,8192");
            assert_eq!(
                get_chunk_size(&Tuner::init_default(6), ALL_REDUCE, 8, TREE, LL),
                NCCL_CHUNK_BYTES
            );
        })
        .check_output(expect_warnings("chunk_bytes is not applied in the row", 1)),
        create_case("fp8_guard_overrides_ring_rows", check_fp8_tables)
            .check_output(expect_warnings("FP8 precision guard", 1)),
        create_case("fp8_guard_is_not_detected_without_fp8", check_unguarded_tables)
            .check_output(expect_warnings("FP8", 0)),
    ]
}

pub fn expect_warnings(
    expected_text: &'static str,
    expected_count: usize,
) -> impl Fn(&[Output]) + Send + Sync {
    move |outputs| {
        assert_eq!(
            outputs[0].stderr.matches(expected_text).count(),
            expected_count,
            "{}",
            outputs[0].stderr
        )
    }
}

fn get_chunk_size(
    tuner: &Tuner,
    collective: i32,
    message_bytes: usize,
    algorithm: usize,
    protocol: usize,
) -> usize {
    tuner.get_chunk_size(collective, message_bytes, algorithm, protocol, NCCL_CHUNK_BYTES)
}

/// Requests less than NCCL's chunk size at 8 bytes, and more at 800. Returns tuners for 1 and 2
/// nodes.
fn init_chunk_tuners() -> [Tuner; 2] {
    write_profile("-1,0,99,-1,-1,-1,-1,-1,-1,-1,32768\n-1,100,-1,-1,-1,-1,-1,-1,-1,-1,262144");
    [1, 2].map(|node_count| {
        Tuner::init_tuner(6, rustnet::sys::generate_random(), node_count, 8).unwrap()
    })
}

fn check_slot_algorithms(_: &Host) {
    let tuners = init_chunk_tuners();
    for (tuner, collective, algorithm) in iproduct!(&tuners, COLLECTIVES, SLOT_ALGORITHMS) {
        let chunk_sizes = [8, 800].map(|message_bytes| {
            get_chunk_size(tuner, collective, message_bytes, algorithm, SIMPLE)
        });
        assert_eq!(chunk_sizes, [32768, NCCL_CHUNK_BYTES], "algorithm {algorithm}");
    }
}

fn check_rings_and_trees(_: &Host) {
    let tuners = init_chunk_tuners();
    for (tuner, collective, algorithm, protocol) in
        iproduct!(&tuners, COLLECTIVES, [TREE, RING], [LL, LL128, SIMPLE])
    {
        let expected_chunk_sizes = match (algorithm, protocol, collective) {
            (RING, SIMPLE, ALL_REDUCE | ALL_GATHER | BROADCAST) => [NCCL_CHUNK_BYTES; 2],
            _ => [32768, 262144],
        };
        let chunk_sizes = [8, 800].map(|message_bytes| {
            get_chunk_size(tuner, collective, message_bytes, algorithm, protocol)
        });
        assert_eq!(chunk_sizes, expected_chunk_sizes, "{collective} {algorithm} {protocol}");
    }
}

/// An all-reduce's costs in microseconds, in the form of NCCL's model: latency plus transfer time.
fn estimate_costs(
    rank_count: usize,
    node_count: usize,
    message_bytes: usize,
    pipe_op_count: i32,
    gb_per_s: f32,
) -> Vec<[f32; 3]> {
    let (rank_count, node_count) = (rank_count as f32, node_count as f32);
    let mut cost_table = vec![[-1.0; 3]; 7];
    for (protocol, base_us, intra_node_us, inter_node_us, efficiency) in
        [(LL, 6.6, 0.6, 5.0, 0.5), (LL128, 14.0, 1.9, 8.5, 0.9), (SIMPLE, 8.4, 3.4, 14.0, 1.0)]
    {
        let transfer_us = 2.0 * message_bytes as f32 / (1000.0 * gb_per_s * efficiency);
        let ring_us = base_us
            + 2.0
                * ((rank_count - node_count) * intra_node_us + (node_count - 1.0) * inter_node_us);
        let tree_us = base_us
            + 2.0
                * ((rank_count / node_count - 1.0) * intra_node_us
                    + node_count.log2() * inter_node_us);
        cost_table[RING][protocol] = ring_us * pipe_op_count as f32 + transfer_us;
        cost_table[TREE][protocol] =
            tree_us * (pipe_op_count as f32 / 8.0).ceil() + 4.0 * transfer_us;
    }
    cost_table
}

fn apply_fp8_guard(mut cost_table: Vec<[f32; 3]>) -> Vec<[f32; 3]> {
    cost_table[RING] = cost_table[RING].map(|cost| cost * 1024.0);
    cost_table
}

/// Asserts the selection from 9 to 32768 ranks and from 8 bytes to 8 GiB, on each version with a
/// table.
fn assert_selections(is_fp8: bool, max_pipe_op_count: i32, expected_selection: Selection) {
    let comm_sizes = [(9, 1), (9, 9), (16, 2), (72, 1), (1024, 1024), (32768, 4096)];
    for (version, (rank_count, node_count)) in iproduct!(3..=6, comm_sizes) {
        let tuner =
            Tuner::init_tuner(version, rustnet::sys::generate_random(), node_count, rank_count)
                .unwrap();
        for (log2_bytes, pipe_op_count, gb_per_s) in
            iproduct!(3..=33, [1, 4, max_pipe_op_count], [0.1, 25.0, 900.0])
        {
            let cost_table =
                estimate_costs(rank_count, node_count, 1 << log2_bytes, pipe_op_count, gb_per_s);
            let cost_table = if is_fp8 { apply_fp8_guard(cost_table) } else { cost_table };
            let selection = tuner.get_coll_info_with_costs(
                ALL_REDUCE,
                1 << log2_bytes,
                pipe_op_count,
                &cost_table,
            );
            assert_eq!(
                selection, expected_selection,
                "{rank_count} ranks, {pipe_op_count} operations: {cost_table:?}"
            );
        }
    }
}

const RING_THEN_TREE_PROFILE: &str = "allreduce,0,-1,ring,simple,1,-1,-1\nallreduce,0,-1,tree,ll128,2,-1,-1\n\
    reducescatter,0,-1,-1,ll,3,-1,-1";

fn check_fp8_tables(_: &Host) {
    write_profile(RING_THEN_TREE_PROFILE);
    assert_selections(true, 64, (TREE, LL128, 2));
    // A row with no algorithm selects ring if only ring has the row's protocol.
    let (tuner, mut cost_table) = (Tuner::init_default(6), apply_fp8_guard(make_default_costs()));
    cost_table[TREE] = [-1.0; 3];
    cost_table[PAT][SIMPLE] = 50.0;
    assert_eq!(tuner.get_coll_info_with_costs(REDUCE_SCATTER, 8, 1, &cost_table), (PAT, SIMPLE, 0));
    // NCCL runs a ring where it has nothing else, so the row costs no precision.
    cost_table[PAT][SIMPLE] = -1.0;
    assert_eq!(tuner.get_coll_info_with_costs(REDUCE_SCATTER, 8, 1, &cost_table), (RING, LL, 3));
}

fn check_unguarded_tables(_: &Host) {
    write_profile(RING_THEN_TREE_PROFILE);
    assert_selections(false, 8, (RING, SIMPLE, 1));
    // NCCL has no guard on 8 ranks, whatever the costs.
    let tuner = Tuner::init_tuner(4, 0, 1, 8).unwrap();
    assert_eq!(
        tuner.get_coll_info_with_costs(ALL_REDUCE, 8, 1, &apply_fp8_guard(make_default_costs())),
        (RING, SIMPLE, 1)
    );
}
