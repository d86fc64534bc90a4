"""Where the table lies among a file's cells: below any titles and the header, and above any totals."""

import logging
import re
from collections.abc import Collection
from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np
import pyarrow.compute as pc

from fulltilt.data.cells import (
    is_gap_among_numbers,
    is_number,
    is_quantity,
    listed,
    name_key,
    parse_number,
    tidy,
    value_key,
)
from fulltilt.data.discovery.label_columns import LABEL_NAMES
from fulltilt.data.origin import Origin
from fulltilt.data.table import Table
from fulltilt.data.terms import Array
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

_TOP_ROWS, _SAMPLE_ROWS, _MOST_CELLS = 50, 30, 8000
_TOTALS = re.compile(r"(grand )?totals?:?|sum:?|summe|gesamt|average|mean", re.IGNORECASE)
_NOTE_MARKS = ("#", "%", "//", "```")


def find_table(cells: Table, header: bool | None = None, known: Origin | None = None, labelled: bool = False) -> Table:
    """In a file for a trained model, whose origin is `known`, every row that could be data is kept."""
    if cells.dialect.header is not None and len(cells):  # the format itself says what is a name and what a row
        return cells
    whole = cells if cells.dialect.header is not None else _without_empty_edges(cells)
    if not len(whole) or not len(grid := whole.select(~(is_note := _notes_in(whole)))):
        raise InputError(f"{cells.source} has no rows of data. Export or copy it again.")
    top, expected = _Top(grid), known and _Expected(known, labelled)
    header_row = top.row_naming(known) if known and known.dialect.header else None
    if header_row is None and header is not False:
        header_row = top.header_row(certain=bool(header), guess=known is None)
        if expected and header_row is not None and expected.is_categories(top.rows[header_row]):
            header_row = None
    is_data, names = ~is_note & (whole.lines >= np.append(grid.lines, np.inf)[top.first_data_row(header_row)]), None
    is_header = is_above = np.zeros(len(whole), bool)
    if header_row is not None:
        names = [tidy(name).removeprefix("# ") for name in top.rows[header_row]]
        is_header, is_above = _rows_like(whole, top.rows[header_row]), whole.lines < grid.lines[header_row]
    is_data = _without_footer(whole, is_data & ~is_header)  # joined files repeat the header
    if expected:
        doubtful = whole.rows(np.flatnonzero(~is_data & ~is_header & ~is_above).tolist())
        kept = [at for at, row in doubtful.items() if top.could_be_data(row, int(whole.widths[at]), names, expected)]
        if kept:
            logger.info(
                f"{whole.source}: line {listed(whole.lines[kept])} could be notes or totals, but is read as data."
            )
            is_data[kept] = True
    if not is_data.any():
        raise InputError(f"{whole.source} has no rows of data below its header. Export it again, or use --no-header.")
    if skipped := whole.lines[~is_data & ~is_header].tolist():
        logger.info(f"{whole.source}: skipped titles, notes, units or totals on line {listed(skipped)}.")
    body = whole.select(is_data)
    if names and header_row is not None and _has_row_names(body, int(grid.widths[header_row])):
        names = ["", *names[:-1]]
    return replace(body, header=names, dialect=replace(body.dialect, header=names is not None))


class _Expected:
    """What a trained model expects of a row."""

    def __init__(self, known: Origin, labelled: bool) -> None:
        self.known, self._needed, task = known, known.input_columns, known.label_format.task
        words = {feature.name for feature in known.features if not feature.is_number}
        numeric = [*self._needed, *known.label_columns * (labelled and task == "regression")]
        self._numeric = {name_key(name) for name in numeric if name not in words}
        has_classes = labelled and task == "classification" and not known.label_format.flags
        self._label = name_key(known.label_column or "") if has_classes else None
        self._labels = set(map(value_key, known.label_spellings))

    def orders(self, width: int) -> list[Collection[str]]:
        """The columns that a file with no header may have."""
        unlabelled = [name for name in self.known.columns if name not in self.known.label_columns]
        return [
            names for names in (self.known.columns, unlabelled, self._needed) if self._needed and len(names) == width
        ]

    def fits(self, row: list[str], names: Collection[str]) -> bool:
        for name, cell in zip(map(name_key, names), row, strict=False):
            if name in self._numeric and not _is_number_or_gap(cell):
                return False
            if name == self._label and value_key(cell) not in self._labels:
                return False
        return True

    def is_categories(self, row: list[str]) -> bool:
        """Whether a row's words all lie in columns of categories, such as "more" above 1, 2 and 3."""
        return bool(self._numeric) and any(self.fits(row, names) for names in self.orders(len(row)))


