"""Recordings in EDF, WFDB, MATLAB and NumPy files, as tables with a column for each channel."""

import re
from importlib import import_module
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
_LABEL = "label"  # the column that annotations fill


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
        raise InputError(f"{path} is a {name} recording, which needs a package. Run: pip install {module}") from None


def _from_edf(path: Path) -> list[Column]:
    """Slower channels are interpolated to the rate of the fastest."""
    file = _library("edfio", path).read_edf(path)
    rate = max(signal.sampling_frequency for signal in file.signals)
    check_size(path, rows := round(file.duration * rate), len(file.signals))
    columns = []
    for signal in file.signals:
        places = np.arange(rows) * (signal.sampling_frequency / rate)
        columns.append(_channel(signal.label, np.interp(places, np.arange(len(values := signal.data)), values)))
    spans = [
        (each.onset * rate, (each.onset + each.duration) * rate, each.text)
        for each in file.annotations
        if each.duration
    ]
    return columns + _annotated(rows, spans)


def _from_wfdb(path: Path) -> list[Column]:
    """An .atr file gives labels, each until the next: the rhythms if it notes any, and else the beats."""
    wfdb, name = _library("wfdb", path), str(path.absolute().with_suffix(""))
    check_size(path, (header := wfdb.rdheader(name)).sig_len or 0, header.n_sig)
    record, spans = wfdb.rdrecord(name), []
    if path.with_suffix(".atr").is_file():
        notes = wfdb.rdann(name, "atr")
        rhythms = [note.strip("(\0 ") if note.startswith("(") else "" for note in notes.aux_note]
        marks = [mark for mark in zip(notes.sample, rhythms if any(rhythms) else notes.symbol, strict=True) if mark[1]]
        ends = [start for start, _ in marks[1:]] + [record.sig_len]
        spans = [(start, end, text) for (start, text), end in zip(marks, ends, strict=False)]
    channels = [_channel(name or "", values) for name, values in zip(record.sig_name, record.p_signal.T, strict=True)]
    return channels + _annotated(record.sig_len, spans)


def _from_arrays(path: Path) -> list[Column]:
    """The longest vectors and matrices of numbers. Shorter ones, such as a rate, are no channels."""
    arrays = {name: each.squeeze() for name, each in load_arrays(path).items() if each is not None}
    arrays = {name: each for name, each in arrays.items() if each.dtype.kind in "biuf" and each.ndim in (1, 2)}
    if not (rows := max((max(each.shape) for each in arrays.values()), default=0)):
        raise InputError(f"{path} has no vector or matrix of numbers. Save a recording as one for each channel.")
    # Some data sets put each file's number into its arrays' names, as in X097_DE_time.
    number = re.compile(rf"(?<!\d)0*{int(path.stem)}(?!\d)" if path.stem.isdecimal() and len(path.stem) > 1 else "$^")
    columns: list[Column] = []
    for name, values in arrays.items():
        if rows in values.shape:
            channels, name = np.atleast_2d(values.T if len(values) == rows else values), number.sub("", name)
            names = [name] if len(channels) == 1 else [f"{name}[{place}]" for place in range(len(channels))]
            columns += (
                _channel(*each, declared=None) for each in zip(names, channels, strict=True)
            )  # one may be the time
    return columns


def _channel(name: str, values: Array, declared: Declared | None = "channel") -> Column:
    return Column(name.strip(), pa.chunked_array([values.astype(np.float64)]), declared)


def _annotated(rows: int, spans: list[tuple[float, float, str]]) -> list[Column]:
    places = np.zeros(rows, np.int32)
    for place, (start, end, _) in enumerate(spans, 1):
        places[max(0, round(start)) : max(0, round(end))] = place
    texts = pa.array(["", *(text for _, _, text in spans)]).take(places)
    return [Column(_LABEL, pa.chunked_array([texts]), "categories")] if spans else []
