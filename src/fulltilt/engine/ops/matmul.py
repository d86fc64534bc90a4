"""Matrix products with any strides. Their gradients are such products too."""

import math
from collections.abc import Sequence
from typing import Any

from fulltilt._native import Kernel
from fulltilt.engine import arithmetic
from fulltilt.engine.fallback import WRONG_SHAPES, require
from fulltilt.engine.graph.shapes import Shape
from fulltilt.engine.graph.values import Node, Value
from fulltilt.engine.ops.base import Context, Primitive, kept_by_pytorch
from fulltilt.engine.ops.choosing import choose_multiplier
from fulltilt.engine.ops.methods import DIRECT, Method
from fulltilt.engine.ops.views import reshape, transpose
from fulltilt.engine.plans import steps
from fulltilt.engine.plans.arrays import Array, empty
from fulltilt.engine.plans.steps import Written

FEWEST_FOR_PYTORCH = 1_000_000  # multiplications in one matrix, to pay for a call


class MatMul(Primitive):
    """Called with two batches of matrices, or with any rows and one matrix; then with a row to add, or None."""

    def output_shape(self, *inputs: Any) -> Shape:
        left, right, bias = inputs
        require(left.dim() and right.dim() >= 2 and left.shape[-1] == right.shape[-2], WRONG_SHAPES)
        require(right.dim() == 2 or (left.dim() == right.dim() and left.shape[:-2] == right.shape[:-2]), WRONG_SHAPES)
        require(bias is None or bias.shape == right.shape[-1:], WRONG_SHAPES)
        return (*left.shape[:-1], right.shape[-1])

    def forward(self, ctx: Context, *inputs: Any) -> Any:
        left, right, bias = inputs
        kept_by_pytorch(*(each for each in (left, right) if each.dim() == 2 and each.fills_buffer()))
        kept_by_pytorch(left if right.dim() == 2 and left.is_contiguous() else None)
        result = empty((*left.shape[:-1], right.shape[-1]))
        left, right = _batch(left if right.dim() > 2 else _rows(left, steps.reshaped)), _batch(right)
        sizes = (*left.shape[:3], right.shape[3], left.shape[3])
        multiplier = _method(math.prod(left.shape[:2]), left.shape[2], *right.shape[2:]).multiplier
        sides = left, left.strides, right, right.strides
        steps.call(Kernel.multiply_matrices, sizes, sides, bias and steps.arranged(bias), multiplier, Written(result))
        return result

    def gradients(self, node: Node, needed: Sequence[bool], *upstream: Any) -> Sequence[Any]:
        (left, right, _), (g,) = node.inputs, upstream
        of_right = None
        if needed[1]:
            rows, of_rows = (left, g) if right.dim() > 2 else (_rows(left, reshape), _rows(g, reshape))
            # In the order that `right` lies in, which for a linear layer's weight is the transposed one.
            if right.strides[-2] < right.strides[-1]:
                of_right = transpose(self(transpose(of_rows), rows, None))
            else:
                of_right = self(transpose(rows), of_rows, None)
        return [self(g, transpose(right), None) if needed[0] else None, of_right, g]

    def reference(self, *inputs: Any) -> Any:
        left, right, bias = inputs
        return left @ right if bias is None else left @ right + bias

    def describe(self, *inputs: Any) -> str:
        left, right, _ = inputs
        rows, count = (
            (left.shape[-2], math.prod(left.shape[:-2])) if right.dim() > 2 else (math.prod(left.shape[:-1]), 1)
        )
        return "matrix product" + _method(count, rows, *right.shape[-2:]).arithmetic()

    def cost(self, node: Node) -> int:
        left: Value = node.inputs[0]
        return left.shape[-1] * (node.output.numel() + 16 * node.output.shape[-1])  # few rows are bound by memory


def _method(count: int, rows: int, depth: int, columns: int) -> Method:
    """This kernel has no integers."""
    if rows * columns * depth < FEWEST_FOR_PYTORCH:
        return DIRECT
    with arithmetic.fast(False):
        return choose_multiplier(count, rows, depth, columns)


def _rows(x: Any, reshape: Any) -> Any:
    return reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def _batch(x: Array) -> Array:
    """With the two batch dimensions that the kernel has."""
    return steps.reshaped(x, (math.prod(x.shape[:-3]), math.prod(x.shape[-3:-2]), *x.shape[-2:]))


MATMUL = MatMul()
