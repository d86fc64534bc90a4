"""Lets an op take over the work just before it: a residual sum, a padding, an upsampling or a product."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import Any

from fulltilt.engine.lazy.nodes import Fused, IsHeld, may_change, writes
from fulltilt.engine.lazy.readers.stage import shared
from fulltilt.engine.lazy.values import Value
from fulltilt.engine.ops import formulas
from fulltilt.engine.ops.activated import Activated
from fulltilt.engine.ops.convolution import Convolve
from fulltilt.engine.ops.copies import Concatenate, Margins, Pad
from fulltilt.engine.ops.epilogue import ADD, Epilogue
from fulltilt.engine.ops.pointwise import Chain, chain_of
from fulltilt.engine.ops.product import Product
from fulltilt.engine.ops.row_norm import ResidualNorm, RowNorm
from fulltilt.engine.ops.upsampling import Upsample, WithUpsampling

_SUM = chain_of(((formulas.SUM, (0, 1)),))


def merge(groups: list[Fused], is_held: IsHeld) -> list[Fused]:
    merged: list[Fused] = []
    for index, group in enumerate(groups):
        at = _neighbour(merged, group)
        if at is not None and (joined := _join(merged[at], group)):
            between = _result(merged[at])
            if not may_change(between, is_held) and _stay_together(between, group, islice(groups, index + 1, None)):
                del merged[at]
                group = joined
        merged.append(group)
    return merged


def _result(group: Fused) -> Value:
    return group.nodes[-1].output


def _neighbour(earlier: list[Fused], group: Fused) -> int | None:
    """Where the group before this one is. A checkpoint's two runs must agree, and only the first may fill a cache."""
    has_gradient = _result(group).requires_grad
    for at in range(len(earlier) - 1, -1, -1):
        if _result(earlier[at]).requires_grad == has_gradient:
            return at
        if not has_gradient or any(map(writes, earlier[at].nodes)):
            break
    return None


def _stay_together(between: Value, group: Fused, rest: Iterable[Fused]) -> bool:
    """Whether all later readers of `between` depend on the group's result too, so that no backward pass parts them."""
    unseen, derived = between.uses - _count_reads(group, between), {id(_result(group))}
    for later in rest if unseen else ():
        reads = _count_reads(later, between)
        if not derived.isdisjoint(map(id, later.inputs)):
            derived.update(map(id, later.nodes[-1].outputs))
        elif reads:
            return False
        if not (unseen := unseen - reads):
            break
    return not unseen


def _count_reads(group: Fused, value: Value) -> int:
    return sum(operand is value for node in group.nodes for operand in node.inputs)


def _join(first: Fused, second: Fused) -> Fused | None:
    between = _result(first)
    if type(first.op) is Upsample:
        return _with_upsampling(first, second, between) if between.uses == 1 else None
    if second.inputs[0] is not between:
        return None
    if type(second.op) is RowNorm:
        return _residual_norm(first, second)
    if between.uses > 1:
        return None
    if type(first.op) is Pad:
        return _padded_convolution(first, second)
    return _activated(first, second) if isinstance(first.op, Product) else None


def _residual_norm(first: Fused, second: Fused) -> Fused | None:
    *before, addition = first.nodes
    norm, total = second.op, addition.output
    if addition.does is not ADD or len(before) > 1 or any(each is total for each in second.inputs[1:]):
        return None
    (x, branch), probability, seed = addition.inputs, 0.0, None
    if before:
        (dropout,) = before
        if type(dropout.does) is not formulas.Formula or dropout.does.name != "dropout" or x is branch:
            return None
        x, (branch, seed), probability = branch if x is dropout.output else x, dropout.inputs, dropout.does.number
    op = shared(ResidualNorm, norm, probability)
    if probability and op.mask_runs(total.shape) is None:
        return None
    return Fused(op, (x, branch, *second.inputs[1:], seed), first.nodes + second.nodes, first_result=total)


def _with_upsampling(first: Fused, second: Fused, upsampled: Value) -> Fused | None:
    op, operands = second.op, second.inputs
    if type(op) is Epilogue and len(second.nodes) == 1 and op.adds:
        op, operands = _SUM, second.nodes[0].inputs
    places = [at for at, each in enumerate(operands) if each is upsampled]
    if not places or len(operands) < 2:
        return None
    if type(op) is Concatenate:
        fits = op.dim in (0, 1)
    else:  # a chain that saves no operand, since the model could change the coarse one
        is_linear = type(op) is Chain and all(formula in (formulas.SUM, formulas.DIFFERENCE) for formula, _ in op.links)
        fits = is_linear and all(each.shape == upsampled.shape for each in operands)
    inputs = tuple(first.inputs[0] if each is upsampled else each for each in operands)
    return Fused(WithUpsampling(op, first.op, places[0]), inputs, first.nodes + second.nodes) if fits else None


def _padded_convolution(first: Fused, second: Fused) -> Fused | None:
    op, margins = second.op, first.op.margins
    if type(op) is not Convolve or op.output_padding is not None or len(margins) > len(op.stride):
        return None
    inputs = (first.inputs[0], *second.inputs[1:])
    return Fused(shared(_with_margins, op, margins), inputs, first.nodes + second.nodes, copied=(0,))


def _with_margins(op: Convolve, margins: Margins) -> Convolve:
    return replace(op, margins=((0, 0),) * (len(op.stride) - len(margins)) + margins)


def _activated(first: Fused, second: Fused) -> Fused | None:
    op: Any = second.op
    is_activation = type(op) is Epilogue and op.activation and len(second.nodes) == 1
    if not (is_activation and first.op.is_plain_matrix_product(first.inputs[1].shape)):
        return None
    return Fused(shared(Activated, first.op, op.activation), first.inputs, first.nodes + second.nodes, first.copied)
