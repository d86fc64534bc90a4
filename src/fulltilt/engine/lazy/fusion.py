"""Groups deferred calls into as few ops as will do. A result that the model still holds is never skipped."""

from collections import defaultdict
from typing import Any

import torch

from fulltilt.engine.lazy import neighbours, patterns
from fulltilt.engine.lazy.nodes import Fused, IsHeld, Node, may_change, writes
from fulltilt.engine.lazy.simplifying import simplify
from fulltilt.engine.lazy.values import Value
from fulltilt.engine.ops import formulas
from fulltilt.engine.ops.activations import Activation
from fulltilt.engine.ops.attention import Attention
from fulltilt.engine.ops.epilogue import ADD, PARTS, alone, extended
from fulltilt.engine.ops.pointwise import chain_of

MOST_PARTS = 3  # of an epilogue
LONGEST_CHAIN = 24  # the registers of a longer one's backward pass would not fit the cache


def fuse(nodes: list[Node], is_held: IsHeld) -> list[Fused]:
    """In an order in which they can run: each group takes the place of its last node."""
    nodes = simplify(nodes, is_held)
    makers = {output: node for node in nodes for output in node.outputs}
    groups: dict[Node, Fused] = {}
    taken: set[Node] = set()

    def maker_of(operand: Any) -> Node | None:
        node = makers.get(operand) if type(operand) is Value else None
        return node if node is not None and node not in taken and operand.uses == 1 and not is_held(operand) else None

    def take(fused: Fused | None) -> None:
        if fused is not None:
            groups[fused.nodes[-1]] = fused
            taken.update(fused.nodes)

    for node in reversed(nodes):
        if id(node.does) in patterns.ENDS and node not in taken:
            take(patterns.match(node, maker_of))
    for index, node in enumerate(nodes):
        if node not in taken and isinstance(node.does, PARTS):
            fused = _epilogue(
                [each for each in nodes[index : index + MOST_PARTS] if each not in taken], maker_of, is_held
            )
            take(fused if fused.op.norm or fused.op.pool else None)
    for chain in _chains(nodes, taken, is_held):
        short = _epilogue(chain, maker_of, is_held) if isinstance(chain[0].does, PARTS) else None
        take(short if short and len(short.nodes) == len(chain) else _pointwise(chain))
    in_order = [groups.get(node) or _alone(node) for node in nodes if node in groups or node not in taken]
    return neighbours.merge(in_order, is_held)


def _alone(node: Node) -> Fused:
    return Fused(node.does, node.inputs, [node], node.copied, type(node.does) is Attention and node.does.dropout > 0)


def _epilogue(nodes: list[Node], maker_of: patterns.MakerOf, is_held: IsHeld) -> Fused:
    first = nodes[0]
    (epilogue, (source, *parameters, residual)), chain = alone(first.does, first.inputs), [first]
    for node in nodes[1:]:
        latest = chain[-1].output
        reads_it = node.inputs[0] is latest or (node.does is ADD and node.inputs[1] is latest)
        longer = extended(epilogue, node.does) if reads_it and isinstance(node.does, PARTS) else None
        if longer is None or maker_of(latest) is None:
            break
        if epilogue.keeps_output and longer.keeps_input and may_change(source, is_held):
            break
        if node.does is ADD:
            residual = node.inputs[node.inputs[0] is latest]
        epilogue = longer
        chain.append(node)
    return Fused(epilogue, (source, *parameters, residual), chain, first.copied)


def _formula(node: Node) -> formulas.Formula | None:
    if type(node.does) is Activation:
        return formulas.activating(node.does)
    return formulas.SUM if node.does is ADD else node.does if type(node.does) is formulas.Formula else None


def _chains(nodes: list[Node], taken: set[Node], is_held: IsHeld) -> list[list[Node]]:
    """A pointwise node joins the chain that has all its readers, if their shapes agree. So a chain has one result."""
    chains: list[list[Node]] = []
    readers: dict[Value, list[list[Node]]] = defaultdict(list)
    for node in reversed(nodes):
        if writes(node):  # nothing may be put off until after it
            readers.clear()
        if node in taken or _formula(node) is None:
            continue
        output = node.output
        reading = readers.pop(output, [])
        chain = reading[0] if len(reading) == output.uses > 0 else []
        is_inner = chain and all(each is chain for each in reading) and len(chain) < LONGEST_CHAIN
        if not (is_inner and _are_alike(output, chain[-1].output) and not is_held(output)):
            chains.append(chain := [])
        chain.insert(0, node)
        for operand in node.inputs:
            if type(operand) is Value:
                readers[operand].append(chain)
    return chains


def _are_alike(a: Value, b: Value) -> bool:
    return a.shape == b.shape and a.requires_grad == b.requires_grad


def _pointwise(chain: list[Node]) -> Fused:
    results = {id(node.output): ~index for index, node in enumerate(chain)}
    operands = {id(each): each for node in chain for each in node.inputs if id(each) not in results}
    # The result takes the order of the first operand, and the kernels' order is the one to keep.
    inputs = sorted(operands.values(), key=lambda each: (type(each) is not Value, type(each) is int))
    places = results | {id(each): place for place, each in enumerate(inputs)}
    links = tuple((_formula(node), tuple(places[id(each)] for each in node.inputs)) for node in chain)
    masks = frozenset(place for place, each in enumerate(inputs) if getattr(each, "dtype", None) is torch.bool)
    return Fused(chain_of(links, masks), tuple(inputs), chain)
