"""Memory layouts. An order lists a tensor's dimensions from the outermost in memory to the innermost."""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from fulltilt import _native
from fulltilt._native import Opcode
from fulltilt.engine import extension, internals
from fulltilt.engine.ops.base import Gradients, KernelFunction, applier, is_float_array
from fulltilt.engine.ops.program import Instruction, fitted

Order = tuple[int, ...]
Shape = tuple[int, ...]

SMALLEST_IN_ARENA = 16_384  # floats. The C library reuses smaller blocks by itself.
MOST_DIMENSIONS_IN_ARENA = 8
_CPU = torch.device("cpu")  # its name would be parsed on every call


@cache
def contiguous(dimensions: int) -> Order:
    return tuple(range(dimensions))


@cache
def channels_last(dimensions: int) -> Order:
    return (0, *range(2, dimensions), 1)


@lru_cache(4096)
def order_of(shape: Shape, strides: Shape) -> Order:
    return tuple(sorted(range(len(shape)), key=lambda dim: (-strides[dim], shape[dim] == 1)))


@lru_cache(4096)
def strides_in(shape: Shape, order: Order) -> Shape:
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


@lru_cache(4096)
def innermost(shape: Shape, strides: Shape) -> int | None:
    """The dimension with the shortest steps through memory, if any has steps."""
    return min(
        (dim for dim, size in enumerate(shape) if size > 1 and strides[dim]), key=strides.__getitem__, default=None
    )


def is_in(tensor: Tensor, order: Order) -> bool:
    """Whether the values lie densely in this order, whatever the strides of dimensions of size 1."""
    return is_dense(tensor.shape, tensor.stride(), order)


@lru_cache(4096)
def is_dense(shape: Shape, strides: Shape, order: Order) -> bool:
    dense = strides_in(shape, order)
    return all(size == 1 or stride == wanted for size, stride, wanted in zip(shape, strides, dense, strict=True))


def empty(shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    if math.prod(shape) < SMALLEST_IN_ARENA or len(shape) > MOST_DIMENSIONS_IN_ARENA:
        return torch.empty_strided(shape, strides, dtype=torch.float32, device=_CPU)
    return internals.from_dlpack(_native.allocate(shape, strides))


def empty_in(shape: Shape, order: Order | None = None) -> Tensor:
    return empty(shape, strides_in(shape, order or contiguous(len(shape))))


def empty_like(dense: Tensor) -> Tensor:
    return empty(dense.shape, dense.stride())


def copy(source: Tensor, target: Tensor) -> None:
    """Between float arrays of one shape, with any strides. For use where autograd is off."""
    if program := _copying(source.shape, source.stride(), target.stride()):
        extension.kernels.pointwise(program, [source.data_ptr(), target.data_ptr()])
    else:
        target.copy_(source)


@lru_cache(4096)
def _copying(shape: Shape, source: Shape, target: Shape) -> _native.Pointwise | None:
    """None for a transposition, which PyTorch does in blocks."""
    order, along = order_of(shape, target), innermost(shape, source)
    if 0 in shape or (along is not None and along not in [dim for dim in order if shape[dim] > 1][-2:]):
        return None
    return fitted([Instruction(Opcode.load), Instruction(Opcode.store, operand=1)], shape, order, [source, target])


def with_strides(tensor: Tensor, strides: Shape) -> Tensor:
    if tensor.stride() == strides:
        return tensor
    distinct = tuple(size if stride else 1 for size, stride in zip(tensor.shape, strides, strict=True))
    part = tensor[tuple(map(slice, distinct))]
    return torch.empty_strided(distinct, strides, dtype=tensor.dtype, device="cpu").copy_(part)


def copied_into(tensor: Tensor, order: Order) -> Tensor:
    shape, dimensions = tensor.shape, tensor.dim()
    result = empty(shape, strides_in(shape, order))
    if dimensions > 2 and shape[1] > 1 and (pixels := math.prod(shape[2:])) > 1 and shape[0] > 0:
        if order == channels_last(dimensions) and tensor.is_contiguous():
            extension.kernels.transpose(shape[0], shape[1], pixels, tensor.data_ptr(), result.data_ptr())
            return result
        if order == contiguous(dimensions) and is_in(tensor, channels_last(dimensions)):
            extension.kernels.transpose(shape[0], pixels, shape[1], tensor.data_ptr(), result.data_ptr())
            return result
    copy(tensor, result)
    return result


def arranged(tensor: Tensor, order: Order) -> Tensor:
    """`tensor`, or a copy if it is in another order. For use where autograd is off."""
    return tensor if is_dense(tensor.shape, tensor.stride(), order) else copied_into(tensor, order)


def rearranged(tensor: Tensor, order: Order) -> Tensor:
    """Like `arranged`, and its gradient goes back in the order that `tensor` had."""
    return tensor if is_dense(tensor.shape, tensor.stride(), order) else copy_in(tensor, order)


def copy_in(tensor: Tensor, order: Order) -> Tensor:
    """The same, but always a copy."""
    result: Tensor = _rearrange(tensor, order)
    return result


def reshaped(result: Tensor, shape: Shape) -> Tensor:
    """For an op's result that nothing else holds. Autograd sees no view, so it can still be given other strides."""
    output: Tensor = _reshape(result, shape)
    return output


def gradient_in(gradient: Tensor, order: Order) -> Tensor:
    """For a backward pass, which may itself be differentiated, or carry more than floats in memory."""
    if not is_float_array(gradient):
        return gradient
    return rearranged(gradient, order) if torch.is_grad_enabled() else arranged(gradient, order)


class _Rearrange(KernelFunction):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, order: Order) -> Tensor:
        ctx.order = order if 0 in tensor.stride() else order_of(tensor.shape, tensor.stride())
        return copied_into(tensor, order)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        return gradient_in(upstream, ctx.order), None


class _Reshape(KernelFunction):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, shape: Shape) -> Tensor:
        ctx.shape = tensor.shape
        return tensor.reshape(shape).data

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        return upstream.reshape(ctx.shape), None


_rearrange, _reshape = applier(_Rearrange), applier(_Reshape)
