"""The tables and lists beside files that name them, and the splits that those give."""

import logging
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, combinations
from typing import Self

import pyarrow.compute as pc

from fulltilt.data.cells import FORMULA_STARTS, listed
from fulltilt.data.discovery.file_index import FileIndex
from fulltilt.data.discovery.folder import Folder
from fulltilt.data.discovery.groups import is_named_as_people, may_name_people
from fulltilt.data.discovery.label_columns import require_splits, split_column
from fulltilt.data.discovery.layout import find_table
from fulltilt.data.discovery.names import SPLIT_WORDS, file_of, folder_of, is_note, split_named, words_in
from fulltilt.data.discovery.request import NoLabelsError, Request
from fulltilt.data.formats.archives import shown
from fulltilt.data.formats.endings import ending_of, form_by_ending
from fulltilt.data.formats.text import read_lines
from fulltilt.data.hints import Hints
from fulltilt.data.table import Column, Table, unnamed
from fulltilt.data.terms import SPLITS, Split
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

_MOST_ROWS, _MOST_COLUMNS = 20_000, 50  # that are searched for names
_MOST_OF_AN_ENDING, _MOST_OF_A_NAME = 20, 1000  # with more, there is one for each picture, such as its boxes
_SPLIT_FILE_WORDS = {"split", "splits", "partition", "partitions"}
_LEAST_TRAINING_SHARE = 0.4  # with fewer ones than this, 1 may as well stand for the test split
_SEARCHED_BYTES = 1 << 22


@dataclass(frozen=True, eq=False)
class Listing:
    """A table with a row for each file."""

    name: str  # from the indexed folder
    table: Table
    column: Column  # names the files
    index: FileIndex

    @classmethod
    def of(cls, name: str, cells: Table, index: FileIndex, header: bool | None = None) -> Self | None:
        columns = first_cells(cells)
        shares = list(map(index.share_named, columns))
        # Row numbers may match numbered files as well as the names do.
        ranks = [
            (share > 0 and any(map(form_by_ending, each[-5:])), share)
            for share, each in zip(shares, columns, strict=True)
        ]
        if not max(shares, default=0):
            return None
        place = ranks.index(max(ranks))
        if header is None:
            full = (cell for cell, width in zip(columns[place], cells.widths, strict=False) if width > 1)
            first = next(cell for cell in chain(full, columns[place]) if cell and not cell.startswith("#"))
            header = not (form_by_ending(first) or first.isdecimal() or index.has(first))
        table = find_table(cells, header)
        table.check_widths()
        place -= cells.cells.num_columns - table.cells.num_columns  # a sheet's empty first columns are gone
        table = as_manifest(table) or table
        return cls(name, table, table.every_column[place], index)

    @property
    def is_manifest(self) -> bool:
        return self.column is self.table.find("input")

    def group_column(self, hints: Hints) -> Column | None:
        column = self.table.find(hints.group) if hints.group else self.table.find("group") if self.is_manifest else None
        return column if column and column.counts else None

    def people(self, taken: Collection[str] = ()) -> Column | None:
        """The column that may say whom each file comes from."""
        columns = [each for each in self.table.columns if each is not self.column and each.name not in taken]
        columns = [each for each in columns if may_name_people(each.name)]
        return max(columns, key=lambda each: is_named_as_people(each.name), default=None)

    def label_options(self, hints: Hints) -> list[Column]:
        """The columns that could hold the labels."""
        table, splits = self.table, split_column(self.table)
        if self.is_manifest and (label := table.find("label")):
            return [label]
        taken = [self.column, splits and splits[0], self.group_column(hints), *map(table.find, (*hints.ignore, "fold"))]
        return [column for column in table.columns if column not in taken]

    @cached_property
    def split(self) -> Split | None:
        """That of the whole table, by its name or its folder."""
        return _split_of_list(self.name)

    @cached_property
    def splits(self) -> list[Split | None]:
        if self.is_manifest and (declared := self.table.find("split")):
            require_splits(self.table, declared)
        found = split_column(self.table)
        return [split or self.split for split in (found[1] if found else [None] * len(self.table))]

    @cached_property
    def files(self) -> list[str | None]:
        """None for a row whose file is missing."""
        table, beside = self.table, folder_of(self.name)

        exact = [self.index.at(cell, beside) for cell in self.column.texts()]
        if exact.count(None) < len(exact) / 2 and "/" in self.column.values[0]:
            return exact  # where cells are whole paths, a file of that name elsewhere is another file

        def clues(row: int) -> Iterable[str]:
            return (column.values[column.codes[row]] for column in table.columns[:_MOST_COLUMNS])

        return [
            self.index.find(cell, table.where(row), beside, split, clues(row)) if cell else None
            for row, (cell, split) in enumerate(zip(self.column.texts(), self.splits, strict=True))
        ]


