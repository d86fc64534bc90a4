"""Pools, and means."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fulltilt._native import Pool
from fulltilt.engine.fallback import NO_KERNEL, WRONG_SHAPES, require
from fulltilt.engine.lazy.calls import spellings
from fulltilt.engine.lazy.readers.stage import (
    Spellings,
    Stage,
    frozen,
    is_deferred,
    plain_sizes,
    shared,
)
from fulltilt.engine.lazy.values import value_of
from fulltilt.engine.ops import formulas
from fulltilt.engine.ops.epilogue import pools_as_a_plane
from fulltilt.engine.ops.layout import Shape
from fulltilt.engine.ops.pools import AdaptivePool, Pooling, WindowPool
from fulltilt.engine.ops.postponed import Postponed
from fulltilt.engine.ops.volume import PoolVolume


def _mean_along(dim: int, keepdim: bool) -> Postponed:
    """`dim` is counted from the end."""

    def shape_of(shape: Shape) -> Shape:
        return (*shape[:dim], *(1,) * keepdim, *shape[dim:][1:])

    return Postponed(partial(torch.mean, dim=dim, keepdim=keepdim), shape_of, NO_KERNEL)


ROW_MEAN = _mean_along(-1, keepdim=True)
HEAD_MEAN = _mean_along(-3, keepdim=False)  # of attention's weights, which most callers drop


def _pool(pool: Pooling, input: Tensor) -> Stage:
    require(input.dim() == len(pool.size) + 2, "the input has no batch dimension")
    if type(pool) is WindowPool and input.dim() == 5 and not pools_as_a_plane(*pool.axes(input.shape[2:])[:2]):
        return Stage(shared(PoolVolume, pool), (input,))
    return Stage(pool, (input,))


def _window(kind: Pool, dims: int, size: Any, stride: Any, padding: Any, dilation: Any, round_up: Any) -> WindowPool:
    size, padding = plain_sizes(size, dims), plain_sizes(padding, dims, least=0)
    require(isinstance(round_up, bool) and all(2 * p <= s for p, s in zip(padding, size, strict=True)), WRONG_SHAPES)
    stride = size if stride in (None, ()) else plain_sizes(stride, dims)
    return WindowPool(kind, size, stride, padding, plain_sizes(dilation, dims), round_up)


def _window_pool(
    dims: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    kind: Pool = Pool.max,
) -> Stage:
    require(not return_indices, "it returns indices")
    return _pool(shared(_window, kind, dims, *frozen(kernel_size, stride, padding, dilation), ceil_mode), input)


def _average_pool(
    dims: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Stage:
    require(divisor_override is None, "it has a divisor of its own")
    kind = Pool.average if count_include_pad else Pool.average_without_padding
    return _window_pool(dims, input, kernel_size, stride, padding, 1, ceil_mode, kind=kind)


def _adaptive_pool(kind: Pool, dims: int, input: Tensor, output_size: Any, return_indices: bool = False) -> Stage:
    require(not return_indices, "it returns indices")
    require(not isinstance(output_size, tuple | list) or len(output_size) == dims, WRONG_SHAPES)
    return _pool(shared(AdaptivePool, kind, plain_sizes(output_size, dims)), input)


def _mean(input: Tensor, dim: Any = None, keepdim: bool = False) -> Stage:
    rank = input.dim()
    dims = list(dim) if isinstance(dim, tuple | list) else [dim]
    value = value_of(input) if is_deferred(input) else None
    if value and value.does in (formulas.SQUARE, formulas.PRODUCT) and keepdim and dims in ([-1], [rank - 1]):
        return Stage(ROW_MEAN, (input,))
    if value and value.base and rank == 4 and dims == [1] and not keepdim:
        return Stage(HEAD_MEAN, (input,))
    over_pixels = (
        all(type(axis) is int for axis in dims) and sorted(a + rank * (a < 0) for a in dims) == [2, 3, 4][: rank - 2]
    )
    require(rank in (3, 4, 5) and over_pixels, "not a mean over pixels")
    return _pool(shared(AdaptivePool, Pool.average, (1,) * len(dims), not keepdim), input)


SPELLINGS: Spellings = [
    (partial(_window_pool, 1), spellings("max_pool1d")),
    (partial(_window_pool, 2), spellings("max_pool2d")),
    (partial(_average_pool, 1), [F.avg_pool1d]),
    (partial(_average_pool, 2), [F.avg_pool2d]),
    (partial(_adaptive_pool, Pool.max, 1), [F.adaptive_max_pool1d]),
    (partial(_adaptive_pool, Pool.max, 2), [F.adaptive_max_pool2d]),
    (partial(_adaptive_pool, Pool.average, 1), [F.adaptive_avg_pool1d]),
    (partial(_adaptive_pool, Pool.average, 2), [F.adaptive_avg_pool2d]),
    (partial(_window_pool, 3), spellings("max_pool3d")),
    (partial(_average_pool, 3), [F.avg_pool3d]),
    (partial(_adaptive_pool, Pool.average, 3), [F.adaptive_avg_pool3d]),
    (_mean, spellings("mean")),
]
