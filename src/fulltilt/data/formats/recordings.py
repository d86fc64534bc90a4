"""Recordings in EDF, WFDB, MATLAB and NumPy files, as tables with a column for each channel."""

import re
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from itertools import pairwise, takewhile
from operator import eq
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fulltilt.data.formats.arrays import load_arrays
from fulltilt.data.formats.endings import ending_of
from fulltilt.data.table import Column, Declared, Table, check_size
from fulltilt.data.terms import Array
from fulltilt.errors import InputError, describe

RECORDING_FORMATS = {"edf": "EDF", "hea": "WFDB"}
ANNOTATIONS = ("label", "beat", "rhythm")  # the columns that annotations fill: in EDF, and in WFDB
_BEATS = set("NLRBAaJSVrFejnE/fQ?")  # WFDB's other symbols mark noise, waves and remarks


def read_recording(path: Path) -> Table:
    name = RECORDING_FORMATS.get(ending_of(path.name))
    try:
        columns = _from_arrays(path) if name is None else _from_edf(path) if name == "EDF" else _from_wfdb(path)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # these libraries raise all sorts for a damaged file
        raise InputError(f"{path} cannot be read as {name} ({describe(error)}). Download or copy it again.") from None
    return Table.of_columns(str(path), columns)


def _library(module: str, path: Path) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError:
        name = RECORDING_FORMATS[ending_of(path.name)]
        raise InputError(f"{path} is in {name}, which needs a package. Run: pip install {module}") from None


def _from_edf(path: Path) -> list[Column]:
    """Slower channels are interpolated to the rate of the fastest."""
    if not (file := (read_edf := _library("edfio", path).read_edf)(path)).signals:
        raise InputError(f"{path} has annotations but no signals. Give the recording that they belong to.")
    rate = max(signal.sampling_frequency for signal in file.signals)
    check_size(path, rows := round(file.duration * rate), len(file.signals))
    columns = []
    for signal in file.signals:
        places = np.arange(rows) * (signal.sampling_frequency / rate)
        columns.append(_channel(signal.label, np.interp(places, np.arange(len(values := signal.data)), values)))
    beside = None if file.annotations else _annotations_beside(path)
    spans = [
        (each.onset * rate, (each.onset + each.duration) * rate, each.text)
        for each in (read_edf(beside) if beside else file).annotations
        if each.duration
    ]
    return columns + _annotated("label", rows, spans)


def has_only_annotations(path: Path) -> bool:
    """Whether an EDF file's header counts one signal, which is no real one."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(272)[252:] == b"1   EDF Annotations "
    return False


def _annotations_beside(path: Path) -> Path | None:
    """The file of annotations whose name begins more like this recording's than like any other's."""

    def most_alike(name: str, names: list[str]) -> str | None:
        return max(names, key=lambda each: sum(takewhile(bool, map(eq, each, name))), default=None)

    names = sorted(each.name for each in path.parent.iterdir() if ending_of(each.name) == "edf")
    annotations, recordings = _told_apart(path.parent.absolute(), tuple(names))
    found = most_alike(path.name, annotations)
    return path.with_name(found) if found and most_alike(found, recordings) == path.name else None


@lru_cache(maxsize=1)  # or each recording of a folder would open all the others
def _told_apart(folder: Path, names: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """The files of annotations, and the recordings."""
    annotations = [name for name in names if has_only_annotations(folder / name)]
    return annotations, sorted(set(names).difference(annotations))


def _from_wfdb(path: Path) -> list[Column]:
    """An .atr file labels the stretch around each beat, and each rhythm until the next."""
    wfdb, name = _library("wfdb", path), str(path.absolute().with_suffix(""))
    check_size(path, (header := wfdb.rdheader(name)).sig_len or 0, header.n_sig)
    rows = (record := wfdb.rdrecord(name)).sig_len
    columns = [_channel(name or "", values) for name, values in zip(record.sig_name, record.p_signal.T, strict=True)]
    if path.with_suffix(".atr").is_file():
        notes = wfdb.rdann(name, "atr")
        marks = list(zip(notes.sample.tolist(), notes.symbol, notes.aux_note, strict=True))
        beats = {at: symbol for at, symbol, _ in marks if symbol in _BEATS}
        rhythms = {at: note.strip("(\0 ") for at, _, note in marks if note.startswith("(")}
        edges = [0, *((before + after) / 2 for before, after in pairwise(beats)), rows]
        columns += _annotated("rhythm", rows, list(zip(rhythms, [*rhythms, rows][1:], rhythms.values(), strict=True)))
        columns += _annotated("beat", rows, list(zip(edges, edges[1:], beats.values(), strict=False)))
    return columns


def _from_arrays(path: Path) -> list[Column]:
    """The longest vectors and matrices of numbers. Shorter ones, such as a rate, are no channels."""
    arrays = {name: each.squeeze() for name, each in load_arrays(path).items() if each is not None}
    arrays = {name: each for name, each in arrays.items() if each.dtype.kind in "biuf" and each.ndim in (1, 2)}
    if not (rows := max((max(each.shape) for each in arrays.values()), default=0)):
        raise InputError(f"{path} has no vector or matrix of numbers. Save a recording as one for each channel.")
    # Some data sets put each file's number into its arrays' names, as in X097_DE_time.
    numbers = set.intersection(*(set(re.findall(r"\d\d+", name)) for name in arrays))
    number = re.compile("|".join(sorted(numbers)) or "$^")
    columns: list[Column] = []
    for name, values in arrays.items():
        if rows in values.shape:
            channels, name = np.atleast_2d(values.T if len(values) == rows else values), number.sub("", name)
            names = [name] if len(channels) == 1 else [f"{name}[{place}]" for place in range(len(channels))]
            # They are not declared as channels, since one may be the time.
            columns += (_channel(*each, declared=None) for each in zip(names, channels, strict=True))
    return columns


def _channel(name: str, values: Array, declared: Declared | None = "channel") -> Column:
    return Column(name.strip(), pa.chunked_array([values.astype(np.float64)]), declared)


def _annotated(name: str, rows: int, spans: list[tuple[float, float, str]]) -> list[Column]:
    places = np.zeros(rows, np.int32)
    for place, (start, end, _) in enumerate(spans, 1):
        places[max(0, round(start)) : max(0, round(end))] = place
    texts = pa.array(["", *(text for _, _, text in spans)]).take(places)
    return [Column(name, pa.chunked_array([texts]), "categories")] if spans else []
