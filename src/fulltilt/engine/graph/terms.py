"""Expressions for the pointwise kernel. Their derivatives are expressions too, so any order works."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fulltilt._native import ActivationKind, Opcode


@dataclass(frozen=True, eq=False)
class Term:
    """One instruction of csrc/api.h, with the terms that it reads. Truth values are 0 and 1."""

    opcode: Opcode
    arguments: tuple["Term", ...] = ()
    first: float = 0.0
    second: float = 0.0
    kind: ActivationKind = ActivationKind.clamp
    operand: Any = None  # what it loads

    def __add__(self, other: Any) -> "Term":
        return _apply(Opcode.add, self, other) if type(other) is Term else affine(self, 1.0, other)

    def __sub__(self, other: Any) -> "Term":
        return _apply(Opcode.subtract, self, other) if type(other) is Term else affine(self, 1.0, -other)

    def __rsub__(self, other: float) -> "Term":
        return affine(self, -1.0, other)

    def __mul__(self, other: Any) -> "Term":
        return _apply(Opcode.multiply, self, other) if type(other) is Term else affine(self, other, 0.0)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Any) -> "Term":
        """A true division, since a product with the inverse could round a whole number down."""
        return _apply(Opcode.divide, self, other)

    def __rtruediv__(self, other: float) -> "Term":
        return _apply(Opcode.divide, other, self)

    def __neg__(self) -> "Term":
        return affine(self, -1.0, 0.0)

    def __abs__(self) -> "Term":
        return _apply(Opcode.absolute, self)

    def __lt__(self, other: Any) -> "Term":
        return _apply(Opcode.less, self, other)

    def __le__(self, other: Any) -> "Term":
        return _apply(Opcode.less_equal, self, other)

    def __gt__(self, other: Any) -> "Term":
        return _apply(Opcode.less, other, self)

    def __ge__(self, other: Any) -> "Term":
        return _apply(Opcode.less_equal, other, self)

    def walk(self) -> list["Term"]:
        """Itself and all that it reads, each once, and each after its arguments."""
        found: dict[Term, None] = {}

        def visit(term: Term) -> None:
            if term not in found:
                for argument in term.arguments:
                    visit(argument)
                found[term] = None

        visit(self)
        return list(found)

    def substituted(self, substitute: Callable[["Term"], "Term | None"]) -> "Term":
        new: dict[Term, Term] = {}
        for term in self.walk():
            arguments = tuple(new[argument] for argument in term.arguments)
            kept = term if arguments == term.arguments else replace(term, arguments=arguments)
            new[term] = substitute(term) or kept
        return new[self]


def load(operand: Any) -> Term:
    return Term(Opcode.load, operand=operand)


def as_term(value: Any) -> Term:
    return value if type(value) is Term else Term(Opcode.constant, first=value)


def _apply(opcode: Opcode, *arguments: Any) -> Term:
    return Term(opcode, tuple(map(as_term, arguments)))


def affine(x: Term, factor: float, addend: float) -> Term:
    return Term(Opcode.affine, (x,), factor, addend)


def activate(x: Term, kind: ActivationKind, first: float = math.nan, second: float = math.nan) -> Term:
    return Term(Opcode.activate, (x,), first, second, kind)


power, equal, select = partial(_apply, Opcode.power), partial(_apply, Opcode.equal), partial(_apply, Opcode.select)
maximum, minimum = partial(_apply, Opcode.maximum), partial(_apply, Opcode.minimum)
floor, sqrt, erf = partial(_apply, Opcode.floor), partial(_apply, Opcode.square_root), partial(_apply, Opcode.erf)
exp, expm1 = partial(_apply, Opcode.exp), partial(_apply, Opcode.expm1)
log, log1p = partial(_apply, Opcode.log), partial(_apply, Opcode.log1p)
sin, cos = partial(_apply, Opcode.sin), partial(_apply, Opcode.cos)
tanh, sigmoid = partial(activate, kind=ActivationKind.tanh), partial(activate, kind=ActivationKind.sigmoid)


def sign(x: Term) -> Term:
    return (x > 0) - (x < 0)


def softplus(x: Term) -> Term:
    """Both branches are the same smooth function, so its derivatives are right at 0 too."""
    is_positive = x > 0
    return select(is_positive, x, 0) + log1p(exp(select(is_positive, -x, x)))


def gradients(result: Term, upstream: Term) -> dict[Term, Term]:
    """For each term that `result` depends on smoothly."""
    found = {result: upstream}
    for term in reversed(result.walk()):
        if term in found:
            for argument, part in zip(term.arguments, _parts(term, found[term]), strict=False):
                if part is not None:
                    found[argument] = found[argument] + part if argument in found else part
    return found


def _parts(y: Term, g: Term) -> Iterator[Term | None]:
    """The gradient of each argument, with PyTorch's choices where there is no derivative."""
    a, b, *_ = *y.arguments, y, y
    match y.opcode:
        case Opcode.affine:
            yield g if type(y.first) is float and y.first == 1 else g * y.first
        case Opcode.round_to_bfloat16 | Opcode.round_to_float16:
            yield g
        case Opcode.add:
            yield from (g, g)
        case Opcode.subtract:
            yield from (g, -g)
        case Opcode.multiply:
            yield from (g * b, g * a)
        case Opcode.divide:
            yield from (g / b, -g * (y / b))
        case Opcode.power:
            yield select(equal(b, 0), 0, g * (b * power(a, b - 1)))
            yield g * select(equal(a, 0) * (b >= 0), 0, y * log(a))
        case Opcode.maximum | Opcode.minimum:
            share, losses = select(equal(a, b), g * 0.5, g), (a < b, b < a)
            yield from (select(lost, 0, share) for lost in losses[:: 1 if y.opcode == Opcode.maximum else -1])
        case Opcode.absolute:
            yield g * sign(a)
        case Opcode.square_root:
            yield g / (y * 2)
        case Opcode.exp:
            yield g * y
        case Opcode.expm1:
            yield g * (y + 1)
        case Opcode.log:
            yield g / a
        case Opcode.log1p:
            yield g / (a + 1)
        case Opcode.sin:
            yield g * cos(a)
        case Opcode.cos:
            yield g * -sin(a)
        case Opcode.erf:
            yield g * (exp(-(a * a)) * (2 / math.sqrt(math.pi)))
        case Opcode.select:
            yield from (None, select(a, g, 0), select(a, 0, g))
        case Opcode.activate:
            yield _through_activation(y, g)
        case Opcode.slope:  # only of activations that are made of straight lines
            yield from (None, replace(y, arguments=(a, g)))


