#!/usr/bin/env python3
"""Compare rustnet's TCP path with NCCL's Socket on real collectives, over loopback.

Needs a GPU, NCCL and `make collectives-driver`. Each configuration runs in its own long-lived
process. Their samples are interleaved at each size, so that drift in the machine's speed affects
all equally. With --link-gbps, all run in a private network namespace with a rate-limited loopback.
"""

import argparse
import importlib.util
import os
import re
import select
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import report
from link import Link, LinkError, parse_rate
from results import Configuration, Results, Role, Series, parse_size

START_TIME = time.monotonic()
TARGET_DIR = Path(__file__).resolve().parents[2] / "target"
COLLECTIVES = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv"]
REDUCTIONS = ["all_reduce", "reduce_scatter"]
TENSOR_SUFFIXES = [".bf16", ".fp16", ".fp32"]
FULL_RUN_SIZES = "8,128,1K,4K,16K,64K,256K,1M,8M,32M,64M,256M,1004,100012,3000020,20000044"
OTHER_SIZES = "8,1K,16K,128K,1M,8M,64M,1004,100012,3000020"
SHORT_RUN_SIZES = "8,1K,16K,128K,1M,8M,64M"
# Keeps the CUDA launch queue from filling, which would block the other ranks' threads.
MAX_ITERATIONS = 100
MAX_RANKS_PER_IDLE_JOB = 6

BASE_ENVIRONMENT = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_DEBUG": "INFO",
    "NCCL_DEBUG_SUBSYS": "INIT,NET",
}
SOCKET_SETTINGS = {"NCCL_NET": "Socket"}
ONE_THREAD_SETTINGS = SOCKET_SETTINGS | {"NCCL_SOCKET_NTHREADS": "1", "NCCL_NSOCKS_PERTHREAD": "1"}
STANDARD_CONFIGURATIONS = [
    Configuration("socket", "default", SOCKET_SETTINGS),
    Configuration("socket-threads", "tuned", ONE_THREAD_SETTINGS | {"NCCL_SOCKET_NTHREADS": "2"}),
    Configuration("socket-channels", "tuned", ONE_THREAD_SETTINGS | {"NCCL_MIN_NCHANNELS": "4"}),
    Configuration("rustnet", "rustnet", {"NCCL_NET": "rustnet"}),
    Configuration("matched", "matched", SOCKET_SETTINGS),
    Configuration("matched-threads", "matched", ONE_THREAD_SETTINGS),
]


class JobError(Exception):
    """A job exited, timed out or used the wrong transport."""


class Job:
    """The driver process (main.rs) of one configuration."""

    def __init__(
        self,
        configuration: Configuration,
        command: list[str],
        extra_env: dict[str, str],
        log_path: Path,
    ) -> None:
        self.configuration = configuration
        self.log_path = log_path
        inherited_env = {
            key: value for key, value in os.environ.items() if not key.startswith("NCCL_")
        }
        with log_path.open("w") as stderr:
            self.process = subprocess.Popen(
                command,
                env=inherited_env | BASE_ENVIRONMENT | configuration.settings | extra_env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                bufsize=0,
            )

    def read_reply(self, timeout_seconds: float) -> bytes:
        assert self.process.stdout
        if not select.select([self.process.stdout], [], [], timeout_seconds)[0]:
            raise JobError(f"no reply within {timeout_seconds:g} s")
        if not (line := self.process.stdout.readline()):
            raise JobError(f"exit status {self.process.wait()}")
        return bytes(line)

    def wait_for_channel_count(self) -> int:
        """Wait for the communicator, check its transport, and return its channel count."""
        self.read_reply(timeout_seconds=60)
        log = self.log_path.read_text(errors="replace")
        networks = set(re.findall(r"via NET/(\w+)/", log))
        if networks != {self.configuration.settings["NCCL_NET"]}:
            raise JobError(f"the channels use the networks {sorted(networks)}")
        return int(re.findall(r"(\d+) coll channels", log)[-1])

    def measure_collective(
        self, collective: str, size_bytes: int, iteration_count: int
    ) -> tuple[float, float]:
        assert self.process.stdin
        self.process.stdin.write(f"{collective} {size_bytes} {iteration_count}\n".encode())
        elapsed_seconds, cpu_seconds = self.read_reply(timeout_seconds=10).split()
        return float(elapsed_seconds), float(cpu_seconds)

    def stop_process(self) -> None:
        self.process.kill()
        self.process.wait()


