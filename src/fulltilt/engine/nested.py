"""Tensors inside the tuples, lists, dicts and dataclasses that models take and return."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in([getattr(value, field.name, None) for field in fields(value)])


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """New containers of the same kinds, with `change` applied to all that is no container."""
    items = items_of(value)
    return change(value) if items is None else with_items(value, [map_leaves(change, item) for item in items])


def cloned(value: Any) -> Any:
    return map_leaves(
        lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf.copy() if is_array(leaf) else leaf, value
    )


def items_of(value: Any) -> list[Any] | None:
    """None for what is no container."""
    if isinstance(value, Tensor | PackedSequence):
        return None
    if isinstance(value, tuple | list | Mapping):
        return list(value.values() if isinstance(value, Mapping) else value)
    is_record = is_dataclass(value) and not isinstance(value, type)
    return [getattr(value, field.name) for field in fields(value)] if is_record else None


def with_items(container: Any, items: list[Any]) -> Any:
    if isinstance(container, MutableMapping):  # such as a tokenizer's result, whose attributes a model may read
        twin = copy.copy(container)
        for key, item in zip(container, items, strict=True):
            twin[key] = item
        return twin
    if isinstance(container, Mapping):
        return dict(zip(container, items, strict=True))
    if isinstance(container, tuple):
        return type(container)(*items) if hasattr(container, "_fields") else tuple(items)
    if isinstance(container, list):
        return items
    record = copy.copy(container)
    for field, item in zip(fields(container), items, strict=True):
        object.__setattr__(record, field.name, item)
    return record


def leaves_of(value: Any) -> list[Any]:
    items = items_of(value)
    return [value] if items is None else [leaf for item in items for leaf in leaves_of(item)]


def is_array(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray)
