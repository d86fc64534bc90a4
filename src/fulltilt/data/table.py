"""The cells of a text file, a sheet or a data frame, as named columns."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import repeat
from typing import Annotated, Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Meta

from fulltilt.data.cells import is_gap, listed, name_key, value_key
from fulltilt.data.parallel import in_parallel
from fulltilt.data.terms import Array
from fulltilt.errors import InputError

MAX_CELLS, MAX_COLUMNS = 500_000_000, 100_001
# In order of preference: a comma may be a decimal mark, and a space may be anything.
SEPARATOR_NAMES = {"\t": "tab", ";": "semicolon", "|": "bar", ",": "comma", " ": "space"}
_BLOCK_CELLS, _CELLS_AT_ONCE = 50_000, 200_000
_FLOAT, _TEXT = pa.float64(), pa.string()
_TO_FLOATS = pc.CastOptions.unsafe(_FLOAT)
_OUTER_COLUMNS, _LONG_ROWS = 250, 50_000
_LARGE = 1000  # as a date is, or a number whose spread float32 may lose
USUAL_GAPS = ["", "NA", "N/A", "?", "null", "NULL"]

Declared = Literal["text", "categories", "channel"]  # in these, only an empty cell is a gap


@dataclass(frozen=True)
class Dialect:
    """How a file is written. None: not known, or not applicable."""

    separator: Annotated[str, Meta(min_length=1, max_length=1)] | None = None
    decimal: Literal[".", ","] | None = None
    header: bool | None = None
    encoding: str | None = None
    sheet: str | None = None

    def describe(self) -> str:
        if self.sheet is None and self.encoding is None:
            return "with declared types"
        separator = SEPARATOR_NAMES.get(self.separator or "", repr(self.separator))
        parts = [f"sheet {self.sheet!r}"] if self.sheet else [f"{self.encoding} text", f"{separator}-separated"]
        parts += [f"decimal {'comma' if self.decimal == ',' else 'point'}"] * bool(self.decimal)
        return ", ".join([*parts, "with a header" if self.header else "no header"])


@dataclass(eq=False)
class Column:
    name: str
    cells: Any  # Arrow's: text, or a type that the file declares
    declared: Declared | None = None
    numbers: dict[str, Array | None] = field(default_factory=dict)  # what `plain_numbers` has found, by the mark

    @classmethod
    def of(cls, name: str, texts: Sequence[str], declared: Declared | None = None) -> Self:
        return cls(name, pa.chunked_array([texts], pa.string()), declared)

    def __len__(self) -> int:
        return len(self.cells)

    @cached_property
    def is_text(self) -> bool:
        return bool(self.cells.type == _TEXT)

    @cached_property
    def is_measured(self) -> bool:
        """Whether it is a long one of floats that starts with two fractions. Those need not be copied to be judged."""
        if self.cells.type != _FLOAT or len(self) < _LONG_ROWS:
            return False
        first, second = self.cells[:2].to_numpy().tolist()
        return bool(first % 1 > 0 and abs(first - second) > 0 and abs(first) < _LARGE)

    @property
    def values(self) -> list[str]:
        """Each distinct text once, in the order in which they first occur."""
        return self._encoded[0]

    @property
    def codes(self) -> Array:
        """For each row, into `values`."""
        return self._encoded[1]

    @cached_property
    def _encoded(self) -> tuple[list[str], Array]:
        encoded = self.cells.dictionary_encode(null_encoding="encode").combine_chunks()
        texts = Column(self.name, encoded.dictionary).text.dictionary_encode()
        return texts.dictionary.to_pylist(), np.asarray(texts.indices)[encoded.indices]

    @cached_property
    def text(self) -> Any:
        """The cells as Arrow's text, without padding."""
        return pc.ascii_trim(self.cells if self.is_text else self.cells.cast(pa.string()).fill_null(""), " \t\r")

    def texts(self) -> list[str]:
        return list(map(self.values.__getitem__, self.codes.tolist()))

    def head(self, rows: int) -> "Column":
        """To judge a long column without writing out all of its values."""
        return self if len(self) <= rows else Column(self.name, self.cells[:rows], self.declared)

    def is_gap(self, value: str) -> bool:
        return not value if self.declared else is_gap(value)

    def gaps(self) -> Array:
        return np.array(list(map(self.is_gap, self.values)), bool)[self.codes]

    def filled(self) -> Array:
        return np.asarray(pc.binary_length(self.text) if self.is_text else self.cells.is_valid()) > 0

    @cached_property
    def counts(self) -> dict[str, int]:
        """How often each value occurs, gaps aside."""
        numbers = np.bincount(self.codes, minlength=len(self.values)).tolist()
        return {value: number for value, number in zip(self.values, numbers, strict=True) if not self.is_gap(value)}

    def key_counts(self) -> Counter[str]:
        """As `counts`, with all the spellings of a value together."""
        counts: Counter[str] = Counter()
        for value, number in self.counts.items():
            counts[value_key(value)] += number
        return counts

    def plain_numbers(self, decimal: str = ".") -> Array | None:
        """As float64 with NaN for a gap, if every cell is a number as programs write them. This is the quick way."""
        if decimal not in self.numbers:
            cells = self.cells
            if len(cells) > _BLOCK_CELLS and self.head(1000).plain_numbers(decimal) is None:
                return self.numbers.setdefault(decimal, None)
            if decimal == "," and self.is_text:
                cells = pc.replace_substring(pc.replace_substring(cells, ".", "_"), ",", ".")
            if (numbers := _as_numbers(cells)) is None and self.is_text:
                cells = pc.ascii_trim_whitespace(cells)
                numbers = _as_numbers(pc.if_else(pc.is_in(cells, pa.array(USUAL_GAPS)), None, cells))
            self.numbers[decimal] = numbers
        return self.numbers[decimal]


