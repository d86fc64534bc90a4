"""From a path that the user gave to samples. The one place that chooses a reader."""

import logging
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from fulltilt.data.archives import opened, shown
from fulltilt.data.arrays.splits import read_array_splits
from fulltilt.data.files import visible_names
from fulltilt.data.groups import report_shared_groups
from fulltilt.data.labels.columns import NoLabelsError
from fulltilt.data.media.cifar import packed_images_in
from fulltilt.data.media.file_encoding import FileEncoding
from fulltilt.data.media.idx import is_idx
from fulltilt.data.media.idx_folder import has_idx_name
from fulltilt.data.media.kinds import media_kind
from fulltilt.data.media.pixel_tables import read_pixel_table
from fulltilt.data.media.splits import read_listed_media, read_media
from fulltilt.data.samples import Encoding, Hints, Kind, Samples, Splits
from fulltilt.data.signals.encoding import learn_signal_rows, learn_ts, looks_like_signals
from fulltilt.data.signals.recording_splits import learn_recording, read_long_recordings, read_recording_folders
from fulltilt.data.signals.recordings import RecordingEncoding
from fulltilt.data.split_files import (
    ARRAY_SUFFIXES,
    check_exists,
    find_split_files,
    is_data_file,
    partners_of,
    suffix_of,
)
from fulltilt.data.tabular.encoding import learn_table
from fulltilt.data.tabular.grid import Dialect, Grid
from fulltilt.data.tabular.table import given_dialect, read_grid, table_in
from fulltilt.data.unused_flags import warn_of_unused_flags
from fulltilt.errors import FulltiltError, InputError

logger = logging.getLogger(__name__)

_ENCODINGS = {
    "image": ("media.images", "ImageEncoding"),
    "audio": ("media.audio", "AudioEncoding"),
    "signal": ("signals.encoding", "SignalEncoding"),
    "table": ("tabular.encoding", "TableEncoding"),
}
_MOST_PLOTS = 10
_UNREAD_FORMATS = {".xls", ".xlsb", ".ods", ".numbers", ".feather", ".json", ".jsonl", ".sav"}
_UNREAD_FORMATS |= {".pkl", ".pickle", ".pt", ".pth", ".h5", ".hdf5"}


def encoding_class(kind: Kind) -> type[Encoding]:
    """Raises KeyError for a kind that does not exist."""
    module, name = _ENCODINGS[kind]
    found: type[Encoding] = getattr(import_module(f"fulltilt.data.{module}"), name)
    return found


def stored_encoding(kind: Kind, stored: dict[str, Any]) -> Encoding:
    return (RecordingEncoding if kind == "signal" and "channels" in stored else encoding_class(kind)).from_json(stored)


def read_splits(path: Path, hints: Hints) -> Splits:
    """Everything in a data set, for training."""
    check_exists(path)
    if path.is_file() and suffix_of(path) in _UNREAD_FORMATS:
        raise InputError(
            f"{path}: {suffix_of(path)} files are not read. Save it as CSV, Parquet, .xlsx, .ts, .npz or .mat."
        )
    try:
        with opened(path) as place:
            splits = read_media(path, hints) if _is_media(place, hints) else _read_data_files(place, hints)
    except MemoryError:
        raise FulltiltError(
            f"Memory ran out while reading {path}. Use a part of the data, or a machine with more memory."
        ) from None
    if hints.group and splits.train.groups is None:
        raise InputError(f"{path} has neither columns nor a file for each sample, so --group has no meaning. Drop it.")
    if hints.group:
        report_shared_groups(splits)
    return splits


def _read_data_files(place: Path, hints: Hints) -> Splits:
    if place.is_dir() and hints.kind in (None, "signal"):
        if recordings := read_recording_folders(place, hints):
            return recordings
        if hints.window and (recordings := read_long_recordings(place, hints)):
            return recordings
    files = find_split_files(place) if place.is_dir() else {"train": place}
    if "train" not in files:
        raise InputError(f"{place} has no training file. Put train in its name, or give the one file to train on.")
    splits = _read_training_file(files.pop("train"), hints)
    if isinstance(splits.encoding, FileEncoding) and splits.encoding.label_column:  # it has found its own splits
        return splits
    if place.is_file() and (splits.encoding.kind == "signal" or place.suffix == ".data"):
        files = partners_of(place)
    val, test = (_read_held_out(splits.encoding, files.get(split), split) for split in ("val", "test"))
    return replace(splits, val=splits.val if val is None else val, test=splits.test if test is None else test)


def _is_media(place: Path, hints: Hints) -> bool:
    """Pictures and clips often have a list of labels or a note beside them, and a table may have a plot."""
    if place.is_file():
        return not is_data_file(place) and bool(
            media_kind(place.parent, place.name) or has_idx_name(place) or is_idx(place)
        )
    if hints.kind in ("table", "signal") or hints.window:
        return False
    media, others = [], []
    for name in visible_names(place):
        if not media_kind(place, name):
            others.append(name)
            continue
        media.append(Path(name).parent)
        if len(media) > _MOST_PLOTS or len(set(media)) > 1:
            return True
    return not any(is_data_file(Path(name)) for name in others) or packed_images_in(place, others) is not None


def _read_training_file(path: Path, hints: Hints) -> Splits:
    if suffix_of(path) in ARRAY_SUFFIXES:
        warn_of_unused_flags(path, hints, "arrays", ("label",))
        return read_array_splits(path, hints)
    if suffix_of(path) == ".ts":
        _require_kind(path, hints, "signal")
        warn_of_unused_flags(path, hints, "signals in the .ts format", ("encoding",))
        encoding, train = learn_ts(path, hints)
        return Splits(encoding, train, text_encoding=encoding.origin.dialect.encoding)
    grid = read_grid(path, given_dialect(hints), Dialect())
    return replace(_read_table(path, grid, hints), text_encoding=grid.dialect.encoding)


def _read_table(path: Path, grid: Grid, hints: Hints) -> Splits:
    if hints.kind not in ("table", "signal") and not hints.window and (media := read_listed_media(path, grid, hints)):
        return media
    _require_kind(path, hints, *(("signal",) if hints.window else ("table", "signal", "image")))
    table = table_in(grid, hints.header)
    if hints.window:
        return Splits(*learn_recording(table, hints))
    if hints.kind == "image":
        return read_pixel_table(table, hints)
    if hints.kind == "signal" or (hints.kind is None and looks_like_signals(table)):
        return Splits(*learn_signal_rows(table, hints))
    return Splits(*learn_table(table, hints))


def _require_kind(path: Path, hints: Hints, *kinds: Kind) -> None:
    if hints.kind not in (None, *kinds):
        raise InputError(f"{path} cannot be read as {hints.kind} data. Leave out --kind, or give {' or '.join(kinds)}.")


def _read_held_out(encoding: Encoding, path: Path | None, split: str) -> Samples | None:
    if path is None:
        return None
    try:
        samples = encoding.read_labelled(path)
    except NoLabelsError:  # as in competitions
        logger.warning(f"{shown(path)} has no labels, so it is not used as the {split} split. It can be predicted.")
        return None
    logger.info(f"{shown(path)}: {len(samples):,} {split} samples.")
    return samples
