"""Recognises attention that a model spells out: dropout(softmax(mask(scale * query @ key + biases))) @ value.

The scores may be regrouped on the way, as Swin does for its windows' masks.
"""

from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import torch

from fulltilt.engine.graph.shapes import Shape
from fulltilt.engine.graph.values import Graph, Node, Value
from fulltilt.engine.lazy.wiring import Fused, Wiring, has_floats, if_possible, name_of
from fulltilt.engine.ops import formulas
from fulltilt.engine.ops.attention import Attention
from fulltilt.engine.ops.dropout import Dropout
from fulltilt.engine.ops.matmul import MATMUL
from fulltilt.engine.ops.reductions import SOFTMAX
from fulltilt.engine.ops.views import Reshape, expand, reshape

MOST_STEPS = 12  # between the first product and the mask


class Addend(NamedTuple):
    value: Value
    scores: Shape  # as they were grouped when it was added
    factor: Any = None  # by which they were scaled afterwards


def is_batched_product(node: Node | None) -> bool:
    return node is not None and node.op is MATMUL and node.inputs[1].dim() > 2 and node.inputs[2] is None


def match(last: Node, wiring: Wiring) -> Fused | None:
    op = Attention(1.0, empty_rows_are_zero=False, key_is_transposed=True)
    mask = seed = None
    scores, nodes = last.inputs[0].shape, list[Node]()

    def before(value: Value) -> Node | None:
        while (maker := wiring.maker_of(value)) and _regroups(maker):
            nodes.append(maker)
            value = maker.inputs[0]
        return maker

    if (node := before(last.inputs[0])) and type(node.op) is Dropout and node.output.shape[0] == scores[0]:
        op, seed = replace(op, dropout=node.op.probability, rows=node.op.rows), node.inputs[1]
        nodes.append(node)
        node = before(node.inputs[0])
    if node is None or node.op is not SOFTMAX:
        return None
    nodes.append(node)
    node = before(node.inputs[0])
    if node and name_of(node) in ("filled", "kept") and node.inputs[1].dtype is torch.bool:
        op = replace(op, fill=node.op.number, mask_hides=name_of(node) == "filled")
        mask = Addend(node.inputs[1], node.output.shape)
        nodes.append(node)
        node = before(node.inputs[0])
    path = _from_product(node, wiring, MOST_STEPS)
    if (
        not path
        or path[0].output.shape != scores
        or any(each.output.numel() != path[0].output.numel() for each in nodes)
    ):
        return None
    scale, biases = _scale_and_biases(path)
    with Graph(last.is_differentiable(), last.labels).active() as graph:
        inputs = *path[0].inputs[:2], last.inputs[1], _summed(biases, scores), mask and _over(mask, scores), seed
    return if_possible(Fused(replace(op, scale=scale), inputs, [*nodes, *path], helpers=graph.nodes))


def _regroups(node: Node) -> bool:
    return type(node.op) is Reshape and node.inputs[0].shape[-2:] == node.output.shape[-2:]


def _from_product(node: Node | None, wiring: Wiring, most: int) -> list[Node]:
    """The nodes from a product up to this one, if they only regroup, scale and add."""
    if node is None or is_batched_product(node):
        return [node] if node else []
    if not (most and (_regroups(node) or name_of(node) == "times" or (node.op is formulas.SUM and has_floats(node)))):
        return []
    for each in node.inputs:
        if each.numel() == node.output.numel() and (path := _from_product(wiring.maker_of(each), wiring, most - 1)):
            return [*path, node]
    return []


def _scale_and_biases(path: list[Node]) -> tuple[float, list[Addend]]:
    factor, biases = None, list[Addend]()
    for earlier, node in zip(path[-2::-1], path[::-1], strict=False):
        if node.op is formulas.SUM:
            biases.append(Addend(node.inputs[node.inputs[0] is earlier.output], node.output.shape, factor))
        elif type(node.op) is not Reshape:
            factor = node.op.number if factor is None else factor * node.op.number
    return 1.0 if factor is None else factor, biases[::-1]


def _summed(biases: list[Addend], scores: Shape) -> Value | None:
    """They are added up in their own grouping, so that they are spread over all the scores only once."""

    def add(first: Addend, second: Addend) -> Addend:
        return Addend(formulas.SUM(_over(first, second.scores), second.value), second.scores)

    scaled = [
        each if each.factor is None else Addend(formulas.times(each.factor)(each.value), each.scores) for each in biases
    ]
    return _over(reduce(add, scaled), scores) if biases else None


def _over(addend: Addend, scores: Shape) -> Value:
    """So that it broadcasts over the scores in another grouping."""
    value, own = addend.value, addend.scores
    sizes = list(value.shape)
    while sizes and sizes[0] == 1:
        del sizes[0]
    if own == scores:
        return value
    if len(sizes) <= len(scores) and own[len(own) - len(sizes) :] == scores[len(scores) - len(sizes) :]:
        return reshape(value, sizes)
    rows = (1, 1, *value.shape)[-2:]
    return reshape(expand(value, (*own[:-2], *rows)), (*scores[:-2], *rows))
