"""The three ways in which files get their labels: by their paths, their folders, or the tables that name them."""

import logging
from dataclasses import dataclass, replace
from itertools import repeat
from typing import NamedTuple

from fulltilt.data import tags
from fulltilt.data.cells import listed, value_key, words_of
from fulltilt.data.discovery.class_folders import ClassFolders
from fulltilt.data.discovery.file_index import FileIndex
from fulltilt.data.discovery.folder import Folder
from fulltilt.data.discovery.groups import found_in_names, groups_in
from fulltilt.data.discovery.label_columns import LABEL_NAMES, choose_label, is_flag, label_column
from fulltilt.data.discovery.listings import Listing, SideFiles, report_missing
from fulltilt.data.discovery.request import NoLabelsError, Request
from fulltilt.data.discovery.time_order import times_of
from fulltilt.data.formats.archives import shown
from fulltilt.data.formats.endings import FILE_KINDS
from fulltilt.data.hints import BY_FOLDER
from fulltilt.data.origin import Origin
from fulltilt.data.terms import MAX_CLASSES, Split
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)


class Row(NamedTuple):
    file: str
    label: str
    split: Split | None = None
    group: str = ""
    time: float = 0


@dataclass(frozen=True)
class Reading:
    rows: list[Row]
    origin: Origin
    subject: str  # names the labels in messages
    to_insist: str  # what the user does to train on these rows alone
    listings: tuple[Listing, ...] = ()
    group_column: str | None = None


def by_pattern(index: FileIndex, origin: Origin) -> Reading:
    labels = found_in_names(index.names, pattern := str(origin.label_from), "--label-from")
    if not (rows := [Row(name, label) for name, label in zip(index.names, labels, strict=True) if label]):
        raise NoLabelsError(
            f"--label-from {pattern!r} matches no path in {index.folder}, such as {next(iter(index.names))}. Give a "
            "regular expression with the label in brackets, such as '([a-z]+)_[0-9]' for cat_12.jpg."
        )
    return Reading(rows, origin, f"{shown(index.folder)}: the match of {pattern!r}", "move them away")


def by_folders(folder: Folder, folders: ClassFolders, beside: SideFiles, origin: Origin, request: Request) -> Reading:
    noun, is_asked = FILE_KINDS.get(origin.kind, "recordings"), request.hints.label == BY_FOLDER
    if len(folders.classes) < (1 if request.known else 2):
        found = f"only one class folder, {listed(folders.classes)}" if folders.classes else "no class folders"
        raise NoLabelsError(
            f"{folder.path} has {noun} but {found}, so they have no labels. Put them in a folder for each "
            "class, take the labels from their names with --label-from REGEX, or fill in the table that `fulltilt "
            "inspect --manifest FILE.csv` writes."
            + " For a table there, give --kind table."
            * bool(beside.other_tables)
        )
    if len(folders.classes) > MAX_CLASSES:
        raise InputError(
            f"{folder.path} has {len(folders.classes):,} class folders, over the limit of {MAX_CLASSES:,}. "
            "Check that each folder is a class, not a sample."
        )
    if not request.known and not is_asked:
        folders.require_classes()
        logger.info(f"{shown(folder.path)}: the folders are the classes. --label-from takes them from the names.")
    if origin.kind in FILE_KINDS:
        request.warn_of_unused_flags(folder.path, noun, *["label"] * is_asked)
    rows = {file: Row(file, label, folders.split_of.get(file)) for file, label in folders.class_of.items()}
    # Some sets have class folders for training, and a table with the same classes for a flat folder of the rest.
    spelling = {value_key(label): label for label in folders.classes}
    for listing in (each for each in beside.listings if each.split in ("val", "test")):
        fitting = [
            each for each in listing.table.columns if each.counts and each.key_counts().keys() <= spelling.keys()
        ]
        if len(named := [each for each in fitting if LABEL_NAMES.intersection(words_of(each.name))] or fitting) == 1:
            logger.info(f"{listing.table.source}: {named[0].name!r} gives the labels of the {listing.split} split.")
            pairs = zip(listing.files, (spelling.get(value_key(text)) for text in named[0].texts()), strict=True)
            rows = {file: Row(file, label, listing.split) for file, label in pairs if file and label} | rows
            folder.use([listing.name])
    subject = f"{shown(folder.path)}: the folder's name"
    return Reading(list(rows.values()), origin, subject, f"give --label {BY_FOLDER}")


