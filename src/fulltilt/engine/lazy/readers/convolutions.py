"""Convolutions of signals, images and volumes."""

import operator
from functools import partial
from typing import Any

import torch

from fulltilt.engine.fallback import HAS_A_UNIT, WRONG_SHAPES, require
from fulltilt.engine.graph.symbols import is_integer
from fulltilt.engine.graph.values import Value
from fulltilt.engine.lazy import strides
from fulltilt.engine.lazy.readers.arguments import Spellings, plain_sizes, require_floats
from fulltilt.engine.ops.base import Op
from fulltilt.engine.ops.choosing import is_far_quicker_in
from fulltilt.engine.ops.convolution import Convolve
from fulltilt.engine.ops.volume import ConvolveVolume, SpreadVolume


def _apply(op: Op, x: Value, weight: Value, bias: Any) -> Value:
    require_floats(x, bias)
    require_floats(weight)
    require(not is_far_quicker_in(weight.stored), HAS_A_UNIT)
    result: Value = op(x, weight, bias)
    result.strides = strides.of_convolution(result.shape, x, weight)
    return result


def _group_count(groups: Any) -> int:
    require(is_integer(groups), WRONG_SHAPES)
    return plain_sizes(groups, 1)[0]


def _convolution(
    dims: int,
    input: Value,
    weight: Value,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Value:
    stride, dilation, groups = plain_sizes(stride, dims), plain_sizes(dilation, dims), _group_count(groups)
    if padding != "same":
        padding = plain_sizes(0 if padding == "valid" else padding, dims, least=0)
    else:
        require(max(stride) == 1, WRONG_SHAPES)
    if dims < 3:
        return _apply(Convolve(stride, padding, dilation, groups), input, weight, bias)
    if padding == "same":
        taps = plain_sizes(weight.shape[2:], 3)
        require(all(size % 2 for size in taps), "no kernel for these sizes")
        padding = tuple(size // 2 * gap for size, gap in zip(taps, dilation, strict=True))
    plane = Convolve(stride[1:], padding[1:], dilation[1:], groups)
    return _apply(ConvolveVolume(plane, stride[0], padding[0], dilation[0]), input, weight, bias)


def _transposed_convolution(
    dims: int,
    input: Value,
    weight: Value,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Value:
    stride, dilation = plain_sizes(stride, dims), plain_sizes(dilation, dims)
    padding, output_padding = plain_sizes(padding, dims, least=0), plain_sizes(output_padding, dims, least=0)
    require(all(map(operator.lt, output_padding, map(max, stride, dilation))), WRONG_SHAPES)
    plane = Convolve(stride[-2:], padding[-2:], dilation[-2:], _group_count(groups), output_padding[-2:])
    op = plane if dims < 3 else SpreadVolume(plane, stride[0], padding[0], dilation[0], output_padding[0])
    return _apply(op, input, weight, bias)


SPELLINGS: Spellings = [
    (partial(_convolution, 1), [torch.conv1d]),
    (partial(_convolution, 2), [torch.conv2d]),
    (partial(_convolution, 3), [torch.conv3d]),
    (partial(_transposed_convolution, 1), [torch.conv_transpose1d]),
    (partial(_transposed_convolution, 2), [torch.conv_transpose2d]),
    (partial(_transposed_convolution, 3), [torch.conv_transpose3d]),
]
