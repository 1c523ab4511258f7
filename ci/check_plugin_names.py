#!/usr/bin/env python3
"""Check that each libnccl.so.2 under a directory finds the plugin by both names, with no GPU.

Up to 2.21, making a unique id is enough to load the plugin. Later versions wait for a
communicator, which needs a GPU, so their loader is called through the symbol table that NVIDIA's
wheels keep. From 2.26 that shows which file NCCL opens, but not which table it takes.
"""

import argparse
import ctypes
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

PLUGIN_NAMES = ["librustnet.so", "rustnet"]
PLUGIN_LOAD_SYMBOL, OPEN_LIBRARY_SYMBOL = (
    "_Z17ncclNetPluginLoadP8ncclComm",
    "_Z20ncclOpenNetPluginLibPKc",
)


def call_private_function(
    nccl: ctypes.CDLL, library: Path, symbol_name: str, argument: object
) -> Any:
    symbol_table = subprocess.check_output(["nm", "--portability", library], text=True)
    fields_by_symbol = {
        name: symbol_fields for name, _, *symbol_fields in map(str.split, symbol_table.splitlines())
    }
    if symbol_name not in fields_by_symbol:
        sys.exit(f"{library} has no symbol {symbol_name}")
    known_address = ctypes.cast(nccl.ncclGetVersion, ctypes.c_void_p).value or 0
    address = (
        known_address
        - int(fields_by_symbol["ncclGetVersion"][0], 16)
        + int(fields_by_symbol[symbol_name][0], 16)
    )
    return ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address)(argument)


def load_plugin(library: Path, name: str, log_path: Path) -> None:
    """Runs in a process of its own, since NCCL looks for its plugin only once."""
    os.environ.update(NCCL_NET_PLUGIN=name, NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=str(log_path))
    nccl, version = ctypes.CDLL(str(library)), ctypes.c_int()
    nccl.ncclGetVersion(ctypes.byref(version))
    # Used as a unique id, or as a communicator.
    zeroed_buffer = ctypes.create_string_buffer(1 << 24)
    if version.value < 22200:
        nccl.ncclGetUniqueId(zeroed_buffer)
    elif version.value < 22600:
        call_private_function(nccl, library, PLUGIN_LOAD_SYMBOL, zeroed_buffer)
    elif handle := call_private_function(nccl, library, OPEN_LIBRARY_SYMBOL, name.encode()):
        ctypes.CDLL(None).dlsym(ctypes.c_void_p(handle), b"ncclNetPlugin_v10")
    if "/librustnet.so" not in Path("/proc/self/maps").read_text():
        sys.exit("NCCL did not open the plugin")
    if version.value < 22600 and "Failed to find ncclNetPlugin" in log_path.read_text():
        sys.exit("NCCL did not find its newest table")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="searched for files named libnccl.so.2")
    release_directory = Path(__file__).resolve().parents[1] / "target/release"
    parser.add_argument(
        "--binaries", type=Path, default=release_directory, help="where the plugin is"
    )
    parser.add_argument("--installed", action="store_true", help="set no search path for it")
    options = parser.parse_args()
    if not (libraries := sorted(options.directory.resolve().rglob("libnccl.so.2"))):
        parser.error(f"there is no libnccl.so.2 under {options.directory}")
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if not options.installed:
        os.environ["LD_LIBRARY_PATH"] = str(options.binaries.resolve())
    failure_count = 0
    for library in libraries:
        for name in PLUGIN_NAMES:
            with tempfile.NamedTemporaryFile("r") as log:
                # Spawned, not forked: the loader reads its search path when a program starts.
                child = multiprocessing.get_context("spawn").Process(
                    target=load_plugin, args=(library, name, Path(log.name)), daemon=True
                )
                child.start()
                child.join(timeout=60)
                is_found = child.exitcode == 0
                print("passed" if is_found else "failed", f"NCCL_NET_PLUGIN={name:13}", library)
                if not is_found:
                    failure_count += 1
                    print(log.read(), end="")
    print(f"{len(libraries) * len(PLUGIN_NAMES) - failure_count} passed, {failure_count} failed")
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
