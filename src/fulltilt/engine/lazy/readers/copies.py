"""Concatenation, padding and upsampling."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fulltilt.engine.fallback import NO_KERNEL, WRONG_SHAPES, require
from fulltilt.engine.lazy.calls import spellings
from fulltilt.engine.lazy.readers.stage import Spellings, Stage, plain_number, plain_sizes, shared
from fulltilt.engine.ops.copies import Concatenate, Pad
from fulltilt.engine.ops.upsampling import Upsample


def _concatenation(tensors: Any, dim: Any = 0) -> Stage:
    require(type(dim) is int and type(tensors) in (list, tuple) and tensors, NO_KERNEL)
    # PyTorch skips an empty vector, which is what a transformer's cache starts from.
    parts = tuple(
        part for part in tensors if part.shape != (0,) or part.dtype is not torch.float32 or part.requires_grad
    )
    require(parts, NO_KERNEL)
    return Stage(shared(Concatenate, dim), parts)


def _padding(input: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Stage:
    require(mode == "constant" and (value is None or plain_number(value) == 0), "it pads with more than zeros")
    widths = plain_sizes(pad, len(pad), least=0)
    margins = tuple(zip(widths[::2], widths[1::2], strict=True))[::-1]
    require(any(widths), "it pads nothing")
    return Stage(shared(Pad, margins), (input,))


def _interpolation(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: Any = None,
    recompute_scale_factor: Any = None,
    antialias: bool = False,
) -> Stage:
    require(mode in ("nearest", "nearest-exact") and align_corners is None and not antialias, NO_KERNEL)
    lengths, given = input.shape[2:], size if scale_factor is None else scale_factor
    given = given if isinstance(given, tuple | list) else [given] * len(lengths)
    require(1 <= len(given) == len(lengths) <= 3 and 0 not in lengths, WRONG_SHAPES)
    require(size is None or (scale_factor is None and not recompute_scale_factor), WRONG_SHAPES)
    factors = given if size is None else list(map(int.__truediv__, plain_sizes(given, len(given)), lengths))
    require(all(plain_number(factor) >= 1 and factor % 1 == 0 for factor in factors), "its factors are not whole")
    return Stage(shared(Upsample, tuple(map(int, factors))), (input,))


SPELLINGS: Spellings = [
    (_concatenation, spellings("cat", "concat")),
    (_padding, [F.pad]),
    (_interpolation, [F.interpolate]),
]
