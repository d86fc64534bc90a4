"""Warns of a column that gives the label away, such as the same class under another name."""

import logging

import numpy as np

from fulltilt.data.cells import listed
from fulltilt.data.terms import Array

logger = logging.getLogger(__name__)

_MOST_VALUES, _COLUMNS_AT_ONCE = 500_000, 1000
_ROWS = range(30, 5000)  # with fewer it may be chance, and more tell nothing new
_FEWEST_ROWS_FOR_A_VALUE = 5


def report_leaks(source: str, names: list[str | None], inputs: Array, labels: Array) -> None:
    """`inputs` has a column for each name. One without a name is passed over."""
    count = min(len(labels), _ROWS.stop, max(2 * _ROWS.start, _MOST_VALUES // inputs.shape[1]))
    rows = np.sort(np.random.default_rng(0).permutation(len(labels))[:count])
    is_number = labels.dtype.kind == "f"
    _, classes, sizes = np.unique(labels[rows], return_inverse=True, return_counts=True)
    if count - sizes.max() < _ROWS.start / 2 or (not is_number and len(sizes) > count / 2):
        return
    parts = (inputs[rows, start : start + _COLUMNS_AT_ONCE].T for start in range(0, len(names), _COLUMNS_AT_ONCE))
    decide = _rank_alike if is_number else _decide
    places = np.flatnonzero(np.concatenate([decide(part, classes) for part in parts]))
    if leaks := dict.fromkeys(filter(None, (names[place] for place in places))):
        logger.warning(
            f"{source}: the label follows from {listed(map(repr, leaks))} alone, so a "
            "high score may mean nothing. If that is not known when you predict, leave it out with --ignore COLUMN."
        )


def _decide(columns: Array, classes: Array) -> Array:
    """Whether each value has one class, and either the values are few or thresholds divide the classes."""
    order = (columns := np.nan_to_num(columns, nan=np.inf)).argsort(axis=1)
    values, ordered = np.take_along_axis(columns, order, 1), classes[order]
    new_value, new_class = values[:, 1:] != values[:, :-1], ordered[:, 1:] != ordered[:, :-1]
    is_simple = (new_value.sum(1) < len(classes) / _FEWEST_ROWS_FOR_A_VALUE) | (new_class.sum(1) <= classes.max())
    found: Array = is_simple & ~(new_class & ~new_value).any(1)
    return found


def _rank_alike(columns: Array, ranks: Array) -> Array:
    """Whether the label only rises or only falls with the column."""
    steps = np.diff(columns[:, ranks.argsort()], axis=1)[:, np.diff(np.sort(ranks)) > 0]
    return np.asarray((steps > 0).all(1) | (steps < 0).all(1))
