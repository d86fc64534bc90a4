"""A batch, whose inputs and targets may be tensors in any nest of tuples, lists, dicts and dataclasses."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fulltilt.engine.nested import is_array, map_leaves
from fulltilt.engine.sharding.loss_functions import Scored
from fulltilt.errors import InputError

_TARGET_KEYS = ("labels", "label", "targets", "target", "y")


@dataclass(slots=True)
class Batch:
    inputs: Any
    targets: Any
    size: int
    is_collated_apart: bool = False  # it is a shard, and the other shards' samples may have other shapes

    def scored(self, output: Any) -> Scored:
        return Scored(output, self.targets, self.size, self.is_collated_apart)


def split(collated: Any, name: str, has_own_loss: bool) -> tuple[Any, Any]:
    """The inputs and the targets. A model that computes its own loss gets it all, and the targets serve the metrics."""
    has_columns = isinstance(collated, tuple | list) and not isinstance(collated, PackedSequence) and len(collated) > 1
    if has_own_loss and isinstance(collated, Mapping):
        return collated, next((collated[key] for key in _TARGET_KEYS if key in collated), collated)
    if has_own_loss:
        return collated, collated[-1] if has_columns else collated
    if not has_columns:
        found = f"a dict of {', '.join(map(str, collated))}" if isinstance(collated, Mapping) else "a single value"
        raise InputError(
            f"Each sample of `{name}` must be an (input, target) pair, but it is {found}. "
            "Return such pairs or, if the model computes its own loss, pass loss=None."
        )
    return collated[0] if len(collated) == 2 else tuple(collated[:-1]), collated[-1]


def describe_shapes(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"shape {tuple(value.shape)} and type {value.dtype}"
    text = str(map_leaves(lambda leaf: tuple(leaf.shape) if is_array(leaf) else type(leaf).__name__, value))
    return f"shapes {text[:300]}"


def are_equal(first: Any, second: Any) -> bool:
    """Of two leaves."""
    if isinstance(first, Tensor):
        return torch.equal(first.nan_to_num(), second.nan_to_num())
    return bool(np.array_equal(first, second))
