//! The algorithm, protocol, channel count and chunk size that NCCL runs with a profile.

use std::ptr::null_mut;

use rustnet_test::{Env, Host, TestCase};

use crate::mock_nccl::*;

pub fn list_cases() -> Vec<TestCase> {
    let create_case =
        |name, body: fn(&Host)| TestCase::new(name).with_host(make_profile_env(), body);
    let mut cases = vec![
        TestCase::new("no_profile_exports_no_tuner").with_host(Env::default(), assert_no_tuner),
        TestCase::new("tuner_plugin_none_exports_no_tuner")
            .with_host(make_profile_env().set("NCCL_TUNER_PLUGIN", "None"), assert_no_tuner),
        create_case("every_version_follows_the_profile", check_every_version),
        create_case("unavailable_rows_are_skipped", check_unavailable_rows),
        create_case("rows_match_comm_size_and_pipe_op_count", check_row_conditions),
        create_case("v1_and_v2_select_only_always_available_pairs", check_v1_and_v2),
        create_case("chunk_bytes_applies_to_matching_queries", check_chunk_sizes),
        create_case("invalid_queries_keep_nccls_selection", check_invalid_queries),
        create_case("first_matching_row_is_applied", check_first_match),
        create_case("old_nccl_gets_the_tuner_variable", |host| {
            write_profile("# No rows.");
            host.open_plugin(Some(7)).init().unwrap();
            assert_eq!(std::env::var("NCCL_TUNER_PLUGIN").unwrap(), "librustnet.so");
        }),
    ];
    for (variable, value) in [("NCCL_ALGO", "Ring"), ("NCCL_PROTO", "^Simple")] {
        let case = TestCase::new(format!("v1_and_v2_ignore_the_profile_with_{variable}"));
        cases.push(case.with_host(make_profile_env().set(variable, value), |_| {
            write_profile("allreduce,0,-1,tree,simple,-1,-1,-1");
            assert_eq!(
                [1, 2].map(|version| Tuner::init_default(version).get_coll_info(ALL_REDUCE, 8)),
                [DEFAULT_SELECTION; 2]
            );
        }));
    }
    cases
}

fn assert_no_tuner(host: &Host) {
    let initial_variables = Vec::from_iter(std::env::vars_os());
    host.open_plugin(Some(8)).init().unwrap();
    for version in 1..=6 {
        assert!(find_table::<u8>(&format!("ncclTunerPlugin_v{version}")).is_none());
    }
    assert_eq!(Vec::from_iter(std::env::vars_os()), initial_variables);
}

fn check_every_version(_: &Host) {
    write_profile("allreduce,1024,4096,tree,simple,3,-1,-1\nallgather,0,-1,ring,simple,500,-1,-1");
    for version in (1..=6).chain(1..=6) {
        let tuner = Tuner::init_default(version);
        let get_expected_channel_count =
            |channel_count| if version < 3 { 0 } else { channel_count };
        let tuned_selection = (TREE, SIMPLE, get_expected_channel_count(3));
        let selections = [0, 1023, 1024, 4096, 4097]
            .map(|message_bytes| tuner.get_coll_info(ALL_REDUCE, message_bytes));
        assert_eq!(
            selections,
            [
                DEFAULT_SELECTION,
                DEFAULT_SELECTION,
                tuned_selection,
                tuned_selection,
                DEFAULT_SELECTION
            ],
            "v{version}"
        );
        assert_eq!(
            tuner.get_coll_info(ALL_GATHER, usize::MAX),
            (RING, SIMPLE, get_expected_channel_count(64))
        );
        assert_eq!(tuner.get_coll_info(BROADCAST, 2000), DEFAULT_SELECTION);
        tuner.destroy_tuner();
    }
}

fn check_unavailable_rows(_: &Host) {
    write_profile(
        "allreduce,0,99,pat,simple,1,-1,-1\nallreduce,0,99,nvls,simple,2,-1,-1\n\
         allreduce,0,99,collnet_direct,simple,3,-1,-1\nallreduce,0,99,tree,-1,4,-1,-1",
    );
    let (tuner, mut cost_table) = (Tuner::init_default(3), make_default_costs());
    assert_eq!(tuner.get_coll_info_with_costs(ALL_REDUCE, 8, 1, &cost_table), (TREE, LL, 4));
    cost_table[TREE] = [-1.0; 3];
    assert_eq!(tuner.get_coll_info_with_costs(ALL_REDUCE, 8, 1, &cost_table), DEFAULT_SELECTION);
    // NCCL would not cap these channels.
    cost_table[COLLNET_DIRECT][SIMPLE] = 50.0;
    assert_eq!(
        tuner.get_coll_info_with_costs(ALL_REDUCE, 8, 1, &cost_table),
        (COLLNET_DIRECT, SIMPLE, 0)
    );
    cost_table[NVLS][SIMPLE] = 50.0;
    cost_table[PAT][SIMPLE] = 50.0;
    assert_eq!(tuner.get_coll_info_with_costs(ALL_REDUCE, 8, 1, &cost_table), (PAT, SIMPLE, 1));
    // NCCL 2.22 has six algorithms.
    assert_eq!(
        tuner.get_coll_info_with_costs(ALL_REDUCE, 8, 1, &cost_table[..PAT]),
        (NVLS, SIMPLE, 0)
    );
    let single_node_tuner = Tuner::init_tuner(3, 0, 1, 8).unwrap();
    assert_eq!(
        single_node_tuner.get_coll_info_with_costs(ALL_REDUCE, 8, 1, &cost_table[..PAT]),
        (NVLS, SIMPLE, 2)
    );
}

