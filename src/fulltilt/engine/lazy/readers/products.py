"""Convolutions, linear layers and attention."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fulltilt.engine.fallback import NO_KERNEL, WRONG_SHAPES, require
from fulltilt.engine.lazy.calls import spellings
from fulltilt.engine.lazy.readers.stage import (
    Spellings,
    Stage,
    first_if,
    frozen,
    is_deferred,
    plain_number,
    plain_sizes,
    shared,
)
from fulltilt.engine.ops.attention import Attention
from fulltilt.engine.ops.convolution import Convolve
from fulltilt.engine.ops.layout import Shape
from fulltilt.engine.ops.linear import Linear
from fulltilt.engine.ops.pointwise import broadcast_shape
from fulltilt.engine.ops.postponed import Postponed
from fulltilt.engine.ops.volume import ConvolveVolume


def _product_shape(left: Shape, right: Shape, bias: Shape = ()) -> Shape:
    require(left[:-2] == right[:-2], NO_KERNEL)
    shape = (*left[:-1], right[-1])
    require(left[-1] == right[-2] and broadcast_shape(shape, bias) == shape, WRONG_SHAPES)
    return shape


_NOT_ATTENTION = "it is not part of an attention that can be fused"
MATMUL = Postponed(torch.matmul, _product_shape, _NOT_ATTENTION)
BIASED_MATMUL = Postponed(lambda left, right, bias: torch.baddbmm(bias, left, right), _product_shape, _NOT_ATTENTION)
SOFTMAX = Postponed(partial(torch.softmax, dim=-1), tuple, _NOT_ATTENTION)


def _convolve(dims: int, stride: Any, padding: Any, dilation: Any, groups: Any, output_padding: Any) -> Convolve:
    stride, dilation = plain_sizes(stride, dims), plain_sizes(dilation, dims)
    if output_padding is not None:
        padding, output_padding = plain_sizes(padding, dims, least=0), plain_sizes(output_padding, dims, least=0)
        require(all(map(int.__lt__, output_padding, map(max, stride, dilation))), WRONG_SHAPES)
    elif padding == "same":
        require(max(stride) == 1, WRONG_SHAPES)
    else:
        padding = plain_sizes(0 if padding == "valid" else padding, dims, least=0)
    return Convolve(stride, padding, dilation, plain_sizes(groups, 1)[0], output_padding)


def _convolution(
    dims: int,
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Stage:
    convolve = shared(_convolve, dims, *frozen(stride, padding, dilation), groups, None)
    pads_a_copy = padding == "same" and any(size % 2 == 0 for size in weight.shape[2:])
    return Stage(convolve, (input, weight, bias), copied=first_if(pads_a_copy))


def _transposed_convolution(
    dims: int,
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Stage:
    convolve = shared(_convolve, dims, *frozen(stride, padding, dilation, groups, output_padding))
    return Stage(convolve, (input, weight, bias))


def _convolve_volume(stride: Any, padding: Any, dilation: Any, groups: Any) -> ConvolveVolume:
    stride, padding, dilation = plain_sizes(stride, 3), plain_sizes(padding, 3, least=0), plain_sizes(dilation, 3)
    plane = Convolve(stride[1:], padding[1:], dilation[1:], plain_sizes(groups, 1)[0])
    return ConvolveVolume(plane, stride[0], padding[0], dilation[0])


def _volume_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Stage:
    if padding == "same" and plain_sizes(stride, 3) == (1, 1, 1) and all(size % 2 for size in weight.shape[2:]):
        padding = [size // 2 * gap for size, gap in zip(weight.shape[2:], plain_sizes(dilation, 3), strict=True)]
    settings = frozen(stride, 0 if padding == "valid" else padding, dilation, groups)
    return Stage(shared(_convolve_volume, *settings), (input, weight, bias))


def _linear(input: Tensor, weight: Tensor, bias: Any = None) -> Stage:
    return Stage(shared(Linear), (input, weight, bias), copied=first_if(not input.is_contiguous()))


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor) -> Stage:
    require(mat1.dim() == 2, WRONG_SHAPES)
    return Stage(shared(Linear, True), (mat1, mat2, input))


def _matmul(input: Tensor, other: Tensor, *, rank: int | None = None) -> Stage:
    if other.dim() == 2 and rank is None:
        require(other.is_contiguous(), "its second matrix is transposed")
        return Stage(shared(Linear, True), (input, other, None), copied=first_if(not input.is_contiguous()))
    require(input.dim() == other.dim() in ((rank,) if rank else (3, 4)), NO_KERNEL)
    return Stage(MATMUL, (input, other))


def _baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor) -> Stage:
    require(batch1.dim() == batch2.dim() == 3, WRONG_SHAPES)
    return Stage(BIASED_MATMUL, (batch1, batch2, input))


def _softmax(input: Tensor, dim: Any = None, dtype: Any = None, **others: Any) -> Stage:
    is_last = type(dim) is int and dim in (-1, input.dim() - 1)
    require(is_last and dtype in (None, torch.float32) and "out" not in others and is_deferred(input), NO_KERNEL)
    return Stage(SOFTMAX, (input,))


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    *,
    scale: Any = None,
    enable_gqa: Any = False,
) -> Stage:
    require(0 <= plain_number(dropout_p) < 1, "it drops everything")
    require(isinstance(is_causal, bool) and (attn_mask is None or (attn_mask.dim() > 1 and not is_causal)), NO_KERNEL)
    require(query.shape[-3] == key.shape[-3] or (enable_gqa and query.dim() == 4), "the keys are broadcast")
    op = shared(
        Attention, 1 / math.sqrt(query.shape[-1] or 1) if scale is None else plain_number(scale), dropout_p, is_causal
    )
    is_mask = attn_mask is not None and attn_mask.dtype is torch.bool
    of_scores = (None, attn_mask) if is_mask else (attn_mask, None)
    return Stage(op, (query, key, value, *of_scores), copied=(0, 1, 2) if dropout_p else (), mask=4, seed=dropout_p > 0)


SPELLINGS: Spellings = [
    (partial(_convolution, 1), [torch.conv1d]),
    (partial(_convolution, 2), [torch.conv2d]),
    (partial(_transposed_convolution, 1), [torch.conv_transpose1d]),
    (partial(_transposed_convolution, 2), [torch.conv_transpose2d]),
    (_linear, [F.linear]),
    (_volume_convolution, [torch.conv3d]),
    (_addmm, [torch.addmm]),
    (_matmul, spellings("matmul")),
    (partial(_matmul, rank=3), spellings("bmm")),
    (_baddbmm, spellings("baddbmm")),
    (_softmax, spellings("softmax")),
    (_attention, [F.scaled_dot_product_attention]),
]
