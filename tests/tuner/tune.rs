//! `rustnet tune` on a mock NCCL that selects a slow protocol by default.

use std::fs;
use std::process::Command;

use rustnet_test::{Env, Host, TestCase, assert_contains, compile_c_library};
use serde_json::{Value, json};

use crate::{create_command, run_command};

pub fn list_cases() -> Vec<TestCase> {
    let make_env = || Env::default().with_mock_gpu().set("SHARED_FILE", "{scratch}/shared");
    let create_case = |name, body: fn(&Host)| {
        TestCase::new(name).with_host(make_env(), body).with_timeout_seconds(180)
    };
    let mut cases = vec![
        create_case("tune_overrides_a_slow_default", check_tune_on_one_gpu),
        create_case("tune_keeps_rows_measured_before_a_corrupt_result", check_corrupt_result),
        create_case("tune_from_snapshots_measures_only_the_jobs_sizes", check_tune_from_snapshots),
        create_case("tune_check_rejects_a_slower_profile", check_slower_profile),
    ];
    for (launcher, [rank_variable, size_variable, local_rank_variable], (variable, value)) in [
        ("torchrun", ["RANK", "WORLD_SIZE", "LOCAL_RANK"], ("MASTER_ADDR", "127.0.0.1")),
        (
            "mpirun",
            ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"],
            ("OMPI_COMM_WORLD_LOCAL_SIZE", "2"),
        ),
        (
            "srun",
            ["SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"],
            ("SLURM_STEP_NODELIST", "localhost"),
        ),
    ] {
        let make_rank_env = |rank| {
            make_env()
                .set(rank_variable, rank)
                .set(size_variable, 2)
                .set(local_rank_variable, rank)
                .set(variable, value)
        };
        let case = TestCase::new(format!("tune_under_{launcher}_writes_the_profile_on_rank_0"))
            .with_timeout_seconds(180);
        cases.push(
            case.with_host(make_rank_env(0), check_launched_rank)
                .with_host(make_rank_env(1), check_launched_rank),
        );
    }
    cases
}

fn create_tune_command(host: &Host) -> Command {
    let mut command = create_unbounded_tune_command(host);
    command.args(["--min-bytes", "16K"]);
    command
}

fn create_unbounded_tune_command(host: &Host) -> Command {
    let nccl_path = host.scratch_dir().join(format!("nccl{}/libnccl.so.2", host.index()));
    let compiler_flags = ["-O2", concat!("-I", env!("CARGO_MANIFEST_DIR"), "/include")];
    compile_c_library(&nccl_path, include_str!("nccl.c"), &compiler_flags);
    let mut command = create_command(host, "tune");
    command.args(["--milliseconds", "0", "--nccl"]).arg(nccl_path);
    command
}

/// Returns the first contiguous range of sizes for which the profile selects Simple for
/// `collective`.
fn read_simple_size_range(
    host: &Host,
    collective: &str,
    rank_count: &str,
) -> Option<(usize, usize)> {
    let profile_text = fs::read_to_string(host.scratch_dir().join("rustnet-profile.csv")).unwrap();
    let rows = profile_text.lines().map(|line| Vec::from_iter(line.split(',')));
    rows.filter(|row| {
        row[0] == collective && row[3..5] == ["ring", "simple"] && row[6..] == [rank_count; 2]
    })
    .map(|row| (row[1].parse().unwrap(), row[2].parse().unwrap()))
    .reduce(|(min_bytes, max_bytes): (usize, usize), (next_min_bytes, next_max_bytes)| {
        (min_bytes, if max_bytes + 1 == next_min_bytes { next_max_bytes } else { max_bytes })
    })
}

fn check_tune_on_one_gpu(host: &Host) {
    let collectives = "broadcast,reduce,allgather,reducescatter,allreduce";
    let arguments = format!("--ranks-on-one-gpu 3 --max-bytes 32K --collectives {collectives}");
    assert!(run_command(&mut create_tune_command(host), &arguments).0);
    let plot_svg = fs::read_to_string(host.scratch_dir().join("rustnet-profile.svg")).unwrap();
    for collective in collectives.split(',') {
        assert_eq!(read_simple_size_range(host, collective, "3"), Some((16384, 32768)));
        assert!(plot_svg.contains(&format!("{collective}: speed-up")));
    }
}

fn check_tune_from_snapshots(host: &Host) {
    let run_tune = |rank_count: u32| {
        let make_size_class = |function, max_bytes: usize| json!({ "function": function, "max_bytes": max_bytes, "count": 9, "data_types": ["bfloat16"] });
        let size_classes = [
            make_size_class("AllGather", 32768),
            make_size_class("Send", 32768),
            make_size_class("AllReduce", 1 << 20),
        ];
        let mut snapshot: Value =
            serde_json::from_str(include_str!("../top/format_1.json")).unwrap();
        snapshot["communicators"] =
            json!([{ "ranks": rank_count, "nodes": rank_count, "size_classes": size_classes }]);
        fs::write(host.scratch_dir().join("job.json"), snapshot.to_string()).unwrap();
        run_command(
            &mut create_unbounded_tune_command(host),
            "--ranks-on-one-gpu 2 --max-bytes 64K --from job.json",
        )
    };
    let (is_success, output_text) = run_tune(8);
    assert!(!is_success);
    assert_contains(output_text, &["has 2 ranks on 2 nodes, but", "have 8 ranks on 8 nodes"]);
    let (is_success, output_text) = run_tune(2);
    assert!(is_success);
    assert_contains(
        output_text,
        &["leaving out 1 size classes", "[######------]", "0 s left  2/2 allgather  32K"],
    );
    assert_eq!(read_simple_size_range(host, "allgather", "2"), Some((16384, 32768)));
    let profile_text = fs::read_to_string(host.scratch_dir().join("rustnet-profile.csv")).unwrap();
    assert!(profile_text.contains("\n# nccl_version: 2.") && !profile_text.contains("allreduce"));
}

fn check_launched_rank(host: &Host) {
    let (is_success, output_text) =
        run_command(&mut create_tune_command(host), "--max-bytes 32K --collectives allgather");
    assert_eq!((is_success, output_text.contains("wrote")), (true, host.index() == 0));
    host.peer().wait_at_barrier("done");
    assert_eq!(read_simple_size_range(host, "allgather", "2"), Some((16384, 32768)));
}

fn check_corrupt_result(host: &Host) {
    let arguments = "--ranks-on-one-gpu 2 --max-bytes 128K --collectives allreduce";
    let (is_success, output_text) =
        run_command(create_tune_command(host).env("CORRUPT_BYTES", "65536"), arguments);
    assert!(
        !is_success
            && output_text.contains("65536 bytes ring/simple")
            && output_text.contains("wrong result at word 16383")
    );
    assert_eq!(read_simple_size_range(host, "allreduce", "2"), Some((16384, 32768)));
}

fn check_slower_profile(host: &Host) {
    fs::write(host.scratch_dir().join("a.csv"), "allreduce,0,-1,ring,ll,-1,-1,-1").unwrap();
    let arguments = "--ranks-on-one-gpu 2 --max-bytes 32K --collectives allreduce --check a.csv";
    assert!(run_command(&mut create_tune_command(host), arguments).0);
    let (is_success, output_text) =
        run_command(create_tune_command(host).env("PREFER_SIMPLE", "1"), arguments);
    assert!(!is_success && output_text.contains("slower than NCCL's choice at 1 sizes"));
}
