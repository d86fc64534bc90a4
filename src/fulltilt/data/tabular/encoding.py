"""A table's rows as vectors: numbers as they are, and categories one-hot."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import numpy as np

from fulltilt.data.archives import shown
from fulltilt.data.arrays.shapes import read_array_samples, samples_from_array
from fulltilt.data.cells import listed
from fulltilt.data.float32 import is_coarse, loses_spread, report_lost_spread
from fulltilt.data.groups import groups_in
from fulltilt.data.labels.columns import labelled_rows
from fulltilt.data.labels.formats import ChosenLabel, LabelFormat
from fulltilt.data.parallel import in_parallel
from fulltilt.data.samples import Array, Encoding, Hints, Kind, Samples
from fulltilt.data.split_files import ARRAY_SUFFIXES, file_to_score, suffix_of
from fulltilt.data.tabular.features import ID, Feature, OneHotRows, is_named_as_id, judge, report_left_out
from fulltilt.data.tabular.leaks import report_leaks
from fulltilt.data.tabular.numeric import NumberReader
from fulltilt.data.tabular.origin import Origin, texts
from fulltilt.data.tabular.table import Column, Table, describe_dialect, given_dialect, numbered
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

_ROWS_IN_CACHE = 8192


@dataclass
class TableEncoding(Encoding):
    kind: ClassVar[Kind] = "table"

    features: tuple[Feature, ...]
    origin: Origin

    def __post_init__(self) -> None:
        self.shape = (sum(feature.width for feature in self.features),)

    @classmethod
    def of_numbers(cls, count: int, origin: Origin) -> Self:
        """For rows that came from an array."""
        names = tuple(numbered(place) for place in range(count))
        origin = replace(origin, columns=(*names, origin.label))
        return cls(tuple(map(Feature, names)), origin)

    @property
    def label_format(self) -> LabelFormat:
        return self.origin.label_format

    def describe(self) -> str:
        categorical = sum(feature.categories is not None for feature in self.features)
        counts = {"numeric": len(self.features) - categorical, "categorical": categorical}
        parts = " and ".join(f"{count:,} {sort}" for sort, count in counts.items() if count)
        return f"rows of {parts} column{'s' * (len(self.features) > 1)}"

    def to_json(self) -> dict[str, Any]:
        features = [
            {"name": feature.name, "unit": feature.unit}
            if feature.categories is None
            else {"name": feature.name, "categories": list(feature.categories)}
            for feature in self.features
        ]
        return {"input_shape": list(self.shape), "features": features, **self.origin.to_json()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        features = tuple(
            Feature(item["name"], texts(item["categories"]))
            if "categories" in item
            else Feature(item["name"], unit=str(item["unit"]))
            for item in stored["features"]
        )
        encoding = cls(features, Origin.from_json(stored))
        named = {feature.name for feature in features} <= set(encoding.origin.columns)
        if not features or not named or list(encoding.shape) != list(stored["input_shape"]):
            raise ValueError("the features do not match the columns or the input shape")
        return encoding

    def read_labelled(self, path: Path) -> Samples:
        with file_to_score(path) as file:
            return self._read(file, labelled=True)

    def read_inputs(self, path: Path) -> Samples:
        with file_to_score(path) as file:
            return self._read(file, labelled=False)

    def from_array(self, values: Array, source: str) -> Samples:
        self._require_numbers(source)
        return samples_from_array(values, self.shape, source)

    def from_table(self, table: Table) -> Samples:
        return self._samples(table, self.match(table), np.empty(0, str))

    def _read(self, path: Path, *, labelled: bool) -> Samples:
        origin = self.origin
        if suffix_of(path) in ARRAY_SUFFIXES:
            self._require_numbers(str(path))
            samples = read_array_samples(path, self.shape, labelled, origin.label, origin.sample_axis)
            return replace(samples, labels=origin.read_labels(samples.labels, shown(path)))
        whole, found = self.columns_in(path, labelled=labelled)
        if not labelled:
            return self._samples(whole, found, np.empty(0, str))
        found = self.match(table := labelled_rows(whole, origin.label_in(whole, found)))
        labels = origin.read_labels(origin.label_in(table, found), shown(path))
        return self._samples(table, found, labels, is_whole=table is whole)

    def _samples(self, table: Table, found: dict[str, Column], labels: Array, *, is_whole: bool = True) -> Samples:
        names = self.origin.names_in(table, found, is_whole=is_whole)
        return Samples(self.encode(table, found), labels, str(table.path), names=names)

    def columns_in(self, path: Path, *, labelled: bool) -> tuple[Table, dict[str, Column]]:
        """A later file, and its columns by their training names."""
        needed = [feature.name for feature in self.features]
        measured = [feature.name for feature in self.features if feature.categories is None]
        table = self.origin.read(path, needed, measured, labelled=labelled)
        table.check_widths()
        return table, self.match(table)

    def encode(self, table: Table, found: dict[str, Column]) -> Array:
        numeric = [found[feature.name] for feature in self.features if feature.categories is None]
        numbers = NumberReader.of(table, numeric, None, table.dialect.decimal or self.origin.dialect.decimal or ".")
        inputs, unseen = _encode(self.features, found, numbers)
        _report_unseen(table, unseen)
        return _spread(inputs, self.features)

    def _require_numbers(self, source: str) -> None:
        if any(feature.categories is not None for feature in self.features):
            raise InputError(f"{source} holds arrays, but the model was trained on categories. Give a table.")

    def match(self, table: Table) -> dict[str, Column]:
        """The table's column for each training column that it has."""
        origin, needed = self.origin, [feature.name for feature in self.features]
        if table.header is not None and origin.dialect.header:
            return origin.by_name(table, needed)
        columns = table.every_column
        unlabelled = [name for name in origin.columns if name not in origin.label_columns]
        # Empty cells at the end of the rows may be gaps, or nothing.
        widths = range(len(table.columns), len(columns) + 1)
        layouts = [names for names in (origin.columns, unlabelled, needed) if len(names) in widths]
        if not layouts:
            raise InputError(
                f"{table.path} has {len(table.columns)} columns and none of the training file's names. Give it the "
                f"same {len(unlabelled)} in the same order, with or without the label: {listed(unlabelled)}."
            )
        if len(layouts) > 1 and layouts[0] is origin.columns:
            labelled = origin.holds_labels(columns[origin.columns.index(origin.label)])
            layouts = layouts if labelled else layouts[1:]
        if origin.dialect.header:
            logger.warning(f"{table.path} has no header, so its columns are taken to be: {listed(layouts[0])}.")
        return dict(zip(layouts[0], columns, strict=False))


