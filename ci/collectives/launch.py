"""Starts a case's ranks on one GPU, each as a host of its own, and reports how they did."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from cases import Case
from log_checks import STEP_MARKER, format_summary

ROOT = Path(__file__).resolve().parents[2]
PLUGIN, MOCK, COPIER = "librustnet.so", "libmock_verbs.so", "mock-copier"
MOCK_NAMES = ["libibverbs.so", "libibverbs.so.1", "libmlx5.so", "libmlx5.so.1"]

BASE_ENVIRONMENT = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_DEBUG": "INFO",
    "NCCL_DEBUG_SUBSYS": "INIT,NET,ENV,REG,TUNING",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
    # The mock NIC is on no PCI bus, so it is as far from the GPU as can be.
    "NCCL_NET_GDR_LEVEL": "SYS",
    "OMP_NUM_THREADS": "1",
    # After an error PyTorch would otherwise wait a minute, for a dump that nobody reads.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "10",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
}
# MPI only starts the ranks, and is kept off the mock NIC and off every real network.
MPIRUN = (
    "mpirun --allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl self,tcp "
    "--mca osc ^ucx --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo"
)
# Five odd sizes from 12 B to 3 MiB. Warm-up would connect while kernels run, and stall the NIC.
NCCL_TESTS_OPTIONS = "-b 12 -e 4M -f 23 -n 1 -w 0 -c 1"
ERROR_PATTERN = re.compile(r"WARN|rustnet: .*(fail|refus|error)|mock-verbs:|Error|Timeout", re.I)


@dataclass
class CaseResult:
    status: str
    elapsed_seconds: float = 0
    detail: str = ""


@dataclass(frozen=True)
class Job:
    """How to run a case, and how to check it."""

    case: Case
    # A rank's variables, from its number and the fabric's directory.
    settings: Callable[[int, Path], dict[str, str]]
    # Likewise its command, unless the case is one of nccl-tests.
    command: Callable[[int, Path], list[str]]
    # What is wrong, from the directory of logs, if the processes all succeeded.
    collect_failures: Callable[[Path], Iterable[str]]
    # Whether another process makes the mock NIC's GPU copies.
    copier: bool
    # Why it cannot run here.
    skip_reason: str = ""
    # The arguments of a program of nccl-tests.
    program_options: str = NCCL_TESTS_OPTIONS

    @property
    def context_count(self) -> int:
        rank_contexts = (2 if self.copier and host.nics else 1 for host in self.case.hosts)
        return sum(rank_contexts) + self.case.has_nics_down


def make_host_settings(
    case: Case, rank: int, fabric: Path | None, *libraries: Path
) -> dict[str, str]:
    """What makes a rank a host, with the mock NIC if there is a fabric."""
    settings = BASE_ENVIRONMENT | {"NCCL_HOSTID": f"host{rank}"}
    if fabric:
        settings["MOCK_VERBS"] = str(fabric / f"{case.hosts[rank].name}.json")
    search_path = filter(None, [fabric, *libraries, os.environ.get("LD_LIBRARY_PATH")])
    return settings | {"LD_LIBRARY_PATH": ":".join(map(str, search_path))}


def create_mock_fabric(job: Job, fabric: Path, binaries: Path) -> None:
    for name in MOCK_NAMES:
        (fabric / name).symlink_to(binaries / MOCK)
    for host in job.case.hosts:
        copier = str(binaries / COPIER) if job.copier and host.nics else None
        description = {"devices": host.nics, "gpu_copier": copier}
        (fabric / f"{host.name}.json").write_text(json.dumps(description))


def build_commands(
    job: Job, fabric: Path, directory: Path, options: argparse.Namespace
) -> dict[str, list[str]]:
    """The processes to start, by the name of their log."""

    def make_env_command(rank: int, **overrides: str) -> list[str]:
        # Keeps the mock's copies out of the hardware queue of a kernel that waits for them.
        # Such a context takes seconds to make, so only the ranks that need it have one.
        if job.case.hosts[rank].nics and not job.copier:
            overrides["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
        settings = job.settings(rank, fabric) | overrides
        return ["env", *(f"{name}={value}" for name, value in settings.items()), *options.set]

    case = job.case
    ranks = range(len(case.hosts))
    if not case.program:
        return {f"rank{rank}": make_env_command(rank) + job.command(rank, fabric) for rank in ranks}
    command = MPIRUN.split()
    for rank in ranks:
        log_path = str(directory / f"rank{rank}.log")
        command += ["-np", "1"]
        command += make_env_command(
            rank, NCCL_DEBUG_FILE=log_path, NCCL_TESTS_DEVICE="0", CUDA_MODULE_LOADING="EAGER"
        )
        command += [str(options.nccl_tests / case.program), *job.program_options.split(), ":"]
    return {"mpirun": command[:-1]}


def stop_process(process: subprocess.Popen[bytes]) -> None:
    process.terminate()  # Lets mpirun end its ranks.
    try:
        process.wait(5)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def run_processes(
    commands: dict[str, list[str]], directory: Path, timeout_seconds: float, kills_rank: bool
) -> list[str]:
    """Run the processes together, and say which failed. With `kills_rank`, any exit will do."""
    inherited_env = {
        name: value for name, value in os.environ.items() if not name.startswith("NCCL_")
    }
    with ExitStack() as stack:
        processes = {}
        for name, command in commands.items():
            log = stack.enter_context((directory / f"{name}.log").open("w"))
            processes[name] = subprocess.Popen(
                command, env=inherited_env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
            stack.callback(stop_process, processes[name])
        deadline = time.monotonic() + timeout_seconds
        while True:
            exit_statuses = {name: process.poll() for name, process in processes.items()}
            if None not in exit_statuses.values() or time.monotonic() > deadline:
                break
            if (
                any(exit_statuses.values()) and not kills_rank
            ):  # The others get 1 s to log their errors.
                deadline = min(deadline, time.monotonic() + 1)
            time.sleep(0.05)
    return [
        f"{name} " + ("was still running" if status is None else f"ended with status {status}")
        for name, status in exit_statuses.items()
        if status is None or (status and not kills_rank)
    ]


def read_log_excerpt(log_path: Path) -> list[str]:
    """The last step begun, the first errors, and the end."""
    lines = [line for line in log_path.read_text(errors="replace").splitlines() if line.strip()]
    lines = [line for line in lines if not line.startswith("frame #")]
    step_indexes = [index for index, line in enumerate(lines) if line.startswith(STEP_MARKER)]
    error_indexes = [index for index, line in enumerate(lines) if ERROR_PATTERN.search(line)]
    selected_indexes = {*step_indexes[-1:], *error_indexes[:5], *range(len(lines))[-8:]}
    excerpt_lines = [
        re.sub(r"^.*? NCCL (?=INFO|WARN)", "", lines[index]) for index in sorted(selected_indexes)
    ]
    return [f"{log_path.stem}| {line[:300]}" for line in excerpt_lines]


def run_job(job: Job, options: argparse.Namespace) -> CaseResult:
    case = job.case
    if job.skip_reason:
        return CaseResult("skipped", detail=f"({job.skip_reason})")
    if case.program and not options.nccl_tests:
        return CaseResult("skipped", detail="(name a directory with --nccl-tests)")
    if time.monotonic() > options.last_start:
        return CaseResult("skipped", detail="(out of time)")
    start_time = time.monotonic()
    directory = options.logs / case.name
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as temp_dir:
        fabric = Path(temp_dir)
        create_mock_fabric(job, fabric, options.binaries)
        # A PyTorch rank times itself out first, which shows where it was.
        commands = build_commands(job, fabric, directory, options)
        failures = run_processes(commands, directory, options.timeout + 10, case.kills_rank)
        end_time = time.monotonic()
        for report_path in fabric.glob("*.report"):
            shutil.copy(report_path, directory)
    failures = failures or list(job.collect_failures(directory))
    elapsed_seconds = time.monotonic() - start_time
    if not failures:
        return CaseResult("passed", elapsed_seconds, format_summary(case, directory, end_time))
    logs = sorted(directory.glob("*.log"))
    # The two ends of a mixed job are its first and last ranks; mpirun's log sorts first.
    lines = [line for log in dict.fromkeys(logs[:1] + logs[-1:]) for line in read_log_excerpt(log)]
    return CaseResult("failed", elapsed_seconds, "\n    ".join(["", *failures, *lines]))


def resolve_path(text: str) -> Path:
    return Path(text).resolve()


def make_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"ci/{name}", description=description)
    add_argument = parser.add_argument
    add_argument(
        "patterns", nargs="*", type=re.compile, help="run the cases that match any, as in ^tcp/"
    )
    add_argument(
        "--skip", type=re.compile, metavar="PATTERN", help="leave out the cases that match"
    )
    add_argument("--list", action="store_true", help="only print the names of the cases")
    release_directory = ROOT / "target/release"
    add_argument(
        "--binaries",
        type=resolve_path,
        default=release_directory,
        help="has what `make gpu-binaries` builds",
    )
    add_argument("--nccl-tests", type=resolve_path, help="has nccl-tests' programs, built with MPI")
    add_argument(
        "--logs",
        type=resolve_path,
        default=ROOT / f"target/{name}-logs",
        help="gets a directory a case",
    )
    add_argument(
        "--ranks", type=int, default=12, help="ranks and copiers at a time (default: %(default)s)"
    )
    add_argument(
        "--jobs", type=int, default=sys.maxsize, help="cases at a time (default: as many as fit)"
    )
    add_argument(
        "--timeout", type=float, default=60, help="seconds for a case (default: %(default)s)"
    )
    add_argument(
        "--budget", type=float, default=float("inf"), help="seconds after which no case starts"
    )
    add_argument(
        "--set", action="append", default=[], metavar="NAME=VALUE", help="a variable for each rank"
    )
    return parser


def select_cases(
    parser: argparse.ArgumentParser,
    cases: Iterable[Case],
    list_binaries: Callable[[Case], list[str]],
) -> tuple[argparse.Namespace, list[Case]]:
    """The options and the cases that they name. Exits unless those can run."""
    options = parser.parse_args()
    options.last_start = time.monotonic() + options.budget
    selected_cases = [
        case
        for case in cases
        if not options.patterns or any(pattern.search(case.name) for pattern in options.patterns)
        if not (options.skip and options.skip.search(case.name))
    ]
    if not selected_cases:
        parser.error("no case matches; --list with no pattern shows them all")
    if options.list:
        print(*(case.name for case in selected_cases), sep="\n")
        parser.exit()
    if min(options.ranks, options.jobs) < 1:
        parser.error("--ranks and --jobs take 1 or more")
    if not all(re.match(r"\w+=", setting) for setting in options.set):
        parser.error("--set takes NAME=VALUE")
    required_paths = {
        options.binaries / name for case in selected_cases for name in list_binaries(case)
    }
    if options.nccl_tests:
        required_paths |= {
            options.nccl_tests / case.program for case in selected_cases if case.program
        }
    if missing_paths := sorted(str(path) for path in required_paths if not path.exists()):
        parser.error(
            f"missing {', '.join(missing_paths)}; `make gpu-binaries` builds the project's own"
        )
    # Also brings PyTorch into the page cache once, outside any case's time.
    gpu_check_script = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    if subprocess.run([sys.executable, "-c", gpu_check_script], check=False).returncode:
        sys.exit(f"{parser.prog}: {sys.executable} has no PyTorch that can use a GPU")
    return options, selected_cases


def run_parallel(jobs: Iterable[Job], options: argparse.Namespace) -> Iterator[str]:
    """Runs the jobs in order, within --ranks. Prints each result, and yields its status."""
    pending_jobs = deque(jobs)
    running_jobs: dict[Future[CaseResult], Job] = {}

    def has_capacity(job: Job) -> bool:
        context_count = sum(
            active_job.context_count for active_job in [job, *running_jobs.values()]
        )
        return not running_jobs or (
            context_count <= options.ranks and len(running_jobs) < options.jobs
        )

    with ThreadPoolExecutor(options.ranks) as pool:
        while pending_jobs or running_jobs:
            while pending_jobs and has_capacity(pending_jobs[0]):
                job = pending_jobs.popleft()
                running_jobs[pool.submit(run_job, job, options)] = job
            for future in wait(running_jobs, return_when=FIRST_COMPLETED).done:
                name, case_result = running_jobs.pop(future).case.name, future.result()
                line = f"{case_result.status:7} {case_result.elapsed_seconds:5.1f} s  {name}"
                print(line, case_result.detail, flush=True)
                yield case_result.status


def print_summary(statuses: Iterable[str], logs: Path) -> int:
    """Prints the counts, and returns the exit status."""
    status_counts = Counter(statuses)
    print(f"The logs are in {logs}")
    print(
        ", ".join(f"{status_counts[status]} {status}" for status in ("passed", "failed", "skipped"))
    )
    return 1 if status_counts["failed"] or not status_counts["passed"] else 0
