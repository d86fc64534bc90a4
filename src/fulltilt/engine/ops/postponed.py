"""Calls that have no kernel of their own. They are deferred in case they are part of a pattern, or never read."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fulltilt.engine.fallback import TOO_SMALL, require
from fulltilt.engine.ops.base import Op
from fulltilt.engine.ops.layout import Shape
from fulltilt.engine.sharding import shard

FEWEST_VALUES = 8192  # at most those of a dropout on the kernels


@dataclass(frozen=True, eq=False)
class Postponed(Op):
    """`func` runs it. `shape_of` gives its result's shape from those of its inputs, or raises FallbackError."""

    func: Callable[..., Tensor]
    shape_of: Callable[..., Shape]
    reason: str

    def __call__(self, x: Tensor, /, *others: Any) -> Tensor:
        return self.func(x, *others)

    reference = __call__

    def output_shape(self, x: Tensor, /, *others: Any) -> Shape:
        require(x.dim() and all(0 not in each.shape for each in (x, *others)), TOO_SMALL)
        return self.shape_of(x.shape, *(each.shape for each in others))

    def pays(self, x: Tensor, /, *others: Any, beside_kernels: bool) -> bool:
        """It goes by the whole batch, so that every shard of it fuses a dropout of the scores in the same way."""
        shape = self.output_shape(x, *others)
        return beside_kernels or math.prod(shard.whole_shape(shape)) >= FEWEST_VALUES

    def describe(self, x: Tensor, /, *others: Any) -> str:
        return ""

    def fallback_reason(self, x: Tensor, /, *others: Any) -> str:
        return self.reason
