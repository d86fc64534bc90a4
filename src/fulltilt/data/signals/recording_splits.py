"""Recordings as a data set to train on."""

import logging
from dataclasses import replace
from pathlib import Path

from fulltilt.data.archives import shown
from fulltilt.data.cells import listed, words_of
from fulltilt.data.class_folders import flattened
from fulltilt.data.files import Split
from fulltilt.data.groups import groups_of_files
from fulltilt.data.labels.columns import OUTCOME_NAMES, NoLabelsError
from fulltilt.data.labels.formats import ChosenLabel, LabelFormat, learn_labels
from fulltilt.data.samples import BY_FOLDER, Array, Hints, Samples, Splits
from fulltilt.data.signals.channels import find_roles
from fulltilt.data.signals.recordings import RecordingEncoding, long_recordings, recording_folders, report_unread
from fulltilt.data.split_files import is_table_file
from fulltilt.data.tabular.encoding import TableEncoding, features_like
from fulltilt.data.tabular.grid import Dialect
from fulltilt.data.tabular.numeric import NumberReader
from fulltilt.data.tabular.origin import Origin
from fulltilt.data.tabular.table import Column, Table, given_dialect, read_grid, table_in
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)


def learn_recording(table: Table, hints: Hints) -> tuple[RecordingEncoding, Samples]:
    """From one long table with a label in each row."""
    group = table.chosen(hints.group, "--group") if hints.group else None
    encoding, label = _labelled_encoding(table, hints, group)
    labels = encoding.label_format.read(label, str(table.path))[~label.gaps()]
    _take_labels(encoding, labels, str(table.path), hints)
    found = {column.name: column for column in table.columns}
    return encoding, encoding.labelled_windows(table, found, training=True, group=group)


def read_long_recordings(folder: Path, hints: Hints) -> Splits | None:
    """From several such tables. None if each split has one file that can be read by itself."""
    splits = long_recordings(folder)
    if "train" not in splits or all(len(names) == 1 and is_table_file(Path(names[0])) for names in splits.values()):
        return None
    report_unread(folder, [name for names in splits.values() for name in names])
    logger.info(f"{shown(folder)}: each file is a recording of its own: {listed(splits['train'], 4)}.")
    # The longest file shows best which columns are channels.
    table = _table_in(max((folder / name for name in splits["train"]), key=_size), hints)
    is_column = hints.group and (table.find(hints.group) or hints.group.removeprefix("-").isdecimal())
    group = table.chosen(hints.group, "--group") if hints.group and is_column else None
    encoding, found = _labelled_encoding(table, hints, group)[0], {}
    for split in sorted(splits, key=lambda split: split != "train"):
        try:
            samples = encoding.windows_of(
                folder, splits[split], training=split == "train", group=group.name if group else None
            )
        except NoLabelsError as error:
            if split == "train":
                raise
            logger.warning(f"{shown(str(error))} Without them, the {split} split is not used. It can be predicted.")
            continue
        if split == "train":
            _take_labels(encoding, samples.labels, shown(folder), hints)
        by_name = hints.group and not group
        found[split] = replace(samples, groups=groups_of_files(samples, str(hints.group), {})) if by_name else samples
    return Splits(encoding, found["train"], found.get("val"), found.get("test"))


def read_recording_folders(folder: Path, hints: Hints) -> Splits | None:
    """None unless the folder has class folders of recordings."""
    folders = recording_folders(folder)
    files, classes = len(each := folders.class_of_each()), len(set(each.values()))
    if classes < 2 or hints.label not in (None, BY_FOLDER) or (files < 2 * classes and not hints.window):
        return None
    splits = folders.labelled(are_classes=hints.label == BY_FOLDER)
    if "train" not in splits:
        raise InputError(f"{folder} has no training split with a folder for each class. Add {folder}/train/CLASS/.")
    names, labels = flattened(splits["train"])
    label_format = LabelFormat()
    if hints.task in ("regression", "multi-label"):
        label_format, labels = learn_labels(labels.tolist(), f"{shown(folder)}: the folder's name", hints.task)
    first = _table_in(folder / names[0], hints)
    first.check_widths()
    ignored = [first.chosen(name, "--ignore") for name in hints.ignore]
    encoding = replace(_encoding_for(first, hints, ignored, f"({BY_FOLDER})", label_format), by_folder=True)
    encoding.channels.origin = replace(encoding.channels.origin, labels=label_format.spellings(labels))
    for name in encoding.subjects if hints.label is None else ():
        if first.header is None or OUTCOME_NAMES.intersection(words_of(name)):
            raise InputError(
                f"{first.path}: {name!r} changes now and then, as labels do, but the folders could be the classes too "
                f"({listed(splits['train'], 4)}). Choose with --label {name!r} or --label {BY_FOLDER}."
            )
    found: dict[Split, Samples] = {}
    for split in sorted(splits, key=lambda split: split != "train"):
        names, labels = flattened(splits[split])
        samples = encoding.samples_of(
            folder, names, encoding.labels_of_folders(labels, folder), training=split == "train"
        )
        groups = groups_of_files(samples, hints.group, {}) if hints.group else samples.groups
        found[split] = replace(samples, groups=groups)
    return Splits(encoding, found["train"], found.get("val"), found.get("test"))


def _size(file: Path) -> int:
    return file.stat().st_size if file.is_file() else 0  # a broken link is reported when it is read


def _table_in(file: Path, hints: Hints) -> Table:
    return table_in(read_grid(file, given_dialect(hints), Dialect()), hints.header)


def _labelled_encoding(table: Table, hints: Hints, group: Column | None) -> tuple[RecordingEncoding, Column]:
    """Still without the spellings of its labels, and the column that holds them."""
    table.check_widths()
    ignored = [table.chosen(name, "--ignore") for name in hints.ignore] + ([group] if group else [])
    label = ChosenLabel.of(table, hints, ignored)
    encoding = _encoding_for(table, hints, [*label.columns, *ignored], label.name, label.format)
    encoding.subjects += (group.name,) if group else ()
    return encoding, label.column_in(table)


def _take_labels(encoding: RecordingEncoding, labels: Array, source: str, hints: Hints) -> None:
    origin = encoding.channels.origin
    origin.label_format.check(labels, f"{source}: column {origin.label!r}", hints.task)
    encoding.channels.origin = replace(origin, labels=origin.label_format.spellings(labels))


def _encoding_for(
    table: Table, hints: Hints, skipped: list[Column], label: str, label_format: LabelFormat
) -> RecordingEncoding:
    candidates = [column for column in table.columns if column not in skipped]
    numbers = NumberReader.of(table, candidates, given_dialect(hints).decimal)
    roles = find_roles(numbers, candidates, hints)
    names = tuple(dict.fromkeys([*(column.name for column in table.columns), label]))
    origin = Origin(replace(table.dialect, decimal=numbers.decimal), names, label, (), label_format=label_format)
    channels, length = roles.channels, hints.window or 0
    if isinstance(hints.like, RecordingEncoding):
        channels, length = (
            features_like(hints.like.channels, table, [column.name for column in skipped]),
            length or hints.like.length,
        )
    return RecordingEncoding(TableEncoding(channels, origin), length, hints.window is not None, roles.subjects)
