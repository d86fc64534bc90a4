"""One sweep over a graph, in which a rule may put one node in the place of several."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from fulltilt.engine.fallback import FallbackError
from fulltilt.engine.graph.values import Node, Value
from fulltilt.engine.lazy.partition import destinations
from fulltilt.engine.ops.formulas import SUM, Formula


class Fused(NamedTuple):
    """What a rule makes of a node and of some `earlier` ones. It runs in that node's place."""

    op: Any
    inputs: tuple[Any, ...]
    earlier: Sequence[Node]
    more_outputs: tuple[Value, ...] = ()  # results of the earlier nodes that it still gives
    helpers: Sequence[Node] = ()  # new nodes that make some of its inputs


class Wiring:
    """What a rule may know of the nodes before the one that it looks at."""

    def __init__(self, nodes: Sequence[Node], held: Collection[Value]) -> None:
        self._nodes, self._held, self._changed = nodes, held, changed_by(nodes)
        self._reads = Counter(value for node in nodes for value in node.reads())
        self._makers: dict[Value, Node] = {}
        self._placed: dict[Node, int] = {}  # each with its place among the nodes as they were
        self._seen: set[Value] = set()
        self._is_differentiable = False  # the node that is being looked at

    def maker_of(self, value: Value | None) -> Node | None:
        """Its node, if that can be fused away: only one node reads the value, and the model has let go of it."""
        return self._movable(value) if value is not None and self._reads[value] == 1 else None

    def maker_of_shared(self, value: Value, result: Value) -> Node | None:
        """The same for a value that later nodes may read too, and that the fused node will give beside `result`.

        No backward pass may then reach the one without the other.
        """
        ends = self._destinations
        stay_together = ends.get(value, frozenset()) <= ends.get(result, frozenset())
        return self._movable(value) if stay_together and value not in self._seen else None

    @cached_property
    def _destinations(self) -> dict[Value, frozenset[Value]]:
        return destinations(self._nodes, self._held)

    def _movable(self, value: Value) -> Node | None:
        node = self._makers.get(value)
        if node is None or value in self._held or len(node.outputs) > 1:
            return None
        reads = node.reads()
        # Grad mode may differ between the two. A node that had no gradient to pass on fits either.
        if value.requires_grad != self._is_differentiable and any(each.requires_grad for each in reads):
            return None
        keeps_its_place = any(each.root in self._changed for each in reads) or node.op.changes
        return None if keeps_its_place and node is not next(reversed(self._placed)) else node

    def sweep(self, rule: "Rule") -> list[Node]:
        for place, node in enumerate(self._nodes):
            self._is_differentiable = node.is_differentiable()
            fused = rule(node, self)
            placed = node if fused is None else self._replace(node, fused)
            for each in (*(fused.helpers if fused else ()), placed):
                self._placed[each] = place
                self._makers.update(dict.fromkeys(each.outputs, each))
                self._seen.update(each.reads())
        return list(self._placed)

    def _replace(self, last: Node, fused: Fused) -> Node:
        parts = [*sorted(fused.earlier, key=self._placed.__getitem__), last]
        labels = tuple(label for part in parts for label in part.labels)
        node = Node(fused.op, fused.inputs, (*last.outputs, *fused.more_outputs), labels)
        for part in fused.earlier:
            del self._placed[part]
        self._reads.subtract(value for part in parts for value in part.reads())
        self._reads.update(value for each in (*fused.helpers, node) for value in each.reads())
        return node


Rule = Callable[[Node, Wiring], Fused | None]


def changed_by(nodes: Sequence[Node]) -> set[Value]:
    return {node.inputs[place] for node in nodes for place in node.op.changes}


def if_possible(fused: Fused) -> Fused | None:
    """None if the kernels cannot take its inputs."""
    try:
        fused.op.output_shape(*fused.inputs)
    except FallbackError:
        return None
    return fused


def name_of(node: Node | None) -> str | None:
    return node.op.name if node is not None and type(node.op) is Formula else None


def activation_of(node: Node | None) -> Any:
    """None unless the node is an activation of floats."""
    return node.op.activation if node is not None and type(node.op) is Formula and has_floats(node) else None


def has_floats(node: Node) -> bool:
    return all(each.dtype.is_floating_point for each in node.reads())


def is_plain_sum(node: Node) -> bool:
    """Of two tensors of floats with one shape."""
    return node.op is SUM and has_floats(node) and node.inputs[0].shape == node.inputs[1].shape