class Comparison:
    """All configurations at one rank count. A failed job is removed, and the others continue."""

    def __init__(
        self, options: argparse.Namespace, rank_count: int, temp_dir: Path, results: Results
    ) -> None:
        self.options = options
        self.rank_count = rank_count
        self.temp_dir = temp_dir
        self.results = results
        self.jobs: list[Job] = []
        self.idle_jobs: list[Job] = []
        self.channel_counts: dict[str, int] = {}
        self.link_env: dict[str, str] = {}

    def list_collectives(self) -> list[str]:
        if not self.options.tensor or self.rank_count == 2:
            return list(self.options.collectives)
        if skipped_names := [name for name in self.options.collectives if name in REDUCTIONS]:
            self.results.conditions.append(
                f"Skipped at {self.rank_count} ranks: {', '.join(skipped_names)}. A floating-point "
                "sum of more than 2 ranks depends on its order, and cannot be verified."
            )
        return [name for name in self.options.collectives if name not in REDUCTIONS]

    def list_sizes(self, collective: str) -> list[int]:
        default_sizes = (
            FULL_RUN_SIZES if (collective, self.rank_count) == ("all_reduce", 2) else OTHER_SIZES
        )
        return sorted(map(parse_size, (self.options.sizes or default_sizes).split(",")))

    def spawn_driver(
        self,
        configuration: Configuration,
        rank_count: int,
        arguments: list[str],
        extra_env: dict[str, str],
    ) -> Job:
        command = [
            str(self.options.driver.resolve()),
            f"--nccl={self.options.nccl / 'lib/libnccl.so.2'}",
            f"--copy-dir={self.options.copy_dir or self.temp_dir / 'copies'}",
            f"--ranks={rank_count}",
            *arguments,
        ]
        if configuration.role == "rustnet":
            plugin = configuration.settings.get("NCCL_NET_PLUGIN", self.options.plugin)
            command.append(f"--plugin={plugin}")
        log_path = self.options.out / f"{configuration.name}-{rank_count}-ranks.log"
        return Job(configuration, command, self.link_env | extra_env, log_path)

    def start_job(self, configuration: Configuration, extra_env: dict[str, str]) -> Job:
        max_bytes = max(self.list_sizes(collective)[-1] for collective in self.options.collectives)
        arguments = [f"--max-bytes={max_bytes}"]
        if self.options.tensor:
            arguments.append(f"--tensor={self.options.tensor}")
        self.jobs.append(self.spawn_driver(configuration, self.rank_count, arguments, extra_env))
        return self.jobs[-1]

    def start_idle_jobs(self) -> None:
        """Start rustnet ranks that run one large all-reduce, and then only keep their comms."""
        for first_rank in range(0, self.options.idle_ranks, MAX_RANKS_PER_IDLE_JOB):
            rank_count = min(MAX_RANKS_PER_IDLE_JOB, self.options.idle_ranks - first_rank)
            configuration = Configuration(f"idle{first_rank}", "rustnet", {"NCCL_NET": "rustnet"})
            arguments = [f"--max-bytes={report.MIN_LARGE_BYTES}"]
            self.idle_jobs.append(self.spawn_driver(configuration, rank_count, arguments, {}))

    def wait_for_idle_jobs(self) -> None:
        def run_all_reduce(job: Job) -> None:
            job.wait_for_channel_count()
            job.measure_collective("all_reduce", report.MIN_LARGE_BYTES, 1)

        self.run_step(self.idle_jobs, "starting", run_all_reduce)

    def run_step(
        self, jobs: list[Job], step_name: str, execute_step: Callable[[Job], None]
    ) -> None:
        for job in list(jobs):
            try:
                execute_step(job)
            except (JobError, BrokenPipeError) as error:
                job.stop_process()
                self.jobs = [other_job for other_job in self.jobs if other_job is not job]
                failure = f"{job.configuration.name}, {self.rank_count} ranks, {step_name}: {error}"
                self.results.failures.append(failure)
                log_tail = job.log_path.read_text(errors="replace").splitlines()[-15:]
                print(f"FAILED {failure}", *log_tail, sep="\n    ", file=sys.stderr)

    def start_jobs(self) -> None:
        def record_channel_count(job: Job) -> None:
            self.channel_counts[job.configuration.name] = job.wait_for_channel_count()

        configurations = self.results.configurations
        unmatched_jobs = [
            self.start_job(configuration, {})
            for configuration in configurations
            if configuration.role != "matched"
        ]
        self.run_step(unmatched_jobs, "starting", record_channel_count)
        if channel_count := self.channel_counts.get("rustnet"):
            channel_env = {
                "NCCL_MIN_NCHANNELS": str(channel_count),
                "NCCL_MAX_NCHANNELS": str(channel_count),
            }
            matched_jobs = [
                self.start_job(configuration, channel_env)
                for configuration in configurations
                if configuration.role == "matched"
            ]
            self.run_step(matched_jobs, "starting", record_channel_count)

    def compare_size(self, collective: str, size_bytes: int) -> None:
        iteration_counts: dict[Job, int] = {}
        series_by_job: dict[Job, Series] = {}
        # CPU time is counted in scheduler ticks, so the sizes that report it run longer.
        sample_seconds = (
            self.options.milliseconds / 1000 * (4 if size_bytes >= report.MIN_LARGE_BYTES else 1)
        )

        def calibrate_iterations(job: Job) -> None:
            elapsed_seconds, _ = job.measure_collective(
                collective, size_bytes, 1 if size_bytes >= report.MIN_LARGE_BYTES else 5
            )
            iteration_counts[job] = max(
                1, min(round(sample_seconds / elapsed_seconds), MAX_ITERATIONS)
            )
            name = job.configuration.name
            series_by_job[job] = Series(
                name, self.rank_count, collective, size_bytes, self.channel_counts[name], [], []
            )

        def take_sample(job: Job) -> None:
            elapsed_seconds, cpu_seconds = job.measure_collective(
                collective, size_bytes, iteration_counts[job]
            )
            series_by_job[job].elapsed_seconds.append(elapsed_seconds)
            series_by_job[job].cpu_seconds.append(cpu_seconds)

        step_name = f"{collective} of {size_bytes} bytes"
        self.run_step(self.jobs, step_name, calibrate_iterations)
        for round_index in range(self.options.rounds):
            self.run_step(self.jobs[::-1] if round_index % 2 else self.jobs, step_name, take_sample)
        self.results.series += [series_by_job[job] for job in self.jobs]

    def run_comparison(self) -> None:
        link = None
        if self.options.link_gbps:
            link = Link(self.options.link_gbps, self.rank_count, self.options.burst)
            self.link_env = link.write_topology(self.temp_dir)
            self.results.conditions.append(link.format_description())
            print_progress(link.format_description())
        try:
            self.start_idle_jobs()
            self.start_jobs()
            self.wait_for_idle_jobs()
            print_progress(
                f"{self.rank_count} ranks are ready, with channel counts {self.channel_counts}"
            )
            for collective in self.list_collectives():
                for size_bytes in self.list_sizes(collective):
                    self.compare_size(collective, size_bytes)
                self.results.save_json(self.options.out / "results.json")
                print_progress(f"{collective} is done")
        finally:
            for job in self.jobs + self.idle_jobs:
                job.stop_process()
        if link and (drop_count := link.count_drops()):
            self.results.failures.append(f"tbf dropped {drop_count} packets")


