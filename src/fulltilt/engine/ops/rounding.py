"""Rounding to 16-bit floats within a plan, where a model could tell the difference."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fulltilt._native import Opcode
from fulltilt.engine.graph.shapes import Shape
from fulltilt.engine.graph.terms import Term
from fulltilt.engine.graph.values import Node
from fulltilt.engine.ops.base import Context, Primitive
from fulltilt.engine.ops.formulas import Formula
from fulltilt.engine.plans import steps


def rounding(half: torch.dtype) -> Formula:
    """The gradient passes as it is."""
    opcode = Opcode.round_to_bfloat16 if half is torch.bfloat16 else Opcode.round_to_float16
    return Formula(lambda x: Term(opcode, (x,)))


@dataclass(frozen=True, eq=False)
class Rounded(Primitive):
    """Another op with its result rounded. A gradient that follows from the result sees the rounded one."""

    op: Primitive
    half: torch.dtype

    def output_shape(self, *inputs: Any) -> Shape:
        return self.op.output_shape(*inputs)

    def forward(self, ctx: Context, *inputs: Any) -> Any:
        return steps.compute(rounding(self.half).write, self.op.forward(ctx, *inputs))

    def gradients(self, node: Node, needed: Sequence[bool], *upstream: Any) -> Sequence[Any]:
        return self.op.gradients(node, needed, *upstream)

    def reference(self, *inputs: Any) -> Any:
        return self.op.reference(*(each.to(self.half) for each in inputs)).float()

    def describe(self, *inputs: Any) -> str:
        return self.op.describe(*inputs)
