"""Hands scheduled steps to the extension, with every size as a line of the current scope's calculation."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from fulltilt import _native
from fulltilt._native import Opcode
from fulltilt.engine import extension
from fulltilt.engine.graph.shapes import Shape, span
from fulltilt.engine.graph.symbols import line_of
from fulltilt.engine.graph.terms import Term
from fulltilt.engine.graph.values import Value
from fulltilt.engine.plans.arrays import Array, Buffer
from fulltilt.engine.plans.scheduling import Loop
from fulltilt.engine.plans.steps import Call, Pass

_ELEMENTS = "", "_mask", "_integer", "_bfloat16", "_float16"
_LOADS = {dtype: Opcode[f"load{name}"] for dtype, name in zip(extension.DTYPES, _ELEMENTS, strict=True)}
_STORES = {dtype: Opcode[f"store{name}"] for dtype, name in zip(extension.DTYPES, _ELEMENTS, strict=True)}

Within = Mapping[
    Buffer, tuple[Buffer, int]
]  # buffers that lie inside an input or an output, so many bytes from its start


def port_of(tensor: Array | Value) -> tuple[int, list[int], list[int]]:
    dtype = tensor.stored if isinstance(tensor, Value) else tensor.dtype
    return extension.DTYPES.index(dtype), list(map(line_of, tensor.shape)), list(map(line_of, tensor.strides))


def assemble(
    steps: Sequence[Call | Loop],
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    cost: int,
    within: Within | None = None,
    gradients: int = 0,
) -> _native.Plan:
    """The plan is given a tensor for each input, and makes one for each output. It finds room for all other buffers.

    `cost` is that of its nodes. So many of the last outputs are `gradients`, whose tensors it uses again once nothing
    else holds them.
    """
    ports = {array.buffer: place for place, array in enumerate([*inputs, *outputs])}
    places = {buffer: (place, 0) for buffer, place in ports.items()}
    places |= {buffer: (ports[outer], start) for buffer, (outer, start) in (within or {}).items()}
    first_block, blocks, assembled = len(inputs) + len(outputs), list[list[int]](), list[Any]()

    def operand(word: Any) -> tuple[int, int]:
        if type(word) is not Array:
            return -1, line_of(word.value if isinstance(word, Enum) else 0 if word is None else word)
        buffer, now = word.buffer, len(assembled)
        if buffer not in places:
            places[buffer] = first_block + len(blocks), 0
            blocks.append([line_of(buffer.size * buffer.dtype.itemsize), now, now])
        place, start = places[buffer]
        if place >= first_block:
            blocks[place - first_block][2] = now
        return place, line_of(start + word.offset * buffer.dtype.itemsize)

    work: object
    last_use = {buffer: step for step in steps for part in _parts(step) for buffer in (*part.reads, *part.writes)}
    for step in steps:
        if isinstance(step, Loop):
            for buffer in (each.writes[0] for each in step.passes if each.writes[0].narrow):
                places.pop(buffer, None)  # the backward pass widens an input anew, so the first copy need not last
            program = _Program(step)
            work, words = program.lines(), program.operands
        else:
            for written, read in step.in_place.items():
                if written not in places and last_use[read] is step and places[read][0] >= first_block:
                    places[written] = places[read]
            work, words = step.kernel.value, step.words
        assembled.append((work, list(map(operand, words))))
    tensors = list(map(port_of, inputs)), list(map(port_of, outputs))
    return _native.Plan(extension.kernels, *tensors, blocks, assembled, _conformed, line_of(cost), gradients)


def _parts(step: Call | Loop) -> Sequence[Call | Pass]:
    return step.passes if isinstance(step, Loop) else [step]


class _Program:
    """A loop's instructions, in which each distinct term is computed once."""

    def __init__(self, loop: Loop) -> None:
        self.operands: list[Array] = []
        self._shape, self._order = loop.passes[-1].shape, loop.passes[-1].order
        self._layouts: dict[tuple[Any, ...], int] = {}
        self._strides: list[int] = []
        self._offsets: list[int] = []
        self._instructions: dict[tuple[Any, ...], int] = {}
        made: dict[Buffer, int] = {}
        for term, target, is_sum in (result for step in loop.passes for result in step.results):
            registers: dict[Term, int] = {}
            for part in term.walk():
                is_at_hand = part.opcode == Opcode.load and part.operand.buffer in made
                registers[part] = made[part.operand.buffer] if is_at_hand else self._compute(part, registers)
            made[target.buffer] = registers[term]
            if target.buffer not in loop.unstored:
                opcode = Opcode.sum if is_sum else _STORES[target.dtype]
                self._emit(Term(opcode), [registers[term]], self._operand(target, target.strides))

    def lines(self) -> tuple[Any, ...]:
        shape = [line_of(self._shape[dim]) for dim in self._order]
        return list(self._instructions), shape, self._strides, self._offsets

    def _compute(self, term: Term, registers: dict[Term, int]) -> int:
        if term.opcode == Opcode.load:
            return self._emit(Term(_LOADS[term.operand.dtype]), [], self._operand(term.operand, term.operand.strides))
        operand = self._operand(*term.operand) if term.opcode == Opcode.dropout else 0
        return self._emit(term, [registers[argument] for argument in term.arguments], operand)

    def _emit(self, term: Term, arguments: list[int], operand: int) -> int:
        a, b, c = [*arguments, -1, -1, -1][:3]
        fields = term.opcode, a, b, c, operand, line_of(term.first), line_of(term.second), term.kind
        return self._instructions.setdefault(fields, len(self._instructions))

    def _operand(self, array: Array, strides: Shape, first: int = 0) -> int:
        steps = [line_of(strides[dim]) for dim in self._order]
        number = self._layouts.setdefault(
            (array.buffer, line_of(array.offset), line_of(first), *steps), len(self.operands)
        )
        if number == len(self.operands):
            self.operands.append(array)
            self._strides += steps
            self._offsets.append(line_of(first))
        return number


def _conformed(tensor: Tensor, element: int, shape: Shape, strides: Shape) -> Tensor:
    """For a gradient in another layout, or a saved tensor that a hook has handed back in one."""
    if tensor.shape != shape:
        raise RuntimeError(
            f"A tensor that the backward pass needs has changed its shape from {shape} to {tensor.shape}."
        )
    distinct = tuple(size if stride else 1 for size, stride in zip(shape, strides, strict=True))
    memory = torch.empty(span(shape, strides), dtype=extension.DTYPES[element], device="cpu")
    return memory.as_strided(distinct, strides).copy_(tensor.detach()[tuple(map(slice, distinct))])