def learn_table(table: Table, hints: Hints) -> tuple[TableEncoding, Samples]:
    """The encoding that suits a training table, and its rows in that encoding."""
    table.check_widths()
    ignored = [table.chosen(name, "--ignore") for name in hints.ignore]
    ignored += (grouping := [table.chosen(hints.group, "--group")] if hints.group else [])
    like = hints.like if isinstance(hints.like, TableEncoding) else None
    if like and hints.label is None and all(map(table.find, like.origin.label_columns)):
        hints = replace(hints, label=",".join(like.origin.label_columns))
    label = ChosenLabel.of(table, hints, ignored)
    skipped = {column.name for column in (*label.columns, *ignored)}
    kept = {table.chosen(name, "--use").name for name in hints.use}
    table = labelled_rows(table, label.column_in(table))
    found = {column.name: column for column in table.every_column}
    labels = label.read(table, hints.task)

    candidates = [column for column in table.columns if column.name not in skipped]
    numbers = NumberReader.of(table, candidates, given_dialect(hints).decimal)
    dialect = replace(table.dialect, decimal=numbers.decimal)
    logger.info(f"{table.path}: a table of {len(table):,} rows ({describe_dialect(dialect)}).")
    verdicts = {column.name: judge(column, numbers, keep=column.name in kept) for column in candidates}
    features = tuple(verdict for verdict in verdicts.values() if isinstance(verdict, Feature))
    reasons = {name: verdict for name, verdict in verdicts.items() if isinstance(verdict, str)}
    if like:
        features = features_like(like, table, skipped)
    else:
        report_left_out(str(table.path), reasons)
    if not features:
        raise InputError(
            f"{table.path} has no column to learn from besides the label {label.name!r}. "
            "Check the --separator, or keep a column that was left out with --use COLUMN."
        )
    if categorical := [f"{item.name!r} ({item.width})" for item in features if item.categories is not None]:
        logger.info(f"{table.path}: read as categories: {listed(categorical)}.")

    ids = [name for name, reason in reasons.items() if reason == ID]
    ids += [column.name for column in ignored if is_named_as_id(column.name)]
    id_column = max(ids, key=lambda name: (len(found[name].counts), is_named_as_id(name)), default=None)
    names = tuple(found)[: max(len(table.columns), list(found).index(label.name) + 1)]
    origin = Origin(dialect, names, label.name, label.format.spellings(labels), id_column, None, label.format)
    encoding, (inputs, unseen) = TableEncoding(features, origin), _encode(features, found, numbers)
    _report_unseen(table, unseen if like else {})
    # Parsing is slow, so only the columns that float32 may have harmed are parsed again.
    written = [
        (item, values) for item, values in zip(features, inputs.T, strict=True) if found[item.name].numbers is None
    ]
    coarse = [item for item, values in written if not item.categories and is_coarse(values)]
    lost = [repr(item.name) for item in coarse if loses_spread(numbers.parse(found[item.name], item.unit)[0])]
    report_lost_spread(str(table.path), lost)
    if hints.kind != "image":
        report_leaks(str(table.path), [feature.name for feature in features], inputs, labels)
    groups = groups_in(found[grouping[0].name]) if grouping else None
    return encoding, Samples(_spread(inputs, features), labels, str(table.path), groups=groups)