def print_progress(message: str) -> None:
    print(f"[{time.monotonic() - START_TIME:5.1f} s] {message}", file=sys.stderr)


def parse_experiment(text: str) -> Configuration:
    if not (match := re.fullmatch(r"([\w.+-]+):(\w+=.*)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME:VARIABLE=VALUE,...")
    assignments = (assignment.partition("=") for assignment in re.split(r",(?=\w+=)", match[2]))
    settings = {"NCCL_NET": "rustnet"} | {variable: value for variable, _, value in assignments}
    role: Role = "rustnet" if settings["NCCL_NET"] == "rustnet" else "tuned"
    return Configuration(match[1], role, settings)


def parse_choices(valid_names: list[str], text: str) -> list[str]:
    chosen_names = [name for name in text.split(",") if name]
    if unknown_names := set(chosen_names) - set(valid_names):
        raise argparse.ArgumentTypeError(
            f"{sorted(unknown_names)} not among {','.join(valid_names)}"
        )
    return chosen_names


def parse_tensor(text: str) -> Path | None:
    if text == "random":
        return None
    if Path(text).suffix not in TENSOR_SUFFIXES or not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text!r} is not a {', '.join(TENSOR_SUFFIXES)} file")
    return Path(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_argument = parser.add_argument
    configuration_names = [configuration.name for configuration in STANDARD_CONFIGURATIONS]
    add_argument(
        "experiments",
        nargs="*",
        type=parse_experiment,
        metavar="NAME:VARIABLE=VALUE,...",
        help="one more configuration of rustnet; NCCL_NET_PLUGIN=FILE takes another build, "
        "and NCCL_NET=Socket makes it one more tuned Socket",
    )
    add_argument(
        "--only",
        type=partial(parse_choices, configuration_names),
        default=configuration_names,
        help=f"of {','.join(configuration_names)}",
    )
    add_argument("--quick", action="store_true", help="default to a short two-rank all-reduce")
    add_argument("--collectives", type=partial(parse_choices, COLLECTIVES), default=COLLECTIVES)
    add_argument(
        "--ranks", type=partial(parse_choices, list("2345678")), default="2,4", help="default: 2,4"
    )
    add_argument("--sizes", help=f"bytes in the larger buffer, such as {SHORT_RUN_SIZES}")
    add_argument("--rounds", type=int, default=3, help="samples of each point, whose median counts")
    add_argument("--milliseconds", type=float, default=10, help="length of a sample")
    add_argument("--link-gbps", type=parse_rate, help="each rank's rate; needs `ip` and `tc`")
    add_argument("--burst", type=parse_size, help="tbf's burst; default: the least that suffices")
    add_argument(
        "--tensor",
        type=parse_tensor,
        metavar="FILE",
        help="the input: a file of benches/tensors/export.py, or `random`, which is the default",
    )
    add_argument("--cores", type=int, help="restrict the affinity mask to this many cores")
    add_argument(
        "--idle-ranks",
        type=int,
        choices=range(0, 25, 2),
        default=0,
        metavar="EVEN_COUNT",
        help="rustnet ranks that stay connected and idle beside the measured ones",
    )
    add_argument("--no-plot", action="store_true", help="do not write results.svg")
    add_argument("--copy-dir", type=Path, help="shares library copies among runs of one build")
    add_argument("--driver", type=Path, default=TARGET_DIR / "release/collectives-driver")
    add_argument("--plugin", type=Path, default=TARGET_DIR / "release/librustnet.so")
    add_argument(
        "--nccl", type=Path, help="holds include/nccl.h and lib/libnccl.so.2; default: pip's"
    )
    add_argument(
        "--out", type=Path, default=TARGET_DIR / "benches", help="for results.* and the logs"
    )
    if parser.parse_args().quick:
        parser.set_defaults(collectives="all_reduce", ranks="2", sizes=SHORT_RUN_SIZES)
    options = parser.parse_args()
    if not options.driver.is_file():
        parser.error(f"--driver {options.driver} does not exist; run `make collectives-driver`")
    core_count = len(os.sched_getaffinity(0))
    if options.cores is not None and not 1 <= options.cores <= core_count:
        parser.error(f"--cores must be from 1 to {core_count}, got {options.cores}")
    if not options.nccl:
        wheel = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nccl")
        if not wheel or not wheel.submodule_search_locations:
            parser.error("this Python has no NCCL wheel; name its directory with --nccl")
        options.nccl = Path(next(iter(wheel.submodule_search_locations)))
    options.configurations = [
        configuration
        for configuration in STANDARD_CONFIGURATIONS
        if configuration.name in options.only
    ] + options.experiments
    if len({configuration.name for configuration in options.configurations}) < len(
        options.configurations
    ):
        parser.error("two configurations have the same name")
    return options


def describe_machine(nccl: Path) -> str:
    query_command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader", "--id=0"]
    gpu = subprocess.check_output(query_command, text=True).strip()
    header = (nccl / "include/nccl.h").read_text()
    version = ".".join(re.findall(r"#define NCCL_(?:MAJOR|MINOR|PATCH) (\d+)", header))
    return f"one {gpu}, {len(os.sched_getaffinity(0))} cores, NCCL {version}, TCP over loopback"


def main() -> int:
    options = parse_options()
    options.out.mkdir(parents=True, exist_ok=True)
    command = shlex.join(["benches/collectives/compare.py", *sys.argv[1:]])
    if options.cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.cores])
    results = Results(describe_machine(options.nccl), command, options.configurations, [], [])
    results.conditions.append(
        f"Input: {options.tensor.name if options.tensor else 'random bytes'}."
    )
    if options.idle_ranks:
        results.conditions.append(f"Idle rustnet ranks on the host: {options.idle_ranks}.")
    try:
        with tempfile.TemporaryDirectory() as temp_dir:
            for rank_count in options.ranks:
                Comparison(options, int(rank_count), Path(temp_dir), results).run_comparison()
    except LinkError as error:
        results.failures.append(f"--link-gbps {options.link_gbps:g}: {error}")
    results.save_json(options.out / "results.json")
    report.write_report(results, options.out, has_plot=not options.no_plot)
    return 1 if results.failures else 0


if __name__ == "__main__":
    sys.exit(main())
