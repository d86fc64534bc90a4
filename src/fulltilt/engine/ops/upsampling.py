"""Nearest-neighbour upsampling by whole factors, alone or inside the op that reads it.

Each spatial dimension is split into the coarse pixel and the place within it. The upsampled tensor is then only a
broadcast of the coarse one, which a sum or a concatenation reads where it lies.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F

from fulltilt.engine.fallback import WRONG_SHAPES, require
from fulltilt.engine.graph.shapes import Shape, channels_last
from fulltilt.engine.graph.values import Node, Value
from fulltilt.engine.ops.base import Context, Op
from fulltilt.engine.ops.copies import Copy
from fulltilt.engine.ops.reductions import Sum
from fulltilt.engine.ops.views import reshape
from fulltilt.engine.plans import steps
from fulltilt.engine.plans.arrays import Array, empty


@dataclass(frozen=True, eq=False)
class Upsample(Copy):
    factors: Shape

    def output_shape(self, *inputs: Any) -> Shape:
        shape = inputs[0].shape
        require(len(shape) == len(self.factors) + 2, WRONG_SHAPES)
        return (*shape[:2], *map(operator.mul, shape[2:], self.factors))

    def forward(self, ctx: Context, *inputs: Any) -> Any:
        (x,) = inputs
        fine = empty(self.output_shape(x), channels_last(x.dim()))
        steps.copy(self.spread(x), steps.reshaped(fine, self.split(fine.shape)))
        return fine

    def gradients(self, node: Node, needed: Sequence[bool], *upstream: Any) -> Sequence[Any]:
        return [self.summed(*upstream)]

    def reference(self, *inputs: Any) -> Any:
        return F.interpolate(inputs[0], self.output_shape(*inputs)[2:])

    def split(self, fine: Shape) -> Shape:
        return sum(((size // factor, factor) for size, factor in zip(fine[2:], self.factors, strict=True)), fine[:2])

    def spread(self, coarse: Array) -> Array:
        coarse = steps.arranged(coarse, channels_last(coarse.dim()))
        pixels = steps.reshaped(coarse, sum(((size, 1) for size in coarse.shape[2:]), coarse.shape[:2]))
        return pixels.expand(self.split(self.output_shape(coarse)))

    def summed(self, fine: Value) -> Value:
        """Over each coarse pixel."""
        shape = self.split(fine.shape)
        return reshape(Sum(tuple(range(3, len(shape), 2)))(reshape(fine, shape)), (*shape[:2], *shape[2::2]))


@dataclass(frozen=True, eq=False)
class WithUpsampling(Op):
    """A linear op that treats all pixels alike, with one operand upsampled. The others have the same pixels as that."""

    op: Op
    upsample: Upsample
    coarse: int  # the operand's place

    def output_shape(self, *inputs: Any) -> Shape:
        coarse = inputs[self.coarse]
        fine = Value(self.upsample.output_shape(coarse), coarse.dtype, False)
        return self.op.output_shape(*inputs[: self.coarse], fine, *inputs[self.coarse + 1 :])

    def forward(self, ctx: Context, *inputs: Any) -> Any:
        upsample = self.upsample
        split = [
            upsample.spread(each) if place == self.coarse else steps.reshaped(each, upsample.split(each.shape))
            for place, each in enumerate(inputs)
        ]
        return steps.reshaped(self.op.forward(ctx, *split), self.output_shape(*inputs))

    def gradients(self, node: Node, needed: Sequence[bool], *upstream: Any) -> Sequence[Any]:
        found = list(self.op.gradients(node, needed, *upstream))
        if needed[self.coarse]:
            found[self.coarse] = self.upsample.summed(found[self.coarse])
        return found

    def reference(self, *inputs: Any) -> Any:
        operands = list(inputs)
        operands[self.coarse] = self.upsample.reference(operands[self.coarse])
        return self.op.reference(*operands)
