"""Files that are one sample or one recording each: which label and split each has, by its folder, its name or a table."""

import logging
import shlex
from dataclasses import dataclass, replace

import numpy as np

from fulltilt.data import tags
from fulltilt.data.cells import listed, name_key, value_key, words_of
from fulltilt.data.discovery.class_folders import ClassFolders, are_parts
from fulltilt.data.discovery.file_index import FileIndex, masks_among
from fulltilt.data.discovery.folder import Folder
from fulltilt.data.discovery.groups import (
    found_in_names,
    groups_in,
    groups_of_files,
    is_named_as_people,
    with_likely_groups,
)
from fulltilt.data.discovery.label_columns import (
    LABEL_NAMES,
    choose_label,
    could_be_labels,
    is_flag,
    label_column,
    split_column,
)
from fulltilt.data.discovery.labels import format_of, with_labels
from fulltilt.data.discovery.listings import Listing, SideFiles, report_missing
from fulltilt.data.discovery.names import folder_of, split_named
from fulltilt.data.discovery.request import NoLabelsError, Request
from fulltilt.data.discovery.time_order import times_of
from fulltilt.data.formats.archives import shown
from fulltilt.data.formats.endings import FILE_KINDS, Kind, ending_of
from fulltilt.data.hints import BY_FOLDER, Hints
from fulltilt.data.manifest import Files, Manifest
from fulltilt.data.origin import Origin
from fulltilt.data.table import Column, Table
from fulltilt.data.terms import MAX_CLASSES, SPLITS, Split
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)


@dataclass
class _Row:
    file: str
    label: str
    split: Split | None
    group: str = ""
    time: float = 0


@dataclass(frozen=True)
class _Reading:
    """One way to label the files."""

    rows: list[_Row]
    origin: Origin
    subject: str  # names the labels in messages
    to_insist: str  # what the user does to train on these rows alone
    listings: tuple[Listing, ...] = ()
    group_column: str | None = None


def read_files(
    folder: Folder, kind: Kind, names: list[str], request: Request, given: tuple[str, Table] | None = None
) -> Manifest:
    """`given` is a table of them that the user gave as the data, with its name from the folder."""
    hints, known, noun = request.hints, request.known, FILE_KINDS.get(kind, "recordings")
    if hints.label != BY_FOLDER and (masks := set(masks_among(names)) if kind == "image" else ()):
        folder.leave_out(masks, "masks of other pictures")
        names = [name for name in names if name not in masks]
    index = FileIndex(folder.path, names)
    listing = given and Listing.of(*given, index, hints.header)
    if not names or (given and not listing):
        subject = f"{given[1].source} names" if given else f"{folder.path} has"
        raise InputError(f"{subject} no {noun}. Give data of the kind that the model is for.")
    if known and not request.needs_labels:
        chosen = _listed_files(listing) if listing else _to_predict(folder, index, request)
        folder.use(chosen)
        return Manifest.of(known, Files(folder.path, chosen))
    beside, origin = SideFiles.among(folder, index, request, listing), known or Origin(kind=kind)
    folders = ClassFolders(folder.path, () if listing else names)
    if pattern := hints.label_from or (not listing and origin.label_from):
        reading = _by_pattern(folder, names, replace(origin, label_from=pattern))
    elif listing or _tables_have_the_labels(beside, folders, request):
        reading = _by_tables(_with_labels(beside.listings, listing, request), origin, request)
    else:
        reading = _by_folders(folder, folders, beside, origin, request, noun)
    if not known and not listing:
        _require_no_rival(folder, index, beside, reading, hints, noun)
    rows = _with_splits(folder, reading.rows, beside.listed_in if reading.listings else beside.held_out())
    folder.use([row.file for row in rows] + [each.name for each in reading.listings])
    folder.leave_out(names, f"{noun} with no label")
    return _manifest(folder, rows, reading, request)


def _listed_files(listing: Listing) -> list[str]:
    if missing := [cell for cell, file in zip(listing.column.texts(), listing.files, strict=True) if file is None]:
        raise InputError(
            f"{listing.table.source} names files that are missing: {listed(missing, 5)}. Remove their rows."
        )
    return list(filter(None, listing.files))