def features_like(earlier: TableEncoding, table: Table, skipped: Collection[str]) -> tuple[Feature, ...]:
    """Those of a model that is trained further, as this table spells their names."""
    found = earlier.origin.by_name(table, [feature.name for feature in earlier.features])
    features = tuple(replace(feature, name=found[feature.name].name) for feature in earlier.features)
    if given_away := [repr(feature.name) for feature in features if feature.name in skipped]:
        raise InputError(
            f"{table.path}: the --from run reads {listed(given_away)}, so it cannot be a label or ignored."
        )
    return features


def _report_unseen(table: Table, unseen: dict[str, list[str]]) -> None:
    for name, values in unseen.items():
        logger.warning(
            f"{table.path}, column {name!r}: categories not seen in training count as gaps: {listed(values)}."
        )


def _encode(
    features: tuple[Feature, ...], found: dict[str, Column], numbers: NumberReader
) -> tuple[Array, dict[str, list[str]]]:
    """A value for each row and feature, and each column's values that are not among its categories."""
    columns, unseen = zip(*(feature.encode(found[feature.name], numbers) for feature in features), strict=True)
    inputs = np.empty((len(numbers.table), len(features)), np.float32)

    def fill(start: int) -> None:
        rows = slice(start, start + _ROWS_IN_CACHE)
        np.stack([column[rows] for column in columns], axis=1, out=inputs[rows], casting="unsafe")

    list(in_parallel(fill, range(0, len(inputs), _ROWS_IN_CACHE)))
    return inputs, {feature.name: values for feature, values in zip(features, unseen, strict=True) if values}


def _spread(inputs: Array, features: tuple[Feature, ...]) -> Array:
    has_categories = any(feature.categories is not None for feature in features)
    return cast(Array, OneHotRows(inputs, features)) if has_categories else inputs