def by_tables(listings: list[Listing], given: Listing | None, origin: Origin, request: Request) -> Reading:
    first, *_ = listings = _those_to_read(listings, given, request)
    hints, source, rows = request.hints, first.table.source, dict[object, Row]()
    if not (origin.label_columns and all(map(first.table.find, origin.label_columns))):
        origin = _with_label_of(first, origin, request)
    people = first.group_column(hints) or first.people(origin.label_columns)
    for listing in listings:
        table, form = listing.table, origin.label_format
        if not all(map(table.find, origin.label_columns)) or not (labels := label_column(table, origin)).counts:
            logger.warning(f"{table.source} has no labels, so it is not used. Its files can be predicted.")
            continue
        columns = listed(map(repr, origin.label_columns), 4)
        logger.info(f"{table.source}: {listing.column.name!r} names the files, whose labels are in {columns}.")
        report_missing(table.source, listing.column.texts(), listing.files)
        groups = groups_in(column).tolist() if people and (column := table.find(people.name)) else repeat("")
        times = times_of(table, table.outer_columns, hints) if listing is first and not request.known else None
        files = (file or "" for file in listing.files)
        for row in map(Row, files, labels.texts(), listing.splits, groups, repeat(0) if times is None else times):
            file = row.file
            if form.task == "multi-label" and file in rows:  # a file may have a row for each of its tags
                both = (tag for each in (rows[file], row) for tag in tags.split_tags(each.label, form.separator))
                row = row._replace(label=tags.joined(both))
            rows[file if form.task == "multi-label" else (file, row.label)] = row
    if not (found := [row for row in rows.values() if row.file]):
        raise NoLabelsError(f"{source} has no labels in a column {origin.label_column!r}. Add them.")
    if not (request.known or hints.task) and len(found) > 1.1 * len({row.file for row in found}):
        raise InputError(
            f"{source} gives many files several labels. Give --task multi-label to predict them all, or --task "
            "classification to learn from each row."
        )
    subject, group_column = f"{source}: column {origin.label_column!r}", people.name if people else None
    return Reading(found, origin, subject, f"give {source} as the data", tuple(listings), group_column)


def _those_to_read(listings: list[Listing], given: Listing | None, request: Request) -> list[Listing]:
    """With those for training first. Several of one split must each name other files."""
    if given:  # train.csv brings val.csv and test.csv along
        has_partners = given.split in ("train", None) and not given.is_manifest
        listings = [given, *(each for each in listings if has_partners and each.split in ("val", "test"))]
    wanted = request.known.label_column if request.known else request.hints.label
    order: list[Split | None] = ["train", None, "val", "test"]
    chosen, named_by = list[Listing](), dict[str | None, Listing]()
    for listing in sorted(
        listings, key=lambda each: (order.index(each.split), not (wanted and each.table.find(wanted)))
    ):
        rival = next((named_by[file] for file in listing.files if file and file in named_by), None)
        if rival is None or listing.split in ("val", "test"):
            chosen.append(listing)
            named_by |= dict.fromkeys(listing.files, listing)
            continue
        is_another_format = rival.name.partition(".")[0] == listing.name.partition(".")[0]
        if rival.split == listing.split and not is_another_format and (not wanted or listing.table.find(wanted)):
            raise NoLabelsError(
                f"Several tables name these files: {rival.table.source}, {listing.table.source}. Keep only the one "
                "with the labels there, or fill in the table that `fulltilt inspect --manifest FILE.csv` writes."
            )
    return chosen


def _with_label_of(listing: Listing, origin: Origin, request: Request) -> Origin:
    """Beside the names, one column is the label, and so are several if they are all flags."""
    table, options = listing.table, listing.label_options(request.hints)
    hints = replace(request.hints, task=origin.label_format.task) if request.known else request.hints
    ignored = [column for column in table.columns if column not in options]
    name, label_format = choose_label(
        table, hints, ignored, options if len(options) == 1 or all(map(is_flag, options)) else ()
    )
    dialect = origin.dialect if request.known else table.dialect
    return replace(origin, label_column=name, label_format=label_format, dialect=dialect)
