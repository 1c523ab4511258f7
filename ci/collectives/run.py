"""Run real NCCL through the plugin on one GPU, and check the results and the path they took.

Each rank is a process that NCCL takes for a host of its own. The paths are rdma (the plugin on the
mock NIC), builtin (NCCL's own IB transport on it), tcp, and mixed (some hosts have the NIC and
some have not). The paths vendor and vendor-tcp wrap the --vendor plugin, on the mock NIC or not.
The profiler's cases also run over socket, NCCL's own Socket transport.
Needs PyTorch, and Open MPI for nccl-tests. All traffic stays on loopback.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import diagnosis
import launch
from cases import PATHS, VENDOR_PATHS, Case, list_cases, list_vendor_cases
from launch import COPIER, MOCK, PLUGIN
from log_checks import collect_failures


def list_binaries(case: Case) -> list[str]:
    is_needed_by_name = {
        PLUGIN: case.network == "rustnet",
        MOCK: case.has_fabric,
        "rustnet": case.checks_profiler,
        COPIER: case.stalls_cuda_copies,
    }
    return [name for name, is_needed in is_needed_by_name.items() if is_needed]


def make_job(case: Case, options: argparse.Namespace) -> launch.Job:
    if case.checks_profiler:
        return diagnosis.make_job(case, options)

    def make_settings(rank: int, fabric: Path) -> dict[str, str]:
        variables = {
            "NCCL_NET": case.network,
            "NCCL_NET_PLUGIN": PLUGIN if case.network == "rustnet" else "none",
        }
        if case.path == "rdma" and not case.label.startswith("ddp-"):
            variables["NCCL_RUSTNET_DEGRADED_LIMIT"] = (
                "0"  # No case may pass by failing over to TCP.
            )
        if case.path == "builtin":  # NCCL 2.28.9 crashes in setting GIN up with no mlx5 device.
            variables["NCCL_GIN_TYPE"] = "0"
        if case.path == "tcp":
            variables["NCCL_IB_DISABLE"] = "1"
        if case.is_plain_rank(rank):
            variables = {"NCCL_NET_PLUGIN": str(options.vendor)}
        elif case.path in VENDOR_PATHS:
            variables["NCCL_RUSTNET_WRAP"] = str(options.vendor)
        if case.path == "vendor":  # As for builtin.
            variables["NCCL_GIN_TYPE"] = "0"
        fabric_directory = fabric if case.has_fabric else None
        return (
            launch.make_host_settings(case, rank, fabric_directory, options.binaries)
            | variables
            | case.settings
        )

    def make_command(rank: int, fabric: Path) -> list[str]:
        steps_script = Path(__file__).resolve().with_name("steps.py")
        arguments = [
            steps_script,
            fabric / "store",
            rank,
            len(case.hosts),
            options.timeout,
            *case.steps,
        ]
        return [sys.executable, "-u", *map(str, arguments)]

    has_plugin = options.vendor or case.path not in VENDOR_PATHS
    return launch.Job(
        case,
        make_settings,
        make_command,
        partial(collect_failures, case),
        copier=case.stalls_cuda_copies,
        skip_reason="" if has_plugin else "name a plugin with --vendor",
    )


def main() -> int:
    all_cases = [case for path in PATHS for case in list_cases(path)]
    all_cases += diagnosis.list_cases()
    all_cases += [case for path in VENDOR_PATHS for case in list_vendor_cases(path)]
    parser = launch.make_parser("gpu", __doc__)
    parser.add_argument(
        "--vendor",
        type=lambda text: Path(text).absolute(),
        metavar="LIBRARY",
        help="a net plugin to wrap",
    )
    options, selected_cases = launch.select_cases(parser, all_cases, list_binaries)
    statuses = launch.run_parallel([make_job(case, options) for case in selected_cases], options)
    return launch.print_summary(statuses, options.logs)


if __name__ == "__main__":
    sys.exit(main())
