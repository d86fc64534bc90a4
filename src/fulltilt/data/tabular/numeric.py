"""Columns of text to numbers, with the right decimal mark."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

import numpy as np

from fulltilt.data.cells import is_gap_among_numbers, is_quantity, parse_number, split_unit
from fulltilt.data.float32 import finite_or_nan
from fulltilt.data.samples import Array
from fulltilt.data.tabular.table import Column, Table
from fulltilt.errors import InputError

_SAMPLE_VALUES = 200


@dataclass(frozen=True)
class NumberReader:
    """Reads the numbers of one table. A column that proves its own decimal mark is read with that."""

    table: Table
    decimal: str
    forced: bool = False

    @classmethod
    def of(cls, table: Table, columns: Iterable[Column], given: str | None, usual: str | None = None) -> "NumberReader":
        if given:
            return cls(table, given, forced=True)
        votes: Counter[str] = Counter()
        doubtful: list[tuple[Column, str]] = []
        for column in columns:
            if is_mostly_numbers(column):
                proofs, doubts = _evidence(column)
                votes += proofs
                doubtful += [(column, value) for value in doubts[:1]]
            if votes.total() > _SAMPLE_VALUES:
                break
        if votes:
            return cls(table, votes.most_common(1)[0][0])
        separator = table.dialect.separator
        # Between commas, a comma marks thousands. Between semicolons, either mark may be either.
        for column, value in doubtful:
            if not usual and separator != "," and (separator == ";" or "," in value):
                raise InputError(
                    f"{table.where(column, value)}: the mark in {value} could set off decimals or thousands. "
                    "Say which is the decimal mark with --decimal . or --decimal ,"
                )
        return cls(table, usual or ".")

    def parse(self, column: Column, unit: str = "") -> tuple[Array, list[str]]:
        return parse_numbers(column, self.decimal, unit, forced=self.forced)

    def read(self, column: Column, unit: str = "") -> Array:
        """The column as float32, with NaN for gaps."""
        numbers, strays = self.parse(column, unit)
        if strays:
            raise InputError(
                f"{self.table.where(column, strays[0])}: expected a number, but found {strays[0]!r}. Correct or empty "
                f"that cell, or train with the right --decimal or with --ignore {column.name!r}."
            )
        return finite_or_nan(numbers, f"{self.table.path}, column {column.name!r}")


def parse_numbers(column: Column, decimal: str, unit: str = "", *, forced: bool = False) -> tuple[Array, list[str]]:
    """The number in each row, or NaN, and the values that are neither numbers nor gaps."""
    if column.numbers is not None and len(column.values) == 1 and not np.isnan(column.numbers[0]):
        return column.numbers, []
    proofs = Counter[str]() if forced else _evidence(column, _SAMPLE_VALUES // 10)[0]
    decimal = proofs.most_common(1)[0][0] if proofs else decimal
    numbers, strays = np.full(len(column.values), np.nan), []
    # float() is much quicker, and right unless the column has thousands marks, underscores or both marks.
    joined = "".join(column.values)
    quick = "_" not in joined and ("," if decimal == "." else ".") not in joined
    for index, value in enumerate(column.values):
        if quick:
            try:
                numbers[index] = float(value.replace(",", "."))
                continue
            except ValueError:
                pass
        if not is_gap_among_numbers(value):
            digits, found = split_unit(value)
            number = parse_number(digits, decimal) if found in ("", unit) else None
            if number is None:
                strays.append(value)
            else:
                numbers[index] = number
    parsed = numbers[column.codes]
    return parsed if column.numbers is None else np.where(np.isnan(column.numbers), parsed, column.numbers), strays


def is_mostly_numbers(column: Column) -> bool:
    if column.numbers is not None:
        return True
    step = max(1, len(column.values) // (_SAMPLE_VALUES // 10))
    values = [value for value in column.values[::step] if not is_gap_among_numbers(value)]
    return bool(values) and sum(map(is_quantity, values)) >= len(values) / 2


def unit_of(column: Column) -> str:
    """The unit that most of the column's numbers are written with."""
    step = max(1, len(column.values) // (_SAMPLE_VALUES // 10))
    units = Counter(split_unit(value)[1] for value in column.values[::step] if is_quantity(value))
    return units.most_common(1)[0][0] if units else ""


def _evidence(column: Column, enough: int = _SAMPLE_VALUES) -> tuple[Counter[str], list[str]]:
    """How many values can be read with only one decimal mark, and those that each mark reads differently."""
    proofs: Counter[str] = Counter()
    doubts = []
    marked = (value for value in column.values if "." in value or "," in value)
    for value in islice(marked, 100 * enough):
        digits = split_unit(value)[0]
        marks = [mark for mark in ".," if parse_number(digits, mark) is not None]
        if len(marks) == 2:
            doubts.append(value)
        elif marks:
            proofs[marks[0]] += 1
            if proofs.total() == enough:
                break
    return proofs, doubts
