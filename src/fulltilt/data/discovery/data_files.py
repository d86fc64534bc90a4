"""Tables, signal files and arrays that hold many samples each: one file, or a folder with some for each split."""

import logging
import os
from dataclasses import replace
from pathlib import Path

from fulltilt.data.cells import listed
from fulltilt.data.discovery.arrays import read_arrays, read_ts_file
from fulltilt.data.discovery.folder import Folder
from fulltilt.data.discovery.groups import groups_in, with_likely_groups
from fulltilt.data.discovery.layout import find_table
from fulltilt.data.discovery.named_files import read_named_files
from fulltilt.data.discovery.names import PERSON_WORDS, is_note, most_held_out, split_named, words_in
from fulltilt.data.discovery.recording_files import read_one_recording, read_recording_folder
from fulltilt.data.discovery.request import NoLabelsError, Request
from fulltilt.data.discovery.rows import looks_like_signals, read_rows
from fulltilt.data.discovery.split_files import (
    are_shards,
    columns_beside,
    file_beside,
    files_by_split,
    joined_shards,
    labels_beside,
    partners_of,
    require_every_shard,
    require_training_file,
    with_columns,
)
from fulltilt.data.formats.archives import shown
from fulltilt.data.formats.arrays import load_arrays
from fulltilt.data.formats.endings import UNREAD_FORMATS, ending_of, form_by_ending
from fulltilt.data.formats.recordings import RECORDING_FORMATS
from fulltilt.data.manifest import Files, Manifest, Values
from fulltilt.data.table import Table
from fulltilt.data.terms import SPLIT_NOUNS, Split
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)


def data_files_in(folder: Folder) -> list[str]:
    """JSON often describes the data, and ARFF repeats a .ts file, so those count only where they are alone."""
    names = [name for name in folder.of_form("ts", "table", "arrays", "recording") if not is_note(name)]
    seconds = ("json", "arff") if folder.of_form("ts") else ("json",)
    return [name for name in names if ending_of(name) not in seconds] or names


def read_data_folder(folder: Folder, request: Request) -> Manifest:
    names = data_files_in(folder)
    splits = files_by_split(names)
    is_one_table = bool(splits) and not request.window and all(map(are_shards, splits.values()))
    if not is_one_table and (recordings := read_recording_folder(folder, request)):
        return recordings
    if not splits:
        unread = next((name for name in folder.names if ending_of(name) in UNREAD_FORMATS), None)
        raise (
            unread_format(folder.path / unread)
            if unread
            else InputError(
                f"{folder.path} has no pictures, clips, IDX files, tables, signals or arrays"
                + (f", but only files such as {folder.names[0]}" if folder.names else "")
                + ". Give a folder with a subfolder for each class, a file such as a .csv, or --window N for logs."
            )
        )
    if not request.known:
        require_training_file(folder.path, splits)
    wanted = [most_held_out(splits)] if request.known else list(splits)
    files = {split: _files_of_one_table(folder, splits[split], split) for split in wanted}
    if request.known:
        manifest = read_data_file(files[wanted[0]], request, folder.path)
        return manifest if wanted == ["train"] else manifest.as_split(wanted[0])
    return _with_held_out(read_data_file(files.pop("train"), request, folder.path), files, request, folder.path)


def read_file_with_partners(path: Path, request: Request, cells: Table | None = None) -> Manifest:
    """Signals' and UCI's files come in pairs, of which the one for training is given."""
    manifest = read_data_file([path], request, path.parent, cells)
    has_partners = not request.known and (
        manifest.origin.kind == "signal" or path.suffix == ".data" or labels_beside(path)
    )
    partners = {split: [file] for split, file in partners_of(path).items()} if has_partners else {}
    return _with_held_out(manifest, partners, request, path.parent)


def read_data_file(paths: list[Path], request: Request, top: Path, cells: Table | None = None) -> Manifest:
    """Several paths are the shards of a table below `top`."""
    path, known, form = paths[0], request.known, form_by_ending(paths[0].name)
    is_recording = known.is_recording if known else bool(request.window)
    if form == "ts":
        return read_ts_file(path, request)
    labels = labels_beside(path) if request.needs_labels and len(paths) == 1 else None
    if form == "arrays" and not (is_recording and ending_of(path.name) == "mat"):
        arrays = load_arrays(path)
        if labels and len(own := load_arrays(labels)) == len(arrays) == 1:
            arrays = {"x": arrays.popitem()[1], "y": own.popitem()[1]}
        return read_arrays(arrays, shown(path), request)
    if form == "recording" and not is_recording:
        raise InputError(
            f"{path} is a recording in {RECORDING_FORMATS[ending_of(path.name)]}. Give --window N to learn from its "
            "annotations, or put each such recording in a folder for its class."
        )
    if len(paths) > 1 and not is_recording:
        return read_rows(_table_of_shards(paths, request, top), request)
    cells = cells or request.read_cells(path)
    if len(paths) == 1 and (named := read_named_files(path, cells, request)):
        return named
    if is_recording:
        return read_one_recording(cells, request)
    table = _table_in(cells, request, labelled=request.needs_labels and not labels)
    return _with_labels_beside(table, path, labels, request) if labels else read_rows(table, request)