def _to_predict(folder: Folder, index: FileIndex, request: Request) -> list[str]:
    """The test split if there is one, and otherwise every file."""
    try:
        split_of = SideFiles.among(folder, index, request, None).held_out()
    except InputError as error:  # predicting needs no table
        logger.warning(f"{shown(str(error))} Any splits in it are not used.")
        split_of = {}
    split_of = ClassFolders(folder.path, index.names).split_of | split_of
    if test := [name for name, split in split_of.items() if split == "test"]:
        folder.leave_out(index.names, "files outside the test split")
    return sorted(test or index.names)


def _by_pattern(folder: Folder, names: list[str], origin: Origin) -> _Reading:
    labels = found_in_names(names, pattern := str(origin.label_from), "--label-from")
    rows = [_Row(name, label, None) for name, label in zip(names, labels, strict=True) if label]
    if not rows:
        raise NoLabelsError(
            f"--label-from {pattern!r} matches no path in {folder.path}, such as {names[0]}. Give a regular "
            "expression with the label in brackets, such as '([a-z]+)_' for cat_12.jpg."
        )
    return _Reading(rows, origin, f"{shown(folder.path)}: the match of {pattern!r}", "move the others away")


def _by_folders(
    folder: Folder, folders: ClassFolders, beside: SideFiles, origin: Origin, request: Request, noun: str
) -> _Reading:
    hints = request.hints
    if not folders.classes:
        raise NoLabelsError(
            f"{folder.path} has {noun} but no class folders, so they have no labels. Put them in a folder for each "
            "class, or take the labels from their names with --label-from REGEX, or fill in the table that `fulltilt "
            "inspect` writes with --manifest FILE.csv."
            + " To learn from a table instead, give --kind table."
            * bool(beside.other_tables)
        )
    if not request.known and hints.label != BY_FOLDER:
        folders.require_classes()
    if len(folders.classes) > MAX_CLASSES:
        raise InputError(
            f"{folder.path} has {len(folders.classes):,} class folders, over the limit of {MAX_CLASSES:,}. "
            "Check that each folder is a class, not a sample."
        )
    if origin.kind in FILE_KINDS:
        request.warn_of_unused_flags(folder.path, noun, *["label"] * (hints.label == BY_FOLDER))
    if not request.known:
        logger.info(
            f"{shown(folder.path)}: the folders are the classes. --label-from takes them from the files' names."
        )
    rows = {file: _Row(file, label, folders.split_of.get(file)) for file, label in folders.class_of.items()}
    # Some sets have class folders for training, and a table with the same classes for a flat folder of the rest.
    spelling = {value_key(label): label for label in folders.classes}
    for listing in (each for each in beside.listings if each.split in ("val", "test")):
        fitting = [
            each
            for each in listing.table.columns
            if 1 < len(keys := each.key_counts()) and keys.keys() <= spelling.keys()
        ]
        if (
            len(named := [column for column in fitting if LABEL_NAMES.intersection(words_of(column.name))] or fitting)
            == 1
        ):
            logger.info(f"{listing.table.source}: {named[0].name!r} gives the labels of the {listing.split} split.")
            for file, label in zip(listing.files, map(value_key, named[0].texts()), strict=True):
                if file and label in spelling:
                    rows.setdefault(file, _Row(file, spelling[label], listing.split))
            folder.use([listing.name])
    return _Reading(
        list(rows.values()), origin, f"{shown(folder.path)}: the folder's name", f"give --label {BY_FOLDER}"
    )


def _tables_have_the_labels(beside: SideFiles, folders: ClassFolders, request: Request) -> bool:
    """Stops if both they and the folders could."""
    hints, known, listings = request.hints, request.known, beside.listings
    if not listings or hints.label == BY_FOLDER:
        return False
    if known:
        return any(each.table.find(known.label_column or "/") for each in listings) or not folders.classes
    if (
        hints.label
        or hints.task in ("regression", "multi-label")
        or len(folders.classes) < 2
        or are_parts(folders.classes)
    ):
        return True
    for listing in listings:
        classes, table = [folders.class_of.get(file or "") for file in listing.files], listing.table
        columns = [column for column in _other_columns(listing, hints) if any(classes)]
        if listing.is_manifest and (label := table.find("label")):
            columns = [label]
        for column in filter(could_be_labels, columns):
            pairs = {
                pair for pair in zip(classes, column.texts(), strict=True) if pair[0] and not column.is_gap(pair[1])
            }
            if len(pairs) == len(dict(pairs)) == len({label for _, label in pairs}):  # the same classes
                return bool(split_column(table) or table.find(hints.group or "/") or listing.is_manifest)
        # A column of other values for each file, such as its number, is no rival, nor is one with the same for all.
        if rivals := [
            each for each in columns if 1 < len(each.counts) < len(table) and listing.split not in ("val", "test")
        ]:
            rivals.sort(
                key=lambda column: not (could_be_labels(column), name_key(column.name) in LABEL_NAMES) >= (True, True)
            )
            raise InputError(
                f"{table.source}: its column {rivals[0].name!r} gives other labels than the folders do "
                f"({listed(folders.classes, 4)}). Choose with --label {rivals[0].name!r} or --label {BY_FOLDER}."
            )
    return False


