"""Layer norm and RMS norm, alone or with the residual sum and the dropout that come before them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from fulltilt._native import Kernel
from fulltilt.engine.fallback import WRONG_SHAPES, require
from fulltilt.engine.graph.shapes import Shape
from fulltilt.engine.graph.symbols import fixed
from fulltilt.engine.ops import formulas
from fulltilt.engine.ops.base import Context, Layer, kept_by_pytorch
from fulltilt.engine.ops.dropout import Dropout
from fulltilt.engine.ops.reductions import Sum
from fulltilt.engine.plans import steps
from fulltilt.engine.plans.arrays import Array, empty
from fulltilt.engine.plans.steps import Written

_NO_DROPOUT = 0.0, None, 0, 1, 0  # as the kernels' `RowDropout`


@dataclass(frozen=True, eq=False)
class RowNorm(Layer):
    """Called with the input, the weight and the bias; None if absent."""

    row: Shape
    epsilon: float
    centres: bool

    def output_shape(self, *inputs: Any) -> Shape:
        shape: Shape = inputs[0].shape
        require(self.row and shape[-len(self.row) :] == self.row, WRONG_SHAPES)
        require(all(each is None or each.shape == self.row for each in inputs[1:]), WRONG_SHAPES)
        return shape

    def forward(self, ctx: Context, *inputs: Any) -> Any:
        x, weight, bias = inputs
        kept_by_pytorch(x if self.centres or ctx.needs_input_grad[0] else None)
        ctx.saved = _Normalising(self, x, None, weight, bias, _NO_DROPOUT)
        return ctx.saved.output

    def backward(self, ctx: Context, *upstream: Any) -> Sequence[Array | None]:
        work: _Normalising = ctx.saved
        return work.gradients((*ctx.needs_input_grad, False), upstream[0], None)[:3]

    def in_primitives(self, *inputs: Any) -> Any:
        x, weight, bias = inputs
        mean = Sum(tuple(range(x.dim() - len(self.row), x.dim())), is_mean=True)
        x = formulas.DIFFERENCE(x, mean(x)) if self.centres else x
        x = formulas.PRODUCT(x, formulas.INVERSE_ROOT(formulas.plus(self.epsilon)(mean(formulas.SQUARE(x)))))
        x = x if weight is None else formulas.PRODUCT(x, weight)
        return x if bias is None else formulas.SUM(x, bias)

    def reference(self, *inputs: Any) -> Any:
        (x, weight, bias), (row, epsilon) = inputs, fixed((self.row, self.epsilon))
        if self.centres:
            return F.layer_norm(x, row, weight, bias, epsilon)
        normalised = x * torch.rsqrt(x.square().mean(tuple(range(-len(row), 0)), keepdim=True) + epsilon)
        return normalised if weight is None else normalised * weight

    def describe(self, *inputs: Any) -> str:
        return "layer norm" if self.centres else "RMS norm"


@dataclass(frozen=True, eq=False)
class ResidualNorm(Layer):
    """Called with the input, a branch, the norm's weight and bias, and the seed of the branch's dropout, if it has one.

    Its results are the norm of `input + dropout(branch)`, and that sum. The mask is the one that `Dropout` draws.
    """

    norm: RowNorm
    dropout: Dropout | None = None

    def outputs(self, *inputs: Any) -> list[tuple[Shape, torch.dtype]]:
        return super().outputs(*inputs) * 2

    def output_shape(self, *inputs: Any) -> Shape:
        x, branch, weight, bias, _ = inputs
        require(x.shape == branch.shape, WRONG_SHAPES)
        require(self._mask_runs(x.shape), "a shard holds only parts of rows")
        return self.norm.output_shape(x, weight, bias)

    def forward(self, ctx: Context, *inputs: Any) -> Any:
        x, branch, weight, bias, seed = inputs
        dropout = (self.dropout.probability, seed, self._mask_runs(x.shape)) if self.dropout else _NO_DROPOUT
        work = _Normalising(self.norm, x, branch, weight, bias, dropout)
        ctx.saved = work, seed
        return work.output, work.total

    def backward(self, ctx: Context, *upstream: Any) -> Sequence[Array | None]:
        (work, seed), (of_output, of_sum) = ctx.saved, upstream
        wants_x, wants_branch, wants_weight, wants_bias, _ = ctx.needs_input_grad
        needed = wants_x or wants_branch, wants_weight, wants_bias, wants_branch and self.dropout is not None
        if of_output is None:
            of_x, dropped = of_sum, self.dropout and self.dropout.forward(ctx, of_sum, seed)
            of_weight, of_bias = (steps.store(0.0, empty(self.norm.row)) for _ in range(2))
        else:
            of_x, of_weight, of_bias, dropped = work.gradients(needed, of_output, of_sum)
        return of_x, dropped or of_x, of_weight, of_bias, None

    def in_primitives(self, *inputs: Any) -> Any:
        x, branch, weight, bias, seed = inputs
        total = formulas.SUM(x, self.dropout(branch, seed) if self.dropout else branch)
        return self.norm.in_primitives(total, weight, bias), total

    def reference(self, *inputs: Any) -> Any:
        x, branch, weight, bias, seed = inputs
        total = x + (self.dropout.reference(branch, seed) if self.dropout else branch)
        return self.norm.reference(total, weight, bias), total

    def describe(self, *inputs: Any) -> str:
        return f"{self.norm.describe()} with the sum before it"

    def _mask_runs(self, shape: Shape) -> tuple[int, int, int] | None:
        """Where the rows lie in the whole batch, as `RowDropout` has it. None if a shard holds only parts of rows."""
        part = self.dropout.rows if self.dropout else None
        whole, first = part.in_whole_batch(shape) if part else (shape, 0)
        axis = next((dim for dim, size in enumerate(shape) if size != whole[dim]), 0)
        rows = len(shape) - len(self.norm.row)
        return (first, math.prod(shape[axis:rows]), math.prod(whole[axis:])) if whole[rows:] == shape[rows:] else None


class _Normalising:
    """One use of either op. Making it adds the forward pass."""

    def __init__(self, norm: RowNorm, x: Array, branch: Any, weight: Any, bias: Any, dropout: tuple[Any, ...]) -> None:
        x, (branch, weight, bias) = (
            steps.arranged(x),
            (each and steps.arranged(each) for each in (branch, weight, bias)),
        )
        rows = math.prod(x.shape[: -len(norm.row)])
        self.fields = rows, math.prod(norm.row), norm.epsilon, norm.centres, dropout
        self.row, self.weight, self.statistics = norm.row, weight, empty((rows, 2))
        self.total, self.output = empty(x.shape) if branch else x, empty(x.shape)
        results = Written(self.total) if branch else x, Written(self.output), Written(self.statistics)
        steps.call(Kernel.row_norm_forward, self.fields, x, branch, weight, bias, results)

    def gradients(self, needed: Sequence[bool], upstream: Array, of_sum: Array | None) -> list[Array | None]:
        """Those of the sum, the weight, the bias and the dropped branch, as far as they are `needed`."""
        shapes = self.total.shape, self.row, self.row, self.total.shape
        results = [empty(shape) if need else None for shape, need in zip(shapes, needed, strict=True)]
        tensors = None, None, self.weight, None, self.total, None, self.statistics
        given = steps.arranged(upstream), of_sum and steps.arranged(of_sum)
        steps.call(Kernel.row_norm_backward, self.fields, tensors, given, list(map(Written, results)))
        return results
