"""Ops that only move values. They keep the memory order that the kernels work in."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fulltilt.engine.fallback import TOO_SMALL, WRONG_SHAPES, require
from fulltilt.engine.ops import layout
from fulltilt.engine.ops.base import Gradients, KernelFunction, Op, applier
from fulltilt.engine.ops.layout import Order, Shape

FEWEST_VALUES = 16_384

Margins = tuple[tuple[int, int], ...]  # before and after each of the last dimensions


@dataclass(frozen=True)
class Concatenate(Op):
    dim: int

    def __call__(self, x: Tensor, /, *others: Any) -> Tensor:
        largest = max((x, *others), key=lambda part: 0 if 0 in part.stride() else part.numel())
        order = layout.order_of(largest.shape, largest.stride())
        output: Tensor = _concatenate(self.dim % x.dim(), order, x, *others)
        return output

    def reference(self, x: Tensor, /, *others: Any) -> Tensor:
        return torch.cat([x, *others], self.dim)

    def output_shape(self, x: Tensor, /, *others: Any) -> Shape:
        return self.planned(_joined_shape, x.shape, *map(Tensor.size, others))

    def pays(self, x: Tensor, /, *others: Any, beside_kernels: bool) -> bool:
        return beside_kernels and sum(map(Tensor.numel, (x, *others))) >= FEWEST_VALUES

    def describe(self, x: Tensor, /, *others: Any) -> str:
        return "copy"


def _joined_shape(op: Concatenate, first: Shape, *others: Shape) -> Shape:
    require(-len(first) <= op.dim < len(first), WRONG_SHAPES)
    dim, shapes = op.dim % len(first), (first, *others)
    require(len({(len(shape), shape[:dim], shape[dim + 1 :]) for shape in shapes}) == 1, WRONG_SHAPES)
    require(all(0 not in shape for shape in shapes), TOO_SMALL)
    return (*first[:dim], sum(shape[dim] for shape in shapes), *first[dim + 1 :])


class _Concatenate(KernelFunction):
    @staticmethod
    def forward(ctx: Any, dim: int, order: Order, *parts: Tensor) -> Tensor:
        ctx.dim, ctx.sizes = dim, [part.shape[dim] for part in parts]
        ctx.orders = [order if 0 in part.stride() else layout.order_of(part.shape, part.stride()) for part in parts]
        output = layout.empty_in((*parts[0].shape[:dim], sum(ctx.sizes), *parts[0].shape[dim + 1 :]), order)
        # PyTorch copies many small parts in one call, but only those that are all in one of its formats.
        if len(parts) > 2 and all(each == order for each in ctx.orders) and order == layout.channels_last(4):
            return torch.cat(parts, dim, out=output)
        for part, start in zip(parts, accumulate(ctx.sizes, initial=0), strict=False):
            layout.copy(part, output.narrow(dim, start, part.shape[dim]))
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        own_order = layout.order_of(upstream.shape, upstream.stride())
        parts = zip(upstream.split(ctx.sizes, ctx.dim), ctx.orders, strict=True)
        return None, None, *(part if order == own_order else layout.gradient_in(part, order) for part, order in parts)


_concatenate = applier(_Concatenate)


@dataclass(frozen=True)
class Pad(Op):
    """With zeros."""

    margins: Margins

    def __call__(self, x: Tensor, /, *others: Any) -> Tensor:
        output: Tensor = _pad(x, self)
        return output

    def reference(self, x: Tensor, /, *others: Any) -> Tensor:
        return F.pad(x, [width for margin in reversed(self.margins) for width in margin])

    def output_shape(self, x: Tensor, /, *others: Any) -> Shape:
        require(0 not in x.shape and 0 < len(self.margins) <= x.dim(), WRONG_SHAPES)
        last = zip(x.shape[-len(self.margins) :], self.margins, strict=True)
        return (*x.shape[: -len(self.margins)], *(size + sum(margin) for size, margin in last))

    def pays(self, x: Tensor, /, *others: Any, beside_kernels: bool) -> bool:
        return beside_kernels or x.numel() >= FEWEST_VALUES

    def describe(self, x: Tensor, /, *others: Any) -> str:
        return "copy"


class _Pad(KernelFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, op: Pad) -> Tensor:
        output, inside = layout.empty_in(op.output_shape(x), layout.order_of(x.shape, x.stride())), []
        for dim, (before, after) in enumerate(op.margins, -len(op.margins)):
            inside.append(slice(before, before + x.shape[dim]))
            for start, width in ((0, before), (inside[-1].stop, after)):
                if width:
                    output.narrow(dim, start, width).zero_()
        ctx.inside = (..., *inside)
        layout.copy(x, output[ctx.inside])
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        return upstream[ctx.inside], None


_pad = applier(_Pad)


@dataclass(frozen=True)
class Compact(Op):
    """What `contiguous` does, except that the two halves of a channel shuffle stay innermost."""

    def __call__(self, x: Tensor, /, *others: Any) -> Tensor:
        order = layout.order_of(x.shape, x.stride())
        is_shuffle = x.dim() > 3 and sorted(order[-2:]) == [1, 2]
        return layout.copy_in(x, (*order[:-2], 1, 2) if is_shuffle else layout.contiguous(x.dim()))

    def reference(self, x: Tensor, /, *others: Any) -> Tensor:
        return x.clone(memory_format=torch.contiguous_format)

    def output_shape(self, x: Tensor, /, *others: Any) -> Shape:
        return x.shape

    def describe(self, x: Tensor, /, *others: Any) -> str:
        return "copy"
