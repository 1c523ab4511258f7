#!/usr/bin/env python3
"""Time a whole PyTorch job on a rate-limited link, with NCCL's Socket and with rustnet in turn.

The job is the examples' transformer in bf16, widened and filled with trained weights: its training
step under FSDP, and its tensor-parallel decode. Needs PyTorch, a GPU, `ip` and `tc`.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

import report
from compare import STANDARD_CONFIGURATIONS, TARGET_DIR, Job, JobError, parse_experiment
from link import Link, LinkError, parse_rate
from results import Configuration, parse_size

RANK_COUNT = 2
# The namespace is new, so its ports are free.
FIRST_STORE_PORT = 29500
REPLY_TIMEOUT_SECONDS = 120
WORKLOAD_LABELS = {
    "fsdp": "FSDP step",
    "decode": "tensor-parallel decode, one token",
    "all_reduce": "all-reduce of 4 bytes",
}
TIME_SLICING_NOTE = (
    "The ranks are processes, which take turns on one GPU. So every collective costs at least the "
    "last row's time under any transport, and the ranks' computation is serial. That hides all "
    "differences in latency, and moves each ratio towards 1. The decode has no KV cache: a token "
    "is four all-reduces of the whole sequence, far larger than those of an inference server."
)


def start_rank(
    options: argparse.Namespace, configuration: Configuration, rank: int, job_env: dict[str, str]
) -> Job:
    command = [
        sys.executable,
        str(Path(__file__).with_name("job_rank.py")),
        f"--weights={options.weights}",
        f"--hidden-size={options.hidden_size}",
        f"--device={options.device}",
    ]
    plugin = options.plugin.resolve() if configuration.role == "rustnet" else "none"
    search_path = [str(TARGET_DIR.parent / "examples"), os.environ.get("PYTHONPATH")]
    rank_env = {
        "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
        "MASTER_ADDR": "127.0.0.1",
        "WORLD_SIZE": str(RANK_COUNT),
        "RANK": str(rank),
        "LOCAL_RANK": "0",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_HOSTID": f"host{rank}",
        "NCCL_MNNVL_ENABLE": "0",
        "NCCL_RAS_ENABLE": "0",
        "NCCL_NET_PLUGIN": configuration.settings.get("NCCL_NET_PLUGIN", str(plugin)),
    }
    log_path = options.out / f"{configuration.name}-rank{rank}.log"
    return Job(configuration, command, job_env | rank_env, log_path)


def read_rank_reply(rank_job: Job) -> list[bytes]:
    try:
        return rank_job.read_reply(REPLY_TIMEOUT_SECONDS).split()
    except JobError as error:
        log_tail = rank_job.log_path.read_text(errors="replace").splitlines()[-15:]
        raise JobError("\n    ".join([f"{rank_job.log_path}: {error}", *log_tail])) from error


def take_sample(rank_jobs: list[Job], workload: str) -> tuple[float, bytes]:
    """Returns the slowest rank's seconds for one step, and all ranks' digests."""
    for rank_job in rank_jobs:
        assert rank_job.process.stdin
        rank_job.process.stdin.write(f"{workload}\n".encode())
    rank_seconds, digests = zip(*map(read_rank_reply, rank_jobs), strict=True)
    return max(map(float, rank_seconds)), b"".join(digests)


def compare_workload(jobs: dict[str, list[Job]], workload: str, round_count: int) -> list[str]:
    samples: dict[str, list[tuple[float, bytes]]] = {name: [] for name in jobs}
    # The first round is a warm-up.
    for round_index in range(1 + round_count):
        for name in reversed(jobs) if round_index % 2 else jobs:
            samples[name].append(take_sample(jobs[name], workload))
    step_seconds = {
        name: median(elapsed_seconds for elapsed_seconds, _ in samples[name][1:]) for name in jobs
    }
    digest_sequences = {tuple(digest for _, digest in samples[name]) for name in jobs}
    return [
        WORKLOAD_LABELS[workload],
        *(
            f"{duration * 1e3:.1f} ({report.format_ratio(step_seconds['socket'] / duration)})"
            for duration in step_seconds.values()
        ),
        "identical" if len(digest_sequences) == 1 else "DIFFERENT",
    ]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_argument = parser.add_argument
    add_argument(
        "experiments",
        nargs="*",
        type=parse_experiment,
        metavar="NAME:VARIABLE=VALUE,...",
        help="one more configuration, as in compare.py",
    )
    add_argument("--weights", type=Path, default=TARGET_DIR / "tensors/weights.bf16")
    add_argument("--link-gbps", type=parse_rate, default=10, help="each rank's rate; default: 10")
    add_argument("--burst", type=parse_size, help="as in compare.py")
    add_argument("--hidden-size", type=int, default=2048, help="default: 2048")
    add_argument("--rounds", type=int, default=5, help="samples of each workload; default: 5")
    add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tests this script")
    add_argument("--plugin", type=Path, default=TARGET_DIR / "release/librustnet.so")
    add_argument("--out", type=Path, default=TARGET_DIR / "benches/job", help="for job.md and logs")
    options = parser.parse_args()
    if options.weights.suffix != ".bf16" or not options.weights.is_file():
        parser.error(f"--weights {options.weights} is not a .bf16 file")
    if options.hidden_size <= 0 or options.hidden_size % 128:
        parser.error(f"--hidden-size must be a positive multiple of 128, got {options.hidden_size}")
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {options.rounds}")
    options.configurations = [
        configuration
        for configuration in STANDARD_CONFIGURATIONS
        if configuration.role != "matched"
    ] + options.experiments
    configuration_names = [configuration.name for configuration in options.configurations]
    if len(set(configuration_names)) < len(configuration_names):
        parser.error("two configurations have the same name")
    return options


def main() -> int:
    options = parse_options()
    options.out.mkdir(parents=True, exist_ok=True)
    jobs: dict[str, list[Job]] = {}
    try:
        link = Link(options.link_gbps, RANK_COUNT, options.burst)
        with tempfile.TemporaryDirectory() as temp_dir:
            link_env = link.write_topology(Path(temp_dir))
            for port, configuration in enumerate(options.configurations, FIRST_STORE_PORT):
                job_env = link_env | {"MASTER_PORT": str(port)}
                jobs[configuration.name] = [
                    start_rank(options, configuration, rank, job_env) for rank in range(RANK_COUNT)
                ]
            for rank_jobs in jobs.values():
                for rank_job in rank_jobs:
                    read_rank_reply(rank_job)
            rows = [compare_workload(jobs, name, options.rounds) for name in WORKLOAD_LABELS]
    except (JobError, LinkError, BrokenPipeError) as error:
        print(f"FAILED {error}", file=sys.stderr)
        return 1
    finally:
        for rank_jobs in jobs.values():
            for rank_job in rank_jobs:
                rank_job.stop_process()
    sections = [
        f"Hidden size {options.hidden_size}, on {options.device}. {link.format_description()}",
        report.format_table(["Milliseconds (speed relative to socket)", *jobs, "Results"], rows),
        TIME_SLICING_NOTE if options.device == "cuda" else "Every configuration used Gloo.",
    ]
    report_text = "\n\n".join(sections) + "\n"
    (options.out / "job.md").write_text(report_text)
    print(report_text, end="")
    return 0 if all(row[-1] == "identical" for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
