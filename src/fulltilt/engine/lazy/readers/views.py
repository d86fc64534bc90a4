"""Calls that give another view of a tensor."""

import math
from functools import partial
from typing import Any

import torch

from fulltilt import _native
from fulltilt.engine.fallback import NO_KERNEL, WRONG_SHAPES, require
from fulltilt.engine.graph.shapes import Shape, broadcast_shape, replaced, reshaped_strides
from fulltilt.engine.graph.symbols import is_integer
from fulltilt.engine.graph.values import Value, current_graph
from fulltilt.engine.lazy.calls import getters, spellings
from fulltilt.engine.lazy.readers.arguments import Spellings, check_each_time, dimension, is_deferred, sizes_of
from fulltilt.engine.ops.copies import Compact
from fulltilt.engine.ops.indexing import LONGEST, NOTHING
from fulltilt.engine.ops.views import Expand, Permute, Reshape, Slice, detach, transpose


def viewable(x: Value) -> Value:
    require(is_deferred(x) or x.requires_grad, "a view")  # PyTorch takes one that no plan has to know of
    require(current_graph().is_grad_enabled or not x.requires_grad, "a view that autograd does not follow")
    # A real view is made by `as_strided`, which would spread a gradient over all the places that share its memory.
    require(is_deferred(x) or not _may_overlap(x), "a view of repeated values")
    return x


def _may_overlap(x: Value) -> bool:
    reach = 1
    for dim in reversed(x.order()):
        if x.shape[dim] != 1 and x.strides[dim] < reach:
            return True
        reach += (x.shape[dim] - 1) * x.strides[dim]
    return False


def dimensions(x: Value, dim: Any) -> tuple[int, ...]:
    """From one or several, or from None for all. They rise."""
    if dim is None:
        return tuple(range(x.dim()))
    dims = sorted(dimension(each, x.dim()) for each in (dim if isinstance(dim, tuple | list) else [dim]))
    require(0 < len(dims) == len(set(dims)), WRONG_SHAPES)
    return tuple(dims)


def _with_strides(x: Value, shape: Shape, strides: Shape) -> Value:
    """For a view that only adds or drops dimensions of size 1."""
    view = Reshape(shape)(x)
    view.strides = strides
    return view


def _view(may_copy: bool, input: Value, *sizes: Any, shape: Any = None) -> Value:
    new = list(sizes_of(sizes if shape is None else (shape,)))
    unknown = [dim for dim, size in enumerate(new) if size == -1]
    require(len(unknown) < 2 and all(size > 0 or size == -1 for size in new), WRONG_SHAPES)
    for dim in unknown:
        new[dim] = input.numel() // math.prod(replaced(new, dim))
    require(math.prod(new) == viewable(input).numel(), WRONG_SHAPES)
    if reshaped_strides(input.shape, input.strides, tuple(new)) is None:
        require(may_copy, WRONG_SHAPES)
        input = compact(input)
    return Reshape(tuple(new))(input)


def compact(x: Value) -> Value:
    require(x.dtype is torch.float32, NO_KERNEL)
    result: Value = Compact()(x)
    return result


def _flatten(input: Value, start_dim: Any = 0, end_dim: Any = -1) -> Value:
    shape = input.shape or (1,)
    first, last = dimension(start_dim, len(shape)), dimension(end_dim, len(shape))
    require(first <= last, WRONG_SHAPES)
    if first == last and input.dim():
        return input
    return _view(True, input, *shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :])


def _unflatten(input: Value, dim: Any, sizes: Any) -> Value:
    require(sizes, WRONG_SHAPES)
    return _view(False, input, replaced(input.shape, dimension(dim, input.dim()), *sizes_of((sizes,))))


def _permute(input: Value, *order: Any, dims: Any = None) -> Value:
    order = tuple(dimension(dim, input.dim()) for dim in sizes_of(order if dims is None else (dims,)))
    require(sorted(order) == list(range(input.dim())), WRONG_SHAPES)
    return Permute(order)(viewable(input))


def _transpose(input: Value, dim0: Any, dim1: Any) -> Value:
    return transpose(viewable(input), dimension(dim0, input.dim()), dimension(dim1, input.dim()))


def _transpose_matrix(input: Value) -> Value:
    require(input.dim() <= 2, NO_KERNEL)
    return _transpose(input, 0, -1)


def _movedim(input: Value, source: Any, destination: Any) -> Value:
    order = list(range(input.dim()))
    order.insert(dimension(destination, input.dim()), order.pop(dimension(source, input.dim())))
    return _permute(input, order)


def _squeeze(input: Value, dim: Any = None) -> Value:
    asked = dimensions(input, dim)
    kept = [at for at, size in enumerate(input.shape) if at not in asked or size != 1]
    return _with_strides(viewable(input), *(tuple(each[at] for at in kept) for each in (input.shape, input.strides)))


def unsqueeze(input: Value, dim: Any) -> Value:
    at, shape, strides = dimension(dim, input.dim() + 1), input.shape, input.strides
    stride = shape[at] * strides[at] if at < len(shape) else 1
    return _with_strides(viewable(input), (*shape[:at], 1, *shape[at:]), (*strides[:at], stride, *strides[at:]))


