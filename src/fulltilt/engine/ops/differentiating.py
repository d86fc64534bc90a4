"""The backward pass, as more nodes in the graph."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from typing import Any

from fulltilt.engine.fallback import require
from fulltilt.engine.graph.values import Graph, Node, Value, current_graph
from fulltilt.engine.ops import formulas
from fulltilt.engine.ops.base import Layer
from fulltilt.engine.ops.reductions import sum_to
from fulltilt.engine.ops.views import Assemble, Region


def differentiate(
    nodes: Sequence[Node], upstream: Mapping[Value, Value], wanted: Collection[Value], in_primitives: bool = False
) -> dict[Value, Value]:
    """The gradients of those `wanted` values that lead to one in `upstream`.

    `in_primitives` leaves the layers' own backward kernels out, or raises FallbackError.
    """
    graph, on_path = current_graph(), set(wanted)
    for node in nodes:
        if not on_path.isdisjoint(node.reads()):
            on_path.update(output for output in node.outputs if output.requires_grad)
    parts: dict[Value, list[Any]] = defaultdict(list, {value: [each] for value, each in upstream.items()})

    def total(value: Value) -> Value | None:
        if value not in parts:
            return None
        parts[value] = [gradient := _added_up(value, parts[value])]
        return gradient

    own_labels = graph.labels
    for node in reversed(nodes):
        needed = [each in on_path for each in node.inputs]
        if not any(needed) or parts.keys().isdisjoint(node.outputs):
            continue
        graph.labels = own_labels or node.labels
        given = list(map(total, node.outputs))
        if in_primitives and isinstance(node.op, Layer):
            found = _through_primitives(node, needed, given)
        else:
            found = node.op.gradients(node, needed, *given)
        for value, need, gradient in zip(node.inputs, needed, found, strict=False):
            if need and gradient is not None:
                parts[value].append(gradient if type(gradient) is Region else sum_to(gradient, value.shape))
    gradients = {value: gradient for value in wanted if (gradient := total(value)) is not None}
    graph.labels = own_labels
    return gradients


def _through_primitives(node: Node, needed: list[bool], upstream: list[Any]) -> Sequence[Any]:
    graph = current_graph()
    with Graph(True, graph.labels).active() as inner:
        result = node.op.in_primitives(*node.inputs)
    require(result is not None, "a layer on the way has no second derivative on the kernels")
    graph.nodes += inner.nodes
    results = zip(result if isinstance(result, tuple) else [result], upstream, strict=True)
    wanted = [each for each, need in zip(node.inputs, needed, strict=True) if need]
    found = differentiate(inner.nodes, {each: g for each, g in results if g}, dict.fromkeys(wanted), True)
    return [found.pop(each, None) for each in node.inputs]  # once for a value that is given twice


def _added_up(value: Value, parts: list[Any]) -> Value:
    """Slices that do not overlap, as those of a `chunk`, are written side by side and not added."""
    layers: list[list[Region]] = []
    regions = [part for part in parts if type(part) is Region]
    for region in sorted(regions, key=lambda each: (each.where.dim, each.where.start)):
        for layer in layers:
            if layer[-1].where.dim == region.where.dim and layer[-1].where.stop <= region.where.start:
                layer.append(region)
                break
        else:
            layers.append([region])
    whole = [part for part in parts if type(part) is Value]
    for layer in layers:
        slices, gradients = zip(*layer, strict=True)
        whole.append(Assemble(slices)(value, *gradients))
    result: Value = reduce(formulas.SUM, whole)
    return result
