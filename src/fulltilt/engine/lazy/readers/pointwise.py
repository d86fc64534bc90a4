"""Arithmetic, comparisons, masks, elementary functions and activations."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fulltilt._native import ActivationKind as Kind
from fulltilt.engine import internals
from fulltilt.engine.fallback import NO_KERNEL, WRONG_SHAPES, require
from fulltilt.engine.graph import terms
from fulltilt.engine.graph.shapes import Shape, strides_in
from fulltilt.engine.graph.symbols import is_integer
from fulltilt.engine.graph.terms import Term, as_term, select
from fulltilt.engine.graph.values import Graph, Value, current_graph
from fulltilt.engine.lazy import strides
from fulltilt.engine.lazy.calls import spellings
from fulltilt.engine.lazy.readers.arguments import (
    LARGEST_FLOAT,
    Spellings,
    dimension,
    is_deferred,
    number,
    overwrite,
    require_floats,
    require_no_defaults,
)
from fulltilt.engine.ops import formulas
from fulltilt.engine.ops.activations import RELU, SIGMOID, TANH, Activation
from fulltilt.engine.ops.formulas import Formula
from fulltilt.engine.ops.views import Slice, reshape

Reader = Callable[..., Value]
Slopes = Callable[..., Sequence[Term | None]]


def _laid_out(result: Value, *operands: Any) -> Value:
    """PyTorch first converts the tensors of other types, in dense copies."""
    if any(getattr(each, "dtype", None) is torch.float32 for each in (result, *operands)):
        types = {each.stored for each in operands if type(each) is Value and each.dim() and each.dtype is torch.float32}
        common = types.pop() if len(types) == 1 else torch.float32
        operands = tuple(
            _as_floats(each, strides.like_input(each.shape, each))
            if type(each) is Value and each.stored is not common
            else each
            for each in operands
        )
    result.strides = strides.of_elementwise(result.shape, *operands)
    return result


def _as_floats(x: Value, own_strides: Shape) -> Value:
    return Value(x.shape, torch.float32, False, own_strides)


def apply(
    write: Callable[..., Term], *operands: Any, dtype: torch.dtype = torch.float32, slopes: Slopes | None = None
) -> Value:
    """`write` and `slopes` are as for a `Formula`, with a term for each operand, which is a value or a number."""
    constants = [None if type(each) is Value else as_term(number(each)) for each in operands]

    def with_numbers(loads: Sequence[Term]) -> list[Term]:
        given = iter(loads)
        return [constant or next(given) for constant in constants]

    def slopes_of_values(g: Term, y: Term, *loads: Term) -> list[Term | None]:
        assert slopes is not None
        parts = zip(slopes(g, y, *with_numbers(loads)), constants, strict=True)
        return [part for part, constant in parts if constant is None]

    formula = Formula(lambda *loads: write(*with_numbers(loads)), dtype=dtype, slopes=slopes and slopes_of_values)
    return _laid_out(formula(*(each for each in operands if type(each) is Value)), *operands)


def _require_a_float(*operands: Any) -> None:
    """Then PyTorch converts the others, and the result is float32."""
    values = [each for each in operands if type(each) is Value]
    has_fraction = any(type(each) not in (Value, bool) and not is_integer(each) for each in operands)
    if has_fraction and any(map(is_deferred, values)) and all(each.dtype is not torch.float32 for each in values):
        require_no_defaults()
    else:
        require(values, NO_KERNEL)
        require_floats(max(values, key=lambda each: each.dtype is torch.float32))


_UNSEEN_CHANGE = Formula(lambda old, new: new, slopes=lambda g, y, old, new: [g, None])


def _written_into(target: Value, result: Value) -> Value:
    if target.requires_grad and not current_graph().is_grad_enabled:  # it keeps its history
        with Graph(True, current_graph().labels).active() as graph:
            result = _UNSEEN_CHANGE(target, result)
        current_graph().nodes += graph.nodes
    return overwrite(target, result)


def _in_place(reader: Reader) -> Reader:
    return lambda input, *args, **kwargs: _written_into(input, reader(input, *args, **kwargs))


def _with_inplace(reader: Reader) -> Reader:
    """For a function of torch.nn.functional, which gets all its settings as keywords."""
    return lambda input, inplace=False, **kwargs: (_in_place(reader) if inplace else reader)(input, **kwargs)


def _both(names: str, reader: Reader) -> Spellings:
    """The functions and methods of these names, and their twins that work in place."""
    twins = spellings(*(f"{name}_" for name in names.split()))
    in_python = [func for func in spellings(names) if inspect.isfunction(func) and func.__module__ == F.__name__]
    return [(reader, spellings(names)), (_with_inplace(reader), in_python), (_in_place(reader), twins)]


def _arithmetic(of_tensors: Formula, of_number: Callable[[float], Formula], input: Value, other: Any) -> Value:
    _require_a_float(input, other)
    if type(input) is not Value:
        return apply(of_tensors.write, input, other)
    result = of_tensors(input, other) if type(other) is Value else of_number(number(other))(input)
    return _laid_out(result, input, other)


multiply = partial(_arithmetic, formulas.PRODUCT, formulas.times)


def add(input: Value, other: Any, *, alpha: Any = 1) -> Value:
    require(type(alpha) is not bool, NO_KERNEL)
    if type(alpha) is int and alpha == 1:
        return _arithmetic(formulas.SUM, formulas.plus, input, other)
    require_floats(input)
    factor = number(alpha)
    return apply(lambda a, b: a + b * factor, input, other)


def subtract(input: Any, other: Any, *, alpha: Any = 1) -> Value:
    for each in (input, other, alpha):
        require(type(each) is not bool and getattr(each, "dtype", None) is not torch.bool, NO_KERNEL)
    if type(alpha) is int and alpha == 1:
        return _arithmetic(formulas.DIFFERENCE, lambda number: formulas.plus(-number), input, other)
    return add(input, other, alpha=-alpha)


def _divide(input: Value, other: Any, *, rounding_mode: Any = None) -> Value:
    require(rounding_mode is None, NO_KERNEL)
    return _arithmetic(formulas.QUOTIENT, formulas.over, input, other)


def _reversed_quotient(input: Value, other: Any) -> Value:
    require_floats(input)
    return apply(lambda x, numerator: 1 / x * numerator, input, other)


def _formula(formula: Formula, input: Value) -> Value:
    require_floats(input)
    return _laid_out(formula(input), input)


def _function(write: Callable[..., Term], slopes: Slopes | None = None) -> Reader:
    return partial(_formula, Formula(write, slopes=slopes))


_POWERS = {2: formulas.SQUARE, 3: formulas.CUBE, 0.5: formulas.ROOT, -0.5: formulas.INVERSE_ROOT}
_POWERS |= {1: formulas.times(1.0), -1: Formula(lambda x: 1 / x), 4: Formula(lambda x: (x * x) * (x * x))}
_POWERS |= {0: Formula(lambda x: as_term(1.0))}


def _power(input: Any, exponent: Any) -> Value:
    _require_a_float(input, exponent)
    for known, formula in _POWERS.items():
        if type(exponent) is not Value and number(exponent) == known:
            return _formula(formula, input)
    result = apply(terms.power, input, exponent)
    if type(input) is not Value:
        result.strides = strides_in(result.shape)
    return result


def _compare(write: Callable[[Term, Term], Term], input: Value, other: Any) -> Value:
    values = [each for each in (input, other) if type(each) is Value]
    # Whole numbers are compared as floats. That is exact if one side is among our own, which are all small.
    require(any(each.dtype is torch.float32 or is_deferred(each) for each in values), NO_KERNEL)
    return apply(write, input, other, dtype=torch.bool)


def _logic(write: Callable[..., Term], *operands: Value) -> Value:
    require(all(each.dtype is torch.bool for each in operands) and any(map(is_deferred, operands)), NO_KERNEL)
    return apply(write, *operands, dtype=torch.bool)


def _test(write: Callable[[Term], Term], input: Value) -> Value:
    require_floats(input)
    return apply(write, input, dtype=torch.bool)


def extreme_of_two(largest: bool, input: Value, other: Value) -> Value:
    require_floats(input, other)
    return apply(terms.maximum if largest else terms.minimum, input, other)


@cache
def _share_at_bounds(are_tensors: bool) -> float:
    """Of the gradient, for a value that a clamp just lets through. PyTorch's releases differ."""
    with (
        internals.without_function_modes(),
        internals.without_dispatch_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x),
    ):
        x = torch.zeros((), device="cpu", requires_grad=True)
        return float(torch.autograd.grad(x.clamp(x.detach()) if are_tensors else x.clamp(0, 1), x)[0])


