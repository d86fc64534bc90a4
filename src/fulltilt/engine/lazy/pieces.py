"""A piece is a run of nodes with a plan for each pass. To autograd it is one node."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fulltilt import _native
from fulltilt._native import Kernel
from fulltilt.engine import internals
from fulltilt.engine.fallback import FallbackError
from fulltilt.engine.functions import KernelFunction, applier
from fulltilt.engine.graph.shapes import Shape, order_of, strides_in
from fulltilt.engine.graph.symbols import Scope
from fulltilt.engine.graph.values import Graph, Node, Value, inputs_of, leading_to
from fulltilt.engine.lazy.observing import plan_of
from fulltilt.engine.lazy.references import run_references
from fulltilt.engine.ops.differentiating import differentiate
from fulltilt.engine.ops.views import Reshape
from fulltilt.engine.plans import steps
from fulltilt.engine.plans.arrays import Array, Buffer, empty
from fulltilt.engine.plans.lowering import Lowering
from fulltilt.engine.plans.scheduling import joined, needed_from_before, pruned, with_recomputation
from fulltilt.engine.plans.steps import Step, Written
from fulltilt.engine.sharding.shard import Shard, working_on

MOST_DERIVED = 8  # plans for the double backward of one piece
CACHE_LINE = 64


def gradient_strides(array: Array) -> Shape:
    """A gradient with its weight's very strides becomes `grad` without a copy."""
    return array.strides if array.is_in(array.order()) else strides_in(array.shape, order_of(array.shape, array.strides))


