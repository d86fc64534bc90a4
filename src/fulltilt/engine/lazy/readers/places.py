"""Calls that move, mask or accumulate values by their places along a dimension."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fulltilt.engine.fallback import NO_KERNEL, WRONG_SHAPES, require
from fulltilt.engine.graph.shapes import strides_in
from fulltilt.engine.graph.symbols import is_integer
from fulltilt.engine.graph.terms import Term, affine, select
from fulltilt.engine.graph.values import Value
from fulltilt.engine.lazy import strides
from fulltilt.engine.lazy.calls import spellings
from fulltilt.engine.lazy.readers.arguments import (
    Spellings,
    dimension,
    is_deferred,
    made_each_time,
    require_floats,
    sizes_of,
)
from fulltilt.engine.lazy.readers.indexing import take
from fulltilt.engine.lazy.readers.views import compact, dimensions
from fulltilt.engine.ops import formulas
from fulltilt.engine.ops.formulas import Formula, each
from fulltilt.engine.ops.indexing import LONGEST
from fulltilt.engine.ops.views import Overlay, Slice, reshape, unsqueeze

MOST_VALUES = 262_144  # for more, PyTorch's own kernels gain what a cut in the plan costs


def _require_worth_it(x: Value, most: float = MOST_VALUES) -> None:
    require_floats(x)
    require(is_deferred(x) or x.requires_grad, NO_KERNEL)
    require(x.numel() <= most, "too large to gain")


def _places(length: int) -> Value:
    return made_each_time(_count_to, Value((length,), torch.int64, False), (), length)


def _count_to(length: float) -> Tensor:
    return torch.arange(int(length), device="cpu")


def _moved(x: Value, dim: int, step: int, first: int) -> Value:
    """It reads from `first` on. A negative place counts from the end."""
    return take(x, dim, each(lambda place: affine(place, step, first), _places(x.shape[dim]), dtype=torch.int64))


def _flip(input: Value, *given: Any, dims: Any = None) -> Value:
    _require_worth_it(x := input)
    for dim in dimensions(input, sizes_of(given if dims is None else (dims,))):
        x = _moved(x, dim, -1, -1)
    x.strides = strides.like_input(x.shape, input)
    return x


def _roll(input: Value, shifts: Any, dims: Any = None) -> Value:
    _require_worth_it(input, LONGEST - 1)
    x = reshape(input, (input.numel(),)) if dims is None else input
    shifts = sizes_of((shifts,))
    require(shifts, WRONG_SHAPES)
    for shift, given in zip(shifts, (0,) if dims is None else sizes_of((dims,)), strict=True):
        dim = dimension(given, x.dim())
        x = _moved(x, dim, 1, -(shift % x.shape[dim]))
    x = reshape(x, input.shape)
    x.strides = strides_in(x.shape) if dims is None else strides.of_concatenation(x.shape, [input])
    return x


def _triangle(keeps: Callable[[Term, Any], Term], input: Value, diagonal: Any = 0) -> Value:
    _require_worth_it(input)
    require(input.dim() >= 2 and is_integer(diagonal), WRONG_SHAPES)
    rows, columns = map(_places, input.shape[-2:])
    return each(lambda x, row, column: select(keeps(column - row, diagonal), x, 0), input, unsqueeze(rows, 1), columns)


def _running(combine: Formula, input: Value, dim: Any) -> Value:
    """Each round doubles how far back a value reaches."""
    _require_worth_it(input)
    dim = dimension(dim, input.dim())
    x, length, reach = compact(input), input.shape[dim], 1
    while reach < length:
        earlier, later = (Slice(dim, start, length - reach) for start in (0, reach))
        x, reach = Overlay((later,))(x, combine(earlier(x), later(x))), 2 * reach
    return x


SPELLINGS: Spellings = [
    (_flip, spellings("flip")),
    (_roll, spellings("roll")),
    (partial(_triangle, Term.__le__), spellings("tril")),
    (partial(_triangle, Term.__ge__), spellings("triu")),
    (partial(_running, formulas.SUM), spellings("cumsum")),
    (partial(_running, formulas.PRODUCT), spellings("cumprod")),
]