@dataclass
class SideFiles:
    listings: list[Listing] = field(default_factory=list)
    listed_in: dict[str, Split] = field(default_factory=dict)  # by the lists and tables that give nothing but splits
    other_tables: dict[str, Table] = field(default_factory=dict)
    unread: dict[str, str] = field(default_factory=dict)  # those that name the files but are no table, with the cause

    @classmethod
    def among(cls, folder: Folder, index: FileIndex, request: Request, given: Listing | None) -> Self:
        """`given` is a table that is already read."""
        found = cls([given] if given else [])
        names = [name for name in _candidates(folder, index) if not (given and name == given.name)]
        lists: dict[Split, dict[str, set[str]]] = {split: {} for split in SPLITS}
        for name in names:
            if (split := _split_of_list(file_of(name))) and (files := _files_listed(folder, name, index, split)):
                lists[split][name] = set(files)
            elif ending_of(name) not in ("lst", "list"):
                found._add_table(folder, name, index, request)
        for split, alike in lists.items():  # a file in several goes to the most held out
            _require_one_way(folder, alike)
            found.listed_in |= dict.fromkeys(chain(*alike.values()), split)
            folder.use(alike)
        for name in (name for name in names if _SPLIT_FILE_WORDS.intersection(words_in(file_of(name)))):
            own = next((each for each in found.listings if each.name == name), None)
            table = own.table if own else found.other_tables.get(name)
            if table and (splits := _splits_by_id(table, name, found.listings)):
                found.listed_in |= splits
                found.listings = [each for each in found.listings if each is not own]
                folder.use([name])
            elif not (own and any(own.splits)):
                logger.warning(
                    f"{shown(folder.path)}: the splits in {name} are not used. To keep to them, put the names of the "
                    "test files in test_list.txt, one on each line."
                )
        return found

    def held_out(self) -> dict[str, Split]:
        """`listed_in`, and the files that a table holds out, unless they lie in a split's folder."""
        listings = [each for each in self.listings if {"val", "test"}.intersection(each.splits)]
        rows = (row for each in listings for row in zip(each.files, each.splits, strict=True))
        held = {
            file: split
            for file, split in rows
            if file and split and split != "train" and not split_named(folder_of(file))
        }
        return held | self.listed_in

    def _add_table(self, folder: Folder, name: str, index: FileIndex, request: Request) -> None:
        try:
            cells = request.read_cells(folder.path / name)
        except InputError as error:
            cause = str(error)
        else:
            try:
                listing = Listing.of(name, cells, index, request.hints.header) if cells.cells.num_columns > 1 else None
            except InputError as error:
                raise NoLabelsError(error) from None
            if listing:
                self.listings.append(listing)
                return
            self.other_tables[name], cause = cells, f"{folder.path / name} has no column of the files' names."
        if ending_of(name) != "txt":  # which may be any note
            with suppress(OSError), (folder.path / name).open("rb") as file:
                words = re.findall(r'[^\s",;:/\\]+\.\w{3,4}\b', file.read(_SEARCHED_BYTES).decode(errors="replace"))
                if sum(map(index.has, set(filter(form_by_ending, words)))) >= min(len(index.names) / 2, 20):
                    self.unread[name] = cause


def as_manifest(table: Table) -> Table | None:
    """If it has a manifest's columns: with them as declared, and without the quote that keeps a formula as text."""
    if table.header is None or not (table.find("input") and table.find("label")):
        return None
    quote = rf"^'([{FORMULA_STARTS}])"
    cells = [
        pc.replace_substring_regex(each.cells, quote, r"\1") if each.is_text else each.cells
        for each in table.every_column
    ]
    return replace(table, cells=unnamed(cells), declared=dict.fromkeys(range(len(cells)), "text"))


