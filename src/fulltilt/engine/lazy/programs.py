"""A program computes some of a trace's values, and hands them to the model. It is compiled once, and then replayed."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from fulltilt import _native
from fulltilt.engine import internals
from fulltilt.engine.functions import KernelFunction, applier
from fulltilt.engine.graph.symbols import Scope, line_of, roughly
from fulltilt.engine.graph.values import Graph, Node, Value, cost_of, inputs_of, leading_to
from fulltilt.engine.lazy import fusion, partition
from fulltilt.engine.lazy.attaching import FREED, Run, attach
from fulltilt.engine.lazy.observing import observer, plan_of
from fulltilt.engine.lazy.pieces import Piece, gradient_strides
from fulltilt.engine.lazy.references import InPytorch
from fulltilt.engine.ops import formulas
from fulltilt.engine.ops.base import Layer
from fulltilt.engine.ops.convolution import Convolve
from fulltilt.engine.ops.differentiating import differentiate
from fulltilt.engine.ops.matmul import MatMul
from fulltilt.engine.ops.product import Product
from fulltilt.engine.ops.reductions import Softmax
from fulltilt.engine.ops.volume import ConvolveVolume, SpreadVolume
from fulltilt.engine.plans.lowering import Lowering, with_widening
from fulltilt.engine.plans.scheduling import joined, needed_from_before, pruned, with_recomputation
from fulltilt.engine.sharding import shard

# In multiplications. A value that costs more is not computed on the side, since the flush will compute it again.
MOST_TO_PEEK, COST_OF_A_STEP = 4_000_000, 20_000
# In values. A plan makes room for all its gradients before it starts, where pieces reuse the activations' memory.
MOST_GRADIENTS_IN_ONE_PLAN = 8_000_000


@dataclass(frozen=True, eq=False)
class RealView:
    """Makes a view that the model holds, of the real tensor whose memory it has to share."""

    shape: list[int]  # lines, like the next two
    strides: list[int]
    offset: int  # in bytes
    detaches: bool
    # If the source is expanded: the views that lead from it. `as_strided` would spread its gradient over the repeats.
    steps: Sequence[Node] = ()
    changes, size, plan = (), 1, None

    def finish(self, run: Run, tensors: Sequence[Tensor], made: list[Tensor]) -> None:
        (source,), number = tensors, run.numbers.__getitem__
        if self.steps:
            with Scope(run.variables).active():
                made.append(reduce(lambda view, node: node.op.reference(view), self.steps, source))
            return
        shape, strides = list(map(int, map(number, self.shape))), list(map(int, map(number, self.strides)))
        start = source.storage_offset() + int(number(self.offset)) // source.element_size()
        made.append((source.detach() if self.detaches else source).as_strided(shape, strides, start))


class WholeStep:
    """The forward and the backward pass in one plan, which leaves the gradients in `grad` without autograd."""

    def __init__(self, nodes: Sequence[Node], loss: Value, outputs: Sequence[Value], spent: Collection[Value]) -> None:
        self.inputs, self.outputs = inputs_of(nodes), outputs
        with Graph(False).active() as backward:
            seed = formulas.Fill(loss.shape, 1.0)()
            gradients = differentiate(nodes, {loss: seed}, [each for each in self.inputs if each.requires_grad])
        self.leaves = [self.inputs.index(value) for value in gradients]
        spent_places = [place for place, value in enumerate(outputs) if value in spent]
        lowering = Lowering(backward.nodes)
        inputs = [lowering.add_input(value) for value in self.inputs]
        first, second = lowering.lower(nodes), lowering.lower(backward.nodes)
        made = [lowering.deliver(value, value.strides, first) for value in outputs]
        own = {array.buffer for array in made}
        made += [
            lowering.deliver(g, gradient_strides(lowering.arrays[value]), second, (), value.stored)
            for value, g in gradients.items()
        ]
        wanted = {array.buffer for array in made}
        second = pruned(second, wanted)
        second = with_recomputation(pruned(first, wanted.union(*(step.reads for step in second))), wanted, second)
        second = with_widening(second)
        stored = own.union(wanted, needed_from_before(second))
        scheduled = joined(with_widening(pruned(first, stored)), stored) + joined(second, wanted)
        self.plan = plan_of(scheduled, inputs, made, cost_of(nodes), None, len(gradients))
        self.size = len(first) + len(second)
        self.finish = (lambda run, _, made: _spend(_ANCHOR, [made[at] for at in spent_places])) if spent else None


class _Spent(KernelFunction):
    """Stands for a graph that a backward pass has freed."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> None:
        raise RuntimeError(FREED)


