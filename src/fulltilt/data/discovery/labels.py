"""From a column of cells to labels: whether they are classes, numbers or tags, and how each is spelled."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from fulltilt.data import tags
from fulltilt.data.cells import TRUTHS, is_gap_among_numbers, listed, parse_number, split_unit, tidy, value_key
from fulltilt.data.discovery.request import NoLabelsError, Request
from fulltilt.data.hints import TaskName
from fulltilt.data.manifest import Manifest
from fulltilt.data.numbers import Mark, is_mostly_numbers, parse_numbers, unit_of
from fulltilt.data.origin import LabelFormat, Origin
from fulltilt.data.table import Column
from fulltilt.data.terms import MAX_CLASSES, Array
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

_FEW_CLASSES, _MOST_INSISTED_CLASSES = 20, 1000
_CASED_LETTERS = 5
_COMMON_COUNT, _COMMON_SHARE = 5, 0.1
_CODE = re.compile(r"[^\W\d_]{1,3}")  # in which letter case may matter, and NA may be meant


def format_of(column: Column, task: TaskName | None, decimal: Mark = ".") -> LabelFormat:
    """Without a `task`, continuous values are numbers to predict, and cells that combine words are tags."""
    is_open = task is None and column.declared != "categories"
    if task == "regression" or (is_open and _holds_measurements(column)):
        return LabelFormat("regression", unit_of(column), decimal)
    if task == "multi-label" or (is_open and tags.look_like_tags(column.name, column.values)):
        return LabelFormat("multi-label", separator=tags.separator_in(column.values))
    return LabelFormat()


def read_labels(column: Column, origin: Origin, source: str) -> tuple[Array, Array]:
    """A label for each row, in the training data's spelling, and which rows really have one."""
    form, known = origin.label_format, origin.label_spellings
    if form.task == "regression":
        numbers = _several_numbers(column, form, source) if form.numbers else _numbers(column, form, source)
        return numbers, ~np.isnan(numbers.reshape(len(numbers), -1).sum(axis=1))
    if form.task == "multi-label":  # an empty cell has no tags, unless it stands for a gap among flags
        sets = [tags.split_tags(value, form.separator) for value in column.values]
        spelled = _spellings(Counter(tag for each in sets for tag in each), known, source, bool(form.flags))
        labels = np.array([tags.joined(map(spelled.__getitem__, each)) for each in sets], str)
        has = [bool(column.counts) and not (column.is_gap(value) and (value or form.flags)) for value in column.values]
        return labels[column.codes], np.array(has, bool)[column.codes]
    spelled = _spellings(_class_counts(column, known), known, source, is_exact=column.declared is not None)
    is_whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) for text in (*spelled.values(), *known))
    labels = np.array([spelled.get(value, "0") for value in column.values], str).astype(np.int64 if is_whole else str)
    return labels[column.codes], np.array([value in spelled for value in column.values], bool)[column.codes]


def with_labels(manifest: Manifest, column: Column, request: Request, subject: str) -> Manifest:
    """Without the samples that have none. `subject` names the file, and the column or array."""
    labels, has_label = read_labels(column, manifest.origin, manifest.source)
    if not has_label.any():
        raise NoLabelsError(f"{subject} has no labels. Fill them in.")
    if len(lacking := np.flatnonzero(~has_label)):
        names = listed(map(manifest.name_of, lacking[:5]))
        logger.warning(f"{subject}: left out {len(lacking):,} samples with no label, such as {names}.")
    manifest = replace(manifest, labels=labels).select(has_label)
    return (
        manifest
        if request.known
        else replace(manifest, origin=learned(manifest.origin, manifest.labels, column, request, subject))
    )


def learned(origin: Origin, labels: Array, column: Column, request: Request, subject: str) -> Origin:
    """With the spellings of the training labels. Refuses labels from which nothing can be learned."""
    task, asked, spellings = origin.label_format.task, request.hints.task, list[str]()
    if task == "classification":
        counts = {str(label): int(number) for label, number in zip(*np.unique(labels, return_counts=True), strict=True)}
        if reason := why_not_classes(counts, insist=asked is not None, are_declared=column.declared == "categories"):
            raise InputError(
                f"{subject} {reason}, but a label must name a class. Choose another with --label, or give "
                "--task regression for numbers or --task multi-label for tags."
            )
        if len(spellings := list(counts)) < 2:
            raise InputError(f"{subject} has only one class ({listed(counts)}). Add others, or choose another --label.")
    elif (labels == labels[0]).all():
        raise InputError(f"{subject} is the same for every sample. Add other samples, or choose another --label.")
    elif task == "multi-label" and (spellings := tags.distinct_tags(labels)) and not origin.label_format.flags:
        if len(spellings) > min(MAX_CLASSES, max(_FEW_CLASSES, len(labels) / 2)):
            raise InputError(
                f"{subject} has {len(spellings):,} tags that hardly repeat, such as {listed(spellings, 3)}. "
                "Choose another --label or --task."
            )
        if all(len(tags.tags_in(label)) == 1 for label in np.unique(labels).tolist()):
            raise InputError(
                f"{subject} has exactly one tag for each sample, so these are classes. Give --task classification, or "
                "write a sample's tags as in red|round."
            )
    if task != "classification" and asked is None:
        reason = "continuous values" if task == "regression" else "tags"
        logger.info(f"{subject} holds {reason}, so the task is {task}. --task chooses another.")
    return replace(origin, label_spellings=tuple(spellings))


