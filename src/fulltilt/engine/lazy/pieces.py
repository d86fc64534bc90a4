"""A piece is a run of nodes with a plan for each pass. To autograd it is one node."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from fulltilt._native import Kernel
from fulltilt.engine.graph.shapes import Shape, strides_in
from fulltilt.engine.graph.values import Graph, Node, Value, cost_of, inputs_of
from fulltilt.engine.lazy.observing import plan_of
from fulltilt.engine.ops.differentiating import differentiate
from fulltilt.engine.plans import steps
from fulltilt.engine.plans.arrays import Array, Buffer, empty
from fulltilt.engine.plans.lowering import Lowering, note_kept, with_widening
from fulltilt.engine.plans.scheduling import joined, needed_from_before, pruned, with_recomputation
from fulltilt.engine.plans.steps import Step, Written

CACHE_LINE = 64


def gradient_strides(array: Array) -> Shape:
    """A gradient with its weight's very strides becomes `grad` without a copy."""
    return array.strides if array.is_in(order := array.order()) else strides_in(array.shape, order)


class Piece:
    """`tracked` are the outputs that get a gradient. `exposed` are those that the model gets, in PyTorch's layout.

    `hidden` has the strides of each input that only pieces ever see.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        outputs: Sequence[Value],
        tracked: Collection[Value],
        exposed: Collection[Value],
        hidden: Mapping[Value, Shape],
    ) -> None:
        self.nodes, self.inputs = nodes, inputs_of(nodes)
        self.outputs = sorted(outputs, key=lambda value: value not in tracked)
        upstream = {value: Value(value.shape, value.stored, False) for value in self.outputs if value in tracked}
        with Graph(False).active() as backward:
            gradients = differentiate(nodes, upstream, [each for each in self.inputs if each.requires_grad])
        self.sources = [self.inputs.index(value) for value in gradients]  # the inputs that get a gradient
        self.tracked = len(upstream)
        self.hidden = {value: hidden[value] for value in self.inputs if value in hidden}
        self.derived: dict[object, Any] = {}  # the pieces for its double backward

        lowering = Lowering(backward.nodes)
        inputs = [lowering.add_input(value, hidden.get(value)) for value in self.inputs]
        forward_steps = lowering.lower(nodes)
        note_kept([lowering.arrays[value] for value in self.inputs])
        viewed = {array.buffer for array in inputs if array.buffer.is_viewed}  # by the model, and not by a gradient
        wanted = [value.strides if value in exposed else None for value in self.outputs]
        self.strides = [
            strides or strides_in(array.shape, steps.leading_order(array.shape, [array]))
            for strides, array in zip(wanted, map(lowering.arrays.__getitem__, self.outputs), strict=True)
        ]
        given = [lowering.add_input(*pair) for pair in zip(upstream.values(), self.strides, strict=False)]
        backward_steps = lowering.lower(backward.nodes)
        earlier = {buffer for step in forward_steps for buffer in step.writes}
        results = [
            lowering.deliver(gradient, gradient_strides(lowering.arrays[value]), backward_steps, earlier, value.stored)
            for value, gradient in gradients.items()
        ]
        backward_steps = pruned(backward_steps, [result.buffer for result in results])
        directly_read = set(needed_from_before(with_widening(backward_steps)))
        own = {lowering.arrays[value].buffer for value in self.outputs}
        backward_steps = with_recomputation(pruned(forward_steps, own | directly_read), own, backward_steps)
        backward_steps = with_widening(backward_steps)
        needed = [each for each in needed_from_before(backward_steps) if all(each is not g.buffer for g in given)]

        # The model may change what it gets, so the backward pass must not depend on that.
        made = [
            lowering.deliver(value, strides, forward_steps, set(needed) if value in exposed else ())
            for value, strides in zip(self.outputs, self.strides, strict=True)
        ]
        kept = {array.buffer: (place, array) for place, array in enumerate([*inputs, *made])}
        for value, array in zip(self.inputs, inputs, strict=True):
            is_weight = value.is_parameter and array.buffer in directly_read
            if not (is_weight or array.buffer.is_kept or value in hidden):
                del kept[array.buffer]
        saved = [kept[buffer] for buffer in needed if buffer in kept]
        frame, before, after = _frame([buffer for buffer in needed if buffer not in kept], inputs, forward_steps)
        # Places among the inputs and what the plan makes. Those saved as aliases are places in that list.
        self.saved = [place for place, _ in saved] + [len(inputs) + len(made)] * len(frame)
        self.saved_as_aliases = [at for at, (_, array) in enumerate(saved) if array.buffer in viewed]

        cost = cost_of(nodes)
        stored = {array.buffer for array in made} | before.keys()
        self.plan = plan_of(
            joined(with_widening(pruned(forward_steps, stored)), stored), inputs, made + frame, cost, before
        )
        self.backward: Any = None
        if results:
            scheduled = joined(backward_steps, {result.buffer for result in results})
            self.backward = plan_of(scheduled, [*(array for _, array in saved), *frame, *given], results, cost, after)
        self.size = len(forward_steps) + len(backward_steps)


def _frame(buffers: list[Buffer], inputs: list[Array], forward: list[Step]) -> tuple[list[Array], Any, Any]:
    """The one tensor, if any, that carries these buffers to the backward pass, and where each pass finds them in it.

    The forward pass gets the steps that copy the inputs among them.
    """
    frame = Buffer(0, torch.float32)
    before, after, start = {}, {}, 0
    for buffer in buffers:
        own = buffer
        if buffer.is_input:
            source = next(array for array in inputs if array.buffer is buffer)
            target = replace(source, buffer=(own := Buffer(buffer.size, buffer.dtype)))
            with steps.collecting() as copying:
                if buffer.dtype is torch.float32 and buffer.size > source.numel() and not source.repeats():
                    steps.copy(source, target)
                else:
                    steps.call(Kernel.copy_bytes, buffer.size * buffer.dtype.itemsize, source, Written(target))
            forward[:0] = copying
        before[own] = after[buffer] = frame, start
        # An odd number of lines keeps buffers of equal size from mapping, element by element, to the same cache set.
        start += (buffer.size * buffer.dtype.itemsize // (2 * CACHE_LINE) * 2 + 3) * CACHE_LINE
    frame.size = start // 4
    return [replace(empty((frame.size,)), buffer=frame)] * bool(buffers), before, after
