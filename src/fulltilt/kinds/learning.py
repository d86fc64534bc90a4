"""How a kind of data is learned: its networks, its standardisation, its augmentation and its recipe."""

import math
import warnings
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import ClassVar, Protocol

import numpy as np
from torch import Tensor, nn

from fulltilt.data.formats.endings import Kind
from fulltilt.data.samples import Samples
from fulltilt.data.terms import Array
from fulltilt.kinds.networks import Network
from fulltilt.kinds.recipe import FixedWork, Recipe

_VALUES_FOR_STATISTICS = 4_000_000


class Augmentation(Protocol):
    """Random changes to whole batches that leave the labels true. A sample's change depends only on its own draws."""

    @property
    def draws(self) -> int:
        """How many uniform numbers each sample needs."""

    def describe(self) -> str: ...

    def apply(self, batch: Tensor, draws: Tensor) -> Tensor: ...


class Learning:
    # The first is the default. Stored runs name these and their layers, so a change of architecture needs a new name.
    networks: ClassVar[Mapping[str, Network]]
    work: ClassVar[FixedWork]

    def statistics(self, train: Samples) -> tuple[Array, Array]:
        """The mean and the deviation of each channel or feature."""
        some = train.take(spread_sample(train, _VALUES_FOR_STATISTICS)).astype(np.float64)
        all_but_channels = (0, *range(2, some.ndim))
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a column with nothing but gaps
            mean, std = (np.nan_to_num(measure(some, all_but_channels)) for measure in (np.nanmean, np.nanstd))
        self.adjust_statistics(some, mean, std, train.source)
        std[std <= 1e-7 * np.abs(mean)] = 1  # constant, to float32's precision
        return mean, std

    def adjust_statistics(self, some: Array, mean: Array, std: Array, source: str) -> None:
        """In place, from some of the samples."""

    def finish(self, standardised: Tensor) -> Tensor:
        """The last step before the model, in an exported file too."""
        return standardised

    def augmentation(self, train: Samples, labels: Sequence[str]) -> Augmentation | None:
        return None

    def recipe(self, model: nn.Module, train: Samples, *, balance: bool) -> Recipe:
        return self.work.for_data(train.shape, len(train))


def learning_for(kind: Kind) -> Learning:
    found: Learning = import_module(f"fulltilt.kinds.{kind}.learning").LEARNING
    return found


def spread_sample(samples: Samples, values: int) -> Array:
    """The indices of a fixed random choice of samples that hold about this many values."""
    count = max(2, values // math.prod(samples.shape))
    return np.sort(np.random.default_rng(0).permutation(len(samples))[:count])
