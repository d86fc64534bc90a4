"""Class labels: one spelling for each, and a refusal of values that are not classes."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from fulltilt.data.cells import listed, parse_number, tidy, value_key
from fulltilt.data.samples import MAX_CLASSES, Array
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

LABEL_NAMES = {"label", "labels", "target", "targets", "class", "classes", "classlabel", "classname", "y"}

_FEW_CLASSES = 20
_CASED_LETTERS = 5


def spell_labels(texts: Sequence[str], source: str, known: Sequence[str] = (), codes: Array | None = None) -> Array:
    """Each label in its `known` spelling, or else its commonest. Whole numbers, if all are written as such.

    With `codes`, the texts are distinct, and each sample's code is the place of its own among them.
    """
    if codes is None:
        place_of = {text: place for place, text in enumerate(dict.fromkeys(texts))}
        texts, codes = list(place_of), np.fromiter(map(place_of.get, texts), int, len(texts))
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


def why_not_classes(counts: Mapping[str, int]) -> str | None:
    """What speaks against values, each with its count, being classes."""
    samples, distinct = sum(counts.values()), len(counts)
    some = list(counts)[: MAX_CLASSES + 1]
    numbers = [parse_number(text, ".") if "," not in text else parse_number(text, ",") for text in some]
    values = [number for number in numbers if number is not None]
    examples = f"{distinct:,} different ones in {samples:,} samples, such as {', '.join(some[:3])}"
    if values and len(values) == len(some):
        if all(value.is_integer() for value in values):
            # Numbered classes fill their range from the start; a measurement leaves holes, and has rare values.
            numbered = min(values) <= 1 and max(values) - min(values) < 1.25 * distinct
            rare = sum(number == 1 for number in counts.values()) >= distinct / 20
            continuous = distinct > _FEW_CLASSES and rare and not numbered
        else:
            continuous = distinct > _FEW_CLASSES or distinct > max(3, samples / 2)
        if continuous:
            return f"holds continuous values ({examples})"
    if distinct > MAX_CLASSES:
        return f"has more than the limit of {MAX_CLASSES:,} classes"
    if distinct > max(_FEW_CLASSES, 0.9 * samples):
        return f"holds values that hardly repeat ({examples})"
    return None


def check_classes(labels: Array, subject: str) -> None:
    """Refuses training labels that cannot be classes. `subject` names the file and the column or array."""
    counts = {str(label): int(number) for label, number in zip(*np.unique(labels, return_counts=True), strict=True)}
    if reason := why_not_classes(counts):
        raise InputError(
            f"{subject} {reason}, but a label must name a class. Choose another with --label, group the values "
            "into classes such as low and high or, if they are class codes, put a letter before each."
        )
    if len(counts) < 2:
        raise InputError(
            f"{subject} has only one class ({listed(counts)}). Add samples of another, or choose another --label."
        )


def _shown(text: str) -> str:
    # Nobody chose the spelling 2.0000000e+00: a program wrote the whole row that way.
    return value_key(text) if re.fullmatch(r"[+-]?\d[.,]\d+[eE][+-]\d\d", text) else tidy(text)
