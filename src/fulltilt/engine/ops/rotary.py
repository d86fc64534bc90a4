"""Rotary position embedding: x * cos + cat(-second half of x, first half of x) * sin, without the concatenation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fulltilt.engine.fallback import WRONG_SHAPES, require
from fulltilt.engine.graph.shapes import Shape, broadcast_shape
from fulltilt.engine.graph.terms import load
from fulltilt.engine.graph.values import Node
from fulltilt.engine.ops.base import Context, Op
from fulltilt.engine.ops.copies import own_order
from fulltilt.engine.plans import steps
from fulltilt.engine.plans.arrays import Array, empty


@dataclass(frozen=True, eq=False)
class Rotate(Op):
    """Called with the input, and with the cosines and the sines, which need no gradient."""

    transposed: bool = False  # as for the gradient

    def output_shape(self, *inputs: Any) -> Shape:
        x, *tables = inputs
        require(x.shape[-1] % 2 == 0 and not any(table.requires_grad for table in tables), WRONG_SHAPES)
        shape = broadcast_shape(*(each.shape for each in inputs))
        require(shape == x.shape, WRONG_SHAPES)
        return shape

    def forward(self, ctx: Context, *inputs: Any) -> Any:
        output = empty(inputs[0].shape, own_order(inputs[0]))
        *outer, _ = shape = output.shape
        x, cos, sin = (list(map(load, _halves(each.expand(shape)))) for each in inputs)
        if self.transposed:
            results = x[0] * cos[0] + x[1] * sin[1], x[1] * cos[1] - x[0] * sin[0]
        else:
            results = x[0] * cos[0] - x[1] * sin[0], x[1] * cos[1] + x[0] * sin[1]
        # Half a head is short, so the longest dimension goes next to it and fills the kernel's blocks.
        order = (*sorted(range(len(outer)), key=outer.__getitem__), len(outer))
        for result, half in zip(results, _halves(output), strict=True):
            steps.store(result, half, order)
        return output

    def gradients(self, node: Node, needed: Sequence[bool], *upstream: Any) -> Sequence[Any]:
        return [Rotate(not self.transposed)(*upstream, *node.inputs[1:]), None, None]

    def reference(self, *inputs: Any) -> Any:
        x, cos, sin = inputs
        if self.transposed:
            first, second = (x * sin).chunk(2, -1)
            return x * cos + torch.cat((second, -first), -1)
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat((-second, first), -1) * sin

    def describe(self, *inputs: Any) -> str:
        return "rotary embedding"


def _halves(x: Array) -> list[Array]:
    width = x.shape[-1] // 2
    return [x.narrow(-1, start, width) for start in (0, width)]
