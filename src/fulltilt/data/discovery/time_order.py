"""Whether a table's rows are in the order of time, and when each was."""

import logging
import re
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import pyarrow as pa

from fulltilt.data.cells import is_date, name_key, words_of
from fulltilt.data.hints import Hints
from fulltilt.data.numbers import is_mostly_numbers, parse_numbers
from fulltilt.data.table import Column, Table
from fulltilt.data.terms import Array

logger = logging.getLogger(__name__)

TIME_WORDS = {"time", "timestamp", "date", "datetime", "elapsed"}
TIME_NAMES = {"t", "ts", "sec", "secs", "seconds", "ms", "millis", "frame", "sample", "step", "tick", "index"}
_CALENDAR_NAMES = {"year", "month", "week", "day", "hour", "period", "t", "ts", "step"}
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_YEAR_MONTH = re.compile(r"\d{4}[-/ ]?(?:[qwm]\d\d?|\d\d)", re.IGNORECASE)
_FEWEST_MOMENTS = 10
_MOST_RESTARTS = 0.1  # of the changes, as where each shop's days follow another's


def times_of(table: Table, columns: Iterable[Column], hints: Hints) -> Array | None:
    """From the first column of times that only rise or only fall. With --split time, they may be in any order."""
    if hints.split in ("random", "file-order"):
        return np.arange(len(table)) if hints.split == "file-order" else None
    found = [(column, times) for column in columns if (times := _moments(column, table)) is not None]
    for column, times in sorted(found, key=lambda each: _disorder(each[1]))[:1]:
        if hints.split == "time" or _disorder(times) < _MOST_RESTARTS:
            logger.info(f"{table.source}: the column {column.name!r} gives the order of the rows in time.")
            return np.nan_to_num(times, nan=-np.inf)
    return None


def _disorder(times: Array) -> float:
    """The share of the changes that go against the usual direction."""
    steps = np.diff(times := times[np.isfinite(times)])
    rises, falls = np.count_nonzero(steps > 0), np.count_nonzero(steps < 0)
    return min(rises, falls) / (rises + falls) if len(np.unique(times)) >= _FEWEST_MOMENTS else 1.0


def _moments(column: Column, table: Table) -> Array | None:
    """A number that rises with time for each row, and NaN for a gap. None for a column of something else."""
    is_named = not TIME_WORDS.isdisjoint(words_of(column.name)) or name_key(column.name) in _CALENDAR_NAMES
    if is_mostly_numbers(column):
        return parse_numbers(column, table.dialect.decimal or ".")[0] if is_named else None
    some = list(column.head(100).counts)
    if sum(is_date(value) or bool(is_named and _YEAR_MONTH.fullmatch(value)) for value in some) <= 0.8 * len(some):
        return None
    with suppress(pa.ArrowInvalid):  # ISO's form, which is quick to read
        return np.asarray(column.cells.cast(pa.timestamp("us"), safe=False).cast(pa.int64()), np.float64)
    fields = [_fields(value) for value in column.values]
    orders = [(0, 1, 2)] if re.match(r"\d{4}|\d\d?:", some[0]) else [(2, 1, 0), (2, 0, 1)]  # the day or the month first
    readings: list[tuple[bool, float, int, Array]] = []
    for order in orders:
        keys = np.array([[each[place] for place in order] + each[3:] for each in fields], float)
        ranks = np.unique(keys, axis=0, return_inverse=True)[1].ravel()
        times = np.where(column.gaps(), np.nan, ranks[column.codes])
        readings.append((keys[:, 1].max() > len(_MONTHS), _disorder(times), len(readings), times))
    return min(readings)[-1]


def _fields(text: str) -> list[int]:
    """The six numbers of a date and a time, as they are written. A month's name counts as the second."""
    numbers = [int(digits) for digits in re.findall(r"\d{1,9}", text)]
    if (word := re.search(r"[a-z]{3}", text := text.lower())) and word[0] in _MONTHS:
        numbers.insert(1, _MONTHS.index(word[0]) + 1)
    numbers = (numbers + [0] * 6)[:6]
    if half := re.search(r"[ap]m$", text):
        hour = 0 if re.match(r"\d\d?:", text) else 3
        numbers[hour] = numbers[hour] % 12 + 12 * (half[0] == "pm")
    return numbers
