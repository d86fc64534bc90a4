"""Arithmetic, comparisons, masks, elementary functions and activations."""

import inspect
import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fulltilt._native import ActivationKind as Kind
from fulltilt.engine import internals
from fulltilt.engine.fallback import NO_KERNEL, require
from fulltilt.engine.graph import terms
from fulltilt.engine.graph.shapes import strides_in
from fulltilt.engine.graph.terms import Term, as_term, select
from fulltilt.engine.graph.values import Value
from fulltilt.engine.lazy import strides
from fulltilt.engine.lazy.calls import spellings
from fulltilt.engine.lazy.readers.arguments import (
    Spellings,
    is_deferred,
    number,
    overwrite,
    plain_number,
    require_floats,
)
from fulltilt.engine.ops import formulas
from fulltilt.engine.ops.activations import RELU, SIGMOID, TANH, Activation
from fulltilt.engine.ops.formulas import Formula
from fulltilt.engine.ops.views import reshape

Reader = Callable[..., Value]


def _laid_out(result: Value, *operands: Any) -> Value:
    result.strides = strides.of_elementwise(result.shape, *operands)
    return result


def _apply(write: Callable[..., Term], *operands: Any, dtype: torch.dtype = torch.float32) -> Value:
    """`write` takes a term for each operand, which is a value or a number."""
    constants = [None if type(each) is Value else as_term(number(each)) for each in operands]

    def with_numbers(*loads: Term) -> Term:
        given = iter(loads)
        return write(*(constant or next(given) for constant in constants))

    values = [each for each in operands if type(each) is Value]
    return _laid_out(formulas.each(with_numbers, *values, dtype=dtype), *operands)


def _require_a_float(*operands: Any) -> None:
    """Then PyTorch converts the others, and the result is float32."""
    values = [each for each in operands if type(each) is Value]
    require(values, NO_KERNEL)
    require_floats(max(values, key=lambda each: each.dtype is torch.float32))


def _in_place(reader: Reader) -> Reader:
    return lambda input, *args, **kwargs: overwrite(input, reader(input, *args, **kwargs))


def _with_inplace(reader: Reader) -> Reader:
    """For a function of torch.nn.functional, which gets all its settings as keywords."""
    return lambda input, inplace=False, **kwargs: overwrite(input, reader(input, **kwargs), inplace)


def _both(names: str, reader: Reader) -> Spellings:
    """The functions and methods of these names, and their twins that work in place."""
    twins = spellings(*(f"{name}_" for name in names.split()))
    in_python = [func for func in spellings(names) if inspect.isfunction(func) and func.__module__ == F.__name__]
    return [(reader, spellings(names)), (_with_inplace(reader), in_python), (_in_place(reader), twins)]


def _arithmetic(of_tensors: Formula, of_number: Callable[[float], Formula], input: Value, other: Any) -> Value:
    _require_a_float(input, other)
    if type(input) is not Value:
        return _apply(of_tensors.write, input, other)
    return _laid_out(of_tensors(input, other) if type(other) is Value else of_number(number(other))(input), input, other)


def _add(input: Value, other: Any, *, alpha: Any = 1) -> Value:
    if alpha == 1:
        return _arithmetic(formulas.SUM, formulas.plus, input, other)
    require_floats(input)
    factor = number(alpha)
    return _apply(lambda a, b: a + b * factor, input, other)


def _subtract(input: Value, other: Any, *, alpha: Any = 1) -> Value:
    require(not any(type(each) is bool or getattr(each, "dtype", None) is torch.bool for each in (input, other)), NO_KERNEL)
    if alpha == 1:
        return _arithmetic(formulas.DIFFERENCE, lambda number: formulas.plus(-number), input, other)
    return _add(input, other, alpha=-alpha)


def _divide(input: Value, other: Any, *, rounding_mode: Any = None) -> Value:
    require(rounding_mode is None, NO_KERNEL)
    return _arithmetic(formulas.QUOTIENT, formulas.over, input, other)


def _reversed_quotient(input: Value, other: Any) -> Value:
    require_floats(input)
    return _apply(lambda x, numerator: 1 / x * numerator, input, other)


def _formula(formula: Formula, input: Value) -> Value:
    require_floats(input)
    return _laid_out(formula(input), input)


def _function(write: Callable[..., Term]) -> Reader:
    return partial(_formula, Formula(write))


_POWERS = {2: formulas.SQUARE, 3: formulas.CUBE, 0.5: formulas.ROOT, -0.5: formulas.INVERSE_ROOT}
_POWERS |= {1: formulas.times(1.0), -1: Formula(lambda x: 1 / x), 4: Formula(lambda x: (x * x) * (x * x))}


def _power(input: Any, exponent: Any) -> Value:
    _require_a_float(input, exponent)
    for known, formula in _POWERS.items():
        if type(exponent) is not Value and number(exponent) == known:
            return _formula(formula, input)
    result = _apply(terms.power, input, exponent)
    if type(input) is not Value:
        result.strides = strides_in(result.shape)
    return result


