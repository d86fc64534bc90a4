"""Data that can only be read from its start: an IterableDataset, or a DataLoader that makes batches in its own way."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import count, islice
from typing import Any

from torch.utils.data import DataLoader

from fulltilt.engine.nested import cloned
from fulltilt.errors import InputError
from fulltilt.training.batches.batch import Batch, split
from fulltilt.training.batches.collating import Collated, Collator, IndivisibleError, Rows
from fulltilt.training.batches.order import EpochListeners, Order, Request, Requests, count_batches
from fulltilt.training.batches.processes import LoaderSettings, iterating
from fulltilt.training.batches.samplers import length_of
from fulltilt.training.batches.sources import Source
from fulltilt.training.runtime import derived_seed, reseed


class Stream(Source, Order):
    """An epoch is one pass. Every worker reads all of it, from the same seeds, and keeps its rows of each batch."""

    has_fixed_shapes = False

    def __init__(
        self, data: Any, name: str, seed: int, has_own_loss: bool, batch_size: int, is_resumable: bool
    ) -> None:
        self._data, self.name, self._seed, self._has_own_loss = data, name, seed, has_own_loss
        parts = [getattr(data, part, None) for part in ("dataset", "sampler")]
        self.samples, self.listeners = None, EpochListeners([*parts, data], is_resumable)
        if isinstance(data, DataLoader):
            self.batch_size, self.steps_per_epoch = data.batch_size, length_of(data)
        else:
            self.batch_size, self.samples = batch_size, length_of(data)
            self.steps_per_epoch = self.samples and count_batches(self.samples, batch_size)

    def requests(self, epoch: int) -> Requests:
        self.listeners.announce(epoch)
        start = 0
        with closing(self._read()) as batches:
            for number in count():
                reseed(derived_seed(self._seed, self.name, epoch, number))  # the model draws between two batches
                if (collated := next(batches, None)) is None:
                    return
                yield Request(epoch, start, range(collated.size), collated)
                start += collated.size

    def load(self, request: Request, parts: Sequence[Rows]) -> list[Batch]:
        assert request.collated is not None
        try:
            return [self._batch(request.collated.rows(rows), len(rows)) for rows in parts]
        except IndivisibleError:
            raise InputError(
                f"The batches of `{self.name}` have no row for each sample, so they cannot be divided among workers or "
                "into micro-batches. Pad the samples to one shape, or use a Dataset with a length, or one worker."
            ) from None

    def preview(self, request: Request, parts: Sequence[Rows]) -> list[Batch]:
        assert request.collated is not None
        try:
            batches = self.load(request, parts)
        except InputError:
            batches = [self._batch(request.collated.values, len(request))] * len(parts)
        return list(map(cloned, batches))  # the model may change them in place, and the first step needs them too

    def _batch(self, values: Any, size: int) -> Batch:
        return Batch(*split(values, self.name, self._has_own_loss), size)

    def _read(self) -> Generator[Collated, None, None]:
        data = self._data
        if not isinstance(data, DataLoader):
            yield from map(Collator(None, self.name), _in_batches(data, self.batch_size or 1))
        elif makes_own_batches(data):
            with iterating(data) as batches:
                yield from map(Collated.ready_made, batches)
        else:
            batching = {"batch_size": data.batch_size, "drop_last": data.drop_last}
            twin = LoaderSettings.of(data).loader(data.dataset, Collator(data.collate_fn, self.name), **batching)
            with iterating(twin) as batches:
                yield from batches


def makes_own_batches(loader: DataLoader[Any]) -> bool:
    return loader.batch_sampler is None or type(loader).__iter__ is not DataLoader.__iter__


def _in_batches(stream: Iterable[Any], size: int) -> Iterator[list[Any]]:
    """As `count_batches` counts them."""
    samples = iter(stream)
    waiting = list(islice(samples, size + 2))
    while len(waiting) == size + 2 or (size == 1 and waiting):
        yield waiting[:size]
        waiting = [*waiting[size:], *islice(samples, size)]
    if waiting:
        yield waiting
