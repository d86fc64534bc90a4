"""Layer norm and RMS norm, alone or with the residual sum and the dropout that come before them."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fulltilt import _native
from fulltilt.engine import extension
from fulltilt.engine.fallback import TOO_SMALL, WRONG_SHAPES, require
from fulltilt.engine.ops import layout
from fulltilt.engine.ops.base import (
    Gradients,
    KernelFunction,
    Op,
    address,
    applier,
    needs_reference,
    reference_gradients,
)
from fulltilt.engine.ops.layout import Shape
from fulltilt.engine.ops.pointwise import dropping
from fulltilt.engine.sharding import shard

FEWEST_VALUES = 65_536

_NO_DROPOUT = _native.RowDropout(0.0, 0, 0, 1, 0)


@dataclass(frozen=True)
class RowNorm(Op):
    """Called with the input, the weight and the bias; None if absent."""

    row: Shape
    epsilon: float
    centres: bool

    def __call__(self, x: Tensor, /, *parameters: Any) -> Tensor:
        output: Tensor = _apply_norm(layout.rearranged(x, layout.contiguous(x.dim())), *parameters, self)
        return output

    def reference(self, x: Tensor, /, *parameters: Any) -> Tensor:
        if self.centres:
            return F.layer_norm(x, self.row, *parameters, eps=self.epsilon)  # type: ignore[misc]
        normalised = x * torch.rsqrt(x.square().mean(tuple(range(-len(self.row), 0)), keepdim=True) + self.epsilon)
        return normalised if parameters[0] is None else normalised * parameters[0]

    def output_shape(self, x: Tensor, /, *parameters: Any) -> Shape:
        shape = x.shape
        require(self.row and shape[-len(self.row) :] == self.row, WRONG_SHAPES)
        require(
            all(each is None or (each.shape == self.row and each.is_contiguous()) for each in parameters), WRONG_SHAPES
        )
        require(0 not in shape, TOO_SMALL)
        return shape

    def pays(self, x: Tensor, /, *others: Any, beside_kernels: bool) -> bool:
        return beside_kernels or x.numel() >= FEWEST_VALUES

    def describe(self, x: Tensor, /, *others: Any) -> str:
        return "layer norm" if self.centres else "RMS norm"


def _describe_rows(op: RowNorm, shape: Shape) -> _native.RowNorm:
    columns = math.prod(op.row)
    return _native.RowNorm(math.prod(shape) // columns, columns, op.epsilon, op.centres)


def _run_forward(
    ctx: Any, x: Tensor, branch: Tensor | None, weight: Any, bias: Any, dropout: _native.RowDropout
) -> tuple[Tensor, Tensor]:
    ctx.rows, ctx.dropout = ctx.norm.planned(_describe_rows, x.shape), dropout
    total, output = x if branch is None else layout.empty_in(x.shape), layout.empty_in(x.shape)
    statistics = layout.empty_in((x.numel() // math.prod(ctx.norm.row), 2))
    tensors = x, branch, weight, bias, total, output, statistics
    extension.kernels.row_norm_forward(ctx.rows, dropout, list(map(address, tensors)))
    ctx.save_for_backward(total, weight, statistics)
    return total, output


def _run_backward(ctx: Any, upstream: Tensor, of_sum: Tensor | None, needed: tuple[bool, ...]) -> Gradients:
    """Those of the sum, the weight, the bias and the dropped branch, as far as they are `needed`."""
    total, weight, statistics = ctx.saved_tensors
    shape, row, order = total.shape, ctx.norm.row, layout.contiguous(total.dim())
    total, upstream = layout.arranged(total, order), layout.arranged(upstream, order)
    of_sum = None if of_sum is None else layout.arranged(of_sum, order)
    gradients = tuple(
        layout.empty_in(each) if need else None for each, need in zip((shape, row, row, shape), needed, strict=True)
    )
    tensors = 0, 0, address(weight), 0, total.data_ptr(), 0, statistics.data_ptr()
    extension.kernels.row_norm_backward(
        ctx.rows, ctx.dropout, tensors, list(map(address, (upstream, of_sum, *gradients)))
    )
    return gradients


def _reference_backward(ctx: Any, upstream: Tensor, needed: tuple[bool, ...]) -> Gradients:
    total, weight, _ = ctx.saved_tensors
    bias = torch.zeros(ctx.norm.row, dtype=torch.float32, requires_grad=True) if needed[2] else None
    return reference_gradients(ctx.norm.reference, (total, weight, bias), needed, upstream)


class _Norm(KernelFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, op: RowNorm) -> Tensor:
        ctx.norm = op
        return _run_forward(ctx, x, None, weight, bias, _NO_DROPOUT)[1]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        needed = ctx.needs_input_grad
        if needs_reference(upstream):
            return *_reference_backward(ctx, upstream, needed[:3]), None
        return _run_backward(ctx, upstream, None, needed)


_apply_norm = applier(_Norm)


@dataclass(frozen=True)
class ResidualNorm(Op):
    """Called with the input, a branch, the norm's weight and bias, and the seed of the branch's dropout, if it has one.

    Its results are `input + dropout(branch)`, and the norm of that. The mask is the one that a chain would draw.
    """

    norm: RowNorm
    dropout: float

    def __call__(self, x: Tensor, /, *others: Any) -> Any:
        branch, weight, bias, seed = others
        order = layout.contiguous(x.dim())
        return _add_and_norm(layout.rearranged(x, order), layout.rearranged(branch, order), weight, bias, self, seed)

    def reference(self, x: Tensor, /, *others: Any) -> Any:
        branch, weight, bias, seed = others
        total = x + self.drop(branch, seed)
        return total, self.norm.reference(total, weight, bias)

    def drop(self, branch: Tensor, seed: int) -> Tensor:
        return dropping(self.dropout).reference(branch, seed) if self.dropout else branch

    def output_shape(self, x: Tensor, /, *others: Any) -> Shape:
        require(x.shape == others[0].shape, WRONG_SHAPES)
        return self.norm.output_shape(x, *others[1:3])

    def describe(self, x: Tensor, /, *others: Any) -> str:
        return f"{self.norm.describe(x)} with the sum before it"

    def mask_runs(self, shape: Shape) -> tuple[int, int, int] | None:
        """Where the rows lie in the whole batch, as `RowDropout` has it. None if a shard holds only parts of rows."""
        whole, first = shard.current.in_whole_batch(shape) if shard.current else (shape, 0)
        axis = next((dim for dim, size in enumerate(shape) if size != whole[dim]), 0)
        rows = len(shape) - len(self.norm.row)
        return (first, math.prod(shape[axis:rows]), math.prod(whole[axis:])) if whole[rows:] == shape[rows:] else None


class _AddAndNorm(KernelFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, branch: Tensor, weight: Any, bias: Any, op: ResidualNorm, seed: Any) -> Any:
        ctx.op, ctx.norm, ctx.seed, ctx.shard = op, op.norm, seed, shard.current_rows()
        runs = op.mask_runs(x.shape) if op.dropout else None
        dropout = _native.RowDropout(op.dropout, seed, *runs) if runs else _NO_DROPOUT
        total, output = _run_forward(ctx, x, branch, weight, bias, dropout)
        ctx.set_materialize_grads(False)
        return total, output

    @staticmethod
    def backward(ctx: Any, of_sum: Tensor | None, upstream: Tensor | None) -> Gradients:
        wants_x, wants_branch, *of_parameters = ctx.needs_input_grad[:4]
        needed, drops = (wants_x or wants_branch, *of_parameters), wants_branch and ctx.op.dropout > 0
        if upstream is not None and not any(needs_reference(each) for each in (upstream, of_sum) if each is not None):
            of_x, of_weight, of_bias, dropped = _run_backward(ctx, upstream, of_sum, (*needed, drops))
        else:
            own, of_weight, of_bias = (None,) * 3 if upstream is None else _reference_backward(ctx, upstream, needed)
            of_x = own if of_sum is None else of_sum if own is None else own + of_sum
            with shard.working_on(ctx.shard):
                dropped = ctx.op.drop(of_x, ctx.seed) if drops and of_x is not None else None
        return of_x, dropped if drops else of_x, of_weight, of_bias, None, None


_add_and_norm = applier(_AddAndNorm)
