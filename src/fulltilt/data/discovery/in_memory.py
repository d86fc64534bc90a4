"""Data that a program holds: pictures, arrays and data frames."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fulltilt.data.discovery.array_roles import Pair
from fulltilt.data.discovery.arrays import read_pair
from fulltilt.data.discovery.named_files import read_named_files
from fulltilt.data.discovery.recording_files import read_one_recording
from fulltilt.data.discovery.request import Request
from fulltilt.data.discovery.rows import read_rows
from fulltilt.data.discovery.shapes import picture_shape
from fulltilt.data.discovery.split_files import with_columns
from fulltilt.data.formats.arrow import read_frame
from fulltilt.data.manifest import Manifest, Values
from fulltilt.data.table import Table
from fulltilt.data.terms import Array
from fulltilt.errors import InputError


def is_one_input(given: object) -> bool:
    """As opposed to a list of inputs. A list of numbers is an array."""
    if isinstance(given, list | tuple):
        return bool(given) and isinstance(given[0], int | float | np.number)
    return _is_picture(given) or hasattr(given, "__array__") or _is_frame(given)


def read_in_memory(given: Any, request: Request, source: str) -> Manifest:
    if _is_frame(given):
        return _read_table(read_frame(given, source), request)
    if (known := request.known) is None:
        if not (isinstance(given, tuple | list) and len(given) == 2):
            raise TypeError(
                f"train takes a path, a data frame, or a pair of inputs and labels, not {type(given).__name__}."
            )
        return _read_pair(given[0], given[1], request, source)
    if _is_picture(given):
        if known.kind != "image":
            raise InputError(f"{source} is a picture, but the model takes {known.kind} data. Give that.")
        return Manifest.of(known, Values(source, [given], addresses=[source]))
    if not is_one_input(given):
        raise TypeError(f"predict takes paths, PIL images, arrays and data frames, not {type(given).__name__}.")
    values = _numbers(given, source)
    if known.kind == "audio":
        return Manifest.of(known, Values(source, np.atleast_2d(values)))
    shape = (picture_shape(values.shape) if known.takes_any_size else None) or known.shape
    return read_pair(
        Pair(source, values, None, None, matlab=False),
        replace(request, known=replace(known, shape=shape, sample_axis=0)),
    )


def _read_pair(inputs: Any, labels: Any, request: Request, source: str) -> Manifest:
    if len(inputs) != len(labels) or not len(inputs):
        raise InputError(
            f"{source} has {len(inputs):,} inputs and {len(labels):,} labels. Give a label for each input."
        )
    if isinstance(inputs, list | tuple) and isinstance(inputs[0], str | os.PathLike):
        inputs = pa.table({"input": [Path(each).as_posix() for each in inputs]})
    if not _is_frame(inputs):
        targets = _as_array(labels)
        pair = Pair(
            source,
            _numbers(inputs, source),
            "y",
            targets.astype(str) if targets.dtype == object else targets,
            matlab=False,
        )
        return read_pair(pair, request, axis=0)
    table, name = read_frame(inputs, source), getattr(labels, "name", None)
    if not _is_frame(labels):
        name = name if isinstance(name, str) and not table.find(name) else "label"
        labels = pa.table({name: pa.array(labels if hasattr(labels, "iloc") else _as_array(labels).tolist())})
    joined = with_columns(table, read_frame(labels, source).columns)
    label = ",".join(column.name for column in joined.columns[len(table.columns) :])
    return _read_table(joined, replace(request, hints=replace(request.hints, label=label)))


def _read_table(table: Table, request: Request) -> Manifest:
    if request.known and table.header == list(map(str, range(len(table.every_column)))):
        table = replace(table, header=None, dialect=replace(table.dialect, header=False))
    if request.known.is_recording if request.known else request.window:
        return read_one_recording(table, request)
    return read_named_files(Path(table.source), table, request) or read_rows(table, request)


def _numbers(given: Any, source: str) -> Array:
    try:
        values = np.atleast_1d(_as_array(given))
    except ValueError:
        raise InputError(
            f"The samples in {source} differ in shape. Give them one, with NaN after a short signal."
        ) from None
    if values.dtype.kind not in "biuf" or not values.size:
        raise InputError(f"{source} is empty, or holds more than numbers. Give text and categories in a data frame.")
    return values


def _as_array(given: Any) -> Array:
    return np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)


def _is_picture(given: object) -> bool:
    return hasattr(given, "getexif")


def _is_frame(given: object) -> bool:
    return hasattr(given, "columns") and hasattr(given, "shape")
