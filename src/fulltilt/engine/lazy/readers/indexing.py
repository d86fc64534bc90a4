"""Indexing and assignment, embeddings, gathers and scatters."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fulltilt import _native
from fulltilt.engine.fallback import NO_KERNEL, WRONG_SHAPES, require
from fulltilt.engine.graph.shapes import Shape, broadcast_shape, replaced, strides_in
from fulltilt.engine.graph.symbols import is_integer
from fulltilt.engine.graph.terms import equal, maximum
from fulltilt.engine.graph.terms import select as choose
from fulltilt.engine.graph.values import Value
from fulltilt.engine.lazy import strides
from fulltilt.engine.lazy.calls import spellings
from fulltilt.engine.lazy.readers.arguments import (
    Spellings,
    check_each_time,
    dimension,
    made_each_time,
    number,
    overwrite,
    require_floats,
)
from fulltilt.engine.lazy.readers.pointwise import masked_fill
from fulltilt.engine.lazy.readers.views import select, unsqueeze, viewable
from fulltilt.engine.ops.formulas import MOST_FILLED, Fill, each, times
from fulltilt.engine.ops.indexing import LONGEST, NOTHING, Gather, ScatterAdd
from fulltilt.engine.ops.reductions import Extreme
from fulltilt.engine.ops.views import Overlay, Reshape, Slice, View, expand, reshape


def checked_indices(indices: Value, length: int, least: int = 0, ignored: int = NOTHING) -> Value:
    """PyTorch runs the call, and raises its error, whenever one is out of range."""
    require(type(indices) is Value and indices.dtype is torch.int64 and length < LONGEST, NO_KERNEL)
    source = indices
    while source.node is not None and isinstance(source.node.op, View):
        source = source.node.inputs[0]
    if source.node is not None and type(source.node.op) is Extreme:
        require(source.node.inputs[0].shape[source.node.op.dim] <= length, WRONG_SHAPES)
    else:
        check_each_time(_native.is_in_range, [source], least, length, ignored)
    return indices


def _fresh(x: Value, shape: Shape) -> Value:
    """A contiguous tensor that shares no memory."""
    result = reshape(x, shape)
    result.base, result.strides, result.offset = None, strides_in(shape), 0
    return result


def _along(indices: Value, dim: int, rank: int) -> Value:
    return reshape(indices, replaced((1,) * rank, dim, indices.numel()))


def take(x: Value, dim: int, indices: Value, **options: Any) -> Value:
    """Indices of any shape take the place of one dimension."""
    require_floats(x)
    return _fresh(Gather(dim, **options)(x, _along(indices, dim, x.dim())), replaced(x.shape, dim, *indices.shape))


def _index_select(input: Value, dim: Any, index: Value) -> Value:
    dim = dimension(dim, input.dim())
    require(index.dim() == 1, WRONG_SHAPES)
    return take(input, dim, checked_indices(index, input.shape[dim]))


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
    return take(weight, 0, checked_indices(input, rows), frozen=padding_idx and padding_idx % rows)


def _gather(input: Value, dim: Any, index: Value) -> Value:
    require_floats(input)
    dim = dimension(dim, input.dim())
    require(replaced(input.shape, dim) == replaced(index.shape, dim) and input.dim() == index.dim(), NO_KERNEL)
    return Gather(dim)(input, checked_indices(index, input.shape[dim]))


def _take_along_dim(input: Value, indices: Value, dim: Any) -> Value:
    dim = dimension(dim, input.dim())
    require(input.dim() == indices.dim(), WRONG_SHAPES)
    others = broadcast_shape(*(replaced(each.shape, dim, 1) for each in (input, indices)))
    source, places = (expand(each, replaced(others, dim, each.shape[dim])) for each in (input, indices))
    return _gather(source, dim, places)


def _unless_zeros(base: Value) -> Value | None:
    return None if base.node is not None and type(base.node.op) is Fill and base.node.op.number == 0 else base


def _scatter_reduce(
    input: Value, dim: Any, index: Value, src: Value, reduce: str = "sum", *, include_self: bool = True
) -> Value:
    require_floats(input, src)
    dim = dimension(dim, input.dim())
    require(index.shape == src.shape == replaced(input.shape, dim, src.shape[dim]), NO_KERNEL)
    require(reduce in ("sum", "mean") and src.shape[dim] < LONGEST, NO_KERNEL)
    scatter, index = ScatterAdd(dim, input.shape[dim]), checked_indices(index, input.shape[dim])
    counts = scatter(None, index, Fill(src.shape, 1.0)())
    sums = scatter(
        _unless_zeros(input) if include_self else each(lambda x, n: choose(equal(n, 0), x, 0), input, counts),
        index,
        src,
    )
    return sums if reduce == "sum" else each(lambda x, n: x / maximum(n + int(include_self), 1), sums, counts)


def _index_add(input: Value, dim: Any, index: Value, source: Value, *, alpha: Any = 1) -> Value:
    require_floats(input, source)
    dim = dimension(dim, input.dim())
    require(index.dim() == 1 and replaced(input.shape, dim, *index.shape) == source.shape, WRONG_SHAPES)
    places = _along(checked_indices(index, input.shape[dim]), dim, input.dim())
    return ScatterAdd(dim, input.shape[dim])(
        _unless_zeros(input), places, source if alpha == 1 else times(number(alpha))(source)
    )


def _in_place(reader: Callable[..., Value], input: Value, *args: Any, **kwargs: Any) -> Value:
    require(all(each is not input for each in (*args, *kwargs.values())), "it reads what it writes")
    return overwrite(input, reader(input, *args, **kwargs))


def _sliced(x: Value, dim: int, where: slice) -> Value:
    length, step = x.shape[dim], 1 if where.step is None else where.step
    require(all(end is None or is_integer(end) for end in (where.start, where.stop)) and is_integer(step), NO_KERNEL)

    def place(end: int | None, default: int) -> int:
        return default if end is None else max(0, end + length) if end < 0 else min(end, length)

    start, stop = place(where.start, 0), place(where.stop, length)
    require(step > 0 and stop > start, "it has no values")
    is_whole = where.start is None and where.stop is None and step == 1
    return x if is_whole else Slice(dim, start, (stop - start + step - 1) // step, step)(viewable(x))


def _listed(places: list[int], length: int) -> Value:
    require(places and all(is_integer(each) and -length <= each < length for each in places), NO_KERNEL)
    return made_each_time(_as_indices, Value((len(places),), torch.int64, False), (), *places)


def _as_indices(*places: float) -> Tensor:
    return torch.tensor(list(map(int, places)), device="cpu")


def _located(input: Value, index: Any) -> tuple[Value, dict[int, Any]]:
    """The view that the basic indices give, and the other indices by their dimensions in it."""
    items = list(index) if type(index) is tuple else [index]
    taken = sum(item is not None and item is not ... for item in items)
    require(taken <= input.dim() and sum(item is ... for item in items) <= 1, WRONG_SHAPES)
    x, dim, others = input, 0, {}
    for item in items:
        if item is ...:
            dim += input.dim() - taken
        elif is_integer(item):
            x = select(x, dim, item)
        else:
            if item is None or type(item) is slice:
                x = unsqueeze(x, dim) if item is None else _sliced(x, dim, item)
            else:
                others[dim] = item
            dim += 1
    return x, others


def _getitem(input: Value, index: Any) -> Value:
    x, others = _located(input, index)
    if not others:
        return x if x is not input else Reshape(x.shape)(viewable(x))
    (dim, first), *more = others.items()
    length, end, indices = x.shape[dim], dim + len(others), list(others.values())
    if more:
        ((next_dim, second),), columns = more, x.shape[dim + 1]
        require(next_dim == dim + 1 and length * columns < LONGEST, NO_KERNEL)
        pair = checked_indices(first, length), checked_indices(second, columns)
        places = each(lambda row, column: row * columns + column, *pair, dtype=torch.int64)
        result = take(reshape(x, (*x.shape[:dim], length * columns, *x.shape[end:])), dim, places)
    else:
        indices = [places := _listed(first, length) if type(first) is list else checked_indices(first, length, -length)]
        result = take(x, dim, places)
    require(all(each.dim() for each in indices), NO_KERNEL)  # PyTorch takes such a one for a number, and gives a view
    # PyTorch's loop sees the source stand still along the indices' dimensions, and the indices along all others.
    still = Value(result.shape, x.dtype, False, (*x.strides[:dim], *(0,) * places.dim(), *x.strides[end:]))
    after = (1,) * (x.dim() - end)
    moving = [Value((*each.shape, *after), each.dtype, False, (*each.strides, *after)) for each in indices]
    result.strides = strides.of_elementwise(result.shape, still, *moving)
    return result


def _setitem(input: Value, index: Any, value: Any) -> Value:
    """Python drops the result."""
    require_floats(input, value if type(value) is Value else None)
    if type(index) is Value:
        require(index.dtype is torch.bool and index.shape == input.shape[: index.dim()], NO_KERNEL)
        return masked_fill(input, reshape(index, index.shape + (1,) * (input.dim() - index.dim())), value)
    # Each assignment copies the whole, and many are likely to follow.
    require(_unless_zeros(input) is not None or input.numel() <= MOST_FILLED, "it fills a large buffer")
    x, others = _located(input, index)
    part = value if type(value) is Value else Fill((), number(value))()
    padded = (1,) * (part.dim() - x.dim()) + x.shape
    require(not others and broadcast_shape(part.shape, padded) == padded, NO_KERNEL)
    part, views = reshape(part, part.shape[len(padded) - x.dim() :]), list[View]()
    while x is not input and x.node is not None:
        views.insert(0, x.node.op)
        (x,) = x.node.inputs
    return Overlay(tuple(views))(input, part)


_SCATTERS: dict[str, Callable[..., Value]] = {
    "scatter_add": _scatter_reduce,
    "scatter_reduce": _scatter_reduce,
    "index_add": _index_add,
}

SPELLINGS: Spellings = [
    (_getitem, [Tensor.__getitem__]),
    (partial(_in_place, _setitem), [Tensor.__setitem__]),
    (_index_select, spellings("index_select")),
    (_embedding, [F.embedding]),
    (_gather, spellings("gather")),
    (_take_along_dim, spellings("take_along_dim")),
    *((reader, spellings(name)) for name, reader in _SCATTERS.items()),
    *((partial(_in_place, reader), spellings(f"{name}_")) for name, reader in _SCATTERS.items()),
]
