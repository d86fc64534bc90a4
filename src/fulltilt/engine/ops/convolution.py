"""1-D and 2-D convolutions, plain and transposed."""

from dataclasses import dataclass
from typing import Any

import torch

from fulltilt.engine import extension
from fulltilt.engine.fallback import WRONG_SHAPES, require
from fulltilt.engine.graph.shapes import Shape, channels_last
from fulltilt.engine.ops.base import kept_by_pytorch
from fulltilt.engine.ops.copies import Margins, Pad
from fulltilt.engine.ops.geometry import Axis, as_plane, reach, slide
from fulltilt.engine.ops.methods import Problem, has_narrow_groups
from fulltilt.engine.ops.product import Product, Sizes
from fulltilt.engine.plans.arrays import Array

NARROWEST_GROUP = 24


@dataclass(frozen=True, eq=False)
class Convolve(Product):
    stride: Shape
    padding: Shape | str  # or "same"
    dilation: Shape
    groups: int
    output_padding: Shape | None = None  # set for a transposed convolution
    margins: Margins = ()  # further zeros around the input of one that is not transposed

    def reference(self, *inputs: Any) -> Any:
        x, weight, bias = inputs
        x = Pad(self.margins).reference(x) if self.margins else x
        # oneDNN corrupts memory on some channels-last images: those of one column, or of few channels under a stride.
        x, flat = x.contiguous(), len(self.stride) == 1
        if self.output_padding is None or isinstance(self.padding, str):
            convolve = torch.conv1d if flat else torch.conv2d
            return convolve(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)
        spread = torch.conv_transpose1d if flat else torch.conv_transpose2d
        return spread(x, weight, bias, self.stride, self.padding, self.output_padding, self.groups, self.dilation)

    def is_plain_matrix_product(self, weight_shape: Shape) -> bool:
        return self.groups == 1 and self.output_padding is None and all(size == 1 for size in weight_shape[2:])

    def note_kept(self, x: Array, weight: Array) -> None:
        pads_a_copy = self.margins or (self.padding == "same" and any(size % 2 == 0 for size in weight.shape[2:]))
        kept_by_pytorch(None if pads_a_copy else x, weight)

    def measure(self, input_shape: Shape, weight_shape: Shape) -> Sizes:
        require(len(weight_shape) == len(self.stride) + 2, WRONG_SHAPES)
        require(len(input_shape) == len(weight_shape), "the input has no batch dimension")
        (batch, channels, *lengths), (filters, sources, *taps) = input_shape, weight_shape
        transposed = self.output_padding is not None
        expected, produced = (filters, sources * self.groups) if transposed else (sources * self.groups, filters)
        axes = [self._axis(dim, length, taps[dim]) for dim, length in enumerate(lengths)]
        require(channels == expected and filters % self.groups == 0, WRONG_SHAPES)
        require(all(axis.input >= 1 and axis.output >= 1 for axis in axes), WRONG_SHAPES)
        problem = Problem(batch, self.groups, sources, filters // self.groups, *as_plane(axes))
        if not has_narrow_groups(problem, extension.kernels.lanes):
            is_wide = self.groups == 1 or min(problem.sources, problem.targets) >= NARROWEST_GROUP
            require(is_wide, "its groups are too narrow to gain")
        output = (batch, produced, *(axis.input if transposed else axis.output for axis in axes))
        return Sizes(problem, output, channels_last(len(output)), transposed)

    def _axis(self, dim: int, length: int, taps: int) -> Axis:
        before, after = self.margins[dim] if self.margins else (0, 0)
        padded = self._axis_without_margins(dim, before + length + after, taps)
        return padded._replace(input=padded.input - before - after, padding=padded.padding + before)

    def _axis_without_margins(self, dim: int, length: int, taps: int) -> Axis:
        stride, dilation = self.stride[dim], self.dilation[dim]
        if isinstance(self.padding, str):
            return Axis(length, length, taps, 1, (reach(taps, dilation) - 1) // 2, dilation)
        if self.output_padding is None:
            return slide(length, taps, stride, self.padding[dim], dilation)
        spread = (length - 1) * stride - 2 * self.padding[dim] + reach(taps, dilation) + self.output_padding[dim]
        return Axis(spread, length, taps, stride, self.padding[dim], dilation)
