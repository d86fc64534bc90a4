"""Which column of a table holds the labels, and which rows have one."""

import logging
import re
from collections.abc import Collection

import numpy as np

from fulltilt.data.cells import listed, name_key
from fulltilt.data.labels.classes import LABEL_NAMES, why_not_classes
from fulltilt.data.tabular.table import Column, Table
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

_PLAIN_NAMES = {"label", "labels", "target", "targets", "classlabel"}
OUTCOME_NAMES = LABEL_NAMES | {
    *("activity", "category", "churn", "classification", "diagnosis", "digit", "fraud", "grade", "outcome", "output"),
    *("quality", "rating", "response", "result", "sentiment", "species", "survived", "variety"),
}
_MOST_GUESSED_CLASSES = 100
_MOST_GUESSED_FRACTIONS = 5  # half stars may be classes


def choose_label(table: Table, given: str | None, ignored: Collection[Column] = ()) -> Column:
    if given is not None:
        return table.chosen(given, "--label")
    columns = [column for column in table.columns if column not in ignored]
    candidates = [column for column in columns if could_be_labels(column)]
    plain = [column for column in columns if name_key(column.name) in _PLAIN_NAMES]
    named = plain or [column for column in candidates if name_key(column.name) in OUTCOME_NAMES]
    if not named and not candidates:  # too few rows for values to repeat, or a target that is no class
        named = [column for column in columns if name_key(column.name) in LABEL_NAMES]
    if len(named) == 1:
        label, reason = named[0], "by its name"
    elif not named and len(candidates) == 1 and candidates[0] in (columns[0], columns[-1]):
        label, reason = candidates[0], "as the only column that looks like classes"
    elif options := named or candidates:
        raise InputError(
            f"{table.path}: which column holds the labels? Give --label one of: "
            f"{listed((f'{column.name!r} ({len(column.counts)} values)' for column in options), 20)}."
        )
    else:
        raise InputError(
            f"{table.path}: no column looks like class labels, which are a few values that repeat. Add one, or name "
            f"it with --label. The columns are: {listed(column.name for column in table.columns)}."
        )
    logger.info(f"{table.path}: the label is {label.name!r}, chosen {reason}. --label COLUMN chooses another.")
    return label


def could_be_labels(column: Column) -> bool:
    if column.numbers is not None and len(np.unique(column.numbers[:1000])) > 2 * _MOST_GUESSED_FRACTIONS:
        return False
    if len((column := column.as_text()).values) > 3 * _MOST_GUESSED_CLASSES:
        return False
    counts = column.key_counts()
    few = 2 <= len(counts) <= min(_MOST_GUESSED_CLASSES, counts.total() / 2)
    fractions = sum(bool(re.fullmatch(r"-?\d+\.\d+", key)) for key in counts)
    few = few and fractions <= _MOST_GUESSED_FRACTIONS
    return few and counts.total() > len(column.codes) / 2 and why_not_classes(counts) is None


def labelled_rows(table: Table, label: Column) -> Table:
    """The table without the rows that have no label."""
    gaps = label.gaps()
    if gaps.all():
        raise NoLabelsError(f"{table.path} has no labels: its column {label.name!r} is empty. Fill it in.")
    if gaps.any():
        lines = listed(table.body.lines[gaps].tolist())
        logger.warning(f"{table.path}: left out {gaps.sum():,} rows with no label, on line {lines}.")
    return table.select(~gaps)


class NoLabelsError(InputError):
    """A file that can be predicted, but not scored."""
