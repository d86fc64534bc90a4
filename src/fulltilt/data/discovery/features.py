"""What each column of a training table is: a number, a category, a date, text, or nothing to learn from."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from fulltilt.data.cells import TRUTHS, is_date, is_gap_among_numbers, listed, name_key, value_key, words_of
from fulltilt.data.dates import PACKED, may_swap_day_and_month, parts_of, seconds_of
from fulltilt.data.numbers import NumberReader, is_mostly_numbers, unit_of
from fulltilt.data.origin import Feature, Origin
from fulltilt.data.table import Column, Table, numbered
from fulltilt.data.terms import Array
from fulltilt.data.tokens import token_counts
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

ID = "an id"
_ID_WORDS = {"id", "uuid", "guid", "identifier"}
_COUNTER_WORDS = {"index", "idx", "row", "rowid", "rownames", "no", "nr", "number", "key", "serial", "sample"}
_CODE_WORDS = {"code", "postcode", "zip", "zipcode", "postalcode", "plz"}
_FEW_VALUES = 12
_ENOUGH_ROWS = 20  # for a pattern in the values not to be chance
_SAMPLE_ROWS = 1000
_COMMON_COUNT = 5
_WORDS_IN_A_PHRASE, _MOST_FIXED_PHRASES = 3, 100
_MOST_TOKENS, _MOST_TOKENS_IN_ALL = 1024, 200_000_000
_FEWEST_BUCKETS, _MOST_BUCKETS = 1 << 12, 1 << 16
_MOST_BLUR = 1e-4  # of a column's deviation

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
            reason = None if keep else _why_not_a_measurement(column, values, numbers.table)
            return reason or Feature(column.name, unit)
    return _words(column, keep=keep)


def for_a_table(feature: Feature, column: Column, numbers: NumberReader) -> Verdict:
    """A number is centred if it must be, and is also a category if it may be a code. The model weighs the two."""
    if not feature.is_number or column.is_measured:
        return feature
    values = numbers.parse(column, feature.unit)[0]
    if "date" in column.name.lower() and all(map(PACKED.match, column.counts)):
        return _dates(column, next(iter(column.counts)))
    categories = as_categories(column).categories if _may_be_codes(column, values) else None
    return replace(feature, offset=offset_for(values), categories=categories)


def as_categories(column: Column) -> Feature:
    """Spellings count as one unless they differ in case and are each common, as the genotypes Aa and aa are."""
    spellings = defaultdict[str, Counter[str]](Counter)
    for value, count in column.counts.items():
        cased = value_key(value, keep_case=True)
        spellings[cased.casefold()][cased] += count
    categories = list[str]()
    for key, own in spellings.items():
        are_apart = key not in TRUTHS and sum(count >= _COMMON_COUNT for count in own.values()) > 1
        categories += own if are_apart else [key]
    return Feature(column.name, categories=tuple(sorted(categories)))


def offset_for(values: Array) -> float:
    """Their median if float32 would blur their differences, as it would a reading's of about 1,700,000,000. Else 0."""
    if len(values) < 2 or abs(float(values[0]) - float(values[1])) > 0.01 * abs(float(values[0])):
        return 0  # as most columns show at once
    some = values[:: max(1, len(values) // _SAMPLE_ROWS)].astype(np.float64)
    some = some[np.abs(some) < np.finfo(np.float32).max]
    if not len(some) or not (blur := np.abs(some - some.astype(np.float32))).any():
        return 0
    middle = float(np.quantile(some, 0.5, method="lower"))
    return middle if blur.mean() > _MOST_BLUR * np.abs(some - middle).mean() > 0 else 0


def features_among(table: Table, verdicts: Mapping[str, Verdict], earlier: Origin | None) -> tuple[Feature, ...]:
    """Names the columns that are left out. A model that is trained further keeps its own, as this table spells them."""
    if earlier and earlier.features:
        columns = {feature: table.find(feature.name) for feature in earlier.features}
        if missing := [
            repr(each.name) for each, column in columns.items() if not column or column.name not in verdicts
        ]:
            raise InputError(
                f"{table.source}: the run to go on from reads {listed(missing)}. Add each such column, and neither "
                "ignore it nor make it the label."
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


def report_readings(source: str, features: tuple[Feature, ...]) -> None:
    """Names the columns that are more than plain numbers."""
    found = defaultdict[str, list[str]](list)
    for each in features:
        if each.categories is not None:
            sort = "categories" if each.unit is None else "numbers and also as categories, since they may be codes"
            found[sort].append(f"{each.name!r} ({len(each.categories):,})")
        elif each.parts or each.tokens:
            order = ", month first" * each.month_first
            found["text" if each.tokens else "dates"].append(f"{each.name!r}{order}")
    for sort, names in found.items():
        logger.info(f"{source}: read as {sort}: {listed(names)}.")


def is_named_as_id(name: str) -> bool:
    words = words_of(name)
    return bool(words) and (words[0] in _ID_WORDS or words[-1] in _ID_WORDS)


def _why_not_a_measurement(column: Column, values: Array, table: Table) -> str | None:
    """Only its name, or numbering the rows from the first column, makes it an id."""
    first, second = (values[:2].tolist() * 2)[:2]
    if first % 1 and abs(first - second) > 0:  # most columns are, and that is quick to see
        return None
    values = values[np.isfinite(values)]
    if not len(values) or values.min() == values.max():
        return None if 0 < len(values) < len(column) else "constant"  # where it is missing may tell
    is_first, key = column is table.columns[0], name_key(column.name)
    is_unnamed = table.header is not None and (column.name == numbered(0) or key.startswith("unnamed:"))
    is_counter = is_unnamed or set(words_of(column.name)) <= _COUNTER_WORDS
    if not (is_first or is_counter or is_named_as_id(column.name)) or (values != np.floor(values)).any():
        return None
    rows, distinct, steps = len(values), np.count_nonzero(np.diff(np.sort(values))) + 1, np.diff(values)
    if is_named_as_id(column.name) and distinct > min(_FEW_VALUES, rows / 2):
        return ID
    counts_up = rows >= _ENOUGH_ROWS and distinct > rows / 4 and (steps == 1).mean() > 0.8
    if is_counter and (counts_up or (distinct == rows and (is_unnamed or words_of(column.name) or key == "#"))):
        return ID
    if is_first and distinct == rows >= _ENOUGH_ROWS:
        is_rising = table.header is None and (steps > 0).all()
        return ID if key.endswith("id") or is_rising or (counts_up and values[0] in (0, 1)) else None
    return None


def _may_be_codes(column: Column, values: Array) -> bool:
    """Whole numbers that recur: named as codes are, or scattered thinly over their range, as no count would be."""
    if float(values[0]) % 1 > 0:
        return False
    values = values[np.abs(values) < 2**53]
    if not len(values) or (values[:_SAMPLE_ROWS] % 1).any():
        return False
    distinct = np.unique(values)
    if not _CODE_WORDS.isdisjoint(words_of(column.name)):
        return 2 < len(distinct) <= len(values) / 2
    if not _FEW_VALUES < len(distinct) <= len(values) / _COMMON_COUNT or (distinct % 1).any():
        return False
    steps = np.diff(distinct).astype(np.int64)
    return bool(np.median(steps) > _COMMON_COUNT * np.gcd.reduce(steps))


def _words(column: Column, *, keep: bool) -> Verdict:
    some = list(column.head(_SAMPLE_ROWS).counts or column.counts)[:100]
    if column.declared != "categories" and sum(map(is_date, some)) > 0.8 * len(some):
        return "the index" if column.name == "index" and not keep else _dates(column, next(filter(is_date, some)))
    if all(map(is_gap_among_numbers, column.values)) and len(column.counts) < 2:
        return "empty"
    # Joining the spellings of so many would take seconds.
    judged = column.head(_SAMPLE_ROWS) if len(column.values) == len(column) else column
    rows, distinct = sum(judged.counts.values()), len(judged.key_counts())
    are_phrases = np.mean([len(value.split()) for value in some]) >= _WORDS_IN_A_PHRASE
    hardly_repeat = distinct > max(_FEW_VALUES, rows / 2) or distinct == rows == len(judged) > _FEW_VALUES / 2
    if not keep:
        if distinct == 1 and rows == len(judged) and len(as_categories(judged).categories or ()) == 1:
            return "constant"
        are_serials = distinct > 0.95 * len(judged) and sum(map(_is_serial, some)) > 0.8 * len(some)
        is_named = is_named_as_id(column.name) and distinct > min(_FEW_VALUES, rows / 2)
        if is_named or (hardly_repeat and are_serials):
            return ID
        if hardly_repeat and are_phrases and not re.search(r"[^\W\deE]", "".join(some)):
            return "lists of numbers"
    if column.declared != "categories" and (hardly_repeat or (are_phrases and distinct > _MOST_FIXED_PHRASES)):
        return _text(column)
    return as_categories(column)


def _is_serial(text: str) -> bool:
    """Such as N12A1, row 7, IMG_0042.jpg or a UUID."""
    return bool(re.fullmatch(r"(?:[^\W\d]+ )?[\w./#:-]*\d[\w./#:-]*", text))


def _dates(column: Column, example: str) -> Verdict:
    """03/04/2020 is read in the way that gives more dates, or else the smoother ones."""

    def flaws(month_first: bool) -> tuple[int, float]:
        seconds = seconds_of(column, month_first=month_first)
        return int(np.isnan(seconds).sum()), float(np.nansum(np.abs(np.diff(seconds))))

    month_first = may_swap_day_and_month(example.lower()) and min((False, True), key=flaws)
    parts = parts_of(seconds_of(column, month_first=month_first))
    varying = tuple(name for name, values in parts.items() if len(np.unique(values[~np.isnan(values)])) > 1)
    if not varying:
        return "constant"
    return Feature(column.name, parts=varying, month_first=month_first, offset=offset_for(parts["days"]))


def _text(column: Column) -> Feature:
    """With places for all the tokens of nearly every text, and buckets in proportion to their number."""
    counts = token_counts(column.values[:: max(1, len(column.values) // _SAMPLE_ROWS)], _MOST_BUCKETS)
    width = min(int(np.quantile(counts, 0.99)) + 1, _MOST_TOKENS, _MOST_TOKENS_IN_ALL // len(column))
    buckets = 1 << int(counts.mean() * len(column.values) / 16).bit_length()
    return Feature(column.name, tokens=width, buckets=min(max(buckets, _FEWEST_BUCKETS), _MOST_BUCKETS))