def clamp(input: Value, min: Any = None, max: Any = None) -> Value:
    require(min is not None or max is not None, NO_KERNEL)
    tensors = [each for each in (min, max) if type(each) is Value]
    require_floats(input, *tensors)
    require(not any(each.requires_grad for each in tensors), "its bounds have gradients")
    low, high = -math.inf if min is None else min, math.inf if max is None else max
    share = _share_at_bounds(bool(tensors))

    def slopes(g: Term, y: Term, x: Term, low: Term, high: Term) -> list[Term | None]:
        sides = [pair for pair, bound in (((low, x), min), ((x, high), max)) if bound is not None]
        if share in (0, 1):
            is_inside = reduce(Term.__mul__, [a <= b if share else a < b for a, b in sides])
            return [select(is_inside, g, 0), None, None]
        # As of `maximum`, except that a value between two equal bounds gets it all.
        is_outside = reduce(Term.__add__, [b < a for a, b in sides])
        is_tied = reduce(Term.__sub__, [terms.equal(a, b) for a, b in sides])
        return [select(is_outside, 0, select(is_tied, g * share, g)), None, None]

    if tensors:
        return apply(lambda x, low, high: terms.minimum(terms.maximum(x, low), high), input, low, high, slopes=slopes)
    require((low := number(low)) < (high := number(high)), "its bounds are crossed")
    return _function(
        lambda x: terms.activate(x, Kind.clamp, low, high),
        lambda g, y, x: slopes(g, y, x, as_term(low), as_term(high))[:1],
    )(input)


