"""Sums, means, spreads, norms, extremes and softmax."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fulltilt.engine import internals
from fulltilt.engine.fallback import NO_KERNEL, WRONG_SHAPES, require
from fulltilt.engine.graph import terms
from fulltilt.engine.graph.shapes import broadcast_shape, strides_in
from fulltilt.engine.graph.values import Value
from fulltilt.engine.lazy.calls import spellings
from fulltilt.engine.lazy.readers.arguments import Spellings, dimension, is_deferred, number, require_floats
from fulltilt.engine.lazy.readers.pointwise import add, extreme_of_two, subtract
from fulltilt.engine.lazy.readers.views import dimensions
from fulltilt.engine.ops import formulas
from fulltilt.engine.ops.formulas import each
from fulltilt.engine.ops.indexing import LONGEST
from fulltilt.engine.ops.reductions import LOG_SOFTMAX, SOFTMAX, Extreme, Softmax, Sum
from fulltilt.engine.ops.views import detach, expand, reshape, transpose, unsqueeze

Dims = tuple[int, ...]

MOST_DIFFERENCES = 1_000_000
_BY_PRODUCT_IF_LARGE = "use_mm_for_euclid_dist_if_necessary"


def _dropped(x: Value, dims: Dims, keepdim: Any) -> Value:
    require(isinstance(keepdim, bool), NO_KERNEL)
    return x if keepdim else reshape(x, [size for dim, size in enumerate(x.shape) if dim not in dims])


def _reduction(reduce: Callable[[Value, Dims], Value]) -> Callable[..., Value]:
    """The reader for a function that takes a float tensor and some of its dimensions, and keeps them."""

    def read(input: Value, dim: Any = None, keepdim: Any = False, *, dtype: Any = None) -> Value:
        require_floats(input)
        require(dtype in (None, torch.float32), NO_KERNEL)
        dims = dimensions(input, dim)
        return _dropped(reduce(input, dims), dims, keepdim)

    return read


def total(x: Value, dims: Dims | None = None, is_mean: bool = False) -> Value:
    """It keeps the dimensions, unless none are given."""
    result = Sum(dimensions(x, None) if dims is None else dims, is_mean)(x)
    return reshape(result, ()) if dims is None else result


def _sum(input: Value, dim: Any = None, keepdim: Any = False, **options: Any) -> Value:
    if input.dtype is not torch.bool:
        return _reduction(total)(input, dim, keepdim, **options)
    return _count(lambda count: count * 1.0, torch.int64, input, dim, keepdim, **options)


def _count(write: Callable[..., Any], dtype: torch.dtype, input: Value, dim: Any = None, keepdim: Any = False) -> Value:
    require(input.dtype is torch.bool and is_deferred(input) and input.numel() < LONGEST, NO_KERNEL)
    dims = dimensions(input, dim)
    return _dropped(each(write, total(input, dims), dtype=dtype), dims, keepdim)


def _all(input: Value, dim: Any = None, keepdim: Any = False) -> Value:
    size = math.prod(input.shape[each] for each in dimensions(input, dim))
    return _count(lambda count: terms.equal(count, size), torch.bool, input, dim, keepdim)


def _spread(
    takes_root: bool,
    input: Value,
    dim: Any = None,
    unbiased: Any = None,
    keepdim: Any = False,
    *,
    correction: Any = None,
) -> Value:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    require((unbiased is None or correction is None) and isinstance(unbiased, bool | None), NO_KERNEL)
    lost = number(correction) if correction is not None else int(unbiased is not False)

    def reduce(x: Value, dims: Dims) -> Value:
        freedom = math.prod(x.shape[dim] for dim in dims) - lost
        require(freedom > 0, "it has too few values")
        # The deviations add up to zero, so the mean adds nothing to the first derivative. It does to the second.
        squares = formulas.SQUARE(formulas.DIFFERENCE(x, total(x, dims, is_mean=True)))
        variance = formulas.over(freedom)(total(squares, dims))
        return formulas.LENGTH(variance) if takes_root else variance

    return _reduction(reduce)(input, dim, keepdim)


def length(x: Value, dims: Dims) -> Value:
    return formulas.LENGTH(total(formulas.SQUARE(x), dims))


def _norm(
    input: Value, p: Any = "fro", dim: Any = None, keepdim: Any = False, out: Any = None, dtype: Any = None
) -> Value:
    require(out is None and (p in (1, 2) or (p == "fro" and not isinstance(dim, tuple | list))), NO_KERNEL)
    return _reduction(length if p != 1 else lambda x, dims: total(each(abs, x), dims))(input, dim, keepdim, dtype=dtype)


def _vector_norm(x: Value, ord: Any = 2, dim: Any = None, keepdim: Any = False, *, dtype: Any = None) -> Value:
    return _norm(x, number(ord), dim, keepdim, None, dtype)


def _linalg_norm(input: Value, ord: Any = None, dim: Any = None, keepdim: Any = False, *, dtype: Any = None) -> Value:
    count = len(dimensions(input, dim))
    require(count == 1 or (ord is None and (dim is None or count == 2)), "a matrix norm")
    return _vector_norm(input, 2 if ord is None else ord, dim, keepdim, dtype=dtype)


def pairwise_distance(x1: Value, x2: Value, p: Any = 2, eps: Any = 1e-6, keepdim: Any = False) -> Value:
    require_floats(x1, x2)
    return _vector_norm(add(subtract(x1, x2), eps), p, -1, keepdim)


def _all_distances(x1: Value, x2: Value, p: Any = 2.0, compute_mode: str = _BY_PRODUCT_IF_LARGE) -> Value:
    require_floats(x1, x2)
    require(min(x1.dim(), x2.dim()) >= 2 and x1.shape[-1] == x2.shape[-1], WRONG_SHAPES)
    require(compute_mode in (_BY_PRODUCT_IF_LARGE, "donot_use_mm_for_euclid_dist"), NO_KERNEL)
    differences = formulas.DIFFERENCE(unsqueeze(x1, x1.dim() - 1), unsqueeze(x2, x2.dim() - 2))
    require(differences.numel() <= MOST_DIFFERENCES, "PyTorch's matrix product is quicker")
    return _vector_norm(differences, p, -1)


def _bound(largest: bool, x: Value, dims: Dims) -> Value:
    """Without a gradient."""
    x, shape = detach(x), [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    if len(dims) == x.dim():
        x, dims = reshape(x, (x.numel(),)), (0,)
    for dim in dims:
        x = Extreme(dim, largest)(x)[0]
    return reshape(x, shape)


def _extreme_value(largest: bool, x: Value, dims: Dims, is_tied: Callable[..., terms.Term] = terms.equal) -> Value:
    """Ties share the gradient."""
    bound = _bound(largest, x, dims)
    if not x.requires_grad:
        return bound
    ties = total(each(is_tied, detach(x), bound), dims)
    # Zeros that carry the gradient, also where the bound is infinite.
    carrier = formulas.Formula(
        lambda *_: terms.as_term(0.0), slopes=lambda g, y, x, bound, ties: [g / ties * is_tied(x, bound), None, None]
    )
    return formulas.SUM(bound, total(carrier(x, bound, ties), dims))


def _is_same(x: terms.Term, bound: terms.Term) -> terms.Term:
    """To `max`, though not to `amax`, NaNs tie with each other."""
    return terms.select(terms.equal(x, x), terms.equal(x, bound), 1)


def _extreme(largest: bool, input: Value, dim: Any = None, keepdim: Any = False, *, other: Any = None) -> Any:
    if type(dim) is Value or other is not None:
        return extreme_of_two(largest, input, dim if other is None else other)
    if dim is None:
        return _reduction(partial(_extreme_value, largest, is_tied=_is_same))(input)
    require_floats(input)
    dim = dimension(dim, input.dim())
    require(input.shape[dim] < LONGEST, NO_KERNEL)
    results: Any = [_dropped(each, (dim,), keepdim) for each in Extreme(dim, largest)(input)]
    return (torch.return_types.max if largest else torch.return_types.min)(results)


def _place_of_extreme(largest: bool, input: Value, dim: Any = None, keepdim: Any = False) -> Value:
    if dim is None:
        require(keepdim is False, NO_KERNEL)
        input, dim = reshape(input, (input.numel(),)), 0
    places: Value = _extreme(largest, detach(input), dimension(dim, input.dim()), keepdim)[1]
    return places


def _log_sum_exp(x: Value, dims: Dims) -> Value:
    shift = each(lambda bound: terms.select(abs(bound) < math.inf, bound, 0), _bound(True, x, dims))
    sums = total(each(lambda x, shift: terms.exp(x - shift), x, shift), dims)
    return each(lambda sums, shift: terms.log(sums) + shift, sums, shift)


def softmax(op: Softmax, input: Value, dim: Any = None, dtype: Any = None, _stacklevel: Any = None) -> Value:
    require_floats(input)
    require(dtype in (None, torch.float32), NO_KERNEL)
    dim = dimension(dim, input.dim())
    result = op(input) if dim == input.dim() - 1 else transpose(op(transpose(input, dim)), dim)
    result.strides = strides_in(result.shape)
    return result


def _cosine_similarity(x1: Value, x2: Value, dim: Any = 1, eps: Any = 1e-8) -> Value:
    require_floats(x1, x2)
    require(number(eps) >= 0, NO_KERNEL)
    x1, x2 = (expand(x, broadcast_shape(x1.shape, x2.shape)) for x in (x1, x2))
    dims = (dimension(dim, x1.dim()),)
    # PyTorch raises a short length to `eps` behind autograd's back.
    at_least = formulas.Formula(lambda x: terms.maximum(x, eps), slopes=lambda g, y, x: [g])
    units = [formulas.QUOTIENT(x, at_least(length(x, dims))) for x in (x1, x2)]
    return _dropped(total(formulas.PRODUCT(*units), dims), dims, False)


SPELLINGS: Spellings = [
    (_sum, spellings("sum")),
    (_reduction(partial(total, is_mean=True)), spellings("mean")),
    (partial(_spread, False), spellings("var")),
    (partial(_spread, True), spellings("std")),
    (_norm, [torch.norm, Tensor.norm]),
    (_vector_norm, [torch.linalg.vector_norm]),
    (_linalg_norm, [torch.linalg.norm]),
    (pairwise_distance, [torch.pairwise_distance]),
    (_all_distances, [torch.cdist]),
    (_all, [*spellings("all"), *internals.ALL_TRUE]),
    (partial(_count, lambda count: count > 0, torch.bool), spellings("any")),
    (_reduction(partial(_extreme_value, True)), spellings("amax")),
    (_reduction(partial(_extreme_value, False)), spellings("amin")),
    (partial(_extreme, True), spellings("max")),
    (partial(_extreme, False), spellings("min")),
    (partial(_place_of_extreme, True), spellings("argmax")),
    (partial(_place_of_extreme, False), spellings("argmin")),
    (lambda input, dim, keepdim=False: _reduction(_log_sum_exp)(input, dim, keepdim), spellings("logsumexp")),
    (partial(softmax, SOFTMAX), spellings("softmax")),
    (partial(softmax, LOG_SOFTMAX), spellings("log_softmax")),
    (_cosine_similarity, [F.cosine_similarity]),
]
