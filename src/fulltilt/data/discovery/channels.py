"""Which columns of a recording are its channels, and which files are the sensors of one recording."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from fulltilt.data.cells import listed, name_key, words_of
from fulltilt.data.discovery.features import Verdict, judge
from fulltilt.data.discovery.folder import Folder
from fulltilt.data.discovery.layout import find_table
from fulltilt.data.discovery.names import PERSON_WORDS, file_of, folder_of, split_named
from fulltilt.data.discovery.request import Request
from fulltilt.data.discovery.time_order import TIME_NAMES, TIME_WORDS
from fulltilt.data.formats.recordings import ANNOTATIONS
from fulltilt.data.numbers import NumberReader, is_mostly_numbers
from fulltilt.data.origin import Feature
from fulltilt.data.table import Column, Table
from fulltilt.data.terms import Array
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

TIME, SUBJECT = "the time", "tells recordings apart"
_SUBJECT_WORDS = PERSON_WORDS | {"session", "trial", "recording", "experiment", "run", "series", "sequence"}
_SUBJECT_WORDS |= {"id", "no", "number", "name"}
_SENSOR = re.compile(r"acc|gyr|mag|grav|orient|baro|pressure|rotation|ecg|emg|eeg|eda|ppg|bvp|imu|gps", re.IGNORECASE)


def role_of(column: Column, numbers: NumberReader, keep: bool, window: int | None) -> Verdict:
    verdict, words = judge(column, numbers, keep=True), set(words_of(column.name))
    is_number = isinstance(verdict, Feature) and verdict.is_number
    if isinstance(verdict, str) or (keep and is_number) or column.declared == "channel":
        return verdict
    if column.declared == "categories" and column.name in ANNOTATIONS[1:]:
        return "annotations"
    values = numbers.parse(column, verdict.unit)[0] if is_number else column.codes
    if _is_time(column, values if is_number else None):
        return TIME
    if not (changes := np.count_nonzero(np.diff(np.nan_to_num(values)))):
        return "constant"
    if words and words <= _SUBJECT_WORDS and len(column.values) < len(column) / 2:
        return SUBJECT
    holds_still = window is not None and changes < len(column) / max(2 * window, 100)
    return SUBJECT if holds_still and not np.nansum(values % 1) else verdict if is_number else "words"


def sensors_among(folder: Folder, names: list[str], request: Request) -> tuple[str, ...]:
    """The names of files that every take's folder has, unless they are numbered, or people, as --group says."""
    if request.known:
        return request.known.sensors
    hints, by_take = request.hints, defaultdict(set)
    for name in names:
        by_take[folder_of(name)].add(file_of(name))
    shared = sorted(set.intersection(*by_take.values()))
    are_nested = all(sum(not split_named(part) for part in take.split("/")) > 1 for take in by_take)
    is_named_alike = len({re.sub(r"\d+", "", name) for name in shared}) < 2 and not set(shared) & set(hints.use)
    if len(by_take) < 2 or len(shared) < 2 or is_named_alike or len(shared) * len(by_take) < 0.8 * len(names):
        return ()
    if not any(name in hints.use or name in hints.ignore or _SENSOR.search(name) for name in shared):
        if hints.group or not are_nested or len({folder_of(take) for take in by_take}) < 2:
            return ()
        raise InputError(
            f"{folder.path}: each folder has {listed(shared, 4)}. If they are sensors of one recording, give "
            f"{' '.join(f'--use {name!r}' for name in shared)}. If each is a recording, give --group '(.+)[.]'."
        )
    sensors = [name for name in shared if name in hints.use] or [name for name in shared if name not in hints.ignore]
    logger.info(f"{folder.path}: {listed(sensors)} are the channels of one recording. --ignore FILE leaves one out.")
    return tuple(sensors)


def joined_sensors(source: str, sensors: Mapping[str, Table], header: bool | None) -> Table:
    """At the moments of the one with the most rows: by their times if all have some, and else from start to end."""
    channels, times = dict[tuple[str, str], Array](), dict[str, Array]()
    for name, cells in sensors.items():
        (table := find_table(cells, header)).check_widths()
        numbers = NumberReader.of(table, columns := list(filter(is_mostly_numbers, table.columns)), ".")
        for column in columns:
            if _is_time(column, values := numbers.parse(column)[0]):
                times.setdefault(name, values)
            else:
                channels[name, column.name] = values
    if len(times) < len(sensors):
        times = {name: np.linspace(0, 1, len(values)) for (name, _), values in channels.items()}
    moments = max(times.values(), key=len, default=np.empty(0))
    if apart := [name for name, own in times.items() if own[0] > moments[-1] or own[-1] < moments[0]]:
        raise InputError(
            f"{source}: the times in {apart[0]} lie outside those of the others. Give --ignore {apart[0]!r}."
        )
    resampled = {
        f"{name.partition('.')[0]} {title}": np.interp(moments, times[name], values)
        for (name, title), values in channels.items()
    }
    return Table.of_columns(source, [Column(name, pa.chunked_array([values])) for name, values in resampled.items()])


def _is_time(column: Column, values: Array | None) -> bool:
    """By its name, unless it goes back and forth as a reading does; or by values that rise, but for a new recording."""
    is_named = not TIME_WORDS.isdisjoint(words_of(column.name)) or name_key(column.name) in TIME_NAMES
    if values is None or len(steps := np.diff(values[np.isfinite(values)])) < 10:
        return is_named
    falls, rises = (steps < 0).mean(), (steps > 0).mean()
    return bool((is_named and min(falls, rises) < 0.3) or (falls < 0.03 and rises > 0.5))
