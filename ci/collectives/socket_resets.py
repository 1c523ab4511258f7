"""Resets this process's rustnet sockets, and no others. It needs no privilege and no `ss`."""

import ctypes
import os
import re
import socket
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

LISTENER_PATTERN = r"control listener opened.* address=\S+:(\d+)"
# A `struct sockaddr`. Connecting a TCP socket to it aborts the connection with an RST.
UNSPECIFIED_ADDRESS = struct.pack("H14x", socket.AF_UNSPEC)
LIBC = ctypes.CDLL(None)


def read_listener_ports(log_paths: Iterable[Path]) -> set[int]:
    """The ports of rustnet's listeners, which it logs if `NCCL_DEBUG_SUBSYS` has NET."""
    log_text = "".join(path.read_text(errors="replace") for path in log_paths)
    ports = {int(port) for port in re.findall(LISTENER_PATTERN, log_text)}
    assert ports, f"no log line matches {LISTENER_PATTERN!r}"
    return ports


def iterate_sockets() -> Iterator[socket.socket]:
    """Yields a duplicate of each socket, whose descriptor no other thread can close and reuse."""
    for descriptor_path in list(Path("/proc/self/fd").iterdir()):
        try:
            if not descriptor_path.readlink().name.startswith("socket:"):
                continue
            descriptor = os.dup(int(descriptor_path.name))
        except OSError:  # It has been closed.
            continue
        try:
            duplicate_socket = socket.socket(fileno=descriptor)
        except OSError:  # Its number has been reused for a file.
            os.close(descriptor)
            continue
        with duplicate_socket:
            yield duplicate_socket


def reset_sockets(listener_ports: set[int], should_reset: Callable[[], bool]) -> int:
    """Resets connections to or from `listener_ports`, and returns how many."""
    reset_count = 0
    for connection in iterate_sockets():
        if connection.proto != socket.IPPROTO_TCP or connection.type != socket.SOCK_STREAM:
            continue
        with suppress(OSError):  # It is a listener, or is not connected.
            ports = {connection.getsockname()[1], connection.getpeername()[1]}
            if ports & listener_ports and should_reset():
                address = UNSPECIFIED_ADDRESS
                reset_count += LIBC.connect(connection.fileno(), address, len(address)) == 0
    return reset_count
