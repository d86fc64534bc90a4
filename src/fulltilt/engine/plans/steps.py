"""The steps that ops turn into. Nothing here computes: each function adds steps to the list that is being made."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from fulltilt._native import Kernel, Opcode
from fulltilt.engine.graph.shapes import Order, Shape, channels_last, contiguous, innermost
from fulltilt.engine.graph.terms import Term, as_term, load
from fulltilt.engine.plans.arrays import Array, Buffer, empty

FEWEST_TO_TRANSPOSE = 4096  # fewer values stay in the cache in whatever order they are read


class Written(NamedTuple):
    """Marks an argument that the kernel overwrites."""

    array: Array | None


class Changed(NamedTuple):
    """Marks one that it reads and writes."""

    array: Array | None


class Draw(NamedTuple):
    """The operand of a dropout term: a seed, and each value's place in the whole batch."""

    seed: Array
    strides: Shape
    first: int


@dataclass(eq=False)
class Call:
    kernel: Kernel
    words: list[Any]  # numbers, arrays and None
    reads: list[Buffer]
    writes: list[Buffer]
    works: list[object] = field(default_factory=list)  # what it is a part of, for an observer
    # For a buffer that it writes, one that it reads and whose memory it may take. That saves fetching other memory.
    in_place: dict[Buffer, Buffer] = field(default_factory=dict)


class Result(NamedTuple):
    term: Term
    target: Array
    is_sum: bool = False


@dataclass(eq=False)
class Pass:
    """A pointwise program. Each array that its terms load, and each target, has been expanded to `shape`."""

    shape: Shape
    order: Order
    results: list[Result]
    works: list[object] = field(default_factory=list)

    def __post_init__(self) -> None:
        terms = [term for result in self.results for term in result.term.walk()]
        self.length = len(terms)
        self.loads: list[Array] = [term.operand for term in terms if term.opcode == Opcode.load]
        seeds = [term.operand.seed for term in terms if term.opcode == Opcode.dropout]
        self.reads = [array.buffer for array in self.loads + seeds]
        self.writes = [result.target.buffer for result in self.results]


Step = Call | Pass

_steps: ContextVar[list[Step]] = ContextVar("steps")


@contextmanager
def collecting() -> Iterator[list[Step]]:
    token = _steps.set(steps := list[Step]())
    try:
        yield steps
    finally:
        _steps.reset(token)


def call(kernel: Kernel, *arguments: Any) -> Call:
    """The arguments are those in csrc/plans/steps.cpp, with a tuple of its fields for each struct."""
    step = Call(kernel, [], [], [])

    def add(argument: Any) -> None:
        if type(argument) in (Written, Changed):
            if argument.array is not None:
                step.writes.append(argument.array.buffer)
            step.words.append(argument.array) if type(argument) is Written else add(argument.array)
        elif isinstance(argument, tuple | list):
            for item in argument:
                add(item)
        else:
            step.words.append(argument)
            if type(argument) is Array:
                step.reads.append(argument.buffer)

    add(arguments)
    _steps.get().append(step)
    return step


def may_overwrite(step: Call, read: Array, written: Array | None) -> None:
    """For a kernel that reads each value only before it writes the result at the same place."""
    if written is not None and read.fills_buffer() and step.reads.count(read.buffer) == 1:
        step.in_place[written.buffer] = read.buffer


def store(term: Term | float, target: Array, order: Order | None = None) -> Array:
    """The arrays that `term` loads must have the target's shape."""
    _steps.get().append(Pass(target.shape, order or target.order(), [Result(as_term(term), target)]))
    return target


def compute(
    formula: Callable[..., Term], *operands: Array, shape: Shape | None = None, dtype: torch.dtype = torch.float32
) -> Array:
    """A new array of `formula`, which takes a term for each operand. They are broadcast to `shape`, or to the first."""
    shape = operands[0].shape if shape is None else shape
    order = leading_order(shape, operands)
    loads = [load(readable_in(operand, shape, order)) for operand in operands]
    return store(formula(*loads), empty(shape, order, dtype), order)


def leading_order(shape: Shape, operands: Sequence[Array]) -> Order:
    """That of the first operand with the whole shape. One that a kernel made comes before the model's own tensors."""
    whole = [each for each in operands if each.shape == shape and not each.repeats()]
    return min(whole, key=lambda each: each.buffer.is_input).order() if whole else contiguous(len(shape))


def readable_in(array: Array, shape: Shape, order: Order) -> Array:
    """Expanded to `shape`, and copied first if a pass in this order would jump through its memory."""
    if array.shape == shape and array.dtype is torch.float32 and array.numel() >= FEWEST_TO_TRANSPOSE:
        along = [dim for dim in order if shape[dim] > 1][-1]
        if not array.repeats() and innermost(shape, array.strides) != along:
            return copied_into(array, order)
    return array.expand(shape)


def total(array: Array, dims: Sequence[int]) -> Array:
    """The sum along these dimensions, which keep a size of 1."""
    order = leading_order(array.shape, [array])
    sums = empty(tuple(1 if dim in dims else size for dim, size in enumerate(array.shape)), order)
    _steps.get().append(Pass(array.shape, order, [Result(load(array), sums.expand(array.shape), is_sum=True)]))
    return sums


def copy(source: Array, target: Array) -> Array:
    """Whole numbers pass through floats."""
    return store(load(source.expand(target.shape)), target)


def copied_into(array: Array, order: Order) -> Array:
    shape, rank = array.shape, array.dim()
    result = empty(shape, order, array.dtype)
    if rank > 2 and array.dtype is torch.float32 and shape[1] > 1 and (pixels := math.prod(shape[2:])) > 1:
        if order == channels_last(rank) and array.is_contiguous():
            call(Kernel.transpose, shape[0], shape[1], pixels, array, Written(result))
            return result
        if order == contiguous(rank) and array.is_in(channels_last(rank)):
            call(Kernel.transpose, shape[0], pixels, shape[1], array, Written(result))
            return result
    return copy(array, result)


def arranged(array: Array, order: Order | None = None) -> Array:
    """`array` if it is dense in this order, or contiguous if none is given. Otherwise a copy that is."""
    order = order or contiguous(array.dim())
    return array if array.is_in(order) else copied_into(array, order)


def narrowed(array: Array, half: torch.dtype) -> Array:
    """The same values in 16-bit floats, with the same strides. `array` is dense."""
    source = array.buffer.narrow
    if array.dtype is half:
        return array
    if source is not None and source.dtype is half and source.fills_buffer():
        return replace(array, buffer=source.buffer)
    return copy(array, replace(array, buffer=Buffer(array.numel(), half), offset=0))


def reshaped(array: Array, shape: Shape) -> Array:
    result = array.view(shape) or arranged(array).view(shape)
    assert result is not None
    return result
