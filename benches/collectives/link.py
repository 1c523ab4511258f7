"""A rate-limited loopback interface, in a private network namespace."""

import argparse
import ctypes
import json
import os
import re
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from results import format_size

CLONE_NEWUSER = 0x1000_0000
CLONE_NEWNET = 0x4000_0000
TOPOLOGY_TEMPLATE = Path(__file__).with_name("fast-loopback.xml")
ETHERNET_HEADER_BYTES = 14
# IPv4, and TCP with timestamps.
TCP_IP_HEADER_BYTES = 52
# More than all sockets' send buffers together.
QUEUE_LIMIT_BYTES = 1 << 30
# The range of the bursts that are tried, as times at tbf's rate. A full bucket shortens a sample,
# which takes about 10 ms, by that time.
MIN_BURST_SECONDS = 16e-6
MAX_BURST_SECONDS = 300e-6
# The fraction of the payload rate that counts as reaching it. ACKs take up to 2%.
MIN_RATE_FRACTION = 0.97
PROBE_WARM_UP_SECONDS = 0.05
PROBE_SECONDS = 0.15
PROBE_BUFFER_BYTES = 1 << 20
# One connection is limited by one core's copies.
PROBE_GBPS_PER_CONNECTION = 10


class LinkError(Exception):
    """The namespace or its qdisc could not be set up."""


def parse_rate(text: str) -> float:
    if not 0.1 <= float(text) <= 400:
        raise argparse.ArgumentTypeError(f"{text} Gb/s is not from 0.1 to 400")
    return float(text)


def run_iproute(command: str) -> str:
    try:
        return subprocess.run(command.split(), check=True, capture_output=True, text=True).stdout
    except OSError as error:
        raise LinkError(f"cannot run `{command}`: {error}") from error
    except subprocess.CalledProcessError as error:
        raise LinkError(f"`{command}` failed: {error.stderr.strip()}") from error


def enter_network_namespace() -> None:
    """Moves this process, which must have one thread, to a new namespace that has only `lo`."""
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.unshare(CLONE_NEWNET) == 0:
        return
    user_id, group_id = os.geteuid(), os.getegid()
    if libc.unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0:
        raise LinkError(f"cannot create a network namespace: {os.strerror(ctypes.get_errno())}")
    try:
        # Only root keeps its capabilities when it executes `ip` and `tc`.
        Path("/proc/self/uid_map").write_text(f"0 {user_id} 1")
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/gid_map").write_text(f"0 {group_id} 1")
    except OSError as error:
        raise LinkError(f"cannot become root in a user namespace: {error}") from error