class _Top:
    """The first rows of a grid, judged against the columns further down."""

    def __init__(self, grid: Table) -> None:
        self._grid, most = grid, max(2, _MOST_CELLS // grid.cells.num_columns)
        first = range(min(len(grid), _TOP_ROWS, 2 * most))
        lower = np.linspace(min(len(grid) // 2, _TOP_ROWS), len(grid) - 1, min(_SAMPLE_ROWS, most)).astype(int).tolist()
        found = grid.rows([*first, *lower])
        self.rows = rows = [found[index] for index in first]
        sample = [found[index] for index in set(lower)]
        self._numeric = places = [
            place for place, cells in enumerate(zip(*sample, strict=True)) if _mostly_numbers(cells)
        ]
        self._numbers = cache(lambda index: sum(is_quantity(rows[index][place]) for place in places))
        self._words = cache(lambda index: sum(not _is_number_or_gap(rows[index][place]) for place in places))
        usual = float(np.median([sum(map(bool, row)) for row in sample]))
        least = max(0.6 * usual, min(usual, 2))
        self._first_full = next((index for index, row in enumerate(rows) if sum(map(bool, row)) >= least), 0)

    def row_naming(self, known: Origin) -> int | None:
        keys, needed = set(map(name_key, known.columns)), set(map(name_key, known.input_columns))
        named = [keys & {name_key(cell.removeprefix("# ")) for cell in row} for row in self.rows]
        found = [len(names) if len(names) > len(keys) / 2 or (needed and needed <= names) else 0 for names in named]
        return found.index(max(found)) if max(found) else None

    def could_be_data(self, row: list[str], width: int, names: list[str] | None, expected: _Expected) -> bool:
        """Whether a row has all its cells, and no word where the model needs a number."""
        usual, dialect = int(np.median(self._grid.widths)), self._grid.dialect
        if names:
            usual = min(usual, max(place + 1 for place, name in enumerate(names) if name or not place))
        if dialect.sheet is None and width < usual:
            return False
        if dialect.separator in ("|", " ") and all(re.fullmatch(r"([-=:]{3,})?", cell) for cell in row):
            return False  # the rule below a header, as in Markdown
        if orders := [names] if names and expected.known.dialect.header else expected.orders(len(row)):
            return any(expected.fits(row, order) for order in orders)
        return all(_is_number_or_gap(row[place]) for place in self._numeric)

    def header_row(self, *, certain: bool, guess: bool) -> int | None:
        first = end = self._first_full
        while end < len(self.rows) and self._words(end) > (0 if end == first else len(self._numeric) // 2):
            end += 1
        if end == first + 1 and not certain and self._words(first) < self._numbers(first) / 2:
            # One word among numbers: the label's name, or a slip in the first row of data.
            row = self.rows[first]
            if not (_names_label(row) or _counts_up(row, self._numeric)):
                if guess:
                    raise self._doubt(first)
                return None
        if end > first:
            # Group names above and units below both repeat themselves more than the columns' names do.
            return max(range(first, end), key=lambda index: len(set(self.rows[index]) - {""}))
        return first if certain or (guess and self._stands_out(first)) else None

    def first_data_row(self, header_row: int | None) -> int:
        if header_row is None:
            above = range(self._first_full)
            return next((index for index in above if self._numbers(index) and not self._words(index)), len(above))
        below = header_row + 1
        return below + (below < len(self.rows) - 1 and self._is_units(below))

    def _is_units(self, index: int) -> bool:
        row = self.rows[index]
        dashes = all(re.fullmatch(r"[-=:]*", cell) for cell in row)
        if dashes or not self._words(index) or self._numbers(index):
            return dashes
        # A row that shares a category with those below is data with a slip in it.
        shared = (
            cell for below in self.rows[index + 1 :] for cell, other in zip(row, below, strict=True) if cell == other
        )
        return all(map(is_gap_among_numbers, shared))

    def _stands_out(self, index: int) -> bool:
        """Whether a row with no word above a column of numbers is a header all the same."""
        row, lone = self.rows[index], []
        for place in sorted(set(range(len(row))) - set(self._numeric)):
            codes = self._grid.every_column[place].head(10_000).codes[index:]
            if row[place] and len(np.unique(codes[1:])) <= len(codes) / 2:
                lone.append(codes[0] not in codes[1:])
        if _names_label(row) and all(lone):
            return True
        if self._numeric:
            if _counts_up(row, self._numeric) and not _counts_up(self.rows[-1], self._numeric) and all(lone):
                return True
            if not lone or not all(lone) or len(self._grid) - index < 20:
                return False
        elif lone and np.mean(lone) != 0.5:
            return bool(np.mean(lone) > 0.5)
        raise self._doubt(index)

    def _doubt(self, index: int) -> InputError:
        return InputError(
            f"{self._grid.source}: line {self._grid.lines[index]} ({listed(self.rows[index], 5)}) could be column "
            "names or data. Say which with --header or --no-header."
        )


def _is_number_or_gap(cell: str) -> bool:
    return is_quantity(cell) or is_gap_among_numbers(cell)


def _names_label(row: list[str]) -> bool:
    return any(name_key(cell) in LABEL_NAMES for cell in row)


def _mostly_numbers(cells: tuple[str, ...]) -> bool:
    values = [cell for cell in cells if not is_gap_among_numbers(cell)]
    return sum(map(is_quantity, values)) > 0.7 * len(values)


def _counts_up(row: list[str], places: list[int]) -> bool:
    """Like 0, 1, 2, which pandas writes for unnamed columns, or like years and wavelengths."""
    numbers = [number for place in places if (number := parse_number(row[place], ".")) is not None]
    steps = {round(after - before, 6) for before, after in pairwise(numbers)}
    return len(numbers) >= (3 if numbers[:2] == [0, 1] else 5) and len(steps) == 1 and min(steps) > 0


def _rows_like(grid: Table, row: list[str]) -> Array:
    """Most rows differ in the first cell, so the rest are looked at only for the few that are left."""
    found = np.ones(len(grid), bool)
    for place, cell in enumerate(row):
        if found.sum() <= _TOP_ROWS:
            for index, other in grid.rows(np.flatnonzero(found).tolist()).items():
                found[index] = other == row
            break
        column = grid.every_column[place]  # in one of numbers, a header's cell is empty
        found &= np.asarray(pc.equal(column.text, cell) if column.is_text else column.cells.is_null())
    return found


def _without_empty_edges(grid: Table) -> Table:
    """Without its empty rows and, since a sheet's table may start anywhere, a sheet's empty first columns."""
    while grid.dialect.sheet is not None and grid.cells.num_columns > 1 and not grid.every_column[0].filled().any():
        grid = replace(grid, cells=grid.cells.remove_column(0), written={})
    return grid.select(~_rows_like(grid, [""] * grid.cells.num_columns))


def _notes_in(grid: Table) -> Array:
    """The comment lines. A full row that starts with # is a header or data, unless it is amid the first comments."""
    first, marked = grid.every_column[0], np.zeros(len(grid), bool)
    for mark in _NOTE_MARKS if first.is_text else ():
        marked |= np.asarray(pc.starts_with(first.text, mark))
    if not marked.any() or marked.all():
        return np.zeros(len(grid), bool)
    usual, is_note = np.median(grid.widths[~marked]), np.zeros(len(grid), bool)
    for index, row in grid.rows(np.flatnonzero(marked).tolist()).items():
        is_note[index] = grid.widths[index] != usual or sum(map(bool, row)) < 2
    is_note[: np.flatnonzero(is_note[: marked.argmin()]).max(initial=0)] = True
    return is_note


def _without_footer(grid: Table, is_data: Array) -> Array:
    places = np.flatnonzero(is_data)
    for index in places[:0:-1]:
        rows = grid.rows([places[0], index])
        cells = {place: text for place, text in enumerate(rows[index]) if text}
        words = [place for place, text in cells.items() if not is_quantity(text)]
        # The word for a total comes first, or is the only one: the label's column may be the last.
        text = cells[place := words[0] if len(words) == 1 else min(cells, default=0)] if cells else ""
        remark = len(cells) == 1 and " " in text and not is_number(text) and sum(map(bool, rows[places[0]])) > 2
        if not (remark or _TOTALS.fullmatch(text)):
            break
        above = pc.utf8_lower(grid.every_column[place].text[places[0] : index])
        if pc.any(pc.equal(above, text.lower())).as_py():
            break  # a category, in whatever spelling
        is_data[index] = False
    return is_data


def _has_row_names(body: Table, header_width: int) -> bool:
    """R writes a name before each row, and nothing above those in the header."""
    if body.dialect.sheet is not None or (body.widths != header_width + 1).any():
        return False
    return bool(body.every_column[-1].filled().any()) and len(body.every_column[0].values) == len(body)
