"""Which arrays of a file are the inputs and the labels of which split."""

import logging
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fulltilt.data import tags
from fulltilt.data.cells import listed, name_key
from fulltilt.data.formats.arrays import Arrays
from fulltilt.data.table import Column
from fulltilt.data.terms import Array, Split
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

_INPUT_NAMES = re.compile(r"x|data|fea|(input|image|img|feature|feat|signal|sample|value)s?|series")
_LABEL_NAMES = re.compile(r"y|t|gnd|(label|lbl|target)s?")
_SPLIT = r"(?P<split>train(?:ing)?|val(?:id(?:ation)?)?|dev|test(?:ing)?)(?:set)?"
_SPLIT_PATTERNS = [re.compile(rf"{_SPLIT}(?P<role>.*)"), re.compile(rf"(?P<role>.*?){_SPLIT}")]


Axis = Literal[0, -1]
_AXES: tuple[Axis, ...] = (0, -1)
_SPLIT_BY_START: dict[str, Split] = {"tr": "train", "te": "test"}


@dataclass(frozen=True)
class Pair:
    """One split's arrays, as the file has them."""

    source: str
    inputs: Array
    label_name: str | None  # without its split
    labels: Array | None
    matlab: bool

    def sample_axis(self, trained: Axis | None = None) -> Axis:
        """0 or -1: the end that has a label for each sample. If both have, the one that training used."""
        assert self.labels is not None
        options = [axis for axis in _AXES if self._labels_for(self.inputs.shape[axis]) is not None]
        if not options:
            raise InputError(
                f"{self.source} has shape {self.inputs.shape} and its labels {self.labels.shape}. Give one label, or "
                "one row of 0 and 1, for each sample along the first or the last axis, or choose others with --label."
            )
        if trained is not None and trained in options:
            return trained
        # MATLAB stacks images along the last axis, but keeps a matrix's samples in its rows.
        axis = options[-1 if self.matlab and self.inputs.ndim > 2 else 0]
        if len(options) > 1 and self.inputs.ndim > 1:
            logger.warning(f"{self.source}: either end could count samples. The {'last' if axis else 'first'} is used.")
        return axis

    def label_column(self, axis: Axis) -> Column:
        labels = self._labels_for(self.inputs.shape[axis])
        assert labels is not None
        is_text = labels.dtype.kind in "US"
        column = Column.of(self.label_name or "", list(map(_text, labels.tolist())), "text" if is_text else None)
        if len(gaps := np.flatnonzero(column.gaps())):
            raise InputError(f"{self.source}: the label is missing at index {listed(gaps)}. Remove those samples.")
        return column

    def _labels_for(self, count: int) -> Array | None:
        assert self.labels is not None
        if self.labels.size == count and max(self.labels.shape, default=1) == count:
            return self.labels.reshape(-1)
        if self.labels.ndim == 2:
            first_class = 1 if self.matlab else 0  # as each language counts
            options = [rows for rows in (self.labels, self.labels.T) if len(rows) == count]
            for rows in filter(_is_one_hot, options):
                return np.asarray(rows.argmax(axis=1) + first_class)
            for rows in options:
                if rows.dtype.kind in "biuf" and np.isin(rows, (0, 1, -1)).all():
                    return np.array([tags.joined(map(str, np.flatnonzero(row == 1) + first_class)) for row in rows])
        return None


def _is_one_hot(rows: Array) -> bool:
    if rows.ndim != 2 or rows.dtype.kind not in "biuf":
        return False
    hot = rows == 1
    return bool((hot.sum(axis=1) == 1).all() and np.isin(rows[~hot], (0, -1)).all())


def _could_be_labels(values: Array) -> bool:
    return values.squeeze().ndim <= 1 or _is_one_hot(values) or _is_one_hot(values.T)


