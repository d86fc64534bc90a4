"""A CSV file or a sheet as named columns of text."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from fulltilt.data.archives import shown
from fulltilt.data.cells import distinct_cells, is_gap, listed, name_key, value_key
from fulltilt.data.labels.classes import spell_labels
from fulltilt.data.samples import Array, Hints
from fulltilt.data.tabular.arff import read_arff
from fulltilt.data.tabular.delimited import SEPARATOR_NAMES, read_delimited
from fulltilt.data.tabular.grid import MEASURED, Dialect, Grid
from fulltilt.data.tabular.layout import Known, find_layout
from fulltilt.data.tabular.parquet import read_parquet
from fulltilt.data.tabular.workbook import WORKBOOK_SUFFIXES, read_workbook
from fulltilt.errors import InputError

MAX_COLUMNS = 100_001

_READERS = dict.fromkeys(WORKBOOK_SUFFIXES, read_workbook) | {".arff": read_arff, ".parquet": read_parquet}


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    values: list[str]  # each distinct text once
    codes: Array  # for each row, into `values`
    numbers: Array | None = None  # a large file's measurements. Where one is not NaN, the value only stands for it

    @classmethod
    def of(cls, name: str, cells: Sequence[str]) -> Self:
        return cls(name, *distinct_cells(cells))

    @cached_property
    def counts(self) -> dict[str, int]:
        """How often each value occurs, gaps aside."""
        numbers = np.bincount(self.codes, minlength=len(self.values)).tolist()
        return {value: number for value, number in zip(self.values, numbers, strict=True) if not is_gap(value)}

    def as_text(self) -> "Column":
        """With each measurement written out, for one that serves as a label, a category or a group."""
        if self.numbers is None:
            return self
        texts = np.where(np.isnan(self.numbers), np.array(self.values)[self.codes], self.numbers.astype(str))
        values, codes = np.unique(texts, return_inverse=True)
        return Column(self.name, values.tolist(), codes)

    def cells(self) -> list[str]:
        column = self.as_text()
        return [column.values[code] for code in column.codes.tolist()]

    def key_counts(self) -> Counter[str]:
        """As `counts`, with all the spellings of a value together."""
        counts: Counter[str] = Counter()
        for value, number in self.counts.items():
            counts[value_key(value)] += number
        return counts

    def labels(self, source: str, known: Sequence[str] = ()) -> Array:
        column = self.as_text()
        return spell_labels(column.values, source, known, column.codes)

    def gaps(self) -> Array:
        return np.array([is_gap(value) for value in self.values])[self.codes]


@dataclass(frozen=True)
class Table:
    body: Grid
    header: list[str] | None

    @property
    def path(self) -> Path:
        return self.body.path

    def __len__(self) -> int:
        return len(self.body)

    @cached_property
    def every_column(self) -> list[Column]:
        """Names are unique: a column with none is called by its number."""
        seen: Counter[str] = Counter()
        columns = []
        for place, title in enumerate(self.header or [""] * self.body.codes.shape[1]):
            name = title or numbered(place)
            seen[name] += 1
            name = name if seen[name] == 1 else f"{name} ({seen[name]})"
            columns.append(self._column(name, place))
        return columns

    @cached_property
    def _zeros(self) -> Array:
        return np.broadcast_to(0, len(self))

    def _column(self, name: str, place: int) -> Column:
        body = self.body
        codes, numbers = body.codes[:, place], body.numbers[:, body.measured[place]] if place in body.measured else None
        if numbers is not None and not (is_text := np.isnan(numbers)).any():
            return Column(name, [body.texts[MEASURED]], self._zeros, numbers)
        encoded = pa.array(codes if numbers is None else np.where(is_text, codes, MEASURED)).dictionary_encode()
        return Column(
            name, [body.texts[code] for code in encoded.dictionary.to_pylist()], np.asarray(encoded.indices), numbers
        )

    @cached_property
    def columns(self) -> list[Column]:
        """Up to the last that has a name or a value."""
        used = self.body.codes.any(axis=0) | np.array([bool(name) for name in self.header or [""]])
        return self.every_column[: int(np.flatnonzero(used)[-1]) + 1]

    @cached_property
    def _by_name(self) -> tuple[dict[str, Column], dict[str, Column]]:
        keys = Counter(name_key(column.name) for column in self.columns)
        loose = {name_key(column.name): column for column in self.columns if keys[name_key(column.name)] == 1}
        return {column.name: column for column in self.columns}, loose

    def find(self, name: str) -> Column | None:
        exact, loose = self._by_name
        return exact.get(name) or loose.get(name_key(name))

    def chosen(self, name: str, flag: str) -> Column:
        """The column that a flag gives by name or by number: 1 is the first, and -1 the last."""
        if column := self.find(name):
            return column
        if name.removeprefix("-").isdecimal() and 0 < abs(number := int(name)) <= len(self.columns):
            return self.columns[number - (number > 0)]
        raise InputError(
            f"{self.path} has no column {name!r}. Give {flag} a number from 1 to {len(self.columns)}, "
            f"or one of: {listed((column.name for column in self.columns), 40)}."
        )

    def select(self, rows: Array) -> Self:
        return self if rows.all() else replace(self, body=self.body.select(rows))

    def where(self, column: Column, value: str) -> str:
        """The place of a value's first occurrence, for a message."""
        row = int((column.codes == column.values.index(value)).argmax())
        return f"{self.path}, line {self.body.lines[row]}, column {column.name!r}"

    def check_widths(self) -> None:
        """A row with too few or too many cells has its values under the wrong columns."""
        if self.body.dialect.sheet is not None:
            return
        widths, codes = self.body.widths, self.body.codes
        usual = int(np.bincount(widths).argmax())
        # Separators at the end of a row do no harm.
        needed = int(np.flatnonzero(codes.any(axis=0, where=(widths == usual)[:, np.newaxis]))[-1]) + 1
        if self.header:
            named = max((place + 1 for place, name in enumerate(self.header) if name), default=0)
            needed = usual = named if needed > named + 1 else max(named, needed)
        wrong = (widths < needed) | codes[:, usual:].any(axis=1)
        if wrong.any():
            row = int(wrong.argmax())
            raise InputError(
                f"{self.path}, line {self.body.lines[row]} has {widths[row]} cells where {usual} are expected "
                f"(read as {describe_dialect(self.dialect)}). Mend the row, and quote cells that hold the separator; "
                "or train with the right --separator, or with --kind signal for series of unequal length."
            )

    @property
    def dialect(self) -> Dialect:
        return replace(self.body.dialect, header=self.header is not None)


