"""Recognises whole computations that models spell out call by call."""

import math
from collections.abc import Callable
from typing import Any

from fulltilt._native import ActivationKind
from fulltilt.engine.graph.values import Graph, Node, Value
from fulltilt.engine.lazy import spelled_attention
from fulltilt.engine.lazy.wiring import Fused, Wiring, activation_of, has_floats, if_possible, is_plain_sum, name_of
from fulltilt.engine.ops import formulas
from fulltilt.engine.ops.activations import Activation
from fulltilt.engine.ops.copies import Concatenate
from fulltilt.engine.ops.indexing import NOTHING, Gather, ScatterAdd
from fulltilt.engine.ops.propagating import Propagate
from fulltilt.engine.ops.reductions import Sum
from fulltilt.engine.ops.rotary import Rotate
from fulltilt.engine.ops.row_norm import RowNorm
from fulltilt.engine.ops.views import Slice

MakerOf = Callable[[Value | None], Node | None]

FEWEST_MESSAGE_VALUES = 65_536  # fewer stay in the cache, and do not pay for sorting the edges
_TANH_GELU = formulas.activating(Activation(ActivationKind.gelu_tanh))


def match(last: Node, wiring: Wiring) -> Fused | None:
    """The pattern that ends with this node."""
    maker_of = wiring.maker_of
    if spelled_attention.is_batched_product(last):
        return spelled_attention.match(last, wiring)
    if type(last.op) is ScatterAdd:
        return _messages(last, maker_of)
    if is_plain_sum(last):
        return _rotary(last, maker_of)
    if last.op is formulas.PRODUCT and has_floats(last):
        return _rms_norm(last, maker_of) or _weighted_rms_norm(last, maker_of) or _tanh_gelu(last, maker_of)
    return None


def _messages(last: Node, maker_of: MakerOf) -> Fused | None:
    """base.index_add(0, targets, weights * x[sources]), with or without the weights."""
    base, targets, messages = last.inputs
    if (last.op.dim, last.op.ignored, messages.dim()) != (0, NOTHING, 2) or messages.numel() < FEWEST_MESSAGE_VALUES:
        return None
    column, nodes, weights = (messages.shape[0], 1), list[Any](), None
    if (node := maker_of(messages)) and node.op is formulas.PRODUCT and has_floats(node):
        nodes.append(node)
        weights, rows = node.inputs[:: 1 if node.inputs[0].shape == column else -1]
        node = maker_of(rows) if weights.shape == column else None
    if node is None or type(node.op) is not Gather or node.output.shape != messages.shape:
        return None
    if (node.op.dim, node.op.ignored, node.op.frozen) != (0, NOTHING, None):
        return None
    if any(each.shape[1] > 1 and each.strides[1] for each in (node.inputs[1], targets)):
        return None
    with Graph(False, last.labels).active() as graph:
        ends = [Slice(1, 0, 1)(each) for each in (node.inputs[1], targets)]
    return Fused(Propagate(last.op.length), (base, node.inputs[0], *ends, weights), [*nodes, node], helpers=graph.nodes)


def _rotary(last: Node, maker_of: MakerOf) -> Fused | None:
    """x * cos + cat(-second half of x, first half of x) * sin."""
    straight, crossed = map(maker_of, last.inputs)
    if not (straight and crossed and straight.op is crossed.op is formulas.PRODUCT):
        return None
    (x, cos), (turned, sin) = straight.inputs, crossed.inputs
    nodes = _half_turn(x, maker_of(turned), maker_of)
    if not (nodes and has_floats(straight) and has_floats(crossed)):
        return None
    return if_possible(Fused(Rotate(), (x, cos, sin), [straight, *nodes, crossed]))


def _half_turn(x: Value, cat: Node | None, maker_of: MakerOf) -> list[Node]:
    """The nodes that lead from `x` to this concatenation, if it is cat(-second half, first half)."""
    if cat is None or type(cat.op) is not Concatenate or len(cat.inputs) != 2 or cat.output.shape != x.shape:
        return []
    negation = maker_of(cat.inputs[0])
    if negation is None or name_of(negation) != "times" or negation.op.number != -1:
        return []
    nodes, width = [negation, cat], x.shape[-1] // 2
    for start, half in ((0, cat.inputs[1]), (width, negation.inputs[0])):
        view = maker_of(half)
        if view is None or type(view.op) is not Slice or view.inputs[0] is not x:
            return []
        if (view.op.dim % x.dim(), view.op.start, view.op.length, view.op.step) != (x.dim() - 1, start, width, 1):
            return []
        nodes.append(view)
    return nodes


def _rms_norm(last: Node, maker_of: MakerOf) -> Fused | None:
    """x * rsqrt(mean(x ** 2) + epsilon)."""
    for x, factor in (last.inputs, last.inputs[::-1]):
        nodes: list[Node] = []
        while len(nodes) < 4 and (node := maker_of(factor)) and node.inputs:
            nodes.append(node)
            factor = node.inputs[0]
        if len(nodes) < 4:
            continue
        root, addition, mean, square = nodes
        is_mean = type(mean.op) is Sum and mean.op.is_mean and mean.op.dims == (x.dim() - 1,)
        is_square = square.op in (formulas.SQUARE, formulas.PRODUCT) and all(each is x for each in square.inputs)
        if root.op is formulas.INVERSE_ROOT and name_of(addition) == "plus" and is_mean and is_square:
            return Fused(RowNorm(x.shape[-1:], addition.op.number, False), (x, None, None), nodes)
    return None


def _weighted_rms_norm(last: Node, maker_of: MakerOf) -> Fused | None:
    for normalised, weight in (last.inputs, last.inputs[::-1]):
        norm = maker_of(normalised)
        if norm is None or type(norm.op) is not RowNorm or norm.op.centres:
            continue
        if norm.inputs[1] is None and weight.shape == norm.op.row:
            return Fused(norm.op, (norm.inputs[0], weight, None), [norm])
    return None


def _tanh_gelu(last: Node, maker_of: MakerOf) -> Fused | None:
    """0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))."""
    nodes = []

    def argument(result: Value | None, name: str, number: float = 0.0) -> Any:
        node = maker_of(result)
        if node is None or name_of(node) != name or abs(node.op.number - number) > 1e-7 * number:
            return None
        nodes.append(node)
        return node.inputs[0]

    x, tanh = argument(last.inputs[0], "times", 0.5), maker_of(argument(last.inputs[1], "plus", 1.0))
    if x is None or tanh is None or not activation_of(tanh) or tanh.op.activation.kind != ActivationKind.tanh:
        return None
    total = maker_of(argument(tanh.inputs[0], "times", math.sqrt(2 / math.pi)))
    if total is None or not is_plain_sum(total):
        return None
    cubed = [argument(argument(term, "times", 0.044715), "cube") for term in total.inputs if term is not x]
    return Fused(_TANH_GELU, (x,), [*nodes, tanh, total]) if cubed == [x] else None
