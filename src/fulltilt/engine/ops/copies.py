"""Ops that only move values. They keep the memory order that the kernels work in."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F

from fulltilt.engine.fallback import WRONG_SHAPES, require
from fulltilt.engine.graph.shapes import Order, Shape, contiguous, replaced
from fulltilt.engine.graph.symbols import fixed
from fulltilt.engine.graph.terms import load
from fulltilt.engine.graph.values import Node
from fulltilt.engine.ops.base import Context, Op
from fulltilt.engine.ops.views import Slice
from fulltilt.engine.plans import steps
from fulltilt.engine.plans.arrays import Array, empty

Margins = tuple[tuple[int, int], ...]  # before and after each of the last dimensions


class Copy(Op):
    def describe(self, *inputs: Any) -> str:
        return "copy"


def own_order(x: Array) -> Order:
    """Contiguous if it repeats its values."""
    return steps.leading_order(x.shape, [x])


@dataclass(frozen=True, eq=False)
class Concatenate(Copy):
    dim: int  # not negative

    def output_shape(self, *inputs: Any) -> Shape:
        first, dim = inputs[0], self.dim
        require(all(part.dim() == first.dim() for part in inputs), WRONG_SHAPES)
        require(all(replaced(part.shape, dim) == replaced(first.shape, dim) for part in inputs), WRONG_SHAPES)
        return replaced(first.shape, dim, sum(part.shape[dim] for part in inputs))

    def forward(self, ctx: Context, *inputs: Any) -> Any:
        order = own_order(max(inputs, key=lambda part: 0 if part.repeats() else part.shape[self.dim]))
        whole = empty(self.output_shape(*inputs), order)
        for part, where in zip(inputs, self._slices(inputs), strict=True):
            steps.store(load(steps.readable_in(part, part.shape, order)), where.take(whole), order)
        return whole

    def gradients(self, node: Node, needed: Sequence[bool], *upstream: Any) -> Sequence[Any]:
        slices = zip(self._slices(node.inputs), needed, strict=True)
        return [where(*upstream) if need else None for where, need in slices]

    def reference(self, *inputs: Any) -> Any:
        return torch.cat(inputs, self.dim)

    def _slices(self, parts: Sequence[Any]) -> list[Slice]:
        lengths = [part.shape[self.dim] for part in parts]
        return [Slice(self.dim, *place) for place in zip(accumulate(lengths, initial=0), lengths, strict=False)]


@dataclass(frozen=True, eq=False)
class Pad(Copy):
    """With zeros."""

    margins: Margins

    def output_shape(self, *inputs: Any) -> Shape:
        shape, count = inputs[0].shape, len(self.margins)
        require(0 < count <= len(shape), WRONG_SHAPES)
        last = zip(shape[-count:], self.margins, strict=True)
        return (*shape[:-count], *(size + sum(margin) for size, margin in last))

    def forward(self, ctx: Context, *inputs: Any) -> Any:
        (x,) = inputs
        order = own_order(x)
        whole = inside = empty(self.output_shape(x), order)
        for dim, (before, after) in enumerate(self.margins, x.dim() - len(self.margins)):
            for start, width in ((0, before), (before + x.shape[dim], after)):
                if width:
                    steps.store(0.0, inside.narrow(dim, start, width), order)
            inside = inside.narrow(dim, before, x.shape[dim])
        steps.store(load(x), inside, order)
        return whole

    def gradients(self, node: Node, needed: Sequence[bool], *upstream: Any) -> Sequence[Any]:
        shape, (inside,) = node.inputs[0].shape, upstream
        for dim, (before, _) in enumerate(self.margins, len(shape) - len(self.margins)):
            inside = Slice(dim, before, shape[dim])(inside)
        return [inside]

    def reference(self, *inputs: Any) -> Any:
        return F.pad(inputs[0], [width for margin in reversed(fixed(self.margins)) for width in margin])


class Compact(Copy):
    """What `contiguous` does, except that the two halves of a channel shuffle stay innermost."""

    def outputs(self, *inputs: Any) -> list[tuple[Shape, torch.dtype]]:
        return [(inputs[0].shape, inputs[0].dtype)]

    def forward(self, ctx: Context, *inputs: Any) -> Any:
        (x,) = inputs
        order = own_order(x)
        is_shuffle = x.dim() > 3 and sorted(order[-2:]) == [1, 2]
        order = (*order[:-2], 1, 2) if is_shuffle else contiguous(x.dim())
        # PyTorch would keep the copy, so the model is free to change its own tensor.
        return steps.copied_into(x, order) if x.buffer.is_input else steps.arranged(x, order)

    def gradients(self, node: Node, needed: Sequence[bool], *upstream: Any) -> Sequence[Any]:
        return [ArrangeLike()(*node.inputs, *upstream)]

    def reference(self, *inputs: Any) -> Any:
        return inputs[0].clone(memory_format=torch.contiguous_format)


class ArrangeLike(Copy):
    """Gives its second input the memory order of its first. A gradient can then pass back through the same views."""

    def passes_gradients(self, *inputs: Any) -> bool:
        return super().passes_gradients(*inputs[1:])

    def forward(self, ctx: Context, *inputs: Any) -> Any:
        like, x = inputs
        return x if like.repeats() else steps.arranged(x, like.order())

    def gradients(self, node: Node, needed: Sequence[bool], *upstream: Any) -> Sequence[Any]:
        return [None, *upstream]

    def reference(self, *inputs: Any) -> Any:
        return inputs[1]