def numbered(place: int) -> str:
    return f"column {place + 1}"


def given_dialect(hints: Hints) -> Dialect:
    decimal = {"comma": ",", "point": ".", "dot": "."}.get(hints.decimal or "", hints.decimal)
    if decimal not in (None, ".", ","):
        raise InputError(f"--decimal takes a point or a comma, not {decimal!r}.")
    return Dialect(hints.separator, decimal, hints.header, hints.encoding, hints.sheet)


def read_grid(path: Path, given: Dialect, usual: Dialect) -> Grid:
    read = _READERS.get(Path(path.name.lower().removesuffix(".gz")).suffix, read_delimited)
    grid = replace(read(path, given, usual), path=Path(shown(path)))
    if grid.codes.shape[1] > MAX_COLUMNS:
        raise InputError(f"{path} has more than the limit of {MAX_COLUMNS:,} columns. Give one sample to a row.")
    return grid


def table_in(grid: Grid, header: bool | None, known: Known | None = None) -> Table:
    if grid.dialect.header:  # the format itself says what is a name and what a row
        if len(grid) < 2:
            raise InputError(f"{grid.path} has no rows of data. Export or copy it again.")
        return Table(grid.select(slice(1, None)), grid.row(0))
    layout = find_layout(grid, header, known)
    return Table(layout.body, layout.names)


def describe_dialect(dialect: Dialect) -> str:
    if dialect.sheet is not None:
        parts = [f"sheet {dialect.sheet!r}"]
    elif dialect.encoding is None:
        return "Parquet"
    else:
        separator = SEPARATOR_NAMES.get(dialect.separator or "", repr(dialect.separator))
        parts = [f"{dialect.encoding} text", f"{separator}-separated"]
    if dialect.decimal:
        parts.append(f"decimal {'comma' if dialect.decimal == ',' else 'point'}")
    return ", ".join([*parts, "with a header" if dialect.header else "no header"])
