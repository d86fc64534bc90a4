"""Which class and split each picture or clip has: by its folder, or by the tables and lists beside it."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from fulltilt.data.archives import shown
from fulltilt.data.cells import is_gap, listed, name_key, value_key, words_of
from fulltilt.data.class_folders import Classes, ClassFolders, are_parts, flattened
from fulltilt.data.files import Split
from fulltilt.data.labels import tags
from fulltilt.data.labels.classes import LABEL_NAMES
from fulltilt.data.labels.columns import OUTCOME_NAMES, NoLabelsError, could_be_labels
from fulltilt.data.labels.formats import ChosenLabel, LabelFormat
from fulltilt.data.media.file_index import FileIndex, split_of_folders
from fulltilt.data.media.kinds import NOUNS, MediaKind
from fulltilt.data.media.listings import Listing, report_missing
from fulltilt.data.media.side_files import SideFiles
from fulltilt.data.media.split_column import split_column
from fulltilt.data.samples import BY_FOLDER, Array, Hints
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
    label_format: LabelFormat = field(default_factory=LabelFormat)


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
    trained_format: LabelFormat | None = None,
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
        label_format = trained_format or LabelFormat(hints.task or "classification")
        if label_format.task != "classification":
            splits = {split: _relabelled(classes, label_format, shown(folder)) for split, classes in splits.items()}
            if trained_format is None and "train" in splits:
                label_format.check(
                    typed(flattened(splits["train"])[1], label_format),
                    f"{shown(folder)}: the folder's name",
                    hints.task,
                )
        if not (listed_in := beside.splits()):
            return Labelled(folder, splits, label_format=label_format)
        by_file = {  # a file that both a folder and a table label counts once
            file: _Row(file, label, split)
            for split in splits
            for label, files in splits[split].items()
            for file in files
        }
        return Labelled(folder, _by_split(folder, list(by_file.values()), listed_in), label_format=label_format)
    column, label_format, rows = _labelled_rows(listings, hints, trained_format)
    if unlisted := sorted(set(index.names).difference(row.file for row in rows)):
        logger.warning(
            f"{shown(folder)}: left out {len(unlisted):,} {NOUNS[kind]} with no label: {listed(unlisted, 5)}."
        )
    by_folders = [split_of_folders(row.file) for row in rows]
    for row, split in zip(rows, by_folders, strict=True) if "train" in by_folders else ():
        row.split = row.split or split
    groups = {row.file: row.group for row in rows if row.group is not None}
    return Labelled(
        folder,
        _by_split(folder, rows, beside.listed_in),
        column,
        groups,
        listings[0].table.dialect.encoding,
        label_format,
    )


def typed(labels: Array, label_format: LabelFormat) -> Array:
    """Files are grouped by their labels as text."""
    return labels.astype(np.float64) if label_format.task == "regression" else labels


def _relabelled(folders: Classes, label_format: LabelFormat, source: str) -> Classes:
    classes: Classes = defaultdict(list)
    for label, files in zip(label_format.read_texts(list(folders), source).tolist(), folders.values(), strict=True):
        classes[str(label)] += files
    return classes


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
    if not listings or hints.label or hints.task in ("regression", "multi-label"):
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


def _labelled_rows(
    listings: list[Listing], hints: Hints, trained: LabelFormat | None
) -> tuple[str, LabelFormat, list[_Row]]:
    """The label column's name and format, and the rows that have both a file and a label."""
    first, *others = _one_for_each_split(listings, hints)
    if trained and trained.flags:
        name, label_format = trained.flags[0], trained
    else:
        label = _label_in(first, replace(hints, task=trained.task) if trained else hints)
        name, label_format = label.name, trained or label.format
    rows = []
    for listing in (first, *others):
        table = listing.table
        column = label_format.column_among({each: table.find(each) for each in (name, *label_format.flags)}, name)
        if column is None or not column.counts:
            logger.warning(f"{table.path} has no labels, so it is not used. Its files can be predicted.")
            continue
        files, group = listing.files, table.find(hints.group) if hints.group else None
        report_missing(str(table.path), listing.column.cells(), files)
        groups: Sequence[str | None] = group.cells() if group else [None] * len(files)
        for file, text, split, member_of in zip(files, column.cells(), listing.splits(), groups, strict=True):
            if file and not is_gap(text):
                rows.append(_Row(file, text, split, member_of))
        logger.info(f"{table.path}: {listing.column.name!r} names the files, and {column.name!r} gives their labels.")
    if not rows:
        raise NoLabelsError(f"{first.table.path} has no labels in a column {name!r}. Add them.")
    for row, spelling in zip(
        rows, label_format.read_texts([row.label for row in rows], str(first.table.path)).tolist(), strict=True
    ):
        row.label = str(spelling)
    if label_format.task == "multi-label":
        rows = _one_for_each_file(rows)
    if trained is None:
        labels = typed(np.array([row.label for row in rows]), label_format)
        label_format.check(labels, f"{first.table.path}: column {name!r}", hints.task)
    return name, label_format, rows


def _one_for_each_file(rows: list[_Row]) -> list[_Row]:
    """A file may have a row for each of its tags."""
    by_file: dict[str, _Row] = {}
    for row in rows:
        first = by_file.setdefault(row.file, row)
        first.label = tags.joined(tags.tags_in(first.label + row.label))
    return list(by_file.values())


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


def _label_in(listing: Listing, hints: Hints) -> ChosenLabel:
    table, splits = listing.table, split_column(listing.table)
    ignored = [
        listing.column,
        *([splits[0]] if splits else []),
        *(table.chosen(name, "--ignore") for name in hints.ignore),
    ]
    ignored += [column for column in table.columns if name_key(column.name) in ("fold", name_key(hints.group or "/"))]
    rest = [column for column in table.columns if column not in ignored]
    return ChosenLabel.of(table, hints, ignored, rest[0] if len(rest) == 1 else None)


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
