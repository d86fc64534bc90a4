"""Norms over a batch, a group or a row."""

from typing import Any

import torch
import torch.nn.functional as F

from fulltilt._native import Norm
from fulltilt.engine.fallback import NO_KERNEL, require
from fulltilt.engine.graph.symbols import is_integer
from fulltilt.engine.graph.values import Value
from fulltilt.engine.lazy import strides
from fulltilt.engine.lazy.readers.arguments import Spellings, is_deferred, number, plain_sizes, require_floats
from fulltilt.engine.ops.epilogue import Epilogue
from fulltilt.engine.ops.norms import Normalisation
from fulltilt.engine.ops.row_norm import RowNorm


def _normalise(norm: Normalisation, x: Value, weight: Any, bias: Any, mean: Any = None, variance: Any = None) -> Value:
    require_floats(x, weight, bias, mean, variance)
    require(norm.epsilon > 0, "its epsilon is not positive")
    result: Value = Epilogue(norm)(x, weight, bias, mean, variance, None)
    return result


def _batch_norm(
    input: Value,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Value:
    require(isinstance(training, bool), NO_KERNEL)
    statistics, momentum = [each for each in (running_mean, running_var) if each is not None], number(momentum)
    require(len(statistics) == 2 or (training and not statistics), "statistics are missing")
    require(not any(each.requires_grad for each in statistics), "its statistics need a gradient")
    moves = training and bool(statistics)
    require(not (moves and any(map(is_deferred, statistics))), "its statistics are not computed yet")
    norm = Normalisation(Norm.batch if training else Norm.running, number(eps), momentum if moves else None)
    result = _normalise(norm, input, weight, bias, running_mean, running_var)
    result.strides = strides.of_batch_norm(result.shape, input)
    return result


def _group_norm(input: Value, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Value:
    require(is_integer(num_groups), NO_KERNEL)
    norm = Normalisation(Norm.group, number(eps), groups=plain_sizes(num_groups, 1)[0])
    result = _normalise(norm, input, weight, bias)
    result.strides = strides.in_inputs_format(result.shape, input)
    return result


def _instance_norm(
    input: Value,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: Any = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Value:
    require(running_mean is None and running_var is None and use_input_stats is True, "it tracks running statistics")
    return _normalise(Normalisation(Norm.group, number(eps)), input, weight, bias)


def _row_norm(x: Value, row: Any, weight: Any, bias: Any, eps: Any, centres: bool) -> Value:
    require_floats(x, weight, bias)
    require(isinstance(row, tuple | list) and all(map(is_integer, row)), NO_KERNEL)
    result: Value = RowNorm(tuple(row), number(eps), centres)(x, weight, bias)
    return result


def _layer_norm(input: Value, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Value:
    return _row_norm(input, normalized_shape, weight, bias, eps, True)


def _rms_norm(input: Value, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Value:
    require(input.is_contiguous(), "its input is not contiguous")
    require(eps is not None or input.stored is torch.float32, "its epsilon depends on the type")
    epsilon = torch.finfo(torch.float32).eps if eps is None else eps
    return _row_norm(input, normalized_shape, weight, None, epsilon, False)


SPELLINGS: Spellings = [
    (_batch_norm, [F.batch_norm]),
    (_group_norm, [F.group_norm]),
    (_instance_norm, [F.instance_norm]),
    (_layer_norm, [F.layer_norm]),
    (_rms_norm, [F.rms_norm]),
]
