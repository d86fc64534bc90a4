"""Which rows of a batch this process is working on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Doubles = NDArray[np.float64]
Total = Callable[[Doubles], Doubles]  # from a vector to its sum over the workers


@dataclass(frozen=True)
class Share:
    """`rows` samples from `start` on, in a batch of `batch_size`. With `total`, batch norm takes in other workers'."""

    start: int
    rows: int
    batch_size: int
    total: Total | None = None

    def axis_in(self, shape: Sequence[int]) -> int | None:
        """The dimension that holds the samples, as far as sizes can tell. The first may hold several rows of each."""
        if self.rows in shape:
            return shape.index(self.rows)
        return 0 if shape and shape[0] and shape[0] % self.rows == 0 else None

    def total_of_bytes(self, doubles: bytes) -> bytes:
        assert self.total is not None
        return self.total(np.frombuffer(doubles)).tobytes()


# Not kept per thread, since a GPU's backward pass runs on a thread of its own.
current: Share | None = None


@contextmanager
def working_on(share: Share | None) -> Iterator[None]:
    global current
    before, current = current, share
    try:
        yield
    finally:
        current = before


def with_peers() -> Share | None:
    """The current share, if other workers hold the rest of its batch."""
    return current if current is not None and current.total is not None else None