def masked_fill(input: Value, mask: Value, value: Any) -> Value:
    require_floats(input, value if type(value) is Value else None)
    require(mask.dtype is torch.bool, NO_KERNEL)
    if type(value) is not Value:
        return formulas.filled(number(value), True)(input, mask)
    require(not value.dim(), WRONG_SHAPES)
    return formulas.each(lambda x, mask, value: select(mask, value, x), input, mask, value)


def _where(condition: Value, input: Any, other: Any) -> Value:
    require(condition.dtype is torch.bool, NO_KERNEL)
    _require_a_float(input, other, condition)
    if (type(input) is Value) == (type(other) is Value):
        result = apply(select, condition, input, other)
    else:
        kept, value = (input, other) if type(input) is Value else (other, input)
        result = formulas.filled(number(value), kept is other)(kept, condition)
    return _laid_out(result, _as_floats(condition, condition.strides), input, other)


def _copy(input: Value, other: Any, non_blocking: bool = False) -> Value:
    require_floats(input)
    return apply(lambda old, new: new, input, other)


def _fill(input: Value, value: Any) -> Value:
    return _copy(input, number(value))


def _of_three(write: Callable[..., Term], input: Value, tensor1: Value, tensor2: Value, *, value: Any = 1) -> Value:
    require_floats(input, tensor1, tensor2)
    factor = number(value)
    return apply(lambda x, a, b: x + write(a * factor, b), input, tensor1, tensor2)


def _lerp(input: Value, end: Value, weight: Any) -> Value:
    require_floats(input, end, weight if type(weight) is Value else None)
    return apply(
        lambda a, b, w: select(abs(w) < 0.5, a + w * (b - a), b - (b - a) * (1 - w)),
        *(input, end, weight),
        slopes=lambda g, y, a, b, w: [g * (1 - w), g * w, g * (b - a)],
    )


def xlogy(input: Any, other: Any) -> Value:
    require_floats(*(each for each in (input, other) if type(each) is Value))

    def write(x: Term, y: Term) -> Term:
        return select(terms.equal(x, 0) * terms.equal(y, y), 0, x * terms.log(y))

    def slopes(g: Term, _: Term, x: Term, y: Term) -> list[Term]:
        return [select(terms.equal(x, 0) * (y <= 0), 0, write(g, y)), g * x / y]

    return apply(write, input, other, slopes=slopes)


