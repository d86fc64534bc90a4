"""Large matrix products on a processor's bfloat16 matrix unit, through PyTorch's own kernels.

oneDNN rounds the operands as it reads them, and adds in float32. Operands and results are dense, in any shape.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fulltilt.engine import arithmetic
from fulltilt.engine.ops.methods import Problem

SHORTEST_SIDE = 128  # of a product that pays for the rounding. It is an estimate.


@dataclass(frozen=True)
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
        rows = batch * y.output * x.output
        return cls(rows, sources, targets) if is_plain and min(rows, sources, targets) >= SHORTEST_SIDE else None

    def to_targets(self, source: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
        _multiply(_matrix(source, self.rows), _matrix(weight, self.targets).T, bias, out)

    def to_sources(self, target: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
        _multiply(_matrix(target, self.rows), _matrix(weight, self.targets), bias, out)

    def to_weights(self, target: Tensor, source: Tensor, out: Tensor) -> None:
        _multiply(_matrix(target, self.rows).T, _matrix(source, self.rows), None, out)


def _matrix(dense: Tensor, rows: int) -> Tensor:
    columns = dense.numel() // rows
    return dense.detach().as_strided((rows, columns), (columns, 1))


def _multiply(left: Tensor, right: Tensor, bias: Tensor | None, out: Tensor) -> None:
    with arithmetic.multiplying_in_bfloat16():
        if bias is None:
            torch.mm(left, right, out=_matrix(out, len(left)))
        else:
            torch.addmm(bias.detach(), left, right, out=_matrix(out, len(left)))
