"""Tells hatchling what goes into the wheel."""

import os
import platform
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Hook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: "dict[str, Any]") -> None:
        if "RUSTNET_BINARIES" in os.environ:  # packaging/dist has built and checked them.
            build_directory, tag = (
                Path(os.environ["RUSTNET_BINARIES"]),
                os.environ["RUSTNET_PLATFORM"],
            )
        else:
            subprocess.run(["make", "all"], cwd=self.root, check=True)
            build_directory, tag = Path(self.root, "target/release"), f"linux_{platform.machine()}"
        libraries = [build_directory / "librustnet.so", *build_directory.glob("libnccl-net-*.so")]
        build_data.update(
            tag=f"py3-none-{tag}",
            pure_python=False,
            shared_scripts={str(build_directory / "rustnet"): "rustnet"},
            # Not in lib itself: `rustnet run` would then put all of conda's on the search path.
            shared_data={str(path): f"lib/rustnet/{path.name}" for path in libraries},
            force_include={str(build_directory / "lazy_loader.so"): "rustnet/lazy_loader.so"},
        )
