"""Turns nodes into steps. Inputs of 16-bit floats are widened where they are first read, and outputs are narrowed."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch

from fulltilt.engine.graph.shapes import Shape, order_of, span, steps_alike, strides_in
from fulltilt.engine.graph.values import Node, Value
from fulltilt.engine.ops.base import Backward, Context
from fulltilt.engine.plans import steps
from fulltilt.engine.plans.arrays import Array, Buffer, empty
from fulltilt.engine.plans.steps import Step


class Lowering:
    """Knows the array of each value so far. `backward` has the nodes of the backward pass that will follow, if any."""

    def __init__(self, backward: Sequence[Node] = ()) -> None:
        self.arrays: dict[Value, Array] = {}
        self._contexts = {node.op.node: Context(node.op.needed) for node in backward if type(node.op) is Backward}
        self._delivered: set[Buffer] = set()

    def add_input(self, value: Value, strides: Shape | None = None) -> Array:
        strides = value.strides if strides is None else strides
        buffer = Buffer(span(value.shape, strides), value.stored, is_input=True)
        array = self.arrays[value] = Array(buffer, value.shape, strides)
        if value.stored is not value.dtype:
            distinct = replace(
                array, shape=tuple(size if step else 1 for size, step in zip(value.shape, strides, strict=True))
            )
            wide = empty(distinct.shape, distinct.order())
            wide.buffer.narrow, self.arrays[value] = distinct, wide.expand(value.shape)
        return array

    def lower(self, nodes: Sequence[Node]) -> list[Step]:
        with steps.collecting() as made:
            for node in nodes:
                start, given = len(made), [value and self.arrays[value] for value in node.inputs]
                results: Any
                if type(node.op) is Backward:
                    found = node.op.node.op.backward(self._contexts[node.op.node], *given)
                    results = [each for each, need in zip(found, node.op.needed, strict=False) if need]
                else:
                    results = node.op.forward(self._contexts.get(node) or Context((False,) * len(given)), *given)
                self.arrays.update(zip(node.outputs, [results] if type(results) is Array else results, strict=True))
                for changed in filter(None, map(given.__getitem__, node.op.changes)):
                    if (narrow := changed.buffer.narrow) is not None:
                        steps.copy(_widened(changed.buffer), narrow)
                for step in made[start:] if node.labels else ():
                    step.works = list(node.labels)
        return made

    def deliver(
        self,
        value: Value,
        strides: Shape | None,
        made: list[Step],
        private: Collection[Buffer] = (),
        stored: torch.dtype | None = None,
    ) -> Array:
        """The value in a buffer that can become a tensor of its own: with these strides, or else in its own order.

        A copy is added to `made` unless those steps leave it so, in a buffer that is not `private`. `stored` is the
        tensor's type, if not the value's.
        """
        array, stored = self.arrays[value], stored or value.stored
        if strides is None:
            strides = strides_in(array.shape, steps.leading_order(array.shape, [array]))
        buffer = array.buffer
        is_free = not (buffer.is_input or buffer.narrow or buffer in self._delivered or buffer in private)
        is_laid_out = array.fills_buffer() and steps_alike(array.shape, array.strides, strides)
        if not (is_free and is_laid_out and stored is array.dtype):
            with steps.collecting() as copying:
                order = order_of(array.shape, strides)
                if stored is array.dtype:
                    array = steps.copied_into(array, order)
                else:
                    array = steps.copy(steps.readable_in(array, array.shape, order), empty(array.shape, order, stored))
            made += copying
        self._delivered.add(array.buffer)
        return replace(array, strides=strides)


def with_widening(made: Sequence[Step]) -> list[Step]:
    """The steps of one pass, with each narrow input widened just before they first read it."""
    done = set[Buffer]()
    with steps.collecting() as result:
        for step in made:
            for buffer in step.reads:
                if (narrow := buffer.narrow) is not None and buffer not in done:
                    done.add(buffer)
                    steps.copy(narrow, _widened(buffer))
                    result[-1].works = step.works
            result.append(step)
    return result


def note_kept(arrays: Collection[Array]) -> None:
    """What PyTorch would keep of a widened input, it keeps of the input itself."""
    for buffer in (array.buffer for array in arrays):
        if buffer.narrow is not None and buffer.narrow.fills_buffer():
            buffer.narrow.buffer.is_kept, buffer.narrow.buffer.is_viewed = buffer.is_kept, buffer.is_viewed


def _widened(buffer: Buffer) -> Array:
    assert buffer.narrow is not None
    return Array(buffer, buffer.narrow.shape, strides_in(buffer.narrow.shape, buffer.narrow.order()))
