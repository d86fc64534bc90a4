"""Gives a piece that has run its place in autograd's graph, and runs its backward passes of any order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fulltilt import _native
from fulltilt.engine import internals
from fulltilt.engine.fallback import FallbackError
from fulltilt.engine.functions import KernelFunction, applier
from fulltilt.engine.graph.shapes import strides_in
from fulltilt.engine.graph.symbols import Scope, fixed
from fulltilt.engine.graph.values import Graph, Value, leading_to
from fulltilt.engine.lazy.pieces import Piece
from fulltilt.engine.lazy.references import run_references
from fulltilt.engine.ops.differentiating import differentiate
from fulltilt.engine.ops.views import Reshape
from fulltilt.engine.sharding.shard import Shard, working_on

MOST_DERIVED = 8  # plans for the double backward of one piece
FREED = (
    "Trying to backward through the graph a second time, after the first backward pass has freed its saved tensors. "
    "Give that one retain_graph=True."
)


@dataclass(slots=True)
class Run:
    """What the pieces of one flush share."""

    numbers: _native.Numbers
    variables: list[float]
    shard: Shard | None
    all_reduce: Callable[[bytes], bytes] | None
    has_hooks: bool  # on saved tensors


def attach(piece: Piece, run: Run, inputs: Sequence[Tensor], made: list[Tensor]) -> None:
    """`made` is what the piece's plan has made from these inputs."""
    _apply((piece, run, inputs, made), *map(inputs.__getitem__, piece.sources))


class _Piece(KernelFunction):
    @staticmethod
    def forward(ctx: Any, given: tuple[Piece, Run, Sequence[Tensor], list[Tensor]], *sources: Tensor) -> Any:
        piece, run, inputs, made = given
        ctx.piece, ctx.run = piece, run
        ctx.set_materialize_grads(False)
        saved = list(map((*inputs, *made).__getitem__, piece.saved))
        for place in piece.saved_as_aliases:
            saved[place] = saved[place].detach()
        # Only a double backward needs all the inputs. Saving them would forbid changes that PyTorch allows.
        if run.has_hooks:
            saved += inputs
        else:
            ctx.inputs = inputs, _stamps(inputs)
        ctx.save_for_backward(*saved)
        return tuple(made[: piece.tracked])

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        piece, run = ctx.piece, ctx.run
        saved = ctx.saved_tensors if piece.saved or run.has_hooks else ()  # with none, it may run again
        if not torch.is_grad_enabled() and all(map(_native.is_float_array, upstream)):
            gradients = piece.backward.run(run.numbers, saved[: len(piece.saved)] + upstream, run.all_reduce, None)
        else:
            gradients = _unusual_backward(ctx, saved, upstream)
        if not internals.is_graph_kept():
            ctx.inputs = None
        return None, *gradients


_apply = applier(_Piece)


