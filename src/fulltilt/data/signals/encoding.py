"""Signals as (channels, length) arrays, from .ts files and from tables with a signal in each row."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from fulltilt.data.archives import shown
from fulltilt.data.arrays.shapes import read_array_samples, samples_from_array
from fulltilt.data.cells import is_gap, listed
from fulltilt.data.groups import groups_in
from fulltilt.data.labels.columns import NoLabelsError, could_be_labels, labelled_rows
from fulltilt.data.labels.formats import ChosenLabel, LabelFormat, learn_labels
from fulltilt.data.samples import Array, Encoding, Hints, Kind, Samples
from fulltilt.data.signals.series import MAX_LENGTH, Series
from fulltilt.data.signals.ts import TsFile, read_ts
from fulltilt.data.split_files import ARRAY_SUFFIXES, file_to_score, has_ucr_name, suffix_of
from fulltilt.data.tabular.features import ID, judge, report_left_out
from fulltilt.data.tabular.grid import Dialect
from fulltilt.data.tabular.numeric import NumberReader, is_mostly_numbers
from fulltilt.data.tabular.origin import Origin, texts
from fulltilt.data.tabular.table import Column, Table, describe_dialect, given_dialect
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

_LEAST_GUESSED_LENGTH = 16
_SAMPLE_ROWS = 50
_MOST_STRETCH = 2


@dataclass
class SignalEncoding(Encoding):
    kind: ClassVar[Kind] = "signal"

    shape: tuple[int, ...]
    origin: Origin
    skipped: tuple[str, ...] = ()  # columns that are neither the label nor steps of the signal
    equal_length: bool = True  # whether all training signals had this length

    @classmethod
    def of_series(
        cls, series: Series, channels: int, origin: Origin, hints: Hints, skipped: tuple[str, ...] = ()
    ) -> Self:
        equal = len(np.unique(series.lengths())) == 1
        length = hints.like.shape[1] if isinstance(hints.like, SignalEncoding) else series.common_length()
        return cls((channels, length), origin, skipped, equal)

    @property
    def label_format(self) -> LabelFormat:
        return self.origin.label_format

    def describe(self) -> str:
        channels, length = self.shape
        return f"signals of {channels} channel{'s' * (channels > 1)} and {length:,} steps"

    def to_json(self) -> dict[str, Any]:
        own = {"skipped_columns": list(self.skipped), "equal_length": self.equal_length}
        return {"input_shape": list(self.shape), **own, **self.origin.to_json()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        channels, length = map(int, stored["input_shape"])
        if channels < 1 or not 1 <= length <= MAX_LENGTH:
            raise ValueError(f"the input shape is {channels} x {length}")
        skipped = texts(stored["skipped_columns"])
        return cls((channels, length), Origin.from_json(stored), skipped, bool(stored["equal_length"]))

    def read_labelled(self, path: Path) -> Samples:
        with file_to_score(path) as file:
            return self._read(file, labelled=True)

    def read_inputs(self, path: Path) -> Samples:
        with file_to_score(path) as file:
            return self._read(file, labelled=False)

    def from_array(self, values: Array, source: str) -> Samples:
        samples = samples_from_array(values, self.shape, source)
        return replace(samples, inputs=self.fitted(Series(samples.inputs, source)))

    def from_table(self, table: Table) -> Samples:
        series, _, names = self._rows_of(table, labelled=False)
        return Samples(self.fitted(series), np.empty(0, str), str(table.path), names=names)

    def _read(self, path: Path, *, labelled: bool) -> Samples:
        names = None
        if suffix_of(path) in ARRAY_SUFFIXES:
            samples = read_array_samples(path, self.shape, labelled, self.origin.label, self.origin.sample_axis)
            series, labels = Series(samples.inputs, shown(path)), samples.labels.astype(str).tolist()
        elif suffix_of(path) == ".ts":
            file = read_ts(path, usual=self.origin.dialect.encoding, channels=self.shape[0])
            series, labels = _labelled_series(file) if labelled else (file.series, [])
        else:
            needed = [name for name in self.origin.columns if name not in self._special]
            table = self.origin.read(path, needed, needed, labelled=labelled)
            series, labels, names = self._rows_of(table, labelled=labelled)
        spelled = self.label_format.read_texts(labels, shown(path), self.origin.labels)
        return Samples(self.fitted(series), spelled, shown(path), names=names)

    def fitted(self, series: Series) -> Array:
        """Later signals in the training shape. A model that saw one length only knows nothing of far other ones."""
        lengths, length = series.lengths(), self.shape[1]
        far = np.flatnonzero((lengths > length * _MOST_STRETCH) | (lengths * _MOST_STRETCH < length)).tolist()
        if self.equal_length and far:
            where = f"line {listed(series.lines[row] for row in far)}" if series.lines else f"index {listed(far)}"
            raise InputError(
                f"{series.source}, {where}: a signal has {lengths[far[0]]:,} steps, but every training signal had "
                f"{length:,}. Cut or resample it to that length, and give one signal to a row."
            )
        return series.stretched(*self.shape)

    @property
    def _special(self) -> set[str]:
        return {*self.origin.label_columns, *self.skipped}

    def _rows_of(self, table: Table, *, labelled: bool) -> tuple[Series, list[str], list[str] | None]:
        if self.shape[0] > 1:
            raise InputError(
                f"{table.path} has one channel to a row, but the model was trained on {self.shape[0]}. "
                "Give a .ts, .npz or .mat file."
            )
        if len(table.columns) == 1 and len(table) > 1 and self.shape[1] > 1 and not labelled:
            logger.info(f"{table.path} has one column, which is read as one signal.")
            values = NumberReader.of(table, table.columns, None, self.origin.dialect.decimal or ".").read(
                table.columns[0]
            )
            return Series(values[np.newaxis, np.newaxis], str(table.path), table.body.lines[:1].tolist()), [], None
        others, steps = self._match(table, labelled=labelled)
        labels, whole = [], table
        if labelled:
            if self.origin.label not in others:
                raise NoLabelsError(
                    f"{table.path} has no labels. Put each signal's label where the training file has it."
                )
            table = labelled_rows(table, self.origin.label_in(table, others))
            others, steps = self._match(table, labelled=True)
            labels = self.origin.label_in(table, others).cells()
        numbers = NumberReader.of(table, steps, None, table.dialect.decimal or self.origin.dialect.decimal or ".")
        return _series(numbers, steps), labels, self.origin.names_in(table, others, is_whole=table is whole)

    def _match(self, table: Table, *, labelled: bool) -> tuple[dict[str, Column], list[Column]]:
        """The label's column and the skipped ones by their training names, and the signal's columns in order."""
        origin, special = self.origin, self._special
        if table.header is not None and origin.dialect.header:
            needed = [name for name in origin.columns if name not in special]
            found = origin.by_name(table, needed)
            return found, [found[name] for name in needed]
        names, columns = list(origin.columns), table.columns
        if len(names) > 1 and names[-1] == origin.label:  # a label at the end stays there, whatever the length
            names = (names[:-1] + [""] * len(columns))[: len(columns) - 1] + names[-1:]
        place = names.index(origin.label)
        if place >= len(columns) or not self._has_labels(table, columns[place], expected=labelled):
            names.remove(origin.label)
        others = {name: column for name, column in zip(names, columns, strict=False) if name in special}
        return others, [column for column in columns if column not in others.values()]

    def _has_labels(self, table: Table, column: Column, *, expected: bool) -> bool:
        spare = len(table.columns) - len(self.skipped) - self.shape[1]
        if self.equal_length and spare == 1:
            return True
        if self.equal_length and spare == 0 and not expected:
            return False
        if self.label_format.task == "regression":  # nothing tells such a label from a step
            return expected
        found = not is_mostly_numbers(column) or self.origin.holds_labels(column, 0.5 if expected else 1)
        if not expected:
            logger.info(f"{table.path}: {column.name} is read as {'labels' if found else 'a step of the signal'}.")
        return found


def unnamed_origin(label: str, label_format: LabelFormat, labels: Array, encoding: str | None = None) -> Origin:
    """For signals that did not come from a table. A table given later has the label first, as UCR files do."""
    return Origin(
        Dialect(header=False, encoding=encoding),
        (label,),
        label,
        label_format.spellings(labels),
        label_format=label_format,
    )


def looks_like_signals(table: Table) -> bool:
    """Whether rows with no header are series: named as in the UCR archive, or long and smooth."""
    if table.header is not None:
        return False
    if has_ucr_name(table.path):
        return all(is_mostly_numbers(column) or not column.counts for column in table.columns[1:-1])
    if len(table.columns) <= _LEAST_GUESSED_LENGTH:
        return False
    sample = Table(table.body.select(slice(None, None, max(1, len(table) // _SAMPLE_ROWS))), None)
    numbers = NumberReader(sample, ".")
    parsed = [numbers.parse(column) for column in sample.columns[1:-1][:1000]]
    if not parsed or sum(bool(strays) for _, strays in parsed) > 1:
        return False
    return is_smooth(np.stack([values for values, _ in parsed], axis=1))


def is_smooth(rows: Array) -> bool:
    """Whether neighbouring values go together, on one scale. A table's columns have no order, and many scales."""
    values = np.ma.masked_invalid(rows.astype(np.float64))
    spread = values.std(axis=0).compressed()
    if rows.shape[1] < _LEAST_GUESSED_LENGTH - 2 or not len(spread):
        return False
    centred = values - values.mean(axis=1, keepdims=True)
    together = (centred[:, 1:] * centred[:, :-1]).filled(0).sum() > 0.5 * (centred**2).filled(0).sum()
    return bool(together and spread.max() < 20 * np.median(spread))


