"""Puts single ops in the place of the calls that the kernels can do together. A held value is never skipped.

Pointwise ops that no larger op takes are left as they are, since the plan joins their passes.
"""

from fulltilt.engine.graph.values import Node, Value
from fulltilt.engine.lazy import neighbours, patterns
from fulltilt.engine.lazy.picked_rows import skip_unpicked_rows
from fulltilt.engine.lazy.simplifying import extend_concatenations
from fulltilt.engine.lazy.wiring import Wiring


def fuse(nodes: list[Node], held: set[Value]) -> list[Node]:
    """In an order in which they can run: each fused node takes the place of its last part."""
    nodes = skip_unpicked_rows(extend_concatenations(nodes, held), held)
    for rule in (patterns.match, neighbours.extend_epilogue, neighbours.take_over):
        nodes = Wiring(nodes, held).sweep(rule)
    return nodes
