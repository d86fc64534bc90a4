"""Text with a separator between cells: CSV, TSV and columns padded with spaces."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from io import StringIO
from itertools import chain, islice
from pathlib import Path

import numpy as np

from fulltilt.data.cells import is_gap, is_number
from fulltilt.data.tabular.collecting import Block, blocks_of, collect
from fulltilt.data.tabular.grid import Dialect, Grid
from fulltilt.data.text import TextFile, without
from fulltilt.errors import InputError

# In order of preference: a comma may be a decimal mark, and a space may be anything.
SEPARATOR_NAMES = {"\t": "tab", ";": "semicolon", "|": "bar", ",": "comma", " ": "space"}

_SAMPLE_ROWS = 100
_SAMPLE_CELLS = 40
_BLOCK_CHARACTERS = 1 << 18
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*(?=\n)', re.IGNORECASE)
_ONE_COLUMN = re.compile(r"(?:[^,;\t\n]*\n)?(?:\s*+[+-]?\d++(?:,\d++)?+ *+(?:\n|\Z))++\s*")


class _QuoteError(InputError):
    pass


def read_delimited(path: Path, given: Dialect, usual: Dialect) -> Grid:
    """What is `given` holds. What is `usual` only settles doubts."""
    file = TextFile.open(path, given.encoding, usual.encoding)
    separator = _separator_called(given.separator) if given.separator else None
    if hint := _EXCEL_HINT.match(file.start):
        separator = separator or hint[1]
    sample = list(filter(None, file.start.removeprefix(hint[0] if hint else "").split("\n")))[: 3 * _SAMPLE_ROWS]
    has_ends = separator != ";" and _ends_lines_with_semicolons(sample[:_SAMPLE_ROWS])

    def cleaned(text: str) -> str:
        return re.sub(r",?;+ *$", "", text, flags=re.MULTILINE) if has_ends else text

    def pieces() -> Iterator[str]:
        texts = map(cleaned, file.pieces(_BLOCK_CHARACTERS * (3 if file.start.count("\n") > _SAMPLE_ROWS else 1)))
        return chain(["\n" + next(texts).partition("\n")[2]] if hint else [], texts)

    start = cleaned("\n".join(sample))
    if not separator and usual.decimal == "," and usual.separator != "," and _ONE_COLUMN.fullmatch(start):
        separator = usual.separator or ";"
    separator = separator or _detect_separator(path, start, usual.separator)
    dialect = Dialect(separator, given.decimal, encoding=file.encoding)
    rows = int(1.1 * path.stat().st_size * (file.start.count("\n") + 1) / len(file.start))
    try:
        return collect(path, dialect, _blocks(path, pieces(), separator), rows)
    except _QuoteError:
        if separator != "\t":
            raise
    # Between tabs, many programs write quotes as plain text.
    return collect(path, dialect, _blocks(path, pieces(), separator, has_quoting=False), rows)


def _blocks(path: Path, pieces: Iterator[str], separator: str, has_quoting: bool = True) -> Iterator[Block]:
    """Python's reader, which is several times slower, gets only the pieces whose quotes make a difference."""
    ends, line = re.escape(separator) + r"\n", 1
    idle_quotes = re.compile(rf'(?:[^"]*+(?<![^{ends}])"[^"\t{ends}]++"(?![^{ends}]))*+[^"]*+')
    waiting: deque[str] = deque()

    def more_lines() -> Iterator[str]:
        nonlocal line
        while True:
            if not waiting:  # a quoted cell goes on in the next piece
                waiting.extend(StringIO(next(pieces, "")))
            if not waiting:
                return
            line += 1
            yield waiting.popleft()

    for text in pieces:
        if not has_quoting or '"' not in text or idle_quotes.fullmatch(text):
            text = text.removesuffix("\n")
            rows = int(np.count_nonzero(np.frombuffer(text.encode(), np.uint8) == ord("\n"))) + 1
            yield np.arange(line, line := line + rows), without(text, '"') if has_quoting else text
        else:
            waiting.extend(StringIO(text))
            found = _rows(path, more_lines(), separator, line)
            yield from blocks_of(next(found) for _ in iter(waiting.__len__, 0))


def _ends_lines_with_semicolons(lines: list[str]) -> bool:
    """As some loggers do, and as a spreadsheet that expects semicolons does when it saves a comma-separated file."""
    lines = [line.rstrip() for line in lines]
    return sum(line.endswith(";") and ";" not in line.rstrip(";") for line in lines) >= max(1, 0.9 * (len(lines) - 1))


def _separator_called(name: str) -> str:
    separator = ({word: mark for mark, word in SEPARATOR_NAMES.items()} | {"\\t": "\t"}).get(name.lower(), name)
    if len(separator) != 1 or separator in '"\r\n':
        raise InputError(f"--separator takes one character, or one of {', '.join(SEPARATOR_NAMES.values())}.")
    return separator


def _rows(path: Path, lines: Iterable[str], separator: str, first_line: int = 1) -> Iterator[tuple[int, list[str]]]:
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    else:  # the strict reader refuses spaces after a closing quote
        padding = re.compile(rf'(?<=[^"{re.escape(separator)}]") +(?={re.escape(separator)}|$)')
        lines = (padding.sub("", line) if '" ' in line else line for line in lines)
    # Strict, because an unclosed quote would otherwise swallow the rows after it.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for row in reader:
            yield line, row
            line = first_line + reader.line_num
    except csv.Error as error:
        raise _QuoteError(
            f"{path}, line {line}: a quoted cell does not end properly ({error}). "
            "Close the quote, double any quote inside the cell, or train with the right --separator."
        ) from None


def _detect_separator(path: Path, start: str, usual: str | None) -> str:
    candidates = [*SEPARATOR_NAMES, *([usual] if usual and usual not in SEPARATOR_NAMES else [])]
    scores = {mark: _score(path, start, mark) for mark in candidates if mark in start}
    if " " in scores:
        scores[" "] = 0 if max(scores.get(mark, 0) for mark in "\t;|") > 0.9 else scores[" "] - 0.2
    best = max(scores, key=lambda mark: scores[mark], default="")
    return best if scores.get(best, 0) > 0 else usual or ","


def _score(path: Path, text: str, separator: str) -> float:
    """The right separator gives rows of one width, and leaves numbers whole."""
    rows: list[list[str]] = []
    try:
        for _, row in islice(_rows(path, StringIO(text), separator), _SAMPLE_ROWS):
            if "".join(row).strip() and not row[0].startswith(("# ", "```")):
                rows.append(row)
    except _QuoteError:
        pass  # The sample may end inside a quoted cell. The rows before it still count.
    widths = Counter(len(row) for row in rows if len(row) > 1)
    if not widths or widths.total() < min(len(rows) / 2, 10):
        return 0
    cells = [cell.strip() for row in rows for cell in row[:_SAMPLE_CELLS]]
    return max(widths.values()) / len(rows) + sum(is_gap(cell) or is_number(cell) for cell in cells) / len(cells)
