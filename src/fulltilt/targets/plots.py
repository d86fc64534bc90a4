"""Pictures of where a model is wrong, as PNG. Labels are drawn as text, never as mathematics."""

import math
import warnings
from collections.abc import Mapping, Sequence
from io import BytesIO
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from fulltilt.data.terms import Array
from fulltilt.targets.calibration import in_bins
from fulltilt.targets.ranking import Ranking
from fulltilt.text_layout import shortened

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PICTURES_IN_SHEET = 24

_MAX_CLASSES_WITH_COUNTS, _MAX_CLASSES_WITH_NAMES = 20, 60
_MOST_POINTS, _MOST_PANELS = 20_000, 12
_SHEET_COLUMNS = 6
_MOST_NAMED, _POINTS_IN_CURVE = 5, 1000
_PROBABILITY_PANELS = [
    ("ROC", "False alarms, as a share of the others", "Recall"),
    ("Precision and recall", "Recall", "Precision"),
    ("Calibration", "Stated probability", "Share that came true"),
]


def draw_confusion(labels: tuple[str, ...], counts: Array) -> bytes:
    """Each row is shaded by its own total, so that small classes show too."""
    side = min(14, 3.5 + 0.35 * len(labels))
    axes = (figure := _figure(side, side)).subplots()
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="Predicted", ylabel="True")
    if len(labels) <= _MAX_CLASSES_WITH_NAMES:
        names = list(map(shortened, labels))
        axes.set_xticks(
            range(len(names)),
            names,
            rotation=90 * (len(names) * (1 + max(map(len, names))) > 8 * side),
            parse_math=False,
        )
        axes.set_yticks(range(len(names)), names, parse_math=False)
    if len(labels) <= _MAX_CLASSES_WITH_COUNTS:
        for row, column in zip(*np.nonzero(counts), strict=True):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(
                column,
                row,
                str(counts[row, column]),
                ha="center",
                va="center",
                color=colour,
                fontsize=12 if len(labels) <= 10 else 8,
            )
    return _png(figure)


def draw_predicted_against_true(panels: Mapping[str, tuple[Array, Array]]) -> bytes:
    """`panels` has the true and the predicted values of each number, by its name."""
    shown = list(panels.items())[:_MOST_PANELS]
    rows, columns = math.ceil(len(shown) / 3), min(len(shown), 3)
    figure = _figure(1.5 + 4 * columns, 1.5 + 4 * rows)
    for place, (name, (true, predicted)) in enumerate(shown, start=1):
        axes, some = figure.add_subplot(rows, columns, place), slice(None, None, math.ceil(len(true) / _MOST_POINTS))
        ends, opacity = (
            (min(true.min(), predicted.min()), max(true.max(), predicted.max())),
            15 / len(true[some]) ** 0.5,
        )
        axes.plot(ends, ends, color="grey", linewidth=1)
        axes.scatter(true[some], predicted[some], s=12, alpha=min(opacity, 1), linewidths=0)
        axes.set_aspect("equal")
        axes.set_xlabel(f"True {shortened(name, 40)}", parse_math=False)
        axes.set_ylabel(f"Predicted {shortened(name, 40)}", parse_math=False)
    return _png(figure)


def draw_sheet(pictures: Array, captions: Sequence[Sequence[str]]) -> bytes:
    """`pictures` are (count, channels, height, width), on any one scale. Each caption has a few lines."""
    columns = min(_SHEET_COLUMNS, len(pictures))
    rows = math.ceil(len(pictures) / columns)
    grid = (figure := _figure(2 * columns, 2.6 * rows)).subplots(rows, columns, squeeze=False)
    for axes, picture, caption in zip(grid.flat, as_colours(pictures), captions, strict=False):
        axes.imshow(picture)
        axes.set_title("\n".join(shortened(line, 30) for line in caption), fontsize=8, parse_math=False)
    for axes in grid.flat:
        axes.set_axis_off()
    return _png(figure)


def as_colours(pictures: Array) -> Array:
    """From (count, channels, height, width) on any one scale to (count, height, width, 3) from 0 to 1."""
    shown = (pictures[:, :3] if pictures.shape[1] >= 3 else pictures[:, :1].repeat(3, 1)).astype(np.float64)
    return np.asarray((shown - shown.min()) / (np.ptp(shown) or 1)).transpose(0, 2, 3, 1)


def draw_probabilities(rankings: Mapping[str, Ranking], stated: Array, came_true: Array) -> bytes:
    """The ROC and precision-recall curves, of which the weakest are named, and the calibration."""
    figure, titles = _figure(11 if rankings else 4, 3.7, layout=None), _PROBABILITY_PANELS[0 if rankings else 2 :]
    panels = figure.subplots(1, len(titles), squeeze=False, gridspec_kw={"wspace": 0.3})[0]
    figure.subplots_adjust(left=0.2 / len(titles), right=0.98, bottom=0.14, top=0.91)
    for axes, (title, across, up) in zip(panels, titles, strict=True):
        axes.set(
            xlabel=across, ylabel=up, xlim=(-0.03, 1.03), ylim=(-0.03, 1.03), xticks=[0, 0.5, 1], yticks=[0, 0.5, 1]
        )
        axes.set_title(title, y=1)
        axes.spines[["top", "right"]].set_visible(False)
    named, lines = sorted(rankings, key=lambda label: rankings[label].areas()["average_precision"])[:_MOST_NAMED], {}
    for label, each in rankings.items():
        some = np.linspace(0, len(each.recalls) - 1, min(len(each.recalls), _POINTS_IN_CURVE)).round().astype(int)
        style: Any = {"color": f"C{named.index(label)}", "zorder": 3} if label in named else {"color": "0.8", "lw": 0.8}
        (lines[label],) = panels[0].plot(
            np.append(0, each.false_alarms[some]), np.append(0, each.recalls[some]), **style
        )
        panels[1].step(np.append(0, each.recalls[some]), each.precisions[np.append(0, some)], **style)
    if named:
        heading = "The weakest" if len(named) < len(rankings) else None
        legend = panels[0].legend(
            map(lines.get, named),
            list(map(shortened, named)),
            loc="lower right",
            title=heading,
            frameon=False,
            fontsize=8,
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    for axes in panels[::2]:
        axes.plot([0, 1], [0, 1], ":", color="grey", linewidth=1)
    counts, *points = in_bins(stated, came_true)
    panels[-1].scatter(*points, s=8 + 160 * np.sqrt(counts / counts.sum()), clip_on=False)
    return _png(figure)


def _figure(width: float, height: float, layout: Literal["constrained"] | None = "constrained") -> "Figure":
    from matplotlib.figure import Figure  # takes half a second, which predicting should not pay

    return Figure(figsize=(width, height), dpi=110, layout=layout)


def _png(figure: "Figure") -> bytes:
    with warnings.catch_warnings(action="ignore"):  # about letters that the font lacks
        figure.savefig(picture := BytesIO(), format="png")
    return picture.getvalue()
