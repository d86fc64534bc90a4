"""Which columns of a table hold the labels, and which gives the splits."""

import logging
import re
import shlex
from collections.abc import Collection, Sequence
from itertools import compress, takewhile

import numpy as np
import pyarrow.compute as pc

from fulltilt.data import tags
from fulltilt.data.cells import TRUTHS, listed, name_key, value_key
from fulltilt.data.discovery.labels import format_of, why_not_classes
from fulltilt.data.discovery.names import SPLIT_WORDS, split_named, words_in
from fulltilt.data.discovery.request import NoLabelsError
from fulltilt.data.hints import Hints, TaskName
from fulltilt.data.numbers import NumberReader, is_mostly_numbers, unit_of
from fulltilt.data.origin import LabelFormat, Origin
from fulltilt.data.table import Column, Table
from fulltilt.data.terms import Split
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

_PLAIN_NAMES = {"label", "labels", "target", "targets", "classlabel"}
LABEL_NAMES = _PLAIN_NAMES | {"class", "classes", "classname", "y"}
OUTCOME_NAMES = LABEL_NAMES | {
    *("activity", "category", "churn", "classification", "diagnosis", "digit", "fraud", "grade", "outcome", "output"),
    *("quality", "rating", "response", "result", "sentiment", "species", "survived", "variety"),
}
_NAMES_BY_TASK = {
    "regression": {"price", "saleprice", "score", "value", "age", "quality", "rating", "response", "outcome", "output"},
    "multi-label": {"tags", "tag", "genres", "categories"},
}
_MOST_GUESSED_CLASSES = 100
_MOST_GUESSED_FRACTIONS = 5  # half stars may be classes


def choose_label(
    table: Table, hints: Hints, ignored: Collection[Column], usual: Sequence[Column] = ()
) -> tuple[str, LabelFormat]:
    """The column's name, or the first of several flags. The `usual` ones are taken unless the user names others."""
    columns = [column for column in table.columns if column not in ignored]
    chosen = _named(table, hints.label) if hints.label is not None else usual or _guessed(table, columns, hints.task)
    if len(chosen) == 1:
        return chosen[0].name, format_of(chosen[0], hints.task, NumberReader.of(table, columns).decimal)
    names = tuple(column.name for column in chosen)
    are_numbers = all(map(is_mostly_numbers, chosen)) and not any(map(is_flag, chosen))
    if hints.task == "regression" or (hints.task is None and are_numbers):
        numbers = tuple((column.name, unit_of(column)) for column in chosen)
        return names[0], LabelFormat("regression", decimal=NumberReader.of(table, columns).decimal, numbers=numbers)
    is_one_hot = bool((_truths(table, chosen).sum(axis=1) == 1).all())
    if hints.task == "classification" and not is_one_hot:
        raise InputError(f"--task {hints.task} predicts one column, but --label names {len(names)}. Give it one.")
    return names[0], LabelFormat(hints.task or ("classification" if is_one_hot else "multi-label"), flags=names)


def label_column(table: Table, origin: Origin) -> Column:
    """One column in place of several. Numbers have | between them, and flags give a gap where one has a gap."""
    columns = [column for name in origin.label_columns if (column := table.find(name))]
    if not columns or len(columns) < len(origin.label_columns):
        lacking = listed(repr(name) for name in origin.label_columns if not table.find(name))
        raise NoLabelsError(f"{table.source} has no labels: it lacks the column {lacking}. Add it.")
    if origin.label_format.numbers:
        return Column(columns[0].name, pc.binary_join_element_wise(*(each.text for each in columns), "|"))
    if not (names := origin.label_format.flags):
        return columns[0]
    rows, codes = np.unique(_truths(table, columns), axis=0, return_inverse=True)
    join = tags.joined if origin.label_format.task == "multi-label" else "|".join
    values = np.array(["" if row.min() < 0 else join(compress(names, row)) for row in rows])
    return Column.of(names[0], values[codes.ravel()].tolist(), "categories")


def could_be_labels(column: Column) -> bool:
    if column.declared == "categories":
        return len(column.counts) > 1
    if len(column.head(1000).values) > 3 * _MOST_GUESSED_CLASSES or len(column.values) > 3 * _MOST_GUESSED_CLASSES:
        return False
    if len(column.values) > max(len(column) / 2 + 5, 20):  # a quick way out, for tables of many columns
        return False
    counts = column.key_counts()
    fractions = sum(bool(re.fullmatch(r"-?\d+\.\d+", key)) for key in counts)
    are_few = (
        2 <= len(counts) <= min(_MOST_GUESSED_CLASSES, counts.total() / 2) and fractions <= _MOST_GUESSED_FRACTIONS
    )
    return are_few and counts.total() > len(column) / 2 and why_not_classes(counts) is None


