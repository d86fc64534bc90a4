"""Recognises whole computations that models spell out call by call."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from fulltilt._native import ActivationKind
from fulltilt.engine.graph.values import Node, Value
from fulltilt.engine.lazy.wiring import Fused, Wiring, activation_of, has_floats, if_possible, is_plain_sum, name_of
from fulltilt.engine.ops import formulas
from fulltilt.engine.ops.activations import Activation
from fulltilt.engine.ops.attention import Attention
from fulltilt.engine.ops.copies import Concatenate
from fulltilt.engine.ops.dropout import Dropout
from fulltilt.engine.ops.matmul import MATMUL
from fulltilt.engine.ops.reductions import SOFTMAX, Sum
from fulltilt.engine.ops.rotary import Rotate
from fulltilt.engine.ops.row_norm import RowNorm
from fulltilt.engine.ops.views import Slice

MakerOf = Callable[[Value | None], Node | None]

_TANH_GELU = formulas.activating(Activation(ActivationKind.gelu_tanh))


def match(last: Node, wiring: Wiring) -> Fused | None:
    """The pattern that ends with this node."""
    maker_of = wiring.maker_of
    if _is_batched_product(last):
        return _attention(last, maker_of)
    if is_plain_sum(last):
        return _rotary(last, maker_of)
    if last.op is formulas.PRODUCT and has_floats(last):
        return _rms_norm(last, maker_of) or _weighted_rms_norm(last, maker_of) or _tanh_gelu(last, maker_of)
    return None


def _is_batched_product(node: Node | None) -> bool:
    return node is not None and node.op is MATMUL and node.inputs[1].dim() > 2 and node.inputs[2] is None


def _attention(last: Node, maker_of: MakerOf) -> Fused | None:
    """dropout(softmax(mask(scale * query @ key + bias))) @ value."""
    op = Attention(1.0, empty_rows_are_zero=False, key_is_transposed=True)
    bias = mask = seed = None
    nodes: list[Any] = []
    node = maker_of(last.inputs[0])

    def step_back(to: Value) -> Node | None:
        nodes.append(node)
        return maker_of(to)

    if node and type(node.op) is Dropout:
        op, seed = replace(op, dropout=node.op.probability, rows=node.op.rows), node.inputs[1]
        node = step_back(node.inputs[0])
    if node is None or node.op is not SOFTMAX:
        return None
    scores, node = node.output.shape, step_back(node.inputs[0])
    if node and name_of(node) in ("filled", "kept") and node.inputs[1].dtype is torch.bool:
        op, mask = replace(op, fill=node.op.number, mask_hides=name_of(node) == "filled"), node.inputs[1]
        node = step_back(node.inputs[0])
    if node and node.op is formulas.SUM and has_floats(node):
        first = maker_of(node.inputs[0])
        term, bias = node.inputs[:: 1 if _is_batched_product(_before_scaling(first, maker_of)) else -1]
        node = step_back(term)
    while node and name_of(node) == "times":
        op = replace(op, scale=op.scale * node.op.number)
        node = step_back(node.inputs[0])
    if node is None or not _is_batched_product(node) or node.output.shape != scores:
        return None
    return if_possible(Fused(op, (*node.inputs[:2], last.inputs[1], bias, mask, seed), [*nodes, node]))


def _before_scaling(node: Node | None, maker_of: MakerOf) -> Node | None:
    while node and name_of(node) == "times":
        node = maker_of(node.inputs[0])
    return node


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
