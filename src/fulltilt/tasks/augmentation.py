"""Random changes to whole batches that leave the labels true.

A sample's change depends only on the seed, the epoch and the sample, never on the batch that it falls into.
"""

import math
import re
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fulltilt.data.samples import Array, Samples
from fulltilt.tasks.task import Task, spread_sample

_MOST_ROWS_TO_JITTER = 5000  # beyond this the noise would be too slight to matter

_DIGIT_WORDS = {"zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"}
_SIDED_WORDS = {"left", "right", "clockwise", "east", "west", "digit", "letter", "text", "font", "mirrored"}


@dataclass(frozen=True)
class Displacement:
    """For images and spectrograms. Sizes are the most that is applied, in pixels."""

    shift_rows: int = 0
    shift_columns: int = 0
    mirror: bool = False
    blank_columns: int = 0
    draws: ClassVar[int] = 4  # the uniform numbers that each sample needs

    def describe(self) -> str:
        shifts = self.shift_rows or self.shift_columns
        changes = {"shifts": shifts, "mirroring": self.mirror, "blanked stretches": self.blank_columns}
        return ", ".join(name for name, used in changes.items() if used) or "none"

    def apply(self, batch: Tensor, draws: Tensor) -> Tensor:
        _, _, height, width = batch.shape
        if self.shift_rows:
            batch = batch.gather(2, _shifted(height, self.shift_rows, draws[:, 0])[:, None, :, None].expand_as(batch))
        columns = _shifted(width, self.shift_columns, draws[:, 1])
        if self.mirror:
            columns = torch.where(draws[:, 2:3] < 0.5, columns.flip(1), columns)
        batch = batch.gather(3, columns[:, None, None, :].expand_as(batch))
        if self.blank_columns:
            distance = (torch.arange(width, device=draws.device) - draws[:, 2:3] * width).abs()
            batch *= (distance >= draws[:, 3:4] * self.blank_columns / 2)[:, None, None, :]
        return batch


@dataclass(frozen=True)
class Jitter:
    """Noise keeps a network from wrapping itself around a table's single rows, and blanked cells teach it gaps."""

    features: int
    deviation: float
    blanked_share: float = 0.05

    @property
    def draws(self) -> int:
        return 2 * self.features

    def describe(self) -> str:
        return f"noise of {self.deviation:.2f} deviations, blanked cells"

    def apply(self, batch: Tensor, draws: Tensor) -> Tensor:
        noise, chance = draws.chunk(2, 1)
        return (batch + (noise - 0.5) * (self.deviation * math.sqrt(12))) * (chance >= self.blanked_share)


Augmentation = Displacement | Jitter


def choose_augmentation(task: Task, train: Samples) -> Augmentation | None:
    """Signals get none: no change is harmless for all of them."""
    if task.kind == "image":
        _, height, width = task.input_shape
        return Displacement(height // 10, width // 10, mirror=can_mirror(task, train))
    if task.kind == "audio":
        frames = task.input_shape[-1]
        return Displacement(shift_columns=frames // 8, blank_columns=frames // 8)
    if task.kind == "table" and len(train) <= _MOST_ROWS_TO_JITTER:
        return Jitter(task.input_shape[0], min(0.3, 5 / math.sqrt(len(train))))
    return None


def can_mirror(task: Task, train: Samples) -> bool:
    """Only for what looks like photos of things that face either way. In doubt, no."""
    if task.input_shape[0] != 3 or any(map(_names_a_sign, task.labels)):
        return False
    chosen = spread_sample(train, 6_000_000)
    grey = train.take(chosen).mean(1, dtype=np.float32)
    flat_share = np.mean(grey[:, :, 1:] == grey[:, :, :-1])  # high in print and drawings
    return bool(flat_share < 0.3) and _lopsidedness(grey, train.labels[chosen]) < 2.5


def _names_a_sign(label: str) -> bool:
    words = set(re.findall(r"[^\W\d_]+", label.casefold()))
    return all(len(word) == 1 for word in words) or words <= _DIGIT_WORDS or bool(words & _SIDED_WORDS)


def _lopsidedness(grey: Array, labels: Array) -> float:
    """How far the classes' average pictures are from their mirror images, where chance alone gives about 1."""
    differences = grey - grey[:, :, ::-1]
    groups = (differences[labels == label] for label in np.unique(labels))
    return float(np.mean([np.square(group.sum(0)).sum() / (np.square(group).sum() + 1e-12) for group in groups]))


def _shifted(length: int, most: int, draws: Tensor) -> Tensor:
    """The positions to read, repeating the edge."""
    shifts = (draws * (2 * most + 1)).long() - most
    return (torch.arange(length, device=draws.device) + shifts[:, None]).clamp(0, length - 1)
