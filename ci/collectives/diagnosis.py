"""The profiler's cases: a planted fault that `rustnet top` and the job's log must name."""

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import launch
from cases import INFINIBAND, NO_ASYNC_ERROR_HANDLING_SETTINGS, TCP_ONLY, Case
from log_checks import read_logs

RANK_COUNT, FAULTY_RANK = 4, 2
STALL_TIMEOUT_SECONDS = 5
STALL_CAUSES = {"skipped": "not_entered", "mismatched": "mismatch", "stopped": "stopped"}
LOG_PATTERNS = {
    "skipped": rf"Rank {FAULTY_RANK} \(.*\) has not entered it",
    "mismatched": rf"The ranks disagree: rank {FAULTY_RANK} ",
    "stopped": rf"Rank {FAULTY_RANK} \(.*\) is stopped",
}
FAULTS = [*STALL_CAUSES, "late", "throttled", "healthy", "idle"]
RESULT_MARKER = "top's result: "
BANDWIDTH_LABEL = "profiler-bandwidth"
BANDWIDTH_BYTES = 16 << 20
MAX_BANDWIDTH_ERROR = 0.05


def list_cases() -> Iterator[Case]:
    """The path `socket` is NCCL's own Socket transport, under NCCL_RUSTNET_CHECKS_ONLY."""
    for path in "tcp", "rdma", "socket":
        # Each rank has a host file of its own, so that one NIC can be throttled.
        host = INFINIBAND if path == "rdma" else TCP_ONLY
        hosts = [replace(host, name=f"{host.name}{rank}") for rank in range(RANK_COUNT)]
        for fault, mode in product(FAULTS, ["eager", "graph"]):
            yield Case(path, f"profiler-{fault}+{mode}", hosts, [fault, mode])
        yield Case(path, BANDWIDTH_LABEL, hosts, program="all_reduce_perf")


def get_network(case: Case) -> str:
    return "Socket" if case.path == "socket" else "rustnet"


def check_logs(case: Case, directory: Path) -> Iterator[str]:
    logs, fault = read_logs(case, directory), case.steps[0]
    result_match = re.search(f"{RESULT_MARKER}(.*)", logs[0])
    if not result_match or result_match[1] != "passed":
        yield result_match[0] if result_match else "rank 0 reached no result"
    for rank, log in enumerate(logs):
        stall_lines = re.findall(r"rustnet: .* stalled for .*", log)
        if fault not in LOG_PATTERNS:
            yield from (f"rank {rank} logged {line}" for line in stall_lines)
            continue
        # Beside a rank with a smaller count, some ranks may finish.
        is_waiting = rank != FAULTY_RANK and (stall_lines or fault != "mismatched")
        pattern = LOG_PATTERNS[fault]
        if is_waiting and sum(bool(re.search(pattern, line)) for line in stall_lines) != 1:
            yield f"rank {rank} logged {stall_lines}, not one line with {pattern}"


def check_bandwidth(rustnet: Path, stats_directory: Path, directory: Path) -> Iterator[str]:
    output = (directory / "mpirun.log").read_text(errors="replace")
    bandwidth_match = re.search(r"Avg bus bandwidth\s*: ([\d.]+)", output)
    if not bandwidth_match:
        yield "all_reduce_perf printed no bus bandwidth"
        return
    expected_rate = float(bandwidth_match[1]) * 1e9
    top_output = json.loads(subprocess.check_output([rustnet, "top", "--json", stats_directory]))
    rates = [
        size_class["latency"]["bus_bytes_per_second"]
        for process in top_output["processes"]
        for communicator in process.get("communicators", [])
        for size_class in communicator["size_classes"]
        if size_class["max_bytes"] == BANDWIDTH_BYTES and size_class["latency"]
    ]
    relative_errors = [abs(rate / expected_rate - 1) for rate in rates]
    if len(rates) != RANK_COUNT or max(relative_errors) > MAX_BANDWIDTH_ERROR:
        yield f"the ranks' bus bandwidths are {rates} B/s, and nccl-tests' is {expected_rate}"


def make_job(case: Case, options: argparse.Namespace) -> launch.Job:
    rustnet, stats_directory = options.binaries / "rustnet", options.logs / case.name / "stats"

    def make_settings(rank: int, fabric: Path) -> dict[str, str]:
        fabric_directory = fabric if case.path == "rdma" else None
        settings = launch.make_host_settings(case, rank, fabric_directory, options.binaries)
        return (
            settings
            | NO_ASYNC_ERROR_HANDLING_SETTINGS
            | {
                "RANK": str(rank),
                "NCCL_ALGO": "Ring",
                "NCCL_IB_DISABLE": str(int(case.path != "rdma")),
                "NCCL_NET": get_network(case),
                "NCCL_NET_PLUGIN": launch.PLUGIN,
                "NCCL_PROFILER_PLUGIN": launch.PLUGIN,
                "NCCL_RUSTNET_CHECKS_ONLY": str(int(case.path == "socket")),
                "NCCL_RUSTNET_STALL_TIMEOUT": str(STALL_TIMEOUT_SECONDS),
                "NCCL_RUSTNET_STATS_DIR": str(stats_directory),
                "NCCL_RUSTNET_STATS_KEEP": "1",
            }
        )

    def make_command(rank: int, fabric: Path) -> list[str]:
        script = Path(__file__).resolve().with_name("diagnosis_rank.py")
        arguments = [script, fabric / "store", rank, rustnet, *case.steps, get_network(case)]
        return [sys.executable, "-u", *map(str, arguments)]

    is_bandwidth_case = case.label == BANDWIDTH_LABEL
    return launch.Job(
        case,
        make_settings,
        make_command,
        partial(check_bandwidth, rustnet, stats_directory)
        if is_bandwidth_case
        else partial(check_logs, case),
        copier=False,
        program_options=f"-b {BANDWIDTH_BYTES} -e {BANDWIDTH_BYTES} -n 150 -w 0 -c 0",
    )