def _through_activation(y: Term, g: Term) -> Term:
    """From the output where that will do, since the next layer keeps it anyway."""
    (x,) = y.arguments
    match y.kind:
        case ActivationKind.clamp:
            return replace(y, opcode=Opcode.slope, arguments=(y, g))
        case ActivationKind.leaky_relu:
            return replace(y, opcode=Opcode.slope, arguments=(y if y.first > 0 else x, g))
        case ActivationKind.elu:
            return select(x > 0, g, g * (exp(select(x >= 0, 0, x)) * y.first))
        case ActivationKind.tanh:
            return g * (1 - y * y)
        case ActivationKind.sigmoid:
            return g * (y * (1 - y))
        case ActivationKind.silu:
            gate = sigmoid(x)
            return g * (gate * (x * (1 - gate) + 1))
        case ActivationKind.gelu:
            density = exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
            return g * (affine(erf(x * math.sqrt(0.5)), 0.5, 0.5) + x * density)
        case ActivationKind.gelu_tanh:
            square, linear = x * x, math.sqrt(8 / math.pi)
            gate = sigmoid(x * affine(square, 0.044715 * linear, linear))
            return g * (gate * (x * (1 - gate) * affine(square, 3 * 0.044715 * linear, linear) + 1))
        case _:
            return select(x <= -3, 0, select(x >= 3, g, g * affine(x, 1 / 3, 0.5)))
