"""The samples of one benchmark run, and their JSON format."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

SIZE_UNITS = {"G": 1 << 30, "M": 1 << 20, "K": 1 << 10}

# Socket with no settings, tuned manually, or limited to rustnet's channel count; or rustnet itself.
Role = Literal["default", "tuned", "matched", "rustnet"]


@dataclass
class Configuration:
    name: str
    role: Role
    settings: dict[str, str]


@dataclass
class Series:
    """One configuration at one point. Each round appends its times for a single collective."""

    configuration: str
    rank_count: int
    collective: str
    size_bytes: int
    channel_count: int
    elapsed_seconds: list[float]
    cpu_seconds: list[float]


@dataclass
class Results:
    machine: str
    command: str
    configurations: list[Configuration]
    series: list[Series]
    failures: list[str]
    # The link, the input and whatever else the report's header must state.
    conditions: list[str] = field(default_factory=list)

    def save_json(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)) + "\n")

    @classmethod
    def load_json(cls, path: Path) -> "Results":
        fields = json.loads(path.read_text())
        fields["configurations"] = [
            Configuration(**configuration) for configuration in fields["configurations"]
        ]
        fields["series"] = [Series(**series) for series in fields["series"]]
        return cls(**fields)


def parse_size(text: str) -> int:
    return int(text[:-1]) * SIZE_UNITS[text[-1]] if text[-1:] in SIZE_UNITS else int(text)


def format_size(size_bytes: int) -> str:
    for suffix, unit_bytes in SIZE_UNITS.items():
        if size_bytes % unit_bytes == 0:
            return f"{size_bytes // unit_bytes} {suffix}iB"
    return f"{size_bytes} B"
