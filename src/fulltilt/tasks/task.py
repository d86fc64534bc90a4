"""What a model is for: how inputs are prepared and what its outputs mean. Stored with the run."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fulltilt.data.samples import Array, Kind, Samples
from fulltilt.errors import InputError

MAX_CLASSES = 10_000
UNKNOWN_CLASS = -1

_VALUES_FOR_STATISTICS = 4_000_000


@dataclass(frozen=True)
class Task:
    """Classifying inputs of one shape, each channel standardised by the training data's mean and deviation."""

    kind: Kind
    input_shape: tuple[int, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    labels: tuple[str, ...]  # in the order of the model's outputs

    @classmethod
    def learn(cls, kind: Kind, train: Samples) -> Self:
        labels = np.unique(train.labels)
        if not 2 <= len(labels) <= MAX_CLASSES:
            raise InputError(
                f"A classifier needs 2 to {MAX_CLASSES:,} classes, but the labels of {train.source} have "
                f"{len(labels):,}. Check that the label file is the right one."
            )
        some = train.inputs[:: math.ceil(train.inputs.size / _VALUES_FOR_STATISTICS)]
        all_but_channels = (0, *range(2, some.ndim))
        mean, std = some.mean(all_but_channels, np.float64), some.std(all_but_channels, np.float64)
        std[std == 0] = 1  # a blank channel
        return cls(kind, some.shape[1:], tuple(mean.tolist()), tuple(std.tolist()), tuple(map(str, labels)))

    def to_json(self) -> dict[str, Any]:
        preprocessing = {"input_shape": self.input_shape, "mean": self.mean, "std": self.std}
        return {"kind": self.kind, "preprocessing": preprocessing, "labels": self.labels}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Raises ValueError, TypeError or LookupError where `stored` is not what to_json gives."""
        if stored["kind"] != "image":
            raise InputError(f"This run is for {stored['kind']!r} data, unknown to this version. Upgrade fulltilt.")
        preprocessing = stored["preprocessing"]
        shape = tuple(map(int, preprocessing["input_shape"]))
        mean, std = (tuple(map(float, preprocessing[name])) for name in ("mean", "std"))
        labels = tuple(map(str, stored["labels"]))
        if not (len(shape) == 3 and min(shape) > 0 and shape[0] == len(mean) == len(std) and min(std) > 0):
            raise ValueError("the input shape, mean and std do not agree")
        if not 2 <= len(labels) <= MAX_CLASSES:
            raise ValueError(f"{len(labels)} labels")
        return cls(stored["kind"], shape, mean, std, labels)

    def check_inputs(self, inputs: Array, source: object) -> None:
        if inputs.shape[1:] != self.input_shape:
            raise InputError(
                f"The images in {source} are {format_shape(inputs.shape[1:])} (channels x height x width), but the "
                f"training images are {format_shape(self.input_shape)}. Give images of that size."
            )

    def prepare(self, inputs: Tensor) -> Tensor:
        """A batch as stored to a batch as the model takes it."""
        mean, std = self._statistics
        # Always the same strides, however the samples lie in memory: other strides would cost another capture.
        return torch.empty(inputs.shape, dtype=torch.float32).copy_(inputs).sub_(mean).div_(std)

    @cached_property
    def _statistics(self) -> tuple[Tensor, ...]:
        return torch.tensor([self.mean, self.std], dtype=torch.float32).view(2, -1, 1, 1).unbind()

    def classes_of(self, samples: Samples) -> Array:
        """Each label's place among the model's outputs, matched by name; UNKNOWN_CLASS where it has none."""
        place = {label: index for index, label in enumerate(self.labels)}
        distinct, which = np.unique(samples.labels, return_inverse=True)
        return np.array([place.get(str(label), UNKNOWN_CLASS) for label in distinct], dtype=np.int64)[which]


def format_shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))
