"""How far a column of many values can be trusted. A network can learn each row by heart from one."""

import numpy as np

from fulltilt.data.samples import Samples
from fulltilt.data.terms import Array

_MOST_TOKENS = 2_000_000
_CLASS_DIMENSIONS = 8
_ROWS_FOR_HALF_TRUST = 50  # for each value
_LEAST_TRUST = 0.05


def trust_in(train: Samples, slots: slice, values: int) -> float:
    """The share of the differences between its values' labels that is no chance, as the analysis of variance has it.

    A column may matter only together with others, so many rows for each value earn trust too.
    """
    random = np.random.default_rng(0)
    rows = random.permutation(len(train))[: _MOST_TOKENS // (slots.stop - slots.start)]
    tokens, targets = train.inputs[train.rows[rows], slots].astype(int), _as_numbers(train.labels[rows], random)
    row, slot = np.nonzero(tokens >= (tokens.shape[1] > 1))  # 0 is a category, but fills up a text
    _, which, counts = np.unique(tokens[row, slot], return_inverse=True, return_counts=True)
    found = sum((np.bincount(which, each[row]) ** 2 / counts).sum() for each in targets.T)
    by_chance = (np.bincount(which, np.square(targets).sum(1)[row]) / counts).sum()
    by_number = len(train) / (len(train) + _ROWS_FOR_HALF_TRUST * values)
    return round(float(max(1 - by_chance / found if found else 0, by_number, _LEAST_TRUST)), 3)


def _as_numbers(labels: Array, random: np.random.Generator) -> Array:
    """Standardised, with a random vector for each class."""
    if labels.dtype.kind != "f":
        distinct, which = np.unique(labels, return_inverse=True)
        labels = random.normal(size=(len(distinct), _CLASS_DIMENSIONS))[which]
    centred = (labels - labels.mean(0)).reshape(len(labels), -1)
    return np.asarray(centred / (centred.std(0) + 1e-300))
