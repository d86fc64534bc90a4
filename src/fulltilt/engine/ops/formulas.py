"""Pointwise ops. Each is a formula over terms, from which its gradient follows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fulltilt._native import Opcode
from fulltilt.engine.graph import terms
from fulltilt.engine.graph.shapes import Shape, broadcast_shape
from fulltilt.engine.graph.symbols import fixed
from fulltilt.engine.graph.terms import Term
from fulltilt.engine.graph.values import Node, Value
from fulltilt.engine.ops.activations import Activation
from fulltilt.engine.ops.base import Context, Primitive
from fulltilt.engine.ops.interpreting import interpret
from fulltilt.engine.plans import steps
from fulltilt.engine.plans.arrays import empty

MOST_FILLED = 65_536  # a larger new tensor is usually a mask or a buffer, which PyTorch goes on to work on


@dataclass(frozen=True, eq=False)
class Formula(Primitive):
    """`write` takes a term for each input. Patterns know a formula by its name and its number."""

    write: Callable[..., Term]
    name: str = ""
    number: float = 0.0
    dtype: torch.dtype = torch.float32
    # Where PyTorch's gradient is not the plain derivative: from the upstream gradient, the result and the inputs.
    slopes: Callable[..., Sequence[Term | None]] | None = None
    activation: Activation | None = None  # set if that is all it is

    def outputs(self, *inputs: Any) -> list[tuple[Shape, torch.dtype]]:
        return [(self.output_shape(*inputs), self.dtype)]

    def output_shape(self, *inputs: Any) -> Shape:
        return broadcast_shape(*(each.shape for each in inputs))

    def forward(self, ctx: Context, *inputs: Any) -> Any:
        return steps.compute(self.write, *inputs, shape=self.output_shape(*inputs), dtype=self.dtype)

    def gradients(self, node: Node, needed: Sequence[bool], *upstream: Any) -> Sequence[Any]:
        result, parts = self._derived(terms.load(*upstream), *map(terms.load, node.inputs))
        output = terms.load(node.output)

        def gradient(x: Value, part: Term | None) -> Value:
            if part is None:  # as of `floor`, where PyTorch gives zeros too
                return Fill(x.shape, 0.0)()
            return _evaluate(part.substituted(lambda term: output if term is result else None), *upstream)

        return [gradient(x, part) if need else None for x, need, part in zip(node.inputs, needed, parts, strict=True)]

    def reference(self, *inputs: Any) -> Any:
        result = interpret(*self._derived(terms.load(-1), *map(terms.load, range(len(inputs)))), inputs)
        return result if self.dtype is torch.float32 else result.to(self.dtype)

    def _derived(self, upstream: Term, *loads: Term) -> tuple[Term, Sequence[Term | None]]:
        """The result, and each input's gradient."""
        result = self.write(*loads)
        if self.slopes is not None:
            return result, self.slopes(upstream, result, *loads)
        return result, list(map(terms.gradients(result, upstream).get, loads))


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


@dataclass(frozen=True, eq=False)
class Fill(Primitive):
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
    return Formula(write, dtype=dtype)(*inputs)


SUM, DIFFERENCE = Formula(Term.__add__, "sum"), Formula(Term.__sub__, "difference")
PRODUCT, QUOTIENT = Formula(Term.__mul__, "product"), Formula(Term.__truediv__, "quotient")
SQUARE, CUBE = Formula(lambda x: x * x, "square"), Formula(lambda x: x * x * x, "cube")
ROOT, INVERSE_ROOT = Formula(terms.sqrt, "root"), Formula(lambda x: 1 / terms.sqrt(x), "inverse root")


def _slope_of_length(g: Term, y: Term, x: Term) -> list[Term]:
    """Zero at zero, where the next derivative must not divide by it either."""
    return [terms.select(x, g / (terms.sqrt(terms.select(x, x, 1)) * 2), 0)]


LENGTH = Formula(terms.sqrt, slopes=_slope_of_length)


def times(factor: float) -> Formula:
    return Formula(lambda x: x * factor, "times", factor)


def over(divisor: float) -> Formula:
    return Formula(lambda x: x / divisor, "times", 1 / divisor if divisor else math.inf)


def plus(addend: float) -> Formula:
    return Formula(lambda x: x + addend, "plus", addend)


def filled(number: float, where: bool) -> Formula:
    """Of a tensor and a mask. `number` goes wherever the mask is `where`."""
    order = 1 if where else -1
    return Formula(lambda x, mask: terms.select(mask, *(number, x)[::order]), "filled" if where else "kept", number)


def activating(activation: Activation) -> Formula:
    kind, bounds = activation.kind, activation.bounds
    return Formula(lambda x: terms.activate(x, kind, *bounds), "activation", activation=activation)
