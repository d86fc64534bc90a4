"""How images are learned."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fulltilt.data.samples import Samples
from fulltilt.data.terms import Array
from fulltilt.kinds.image.networks import deep_mnist, image_cnn
from fulltilt.kinds.image.resnet import resnet18
from fulltilt.kinds.learning import Augmentation, Learning, spread_sample
from fulltilt.kinds.networks import FOR_ANY_KIND
from fulltilt.kinds.recipe import FixedWork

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


class ImageLearning(Learning):
    networks = {"image-cnn": image_cnn, "resnet18": resnet18, "deep-mnist": deep_mnist} | FOR_ANY_KIND
    work = FixedWork(3e-3, 1.4e8, 3, 60)

    def augmentation(self, train: Samples, labels: Sequence[str]) -> Augmentation:
        _, height, width = train.shape
        return Displacement(height // 10, width // 10, mirror=can_mirror(train, labels))


LEARNING = ImageLearning()


def can_mirror(train: Samples, labels: Sequence[str]) -> bool:
    """Only for what looks like photos of things that face either way. In doubt, no."""
    if train.shape[0] != 3 or any(map(_names_a_sign, labels)):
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
