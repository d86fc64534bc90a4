"""Temperature scaling (Guo et al., 2017), and the error that it lowers."""

import math
from collections.abc import Callable

import numpy as np
from torch import Tensor

from fulltilt.data.terms import Array

_COLDEST, _HOTTEST = 0.02, 20.0
_BINS = 10
_GOLDEN = (math.sqrt(5) - 1) / 2


def best_temperature(scores: Tensor, loss: Callable[[Tensor], Tensor]) -> float:
    """By which to divide the scores for the least loss. That has one minimum, so a golden section finds it."""
    low, high = math.log(_COLDEST), math.log(_HOTTEST)
    while high - low > 1e-3:
        left, right = high - _GOLDEN * (high - low), low + _GOLDEN * (high - low)
        low, high = (low, right) if loss(scores / math.exp(left)) < loss(scores / math.exp(right)) else (left, high)
    return round(math.exp((low + high) / 2), 4)


def doubt(samples: int) -> float:
    """Laplace's chance of a mistake after so many samples without one, so that no score gives certainty."""
    return 1 / (samples + 2)


def calibration_error(confidences: Array, are_right: Array) -> float:
    """The mean distance between the stated and the true share of right answers."""
    counts, stated, true = in_bins(confidences, are_right)
    return round(float(counts @ np.abs(stated - true) / counts.sum()), 4)


def in_bins(confidences: Array, are_right: Array) -> tuple[Array, Array, Array]:
    """For those of ten bins of equal width that have answers: how many, their mean probability, and the share right."""
    bins = np.minimum((confidences * _BINS).astype(int), _BINS - 1)
    counts, stated, true = (np.bincount(bins, each)[np.unique(bins)] for each in (None, confidences, are_right))
    return counts, stated / counts, true / counts
