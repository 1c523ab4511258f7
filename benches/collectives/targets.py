#!/usr/bin/env python3
"""Measure the TCP path against its performance targets, with one run of compare.py for each row.

Needs what compare.py needs, and the files of benches/tensors/export.py. A failed row does not stop
the others. The exit status is 1 if a row failed, and does not depend on the ratios.
"""

import argparse
import re
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

import report
from compare import COLLECTIVES, TARGET_DIR, parse_experiment, print_progress
from results import Results, format_size

COMPARE_PATH = Path(__file__).with_name("compare.py")
UNCOMPRESSED_NAME = "uncompressed"
SMALL_SIZES = "1K,4K,16K,64K,256K,1M"
LARGE_SIZES = "8M,32M"
MIXED_SIZES = "1K,16K,256K,8M"


@dataclass(frozen=True)
class Baseline:
    """The configurations of compare.py whose fastest, at each point, rustnet is compared with."""

    label: str
    names: tuple[str, ...]


DEFAULT_SOCKET = Baseline("default Socket", ("socket",))
BEST_SOCKET = Baseline("best Socket", ("socket", "socket-threads", "socket-channels"))
COMPRESSION_OFF = Baseline("compression off", (UNCOMPRESSED_NAME,))


@dataclass
class Row:
    name: str
    target_ratio: float
    baseline: Baseline
    sizes: str
    collectives: str = "all_reduce"
    # The extension of the tensor file, or None for random bytes.
    data_type: str | None = None
    link_gbps: int | None = None
    rank_count: int = 2
    core_count: int | None = None
    idle_rank_count: int = 0
    round_count: int = 5
    # Whether the target applies to the worst point, instead of the geometric mean.
    is_lower_bound: bool = False

    def format_workload(self) -> str:
        description_parts = [
            "five collectives" if self.collectives == ",".join(COLLECTIVES) else self.collectives,
            self.sizes,
            self.data_type or "random bytes",
            f"{self.link_gbps} Gb/s" if self.link_gbps else "loopback",
            f"{self.rank_count} ranks",
            f"{self.core_count} cores" if self.core_count else "",
            f"{self.idle_rank_count} idle ranks" if self.idle_rank_count else "",
        ]
        return "; ".join(part.replace(",", ", ") for part in description_parts if part)


def list_rows() -> list[Row]:
    def create_link_row(data_type: str | None, link_gbps: int, target_ratio: float) -> Row:
        return Row(
            f"{data_type or 'random'}-{link_gbps}g",
            target_ratio,
            BEST_SOCKET if data_type else COMPRESSION_OFF,
            "8M" if link_gbps == 1 else LARGE_SIZES,
            "all_reduce,all_gather",
            data_type,
            link_gbps,
            round_count=5 if data_type else 9,
        )

    def create_overhead_row(data_type: str | None) -> Row:
        name, sizes = f"{data_type or 'random'}-loopback", f"{SMALL_SIZES},{LARGE_SIZES}"
        return Row(name, 0.98, COMPRESSION_OFF, sizes, data_type=data_type, round_count=15)

    def create_bound_row(
        name: str, rank_count: int, core_count: int | None, idle_rank_count: int = 0
    ) -> Row:
        return Row(
            name,
            0.95,
            BEST_SOCKET,
            MIXED_SIZES,
            ",".join(COLLECTIVES),
            rank_count=rank_count,
            core_count=core_count,
            idle_rank_count=idle_rank_count,
            round_count=3,
            is_lower_bound=True,
        )

    return [
        create_link_row("bf16", 1, 1.4),
        create_link_row("bf16", 10, 1.4),
        create_link_row("bf16", 25, 1.25),
        create_link_row("fp32", 1, 1.15),
        create_link_row("fp32", 10, 1.15),
        Row("bf16-1g-small", 2, DEFAULT_SOCKET, "4K,8K,16K,32K,64K", data_type="bf16", link_gbps=1),
        *(create_link_row(None, link_gbps, 0.98) for link_gbps in (1, 10, 25)),
        create_overhead_row(None),
        create_overhead_row("bf16"),
        Row("loopback-small", 2, DEFAULT_SOCKET, SMALL_SIZES, round_count=9),
        Row("loopback-large", 3.5, DEFAULT_SOCKET, LARGE_SIZES),
        create_bound_row("idle-ranks", 2, None, idle_rank_count=12),
        *(
            create_bound_row(f"{rank_count}-ranks-{core_count}-cores", rank_count, core_count)
            for core_count in (16, 4)
            for rank_count in (2, 4, 8)
        ),
    ]


def build_command(row: Row, options: argparse.Namespace, copy_dir: str) -> list[str]:
    tensor_path = options.tensors / f"{options.tensor_kind}.{row.data_type}"
    standard_names = [name for name in row.baseline.names if name != UNCOMPRESSED_NAME]
    option_values = {
        "only": ",".join([*standard_names, "rustnet"]),
        "collectives": row.collectives,
        "sizes": row.sizes,
        "ranks": row.rank_count,
        "rounds": options.rounds or row.round_count,
        "tensor": row.data_type and tensor_path,
        "link-gbps": row.link_gbps,
        "burst": options.burst,
        "cores": row.core_count,
        "idle-ranks": row.idle_rank_count,
        "driver": options.driver,
        "plugin": options.plugin,
        "nccl": options.nccl,
        "copy-dir": copy_dir,
        "out": options.out / row.name,
    }
    command = [sys.executable, str(COMPARE_PATH), "--no-plot"]
    command += [f"--{name}={value}" for name, value in option_values.items() if value]
    if row.baseline == COMPRESSION_OFF:
        command.append(f"{UNCOMPRESSED_NAME}:NCCL_RUSTNET_COMPRESSION=off")
    return [*command, *options.experiments]


