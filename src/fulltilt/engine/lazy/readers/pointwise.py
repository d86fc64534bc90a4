"""Arithmetic, masks, activations and dropout."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fulltilt._native import ActivationKind as Kind
from fulltilt.engine.fallback import NO_KERNEL, require
from fulltilt.engine.lazy.calls import spellings
from fulltilt.engine.lazy.readers.stage import (
    Spellings,
    Stage,
    plain_number,
    shared,
)
from fulltilt.engine.ops import formulas
from fulltilt.engine.ops.activations import RELU, SIGMOID, TANH, Activation
from fulltilt.engine.ops.epilogue import ADD


def _arithmetic(
    of_tensors: formulas.Formula,
    of_number: Callable[[float], formulas.Formula],
    in_place: bool,
    input: Tensor,
    other: Any,
) -> Stage:
    require(isinstance(input, Tensor), NO_KERNEL)
    if not isinstance(other, Tensor):
        require(0 < abs(plain_number(other)) < 1e38 or (other == 0 and of_number is not formulas.over), NO_KERNEL)
        return Stage(of_number(float(other)), (input,), in_place)
    if of_tensors is formulas.SUM and input.shape == other.shape:
        return Stage(ADD, (input, other), in_place)
    is_masking = of_tensors is formulas.PRODUCT and other.dtype is torch.bool
    return Stage(of_tensors, (input, other), in_place, mask=1 if is_masking else None)


def _unary(formula: formulas.Formula, input: Tensor, inplace: bool = False) -> Stage:
    return Stage(formula, (input,), inplace)


def _power(input: Tensor, exponent: Any) -> Stage:
    require(isinstance(input, Tensor) and plain_number(exponent) in (2, 3), NO_KERNEL)
    return Stage(formulas.SQUARE if exponent == 2 else formulas.CUBE, (input,))


def _filling(value: Any) -> float:
    require(abs(plain_number(value)) <= torch.finfo(torch.float32).max or math.isinf(value), NO_KERNEL)
    return float(value)


def _masked_fill(in_place: bool, input: Tensor, mask: Tensor, value: Any) -> Stage:
    return Stage(formulas.filled(_filling(value), True), (input, mask), in_place, mask=1)


def _where(condition: Tensor, input: Any, other: Any) -> Stage:
    if isinstance(input, Tensor) and isinstance(other, Tensor):
        return Stage(formulas.CHOICE, (condition, input, other), mask=0)
    kept, value = (input, other) if isinstance(input, Tensor) else (other, input)
    return Stage(formulas.filled(_filling(value), kept is other), (kept, condition), mask=1)


def _dropout(input: Tensor, p: Any = 0.5, training: Any = True, inplace: bool = False) -> Stage:
    require(0 <= plain_number(p) < 1 and isinstance(training, bool), "it drops everything")
    return Stage(formulas.dropout(p), (input,), inplace, seed=True) if training and p else Stage(None, (input,))


def _activation(activation: Activation, input: Tensor, inplace: bool = False) -> Stage:
    return Stage(activation, (input,), inplace)


def _hardtanh(input: Tensor, min_val: Any = -1.0, max_val: Any = 1.0, inplace: bool = False) -> Stage:
    require(plain_number(min_val) <= plain_number(max_val), "its bounds are crossed")
    return Stage(shared(Activation, Kind.clamp, min_val, max_val), (input,), inplace)


def _leaky_relu(input: Tensor, negative_slope: Any = 0.01, inplace: bool = False) -> Stage:
    keeps_output = inplace and plain_number(negative_slope) > 0
    return Stage(
        shared(Activation, Kind.leaky_relu, plain_number(negative_slope), None, keeps_output), (input,), inplace
    )


def _elu(input: Tensor, alpha: Any = 1.0, inplace: bool = False) -> Stage:
    return Stage(shared(Activation, Kind.elu, plain_number(alpha), None, inplace and alpha > 0), (input,), inplace)


def _gelu(input: Tensor, *, approximate: str = "none") -> Stage:
    require(approximate in ("none", "tanh"), NO_KERNEL)
    return Stage(shared(Activation, Kind.gelu_tanh if approximate == "tanh" else Kind.gelu), (input,))


_ARITHMETIC: list[tuple[str, formulas.Formula, Callable[[float], formulas.Formula]]] = [
    ("add", formulas.SUM, formulas.plus),
    ("sub", formulas.DIFFERENCE, lambda number: formulas.plus(-number)),
    ("mul", formulas.PRODUCT, formulas.times),
    ("div", formulas.QUOTIENT, formulas.over),
]


SPELLINGS: Spellings = [
    (_dropout, [F.dropout]),
    *(
        (partial(_arithmetic, of_tensors, of_number, in_place), spellings(name + "_" * in_place))
        for name, of_tensors, of_number in _ARITHMETIC
        for in_place in (False, True)
    ),
    (
        lambda input, other: _arithmetic(formulas.SUM, formulas.subtracted_from, False, input, plain_number(other)),
        [Tensor.__rsub__],
    ),
    (partial(_unary, formulas.times(-1.0)), spellings("neg")),
    (partial(_unary, formulas.SQUARE), spellings("square")),
    (partial(_unary, formulas.ROOT), spellings("sqrt")),
    (partial(_unary, formulas.INVERSE_ROOT), spellings("rsqrt")),
    (partial(_unary, formulas.HARDSIGMOID), [F.hardsigmoid]),
    (_power, spellings("pow", "__pow__")),
    (partial(_masked_fill, False), spellings("masked_fill")),
    (partial(_masked_fill, True), spellings("masked_fill_")),
    (lambda input, tensor1, tensor2: Stage(formulas.PLUS_PRODUCT, (input, tensor1, tensor2)), spellings("addcmul")),
    (_where, [torch.where]),
    (partial(_activation, RELU), spellings("relu")),
    (partial(_activation, RELU, inplace=True), spellings("relu_")),
    (partial(_activation, TANH), spellings("tanh")),
    (partial(_activation, TANH, inplace=True), spellings("tanh_")),
    (partial(_activation, SIGMOID), spellings("sigmoid")),
    (partial(_activation, SIGMOID, inplace=True), spellings("sigmoid_")),
    (partial(_activation, Activation(Kind.clamp, 0.0, 6.0)), [F.relu6]),
    (partial(_activation, Activation(Kind.silu)), [F.silu]),
    (partial(_activation, Activation(Kind.hardswish)), [F.hardswish]),
    (_hardtanh, [F.hardtanh]),
    (partial(_hardtanh, inplace=True), [F.hardtanh_]),
    (_leaky_relu, [F.leaky_relu]),
    (partial(_leaky_relu, inplace=True), [F.leaky_relu_]),
    (_elu, [F.elu]),
    (partial(_elu, inplace=True), [F.elu_]),
    (_gelu, [F.gelu]),
]