def _stamps(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return [*map(Tensor.data_ptr, tensors), *map(internals.version, tensors)]
    except RuntimeError:  # a tensor from inference mode has no version
        return [*map(Tensor.data_ptr, tensors)]


def _unusual_backward(ctx: Any, saved: tuple[Tensor, ...], upstream: Sequence[Any]) -> Any:
    """One that lacks some gradient, is itself differentiated, or has gradients that are more than floats in memory."""
    piece, run = ctx.piece, ctx.run
    given = [each for each in upstream if each is not None]
    wanted = tuple(internals.is_gradient_wanted(node) for node, _ in ctx.next_functions if node is not None)
    if not (given and any(wanted)):
        return [None] * len(wanted)
    are_arrays = all(map(_native.is_float_array, given))
    if are_arrays and not torch.is_grad_enabled():
        with Scope(run.variables).active():
            pairs = zip(upstream, piece.outputs, strict=False)
            filled = [
                given[0].new_zeros(fixed(value.shape), dtype=value.stored) if each is None else each
                for each, value in pairs
            ]
        return piece.backward.run(run.numbers, [*saved[: len(piece.saved)], *filled], run.all_reduce, None)
    inputs = saved[len(piece.saved) :] if run.has_hooks else _unchanged_inputs(ctx)
    if are_arrays and (derived := _derived(piece, run.variables, wanted, upstream)) is not None:
        return derived.run(run, (*inputs, *upstream))
    with Scope(run.variables).active(), working_on(run.shard):
        return _in_pytorch(piece, inputs, upstream, wanted)


def _unchanged_inputs(ctx: Any) -> Sequence[Tensor]:
    if ctx.inputs is None:
        raise RuntimeError(FREED)
    inputs: Sequence[Tensor] = ctx.inputs[0]
    if _stamps(inputs) != ctx.inputs[1]:
        raise RuntimeError(
            "A tensor that a double backward needs was changed after the forward pass. Change a clone of it instead."
        )
    return inputs


class _Derived(NamedTuple):
    """A piece that computes another's gradients from its inputs and its upstream gradients."""

    piece: Piece
    numbers: Any
    inputs: list[int]  # where it finds its own among those
    gradients: list[int | None]  # where each source's is among its outputs

    def run(self, run: Run, given: Sequence[Tensor]) -> list[Tensor | None]:
        inputs = [given[place] for place in self.inputs]
        made = self.piece.plan.run(self.numbers, inputs, None, None)
        if self.piece.sources:
            attach(self.piece, replace(run, numbers=self.numbers), inputs, made)
        return [None if place is None else made[place] for place in self.gradients]


def _derived(piece: Piece, variables: list[float], wanted: Sequence[bool], upstream: Sequence[Any]) -> _Derived | None:
    tracks = tuple(None if each is None else each.requires_grad for each in upstream)
    if (key := (tuple(variables), wanted, tracks)) not in piece.derived:
        if len(piece.derived) >= MOST_DERIVED:
            piece.derived.clear()
        with Scope(variables).active() as scope:
            piece.derived[key] = _derive(piece, scope, wanted, tracks)
    derived: _Derived | None = piece.derived.get(key)
    return derived


def _derive(piece: Piece, scope: Scope, wanted: Sequence[bool], tracks: Sequence[bool | None]) -> _Derived | None:
    """None if some layer has no second derivative on the kernels."""
    upstream = [
        None if is_tracked is None else Value(value.shape, value.stored, is_tracked)
        for value, is_tracked in zip(piece.outputs, tracks, strict=False)
    ]
    nodes = [replace(node, inputs=node.op.without_changes(node.inputs)) for node in piece.nodes]
    sources = [piece.inputs[place] for place in piece.sources]
    seeds = {value: each for value, each in zip(piece.outputs, upstream, strict=False) if each is not None}
    try:
        with Graph(True).active() as graph:
            asked = [source for source, need in zip(sources, wanted, strict=True) if need]
            found = differentiate(nodes, seeds, asked, in_primitives=True)
            found = {source: Reshape(source.shape)(each) for source, each in found.items()}  # each a tensor of its own
    except FallbackError:
        return None
    outputs = list(found.values())
    for source, each in found.items():
        each.base, each.strides, each.offset, each.stored = None, strides_in(each.shape), 0, source.stored
    tracked = [value for value in outputs if value.requires_grad]
    own = Piece(leading_to([*nodes, *graph.nodes], outputs), outputs, tracked, outputs, piece.hidden)
    inputs = [[*piece.inputs, *upstream].index(value) for value in own.inputs]
    gradients = [own.outputs.index(found[source]) if source in found else None for source in sources]
    return _Derived(own, scope.calculation().evaluate(scope.variables), inputs, gradients)


def _in_pytorch(piece: Piece, inputs: Sequence[Tensor], upstream: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    with torch.enable_grad():
        tensors = run_references(piece.nodes, inputs, is_repeat=True)
        pairs = [
            (tensors[value].to(each.dtype), each)
            for value, each in zip(piece.outputs, upstream, strict=False)
            if each is not None
        ]
    sources = [tensors[piece.inputs[place]] for place, need in zip(piece.sources, wanted, strict=True) if need]
    outputs, seeds = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(outputs, sources, seeds, create_graph=torch.is_grad_enabled(), allow_unused=True))
    return [next(found) if need else None for need in wanted]