def _compare(write: Callable[[Term, Term], Term], input: Value, other: Any) -> Value:
    values = [each for each in (input, other) if type(each) is Value]
    # Whole numbers are compared as floats. That is exact if one side is among our own, which are all small.
    require(any(each.dtype is torch.float32 or (is_deferred(each) and each.root.node) for each in values), NO_KERNEL)
    return _apply(write, input, other, dtype=torch.bool)


def _logic(write: Callable[..., Term], *operands: Value) -> Value:
    require(all(each.dtype is torch.bool for each in operands) and any(map(is_deferred, operands)), NO_KERNEL)
    return _apply(write, *operands, dtype=torch.bool)


def _test(write: Callable[[Term], Term], input: Value) -> Value:
    require_floats(input)
    return _apply(write, input, dtype=torch.bool)


def extreme_of_two(largest: bool, input: Value, other: Value) -> Value:
    require_floats(input, other)
    return _apply(terms.maximum if largest else terms.minimum, input, other)


@cache
def _clamp_has_a_slope_at_its_bounds() -> bool:
    """PyTorch's releases differ."""
    with internals.without_function_modes(), internals.without_dispatch_modes():
        with torch.inference_mode(False), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(*[lambda x: x] * 2):
            x = torch.zeros((), device="cpu", requires_grad=True)
            return bool(torch.autograd.grad(x.clamp(0, 1), x)[0] == 1)


def _clamp(input: Value, min: Any = None, max: Any = None) -> Value:
    require_floats(input)
    require(min is not None or max is not None, NO_KERNEL)
    low, high = -math.inf if min is None else number(min), math.inf if max is None else number(max)
    require(low < high, "its bounds are crossed")

    def slopes(g: Term, y: Term, x: Term) -> list[Term]:
        return [select((x >= low) * (x <= high) if passes else (x > low) * (x < high), g, 0)]

    passes = _clamp_has_a_slope_at_its_bounds()
    return _formula(Formula(lambda x: terms.activate(x, Kind.clamp, low, high), slopes=slopes), input)


def _masked_fill(input: Value, mask: Value, value: Any) -> Value:
    require_floats(input)
    require(mask.dtype is torch.bool, NO_KERNEL)
    result: Value = formulas.filled(number(value), True)(input, mask)
    return result


def _where(condition: Value, input: Any, other: Any) -> Value:
    require(condition.dtype is torch.bool, NO_KERNEL)
    _require_a_float(input, other)
    if type(input) is type(other):
        return _apply(select, condition, input, other)
    kept, value = (input, other) if type(input) is Value else (other, input)
    return _laid_out(formulas.filled(number(value), kept is other)(kept, condition), condition, input, other)


def _of_three(write: Callable[..., Term], input: Value, tensor1: Value, tensor2: Value, *, value: Any = 1) -> Value:
    require_floats(input, tensor1, tensor2)
    factor = number(value)
    return _apply(lambda x, a, b: x + write(a * factor, b), input, tensor1, tensor2)


def _lerp(input: Value, end: Value, weight: Any) -> Value:
    require_floats(input, end, weight if type(weight) is Value else None)
    return _apply(lambda a, b, w: select(abs(w) < 0.5, a + w * (b - a), b - (b - a) * (1 - w)), input, end, weight)


