"""Text with a separator between cells: CSV, TSV and columns padded with spaces."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice, takewhile
from pathlib import Path

import numpy as np

from fulltilt.data.progress import progress
from fulltilt.data.tabular.cells import is_gap, is_number
from fulltilt.data.tabular.collecting import BLOCK_ROWS, Block, blocks_of, collect
from fulltilt.data.tabular.grid import Dialect, Grid
from fulltilt.data.tabular.text import read_text
from fulltilt.errors import InputError

# In order of preference: a comma may be a decimal mark, and a space may be anything.
SEPARATOR_NAMES = {"\t": "tab", ";": "semicolon", "|": "bar", ",": "comma", " ": "space"}

_SAMPLE_ROWS = 100
_SAMPLE_CELLS = 40
_SAMPLE_CHARACTERS = 1 << 20
_BLOCK_CHARACTERS = 1 << 19
_LINE = re.compile(r".*\n|.+")
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*(?=\n)', re.IGNORECASE)
_ONE_COLUMN = re.compile(r"(?:[^,;\t\n]*\n)?(?:\s*+[+-]?\d++(?:,\d++)?+ *+(?:\n|\Z))++\s*")


class _QuoteError(InputError):
    pass


def read_delimited(path: Path, given: Dialect, usual: Dialect) -> Grid:
    """What is `given` holds. What is `usual` only settles doubts."""
    text, encoding = read_text(path, given.encoding, usual.encoding)
    separator = _separator_called(given.separator) if given.separator else None
    if hint := _EXCEL_HINT.match(text):
        text, separator = text[hint.end() :], separator or hint[1]
    if separator != ";" and _ends_lines_with_semicolons(text):
        text = re.sub(r",?;+ *$", "", text, flags=re.MULTILINE)
    if not separator and usual.decimal == "," and usual.separator != "," and _ONE_COLUMN.fullmatch(text):
        separator = usual.separator or ";"
    separator = separator or _detect_separator(path, text, usual.separator)
    dialect, lines = Dialect(separator, given.decimal, encoding=encoding), text.count("\n") + 1
    # Up to the last quote, a cell may hold separators and line ends.
    plain_from = (text.find("\n", text.rindex('"')) + 1 or len(text)) if '"' in text else 0
    try:
        quoted = blocks_of(_rows(path, text, separator, plain_from))
        return collect(path, dialect, chain(quoted, _plain_blocks(path, text, plain_from)), lines)
    except _QuoteError:
        if separator != "\t":
            raise
    # Between tabs, many programs write quotes as plain text.
    return collect(path, dialect, _plain_blocks(path, text, 0), lines)


def _plain_blocks(path: Path, text: str, start: int) -> Iterator[Block]:
    line = text.count("\n", 0, start) + 1
    with progress(f"reading {path.name}", len(text)) as advance_to:
        while start < len(text):
            # The first is judged as text, so it is short. Later ones give the parser's threads more to share.
            stop, size = start, min(max(_BLOCK_CHARACTERS, start // 32), 16 * _BLOCK_CHARACTERS)
            for _ in range(BLOCK_ROWS):
                stop = text.find("\n", stop) + 1 or len(text)
            stop = text.find("\n", max(stop - 1, start + size)) + 1 or len(text)
            rows = (block := text[start:stop].removesuffix("\n")).count("\n") + 1
            yield np.arange(line, line + rows), block
            line, start = line + rows, stop
            advance_to(start)


def _ends_lines_with_semicolons(text: str) -> bool:
    """As some loggers do, and as a spreadsheet that expects semicolons does when it saves a comma-separated file."""
    lines = [line.rstrip() for line in _first_lines(text, _SAMPLE_ROWS)]
    return sum(line.endswith(";") and ";" not in line.rstrip(";") for line in lines) >= max(1, 0.9 * (len(lines) - 1))


def _first_lines(text: str, most: int) -> list[str]:
    """Fewer, if they are very long."""
    matches = enumerate(islice(re.finditer(r".+", text), most))
    return [
        match[0] for _, match in takewhile(lambda each: each[0] < 5 or each[1].start() < _SAMPLE_CHARACTERS, matches)
    ]


def _separator_called(name: str) -> str:
    separator = ({word: mark for mark, word in SEPARATOR_NAMES.items()} | {"\\t": "\t"}).get(name.lower(), name)
    if len(separator) != 1 or separator in '"\r\n':
        raise InputError(f"--separator takes one character, or one of {', '.join(SEPARATOR_NAMES.values())}.")
    return separator


def _rows(path: Path, text: str, separator: str, stop: int) -> Iterator[tuple[int, list[str]]]:
    lines = (match[0] for match in _LINE.finditer(text, 0, stop))
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    elif text.find('" ', 0, stop) >= 0:  # the strict reader refuses spaces after a closing quote
        padding = re.compile(rf'(?<=[^"{re.escape(separator)}]") +(?={re.escape(separator)}|$)')
        lines = (padding.sub("", line) for line in lines)
    # Strict, because an unclosed quote would otherwise swallow the rows after it.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise _QuoteError(
            f"{path}, line {line}: a quoted cell does not end properly ({error}). "
            "Close the quote, double any quote inside the cell, or train with the right --separator."
        ) from None


def _detect_separator(path: Path, text: str, usual: str | None) -> str:
    start = "".join(f"{line}\n" for line in _first_lines(text, 3 * _SAMPLE_ROWS))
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
        for _, row in islice(_rows(path, text, separator, len(text)), _SAMPLE_ROWS):
            if "".join(row).strip() and not row[0].startswith(("# ", "```")):
                rows.append(row)
    except _QuoteError:
        pass  # The sample may end inside a quoted cell. The rows before it still count.
    widths = Counter(len(row) for row in rows if len(row) > 1)
    if not widths or widths.total() < min(len(rows) / 2, 10):
        return 0
    cells = [cell.strip() for row in rows for cell in row[:_SAMPLE_CELLS]]
    return max(widths.values()) / len(rows) + sum(is_gap(cell) or is_number(cell) for cell in cells) / len(cells)