def find_pairs(arrays: Arrays, path: str, label: str | None, *, insist: bool) -> dict[Split, Pair]:
    """A pair for each split. Arrays with no split in their names are the training split.

    `label` names the labels' array. Unless the user `insist`s on it, a file without it falls back on usual names.
    """
    wanted = _parse(label)[1] if label else None
    groups: dict[Split | None, dict[str, str]] = defaultdict(dict)
    for name in arrays:
        split, role = _parse(name)
        groups[split][role] = name
    plain = groups.pop(None, {})
    if "train" not in groups and (not groups or any(map(_INPUT_NAMES.fullmatch, map(_last_part, plain)))):
        groups["train"] = plain
    pairs = {split: _pair(path, arrays, names, wanted) for split, names in groups.items()}
    found = {split: pair for split, pair in pairs.items() if split and pair}
    if not found:
        raise InputError(f"{path} has no array of inputs. Name it x or x_train. It has: {contents_of(arrays)}.")
    if insist and wanted and not any(pair.label_name == wanted for pair in found.values()):
        raise InputError(f"{path} has no array {label!r}. Give --label one of: {contents_of(arrays)}.")
    return found


def _parse(name: str) -> tuple[Split | None, str]:
    """The split in a name such as x_train, trainX or train.x, and the rest."""
    parts = [name_key(part) for part in name.split(".")]
    for index, part in enumerate(parts):
        match = next(filter(None, (pattern.fullmatch(part) for pattern in _SPLIT_PATTERNS)), None)
        if match and not _INPUT_NAMES.fullmatch(part):  # "values" starts like "val"
            split = _SPLIT_BY_START.get(match["split"][:2], "val")
            return split, ".".join(filter(None, [*parts[:index], match["role"], *parts[index + 1 :]]))
    return None, ".".join(parts)


def _last_part(role: str) -> str:
    return role.rpartition(".")[2] or "data"


def _pair(path: str, arrays: Arrays, names: dict[str, str], wanted: str | None) -> Pair | None:
    usable = {role: values for role, name in names.items() if (values := arrays[name]) is not None and values.size}
    label_roles = [role for role in names if role == wanted]
    label_roles = label_roles or [role for role in names if _LABEL_NAMES.fullmatch(_last_part(role))]
    label_roles = [role for role in label_roles if _last_part(role) != "t"] or label_roles  # t may be time
    input_roles = [role for role in names if _INPUT_NAMES.fullmatch(_last_part(role)) and role not in label_roles]
    if not input_roles:
        numeric = [role for role, values in usable.items() if values.dtype.kind in "biuf" and role not in label_roles]
        input_roles = [role for role in numeric if not _could_be_labels(usable[role]) or len(numeric) == 1]
    if not input_roles:
        return None
    if not label_roles and len(input_roles) == 1 and (inputs := usable.get(input_roles[0])) is not None:
        ends = {*inputs.shape[:1], *inputs.shape[-1:]}
        label_roles = [
            role
            for role, values in usable.items()
            if role not in input_roles and ends & (set(values.shape) - {1}) and _could_be_labels(values)
        ]
    if len(input_roles) > 1:
        raise InputError(
            f"{path}: which array holds the inputs? Name it x, and the labels y. It has: {contents_of(arrays)}."
        )
    for role in (*input_roles, *label_roles[:1]):
        if role not in usable or (role in input_roles and usable[role].dtype.kind not in "biuf"):
            raise InputError(
                f"{path}: {names[role]} is empty, or is not a plain array of real numbers. Objects are never loaded, "
                "since they can run code. Save inputs as numbers of one shape, and labels as numbers or text."
            )
    # With several candidates there are no labels, which matters only where they are needed.
    label_role = label_roles[0] if len(label_roles) == 1 else None
    labels = None if label_role is None else usable[label_role]
    source = f"{path}:{names[input_roles[0]]}" if len(arrays) > 1 else path
    return Pair(source, np.atleast_1d(usable[input_roles[0]]), label_role, labels, path.lower().endswith(".mat"))


def contents_of(arrays: Arrays) -> str:
    return listed(name if values is None else f"{name} {values.shape}" for name, values in arrays.items()) or "nothing"


def _text(label: object) -> str:
    if isinstance(label, bytes):
        return label.decode("utf-8", "replace").strip()
    if isinstance(label, float):
        return str(int(label)) if label.is_integer() else f"{label:.7g}"
    return str(label).strip(" ")  # tags end with a line break