@dataclass(frozen=True)
class Table:
    source: str  # as messages name it
    dialect: Dialect
    cells: Any  # an Arrow table, whose own column names mean nothing
    lines: Array  # the line of the file on which each row starts
    widths: Array  # the number of cells that each row was written with
    header: list[str] | None = None  # with "" for a column that it does not name
    declared: Mapping[int, Declared] = field(default_factory=dict)  # by a column's place
    shards: Array | None = None  # the file of each row, if there are several
    written: dict[int, list[str]] = field(default_factory=dict)  # the rows that have been looked at, by their line

    @classmethod
    def of_columns(cls, source: str, columns: Sequence[Column], first_line: int = 1) -> Self:
        """For a format that declares its names and types. Its lines are row numbers."""
        rows = len(columns[0]) if columns else 0
        check_size(source, rows, len(columns))
        declared = {place: column.declared for place, column in enumerate(columns) if column.declared}
        cells, header = unnamed([column.cells for column in columns]), [column.name for column in columns]
        lines, widths = np.arange(rows) + first_line, np.full(rows, len(columns))
        return cls(source, Dialect(",", ".", header=True), cells, lines, widths, header, declared)

    @classmethod
    def of_rows(cls, source: str, dialect: Dialect, rows: Iterable[tuple[int, Sequence[str]]]) -> Self:
        """From each row's line and cells. Short rows are filled up with empty cells."""
        lines, widths, blocks, block, width = [], [], [], list[str](), 1
        for line, row in rows:
            lines.append(line)
            widths.append(len(row))
            block += row
            check_size(source, len(lines), width := max(width, len(row)))
            if len(block) >= _BLOCK_CELLS:
                blocks.append(pa.array(block, pa.large_string()))
                block = []
        cells, sizes = pa.concat_arrays([*blocks, pa.array([*block, ""], pa.large_string())]), np.array(widths, int)
        starts = np.cumsum(sizes) - sizes
        columns = (cells.take(np.where(place < sizes, starts + place, len(cells) - 1)) for place in range(width))
        return cls(source, dialect, unnamed([each.cast(pa.string()) for each in columns]), np.array(lines, int), sizes)

    def __len__(self) -> int:
        return len(self.lines)

    def select(self, mask: Array) -> Self:
        if (count := np.count_nonzero(mask)) == len(self):
            return self
        rows: slice | Array = slice(first := int(mask.argmax()), first + count)  # a stretch needs no copy
        cells, rows = (self.cells[rows], rows) if mask[rows].all() else (self.cells.filter(pa.array(mask)), mask)
        shards = None if self.shards is None else self.shards[rows]
        return replace(self, cells=cells, lines=self.lines[rows], widths=self.widths[rows], shards=shards)

    def rows(self, which: Sequence[int]) -> dict[int, list[str]]:
        """The cells of a few rows, as text."""
        if new := sorted({row for row in which if self.lines[row] not in self.written}):
            are_few = len(new) < 100  # for which taking would first join each column's chunks
            cells = pa.concat_tables(self.cells.slice(row, 1) for row in new) if are_few else self.cells.take(new)
            columns = cells.combine_chunks().to_batches()[0].columns
            texts = pa.chunked_array(
                [each if each.type == _TEXT else each.cast(_TEXT).fill_null("") for each in columns]
            )
            every = list(map(str.strip, texts.to_pylist()))
            self.written.update({int(self.lines[row]): every[place :: len(new)] for place, row in enumerate(new)})
        return {row: self.written[self.lines[row]] for row in which}

    @cached_property
    def every_column(self) -> list[Column]:
        """Names are unique: a column with none is called by its number."""
        seen: Counter[str] = Counter()
        columns = []
        for place, (cells, title) in enumerate(zip(self.cells.columns, self.header or repeat(""), strict=False)):
            seen[name := title or numbered(place)] += 1
            columns.append(
                Column(name if seen[name] == 1 else f"{name} ({seen[name]})", cells, self.declared.get(place))
            )
        return columns

    @cached_property
    def columns(self) -> list[Column]:
        """Up to the last that has a name or a value."""
        columns = list(self.every_column)
        while (
            len(columns) > 1 and not (self.header and self.header[len(columns) - 1]) and not columns[-1].filled().any()
        ):
            columns.pop()
        return columns

    @property
    def outer_columns(self) -> list[Column]:
        """In a wide table, only those near its ends can be anything but readings."""
        columns = self.columns
        return columns if len(columns) <= 2 * _OUTER_COLUMNS else columns[:_OUTER_COLUMNS] + columns[-_OUTER_COLUMNS:]

    @cached_property
    def _by_name(self) -> tuple[dict[str, Column], dict[str, Column]]:
        keys = [name_key(column.name) for column in self.columns]
        counts = Counter(keys)
        loose = {key: column for key, column in zip(keys, self.columns, strict=True) if counts[key] == 1}
        return {column.name: column for column in self.columns}, loose

    def find(self, name: str) -> Column | None:
        exact, loose = self._by_name
        return exact[name] if name in exact else loose.get(name_key(name))

    def chosen(self, name: str, flag: str) -> Column:
        """The column that a flag gives by name or by number: 1 is the first, and -1 the last."""
        if column := self.find(name):
            return column
        if name.removeprefix("-").isdecimal() and 0 < abs(number := int(name)) <= len(self.columns):
            return self.columns[number - (number > 0)]
        raise InputError(
            f"{self.source} has no column {name!r}. Give {flag} a number from 1 to {len(self.columns)}, "
            f"or one of: {listed((column.name for column in self.columns), 40)}."
        )

    def parse_numbers(self) -> None:
        """On every core, before the columns are judged one by one."""

        def parse(columns: list[Column]) -> None:
            are_alike = len({column.cells.type for column in columns}) == 1 < len(columns)  # one call is quicker
            chunks = [chunk for column in columns for chunk in column.cells.chunks]
            numbers = _as_numbers(pa.chunked_array(chunks)) if are_alike else None
            for place, column in enumerate(columns):
                if numbers is not None:
                    column.numbers["."] = numbers[place * len(self) :][: len(self)]
                column.plain_numbers()

        step = max(1, _CELLS_AT_ONCE // len(self))
        columns = [column for column in self.columns if not column.is_measured]
        list(in_parallel(parse, (columns[start : start + step] for start in range(0, len(columns), step))))

    def where(self, row: int) -> str:
        return f"{self.source if self.shards is None else self.shards[row]}, line {self.lines[row]}"

    def where_is(self, column: Column, value: str) -> str:
        return f"{self.where(int((column.codes == column.values.index(value)).argmax()))}, column {column.name!r}"

    def check_widths(self) -> None:
        """A row with too few or too many cells has its values under the wrong columns."""
        if self.dialect.sheet is not None:
            return
        usual = needed = int(np.bincount(self.widths).argmax())
        while needed > 1 and not self.every_column[needed - 1].filled()[self.widths == usual].any():
            needed -= 1  # separators at the end of a row do no harm
        if self.header:
            named = max((place + 1 for place, name in enumerate(self.header) if name), default=0)
            needed = usual = named if needed > named + 1 else max(named, needed)
        wrong = self.widths < needed
        for place in range(usual, self.cells.num_columns):
            wrong |= self.every_column[place].filled()
        if wrong.any():
            raise InputError(
                f"{self.where(row := int(wrong.argmax()))} has {self.widths[row]} cells where {usual} are expected "
                f"(read as {self.dialect.describe()}). Mend the row, and quote cells that hold the separator; "
                "or train with the right --separator or --header, or with --kind signal for series of unequal length."
            )


def numbered(place: int) -> str:
    return f"column {place + 1}"


def unnamed(columns: Sequence[Any]) -> Any:
    return pa.table(list(columns), names=list(map(str, range(len(columns)))))


def check_size(source: object, rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{source} has more than the limit of {MAX_COLUMNS:,} columns. Give one sample to a row.")
    if rows * columns > MAX_CELLS:
        raise InputError(f"{source} has more than the limit of {MAX_CELLS:,} cells. Use a part of it.")


def _as_numbers(cells: Any) -> Array | None:
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        floats = cells if cells.type == _FLOAT else pc.call_function("cast", [cells], _TO_FLOATS)
        return np.asarray(floats.to_numpy())
    return None
