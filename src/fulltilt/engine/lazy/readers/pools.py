"""Max and average pools."""

from functools import partial
from typing import Any

import torch.nn.functional as F

from fulltilt._native import Pool
from fulltilt.engine.fallback import WRONG_SHAPES, require
from fulltilt.engine.graph.shapes import strides_in
from fulltilt.engine.graph.values import Value
from fulltilt.engine.lazy import strides
from fulltilt.engine.lazy.calls import spellings
from fulltilt.engine.lazy.readers.arguments import Spellings, plain_sizes, require_floats
from fulltilt.engine.ops.epilogue import ABSENT, Epilogue, pools_as_a_plane
from fulltilt.engine.ops.pools import AdaptivePool, Pooling, WindowPool
from fulltilt.engine.ops.volume import PoolVolume


def _pool(pool: Pooling, x: Value) -> Value:
    require_floats(x)
    require(x.dim() == len(pool.size) + 2, "the input has no batch dimension")
    if type(pool) is WindowPool and x.dim() == 5 and not pools_as_a_plane(*pool.axes(x.shape[2:])[:2]):
        result: Value = PoolVolume(pool)(x)
    else:
        result = Epilogue(pool=pool)(x, *ABSENT)
    result.strides = strides.of_pool(result.shape, x)
    return result


def _window_pool(
    dims: int,
    input: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    kind: Pool = Pool.max,
) -> Value:
    require(not return_indices, "it returns indices")
    size, padding = plain_sizes(kernel_size, dims), plain_sizes(padding, dims, least=0)
    require(isinstance(ceil_mode, bool) and all(2 * p <= s for p, s in zip(padding, size, strict=True)), WRONG_SHAPES)
    stride = size if stride in (None, (), []) else plain_sizes(stride, dims)
    result = _pool(WindowPool(kind, size, stride, padding, plain_sizes(dilation, dims), ceil_mode), input)
    if dims == 1 and kind == Pool.max and not result.requires_grad:  # PyTorch then has another kernel
        result.strides = strides_in(result.shape)
    return result


def _average_pool(
    dims: int,
    input: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Value:
    require(divisor_override is None, "it has a divisor of its own")
    kind = Pool.average if count_include_pad else Pool.average_without_padding
    return _window_pool(dims, input, kernel_size, stride, padding, 1, ceil_mode, kind=kind)


def _adaptive_pool(kind: Pool, dims: int, input: Value, output_size: Any, return_indices: bool = False) -> Value:
    require(not return_indices, "it returns indices")
    require(not isinstance(output_size, tuple | list) or len(output_size) == dims, WRONG_SHAPES)
    return _pool(AdaptivePool(kind, plain_sizes(output_size, dims)), input)


SPELLINGS: Spellings = [
    (partial(_window_pool, 1), spellings("max_pool1d")),
    (partial(_window_pool, 2), spellings("max_pool2d")),
    (partial(_window_pool, 3), spellings("max_pool3d")),
    (partial(_average_pool, 1), [F.avg_pool1d]),
    (partial(_average_pool, 2), [F.avg_pool2d]),
    (partial(_average_pool, 3), [F.avg_pool3d]),
    (partial(_adaptive_pool, Pool.max, 1), [F.adaptive_max_pool1d]),
    (partial(_adaptive_pool, Pool.max, 2), [F.adaptive_max_pool2d]),
    (partial(_adaptive_pool, Pool.average, 1), [F.adaptive_avg_pool1d]),
    (partial(_adaptive_pool, Pool.average, 2), [F.adaptive_avg_pool2d]),
    (partial(_adaptive_pool, Pool.average, 3), [F.adaptive_avg_pool3d]),
]