def _other_columns(listing: Listing, hints: Hints) -> list[Column]:
    """Those that could hold the labels."""
    table, splits = listing.table, split_column(listing.table)
    taken = [listing.column, splits and splits[0], *map(table.find, (*hints.ignore, "fold", hints.group or "/"))]
    return [column for column in table.columns if column not in taken]


def _with_labels(listings: list[Listing], given: Listing | None, request: Request) -> list[Listing]:
    """The tables to read, with those for training first. Several of one split must each name other files."""
    if given:  # train.csv brings val.csv and test.csv along
        has_partners = given.split in ("train", None) and not given.is_manifest
        listings = [given, *(each for each in listings if has_partners and each.split in ("val", "test"))]
    wanted = request.known.label_column if request.known else request.hints.label
    order = {"train": 0, None: 1, "val": 2, "test": 3}
    chosen, named_by = list[Listing](), dict[str | None, Listing]()
    for listing in sorted(listings, key=lambda each: (order[each.split], not (wanted and each.table.find(wanted)))):
        rival = next((named_by[file] for file in listing.files if file and file in named_by), None)
        if rival is None or listing.split in ("val", "test"):
            chosen.append(listing)
            named_by |= dict.fromkeys(listing.files, listing)
        elif rival.split == listing.split and rival.name.partition(".")[0] != listing.name.partition(".")[0]:
            if not wanted or listing.table.find(wanted):
                raise InputError(
                    f"Several tables name these files: {rival.table.source}, {listing.table.source}. "
                    "Give the one with the labels as the data."
                )
    return chosen


def _by_tables(listings: list[Listing], origin: Origin, request: Request) -> _Reading:
    hints, first = request.hints, listings[0]
    if not (request.known and all(map(first.table.find, origin.label_columns or ["/"]))):
        others = _other_columns(first, hints)
        usual = others if len(others) == 1 or (others and all(map(is_flag, others))) else []
        usual = [label] if first.is_manifest and (label := first.table.find("label")) else usual
        ignored = [column for column in first.table.columns if column not in others]
        asked = replace(hints, task=origin.label_format.task) if request.known else hints
        name, label_format = choose_label(first.table, asked, ignored, usual)
        origin = replace(origin, label_column=name, label_format=label_format)
        origin = origin if request.known else replace(origin, dialect=first.table.dialect)
    group = first.table.find(hints.group or ("group" if first.is_manifest else "/"))
    people = next((column for column in first.table.columns if is_named_as_people(column.name)), None)
    group_column = next((each.name for each in (group, people) if each and each.counts), None)
    rows: dict[object, _Row] = {}
    for listing in listings:
        table = listing.table
        if not all(map(table.find, origin.label_columns)) or not (column := label_column(table, origin)).counts:
            logger.warning(f"{table.source} has no labels, so it is not used. Its files can be predicted.")
            continue
        logger.info(
            f"{table.source}: {listing.column.name!r} names the files, and {listed(map(repr, origin.label_columns), 4)} gives their labels."
        )
        report_missing(table.source, listing.column.texts(), listing.files)
        member_of = table.find(group_column or "/")
        groups = groups_in(member_of).tolist() if member_of else [""] * len(table)
        times = (
            times_of(table, _other_columns(listing, hints), hints) if listing is first and not request.known else None
        )
        for place, (file, label, split) in enumerate(zip(listing.files, column.texts(), listing.splits, strict=True)):
            if not file:
                continue
            row = _Row(file, label, split, groups[place], 0 if times is None else times[place])
            if origin.label_format.task == "multi-label" and file in rows:  # a file may have a row for each of its tags
                both = (tags.split_tags(each, origin.label_format.separator) for each in (rows[file].label, label))
                row.label = tags.joined(tag for each in both for tag in each)
            rows[file if origin.label_format.task == "multi-label" else (file, label)] = row
    if not rows:
        raise NoLabelsError(f"{first.table.source} has no labels in a column {origin.label_column!r}. Add them.")
    subject, to_insist = (
        f"{first.table.source}: column {origin.label_column!r}",
        f"give {first.table.source} as the data",
    )
    return _Reading(list(rows.values()), origin, subject, to_insist, tuple(listings), group_column)


