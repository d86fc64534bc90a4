"""3-D convolutions and pools, on the 2-D kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Any

import torch

from fulltilt.engine.fallback import WRONG_SHAPES, require
from fulltilt.engine.graph.shapes import Shape, channels_last
from fulltilt.engine.graph.symbols import fixed
from fulltilt.engine.graph.terms import Term, load
from fulltilt.engine.graph.values import Node, Value
from fulltilt.engine.ops.base import Context, Layer
from fulltilt.engine.ops.convolution import Convolve
from fulltilt.engine.ops.epilogue import ABSENT, Epilogue
from fulltilt.engine.ops.geometry import Axis, reach, slide
from fulltilt.engine.ops.pools import WindowPool
from fulltilt.engine.ops.product import sum_rows
from fulltilt.engine.plans import steps
from fulltilt.engine.plans.arrays import Array, empty

_SLICES = (0, 1, 4, 5, 2, 3)  # the order of (batch, depth, channel, tap, row, column) in which slices are channels-last


@dataclass(frozen=True, eq=False)
class ConvolveVolume(Layer):
    """The 2-D convolution of slices in which each channel is followed by its neighbours in depth.

    PyTorch's weights are already in that order, and Winograd's algorithm comes with it.
    """

    plane: Convolve
    stride: int
    padding: int
    dilation: int

    def output_shape(self, *inputs: Any) -> Shape:
        x, weight, bias = inputs
        require(x.dim() == weight.dim() == 5, "the input has no batch dimension")
        depth = self._depth(x, weight)
        require(depth.output > 0, WRONG_SHAPES)
        _, channels, *plane = self.plane.output_shape(*self._as_slices(x, weight), bias)
        return (x.shape[0], channels, depth.output, *plane)

    def forward(self, ctx: Context, *inputs: Any) -> Any:
        x, weight, bias = inputs
        self.plane.note_kept(x, weight)
        depth = self._depth(x, weight)
        x = steps.arranged(x, channels_last(5))
        slices = _slices(x) if _is_plain(depth) else _unfold(x, depth)
        filters = steps.reshaped(weight, (weight.shape[0], weight.shape[1] * depth.taps, *weight.shape[3:]))
        work = self.plane.prepare(slices, filters)
        ctx.saved = work, depth, x, weight.shape
        return _volumes(work.result(bias), x.shape[0])

    def backward(self, ctx: Context, *upstream: Any) -> Sequence[Array | None]:
        work, depth, x, weight_shape = ctx.saved
        if not _is_plain(depth):
            work.x = _unfold(x, depth)  # again, since it is several times as large as the input
        of_x, of_weight, of_bias = work.gradients(ctx.needs_input_grad, _slices(*upstream))
        if of_x is not None:
            of_x = _volumes(of_x, x.shape[0]) if _is_plain(depth) else _fold(of_x, depth, x.shape)
        return of_x, of_weight and steps.reshaped(of_weight, weight_shape), of_bias

    def reference(self, *inputs: Any) -> Any:
        x, weight, bias = inputs
        plane: Any = self.plane
        settings = (self.stride, *plane.stride), (self.padding, *plane.padding), (self.dilation, *plane.dilation)
        return torch.conv3d(x.contiguous(), weight, bias, *settings, plane.groups)

    def describe(self, *inputs: Any) -> str:
        return f"slices by {self.plane.describe(*self._as_slices(*inputs[:2]), None)}"

    def cost(self, node: Node) -> int:
        slices, filters = self._as_slices(*node.inputs[:2])
        return self.plane.measure(slices.shape, filters.shape).problem.multiplications()

    def _depth(self, x: Any, weight: Any) -> Axis:
        return slide(fixed(x.shape[2]), fixed(weight.shape[2]), self.stride, self.padding, self.dilation)

    def _as_slices(self, x: Value, weight: Value) -> tuple[Value, Value]:
        """Stand-ins for the 2-D convolution's input and weight."""
        (filters, sources, taps, *window), count = weight.shape, x.shape[0] * self._depth(x, weight).output
        slices = Value((count, x.shape[1] * taps, *x.shape[3:]), x.dtype, x.requires_grad)
        return slices, Value((filters, sources * taps, *window), x.dtype, weight.requires_grad)


