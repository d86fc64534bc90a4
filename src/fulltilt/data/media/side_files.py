"""The tables and lists beside pictures or clips, and the splits that they give."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fulltilt.data.archives import shown
from fulltilt.data.cells import listed
from fulltilt.data.files import Split, words_in
from fulltilt.data.media.file_index import FileIndex, split_of_folders
from fulltilt.data.media.listings import Listing, listings_among, split_lists_among
from fulltilt.data.media.split_column import split_column
from fulltilt.data.samples import Hints
from fulltilt.data.split_files import is_table_file
from fulltilt.data.tabular.grid import Dialect
from fulltilt.data.tabular.table import Table, read_grid, table_in
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

_SPLIT_FILE_WORDS = {"split", "splits", "partition", "partitions"}
_LEAST_TRAINING_SHARE = 0.4  # with fewer ones than this, 1 may as well stand for the test split


@dataclass(frozen=True)
class SideFiles:
    listings: list[Listing]
    listed_in: dict[str, Split]  # of each file, by the lists and tables that give nothing but splits
    unread: list[str]

    @classmethod
    def among(cls, names: list[str], index: FileIndex, hints: Hints, given: Listing | None = None) -> Self:
        """`given` is a table that is already read, and is left out."""
        if given:
            own = os.path.realpath(given.table.path)
            names = [
                name
                for name in names
                if not name.endswith(given.table.path.name) or os.path.realpath(shown(index.folder / name)) != own
            ]
        lists = split_lists_among(names, index)
        listed_in = {file: split for split, files in lists.values() for file in files}
        names = [name for name in names if name not in lists]
        tables, unused = listings_among(names, index, hints), []
        for name in [name for name in names if _SPLIT_FILE_WORDS.intersection(words_in(Path(name).name))]:
            if splits := _splits_by_id(index.folder / name, [*filter(None, [given]), *tables.values()]):
                listed_in |= splits
                names.remove(name)
                tables.pop(name, None)
            elif name not in tables or not any(tables[name].splits()):
                unused.append(name)
        if unused:
            logger.warning(
                f"{shown(index.folder)}: the splits in {listed(unused, 3)} are not used. To keep to them, put the "
                "names of the test files in test_list.txt, one on each line."
            )
        return cls(list(tables.values()), listed_in, [name for name in names if name not in tables])

    def splits(self) -> dict[str, Split]:
        """`listed_in`, and the files that a table holds out, unless they lie in a split's folder."""
        held_out: dict[str, Split] = {}
        for listing in self.listings:
            if {"val", "test"}.intersection(splits := listing.splits()):
                for file, split in zip(listing.files, splits, strict=True):
                    if file and split in ("val", "test") and not split_of_folders(file):
                        held_out[file] = split
        return held_out | self.listed_in


def _splits_by_id(path: Path, listings: list[Listing]) -> dict[str, Split]:
    """From a table of ids and splits. The ids are those in the first column of a table that names the files."""
    if not is_table_file(path):
        return {}
    try:
        table = table_in(read_grid(path, Dialect(), Dialect()), None)
    except InputError:
        return {}
    if len(table.columns) != 2 or not (splits := _splits_in(table)):
        return {}
    split_of = dict(zip(table.columns[0].cells(), splits, strict=True))
    for listing in listings:
        if split_of.keys() <= set(ids := listing.table.columns[0].cells()):
            pairs = zip(listing.files, map(split_of.get, ids), strict=True)
            return {file: split for file, split in pairs if file and split}
    return {}


def _splits_in(table: Table) -> list[Split | None]:
    if found := split_column(table):
        return found[1]
    flags, words = table.columns[1].cells(), words_in(table.path.name)
    is_flag = table.header is None and set(flags) == {"0", "1"} and {"train", "test"} <= set(words)
    if not is_flag or flags.count("1") < _LEAST_TRAINING_SHARE * len(flags):
        return []
    logger.info(f"{table.path}: 1 is taken to mean the training split, and 0 the test split.")
    return ["train" if flag == "1" else "test" for flag in flags]
