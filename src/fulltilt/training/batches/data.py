"""Recognises what the user passed as data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset, default_collate

from fulltilt.engine.nested import is_array, leaves_of
from fulltilt.errors import InputError
from fulltilt.training.batches.order import Order, Sequential, Shuffled
from fulltilt.training.batches.processes import LoaderSettings
from fulltilt.training.batches.samplers import Sampled
from fulltilt.training.batches.sources import ArraySource, DatasetSource, Source, TensorDatasetSource
from fulltilt.training.batches.streams import Stream, makes_own_batches


@dataclass(frozen=True)
class Data:
    source: Source
    order: Order
    processes: LoaderSettings | None = None


def as_data(
    given: Any, name: str, *, batch_size: int, seed: int, has_own_loss: bool, is_resumable: bool = False
) -> Data:
    """`name` is "train" or "val". A DataLoader has its own batch size."""
    is_loader = isinstance(given, DataLoader)
    if isinstance(given.dataset if is_loader else given, IterableDataset) or (is_loader and makes_own_batches(given)):
        return Data(stream := Stream(given, name, seed, has_own_loss, batch_size, is_resumable), stream)
    if is_loader:
        order, dataset = Sampled(given, name, seed, is_resumable), given.dataset
        if type(dataset) is TensorDataset and given.collate_fn is default_collate:
            order.wraps_at = len(dataset)
            return Data(TensorDatasetSource(dataset, name, has_own_loss), order)
        loaded = DatasetSource(dataset, name, seed, has_own_loss, given.collate_fn, repeats=True)
        return Data(loaded, order, LoaderSettings.of(given))
    source = _indexed(given, name, seed, has_own_loss)
    if not source.samples:
        raise InputError(f"`{name}` has no samples.")
    is_training = name == "train"
    return Data(
        source, Shuffled(source.samples, batch_size, seed) if is_training else Sequential(source.samples, batch_size)
    )


def require_whole_data(given: object, name: str) -> None:
    """For several workers, which divide each batch among themselves."""
    sampler = getattr(getattr(given, "batch_sampler", None), "sampler", None)
    if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
        raise InputError(
            f"`{name}` has a DistributedSampler, but `fit` divides each batch among the workers itself. "
            "Leave the sampler out, and give the DataLoader the batch size of all workers together."
        )


def _indexed(given: Any, name: str, seed: int, has_own_loss: bool) -> Source:
    if isinstance(given, Source):
        return given
    if type(given) is TensorDataset:
        return TensorDatasetSource(given, name, has_own_loss)
    if _are_columns(given, has_own_loss):
        return _arrays(given, name, has_own_loss)
    is_indexable = hasattr(given, "__getitem__") and hasattr(given, "__len__")
    if not is_indexable or isinstance(given, tuple | dict | str | Tensor | np.ndarray):
        raise InputError(
            f"`{name}` must be a DataLoader, a Dataset, or an (inputs, targets) pair of tensors or NumPy arrays; "
            f"this {type(given).__name__} is none of them. Wrap a generator in an IterableDataset."
        )
    return DatasetSource(given, name, seed, has_own_loss)


def _are_columns(given: Any, has_own_loss: bool) -> bool:
    """A list is one of samples, unless it is a pair of arrays."""
    if isinstance(given, list):
        return len(given) == 2 and all(map(is_array, given))
    if isinstance(given, tuple | Mapping):
        return bool(leaves := leaves_of(given)) and all(is_array(leaf) and leaf.ndim for leaf in leaves)
    return has_own_loss and is_array(given)


def _arrays(columns: Any, name: str, has_own_loss: bool) -> ArraySource:
    *inputs, last = arrays = leaves_of(columns)
    if other := next((f"{len(values):,}" for values in inputs if len(values) != len(last)), None):
        raise InputError(f"`{name}` has {other} inputs but {len(last):,} targets. They must match.")
    if any(isinstance(values, np.ndarray) and values.dtype.kind not in "biufc" for values in arrays):
        raise InputError(f"`{name}` holds text or objects. Turn them into numbers, such as class indices.")
    return ArraySource(columns, name, has_own_loss)
