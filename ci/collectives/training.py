"""A small DistributedDataParallel job, and the faults that it is put through."""

import hashlib
import json
import os
import random
import resource
import signal
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from log_checks import KILL_MARKER, OUTAGE_COUNT, RESET_ROUND_COUNT
from socket_resets import read_listener_ports, reset_sockets

BATCH_SIZE, INPUT_WIDTH, HIDDEN_WIDTH = 32, 64, 512


class Training:
    """Each one starts from the same weights, and sees the same data."""

    def __init__(self, group: Any = None) -> None:
        torch.manual_seed(0)
        layer_sizes = [
            (INPUT_WIDTH, HIDDEN_WIDTH),
            (HIDDEN_WIDTH, HIDDEN_WIDTH),
            (HIDDEN_WIDTH, INPUT_WIDTH),
        ]
        layers = [layer for shape in layer_sizes for layer in (nn.Linear(*shape), nn.Tanh())]
        # Without the last two options DDP copies to pageable memory behind a collective, which can
        # hold up the copies by which the mock NIC serves that collective.
        self.model = nn.parallel.DistributedDataParallel(
            nn.Sequential(*layers).cuda(),
            process_group=group,
            bucket_cap_mb=1,
            init_sync=False,
            find_unused_parameters=True,
        )
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.9)
        self.step_count = 0
        torch.manual_seed(1 + dist.get_rank())

    def run_step(self) -> None:
        batch = torch.randn(BATCH_SIZE, INPUT_WIDTH).cuda()
        self.optimizer.zero_grad()
        nn.functional.mse_loss(self.model(batch), batch).backward()
        self.optimizer.step()
        torch.cuda.current_stream().synchronize()
        self.step_count += 1

    def run_steps(self, step_count: int) -> "Training":
        for _ in range(step_count):
            self.run_step()
        return self

    def compute_digest(self) -> str:
        weights = torch.cat(
            [parameter.detach().cpu().flatten() for parameter in self.model.parameters()]
        )
        assert weights.isfinite().all(), "the training diverged"
        return hashlib.sha256(bytes(weights.view(torch.uint8).tolist())).hexdigest()


def warm_up() -> None:
    """Loads each kernel away from NCCL, since CUDA copies can queue behind a module load."""
    Training(dist.new_group(backend="gloo")).run_steps(3)


class Rail:
    """The mock NIC that all the ranks share."""

    def __init__(self) -> None:
        self.host_path = Path(os.environ["MOCK_VERBS"])

    def _send_command(self, command: str) -> list[Any]:
        def send_to_process(path: Path) -> Any:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(str(path))
                connection.sendall(f'"{command}"\n'.encode())
                return json.load(connection.makefile())

        return [
            send_to_process(path)
            for path in self.host_path.parent.glob(f"{self.host_path.stem}.*.control")
        ]

    def set_active(self, is_active: bool) -> None:
        self.modify_port(active=is_active)

    def modify_port(self, **attributes: int) -> None:
        host = json.loads(self.host_path.read_text())
        host["devices"][0]["ports"][0] |= attributes
        self.host_path.write_text(json.dumps(host))
        self._send_command("reload")

    def list_gpu_byte_counts(self) -> list[int]:
        """What each queue pair between ranks has written into a GPU."""
        qps = [qp for report in self._send_command("report") for qp in report["queue_pairs"]]
        remote_qps = [qp for qp in qps if qp["attributes"]["peer_qp_num"] != qp["qp_num"]]
        return [qp["counters"]["gpu_bytes_received"] for qp in remote_qps]


def flap_rail(training: Training) -> None:
    """Cuts the rail at any point of a step, and again each time that traffic has come back."""

    def wait_until(description: str, is_satisfied: Callable[[], bool]) -> None:
        start_time = time.monotonic()
        while not is_satisfied():
            time.sleep(0.02)
        print(
            f"{description} after {time.monotonic() - start_time:.2f} s, "
            f"at step {training.step_count}"
        )

    def wait_for_steps(path_description: str) -> None:
        target_step = training.step_count + 4
        wait_until(f"trained {path_description}", lambda: training.step_count >= target_step)

    rail = Rail()
    wait_for_steps("on the rail")
    qp_count = len(rail.list_gpu_byte_counts())
    for outage_number in range(1, OUTAGE_COUNT + 1):
        print(f"cut {outage_number} of {qp_count} queue pairs")
        rail.set_active(False)
        wait_for_steps("with the rail down")
        rail.set_active(True)
        wait_until("all queue pairs are back", lambda: len(rail.list_gpu_byte_counts()) >= qp_count)
        wait_for_steps("on the rail")
        assert any(rail.list_gpu_byte_counts()), "the new queue pairs wrote nothing into a GPU"


def reset_sockets_repeatedly(training: Training) -> None:
    """Resets all of rustnet's sockets, or a random half, at any point of a step."""
    log_directory = Path("/proc/self/fd/1").resolve().parent
    listener_ports = read_listener_ports(log_directory.glob("rank*.log"))
    for round_index in range(RESET_ROUND_COUNT):
        time.sleep(random.uniform(0, 0.05))
        should_reset = (lambda: random.random() < 0.5) if round_index % 2 else (lambda: True)
        reset_count = reset_sockets(listener_ports, should_reset)
        print(f"reset {reset_count} sockets at step {training.step_count}")
        target_step = training.step_count + 2
        while training.step_count < target_step:
            time.sleep(0.005)


def kill_during_step(training: Training) -> None:
    """The last rank is killed, and the others go on until PyTorch ends them."""

    def kill_self() -> None:
        print(f"{KILL_MARKER}{time.monotonic()}")
        os.kill(os.getpid(), signal.SIGKILL)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core dump would count as a slow exit.
    training.run_steps(3)
    if dist.get_rank() == dist.get_world_size() - 1:
        threading.Timer(0.3, kill_self).start()
    while True:
        training.run_step()