@dataclass(slots=True)
class Run:
    """What the pieces of one flush share."""

    numbers: _native.Numbers
    variables: list[float]
    shard: Shard | None
    all_reduce: Callable[[bytes], bytes] | None
    has_hooks: bool  # on saved tensors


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
        upstream = {value: Value(value.shape, value.dtype, False) for value in self.outputs if value in tracked}
        with Graph(False).active() as backward:
            gradients = differentiate(nodes, upstream, [each for each in self.inputs if each.requires_grad])
        self._sources = [self.inputs.index(value) for value in gradients]  # the inputs that get a gradient
        self._tracked = len(upstream)
        self._hidden = {value: hidden[value] for value in self.inputs if value in hidden}
        self._derived: dict[object, tuple[Piece, list[Value | None], _native.Numbers] | None] = {}

        lowering = Lowering(backward.nodes)
        inputs = [lowering.add_input(value, hidden.get(value)) for value in self.inputs]
        forward_steps = lowering.lower(nodes)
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
            lowering.deliver(gradient, gradient_strides(lowering.arrays[value]), backward_steps, earlier)
            for value, gradient in gradients.items()
        ]
        backward_steps = pruned(backward_steps, [result.buffer for result in results])
        directly_read = set(needed_from_before(backward_steps))
        own = {lowering.arrays[value].buffer for value in self.outputs}
        backward_steps = with_recomputation(pruned(forward_steps, own | directly_read), own, backward_steps)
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
        # Which tensors are saved, among the inputs and what the forward plan makes, and whether as a detached alias.
        self._saved = [(place, array.buffer in viewed) for place, array in saved]
        self._saved += [(len(inputs) + len(made), False)] * len(frame)

        stored = {array.buffer for array in made} | before.keys()
        self.plan = plan_of(joined(pruned(forward_steps, stored), stored), inputs, made + frame, before)
        self._backward = None
        if results:
            scheduled = joined(backward_steps, {result.buffer for result in results})
            self._backward = plan_of(scheduled, [*(array for _, array in saved), *frame, *given], results, after)
        self.size = len(forward_steps) + len(backward_steps)

    @property
    def finish(self) -> Callable[..., None] | None:
        return self._attach if self._sources else None

    def _attach(self, run: Run, tensors: Sequence[Tensor], made: list[Tensor]) -> None:
        """`made` is what `plan` has made from these inputs."""
        _attach((self, run, tensors, made), *map(tensors.__getitem__, self._sources))

    def differentiate_again(self, ctx: Any, inputs: Sequence[Tensor], upstream: Sequence[Any]) -> list[Tensor | None]:
        """For a backward pass that is itself differentiated, or whose gradients are more than floats in memory."""
        wanted = tuple(internals.is_gradient_wanted(node) for node, _ in ctx.next_functions if node is not None)
        if not any(wanted):
            return [None] * len(wanted)
        if torch.is_grad_enabled() and all(each is None or _native.is_float_array(each) for each in upstream):
            key = tuple(ctx.run.variables), wanted, *(None if each is None else each.requires_grad for each in upstream)
            if key not in self._derived:
                if len(self._derived) >= MOST_DERIVED:
                    self._derived.clear()
                self._derived[key] = self._derive(*key)
            if (derived := self._derived[key]) is not None:
                piece, (*order, gradients), numbers = derived
                tensors = [(*inputs, *upstream)[place] for place in order]
                made = piece.plan.run(numbers, tensors, None, None)
                if piece.finish is not None:
                    piece.finish(replace(ctx.run, numbers=numbers), tensors, made)
                return [None if place is None else made[place] for place in gradients]
        with Scope(ctx.run.variables).active(), working_on(ctx.run.shard):
            return self._in_pytorch(inputs, upstream, wanted)

    def _derive(self, variables: Sequence[float], wanted: Sequence[bool], *tracks: bool | None) -> Any:
        """The piece that computes the gradients from the inputs, where to find its inputs and results, and its numbers."""
        with Scope(variables).active() as scope:
            upstream = [
                None if is_tracked is None else Value(value.shape, value.dtype, is_tracked)
                for value, is_tracked in zip(self.outputs, tracks, strict=False)
            ]
            nodes = [replace(node, inputs=node.op.without_changes(node.inputs)) for node in self.nodes]
            sources = [self.inputs[place] for place in self._sources]
            seeds = {value: each for value, each in zip(self.outputs, upstream, strict=False) if each is not None}
            try:
                with Graph(True).active() as graph:
                    found = differentiate(nodes, seeds, [s for s, w in zip(sources, wanted, strict=True) if w], True)
                    found = {source: Reshape(source.shape)(each) for source, each in found.items()}  # each its own
                    for each in found.values():
                        each.base, each.strides, each.offset = None, strides_in(each.shape), 0
            except FallbackError:
                return None
            outputs = list(found.values())
            tracked = [value for value in outputs if value.requires_grad]
            piece = Piece(leading_to([*nodes, *graph.nodes], outputs), outputs, tracked, outputs, self._hidden)
            order = [[*self.inputs, *upstream].index(value) for value in piece.inputs]
            places = [piece.outputs.index(found[source]) if source in found else None for source in sources]
            return piece, [*order, places], scope.calculation().evaluate(scope.variables)

    def _in_pytorch(self, inputs: Sequence[Tensor], upstream: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
        creates_graph = torch.is_grad_enabled()
        tensors = run_references(self.nodes, inputs, is_repeat=True)
        sources = [tensors[self.inputs[place]] for place, need in zip(self._sources, wanted, strict=True) if need]
        pairs = [(tensors[value], each) for value, each in zip(self.outputs, upstream, strict=False) if each is not None]
        outputs, seeds = zip(*pairs, strict=True)
        found = iter(torch.autograd.grad(outputs, sources, seeds, create_graph=creates_graph, allow_unused=True))
        return [next(found) if need else None for need in wanted]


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


class _Attach(KernelFunction):
    """Gives the outputs of a piece that has run their place in autograd's graph."""

    @staticmethod
    def forward(ctx: Any, given: tuple[Piece, Run, Sequence[Tensor], list[Tensor]], *sources: Tensor) -> Any:
        piece, run, inputs, made = given
        ctx.piece, ctx.run = piece, run
        ctx.set_materialize_grads(False)
        tensors = (*inputs, *made)
        saved = [tensors[place].detach() if as_alias else tensors[place] for place, as_alias in piece._saved]
        # Only a double backward needs all the inputs. Saving them would forbid changes that PyTorch allows.
        ctx.inputs = None if run.has_hooks else (inputs, _stamps(inputs))
        ctx.save_for_backward(*saved, *(inputs if run.has_hooks else ()))
        return tuple(made[: piece._tracked])

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        piece, run = ctx.piece, ctx.run
        saved = ctx.saved_tensors if piece._saved or run.has_hooks else ()  # with none, it may run again
        if not torch.is_grad_enabled() and all(map(_native.is_float_array, upstream)):
            gradients = piece._backward.run(run.numbers, saved[: len(piece._saved)] + upstream, run.all_reduce, None)
        else:
            gradients = _unusual_backward(ctx, saved, upstream)
        if saved and not internals.is_graph_kept():
            ctx.inputs = None
        return None, *gradients


_attach = applier(_Attach)


def _unusual_backward(ctx: Any, saved: tuple[Tensor, ...], upstream: Sequence[Any]) -> Any:
    piece, run = ctx.piece, ctx.run
    given = [each for each in upstream if each is not None]
    if not given:
        return [None] * len(piece._sources)
    if not torch.is_grad_enabled() and all(map(_native.is_float_array, given)):
        with Scope(run.variables).active():
            shapes = [tuple(map(int, value.shape)) for value in piece.outputs]
        filled = [given[0].new_zeros(shape) if each is None else each for each, shape in zip(upstream, shapes, strict=False)]
        return piece._backward.run(run.numbers, [*saved[: len(piece._saved)], *filled], run.all_reduce, None)
    if run.has_hooks:
        return piece.differentiate_again(ctx, saved[len(piece._saved) :], upstream)
    inputs, stamps = ctx.inputs
    if _stamps(inputs) != stamps:
        raise RuntimeError(
            "A tensor that a double backward needs was changed after the forward pass. Change a clone of it instead."
        )
    return piece.differentiate_again(ctx, inputs, upstream)


def _stamps(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return [*map(Tensor.data_ptr, tensors), *map(internals.version, tensors)]
    except RuntimeError:  # a tensor from inference mode has no version
        return [*map(Tensor.data_ptr, tensors)]