def _expanded(x: Value, shape: Shape) -> Value:
    require(all(size > 0 for size in shape) and broadcast_shape(x.shape, shape) == shape, WRONG_SHAPES)
    view = Expand(shape)(x)
    strides = list(view.strides)
    for dim in reversed(range(len(shape) - x.dim())):  # PyTorch gives a new dimension of size 1 a stride
        if shape[dim] == 1 and x.dim():
            strides[dim] = shape[dim + 1] * strides[dim + 1]
    view.strides = tuple(strides)
    return view


def _expand(input: Value, *sizes: Any, size: Any = None) -> Value:
    new = sizes_of(sizes if size is None else (size,))
    own = (0,) * (len(new) - input.dim()) + input.shape
    return _expanded(viewable(input), tuple(old if each == -1 else each for each, old in zip(new, own, strict=True)))


def _broadcast_tensors(*tensors: Value) -> tuple[Value, ...]:
    require(any(is_deferred(each) or each.requires_grad for each in tensors), "a view")
    shape = broadcast_shape(*(each.shape for each in tensors))
    for each in tensors:
        if each.dtype is torch.int64 and each.shape != shape and not is_deferred(each):
            # Deferred whole numbers pass through floats.
            check_each_time(_native.is_in_range, [each], -LONGEST, LONGEST, NOTHING)
    return tuple(
        each if each.shape == shape else _expanded(viewable(each) if each.requires_grad else each, shape)
        for each in tensors
    )


def _narrow(input: Value, dim: Any, start: Any, length: Any) -> Value:
    dim = dimension(dim, input.dim())
    require(is_integer(start) and is_integer(length), NO_KERNEL)
    start = start + input.shape[dim] if start < 0 else start
    require(start >= 0 and length > 0 and start + length <= input.shape[dim], WRONG_SHAPES)
    return Slice(dim, start, length)(viewable(input))


def select(input: Value, dim: Any, index: Any) -> Value:
    dim = dimension(dim, input.dim())
    return _with_strides(_narrow(input, dim, index, 1), replaced(input.shape, dim), replaced(input.strides, dim))


def _split(
    tensor: Value, split_size: Any = None, dim: Any = 0, split_size_or_sections: Any = None
) -> tuple[Value, ...]:
    sizes = split_size_or_sections if split_size is None else split_size
    length = tensor.shape[dimension(dim, tensor.dim())]
    if is_integer(sizes):
        require(sizes > 0, WRONG_SHAPES)
        sizes = [sizes] * int(length // sizes) + [length % sizes] * bool(length % sizes)
    require(sum(sizes) == length, WRONG_SHAPES)
    return tuple(_narrow(tensor, dim, sum(sizes[:at]), size) for at, size in enumerate(sizes))


def _chunk(input: Value, chunks: Any, dim: Any = 0) -> tuple[Value, ...]:
    require(is_integer(chunks) and chunks > 0, WRONG_SHAPES)
    return _split(input, -(-input.shape[dimension(dim, input.dim())] // chunks), dim)


def _unbind(input: Value, dim: Any = 0) -> tuple[Value, ...]:
    return tuple(select(input, dim, index) for index in range(viewable(input).shape[dimension(dim, input.dim())]))


def _diagonal(input: Value) -> Value:
    rows, columns = input.shape
    return Slice(0, 0, min(rows, columns), columns + 1)(_view(False, input, -1))


def _require_gradient(input: Value, requires_grad: Any = True) -> Value:
    require(is_deferred(input) and input.requires_grad and requires_grad is True, NO_KERNEL)
    return input


def _detach(input: Value) -> Value:
    require(is_deferred(input), "a view")
    return detach(input)


SPELLINGS: Spellings = [
    (partial(_view, False), spellings("view")),
    (partial(_view, True), spellings("reshape")),
    (lambda input, other: _view(False, input, other.shape), spellings("view_as")),
    (lambda input, other: _view(True, input, other.shape), spellings("reshape_as")),
    (_flatten, spellings("flatten")),
    (lambda input: _view(False, input if input.is_contiguous() else compact(input), -1), spellings("ravel")),
    (_unflatten, spellings("unflatten")),
    (_permute, spellings("permute")),
    (_transpose, spellings("transpose swapaxes")),
    (_transpose_matrix, [*spellings("t"), *getters("T")]),
    (lambda input: _transpose(input, -2, -1), getters("mT")),
    (_movedim, spellings("movedim")),
    (_squeeze, spellings("squeeze")),
    (unsqueeze, spellings("unsqueeze")),
    (_expand, spellings("expand broadcast_to")),
    (lambda input, other: _expand(input, other.shape), spellings("expand_as")),
    (_broadcast_tensors, [torch.broadcast_tensors]),
    (_narrow, spellings("narrow")),
    (select, spellings("select")),
    (_split, spellings("split split_with_sizes")),
    (_chunk, spellings("chunk")),
    (_unbind, spellings("unbind")),
    (_diagonal, spellings("diagonal")),
    (_require_gradient, spellings("requires_grad_")),
    (_detach, [*spellings("detach"), *getters("data")]),
]
