"""What each column of a training table is: a number, a category, or nothing to learn from."""

import logging
from collections import Counter
from dataclasses import dataclass

import numpy as np

from fulltilt.data.cells import is_date, is_gap, is_gap_among_numbers, listed, name_key, value_key, words_of
from fulltilt.data.samples import Array
from fulltilt.data.tabular.numeric import NumberReader, is_mostly_numbers, unit_of
from fulltilt.data.tabular.table import Column, numbered

logger = logging.getLogger(__name__)

MAX_CATEGORIES = 200

ID = "an id"
_ID_WORDS = {"id", "uuid", "guid", "identifier"}
_COUNTER_NAMES = {"", "#", "index", "idx", "row", "rowid", "rownames", "no", "nr", "number", "key", "serial", "sample"}
_DATE_WORDS = {"date", "datetime", "timestamp"}
_NOTE_WORDS = {"comment", "comments", "note", "notes", "remark", "remarks"}
_FEW_VALUES = 12
_ENOUGH_ROWS = 20  # for a pattern in the values not to be chance


@dataclass(frozen=True)
class Feature:
    """A column that the model reads."""

    name: str
    categories: tuple[str, ...] | None = None  # None: a number
    unit: str = ""  # that may be written beside a number

    @property
    def width(self) -> int:
        return 1 if self.categories is None else len(self.categories)

    def encode(self, column: Column, numbers: NumberReader) -> tuple[Array, list[str]]:
        """A number or a category's place for each row, or -1, and the categories that it has no place for."""
        if self.categories is None:
            return numbers.read(column, self.unit), []
        column, place_of = column.as_text(), {category: place for place, category in enumerate(self.categories)}
        places = np.array([place_of.get(value_key(value), -1) for value in column.values], np.int16)
        unseen = [value for value, place in zip(column.values, places, strict=True) if place < 0 and not is_gap(value)]
        return places[column.codes], unseen


class OneHotRows:
    """Holds a value for each feature, and spreads the categories out only in the rows that are asked for."""

    def __init__(self, values: Array, features: tuple[Feature, ...]) -> None:
        self._values, self._is_category = values, np.array([feature.categories is not None for feature in features])
        *starts, width = np.cumsum([0, *(feature.width for feature in features)]).tolist()
        self._starts, self.shape = np.array(starts), (len(values), width)

    def __len__(self) -> int:
        return len(self._values)

    def __array__(self, dtype: None = None, copy: bool | None = None) -> Array:
        return self[:]

    def __getitem__(self, rows: Array | slice) -> Array:
        values, is_category = self._values[rows], self._is_category
        spread = np.zeros((len(values), self.shape[1]), np.float32)
        spread[:, self._starts[~is_category]] = values[:, ~is_category]
        row, feature = np.nonzero(is_category & (values >= 0))
        spread[row, self._starts[feature] + values[row, feature].astype(int)] = 1
        return spread


def judge(column: Column, numbers: NumberReader, *, keep: bool) -> Feature | str:
    """The feature that a column gives, or else what it is instead. `keep` overrules all doubts."""
    if all(map(is_gap_among_numbers, column.values)) and len(column.counts) < 2:
        return "empty"
    if is_mostly_numbers(column):
        unit = unit_of(column) if column.numbers is None else ""
        values, strays = numbers.parse(column, unit)
        # A few strays among many numbers are slips, which reading reports. "1, 2, 3, more" are categories.
        slips = sum(column.counts[value] for value in strays) <= max(2, len(values) / 10)
        varied = column.numbers is not None or len(column.values) > min(_FEW_VALUES, len(values) / 2)
        if not strays or (slips and varied) or (numbers.forced and not unit and all(map(_is_digits, strays))):
            reason = None if keep else _why_not_a_measurement(column, values, numbers)
            return reason or Feature(column.name, unit=unit)
        column = column.as_text()
    counts = column.key_counts()
    if not keep and (reason := _why_not_categories(column, counts)):
        return reason
    if len(counts) > MAX_CATEGORIES:
        logger.warning(f"Column {column.name!r} has {len(counts):,} categories. The {MAX_CATEGORIES} commonest count.")
    commonest = sorted(counts, key=lambda category: (-counts[category], category))[:MAX_CATEGORIES]
    return Feature(column.name, tuple(sorted(commonest)))


def report_left_out(source: str, reasons: dict[str, str]) -> None:
    if reasons:
        columns = listed((f"{name!r} ({reason})" for name, reason in reasons.items()), 20)
        logger.warning(f"{source}: left out {columns}. --use COLUMN keeps one.")


def is_named_as_id(name: str) -> bool:
    words = words_of(name)
    return bool(words) and (words[0] in _ID_WORDS or words[-1] in _ID_WORDS)


def _is_digits(text: str) -> bool:
    return not text.strip("0123456789+-.,")


def _why_not_a_measurement(column: Column, values: Array, numbers: NumberReader) -> str | None:
    values = np.ascontiguousarray(values)
    values = values if (finite := np.isfinite(values)).all() else values[finite]
    if not len(values) or values.min() == values.max():
        return "constant"
    words = words_of(column.name)
    if _DATE_WORDS.intersection(words) and values.min() > 10_000:  # a spreadsheet's day, or seconds since 1970
        return "dates"
    if (values[:100] % 1).any() or (values % 1).any():
        return None
    rows, distinct = len(values), len(np.unique(values))
    if is_named_as_id(column.name) and distinct > min(_FEW_VALUES, rows / 2):
        return ID
    first = column is numbers.table.columns[0]
    steps = np.diff(values)
    if distinct == rows:
        key = name_key(column.name)
        unnamed = numbers.table.header is not None and (column.name == numbered(0) or key.startswith("unnamed:"))
        if unnamed or key in _COUNTER_NAMES:
            return ID
        packed = np.ptp(values) < 1.5 * rows
        if rows >= _ENOUGH_ROWS and (packed or (first and ((steps > 0).all() or key.endswith("id")))):
            return ID
    # A count that starts again for each group. The hour of the day also counts up, but has few values.
    return ID if rows >= _ENOUGH_ROWS and distinct > rows / 4 and (steps == 1).mean() > 0.8 else None


def _why_not_categories(column: Column, counts: Counter[str]) -> str | None:
    rows, distinct = counts.total(), len(counts)
    if distinct == 1 and rows == len(column.codes):
        return "constant"
    some = list(column.counts)[:100]
    if sum(map(is_date, some)) > 0.8 * len(some):
        return "dates"
    if is_named_as_id(column.name) and distinct > min(_FEW_VALUES, rows / 2):
        return ID
    if name_key(column.name) in _NOTE_WORDS:
        return "free text"
    if distinct > max(_FEW_VALUES, rows / 2) or (distinct == rows == len(column.codes) > _FEW_VALUES / 2):
        short = np.mean([len(value.split()) for value in some]) < 3
        return ID if short and distinct > 0.95 * len(column.codes) else "free text"
    return None
