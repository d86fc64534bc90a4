"""Files that are one sample or one recording each: which reading labels them, and whether it accounts for the rest."""

import logging
import shlex
from dataclasses import replace

import numpy as np

from fulltilt.data.cells import listed, name_key
from fulltilt.data.discovery import file_labels
from fulltilt.data.discovery.class_folders import ClassFolders, are_parts, are_people
from fulltilt.data.discovery.file_index import FileIndex, masks_among
from fulltilt.data.discovery.file_labels import Reading, Row
from fulltilt.data.discovery.folder import Folder
from fulltilt.data.discovery.groups import groups_in, groups_of_files, with_likely_groups
from fulltilt.data.discovery.label_columns import OUTCOME_NAMES, could_be_labels, split_column
from fulltilt.data.discovery.labels import format_of, with_labels
from fulltilt.data.discovery.listings import Listing, SideFiles
from fulltilt.data.discovery.names import folder_of, split_named
from fulltilt.data.discovery.request import Request
from fulltilt.data.formats.archives import shown
from fulltilt.data.formats.endings import FILE_KINDS, Kind, ending_of
from fulltilt.data.hints import BY_FOLDER, Hints
from fulltilt.data.manifest import Files, Manifest
from fulltilt.data.origin import Origin
from fulltilt.data.table import Column, Table
from fulltilt.data.terms import SPLITS, Split
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

Given = tuple[str, Table] | None  # a table of the files that the user gave as the data, with its name from the folder


def read_files(folder: Folder, kind: Kind, names: list[str], request: Request, given: Given = None) -> Manifest:
    hints, known, noun = request.hints, request.known, FILE_KINDS.get(kind, "recordings")
    may_have_masks = kind == "image" and hints.label != BY_FOLDER and not (given and given[1].declared)
    folder.leave_out(masks := set(masks_among(names) if may_have_masks else ()), "masks of other pictures")
    index = FileIndex(folder.path, (name for name in names if name not in masks))
    listing = given and Listing.of(*given, index, hints.header)
    if given and not listing:
        raise InputError(f"{given[1].source} names no {noun}. Give data of the kind that the model is for.")
    if known and not request.needs_labels:
        folder.use(chosen := _listed_files(listing) if listing else _to_predict(folder, index, request))
        return Manifest.of(known, Files(folder.path, chosen))
    beside, origin = SideFiles.among(folder, index, request, listing), known or Origin(kind=kind)
    folders = ClassFolders(folder.path, () if listing else index.names)
    if pattern := hints.label_from or (not listing and origin.label_from):
        reading = file_labels.by_pattern(index, replace(origin, label_from=pattern))
    elif listing or _tables_have_the_labels(beside.listings, folders, request):
        reading = file_labels.by_tables(beside.listings, listing, origin, request)
    else:
        reading = file_labels.by_folders(folder, folders, beside, origin, request)
    if not (known or listing or hints.label == BY_FOLDER):
        _require_no_rival(index, beside, reading, hints, noun)
    rows = _with_splits(folder, reading.rows, beside.listed_in if reading.listings else beside.held_out())
    folder.use([row.file for row in rows] + [each.name for each in reading.listings])
    folder.leave_out(index.names, f"{noun} with no label")
    return _manifest(Files(folder.path, [row.file for row in rows], has_short_names=True), rows, reading, request)


def _listed_files(listing: Listing) -> list[str]:
    if missing := [cell for cell, file in zip(listing.column.texts(), listing.files, strict=True) if file is None]:
        source = listing.table.source
        raise InputError(f"{source} names files that are missing: {listed(missing, 5)}. Remove their rows.")
    return list(filter(None, listing.files))


def _to_predict(folder: Folder, index: FileIndex, request: Request) -> list[str]:
    """The test split if there is one, and otherwise every file."""
    split_of = ClassFolders(folder.path, index.names).split_of
    try:
        split_of |= SideFiles.among(folder, index, request, None).held_out()
    except InputError as error:  # predicting needs no table
        logger.warning(f"{shown(str(error))} Any splits in it are not used.")
    if test := [name for name, split in split_of.items() if split == "test"]:
        folder.leave_out(index.names, "files outside the test split")
    return sorted(test or index.names)


