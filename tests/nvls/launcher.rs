//! `rustnet run` on a node with broken multicast.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::*;

const SINGLE_NODE_JOBS: &[&str] = &[
    "vllm serve model -tp 4",
    "vllm serve model --nnodes 1 --node-rank=0 --distributed-executor-backend mp",
    "vllm serve model --data-parallel-size 2 -dp=2 -n1 --config-format hf",
    "KUBERNETES_SERVICE_HOST=127.0.0.1 LWS_GROUP_SIZE=1 vllm serve model",
    "python3 -m vllm.entrypoints.openai.api_server --model model",
    "torchrun --standalone --nproc-per-node 4 train.py --config a.yaml",
    "python3 -m torch.distributed.run --nnodes=1:1 train.py",
    "SLURM_JOB_NUM_NODES=1 python3 serve.py",
    "WORLD_SIZE=4 LOCAL_WORLD_SIZE=4 python3 serve.py",
    "OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=4 python3 serve.py",
];

const POSSIBLY_MULTI_NODE_JOBS: &[&str] = &[
    "python3 serve.py",
    "KUBERNETES_SERVICE_HOST=127.0.0.1 python3 serve.py",
    "vllm serve model --nnodes 2",
    "vllm serve model --nnod=2",
    "vllm serve model -n 2",
    "vllm serve model -n2",
    "vllm serve model --nnodes 1 --nnodes 2",
    "vllm serve model --distributed_executor_backend ray",
    "vllm serve model --distributed-executor-backend=external_launcher",
    "vllm serve model -dp 4 -dpl 2",
    "vllm serve model --data-parallel-size 4 --data-parallel-size-local 2",
    "vllm serve model --headless",
    "vllm serve --config server.yaml",
    "RAY_ADDRESS=127.0.0.1:1 vllm serve model",
    "LWS_GROUP_SIZE=2 vllm serve model",
    "torchrun --nnodes 2 train.py",
    "torchrun --nnodes 1:4 train.py",
    "PET_NNODES=1:4 torchrun train.py",
    "WORLD_SIZE=2 torchrun train.py",
    "WORLD_SIZE=8 LOCAL_WORLD_SIZE=4 python3 serve.py",
    "WORLD_SIZE=4 LOCAL_WORLD_SIZE=4 SLURM_JOB_NUM_NODES=2 python3 serve.py",
    "SLURM_JOB_NUM_NODES=1 SLURM_HET_SIZE=2 python3 serve.py",
    "SLURM_JOB_NUM_NODES=1 python3 serve.py --backend=ray",
    "SLURM_JOB_NUM_NODES=1 python3 wrapper.py 'vllm serve model --nnodes 2'",
];

struct LaunchOutput {
    /// The job's values of FlashInfer's and PyTorch's variables, with `-` for unset.
    variable_values: String,
    stderr: String,
}

fn create_run_command(host: &Host) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rustnet"));
    command.args(["run", "--library"]).arg(get_artifact_path("librustnet.so"));
    command.env("XDG_CACHE_HOME", host.scratch_dir());
    command
}

