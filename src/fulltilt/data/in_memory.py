"""Inputs to predict that a program holds: pictures, arrays and data frames."""

from typing import Any

import numpy as np
from PIL.Image import Image

from fulltilt.data.samples import Encoding, Samples
from fulltilt.data.tabular.parquet import read_frame
from fulltilt.data.tabular.table import Table, table_in
from fulltilt.errors import InputError


def is_one_input(given: object) -> bool:
    """As opposed to a list of inputs. A list of numbers is an array."""
    if isinstance(given, list | tuple):
        return bool(given) and isinstance(given[0], int | float | np.number)
    return isinstance(given, Image) or hasattr(given, "__array__") or _is_frame(given)


def samples_in(given: Any, encoding: Encoding, source: str) -> Samples:
    if isinstance(given, Image):
        return encoding.from_picture(given, source)
    if _is_frame(given):
        table = table_in(read_frame(given, source), None)
        is_unnamed = table.header == [str(place) for place in range(len(table.every_column))]
        return encoding.from_table(Table(table.body, None) if is_unnamed else table)
    if not is_one_input(given):
        raise TypeError(f"predict takes paths, PIL images, arrays and data frames, not {type(given).__name__}.")
    values = np.asarray(given)
    if values.dtype.kind not in "biuf" or not values.size:
        raise InputError(f"{source} is empty, or holds more than numbers. Give text and categories in a data frame.")
    return encoding.from_array(values, source)


def _is_frame(given: object) -> bool:
    return hasattr(given, "columns") and hasattr(given, "shape")
