"""Pictures of where a model is wrong, as PNG. Labels are drawn as text, never as mathematics."""

import math
import warnings
from collections.abc import Mapping, Sequence
from io import BytesIO
from typing import TYPE_CHECKING

import numpy as np

from fulltilt.data.terms import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PICTURES_IN_SHEET = 24

_MAX_CLASSES_WITH_COUNTS, _MAX_CLASSES_WITH_NAMES = 20, 60
_MOST_POINTS, _MOST_PANELS = 20_000, 12
_SHEET_COLUMNS = 6


def draw_confusion(labels: tuple[str, ...], counts: Array) -> bytes:
    """Each row is shaded by its own total, so that small classes show too."""
    side = min(14, 3.5 + 0.35 * len(labels))
    axes = (figure := _figure(side, side)).subplots()
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="Predicted", ylabel="True")
    if len(labels) <= _MAX_CLASSES_WITH_NAMES:
        names = list(map(_shortened, labels))
        axes.set_xticks(range(len(names)), names, rotation=90 * (max(map(len, names)) > 3), parse_math=False)
        axes.set_yticks(range(len(names)), names, parse_math=False)
    if len(labels) <= _MAX_CLASSES_WITH_COUNTS:
        for row, column in zip(*np.nonzero(counts), strict=True):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, fontsize=8)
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
        axes.set(xlabel="True", ylabel="Predicted", aspect="equal")
        axes.set_title(_shortened(name, 40), parse_math=False)
    return _png(figure)


def draw_sheet(pictures: Array, captions: Sequence[Sequence[str]]) -> bytes:
    """`pictures` are (count, channels, height, width), on any one scale. Each caption has a few lines."""
    columns = min(_SHEET_COLUMNS, len(pictures))
    rows = math.ceil(len(pictures) / columns)
    grid = (figure := _figure(2 * columns, 2.6 * rows)).subplots(rows, columns, squeeze=False)
    shown = pictures[:, :3] if pictures.shape[1] >= 3 else pictures[:, :1].repeat(3, 1)
    shown = (shown.astype(np.float32) - shown.min()) / (float(shown.max()) - float(shown.min()) or 1)
    for axes, picture, caption in zip(grid.flat, shown, captions, strict=False):
        axes.imshow(picture.transpose(1, 2, 0).clip(0, 1))
        axes.set_title("\n".join(_shortened(line, 30) for line in caption), fontsize=8, parse_math=False)
    for axes in grid.flat:
        axes.set_axis_off()
    return _png(figure)


def _shortened(text: str, most: int = 24) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def _figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure  # takes half a second, which predicting should not pay

    return Figure(figsize=(width, height), dpi=110, layout="constrained")


def _png(figure: "Figure") -> bytes:
    with warnings.catch_warnings(action="ignore"):  # about letters that the font lacks
        figure.savefig(picture := BytesIO(), format="png")
    return picture.getvalue()
