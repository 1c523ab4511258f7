//! The latency of one `getCollInfo` call of the tuner, through its C ABI.

use std::hint::black_box;
use std::time::Instant;

use rustnet_bindings::nccl::ncclTuner_v5_t;
use rustnet_test::TestCase;

#[allow(dead_code)]
#[path = "../tests/tuner/mock_nccl.rs"]
mod mock_nccl;
use mock_nccl::{
    ALL_REDUCE, Tuner, find_table, make_default_costs, make_profile_env, write_profile,
};

const CALL_COUNT: usize = 100_000;

fn main() -> std::process::ExitCode {
    rustnet_test::run_cases([10, 1000].map(|row_count| {
        let case = TestCase::new(format!("rows_{row_count}"))
            .with_host(make_profile_env(), move |_| measure_decision_time(row_count));
        case.check_output(|outputs| print!("{}", outputs[0].stdout))
    }))
}

fn measure_decision_time(row_count: usize) {
    let format_row =
        |index| format!("allreduce,{},{},tree,simple,2,-1,-1\n", index * 100, index * 100 + 99);
    write_profile(String::from_iter((0..row_count).map(format_row)));
    let context = Tuner::init_default(5).context;
    let get_coll_info =
        find_table::<ncclTuner_v5_t>("ncclTunerPlugin_v5").unwrap().getCollInfo.unwrap();
    let message_sizes = Vec::from_iter((0..CALL_COUNT).map(|_| fastrand::usize(..row_count * 100)));
    let (mut cost_table, mut channel_count) = (make_default_costs(), 0);
    let cost_table = black_box(cost_table.as_mut_ptr().cast());
    let round_times_ns = (0..21).map(|_| {
        let start_time = Instant::now();
        for &message_bytes in &message_sizes {
            // SAFETY: `cost_table` has 7 algorithms by 3 protocols.
            unsafe {
                get_coll_info(
                    context,
                    ALL_REDUCE,
                    message_bytes,
                    1,
                    cost_table,
                    7,
                    3,
                    0,
                    &mut channel_count,
                )
            };
        }
        start_time.elapsed().as_nanos() / CALL_COUNT as u128
    });
    let mut round_times_ns = Vec::from_iter(round_times_ns);
    round_times_ns.sort_unstable();
    assert_eq!(channel_count, 2);
    println!(
        "{row_count} rows: {} ns per getCollInfo call",
        round_times_ns[round_times_ns.len() / 2]
    );
}
