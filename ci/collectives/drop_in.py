"""Install a wheel in a new environment, and run the examples on one GPU as a user would.

NCCL_NET_PLUGIN alone leads NCCL to the plugin. The Python examples run after `pip install`, and
nccl-tests after `rustnet install`, which needs root and is undone at the end. The paths are socket
(NCCL's own transport, whose results the others must repeat), tcp, and rdma (the mock NIC).
PyTorch, JAX and vLLM are those of this interpreter. All traffic stays on loopback.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import venv
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import launch
from cases import INFINIBAND, TCP_ONLY, Case
from launch import COPIER, MOCK, PLUGIN, ROOT
from log_checks import DIGEST_PATTERN, collect_failures, read_logs

PATHS = {"socket": TCP_ONLY, "tcp": TCP_ONLY, "rdma": INFINIBAND}
TRANSFORMER_EXAMPLES = {
    "ddp": "train.py ddp --steps 4",
    "fsdp": "train.py fsdp --steps 4",
    "decode": "decode.py --tokens 4",
}
# The others are named for the package that they need.
EXAMPLES = TRANSFORMER_EXAMPLES | {"vllm": "vllm_all_reduce.py", "jax": "jax_psum.py"}
COLLECTIVES = (
    "all_gather all_reduce alltoall alltoallv broadcast gather hypercube reduce reduce_scatter "
    "scatter sendrecv"
)
# Below the ports that the kernel allocates. Each case takes two.
FIRST_PORT = 29600
# Every example moves more than this through each rank.
MIN_BYTES = 1 << 19


class Example(Case):
    @property
    def network(self) -> str:
        return "Socket" if self.path == "socket" else "rustnet"


def list_cases() -> Iterator[Case]:
    for path, host in PATHS.items():
        for label in EXAMPLES:
            yield Example(path, label, [host] * 2)
    for path, host in PATHS.items():
        for collective in COLLECTIVES.split():
            yield Example(path, f"{collective}_perf", [host] * 2, program=f"{collective}_perf")


def needs_copier(case: Case) -> bool:
    """Real training loads modules and copies while kernels wait, which would stall the mock."""
    return case.path == "rdma" and case.label in TRANSFORMER_EXAMPLES


def needs_baseline(case: Case) -> bool:
    return case.path != "socket" and case.label in TRANSFORMER_EXAMPLES


def list_binaries(case: Case) -> list[str]:
    return [MOCK, COPIER] if needs_copier(case) else [MOCK]


def install_wheel(wheel: Path, venv_directory: Path) -> None:
    """Makes an environment that has the wheel, and reuses this interpreter's frameworks."""
    venv.create(venv_directory, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", str(venv_directory / "bin/python")]
    subprocess.run([*pip, "install", "--quiet", "--no-index", str(wheel)], check=True)
    framework_directories = [directory for directory in sys.path if directory.endswith("-packages")]
    (site_packages_directory,) = venv_directory.glob("lib/python*/site-packages")
    (site_packages_directory / "borrowed.pth").write_text(
        f"import site; list(map(site.addsitedir, {framework_directories}))"
    )


def make_launcher_settings(case: Case, rank: int) -> dict[str, str]:
    """What torchrun would set on a host with one GPU, and what lets ranks share that GPU."""
    port = FIRST_PORT + 2 * list(list_cases()).index(case)
    return {
        "RANK": str(rank),
        "LOCAL_RANK": "0",
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
        "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port + 1}",
        "JAX_PARTITION_INDEX": str(rank),
        "JAX_PLATFORMS": "cuda",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }


def check_counters(case: Case, directory: Path) -> Iterator[str]:
    processes = [json.loads(path.read_text()) for path in directory.glob("rustnet-*.json")]
    for rank in range(len(case.hosts)):
        links = [
            link for process in processes if process["rank"] == rank for link in process["links"]
        ]
        byte_count = sum(link["bytes"] for link in links if link["transport"] == case.path)
        if byte_count < MIN_BYTES:
            yield f"rank {rank}: the plugin counted {byte_count} bytes over {case.path}"
        if any(link["failovers"] for link in links):
            yield f"rank {rank}: a connection failed over"


def check_results(case: Case, log_directory: Path) -> Iterator[str]:
    def read_digests(case: Case) -> list[str]:
        return re.findall(DIGEST_PATTERN, "".join(read_logs(case, log_directory / case.name)))

    actual_digests = read_digests(case)
    if len(actual_digests) != len(case.hosts) or len(set(actual_digests)) != 1:
        yield f"the ranks do not have one result: {actual_digests}"
    elif actual_digests != (expected_digests := read_digests(replace(case, path="socket"))):
        yield f"the results are {actual_digests}, but {expected_digests} on NCCL's own transport"


def get_skip_reason(case: Case, log_directory: Path) -> str:
    if case.label in EXAMPLES.keys() - TRANSFORMER_EXAMPLES and not find_spec(case.label):
        return f"{case.label} is not installed"
    if needs_baseline(case) and not (log_directory / replace(case, path="socket").name).exists():
        return f"run socket/{case.label} first"
    return ""


def make_job(case: Case, options: argparse.Namespace, venv_directory: Path) -> launch.Job:
    def make_settings(rank: int, fabric_path: Path) -> dict[str, str]:
        if case.path == "socket":
            variables = launch.make_host_settings(case, rank, None)
            variables |= {"NCCL_NET_PLUGIN": "none", "NCCL_IB_DISABLE": "1"}
        else:  # A host with no NIC has the mock too, which hides any real one.
            variables = launch.make_host_settings(case, rank, fabric_path) | {
                "NCCL_NET_PLUGIN": PLUGIN
            }
            # These two only keep the last counters for us to read.
            variables["NCCL_RUSTNET_STATS_DIR"] = str(options.logs / case.name)
            variables["NCCL_RUSTNET_STATS_KEEP"] = "1"
        if needs_copier(case):  # It cannot reach virtual memory.
            variables["NCCL_CUMEM_ENABLE"] = "0"
        return variables if case.program else variables | make_launcher_settings(case, rank)

    def make_command(_rank: int, _fabric_path: Path) -> list[str]:
        script, *arguments = EXAMPLES[case.label].split()
        # The signal makes Python show where a hung rank is.
        timeout_command = ["timeout", "--foreground", "-s", "ABRT", "-k", "2", str(options.timeout)]
        python = [str(venv_directory / "bin/python"), "-u", "-X", "faulthandler"]
        return [*timeout_command, *python, str(ROOT / "examples" / script), *arguments]

    def check_case(directory: Path) -> Iterator[str]:
        yield from collect_failures(case, directory)
        if case.network == "rustnet":
            yield from check_counters(case, directory)
        if case.label in TRANSFORMER_EXAMPLES:
            yield from check_results(case, options.logs)

    skip_reason = get_skip_reason(case, options.logs)
    return launch.Job(
        case, make_settings, make_command, check_case, needs_copier(case), skip_reason
    )


def run_cases(
    options: argparse.Namespace, selected_cases: list[Case], venv_directory: Path
) -> Iterator[str]:
    def run_batch(cases: list[Case]) -> Iterator[str]:
        return launch.run_parallel(
            [make_job(case, options, venv_directory) for case in cases], options
        )

    yield from run_batch(
        [case for case in selected_cases if not (case.program or needs_baseline(case))]
    )
    yield from run_batch([case for case in selected_cases if needs_baseline(case)])
    nccl_test_cases = [case for case in selected_cases if case.program]
    if not (nccl_test_cases and options.nccl_tests):
        yield from run_batch(nccl_test_cases)  # Reports them as skipped.
        return
    rustnet = venv_directory / "bin/rustnet"
    subprocess.run([rustnet, "install"], check=True)
    try:
        yield from run_batch(nccl_test_cases)
    finally:
        subprocess.run([rustnet, "uninstall"], check=True)


def main() -> int:
    parser = launch.make_parser("drop-in", __doc__)
    parser.add_argument("--wheel", type=launch.resolve_path, help="from `make dist`")
    options, selected_cases = launch.select_cases(parser, list_cases(), list_binaries)
    if not (options.wheel and options.wheel.is_file()):
        parser.error("--wheel must name a wheel; `make dist` builds one")
    load_command = [sys.executable, "-c", f"import ctypes; ctypes.CDLL({PLUGIN!r})"]
    variables = os.environ | {"NCCL_NET_PLUGIN": PLUGIN}
    if subprocess.run(load_command, env=variables, capture_output=True).returncode == 0:
        parser.error(f"the loader finds a {PLUGIN} already; uninstall it, or clear LD_LIBRARY_PATH")
    with tempfile.TemporaryDirectory() as directory:
        venv_directory = Path(directory)
        try:
            install_wheel(options.wheel, venv_directory)
            return launch.print_summary(
                run_cases(options, selected_cases, venv_directory), options.logs
            )
        except subprocess.CalledProcessError as failure:
            sys.exit(f"{parser.prog}: `{' '.join(map(str, failure.cmd))}` failed")


if __name__ == "__main__":
    sys.exit(main())
