"""Indexing, embeddings, gathers and scatters."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fulltilt import _native
from fulltilt.engine.fallback import NO_KERNEL, WRONG_SHAPES, require
from fulltilt.engine.graph.shapes import Shape, replaced, strides_in
from fulltilt.engine.graph.symbols import is_integer
from fulltilt.engine.graph.values import Value
from fulltilt.engine.lazy.calls import spellings
from fulltilt.engine.lazy.readers.arguments import Spellings, check_each_time, dimension, overwrite, require_floats
from fulltilt.engine.lazy.readers.views import select, unsqueeze, viewable
from fulltilt.engine.ops.formulas import each
from fulltilt.engine.ops.indexing import LONGEST, NOTHING, Gather, ScatterAdd
from fulltilt.engine.ops.reductions import Extreme
from fulltilt.engine.ops.views import Reshape, Slice, View, reshape


def checked_indices(indices: Any, length: int, least: int = 0, ignored: int = NOTHING) -> Value:
    """PyTorch runs the call, and raises its error, whenever one is out of range."""
    require(type(indices) is Value and indices.dtype is torch.int64 and length < LONGEST, NO_KERNEL)
    source = indices
    while source.node is not None and isinstance(source.node.op, View):
        source = source.node.inputs[0]
    if source.node is not None and type(source.node.op) is Extreme:
        require(source.node.inputs[0].shape[source.node.op.dim] <= length, WRONG_SHAPES)
    else:
        check_each_time(_native.is_in_range, [source], least, length, ignored)
    return indices  # type: ignore[no-any-return]


def _fresh(x: Value, shape: Shape) -> Value:
    """A contiguous tensor that shares no memory."""
    result = reshape(x, shape)
    result.base, result.strides, result.offset = None, strides_in(shape), 0
    return result


def _along(indices: Value, dim: int, rank: int) -> Value:
    return reshape(indices, replaced((1,) * rank, dim, indices.numel()))


def _take(x: Value, dim: int, indices: Value, **options: Any) -> Value:
    """Indices of any shape take the place of one dimension."""
    require_floats(x)
    return _fresh(Gather(dim, **options)(x, _along(indices, dim, x.dim())), replaced(x.shape, dim, *indices.shape))


def _index_select(input: Value, dim: Any, index: Value) -> Value:
    dim = dimension(dim, input.dim())
    require(index.dim() == 1, WRONG_SHAPES)
    return _take(input, dim, checked_indices(index, input.shape[dim]))


def _embedding(
    input: Value,
    weight: Value,
    padding_idx: Any = None,
    max_norm: Any = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Value:
    require(max_norm is None and not (scale_grad_by_freq or sparse) and weight.dim() == 2, NO_KERNEL)
    rows = weight.shape[0]
    require(padding_idx is None or (is_integer(padding_idx) and -rows <= padding_idx < rows), WRONG_SHAPES)
    return _take(weight, 0, checked_indices(input, rows), frozen=padding_idx and padding_idx % rows)


def _gather(input: Value, dim: Any, index: Value) -> Value:
    require_floats(input)
    dim = dimension(dim, input.dim())
    require(replaced(input.shape, dim) == replaced(index.shape, dim) and input.dim() == index.dim(), NO_KERNEL)
    result: Value = Gather(dim)(input, checked_indices(index, input.shape[dim]))
    return result


def _scatter_add(in_place: bool, input: Value, dim: Any, index: Value, src: Value) -> Value:
    require_floats(input, src)
    dim = dimension(dim, input.dim())
    require(index.shape == src.shape and replaced(input.shape, dim, src.shape[dim]) == src.shape, NO_KERNEL)
    return _added(in_place, input, dim, checked_indices(index, input.shape[dim]), src)


def _index_add(in_place: bool, input: Value, dim: Any, index: Value, source: Value) -> Value:
    require_floats(input, source)
    dim = dimension(dim, input.dim())
    require(index.dim() == 1 and replaced(input.shape, dim, *index.shape) == source.shape, WRONG_SHAPES)
    return _added(in_place, input, dim, _along(checked_indices(index, input.shape[dim]), dim, input.dim()), source)


def _added(in_place: bool, base: Value, dim: int, indices: Value, values: Value) -> Value:
    return overwrite(base, ScatterAdd(dim, base.shape[dim])(base, indices, values), in_place)


def _sliced(x: Value, dim: int, where: slice) -> Value:
    length, step = x.shape[dim], 1 if where.step is None else where.step
    require(all(end is None or is_integer(end) for end in (where.start, where.stop)) and is_integer(step), NO_KERNEL)

    def place(end: Any, default: int) -> int:
        return default if end is None else max(0, end + length) if end < 0 else min(end, length)  # type: ignore[no-any-return]

    start, stop = place(where.start, 0), place(where.stop, length)
    require(step > 0 and stop > start, "it has no values")
    is_whole = where.start is None and where.stop is None and step == 1
    result: Value = x if is_whole else Slice(dim, start, (stop - start + step - 1) // step, step)(viewable(x))
    return result


def _getitem(input: Value, index: Any) -> Value:
    items = list(index) if type(index) is tuple else [index]
    taken = sum(item is not None and item is not ... for item in items)
    require(taken <= input.dim() and sum(item is ... for item in items) <= 1, WRONG_SHAPES)
    x, dim, tensors = input, 0, []
    for item in items:
        if item is ...:
            dim += input.dim() - taken
        elif is_integer(item):
            x = select(x, dim, item)
        else:
            if type(item) is Value:
                tensors.append((dim, item))
            else:
                require(item is None or type(item) is slice, NO_KERNEL)
                x = unsqueeze(x, dim) if item is None else _sliced(x, dim, item)
            dim += 1
    if not tensors:
        return x if x is not input else Reshape(x.shape)(viewable(x))  # type: ignore[no-any-return]
    # The result's strides follow those of both, which is simple only while they are contiguous.
    require(x.is_contiguous() and all(each.dim() and each.is_contiguous() for _, each in tensors), NO_KERNEL)
    (dim, first), *others = tensors
    if not others:
        return _take(x, dim, checked_indices(first, x.shape[dim], -x.shape[dim]))
    ((next_dim, second),) = others
    rows, columns = x.shape[dim], x.shape[next_dim]
    require(next_dim == dim + 1 and rows * columns < LONGEST, NO_KERNEL)
    pair = checked_indices(first, rows), checked_indices(second, columns)
    places = each(lambda row, column: row * columns + column, *pair, dtype=torch.int64)
    return _take(reshape(x, (*x.shape[:dim], rows * columns, *x.shape[dim + 2 :])), dim, places)


SPELLINGS: Spellings = [
    (_getitem, [Tensor.__getitem__]),
    (_index_select, spellings("index_select")),
    (_embedding, [F.embedding]),
    (_gather, spellings("gather")),
    (partial(_scatter_add, False), spellings("scatter_add")),
    (partial(_scatter_add, True), spellings("scatter_add_")),
    (partial(_index_add, False), spellings("index_add")),
    (partial(_index_add, True), spellings("index_add_")),
]