def _log_add_exp(input: Value, other: Value) -> Value:
    require_floats(input, other)
    return apply(
        lambda a, b: terms.maximum(a, b) + terms.log1p(terms.exp(select(terms.equal(a, b), 0, -abs(a - b)))),
        *(input, other),
        slopes=lambda g, y, a, b: [g * terms.sigmoid(a - b), g * terms.sigmoid(b - a)],
    )


def _logit(input: Value, eps: Any = None) -> Value:
    require(eps is None or 0 <= number(eps) < 0.5, NO_KERNEL)
    low, high, outside = (0.0, 1.0, math.nan) if eps is None else (eps, 1 - eps, 0.0)

    def write(x: Term) -> Term:
        x = x if eps is None else terms.activate(x, Kind.clamp, low, high)
        return terms.log(x / (1 - x))

    return _function(write, lambda g, y, x: [select((x >= low) * (x <= high), g / (x * (1 - x)), outside)])(input)


def _nan_to_num(input: Value, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Value:
    given = (nan, 0), (posinf, LARGEST_FLOAT), (neginf, -LARGEST_FLOAT)
    nan, high, low = (number(default if each is None else each) for each, default in given)
    return _function(
        lambda x: select(abs(x) < math.inf, x, select(x > 0, high, select(x < 0, low, nan))),
        lambda g, y, x: [g * (abs(x) < math.inf)],
    )(input)


def _activation(activation: Activation, input: Value) -> Value:
    return _formula(formulas.activating(activation), input)


def _hardtanh(input: Value, min_val: Any = -1.0, max_val: Any = 1.0) -> Value:
    require(number(min_val) <= number(max_val), "its bounds are crossed")
    result = _activation(Activation(Kind.clamp, number(min_val), number(max_val)), input)
    result.strides = strides.like_input(input.shape, input)
    return result


def _leaky_relu(input: Value, negative_slope: Any = 0.01) -> Value:
    return _activation(Activation(Kind.leaky_relu, number(negative_slope), None, negative_slope > 0), input)


def _elu(input: Value, alpha: Any = 1.0) -> Value:
    return _activation(Activation(Kind.elu, number(alpha), None, alpha > 0), input)


def _celu(input: Value, alpha: Any = 1.0) -> Value:
    require(number(alpha) > 0, NO_KERNEL)
    return _function(lambda x: terms.activate(x / alpha, Kind.elu, 1.0) * alpha)(input)


def _glu(input: Value, dim: Any = -1) -> Value:
    require_floats(input)
    dim = dimension(dim, input.dim())
    half, odd = divmod(input.shape[dim], 2)
    require(not odd, WRONG_SHAPES)
    return apply(lambda x, gate: x * terms.sigmoid(gate), *(Slice(dim, start, half)(input) for start in (0, half)))


def _gelu(input: Value, *, approximate: str = "none") -> Value:
    require(approximate in ("none", "tanh"), NO_KERNEL)
    return _activation(Activation(Kind.gelu_tanh if approximate == "tanh" else Kind.gelu), input)


def _softplus(input: Value, beta: Any = 1.0, threshold: Any = 20.0) -> Value:
    beta, threshold = number(beta), number(threshold)
    return _function(lambda x: select(x * beta > threshold, x, terms.softplus(x * beta) / beta))(input)


def _log_sigmoid(input: Value) -> Value:
    require_floats(input)
    return formulas.each(lambda x: -terms.softplus(-x), input)


_PRELU = Formula(
    lambda x, slope: select(x > 0, x, x * slope),
    slopes=lambda g, y, x, slope: [select(x > 0, g, g * slope), select(x > 0, 0, g * x)],
)


def _prelu(input: Value, weight: Value) -> Value:
    require_floats(input, weight)
    require(input.dim() >= 2 and weight.dim() == 1 and weight.shape[0] in (1, input.shape[1]), NO_KERNEL)
    slopes = reshape(weight, (1, *weight.shape, *(1,) * (input.dim() - 2)))
    result = _PRELU(input, slopes)
    result.strides = strides.like_input(input.shape, input)
    return result


def _selu(x: Term) -> Term:
    return terms.activate(x, Kind.elu, 1.6732632423543772) * 1.0507009873554805


def _sinh(x: Term) -> Term:
    return (terms.expm1(x) - terms.expm1(-x)) * 0.5


def _cosh(x: Term) -> Term:
    return (terms.exp(x) + terms.exp(-x)) * 0.5


_FUNCTIONS: dict[str, Callable[[Term], Term]] = {
    "abs": abs,
    "exp": terms.exp,
    "expm1": terms.expm1,
    "exp2": lambda x: terms.power(2, x),
    "log": terms.log,
    "log1p": terms.log1p,
    "log2": lambda x: terms.log(x) / math.log(2),
    "log10": lambda x: terms.log(x) / math.log(10),
    "sin": terms.sin,
    "cos": terms.cos,
    "tan": lambda x: terms.sin(x) / terms.cos(x),
    "erf": terms.erf,
    "floor": terms.floor,
    "ceil": lambda x: -terms.floor(-x),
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
    "add": add,
    "sub subtract": subtract,
    "mul multiply": multiply,
    "div divide true_divide": _divide,
    "neg negative": partial(_formula, formulas.times(-1.0)),
    "square": partial(_formula, formulas.SQUARE),
    "sqrt": partial(_formula, formulas.ROOT),
    "rsqrt": partial(_formula, formulas.INVERSE_ROOT),
    "sinh": _function(_sinh, lambda g, y, x: [g * _cosh(x)]),
    "cosh": _function(_cosh, lambda g, y, x: [g * _sinh(x)]),
    "atanh arctanh": _function(
        lambda x: (terms.log1p(x) - terms.log1p(-x)) * 0.5, lambda g, y, x: [g / ((1 - x) * (1 + x))]
    ),
    "logit": _logit,
    "xlogy": xlogy,
    "logaddexp": _log_add_exp,
    "pow": _power,
    "clamp clip": clamp,
    "clamp_min": lambda input, min: clamp(input, min),
    "clamp_max": lambda input, max: clamp(input, None, max),
    "maximum": partial(extreme_of_two, True),
    "minimum": partial(extreme_of_two, False),
    "masked_fill": masked_fill,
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
    "celu": _celu,
    "glu": _glu,
    "gelu": _gelu,
    "softplus": _softplus,
    "logsigmoid": _log_sigmoid,
    "prelu": _prelu,
}

SPELLINGS: Spellings = [
    *(spelling for names, reader in _READERS.items() for spelling in _both(names, reader)),
    *((partial(_compare, write), spellings(names)) for names, write in _COMPARISONS.items()),
    (_power, [Tensor.__pow__]),
    (_in_place(_power), [Tensor.__ipow__]),
    (_in_place(_copy), [Tensor.copy_]),
    (_in_place(_fill), [Tensor.fill_]),
    (_in_place(partial(_fill, value=0.0)), [Tensor.zero_]),
    *((_READERS[name], [getattr(torch.special, name)]) for name in ("expm1", "log1p", "erf", "logit", "xlogy")),
    (_READERS["sigmoid"], [torch.special.expit]),
    (lambda input, other: _power(other, input), [Tensor.__rpow__]),
    (lambda input, other: subtract(other, input), [Tensor.__rsub__]),
    (_reversed_quotient, [Tensor.__rtruediv__]),
    (_where, [torch.where]),
    (lambda input, condition, other: _where(condition, input, other), [Tensor.where]),
    (partial(_logic, Term.__mul__), spellings("__and__ logical_and bitwise_and")),
    (partial(_logic, terms.maximum), spellings("__or__ logical_or bitwise_or")),
    (partial(_logic, lambda a, b: abs(a - b)), spellings("__xor__ logical_xor bitwise_xor")),
    (partial(_logic, lambda x: 1 - x), spellings("__invert__ logical_not bitwise_not")),
    (partial(_test, lambda x: 1 - terms.equal(x, x)), spellings("isnan")),
    (partial(_test, lambda x: terms.equal(abs(x), math.inf)), spellings("isinf")),
    (partial(_test, lambda x: abs(x) < math.inf), spellings("isfinite")),
]