def _nan_to_num(input: Value, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Value:
    largest = torch.finfo(torch.float32).max
    nan, high, low = (number(default if each is None else each) for each, default in ((nan, 0), (posinf, largest), (neginf, -largest)))
    finite = Formula(
        lambda x: select(abs(x) < math.inf, x, select(x > 0, high, select(x < 0, low, nan))),
        slopes=lambda g, y, x: [g * (abs(x) < math.inf)],
    )
    return _formula(finite, input)


def _activation(activation: Activation, input: Value) -> Value:
    return _formula(formulas.activating(activation), input)


def _hardtanh(input: Value, min_val: Any = -1.0, max_val: Any = 1.0) -> Value:
    require(number(min_val) <= number(max_val), "its bounds are crossed")
    result = _activation(Activation(Kind.clamp, plain_number(min_val), plain_number(max_val)), input)
    result.strides = strides.like_input(input.shape, input)
    return result


def _leaky_relu(input: Value, negative_slope: Any = 0.01) -> Value:
    return _activation(Activation(Kind.leaky_relu, plain_number(negative_slope), None, negative_slope > 0), input)


def _elu(input: Value, alpha: Any = 1.0) -> Value:
    return _activation(Activation(Kind.elu, plain_number(alpha), None, alpha > 0), input)


def _gelu(input: Value, *, approximate: str = "none") -> Value:
    require(approximate in ("none", "tanh"), NO_KERNEL)
    return _activation(Activation(Kind.gelu_tanh if approximate == "tanh" else Kind.gelu), input)


def _softplus(input: Value, beta: Any = 1.0, threshold: Any = 20.0) -> Value:
    beta, threshold = number(beta), number(threshold)
    return _function(lambda x: select(x * beta > threshold, x, terms.softplus(x * beta) / beta))(input)


def _log_sigmoid(input: Value) -> Value:
    require_floats(input)
    return formulas.each(lambda x: -terms.softplus(-x), input)


def _prelu(input: Value, weight: Value) -> Value:
    require_floats(input, weight)
    require(input.dim() >= 2 and weight.dim() == 1 and weight.shape[0] in (1, input.shape[1]), NO_KERNEL)
    return _apply(lambda x, slope: select(x > 0, x, x * slope), input, reshape(weight, (1, *weight.shape, *(1,) * (input.dim() - 2))))


def _selu(x: Term) -> Term:
    return terms.activate(x, Kind.elu, 1.6732632423543772) * 1.0507009873554805


_FUNCTIONS: dict[str, Callable[[Term], Term]] = {
    "abs": abs,
    "exp": terms.exp,
    "expm1": terms.expm1,
    "log": terms.log,
    "log1p": terms.log1p,
    "log2": lambda x: terms.log(x) / math.log(2),
    "log10": lambda x: terms.log(x) / math.log(10),
    "sin": terms.sin,
    "cos": terms.cos,
    "erf": terms.erf,
    "floor": terms.floor,
    "sign": terms.sign,
    "reciprocal": lambda x: 1 / x,
    "selu": _selu,
    "mish": lambda x: x * terms.tanh(terms.softplus(x)),
    "softsign": lambda x: x / (abs(x) + 1),
    "hardsigmoid": lambda x: terms.activate(x + 3, Kind.clamp, 0.0, 6.0) / 6,
}
_COMPARISONS: dict[str, Callable[[Term, Term], Term]] = {
    "eq __eq__": terms.equal,
    "ne __ne__": lambda a, b: 1 - terms.equal(a, b),
    "lt __lt__": Term.__lt__,
    "le __le__": Term.__le__,
    "gt __gt__": Term.__gt__,
    "ge __ge__": Term.__ge__,
}
_READERS: dict[str, Reader] = {
    **{name: _function(write) for name, write in _FUNCTIONS.items()},
    "add": _add,
    "sub subtract": _subtract,
    "mul multiply": partial(_arithmetic, formulas.PRODUCT, formulas.times),
    "div divide true_divide": _divide,
    "neg negative": partial(_formula, formulas.times(-1.0)),
    "square": partial(_formula, formulas.SQUARE),
    "sqrt": partial(_formula, formulas.ROOT),
    "rsqrt": partial(_formula, formulas.INVERSE_ROOT),
    "pow": _power,
    "clamp clip": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min),
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "maximum": partial(extreme_of_two, True),
    "minimum": partial(extreme_of_two, False),
    "masked_fill": _masked_fill,
    "addcmul": partial(_of_three, Term.__mul__),
    "addcdiv": partial(_of_three, Term.__truediv__),
    "lerp": _lerp,
    "nan_to_num": _nan_to_num,
    "relu": partial(_activation, RELU),
    "tanh": partial(_activation, TANH),
    "sigmoid": partial(_activation, SIGMOID),
    "relu6": lambda input: _hardtanh(input, 0.0, 6.0),
    "silu": partial(_activation, Activation(Kind.silu)),
    "hardswish": partial(_activation, Activation(Kind.hardswish)),
    "hardtanh": _hardtanh,
    "leaky_relu": _leaky_relu,
    "elu": _elu,
    "gelu": _gelu,
    "softplus": _softplus,
    "logsigmoid": _log_sigmoid,
    "prelu": _prelu,
}

SPELLINGS: Spellings = [
    *(spelling for names, reader in _READERS.items() for spelling in _both(names, reader)),
    *((partial(_compare, write), spellings(names)) for names, write in _COMPARISONS.items()),
    (_power, [Tensor.__pow__]),
    (lambda input, other: _power(other, input), [Tensor.__rpow__]),
    (lambda input, other: _subtract(other, input), [Tensor.__rsub__]),
    (_reversed_quotient, [Tensor.__rtruediv__]),
    (_where, [torch.where]),
    (lambda input, condition, other: _where(condition, input, other), [Tensor.where]),
    (partial(_logic, Term.__mul__), spellings("__and__ logical_and bitwise_and")),
    (partial(_logic, terms.maximum), spellings("__or__ logical_or bitwise_or")),
    (partial(_logic, lambda x: 1 - x), spellings("__invert__ logical_not bitwise_not")),
    (partial(_test, lambda x: 1 - terms.equal(x, x)), spellings("isnan")),
    (partial(_test, lambda x: terms.equal(abs(x), math.inf)), spellings("isinf")),
    (partial(_test, lambda x: abs(x) < math.inf), spellings("isfinite")),
]
