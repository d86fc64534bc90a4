"""Rewrites deferred calls into fewer that give the same results and gradients, before they are fused."""

from typing import Any

import torch
from torch import Tensor

from fulltilt.engine.lazy.nodes import IsHeld, Node, may_change, writes
from fulltilt.engine.lazy.values import Value
from fulltilt.engine.lazy.views import View
from fulltilt.engine.ops.copies import Concatenate

_UNBIND = View(torch.unbind, (), {})


def simplify(nodes: list[Node], is_held: IsHeld) -> list[Node]:
    nodes = _without_unread(nodes, is_held)
    _extend_concatenations(nodes, is_held)
    return _with_selections_joined(nodes, is_held)


def _without_unread(nodes: list[Node], is_held: IsHeld) -> list[Node]:
    needed = []
    for node in reversed(nodes):
        if node.output.uses or writes(node) or any(output.uses or is_held(output) for output in node.outputs):
            needed.append(node)
            continue
        for operand in node.inputs:
            if type(operand) is Value:
                operand.uses -= 1
    return needed[::-1]


def _extend_concatenations(nodes: list[Node], is_held: IsHeld) -> None:
    """One that only adds a part to an earlier one, as in a DenseNet, reads that one in place of its many parts."""
    earlier: dict[tuple[Any, ...], Value] = {}
    for node in nodes:
        if type(node.does) is Concatenate and all(type(part) is Value for part in node.inputs):
            *first_parts, last = node.inputs
            earlier[node.does, *node.inputs] = node.output
            start = earlier.get((node.does, *first_parts))
            if start is not None and not may_change(start, is_held):
                node.inputs = start, last
                start.uses += 1
                for part in first_parts:
                    part.uses -= 1


def _with_selections_joined(nodes: list[Node], is_held: IsHeld) -> list[Node]:
    """`qkv[0], qkv[1], qkv[2]` is an unbind. Apart, each would fill a gradient of the whole size with zeros."""
    joined: list[Node] = []
    for node in nodes:
        joined.append(node)
        if not (index := _selected(node)) or index + 1 != (source := node.inputs[0]).shape[0]:
            continue
        parts = joined[-index - 1 :]
        takes_all = [_selected(part) for part in parts if part.inputs[0] is source] == list(range(index + 1))
        if takes_all and not may_change(source, is_held):
            joined[-index - 1 :] = [Node(_UNBIND, (source,), tuple(part.output for part in parts), label=node.label)]
            source.uses -= index
    return joined


def _selected(node: Node) -> int | None:
    is_indexing = type(node.does) is View and node.does.func is Tensor.__getitem__
    return node.does.args[0] if is_indexing and type(node.does.args[0]) is int else None
