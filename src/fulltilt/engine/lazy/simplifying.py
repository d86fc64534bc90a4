"""Rewrites nodes into cheaper ones that give the same results and gradients, before they are fused."""

from dataclasses import replace
from typing import Any

from fulltilt.engine.graph.values import Node, Value
from fulltilt.engine.lazy.wiring import changed_by
from fulltilt.engine.ops.copies import Concatenate


def extend_concatenations(nodes: list[Node], held: set[Value]) -> list[Node]:
    """One that only adds a part to an earlier one, as in a DenseNet, reads that one in place of its many parts."""
    changed = changed_by(nodes)
    earlier: dict[tuple[Any, ...], Value] = {}

    def extended(node: Node) -> Node:
        if type(node.op) is not Concatenate or any(part.root in changed for part in node.inputs):
            return node
        key = node.op.dim, node.is_differentiable(), *node.inputs
        earlier[key], start = node.output, earlier.get(key[:-1])
        return node if start is None or start in held else replace(node, inputs=(start, node.inputs[-1]))

    return list(map(extended, nodes))
