"""Which column of a table holds the labels, and which rows have one."""

import logging
import re
from collections.abc import Collection, Sequence
from itertools import compress, takewhile

import numpy as np

from fulltilt.data.cells import listed, name_key, value_key
from fulltilt.data.labels import tags
from fulltilt.data.labels.classes import LABEL_NAMES, why_not_classes
from fulltilt.data.samples import Hints, TaskName
from fulltilt.data.tabular.numeric import is_mostly_numbers
from fulltilt.data.tabular.table import Column, Table
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

_PLAIN_NAMES = {"label", "labels", "target", "targets", "classlabel"}
OUTCOME_NAMES = LABEL_NAMES | {
    *("activity", "category", "churn", "classification", "diagnosis", "digit", "fraud", "grade", "outcome", "output"),
    *("quality", "rating", "response", "result", "sentiment", "species", "survived", "variety"),
}
_NUMBER_NAMES = {"price", "saleprice", "score", "value", "age", "quality", "rating", "response", "outcome", "output"}
_TRUTHS = dict.fromkeys(("1", "true", "yes", "y"), 1) | dict.fromkeys(("0", "-1", "false", "no", "n"), 0)
_MOST_GUESSED_CLASSES = 100
_MOST_GUESSED_FRACTIONS = 5  # half stars may be classes


def choose_label(
    table: Table, given: str | None, ignored: Collection[Column] = (), task: TaskName | None = None
) -> Column:
    if given is not None:
        return table.chosen(given, "--label")
    columns = [column for column in table.columns if column not in ignored]
    if task in ("regression", "multi-label"):
        return _choose_by_name(table, columns, task)
    candidates = [column for column in columns if could_be_labels(column)]
    plain = [column for column in columns if name_key(column.name) in _PLAIN_NAMES]
    named = plain or [column for column in candidates if name_key(column.name) in OUTCOME_NAMES]
    if not named and not candidates:  # too few rows for values to repeat, or a target that is no class
        named = [column for column in columns if name_key(column.name) in LABEL_NAMES]
    if not named and task is None:
        named = [column for column in columns if name_key(column.name) == "tags" and not candidates]
    if len(named) == 1:
        label, reason = named[0], "by its name"
    elif not named and len(candidates) == 1 and candidates[0] in (columns[0], columns[-1]):
        label, reason = candidates[0], "as the only column that looks like classes"
    elif options := named or candidates:
        raise InputError(
            f"{table.path}: which column holds the labels? Give --label one of: "
            f"{listed((f'{column.name!r} ({len(column.counts)} values)' for column in options), 20)}; "
            "or a column of numbers to predict."
        )
    else:
        raise InputError(
            f"{table.path}: no column looks like class labels, which are a few values that repeat. Name the column "
            f"to predict with --label. The columns are: {listed(column.name for column in table.columns)}."
        )
    logger.info(f"{table.path}: the label is {label.name!r}, chosen {reason}. --label COLUMN chooses another.")
    return label


def _choose_by_name(table: Table, columns: list[Column], task: TaskName) -> Column:
    if task == "regression":
        columns = [column for column in columns if is_mostly_numbers(column)]
    usual = _NUMBER_NAMES if task == "regression" else {"tags", "tag", "genres", "categories"}
    plain = [column for column in columns if name_key(column.name) in LABEL_NAMES]
    if len(named := plain or [column for column in columns if name_key(column.name) in usual]) != 1:
        several = ", or several columns of 0 and 1, as in --label red,round" * (task == "multi-label")
        raise InputError(
            f"{table.path}: which column holds the labels for --task {task}? Give --label one of: "
            f"{listed((repr(column.name) for column in named or columns or table.columns), 20)}{several}."
        )
    logger.info(f"{table.path}: the label is {named[0].name!r}, chosen by its name. --label COLUMN chooses another.")
    return named[0]


def choose_flags(table: Table, hints: Hints, ignored: Collection[Column]) -> list[Column]:
    """The columns that each say whether a row has one tag: those that --label lists, or else the table's last."""
    if hints.label is None:
        columns = [column for column in table.columns if column not in ignored]
        has_tags = any(tags.is_named_as_tags(column.name) and not _is_flag(column) for column in columns)
        flags = list(takewhile(_is_flag, reversed(columns)))[::-1] if hints.task == "multi-label" else []
        if len(flags) < 2 or has_tags:
            return []
        logger.info(f"{table.path}: the tags are the last columns of 0 and 1. --label A,B,C chooses others.")
        return flags
    if "," not in hints.label or table.find(hints.label):
        return []
    flags = list(dict.fromkeys(table.chosen(name.strip(), "--label") for name in hints.label.split(",")))
    if hints.task not in (None, "multi-label"):
        raise InputError(f"--task {hints.task} predicts one column, but --label names {len(flags)}. Give it one.")
    if other := next((column for column in flags if not _is_flag(column)), None):
        raise InputError(
            f"{table.path}: several labels must each be 0 or 1, but column {other.name!r} holds "
            f"{listed(other.as_text().counts, 4)}. Give --label one column, or only such columns."
        )
    return flags


def _is_flag(column: Column) -> bool:
    return (
        column.numbers is None and all(value_key(value) in _TRUTHS for value in column.counts) and bool(column.counts)
    )


def flags_as_tags(columns: list[Column], names: Sequence[str]) -> Column:
    """One column in place of the flags, with a gap where any of them has one."""
    for column in columns:
        if column.counts and not _is_flag(column):
            raise InputError(
                f"Column {column.name!r} must hold 0 or 1, but has {listed(column.counts, 4)}. Correct it."
            )
    truths = [
        np.array([_TRUTHS.get(value_key(value), -1) for value in column.values], np.int8)[column.codes]
        for column in columns
    ]
    rows, codes = np.unique(np.stack(truths, 1), axis=0, return_inverse=True)
    values = ["" if row.min() < 0 else tags.joined(compress(names, row)) for row in rows]
    return Column(names[0], values, codes.ravel())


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
