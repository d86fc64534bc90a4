"""A report or a comparison as text."""

from collections.abc import Iterator, Sequence

from fulltilt.bench.comparison import Cell, Comparison
from fulltilt.bench.report import DeviceReport, Rate, Report
from fulltilt.bench.timing import is_within_noise

_OURS = ": fulltilt"


def report_text(report: Report) -> str:
    machine = report.machine
    lines = [f"{machine.processor}, {machine.cores} cores available, {machine.system}", _versions(report.versions)]
    for name, device in report.devices.items():
        own = _versions({key: version for key, version in device.versions.items() if key not in report.versions})
        lines += ["", f"{name}: {device.name}" + f" ({own})" * bool(own), *_device_lines(device)]
    if report.sweep:
        rows = [
            [str(point.setting), _number(point.rate.value), f"{point.speed_up:.2f}x", f"{point.cpu_use:.0%}"]
            for point in report.sweep
        ]
        lines += ["", "Threads and workers, on the image network"]
        lines += _aligned([["", "samples/s", "speed-up", "CPU use"], *rows], right={1, 2, 3})
    if report.recommended:
        lines += ["", f"Recommended: fulltilt train {report.recommended.as_flags()}"]
    return "\n".join(map(printable, lines))


def comparison_text(comparison: Comparison) -> str:
    columns = range(2, 2 + len(comparison.reports))
    differences = [[name, *(each or "-" for each in found)] for name, found in comparison.differences.items()]
    lines = [*_aligned([["", *comparison.reports], *differences], right=()), ""] if differences else []
    rows = [[f"{row.device}: {row.name}", row.unit, *map(_cell, row.cells)] for row in comparison.rows]
    lines += _aligned([["", "", *comparison.reports], *rows], right=columns)
    if len(comparison.reports) > 1:
        lines += ["", "Ratios are to the first report with that row. ~ marks a difference within the noise."]
    return "\n".join(map(printable, lines))


def printable(text: str) -> str:
    """A report may come from anyone, and must not steer the terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def _device_lines(device: DeviceReport) -> Iterator[str]:
    rows = [
        [name, _number(rate.value), rate.unit, f"±{(rate.high - rate.low) / 2 / rate.value:.0%}", _lead(name, device)]
        for name, rate in device.rates.items()
    ]
    yield from _aligned(rows, right={1, 3})
    yield from (f"  {name}: skipped. {reason}" for name, reason in device.skipped.items())
    yield from (f"  {name}: FAILED. {reason}" for name, reason in device.failed.items())


def _lead(name: str, device: DeviceReport) -> str:
    ours = device.rates.get(name.partition(":")[0] + _OURS)
    if ours is None or name.endswith(_OURS):
        return ""
    theirs: Rate = device.rates[name]
    return f"fulltilt is {ours.value / theirs.value:.2f}x as fast" + " (within the noise)" * is_within_noise(
        ours, theirs
    )


def _cell(cell: Cell | None) -> str:
    if cell is None:
        return "-"
    ratio = "" if cell.ratio is None else f"  {'~' if cell.within_noise else ' '}{cell.ratio:.2f}x"
    return _number(cell.rate.value) + ratio


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def _versions(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _aligned(rows: list[list[str]], right: Sequence[int] | set[int]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.rjust(widths[at]) if at in right else cell.ljust(widths[at]) for at, cell in enumerate(row))
        yield ("  " + "  ".join(cells)).rstrip()
