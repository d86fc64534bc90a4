"""What a model is for: how inputs are prepared and what its outputs mean. Stored with the run."""

import logging
import math
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, get_args

import numpy as np
import torch
from torch import Tensor

from fulltilt.data.reading import stored_encoding
from fulltilt.data.samples import Array, Encoding, Kind, Samples, format_shape
from fulltilt.errors import InputError
from fulltilt.tasks.objectives import OBJECTIVES
from fulltilt.tasks.objectives.base import Objective

logger = logging.getLogger(__name__)

_VALUES_FOR_STATISTICS = 4_000_000
_MOST_DEVIATIONS = 20  # of a table's value from its mean


@dataclass(frozen=True)
class Standardiser:
    mean: Tensor
    std: Tensor
    is_table: bool

    def __call__(self, inputs: Tensor) -> Tensor:
        standard = (inputs - self.mean) / self.std
        if not self.is_table:
            return standard
        filled = torch.where(standard.isnan(), 0.0, standard)  # a gap is the mean
        return filled.clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)

    def to(self, device: torch.device) -> Self:
        return replace(self, mean=self.mean.to(device), std=self.std.to(device))


@dataclass(frozen=True)
class Task:
    """Inputs of one shape, with each channel or feature standardised, and what is predicted from them."""

    encoding: Encoding
    mean: tuple[float, ...]
    std: tuple[float, ...]
    objective: Objective

    @property
    def labels(self) -> tuple[str, ...]:
        return self.objective.labels

    @property
    def kind(self) -> Kind:
        return self.encoding.kind

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.encoding.shape

    @classmethod
    def learn(cls, encoding: Encoding, train: Samples) -> Self:
        objective = OBJECTIVES[encoding.label_format.task].learn(train)
        some = train.take(spread_sample(train, _VALUES_FOR_STATISTICS)).astype(np.float64)
        all_but_channels = (0, *range(2, some.ndim))
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a column with nothing but gaps
            mean, std = (np.nan_to_num(measure(some, all_but_channels)) for measure in (np.nanmean, np.nanstd))
        if encoding.kind == "table":
            _discount_outliers(some, mean, std, train.source)
        std[std <= 1e-7 * np.abs(mean)] = 1  # constant, to float32's precision
        if encoding.kind == "table":  # a rare category would otherwise become a huge value
            std[np.isin(some, (0, 1)).all(0)] = 1
        return cls(encoding, tuple(mean.tolist()), tuple(std.tolist()), objective)

    def to_json(self) -> dict[str, Any]:
        preprocessing = self.encoding.to_json() | {"mean": self.mean, "std": self.std}
        return {
            "kind": self.kind,
            "preprocessing": preprocessing,
            "labels": self.labels,
            "objective": self.objective.to_json(),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Raises ValueError, TypeError or LookupError where `stored` is not what to_json gives."""
        if stored["kind"] not in get_args(Kind):
            raise InputError(f"This run is for {stored['kind']!r} data, unknown to this version. Upgrade fulltilt.")
        preprocessing = stored["preprocessing"]
        mean, std = (tuple(map(float, preprocessing[name])) for name in ("mean", "std"))
        encoding = stored_encoding(stored["kind"], preprocessing)
        labels = tuple(map(str, stored["labels"]))
        if not (encoding.shape[0] == len(mean) == len(std) and min(std) > 0):
            raise ValueError("the input shape, mean and std do not agree")
        objective = stored.get("objective", {"name": "classification"})  # as every run of format 1 is
        if objective["name"] != encoding.label_format.task:
            raise ValueError("the objective does not match the label format")
        return cls(encoding, mean, std, OBJECTIVES[objective["name"]].from_json(labels, objective))

    def check_inputs(self, samples: Samples) -> None:
        if (shape := samples.inputs.shape[1:]) != self.input_shape:
            raise InputError(
                f"The samples in {samples.source} are {format_shape(shape)}, but the training samples are "
                f"{format_shape(self.input_shape)}. Give samples of that size."
            )

    def prepare(self, inputs: Array) -> Tensor:
        """A batch as stored to a batch as the model takes it."""
        # Always the same strides, however the samples lie in memory: other strides could round differently.
        return self.standardise(torch.from_numpy(np.array(inputs, np.float32, order="C")))

    @cached_property
    def standardise(self) -> Standardiser:
        per_channel = (-1,) + (1,) * (len(self.input_shape) - 1)
        mean, std = (torch.tensor(values, dtype=torch.float32).view(per_channel) for values in (self.mean, self.std))
        return Standardiser(mean, std, is_table=self.kind == "table")


def _discount_outliers(rows: Array, mean: Array, std: Array, source: str) -> None:
    """Where a few values, such as -9999 for "unknown", would flatten all the others, measure without them."""
    for feature, column in enumerate(rows.T):
        values = np.sort(column[~np.isnan(column)])
        few = math.ceil(0.02 * len(values))
        if len(values) >= 20 and 0 < 10 * (usual := values[few:-few]).std() < std[feature]:
            extreme = max(values[0], values[-1], key=lambda value: abs(value - usual.mean()))
            logger.warning(f"{source}: feature {feature + 1} has extreme values such as {extreme:g}. They are capped.")
            mean[feature], std[feature] = usual.mean(), usual.std()


def spread_sample(samples: Samples, values: int) -> Array:
    """The indices of a fixed random choice of samples that hold about this many values."""
    count = max(2, values // math.prod(samples.inputs.shape[1:]))
    return np.sort(np.random.default_rng(0).permutation(len(samples))[:count])