_spend = applier(_Spent)
with internals.without_function_modes(), internals.without_dispatch_modes(), torch.inference_mode(False):
    _ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


class Program:
    """`slots` has each value that the trace has a tensor or a placeholder for. Those in `held` are materialized."""

    def __init__(self, slots: dict[Value, int], held: Collection[Value]) -> None:
        self._places, self._held = dict(slots), set(held)
        self._stages: list[_native.Stage] = []
        self.leaves: list[int] = []  # the slots whose `grad` it sets
        self.size = 0
        self.cost = line_of(0)
        self.fixed_sizes = 0  # a digest of the sizes that it has to be compiled again for

    def add(
        self, stage: Any, inputs: Sequence[Value], outputs: Sequence[Value], hidden: Collection[Value] = ()
    ) -> None:
        """A stage has a `plan` and a `finish`, as in csrc/python/program.h, and a `size`."""
        materialized = self._held.difference(hidden)
        sources = [self._places[value] for value in inputs]
        places = [(self._places.setdefault(each, len(self._places)), each in materialized) for each in outputs]
        offset = stage.offset if type(stage) is RealView else -1
        finish = stage.finish if type(stage) is not Piece else partial(attach, stage) if stage.sources else None
        self._stages.append(_native.Stage(stage.plan and stage.plan.run, finish, sources, places, offset))
        self.size += stage.size

    def native(self, calculation: _native.Calculation) -> _native.Program:
        needs_grad_mode = any(value.requires_grad for value in self._held)
        return _native.Program(calculation, True, len(self._places), self._stages, self.leaves, needs_grad_mode)


def flushing(
    nodes: Sequence[Node], slots: dict[Value, int], held: Sequence[Value], also: Sequence[Value], in_pytorch: bool
) -> Program:
    """Materializes all that is held. `also` is computed too, though the model has let go of it."""
    program = Program(slots, held)
    exposed, views = _with_bases([*dict.fromkeys([*held, *also])])
    # The readers of a view that has a gradient of its own must come after the real one.
    real = {view.output: view for view in views if view.output.requires_grad}
    nodes = [real.get(node.output, node) for node in nodes]
    nodes = leading_to(nodes, list(exposed), with_writes=True)
    nodes = nodes if in_pytorch else _fused(nodes, exposed, program)
    leads_to = partition.destinations(nodes, exposed)
    runs, hidden = partition.cut(nodes, leads_to, RealView), dict[Value, Any]()
    made = {value for value in exposed if value.requires_grad or all(value is not view.output for view in views)}
    for run, outputs in zip(runs, partition.outputs_of(runs, made), strict=True):
        if type(run[0].op) is RealView:
            program.add(run[0].op, run[0].inputs, run[0].outputs)
        elif in_pytorch:
            program.add(stage := InPytorch(run, outputs), stage.inputs, outputs, set(outputs) - made)
        else:
            _add_piece(program, run, outputs, leads_to, made, hidden)
    for view in views:
        if view.output not in real:
            program.add(view.op, view.inputs, view.outputs)
    return program


def _add_piece(
    program: Program, nodes: Any, outputs: Any, tracked: Collection[Value], exposed: Collection[Value], hidden: Any
) -> None:
    piece = Piece(nodes, outputs, tracked, exposed, hidden)
    hidden.update(
        (value, each) for value, each in zip(piece.outputs, piece.strides, strict=True) if value not in exposed
    )
    program.add(piece, piece.inputs, piece.outputs, hidden)


