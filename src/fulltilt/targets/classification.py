"""One class for each sample."""

import logging
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Annotated, Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from msgspec import Meta
from torch import Tensor

from fulltilt.data.samples import Samples
from fulltilt.data.terms import MAX_CLASSES, Array
from fulltilt.errors import InputError
from fulltilt.targets.base import Mistake, Objective, Scores, in_order
from fulltilt.targets.calibration import best_temperature, calibration_error, doubt
from fulltilt.targets.figures import Interval, LabelScore, label_table, printable, wilson_interval
from fulltilt.targets.plots import draw_confusion
from fulltilt.training.step.losses import Loss

logger = logging.getLogger(__name__)

UNKNOWN_CLASS = -1
MAX_CLASSES_IN_MATRIX = 1000

_MAX_CLASSES_IN_TEXT_MATRIX, _WIDEST_HEADING = 20, 10
_SKEWED = 3  # times as many samples in one class as in another


@dataclass(frozen=True)
class Classification(Objective):
    name = "classification"

    temperature: Annotated[float, Meta(gt=0)] = 1  # divides the scores

    @classmethod
    def learn(cls, train: Samples) -> Self:
        if not 2 <= len(labels := in_order(np.unique(train.labels))) <= MAX_CLASSES:
            raise InputError(
                f"A classifier needs 2 to {MAX_CLASSES:,} classes, but the labels of {train.source} have "
                f"{len(labels):,}. Check that these are the right labels."
            )
        return cls(labels)

    def describe(self) -> str:
        return f"{len(self.labels)} classes"

    def describe_labels(self, train: Samples) -> str:
        return f"Classes: {self.labels_with_counts(self._counts(train))}"

    def targets_of(self, samples: Samples) -> Array:
        classes = self._classes_of(samples)
        if unknown := np.unique(samples.labels[classes == UNKNOWN_CLASS]).tolist():
            raise InputError(
                f"The samples in {samples.source} include the label {unknown[0]}, which no training sample has. "
                "Add that class to the training data, or remove it here."
            )
        return classes

    def loss(self, balance: Samples | None = None) -> Loss:
        if balance is None:
            return F.cross_entropy
        weights = len(balance) / (len(self.labels) * self._counts(balance))
        return partial(F.cross_entropy, weight=torch.tensor(weights, dtype=torch.float32))

    def decode(self, scores: Tensor) -> Tensor:
        return (scores / self.temperature).softmax(1)

    def smoothing_for(self, train: Samples, most: float) -> float:
        """In proportion to the rarest class, which would otherwise get more from the smoothing than from the data."""
        return round(float(most * len(self.labels) * self._counts(train).min() / len(train)), 4)

    def calibrated(self, scores: Tensor, targets: Tensor, loss: Loss) -> Self:
        doubting = partial(loss, label_smoothing=doubt(len(targets)))  # type: ignore[call-arg]
        return replace(self, temperature=best_temperature(scores, lambda scaled: doubting(scaled, targets)))

    def condense(self, outputs: Array) -> Array:
        """The highest probability and its class, since there may be thousands."""
        return np.stack([outputs.max(1), outputs.argmax(1)], 1)

    def answers(self, condensed: Array) -> tuple[list[str], list[float]]:
        return [self.labels[place] for place in condensed[:, 1].astype(int).tolist()], condensed[:, 0].tolist()

    def score(self, condensed: Array, samples: Samples) -> "ClassScores":
        classes = self._classes_of(samples)
        if (unknown := classes == UNKNOWN_CLASS).any():
            logger.warning(
                f"{samples.source}: {unknown.sum():,} samples have labels that the training data lacks, "
                f"such as {samples.labels[unknown][0]}. They count as wrong."
            )
        return ClassScores(self.labels, samples.labels, classes, condensed[:, 1].astype(int), condensed[:, 0])

    def _classes_of(self, samples: Samples) -> Array:
        distinct, which = np.unique(samples.labels, return_inverse=True)
        return np.array([UNKNOWN_CLASS if at is None else at for at in self.places_of(distinct)], np.int64)[which]

    def _counts(self, samples: Samples) -> Array:
        return np.bincount(self.targets_of(samples), minlength=len(self.labels))


