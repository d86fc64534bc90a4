"""3-D convolutions and pools, on the 2-D kernels."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fulltilt.engine.fallback import WRONG_SHAPES, require
from fulltilt.engine.ops import layout
from fulltilt.engine.ops.base import Gradients, KernelFunction, Op, applier, is_channel_vector, needs_reference
from fulltilt.engine.ops.convolution import Convolve
from fulltilt.engine.ops.epilogue import FEWEST_VALUES, Epilogue
from fulltilt.engine.ops.geometry import Axis, slide
from fulltilt.engine.ops.layout import Shape
from fulltilt.engine.ops.pools import WindowPool

_SLICES = (0, 1, 4, 5, 2, 3)  # the order of (batch, depth, channel, tap, row, column) in which slices are channels-last


@dataclass(frozen=True)
class ConvolveVolume(Op):
    """The 2-D convolution of slices in which each channel is followed by its neighbours in depth.

    PyTorch's weights are already in that order, and Winograd's algorithm comes with it.
    """

    plane: Convolve
    stride: int
    padding: int
    dilation: int

    def __call__(self, x: Tensor, /, *parameters: Any) -> Tensor:
        weight, bias = parameters
        depth = self._depth(x.shape, weight.shape)
        x = layout.rearranged(x, layout.channels_last(5))
        is_plain = depth == Axis(depth.input, depth.input)
        slices = x.transpose(1, 2) if is_plain else _unfold(x, depth).flatten(2, 3)
        output = self.plane(slices.flatten(0, 1), weight.flatten(1, 2), bias)
        joined: Tensor = _join(output, len(x))
        return joined

    def reference(self, x: Tensor, /, *parameters: Any) -> Tensor:
        plane: Any = self.plane
        settings = (self.stride, *plane.stride), (self.padding, *plane.padding), (self.dilation, *plane.dilation)
        return torch.conv3d(x.contiguous(), parameters[0], parameters[1], *settings, plane.groups)

    def output_shape(self, x: Tensor, /, *parameters: Any) -> Shape:
        weight, bias = parameters
        shape = self.planned(_output_shape, x.shape, weight.shape, x.requires_grad)
        require(is_channel_vector(bias, shape[1]), WRONG_SHAPES)
        return shape

    def describe(self, x: Tensor, /, *others: Any) -> str:
        weight = others[0]
        shapes = _slice_shapes(self, x.shape, weight.shape)
        slices, filters = (torch.empty(shape, device="meta") for shape in shapes)
        return f"slices by {self.plane.describe(slices, filters)}"

    def _depth(self, shape: Shape, weight_shape: Shape) -> Axis:
        return slide(shape[2], weight_shape[2], self.stride, self.padding, self.dilation)


def _output_shape(op: ConvolveVolume, shape: Shape, weight_shape: Shape, differentiated: bool) -> Shape:
    require(len(shape) == len(weight_shape) == 5, "the input has no batch dimension")
    depth = op._depth(shape, weight_shape)
    require(depth.output > 0 and depth.input > 0, WRONG_SHAPES)
    _, channels, *plane = op.plane.measure(*_slice_shapes(op, shape, weight_shape), differentiated).output
    return (shape[0], channels, depth.output, *plane)


def _slice_shapes(op: ConvolveVolume, shape: Shape, weight_shape: Shape) -> tuple[Shape, Shape]:
    """Those of the 2-D convolution's input and weight."""
    (filters, sources, taps, *window), slices = weight_shape, shape[0] * op._depth(shape, weight_shape).output
    return (slices, shape[1] * taps, *shape[3:]), (filters, sources * taps, *window)


@dataclass(frozen=True)
class PoolVolume(Op):
    """Pools each slice, and then across the slices. In that order, the first of equal maxima wins, as in PyTorch."""

    pool: WindowPool

    @cached_property
    def _halves(self) -> tuple[Epilogue, Epilogue]:
        pool = self.pool
        size, stride, padding, dilation = pool.size, pool.stride, pool.padding, pool.dilation
        within = WindowPool(pool.kind, size[1:], stride[1:], padding[1:], dilation[1:], pool.round_up)
        across = WindowPool(pool.kind, (size[0], 1), (stride[0], 1), (padding[0], 0), (dilation[0], 1), pool.round_up)
        return Epilogue(pool=within), Epilogue(pool=across)

    def __call__(self, x: Tensor, /, *others: Any) -> Tensor:
        (within, across), absent = self._halves, (None,) * 5
        slices = within(layout.rearranged(x, layout.channels_last(5)).transpose(1, 2).flatten(0, 1), *absent)
        pooled = across(slices.view(len(x), x.shape[2], x.shape[1], -1).transpose(1, 2), *absent)
        return layout.reshaped(pooled, (*pooled.shape[:3], *slices.shape[2:]))

    def reference(self, x: Tensor, /, *others: Any) -> Tensor:
        return self.pool.reference(x)

    def output_shape(self, x: Tensor, /, *others: Any) -> Shape:
        axes = self.pool.axes(x.shape[2:])
        fits = all(axis.output > 0 and axis.input >= axis.taps for axis in axes)
        require(fits and 0 not in x.shape, WRONG_SHAPES)
        return (*x.shape[:2], *(axis.output for axis in axes))

    def pays(self, x: Tensor, /, *others: Any, beside_kernels: bool) -> bool:
        return beside_kernels or x.numel() >= FEWEST_VALUES

    def describe(self, x: Tensor, /, *others: Any) -> str:
        return "2-D pools within the slices and across them"


def _taps(depth: Axis) -> Iterator[tuple[int, slice, slice]]:
    """Each tap, with the outputs whose tap lies inside the volume, and the inputs that those read."""
    for tap in range(depth.taps):
        offset = tap * depth.dilation - depth.padding
        first = max(0, -(offset // depth.stride))
        count = max(0, min(depth.output, (depth.input - 1 - offset) // depth.stride + 1) - first)
        start = first * depth.stride + offset
        yield tap, slice(first, first + count), slice(start, start + count * depth.stride, depth.stride)


class _Unfold(KernelFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, depth: Axis) -> Tensor:
        ctx.shape, ctx.depth = x.shape, depth
        slices = layout.empty_in((len(x), depth.output, x.shape[1], depth.taps, *x.shape[3:]), _SLICES)
        for tap, outputs, inputs in _taps(depth):
            slices[:, : outputs.start, :, tap] = slices[:, outputs.stop :, :, tap] = 0
            layout.copy(x.transpose(1, 2)[:, inputs], slices[:, outputs, :, tap])
        return slices

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        is_plain = not needs_reference(upstream)
        gradient = (
            layout.empty_in(ctx.shape, layout.channels_last(5)).zero_() if is_plain else upstream.new_zeros(ctx.shape)
        )
        for tap, outputs, inputs in _taps(ctx.depth):
            # Not by indexing, which fails on a batch of gradients when it takes the whole depth.
            reached = torch.ops.aten.slice(gradient, 2, inputs.start, inputs.stop, inputs.step)
            reached.transpose(1, 2).add_(upstream[:, outputs, :, tap])
        return gradient, None


class _Join(KernelFunction):
    """From slices to volumes in the same memory. It is no view, so that the result can be given other strides."""

    @staticmethod
    def forward(ctx: Any, slices: Tensor, batch: int) -> Tensor:
        return slices.view(batch, -1, *slices.shape[1:]).transpose(1, 2).data

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        by_slice = layout.gradient_in(upstream, layout.channels_last(5)).transpose(1, 2)
        return by_slice.reshape(-1, *by_slice.shape[2:]), None


_unfold, _join = applier(_Unfold), applier(_Join)
