"""Importing this lets NCCL find this environment's librustnet.so, which is on no search path.

The loader looks among the libraries that are already open before it searches, so this opens small
ones that have the plugin's names and lead to it. The plugin itself is not loaded.
"""
# This runs as Python starts, and importing pathlib would take longer than all the rest.
# ruff: noqa: PTH112, PTH120, PTH208

import ctypes
import os


def _is_overridden() -> bool:
    """A copy that the user points to comes first, as it does for any other program."""
    plugins = os.environ.get("NCCL_NET_PLUGIN", "").split(",")
    directories = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    return any("/" in plugin and "rustnet" in plugin for plugin in plugins) or any(
        os.access(f"{directory}/librustnet.so", os.R_OK) for directory in directories
    )


def _load_aliases() -> None:
    # Links are not resolved, as an installer may have made each file a link into its cache.
    package = os.path.dirname(__file__)
    directory = f"{package}/../../../../lib/rustnet"
    if os.path.isdir(directory) and not _is_overridden():
        ctypes.CDLL(f"{package}/lazy_loader.so")
        for name in os.listdir(directory):
            if name.startswith("libnccl-net-"):
                ctypes.CDLL(f"{directory}/{name}")


_load_aliases()
