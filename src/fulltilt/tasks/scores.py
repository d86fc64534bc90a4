"""How predictions compare with the true labels."""

from dataclasses import dataclass
from io import BytesIO

import numpy as np

from fulltilt.data.samples import Array
from fulltilt.tasks.task import UNKNOWN_CLASS

MAX_CLASSES_IN_MATRIX = 1000
_MAX_CLASSES_WITH_COUNTS, _MAX_CLASSES_WITH_NAMES = 20, 60


@dataclass(frozen=True)
class Score:
    accuracy: float
    samples: int


@dataclass(frozen=True)
class ClassScore:
    """A share of no samples is None."""

    label: str
    samples: int
    precision: float | None
    recall: float | None
    f1: float | None


@dataclass(frozen=True)
class Scores:
    labels: tuple[str, ...]
    true: Array  # indices into `labels`, or UNKNOWN_CLASS
    predicted: Array

    def overall(self) -> Score:
        return Score(float(np.mean(self.true == self.predicted)), len(self.true))

    def by_class(self) -> list[ClassScore]:
        groups = self.true[self.true != UNKNOWN_CLASS], self.predicted, self.true[self.true == self.predicted]
        counts = (np.bincount(group, minlength=len(self.labels)).tolist() for group in groups)
        return [
            ClassScore(label, true, _share(hits, chosen), _share(hits, true), _share(2 * hits, true + chosen))
            for label, true, chosen, hits in zip(self.labels, *counts, strict=True)
        ]

    def confusion(self) -> Array | None:
        """Counts with a row for each true label and a column for each predicted one, unless that is too many."""
        size, known = len(self.labels), self.true != UNKNOWN_CLASS
        if size > MAX_CLASSES_IN_MATRIX:
            return None
        return np.bincount(self.true[known] * size + self.predicted[known], minlength=size * size).reshape(size, size)


def draw_confusion(labels: tuple[str, ...], counts: Array) -> bytes:
    """A PNG in which each row is shaded by its own total, so that small classes show too."""
    from matplotlib.figure import Figure  # takes half a second, which predicting should not pay

    side = min(14, 3.5 + 0.35 * len(labels))
    figure = Figure(figsize=(side, side), dpi=110, layout="constrained")
    axes = figure.subplots()
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="Predicted", ylabel="True")
    if len(labels) <= _MAX_CLASSES_WITH_NAMES:
        names = [label if len(label) <= 24 else f"{label[:23]}…" for label in labels]
        axes.set_xticks(range(len(names)), names, rotation=90 * (max(map(len, names)) > 3), parse_math=False)
        axes.set_yticks(range(len(names)), names, parse_math=False)
    if len(labels) <= _MAX_CLASSES_WITH_COUNTS:
        for row, column in zip(*np.nonzero(counts), strict=True):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, fontsize=8)
    figure.savefig(picture := BytesIO(), format="png")
    return picture.getvalue()


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None
