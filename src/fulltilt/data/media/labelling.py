"""Which class and split each picture or clip has: by its folder, or by the tables and lists beside it."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fulltilt.data.archives import shown
from fulltilt.data.cells import is_gap, listed, name_key, value_key, words_of
from fulltilt.data.class_folders import Classes, ClassFolders, are_parts
from fulltilt.data.files import Split
from fulltilt.data.labels.classes import LABEL_NAMES, check_classes, spell_labels
from fulltilt.data.labels.columns import OUTCOME_NAMES, choose_label, could_be_labels
from fulltilt.data.media.file_index import FileIndex, split_of_folders
from fulltilt.data.media.kinds import NOUNS, MediaKind
from fulltilt.data.media.listings import Listing, report_missing
from fulltilt.data.media.side_files import SideFiles
from fulltilt.data.media.split_column import split_column
from fulltilt.data.samples import BY_FOLDER, Hints
from fulltilt.data.tabular.table import Column
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

Found = dict[MediaKind | None, list[str]]


@dataclass(frozen=True)
class Labelled:
    folder: Path
    splits: dict[Split, Classes]
    label_column: str | None = None  # None if the folders are the classes
    groups: dict[str, str] = field(default_factory=dict)  # of each file, if --group names a column
    text_encoding: str | None = None  # of the table


@dataclass
class _Row:
    file: str
    label: str
    split: Split | None
    group: str | None = None


def label_files(
    folder: Path,
    kind: MediaKind,
    found: Found,
    hints: Hints,
    given: Listing | None = None,
    trained_on: str | None = None,
) -> Labelled:
    """`given` is a table that the user named. `trained_on` is where a model that is to be scored got its labels."""
    index = given.index if given else FileIndex(folder, found[kind])
    beside = SideFiles.among(found[None], index, hints, given)
    others = [name for other in NOUNS if other != kind for name in found[other]]
    folders = ClassFolders(folder, NOUNS[kind], found[kind], others + beside.unread)
    listings = _with_partners(given, beside.listings) if given else beside.listings
    if trained_on and any(listing.table.find(trained_on) for listing in listings):
        hints = replace(hints, label=trained_on)
    elif trained_on == BY_FOLDER and given is None and folders.class_of_each():
        hints = replace(hints, label=BY_FOLDER)
    if hints.label == BY_FOLDER or not (given or _tables_have_the_labels(listings, folders, hints)):
        if listings:
            names = listed(listing.table.path for listing in listings)
            logger.info(f"{shown(folder)}: the folders are the classes, and not a column of {names}.")
        splits = folders.labelled(are_classes=hints.label == BY_FOLDER)
        splits = _held_out_by_table(listings, splits.get("train", {})) | splits
        if not (listed_in := beside.splits()):
            return Labelled(folder, splits)
        by_file = {  # a file that both a folder and a table label counts once
            file: _Row(file, label, split)
            for split in splits
            for label, files in splits[split].items()
            for file in files
        }
        return Labelled(folder, _by_split(folder, list(by_file.values()), listed_in))
    column, rows = _labelled_rows(listings, hints)
    if unlisted := sorted(set(index.names).difference(row.file for row in rows)):
        logger.warning(
            f"{shown(folder)}: left out {len(unlisted):,} {NOUNS[kind]} with no label: {listed(unlisted, 5)}."
        )
    by_folders = [split_of_folders(row.file) for row in rows]
    for row, split in zip(rows, by_folders, strict=True) if "train" in by_folders else ():
        row.split = row.split or split
    groups = {row.file: row.group for row in rows if row.group is not None}
    return Labelled(
        folder, _by_split(folder, rows, beside.listed_in), column, groups, listings[0].table.dialect.encoding
    )


def _with_partners(given: Listing, beside: list[Listing]) -> list[Listing]:
    """train.csv brings val.csv and test.csv along."""
    return [given, *(each for each in beside if given.split in ("train", None) and each.split in ("val", "test"))]


def _held_out_by_table(listings: list[Listing], training: Classes) -> dict[Split, Classes]:
    """Some sets have class folders for training, and a table with the same classes for a flat folder of the rest."""
    spelling, found = {value_key(label): label for label in training}, dict[Split, Classes]()
    for listing in listings:
        if listing.split not in ("val", "test"):
            continue
        keys = {column: set(map(value_key, column.as_text().counts)) for column in listing.table.columns}
        fitting = [column for column in keys if len(keys[column]) > 1 and keys[column] <= spelling.keys()]
        named = [column for column in fitting if LABEL_NAMES.intersection(words_of(column.name))] or fitting
        if len(named) == 1:
            logger.info(f"{listing.table.path}: {named[0].name!r} gives the labels of the {listing.split} split.")
            classes = found[listing.split] = defaultdict(list)
            for file, label in zip(listing.files, named[0].cells(), strict=True):
                if file and not is_gap(label):
                    classes[spelling[value_key(label)]].append(file)
    return found


def _tables_have_the_labels(listings: list[Listing], folders: ClassFolders, hints: Hints) -> bool:
    if not listings or hints.label:
        return bool(listings)
    classes = folders.class_of_each()
    if len(names := set(classes.values())) < 2 or are_parts(names):
        return True
    for listing in listings:
        for column in listing.table.columns:
            if name_key(column.name) not in OUTCOME_NAMES or not could_be_labels(column):
                continue
            cells = zip(listing.files, column.cells(), strict=True)
            pairs = {(classes[file], label) for file, label in cells if file in classes and not is_gap(label)}
            if len(pairs) == len(dict(pairs)) == len({label for _, label in pairs}):  # the same classes
                return bool(split_column(listing.table) or listing.table.find(hints.group or "/"))
            raise InputError(
                f"{listing.table.path}: its column {column.name!r} gives other classes than the folders do "
                f"({listed(sorted(names), 4)}). "
                f"Choose with --label {column.name!r} or --label {BY_FOLDER}."
            )
    return False


def _labelled_rows(listings: list[Listing], hints: Hints) -> tuple[str, list[_Row]]:
    """The label column's name, and the rows that have both a file and a label."""
    first, *others = _one_for_each_split(listings, hints)
    label, rows = _label_in(first, hints), []
    for listing in (first, *others):
        table = listing.table
        if (column := label if listing is first else table.find(label.name)) is None or not column.counts:
            logger.warning(f"{table.path} has no labels, so it is not used. Its files can be predicted.")
            continue
        files, group = listing.files, table.find(hints.group) if hints.group else None
        report_missing(str(table.path), listing.column.cells(), files)
        groups: Sequence[str | None] = group.cells() if group else [None] * len(files)
        for file, text, split, member_of in zip(files, column.cells(), listing.splits(), groups, strict=True):
            if file and not is_gap(text):
                rows.append(_Row(file, text, split, member_of))
        logger.info(f"{table.path}: {listing.column.name!r} names the files, and {column.name!r} gives their labels.")
    labels = spell_labels([row.label for row in rows], str(first.table.path))
    if len(set(labels.tolist())) != 1:  # a model may be scored on one class
        check_classes(labels, f"{first.table.path}: column {label.name!r}")
    for row, spelling in zip(rows, labels.tolist(), strict=True):
        row.label = str(spelling)
    return label.name, rows


