"""Concatenation, padding and upsampling."""

from typing import Any

import torch
import torch.nn.functional as F

from fulltilt.engine.fallback import NO_KERNEL, WRONG_SHAPES, require
from fulltilt.engine.graph.shapes import replaced
from fulltilt.engine.graph.symbols import is_integer
from fulltilt.engine.graph.values import Value
from fulltilt.engine.lazy import strides
from fulltilt.engine.lazy.calls import spellings
from fulltilt.engine.lazy.readers.arguments import Spellings, dimension, number, plain_number, require_floats
from fulltilt.engine.ops.copies import Concatenate, Pad
from fulltilt.engine.ops.upsampling import Upsample
from fulltilt.engine.ops.views import Reshape, reshape, unsqueeze


def _parts(tensors: Any) -> list[Value]:
    require(type(tensors) in (list, tuple) and tensors, NO_KERNEL)
    for part in tensors:
        require_floats(part)
    return list(tensors)


def _concatenation(tensors: Any, dim: Any = 0) -> Value:
    parts = _parts(tensors)
    result: Value = Concatenate(dimension(dim, parts[0].dim()))(*parts)
    result.strides = strides.of_concatenation(result.shape, parts)
    return result


def _stack(tensors: Any, dim: Any = 0) -> Value:
    parts = _parts(tensors)
    shape, dim = parts[0].shape, dimension(dim, parts[0].dim() + 1)
    require(all(part.shape == shape for part in parts), WRONG_SHAPES)
    if dim < len(shape):  # as PyTorch does it, which settles the strides
        return reshape(_concatenation(parts, dim), replaced(shape, dim, len(parts), shape[dim]))
    result: Value = Concatenate(dim)(*(unsqueeze(part, dim) for part in parts))
    widened = [Value((*shape, 1), part.dtype, False, (*part.strides, 1)) for part in parts]
    result.strides = strides.of_concatenation(result.shape, widened)
    return result


def _hstack(tensors: Any) -> Value:
    parts = [part if part.dim() else unsqueeze(part, 0) for part in _parts(tensors)]
    return _concatenation(parts, 0 if parts[0].dim() == 1 else 1)


def _vstack(tensors: Any) -> Value:
    return _concatenation([x if x.dim() > 1 else reshape(x, (1, x.numel())) for x in _parts(tensors)])


def _padding(input: Value, pad: Any, mode: str = "constant", value: Any = None) -> Value:
    require_floats(input)
    require(mode == "constant" and (value is None or number(value) == 0), "it pads with more than zeros")
    require(len(pad) % 2 == 0 and all(is_integer(width) and width >= 0 for width in pad), "no kernel for these sizes")
    require(len(pad) <= 2 * input.dim(), WRONG_SHAPES)
    if not any(pad):
        copy: Value = Reshape(input.shape)(input)
        copy.base, copy.offset, copy.strides = None, 0, strides.like_input(input.shape, input)
        return copy
    result: Value = Pad(tuple(zip(pad[::2], pad[1::2], strict=True))[::-1])(input)
    result.strides = strides.in_inputs_format(result.shape, input)
    return result


def _interpolation(
    input: Value,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: Any = None,
    recompute_scale_factor: Any = None,
    antialias: bool = False,
) -> Value:
    require_floats(input)
    require(mode in ("nearest", "nearest-exact") and align_corners is None and not antialias, NO_KERNEL)
    lengths, given = input.shape[2:], size if scale_factor is None else scale_factor
    given = given if isinstance(given, tuple | list) else [given] * len(lengths)
    require(1 <= len(given) == len(lengths) <= 3, WRONG_SHAPES)
    if size is not None:
        require(scale_factor is None and not recompute_scale_factor and all(map(is_integer, given)), WRONG_SHAPES)
        given = [wanted / length for wanted, length in zip(given, lengths, strict=True)]
    factors = list(map(plain_number, given))
    require(all(factor >= 1 and factor % 1 == 0 for factor in factors), "its factors are not whole")
    result: Value = Upsample(tuple(map(int, factors)))(input)
    result.strides = strides.in_inputs_format(result.shape, input)
    return result


SPELLINGS: Spellings = [
    (_concatenation, spellings("cat", "concat")),
    (_stack, [torch.stack]),
    (_hstack, [torch.hstack]),
    (_vstack, [torch.vstack]),
    (_padding, [F.pad]),
    (_interpolation, [F.interpolate]),
]
