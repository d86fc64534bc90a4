"""Any number of tags for each sample."""

import logging
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from itertools import compress
from typing import Annotated, Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from msgspec import Meta
from torch import Tensor

from fulltilt.data.cells import listed
from fulltilt.data.samples import Samples
from fulltilt.data.tags import distinct_tags, tags_in
from fulltilt.data.terms import Array
from fulltilt.errors import InputError
from fulltilt.targets.base import Mistake, Objective, Scores, in_order
from fulltilt.targets.calibration import best_temperature, calibration_error, doubt
from fulltilt.targets.figures import LabelScore, bootstrap_interval, label_table, note_on, over_groups
from fulltilt.targets.ranking import MOST_LABELS, Ranking, mean_areas, rankings_of
from fulltilt.training.step.losses import Loss
from fulltilt.training.step.metrics import Metric

logger = logging.getLogger(__name__)

_SEPARATOR = "|"
_THRESHOLD = 0.5


@dataclass(frozen=True)
class MultiLabel(Objective):
    name = "multi-label"

    temperature: Annotated[float, Meta(gt=0)] = 1  # divides the scores

    @classmethod
    def learn(cls, train: Samples) -> Self:
        if not (labels := in_order(distinct_tags(train.labels))):
            raise InputError(f"No training sample of {train.source} has a tag. Add some that have.")
        return cls(labels)

    def describe(self) -> str:
        return f"{len(self.labels)} tags"

    def describe_labels(self, train: Samples) -> str:
        return f"Tags:   {self.labels_with_counts(self._truths(train)[0].sum(0))}"

    def targets_of(self, samples: Samples) -> Array:
        return self._truths(samples)[0].astype(np.float32)

    def loss(self, balance: Samples | None = None) -> Loss:
        if balance is None:
            return F.binary_cross_entropy_with_logits
        counts = self._truths(balance)[0].sum(0)
        weights = torch.tensor(np.maximum(len(balance) - counts, 1) / counts, dtype=torch.float32)
        return partial(F.binary_cross_entropy_with_logits, pos_weight=weights)

    def metrics(self) -> dict[str, Metric]:
        return {"f1": _f1_of_scores}

    def decode(self, scores: Tensor) -> Tensor:
        return (scores / self.temperature).sigmoid()

    def calibrated(self, scores: Tensor, targets: Tensor, loss: Loss) -> Self:
        doubted = targets.lerp(1 - targets, doubt(targets.numel()))
        return replace(self, temperature=best_temperature(scores, lambda scaled: loss(scaled, doubted)))

    def answers(self, condensed: Array, threshold: float | None = None) -> tuple[list[str], list[float]]:
        is_chosen = condensed >= (_THRESHOLD if threshold is None else threshold)
        labels = [_SEPARATOR.join(compress(self.labels, row)) for row in is_chosen.tolist()]
        return labels, np.where(is_chosen, condensed, 1 - condensed).prod(1).tolist()

    def as_answers(self, labels: Array) -> list[str]:
        return [_SEPARATOR.join(in_order(tags_in(label))) for label in labels.tolist()]

    def score(self, condensed: Array, samples: Samples) -> "TagScores":
        true, unknown = self._truths(samples)
        if unknown.any():
            lacking = [tag for tag in distinct_tags(samples.labels) if self.places_of([tag]) == [None]]
            logger.warning(
                f"{samples.source}: the training data lacks the tags {listed(lacking)}. They count as missed."
            )
        return TagScores(self, samples.labels, true, unknown, condensed, samples.manifest.numbered_groups)

    def _truths(self, samples: Samples) -> tuple[Array, Array]:
        """Whether each sample has each of the model's tags, and how many others it has."""
        distinct, which = np.unique(samples.labels, return_inverse=True)
        place_of = dict(zip(found := distinct_tags(distinct), self.places_of(found), strict=True))
        true, unknown = np.zeros((len(distinct), len(self.labels)), bool), np.zeros(len(distinct), int)
        for row, label in enumerate(distinct.tolist()):
            places = [place_of[tag] for tag in tags_in(label)]
            true[row, [place for place in places if place is not None]], unknown[row] = True, places.count(None)
        return true[which], unknown[which]


