"""A table with a sample in each row: features, the steps of a signal, the pixels of a picture, or a file's bytes."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from fulltilt.data.cells import listed
from fulltilt.data.discovery.features import (
    ID,
    Verdict,
    as_categories,
    features_among,
    for_a_table,
    is_named_as_id,
    judge,
    report_readings,
)
from fulltilt.data.discovery.groups import groups_in, with_likely_groups
from fulltilt.data.discovery.label_columns import choose_label, could_be_labels, label_column, split_column
from fulltilt.data.discovery.labels import learned, read_labels
from fulltilt.data.discovery.leaks import report_leaks
from fulltilt.data.discovery.matching import with_training_names
from fulltilt.data.discovery.names import has_ucr_name
from fulltilt.data.discovery.request import NoLabelsError, Request
from fulltilt.data.discovery.shapes import is_smooth, shape_as, with_signal_length
from fulltilt.data.discovery.time_order import times_of
from fulltilt.data.formats.endings import FILE_KINDS, Kind, kind_by_content
from fulltilt.data.hints import Hints
from fulltilt.data.manifest import Manifest, Values
from fulltilt.data.numbers import NumberReader, is_mostly_numbers
from fulltilt.data.origin import Feature, Origin
from fulltilt.data.table import Column, Table
from fulltilt.data.terms import SPLITS, Array
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

_LEAST_GUESSED_LENGTH = 16
_SAMPLE_ROWS = 50


def read_rows(table: Table, request: Request) -> Manifest:
    hints = request.hints
    table, files = _without_bytes(table, request)
    if request.known:
        origin = request.known
        table = table if files else _as_in_training(table, origin, request.needs_labels)
        table.parse_numbers()
    else:
        table.parse_numbers()
        kind = kind_by_content(next(filter(None, files))) if files else None
        origin = _label_of(
            table, request, kind or hints.kind or ("signal" if looks_like_signals(table) else "table"), bool(files)
        )
    labels, places = np.zeros(len(table)), None
    if request.needs_labels:
        labels, has_label = read_labels(column := label_column(table, origin), origin, table.source)
        if not has_label.all():
            _report_unlabelled(table, column, has_label)
            table, labels, places = table.select(has_label), labels[has_label], np.flatnonzero(has_label)
            table.parse_numbers()
    if not request.known:
        origin = learned(origin, labels, column, request, f"{table.source}: column {origin.label_column!r}")
    if files:
        values: Array | list[bytes] = files if places is None else [files[place] for place in places]
    else:
        origin = origin if request.known else _with_inputs(table, origin, request)
        values = _values(table, origin, labels if not request.known else None)
    ids = table.find(origin.id_column) if origin.id_column and len(values) == len(table) else None
    is_shown = request.known and request.needs_labels and origin.kind == "table"
    cells = [table.chosen(each.name, "--use") for each in origin.features] if is_shown else []
    inputs = Values(table.source, values, places, ids=ids, lines=table.lines, cells=cells)
    manifest = Manifest.of(origin, inputs, labels=labels[: len(values)])
    if not request.needs_labels:
        return manifest
    if found := _own_splits(table, origin, hints):
        manifest = replace(manifest, splits=np.array([SPLITS.index(split or "train") for split in found[1]], np.int8))
    if group := hints.group and table.find(hints.group if request.known else table.chosen(hints.group, "--group").name):
        manifest = replace(manifest, groups=groups_in(group))
    may_tell = table.outer_columns if table.header or origin.kind == "table" else []
    others = [column for column in may_tell if column.name not in origin.label_columns]
    manifest = with_likely_groups(manifest, others)
    if request.known:
        return manifest
    manifest = replace(manifest, times=times_of(table, others, hints))
    return with_signal_length(manifest, request.earlier) if origin.kind == "signal" else manifest


def _set_aside(table: Table, hints: Hints) -> list[Column]:
    """The columns that flags make neither inputs nor labels."""
    ignored = [table.chosen(name, "--ignore") for name in hints.ignore]
    return [*ignored, table.chosen(hints.group, "--group")] if hints.group else ignored


def _without_bytes(table: Table, request: Request) -> tuple[Table, list[bytes]]:
    """And the cells of the column that holds pictures or clips, if one does."""
    places = [place for place, sort in enumerate(table.cells.schema.types) if sort == pa.large_binary()]
    if not places or table.header is None:
        return table, []
    media = []
    for column in (table.every_column[place] for place in places):
        kind = kind_by_content(next(filter(None, column.head(100).cells.to_pylist()), b""))
        is_ignored = any(column.name.partition(".")[0] == name.partition(".")[0] for name in request.hints.ignore)
        if kind and request.kind in (None, kind) and not is_ignored:
            media.append(column)
        elif not (is_ignored or request.kind == "table" or request.known):
            raise InputError(
                f"{table.source}: the column {column.name!r} holds bytes that are no pictures or clips. "
                f"Give --ignore {column.name!r}, or --kind table for the other columns alone."
            )
    if len(media) > 1:
        raise InputError(f"{table.source}: {listed(each.name for each in media)} all hold files. --ignore all but one.")
    blank = pa.chunked_array([pa.repeat("", len(table))])
    cells = pa.table(
        [blank if place in places else each for place, each in enumerate(table.cells.columns)], table.cells.column_names
    )
    return replace(table, cells=cells), [content or b"" for column in media for content in column.cells.to_pylist()]


def _as_in_training(table: Table, known: Origin, labelled: bool) -> Table:
    if known.kind in FILE_KINDS and not known.features:
        raise InputError(f"{table.source} is a table, but the model takes {FILE_KINDS[known.kind]}. Give those.")
    if known.features:
        table.check_widths()
    elif known.shape[0] > 1:
        raise InputError(
            f"{table.source} has one channel to a row, but the model was trained on {known.shape[0]}. "
            "Give a .ts, .npz or .mat file."
        )
    elif len(table.columns) == 1 and len(table) > 1 and known.shape[1] > 1 and not labelled:
        logger.info(f"{table.source} has one column, which is read as one signal.")
        return replace(table, dialect=replace(table.dialect, header=False))
    return with_training_names(table, known, labelled=labelled)


def _label_of(table: Table, request: Request, kind: Kind, has_files: bool) -> Origin:
    hints, earlier, usual = request.hints, request.earlier, list[Column]()
    request.require_kind(table.source, *(FILE_KINDS if has_files else ("table", "signal", "image")))
    if kind != "signal":
        table.check_widths()
    ignored = _set_aside(table, hints)
    if earlier and table.header:
        usual = [column for name in earlier.label_columns if (column := table.find(name))]
    elif kind != "table" and table.header is None and hints.label is None:
        first, *_, last = ([column for column in table.columns if column not in ignored] or table.columns) * 2
        if could_be_labels(first) and could_be_labels(last) and not has_ucr_name(table.source):
            raise InputError(f"{table.source}: the first or the last column could be the label. Give --label 1 or -1.")
        usual = [last if could_be_labels(last) and not could_be_labels(first) else first]
        hints = replace(hints, task=hints.task or "classification")  # continuous values there may well be no labels
    if hints.label is None and table.header and (found := split_column(table)):
        ignored.append(found[0])
    name, label_format = choose_label(table, hints, ignored, usual)
    return Origin(kind=kind, label_column=name, label_format=label_format, dialect=table.dialect)


def _own_splits(table: Table, origin: Origin, hints: Hints) -> tuple[Column, Sequence[str | None]] | None:
    """A column that divides the rows into training and other splits, unless the model reads or predicts it."""
    if (
        table.header is None
        or hints.split
        or not (found := split_column(table))
        or not {"train"} < set(found[1]) - {None}
    ):
        return None
    taken = {*origin.label_columns, *hints.use, *hints.ignore, *(feature.name for feature in origin.features)}
    return None if found[0].name in taken else found


def _with_inputs(table: Table, origin: Origin, request: Request) -> Origin:
    hints, kind, ignored = request.hints, origin.kind, _set_aside(table, request.hints)
    if found := _own_splits(table, origin, hints):
        logger.info(
            f"{table.source}: the column {found[0].name!r} gives each row's split. --split random does not use it."
        )
        ignored.append(found[0])
    columns = [each for each in table.columns if each not in ignored and each.name not in origin.label_columns]
    numbers, kept = NumberReader.of(table, columns), {table.chosen(name, "--use").name for name in hints.use}
    declared = {table.chosen(name, "--category") for name in hints.category}
    verdicts = dict[str, Verdict]()
    for place, column in enumerate(columns):
        is_step = kind == "signal" and table.header is None and place > 0  # only a name or the first place can tell
        is_pixel = (
            kind == "image" and not is_named_as_id(column.name) and (not table.header or table.header[0] or place)
        )
        verdict = (
            Feature(column.name, "") if is_step else judge(column, numbers, keep=bool(column.name in kept or is_pixel))
        )
        if kind != "table" and isinstance(verdict, Feature) and (verdict.parts or verdict.tokens):
            verdict = "dates" if verdict.parts else "free text"
        if kind == "signal" and (verdict in ("constant", "empty") or (table.header is None and verdict != ID)):
            verdict = Feature(column.name, "")
        if column in declared:
            verdict = as_categories(column) if column.counts else "empty"
        elif kind == "table" and isinstance(verdict, Feature):
            verdict = for_a_table(verdict, column, numbers)
        verdicts[column.name] = verdict
    features = features_among(table, verdicts, request.earlier if kind == "table" else None)
    if kind != "table" and (words := [repr(each.name) for each in features if not each.is_number]):
        raise InputError(f"{table.source}: these columns hold words: {listed(words)}. Leave them out with --ignore.")
    report_readings(table.source, features)
    ids = [
        column
        for column in table.columns
        if verdicts.get(column.name) == ID or (column in ignored and is_named_as_id(column.name))
    ]
    id_column = (
        ids[0]
        if len(ids) == 1
        else max(ids, key=lambda each: (len(each.counts), is_named_as_id(each.name)), default=None)
    )
    dialect = replace(table.dialect, decimal=numbers.decimal)
    origin = replace(
        origin,
        dialect=dialect,
        columns=tuple(each.name for each in table.columns),
        id_column=id_column.name if id_column else None,
    )
    what = "signals, one to a row" if kind == "signal" else "rows"
    other = " --kind table reads the columns as unrelated." * (kind == "signal")
    logger.info(f"{table.source}: {len(table):,} {what} ({dialect.describe()}).{other}")
    if kind == "signal":
        used = {*origin.label_columns, *(feature.name for feature in features)}
        return replace(origin, skipped_columns=tuple(name for name in origin.columns if name not in used))
    return replace(
        origin, features=features, shape=shape_as(kind, (sum(each.slots for each in features),), table.source)
    )


def _values(table: Table, origin: Origin, training_labels: Array | None) -> Array:
    features = origin.features
    if not features:
        names = (
            origin.input_columns
            if table.dialect.header and origin.dialect.header
            else [each.name for each in table.columns]
        )
        special = (
            {*origin.label_columns, *origin.skipped_columns}
            if len(table.columns) > 1 or training_labels is not None
            else ()
        )
        if not (features := tuple(Feature(name) for name in names if name not in special)):
            raise InputError(f"{table.source} has no values besides the label. Check the separator between them.")
    numeric = [table.chosen(each.name, "--use") for each in features if each.is_number]
    values = NumberReader.of(table, numeric, origin.dialect.decimal or ".").values(features)
    if origin.kind == "signal":
        return values.reshape(1, 1, -1) if len(table.columns) == 1 < origin.shape[1] else values[:, np.newaxis]
    if origin.kind == "image":
        if (gaps := np.isnan(values).any(axis=1)).any():
            raise InputError(f"{table.where(int(gaps.argmax()))} lacks some pixels. Fill them in, or remove the row.")
        return values.reshape(-1, *origin.shape)
    if training_labels is not None:
        slots = [None if each.tokens else each.name for each in features for _ in range(each.slots)]
        for labels in training_labels.reshape(len(values), -1).T:
            report_leaks(table.source, slots, values, labels)
    return values


def _report_unlabelled(table: Table, column: Column, has_label: Array) -> None:
    if not has_label.any():
        raise NoLabelsError(f"{table.source} has no labels: its column {column.name!r} is empty. Fill it in.")
    words = [repr(column.values[code]) for code in np.unique(column.codes[~has_label]).tolist() if column.values[code]]
    logger.warning(
        f"{table.source}: left out {np.count_nonzero(~has_label):,} rows with no label, on line "
        f"{listed(table.lines[~has_label].tolist())}." + f" If {listed(words)} is a class, rename it." * bool(words)
    )


def looks_like_signals(table: Table) -> bool:
    """Whether rows with no header are series: named as in the UCR archive, or long and smooth."""
    if table.header is not None:
        return False
    if has_ucr_name(table.source):
        return all(is_mostly_numbers(column) or not column.counts for column in table.columns[1:-1])
    if len(table.columns) <= _LEAST_GUESSED_LENGTH:
        return False
    sample = table.select(np.arange(len(table)) % max(1, len(table) // _SAMPLE_ROWS) == 0)
    parsed = [NumberReader(sample, ".").parse(column) for column in sample.columns[1:-1][:1000]]
    is_numbers = bool(parsed) and sum(bool(strays) for _, strays in parsed) <= 1
    return is_numbers and is_smooth(np.stack([values for values, _ in parsed], axis=1))
