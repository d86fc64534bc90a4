"""From a path that the user gave to samples. The one place that chooses a reader."""

import logging
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from fulltilt.data.archives import opened, shown
from fulltilt.data.arrays.splits import read_array_splits
from fulltilt.data.files import visible_names
from fulltilt.data.media.idx import is_idx
from fulltilt.data.media.idx_folder import IdxFolder, has_idx_name
from fulltilt.data.media.kinds import media_kind
from fulltilt.data.media.splits import read_media
from fulltilt.data.samples import Encoding, Hints, Kind, Samples, Splits
from fulltilt.data.signals.encoding import learn_signal_rows, learn_ts, looks_like_signals
from fulltilt.data.split_files import (
    ARRAY_SUFFIXES,
    check_exists,
    find_split_files,
    is_data_file,
    partners_of,
    suffix_of,
)
from fulltilt.data.tabular.encoding import learn_table
from fulltilt.data.tabular.label_column import NoLabelsError
from fulltilt.data.tabular.table import read_training_table
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

_ENCODINGS = {
    "image": ("media.images", "ImageEncoding"),
    "audio": ("media.audio", "AudioEncoding"),
    "signal": ("signals.encoding", "SignalEncoding"),
    "table": ("tabular.encoding", "TableEncoding"),
}
_TABLE_FLAGS = ("label", "separator", "decimal", "header", "encoding", "sheet", "use", "ignore")
_MOST_PLOTS = 10
_UNREAD_FORMATS = {".xls", ".xlsb", ".ods", ".numbers", ".parquet", ".feather", ".json", ".jsonl", ".arff", ".sav"}
_UNREAD_FORMATS |= {".pkl", ".pickle", ".pt", ".pth", ".h5", ".hdf5"}


def encoding_class(kind: Kind) -> type[Encoding]:
    """Raises KeyError for a kind that does not exist."""
    module, name = _ENCODINGS[kind]
    found: type[Encoding] = getattr(import_module(f"fulltilt.data.{module}"), name)
    return found


def read_splits(path: Path, hints: Hints) -> Splits:
    """Everything in a data set, for training."""
    check_exists(path)
    if path.is_file() and suffix_of(path) in _UNREAD_FORMATS:
        raise InputError(f"{path}: {suffix_of(path)} files are not read. Save it as CSV, .xlsx, .ts, .npz or .mat.")
    with opened(path) as place:
        if not _is_media(place, hints):
            return _read_data_files(place, hints)
    _warn_of_unused_flags(path, hints, "pictures or clips")
    return read_media(path, hints)


def _warn_of_unused_flags(path: Path, hints: Hints, content: str, used: tuple[str, ...] = ()) -> None:
    given = [name for name in _TABLE_FLAGS if name not in used and getattr(hints, name) not in (None, ())]
    if flags := ["--no-header" if getattr(hints, name) is False else f"--{name}" for name in given]:
        logger.warning(f"{shown(path)} holds {content}, so these flags have no effect: {', '.join(flags)}. Drop them.")


def _read_data_files(place: Path, hints: Hints) -> Splits:
    files = find_split_files(place) if place.is_dir() else {"train": place}
    if "train" not in files:
        raise InputError(f"{place} has no training file. Put train in its name, or give the one file to train on.")
    splits = _read_training_file(files.pop("train"), hints)
    if place.is_file() and splits.encoding.kind == "signal":
        files = partners_of(place)
    val, test = (_read_held_out(splits.encoding, files.get(split), split) for split in ("val", "test"))
    return replace(splits, val=splits.val if val is None else val, test=splits.test if test is None else test)


def _is_media(place: Path, hints: Hints) -> bool:
    """Pictures and clips often have a list of labels or a note beside them, and a table may have a plot."""
    if place.is_file():
        return not is_data_file(place) and bool(
            media_kind(place.parent, place.name) or has_idx_name(place) or is_idx(place)
        )
    if hints.kind in ("table", "signal"):
        return False
    media, others = [], []
    for name in visible_names(place):
        if not media_kind(place, name):
            others.append(name)
            continue
        media.append(Path(name).parent)
        if len(media) > _MOST_PLOTS or len(set(media)) > 1:
            return True
    return not any(is_data_file(Path(name)) for name in others) or IdxFolder.find(place, others) is not None


def _read_training_file(path: Path, hints: Hints) -> Splits:
    if suffix_of(path) in ARRAY_SUFFIXES:
        _warn_of_unused_flags(path, hints, "arrays", ("label",))
        return read_array_splits(path, hints)
    kinds = ("signal",) if suffix_of(path) == ".ts" else ("table", "signal")
    if hints.kind not in (None, *kinds):
        raise InputError(f"{path} cannot be read as {hints.kind} data. Leave out --kind, or give {' or '.join(kinds)}.")
    if suffix_of(path) == ".ts":
        _warn_of_unused_flags(path, hints, "signals in the .ts format", ("encoding",))
        return Splits(*learn_ts(path, hints))
    table = read_training_table(path, hints)
    if hints.kind == "signal" or (hints.kind is None and looks_like_signals(table)):
        return Splits(*learn_signal_rows(table, hints))
    return Splits(*learn_table(table, hints))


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
