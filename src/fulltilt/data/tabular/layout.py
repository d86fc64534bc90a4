"""Where the table lies in a grid of cells: below any titles and the header, and above any totals."""

import logging
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np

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
from fulltilt.data.labels.classes import LABEL_NAMES
from fulltilt.data.tabular.grid import Grid
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

_TOP_ROWS = 50
_SAMPLE_ROWS = 30
_TOTALS = re.compile(r"(grand )?totals?:?|sum:?|summe|gesamt|average|mean", re.IGNORECASE)
_NOTE_MARKS = ("#", "%", "//", "```")


@dataclass(frozen=True)
class Layout:
    body: Grid
    names: list[str] | None  # the header, with "" for a column that it does not name


@dataclass(frozen=True)
class Known:
    """What a trained model expects of a file."""

    columns: tuple[str, ...]  # of the training file, in order
    named: bool  # whether that file had a header
    label: str
    needed: tuple[str, ...]  # the columns that the model reads. Empty for signals of any length
    numeric: frozenset[str]  # those of them that hold numbers
    labels: frozenset[str] | None = None  # the training labels' keys, if rows need a label

    def orders(self, width: int) -> list[tuple[str, ...]]:
        """The columns that a file with no header may have."""
        unlabelled = tuple(name for name in self.columns if name != self.label)
        return [names for names in (self.columns, unlabelled, self.needed) if self.needed and len(names) == width]

    def fits(self, row: list[str], names: Collection[str]) -> bool:
        numeric = {name_key(name) for name in self.numeric}
        for name, cell in zip(map(name_key, names), row, strict=False):
            if name in numeric and not _is_number_or_gap(cell):
                return False
            if self.labels is not None and name == name_key(self.label) and value_key(cell) not in self.labels:
                return False
        return True


def find_layout(grid: Grid, header: bool | None, known: Known | None = None) -> Layout:
    """`known` is given when the file is read for a trained model. Then every row that could be data is kept."""
    whole = grid
    grid = _without_notes(grid)
    if not len(grid):
        raise InputError(f"{grid.path} has no rows of data. Export or copy it again.")
    if grid.dialect.sheet is not None:  # a sheet's table may start in any column
        start = int(grid.codes.any(axis=0).argmax())
        grid, whole = grid.from_column(start), whole.from_column(start)
    top = _Top(grid)
    header_row = top.row_naming(known) if known and known.named else None
    if header_row is None and header is not False:
        header_row = top.header_row(certain=bool(header), guess=known is None)
        if known and header_row is not None and top.is_categories(header_row, known):
            header_row = None
    body = grid.select(slice(top.first_data_row(header_row), None))
    names = None
    if header_row is not None:
        body = body.select((body.codes != grid.codes[header_row]).any(axis=1))  # joined files repeat the header
        names = [tidy(name).removeprefix("# ") for name in top.rows[header_row]]
    body = _without_footer(body)
    if known:
        lost = ~np.isin(whole.lines, body.lines)
        if header_row is not None:
            lost &= (whole.lines > grid.lines[header_row]) & (whole.codes != grid.codes[header_row]).any(axis=1)
        kept = [index for index in np.flatnonzero(lost).tolist() if top.could_be_data(whole, index, names, known)]
        if kept:
            lines = whole.lines[kept]
            logger.info(f"{grid.path}: line {listed(lines)} could be notes, units or totals, but is read as data.")
            body = whole.select(np.isin(whole.lines, np.append(body.lines, lines)))
    if not len(body):
        raise InputError(f"{grid.path} has no rows of data below its header. Export it again, or use --no-header.")
    used = body.lines if header_row is None else np.append(body.lines, grid.lines[header_row])
    if skipped := whole.lines[~np.isin(whole.lines, used)].tolist():
        logger.info(f"{grid.path}: skipped titles, notes, units or totals on line {listed(skipped)}.")
    if names and header_row is not None and _has_row_names(body, int(grid.widths[header_row])):
        names = ["", *names[:-1]]
    return Layout(body, names)


