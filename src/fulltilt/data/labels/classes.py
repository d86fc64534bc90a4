"""Class labels: one spelling for each, and a refusal of values that are not classes."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from fulltilt.data.cells import distinct_cells, listed, parse_number, split_unit, tidy, value_key
from fulltilt.data.samples import MAX_CLASSES, Array
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

LABEL_NAMES = {"label", "labels", "target", "targets", "class", "classes", "classlabel", "classname", "y"}

_FEW_CLASSES = 20
_MOST_INSISTED_CLASSES = 1000
_CASED_LETTERS = 5


def spell_labels(texts: Sequence[str], source: str, known: Sequence[str] = (), codes: Array | None = None) -> Array:
    """Each label in its `known` spelling, or else its commonest. Whole numbers, if all are written as such.

    With `codes`, the texts are distinct, and each sample's code is the place of its own among them.
    """
    if codes is None:
        texts, codes = distinct_cells(texts)
    counts = dict(zip(texts, np.bincount(codes, minlength=len(texts)).tolist(), strict=True))
    shown = {text: _shown(text) for text in counts}
    letters = {text for text in (*shown.values(), *known) if len(text) == 1}
    # In an alphabet, "a" and "A" are two classes.
    cased = sum(letter.islower() and letter.upper() in letters for letter in letters) >= _CASED_LETTERS

    def key(text: str) -> str:
        return text if cased and text in letters else value_key(text)

    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for text, number in counts.items():
        groups[key(shown[text])][shown[text]] += number
    chosen = {name: min(group, key=lambda text: (-group[text], len(text), text)) for name, group in groups.items()}
    chosen |= {key(text): text for text in known}
    if merged := [" = ".join(map(repr, group)) for group in groups.values() if len(group) > 1]:
        logger.warning(f"{source}: these spellings count as one label: {listed(merged, 5)}.")
    spelled = [chosen[key(shown[text])] for text in texts]
    whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) for text in (*spelled, *known))
    labels: Array = np.array(spelled, str).astype(np.int64 if whole else str)[codes]
    return labels


def spellings_of(labels: Array) -> tuple[str, ...]:
    return tuple(str(label) for label in np.unique(labels).tolist())


def is_continuous(counts: Mapping[str, int]) -> bool:
    """Whether values, each with its count, are measurements."""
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


def why_not_classes(counts: Mapping[str, int], *, insist: bool = False) -> str | None:
    """What speaks against values, each with its count, being classes. With `insist`, codes that repeat are."""
    samples, distinct = sum(counts.values()), len(counts)
    examples = f"{distinct:,} different ones in {samples:,} samples, such as {', '.join(list(counts)[:3])}"
    if is_continuous(counts) and not (insist and distinct <= min(samples / 10, _MOST_INSISTED_CLASSES)):
        return f"holds continuous values ({examples})"
    if distinct > MAX_CLASSES:
        return f"has more than the limit of {MAX_CLASSES:,} classes"
    if distinct > max(_FEW_CLASSES, 0.9 * samples):
        return f"holds values that hardly repeat ({examples})"
    return None


def check_classes(labels: Array, subject: str, *, insist: bool = False) -> None:
    """Refuses training labels that cannot be classes. `subject` names the file and the column or array."""
    counts = {str(label): int(number) for label, number in zip(*np.unique(labels, return_counts=True), strict=True)}
    if reason := why_not_classes(counts, insist=insist):
        raise InputError(
            f"{subject} {reason}, but a label must name a class. Choose another with --label, or give "
            "--task regression for numbers or --task multi-label for tags."
        )
    if len(counts) < 2:
        found = f"only one class ({listed(counts)})" if counts else "no labels"
        raise InputError(f"{subject} has {found}. Add samples of at least two classes, or choose another --label.")


def _shown(text: str) -> str:
    # Nobody chose the spelling 2.0000000e+00: a program wrote the whole row that way.
    return value_key(text) if re.fullmatch(r"[+-]?\d[.,]\d+[eE][+-]\d\d", text) else tidy(text)
