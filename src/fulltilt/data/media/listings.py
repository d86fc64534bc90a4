"""Tables and lists that name pictures or clips."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np

from fulltilt.data.archives import shown
from fulltilt.data.cells import listed, words_of
from fulltilt.data.files import SPLIT_WORDS, Split, lines_in, split_named, visible_names, words_in
from fulltilt.data.media.file_index import FileIndex
from fulltilt.data.media.kinds import kind_by_ending
from fulltilt.data.media.split_column import split_column
from fulltilt.data.samples import Hints
from fulltilt.data.split_files import is_note, is_table_file, suffix_of
from fulltilt.data.tabular.grid import Dialect, Grid
from fulltilt.data.tabular.table import Column, Table, given_dialect, read_grid, table_in
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

_MOST_ROWS, _MOST_COLUMNS = 20_000, 50  # that are searched for names
_MOST_TABLES = 20  # with more, there is one for each picture, such as its boxes
# A table may lie among any number of unrelated files, so only this many are looked at for a first match.
_FILES_FOR_NAMES, _FILES_FOR_IDS = 200_000, 5_000
_SIDE_FOLDER_WORDS = {"meta", "metadata", "labels", "annotations", "csv", "splits", "lists"}


@dataclass(frozen=True)
class Listing:
    """A table with a row for each file."""

    table: Table
    column: Column  # names the files
    split: Split | None  # that the table's own name mentions
    index: FileIndex

    @classmethod
    def of(cls, grid: Grid, index: FileIndex, header: bool | None = None) -> Self | None:
        columns = _cells_by_column(grid)
        shares = [(index.are_named_by(cells), any(map(kind_by_ending, cells[-5:]))) for cells in columns]
        # Row numbers may match numbered files as well as the names do.
        place = max(
            range(len(columns)), key=lambda place: (shares[place][0] > 0 and shares[place][1], shares[place][0])
        )
        if not shares[place][0]:
            return None
        if header is None:
            first = next(filter(None, columns[place]))
            header = not (kind_by_ending(first) or first.isdecimal() or index.has(first))
        table = table_in(grid, header)
        table.check_widths()
        place -= grid.codes.shape[1] - table.body.codes.shape[1]  # a sheet's empty first columns are gone
        return cls(table, table.every_column[place], _split_of_list(grid.path.name), index)

    def splits(self) -> list[Split | None]:
        found = split_column(self.table)
        return [split or self.split for split in (found[1] if found else [None] * len(self.table))]

    @cached_property
    def files(self) -> list[str | None]:
        """None for a row whose file is missing."""
        table, cells = self.table, self.column.cells()

        def clues(row: int) -> Iterator[str]:
            yield from table.body.row(row)

        return [
            self.index.find(cell, f"{table.path}, line {table.body.lines[row]}", split, clues(row)) if cell else None
            for row, (cell, split) in enumerate(zip(cells, self.splits(), strict=True))
        ]


def listings_among(names: Iterable[str], index: FileIndex, hints: Hints) -> dict[str, Listing]:
    """Those of these files that are tables of the indexed ones."""
    tables, found = [name for name in names if is_table_file(Path(name)) and not is_note(Path(name))], {}
    if len(tables) > _MOST_TABLES:
        tables = [name for name in tables if suffix_of(Path(name)) != ".txt"][:_MOST_TABLES]
    for name in tables:
        try:
            grid = read_grid(index.folder / name, given_dialect(hints), Dialect())
        except InputError as error:
            if suffix_of(Path(name)) != ".txt":  # which may be any note
                logger.warning(f"{shown(str(error))} Any labels in it are not used.")
            continue
        if grid.codes.shape[1] > 1 and (listing := Listing.of(grid, index, hints.header)):
            found[name] = listing
    return found


def split_lists_among(names: Iterable[str], index: FileIndex) -> dict[str, tuple[Split, list[str]]]:
    """Those such as testing_list.txt, with a file's name on each line, and the files that each lists."""
    found = {}
    for name in names:
        path = index.folder / name
        if (split := _split_of_list(path.name)) and suffix_of(path) in (".txt", ".lst", ".list", ".csv"):
            lines = []
            with suppress(InputError):
                lines = lines_in(path)
            if index.are_named_by(lines) and not any("," in line or "\t" in line for line in lines[:5]):
                lines = lines if index.has(lines[0]) or kind_by_ending(lines[0]) else lines[1:]  # a header
                files = [index.find(line, shown(path), split) for line in lines]
                report_missing(shown(path), lines, files)
                found[name] = split, list(filter(None, files))
    return found


def _split_of_list(name: str) -> Split | None:
    """train_val_list.txt is for training, and train_test.csv for no one split."""
    named = {SPLIT_WORDS.get(word) for word in words_in(name)}
    return split_named(name) if "train" not in named else None if "test" in named else "train"


def report_missing(source: str, cells: list[str], files: list[str | None]) -> None:
    if missing := [cell or '""' for cell, file in zip(cells, files, strict=True) if file is None]:
        logger.warning(
            f"{source}: left out {len(missing):,} files that it names but are missing: {listed(missing, 5)}."
        )


def folder_named_by(path: Path, grid: Grid) -> Path | None:
    """The table's own folder or the one above, if it holds pictures or clips that the table names."""
    columns = _cells_by_column(grid)
    names = next(
        (cells for cells in columns if sum(map(bool, map(kind_by_ending, cells[-20:]))) > len(cells[-20:]) / 2), None
    )
    own, is_aside = path.parent, bool(_SIDE_FOLDER_WORDS.intersection(words_of(path.absolute().parent.name)))
    above = own.parent if own.name not in ("", "..") else own / ".."
    for folder in [above] if is_aside else [own, above] if names else [own]:
        files = islice(visible_names(folder), _FILES_FOR_NAMES if names else _FILES_FOR_IDS)
        index = FileIndex(folder, filter(kind_by_ending, files))
        if index.names and any(map(index.are_named_by, [names] if names else columns)):
            return folder
    if names:
        logger.warning(
            f"{shown(path)} names files such as {names[-1]}, which are not in its folder or the one above. So only its "
            "other columns are learned from. To learn from the files, move the table beside them."
        )
    return None


def _cells_by_column(grid: Grid) -> list[list[str]]:
    """Of the first rows and columns."""
    return [
        [grid.texts[code] for code in codes] for codes in np.transpose(grid.codes[:_MOST_ROWS, :_MOST_COLUMNS]).tolist()
    ]
