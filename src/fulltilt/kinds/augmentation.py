"""Random changes to whole batches. A sample's change depends only on its own draws, which are uniform numbers."""

import math
from typing import ClassVar

import torch
from msgspec import Struct
from torch import Tensor

_UNCHANGED_SHARE = 0.25


class Displacement(Struct, frozen=True, tag="displacement"):
    """For images and spectrograms. Sizes are the most that is applied, in pixels. Some samples stay as they are."""

    shift_rows: int = 0
    shift_columns: int = 0
    blank_columns: int = 0
    draws: ClassVar[int] = 5

    def describe(self) -> str:
        changes = {"small shifts": self.shift_rows or self.shift_columns, "blanked stretches": self.blank_columns}
        return " and ".join(name for name, used in changes.items() if used)

    def apply(self, batch: Tensor, draws: Tensor) -> Tensor:
        (_, channels, height, width), is_changed = batch.shape, draws[:, 4:] >= _UNCHANGED_SHARE
        rows = _shifted(height, self.shift_rows, draws[:, :1], is_changed)
        columns = _shifted(width, self.shift_columns, draws[:, 1:2], is_changed)
        pixels = (rows[:, :, None] * width + columns[:, None]).flatten(1)
        batch = batch.flatten(2).gather(2, pixels[:, None].expand(-1, channels, -1)).view(batch.shape)
        if self.blank_columns:
            distance = (torch.arange(width, device=draws.device) - draws[:, 2:3] * width).abs()
            batch *= (distance >= draws[:, 3:4] * is_changed * self.blank_columns / 2)[:, None, None, :]
        return batch


class Jitter(Struct, frozen=True, tag="jitter"):
    """Noise keeps a network from wrapping itself around a table's single rows. It spares indices and tokens."""

    width: int
    deviation: float
    spared: tuple[int, ...] = ()

    @property
    def draws(self) -> int:
        return self.width

    def describe(self) -> str:
        return "a little noise"

    def apply(self, batch: Tensor, draws: Tensor) -> Tensor:
        noise = (draws - 0.5) * (self.deviation * math.sqrt(12))
        noise.index_fill_(1, torch.tensor(self.spared, dtype=torch.long).to(noise.device, non_blocking=True), 0)
        return batch + noise


Augmentation = Displacement | Jitter


def _shifted(length: int, most: int, draws: Tensor, is_changed: Tensor) -> Tensor:
    """The positions to read, repeating the edge."""
    shifts = ((draws * (2 * most + 1)).long() - most) * is_changed
    return (torch.arange(length, device=draws.device) + shifts).clamp(0, length - 1)
