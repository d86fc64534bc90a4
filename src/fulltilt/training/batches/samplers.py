"""The order that a DataLoader's sampler gives."""

import operator
import zlib
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from fulltilt.training.batches.order import EpochListeners, Order, Request, Requests
from fulltilt.training.runtime import PrivateGenerators

ORDER_SETTING = "sample order"

_BATCHES_AT_ONCE = 256  # and not the whole epoch, since a sampler may never end


class Sampled(Order):
    """The batches of a loop over the loader that began with `torch.manual_seed(seed)`, and drew nothing else.

    A sampler may keep any state, so a resumed run draws the earlier epochs again.
    """

    depends_on_earlier_epochs = True
    wraps_at = 0  # the number of samples, for a source that takes no negative indices

    def __init__(self, loader: DataLoader[Any], name: str, seed: int, is_resumable: bool) -> None:
        """The loader's own generators move on as in any loop, unless a resumed run would need them as they are."""
        self._is_resumable = is_resumable
        self.name, self._seed, self._generator = name, seed, loader.generator
        self._is_persistent = loader.persistent_workers
        self._batch_sampler: Any = loader.batch_sampler
        self._samplers = [self._batch_sampler, getattr(self._batch_sampler, "sampler", None)]
        self.listeners = EpochListeners(self._samplers, is_resumable)
        self.batch_size = loader.batch_size or getattr(self._batch_sampler, "batch_size", None)
        self.steps_per_epoch = length_of(self._batch_sampler)

    def settings(self) -> dict[str, str]:
        kinds = " of ".join(type(sampler).__name__ for sampler in self._samplers if sampler is not None)
        keys = self.peek().keys
        first = zlib.crc32(repr(keys if isinstance(keys, list) else keys.tolist()).encode())
        return {"sampler": kinds, "batches": str(self.steps_per_epoch), ORDER_SETTING: f"checksum {first:08x}"}

    def requests(self, epoch: int) -> Requests:
        if epoch == 1:
            found = [self._generator, *(getattr(sampler, "generator", None) for sampler in self._samplers)]
            kept = [each for each in found if isinstance(each, torch.Generator) and self._is_resumable]
            self._generators = PrivateGenerators(self._seed, kept)
        with self._generators.in_use():
            self.listeners.announce(epoch)
            # A real loader, since it draws from the same generators as its sampler does.
            loader = DataLoader(_Keys(), batch_sampler=self._batch_sampler, collate_fn=_keys, generator=self._generator)
            is_running = self._is_persistent and epoch > 1  # such a loader seeds its processes only once
            batches, start = map(_keys, self._batch_sampler) if is_running else iter(loader), 0
        while True:
            with self._generators.in_use():
                drawn = list(islice(batches, _BATCHES_AT_ONCE))
            for keys in filter(len, drawn):
                yield Request(epoch, start, np.where(keys < 0, keys + self.wraps_at, keys) if self.wraps_at else keys)
                start += len(keys)
            if len(drawn) < _BATCHES_AT_ONCE:
                return


def length_of(value: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):
        return len(value)
    return None


class _Keys(Dataset[Any]):
    def __getitems__(self, keys: Any) -> Any:
        return keys


def _keys(keys: Any) -> Any:
    keys = list(keys)
    try:
        return np.fromiter(map(operator.index, keys), np.int64, len(keys))
    except TypeError:  # such as names, or (index, size) pairs
        return keys
