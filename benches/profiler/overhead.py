"""Measure how much each level of profiler events slows an 8-byte all-reduce, on one GPU.

Each level runs in a `collectives-driver` process of its own (`make collectives-driver`), with its
ranks on loopback, and the processes are sampled in turn. The exit status is 1 if the default level
is slower than no profiler by 1% or more.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

RELEASE_DIRECTORY = Path(__file__).resolve().parents[2] / "target/release"
# A second process with no profiler shows the noise.
LEVELS = ["none", "none-again", "calls", "network", "kernel"]
DEFAULT_LEVEL = "network"
MAX_SLOWDOWN = 0.01
REQUEST = "all_reduce 8 100\n"


def start_driver(level: str, options: argparse.Namespace, directory: str) -> subprocess.Popen[str]:
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("NCCL_")
    }
    environment |= {
        "NCCL_SOCKET_IFNAME": "=lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_NET": "rustnet",
        "NCCL_RUSTNET_STATS_DIR": f"{directory}/{level}",
    }
    if level.startswith("none"):
        environment["NCCL_PROFILER_PLUGIN"] = "none"
    else:
        environment["NCCL_RUSTNET_PROFILER_EVENTS"] = level
    command = [
        *(options.binaries / "collectives-driver", "--nccl", options.nccl),
        *("--plugin", options.binaries / "librustnet.so", "--copy-dir", directory),
        *("--ranks", str(options.ranks), "--max-bytes", "4096"),
    ]
    return subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def exchange_line(driver: subprocess.Popen[str], request: str) -> str:
    assert driver.stdin and driver.stdout
    driver.stdin.write(request)
    driver.stdin.flush()
    return str(driver.stdout.readline()) or sys.exit("a driver has exited")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nccl", type=Path, required=True, help="libnccl.so.2, 2.28.3 or later")
    parser.add_argument("--binaries", type=Path, default=RELEASE_DIRECTORY)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=300)
    options = parser.parse_args()
    samples: dict[str, list[float]] = {level: [] for level in LEVELS}
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        drivers = {}
        for level in LEVELS:
            drivers[level] = stack.enter_context(start_driver(level, options, directory))
            assert exchange_line(drivers[level], "") == "ready\n"
        for round_index in range(options.rounds):
            for level in LEVELS[:: -1 if round_index % 2 else 1]:
                samples[level].append(float(exchange_line(drivers[level], REQUEST).split()[0]))
        for level in LEVELS:
            snapshot_paths = Path(directory, level).glob("*.json")
            is_profiled = any('"size_classes"' in path.read_text() for path in snapshot_paths)
            assert is_profiled != level.startswith("none"), f"{level}: wrong profiler state"
    medians = {level: statistics.median(durations) for level, durations in samples.items()}
    for level, median_seconds in medians.items():
        print(
            f"{level:10} {median_seconds * 1e6:7.2f} us  "
            f"{median_seconds / medians['none'] - 1:+.2%}"
        )
    return int(medians[DEFAULT_LEVEL] / medians["none"] - 1 >= MAX_SLOWDOWN)


if __name__ == "__main__":
    sys.exit(main())
