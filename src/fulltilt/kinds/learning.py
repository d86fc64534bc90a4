"""How a kind of data is learned: its networks, its standardisation and its recipe."""

import math
import warnings
from collections.abc import Mapping
from importlib import import_module
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from fulltilt.data.formats.endings import Kind
from fulltilt.data.samples import Samples
from fulltilt.data.terms import Array
from fulltilt.kinds.encoding import Encoding
from fulltilt.kinds.networks import Network
from fulltilt.kinds.recipe import Recipe

_VALUES_FOR_STATISTICS = 4_000_000
_FAINT = 0.02  # in deviations


class Learning:
    # The first is the usual one. Stored runs name these and their layers, so a changed network needs a new name.
    networks: ClassVar[Mapping[str, Network]]
    slack: ClassVar[float] = 0.002  # how far a familiar input may stray where no sample did, of the usual variance

    def usual_network(self, train: Samples, *, takes_steps: bool) -> str:
        """`takes_steps` says that the user has asked for something that only a trained network has."""
        return next(iter(self.networks))

    def settings(self, network: str, encoding: Encoding, train: Samples) -> dict[str, Any]:
        """The keywords of the network, where the data has a say in them. They are stored with the run."""
        return {}

    def statistics(self, encoding: Encoding, train: Samples) -> tuple[Array, Array]:
        """The mean and the deviation of each channel or feature."""
        some = train.take(spread_sample(train, _VALUES_FOR_STATISTICS)).astype(np.float64)
        all_but_channels = (0, *range(2, some.ndim))
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a column with nothing but gaps
            mean, std = (np.nan_to_num(measure(some, all_but_channels)) for measure in (np.nanmean, np.nanstd))
        self.adjust_statistics(encoding, some, mean, std, train.source)
        std[std <= 1e-7 * np.abs(mean)] = 1  # constant, to float32's precision
        return mean, std

    def adjust_statistics(self, encoding: Any, some: Array, mean: Array, std: Array, source: str) -> None:
        """In place, from some of the samples."""

    def finish(self, encoding: Any, standardised: Tensor) -> Tensor:
        """The last step before the model, in an exported file too."""
        return standardised

    def summarise(self, encoding: Any, batch: Tensor) -> Tensor:
        """A few numbers for each sample: its levels, and how much it changes along each axis. Runs store their mean."""
        planes = batch if batch.dim() == 4 else batch[:, :, None]
        changes = [planes.std((2, 3), correction=0)]
        for axis in (2, 3):
            lags = (lag for lag in (1, 4, 16) if lag < planes.shape[axis])
            steps = [(planes - planes.roll(lag, axis)).abs().flatten(2) for lag in lags]
            changes += [each.mean(2) for each in steps] + [each.median(2).values for each in steps[:1]]
            if min(planes.shape[2:]) > 1:
                profile = planes.mean(5 - axis)
                changes += [profile.std(2), profile.diff().abs().mean(2)]
        return torch.cat([planes.mean((2, 3)), (torch.stack(changes, 1).mean(2) + _FAINT).log()], 1)

    def recipe(self, model: nn.Module, encoding: Any, train: Samples, *, balance: bool) -> Recipe:
        raise NotImplementedError


def learning_for(kind: Kind) -> Learning:
    found: Learning = import_module(f"fulltilt.kinds.{kind}.learning").LEARNING
    return found


def spread_sample(samples: Samples, values: int) -> Array:
    """The indices of a fixed random choice of samples that hold about this many values."""
    count = max(2, values // math.prod(samples.shape))
    return np.sort(np.random.default_rng(0).permutation(len(samples))[:count])
