"""The pointwise calls that can be chained, each as a few instructions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from fulltilt._native import ActivationKind, Opcode
from fulltilt.engine.ops.activations import Activation
from fulltilt.engine.ops.program import Program


@dataclass(frozen=True, eq=False)
class Formula:
    """`write` takes a program and a register for each input, and returns the result's."""

    name: str
    write: Callable[..., int]
    keeps_inputs: bool = False  # as PyTorch does for the backward pass, so that a model cannot be changing them
    number: float = 0.0


def _binary(name: str, opcode: Opcode, keeps_inputs: bool = False) -> Formula:
    return Formula(name, lambda program, a, b: program.emit(opcode, a, b), keeps_inputs)


def _reciprocal(program: Program, x: int) -> int:
    return program.emit(Opcode.divide, program.constant(1), x)


SUM, DIFFERENCE = _binary("sum", Opcode.add), _binary("difference", Opcode.subtract)
PRODUCT, QUOTIENT = _binary("product", Opcode.multiply, True), _binary("quotient", Opcode.divide, True)
SQUARE = Formula("square", lambda program, x: program.emit(Opcode.multiply, x, x), True)
CUBE = Formula("cube", lambda program, x: program.emit(Opcode.multiply, SQUARE.write(program, x), x), True)
ROOT = Formula("root", lambda program, x: program.emit(Opcode.square_root, x))
INVERSE_ROOT = Formula("inverse root", lambda program, x: _reciprocal(program, ROOT.write(program, x)))
PLUS_PRODUCT = Formula("plus product", lambda program, x, a, b: SUM.write(program, x, PRODUCT.write(program, a, b)))
CHOICE = Formula("choice", lambda program, mask, a, b: program.emit(Opcode.select, mask, a, b))


def _hardsigmoid(program: Program, x: int) -> int:
    return activating(Activation(ActivationKind.clamp, 0.0, 1.0)).write(program, program.affine(x, 1 / 6, 0.5))


HARDSIGMOID = Formula("hardsigmoid", _hardsigmoid, True)


@lru_cache(1024)
def times(factor: float) -> Formula:
    return Formula("times", lambda program, x: program.affine(x, factor), number=factor)


@lru_cache(1024)
def over(divisor: float) -> Formula:
    """A true division, since a product with the inverse could round a whole number down."""
    return Formula(
        "times", lambda program, x: program.emit(Opcode.divide, x, program.constant(divisor)), number=1 / divisor
    )


@lru_cache(1024)
def plus(addend: float) -> Formula:
    return Formula("plus", lambda program, x: program.affine(x, 1, addend), number=addend)


@lru_cache(1024)
def subtracted_from(minuend: float) -> Formula:
    return Formula("subtracted", lambda program, x: program.affine(x, -1, minuend))


@lru_cache(1024)
def filled(value: float, where: bool) -> Formula:
    """Of a tensor and a mask. `value` goes wherever the mask is `where`."""

    def write(program: Program, x: int, mask: int) -> int:
        return program.emit(Opcode.select, mask, *(program.constant(value), x)[:: 1 if where else -1])

    return Formula("filled" if where else "kept", write, number=value)


@lru_cache(1024)
def dropout(probability: float) -> Formula:
    """Of a tensor and a seed, whose register holds the factors."""
    return Formula("dropout", PRODUCT.write, number=probability)


@lru_cache(1024)
def activating(activation: Activation) -> Formula:
    first, second = activation.bounds

    def write(program: Program, x: int) -> int:
        return program.emit(Opcode.activate, x, first=first, second=second, kind=activation.kind)

    return Formula("activation", write, not activation.keeps_output)
