"""A manifest as a CSV file, which a user can edit and train on."""

import csv
import io
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from fulltilt.data import tags
from fulltilt.data.cells import as_plain_cell
from fulltilt.data.discovery.groups import groups_in
from fulltilt.data.discovery.label_columns import require_splits
from fulltilt.data.discovery.labels import with_labels
from fulltilt.data.discovery.names import split_named
from fulltilt.data.discovery.request import Request
from fulltilt.data.manifest import Manifest
from fulltilt.data.table import Column, Table
from fulltilt.data.terms import SPLITS, Split
from fulltilt.errors import InputError

COLUMNS = ("input", "label", "split", "group")
_IN_A_FILE = re.compile(r"(.+?)(?:(?::[^/\\:]*)?\[\d+\]|:\d+-\d+)")  # rows.csv[3], a.npz:x_test[3] or walk.csv:2-51


def as_csv(splits: Mapping[Split, Manifest], folder: Path) -> bytes:
    """`folder` is where the file will lie. A recording with one label has one row, however many windows it gives."""
    rows: dict[str, list[str]] = {}
    for split, manifest in splits.items():
        groups = [""] * len(manifest) if manifest.groups is None else manifest.groups.tolist()
        for index, (label, group) in enumerate(zip(_texts(manifest), groups, strict=True)):
            address = _from(folder, manifest.address_of(index))
            rows.setdefault(address, list(map(as_plain_cell, [address, label, split, group])))
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows([COLUMNS, *rows.values()])
    return text.getvalue().encode(errors="surrogateescape")


def read_listed_rows(
    path: Path, table: Table, request: Request, discover: Callable[[Path], Manifest]
) -> Manifest | None:
    """For a manifest of rows, arrays or windows. Their files are read as usual, and then labelled and divided anew."""
    inputs, labels = table.chosen("input", "--label"), table.chosen("label", "--label")
    matches = list(map(_IN_A_FILE.fullmatch, inputs.values))
    if not all(matches) or not (files := {path.parent / match[1] for match in matches if match}):
        return None
    source = Path(os.path.commonpath(files))
    found = discover(next(each for each in (source, *source.parents) if each.exists()))
    index_of = {_from(path.parent, found.address_of(index)): index for index in range(len(found))}
    if missing := [cell for cell in inputs.values if cell not in index_of]:
        raise InputError(
            f"{table.where_is(inputs, missing[0])}: there is no sample {missing[0]}. Give the flags that the manifest "
            "was written with, or write it again."
        )
    indices = np.array([index_of[cell] for cell in inputs.texts()])
    manifest = found.select(indices)
    if not request.needs_labels:
        return manifest
    if (
        not request.known
        and request.hints.label is None
        and np.mean(np.array(_texts(manifest)) != labels.texts()) > 0.5
    ):
        raise InputError(
            f"{table.source} has other labels than {found.source} has in {found.origin.label_column!r}. Give --label "
            "the column that they came from, so that the model does not read it."
        )
    if splits := table.find("split"):
        require_splits(table, splits)
        places = np.array([SPLITS.index(split_named(value) or "train") for value in splits.values], np.int8)
        manifest = replace(manifest, splits=places[splits.codes])
    if (groups := table.find("group")) and groups.counts:
        manifest = replace(manifest, groups=groups_in(groups))
    origin = manifest.origin
    if origin.label_format.task != "classification":  # the manifest writes numbers and tags in its own way
        written = replace(origin.label_format, unit="", decimal=".", separator="|", flags=())
        manifest = replace(manifest, origin=replace(origin, label_format=written))
    manifest = with_labels(manifest, Column(labels.name, labels.cells, "text"), request, table.source)
    manifest = replace(manifest, origin=replace(manifest.origin, label_format=origin.label_format))
    return manifest.select(np.argsort(manifest.rows, kind="stable"))


def _texts(manifest: Manifest) -> list[str]:
    if manifest.labels.ndim > 1:
        return ["|".join(map(str, numbers)) for numbers in manifest.labels.tolist()]
    are_tags = manifest.origin.label_format.task == "multi-label"
    return ["|".join(tags.tags_in(label)) if are_tags else str(label) for label in manifest.labels.tolist()]


def _from(folder: Path, address: str) -> str:
    try:
        return os.path.relpath(address, folder).replace(os.sep, "/")
    except ValueError:  # on another drive
        return Path(address).absolute().as_posix()
