"""Which samples make up each batch of an epoch."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fulltilt.errors import InputError
from fulltilt.training.batches.collating import Collated

Indices = NDArray[np.int64]


@dataclass(slots=True)
class Request:
    """One batch, before it is loaded."""

    epoch: int
    start: int  # how many samples came before it in the epoch
    keys: Any  # indices, or whatever else a sampler gives
    collated: Collated | None = None  # a stream's batch, which can only be had by loading it

    def __len__(self) -> int:
        return len(self.keys)


Requests = Generator[Request, None, None]


class Position:
    """A place in an epoch. The loop and a loader that runs ahead of it can each walk on from there."""

    def __init__(self, request: Request, rest: Iterator[Request], number: int = 0) -> None:
        self.request, self._rest, self.number = request, rest, number
        self._following: Position | None = None

    @property
    def following(self) -> "Position | None":
        if self._following is None and (request := next(self._rest, None)) is not None:
            self._following = Position(request, self._rest, self.number + 1)
        return self._following


def walk(position: Position | None) -> Iterator[Position]:
    while position is not None:
        yield position
        position = position.following


class EpochListeners:
    """Whatever has `set_epoch`. Each counts on from its own `epoch`, which the user's loop may have set."""

    def __init__(self, candidates: Iterable[Any] = (), is_resumable: bool = False) -> None:
        found = [(each, getattr(each, "epoch", 0)) for each in candidates if hasattr(each, "set_epoch")]
        self._firsts = [(each, max(0, int(first)) if isinstance(first, Integral) else 0) for each, first in found]
        self._is_resumable, self._passed = is_resumable, 0

    def announce(self, epoch: int) -> None:
        self._passed = epoch - 1
        for listener, first in self._firsts:
            listener.set_epoch(first + self._passed)

    def restore(self) -> None:
        """One that counts by itself moves on as in any loop, unless a resumed run would need it as it was."""
        for listener, first in self._firsts:
            now = getattr(listener, "epoch", first)
            if now != first and (self._is_resumable or now == first + self._passed):
                listener.set_epoch(first)


class Order(ABC):
    """Epochs count from 1. The sizes are None where they cannot be known ahead."""

    batch_size: int | None
    steps_per_epoch: int | None
    depends_on_earlier_epochs: ClassVar[bool] = False
    merges_last_sample = False
    name = "train"
    listeners = EpochListeners()

    _peeked: Position | None = None
    _open: Requests | None = None
    _epoch = 0  # the latest that was started

    @abstractmethod
    def requests(self, epoch: int) -> Requests: ...

    def settings(self) -> dict[str, str]:
        """What a resumed run must match."""
        return {}

    def peek(self) -> Request:
        """The first batch of all. `start` goes on from it, so a stream loses nothing."""
        self._peeked = self._peeked or self._first_of(1)
        return self._peeked.request

    def start(self, epoch: int) -> Position:
        for skipped in range(self._epoch + 1, epoch) if self.depends_on_earlier_epochs else ():
            deque(walk(self._first_of(skipped)), maxlen=0)
        self._epoch = epoch
        return self._first_of(epoch)

    def close(self) -> None:
        if self._open is not None:
            self._open.close()
        self._open = self._peeked = None

    def _first_of(self, epoch: int) -> Position:
        peeked, self._peeked = self._peeked, None
        if peeked is not None and epoch == 1:
            return peeked
        is_first_time = self._open is None
        self.close()
        self._open = self.requests(epoch)
        if (request := next(self._open, None)) is None:
            again = " left for another pass. Its __iter__ must start afresh each time"
            fix = ". A DataLoader with drop_last needs at least one full batch" if is_first_time else again
            raise InputError(f"`{self.name}` has no samples{fix}.")
        return Position(request, self._open)


def count_batches(samples: int, batch_size: int) -> int:
    """A single left-over sample joins the batch before it, since batch norm cannot train on one."""
    full, left_over = divmod(samples, batch_size)
    return max(1, full + (left_over > 1))


class Shuffled(Order):
    """Every sample once in each epoch, in an order that follows from the seed and the epoch alone."""

    batch_size: int
    steps_per_epoch: int

    def __init__(self, samples: int, batch_size: int, seed: int) -> None:
        self._samples, self._seed = samples, seed
        self.batch_size = min(batch_size, samples)
        self.steps_per_epoch = count_batches(samples, self.batch_size)
        self.merges_last_sample = self.steps_per_epoch * self.batch_size < samples

    def requests(self, epoch: int) -> Requests:
        order = np.random.default_rng([self._seed, epoch]).permutation(self._samples)
        last = (self.steps_per_epoch - 1) * self.batch_size
        for start in range(0, last, self.batch_size):
            yield Request(epoch, start, order[start : start + self.batch_size])
        yield Request(epoch, last, order[last:])


class Sequential(Order):
    def __init__(self, samples: int, batch_size: int) -> None:
        self._samples, self._starts = samples, range(0, samples, batch_size)
        self.batch_size, self.steps_per_epoch = batch_size, len(self._starts)

    def requests(self, epoch: int) -> Requests:
        for start in self._starts:
            yield Request(epoch, start, np.arange(start, min(start + self._starts.step, self._samples)))
