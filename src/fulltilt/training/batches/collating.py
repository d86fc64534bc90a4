"""Takes some samples' rows out of a batch that was collated whole.

A `collate_fn` may pad to the longest sample, or mix samples. So shards are cut from its result, and then hold what
they would hold in the whole batch.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from fulltilt.engine.nested import cloned, is_array, items_of, leaves_of, map_leaves, with_items
from fulltilt.errors import InputError, describe
from fulltilt.training.batches.batch import are_equal
from fulltilt.training.runtime import seeded

logger = logging.getLogger(__name__)

Rows = Sequence[int]
# For each array or list of samples, its dimension of samples; None for what all samples share. Containers are lists.
Axes = int | None | list["Axes"]


class IndivisibleError(Exception):
    """The batch has no row for each sample, as when their values are laid end to end."""


@dataclass(frozen=True)
class Collated:
    values: Any
    size: int
    axes: Axes  # None if it cannot be divided

    @classmethod
    def ready_made(cls, values: Any) -> "Collated":
        """A batch whose samples we never saw. They are taken to lie along the first dimension."""
        outermost_first = [*(items_of(values) or ()), *leaves_of(values)]
        size = next((len(leaf) for leaf in outermost_first if is_array(leaf) and leaf.ndim), 1)
        return cls(values, size, _first_axes(values))

    def rows(self, rows: Rows) -> Any:
        if rows == range(self.size):
            return self.values
        if self.axes is None:
            raise IndivisibleError
        return _take(self.values, self.axes, rows, self.size)


class Collator:
    """Calls a `collate_fn`, and finds out once where it puts the samples."""

    def __init__(self, function: Callable[[list[Any]], Any] | None, name: str) -> None:
        self._function, self._name = function or default_collate, name
        self.is_default = self._function is default_collate
        self._axes: Axes = None
        self._has_probed = False

    def __call__(self, samples: list[Any], *, to_divide: bool = True) -> Collated:
        if self.is_default:
            return Collated(values := self._stack(samples), len(samples), _first_axes(values) if to_divide else None)
        if to_divide and not self._has_probed:
            self._axes, self._has_probed = self._probe([samples[0], samples[-1]]), True
        return Collated(self._collate(samples), len(samples), self._axes)

    def _stack(self, samples: list[Any]) -> Any:
        try:
            return default_collate(samples)
        except (TypeError, RuntimeError) as error:
            raise InputError(
                f"The samples of `{self._name}` must hold tensors, arrays or numbers, all of one shape. "
                f"{describe(error)}. For any others, pass a DataLoader with a collate_fn."
            ) from error

    def _collate(self, samples: list[Any]) -> Any:
        return self._function([map_leaves(lambda leaf: leaf, sample) for sample in samples])  # it may pop their keys

    def _probe(self, pair: list[Any]) -> Axes:
        """What doubles with the samples is their dimension. Sizes alone would mistake time for it."""
        try:
            batches = []
            for samples in (pair, pair, 2 * pair):
                with seeded(0, torch.device("cpu")):
                    batches.append(self._collate(list(map(cloned, samples))))
            first, again, doubled = batches
            arrays = (zipped for zipped in zip(leaves_of(first), leaves_of(again), strict=True) if is_array(zipped[0]))
            if not all(are_equal(*zipped) for zipped in arrays):
                logger.warning(
                    f"The collate_fn of `{self._name}` has a random generator of its own, so results will depend on "
                    "the workers and on resuming. To avoid that, let it draw from torch's, and give it no seed."
                )
            return _doubled_axes(first, doubled)
        except Exception:  # also a collate_fn's own, if it needs a whole batch
            return None


def _first_axes(value: Any) -> Axes:
    if (items := items_of(value)) is None:
        return None if _is_scalar(value) else 0
    is_texts = not isinstance(value, Mapping) and all(isinstance(item, str | bytes) for item in items)
    return 0 if is_texts else list(map(_first_axes, items))


def _is_scalar(value: Any) -> bool:
    return value is None or np.isscalar(value) or (is_array(value) and not value.ndim)


def _doubled_axes(two: Any, four: Any) -> Axes:
    if (items := items_of(two)) is not None:
        doubled = items_of(four) or []
        if (len(items), len(doubled)) == (2, 4):
            return 0
        return [_doubled_axes(*pair) for pair in zip(items, doubled, strict=True)]
    if is_array(two) and two.shape != four.shape:
        ((axis, sizes),) = [
            (axis, pair) for axis, pair in enumerate(zip(two.shape, four.shape, strict=True)) if pair[0] != pair[1]
        ]
        if sizes == (2, 4):
            return axis
    elif is_array(two) or _is_scalar(two):
        may_be_drawn_anew = _is_scalar(two) and np.asarray(two).dtype.kind == "f"  # as mixup's share is
        if may_be_drawn_anew or are_equal(two, four):
            return None
    raise IndivisibleError


def _take(value: Any, axes: Axes, rows: Rows, size: int) -> Any:
    items = items_of(value)
    if axes is None:
        return value
    if isinstance(axes, list):
        if items is not None and len(items) == len(axes):
            return with_items(value, [_take(*pair, rows, size) for pair in zip(items, axes, strict=True)])
    elif items is not None and len(items) == size:
        return with_items(value, [items[row] for row in rows])
    elif is_array(value) and value.shape[axes : axes + 1] == (size,):
        is_tensor = isinstance(value, Tensor)
        return (
            value.index_select(axes, torch.tensor(rows, device=value.device)) if is_tensor else value.take(rows, axes)
        )
    raise IndivisibleError
