"""Calls that copy a tensor, change its type or make a new one. Many return their input if there is nothing to do."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fulltilt.engine.extension import HALVES
from fulltilt.engine.fallback import NO_KERNEL, WRONG_SHAPES, require
from fulltilt.engine.graph import terms
from fulltilt.engine.graph.shapes import Shape, replaced
from fulltilt.engine.graph.symbols import is_integer
from fulltilt.engine.graph.values import Value
from fulltilt.engine.lazy import strides
from fulltilt.engine.lazy.calls import spellings
from fulltilt.engine.lazy.readers.arguments import (
    Spellings,
    current_reading,
    dimension,
    is_deferred,
    new_seed,
    number,
    overwrite,
    require_floats,
    require_no_defaults,
    sizes_of,
)
from fulltilt.engine.lazy.readers.views import compact
from fulltilt.engine.ops.dropout import Dropout
from fulltilt.engine.ops.formulas import MOST_FILLED, Fill, each
from fulltilt.engine.ops.rounding import rounding
from fulltilt.engine.ops.views import expand, reshape, unsqueeze
from fulltilt.engine.sharding import shard


def _converted(x: Value, dtype: torch.dtype) -> Value:
    require(is_deferred(x) or x.requires_grad, NO_KERNEL)
    require(dtype in (x.dtype, torch.float32, torch.bool) or (x.dtype, dtype) == (torch.bool, torch.int64), NO_KERNEL)
    result = each(lambda x: 1 - terms.equal(x, 0) if dtype is torch.bool else x * 1.0, x, dtype=dtype)
    result.strides = strides.like_input(x.shape, x)
    return result


def _in_format(x: Value, dtype: torch.dtype) -> Value:
    """From one type of floats to another. Widening rounds too, so that the copy equals the tensor."""
    require_floats(x)
    result = rounding(dtype if dtype in HALVES else x.stored)(x)
    result.strides = strides.like_input(x.shape, x)
    return result


def _is_cpu(device: Any) -> bool:
    return device is None or device == "cpu" or device == torch.device("cpu")


def _to(input: Value, *targets: Any, dtype: Any = None, device: Any = None, non_blocking: bool = False) -> Value:
    require(is_deferred(input) and _is_cpu(device) and len(targets) <= 2, NO_KERNEL)
    for target in targets:
        if isinstance(target, Value | torch.dtype):
            dtype = getattr(target, "stored", target)
        else:
            require(_is_cpu(target), NO_KERNEL)
    current_reading().stored = dtype or input.stored
    if dtype in (None, input.stored):
        return input
    return _in_format(input, dtype) if dtype in HALVES or dtype is input.dtype else _converted(input, dtype)


def _type(input: Value, dtype: Any) -> Value:
    require(isinstance(dtype, torch.dtype), NO_KERNEL)
    return _to(input, dtype)


def _clone(input: Value, *, memory_format: Any = torch.preserve_format) -> Value:
    require(memory_format in (torch.preserve_format, torch.contiguous_format), NO_KERNEL)
    return _converted(input, input.dtype) if memory_format == torch.preserve_format else compact(input)


def _contiguous(input: Value, *, memory_format: Any = torch.contiguous_format) -> Value:
    require(memory_format == torch.contiguous_format and (is_deferred(input) or input.requires_grad), NO_KERNEL)
    return input if input.is_contiguous() else compact(input)


def _repeat(input: Value, *repeats: Any) -> Value:
    counts = sizes_of(repeats)
    require(len(counts) >= input.dim() and all(count > 0 for count in counts), WRONG_SHAPES)
    require(is_deferred(input) or input.requires_grad, NO_KERNEL)
    pairs = list(zip(counts, (1,) * (len(counts) - input.dim()) + input.shape, strict=True))
    spread = expand(reshape(input, [each for _, size in pairs for each in (1, size)]), sum(pairs, ()))
    return reshape(compact(spread), [count * size for count, size in pairs])


def _repeat_interleave(input: Value, repeats: Any, dim: Any = None) -> Value:
    require(is_integer(repeats) and repeats > 0 and (is_deferred(input) or input.requires_grad), NO_KERNEL)
    x = reshape(input, (input.numel(),)) if dim is None else input
    dim = dimension(dim or 0, x.dim())
    spread = expand(unsqueeze(x, dim + 1), replaced(x.shape, dim, x.shape[dim], repeats))
    return reshape(compact(spread), replaced(x.shape, dim, x.shape[dim] * repeats))


def _dropout(input: Value, p: Any = 0.5, training: Any = True, inplace: bool = False) -> Value:
    require_floats(input)
    require(0 <= number(p) < 1 and isinstance(training, bool), "it drops everything")
    if not (training and p):
        return input
    result = Dropout(p, shard.current_rows())(input, new_seed())
    result.strides = strides.of_dropout(input.shape, input)
    return overwrite(input, result, inplace)


def _filled(shape: Shape, value: Any, dtype: Any, device: Any, requires_grad: bool = False) -> Value:
    require(dtype is torch.float32 and _is_cpu(device) and not requires_grad, NO_KERNEL)
    require(all(size > 0 for size in shape), NO_KERNEL)
    require(math.prod(shape) <= MOST_FILLED or number(value) == 0, NO_KERNEL)  # zeros may be where a scatter starts
    return Fill(shape, number(value))()


def _new(value: float, *size: Any, dtype: Any = None, device: Any = None, requires_grad: bool = False) -> Value:
    require_no_defaults()
    return _filled(sizes_of(size), value, dtype or torch.float32, device, requires_grad)


def _new_as(value: float, input: Value, *size: Any, dtype: Any = None, device: Any = None) -> Value:
    return _filled(sizes_of(size), value, dtype or input.dtype, device)


def _full_like(input: Value, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Value:
    result = _filled(input.shape, fill_value, dtype or input.dtype, device)
    result.strides = strides.like_input(input.shape, input)
    return result


def _like(value: float) -> Callable[..., Value]:
    return lambda input, **options: _full_like(input, value, **options)


SPELLINGS: Spellings = [
    (_to, [Tensor.to, Tensor.type_as]),
    (_type, [Tensor.type]),
    (lambda input: _to(input), [Tensor.cpu]),
    (lambda input: _to(input, torch.float32), [Tensor.float]),
    (lambda input: _to(input, torch.bfloat16), [Tensor.bfloat16]),
    (lambda input: _to(input, torch.float16), [Tensor.half]),
    (lambda input: _to(input, torch.bool), [Tensor.bool]),
    (lambda input: _to(input, torch.int64), [Tensor.long]),
    (_clone, spellings("clone")),
    (_contiguous, spellings("contiguous")),
    (_repeat, spellings("repeat")),
    (_repeat_interleave, spellings("repeat_interleave")),
    (_dropout, [F.dropout]),
    (partial(_new, 0.0), [torch.zeros]),
    (partial(_new, 1.0), [torch.ones]),
    (partial(_new_as, 0.0), [Tensor.new_zeros]),
    (partial(_new_as, 1.0), [Tensor.new_ones]),
    (lambda input, size, fill_value, **options: _new_as(fill_value, input, size, **options), [Tensor.new_full]),
    (_like(0.0), [torch.zeros_like]),
    (_like(1.0), [torch.ones_like]),
    (_full_like, [torch.full_like]),
]
