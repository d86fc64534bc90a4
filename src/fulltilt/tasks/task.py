"""What a model is for: how inputs are prepared and what its outputs mean. Stored with the run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self, get_args

import msgspec
import numpy as np
import torch
from torch import Tensor

from fulltilt.data.formats.endings import Kind
from fulltilt.data.samples import Samples
from fulltilt.data.terms import Array
from fulltilt.errors import InputError
from fulltilt.kinds.encoding import Encoding, stored_encoding
from fulltilt.kinds.learning import Learning, learning_for
from fulltilt.targets import OBJECTIVES
from fulltilt.targets.base import Objective


@dataclass(frozen=True)
class Standardiser:
    mean: Tensor
    std: Tensor
    finish: Callable[[Tensor], Tensor]

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.finish((inputs - self.mean) / self.std)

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
        return self.encoding.input_shape

    @property
    def learning(self) -> Learning:
        return learning_for(self.kind)

    @classmethod
    def learn(cls, encoding: Encoding, train: Samples) -> Self:
        objective = OBJECTIVES[encoding.origin.label_format.task].learn(train)
        mean, std = learning_for(encoding.kind).statistics(encoding, train)
        return cls(encoding, tuple(mean.tolist()), tuple(std.tolist()), objective)

    def stored(self) -> dict[str, Any]:
        preprocessing = self.encoding.stored() | {"mean": self.mean, "std": self.std}
        objective = {"name": self.objective.name} | msgspec.to_builtins(self.objective)
        return {
            "kind": self.kind,
            "preprocessing": preprocessing,
            "labels": objective.pop("labels"),
            "objective": objective,
        }

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        """Raises ValueError, TypeError or LookupError on what `stored` cannot have given."""
        if stored["kind"] not in get_args(Kind):
            raise InputError(f"This run is for {stored['kind']!r} data, unknown to this version. Upgrade fulltilt.")
        preprocessing, objective = dict(stored["preprocessing"]), dict(stored["objective"])
        mean, std = (msgspec.convert(preprocessing[name], tuple[float, ...]) for name in ("mean", "std"))
        encoding = stored_encoding(stored["kind"], preprocessing)
        if not (encoding.input_shape[0] == len(mean) == len(std) and min(std) > 0):
            raise ValueError("the input shape, mean and std do not agree")
        if objective["name"] != encoding.origin.label_format.task:
            raise ValueError("the objective does not match the label format")
        return cls(
            encoding,
            mean,
            std,
            msgspec.convert(objective | {"labels": stored["labels"]}, OBJECTIVES[objective["name"]]),
        )

    def prepare(self, inputs: Array) -> Tensor:
        """A batch as stored to a batch as the model takes it."""
        # Always the same strides, however the samples lie in memory: other strides could round differently.
        return self.standardise(torch.from_numpy(np.array(inputs, np.float32, order="C")))

    @cached_property
    def standardise(self) -> Standardiser:
        per_channel = (-1,) + (1,) * (len(self.input_shape) - 1)
        mean, std = (torch.tensor(values, dtype=torch.float32).view(per_channel) for values in (self.mean, self.std))
        return Standardiser(mean, std, partial(self.learning.finish, self.encoding))
