"""Programs for the pointwise kernel: writing them, differentiating them, and fitting them to tensors."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fulltilt import _native
from fulltilt._native import ActivationKind, Opcode

Shape = tuple[int, ...]

FEWEST_COLUMNS = 8  # a shorter innermost dimension leaves most of a vector idle

_ARGUMENTS = {Opcode.select: 3} | dict.fromkeys((Opcode.load, Opcode.load_mask, Opcode.dropout, Opcode.constant), 0)
_ARGUMENTS |= dict.fromkeys((Opcode.store, Opcode.sum, Opcode.affine, Opcode.square_root, Opcode.activate), 1)


class Instruction(NamedTuple):
    """As in csrc/api.h. `a`, `b` and `c` are the numbers of earlier instructions."""

    opcode: Opcode
    a: int = 0
    b: int = 0
    c: int = 0
    operand: int = 0
    first: float = 0.0
    second: float = 0.0
    kind: ActivationKind = ActivationKind.clamp
    size: int = 0

    @property
    def arguments(self) -> Shape:
        return (self.a, self.b, self.c)[: _ARGUMENTS.get(self.opcode, 2)]


class Program:
    def __init__(self, instructions: Sequence[Instruction] = ()) -> None:
        self.instructions = list(instructions)

    def emit(self, opcode: Opcode, *arguments: int, **fields: object) -> int:
        instruction = Instruction(opcode, *arguments, **fields)  # type: ignore[arg-type]
        if instruction not in self.instructions:
            self.instructions.append(instruction)
        return self.instructions.index(instruction)

    def affine(self, x: int, factor: float = 1.0, addend: float = 0.0) -> int:
        return self.emit(Opcode.affine, x, first=factor, second=addend)

    def constant(self, value: float) -> int:
        return self.emit(Opcode.constant, first=value)

    def differentiate(self, result: int, upstream: int) -> dict[int, int]:
        """Append the backward pass, and return the gradient of each operand that is loaded."""
        gradients = {result: upstream}
        for index in range(result, -1, -1):
            if index in gradients:
                for argument, part in self._parts(index, gradients[index]):
                    known = gradients.get(argument)
                    gradients[argument] = part if known is None else self.emit(Opcode.add, known, part)
        loads = ((index, self.instructions[index]) for index in gradients)
        return {load.operand: gradients[index] for index, load in loads if load.opcode == Opcode.load}

    def _parts(self, index: int, upstream: int) -> list[tuple[int, int]]:
        i, emit = self.instructions[index], self.emit
        match i.opcode:
            case Opcode.affine:
                return [(i.a, upstream if i.first == 1 else self.affine(upstream, i.first))]
            case Opcode.add:
                return [(i.a, upstream), (i.b, upstream)]
            case Opcode.subtract:
                return [(i.a, upstream), (i.b, self.affine(upstream, -1))]
            case Opcode.multiply:
                return [(i.a, emit(Opcode.multiply, upstream, i.b)), (i.b, emit(Opcode.multiply, upstream, i.a))]
            case Opcode.divide:
                quotient = emit(Opcode.divide, upstream, i.b)
                return [(i.a, quotient), (i.b, self.affine(emit(Opcode.multiply, quotient, index), -1))]
            case Opcode.square_root:
                return [(i.a, self.affine(emit(Opcode.divide, upstream, index), 0.5))]
            case Opcode.select:
                zero = self.constant(0)
                return [
                    (i.b, emit(Opcode.select, i.a, upstream, zero)),
                    (i.c, emit(Opcode.select, i.a, zero, upstream)),
                ]
            case Opcode.activate:
                return [(i.a, emit(Opcode.slope, i.a, upstream, first=i.first, second=i.second, kind=i.kind))]
        return []

    def pruned(self) -> list[Instruction]:
        """Only what leads to a store or a sum, numbered anew."""
        needed = {index for index, i in enumerate(self.instructions) if i.opcode in (Opcode.store, Opcode.sum)}
        for index in reversed(range(len(self.instructions))):
            if index in needed:
                needed.update(self.instructions[index].arguments)
        # Each store follows the instruction whose result it takes, which the kernel then computes in its place.
        places = {at: (i.a, at) if i.opcode == Opcode.store else (at, 0) for at, i in enumerate(self.instructions)}
        numbers = {old: new for new, old in enumerate(sorted(needed, key=places.__getitem__))}
        kept = (self.instructions[index] for index in numbers)
        return [i._replace(**dict(zip("abc", map(numbers.__getitem__, i.arguments), strict=False))) for i in kept]  # type: ignore[arg-type]


def fitted(
    instructions: Sequence[Instruction],
    shape: Shape,
    order: Shape,
    strides: Sequence[Shape],
    offsets: Sequence[int] = (),
) -> _native.Pointwise:
    """The program over `shape`, visited in `order`, with neighbouring dimensions merged where every operand allows."""
    dims: list[tuple[int, list[int]]] = []
    for dim in order:
        size, steps = shape[dim], [each[dim] for each in strides]
        if size == 1:
            continue
        if dims and dims[-1][1] == [size * step for step in steps]:
            size *= dims.pop()[0]
        dims.append((size, steps))
    dims = [(1, [0] * len(strides))] * (2 - len(dims)) + dims
    if dims[-1][0] < FEWEST_COLUMNS < dims[-2][0]:
        dims[-2:] = dims[-1], dims[-2]
    by_operand = [steps[operand] for operand in range(len(strides)) for _, steps in dims]
    program = [_native.Instruction(*instruction) for instruction in instructions]
    return _native.Pointwise(program, [size for size, _ in dims], by_operand, offsets or [0] * len(strides))


def broadcast_strides(shape: Shape, own_shape: Shape, strides: Shape) -> Shape:
    added = len(shape) - len(own_shape)
    sizes = zip(shape[added:], own_shape, strides, strict=True)
    return (0,) * added + tuple(stride if size == own else 0 for size, own, stride in sizes)


def is_repeated(shape: Shape, own_shape: Shape) -> bool:
    return math.prod(own_shape) < math.prod(shape)