def is_flag(column: Column) -> bool:
    return 0 < len(column.head(1000).counts) <= len(TRUTHS) and all(value_key(each) in TRUTHS for each in column.counts)


def split_column(table: Table) -> tuple[Column, list[Split | None]] | None:
    """Its values name splits, as "train" and "test" do; or its name does, as "is_valid" does. None is for a gap."""
    for column in table.outer_columns:
        splits: dict[str, Split | None] = {}
        if column.name[:2].lower() == "is" and (named := split_named(column.name)) and is_flag(column):
            otherwise: Split = "test" if named == "train" else "train"
            splits = {value: named if TRUTHS[value_key(value)] else otherwise for value in column.counts}
        elif (first := column.cells[0].as_py()) in ("", None) or (isinstance(first, str) and split_named(first)):
            if len(column.head(1000).values) > len(SPLIT_WORDS):
                continue
            splits = {value: split_named(value) if len(words_in(value)) < 3 else None for value in column.counts}
        if splits and all(splits.values()):
            return column, list(map(splits.get, column.texts()))
    return None


def require_splits(table: Table, column: Column) -> None:
    """In a manifest's column of splits, a word that names none is a slip."""
    if wrong := [value for value in column.counts if not split_named(value)]:
        raise InputError(f"{table.where_is(column, wrong[0])}: {wrong[0]!r} is no split. Write train, val or test.")


def _named(table: Table, given: str) -> list[Column]:
    names = [given] if table.find(given) else given.split(",")
    return list(dict.fromkeys(table.chosen(name.strip(), "--label") for name in names))


def _guessed(table: Table, columns: list[Column], task: TaskName | None) -> list[Column]:
    def called(names: Collection[str], among: list[Column]) -> list[Column]:
        return [column for column in among if name_key(column.name) in names]

    if task is None or task == "classification":
        named = called(_PLAIN_NAMES, columns)
        options = named or list(filter(could_be_labels, columns))
        # Without options, there are too few rows for values to repeat, or the target is no class.
        named = named or called(OUTCOME_NAMES, options) or called(() if options else LABEL_NAMES, columns)
        named = named or called(() if options or task else {"tags"}, columns)
    else:
        options = list(filter(is_mostly_numbers, columns)) if task == "regression" else columns
        named = called(LABEL_NAMES, options) or called(_NAMES_BY_TASK[task], options)
    flags = list(takewhile(is_flag, reversed(columns)))[::-1] if len(named) != 1 or task == "multi-label" else []
    has_tags = any(tags.is_named_as_tags(column.name) and column not in flags for column in named)
    if task == "multi-label" and len(flags) > 1 and not has_tags:
        logger.info(f"{table.source}: the tags are the last columns of 0 and 1. --label A,B,C chooses others.")
        return flags
    is_at_an_end = task in (None, "classification") and len(options) == 1 and options[0] in (columns[0], columns[-1])
    if len(named) == 1 or (not named and is_at_an_end):
        label, reason = (named[0], "by its name") if named else (options[0], "as the only one that looks like classes")
        logger.info(f"{table.source}: the label is {label.name!r}, chosen {reason}. --label COLUMN chooses another.")
        return [label]
    if not (options := named or options):
        raise InputError(
            f"{table.source}: no column looks like labels, such as a few values that repeat. Name the column to "
            f"predict with --label. The columns are: {listed(column.name for column in table.columns)}."
        )
    together = shlex.quote(",".join(column.name for column in flags))
    raise InputError(
        f"{table.source}: which column holds the labels? Give --label one of: "
        f"{listed((f'{column.name!r} ({len(column.counts)} values)' for column in options[:21]), 20)}; "
        + f"or, for a class or a tag in each column of 0 and 1, --label {together}; " * (len(flags) > 1)
        + "or a column of numbers to predict."
    )


def _truths(table: Table, columns: Sequence[Column]) -> np.ndarray:
    """(rows, columns) of 1, 0, and -1 for a gap."""
    for column in columns:
        if column.counts and not is_flag(column):
            raise InputError(
                f"{table.source}: several labels must each be 0 or 1, but column {column.name!r} holds "
                f"{listed(column.counts, 4)}. Correct it, or give --label one column."
            )
    truths = (
        np.array([TRUTHS.get(value_key(value), -1) for value in each.values], np.int8)[each.codes] for each in columns
    )
    return np.stack(list(truths), 1)
