"""Max and average pooling, over a sliding window or down to a given size."""

from collections.abc import Callable
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from fulltilt._native import Pool
from fulltilt.engine.graph.shapes import Shape
from fulltilt.engine.ops.geometry import Axis, slide


@dataclass(frozen=True, eq=False)
class WindowPool:
    kind: Pool
    size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    round_up: bool

    def axes(self, lengths: Shape) -> list[Axis]:
        settings = zip(lengths, self.size, self.stride, self.padding, self.dilation, strict=True)
        return [slide(*along, round_up=self.round_up) for along in settings]

    def reference(self, x: Tensor) -> Tensor:
        if self.kind == Pool.max:
            pick: Callable[..., Tensor] = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[len(self.size) - 1]
            return pick(x, self.size, self.stride, self.padding, self.dilation, self.round_up)
        average: Callable[..., Tensor] = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[len(self.size) - 1]
        return average(x, self.size, self.stride, self.padding, self.round_up, self.kind == Pool.average)


@dataclass(frozen=True, eq=False)
class AdaptivePool:
    kind: Pool
    size: Shape

    def axes(self, lengths: Shape) -> list[Axis] | None:
        """None if the windows differ in size."""
        pairs = list(zip(lengths, self.size, strict=True))
        if any(length % size for length, size in pairs):
            return None
        return [Axis(length, size, length // size, length // size) for length, size in pairs]

    def reference(self, x: Tensor) -> Tensor:
        pools: tuple[Callable[..., Tensor], ...] = (F.adaptive_avg_pool1d, F.adaptive_avg_pool2d, F.adaptive_avg_pool3d)
        if self.kind == Pool.max:
            pools = (F.adaptive_max_pool1d, F.adaptive_max_pool2d, F.adaptive_max_pool3d)
        return pools[len(self.size) - 1](x, self.size)


Pooling = WindowPool | AdaptivePool
