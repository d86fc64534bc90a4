"""Dates and times as people write them, and the parts of one that a model can learn from."""

import re
from contextlib import suppress
from typing import Literal

import numpy as np
import pyarrow as pa

from fulltilt.data.cells import is_date
from fulltilt.data.table import Column
from fulltilt.data.terms import Array

Part = Literal["days", "day of year", "day of month", "weekday", "hour"]

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
CLOCK = re.compile(r"(\d\d?):(\d\d)(?::(\d\d(?:\.\d+)?))? ?([ap]m)?(?: ?[+-]\d\d:?\d\d)?")
_MONTH = re.compile(rf"(?<![a-z])({'|'.join(MONTHS)})")
PACKED = re.compile(r"^((?:19|20)\d\d)(0[1-9]|1[0-2])([0-3]\d)$")  # as in 20201231
_DAY = 86_400
_FIRST_SHORT_YEAR = 69  # as POSIX has it: 69 is 1969, and 68 is 2068


def fields_of(text: str) -> list[float]:
    """The year, the month or quarter, the day and the second of the day. Each is 0 if it is not given."""
    second = 0.0
    if clock := CLOCK.search(text):
        hour = int(clock[1]) % 12 + 12 * (clock[4] == "pm") if clock[4] else int(clock[1])
        second, text = 3600 * hour + 60 * int(clock[2]) + float(clock[3] or 0), text.replace(clock[0], " ")
    numbers = list(map(int, re.findall(r"\d{1,9}", text)))[:3]
    numbers = numbers if re.match(r"\D*\d{4}", text) else numbers[::-1]
    if month := _MONTH.search(text):
        numbers = [*(numbers[:1] or [0]), MONTHS.index(month[1]) + 1, *numbers[1:]]
    return [*[*numbers, 0, 0, 0][:3], second]


def may_swap_day_and_month(text: str) -> bool:
    """As 03/04/2020 may. `fields_of` takes the day first."""
    return not re.search(r"^\d{4}|[a-z]{3}", text)


def iso_seconds(column: Column) -> Array | None:
    """Since 1970, with NaN for a gap, if every cell is in ISO's form, which is quick to read."""
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        moments = column.cells.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
        return np.asarray(np.divide(moments.cast(pa.float64(), safe=False), 1e6))
    return None


def seconds_of(column: Column, *, month_first: bool) -> Array:
    """Since 1970 on the writer's own clock, with NaN for what is no date. A time alone lies on the first day."""
    may_be_iso = column.is_text or pa.types.is_temporal(column.cells.type)  # Arrow would make a date of any number
    if not may_be_iso or (seconds := iso_seconds(column)) is None:
        texts = [PACKED.sub(r"\1-\2-\3", value.lower()) for value in column.values]
        year, month, day, second = np.array([fields_of(each) if is_date(each) else [0, 13, 13, 0] for each in texts]).T
        swapped: Array = np.array([month_first and may_swap_day_and_month(each) for each in texts])
        month, day = np.where(swapped, [day, month], [month, day])
        year = np.where(year < 100, (year - _FIRST_SHORT_YEAR) % 100 + 1900 + _FIRST_SHORT_YEAR, year)
        first = (12 * (year - 1970) + month - 1).astype("datetime64[M]").astype("datetime64[D]").astype(float)
        days = np.where((month <= len(MONTHS)) & (day <= 31), (first + day - 1) * (month > 0), np.nan)
        seconds = (days * _DAY + second)[column.codes]
    return seconds


def parts_of(seconds: Array) -> dict[Part, Array]:
    whole = np.nan_to_num(seconds // _DAY).astype(np.int64)
    dates, gaps = whole.astype("datetime64[D]"), seconds * 0
    return {
        "days": seconds / _DAY,
        "day of year": (dates - dates.astype("datetime64[Y]")).astype(float) + 1 + gaps,
        "day of month": (dates - dates.astype("datetime64[M]")).astype(float) + 1 + gaps,
        "weekday": (whole + 3) % 7 + gaps,  # Monday is 0
        "hour": seconds % _DAY / 3600,
    }