def _require_no_rival(
    folder: Folder, index: FileIndex, beside: SideFiles, reading: _Reading, hints: Hints, noun: str
) -> None:
    """Stops if this reading leaves out most of the files, or something that may well be their labels or the data."""
    if hints.label == BY_FOLDER:
        return
    labelled = {row.file for row in reading.rows}
    others = [name for name in index.names if name not in labelled and split_named(folder_of(name)) in (None, "train")]
    tested = {file for file, split in beside.held_out().items() if split != "train"}
    others = [name for name in others if name not in tested]
    if len(others) > len(labelled):
        raise InputError(
            f"{reading.subject} labels only {len(labelled):,} of {len(index.names):,} {noun}, and not {listed(others, 3)}. "
            f"Label the rest, or {reading.to_insist} to train on these alone."
        )
    if reading.listings or hints.label_from:
        return
    for name, cause in beside.unread.items():
        raise InputError(
            f"{folder.path / name} names these {noun}, and may hold their labels, but is not read. {cause} Give a table "
            f"of their names and labels as the data or, if the folders are the classes, give --label {BY_FOLDER}."
        )
    for name, table in beside.other_tables.items() if hints.kind is None else ():
        if len(table) > max(20, 2 * len(index.names)) and table.cells.num_columns > 1 and ending_of(name) != "txt":
            raise InputError(
                f"{folder.path} has {len(index.names):,} {noun} and a table of {len(table):,} rows. Choose with "
                f"--kind {reading.origin.kind}, or give {shlex.quote(table.source)} as the data."
            )


def _with_splits(folder: Folder, rows: list[_Row], listed_in: dict[str, Split]) -> list[_Row]:
    by_folders = [
        split_named(folder_of(row.file)) if row.split is None and row.label not in row.file.split("/") else None
        for row in rows
    ]
    for row, split in zip(rows, by_folders, strict=True) if "train" in by_folders else ():
        row.split = row.split or split
    if "train" in listed_in.values():
        unlisted = {row.file for row in rows if row.file not in listed_in and row.split in (None, "train")}
        folder.leave_out(unlisted, "files that no list names")
        rows = [row for row in rows if row.file not in unlisted]
    return [replace(row, split=listed_in[row.file]) if row.file in listed_in else row for row in rows]


def _manifest(folder: Folder, rows: list[_Row], reading: _Reading, request: Request) -> Manifest:
    hints, origin, names = request.hints, reading.origin, [row.file for row in rows]
    is_by_folder = not reading.listings and not origin.label_from
    is_exact = is_by_folder or origin.label_format.flags or any(each.table.declared for each in reading.listings)
    column = Column.of(origin.label_column or "label", [row.label for row in rows], "categories" if is_exact else None)
    if not request.known and not reading.listings:
        origin = replace(origin, label_format=format_of(column, hints.task))
    splits = np.array([SPLITS.index(row.split or "train") for row in rows], np.int8)
    manifest = Manifest.of(origin, Files(folder.path, names, has_short_names=True), splits=splits)
    if any(row.time for row in rows):
        manifest = replace(manifest, times=np.array([row.time for row in rows]))
    people = [Column.of(reading.group_column, [row.group for row in rows])] if reading.group_column else []
    if people and name_key(people[0].name) == name_key(hints.group or "group"):
        manifest = replace(manifest, groups=groups_in(people[0]))
    elif hints.group:
        manifest = replace(manifest, groups=groups_of_files(names, hints.group, manifest.source))
    manifest = replace(
        manifest, labels=np.array(column.texts()) if not is_by_folder else np.array([row.label for row in rows])
    )
    manifest = manifest if request.known else with_likely_groups(manifest, people, names)
    if not is_by_folder or origin.label_format.task != "classification":
        manifest = with_labels(manifest, column, request, reading.subject)
    # Each class's files lie together, as in class folders.
    labels = manifest.labels.astype(str)
    keys = list(zip(manifest.splits.tolist(), labels.tolist(), strict=True))
    first = {key: place for place, key in enumerate(dict.fromkeys(keys))}
    manifest = manifest if origin.label_format.task == "regression" else replace(manifest, labels=labels)
    return manifest.select(np.argsort([first[key] for key in keys], kind="stable"))
