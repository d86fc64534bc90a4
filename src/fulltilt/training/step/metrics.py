"""The user's metrics, which each see the outputs and targets of all the validation data at once."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from fulltilt.engine.nested import items_of, leaves_of, map_leaves, with_items
from fulltilt.errors import InputError
from fulltilt.training.runs import state_file
from fulltilt.training.step.losses import IGNORED_LABEL
from fulltilt.training.workers.process_group import ProcessGroup

Metric = Callable[[Any, Any], Any]
Scored = tuple[Any, Any, int]  # a batch's outputs, targets and size

_MOST_PINNED_BYTES = 1 << 18  # a copy that does not wait needs pinned memory, which PyTorch never gives back


def kept_on_cpu(values: Any) -> Any:
    """A small tensor's values are there only once the host has next waited for the device."""

    def kept(value: Any) -> Any:
        if not isinstance(value, Tensor):  # what cannot be sent to another worker, such as a cache of keys, is dropped
            return value if isinstance(value, str | int | float) else None
        is_half = value.dtype in (torch.float16, torch.bfloat16)  # NumPy has no bfloat16
        is_late = value.layout == torch.strided and value.nbytes <= _MOST_PINNED_BYTES
        return value.detach().to("cpu", torch.float32 if is_half else None, non_blocking=is_late, copy=True)

    return map_leaves(kept, values)


def compute_metrics(
    metrics: Mapping[str, Metric], scored: dict[int, Sequence[Scored]], group: ProcessGroup
) -> dict[str, float]:
    """`scored` has this worker's batches by their numbers. The first worker computes, so all get the same values."""
    torch.zeros((), device=group.device).item()  # waits for the copies that `kept_on_cpu` began
    for source in range(1, group.size):
        own = {number: _as_lists(parts) for number, parts in scored.items() if group.rank == source}
        content = group.broadcast_bytes(state_file.encode(own), source)
        if group.rank == 0:
            scored |= state_file.decode(content)
    values = [0.0] * len(metrics)
    if group.rank == 0:
        outputs, targets, sizes = zip(*chain.from_iterable(scored[number] for number in sorted(scored)), strict=True)
        joined = _join(outputs, sizes, 0), _join(targets, sizes, IGNORED_LABEL)
        values = [_as_number(name, metric(*joined)) for name, metric in metrics.items()]
    return dict(zip(metrics, group.all_reduce_scalars(*values), strict=True))


def _as_lists(value: Any) -> Any:
    """To be sent. `_join` takes the kinds of container from the first batch, which is the first worker's own."""
    return value if (items := items_of(value)) is None else list(map(_as_lists, items))


def _join(parts: Sequence[Any], sizes: Sequence[int], padding: int) -> Any:
    first = parts[0]
    if isinstance(first, Tensor):
        return _join_tensors([torch.atleast_1d(part) for part in parts], sizes, padding)
    if items_of(first) is None:
        return first if first is None else list(parts)
    rows = [items_of(part) or [] for part in parts]
    if isinstance(first, tuple | list) and _are_lists_of_samples(rows, sizes):
        return [_like(rows[0][0], sample) for sample in chain.from_iterable(rows)]
    return with_items(first, [_join(column, sizes, padding) for column in zip(*rows, strict=True)])


def _are_lists_of_samples(rows: list[list[Any]], sizes: Sequence[int]) -> bool:
    """As a detector's are. Columns may happen to be as many as the samples, but each then has a row for all of them."""

    def are_columns(items: list[Any], size: int) -> bool:
        arrays = [leaf for leaf in leaves_of(items) if isinstance(leaf, Tensor) and leaf.dim()]
        return bool(arrays) and all(len(array) == size for array in arrays)

    lengths = list(map(len, rows))
    return len(set(lengths)) > 1 or (lengths == list(sizes) and not all(map(are_columns, rows, sizes)))


def _like(model: Any, sample: Any) -> Any:
    """A sample that was sent as lists, in the containers of `model`."""
    wanted, items = items_of(model), items_of(sample)
    if wanted is None or items is None or len(wanted) != len(items):
        return sample
    return with_items(model, list(map(_like, wanted, items)))


def _join_tensors(parts: list[Tensor], sizes: Sequence[int], padding: int) -> Tensor:
    """Along the first dimension that has every batch's size. Those of changing length are padded at their ends."""
    axis = next((d for d in range(parts[0].dim()) if [part.shape[d] for part in parts] == list(sizes)), 0)
    shape = [max(lengths) for lengths in zip(*(part.shape for part in parts), strict=True)]
    shape[axis] = sum(lengths := [part.shape[axis] for part in parts])
    joined = parts[0].new_full(shape, padding if parts[0].is_signed() else 0)
    for place, part in zip(joined.split(lengths, axis), parts, strict=True):
        place[tuple(map(slice, part.shape))] = part
    return joined


def _as_number(name: str, value: Any) -> float:
    try:
        return float(value.detach() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"The metric {name!r} must return one number, but it gave a {type(value).__name__}. "
            "Average it, or give each number a metric of its own."
        ) from None