@dataclass(frozen=True)
class TagScores(Scores):
    key, title = "f1", "F1"
    meaning = "F1 is high only if the model finds most of the true tags, and gives few wrong ones."

    objective: MultiLabel
    true_labels: Array
    true: Array  # (samples, tags)
    unknown: Array  # how many of each sample's tags the model lacks
    probabilities: Array
    groups: Array | None = None

    def figures(self) -> dict[str, Any]:
        terms = self.ratio_terms()
        # The best that can be done without looking at the inputs: always the commonest tags.
        hits = np.cumsum(np.sort(self.true.sum(0))[::-1])
        sizes = self.true.sum() + self.unknown.sum() + len(self.true) * np.arange(1, len(hits) + 1)
        return {
            "f1": float(_f1(terms.sum(0))),
            "samples": len(self.true),
            "interval": over_groups(bootstrap_interval(terms, _f1), terms, _f1, self.groups),
            "baseline": float((2 * hits / sizes).max()),
            "exact_match": float(np.mean(terms[:, 0] == terms[:, 1])),
            "calibration_error": calibration_error(*self.confidences()),
        } | mean_areas(self.rankings())

    def ratio_terms(self) -> Array:
        return _terms(self.true, self._chosen, self.unknown)

    def rankings(self) -> dict[str, Ranking]:
        return self._rankings

    def confidences(self) -> tuple[Array, Array]:
        return self.probabilities.ravel(), self.true.ravel()

    def details(self) -> dict[str, Any]:
        return {"classes": list(map(asdict, self.by_label()))}

    def summary(self) -> list[str]:
        found = self.figures()
        return [
            f"{found['f1']:.2%} over all the tags of {found['samples']:,} samples",
            "95% interval {:.1%} to {:.1%}".format(*found["interval"]) + note_on(self.groups),
            f"always guessing the commonest tags gives {found['baseline']:.1%}",
            f"{found['exact_match']:.1%} of the samples have every tag right",
        ]

    def tables(self) -> list[list[list[str]]]:
        return [label_table(self.by_label())]

    def mistakes(self) -> list[Mistake]:
        is_wrong, predicted = self.true != self._chosen, self.objective.answers(self.probabilities)[0]
        certainty = (np.maximum(self.probabilities, 1 - self.probabilities) * is_wrong).max(1)
        wrong, true = np.flatnonzero(is_wrong.any(1) | (self.unknown > 0)), self.objective.as_answers(self.true_labels)
        return [
            Mistake(row, true[row], predicted[row], certainty[row])
            for row in wrong[np.argsort(-certainty[wrong], kind="stable")].tolist()
        ]

    @cached_property
    def _rankings(self) -> dict[str, Ranking]:
        labels = self.objective.labels
        return rankings_of(labels, self.probabilities, self.true.T) if len(labels) <= MOST_LABELS else {}

    @property
    def _chosen(self) -> Array:
        return self.probabilities >= _THRESHOLD

    def by_label(self) -> list[LabelScore]:
        counts = (each.sum(0).tolist() for each in (self.true, self._chosen, self.true & self._chosen))
        return list(map(LabelScore.of, labels := self.objective.labels, *counts, map(self._rankings.get, labels)))


def _terms(true: Array, chosen: Array, unknown: Array | int = 0) -> Array:
    return np.stack([2 * (true & chosen).sum(1), true.sum(1) + chosen.sum(1) + unknown], 1)


def _f1(sums: Array) -> Array:
    """1 where there is no tag to find, and none is given."""
    return np.where(sums[1] > 0, sums[0] / np.maximum(sums[1], 1), 1)


def _f1_of_scores(scores: Tensor, targets: Tensor) -> float:
    return float(_f1(_terms(targets.numpy() > 0, scores.numpy() >= 0).sum(0)))
