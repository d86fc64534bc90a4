"""Collects rows of cells into a grid, a block at a time, with pyarrow working on the cells on every core."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fulltilt.data.parallel import in_parallel
from fulltilt.data.samples import Array
from fulltilt.data.tabular.grid import MEASURED, Dialect, Grid
from fulltilt.errors import InputError

MAX_CELLS = 500_000_000
BLOCK_CELLS, HEAD_ROWS = 50_000, 4  # a file's head has at least so many. It shows which columns are measurements

Block = tuple[Array, Any]  # the line of each row; and pyarrow's lists of their cells, or their text if it has no quotes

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


def collect(path: Path, dialect: Dialect, blocks: Iterator[Block]) -> Grid:
    """Drops the empty rows. `dialect.decimal` is the mark that the user gave, if any."""
    head_lines, head, mark, measured = np.empty(0, int), pa.array([], _ROWS), ".", np.empty(0, int)
    for lines, rows in blocks:
        head_lines, head = np.append(head_lines, lines), pa.concat_arrays([head, _split(rows, dialect)])
        if len(head) >= HEAD_ROWS and len(head.values) >= BLOCK_CELLS:
            mark, measured = _find_measured(*_padded(path, head), dialect)
            break

    def read(block: Block) -> tuple[list[str], Array, Array, Array, Array]:
        cells, shape = _padded(path, rows := _split(block[1], dialect), measured.max(initial=0) + 1)
        is_text = np.ones(shape, bool)
        is_text[:, measured] = False
        numbers = _parse(cells.filter(~is_text.ravel()), mark).reshape(len(rows), len(measured))
        is_text[:, measured] = np.isnan(numbers) | (rows is head)  # which may hold the header
        encoded, codes = cells.filter(is_text.ravel()).dictionary_encode(), np.full(shape, -1, np.int32)
        codes[is_text] = encoded.indices
        return encoded.dictionary.to_pylist(), codes, numbers, block[0], np.asarray(rows.value_lengths())

    code_of: dict[str, int] = defaultdict(count(MEASURED + 1).__next__, {"": 0})
    parts, length, width = [], 0, 0
    for texts, codes, *rest in in_parallel(read, chain([(head_lines, head)], blocks)):
        codes = np.array([*map(code_of.__getitem__, texts), MEASURED], np.int32)[codes]
        is_kept = codes.any(axis=1)
        parts.append([part if is_kept.all() else part[is_kept] for part in (codes, *rest)])
        length, width = length + int(is_kept.sum()), max(width, rest[-1][is_kept].max(initial=0))
        check_cells(path, length * int(width))
    pa.default_memory_pool().release_unused()
    lines, widths = (np.concatenate([part[at] for part in parts], dtype=np.int32) for at in (2, 3))
    # By columns, as they are read later.
    codes, numbers = np.zeros((length, width), np.int32, "F"), np.empty((length, len(measured)), np.float32, "F")
    while parts:
        some_codes, some_numbers, _, _ = parts.pop()
        rows = slice(length - len(some_codes), length)
        codes[rows, : some_codes.shape[1]], numbers[rows], length = some_codes[:, :width], some_numbers, rows.start
    places = {place: at for at, place in enumerate(measured.tolist())}
    return Grid(path, dialect, ["", f"0{mark}5", *list(code_of)[1:]], codes, lines, widths, numbers, places)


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
