"""One rank of a job with a planted fault, which the profiler must name.

usage: diagnosis_rank.py STORE RANK RUSTNET FAULT MODE NETWORK

Rank 0 polls `rustnet top` on a thread, and tells every rank to exit once it has a result.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from diagnosis import FAULTY_RANK, RANK_COUNT, RESULT_MARKER, STALL_CAUSES, STALL_TIMEOUT_SECONDS
from socket_resets import iterate_sockets
from training import Rail

ELEMENT_COUNT = 1 << 18
STRAGGLER_DELAY_SECONDS = 0.02
# The time after the stall timeout within which `top` must name the cause.
MAX_DELAY_SECONDS = 5
OBSERVATION_SECONDS = 12
SO_MAX_PACING_RATE = 47
THROTTLED_BYTES_PER_SECOND = 2_000_000
THROTTLED_DELAY_MS = 100

TopOutput = dict[str, list[Any]]


def list_findings(top_output: TopOutput) -> list[tuple[str, list[int]]]:
    """Each finding, as its cause and the ranks that it names."""
    return [
        *(
            (stall["cause"], [suspect["rank"] for suspect in stall["suspects"]])
            for stall in top_output["stalls"]
        ),
        *(("straggler", [straggler["rank"]]) for straggler in top_output["stragglers"]),
        *(("slow_link", [link["from"]["rank"]]) for link in top_output["slow_links"]),
    ]


def check_top(rustnet: str, fault: str, network: str) -> str:
    """Returns what is wrong with `top`'s findings from now on, or `passed`."""
    causes = STALL_CAUSES | {"late": "straggler"}
    if network == "rustnet":  # The profiler has no link statistics of other transports.
        causes |= {"throttled": "slow_link"}
    expected_findings = [(causes[fault], [FAULTY_RANK])] if fault in causes else []
    is_stall = fault in STALL_CAUSES
    duration = STALL_TIMEOUT_SECONDS + MAX_DELAY_SECONDS if is_stall else OBSERVATION_SECONDS
    deadline = time.monotonic() + duration
    while True:
        top_output = json.loads(subprocess.check_output([rustnet, "top", "--json"]))
        findings = list_findings(top_output)
        has_expired = time.monotonic() > deadline
        if sum("communicators" in process for process in top_output["processes"]) != RANK_COUNT:
            return "a rank has published no communicator"
        if findings == expected_findings and (findings or has_expired):
            return "passed"
        if has_expired or (findings and not expected_findings):
            return f"expected {expected_findings}, but top has {findings}"
        time.sleep(0.3)


def throttle_sends() -> None:
    if "MOCK_VERBS" in os.environ:
        Rail().modify_port(delay_ms=THROTTLED_DELAY_MS)
        return
    for connection in iterate_sockets():
        if connection.proto == socket.IPPROTO_TCP:
            connection.setsockopt(socket.SOL_SOCKET, SO_MAX_PACING_RATE, THROTTLED_BYTES_PER_SECOND)


def prepare_all_reduce(element_count: int, is_graph: bool) -> Callable[[], object]:
    tensor = torch.zeros(element_count, dtype=torch.bfloat16, device="cuda")
    if not is_graph:
        return lambda: dist.all_reduce(tensor)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor)
    return lambda: (graph.replay(), tensor)


def main() -> None:
    store_path, rank_text, rustnet, fault, mode, network = sys.argv[1:]
    rank, result_path = int(rank_text), Path(f"{store_path}.result")
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    store = dist.FileStore(store_path, RANK_COUNT)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=RANK_COUNT, device_id=device)
    store.set(f"pid{rank}", str(os.getpid()))
    prepare_all_reduce(ELEMENT_COUNT, is_graph=False)()  # Connects the ranks.
    torch.cuda.synchronize()
    is_faulty = rank == FAULTY_RANK
    run_all_reduce = prepare_all_reduce(ELEMENT_COUNT, mode == "graph")
    # The smaller count still takes several chunks, so that the larger one cannot complete.
    run_smaller_all_reduce = prepare_all_reduce(ELEMENT_COUNT // 8, mode == "graph")
    run_all_reduce()
    torch.cuda.synchronize()
    time.sleep(2)  # Every rank has published a snapshot.
    store.set(f"ready{rank}", "")
    store.wait([f"ready{peer}" for peer in range(RANK_COUNT)])
    faulty_pid = int(store.get(f"pid{FAULTY_RANK}"))

    def wait_for_result_and_exit() -> None:
        if rank == 0:
            log_deadline = time.monotonic() + STALL_TIMEOUT_SECONDS + 2 * MAX_DELAY_SECONDS
            print(RESULT_MARKER + check_top(rustnet, fault, network))
            if fault in STALL_CAUSES:
                time.sleep(max(0, log_deadline - time.monotonic()))
            result_path.touch()
            with suppress(ProcessLookupError):
                os.kill(faulty_pid, signal.SIGCONT)
        while not result_path.exists():
            time.sleep(0.05)
        os._exit(0)

    threading.Thread(target=wait_for_result_and_exit).start()
    if fault == "throttled" and is_faulty:
        throttle_sends()
    if fault == "stopped" and is_faulty:
        os.kill(os.getpid(), signal.SIGSTOP)
    if fault == "idle" and rank > 0:
        dist.broadcast(torch.zeros(1, device="cuda"), src=0, async_op=True)
    if fault == "idle" or (is_faulty and fault in ("skipped", "stopped")):
        return
    if fault == "mismatched":
        (run_smaller_all_reduce if is_faulty else run_all_reduce)()
        return
    with suppress(RuntimeError):  # A peer has exited.
        while True:
            if fault == "late" and is_faulty:
                time.sleep(STRAGGLER_DELAY_SECONDS)
            run_all_reduce()
            torch.cuda.synchronize()


if __name__ == "__main__":
    main()
    threading.Event().wait()  # Exit handlers would wait for a stalled kernel.
