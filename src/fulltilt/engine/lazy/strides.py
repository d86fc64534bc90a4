"""The strides that PyTorch gives a call's result on the CPU. A property test holds these rules to the real calls.

A rule takes the result's shape and then the operands that decide.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from fulltilt.engine.graph.shapes import (
    Shape,
    broadcast_strides,
    channels_last,
    contiguous,
    is_dense,
    order_of,
    strides_in,
)
from fulltilt.engine.graph.values import Value

Layout = tuple[Shape, Shape]  # a shape and its strides


def of_elementwise(shape: Shape, *operands: Any) -> Shape:
    """For values and numbers."""
    return _of_iterator(shape, *((x.shape, x.strides) if type(x) is Value else ((), ()) for x in operands))


def like_input(shape: Shape, x: Value) -> Shape:
    return x.strides if x.is_in(x.order()) else of_elementwise(shape, x)


def of_dropout(shape: Shape, x: Value) -> Shape:
    return of_elementwise(shape, x, x)


def in_inputs_format(shape: Shape, x: Value) -> Shape:
    return _in_format(shape, _looks_channels_last(x.shape, x.strides))


def of_tiled_attention(shape: Shape, query: Value, key: Value, value: Value, mask: Value | None) -> Shape:
    """PyTorch's tiled kernel follows the query. Which calls it takes differs between releases, so it is asked."""
    is_usual = shape == query.shape and all(x.strides[-1] == 1 for x in (query, key, value))
    if is_usual and _is_tiled(len(shape), mask and (mask.dim(), mask.requires_grad)):
        return like_input(shape, query)
    return strides_in(shape)


@lru_cache
def _is_tiled(rank: int, mask: tuple[int, bool] | None) -> bool:
    x = torch.zeros((2,) * rank, dtype=torch.float32, device="cpu").transpose(-2, -3)
    bias = mask and x.new_zeros((2,) * mask[0], requires_grad=mask[1])
    with torch.no_grad(), sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        return not F.scaled_dot_product_attention(x, x, x, bias).is_contiguous()


def of_convolution(shape: Shape, x: Value, weight: Value) -> Shape:
    if len(shape) == 3:  # the input is made contiguous first
        deciding = (x, weight) if x.is_contiguous() else (weight,)
        return _of_signal(shape, any(_looks_channels_last(*_as_image(each)) for each in deciding))
    return _in_format(shape, any(_looks_channels_last(each.shape, each.strides) for each in (x, weight)))


def of_batch_norm(shape: Shape, x: Value) -> Shape:
    if len(shape) < 4 or x.is_contiguous():
        return strides_in(shape)
    return _in_format(shape, x.is_in(channels_last(len(shape))) or _looks_channels_last(shape, x.strides))


def of_pool(shape: Shape, x: Value) -> Shape:
    return _of_signal(shape, _looks_channels_last(*_as_image(x))) if len(shape) == 3 else in_inputs_format(shape, x)


def of_concatenation(shape: Shape, parts: Sequence[Value]) -> Shape:
    return _in_format(shape, all(_looks_channels_last(x.shape, x.strides) for x in parts))


def _in_format(shape: Shape, is_channels_last: bool) -> Shape:
    return strides_in(shape, channels_last(len(shape)) if is_channels_last else None)


def _as_image(signal: Value) -> Layout:
    (batch, channels, length), (outer, middle, inner) = signal.shape, signal.strides
    return (batch, channels, 1, length), (outer, middle, length * inner, inner)


def _of_signal(shape: Shape, is_channels_last: bool) -> Shape:
    if not is_channels_last:
        return strides_in(shape)
    outer, middle, _, inner = _in_format((*shape[:2], 1, shape[2]), True)
    return outer, middle, inner


def _looks_channels_last(shape: Shape, strides: Shape) -> bool:
    """PyTorch's `suggest_memory_format`: the strides rise from the channels outwards, and a tie means contiguous."""
    if len(shape) not in (4, 5) or strides[1] == 0:
        return False
    least = 0
    for dim in reversed(channels_last(len(shape))):
        if strides[dim] < least or (dim == 0 and least == strides[1]):
            return False
        least = strides[dim] * shape[dim]
    return True


def _of_iterator(shape: Shape, *operands: Layout) -> Shape:
    """PyTorch's `TensorIterator`: the order of the first operand that can tell two dimensions apart."""
    rank = len(shape)
    if all(own_shape == shape for own_shape, _ in operands):
        for order in (contiguous(rank), *([channels_last(4)] if rank == 4 else [])):
            if all(is_dense(shape, strides, order) for _, strides in operands):
                return strides_in(shape, order)
        first = operands[0][1]
        if is_dense(shape, first, order_of(shape, first)) and all(strides == first for _, strides in operands):
            return first
    broadcast = [broadcast_strides(shape, *operand) for operand in operands]

    def compare(inner: int, outer: int) -> int:
        for strides in broadcast:
            if strides[inner] and strides[outer]:
                if strides[inner] != strides[outer]:
                    return strides[inner] - strides[outer]
                if shape[inner] > shape[outer]:
                    return 1
        return 0

    # An insertion sort, since dimensions that cannot be told apart do not stop a dimension from moving past them.
    dims = list(reversed(range(rank)))
    for start in range(1, rank):
        moving = start
        for other in reversed(range(start)):
            if (verdict := compare(dims[other], dims[moving])) < 0:
                break
            if verdict > 0:
                dims[other], dims[moving], moving = dims[moving], dims[other], other
    return strides_in(shape, tuple(reversed(dims)))