def run_row(row: Row, options: argparse.Namespace, copy_dir: str) -> Results:
    """Returns the row's results. Their `failures` include a failure of compare.py itself."""
    output_directory = options.out / row.name
    output_directory.mkdir(parents=True, exist_ok=True)
    results_path, log_path = output_directory / "results.json", output_directory / "compare.log"
    results_path.unlink(missing_ok=True)
    with log_path.open("w") as log:
        # `timeout` signals its whole process group, which includes the drivers.
        command = ["timeout", str(options.timeout), *build_command(row, options, copy_dir)]
        exit_status = subprocess.call(command, stdout=log, stderr=log, stdin=subprocess.DEVNULL)
    results = (
        Results.load_json(results_path) if results_path.exists() else Results("", "", [], [], [])
    )
    if exit_status and not results.failures:
        last_line = "".join(log_path.read_text(errors="replace").splitlines()[-1:])
        results.failures.append(f"compare.py exited with status {exit_status} after: {last_line}")
    return results


def format_measurement(row: Row, results: Results, name: str) -> list[str]:
    """Returns the geometric mean, the worst point and the result of configuration `name`."""
    speedups = [
        (speedup, point)
        for point in report.aggregate_points(results)
        if (speedup := point.compute_speedup(name, list(row.baseline.names)))
    ]
    if not speedups:
        return ["-", "-", "failed"]
    mean_speedup = geometric_mean(speedup for speedup, _ in speedups)
    min_speedup, point = min(speedups, key=lambda speedup_and_point: speedup_and_point[0])
    is_target_met = (min_speedup if row.is_lower_bound else mean_speedup) >= row.target_ratio
    return [
        report.format_ratio(mean_speedup),
        f"{report.format_ratio(min_speedup)} ({point.collective}, {format_size(point.size_bytes)})",
        "failed" if results.failures else "met" if is_target_met else "missed",
    ]


def format_cells(row: Row, results: Results) -> list[list[str]]:
    """Returns a table row for rustnet, and one for each extra configuration."""
    extra_names = [
        configuration.name
        for configuration in results.configurations
        if configuration.name not in ("rustnet", *row.baseline.names)
    ]
    scope_suffix = ", at every point" if row.is_lower_bound else ""
    return [
        [
            row.name if name == "rustnet" else f"{row.name} ({name})",
            row.format_workload(),
            f"{row.target_ratio:g}x {row.baseline.label}{scope_suffix}",
            *format_measurement(row, results, name),
        ]
        for name in ["rustnet", *extra_names]
    ]


def format_report(measured_rows: list[tuple[Row, Results]]) -> str:
    command = shlex.join(["benches/collectives/targets.py", *sys.argv[1:]])
    machine = next((results.machine for _, results in measured_rows if results.machine), "nothing")
    table = report.format_table(
        ["Row", "Work", "Target", "Geometric mean", "Worst point", "Result"],
        (cells for row, results in measured_rows for cells in format_cells(row, results)),
    )
    notes = [
        f"- {row.name}: {note}"
        for row, results in measured_rows
        for note in [
            *([" ".join(results.conditions)] if row.link_gbps and results.conditions else []),
            *(f"**Failed:** {failure}" for failure in results.failures),
        ]
    ]
    return "\n".join([f"Measured on {machine}, by `{command}`.", "", table, "", *notes, ""])


def validate_experiment(text: str) -> str:
    parse_experiment(text)
    return text


def parse_options() -> argparse.Namespace:
    row_names = [row.name for row in list_rows()]
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Rows: {', '.join(row_names)}")
    add_argument = parser.add_argument
    add_argument(
        "experiments",
        nargs="*",
        type=validate_experiment,
        metavar="NAME:VARIABLE=VALUE,...",
        help="one more configuration in every row, as in compare.py",
    )
    add_argument("--rows", default="", metavar="REGEX", help="run the rows whose names match")
    add_argument("--tensors", type=Path, default=TARGET_DIR / "tensors", metavar="DIR")
    add_argument("--tensor-kind", default="gradients", help="the files' stem; default: gradients")
    add_argument("--timeout", type=int, default=90, help="seconds for each row; default: 90")
    add_argument("--out", type=Path, default=TARGET_DIR / "benches/targets", metavar="DIR")
    for name in "--driver", "--plugin", "--nccl", "--rounds", "--burst":
        add_argument(name, help="as in compare.py")
    options = parser.parse_intermixed_args()
    try:
        options.rows = [row for row in list_rows() if re.search(options.rows, row.name)]
    except re.error as error:
        parser.error(f"--rows {options.rows!r}: {error}")
    if not options.rows:
        parser.error(f"--rows matches none of {', '.join(row_names)}")
    return options


def main() -> int:
    options = parse_options()
    measured_rows = []
    with tempfile.TemporaryDirectory() as copy_dir:
        for row in options.rows:
            start_time = time.monotonic()
            results = run_row(row, options, copy_dir)
            measured_rows.append((row, results))
            measurement = ", ".join(format_measurement(row, results, "rustnet"))
            print_progress(f"{row.name} took {time.monotonic() - start_time:.0f} s: {measurement}")
            # An interrupted run keeps its completed rows.
            (options.out / "targets.md").write_text(format_report(measured_rows))
    print(format_report(measured_rows), end="")
    return 1 if any(results.failures for _, results in measured_rows) else 0


if __name__ == "__main__":
    sys.exit(main())
