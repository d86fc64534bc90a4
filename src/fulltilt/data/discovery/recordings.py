"""Recordings: tables with a column for each channel and a row for each moment.

Either each row has a label, or each recording has one from outside its file.
"""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from fulltilt.data.cells import listed, words_of
from fulltilt.data.discovery import windows
from fulltilt.data.discovery.channels import SUBJECT, role_of
from fulltilt.data.discovery.features import features_among
from fulltilt.data.discovery.groups import groups_in, groups_of_files, is_named_as_people, with_likely_groups
from fulltilt.data.discovery.label_columns import OUTCOME_NAMES, choose_label, label_column
from fulltilt.data.discovery.labels import read_labels, with_labels
from fulltilt.data.discovery.layout import find_table
from fulltilt.data.discovery.matching import with_training_names
from fulltilt.data.discovery.request import NoLabelsError, Request
from fulltilt.data.discovery.shapes import with_signal_length
from fulltilt.data.hints import BY_FOLDER
from fulltilt.data.manifest import Manifest, Values
from fulltilt.data.numbers import NumberReader
from fulltilt.data.origin import Origin
from fulltilt.data.table import Column, Table
from fulltilt.data.terms import Array
from fulltilt.errors import InputError
from fulltilt.progress import progress

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Windows:
    """Those of one file."""

    values: Array
    addresses: list[str]
    labels: list[object]
    blocks: Array
    subjects: Array
    times: Array  # as a share of the subject's rows
    groups: list[str]


def read_recordings(
    takes: Manifest, read: Callable[[int, Request], Table], request: Request, first: int = 0
) -> Manifest:
    """`takes` has a row for each recording, whose cells `read` gives. The `first` shows which columns are channels."""
    origin, tables = request.known, {}
    if origin is None:
        tables[first] = find_table(read(first, request), request.hints.header)
        origin = _origin_of(tables[first], takes.origin, request)
    signals, parts, later = [], dict[int, _Windows](), request.to_score(origin)
    with progress(f"reading {len(takes):,} recordings", len(takes)) as advance_to:
        for take in range(len(takes)):
            table = tables.pop(take, None) or find_table(read(take, later), known=origin)
            table.check_widths()
            table = with_training_names(table, origin, labelled=False)
            channels = [table.chosen(feature.name, "--use") for feature in origin.features]
            values = NumberReader.of(table, channels, origin.dialect.decimal or ".").values(origin.features)
            is_training = not request.known and not takes.splits[take]
            if not origin.windowed:
                signals.append(values.T)
            elif is_training or not request.needs_labels or origin.by_folder or _has_labels(table, origin, request):
                parts[take] = _windows_of(table, values, origin, request, is_training)
            advance_to(take + 1)
    takes = replace(takes, origin=origin)
    if origin.windowed:
        return _of_windows(takes, {take: part for take, part in parts.items() if len(part.values)}, request)
    whole = Values(takes.source, signals, addresses=list(map(takes.address_of, range(len(takes)))))
    manifest = replace(takes, inputs=(whole,), rows=np.arange(len(takes)))
    return manifest if request.known else with_signal_length(manifest, request.earlier)


def _origin_of(table: Table, origin: Origin, request: Request) -> Origin:
    hints, window = request.hints, request.window
    table.check_widths()
    ignored = [table.chosen(name, "--ignore") for name in hints.ignore if "." not in name or table.find(name)]
    if group := _group_column(table, request):
        ignored.append(group)
    if not origin.by_folder:
        usual = [column for name in (request.earlier or origin).label_columns if (column := table.find(name))]
        name, label_format = choose_label(table, hints, ignored, usual)
        origin = replace(origin, label_column=name, label_format=label_format)
        ignored += [table.chosen(name, "--label") for name in origin.label_columns]
    columns = [column for column in table.columns if column not in ignored]
    kept = {table.chosen(name, "--use") for name in hints.use if name not in origin.sensors}
    numbers = NumberReader.of(table, columns)
    roles = {column.name: role_of(column, numbers, column in kept, window) for column in columns}
    subjects = [name for name, role in roles.items() if role == SUBJECT]
    for name in subjects if origin.by_folder and hints.label is None and not origin.label_from else ():
        if table.header is None or OUTCOME_NAMES.intersection(words_of(name)):
            raise InputError(
                f"{table.source}: {name!r} changes now and then, as labels do, but the folders could be the classes "
                f"too. Choose with --label {name!r} or --label {BY_FOLDER}."
            )
    features = features_among(table, roles, request.earlier)
    logger.info(f"{table.source}: the channels are {listed(repr(feature.name) for feature in features)}.")
    return replace(
        origin,
        shape=(len(features), window or 1),
        windowed=window is not None,
        dialect=replace(table.dialect, decimal=numbers.decimal),
        columns=tuple(column.name for column in table.columns),
        features=features,
        subject_columns=(*subjects, *([group.name] if group else ())),
    )


def _group_column(table: Table, request: Request) -> Column | None:
    group = request.hints.group or "/"
    return table.chosen(group, "--group") if table.find(group) or group.removeprefix("-").isdecimal() else None


def _has_labels(table: Table, origin: Origin, request: Request) -> bool:
    """A training set's held-out files may lack them, as in competitions."""
    if request.known or (all(map(table.find, origin.label_columns)) and label_column(table, origin).counts):
        return True
    logger.warning(f"{table.source} has no labels, so it is not used. It can be predicted.")
    return False


