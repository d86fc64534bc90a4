"""Linear layers and other matrix products."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fulltilt._native import Multiplier
from fulltilt.engine import arithmetic, extension
from fulltilt.engine.fallback import NO_KERNEL, WRONG_SHAPES, require
from fulltilt.engine.graph.shapes import broadcast_shape
from fulltilt.engine.graph.values import Value
from fulltilt.engine.lazy.calls import spellings
from fulltilt.engine.lazy.readers.arguments import Spellings, require_floats
from fulltilt.engine.ops import formulas
from fulltilt.engine.ops.choosing import choose_method
from fulltilt.engine.ops.linear import Linear
from fulltilt.engine.ops.matmul import MATMUL
from fulltilt.engine.ops.methods import Goal, plain_problem
from fulltilt.engine.ops.views import expand, reshape, squeeze, transpose, unsqueeze

# From here on a product pays for the blocks and the packing of a layer's kernel, or sooner if it is rounded there.
FEWEST_MULTIPLICATIONS, FEWEST_TO_ROUND = 30_000_000, 4_000_000
# PyTorch's product of a few rows streams large weights from memory, with no packing at all.
FEWEST_ROWS, MOST_WEIGHTS_FOR_FEW_ROWS = 4, 131_072


def _is_large(x: Value, weight: Value) -> bool:
    rows, weights = math.prod(x.shape[:-1]), weight.numel()
    require(rows >= FEWEST_ROWS or weights <= MOST_WEIGHTS_FOR_FEW_ROWS, "too few rows to pay for packing the weights")
    if rows * weights >= FEWEST_MULTIPLICATIONS:
        return True
    if rows * weights < FEWEST_TO_ROUND or not (arithmetic.is_fast.get() or weight.stored in extension.HALVES):
        return False
    method = choose_method(plain_problem(rows, x.shape[-1], weights // x.shape[-1]), Goal.targets, stored=weight.stored)
    return method.multiplier is Multiplier.integers or method.half is not None


def linear(input: Value, weight: Value, bias: Any = None) -> Value:
    require_floats(input, weight, bias)
    require(weight.dim() == 2 and input.dim(), NO_KERNEL)
    if not _is_large(input, weight):
        return MATMUL(input, transpose(weight), bias)
    result: Value = Linear()(input, weight, bias)
    return result


def _times_matrix(x: Value, matrix: Value, bias: Value | None) -> Value:
    if not _is_large(x, matrix):
        return MATMUL(x, matrix, bias)
    is_transposed = matrix.strides[0] < matrix.strides[1]
    result: Value = Linear()(x, transpose(matrix), bias) if is_transposed else Linear(True)(x, matrix, bias)
    return result


def matmul(input: Value, other: Value) -> Value:
    require_floats(input, other)
    require(input.dim() and other.dim(), WRONG_SHAPES)
    if other.dim() == 1:
        return squeeze(matmul(input, unsqueeze(other, 1)), input.dim() - 1)
    if other.dim() == 2:
        return _times_matrix(input, other, None)
    if input.dim() == 1:
        return squeeze(matmul(unsqueeze(input, 0), other), other.dim() - 2)
    batch = broadcast_shape(input.shape[:-2], other.shape[:-2])
    return MATMUL(*(expand(each, (*batch, *each.shape[-2:])) for each in (input, other)), None)


def _of_rank(rank: int, input: Value, mat2: Value) -> Value:
    require(input.dim() == mat2.dim() == rank and input.shape[:-2] == mat2.shape[:-2], WRONG_SHAPES)
    return matmul(input, mat2)


def _times_vector(input: Value, vec: Value) -> Value:
    require(input.dim() == 2 and vec.dim() == 1, WRONG_SHAPES)
    return matmul(input, vec)


def _plus(product: Value, addend: Value) -> Value:
    require_floats(addend)
    require(broadcast_shape(product.shape, addend.shape) == product.shape, WRONG_SHAPES)
    return formulas.SUM(product, addend)


def _addmm(input: Value, mat1: Value, mat2: Value) -> Value:
    require_floats(input, mat1, mat2)
    if mat1.dim() == mat2.dim() == 2 and input.shape == mat2.shape[1:] and input.is_contiguous():
        return _times_matrix(mat1, mat2, input)
    return _plus(_of_rank(2, mat1, mat2), input)


def _outer(input: Value, vec2: Value) -> Value:
    require_floats(input, vec2)
    require(input.dim() == vec2.dim() == 1, WRONG_SHAPES)
    return formulas.PRODUCT(reshape(input, (*input.shape, 1)), vec2)


SPELLINGS: Spellings = [
    (linear, [F.linear]),
    (matmul, [*spellings("matmul"), Tensor.__matmul__]),
    (lambda input, mat2: _of_rank(2, input, mat2), spellings("mm")),
    (lambda input, mat2: _of_rank(3, input, mat2), spellings("bmm")),
    (lambda input, tensor: _of_rank(1, input, tensor), spellings("dot")),
    (_times_vector, spellings("mv")),
    (_addmm, spellings("addmm")),
    (lambda input, batch1, batch2: _plus(_of_rank(3, batch1, batch2), input), spellings("baddbmm")),
    (_outer, spellings("outer")),
]