def _table_in(cells: Table, request: Request, *, labelled: bool) -> Table:
    return find_table(cells, None if request.known else request.hints.header, request.known, labelled)


def _table_of_shards(paths: list[Path], request: Request, top: Path) -> Table:
    shards = {path.relative_to(top).as_posix(): request.read_cells(path) for path in paths}
    # A program that writes in parallel leaves some with nothing but a header.
    shards = {name: cells for name, cells in shards.items() if len(cells) > (cells.header is None)} or shards
    tables = [_table_in(cells, request, labelled=request.needs_labels) for cells in shards.values()]
    source = shown(Path(os.path.commonpath(paths), f"{split_named(paths[0].name) or ''}*{paths[0].suffix}"))
    return joined_shards(tables, list(shards), source)


def unread_format(path: Path) -> InputError:
    ending = ending_of(path.name)
    return InputError(
        f"{path}: {UNREAD_FORMATS[ending]} files (.{ending}) are not read. Save the data as CSV, Parquet, .xlsx, .npz "
        "or .mat, or as pictures or clips."
    )


def _files_of_one_table(folder: Folder, names: list[str], split: Split) -> list[Path]:
    paths = [folder.path / name for name in names]
    if not are_shards(names):
        # The plainest name wins, since acc_x.txt and acc_y.txt may lie beside X.txt and y.txt.
        pairs = [(path, labels) for path in paths[:100] if (labels := labels_beside(path))]
        for path, labels in sorted(pairs, key=lambda pair: len(words_in(pair[0].name)))[:1]:
            paths = [path]
            folder.use(
                each.relative_to(folder.path).as_posix() for each in (labels, file_beside(path, PERSON_WORDS)) if each
            )
        if len(paths) > 1:
            raise InputError(
                f"{folder.path} has several files that could be the {split} data: {listed(names, 6)}. Give one of them "
                "as the data. If each is a recording with a column of labels, give --window N; if with its label in "
                "its name, --label-from REGEX."
            )
    require_every_shard(folder.path, names)
    folder.use(path.relative_to(folder.path).as_posix() for path in paths)
    return paths


def _with_held_out(manifest: Manifest, files: dict[Split, list[Path]], request: Request, top: Path) -> Manifest:
    for split, paths in files.items() if not isinstance(manifest.inputs[0], Files) else ():  # those found their own
        try:
            held_out = read_data_file(paths, request.to_score(manifest.origin), top)
        except NoLabelsError:  # as in competitions
            logger.warning(
                f"{shown(paths[0])} has no labels, so it is not used as the {split} split. It can be predicted."
            )
        else:
            logger.info(f"{held_out.source}: {len(held_out):,} {SPLIT_NOUNS[split]} samples.")
            manifest = manifest.followed_by(held_out.as_split(split))
    return manifest


def _with_labels_beside(table: Table, path: Path, labels: Path, request: Request) -> Manifest:
    """A third file may say whom each row comes from, as subject_train.txt does."""
    hints, known, inputs = request.hints, request.known, table
    if table.header and all(map(table.find, known.label_columns if known else [hints.label or "label"])):
        return read_rows(table, request)
    table = with_columns(inputs, columns_beside(inputs, labels, request))
    logger.info(f"{table.source}: the labels are in {labels.name}.")
    added = [column.name for column in table.columns[len(inputs.columns) :]]
    group_file = file_beside(path, words_in(hints.group) if hints.group else PERSON_WORDS)
    hints = replace(hints, label=hints.label or ",".join(added), group=None if group_file else hints.group)
    hints = hints if hints.kind or known else replace(hints, kind="signal" if looks_like_signals(inputs) else "table")
    manifest = read_rows(table, replace(request, hints=hints))
    if group_file is None:
        return manifest
    (values,) = manifest.inputs
    assert isinstance(values, Values)
    people = columns_beside(inputs, group_file, request)[-1]
    name = next((word for word in words_in(group_file.name) if word in PERSON_WORDS), "")
    people = replace(
        people, name=name, cells=people.cells if values.places is None else people.cells.take(values.places)
    )
    return (
        replace(manifest, groups=groups_in(people)) if request.hints.group else with_likely_groups(manifest, [people])
    )
