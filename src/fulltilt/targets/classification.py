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

from fulltilt.data.cells import printable
from fulltilt.data.samples import Samples
from fulltilt.data.terms import MAX_CLASSES, Array
from fulltilt.errors import InputError
from fulltilt.targets.base import Mistake, Objective, Scores, in_order
from fulltilt.targets.calibration import best_temperature, calibration_error, doubt
from fulltilt.targets.figures import Interval, LabelScore, label_table, note_on, over_groups, wilson_interval
from fulltilt.targets.plots import draw_confusion
from fulltilt.targets.ranking import MOST_LABELS, Ranking, mean_areas, rankings_of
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
        """The highest probability and its class, and then all of them unless there are very many."""
        return np.column_stack([outputs.max(1), outputs.argmax(1), outputs[:, : None if self._is_ranked else 0]])

    def answers(self, condensed: Array, threshold: float | None = None) -> tuple[list[str], list[float]]:
        """A threshold is for the second of two classes."""
        probabilities, places = condensed[:, 0], condensed[:, 1].astype(int)
        if threshold is not None:
            places = (condensed[:, 3] >= threshold).astype(int)
            probabilities = np.choose(places, condensed[:, 2:].T)
        return [self.labels[place] for place in places.tolist()], probabilities.tolist()

    def score(self, condensed: Array, samples: Samples) -> "ClassScores":
        classes = self._classes_of(samples)
        if (unknown := classes == UNKNOWN_CLASS).any():
            logger.warning(
                f"{samples.source}: {unknown.sum():,} samples have labels that the training data lacks, "
                f"such as {samples.labels[unknown][0]}. They count as wrong."
            )
        answers = condensed[:, 1].astype(int), condensed[:, 0], condensed[:, 2:]
        return ClassScores(self.labels, samples.labels, classes, *answers, samples.manifest.numbered_groups)

    @property
    def _is_ranked(self) -> bool:
        return len(self.labels) <= MOST_LABELS

    def _classes_of(self, samples: Samples) -> Array:
        distinct, which = np.unique(samples.labels, return_inverse=True)
        return np.array([UNKNOWN_CLASS if at is None else at for at in self.places_of(distinct)], np.int64)[which]

    def _counts(self, samples: Samples) -> Array:
        return np.bincount(self.targets_of(samples), minlength=len(self.labels))


@dataclass(frozen=True)
class ClassScores(Scores):
    key = title = "accuracy"
    meaning = "Accuracy is the share of the samples that the model got right."

    labels: tuple[str, ...]
    true_labels: Array
    true: Array  # places in `labels`, or UNKNOWN_CLASS
    predicted: Array
    probabilities: Array  # of the predicted class
    every_probability: Array  # with a column for each class, or with none
    groups: Array | None = None

    def figures(self) -> dict[str, Any]:
        accuracy, samples = self.main_figure(), len(self.true)
        return {
            "accuracy": accuracy,
            "samples": samples,
            "interval": over_groups(wilson_interval(accuracy, samples), self.ratio_terms(), _mean_share, self.groups),
            "baseline": float(self._sizes_and_recalls[0].max() / samples),
            "balanced_accuracy": float(self._sizes_and_recalls[1].mean()),
            "calibration_error": calibration_error(*self.confidences()),
        } | mean_areas(self.rankings())

    def ratio_terms(self) -> Array:
        return np.column_stack([self.true == self.predicted, np.ones(len(self.true))])

    def rankings(self) -> dict[str, Ranking]:
        """Of two classes, only the second."""
        return {label: each for label, each in self._rankings.items() if (label, self.labels[-1]) != self.labels}

    def confidences(self) -> tuple[Array, Array]:
        return self.probabilities, self.true == self.predicted

    def details(self) -> dict[str, Any]:
        counts = self.confusion()
        return {"classes": list(map(asdict, self.by_label())), "confusion": None if counts is None else counts.tolist()}

    def summary(self) -> list[str]:
        found, sizes = self.figures(), self._sizes_and_recalls[0]
        verdict = ", so this is no better" * (found["accuracy"] <= found["baseline"] < 1)
        lines = [
            f"{found['accuracy']:.2%} of {found['samples']:,} samples",
            "95% interval {:.1%} to {:.1%}".format(*found["interval"]) + note_on(self.groups),
            f"always guessing the commonest class gives {found['baseline']:.1%}{verdict}",
        ]
        if sizes.max() >= _SKEWED * sizes.min():
            low, high = self._balanced_interval()
            balanced = f"{found['balanced_accuracy']:.1%} ({low:.1%} to {high:.1%})"
            lines.append(f"balanced accuracy {balanced}, where guessing gives {1 / len(sizes):.1%}")
        return lines

    def by_label(self) -> list[LabelScore]:
        groups = self.true[self.true != UNKNOWN_CLASS], self.predicted, self.true[self.true == self.predicted]
        counts = (np.bincount(group, minlength=len(self.labels)).tolist() for group in groups)
        return list(map(LabelScore.of, self.labels, *counts, map(self._rankings.get, self.labels)))

    def confusion(self) -> Array | None:
        """Counts with a row for each true label and a column for each predicted one, unless that is too many."""
        size, known = len(self.labels), self.true != UNKNOWN_CLASS
        if size > MAX_CLASSES_IN_MATRIX:
            return None
        return np.bincount(self.true[known] * size + self.predicted[known], minlength=size * size).reshape(size, size)

    def tables(self) -> list[list[list[str]]]:
        if len(self.labels) > _MAX_CLASSES_IN_TEXT_MATRIX or (counts := self.confusion()) is None:
            return [label_table(self.by_label())]
        headings = names = list(map(printable, self.labels))
        if max(map(len, names)) > _WIDEST_HEADING:
            headings = [f"({number})" for number in range(1, len(names) + 1)]
            names = [f"{heading} {name}" for heading, name in zip(headings, names, strict=True)]
        cells = ([name, *(str(count or ".") for count in row)] for name, row in zip(names, counts, strict=True))
        return [label_table(self.by_label()), [["True \\ predicted", *headings], *cells]]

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
    def _rankings(self) -> dict[str, Ranking]:
        truths = (self.true == place for place in range(len(self.labels)))
        return rankings_of(self.labels, self.every_probability, truths)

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
        plain = recalls.mean() - below, recalls.mean() + above
        if self.groups is None or len(sizes) > MOST_LABELS:
            return plain
        is_of = self.true_labels[:, np.newaxis] == np.unique(self.true_labels)
        terms = np.column_stack([is_of & (self.true == self.predicted)[:, np.newaxis], is_of])
        return over_groups(plain, terms, _mean_share, self.groups)


def _mean_share(sums: Array) -> Array:
    """The first half counts right answers, and the second half samples. Classes with none are left out."""
    hits, sizes = np.split(sums, 2)
    return np.asarray((hits / np.maximum(sizes, 1)).sum(0) / (sizes > 0).sum(0))
