"""Columns of text to numbers, with the right decimal mark."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, Self

import numpy as np

from fulltilt.data.cells import is_gap, is_gap_among_numbers, is_quantity, listed, parse_number, split_unit, value_key
from fulltilt.data.dates import parts_of, seconds_of
from fulltilt.data.origin import Feature
from fulltilt.data.parallel import in_parallel
from fulltilt.data.table import Column, Table
from fulltilt.data.terms import Array
from fulltilt.data.tokens import tokens_of
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

Mark = Literal[".", ","]

_MARKS: tuple[Mark, ...] = (".", ",")
_SAMPLE_VALUES, _SAMPLE_ROWS = 200, 20_000
_VALUES_IN_CACHE, _FEWEST_ROWS_AT_ONCE = 200_000, 2000


@dataclass(frozen=True)
class NumberReader:
    """Reads the numbers of one table. A column that proves its own decimal mark is read with that."""

    table: Table
    decimal: Mark
    forced: bool = False

    @classmethod
    def of(cls, table: Table, columns: Sequence[Column], usual: Mark | None = None) -> Self:
        if table.dialect.decimal:
            return cls(table, table.dialect.decimal, forced=table.dialect.encoding is not None)
        votes, doubtful, separator = Counter[Mark](), list[tuple[Column, str]](), table.dialect.separator
        for column in columns:
            if column.is_measured:
                votes["."] += _SAMPLE_VALUES
            elif separator == "," and (plain := column.plain_numbers()) is not None:
                votes["."] += int(np.count_nonzero(abs(np.modf(plain[:_SAMPLE_VALUES])[0]) > 0))
            elif is_mostly_numbers(column.head(_SAMPLE_ROWS)):
                proofs, doubts = _evidence(column)
                votes += proofs
                doubtful += [(column, value) for value in doubts[:1]]
            if votes.total() > _SAMPLE_VALUES:
                break
        if votes.total():
            return cls(table, votes.most_common(1)[0][0])
        # Between commas, a comma marks thousands. Between semicolons, either mark may be either.
        for column, value in doubtful:
            if not usual and separator != "," and (separator == ";" or "," in value):
                raise InputError(
                    f"{table.where_is(column, value)}: the mark in {value} could set off decimals or thousands. "
                    "Say which is the decimal mark with --decimal . or --decimal ,"
                )
        return cls(table, usual or ".")

    def parse(self, column: Column, unit: str | None = None) -> tuple[Array, list[str]]:
        return parse_numbers(column, self.decimal, unit or "", forced=self.forced)

    def values(self, features: Sequence[Feature]) -> Array:
        """(rows, slots) in float32. NaN is a gap among numbers, -1 among categories, and 0 among tokens."""
        columns = [slot for each in features for slot in self._slots_of(self.table.chosen(each.name, "--use"), each)]
        values = np.empty((len(self.table), len(columns)), np.float32)
        step = max(_FEWEST_ROWS_AT_ONCE, _VALUES_IN_CACHE // len(columns))

        def fill(start: int) -> int:
            rows = slice(start, start + step)
            with np.errstate(over="ignore"):
                values[rows] = (block := np.array([np.asarray(column[rows]) for column in columns], np.float32)).T
            return int(np.count_nonzero(np.isinf(block)))

        return (
            finite_or_nan(values, self.table.source) if sum(in_parallel(fill, range(0, len(values), step))) else values
        )

    def _slots_of(self, column: Column, feature: Feature) -> list[Any]:
        if feature.tokens:
            texts = ["" if column.is_gap(value) else value for value in column.values]
            return list(tokens_of(texts, feature.buckets, feature.tokens)[column.codes].T)
        if feature.parts:
            return self._date_parts(column, feature)
        numbers = [self._numbers(column, feature)] if feature.is_number else []
        return numbers if feature.categories is None else [*numbers, self._places(column, feature)]

    def _numbers(self, column: Column, feature: Feature) -> Any:
        if column.is_measured and not feature.offset:
            return column.cells
        numbers, strays = self.parse(column, feature.unit)
        if strays:
            raise InputError(
                f"{self.table.where_is(column, strays[0])}: expected a number, but found {strays[0]!r}. Correct or "
                f"empty that cell, or train with the right --decimal or with --ignore {column.name!r}."
            )
        return numbers - feature.offset if feature.offset else numbers

    def _places(self, column: Column, feature: Feature) -> Array:
        place_of = {category: place for place, category in enumerate(feature.categories or ())}
        keys = (value_key(value, keep_case=True) for value in column.values)
        places = np.array([place_of.get(key, place_of.get(key.casefold(), -1)) for key in keys], np.int32)
        unseen = [value for value, at in zip(column.values, places, strict=True) if at < 0 and not is_gap(value)]
        if unseen and not feature.is_number:
            logger.warning(
                f"{self.table.source}, column {column.name!r}: the model lacks these categories, so they count as "
                f"gaps: {listed(unseen)}."
            )
        return places[column.codes]

    def _date_parts(self, column: Column, feature: Feature) -> list[Array]:
        seconds = seconds_of(column, month_first=feature.month_first)
        unread = (column.values[code] for code in np.unique(column.codes[np.isnan(seconds)]).tolist())
        if strays := [value for value in unread if not is_gap_among_numbers(value)]:
            order = "month" if feature.month_first else "day"
            logger.warning(
                f"{self.table.source}, column {column.name!r}: these are no dates with the year or the {order} first, "
                f"so they count as gaps: {listed(strays, 5)}."
            )
        parts = parts_of(seconds)
        parts["days"] -= feature.offset
        return [parts[name] for name in feature.parts]


def parse_numbers(column: Column, decimal: Mark, unit: str = "", *, forced: bool = False) -> tuple[Array, list[str]]:
    """The number in each row, or NaN, and the values that are neither numbers nor gaps."""
    if not forced and (decimal == "," or column.plain_numbers() is None):
        proofs = _evidence(column, _SAMPLE_VALUES // 10)[0]
        decimal = proofs.most_common(1)[0][0] if proofs else decimal
    if (plain := column.plain_numbers(decimal)) is not None:
        return plain, []
    numbers, strays = np.full(len(column.values), np.nan), []
    other_mark = "," if decimal == "." else "."
    for index, value in enumerate(column.values):
        try:  # float() is much quicker, and right unless the number has thousands marks or underscores
            numbers[index] = float(value.replace(other_mark, "!").replace("_", "!").replace(",", "."))
        except ValueError:
            digits, found = split_unit(value)
            if (number := parse_number(digits, decimal) if found in ("", unit) else None) is not None:
                numbers[index] = number
            elif not is_gap_among_numbers(value):
                strays.append(value)
    return numbers[column.codes], strays


def is_mostly_numbers(column: Column) -> bool:
    if column.is_measured:
        return True
    if (plain := column.plain_numbers()) is not None:
        return not (math.isnan(plain[0]) and np.isnan(plain).all())
    values = [value for value in _some_values(column) if not is_gap_among_numbers(value)]
    return bool(values) and sum(map(is_quantity, values)) >= len(values) / 2


def unit_of(column: Column) -> str:
    """The unit that most of the column's numbers are written with."""
    values = _some_values(column) if column.plain_numbers() is None else ()
    units = Counter(split_unit(value)[1] for value in values if is_quantity(value))
    return units.most_common(1)[0][0] if units else ""