def peeking(
    nodes: Sequence[Node], slots: dict[Value, int], wanted: Sequence[Value], held: Sequence[Value]
) -> Program | None:
    """Computes `wanted` without a gradient, and leaves the trace as it is. None if that would cost too much.

    Those that are `held` are materialized, so they must need no gradient.
    """
    program = Program(slots, held)
    exposed, views = _with_bases(wanted) if held else (dict.fromkeys(wanted), [])
    outputs = [value for value in exposed if all(value is not view.output for view in views)]
    nodes = leading_to(nodes, outputs)
    if cost_of(nodes) + len(nodes) * COST_OF_A_STEP > MOST_TO_PEEK:
        return None
    if shard.with_peers() and any(isinstance(node.op, Layer) for node in nodes):  # it might send them a message
        return None
    nodes = [replace(node, inputs=node.op.without_changes(node.inputs)) for node in nodes]
    if outputs:
        _add_piece(program, _fused(nodes, outputs, program), outputs, (), outputs if held else (), {})
    for view in views:
        program.add(view.op, view.inputs, view.outputs)
    return program


def stepping(nodes: Sequence[Node], slots: dict[Value, int], held: Sequence[Value], loss: Value) -> Program | None:
    """A flush, and the backward pass from `loss`. None if only autograd can do that, or does it in less memory."""
    program = Program(slots, held)
    exposed, views = _with_bases([*dict.fromkeys([*held, loss])])
    outputs = [value for value in exposed if all(value is not view.output for view in views)]
    spent = [value for value in outputs if value.requires_grad and (value is not loss or loss in held)]
    if loss.numel() != 1 or not loss.requires_grad or not _freed_by(nodes, loss).issuperset(spent):
        return None
    nodes = leading_to(nodes, [*outputs, loss], with_writes=True)
    if sum(value.numel() for value in inputs_of(nodes) if value.requires_grad) > MOST_GRADIENTS_IN_ONE_PLAN:
        return None
    step = WholeStep(_fused(nodes, [*outputs, loss], program), loss, outputs, spent)
    program.add(step, step.inputs, step.outputs)
    program.leaves = [slots[step.inputs[place]] for place in step.leaves]
    for view in views:
        program.add(view.op, view.inputs, view.outputs)
    return program


def _freed_by(nodes: Sequence[Node], loss: Value) -> set[Value]:
    """The values from which PyTorch surely could not go backward again, once it has done so from `loss`."""
    on_path, freed = partition.destinations(nodes, [loss]), set[Value]()
    for node in nodes:
        saves = isinstance(node.op, MatMul | Product | Softmax) or node.op is formulas.PRODUCT
        if saves or not freed.isdisjoint(node.reads()):
            freed.update(output for output in node.outputs if output in on_path)
    return freed


def _fused(nodes: list[Node], held: Collection[Value], program: Program) -> list[Node]:
    nodes = fusion.fuse(nodes, set(held))
    program.cost = line_of(cost_of([node for node in nodes if type(node.op) is not RealView]))
    convolved = [node.output for node in nodes if isinstance(node.op, Convolve | ConvolveVolume | SpreadVolume)]
    program.fixed_sizes = hash(tuple(roughly(size) for value in convolved for size in value.shape))
    if (watcher := observer.get()) is not None:
        watcher.note_nodes([node for node in nodes if type(node.op) is not RealView])
    return nodes


def _with_bases(held: Sequence[Value]) -> tuple[dict[Value, None], list[Node]]:
    """The values that become real tensors, and the nodes that make those among them that have to be views."""
    families: dict[Value, list[Value]] = defaultdict(list)
    for value in held:
        families[value.root].append(value)
    exposed, views = dict.fromkeys(held), []
    for root, members in families.items():
        if root.node is not None and len(members) == 1 and members[0].is_in(members[0].order()):
            continue  # nothing else is left that could share its memory
        if root.node is not None:
            exposed[root] = None
        for view in members:
            source: Any = view
            steps: list[Node] = []
            while source is not root and (source is view or source not in members):
                steps.insert(0, source.node)
                source = source.node.inputs[0]
            if view is not root:
                lines = list(map(line_of, view.shape)), list(map(line_of, view.strides))
                offset = line_of((view.offset - source.offset) * view.stored.itemsize)
                op = RealView(*lines, offset, not view.requires_grad, steps if source.repeats() else ())
                views.append(Node(op, (source,), (view,)))
    return exposed, views