def why_not_classes(counts: Mapping[str, int], *, insist: bool = False, are_declared: bool = False) -> str | None:
    """What speaks against values, each with its count, being classes. With `insist`, codes that repeat are."""
    samples, distinct = sum(counts.values()), len(counts)
    examples = f"{distinct:,} different ones in {samples:,} samples, such as {', '.join(list(counts)[:3])}"
    are_codes = are_declared or (insist and distinct <= min(samples / 10, _MOST_INSISTED_CLASSES))
    if not are_codes and _are_continuous(counts):
        return f"holds continuous values ({examples})"
    if distinct > MAX_CLASSES:
        return f"has more than the limit of {MAX_CLASSES:,} classes"
    return f"holds values that hardly repeat ({examples})" if distinct > max(_FEW_CLASSES, 0.9 * samples) else None


def _numbers(column: Column, form: LabelFormat, source: str) -> Array:
    numbers, strays = parse_numbers(column, form.decimal, form.unit)
    if strays or np.isinf(numbers).any():
        raise InputError(
            f"{source}: the label {column.name!r} must be a number for regression, but holds "
            f"{listed(map(repr, strays or ['inf']), 3)}. Correct that, or choose another --label or --task."
        )
    return numbers


def _several_numbers(column: Column, form: LabelFormat, source: str) -> Array:
    """With a row for each sample."""
    cells = pc.split_pattern(column.text, "|", max_splits=len(form.numbers) - 1)
    if pc.min(pc.list_value_length(cells)).as_py() < len(form.numbers):
        names = listed(repr(name) for name, _ in form.numbers)
        raise InputError(f"{source}: each label must hold {names}, with | between them. Correct those that do not.")
    columns = (
        _numbers(Column(name, pc.list_element(cells, place)), replace(form, unit=unit), source)
        for place, (name, unit) in enumerate(form.numbers)
    )
    return np.stack(list(columns), axis=1)


def _holds_measurements(column: Column) -> bool:
    if not is_mostly_numbers(column):
        return False
    if (plain := column.plain_numbers()) is not None and len(np.unique(plain[: 3 * MAX_CLASSES])) > MAX_CLASSES:
        return True
    return _are_continuous({value: n for value, n in column.counts.items() if not is_gap_among_numbers(value)})


def _are_continuous(counts: Mapping[str, int]) -> bool:
    samples, distinct = sum(counts.values()), len(counts)
    some = [split_unit(text) for text in list(counts)[: MAX_CLASSES + 1]]
    numbers = [parse_number(text, "," if text.rfind(",") > text.rfind(".") else ".") for text, _ in some]
    values = [number for number in numbers if number is not None]
    if len(values) <= 0.95 * len(some) or len({unit for _, unit in some} - {""}) > 1:
        return False
    if not all(value.is_integer() for value in values):  # any words among them are slips
        return distinct > _FEW_CLASSES or distinct > max(3, samples / 2)
    # Numbered classes fill their range from the start; a measurement leaves holes, and has rare values.
    numbered = min(values) <= 1 and max(values) - min(values) < 1.25 * distinct
    rare = sum(number == 1 for number in counts.values()) >= distinct / 20
    return distinct > _FEW_CLASSES and rare and not numbered and len(values) == len(some)


def _class_counts(column: Column, known: Sequence[str]) -> dict[str, int]:
    """What is a gap elsewhere is a class if it is common among codes like it, as NA is beside EU and AS."""
    counts = dict(column.counts)
    cases = {value.isupper() for value in counts}
    are_codes = not known and all(_CODE.fullmatch(value) and value_key(value) not in TRUTHS for value in counts)
    least = max(_COMMON_COUNT, _COMMON_SHARE * len(column) / len(column.values))
    for value, number in zip(column.values, np.bincount(column.codes).tolist(), strict=True):
        is_alike = (
            are_codes and _CODE.fullmatch(value) and cases == {value.isupper()} and len(value) in map(len, counts)
        )
        if value in known or (is_alike and number >= least):
            counts[value] = number
    return counts


def _spellings(counts: Mapping[str, int], known: Sequence[str], source: str, is_exact: bool) -> dict[str, str]:
    """Each text's label: its `known` spelling, or else its commonest. Codes that are each common stay apart."""
    # Nobody chose the spelling 2.0000000e+00: a program wrote the whole row that way.
    shown = {
        text: value_key(text) if re.fullmatch(r"[+-]?\d[.,]\d+[eE][+-]\d\d", text) else tidy(text) for text in counts
    }
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for text, number in counts.items():
        groups[value_key(text)][shown[text]] += number
    is_alphabet = sum(len(key) == 1 and {key, key.upper()} <= group.keys() != {key} for key, group in groups.items())
    label_of, known_by_key, exact = {}, {value_key(text): text for text in known}, set(known)
    for key, group in groups.items():
        commonest = min(group, key=lambda text: (-group[text], len(text), text))
        may_differ = (
            is_exact or (_CODE.fullmatch(key) and key not in TRUTHS) or re.fullmatch(r"\d\.[1-9]0", max(group, key=len))
        )
        for text, number in group.items():
            is_common = number >= max(_COMMON_COUNT, _COMMON_SHARE * group.total())
            is_own = (may_differ and is_common) or (len(key) == 1 and key.isalpha() and is_alphabet >= _CASED_LETTERS)
            label_of[text] = text if text in exact else known_by_key.get(key) or (text if is_own else commonest)
    merged = (group for group in groups.values() if len({label_of[text] for text in group}) < len(group))
    if spellings := listed((" = ".join(map(repr, group)) for group in merged), 5):
        logger.warning(f"{source}: these spellings count as one label: {spellings}.")
    return {text: label_of[shown[text]] for text in counts}
