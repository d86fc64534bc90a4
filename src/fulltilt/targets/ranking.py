"""How well probabilities put the samples that have a label before the others, whatever the threshold."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from fulltilt.data.terms import Array

MOST_LABELS = 100  # that are ranked, since that takes every sample's probability of each


@dataclass(frozen=True)
class Ranking:
    """Each array has a value for each threshold, from the highest down."""

    false_alarms: Array  # as a share of the samples without the label
    recalls: Array
    precisions: Array

    @classmethod
    def of(cls, probabilities: Array, has_label: Array) -> Self:
        order = np.argsort(-probabilities)
        ends = np.flatnonzero(np.diff(probabilities[order], append=-np.inf))  # equal ones pass a threshold together
        hits = np.cumsum(has_label[order])[ends]
        misses = ends + 1 - hits
        return cls(misses / misses[-1], hits / hits[-1], hits / (ends + 1))

    def areas(self) -> dict[str, float]:
        """Under the ROC curve by trapezoids, and under the precision-recall curve by steps."""
        gains = np.diff(self.recalls, prepend=0)
        return {
            "roc_auc": float(np.diff(self.false_alarms, prepend=0) @ (self.recalls - gains / 2)),
            "average_precision": float(gains @ self.precisions),
        }


def rankings_of(labels: Iterable[str], probabilities: Array, truths: Iterable[Array]) -> dict[str, Ranking]:
    """For each label that some of the samples have and some lack. `probabilities` has a column for each, or none."""
    columns = zip(labels, probabilities.T, truths, strict=False)
    return {label: Ranking.of(own, truth) for label, own, truth in columns if 0 < truth.sum() < len(truth)}


def mean_areas(rankings: Mapping[str, Ranking]) -> dict[str, float | None]:
    areas = [each.areas() for each in rankings.values()]
    return {
        name: float(np.mean([each[name] for each in areas])) if areas else None
        for name in ("roc_auc", "average_precision")
    }
