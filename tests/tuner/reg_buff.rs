//! Rows that set `regBuff`.

use libloading::os::unix::Library;
use rustnet::tuner::profile::Profile;
use rustnet_test::{Env, Host, TestCase, compile_mock_nccl};

use crate::mock_nccl::*;
use crate::unsafe_rows::expect_warnings;

/// Has the kinds of row that NVIDIA's example file has: 8 and 10 fields, and each `regBuff` value.
const PROFILE: &str = "\
# collective_type,min_bytes,max_bytes,algorithm,protocol,channels,nNodes,nRanks,numPipeOps,regBuff
allreduce,0,4096,tree,simple,3,2,-1,-1,1
allreduce,4097,999999,ring,simple,5,2,16,1,0
allreduce,1000000,4294967295,ring,ll128,-1,-1,-1,3,-1

broadcast,0,4096,ring,simple,6,2,-1,-1,1
reduce,0,4096,ring,simple,6,-1,-1,1,0
allgather,0,4096,ring,simple,7,2,-1,-1,1
allgather,0,4294967295,ring,ll128,8,2,-1
reducescatter,0,4096,ring,simple,9,2,-1,1,1
reducescatter,4097,4294967295,ring,simple,-1,-1,-1,3,0
";

pub fn list_cases() -> Vec<TestCase> {
    let create_case =
        |name, body: fn(&Host)| TestCase::new(name).with_host(make_profile_env(), body);
    vec![
        create_case("reg_buff_rows_apply_to_collectives_without_a_root", check_reg_buff_matching)
            .check_output(expect_warnings("it depends on regBuff", 2)),
        create_case("reg_buff_rows_for_any_collective_skip_broadcast_and_reduce", |_| {
            write_profile("-1,0,-1,ring,simple,2,-1,-1,-1,1\n-1,0,-1,ring,simple,3,-1,-1,-1,0");
            let tuner = Tuner::init_default(6);
            assert_eq!(
                [BROADCAST, REDUCE].map(|collective| tuner.get_coll_info(collective, 8)),
                [DEFAULT_SELECTION; 2]
            );
            let selections =
                tuner.get_coll_info_by_reg_buff(ALL_GATHER, 8, 1, &make_default_costs());
            assert_eq!(selections, [(RING, SIMPLE, 3), (RING, SIMPLE, 2)]);
        }),
        create_case("reg_buff_rows_need_the_parameter", |_| (1..=3).for_each(assert_rows_skipped))
            .check_output(expect_warnings("that set regBuff are not applied", 1)),
        create_case("reg_buff_rows_are_skipped_on_nccl_2_26", |host| {
            let _nccl = load_mock_nccl(host, [2, 26, 6]);
            assert_rows_skipped(4);
        })
        .check_output(expect_warnings("that set regBuff are not applied", 1)),
        TestCase::new("reg_buff_is_in_the_digest").with_host(Env::default(), |_| {
            let [wildcard_digest, unregistered_digest, registered_digest] =
                [-1, 0, 1].map(|reg_buff| {
                    let profile_text = format!("allreduce,0,9,ring,ll,1,-1,-1,-1,{reg_buff}");
                    Profile::parse(&profile_text).unwrap().compute_digest()
                });
            assert!(
                wildcard_digest != unregistered_digest
                    && wildcard_digest != registered_digest
                    && unregistered_digest != registered_digest
            );
        }),
    ]
}

pub fn load_mock_nccl(host: &Host, version: [u32; 3]) -> Library {
    let path = host.scratch_dir().join("libnccl.so.2");
    compile_mock_nccl(&path, version);
    // SAFETY: the library has no initializer.
    unsafe { Library::new(&path) }.unwrap()
}

fn check_reg_buff_matching(host: &Host) {
    let _nccl = load_mock_nccl(host, [2, 27, 3]);
    write_profile(PROFILE);
    for tuner in [4, 5, 6].map(Tuner::init_default) {
        for (collective, message_bytes, pipe_op_count, expected_selections) in [
            (ALL_REDUCE, 8, 1, [DEFAULT_SELECTION, (TREE, SIMPLE, 3)]),
            (ALL_REDUCE, 5000, 1, [(RING, SIMPLE, 5), DEFAULT_SELECTION]),
            (ALL_REDUCE, 1 << 20, 3, [(RING, LL128, 0); 2]),
            (ALL_GATHER, 8, 1, [(RING, LL128, 8), (RING, SIMPLE, 7)]),
            (REDUCE_SCATTER, 8, 1, [DEFAULT_SELECTION, (RING, SIMPLE, 9)]),
            (REDUCE_SCATTER, 5000, 3, [(RING, SIMPLE, 0), DEFAULT_SELECTION]),
            (BROADCAST, 8, 1, [DEFAULT_SELECTION; 2]),
            (REDUCE, 8, 1, [DEFAULT_SELECTION; 2]),
        ] {
            let selections = tuner.get_coll_info_by_reg_buff(
                collective,
                message_bytes,
                pipe_op_count,
                &make_default_costs(),
            );
            assert_eq!(
                selections, expected_selections,
                "collective {collective}, {message_bytes} bytes"
            );
        }
    }
}

fn assert_rows_skipped(version: u32) {
    write_profile(PROFILE);
    let tuner = Tuner::init_default(version);
    assert_eq!(
        [8, 5000].map(|message_bytes| tuner.get_coll_info(ALL_REDUCE, message_bytes)),
        [DEFAULT_SELECTION; 2]
    );
}
