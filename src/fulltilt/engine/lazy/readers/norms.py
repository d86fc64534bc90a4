"""Norms over a batch, a group or a row."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fulltilt._native import Norm
from fulltilt.engine.fallback import require
from fulltilt.engine.lazy.readers.stage import (
    Spellings,
    Stage,
    first_if,
    frozen,
    is_deferred,
    plain_number,
    plain_sizes,
    shared,
)
from fulltilt.engine.ops.norms import Normalisation
from fulltilt.engine.ops.row_norm import RowNorm


def _norm(kind: Norm, eps: Any, momentum: Any = 0.0, groups: Any = None) -> Normalisation:
    require(plain_number(eps) > 0, "its epsilon is not positive")
    return Normalisation(kind, eps, plain_number(momentum), None if groups is None else plain_sizes(groups, 1)[0])


def _batch_norm(
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Stage:
    if running_mean is None or running_var is None:
        require(running_mean is running_var and training, "statistics are missing")
        # As when a network standardises its weights.
        require(input.shape[0] > 1 or is_deferred(input), "one sample does not pay for two changes of layout")
    else:
        require(not (running_mean.requires_grad or running_var.requires_grad), "its statistics need a gradient")
    norm = shared(_norm, Norm.batch if plain_number(training) else Norm.running, eps, momentum)
    return Stage(norm, (input, weight, bias, running_mean, running_var))


def _group_norm(input: Tensor, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Stage:
    norm = shared(_norm, Norm.group, eps, 0.0, plain_number(num_groups))
    is_dense = input.is_contiguous() or input.is_contiguous(memory_format=torch.channels_last)
    return Stage(norm, (input, weight, bias, None, None), copied=first_if(not is_dense))


def _instance_norm(
    input: Tensor,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: Any = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Stage:
    require(running_mean is None and running_var is None and use_input_stats is True, "it tracks running statistics")
    norm = shared(_norm, Norm.group, eps)
    return Stage(norm, (input, weight, bias, None, None), copied=first_if(not input.is_contiguous()))


def _row(normalized_shape: Any) -> tuple[int, ...]:
    return plain_sizes(tuple(normalized_shape), len(normalized_shape))


def _layer_norm(input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Stage:
    op = shared(RowNorm, shared(_row, *frozen(normalized_shape)), plain_number(eps), True)
    return Stage(op, (input, weight, bias))


def _rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Stage:
    require(input.is_contiguous(), "its input is not contiguous")
    epsilon = torch.finfo(torch.float32).eps if eps is None else plain_number(eps)
    return Stage(shared(RowNorm, shared(_row, *frozen(normalized_shape)), epsilon, False), (input, weight, None))


SPELLINGS: Spellings = [
    (_batch_norm, [F.batch_norm]),
    (_group_norm, [F.group_norm]),
    (_instance_norm, [F.instance_norm]),
    (_layer_norm, [F.layer_norm]),
    (_rms_norm, [F.rms_norm]),
]
