"""Whether a table's rows are in the order of time, and when each was."""

import logging
import re
from collections.abc import Iterable

import numpy as np

from fulltilt.data.cells import is_date, listed, name_key, words_of
from fulltilt.data.dates import CLOCK, MONTHS, fields_of, iso_seconds, may_swap_day_and_month
from fulltilt.data.hints import Hints
from fulltilt.data.numbers import is_mostly_numbers, parse_numbers
from fulltilt.data.table import Column, Table
from fulltilt.data.terms import Array

logger = logging.getLogger(__name__)

TIME_WORDS = {"time", "timestamp", "date", "datetime", "elapsed"}
TIME_NAMES = {"t", "ts", "sec", "secs", "seconds", "ms", "millis", "frame", "sample", "step", "tick", "index"}
_COUNT_NAMES = {"t", "ts", "step", "period", "created", "createdat", "updatedat"}
_PARTS = ("date", "year", "quarter", "month", "week", "day", "hour", "time", "minute")  # from coarse to fine
_FEWEST_MOMENTS, _FEWEST_CHANGES = 5, 10
_MOST_RESTARTS = 0.25  # of the changes, as where each shop's years follow another's. In no order, half are


def times_of(table: Table, columns: Iterable[Column], hints: Hints) -> Array | None:
    """From the columns of times that best rise or fall, alone or together. With --split time, in any order."""
    if hints.split in ("random", "file-order"):
        return np.arange(len(table)) if hints.split == "file-order" else None
    found: dict[tuple[Column, ...], Array] = {
        (column,): times for column in columns if (times := _moments(column, table)) is not None
    }
    parts = {_part_of(column): column for (column,) in reversed(found)}
    if len(together := tuple(parts[part] for part in _PARTS if part in parts)) > 1:
        found = {together: _ranks(np.stack([found[column,] for column in together], 1))} | found
    if not found:
        return None
    disorder, chosen = min(((_disorder(times), key) for key, times in found.items()), key=lambda each: each[0])
    if hints.split == "time" and disorder >= _MOST_RESTARTS:
        chosen = next(iter(found))
    elif disorder >= _MOST_RESTARTS:
        return None
    logger.info(f"{table.source}: the order in time is that of {listed(repr(column.name) for column in chosen)}.")
    if 0 < disorder < _MOST_RESTARTS and {_part_of(column) for column in chosen} <= set(_PARTS[2:]):
        return np.arange(len(table))  # hours and months come round again
    return np.nan_to_num(found[chosen], nan=-np.inf)


def _part_of(column: Column) -> str | None:
    """Which part of a moment it holds. A date may be the whole, whatever its name."""
    first = next(iter(column.head(100).counts), "").lower()
    if CLOCK.fullmatch(first):
        return "time"
    if is_date(first) or "date" in words_of(column.name) or re.search(r"\d{4}\D|\D\d{4}", first):
        return "date"
    return name if (name := name_key(column.name)) in _PARTS and name != "time" else None


def _disorder(times: Array) -> float:
    """The share of the changes that go against the usual direction. 1 if there are too few to tell."""
    steps = np.diff(times := times[np.isfinite(times)])
    against, along = sorted((np.count_nonzero(steps > 0), np.count_nonzero(steps < 0)))
    are_few = len(np.unique(times)) < _FEWEST_MOMENTS or (against and along < _FEWEST_CHANGES)
    return 1.0 if are_few else float(against / (against + along))


def _moments(column: Column, table: Table) -> Array | None:
    """A number that rises with time for each row, and NaN for a gap. None for a column of something else."""
    is_named = not TIME_WORDS.isdisjoint(words_of(column.name)) or name_key(column.name) in {*_PARTS, *_COUNT_NAMES}
    if is_mostly_numbers(column) and not (is_named and parse_numbers(column.head(100), ".")[1]):
        return parse_numbers(column, table.dialect.decimal or ".")[0] if is_named else None
    some = [value.lower() for value in column.head(100).counts]
    if sum(is_date(each) or (is_named and any(fields_of(each))) for each in some) <= 0.8 * len(some):
        return None
    if (seconds := iso_seconds(column)) is not None:
        return seconds
    fields = np.array([fields_of(value.lower()) for value in column.values])
    # 03/04/2020 may have the day or the month first. The reading that gives months, and the better order, counts.
    orders = [fields, fields[:, [0, 2, 1, 3]]] if may_swap_day_and_month(some[0]) else [fields]
    orders = [each for each in orders if each[:, 1].max() <= len(MONTHS)] or orders
    return min((np.where(column.gaps(), np.nan, _ranks(each)[column.codes]) for each in orders), key=_disorder)


def _ranks(rows: Array) -> Array:
    """By the first column, then by the second, and so on."""
    order, ranks = np.lexsort(rows.T[::-1]), np.empty(len(rows))
    ranks[order] = np.cumsum(np.diff(rows[order], axis=0, prepend=0).any(axis=1))
    return np.where(np.isnan(rows).any(axis=1), np.nan, ranks)