def _one_for_each_split(listings: list[Listing], hints: Hints) -> list[Listing]:
    """The training table first."""
    by_split = defaultdict(list)
    for listing in listings:
        by_split[listing.split].append(listing)
    chosen = []
    for split in ("train" if "train" in by_split else None, "val", "test"):
        alike = by_split.get(split, [])
        alike = [each for each in alike if hints.label and each.table.find(hints.label)] or alike
        if len({each.table.path.stem for each in alike}) > 1:
            names = listed(each.table.path for each in alike)
            raise InputError(f"Several tables name these files: {names}. Give the one with the labels as the data.")
        chosen += alike[:1]
    return chosen


def _label_in(listing: Listing, hints: Hints) -> Column:
    table, splits = listing.table, split_column(listing.table)
    ignored = [
        listing.column,
        *([splits[0]] if splits else []),
        *(table.chosen(name, "--ignore") for name in hints.ignore),
    ]
    ignored += [column for column in table.columns if name_key(column.name) in ("fold", name_key(hints.group or "/"))]
    rest = [column for column in table.columns if column not in ignored]
    return rest[0] if len(rest) == 1 and hints.label is None else choose_label(table, hints.label, ignored)


def _by_split(folder: Path, rows: list[_Row], listed_in: dict[str, Split]) -> dict[Split, Classes]:
    splits: dict[Split, Classes] = defaultdict(lambda: defaultdict(list))
    has_training_list, unlisted = "train" in listed_in.values(), []
    for row in rows:
        if has_training_list and row.file not in listed_in and row.split in (None, "train"):
            unlisted.append(row.file)
        else:
            splits[listed_in.get(row.file) or row.split or "train"][row.label].append(row.file)
    if unlisted:
        logger.warning(f"{shown(folder)}: left out {len(unlisted):,} files that no list names: {listed(unlisted, 5)}.")
    return dict(splits)