def first_cells(cells: Table, rows: int = _MOST_ROWS) -> list[list[str]]:
    """By column, from the first rows and columns."""
    columns = (column.head(rows) for column in cells.every_column[:_MOST_COLUMNS])
    return [column.texts() if column.is_text or column.plain_numbers() is not None else [] for column in columns]


def report_missing(source: str, cells: list[str], files: list[str | None]) -> None:
    if missing := [cell or '""' for cell, file in zip(cells, files, strict=True) if file is None]:
        logger.warning(
            f"{source}: left out {len(missing):,} files that it names but are missing: {listed(missing, 5)}."
        )


def _candidates(folder: Folder, index: FileIndex) -> list[str]:
    lists = [name for name in folder.of_form(None) if ending_of(name) in ("lst", "list")]
    names = [name for name in folder.of_form("table") + lists if name not in index.names and not is_note(name)]
    names = [name for name in names if folder_of(name) not in index.names]  # a take's sensors
    names = [name for name in names if not index.has(name) or split_named(file_of(name))]
    many = {
        ending for ending in ("txt", "json") if sum(ending_of(name) == ending for name in names) > _MOST_OF_AN_ENDING
    }
    return [name for name in names if ending_of(name) not in many or _split_of_list(file_of(name))][:_MOST_OF_A_NAME]


def _require_one_way(folder: Folder, lists: dict[str, set[str]]) -> None:
    """Lists of one split that overlap in part belong to different ways of dividing the data."""
    for (first, some), (second, others) in combinations(lists.items(), 2):
        if 0 < len(some & others) < min(len(some), len(others)):
            raise InputError(
                f"{folder.path}: {first} and {second} divide the files in different ways. Keep one set of such lists "
                "there, and move the others away."
            )


def _split_of_list(name: str) -> Split | None:
    """train_val_list.txt is for training, and train_test.csv for no one split."""
    named = {SPLIT_WORDS.get(word) for word in words_in(file_of(name))}
    return split_named(name) if "train" not in named else None if "test" in named else "train"


def _files_listed(folder: Folder, name: str, index: FileIndex, split: Split) -> list[str]:
    """Those of a list such as testing_list.txt, with a file's name on each line."""
    lines, source = [], shown(folder.path / name)
    with suppress(InputError):
        lines = (
            list(filter(None, read_lines(folder.path / name)[0]))
            if ending_of(name) in ("txt", "lst", "list", "csv")
            else []
        )
    if any("," in line or "\t" in line for line in lines[:5]) or not index.share_named(lines):
        return []
    lines = lines if index.has(lines[0]) or form_by_ending(lines[0]) else lines[1:]  # a header
    report_missing(source, lines, files := [index.find(line, source, folder_of(name), split) for line in lines])
    return list(filter(None, files))


def _splits_by_id(cells: Table, name: str, listings: list[Listing]) -> dict[str, Split]:
    """From a table of ids and splits. The ids are those in the first column of a table that names the files."""
    try:
        table = cells if cells.dialect.header is not None else find_table(cells)
    except InputError:
        return {}
    found, flags = split_column(table), table.columns[-1].texts()
    are_flags = table.header is None and set(flags) == {"0", "1"} and {"train", "test"} <= set(words_in(file_of(name)))
    if len(table.columns) != 2 or not (found or (are_flags and flags.count("1") >= _LEAST_TRAINING_SHARE * len(flags))):
        return {}
    if not found:
        logger.info(f"{table.source}: 1 is taken to mean the training split, and 0 the test split.")
    splits: list[Split | None] = found[1] if found else ["train" if flag == "1" else "test" for flag in flags]
    split_of = dict(zip(table.columns[0].texts(), splits, strict=True))
    for listing in listings:
        if split_of.keys() <= set(ids := listing.table.columns[0].texts()):
            return {
                file: split for file, split in zip(listing.files, map(split_of.get, ids), strict=True) if file and split
            }
    return {}
