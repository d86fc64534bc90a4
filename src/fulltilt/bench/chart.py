"""A report or a comparison as bars, with a panel for each unit."""

import warnings
from io import BytesIO

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fulltilt.bench.comparison import Comparison, Row
from fulltilt.bench.tables import printable

MOST_BARS = 400

_TITLES = {"GFLOP/s": "Matrix products", "GB/s": "Bandwidth", "samples/s": "Training"}
_INCHES_PER_BAR = 0.24
_LONGEST_LABEL = 60


def draw_chart(comparison: Comparison) -> bytes:
    """A PNG. The whiskers show the range of the rounds."""
    count = len(comparison.reports)
    panels: dict[tuple[str, str], list[Row]] = {}
    for row in comparison.rows[: MOST_BARS // count]:
        title = "Threads and workers" if row.device == "sweep" else _TITLES.get(row.unit, row.name)
        panels.setdefault((title, row.unit), []).append(row)
    heights = [0.75 + _INCHES_PER_BAR * len(rows) * max(1, 0.75 * count) for rows in panels.values()]
    # Names are the user's text: no formulas, and no complaints about letters that the font lacks.
    with rc_context({"text.parse_math": False}), warnings.catch_warnings(action="ignore"):
        figure = Figure(figsize=(9, sum(heights) + 0.5), dpi=110, layout="constrained")
        if panels:
            ratios = [len(rows) for rows in panels.values()]
            grid = figure.subplots(len(panels), squeeze=False, height_ratios=ratios)[:, 0]
            for axes, ((title, unit), rows) in zip(grid, panels.items(), strict=True):
                axes.set_title(_label(f"{title}, {unit}"), loc="left", fontsize=11, fontweight="bold")
                _draw_panel(axes, rows, count)
            if count > 1:
                labels = list(map(_label, comparison.reports))
                figure.legend(grid[0].patches[-count:], labels, loc="outside upper right", ncols=3, frameon=False)
        picture = BytesIO()
        figure.savefig(picture, format="png")
    return picture.getvalue()


def _draw_panel(axes: Axes, rows: list[Row], count: int) -> None:
    thickness = 0.8 / count
    for place, row in enumerate(rows):
        is_rival = count == 1 and ":" in row.name and not row.name.endswith("fulltilt")
        for index, cell in enumerate(row.cells):
            middle, colour = place + (index - (count - 1) / 2) * thickness, "0.65" if is_rival else f"C{index}"
            axes.barh(middle, cell.rate.value if cell else 0, thickness, color=colour)
            if cell:
                axes.plot([cell.rate.low, cell.rate.high], [middle] * 2, color="0.15", linewidth=1)
                text = f" {cell.rate.value:,.0f}" if cell.rate.value >= 100 else f" {cell.rate.value:.3g}"
                axes.text(cell.rate.high, middle, text, va="center", fontsize=8)
    names = [
        row.name if row.device == "sweep" else f"{row.device}, {row.name.removeprefix('training ')}" for row in rows
    ]
    axes.set_yticks(range(len(rows)), list(map(_label, names)), fontsize=9)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.margins(x=0.1)
    axes.tick_params(axis="x", labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)


def _label(text: str) -> str:
    return printable(text)[-_LONGEST_LABEL:]
