"""The networks that are timed, as data, so that every framework builds the same ones.

Reports are compared across releases, so a changed network needs a new name.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

CLASSES = 10
EPSILON = 1e-5
MOMENTUM = 0.1  # of batch norm's running statistics
RATE = 1e-4  # Adam's
CHECKED_STEPS = 7  # enough for a CUDA graph to have taken over

Array = NDArray[Any]


@dataclass(frozen=True)
class Stage:
    """A convolution padded by half its taps, batch norm, ReLU and a max pool."""

    channels: int
    taps: int
    stride: int = 1
    pool: int = 1


@dataclass(frozen=True)
class Workload:
    """Its stages are followed by a mean over the positions, a linear layer and cross-entropy."""

    batch_shape: tuple[int, ...]
    stages: tuple[Stage, ...]

    @property
    def dimensions(self) -> int:
        return len(self.batch_shape) - 2

    def batch(self) -> tuple[Array, Array]:
        random = np.random.default_rng(0)
        return random.standard_normal(self.batch_shape, np.float32), random.integers(CLASSES, size=self.batch_shape[0])

    def weights(self) -> list[Array]:
        """As PyTorch has them: each stage's filters, scale and shift, then the last layer's weight and bias."""
        random, sources, weights = np.random.default_rng(1), self.batch_shape[1], []

        def drawn(*shape: int) -> Array:
            return np.asarray(random.standard_normal(shape) / np.sqrt(np.prod(shape[1:])), np.float32)

        for stage in self.stages:
            filters = drawn(stage.channels, sources, *[stage.taps] * self.dimensions)
            weights += [filters, np.ones(stage.channels, np.float32), np.zeros(stage.channels, np.float32)]
            sources = stage.channels
        return [*weights, drawn(CLASSES, sources), np.zeros(CLASSES, np.float32)]


@dataclass(frozen=True)
class Evidence:
    """What shows that a trainer has done the same work as another."""

    first_gradient: Array  # all parameters', end to end
    losses: list[float]


WORKLOADS = {
    "image": Workload(
        (64, 3, 32, 32),
        (Stage(32, 3), Stage(32, 3, pool=2), Stage(64, 3), Stage(64, 3, pool=2), Stage(128, 3), Stage(128, 3)),
    ),
    "speech": Workload(
        (64, 1, 16000), (Stage(32, 81, 16, 4), Stage(32, 3, pool=4), Stage(64, 3, pool=4), Stage(64, 3, pool=4))
    ),
    "signal": Workload((32, 1, 128), (Stage(128, 7), Stage(256, 5), Stage(128, 3))),
}