/// Runs `[NAME=VALUE...] PROGRAM ARGUMENT...`, where a script that prints those variables replaces
/// the program.
fn launch_job(host: &Host, command_line: &str) -> LaunchOutput {
    let words = shlex::split(command_line).unwrap();
    let variables: Vec<_> = words.iter().map_while(|word| word.split_once('=')).collect();
    let (program, arguments) = words[variables.len()..].split_first().unwrap();
    let script_path = host.scratch_dir().join(program);
    let script_text =
        format!("#!/bin/sh\nprintf %s \"${{{FLASHINFER_VARIABLE}--}} ${{{TORCH_VARIABLE}--}}\"");
    fs::write(&script_path, script_text).unwrap();
    fs::set_permissions(&script_path, fs::Permissions::from_mode(0o755)).unwrap();
    let mut command = create_run_command(host);
    let output =
        command.envs(variables).arg("--").arg(script_path).args(arguments).output().unwrap();
    let [variable_values, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{command_line}: {stderr}");
    LaunchOutput { variable_values, stderr }
}

fn create_vllm_case(
    name: &str,
    env: Env,
    expected_values: &'static str,
    expected_warning: Option<&'static str>,
) -> TestCase {
    TestCase::new(name).with_host(env, move |host| {
        let output = launch_job(host, "vllm serve model");
        assert_eq!(output.variable_values, expected_values);
        match expected_warning {
            Some(expected_warning) => assert_contains(output.stderr, &[expected_warning]),
            None => assert_eq!(output.stderr, ""),
        }
    })
}

pub fn list_cases() -> Vec<TestCase> {
    let required_message = "on every node of the job, set TORCH_SYMM_MEM_DISABLE_MULTICAST=1";
    vec![
        TestCase::new("run_sets_variables_for_single_node_jobs").with_host(
            make_stale_fabric_env(),
            |host| {
                for job in SINGLE_NODE_JOBS {
                    let output = launch_job(host, job);
                    assert_eq!(output.variable_values, "trtllm 1", "{job}");
                    assert_contains(&output.stderr, &["multicast is broken", "rustnet has set"]);
                    assert!(!output.stderr.contains("on every node"), "{}", output.stderr);
                }
            },
        ),
        TestCase::new("run_only_warns_for_possibly_multi_node_jobs").with_host(
            make_stale_fabric_env(),
            move |host| {
                for job in POSSIBLY_MULTI_NODE_JOBS {
                    let output = launch_job(host, job);
                    assert_eq!(output.variable_values, "- -", "{job}");
                    assert_contains(
                        output.stderr,
                        &[required_message, "=trtllm (if a tensor-parallel group spans"],
                    );
                }
            },
        ),
        create_vllm_case("run_sets_no_variable_when_healthy", make_healthy_env(), "- -", None),
        create_vllm_case(
            "run_sets_no_variable_when_untested",
            make_failing_env("cuMemCreate=2"),
            "- -",
            None,
        ),
        create_vllm_case(
            "run_does_not_probe_with_users_0",
            make_stale_fabric_env().set(ENABLE_VARIABLE, 0),
            "- -",
            None,
        ),
        create_vllm_case(
            "run_survives_a_bind_that_hangs",
            make_failing_env("cuMulticastBindMem=hang"),
            "trtllm 1",
            Some("cuMulticastBindMem hung"),
        ),
        create_vllm_case(
            "run_keeps_users_variables",
            make_stale_fabric_env().set(FLASHINFER_VARIABLE, "mnnvl").set(TORCH_VARIABLE, 0),
            "mnnvl 0",
            Some(required_message),
        ),
        create_vllm_case(
            "run_leaves_torch_variable_in_a_multi_node_domain",
            with_multi_node_domain(make_stale_fabric_env()),
            "trtllm -",
            Some(required_message),
        ),
        TestCase::new("run_does_not_probe_with_0_in_nccl_conf").with_host(
            make_stale_fabric_env().set("NCCL_CONF_FILE", "{scratch}/nccl.conf"),
            |host| {
                fs::write(host.scratch_dir().join("nccl.conf"), "NCCL_NVLS_ENABLE=0\n").unwrap();
                assert_eq!(launch_job(host, "vllm serve model").variable_values, "- -");
            },
        ),
        TestCase::new("run_print_never_probes").with_host(
            make_healthy_env().set("SLURM_JOB_NUM_NODES", 1),
            |host| {
                for print_option in ["--print=shell", "--print=docker"] {
                    assert!(
                        create_run_command(host)
                            .arg(print_option)
                            .output()
                            .unwrap()
                            .status
                            .success()
                    );
                }
                assert_eq!(count_probes(host), 0);
                launch_job(host, "vllm serve model");
                assert_eq!(count_probes(host), 1);
            },
        ),
    ]
}
