"""Sums, extremes and softmax. Each keeps the dimensions that it reduces."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fulltilt._native import Kernel
from fulltilt.engine.graph import terms
from fulltilt.engine.graph.shapes import Shape, replaced
from fulltilt.engine.graph.values import Node, Value
from fulltilt.engine.ops import formulas
from fulltilt.engine.ops.base import Context, Op, Primitive, along
from fulltilt.engine.ops.indexing import ScatterAdd
from fulltilt.engine.ops.views import expand, reshape
from fulltilt.engine.plans import steps
from fulltilt.engine.plans.arrays import empty
from fulltilt.engine.plans.steps import Written


@dataclass(frozen=True, eq=False)
class Sum(Primitive):
    dims: tuple[int, ...]  # rising, and none negative
    is_mean: bool = False

    def output_shape(self, *inputs: Any) -> Shape:
        return tuple(1 if dim in self.dims else size for dim, size in enumerate(inputs[0].shape))

    def forward(self, ctx: Context, *inputs: Any) -> Any:
        sums, count = steps.total(inputs[0], self.dims), self._count(*inputs)
        return steps.compute(lambda total: total / count, sums) if self.is_mean else sums

    def gradients(self, node: Node, needed: Sequence[bool], *upstream: Any) -> Sequence[Any]:
        share = formulas.over(self._count(*node.inputs))(*upstream) if self.is_mean else upstream[0]
        return [expand(share, node.inputs[0].shape)]

    def reference(self, *inputs: Any) -> Any:
        x = inputs[0] if inputs[0].is_floating_point() else inputs[0].float()
        return (torch.mean if self.is_mean else torch.sum)(x, self.dims, keepdim=True)

    def _count(self, x: Any) -> int:
        return math.prod(x.shape[dim] for dim in self.dims)


def sum_to(x: Value, shape: Shape) -> Value:
    """Undoes a broadcast."""
    padded = (1,) * (x.dim() - len(shape)) + shape
    dims = tuple(dim for dim, size in enumerate(x.shape) if size != padded[dim])
    return reshape(Sum(dims)(x) if dims else x, shape)


@dataclass(frozen=True, eq=False)
class Extreme(Op):
    """Gives the values, and their places."""

    dim: int
    largest: bool

    def outputs(self, *inputs: Any) -> list[tuple[Shape, torch.dtype]]:
        return [(replaced(inputs[0].shape, self.dim, 1), dtype) for dtype in (torch.float32, torch.int64)]

    def forward(self, ctx: Context, *inputs: Any) -> Any:
        (x,) = inputs
        results = [empty(shape, dtype=dtype) for shape, dtype in self.outputs(x)]
        steps.call(Kernel.extreme, along(x.shape, self.dim), self.largest, steps.arranged(x), *map(Written, results))
        return tuple(results)

    def gradients(self, node: Node, needed: Sequence[bool], *upstream: Any) -> Sequence[Any]:
        return [ScatterAdd(self.dim, node.inputs[0].shape[self.dim])(None, node.outputs[1], upstream[0])]

    def reference(self, *inputs: Any) -> Any:
        return tuple((torch.max if self.largest else torch.min)(inputs[0], self.dim, keepdim=True))

    def describe(self, *inputs: Any) -> str:
        return "reduction"


@dataclass(frozen=True, eq=False)
class Softmax(Primitive):
    """Along the last dimension."""

    takes_log: bool

    def forward(self, ctx: Context, *inputs: Any) -> Any:
        (x,) = inputs
        result, rows = empty(x.shape), math.prod(x.shape[:-1])
        steps.call(Kernel.softmax, rows, x.shape[-1], self.takes_log, steps.arranged(x), Written(result))
        return result

    def gradients(self, node: Node, needed: Sequence[bool], *upstream: Any) -> Sequence[Any]:
        y, (g,), row_sum = node.output, upstream, Sum((node.output.dim() - 1,))
        if self.takes_log:
            return [formulas.each(lambda y, g, total: g - terms.exp(y) * total, y, g, row_sum(g))]
        return [formulas.each(lambda y, g, total: y * (g - total), y, g, row_sum(formulas.PRODUCT(y, g)))]

    def reference(self, *inputs: Any) -> Any:
        return (torch.log_softmax if self.takes_log else torch.softmax)(inputs[0], -1)

    def describe(self, *inputs: Any) -> str:
        return "softmax"


SOFTMAX, LOG_SOFTMAX = Softmax(False), Softmax(True)
