"""Dropout. Its mask depends only on a seed and on each value's place in the whole batch, so it is never stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fulltilt._native import Opcode
from fulltilt.engine.graph.shapes import strides_in
from fulltilt.engine.graph.terms import Term
from fulltilt.engine.graph.values import Node
from fulltilt.engine.ops.base import Context, Primitive
from fulltilt.engine.plans import steps
from fulltilt.engine.plans.single import run_now
from fulltilt.engine.sharding.shard import Shard


@dataclass(frozen=True, eq=False)
class Dropout(Primitive):
    """Called with the input and a seed. `rows` is the part of the batch that the input is from, unless it is all."""

    probability: float
    rows: Shard | None = None

    def forward(self, ctx: Context, *inputs: Any) -> Any:
        x, seed = inputs
        whole_shape, first = self.rows.in_whole_batch(x.shape) if self.rows else (x.shape, 0)
        factor = Term(Opcode.dropout, first=self.probability, operand=steps.Draw(seed, strides_in(whole_shape), first))
        return steps.compute(lambda value: value * factor, x)

    def gradients(self, node: Node, needed: Sequence[bool], *upstream: Any) -> Sequence[Any]:
        return [self(*upstream, node.inputs[1]), None]

    def reference(self, *inputs: Any) -> Any:
        x, seed = inputs
        return x * run_now(self, torch.ones(x.shape, dtype=torch.float32, device="cpu"), seed)
