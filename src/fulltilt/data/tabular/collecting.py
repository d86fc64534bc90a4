"""Collects rows of cells into a grid, a block at a time, with pyarrow working on the cells on every core."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from fulltilt.data.parallel import in_parallel
from fulltilt.data.samples import Array
from fulltilt.data.tabular.grid import MEASURED, Dialect, Grid
from fulltilt.errors import InputError

MAX_CELLS = 500_000_000
BLOCK_CELLS, HEAD_ROWS = 50_000, 4  # a file's head has at least so many. It shows which columns are measurements

Block = tuple[Array, Any]  # the line of each row; and pyarrow's lists of their cells, or their text if it has no quotes

# A block's texts, coded from 2 as a grid's are; its codes; its measurements; and the width of each row.
_Part = tuple[list[str], Array, Array, Array]

_HEADER_CELLS = 25_000  # a header may be made of numbers
_MOST_PLAIN_COLUMNS = 300  # pyarrow's CSV reader spends time on each column of each block
_ROWS = pa.list_(pa.string())
_NUMBER = r"^[+-]?\d+(?:\.\d*)?(?:[eE][+-]?\d{1,2})?$"
_THOUSANDS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"


def blocks_of(rows: Iterable[tuple[int, Sequence[str]]]) -> Iterator[Block]:
    lines, block, cells = [], [], 0
    for line, row in rows:
        lines.append(line)
        block.append(row)
        if (cells := cells + len(row)) >= BLOCK_CELLS:
            yield np.array(lines), pa.array(block, _ROWS)
            lines, block, cells = [], [], 0
    yield np.array(lines, int), pa.array(block, _ROWS)


def collect(path: Path, dialect: Dialect, blocks: Iterator[Block], expected_rows: int = 0) -> Grid:
    """Drops the empty rows. `dialect.decimal` is the mark that the user gave, if any."""
    head_lines, head, mark, measured = np.empty(0, int), pa.array([], _ROWS), ".", np.empty(0, int)
    for lines, rows in blocks:
        head_lines, head = np.append(head_lines, lines), pa.concat_arrays([head, _split(rows, dialect)])
        if len(head) >= HEAD_ROWS and len(head.values) >= BLOCK_CELLS:
            mark, measured = _find_measured(*_padded(path, head), dialect)
            break

    def read(block: Block) -> tuple[_Part, Array]:
        return _read_plain(block[1], dialect, mark, measured) or _read_cells(
            path, block[1], dialect, mark, measured
        ), block[0]

    code_of: dict[str, int] = defaultdict(count(MEASURED + 1).__next__, {"": 0})
    first = _read_cells(path, head, dialect, mark, measured, _HEADER_CELLS)
    pa.default_memory_pool().release_unused()
    columns: tuple[Array, ...] = (np.zeros((0, 0), np.uint8),) * 3
    length = width = 0
    for (texts, codes, numbers, widths), lines in chain([(first, head_lines)], in_parallel(read, blocks)):
        new_codes = [0, MEASURED, *map(code_of.__getitem__, texts)]
        codes = codes.astype(np.min_scalar_type(max(len(code_of), len(new_codes))), "F")
        worded = np.flatnonzero(codes.max(axis=0, initial=0) > MEASURED)
        codes[:, worded] = np.take(new_codes, codes[:, worded])
        kept = slice(None) if (is_kept := codes.any(axis=1)).all() else is_kept
        width = max(width, int(widths[kept].max(initial=0)))
        check_cells(path, (end := length + int(is_kept.sum())) * width)
        parts = codes[kept, :width], numbers[kept], np.stack([lines, widths], dtype=np.int32).T[kept]
        room = min(expected_rows, MAX_CELLS // max(width, 1))
        columns = tuple(_appended(whole, length, part, room) for whole, part in zip(columns, parts, strict=True))
        length = end
    pa.default_memory_pool().release_unused()
    codes, numbers, (lines, widths) = columns[0][:length], columns[1][:length], columns[2][:length].T
    places = {place: at for at, place in enumerate(measured.tolist())}
    return Grid(path, dialect, ["", f"0{mark}5", *list(code_of)[1:]], codes, lines, widths, numbers, places)


def _appended(whole: Array, length: int, part: Array, room: int) -> Array:
    """`whole` with `part` after its first rows. It lies by columns, as they are read later, and has `room` rows."""
    end, width, dtype = length + len(part), max(whole.shape[1], part.shape[1]), np.result_type(whole, part)
    if end > len(whole) or (width, dtype) != (whole.shape[1], whole.dtype):
        rows = len(whole) if end <= len(whole) else room if end <= room else 2 * end
        smaller, whole = whole, np.zeros((rows, width), dtype, "F")
        whole[:length, : smaller.shape[1]] = smaller[:length]
    whole[length:end, : part.shape[1]] = part
    return whole


def _read_cells(path: Path, rows: Any, dialect: Dialect, mark: str, measured: Array, text_cells: int = 0) -> _Part:
    """The rows that start within the first `text_cells` are kept as text too."""
    cells, shape = _padded(path, rows := _split(rows, dialect), measured.max(initial=0) + 1)
    is_text = np.ones(shape, bool)
    is_text[:, measured] = False
    numbers = _parse(cells.filter(~is_text.ravel()), mark).reshape(len(rows), len(measured))
    widths = np.asarray(rows.value_lengths())
    is_text[:, measured] = np.isnan(numbers) | (np.cumsum(widths) - widths < text_cells)[:, np.newaxis]
    encoded, codes = cells.filter(is_text.ravel()).dictionary_encode(), np.full(shape, MEASURED, np.int32)
    codes[is_text] = np.asarray(encoded.indices) + MEASURED + 1
    return encoded.dictionary.to_pylist(), codes, numbers, widths


def _read_plain(text: Any, dialect: Dialect, mark: str, measured: Array) -> _Part | None:
    """Three times as quick, but only for even rows whose measurements are all numbers or empty."""
    if not isinstance(text, str) or dialect.separator == " " or not 0 < len(measured) < _MOST_PLAIN_COLUMNS:
        return None
    names = [str(place) for place in range(text.count(dialect.separator or ",", 0, text.find("\n")) + 1)]
    types = dict.fromkeys(names, pa.string()) | dict.fromkeys(map(str, measured.tolist()), pa.float32())
    try:
        columns = csv.read_csv(
            pa.py_buffer(content := text.encode()),
            csv.ReadOptions(use_threads=False, block_size=len(content) + 1, column_names=names),
            csv.ParseOptions(delimiter=dialect.separator, quote_char=False, ignore_empty_lines=False),
            csv.ConvertOptions(column_types=types, null_values=[""], decimal_point=mark, check_utf8=False),
        ).columns
        numbers = np.stack([columns[place].chunk(0).to_numpy(zero_copy_only=False) for place in measured.tolist()]).T
    except (ValueError, IndexError):
        return None
    if np.count_nonzero(~np.isfinite(numbers)) > sum(column.null_count for column in columns) or text[-1] == "\n":
        return None
    others, codes = np.delete(np.arange(len(names)), measured), np.empty((len(numbers), len(names)), np.int32, "F")
    cells = pa.chunked_array([chunk for place in others for chunk in columns[place].chunks], pa.string())
    encoded = pc.utf8_trim_whitespace(cells.combine_chunks()).dictionary_encode()
    codes[:, others] = np.reshape(encoded.indices, (len(others), len(codes))).T + MEASURED + 1
    codes[:, measured] = ~np.isnan(numbers)
    return encoded.dictionary.to_pylist(), codes, numbers, np.full(len(codes), len(names))


def check_cells(path: Path, cells: int) -> None:
    if cells > MAX_CELLS:
        raise InputError(f"{path} has more than the limit of {MAX_CELLS:,} cells. Use a part of it.")


def _split(rows: Any, dialect: Dialect) -> Any:
    if not isinstance(rows, str):
        return rows
    lines = pc.split_pattern(pa.array([rows]), "\n").flatten()
    if dialect.separator == " ":
        return pc.ascii_split_whitespace(pc.utf8_trim_whitespace(lines))
    return pc.split_pattern(lines, dialect.separator)


def _padded(path: Path, rows: Any, least_width: int = 1) -> tuple[Any, tuple[int, int]]:
    """The cells of a matrix, row by row, and its shape."""
    cells, widths = pc.utf8_trim_whitespace(rows.flatten()), np.asarray(rows.value_lengths())
    check_cells(path, len(rows) * (width := int(widths.max(initial=least_width))))
    if len(cells) < len(rows) * width:
        is_missing = (np.arange(width) >= widths[:, np.newaxis]).ravel()
        cells = cells.take(pa.array(np.cumsum(~is_missing) - 1, mask=is_missing)).fill_null("")
    return cells, (len(rows), width)


def _find_measured(cells: Any, shape: tuple[int, int], dialect: Dialect) -> tuple[str, Array]:
    """The decimal mark, and the columns of fractions that prove it and that float32 tells apart."""
    filled = np.count_nonzero(np.reshape(pc.binary_length(cells), shape), axis=0)
    is_doubtful = dialect.separator != "," and np.reshape(pc.match_substring_regex(cells, _THOUSANDS), shape)
    for mark in dialect.decimal or ("." if dialect.separator == "," else ".,"):
        values = _parse(cells, mark).reshape(shape).astype(np.float64)
        is_proven = np.where(is_doubtful, False, values % 1 > 0).any(axis=0)
        is_fine = np.fmax.reduce(np.abs(values)) < 1e4 * (np.fmax.reduce(values) - np.fmin.reduce(values))
        if len(measured := np.flatnonzero(is_proven & is_fine & (np.isfinite(values).sum(axis=0) > filled / 2))):
            break
    return mark, measured


def _parse(cells: Any, mark: str) -> Array:
    """As float32, with NaN for all but plain numbers."""
    if mark == ",":
        cells = pc.replace_substring(pc.replace_substring(cells, ".", "_"), ",", ".")
    try:  # A number starts with a sign, a point or a digit, and few gaps do. That is far quicker to see than a pattern.
        found = cells.filter(is_number := pc.and_(pc.greater(cells, "+"), pc.less(cells, ":"))).cast(pa.float64())
    except pa.ArrowInvalid:
        found = cells.filter(is_number := pc.match_substring_regex(cells, _NUMBER)).cast(pa.float64())
    values = np.full(len(cells), np.nan, np.float32)
    values[np.asarray(is_number)] = np.asarray(found.cast(pa.float32()))
    return np.where(np.isinf(values), np.nan, values)
