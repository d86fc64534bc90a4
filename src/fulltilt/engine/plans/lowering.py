"""Turns nodes into steps."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from fulltilt.engine.graph.shapes import Shape, order_of, span, steps_alike, strides_in
from fulltilt.engine.graph.values import Node, Value
from fulltilt.engine.ops.base import Backward, Context
from fulltilt.engine.plans import steps
from fulltilt.engine.plans.arrays import Array, Buffer
from fulltilt.engine.plans.steps import Step


class Lowering:
    """Knows the array of each value so far. `backward` has the nodes of the backward pass that will follow, if any."""

    def __init__(self, backward: Sequence[Node] = ()) -> None:
        self.arrays: dict[Value, Array] = {}
        self._contexts = {node.op.node: Context(node.op.needed) for node in backward if type(node.op) is Backward}
        self._delivered: set[Buffer] = set()

    def add_input(self, value: Value, strides: Shape | None = None) -> Array:
        strides = value.strides if strides is None else strides
        buffer = Buffer(span(value.shape, strides), value.dtype, is_input=True)
        array = self.arrays[value] = Array(buffer, value.shape, strides)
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
                for step in made[start:] if node.labels else ():
                    step.works = list(node.labels)
        return made

    def deliver(self, value: Value, strides: Shape | None, made: list[Step], private: Collection[Buffer] = ()) -> Array:
        """The value in a buffer that can become a tensor of its own: with these strides, or else in its own order.

        A copy is added to `made` unless those steps leave it so, in a buffer that is not `private`.
        """
        array = self.arrays[value]
        if strides is None:
            strides = strides_in(array.shape, steps.leading_order(array.shape, [array]))
        buffer = array.buffer
        is_free = not (buffer.is_input or buffer in self._delivered or buffer in private)
        if not (is_free and array.fills_buffer() and steps_alike(array.shape, array.strides, strides)):
            with steps.collecting() as copying:
                array = steps.copied_into(array, order_of(array.shape, strides))
            made += copying
        self._delivered.add(array.buffer)
        return replace(array, strides=strides)
