"""Pointwise ops. Each is a formula over terms, from which its gradient follows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fulltilt._native import Opcode
from fulltilt.engine.graph import terms
from fulltilt.engine.graph.shapes import Shape, broadcast_shape
from fulltilt.engine.graph.symbols import fixed
from fulltilt.engine.graph.terms import Term
from fulltilt.engine.graph.values import Node, Value
from fulltilt.engine.ops.activations import Activation
from fulltilt.engine.ops.base import Context, Op
from fulltilt.engine.plans import steps
from fulltilt.engine.plans.arrays import empty


@dataclass(frozen=True, eq=False)
class Formula(Op):
    """`write` takes a term for each input. Patterns know a formula by its name and its number."""

    write: Callable[..., Term]
    name: str = ""
    number: float = 0.0
    dtype: torch.dtype = torch.float32
    # Where PyTorch's gradient is not the plain derivative: from the upstream gradient, the result and the inputs.
    slopes: Callable[..., Sequence[Term]] | None = None
    activation: Activation | None = None  # set if that is all it is

    def outputs(self, *inputs: Any) -> list[tuple[Shape, torch.dtype]]:
        return [(self.output_shape(*inputs), self.dtype)]

    def output_shape(self, *inputs: Any) -> Shape:
        return broadcast_shape(*(each.shape for each in inputs))

    def forward(self, ctx: Context, *inputs: Any) -> Any:
        return steps.compute(self.write, *inputs, shape=self.output_shape(*inputs), dtype=self.dtype)

    def gradients(self, node: Node, needed: Sequence[bool], *upstream: Any) -> Sequence[Any]:
        loads, of_result, output = list(map(terms.load, node.inputs)), terms.load(*upstream), terms.load(node.output)
        result = self.write(*loads)
        if self.slopes is None:
            found = terms.gradients(result, of_result)
            parts = [found.get(each) for each in loads]
        else:
            parts = list(self.slopes(of_result, result, *loads))

        def gradient(x: Value, part: Term | None) -> Any:
            if part is None:  # as of `floor`, where PyTorch gives zeros too
                return Fill(x.shape, 0.0)()
            return _evaluate(part.substituted(lambda term: output if term is result else None), *upstream)

        return [gradient(x, part) if need else None for x, need, part in zip(node.inputs, needed, parts, strict=True)]

    def reference(self, *inputs: Any) -> Any:
        floats = next((each.dtype for each in inputs if each.is_floating_point()), torch.float32)
        found: dict[Term, Tensor] = {}
        for term in self.write(*(terms.load(each.to(floats)) for each in inputs)).walk():
            found[term] = _in_pytorch(term, floats, *(found[argument] for argument in term.arguments)).to(floats)
        result = found[term].expand(torch.broadcast_shapes(*(each.shape for each in inputs)))
        return result if self.dtype is torch.float32 else result.to(self.dtype)


def _evaluate(term: Term, upstream: Value) -> Value:
    """For a term that loads values. The upstream gradient comes last, so that the result takes the others' order."""
    if term.opcode == Opcode.load:
        value: Value = term.operand
        return value
    loaded = [each.operand for each in term.walk() if each.opcode == Opcode.load and each.operand is not upstream]
    inputs = [*dict.fromkeys(loaded), upstream]

    def write(*given: Term) -> Term:
        return term.substituted(lambda each: given[inputs.index(each.operand)] if each.opcode == Opcode.load else None)

    return each(write, *inputs)


_IN_PYTORCH: dict[Opcode, Callable[..., Tensor]] = {
    **{getattr(Opcode, name): getattr(torch, name) for name in ("add", "subtract", "multiply", "divide", "maximum")},
    **{getattr(Opcode, name): getattr(torch, name) for name in ("minimum", "less", "less_equal", "absolute", "floor")},
    **{getattr(Opcode, name): getattr(torch, name) for name in ("exp", "expm1", "log", "log1p", "sin", "cos", "erf")},
    Opcode.power: torch.pow,
    Opcode.equal: torch.eq,
    Opcode.square_root: torch.sqrt,
    Opcode.select: lambda condition, a, b: torch.where(condition != 0, a, b),
}


def _in_pytorch(term: Term, floats: torch.dtype, *given: Tensor) -> Tensor:
    first, second = fixed((term.first, term.second))
    match term.opcode:
        case Opcode.load:
            tensor: Tensor = term.operand
            return tensor
        case Opcode.constant:
            return torch.tensor(first, dtype=floats, device="cpu")
        case Opcode.affine:
            return given[0] * first + second  # type: ignore[no-any-return]
        case Opcode.activate | Opcode.slope:
            activation = Activation(term.kind, *(None if math.isnan(each) else each for each in (first, second)))  # type: ignore[arg-type]
            if term.opcode == Opcode.activate:
                return activation.reference(*given)
            return torch.func.vjp(activation.reference, given[0].detach())[1](given[1])[0]  # type: ignore[no-any-return]
    return _IN_PYTORCH[term.opcode](*given)


@dataclass(frozen=True, eq=False)
class Fill(Op):
    """Called with nothing."""

    shape: Shape
    number: float
    dtype: torch.dtype = torch.float32

    def outputs(self, *inputs: Any) -> list[tuple[Shape, torch.dtype]]:
        return [(self.shape, self.dtype)]

    def forward(self, ctx: Context, *inputs: Any) -> Any:
        return steps.store(self.number, empty((), dtype=self.dtype)).expand(self.shape)

    def gradients(self, node: Node, needed: Sequence[bool], *upstream: Any) -> Sequence[Any]:
        return []

    def reference(self, *inputs: Any) -> Any:
        return torch.full(fixed(self.shape), fixed(self.number), dtype=self.dtype, device="cpu")


def each(write: Callable[..., Term], *inputs: Value, dtype: torch.dtype = torch.float32) -> Value:
    """A formula that no pattern looks for, applied."""
    result: Value = Formula(write, dtype=dtype)(*inputs)
    return result


SUM, DIFFERENCE = Formula(Term.__add__, "sum"), Formula(Term.__sub__, "difference")
PRODUCT, QUOTIENT = Formula(Term.__mul__, "product"), Formula(Term.__truediv__, "quotient")
SQUARE, CUBE = Formula(lambda x: x * x, "square"), Formula(lambda x: x * x * x, "cube")
ROOT, INVERSE_ROOT = Formula(terms.sqrt, "root"), Formula(lambda x: 1 / terms.sqrt(x), "inverse root")
# A length, whose gradient at zero is zero.
LENGTH = Formula(terms.sqrt, slopes=lambda g, y, x: [terms.select(terms.equal(y, 0), 0, g / (y * 2))])


def times(factor: float) -> Formula:
    return Formula(lambda x: x * factor, "times", factor)


def over(divisor: float) -> Formula:
    return Formula(lambda x: x / divisor, "times", 1 / divisor)


def plus(addend: float) -> Formula:
    return Formula(lambda x: x + addend, "plus", addend)


def filled(number: float, where: bool) -> Formula:
    """Of a tensor and a mask. `number` goes wherever the mask is `where`."""
    order = 1 if where else -1
    return Formula(lambda x, mask: terms.select(mask, *(number, x)[::order]), "filled" if where else "kept", number)


def activating(activation: Activation) -> Formula:
    return Formula(lambda x: terms.activate(x, activation.kind, *activation.bounds), "activation", activation=activation)