@dataclass(frozen=True)
class ClassScores(Scores):
    title = "accuracy"

    labels: tuple[str, ...]
    true_labels: Array
    true: Array  # places in `labels`, or UNKNOWN_CLASS
    predicted: Array
    probabilities: Array

    def figures(self) -> dict[str, Any]:
        accuracy, samples = float(np.mean(self.true == self.predicted)), len(self.true)
        return {
            "accuracy": accuracy,
            "samples": samples,
            "interval": wilson_interval(accuracy, samples),
            "baseline": float(self._sizes_and_recalls[0].max() / samples),
            "balanced_accuracy": float(self._sizes_and_recalls[1].mean()),
            "calibration_error": calibration_error(self.probabilities, self.true == self.predicted),
        }

    def details(self) -> dict[str, Any]:
        counts = self.confusion()
        return {"classes": list(map(asdict, self.by_class())), "confusion": None if counts is None else counts.tolist()}

    def summary(self) -> list[str]:
        found, sizes = self.figures(), self._sizes_and_recalls[0]
        verdict = ", so this is no better" * (found["accuracy"] <= found["baseline"] < 1)
        lines = [
            f"{found['accuracy']:.2%} of {found['samples']:,} samples",
            "95% interval {:.1%} to {:.1%}".format(*found["interval"]),
            f"always guessing the commonest class gives {found['baseline']:.1%}{verdict}",
        ]
        if sizes.max() >= _SKEWED * sizes.min():
            low, high = self._balanced_interval()
            balanced = f"{found['balanced_accuracy']:.1%} ({low:.1%} to {high:.1%})"
            lines.append(f"balanced accuracy {balanced}, where guessing gives {1 / len(sizes):.1%}")
        return lines

    def by_class(self) -> list[LabelScore]:
        groups = self.true[self.true != UNKNOWN_CLASS], self.predicted, self.true[self.true == self.predicted]
        counts = (np.bincount(group, minlength=len(self.labels)).tolist() for group in groups)
        return list(map(LabelScore.of, self.labels, *counts))

    def confusion(self) -> Array | None:
        """Counts with a row for each true label and a column for each predicted one, unless that is too many."""
        size, known = len(self.labels), self.true != UNKNOWN_CLASS
        if size > MAX_CLASSES_IN_MATRIX:
            return None
        return np.bincount(self.true[known] * size + self.predicted[known], minlength=size * size).reshape(size, size)

    def tables(self) -> list[list[list[str]]]:
        if len(self.labels) > _MAX_CLASSES_IN_TEXT_MATRIX or (counts := self.confusion()) is None:
            return [label_table(self.by_class())]
        headings = names = list(map(printable, self.labels))
        if max(map(len, names)) > _WIDEST_HEADING:
            headings = [f"({number})" for number in range(1, len(names) + 1)]
            names = [f"{heading} {name}" for heading, name in zip(headings, names, strict=True)]
        cells = ([name, *(str(count or ".") for count in row)] for name, row in zip(names, counts, strict=True))
        return [label_table(self.by_class()), [["True \\ predicted", *headings], *cells]]

    def plot(self) -> tuple[str, bytes] | None:
        counts = self.confusion()
        return None if counts is None else ("confusion.png", draw_confusion(self.labels, counts))

    def mistakes(self) -> list[Mistake]:
        wrong = np.flatnonzero(self.true != self.predicted)
        return [
            Mistake(row, str(self.true_labels[row]), self.labels[self.predicted[row]], float(self.probabilities[row]))
            for row in wrong[np.argsort(-self.probabilities[wrong], kind="stable")].tolist()
        ]

    @cached_property
    def _sizes_and_recalls(self) -> tuple[Array, Array]:
        """Of the classes that these samples have."""
        _, classes, sizes = np.unique(self.true_labels, return_inverse=True, return_counts=True)
        return sizes, np.bincount(classes, self.true == self.predicted) / sizes

    def _balanced_interval(self) -> Interval:
        """Each class's own interval adds to it as a variance would (Zou and Donner, 2008)."""
        sizes, recalls = self._sizes_and_recalls
        margins = np.array(list(map(wilson_interval, recalls, sizes))) - recalls[:, np.newaxis]
        below, above = np.linalg.norm(margins, axis=0) / len(sizes)
        return recalls.mean() - below, recalls.mean() + above
