"""What each column of a training table is: a number, a category, or nothing to learn from."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from fulltilt.data.cells import is_date, is_gap_among_numbers, listed, name_key, words_of
from fulltilt.data.numbers import NumberReader, is_mostly_numbers, unit_of
from fulltilt.data.origin import Feature, Origin
from fulltilt.data.table import Column, Table, numbered
from fulltilt.data.terms import Array
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

MAX_CATEGORIES = 200
ID, DATES = "an id", "dates"
_ID_WORDS = {"id", "uuid", "guid", "identifier"}
_COUNTER_NAMES = {"", "#", "index", "idx", "row", "rowid", "rownames", "no", "nr", "number", "key", "serial", "sample"}
_DATE_WORDS = {"date", "datetime", "timestamp"}
_NOTE_WORDS = {"comment", "comments", "note", "notes", "remark", "remarks"}
_LEAST_DATE = 10_000  # as a spreadsheet's day, or as seconds since 1970
_FEW_VALUES = 12
_ENOUGH_ROWS = 20  # for a pattern in the values not to be chance
_SAMPLE_ROWS = 1000

Verdict = Feature | str  # what a column gives, or else what it is instead


def judge(column: Column, numbers: NumberReader, *, keep: bool) -> Verdict:
    """`keep` overrules all doubts."""
    if column.is_measured:
        return Feature(column.name, "")
    if column.declared != "categories" and is_mostly_numbers(column):
        values, strays = numbers.parse(column, unit := unit_of(column))
        # A few strays among many numbers are slips, which reading reports. "1, 2, 3, more" are categories.
        are_slips = not strays or (
            sum(column.counts[value] for value in strays) <= max(2, len(values) / 10)
            and len(column.values) > min(_FEW_VALUES, len(values) / 2)
        )
        is_misread = numbers.forced and not unit and not "".join(strays).strip("0123456789+-.,")
        are_codes = (
            column.declared == "text" and len(column.counts) <= len(column) / 2 and "".join(column.counts).isdecimal()
        )
        if (are_slips or is_misread) and not are_codes:
            return (None if keep else _why_not_a_measurement(column, values, numbers.table)) or Feature(
                column.name, unit
            )
    if not keep and _are_dates(column):
        return DATES
    if all(map(is_gap_among_numbers, column.values)) and len(column.counts) < 2:
        return "empty"
    if not keep and (reason := _why_not_categories(column)):
        return reason
    counts = column.key_counts()
    if len(counts) > MAX_CATEGORIES:
        logger.warning(f"Column {column.name!r} has {len(counts):,} categories. The {MAX_CATEGORIES} commonest count.")
    commonest = sorted(counts, key=lambda category: (-counts[category], category))[:MAX_CATEGORIES]
    return Feature(column.name, categories=tuple(sorted(commonest)))


def features_among(table: Table, verdicts: Mapping[str, Verdict], earlier: Origin | None) -> tuple[Feature, ...]:
    """Names the columns that are left out. A model that is trained further keeps its own, as this table spells them."""
    if earlier and earlier.features:
        columns = {feature: table.find(feature.name) for feature in earlier.features}
        if missing := [
            repr(each.name) for each, column in columns.items() if not column or column.name not in verdicts
        ]:
            raise InputError(
                f"{table.source}: the --from run reads {listed(missing)}. Add each such column, and neither ignore it "
                "nor make it the label."
            )
        return tuple(replace(feature, name=column.name) for feature, column in columns.items() if column)
    if reasons := [f"{name!r} ({verdict})" for name, verdict in verdicts.items() if isinstance(verdict, str)]:
        logger.warning(f"{table.source}: left out {listed(reasons, 20)}. --use COLUMN keeps one.")
    if not (features := tuple(verdict for verdict in verdicts.values() if isinstance(verdict, Feature))):
        raise InputError(
            f"{table.source} has no column to learn from besides the label. Check the --separator or, if it names "
            "files, put it beside them."
        )
    return features


def is_named_as_id(name: str) -> bool:
    words = words_of(name)
    return bool(words) and (words[0] in _ID_WORDS or words[-1] in _ID_WORDS)


def report_lost_spread(source: str, names: Sequence[str], columns: Sequence[Array] | Array) -> None:
    """Of numbers whose differences are blurred when they become float32, as every input does."""
    lost = []
    for name, numbers in zip(names, columns, strict=True):
        if abs(numbers[0]) > 1000:  # below that, float32 blurs only what no instrument tells apart
            values = numbers[np.abs(numbers) < np.finfo(np.float32).max].astype(np.float64)
            lost += [name] * bool(len(values) and np.ptp(values - values.astype(np.float32)) > values.std() / 10 > 0)
    if lost:
        logger.warning(
            f"{source}, column {listed(lost)}: the values differ too little for their size, and float32 keeps only "
            "7 digits, so the differences are blurred or lost. Subtract a constant, here and in the files to predict."
        )


def _why_not_a_measurement(column: Column, values: Array, table: Table) -> str | None:
    some, (first, second) = values[:_SAMPLE_ROWS], (values[:2].tolist() * 2)[:2]
    if first % 1 and abs(first - second) > 0 and first < _LEAST_DATE:  # most columns are, and that is quick to see
        return None
    values = values[np.isfinite(values)]
    if not len(values) or values.min() == values.max():
        return "constant"
    if _DATE_WORDS.intersection(words_of(column.name)) and values.min() > _LEAST_DATE:
        return DATES
    if len(np.unique(some)) < len(some) / 4 < len(values) / 8 and not is_named_as_id(column.name):
        return None
    if (values != np.floor(values)).any():
        return None
    rows, distinct, steps = len(values), np.count_nonzero(np.diff(np.sort(values))) + 1, np.diff(values)
    if is_named_as_id(column.name) and distinct > min(_FEW_VALUES, rows / 2):
        return ID
    if distinct == rows:
        key = name_key(column.name)
        unnamed = table.header is not None and (column.name == numbered(0) or key.startswith("unnamed:"))
        if unnamed or key in _COUNTER_NAMES:
            return ID
        is_first, is_packed = column is table.columns[0], np.ptp(values) < 1.5 * rows
        if rows >= _ENOUGH_ROWS and (is_packed or (is_first and ((steps > 0).all() or key.endswith("id")))):
            return ID
    # A count that starts again for each group. The hour of the day also counts up, but has few values.
    return ID if rows >= _ENOUGH_ROWS and distinct > rows / 4 and (steps == 1).mean() > 0.8 else None


def _are_dates(column: Column) -> bool:
    some = list(column.head(_SAMPLE_ROWS).counts or column.counts)[:100]
    return sum(map(is_date, some)) > 0.8 * len(some)


def _why_not_categories(column: Column) -> str | None:
    if len(column.values) == len(column) > _SAMPLE_ROWS:  # joining the spellings of so many would take seconds
        column = column.head(_SAMPLE_ROWS)
    rows, distinct = sum(column.counts.values()), len(column.key_counts())
    if distinct == 1 and rows == len(column):
        return "constant"
    if is_named_as_id(column.name) and distinct > min(_FEW_VALUES, rows / 2):
        return ID
    if name_key(column.name) in _NOTE_WORDS:
        return "free text"
    if distinct > max(_FEW_VALUES, rows / 2) or (distinct == rows == len(column) > _FEW_VALUES / 2):
        short = np.mean([len(value.split()) for value in list(column.counts)[:100]]) < 3
        return ID if short and distinct > 0.95 * len(column) else "free text"
    return None
