"""Text with a separator between cells: CSV, TSV and columns padded with spaces. pyarrow parses it."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from io import StringIO
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from fulltilt.data.cells import is_gap, is_number
from fulltilt.data.formats.text import Text, read_utf8
from fulltilt.data.parallel import in_parallel
from fulltilt.data.table import MAX_CELLS, SEPARATOR_NAMES, USUAL_GAPS, Dialect, Table, check_size, unnamed
from fulltilt.errors import InputError

_SAMPLE_BYTES, _SAMPLE_ROWS, _SAMPLE_CELLS = 1 << 20, 100, 40
_LARGE_BYTES, _MOST_TYPED_COLUMNS = 1 << 20, 300
_BLOCK_BYTES, _BLOCK_ROWS = 1 << 18, 500  # at least, since each column of each block takes time
_EXCEL_HINT = re.compile(rb'"?sep=(.)"?[,;\t]*(?=[\r\n])', re.IGNORECASE)
_FRACTION = re.compile(r" *-?\d+\.\d+(?:[eE][+-]?\d+)?", re.ASCII)
_ONE_COLUMN = re.compile(r"(?:[^,;\t\n]*\n)?(?:\s*+[+-]?\d++(?:,\d++)?+ *+(?:\n|\Z))++\s*")
_LIBSVM_ROW = re.compile(r"[^\s:]+(?:\s+(?:\d+|qid):[+-]?[\d.]+(?:[eE][+-]?\d+)?)++\s*(?:#.*)?")


class _QuoteError(InputError):
    pass


def read_delimited(path: Path, given: Dialect, usual: Dialect) -> Table:
    """Every row as text, the header too. What is `given` holds, and what is `usual` only settles doubts."""
    content, encoding = read_utf8(path, given.encoding, usual.encoding)
    separator = given.separator
    if hint := _EXCEL_HINT.match(content):
        content, separator = content[hint.end() :], separator or hint[1].decode(errors="replace")
    lines = _first_lines(content)
    if sum(bool(_LIBSVM_ROW.fullmatch(line)) for line in lines) > 0.9 * len(lines) and separator is None:
        raise InputError(f"{path} is in the LIBSVM format, which is not read. Save it as CSV, Parquet or .npz.")
    if separator != ";" and _end_in_semicolons(lines):
        lines = _first_lines(content := re.sub(rb",?;+ *(?=[\r\n]|\Z)", b"", content))
    start = "\n".join(lines)
    if not separator and usual.decimal == "," and usual.separator != "," and _ONE_COLUMN.fullmatch(start):
        separator = usual.separator or ";"
    separator = separator or _likeliest_separator(path, start, usual.separator)
    dialect = Dialect(separator, given.decimal, encoding=encoding)
    return _parse(path, _without_padding(content, separator, start), dialect)


def _parse(path: Path, content: Text, dialect: Dialect) -> Table:
    """Rows of the usual width go straight into columns. Titles and ragged rows are then put in their places."""
    separator, lines, has_quotes = dialect.separator or ",", None, content.find(b'"') >= 0
    if has_quotes and separator == "\t":
        try:
            lines = _line_of_each_row(path, content, separator)
        except _QuoteError:
            has_quotes = False  # between tabs, many programs write quotes as plain text
    first = _first_lines(content)
    sample = _some_rows(path, "\n".join(first), separator, has_quotes)
    widths, line_bytes = Counter(map(len, sample)), max(map(len, first), default=1)
    width = max(widths, key=lambda width: (widths[width], width), default=1)
    check_size(path, _count_lines(content) if len(content) > MAX_CELLS else 1, width)
    is_even = (
        len(widths) == 1
        and width <= _MOST_TYPED_COLUMNS
        and len(content) > _LARGE_BYTES
        and content[: len(first[0].encode())] == first[0].encode()
    )
    measured = _measured_columns(sample) if is_even and dialect.decimal != "," and separator != ";" else set()
    cells, others = _read(content, separator, width, has_quotes, measured, max(_BLOCK_BYTES, _BLOCK_ROWS * line_bytes))
    pa.default_memory_pool().release_unused()
    if is_typed := pa.float64() in cells.schema.types:  # the first row, which may be a header, was not parsed with them
        row = [
            pa.array([_number(cell) if place in measured else cell], sort)
            for place, (cell, sort) in enumerate(zip(sample[0], cells.schema.types, strict=True))
        ]
        cells = pa.concat_tables([unnamed(row), cells])
    check_size(path, count := len(cells) + len(others), width)
    if lines is None and has_quotes and (count != _count_lines(content) or others):
        lines = _line_of_each_row(path, content, separator)
    table = Table(str(path), dialect, cells, np.arange(1, count + 1) if lines is None else lines, np.full(count, width))
    table.written.update({1: list(map(str.strip, sample[0]))} if is_typed else {})
    return _with_rows(table, others, _rows(path, others.values(), separator, has_quotes)) if others else table


def _read(
    content: Text, separator: str, width: int, has_quotes: bool, measured: set[int], block: int
) -> tuple[Any, dict[int, str]]:
    """The rows of this width, and the text of the others by their place. The quickest way that fits is taken."""
    others = {}

    def set_aside(row: Any) -> str:
        others[row.number - 1] = row.text
        return "skip"

    def read(numbers: Collection[int], is_ragged: bool = False) -> Any:
        """Only a single thread can number the rows of another width."""
        types = {str(place): pa.float64() if place in numbers else pa.string() for place in range(width)}
        gaps = USUAL_GAPS if numbers else []  # each column builds a tree of such words, which takes kilobytes
        size = min(1 << 30, len(content) + 1 if is_ragged else block)
        return arrow_csv.read_csv(
            pa.py_buffer(content if content[-1:] in (b"\r", b"\n") else content[:] + b"\n"),
            arrow_csv.ReadOptions(
                use_threads=not is_ragged, block_size=size, skip_rows=int(bool(numbers)), column_names=list(types)
            ),
            arrow_csv.ParseOptions(
                delimiter=separator,
                quote_char=has_quotes and '"',
                newlines_in_values=has_quotes,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside if is_ragged else None,
            ),
            arrow_csv.ConvertOptions(
                check_utf8=False, column_types=types, null_values=gaps, true_values=[], false_values=[]
            ),
        )

    for numbers in [measured, ()] if measured else [()]:
        with suppress(pa.ArrowInvalid):
            return read(numbers), others
    return read((), is_ragged=True), others


def _measured_columns(sample: list[list[str]]) -> set[int]:
    """Those of fractions that seldom repeat, which take less time and memory as numbers than as text."""
    columns = (set(cells) - set(USUAL_GAPS) for cells in zip(*sample[1:], strict=True))
    found = {
        place
        for place, cells in enumerate(columns)
        if len(cells) > len(sample) / 2 and all(map(_FRACTION.fullmatch, cells))
    }
    # A word in the first row, among numbers, has to be seen as text.
    return found if len({_number(sample[0][place]) is None for place in found}) == 1 else set()


def _number(cell: str) -> float | None:
    return float(cell) if _FRACTION.fullmatch(cell) else None


def _with_rows(table: Table, places: Iterable[int], rows: Iterable[tuple[int, list[str]]]) -> Table:
    odd = Table.of_rows(table.source, table.dialect, zip(places, (row for _, row in rows), strict=True))
    check_size(table.source, len(table), odd.cells.num_columns)
    table.widths[odd.lines] = odd.widths
    order = np.argsort(np.append(np.delete(np.arange(len(table)), odd.lines), odd.lines), kind="stable")
    joined = pa.concat_tables([table.cells, odd.cells], promote_options="default").take(order)
    return replace(table, cells=unnamed([column.fill_null("") for column in joined.columns]))


def _first_lines(content: Text) -> list[str]:
    """Whole ones that are not empty."""
    lines = content[:_SAMPLE_BYTES].splitlines()[: -1 if len(content) > _SAMPLE_BYTES else None]
    lines = lines or [re.match(rb"[^\r\n]*", content)[0]]  # type: ignore[index]
    return [line.decode() for line in islice(filter(bytes.strip, lines), _SAMPLE_ROWS)]


def _count_lines(content: Text) -> int:
    end, text = b"\n" if content.find(b"\n") >= 0 else b"\r", np.frombuffer(content, np.uint8)
    pieces = (text[start : start + _BLOCK_BYTES] for start in range(0, len(text), _BLOCK_BYTES))
    return sum(int(np.count_nonzero(piece == ord(end))) for piece in pieces) + (content[-1:] not in b"\r\n")


def _line_of_each_row(path: Path, content: Text, separator: str) -> Any:
    """For quoted cells that span lines. This also finds an unclosed quote, which would swallow the rows after it."""
    return np.array([line for line, _ in _rows(path, StringIO(content[:].decode(), newline=""), separator)], int)


def _without_padding(content: Text, separator: str, start: str) -> Text:
    mark = re.escape(separator)
    if separator == " ":
        ends = [
            0,
            *(content.find(b"\n", at) + 1 or len(content) for at in range(0, len(content), _SAMPLE_BYTES)),
            len(content),
        ]
        return b"".join(in_parallel(lambda span: _squeezed(content[slice(*span)]), pairwise(ends)))
    if '"' in start and re.search(
        padded := rf'(?m)(?:(?<={mark})|^) +(?="[^"])|(?<=[^"{mark}]") +(?={mark}|\r?$)', start
    ):
        return re.sub(padded.encode(), b"", content)
    return content


def _squeezed(piece: bytes) -> bytes:
    """With one space between two cells, and none at the ends of a line."""
    lines = pc.split_pattern(pa.array([piece], pa.string()), "\n" if b"\n" in piece else "\r")
    joined = pc.binary_join(pc.ascii_split_whitespace(pc.ascii_trim_whitespace(lines.flatten())), " ")
    return bytes(pc.binary_join(pa.ListArray.from_arrays(lines.offsets, joined), "\n")[0].as_buffer())


def _end_in_semicolons(lines: list[str]) -> bool:
    """As some loggers do, and as a spreadsheet that expects semicolons does when it saves a comma-separated file."""
    lines = [line.rstrip() for line in lines]
    return sum(line.endswith(";") and ";" not in line.rstrip(";") for line in lines) >= max(1, 0.9 * (len(lines) - 1))


def _rows(path: Path, lines: Iterable[str], separator: str, has_quotes: bool = True) -> Iterator[tuple[int, list[str]]]:
    quoting = csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE
    reader, line = csv.reader(lines, delimiter=separator, strict=True, quoting=quoting), 1  # type: ignore[arg-type]
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise _QuoteError(
            f"{path}, line {line}: a quoted cell does not end properly ({error}). "
            "Close the quote, double any quote inside the cell, or train with the right --separator."
        ) from None


def _some_rows(path: Path, start: str, separator: str, has_quotes: bool = True) -> list[list[str]]:
    rows = []
    with suppress(_QuoteError):  # the start may end inside a quoted cell
        for _, row in _rows(path, StringIO(start), separator, has_quotes):
            if "".join(row).strip() and not row[0].startswith(("# ", "```")):
                rows.append(row)
    return rows


def _likeliest_separator(path: Path, start: str, usual: str | None) -> str:
    scores = {mark: _score(path, start, mark) for mark in (*SEPARATOR_NAMES, usual or ",") if mark in start}
    if " " in scores:
        rivals = "\t;|" if " " in (first := start.partition("\n")[0]) or "," not in first else "\t;|,"
        scores[" "] = 0 if max(scores.get(mark, 0) for mark in rivals) > 0.9 else scores[" "] - 0.2
    best = max(scores, key=lambda mark: scores[mark], default="")
    return best if scores.get(best, 0) > 0 else usual or ","


def _score(path: Path, start: str, separator: str) -> float:
    """The right separator gives rows of one width, and leaves numbers whole."""
    start = _without_padding(start.encode(), separator, start)[:].decode()
    rows = _some_rows(path, start, separator) or _some_rows(path, start, separator, has_quotes=separator != "\t")
    widths = Counter(len(row) for row in rows if len(row) > 1)
    if not widths or widths.total() < min(len(rows) / 2, 10):
        return 0
    cells = [cell.strip() for row in rows for cell in row[:_SAMPLE_CELLS]]
    return max(widths.values()) / len(rows) + sum(is_gap(cell) or is_number(cell) for cell in cells) / len(cells)
