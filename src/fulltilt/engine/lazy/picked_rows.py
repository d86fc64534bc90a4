"""Computes only the rows that a model goes on to pick, as a classifier picks one token of its last layer.

The pick moves up through every node that works row by row and that nothing else reads.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial

from fulltilt.engine.graph.values import Graph, Node, Value, cost_of
from fulltilt.engine.lazy.wiring import changed_by
from fulltilt.engine.ops import formulas
from fulltilt.engine.ops.base import along
from fulltilt.engine.ops.copies import Compact
from fulltilt.engine.ops.dropout import Dropout
from fulltilt.engine.ops.indexing import NOTHING, Gather
from fulltilt.engine.ops.linear import Linear
from fulltilt.engine.ops.matmul import MATMUL
from fulltilt.engine.ops.reductions import Sum
from fulltilt.engine.ops.row_norm import RowNorm
from fulltilt.engine.ops.views import Reshape, Slice, expand, reshape

FEWEST_TO_SKIP = 10_000_000  # multiplications


def skip_unpicked_rows(nodes: list[Node], held: Collection[Value]) -> list[Node]:
    reads, changed = Counter(value for node in nodes for value in node.reads()), changed_by(nodes)
    makers = {node.output: node for node in nodes if node.output not in held}
    places = {node: place for place, node in enumerate(nodes)}
    replaced: dict[Node, list[Node]] = {}
    for pick in filter(_is_pick, nodes):
        region, inside, waiting = list[Node](), Counter[Value](), [pick.inputs[0]]
        while waiting:
            inside[value := waiting.pop()] += 1
            node = makers.get(value)
            if node is None or inside[value] < reads[value] or any(each.root in changed for each in node.reads()):
                continue
            if by_row := _read_by_row(node):
                region.append(node)
                waiting += [node.inputs[place] for place in by_row]
        if any(map(_is_product, region)) and cost_of(region) >= FEWEST_TO_SKIP and _skips_most(pick):
            replaced |= {node: [] for node in region} | {pick: _narrowed(sorted(region, key=places.__getitem__), pick)}
    return [each for node in nodes for each in replaced.get(node, [node])]


def _is_pick(node: Node) -> bool:
    if type(node.op) is Gather:
        source, indices = node.inputs
        is_plain = node.op.frozen is None and node.op.ignored == NOTHING
        return is_plain and node.op.dim < source.dim() - 1 and indices.numel() == indices.shape[node.op.dim]
    return type(node.op) is Slice and node.op.dim < node.output.dim() - 1


def _skips_most(pick: Node) -> bool:
    fewer: bool = 2 * pick.output.numel() <= pick.inputs[0].numel()
    return fewer


def _is_product(node: Node) -> bool:
    return type(node.op) is Linear or (node.op is MATMUL and node.inputs[1].dim() == 2)


def _read_by_row(node: Node) -> list[int]:
    """The inputs of which each row gives the output's own. There are none unless the node works row by row."""
    op, output = node.op, node.output
    if output.dim() < 2 or not output.dtype.is_floating_point:
        return []
    if type(op) is formulas.Formula:
        has_floats = all(each.dtype.is_floating_point for each in node.inputs)
        return [place for place, each in enumerate(node.inputs) if has_floats and each.shape[:-1] == output.shape[:-1]]
    fits = (
        _is_product(node)
        or type(op) in (Dropout, Compact)
        or (type(op) is RowNorm and len(op.row) == 1)
        or (type(op) is Sum and op.dims == (output.dim() - 1,))
        or (type(op) is Reshape and node.inputs[0].shape[-1:] == output.shape[-1:])
    )
    return [0] * fits


def _narrowed(region: Sequence[Node], pick: Node) -> list[Node]:
    """The nodes that give the pick's output. Each value in between is a matrix of the picked rows."""
    made, narrow = list[Node](), dict[Value, Value]()

    @cache
    def picked(value: Value) -> Value:
        with Graph(True, pick.labels).active() as graph:
            rows = narrow.get(value) or _rows_of(value, pick)
        made.extend(graph.nodes)
        return rows

    for node in region:
        inputs = [picked(each) if place in _read_by_row(node) else each for place, each in enumerate(node.inputs)]
        with Graph(node.is_differentiable(), node.labels).active() as graph:
            narrow[node.output] = _on_rows(node, inputs, partial(_rows_of, pick=pick))
        made += graph.nodes
    return [*made, Node(Reshape(pick.output.shape), (narrow[pick.inputs[0]],), pick.outputs, pick.labels)]


def _rows_of(x: Value, pick: Node) -> Value:
    outer, length, inner = along(pick.inputs[0].shape[:-1], pick.op.dim)
    x = reshape(x, (outer, length, inner, x.shape[-1]))
    if type(pick.op) is Slice:
        rows = Slice(1, pick.op.start, pick.op.length, pick.op.step)(x)
    else:
        rows = Gather(1)(x, reshape(pick.inputs[1], (1, pick.inputs[1].numel(), 1, 1)))
    return reshape(rows, (math.prod(rows.shape[:-1]), rows.shape[-1]))


def _on_rows(node: Node, inputs: list[Value], rows_of: Callable[[Value], Value]) -> Value:
    op, shape = node.op, node.output.shape
    if type(op) is Dropout:  # with the mask that all the rows would have had
        return formulas.PRODUCT(inputs[0], rows_of(op(formulas.Fill(shape, 1.0)(), inputs[1])))
    if type(op) is formulas.Formula:
        for place, each in enumerate(node.inputs):
            if place not in _read_by_row(node) and each.dim() > 1:
                is_shared = math.prod(each.shape[:-1]) == 1
                inputs[place] = (
                    reshape(each, each.shape[-1:])
                    if is_shared
                    else rows_of(expand(each, (*shape[:-1], each.shape[-1])))
                )
    op = Reshape(inputs[0].shape) if type(op) is Reshape else Sum((1,), op.is_mean) if type(op) is Sum else op
    result: Value = op(*inputs)
    return result
