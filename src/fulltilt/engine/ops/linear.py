"""Linear layers, which the kernels see as convolutions of one-pixel images."""

import math
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fulltilt.engine.fallback import TOO_SMALL, WRONG_SHAPES, require
from fulltilt.engine.ops import layout
from fulltilt.engine.ops.geometry import Axis
from fulltilt.engine.ops.layout import Shape
from fulltilt.engine.ops.methods import Problem
from fulltilt.engine.ops.product import Product, Sizes

FEWEST_MULTIPLICATIONS = 4_000_000
FEWEST_ROWS = 4


@dataclass(frozen=True)
class Linear(Product):
    transposed: bool = False  # the weight is (inputs, outputs), as in `x @ weight`

    def reference(self, x: Tensor, /, *parameters: Any) -> Tensor:
        weight, bias = parameters
        return F.linear(x, weight.t() if self.transposed else weight, bias)

    def pays(self, x: Tensor, /, *parameters: Any, beside_kernels: bool) -> bool:
        return beside_kernels or x.numel() * parameters[0].shape[self.transposed] >= FEWEST_MULTIPLICATIONS

    def is_plain_matrix_product(self, weight_shape: Shape) -> bool:
        return not self.transposed

    def measure(self, input_shape: Shape, weight_shape: Shape, differentiated: bool) -> Sizes:
        require(len(weight_shape) == 2, WRONG_SHAPES)
        outputs, inputs = weight_shape[:: -1 if self.transposed else 1]
        require(input_shape[-1:] == (inputs,), WRONG_SHAPES)
        problem = Problem(math.prod(input_shape[:-1]), 1, weight_shape[1], weight_shape[0], Axis(), Axis())
        require(problem.multiplications() > 0, TOO_SMALL)
        require(problem.batch >= FEWEST_ROWS, "too few rows to pay for packing the weights")
        return Sizes(problem, (*input_shape[:-1], outputs), layout.contiguous(len(input_shape)), self.transposed)