def _windows_of(table: Table, values: Array, origin: Origin, request: Request, is_training: bool) -> _Windows:
    """Training windows overlap by half. A window has one subject, and one label or, of numbers, their mean."""
    length, has_labels = origin.shape[1], request.needs_labels and not origin.by_folder
    order, subjects = _by_subject(table, origin)
    runs, row_labels = windows.stretches(subjects), np.zeros(len(table))
    if has_labels:
        row_labels, has_label = (each[order] for each in read_labels(label_column(table, origin), origin, table.source))
        if not has_label.any():
            raise NoLabelsError(f"{table.source} has no labels in a column {origin.label_column!r}. Add them.")
        if not has_label.all():
            logger.warning(f"{table.source}: left out {np.count_nonzero(~has_label):,} rows with no label.")
        is_number = origin.label_format.task == "regression"
        classes = np.zeros(len(table), int) if is_number else np.unique(row_labels, return_inverse=True)[1]
        keys = np.where(has_label, subjects * (classes.max() + 1) + classes, -1)
        runs = [run for run in windows.stretches(keys) if has_label[run.start]]
    blocks = windows.blocks_of(runs, length) if is_training and has_labels else runs
    hop = max(1, length // 2) if is_training else length
    starts, block_of = windows.starts_in(blocks, length, hop, to_the_end=not request.needs_labels)
    lines, labels = table.lines[order], row_labels[starts]
    if origin.label_format.task == "regression":
        labels = np.array([row_labels[start : start + length].mean(axis=0) for start in starts])
        row_labels = row_labels.reshape(len(table), -1)[:, 0]
    kept = Counter[object]()  # by label, how many more rows lie in long stretches than in short ones
    for run in runs:
        kept[row_labels[run.start]] += len(run) if len(run) >= length else -len(run)
    if short := [run for run in runs if len(run) < length and (not has_labels or kept[row_labels[run.start]] < 0)]:
        longest = max(short, key=len)
        what = f"the label {str(row_labels[longest.start])!r} lasts" if has_labels else "a recording lasts"
        logger.warning(
            f"{table.source}, line {listed(lines[run.start] for run in short)}: left out rows, since {what} for "
            f"{len(longest):,} rows at most there, and not for a whole window."
        )
    people = _group_column(table, request) or next(
        (each for each in table.columns if is_named_as_people(each.name)), None
    )
    first_rows, last_rows = (np.searchsorted(subjects, subjects[starts], side) for side in ("left", "right"))
    return _Windows(
        windows.cut(values[order], starts, length, table.source),
        [f"{table.source}:{lines[start]}-{lines[start + length - 1]}" for start in starts],
        labels.tolist(),
        block_of,
        subjects[starts],
        (starts - first_rows) / (last_rows - first_rows),
        groups_in(people)[order[starts]].tolist() if people else [""] * len(starts),
    )


def _by_subject(table: Table, origin: Origin) -> tuple[Array, Array]:
    """An order of the rows that brings each recording's together, and the recording of each row in that order."""
    if not (codes := [column.codes for name in origin.subject_columns if (column := table.find(name))]):
        return np.arange(len(table)), np.zeros(len(table), int)
    _, first_rows, subjects = np.unique(np.stack(codes), axis=1, return_index=True, return_inverse=True)
    order = np.argsort(subjects := first_rows[subjects.ravel()], kind="stable")
    return order, subjects[order]


def _of_windows(takes: Manifest, parts: dict[int, _Windows], request: Request) -> Manifest:
    origin, hints, length = takes.origin, request.hints, takes.origin.shape[1]
    if not parts or not (request.known or 0 in takes.splits[list(parts)]):
        raise InputError(
            f"{takes.address_of(0) if len(takes) == 1 else takes.source} has no recording that lasts, with one label, "
            f"for a whole window of {length:,} rows. Put the rows in time order, or train with a smaller --window."
        )
    take_of = np.repeat(list(parts), [len(part.values) for part in parts.values()])
    names = list(map(takes.address_of if origin.by_folder else takes.name_of, take_of.tolist()))
    addresses = (
        names
        if origin.by_folder and request.needs_labels
        else [each for part in parts.values() for each in part.addresses]
    )
    source = takes.address_of(0) if len(takes) == 1 else takes.source
    values = Values(source, np.concatenate([part.values for part in parts.values()]), addresses=addresses)
    manifest = replace(
        takes.select(take_of), inputs=(values,), rows=np.arange(len(take_of)), blocks=take_of, times=None
    )
    if not request.needs_labels:
        return manifest
    blocks, subjects, times, groups = (
        np.concatenate([getattr(part, name) for part in parts.values()])
        for name in ("blocks", "subjects", "times", "groups")
    )
    takes_of_a_class = np.unique(takes.of_split("train").labels, return_counts=True)[1]
    # Whole recordings test better than their ends do, if each class has some to spare.
    if not origin.by_folder or hints.split == "time" or takes_of_a_class.min(initial=2) < 2:
        manifest = replace(manifest, times=times, series=subjects * len(takes) + take_of)
    if origin.by_folder:
        return manifest
    manifest = replace(manifest, blocks=blocks * len(takes) + take_of)
    if hints.group:
        manifest = replace(
            manifest,
            groups=groups if groups[0] or len(set(groups)) > 1 else groups_of_files(names, hints.group, source),
        )
    labels: list[Any] = [label for part in parts.values() for label in part.labels]
    if origin.label_format.numbers:
        column = Column.of("label", ["|".join(map(str, numbers)) for numbers in labels])
    elif origin.label_format.task == "regression":
        column = Column("label", pa.chunked_array([labels]))
    else:
        column = Column.of("label", list(map(str, labels)))
    people = [Column.of(name, groups.tolist()) for name in origin.columns if is_named_as_people(name)][:1]
    manifest = with_likely_groups(replace(manifest, labels=np.array(labels)), people)
    return with_labels(manifest, column, request, f"{source}: column {origin.label_column!r}")