def measure_tcp_gbps(connection_count: int) -> float:
    """Returns the total payload rate of plain TCP connections over loopback."""
    # The time and the size of each read.
    read_samples: list[tuple[float, int]] = []

    def send_until_shutdown(sender: socket.socket) -> None:
        payload = bytes(PROBE_BUFFER_BYTES)
        with suppress(OSError):
            while True:
                sender.sendall(payload)

    def receive_until_eof(receiver: socket.socket) -> None:
        buffer = bytearray(PROBE_BUFFER_BYTES)
        while size_bytes := receiver.recv_into(buffer, len(buffer) // 4, socket.MSG_WAITALL):
            read_samples.append((time.monotonic(), size_bytes))

    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        senders, threads = [], []
        for _ in range(connection_count):
            senders.append(stack.enter_context(socket.create_connection(listener.getsockname())))
            receiver = stack.enter_context(listener.accept()[0])
            threads.append(threading.Thread(target=send_until_shutdown, args=[senders[-1]]))
            threads.append(threading.Thread(target=receive_until_eof, args=[receiver]))
        for thread in threads:
            thread.start()
        start_time = time.monotonic() + PROBE_WARM_UP_SECONDS
        time.sleep(PROBE_WARM_UP_SECONDS + PROBE_SECONDS)
        for sender in senders:
            sender.shutdown(socket.SHUT_WR)
        for thread in threads:
            thread.join()
    total_bytes = sum(
        size_bytes
        for read_time, size_bytes in read_samples
        if 0 <= read_time - start_time < PROBE_SECONDS
    )
    return total_bytes * 8 / PROBE_SECONDS / 1e9


class Link:
    """A tbf on `lo`. It limits all directions together, so its rate is that of all ranks.

    The constructor moves this process to a new namespace, so it never changes the host's `lo`.
    """

    def __init__(self, rank_gbps: float, rank_count: int, burst_bytes: int | None = None) -> None:
        enter_network_namespace()
        self.rank_gbps = rank_gbps
        self.rank_count = rank_count
        self.total_gbps = rank_gbps * rank_count
        self.mtu_bytes = 1500 if rank_gbps <= 1 else 9000
        self.frame_bytes = self.mtu_bytes + ETHERNET_HEADER_BYTES
        self.payload_gbps = rank_gbps * (self.mtu_bytes - TCP_IP_HEADER_BYTES) / self.frame_bytes
        run_iproute(f"ip link set lo mtu {self.mtu_bytes} up")
        self.burst_bytes, self.measured_gbps = self.select_burst(
            [burst_bytes] if burst_bytes else self.list_bursts()
        )
        self.set_burst(self.burst_bytes)

    def list_bursts(self) -> list[int]:
        bytes_per_second = self.total_gbps * 1e9 / 8
        min_bytes = max(2 * self.frame_bytes, MIN_BURST_SECONDS * bytes_per_second)
        max_bytes = max(2 * min_bytes, MAX_BURST_SECONDS * bytes_per_second)
        return [1 << exponent for exponent in range(32) if min_bytes <= 1 << exponent <= max_bytes]

    def set_burst(self, burst_bytes: int) -> None:
        run_iproute(
            f"tc qdisc replace dev lo root tbf rate {round(self.total_gbps * 1e9)}bit "
            f"burst {burst_bytes} limit {QUEUE_LIMIT_BYTES}"
        )

    def select_burst(self, burst_sizes: list[int]) -> tuple[int, float]:
        """Returns the first of `burst_sizes` that reaches the rate, and its Gb/s for each rank.

        If none does, returns the first that is close to the fastest.
        """
        connection_count = max(self.rank_count, round(self.total_gbps / PROBE_GBPS_PER_CONNECTION))
        rates_gbps = {}
        for burst_bytes in burst_sizes:
            self.set_burst(burst_bytes)
            rates_gbps[burst_bytes] = measure_tcp_gbps(connection_count) / self.rank_count
            if rates_gbps[burst_bytes] >= MIN_RATE_FRACTION * self.payload_gbps:
                return burst_bytes, rates_gbps[burst_bytes]
        min_gbps = MIN_RATE_FRACTION * max(rates_gbps.values())
        return next((burst, gbps) for burst, gbps in rates_gbps.items() if gbps >= min_gbps)

    def write_topology(self, directory: Path) -> dict[str, str]:
        """Writes a file that tells NCCL the link's speed, and returns the variable to set."""
        topology = re.sub(r"<!--.*-->\n", "", TOPOLOGY_TEMPLATE.read_text())
        path = directory / "topology.xml"
        path.write_text(re.sub(r'speed="\d+"', f'speed="{round(self.rank_gbps * 1000)}"', topology))
        return {"NCCL_TOPO_FILE": str(path)}

    def count_drops(self) -> int:
        return int(json.loads(run_iproute("tc -s -j qdisc show dev lo"))[0]["drops"])

    def format_description(self) -> str:
        with socket.socket() as tcp_socket:
            algorithm = tcp_socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16)
        algorithm_name = algorithm.rstrip(b"\0").decode()
        is_rate_reached = self.measured_gbps >= MIN_RATE_FRACTION * self.payload_gbps
        return (
            f"Link: {self.rank_gbps:g} Gb/s for each of {self.rank_count} ranks, as a tbf of "
            f"{self.total_gbps:g} Gb/s on `lo`, with burst {format_size(self.burst_bytes)} "
            f"({self.burst_bytes * 8e-3 / self.total_gbps:.0f} µs), "
            f"limit {format_size(QUEUE_LIMIT_BYTES)} and MTU {self.mtu_bytes}. "
            f"Plain TCP ({algorithm_name}) carried {self.measured_gbps:.2f} Gb/s for each rank, "
            f"of a possible {self.payload_gbps:.2f}."
            + ("" if is_rate_reached else " **This machine did not reach the link's rate.**")
        )
