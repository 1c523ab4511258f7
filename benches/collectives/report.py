#!/usr/bin/env python3
"""Convert the benchmark's results.json to results.md and results.svg in the same directory."""

import argparse
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from statistics import geometric_mean, mean, median

from results import Results, Role, format_size

MIN_LARGE_BYTES = 8 << 20
SUMMARY_GROUP = ("all_reduce", 2)
BASELINES: dict[Role, str] = {
    "default": "default Socket",
    "tuned": "best tuned Socket",
    "matched": "best Socket at rustnet's channel count",
}


@dataclass
class Point:
    """Every configuration's times for one collective, at one size and rank count."""

    collective: str
    rank_count: int
    size_bytes: int
    elapsed_seconds: dict[str, float] = field(default_factory=dict)
    cpu_seconds: dict[str, float] = field(default_factory=dict)

    def get_group_key(self) -> tuple[str, int]:
        return self.collective, self.rank_count

    def find_fastest(self, configuration_names: list[str]) -> str | None:
        measured_names = [name for name in configuration_names if name in self.elapsed_seconds]
        return min(measured_names, key=self.elapsed_seconds.__getitem__, default=None)

    def compute_speedup(self, name: str, baselines: list[str]) -> float | None:
        baseline = self.find_fastest(baselines)
        return (
            self.elapsed_seconds[baseline] / self.elapsed_seconds[name]
            if baseline and name in self.elapsed_seconds
            else None
        )


def aggregate_points(results: Results) -> list[Point]:
    points: dict[tuple[str, int, int], Point] = {}
    for series in results.series:
        key = series.collective, series.rank_count, series.size_bytes
        point = points.setdefault(key, Point(*key))
        point.elapsed_seconds[series.configuration] = median(series.elapsed_seconds)
        point.cpu_seconds[series.configuration] = mean(series.cpu_seconds)
    return list(points.values())


def list_names(results: Results, role: Role) -> list[str]:
    return [
        configuration.name for configuration in results.configurations if configuration.role == role
    ]


def format_table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def format_ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def format_summary(results: Results, points: list[Point], name: str) -> str:
    """Tabulates the speedup of `name` over each baseline, for the headline size ranges."""
    summary_points = [point for point in points if point.get_group_key() == SUMMARY_GROUP]
    large_points = [point for point in summary_points if point.size_bytes >= MIN_LARGE_BYTES]
    small_points = [point for point in summary_points if 1 << 10 <= point.size_bytes <= 1 << 20]

    def list_speedups(
        selected_points: list[Point], baselines: list[str]
    ) -> list[tuple[float, Point]]:
        return [
            (speedup, point)
            for point in selected_points
            if (speedup := point.compute_speedup(name, baselines))
        ]

    def format_mean_speedup(selected_points: list[Point], baselines: list[str]) -> str:
        speedups = [speedup for speedup, _ in list_speedups(selected_points, baselines)]
        return format_ratio(geometric_mean(speedups) if speedups else None)

    def format_min_speedup(selected_points: list[Point], baselines: list[str]) -> str:
        if not (speedups := list_speedups(selected_points, baselines)):
            return "-"
        speedup, point = min(speedups, key=lambda speedup_and_point: speedup_and_point[0])
        size_text = format_size(point.size_bytes)
        return (
            f"{format_ratio(speedup)} ({point.collective}, {point.rank_count} ranks, {size_text})"
        )

    def format_slower_count(selected_points: list[Point], baselines: list[str]) -> str:
        speedups = list_speedups(selected_points, baselines)
        return (
            f"{sum(speedup < 1 for speedup, _ in speedups)} of {len(speedups)}" if speedups else "-"
        )

    def format_cpu_ratio(selected_points: list[Point], baselines: list[str]) -> str:
        points_with_baselines = [
            (point, point.find_fastest(baselines))
            for _, point in list_speedups(selected_points, baselines)
        ]
        cpu_cost = sum(
            point.cpu_seconds[name] / point.size_bytes for point, _ in points_with_baselines
        )
        baseline_cpu_cost = sum(
            point.cpu_seconds[baseline] / point.size_bytes
            for point, baseline in points_with_baselines
            if baseline
        )
        return format_ratio(cpu_cost / baseline_cpu_cost if baseline_cpu_cost > 0 else None)

    metrics: list[tuple[str, Callable[[list[Point], list[str]], str], list[Point]]] = [
        ("2-rank all-reduce from 8 MiB: speed, geometric mean", format_mean_speedup, large_points),
        ("2-rank all-reduce from 8 MiB: speed, worst", format_min_speedup, large_points),
        ("2-rank all-reduce from 8 MiB: CPU time per byte", format_cpu_ratio, large_points),
        (
            "2-rank all-reduce, 1 KiB to 1 MiB: speed, geometric mean",
            format_mean_speedup,
            small_points,
        ),
        ("Every point: speed, worst", format_min_speedup, points),
        ("Points that are slower", format_slower_count, points),
    ]
    return format_table(
        [f"{name}, relative to", *BASELINES.values()],
        (
            [
                label,
                *(format_metric(selected_points, list_names(results, role)) for role in BASELINES),
            ]
            for label, format_metric, selected_points in metrics
        ),
    )


