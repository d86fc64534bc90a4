"""Recordings as a data set to train on."""

from dataclasses import replace
from pathlib import Path

from fulltilt.data.class_folders import flattened
from fulltilt.data.files import Split
from fulltilt.data.groups import groups_of_files
from fulltilt.data.samples import BY_FOLDER, Hints, Samples, Splits
from fulltilt.data.signals.channels import find_roles
from fulltilt.data.signals.recordings import RecordingEncoding, recording_folders
from fulltilt.data.tabular.encoding import TableEncoding
from fulltilt.data.tabular.grid import Dialect
from fulltilt.data.tabular.label_column import choose_label
from fulltilt.data.tabular.labels import check_classes, spell_labels, spellings_of
from fulltilt.data.tabular.numeric import NumberReader
from fulltilt.data.tabular.origin import Origin
from fulltilt.data.tabular.table import Column, Table, given_dialect, read_grid, table_in
from fulltilt.errors import InputError


def learn_recording(table: Table, hints: Hints) -> tuple[RecordingEncoding, Samples]:
    """From one long table with a label in each row."""
    table.check_widths()
    group = table.chosen(hints.group, "--group") if hints.group else None
    ignored = [table.chosen(name, "--ignore") for name in hints.ignore] + ([group] if group else [])
    label = choose_label(table, hints.label, ignored)
    labels = spell_labels(label.cells(), str(table.path))[~label.gaps()]
    check_classes(labels, f"{table.path}: column {label.name!r}")
    encoding = _encoding_for(table, hints, [label, *ignored], label.name, spellings_of(labels))
    encoding.subjects += (group.name,) if group else ()
    found = {column.name: column for column in table.columns}
    return encoding, encoding.labelled_windows(table, found, training=True, group=group)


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
    first = table_in(read_grid(folder / names[0], given_dialect(hints), Dialect()), hints.header)
    first.check_widths()
    ignored = [first.chosen(name, "--ignore") for name in hints.ignore]
    encoding = replace(_encoding_for(first, hints, ignored, f"({BY_FOLDER})", spellings_of(labels)), by_folder=True)
    found: dict[Split, Samples] = {}
    for split in sorted(splits, key=lambda split: split != "train"):
        samples = encoding.samples_of(folder, *flattened(splits[split]), training=split == "train")
        groups = groups_of_files(samples, hints.group, {}) if hints.group else samples.groups
        found[split] = replace(samples, groups=groups)
    return Splits(encoding, found["train"], found.get("val"), found.get("test"))


def _encoding_for(
    table: Table, hints: Hints, skipped: list[Column], label: str, labels: tuple[str, ...]
) -> RecordingEncoding:
    candidates = [column for column in table.columns if column not in skipped]
    numbers = NumberReader.of(table, candidates, given_dialect(hints).decimal)
    roles = find_roles(numbers, candidates, hints)
    names = tuple(dict.fromkeys([*(column.name for column in table.columns), label]))
    channels = TableEncoding(
        roles.channels, Origin(replace(table.dialect, decimal=numbers.decimal), names, label, labels)
    )
    return RecordingEncoding(channels, hints.window or 1, hints.window is not None, roles.subjects)
