"""From an input for each column to a row's vector, as an ONNX graph."""

from collections.abc import Iterator, Sequence
from string import ascii_lowercase, ascii_uppercase

import numpy as np
import pyarrow as pa

from fulltilt.data.cells import listed, value_key
from fulltilt.data.dates import Part
from fulltilt.data.origin import Feature
from fulltilt.data.terms import Array
from fulltilt.errors import InputError
from fulltilt.kinds.graph import DOUBLE, FLOAT, INT64, Graph, RawInputs, Value
from fulltilt.kinds.table.encoding import TableEncoding

_DAY = 86_400.0
_EXAMPLES = 8
_MOST_DIGITS = 12  # that a code is padded to with zeros
_ASCII_LOWER = str.maketrans(ascii_uppercase, ascii_lowercase)
_CURLY = str.maketrans("'", "\u2019")


def raw_inputs(graph: Graph, encoding: TableEncoding, mean: Array, std: Array) -> RawInputs:
    if texts := [repr(each.name) for each in encoding.origin.features if each.tokens]:
        raise InputError(
            f"ONNX cannot hash free text, as this model does with {listed(texts)}. "
            "Predict with fulltilt, or train with --ignore for each such column."
        )
    columns = {each: graph.input(each.name, _type_of(each), ["batch"]) for each in encoding.origin.features}
    random, parts, feed = np.random.default_rng(0), list[Value](), dict[str, Array]()
    for feature, sort, _, places in encoding.blocks:
        if sort == "numbers":
            parts += (each.with_axis(1) for each in _numbers(columns[feature], feature))
        elif sort == "index":
            parts.append(_places(columns[feature], feature).to(DOUBLE).with_axis(1))
        else:
            every = np.arange(places.stop - places.start)
            parts.append(graph.Equal(_places(columns[feature], feature).with_axis(1), every).to(DOUBLE))
        feed.setdefault(
            feature.name, _made_up(feature, random.normal(mean[places.start], std[places.start], _EXAMPLES))
        )
    dates = {each.name: feed[each.name].astype("datetime64[s]") for each in columns if each.parts}
    description = (
        "Each column is an input of shape (batch,): numbers with NaN for a gap, categories as strings, and dates as "
        "seconds since 1970."
    )
    return RawInputs(graph.Concat(*parts, axis=1), description, [feed], [pa.table(feed | dates)])


def _type_of(feature: Feature) -> type:
    if feature.parts or feature.offset or (feature.is_number and feature.categories):
        return np.float64  # since float32 would lose digits that count
    return np.float32 if feature.is_number else np.object_


def _numbers(column: Value, feature: Feature) -> list[Value]:
    graph, given = column.graph, column.to(DOUBLE)
    is_gap = graph.Or(graph.IsNaN(given), graph.IsInf(given.to(FLOAT)))
    values = graph.Where(is_gap, 0.0, given)
    parts = _date_parts(values, feature) if feature.parts else [values - float(feature.offset)]
    return [graph.Where(is_gap, np.nan, each) for each in parts]


def _date_parts(seconds: Value, feature: Feature) -> list[Value]:
    """The calendar repeats every 400 years, so it is looked up in the first days of that many years and months."""
    graph, start = seconds.graph, np.datetime64("1600", "Y")
    days = graph.Floor(seconds / _DAY)

    def modulo(value: Value, divisor: float) -> Value:
        return value - graph.Floor(value / divisor) * divisor

    def day_within(unit: str) -> Value:
        firsts = (np.arange(start, start + 400, dtype=f"datetime64[{unit}]") - start.astype("datetime64[D]")).astype(
            float
        )
        since = modulo(days - float(start.astype("datetime64[D]").astype(int)), 146_097.0).with_axis(1) - firsts
        return graph.ReduceMin(graph.Where(since >= 0.0, since, np.inf), [1], keepdims=0) + 1.0

    def part(name: Part) -> Value:
        if name.startswith("day of"):
            return day_within("Y" if name == "day of year" else "M")
        if name == "days":
            return seconds / _DAY - float(feature.offset)
        return modulo(days + 3.0, 7.0) if name == "weekday" else modulo(seconds, _DAY) / 3600.0

    return list(map(part, feature.parts))


def _places(column: Value, feature: Feature) -> Value:
    """Among the categories, or -1. As in `predict`, neither case nor stray spaces count."""
    graph, categories = column.graph, feature.categories or ()
    if feature.is_number:
        codes = {int(code): place for place, code in enumerate(categories) if code.lstrip("-").isdecimal()}
        codes = {code: place for code, place in codes.items() if abs(code) < 2**53}
        whole = graph.Where(graph.Equal(graph.Floor(column), column), column, 2.0**60).to(INT64)
        return graph.LabelEncoder(whole, keys_int64s=list(codes), values_int64s=list(codes.values()), default_int64=-1)
    exact = _looked_up(column, dict(_spellings(categories)))
    folded = {text.translate(_ASCII_LOWER): place for text, place in _spellings(categories, in_any_case=True)}
    lowered = graph.StringNormalizer(column, case_change_action="LOWER", is_case_sensitive=1, locale="C")
    return graph.Where(exact >= 0, exact, _looked_up(lowered, folded)) if folded else exact


def _looked_up(texts: Value, places: dict[str, int]) -> Value:
    """Texts are compared word by word. One word more than any key has tells a longer text apart."""
    graph, count = texts.graph, 1 + max(len(text.split(" ")) for text in places)
    words, _ = graph.several("StringSplit", 2, graph.StringConcat(texts, np.array(" |" * count, object)))
    joined = graph.Gather(words, 0, axis=1)
    for place in range(1, count):
        joined = graph.StringConcat(
            graph.StringConcat(joined, np.array(" ", object)), graph.Gather(words, place, axis=1)
        )
    keys = {" ".join([*text.split(" "), *"|" * count][:count]): place for text, place in places.items()}
    return graph.LabelEncoder(joined, keys_strings=list(keys), values_int64s=list(keys.values()), default_int64=-1)


def _spellings(categories: Sequence[str], *, in_any_case: bool = False) -> Iterator[tuple[str, int]]:
    """The usual ways to write each category, of which a run stores only a plain form. ONNX folds only ASCII's case."""
    for place, category in enumerate(categories):
        if not in_any_case:
            yield category, place
            continue
        forms = [category, f"{category}.", category.translate(_CURLY)]
        if not category.isascii():
            forms += [change(form) for form in forms for change in (str.upper, str.title, str.capitalize)]
        if category[-1:].isdecimal():
            forms += [f"{category}{end}" for end in (".0", ".00", "0", "00")] + list(
                map(category.zfill, range(_MOST_DIGITS))
            )
        yield from ((form, place) for form in dict.fromkeys(forms) if value_key(form) == category)


def _made_up(feature: Feature, numbers: Array) -> Array:
    """With a gap, and with a category that is new."""
    some = [(feature.categories or ["0"])[place % len(feature.categories or "0")] for place in range(_EXAMPLES - 2)]
    if _type_of(feature) is np.object_:
        return np.array([*some, "", "none of the categories"], object)
    numbers = numbers + feature.offset
    values = np.round(numbers * _DAY) if feature.parts else np.round(numbers) if feature.categories else numbers
    if feature.categories:
        values[:2] = [float(each) if each.lstrip("-").isdecimal() else 0 for each in some[:2]]
    return np.append(values[:-1], np.nan).astype(_type_of(feature))
