"""What every objective provides: targets, a loss, metrics and decoding."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import torch
from msgspec import Meta
from torch import Tensor

from fulltilt.data.cells import listed
from fulltilt.data.hints import TaskName
from fulltilt.data.samples import Samples
from fulltilt.data.terms import MAX_CLASSES, Array
from fulltilt.targets.figures import LabelScore
from fulltilt.targets.ranking import Ranking
from fulltilt.training.step.losses import Loss
from fulltilt.training.step.metrics import Metric

_MOST_LABELS_SHOWN = 50
_AS_GOOD_AS_NEVER = 3  # below the lowest score. Far more would outweigh all other samples in calibration


class Mistake(NamedTuple):
    sample: int
    true: str
    predicted: str
    size: float  # the probability of the wrong answer, or a number's error


class Scores(ABC):
    """How a model's answers compare with the true labels."""

    key: ClassVar[str]  # of the main figure, among the figures
    title: ClassVar[str]
    meaning: ClassVar[str]  # in plain words
    mistake_size: ClassVar[str] = "probability"

    @abstractmethod
    def figures(self) -> dict[str, Any]:
        """As a run stores them."""

    @abstractmethod
    def ratio_terms(self) -> Array:
        """Two columns, with a row for each sample. The main figure is the first one's sum over the second one's."""

    def main_figure(self) -> float:
        numerator, denominator = self.ratio_terms().sum(0)
        return float(numerator / denominator) if denominator else float(self.figures()[self.key])

    def as_text(self, figure: float) -> str:
        return f"{figure:.1%}"

    def by_label(self) -> list[LabelScore]:
        return []

    def rankings(self) -> dict[str, Ranking]:
        """Those that the areas are the mean over."""
        return {}

    def confidences(self) -> tuple[Array, Array] | None:
        """Stated probabilities, and whether each came true."""
        return None

    def details(self) -> dict[str, Any]:
        """What `evaluate --json` adds to the figures."""
        return {}

    @abstractmethod
    def summary(self) -> list[str]:
        """The main figure, and then lines that put it in proportion."""

    def tables(self) -> list[list[list[str]]]:
        return []

    def plot(self) -> tuple[str, bytes] | None:
        """A file's name and its PNG."""
        return None

    @abstractmethod
    def mistakes(self) -> list[Mistake]:
        """The worst first."""


@dataclass(frozen=True)
class Objective(ABC):
    name: ClassVar[TaskName]
    output_name: ClassVar[str] = "probabilities"

    labels: Annotated[tuple[str, ...], Meta(min_length=1, max_length=MAX_CLASSES)]  # in the order of the outputs

    @classmethod
    @abstractmethod
    def learn(cls, train: Samples) -> Self: ...

    @abstractmethod
    def describe(self) -> str:
        """A phrase such as "3 classes"."""

    @abstractmethod
    def describe_labels(self, train: Samples) -> str:
        """A line that shows what will be learned."""

    @abstractmethod
    def targets_of(self, samples: Samples) -> Array:
        """As the loss takes them."""

    @abstractmethod
    def loss(self, balance: Samples | None = None) -> Loss:
        """With `balance`, the labels that are rare in those samples count as much as the common ones."""

    def metrics(self) -> dict[str, Metric]:
        """For each epoch's validation, besides the loss and a classifier's accuracy."""
        return {}

    @abstractmethod
    def decode(self, scores: Tensor) -> Tensor:
        """From the model's scores to probabilities, or to the label's own units."""

    def smoothing_for(self, train: Samples, most: float) -> float:
        """How far these labels may be smoothed."""
        return 0

    def calibrated(self, scores: Tensor, targets: Tensor, loss: Loss) -> Self:
        """So that the probabilities which it decodes from these held-out scores mean what they say."""
        return self

    def condense(self, outputs: Array) -> Array:
        """As much of the decoded outputs as `answers` and `score` need."""
        return outputs

    @abstractmethod
    def answers(self, condensed: Array, threshold: float | None = None) -> tuple[list[str], list[float]]:
        """Each sample's predicted label, and the probability that it is right."""

    def as_answers(self, labels: Array) -> list[str]:
        """True labels, written as predicted ones are."""
        return list(map(str, labels.tolist()))

    def adopted(self, scores: Tensor, other: Self) -> Tensor:
        """The scores of a model with that objective, as one with this would give them. It may lack rare labels."""
        padded = torch.cat([scores, scores.amin(1, keepdim=True).clamp(max=0) - _AS_GOOD_AS_NEVER], 1)
        return padded[:, [-1 if place is None else place for place in other.places_of(self.labels)]]

    @abstractmethod
    def score(self, condensed: Array, samples: Samples) -> Scores: ...

    def places_of(self, labels: Iterable[object]) -> list[int | None]:
        """Each label's place among the outputs, matched by name."""
        exact = {label: place for place, label in enumerate(self.labels)}
        loose = {_loosely(label): place for label, place in exact.items()}
        return [exact.get(str(label), loose.get(_loosely(str(label)))) for label in labels]

    def labels_with_counts(self, counts: Array) -> str:
        each = (f"{label} ({count:,})" for label, count in zip(self.labels, counts.tolist(), strict=True))
        return listed(each, _MOST_LABELS_SHOWN)


def in_order(labels: Iterable[object]) -> tuple[str, ...]:
    """Numbers first, by value."""
    return tuple(sorted(map(str, labels), key=lambda label: (isinstance(key := _loosely(label), str), key, label)))


def _loosely(label: str) -> float | str:
    """What stays of a label when one file spells it "1.0" or "Cat" and another "1" or "cat"."""
    try:
        if math.isfinite(number := float(label)) and abs(number) < 2**53:
            return number
    except ValueError:
        pass
    return label.strip().casefold()
