"""Gathering and scattering along one dimension. Each is the other's gradient.

The indices have the rank of the values, and are broadcast along the other dimensions. A negative one counts from the
end, and one that is `ignored` gathers a zero and scatters nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fulltilt._native import Kernel
from fulltilt.engine.graph.shapes import Shape, replaced
from fulltilt.engine.graph.symbols import fixed
from fulltilt.engine.graph.values import Node
from fulltilt.engine.ops.base import Context, Primitive, along
from fulltilt.engine.plans import steps
from fulltilt.engine.plans.arrays import Array, empty
from fulltilt.engine.plans.steps import Written

LONGEST = 2**24  # indices may pass through floats
NOTHING = -(2**40)


def _indexing(shape: Shape, dim: int, indices: Array, ignored: int) -> tuple[Any, ...]:
    """The `Indexing` of csrc/api.h."""
    picked = replaced(shape, dim, indices.shape[dim])
    indices = steps.reshaped(indices.expand(picked), along(picked, dim))
    return along(shape, dim), picked[dim], ignored, indices, indices.strides


def _for_pytorch(indices: Tensor, shape: Shape, dim: int, ignored: int) -> tuple[Tensor, Tensor]:
    indices = indices.expand(replaced(shape, dim, indices.shape[dim]))
    return indices % shape[dim], indices == fixed(ignored)


@dataclass(frozen=True, eq=False)
class Gather(Primitive):
    """Called with the source and the indices."""

    dim: int
    ignored: int = NOTHING
    frozen: int | None = None  # a place that is read, but gets no gradient

    def output_shape(self, *inputs: Any) -> Shape:
        source, indices = inputs
        return replaced(source.shape, self.dim, indices.shape[self.dim])

    def forward(self, ctx: Context, *inputs: Any) -> Any:
        source, indices = inputs
        picked, indexing = empty(self.output_shape(*inputs)), _indexing(source.shape, self.dim, indices, self.ignored)
        steps.call(Kernel.gather, indexing, steps.arranged(source), Written(picked))
        return picked

    def gradients(self, node: Node, needed: Sequence[bool], *upstream: Any) -> Sequence[Any]:
        (source, indices), skipped = node.inputs, self.ignored if self.frozen is None else self.frozen
        return [ScatterAdd(self.dim, source.shape[self.dim], skipped)(None, indices, *upstream), None]

    def reference(self, *inputs: Any) -> Any:
        source, indices = inputs
        places, is_ignored = _for_pytorch(indices, source.shape, self.dim, self.ignored)
        picked = source.gather(self.dim, places).masked_fill(is_ignored, 0)
        return picked if self.frozen is None else torch.where(places == fixed(self.frozen), picked.detach(), picked)

    def describe(self, *inputs: Any) -> str:
        return "gather"

    def cost(self, node: Node) -> int:
        return 16 * node.output.numel()


@dataclass(frozen=True, eq=False)
class ScatterAdd(Primitive):
    """Called with what the sum starts from, or None for zeros, then the indices and the values."""

    dim: int
    length: int
    ignored: int = NOTHING

    def output_shape(self, *inputs: Any) -> Shape:
        return replaced(inputs[2].shape, self.dim, self.length)

    def forward(self, ctx: Context, *inputs: Any) -> Any:
        base, indices, picked = inputs
        total = empty(self.output_shape(*inputs))
        indexing = _indexing(total.shape, self.dim, indices, self.ignored)
        steps.call(Kernel.scatter_add, indexing, base and steps.arranged(base), steps.arranged(picked), Written(total))
        return total

    def gradients(self, node: Node, needed: Sequence[bool], *upstream: Any) -> Sequence[Any]:
        return [*upstream, None, Gather(self.dim, self.ignored)(*upstream, node.inputs[1]) if needed[2] else None]

    def reference(self, *inputs: Any) -> Any:
        base, indices, picked = inputs
        base = picked.new_zeros(fixed(self.output_shape(*inputs))) if base is None else base
        places, is_ignored = _for_pytorch(indices, base.shape, self.dim, self.ignored)
        return base.scatter_add(self.dim, places, picked.masked_fill(is_ignored, 0))

    def describe(self, *inputs: Any) -> str:
        return "scatter"
