"""Cuts a flush's nodes into pieces, so that autograd's graph has all the structure that the model could notice."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from fulltilt.engine.graph.values import Node, Value, inputs_of
from fulltilt.engine.ops.base import Layer

# A piece keeps all its activations until it has made all its gradients, so a large model takes many.
MOST_VALUES = 4_000_000
MOST_CROSSING = 2  # the values that pass from one such piece to the next


def destinations(nodes: Sequence[Node], held: Collection[Value]) -> dict[Value, frozenset[Value]]:
    """For each value that gets a gradient, the held values that it leads to first."""
    found: dict[Value, frozenset[Value]] = defaultdict(frozenset)
    for node in reversed(nodes):
        for output in node.outputs:
            if output.requires_grad and output in held:
                found[output] = frozenset([output])
        if reached := frozenset[Value]().union(*(found.get(output, ()) for output in node.outputs)):
            for value in node.reads():
                if value.requires_grad:
                    found[value] |= reached
    return dict(found)


def cut(nodes: Sequence[Node], leads_to: dict[Value, frozenset[Value]], stands_alone: type) -> list[list[Node]]:
    """The nodes of a piece all lead to the same held values.

    So a hook on a held value sees its whole gradient, and a backward pass frees only what it would free in PyTorch.
    """
    last_read = {value: at for at, node in enumerate(nodes) for value in node.reads()}
    runs: list[list[Node]] = [[]]
    current, values, crossing = frozenset[Value](), 0, set[Value]()
    for at, node in enumerate(nodes):
        own = frozenset[Value]().union(*(leads_to.get(output, ()) for output in node.outputs))
        is_full = own and isinstance(node.op, Layer) and _is_narrow(crossing) and values >= MOST_VALUES
        follows_one_alone = runs[-1] and isinstance(runs[-1][-1].op, stands_alone)
        if (own and current and own != current) or is_full or follows_one_alone or isinstance(node.op, stands_alone):
            runs.append([])
            current, values, crossing = frozenset(), 0, set()
        runs[-1].append(node)
        current, values = current or own, values + (_size_of(node) if own else 0)
        crossing = {value for value in (*crossing, *node.outputs) if value in leads_to and last_read.get(value, 0) > at}
    return [run for run in runs if run]


def _size_of(node: Node) -> int:
    """The values that it adds to a step's memory: its results, and its weights' gradients."""
    results = [output for output in node.outputs if output.base is None]
    return sum(value.numel() for value in (*results, *(each for each in node.reads() if each.is_parameter)))


def _is_narrow(crossing: Collection[Value]) -> bool:
    """A view would have to be copied."""
    return len(crossing) <= MOST_CROSSING and all(value.base is None for value in crossing)


def outputs_of(runs: Sequence[Sequence[Node]], held: Collection[Value]) -> list[list[Value]]:
    passed = {value for run in runs for value in inputs_of(run)}
    return [[each for node in run for each in node.outputs if each in held or each in passed] for run in runs]
