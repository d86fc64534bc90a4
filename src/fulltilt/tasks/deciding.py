"""From a model's outputs to answers, with a threshold of the user's, and none for an unknown input."""

import logging
import math
from pathlib import Path

import numpy as np

from fulltilt.data.samples import Samples
from fulltilt.data.terms import Array
from fulltilt.errors import InputError
from fulltilt.tasks.familiar import Familiar
from fulltilt.tasks.trained_model import TrainedModel

logger = logging.getLogger(__name__)


class Deciding:
    def __init__(self, run: Path, trained: TrainedModel, threshold: float | None, unknown: bool) -> None:
        self._trained, self._threshold, self._familiar = trained, threshold, Familiar(run) if unknown else None
        objective = trained.task.objective
        if threshold is None:
            return
        if not 0 <= threshold <= 1:
            raise InputError(f"--threshold is a probability, from 0 to 1, not {threshold}.")
        if objective.name == "regression" or (objective.name == "classification" and len(objective.labels) > 2):
            raise InputError(
                f"--threshold is for two classes or for tags, but {run} has {objective.describe()}. Drop it."
            )
        if objective.name == "classification":
            first, second = objective.labels
            logger.info(f"The label is {second!r} where its probability is at least {threshold:g}, and else {first!r}.")

    def answers(self, samples: Samples, condensed: Array) -> tuple[list[str], list[float]]:
        """An unknown input has an empty label, and NaN for a probability."""
        labels, probabilities = self._trained.task.objective.answers(condensed, self._threshold)
        for row in np.flatnonzero(self._familiar.are_unknown(self._trained, samples)) if self._familiar else ():
            labels[row], probabilities[row] = "", math.nan
        return labels, probabilities