def learn_ts(path: Path, hints: Hints) -> tuple[SignalEncoding, Samples]:
    file = read_ts(path, hints.encoding)
    series, cells = _labelled_series(file)
    task = hints.task or ("regression" if file.has_targets else None)
    label_format, labels = learn_labels(cells, f"{shown(path)}: the label", task)
    logger.info(f"{shown(path)}: {len(labels):,} signals in the .ts format ({file.encoding} text).")
    encoding = SignalEncoding.of_series(
        series, file.channels, unnamed_origin("label", label_format, labels, file.encoding), hints
    )
    return encoding, Samples(series.stretched(*encoding.shape), labels, shown(path))


def learn_signal_rows(table: Table, hints: Hints) -> tuple[SignalEncoding, Samples]:
    """From a table with a signal in each row."""
    ignored = [table.chosen(name, "--ignore") for name in hints.ignore]
    ignored += (grouping := [table.chosen(hints.group, "--group")] if hints.group else [])
    kept = {table.chosen(name, "--use").name for name in hints.use}
    label = label_beside_values(table, hints, ignored)
    skipped = [column.name for column in ignored if column not in label.columns]
    table = labelled_rows(table, label.column_in(table))
    labels = label.read(table, hints.task)
    others = {*(column.name for column in label.columns), *skipped}
    steps = [column for column in table.columns if column.name not in others]
    numbers = NumberReader.of(table, steps, given_dialect(hints).decimal)
    reasons = {}
    # Only a named column, or the first, can be something else than a step.
    for column in steps if table.header else steps[:1]:
        verdict = judge(column, numbers, keep=column.name in kept)
        if isinstance(verdict, str) and verdict not in ("constant", "empty") and (table.header or verdict == ID):
            reasons[column.name] = verdict
    report_left_out(str(table.path), reasons)
    steps = [column for column in steps if column.name not in reasons]
    dialect = replace(table.dialect, decimal=numbers.decimal)
    logger.info(
        f"{table.path}: {len(table):,} signals, one to a row, with the label in {label.name} "
        f"({describe_dialect(dialect)}). --kind table reads the columns as unrelated."
    )
    names = tuple(column.name for column in table.columns)
    id_column = next((name for name, reason in reasons.items() if reason == ID), None)
    origin = Origin(dialect, names, label.name, label.format.spellings(labels), id_column, None, label.format)
    series = _series(numbers, steps)
    encoding = SignalEncoding.of_series(series, 1, origin, hints, (*skipped, *reasons))
    groups = groups_in(table.chosen(grouping[0].name, "--group")) if grouping else None
    return encoding, Samples(series.stretched(*encoding.shape), labels, str(table.path), groups=groups)


