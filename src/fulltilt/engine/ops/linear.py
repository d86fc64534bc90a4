"""Linear layers, which the kernels see as convolutions of one-pixel images."""

import math
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F

from fulltilt.engine.fallback import WRONG_SHAPES, require
from fulltilt.engine.graph.shapes import Shape, contiguous
from fulltilt.engine.ops.base import kept_by_pytorch
from fulltilt.engine.ops.matmul import MATMUL
from fulltilt.engine.ops.methods import plain_problem
from fulltilt.engine.ops.product import Product, Sizes
from fulltilt.engine.ops.views import transpose
from fulltilt.engine.plans.arrays import Array


@dataclass(frozen=True, eq=False)
class Linear(Product):
    transposed: bool = False  # the weight is (inputs, outputs), as in `x @ weight`

    def reference(self, *inputs: Any) -> Any:
        x, weight, bias = inputs
        return F.linear(x, weight.t() if self.transposed else weight, bias)

    def in_primitives(self, *inputs: Any) -> Any:
        x, weight, bias = inputs
        return MATMUL(x, weight if self.transposed else transpose(weight), bias)

    def is_plain_matrix_product(self, weight_shape: Shape) -> bool:
        return not self.transposed

    def note_kept(self, x: Array, weight: Array) -> None:
        kept_by_pytorch(x if x.is_contiguous() else None, weight)
        weight.buffer.is_viewed |= not self.transposed

    def measure(self, input_shape: Shape, weight_shape: Shape) -> Sizes:
        require(len(weight_shape) == 2, WRONG_SHAPES)
        outputs, inputs = weight_shape[:: -1 if self.transposed else 1]
        require(input_shape[-1:] == (inputs,), WRONG_SHAPES)
        problem = plain_problem(math.prod(input_shape[:-1]), weight_shape[1], weight_shape[0])
        return Sizes(problem, (*input_shape[:-1], outputs), contiguous(len(input_shape)), self.transposed)
