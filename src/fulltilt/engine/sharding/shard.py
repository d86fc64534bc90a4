"""Which rows of a batch this process is working on."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Doubles = NDArray[np.float64]


class Peers(Protocol):
    """The workers that hold the rest of a batch."""

    @property
    def is_idle(self) -> bool:
        """Whether this worker's samples count for nothing. It then adds nothing to a sum."""

    def all_reduce(self, values: Doubles) -> Doubles:
        """The sum of every worker's vector."""

    def all_reduce_tensor(self, values: Tensor) -> Tensor:
        """The same for a dense tensor on any device, which it may overwrite."""

    def all_gather_rows(self, row: Tensor) -> Tensor:
        """A matrix on the GPU, with the vector of each worker."""


@dataclass(frozen=True)
class Shard:
    """`rows` samples from `start` on, in a batch of `batch_size`."""

    start: int
    rows: int
    batch_size: int
    peers: Peers | None = None

    def axis_in(self, shape: Sequence[int]) -> int | None:
        """The dimension that holds the samples, as far as sizes can tell. The first may hold several rows of each."""
        if self.rows in shape:
            return shape.index(self.rows)
        return 0 if shape and shape[0] and shape[0] % self.rows == 0 else None

    def in_whole_batch(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], int]:
        """The shape that the whole batch would give a tensor, and the place in it of this one's first value."""
        if (axis := self.axis_in(shape)) is None:
            return shape, 0
        per_sample = shape[axis] // self.rows
        whole = (*shape[:axis], per_sample * self.batch_size, *shape[axis + 1 :])
        return whole, per_sample * self.start * math.prod(shape[axis + 1 :])

    def all_reduce_bytes(self, doubles: bytes) -> bytes:
        assert self.peers is not None
        return self.peers.all_reduce(np.frombuffer(doubles)).tobytes()


# Not kept per thread, since a GPU's backward pass runs on a thread of its own.
current: Shard | None = None


@contextmanager
def working_on(shard: Shard | None) -> Iterator[None]:
    global current
    before, current = current, shard
    try:
        yield
    finally:
        current = before


def whole_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape if current is None else current.in_whole_batch(shape)[0]


def current_rows() -> Shard | None:
    """Without its peers, so that it is equal from step to step."""
    return current and Shard(current.start, current.rows, current.batch_size)


def with_peers() -> Shard | None:
    """The current shard, if other workers hold the rest of its batch."""
    return current if current is not None and current.peers is not None else None