fn check_row_conditions(_: &Host) {
    write_profile(
        "allreduce,0,-1,ring,ll,3,2,16,4\nallreduce,0,-1,ring,ll,4,2,16\n-1,-1,-1,-1,-1,5,4,-1",
    );
    let comm_sizes = [(2, 16), (4, 16), (2, 8)];
    let tuners = comm_sizes
        .map(|(node_count, rank_count)| Tuner::init_tuner(4, 0, node_count, rank_count).unwrap());
    assert_eq!(tuners.each_ref().map(|tuner| tuner.get_coll_info(ALL_REDUCE, 8).2), [4, 5, 0]);
    assert_eq!(tuners[0].get_coll_info_with_costs(ALL_REDUCE, 8, 4, &make_default_costs()).2, 3);
    assert_eq!(tuners[1].get_coll_info(BROADCAST, 8), (RING, LL, 5));
}

fn check_v1_and_v2(_: &Host) {
    write_profile(
        "-1,0,-1,ring,ll128,-1,-1,-1\n-1,0,-1,nvls,simple,-1,-1,-1\n-1,0,-1,tree,ll,-1,-1,-1\n\
         allgather,0,-1,ring,simple,-1,2,16",
    );
    let [v1_tuner, v2_tuner, v3_tuner] = [1, 2, 3].map(Tuner::init_default);
    assert_eq!(v3_tuner.get_coll_info(ALL_REDUCE, 8), (RING, LL128, 0));
    assert_eq!(
        [&v1_tuner, &v2_tuner].map(|tuner| tuner.get_coll_info(ALL_REDUCE, 8)),
        [(TREE, LL, 0); 2]
    );
    // Version 1 does not identify the communicator of a query.
    assert_eq!(
        [v1_tuner, v2_tuner].map(|tuner| tuner.get_coll_info(ALL_GATHER, 8)),
        [DEFAULT_SELECTION, (RING, SIMPLE, 0)]
    );
}

fn check_chunk_sizes(_: &Host) {
    write_profile(
        "allreduce,0,999,tree,simple,-1,-1,-1,,,65536\nallgather,0,-1,-1,-1,-1,-1,-1,,,8",
    );
    let tuner = Tuner::init_default(6);
    assert_eq!(tuner.get_default_chunk_size(ALL_REDUCE, 999, TREE, SIMPLE), 65536);
    assert_eq!(tuner.get_default_chunk_size(ALL_REDUCE, 1000, TREE, SIMPLE), 777);
    assert_eq!(tuner.get_default_chunk_size(ALL_REDUCE, 999, RING, SIMPLE), 777);
    assert_eq!(tuner.get_default_chunk_size(ALL_GATHER, 999, RING, SIMPLE), 777);
}

fn check_invalid_queries(_: &Host) {
    write_profile("-1,0,-1,tree,simple,2,-1,-1,-1,-1,4096");
    let tuner = Tuner::init_default(6);
    assert_eq!(
        [-1, 5, 99].map(|collective| tuner.get_coll_info(collective, 8)),
        [DEFAULT_SELECTION; 3]
    );
    assert_eq!(tuner.get_default_chunk_size(ALL_REDUCE, 8, 99, SIMPLE), 777);
    assert_eq!(
        Tuner { context: null_mut(), ..tuner }.get_coll_info(ALL_REDUCE, 8),
        DEFAULT_SELECTION
    );
}

/// Compares overlapping rows with a linear search. A row's channel count identifies it.
fn check_first_match(_: &Host) {
    let mut rng = fastrand::Rng::with_seed(1);
    let rows = Vec::from_iter((1..=60).map(|channel_count| {
        let min_bytes = rng.usize(..900);
        (min_bytes, min_bytes + rng.usize(..40), channel_count)
    }));
    let format_row = |(min_bytes, max_bytes, channel_count): &_| {
        format!("allreduce,{min_bytes},{max_bytes},ring,ll,{channel_count},-1,-1\n")
    };
    write_profile(String::from_iter(rows.iter().map(format_row)));
    let tuner = Tuner::init_default(5);
    for message_bytes in 0..1000 {
        let first_row = rows.iter().find(|row| (row.0..=row.1).contains(&message_bytes));
        assert_eq!(
            tuner.get_coll_info(ALL_REDUCE, message_bytes).2,
            first_row.map_or(0, |row| row.2),
            "{message_bytes}"
        );
    }
}