def format_cpu_costs(results: Results, points: list[Point]) -> str:
    large_points = [
        point
        for point in points
        if point.get_group_key() == SUMMARY_GROUP and point.size_bytes >= MIN_LARGE_BYTES
    ]
    rows = []
    for configuration in results.configurations:
        channel_counts = {
            series.rank_count: series.channel_count
            for series in results.series
            if series.configuration == configuration.name
        }
        cpu_seconds_per_byte = [
            point.cpu_seconds[configuration.name] / point.size_bytes
            for point in large_points
            if configuration.name in point.cpu_seconds
        ]
        settings = [
            f"`{key}={value}`" for key, value in configuration.settings.items() if key != "NCCL_NET"
        ]
        channel_count_text = ", ".join(
            f"{channel_count} at {rank_count} ranks"
            for rank_count, channel_count in channel_counts.items()
        )
        cpu_cost_text = f"{mean(cpu_seconds_per_byte) * 1e9:.2f}" if cpu_seconds_per_byte else "-"
        rows.append(
            [configuration.name, " ".join(settings) or "none", channel_count_text, cpu_cost_text]
        )
    return format_table(["Configuration", "Settings", "Channels", "CPU ns per byte"], rows)


def format_details(results: Results, points: list[Point]) -> Iterator[str]:
    configuration_names = [configuration.name for configuration in results.configurations]
    for (collective, rank_count), group_points in groupby(points, Point.get_group_key):
        yield f"### {collective}, {rank_count} ranks: microseconds, then rustnet's relative speed"
        yield format_table(
            ["Size", *configuration_names, *(f"vs {role}" for role in BASELINES)],
            (
                [format_size(point.size_bytes)]
                + [
                    f"{point.elapsed_seconds[name] * 1e6:.1f}"
                    if name in point.elapsed_seconds
                    else "-"
                    for name in configuration_names
                ]
                + [
                    format_ratio(point.compute_speedup("rustnet", list_names(results, role)))
                    for role in BASELINES
                ]
                for point in group_points
            ),
        )


def write_plot(results: Results, points: list[Point], path: Path) -> None:
    """One panel for each collective and number of ranks, of speed relative to default Socket."""
    import matplotlib  # Slow to import, and optional: the tables do not need it.
    from matplotlib.figure import Figure

    points_by_group = {
        key: list(group_points) for key, group_points in groupby(points, Point.get_group_key)
    }
    rows = list(dict.fromkeys(collective for collective, _ in points_by_group))
    columns = list(dict.fromkeys(rank_count for _, rank_count in points_by_group))
    figure = Figure(figsize=(3 + 4 * len(columns), 1.5 + 2 * len(rows)), layout="constrained")
    panels = figure.subplots(len(rows), len(columns), squeeze=False, sharex=True)
    for (collective, rank_count), group_points in points_by_group.items():
        panel = panels[rows.index(collective)][columns.index(rank_count)]
        panel.set_title(f"{collective}, {rank_count} ranks", fontsize="medium")
        panel.set_xscale("log", base=2)
        panel.xaxis.set_major_formatter(lambda tick_bytes, _: format_size(max(1, int(tick_bytes))))
        panel.grid(alpha=0.3)
        for configuration in results.configurations:
            speedups = [
                point.compute_speedup(configuration.name, list_names(results, "default"))
                for point in group_points
            ]
            line_width = 2.5 if configuration.role == "rustnet" else 1
            panel.plot(
                [point.size_bytes for point in group_points],
                speedups,
                ".-",
                lw=line_width,
                label=configuration.name,
            )
        panel.set_ylim(bottom=0)
    figure.suptitle(results.machine, fontsize="medium")
    figure.supylabel("Speed relative to default Socket", fontsize="medium")
    figure.legend(*panels[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "rustnet"}):
        figure.savefig(path, metadata={"Date": None})


def write_report(results: Results, output_directory: Path, has_plot: bool = True) -> None:
    points = aggregate_points(results)
    sections = [
        f"Measured on {results.machine}, by `{results.command}`.",
        *results.conditions,
        *(f"**Failed:** {failure}" for failure in results.failures),
        *format_details(results, points),
        "### Summary",
        format_cpu_costs(results, points),
        *(format_summary(results, points, name) for name in list_names(results, "rustnet")),
    ]
    report_text = "\n\n".join(sections) + "\n"
    (output_directory / "results.md").write_text(report_text)
    print(report_text, end="", flush=True)
    if has_plot and points and list_names(results, "default"):
        write_plot(results, points, output_directory / "results.svg")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    results_path = parser.parse_args().results
    write_report(Results.load_json(results_path), results_path.parent)
