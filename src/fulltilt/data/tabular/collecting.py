"""Collects rows of cells into a grid, a block at a time, with pyarrow doing the work on each cell."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from fulltilt.data.samples import Array
from fulltilt.data.tabular.grid import MEASURED, Dialect, Grid
from fulltilt.errors import InputError

MAX_CELLS = 500_000_000
BLOCK_CELLS, BLOCK_ROWS = 50_000, 4  # a block has at least so many of each. A file of one block stays text

Block = tuple[Array, Any]  # the line of each row; and pyarrow's lists of their cells, or their text if it has no quotes

_MOST_PARSED_COLUMNS = 1000  # the CSV parser has a fixed cost for each
_USUAL_GAPS = ["", "NA", "NaN", "nan", "?"]
_LARGEST = float(np.finfo(np.float32).max)
_NUMBER = r"^[+-]?\d+(?:[{0}]\d*)?(?:[eE][+-]?\d{{1,2}})?$"
_THOUSANDS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"


def blocks_of(rows: Iterable[tuple[int, Sequence[str]]]) -> Iterator[Block]:
    lines, block, cells = [], [], 0
    for line, row in rows:
        lines.append(line)
        block.append(row)
        if (cells := cells + len(row)) >= BLOCK_CELLS and len(block) >= BLOCK_ROWS:
            yield np.array(lines), pa.array(block, pa.list_(pa.string()))
            lines, block, cells = [], [], 0
    yield np.array(lines, int), pa.array(block, pa.list_(pa.string()))


def collect(path: Path, dialect: Dialect, blocks: Iterable[Block], expected_rows: int = 0) -> Grid:
    """Drops the empty rows. `dialect.decimal` is the mark that the user gave, if any."""
    collector = _Collector(path, dialect, expected_rows)
    for lines, rows in blocks:
        collector.add_text(lines, rows) if isinstance(rows, str) else collector.add(lines, rows)
    pa.default_memory_pool().release_unused()
    return collector.grid()


class _Collector:
    def __init__(self, path: Path, dialect: Dialect, expected_rows: int) -> None:
        self._path, self._dialect, self._expected_rows = path, dialect, expected_rows
        self._code_of: dict[str, int] = defaultdict(count(MEASURED + 1).__next__, {"": 0})
        self._codes, self._numbers = np.zeros((0, 0), np.int32), np.zeros((0, 0), np.float32)
        self._lines, self._widths = [np.empty(0, np.int32)], [np.empty(0, np.int32)]
        self._rows, self._mark, self._measured = 0, ".", np.empty(0, int)
        self._unjudged: tuple[Any, Array, Array] | None = None  # the latest block, while no column is measured

    def add_text(self, lines: Array, text: str) -> None:
        is_padded = (separator := self._dialect.separator) == " "
        may_be_regular = len(self._measured) and self._codes.shape[1] <= _MOST_PARSED_COLUMNS and not is_padded
        if may_be_regular and self._add_regular(lines, text):
            return
        rows = pc.split_pattern(pa.array([text]), "\n").flatten()
        if is_padded:
            self.add(lines, pc.ascii_split_whitespace(pc.utf8_trim_whitespace(rows)))
        else:
            self.add(lines, pc.split_pattern(rows, separator))

    def _add_regular(self, lines: Array, text: str) -> bool:
        """The quick way, if every row has all its cells and every measurement is a number or a usual gap."""
        width, measured = self._codes.shape[1], self._measured.tolist()
        types = {str(place): pa.float64() if place in measured else pa.string() for place in range(width)}
        try:
            columns = csv.read_csv(
                pa.py_buffer(text.encode()),
                csv.ReadOptions(block_size=1 << 18, column_names=list(types)),
                csv.ParseOptions(delimiter=self._dialect.separator, quote_char=False, ignore_empty_lines=False),
                csv.ConvertOptions(column_types=types, null_values=_USUAL_GAPS, decimal_point=self._mark),
            ).columns
        except ValueError:
            return False
        if len(columns[0]) != len(lines):  # the last is empty
            return False
        numbers = np.array([columns[place].to_numpy() for place in measured])
        codes = np.empty((width, len(lines)), np.int32)
        codes[measured] = np.where(np.isnan(numbers), 0, MEASURED)
        for place in set(range(width)).difference(measured):
            codes[place] = self._codes_of(pc.utf8_trim_whitespace(columns[place].combine_chunks()))
        if not codes.any(axis=0).all() or (numbers > _LARGEST).any() or (numbers < -_LARGEST).any():
            return False
        rows = slice(self._rows, self._rows + len(lines))
        self._make_room(rows.stop, width)
        self._codes[rows], self._numbers[rows] = codes.T, numbers.T
        self._lines.append(lines.astype(np.int32))
        self._widths.append(np.full(len(lines), width, np.int32))
        return True

    def _codes_of(self, cells: Any) -> Array:
        encoded = cells.dictionary_encode()
        return np.array([self._code_of[text] for text in encoded.dictionary.to_pylist()], np.int32)[
            _numpy(encoded.indices)
        ]

    def add(self, lines: Array, block: Any) -> None:
        cells, widths = pc.utf8_trim_whitespace(block.flatten()), _numpy(block.value_lengths())
        rows, is_filled = np.repeat(np.arange(len(widths)), widths), _numpy(pc.binary_length(cells)) > 0
        places = np.arange(len(cells)) - (np.cumsum(widths) - widths)[rows]
        is_kept = np.bincount(rows[is_filled], minlength=len(widths)) > 0
        if not is_kept.any():
            return
        if not is_filled.all():
            cells, rows, places = cells.filter(is_filled), rows[is_filled], places[is_filled]
        rows = (np.cumsum(is_kept) + self._rows - 1)[rows]
        if self._unjudged and self._rows * self._codes.shape[1] >= BLOCK_CELLS and self._rows >= BLOCK_ROWS:
            self._find_measured(*self._unjudged)
        self._make_room(self._rows + int(is_kept.sum()), int(widths[is_kept].max()))
        self._lines.append(lines[is_kept].astype(np.int32))
        self._widths.append(widths[is_kept])
        self._unjudged = None if len(self._measured) else (cells, rows, places)
        is_text = ~self._read_numbers(cells, rows, places)
        codes = np.full(len(cells), MEASURED, np.int32)
        codes[is_text] = self._codes_of(cells.filter(is_text))
        self._codes[rows, places] = codes

    def grid(self) -> Grid:
        _, *texts = self._code_of
        measured = {place: at for at, place in enumerate(self._measured.tolist())}
        codes, numbers = self._codes[: self._rows], self._numbers[: self._rows]
        parts = codes, np.concatenate(self._lines), np.concatenate(self._widths), numbers, measured
        return Grid(self._path, self._dialect, ["", f"0{self._mark}5", *texts], *parts)

    def _make_room(self, rows: int, width: int) -> None:
        if rows * (width := max(width, self._codes.shape[1])) > MAX_CELLS:
            raise InputError(f"{self._path} has more than the limit of {MAX_CELLS:,} cells. Use a part of it.")
        if rows > len(self._codes) or width > self._codes.shape[1]:
            room = min(max(self._expected_rows, rows if rows <= self._expected_rows else 2 * rows), MAX_CELLS // width)
            # By columns, as they are read later.
            codes = np.zeros((room, width), np.int32, order="F")
            numbers = np.empty((room, len(self._measured)), np.float32, order="F")
            codes[: self._rows, : self._codes.shape[1]] = self._codes[: self._rows]
            numbers[: self._rows] = self._numbers[: self._rows]
            self._codes, self._numbers = codes, numbers
        self._numbers[self._rows : rows], self._rows = np.nan, rows

    def _find_measured(self, cells: Any, rows: Array, places: Array) -> None:
        """The columns of fractions that prove their decimal mark, and that float32 tells apart."""
        filled = np.bincount(places)
        is_doubtful = _numpy(pc.match_substring_regex(cells, _THOUSANDS)) & (self._dialect.separator != ",")
        for mark in self._dialect.decimal or ("." if self._dialect.separator == "," else ".,"):
            self._mark = mark
            is_number, values = self._parse(cells, is_strict=True)
            at, largest, smallest = places[is_number], np.full(len(filled), -np.inf), np.full(len(filled), np.inf)
            np.maximum.at(largest, at, values)
            np.minimum.at(smallest, at, values)
            proofs = np.bincount(at, (values != values.round()) & ~is_doubtful[is_number], len(filled))
            is_fine = np.maximum(largest, -smallest) < np.minimum(1e30, 1e4 * (largest - smallest))
            self._measured = np.flatnonzero(
                (proofs > 0) & (np.bincount(at, minlength=len(filled)) > filled / 2) & is_fine
            )
            if len(self._measured):
                self._numbers = np.empty((len(self._codes), len(self._measured)), np.float32, order="F")
                self._numbers[: self._rows] = np.nan
                self._read_numbers(cells, rows, places)  # they keep their texts too, as one may be the header
                return

    def _read_numbers(self, cells: Any, rows: Array, places: Array) -> Array:
        """Returns which cells it has read."""
        place_in_numbers = np.full(self._codes.shape[1], -1)
        place_in_numbers[self._measured] = np.arange(len(self._measured))
        is_read: Array = (at := place_in_numbers[places]) >= 0
        if is_read.any():
            is_number, values = self._parse(cells.filter(is_read), is_strict=self._mark != ".")
            is_read[is_read] = is_number
            self._numbers[rows[is_read], at[is_read]] = values
        return is_read

    def _parse(self, cells: Any, *, is_strict: bool) -> tuple[Array, Array]:
        """Which are plain numbers that float32 can hold, and their values."""
        is_number = (
            _numpy(pc.match_substring_regex(cells, _NUMBER.format(self._mark)))
            if is_strict
            else np.ones(len(cells), bool)
        )
        plain = pc.replace_substring(cells.filter(is_number), self._mark, ".") if is_strict else cells
        try:
            values = _numpy(plain.cast(pa.float64()))
        except pa.ArrowInvalid:
            return self._parse(cells, is_strict=True)
        is_number[is_number] = fits = np.abs(values) < _LARGEST
        return is_number, values[fits]


def _numpy(values: Any) -> Array:
    found: Array = values.to_numpy(zero_copy_only=False, writable=pa.types.is_boolean(values.type))
    return found
