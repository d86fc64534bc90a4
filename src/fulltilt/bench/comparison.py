"""Several reports side by side, each set against the first."""

from dataclasses import dataclass

from fulltilt.bench.report import Rate, Report
from fulltilt.bench.timing import is_within_noise

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Cell:
    rate: Rate
    ratio: float | None  # to the first report that has this row. None in that one.
    within_noise: bool | None


@dataclass(frozen=True)
class Row:
    device: str
    name: str
    unit: str
    cells: list[Cell | None]


@dataclass(frozen=True)
class Comparison:
    format: int
    reports: list[str]
    differences: dict[str, list[str | None]]  # the hardware and the versions that are not the same in all
    rows: list[Row]


def compare(names: list[str], reports: list[Report]) -> Comparison:
    facts, rates = list(map(_facts, reports)), list(map(_rates, reports))
    columns = {name: [each.get(name) for each in facts] for each in facts for name in each}
    keys = list(dict.fromkeys(key for each in rates for key in each))
    devices = [device for device, _, _ in keys]
    keys.sort(key=lambda key: devices.index(key[0]))
    rows = [Row(*key, _cells([each.get(key) for each in rates])) for key in keys]
    return Comparison(
        FORMAT_VERSION, names, {name: found for name, found in columns.items() if len(set(found)) > 1}, rows
    )


def _cells(rates: list[Rate | None]) -> list[Cell | None]:
    place, first = next((place, rate) for place, rate in enumerate(rates) if rate)
    cells: list[Cell | None] = [None] * place + [Cell(first, None, None)]
    for rate in rates[place + 1 :]:
        cells.append(Cell(rate, round(rate.value / first.value, 3), is_within_noise(rate, first)) if rate else None)
    return cells


def _facts(report: Report) -> dict[str, str]:
    facts = {"system": report.machine.system, "cores": str(report.machine.cores), **report.versions}
    for name, device in report.devices.items():
        facts[name] = device.name
        facts |= {f"{name} {key}": version for key, version in device.versions.items() if key not in report.versions}
    return facts


def _rates(report: Report) -> dict[tuple[str, str, str], Rate]:
    found = {
        (name, row, rate.unit): rate for name, device in report.devices.items() for row, rate in device.rates.items()
    }
    return found | {("sweep", str(each.setting), each.rate.unit): each.rate for each in report.sweep}
