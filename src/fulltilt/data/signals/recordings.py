"""Recordings: tables with a column for each channel and a row for each moment.

Either long tables have a label in each row, or each file is one recording in its class's folder.
"""

import logging
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from fulltilt.data.archives import opened, shown
from fulltilt.data.arrays.shapes import samples_from_array
from fulltilt.data.cells import listed
from fulltilt.data.class_folders import ClassFolders, flattened
from fulltilt.data.files import most_held_out, split_named, visible_names
from fulltilt.data.groups import groups_in
from fulltilt.data.labels.columns import NoLabelsError
from fulltilt.data.labels.formats import LabelFormat
from fulltilt.data.progress import progress
from fulltilt.data.samples import Array, Encoding, Kind, Samples
from fulltilt.data.signals import windows
from fulltilt.data.signals.series import MAX_LENGTH, Series
from fulltilt.data.split_files import (
    LOG_SUFFIX,
    check_exists,
    files_by_split,
    is_data_file,
    is_note,
    is_table_file,
    suffix_of,
)
from fulltilt.data.tabular.encoding import TableEncoding
from fulltilt.data.tabular.origin import texts
from fulltilt.data.tabular.table import Column, Table
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

_NOUN = "recordings"


@dataclass
class RecordingEncoding(Encoding):
    kind: ClassVar[Kind] = "signal"

    channels: TableEncoding
    length: int
    is_windowed: bool  # or else each file is stretched to that length
    subjects: tuple[str, ...] = ()  # columns that tell the recordings in one file apart
    by_folder: bool = False

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]  # other encodings store theirs
        return (*self.channels.shape, self.length)

    @property
    def label_format(self) -> LabelFormat:
        return self.channels.label_format

    def describe(self) -> str:
        count, noun = self.shape[0], "windows" if self.is_windowed else "signals"
        return f"{noun} of {count} channel{'s' * (count > 1)} and {self.length:,} steps"

    def to_json(self) -> dict[str, Any]:
        own = {"windowed": self.is_windowed, "subject_columns": list(self.subjects), "by_folder": self.by_folder}
        return {"input_shape": list(self.shape), "channels": self.channels.to_json(), **own}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        if not 1 <= (length := int(stored["input_shape"][1])) <= MAX_LENGTH:
            raise ValueError(f"the length is {length}")
        channels, subjects = TableEncoding.from_json(stored["channels"]), texts(stored["subject_columns"])
        return cls(channels, length, bool(stored["windowed"]), subjects, bool(stored["by_folder"]))

    def read_labelled(self, path: Path) -> Samples:
        check_exists(path)
        with opened(path) as folder:
            if not self.by_folder:
                return self._windows_to_score(folder)
            if not folder.is_dir():
                raise InputError(f"{path} is no folder. Give one with a subfolder of recordings for each class.")
            splits = recording_folders(folder).labelled(are_classes=True)
            names, labels = flattened(splits[most_held_out(splits)])
            return self.samples_of(folder, names, self.labels_of_folders(labels, folder), training=False)

    def read_inputs(self, path: Path) -> Samples:
        check_exists(path)
        with opened(path) as place:
            files = [place / name for name in self._names_to_predict(place)] if place.is_dir() else [place]
            if not files:
                raise InputError(f"{path} has no {_NOUN}. Give data of the kind that the model was trained on.")
            if not self.is_windowed:
                inputs = Series([self.values_in(file).T for file in files], shown(path)).stretched(*self.shape)
                return Samples(inputs, np.empty(0), shown(path), names=list(map(shown, files)))
            parts, names = zip(
                *(self._stretch_by_stretch(*self.channels.columns_in(file, labelled=False)) for file in files),
                strict=True,
            )
        return Samples(np.concatenate(parts), np.empty(0), shown(path), names=[name for each in names for name in each])

    def from_array(self, values: Array, source: str) -> Samples:
        samples = samples_from_array(values, self.shape, source)
        if self.is_windowed and samples.inputs.shape[1:] != self.shape:
            raise InputError(
                f"{source} has shape {values.shape}, but the model takes {self.describe()}. Give windows of that "
                "length, or the whole recording as a data frame."
            )
        return replace(samples, inputs=Series(samples.inputs, source).stretched(*self.shape))

    def from_table(self, table: Table) -> Samples:
        found, source = self.channels.match(table), str(table.path)
        if not self.is_windowed:
            return self.from_array(self.channels.encode(table, found).T, source)
        inputs, names = self._stretch_by_stretch(table, found)
        return Samples(inputs, np.empty(0), source, names=names)

    def labels_of_folders(self, names: Array, folder: Path) -> Array:
        is_plain = self.label_format.task == "classification"
        return names if is_plain else self.channels.origin.read_labels(names, shown(folder))

    def _windows_to_score(self, place: Path) -> Samples:
        if not place.is_dir():
            return self.labelled_windows(*self.channels.columns_in(place, labelled=False), training=False)
        if not (splits := long_recordings(place)):
            raise InputError(f"{place} has no {_NOUN}. Give data of the kind that the model was trained on.")
        names = splits[split := most_held_out(splits)]
        if split != "test":
            logger.warning(f"{shown(place)} has no test split, so it is scored on {listed(names, 3)}.")
        return self.windows_of(place, names, training=False)

    def _names_to_predict(self, folder: Path) -> list[str]:
        if self.by_folder:
            return recording_folders(folder).to_predict()
        splits = long_recordings(folder)
        names = splits.get("test") or sorted(name for each in splits.values() for name in each)
        report_unread(folder, names)
        return names

    def windows_of(self, folder: Path, names: list[str], *, training: bool, group: str | None = None) -> Samples:
        """Of files with a label in each row. `group` is a column."""
        parts = []
        with progress(f"reading {len(names):,} {_NOUN}", len(names)) as advance_to:
            for name in names:
                table, found = self.channels.columns_in(folder / name, labelled=False)
                column = (found.get(group) or table.chosen(group, "--group")) if group else None
                part = self.labelled_windows(table, found, training=training, group=column, alone=False)
                parts.append(replace(part, names=[name] * len(part)) if training else part)
                advance_to(len(parts))
        if not (parts := list(filter(len, parts))):
            raise InputError(
                f"{folder}: no label lasts for a whole window of {self.length:,} rows. Give the rows in the order of "
                "time, or train with a smaller --window."
            )
        groups = [part.groups for part in parts if part.groups is not None]
        if not group:  # each file counts its blocks from 0
            groups = [blocks * len(parts) + place for place, blocks in enumerate(groups)]
        labels = np.concatenate([part.labels.astype(str) for part in parts])
        return Samples(
            np.concatenate([part.inputs for part in parts]),
            self.channels.origin.read_labels(labels, shown(folder)),
            shown(folder),
            names=[name for part in parts for name in part.names or ()],
            groups=np.concatenate(groups) if groups else None,
        )

    def labelled_windows(
        self, table: Table, found: dict[str, Column], *, training: bool, group: Column | None = None, alone: bool = True
    ) -> Samples:
        """Those whose rows have one label, or for numbers their mean. A table that is not `alone` may have none."""
        origin, source = self.channels.origin, str(table.path)
        if (label := self.label_format.column_among(found, origin.label)) is None or not label.counts:
            raise NoLabelsError(f"{source} has no labels in a column {origin.label!r}. Add them.")
        order, subjects = self._by_subject(table, found)
        if is_number := self.label_format.task == "regression":
            numbers = origin.read_labels(label, source)[order]
            spelled, classes = [label.name], np.where(np.isnan(numbers), -1, 0)
        else:
            label = label.as_text()
            spelled = self.label_format.read_texts(list(label.counts), source, origin.labels).tolist()
            label_of = dict(zip(label.counts, spelled, strict=True))
            classes = np.array([spelled.index(label_of[value]) if value in label_of else -1 for value in label.values])
            classes = classes[label.codes[order]]
        runs = [run for run in windows.stretches(subjects * (len(spelled) + 1) + classes) if classes[run.start] >= 0]
        starts, blocks = (
            windows.overlapping(runs, self.length)
            if training
            else (windows.end_to_end(runs, self.length, to_the_end=False), [])
        )
        if lost := set(spelled) - {spelled[place] for place in classes[starts].tolist()}:
            longest = max(len(run) for run in runs if spelled[classes[run.start]] == min(lost))
            problem = f"{source}: the label {min(lost)!r} lasts for {longest:,} rows at most, not for a whole window."
            if alone and not starts:
                raise InputError(f"{problem} Give the rows in the order of time, or train with a smaller --window.")
            logger.warning(f"{problem} It is left out.")
        inputs = windows.cut(self.channels.encode(table, found)[order], starts, self.length, source)
        groups = groups_in(group)[order[starts]] if group else np.array(blocks) if training else None
        labels = (
            np.array([numbers[at : at + self.length].mean() for at in starts])
            if is_number
            else np.array(spelled)[classes[starts]]
        )
        return Samples(inputs, labels, source, names=self._names(table, order, starts), groups=groups)

    def values_in(self, file: Path) -> Array:
        """As (rows, channels)."""
        return self.channels.encode(*self.channels.columns_in(file, labelled=False))

    def samples_of(self, folder: Path, names: list[str], labels: Array, *, training: bool) -> Samples:
        """A file's windows are a group."""
        with progress(f"reading {len(names):,} {_NOUN}", len(names)) as advance_to:
            recordings = []
            for name in names:
                recordings.append(self.values_in(folder / name))
                advance_to(len(recordings))
        if not self.is_windowed:
            series = Series([values.T for values in recordings], shown(folder))
            if training and not self.length:  # only now is it known
                self.length = series.common_length()
            return Samples(series.stretched(*self.shape), labels, shown(folder), names=names)
        hop = max(1, self.length // 2) if training else self.length
        parts = [
            windows.cut(values, list(range(0, len(values) - self.length + 1, hop)), self.length, shown(folder / name))
            for name, values in zip(names, recordings, strict=True)
        ]
        files = np.repeat(np.arange(len(names)), list(map(len, parts)))
        if short := [name for name, part in zip(names, parts, strict=True) if not len(part)]:
            problem = f"{shown(folder)}: these are shorter than a window of {self.length:,} rows: {listed(short, 5)}."
            if not len(files):
                raise InputError(f"{problem} Give longer recordings, or train with a smaller --window.")
            logger.warning(f"{problem} They are left out.")
        return Samples(
            np.concatenate(parts), labels[files], shown(folder), names=[names[file] for file in files], groups=files
        )

    def _stretch_by_stretch(self, table: Table, found: dict[str, Column]) -> tuple[Array, list[str]]:
        order, subjects = self._by_subject(table, found)
        runs, lines = windows.stretches(subjects), table.body.lines[order]
        if not (starts := windows.end_to_end(runs, self.length, to_the_end=True)):
            raise InputError(
                f"{table.path} has no recording as long as the model's window of {self.length:,} rows. Give more."
            )
        if short := [int(lines[run.start]) for run in runs if len(run) < self.length]:
            logger.warning(f"{table.path}: left out recordings shorter than a window, from line {listed(short)}.")
        inputs = windows.cut(self.channels.encode(table, found)[order], starts, self.length, str(table.path))
        return inputs, self._names(table, order, starts)

    def _names(self, table: Table, order: Array, starts: list[int]) -> list[str]:
        lines = table.body.lines[order]
        return [f"{table.path}:{lines[start]}-{lines[start + self.length - 1]}" for start in starts]

    def _by_subject(self, table: Table, found: dict[str, Column]) -> tuple[Array, Array]:
        """An order of the rows that brings each recording's together, and the recording of each row in that order."""
        columns = [found[name].as_text().codes for name in self.subjects if name in found] or [
            np.zeros(len(table), int)
        ]
        _, first_rows, subjects = np.unique(np.stack(columns), axis=1, return_index=True, return_inverse=True)
        subjects = first_rows[subjects.ravel()]
        order = np.argsort(subjects, kind="stable")
        return order, subjects[order]


def recording_folders(folder: Path) -> ClassFolders:
    names = list(visible_names(folder))
    recordings = _recordings_among(names)
    return ClassFolders(folder, _NOUN, recordings, sorted(set(names).difference(recordings)))


def long_recordings(folder: Path) -> dict[str, list[str]]:
    """Each split's files. One with another ending than the bulk, such as a table of the subjects, is no recording."""
    files, sizes = [folder / name for name in _recordings_among(list(visible_names(folder)))], Counter[str]()
    for file in filter(Path.is_file, files):
        sizes[suffix_of(file)] += file.stat().st_size
    usual = max(sizes, key=sizes.__getitem__, default=None)
    splits = files_by_split(folder, [file for file in files if suffix_of(file) == usual or split_named(file.name)])
    return {split: [file.relative_to(folder).as_posix() for file in alike] for split, alike in splits.items()}


def report_unread(folder: Path, read: list[str]) -> None:
    if unread := sorted(set(_recordings_among(list(visible_names(folder)))).difference(read)):
        logger.info(f"{shown(folder)}: did not read {listed(unread, 5)}.")


def _recordings_among(names: list[str]) -> list[str]:
    paths = {name: path for name in names if not is_note(path := Path(name))}
    if any(map(is_data_file, paths.values())):
        return [name for name, path in paths.items() if is_table_file(path)]
    return [name for name, path in paths.items() if suffix_of(path) == LOG_SUFFIX]
