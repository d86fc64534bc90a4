"""What a benchmark run found. docs/bench.md describes the format."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from fulltilt.json_files import read_record

FORMAT_VERSION = 1

Positive = Annotated[float, Meta(ge=1e-30, le=1e30)]
Count = Annotated[int, Meta(ge=1, le=2**62)]


@dataclass(frozen=True)
class Rate:
    """More is better. `value` is the median of several rounds, and most of them lay from `low` to `high`."""

    value: Positive
    low: Positive
    high: Positive
    unit: str


@dataclass
class DeviceReport:
    name: str
    memory_bytes: Count | None = None
    versions: dict[str, str] = field(default_factory=dict)
    rates: dict[str, Rate] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # why, for what the device or its libraries cannot do
    failed: dict[str, str] = field(default_factory=dict)  # what went wrong, such as a wrong result


@dataclass(frozen=True)
class Setting:
    device: str
    workers: Count
    threads: Count  # of each worker

    def __str__(self) -> str:
        workers, threads = (
            f"{n} {noun}{'s' * (n > 1)}" for n, noun in [(self.workers, "worker"), (self.threads, "thread")]
        )
        return f"{self.device}, {workers} of {threads}"

    def as_flags(self) -> str:
        return f"--device {self.device} --workers {self.workers} --threads {self.threads}"


@dataclass(frozen=True)
class SweepPoint:
    setting: Setting
    rate: Rate
    speed_up: Positive  # over one worker of one thread on the CPU
    cpu_use: float  # as a share of the cores available


@dataclass(frozen=True)
class Machine:
    processor: str
    cores: Count  # that are available
    memory_bytes: Count
    system: str


@dataclass
class Report:
    format: int
    created: str
    machine: Machine
    versions: dict[str, str]
    devices: dict[str, DeviceReport]  # by id
    sweep: list[SweepPoint] = field(default_factory=list)
    recommended: Setting | None = None


def training_name(workload: str, trainer: str) -> str:
    return f"training {workload}: {trainer}"


def read_report(path: Path) -> Report:
    remedy = "Make it again with `fulltilt bench --json > FILE`."
    return read_record(path, Report, name="benchmark report", newest_format=FORMAT_VERSION, remedy=remedy)
