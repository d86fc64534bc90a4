"""Tags, of which a sample may have any number. Its label is one text, in which each tag ends with a line break."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from fulltilt.data.cells import is_gap, is_number, words_of
from fulltilt.data.terms import Array

END = "\n"

_SEPARATORS = "|;, "
_TAG_WORDS = {"tag", "tags", "labels", "genres", "categories", "topics", "keywords"}


def joined(tags: Iterable[str]) -> str:
    """Never empty, since no tags is a label too."""
    return END.join(sorted(set(tags))) + END


def tags_in(label: str) -> list[str]:
    return [tag for tag in label.split(END) if tag]


def are_tags(labels: Array) -> bool:
    return labels.dtype.kind == "U" and bool(len(labels)) and str(labels[0]).endswith(END)


def distinct_tags(labels: Array) -> list[str]:
    return sorted({tag for label in np.unique(labels).tolist() for tag in tags_in(label)})


def split_tags(cell: str, separator: str) -> list[str]:
    """The cell may also be a list as Python or JSON writes it."""
    if cell.endswith(END):
        return tags_in(cell)
    if is_list := cell.startswith("[") and cell.endswith("]"):
        quoted = re.findall(r"""'([^']*)'|"([^"]*)\"""", cell)
        parts = ["".join(each) for each in quoted] or re.split(r"[,\s]", cell[1:-1])
    return [tag for part in (parts if is_list else cell.split(separator)) if (tag := part.strip())]


def separator_in(cells: Sequence[str]) -> str:
    return next((mark for mark in _SEPARATORS if any(mark in cell for cell in cells)), _SEPARATORS[0])


def is_named_as_tags(name: str) -> bool:
    return bool(_TAG_WORDS.intersection(words_of(name)))


def look_like_tags(name: str, cells: Sequence[str]) -> bool:
    """Whether the distinct cells combine a few tags in varying numbers. Class names have spaces and commas too."""
    separator = separator_in(cells := [cell for cell in cells if not is_gap(cell)])
    if any(cell.endswith(END) for cell in cells):
        return True
    if (separator == " " and not is_named_as_tags(name)) or (separator == "," and all(map(is_number, cells))):
        return False
    sets = [split_tags(cell, separator) for cell in cells]
    tags = {tag for each in sets for tag in each}
    alone = {each[0] for each in sets if len(each) == 1}
    is_combined = is_named_as_tags(name) or any(alone.intersection(each) for each in sets if len(each) > 1)
    return is_combined and len(set(map(len, sets))) > 1 and len(tags) < len(sets)