def _tables_have_the_labels(listings: list[Listing], folders: ClassFolders, request: Request) -> bool:
    """Stops if both they and the folders could."""
    hints, known, classes = request.hints, request.known, folders.classes
    if not listings or hints.label == BY_FOLDER:
        return False
    if known:
        return not classes or any(each.table.find(name) for each in listings for name in known.label_columns)
    if hints.label or hints.task in ("regression", "multi-label") or len(classes) < 2:
        return True
    if are_parts(classes) or (are_people(classes) and not all(map(str.isdecimal, classes))):
        return True
    for listing in listings:
        table, of_files = listing.table, [folders.class_of.get(file or "") for file in listing.files]
        # Not a column with a value of its own for each file, such as its number, nor one with the same for all.
        rivals = [each for each in listing.label_options(hints) if any(of_files) and 1 < len(each.counts) < len(table)]
        for column in filter(could_be_labels, rivals):
            pairs = {
                pair for pair in zip(of_files, column.texts(), strict=True) if pair[0] and pair[1] in column.counts
            }
            if len(pairs) == len(dict(pairs)) == len({label for _, label in pairs}):  # the same classes
                return bool(split_column(table) or listing.group_column(hints) or listing.people([column.name]))
        if rivals and listing.split not in ("val", "test"):
            name = max(rivals, key=lambda each: (name_key(each.name) in OUTCOME_NAMES, could_be_labels(each))).name
            raise InputError(
                f"{table.source}: its column {name!r} gives other labels than the folders do ({listed(classes, 4)}). "
                f"Choose with --label {name!r} or --label {BY_FOLDER}."
            )
    return False


def _require_no_rival(index: FileIndex, beside: SideFiles, reading: Reading, hints: Hints, noun: str) -> None:
    """Stops if this reading leaves out most of the files, or something that may well be their labels or the data."""
    labelled, held_out = {row.file for row in reading.rows}, beside.held_out()
    others = [name for name in index.names if name not in labelled]
    others = [name for name in others if held_out.get(name, split_named(folder_of(name))) in (None, "train")]
    if len(others) > len(labelled):
        raise InputError(
            f"{reading.subject} labels only {len(labelled):,} of {len(index.names):,} {noun}, and not "
            f"{listed(others, 3)}. Label the rest, or {reading.to_insist} to train on these alone."
        )
    if reading.listings or hints.label_from:
        return
    for name, cause in beside.unread.items():
        raise InputError(
            f"{index.folder / name} names these {noun} and may hold their labels, but is not read. {cause} Give a "
            f"table of their names and labels as the data or, if the folders are the classes, give --label {BY_FOLDER}."
        )
    for name, table in beside.other_tables.items() if hints.kind is None else ():
        if len(table) > max(20, 2 * len(index.names)) and len(table.every_column) > 1 and ending_of(name) != "txt":
            raise InputError(
                f"{index.folder} has {len(index.names):,} {noun} and a table of {len(table):,} rows. Choose with "
                f"--kind {reading.origin.kind}, or give {shlex.quote(table.source)} as the data."
            )


def _with_splits(folder: Folder, rows: list[Row], listed_in: dict[str, Split]) -> list[Row]:
    """By a list, or else the row's own, or else by a folder that is not the file's class."""
    by_folders = [
        None if row.split or f"{row.label}/" in row.file else split_named(folder_of(row.file)) for row in rows
    ]
    has_training_list, has_training_folder, found = "train" in listed_in.values(), "train" in by_folders, []
    for row, by_folder in zip(rows, by_folders, strict=True):
        split = listed_in.get(row.file) or row.split or (by_folder if has_training_folder else None) or "train"
        if not has_training_list or split != "train" or row.file in listed_in:
            found.append(Row(row.file, row.label, split, row.group, row.time))
    folder.leave_out({row.file for row in rows}.difference(row.file for row in found), "files that no list names")
    return found


def _manifest(files: Files, rows: list[Row], reading: Reading, request: Request) -> Manifest:
    hints, origin = request.hints, reading.origin
    _, texts, splits, groups, times = zip(*rows, strict=True)
    is_by_folder = not reading.listings and not origin.label_from
    manifest = Manifest.of(origin, files, labels=np.array(texts), splits=np.array(list(map(SPLITS.index, splits))))
    people = [Column.of(reading.group_column, groups)] if reading.group_column else []
    if people and name_key(people[0].name) == name_key(hints.group or "group"):
        manifest = replace(manifest, groups=groups_in(people[0]))
    elif hints.group:
        manifest = replace(manifest, groups=groups_of_files(files.names, hints.group, manifest.source))
    if not request.known:
        manifest = with_likely_groups(
            replace(manifest, times=np.array(times) if any(times) else None), people, files.names
        )
    if not is_by_folder or (hints.task or origin.label_format.task) != "classification":
        is_exact = is_by_folder or origin.label_format.flags or any(each.table.declared for each in reading.listings)
        column = Column.of(origin.label_column or "label", texts, "categories" if is_exact else None)
        if not request.known and not reading.listings:
            manifest = replace(manifest, origin=replace(origin, label_format=format_of(column, hints.task)))
        manifest = with_labels(manifest, column, request, reading.subject)
    if manifest.origin.label_format.task == "classification":
        manifest = replace(manifest, labels=manifest.labels.astype(str))
    # Each class's files lie together, as in class folders.
    keys = list(zip(manifest.splits.tolist(), manifest.main_labels.tolist(), strict=True))
    first = {key: place for place, key in enumerate(dict.fromkeys(keys))}
    return manifest.select(np.argsort([first[key] for key in keys], kind="stable"))
