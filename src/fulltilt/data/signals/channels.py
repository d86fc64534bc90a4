"""Which columns of a recording are its channels, and which tell the time or who was recorded."""

import logging
from dataclasses import dataclass

import numpy as np

from fulltilt.data.cells import listed, name_key, words_of
from fulltilt.data.samples import Array, Hints
from fulltilt.data.tabular.features import Feature, judge, report_left_out
from fulltilt.data.tabular.numeric import NumberReader
from fulltilt.data.tabular.table import Column
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

_TIME, _SUBJECT = "the time", "tells recordings apart"
_TIME_WORDS = {"time", "timestamp", "date", "datetime", "elapsed"}
_TIME_NAMES = {"t", "ts", "sec", "secs", "seconds", "ms", "millis", "frame", "sample", "step", "tick", "index"}
_SUBJECT_WORDS = {"subject", "user", "participant", "patient", "person", "volunteer", "device", "session", "trial"}
_SUBJECT_WORDS |= {"recording", "experiment", "run", "series", "sequence", "id", "no", "number", "name"}


@dataclass(frozen=True)
class Roles:
    channels: tuple[Feature, ...]
    subjects: tuple[str, ...]  # rows that differ in one of these belong to different recordings


def find_roles(numbers: NumberReader, columns: list[Column], hints: Hints) -> Roles:
    table = numbers.table
    kept = {table.chosen(name, "--use").name for name in hints.use}
    verdicts = {column.name: _role_of(column, numbers, column.name in kept, hints.window) for column in columns}
    reasons = {name: verdict for name, verdict in verdicts.items() if isinstance(verdict, str)}
    report_left_out(str(table.path), reasons)
    if not (channels := tuple(verdict for verdict in verdicts.values() if isinstance(verdict, Feature))):
        raise InputError(
            f"{table.path} has no column of readings. Check the --separator, or keep one with --use COLUMN."
        )
    logger.info(f"{table.path}: the channels are {listed(repr(channel.name) for channel in channels)}.")
    return Roles(channels, tuple(name for name, reason in reasons.items() if reason == _SUBJECT))


def _role_of(column: Column, numbers: NumberReader, keep: bool, window: int | None) -> Feature | str:
    verdict, words = judge(column, numbers, keep=True), set(words_of(column.name))
    is_number = isinstance(verdict, Feature) and verdict.categories is None
    if isinstance(verdict, str) or (keep and is_number):
        return verdict
    if words & _TIME_WORDS or name_key(column.name) in _TIME_NAMES:
        return _TIME
    if not (changes := np.count_nonzero(np.diff(column.codes if column.numbers is None else column.numbers))):
        return "constant"
    if words and words <= _SUBJECT_WORDS and len(column.as_text().values) < len(column.codes) / 2:
        return _SUBJECT
    holds_still = window is not None and changes < len(column.codes) / max(2 * window, 100)
    if not is_number:
        return _SUBJECT if holds_still else "words"
    values = numbers.parse(column, verdict.unit)[0]
    values = values[np.isfinite(values)]
    steps = np.diff(values)
    if len(steps) >= 10 and _only_rise(steps):
        return _TIME
    return _SUBJECT if holds_still and (values == values.round()).all() else verdict


def _only_rise(steps: Array) -> bool:
    """Apart from where one recording ends and the next begins."""
    return bool((steps < 0).mean() < 0.03 and (steps > 0).mean() > 0.5)