class _Top:
    """The first rows of a grid, judged against the columns further down."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self.rows = rows = [grid.row(index) for index in range(min(len(grid), _TOP_ROWS))]
        lower = np.unique(np.linspace(min(len(grid) // 2, _TOP_ROWS), len(grid) - 1, _SAMPLE_ROWS).astype(int))
        sample = [grid.row(index) for index in lower]
        columns = enumerate(zip(*sample, strict=True))
        self._numeric = places = [place for place, cells in columns if place in grid.measured or _mostly_numbers(cells)]
        self._numbers = cache(lambda index: sum(is_quantity(rows[index][place]) for place in places))
        self._words = cache(lambda index: sum(not _is_number_or_gap(rows[index][place]) for place in places))
        usual = float(np.median([_filled(row) for row in sample]))
        least = max(0.6 * usual, min(usual, 2))
        self._first_full = next((index for index, row in enumerate(self.rows) if _filled(row) >= least), 0)

    def row_naming(self, known: Known) -> int | None:
        keys, needed = set(map(name_key, known.columns)), set(map(name_key, known.needed))
        named = [keys & {name_key(cell.removeprefix("# ")) for cell in row} for row in self.rows]
        found = [len(names) if len(names) > len(keys) / 2 or (needed and needed <= names) else 0 for names in named]
        return found.index(max(found)) if max(found) else None

    def is_categories(self, index: int, known: Known) -> bool:
        """Whether a row's words all lie in columns of categories, such as "more" above 1, 2 and 3."""
        row = self.rows[index]
        return bool(known.numeric) and any(known.fits(row, names) for names in known.orders(len(row)))

    def could_be_data(self, grid: Grid, index: int, names: list[str] | None, known: Known) -> bool:
        """Whether a row has all its cells, and no word where the model needs a number."""
        row, width = grid.row(index), int(grid.widths[index])
        usual = int(np.median(self._grid.widths))
        if names:
            usual = min(usual, max(place + 1 for place, name in enumerate(names) if name or not place))
        if not any(row) or (grid.dialect.sheet is None and width < usual):
            return False
        if grid.dialect.separator in ("|", " ") and all(re.fullmatch(r"([-=:]{3,})?", cell) for cell in row):
            return False  # the rule below a header, as in Markdown
        orders = [tuple(names)] if names and known.named else known.orders(len(row))
        if orders:
            return any(known.fits(row, order) for order in orders)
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
        dashes = all(re.fullmatch(r"[-=:]*", cell) for cell in self.rows[index])
        if dashes or not self._words(index) or self._numbers(index):
            return dashes
        # A row that shares a category with those below is data with a slip in it.
        codes = self._grid.codes[index : index + _TOP_ROWS]
        shared = np.flatnonzero((codes[1:] == codes[0]).any(axis=0)).tolist()
        return all(is_gap_among_numbers(self.rows[index][place]) for place in shared)

    def _stands_out(self, index: int) -> bool:
        """Whether a row with no word above a column of numbers is a header all the same."""
        row, codes = self.rows[index], self._grid.codes[index : index + 10_000]
        lone = []
        for place in sorted(set(range(len(row))) - set(self._numeric)):
            if row[place] and len(np.unique(codes[1:, place])) <= len(codes) / 2:
                lone.append(codes[0, place] not in codes[1:, place])
        if _names_label(row) and all(lone):
            return True
        if self._numeric:
            if _counts_up(row, self._numeric) and not _counts_up(self.rows[-1], self._numeric) and all(lone):
                return True
            if not lone or not all(lone) or len(codes) < 20:
                return False
        elif lone and np.mean(lone) != 0.5:
            return bool(np.mean(lone) > 0.5)
        raise self._doubt(index)

    def _doubt(self, index: int) -> InputError:
        return InputError(
            f"{self._grid.path}: line {self._grid.lines[index]} ({listed(self.rows[index], 5)}) could be column "
            "names or data. Say which with --header or --no-header."
        )


def _is_number_or_gap(cell: str) -> bool:
    return is_gap_among_numbers(cell) or is_quantity(cell)


def _names_label(row: list[str]) -> bool:
    return any(name_key(cell) in LABEL_NAMES for cell in row)


def _filled(row: list[str]) -> int:
    return sum(map(bool, row))


def _mostly_numbers(cells: tuple[str, ...]) -> bool:
    values = [cell for cell in cells if not is_gap_among_numbers(cell)]
    return sum(map(is_quantity, values)) > 0.7 * len(values)


def _counts_up(row: list[str], places: list[int]) -> bool:
    """Like 0, 1, 2, which pandas writes for unnamed columns, or like years and wavelengths."""
    numbers = [number for place in places if (number := parse_number(row[place], ".")) is not None]
    steps = {round(after - before, 6) for before, after in pairwise(numbers)}
    return len(numbers) >= (3 if numbers[:2] == [0, 1] else 5) and len(steps) == 1 and min(steps) > 0


def _without_notes(grid: Grid) -> Grid:
    """Drops comment lines. A full row that starts with # is a header or data."""
    if not len(grid):
        return grid
    first = grid.codes[:, 0]
    marked = np.isin(first, [code for code in np.unique(first).tolist() if grid.texts[code].startswith(_NOTE_MARKS)])
    if not marked.any() or marked.all():
        return grid
    usual = np.median(grid.widths[~marked])
    return grid.select(~marked | ((grid.widths == usual) & (np.count_nonzero(grid.codes, axis=1) > 1)))


def _without_footer(body: Grid) -> Grid:
    end = len(body)
    while end > 1:
        cells = {place: text for place, text in enumerate(body.row(end - 1)) if text}
        words = [place for place, text in cells.items() if not is_quantity(text)]
        # The word for a total comes first, or is the only one: the label's column may be the last.
        text = cells[place := words[0] if len(words) == 1 else min(cells)]
        remark = len(cells) == 1 and " " in text and not is_number(text) and np.count_nonzero(body.codes[0]) > 2
        if not (remark or _TOTALS.fullmatch(text)):
            break
        key = value_key(text)
        if any(value_key(body.texts[code]) == key for code in np.unique(body.codes[: end - 1, place]).tolist()):
            break  # a category, in whatever spelling
        end -= 1
    return body.select(slice(end))


def _has_row_names(body: Grid, header_width: int) -> bool:
    """R writes a name before each row, and nothing above those in the header."""
    if body.dialect.sheet is not None or (body.widths != header_width + 1).any() or not body.codes[:, -1].any():
        return False
    return len(np.unique(body.codes[:, 0])) == len(body)
