"""Data that a program holds: pictures, arrays and data frames."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fulltilt.data import tags
from fulltilt.data.cells import is_gap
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
    return isinstance(given, dict) or _is_picture(given) or hasattr(given, "__array__") or _is_frame(given)


def read_in_memory(given: Any, request: Request, source: str) -> Manifest:
    if isinstance(given, dict) or (not _is_frame(given) and isinstance(next(iter(_keys_of(given)), 0), str)):
        given = pa.table({name: np.atleast_1d(cell).tolist() for name, cell in given.items()})  # by name, not by place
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
    own, theirs = _keys_of(inputs), _keys_of(labels)
    if len(own) and len(theirs) and not own.equals(theirs) and set(own) == set(theirs):
        raise InputError("The inputs and the labels have their index in different orders. Sort both by it.")
    if isinstance(inputs, list | tuple) and isinstance(inputs[0], str | os.PathLike):
        inputs = pa.table({"input": [Path(each).as_posix() for each in inputs]})
    if not _is_frame(inputs):
        request.warn_of_unused_flags(source, "arrays")
        return read_pair(Pair(source, _numbers(inputs, source), "y", _labels(labels), matlab=False), request, axis=0)
    table, name = read_frame(inputs, source), getattr(labels, "name", None)
    if not _is_frame(labels):
        name = name if isinstance(name, str) and not table.find(name) else "label"
        columns = [labels] if hasattr(labels, "iloc") else _labels(labels).reshape(len(table), -1).T
        names = [name] if len(columns) == 1 else [f"{name} {place}" for place in range(len(columns))]
        labels = pa.table(list(map(pa.array, columns)), names)
    joined = with_columns(table, read_frame(labels, source).columns)
    label = ",".join(column.name for column in joined.columns[len(table.columns) :])
    return _read_table(joined, replace(request, hints=replace(request.hints, label=label)))


def _read_table(table: Table, request: Request) -> Manifest:
    if not len(table):
        raise InputError(f"{table.source} has no rows. Give at least one.")
    if request.known and table.header == list(map(str, range(len(table.every_column)))):
        table = replace(table, header=None, dialect=replace(table.dialect, header=False))
    if request.known.is_recording if request.known else request.window:
        return read_one_recording(table, request)
    return read_named_files(Path(table.source), table, request) or read_rows(table, request)


def _labels(given: Any) -> Array:
    """Of Python's objects, a list is tags, and None and NaN are gaps."""
    is_list = isinstance(given, list | tuple) and any(isinstance(each, str | None) or _are_tags(each) for each in given)
    if not is_list and (values := _as_array(given)).dtype != object:
        return values
    cells = given if is_list else values.ravel()
    texts = (tags.joined(each) if _are_tags(each) else "" if _is_gap(each) else str(each) for each in cells)
    return np.array(list(texts)).reshape(len(given), -1)


def _are_tags(cell: object) -> bool:
    return isinstance(cell, list | tuple | set) and all(isinstance(each, str) for each in cell)


def _is_gap(cell: object) -> bool:
    return not isinstance(cell, str) and is_gap(str(cell).replace("None", ""))


def _keys_of(given: Any) -> Any:
    """The index of pandas' frames and series."""
    return given.index if hasattr(given, "iloc") else ()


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
