"""Passing messages along a graph's edges: a gather of rows, their weights, and a scatter, in one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fulltilt._native import Kernel
from fulltilt.engine.graph.shapes import Shape
from fulltilt.engine.graph.symbols import fixed
from fulltilt.engine.graph.values import Node
from fulltilt.engine.ops import formulas
from fulltilt.engine.ops.base import Context, Primitive, kept_by_pytorch
from fulltilt.engine.ops.indexing import Gather
from fulltilt.engine.ops.reductions import Sum
from fulltilt.engine.plans import steps
from fulltilt.engine.plans.arrays import empty
from fulltilt.engine.plans.steps import Written


@dataclass(frozen=True, eq=False)
class Propagate(Primitive):
    """Called with what the sum starts from, a matrix, and a column each of the edges' sources, targets and weights.

    The first and the last may be None.
    """

    rows: int

    def output_shape(self, *inputs: Any) -> Shape:
        return self.rows, inputs[1].shape[1]

    def forward(self, ctx: Context, *inputs: Any) -> Any:
        kept_by_pytorch(*inputs[2:4])
        base, x, sources, targets, weights = (each and steps.arranged(each) for each in inputs)
        edges = sources.shape[0], x.shape[0], self.rows, x.shape[1], sources, targets, weights
        steps.call(Kernel.propagate, edges, base, x, Written(total := empty(self.output_shape(*inputs))))
        return total

    def gradients(self, node: Node, needed: Sequence[bool], *upstream: Any) -> Sequence[Any]:
        (_, x, sources, targets, weights), (g,) = node.inputs, upstream
        of_x = Propagate(x.shape[0])(None, g, targets, sources, weights) if needed[1] else None
        of_weights = Sum((1,))(formulas.PRODUCT(Gather(0)(x, sources), Gather(0)(g, targets))) if needed[4] else None
        return [g, of_x, None, None, of_weights]

    def reference(self, *inputs: Any) -> Any:
        base, x, sources, targets, weights = inputs
        messages = x[sources[:, 0]] if weights is None else x[sources[:, 0]] * weights
        base = x.new_zeros(fixed(self.output_shape(*inputs))) if base is None else base
        return base.index_add(0, targets[:, 0] % len(base), messages)

    def describe(self, *inputs: Any) -> str:
        return "gather and scatter in one"

    def cost(self, node: Node) -> int:
        values: int = node.inputs[2].shape[0] * node.output.shape[1]
        return 16 * values
