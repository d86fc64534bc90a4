"""Which files make up each split of a table or of arrays: shards, and labels in a file of their own."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from fulltilt.data.discovery.folder import entries_of
from fulltilt.data.discovery.layout import find_table
from fulltilt.data.discovery.names import LABEL_WORDS, SPLIT_WORDS, file_of, split_named, words_in
from fulltilt.data.discovery.request import Request
from fulltilt.data.formats.endings import FORM_OF, ending_of, form_by_ending
from fulltilt.data.table import Column, Table, check_size, unnamed
from fulltilt.data.terms import Split
from fulltilt.errors import InputError

_INPUT_WORDS = {"x", "data", "features", "inputs", "values", "images", "signals"}
_SHARD = re.compile(
    r"\d+[-_]of[-_](\d+)|(?:part|shard|chunk)[-_.]?\d+|(?:train|val|valid|test)[-_]?\d+\.", re.IGNORECASE
)
_PARTITION = re.compile(r"([^/=]+)=([^/]*)/")  # as Spark and Arrow name the folders of one table


def files_by_split(names: list[str]) -> dict[Split, list[str]]:
    """Files with no split in their names are for training, unless others are. Of several formats, the first counts."""
    order, by_stem = list(FORM_OF), dict[str, str]()
    for name in sorted(
        names, key=lambda name: (order.index(ending) if (ending := ending_of(name)) in order else len(order), name)
    ):
        by_stem.setdefault(
            f"{name.lower().removesuffix('.gz').removesuffix('.' + ending_of(name))} {split_named(name)}", name
        )
    found: dict[Split | None, list[str]] = defaultdict(list)
    for name in by_stem.values():
        found[split_named(name)].append(name)
    if (others := found.pop(None, [])) and "train" not in found:
        found["train"] = [name for name in others if ending_of(name) != "txt"] or others
    return {split: sorted(alike) for split, alike in found.items() if split}


def are_shards(names: Collection[str]) -> bool:
    is_typed = all(ending_of(name) == "parquet" for name in names) and any(map(_PARTITION.search, names))
    return is_typed or all(form_by_ending(name) == "table" and _SHARD.search(file_of(name)) for name in names)


def require_training_file(folder: Path, splits: Collection[Split]) -> None:
    if "train" not in splits:
        raise InputError(f"{folder} has no training file. Put train in its name, or give the one file to train on.")


def require_every_shard(folder: Path, names: list[str]) -> None:
    if (declared := _SHARD.search(file_of(names[0]))) and declared[1] and int(declared[1]) > len(names):
        raise InputError(
            f"{folder} has {len(names)} of {int(declared[1])} shards like {names[0]}. Download the others, or give one "
            "file as the data."
        )


def partners_of(file: Path) -> dict[Split, Path]:
    """For a file such as Name_TRAIN.tsv, the files beside it that differ only in their split."""
    if file.suffix == ".data" and file.with_suffix(".test").is_file():  # as in the UCI repository
        return {"test": file.with_suffix(".test")}
    if split_named(file.name) != "train":
        return {}
    before, _, after = re.split(r"(train(?:ing)?)(?!.*train)", file.name.lower())
    names = {name.lower().removeprefix(before).removesuffix(after): name for name, _ in entries_of(file.parent)}
    pairs = ((SPLIT_WORDS.get(word), name) for word, name in names.items() if name.lower() == before + word + after)
    return {split: file.with_name(name) for split, name in pairs if split and split != "train"}


def labels_beside(file: Path) -> Path | None:
    """Beside a z, y is an axis."""
    return None if file_beside(file, ["z"]) else file_beside(file, LABEL_WORDS)


def file_beside(file: Path, words: Collection[str]) -> Path | None:
    """As y_train.txt is beside X_train.txt: named like it, with one of these words in place of any for inputs."""

    def words_of(name: str) -> list[str]:
        return [*words_in(stem := name.removesuffix(".gz").rpartition(".")[0]), *re.findall(r"\d+", stem)]

    own, form = sorted(word for word in words_of(file.name) if word not in _INPUT_WORDS), form_by_ending(file.name)
    for name, is_folder in entries_of(file.parent) if own or words_of(file.name) else ():
        if not is_folder and form_by_ending(name) == form and name != file.name:
            theirs = words_of(name)
            if len(rest := [word for word in theirs if word not in words]) < len(theirs) and sorted(rest) == own:
                return file.with_name(name)
    return None


def joined_shards(tables: list[Table], names: list[str], source: str) -> Table:
    """A folder named as in year=2024 adds that column."""
    first = tables[0]
    check_size(source, sum(map(len, tables)), len(first.columns))
    columns = []
    for place, column in enumerate(first.columns):
        alike = [table.find(column.name) if len(table.columns) == len(first.columns) else None for table in tables]
        if None in alike:
            other = tables[alike.index(None)]
            raise InputError(f"{other.source} has other columns than {first.source}. Give all shards the same ones.")
        parts = [each.cells for each in alike if each]
        parts = parts if len({part.type for part in parts}) == 1 else [each.text for each in alike if each]
        columns.append(
            Column(
                first.header[place] if first.header else "",
                pa.chunked_array([chunk for part in parts for chunk in part.chunks]),
                column.declared,
            )
        )
    counts, keys = list(map(len, tables)), [dict(_PARTITION.findall(name)) for name in names]
    for key in (key for key in keys[0] if not first.find(key)):
        columns.append(Column.of(key, np.repeat([each.get(key, "") for each in keys], counts).tolist()))
    return replace(
        Table.of_columns(source, columns),
        dialect=first.dialect,
        header=first.header and [column.name for column in columns],
        lines=np.concatenate([table.lines for table in tables]),
        shards=np.repeat(np.array([table.source for table in tables], object), counts),
    )


def columns_beside(table: Table, file: Path, request: Request) -> list[Column]:
    """Those of another file, row for row or by an id that both have."""
    cells = request.read_cells(file)
    rows = np.count_nonzero(cells.every_column[-1].filled())
    is_bare = rows == len(table) and not (table.header and table.find(cells.every_column[0].values[0]))
    other = find_table(cells, header=not is_bare)
    shared = [
        (own, column) for column in other.columns if other.header and table.header and (own := table.find(column.name))
    ]
    columns = [column for column in other.columns if column not in [each for _, each in shared]] or other.columns[-1:]
    if shared and len(columns) < len(other.columns):
        own_keys, their_keys = (list(zip(*(pair[side].texts() for pair in shared), strict=True)) for side in (0, 1))
        if len(row_of := {key: row for row, key in enumerate(their_keys)}) == len(other):
            places = pa.array([row_of.get(key) for key in own_keys], pa.int64())
            return [Column(each.name, each.text.take(places).fill_null(""), each.declared) for each in columns]
    if len(other) != len(table):
        raise InputError(
            f"{other.source} has {rows:,} lines, but {table.source} has {len(table):,} rows. Give each row a label."
        )
    return columns if other.header else [replace(each, name="") for each in columns]


def with_columns(table: Table, columns: list[Column]) -> Table:
    table.check_widths()
    own, names = table.columns, [column.name or f"label {place or ''}".strip() for place, column in enumerate(columns)]
    declared = {place: each.declared for place, each in enumerate([*own, *columns]) if each.declared}
    header = table.header and [*table.header[: len(own)], *names]
    cells, widths = unnamed([column.cells for column in (*own, *columns)]), np.full(len(table), len(own) + len(columns))
    return replace(table, cells=cells, header=header, declared=declared, widths=widths)
