"""Large matrix products on a processor's bfloat16 matrix unit, through PyTorch's own kernels.

oneDNN rounds the operands as it reads them, and adds in float32. Operands and results are dense, in any shape.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fulltilt.engine import arithmetic
from fulltilt.engine.ops.methods import Problem
from fulltilt.engine.plans import steps
from fulltilt.engine.plans.arrays import Array
from fulltilt.engine.plans.steps import Written

SHORTEST_SIDE = 128  # of a product that pays for the rounding. It is an estimate.


@dataclass(frozen=True, eq=False)
class Bfloat16Product:
    """The three products of a layer whose weight is a (targets, sources) matrix."""

    rows: int
    sources: int
    targets: int

    @classmethod
    def of(cls, problem: Problem) -> "Bfloat16Product | None":
        """None unless the problem is one large matrix product."""
        batch, groups, sources, targets, y, x = problem
        is_plain = groups == 1 and all(axis.taps == axis.stride == 1 and axis.input == axis.output for axis in (y, x))
        sides = batch * y.output * x.output, sources, targets
        return cls(*sides) if is_plain and all(side >= SHORTEST_SIDE for side in sides) else None

    def to_targets(self, source: Array, weight: Array, bias: Array | None, out: Array) -> None:
        _multiply(_matrix(source, self.rows), _matrix(weight, self.targets).transpose(0, 1), bias, out)

    def to_sources(self, target: Array, weight: Array, bias: Array | None, out: Array) -> None:
        _multiply(_matrix(target, self.rows), _matrix(weight, self.targets), bias, out)

    def to_weights(self, target: Array, source: Array, out: Array) -> None:
        _multiply(_matrix(target, self.rows).transpose(0, 1), _matrix(source, self.rows), None, out)


def _matrix(dense: Array, rows: int) -> Array:
    columns = dense.numel() // rows
    return replace(dense, shape=(rows, columns), strides=(columns, 1))


def _multiply(left: Array, right: Array, bias: Array | None, out: Array) -> None:
    steps.call_pytorch(_in_pytorch, left, right, bias, Written(_matrix(out, left.shape[0])))


def _in_pytorch(left: Tensor, right: Tensor, bias: Tensor | None, out: Tensor) -> None:
    with arithmetic.multiplying_in_bfloat16():
        if bias is None:
            torch.mm(left, right, out=out)
        else:
            torch.addmm(bias, left, right, out=out)