@dataclass(frozen=True, eq=False)
class SpreadVolume(Layer):
    """A transposed 3-D convolution. Each slice gives its share of all the slices that it reaches, and those add up."""

    plane: Convolve  # a transposed one
    stride: int
    padding: int
    dilation: int
    output_padding: int

    def output_shape(self, *inputs: Any) -> Shape:
        x, weight, bias = inputs
        require(x.dim() == weight.dim() == 5, "the input has no batch dimension")
        depth, channels = self._depth(x, weight), weight.shape[1] * self.plane.groups
        require(depth.input > 0 and (bias is None or bias.shape == (channels,)), WRONG_SHAPES)
        return (x.shape[0], channels, depth.input, *self.plane.output_shape(*self._as_slices(x, weight), None)[2:])

    def forward(self, ctx: Context, *inputs: Any) -> Any:
        x, weight, bias = inputs
        self.plane.note_kept(x, weight)
        depth, shape = self._depth(x, weight), self.output_shape(*inputs)
        work = self.plane.prepare(_slices(x), steps.reshaped(weight, self._as_slices(x, weight)[1].shape))
        ctx.saved, total = (work, depth, weight.shape), _fold(work.result(None), depth, shape)
        return steps.compute(Term.__add__, total, steps.reshaped(bias, (shape[1], 1, 1, 1))) if bias else total

    def backward(self, ctx: Context, *upstream: Any) -> Sequence[Array | None]:
        (work, depth, weight_shape), g = ctx.saved, steps.arranged(upstream[0], channels_last(5))
        of_x, of_weight, _ = work.gradients((*ctx.needs_input_grad[:2], False), _unfold(g, depth))
        of_bias = sum_rows(g, g.numel() // g.shape[1], g.shape[1])
        return of_x and _volumes(of_x, g.shape[0]), of_weight and steps.reshaped(of_weight, weight_shape), of_bias

    def reference(self, *inputs: Any) -> Any:
        x, weight, bias = inputs
        plane: Any = self.plane
        settings = (
            (self.stride, *plane.stride),
            (self.padding, *plane.padding),
            (self.output_padding, *plane.output_padding),
        )
        return torch.conv_transpose3d(
            x.contiguous(), weight, bias, *settings, plane.groups, (self.dilation, *plane.dilation)
        )

    def describe(self, *inputs: Any) -> str:
        return f"slices by {self.plane.describe(*self._as_slices(*inputs[:2]), None)}"

    def cost(self, node: Node) -> int:
        slices, filters = self._as_slices(*node.inputs[:2])
        return self.plane.measure(slices.shape, filters.shape).problem.multiplications()

    def _depth(self, x: Any, weight: Any) -> Axis:
        """As of the convolution whose input gradient this is."""
        length, taps = fixed((x.shape[2], weight.shape[2]))
        spread = (length - 1) * self.stride - 2 * self.padding + reach(taps, self.dilation) + self.output_padding
        return Axis(spread, length, taps, self.stride, self.padding, self.dilation)

    def _as_slices(self, x: Any, weight: Any) -> tuple[Value, Value]:
        (batch, channels, depth, *plane), (sources, targets, taps, *window) = x.shape, weight.shape
        return Value((batch * depth, channels, *plane), x.dtype, False), Value(
            (sources, targets * taps, *window), x.dtype, False
        )


@dataclass(frozen=True, eq=False)
class PoolVolume(Layer):
    """Pools each slice, and then across the slices. In that order, the first of equal maxima wins, as in PyTorch."""

    pool: WindowPool

    def output_shape(self, *inputs: Any) -> Shape:
        shape = inputs[0].shape
        axes = self.pool.axes(shape[2:])
        require(all(axis.output > 0 and axis.input >= axis.taps for axis in axes), WRONG_SHAPES)
        return (*shape[:2], *(axis.output for axis in axes))

    def forward(self, ctx: Context, *inputs: Any) -> Any:
        (x,), (within, across) = inputs, self._halves()
        first, second = (Context((*ctx.needs_input_grad, *[False] * len(ABSENT))) for _ in range(2))
        between = _volumes(within.forward(first, _slices(x), *ABSENT), x.shape[0])
        ctx.saved = first, second, between.shape
        return steps.reshaped(across.forward(second, _with_flat_slices(between), *ABSENT), self.output_shape(x))

    def backward(self, ctx: Context, *upstream: Any) -> Sequence[Array | None]:
        (first, second, shape), (within, across) = ctx.saved, self._halves()
        of_between: Any = across.backward(second, _with_flat_slices(*upstream))[0]
        of_slices: Any = within.backward(first, _slices(steps.reshaped(of_between, shape)))[0]
        return [_volumes(of_slices, shape[0])]

    def reference(self, *inputs: Any) -> Any:
        return self.pool.reference(*inputs)

    def describe(self, *inputs: Any) -> str:
        return "2-D pools within the slices and across them"

    def _halves(self) -> tuple[Epilogue, Epilogue]:
        pool = self.pool
        size, stride, padding, dilation = pool.size, pool.stride, pool.padding, pool.dilation
        within = WindowPool(pool.kind, size[1:], stride[1:], padding[1:], dilation[1:], pool.round_up)
        across = WindowPool(pool.kind, (size[0], 1), (stride[0], 1), (padding[0], 0), (dilation[0], 1), pool.round_up)
        return Epilogue(pool=within), Epilogue(pool=across)


def _slices(volumes: Array) -> Array:
    """As one batch of channels-last images."""
    batch, channels, depth, *plane = volumes.shape
    return steps.reshaped(steps.arranged(volumes, channels_last(5)).transpose(1, 2), (batch * depth, channels, *plane))


def _volumes(slices: Array, batch: int) -> Array:
    return steps.reshaped(slices, (batch, slices.shape[0] // batch, *slices.shape[1:])).transpose(1, 2)


def _with_flat_slices(volumes: Array) -> Array:
    *outer, height, width = volumes.shape
    return steps.reshaped(steps.arranged(volumes, channels_last(5)), (*outer, height * width))


def _is_plain(depth: Axis) -> bool:
    return depth == Axis(depth.input, depth.input)


def _taps(depth: Axis) -> Iterator[tuple[int, int, int, int]]:
    """Each tap, the first output for which it lies inside the volume, how many it does for, and the first's input."""
    for tap in range(depth.taps):
        offset = tap * depth.dilation - depth.padding
        first = min(max(0, -(offset // depth.stride)), depth.output)
        count = max(0, min(depth.output, (depth.input - 1 - offset) // depth.stride + 1) - first)
        yield tap, first, count, first * depth.stride + offset


def _at_tap(unfolded: Array, tap: int) -> Array:
    """As volumes."""
    return steps.reshaped(unfolded.narrow(3, tap, 1), (*unfolded.shape[:3], *unfolded.shape[4:])).transpose(1, 2)


def _unfold(x: Array, depth: Axis) -> Array:
    (batch, channels, _, *plane), order = x.shape, channels_last(5)
    unfolded = empty((batch, depth.output, channels, depth.taps, *plane), _SLICES)
    for tap, first, count, start in _taps(depth):
        target = _at_tap(unfolded, tap)
        for outside, length in ((0, first), (first + count, depth.output - first - count)):
            if length:
                steps.store(0.0, target.narrow(2, outside, length), order)
        if count:
            steps.store(load(x.narrow(2, start, count, depth.stride)), target.narrow(2, first, count), order)
    return steps.reshaped(unfolded, (batch * depth.output, channels * depth.taps, *plane))


def _fold(slices: Array, depth: Axis, shape: Shape) -> Array:
    """The gradient of `_unfold`: each slice of the input sums the taps that read it."""
    (batch, channels, _, *plane), order = shape, channels_last(5)
    unfolded = steps.reshaped(slices, (batch, depth.output, channels, depth.taps, *plane))
    total = empty(shape, order)
    for phase in range(min(depth.stride, depth.input)):
        places = range(phase, depth.input, depth.stride)
        # Where in this phase each tap begins and ends. Between two such cuts, the same taps add up.
        spans = [
            (start // depth.stride, start // depth.stride + count, _at_tap(unfolded, tap).narrow(2, first, count))
            for tap, first, count, start in _taps(depth)
            if count and start % depth.stride == phase
        ]
        cuts = sorted({0, len(places), *(cut for span in spans for cut in span[:2])})
        for begin, end in pairwise(cuts):
            parts = [load(part.narrow(2, begin - low, end - begin)) for low, high, part in spans if low <= begin < high]
            target = total.narrow(2, places[begin], end - begin, depth.stride)
            steps.store(reduce(Term.__add__, parts) if parts else 0.0, target, order)
    return total