def finite_or_nan(numbers: Array, source: str) -> Array:
    """As float32, in which an infinite value is a gap."""
    with np.errstate(over="ignore"):
        values = numbers.astype(np.float32, copy=False)
    if (infinite := np.isinf(values)).any():
        logger.warning(f"{source}: {infinite.sum():,} values are infinite or over 3.4e38. They count as gaps.")
        return np.where(infinite, np.float32("nan"), values)
    return values


def _some_values(column: Column) -> Iterable[str]:
    values = column.head(_SAMPLE_ROWS).values
    values = values if len(values) > _SAMPLE_VALUES else column.values
    return values[:: max(1, len(values) // (_SAMPLE_VALUES // 10))]


def _evidence(column: Column, enough: int = _SAMPLE_VALUES) -> tuple[Counter[Mark], list[str]]:
    """How many values can be read with only one decimal mark, and those that each mark reads differently."""
    proofs, doubts = Counter[Mark](), []
    marked = (value for value in column.head(_SAMPLE_ROWS).values if "." in value or "," in value)
    for value in islice(marked, 100 * enough):
        marks = [mark for mark in _MARKS if parse_number(split_unit(value)[0], mark) is not None]
        doubts += [value] * (len(marks) == 2)
        proofs.update(marks if len(marks) == 1 else ())
        if proofs.total() == enough:
            break
    return proofs, doubts