def label_beside_values(table: Table, hints: Hints, ignored: list[Column]) -> ChosenLabel:
    """The first or the last column, where neither the user nor a header says which."""
    if hints.label is not None or table.header is not None:
        return ChosenLabel.of(table, hints, ignored)
    columns = [column for column in table.columns if column not in ignored] or table.columns
    first, last = columns[0], columns[-1]
    if could_be_labels(first) and could_be_labels(last) and not has_ucr_name(table.path):
        raise InputError(f"{table.path}: the first or the last column could be the label. Give --label 1 or -1.")
    usual = last if could_be_labels(last) and not could_be_labels(first) else first
    # Continuous values there may as well mean that the rows have no labels.
    return ChosenLabel.of(table, replace(hints, task=hints.task or "classification"), ignored, usual)


def _series(numbers: NumberReader, steps: list[Column]) -> Series:
    table = numbers.table
    if not steps:
        raise InputError(f"{table.path} has no values besides the label. Check the separator between them.")
    values = np.stack([numbers.read(column) for column in steps], axis=1)
    return Series(values[:, np.newaxis], str(table.path), table.body.lines.tolist())


def _labelled_series(file: TsFile) -> tuple[Series, list[str]]:
    source, lines = file.series.source, list(file.series.lines or ())
    rows = [row for row, label in enumerate(file.labels or ()) if not is_gap(label)]
    if not file.labels or not rows:
        raise NoLabelsError(f"{source} has no labels. Set @classLabel true, and end each row with :LABEL.")
    if lacking := [line for line, label in zip(lines, file.labels, strict=True) if is_gap(label)]:
        logger.warning(f"{source}: left out {len(lacking):,} rows with no label, on line {listed(lacking)}.")
    series = Series([file.series.signals[row] for row in rows], source, [lines[row] for row in rows])
    return series, [file.labels[row] for row in rows]
