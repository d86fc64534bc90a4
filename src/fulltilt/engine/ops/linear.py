"""Linear layers, which the kernels see as convolutions of one-pixel images."""

import math
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from fulltilt.engine.ops import layout
from fulltilt.engine.ops.base import MISFIT, TOO_SMALL, in_pytorch
from fulltilt.engine.ops.geometry import Axis
from fulltilt.engine.ops.layout import Shape
from fulltilt.engine.ops.methods import Problem
from fulltilt.engine.ops.product import Product, Sizes

FEWEST_MULTIPLICATIONS = 4_000_000
FEWEST_ROWS = 16


@dataclass(frozen=True)
class Linear(Product):
    def reference(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)

    def measure(self, input_shape: Shape, weight_shape: Shape) -> Sizes | str:
        if len(weight_shape) != 2 or input_shape[-1:] != weight_shape[1:]:
            return MISFIT
        outputs, inputs = weight_shape
        problem = Problem(math.prod(input_shape[:-1]), 1, inputs, outputs, Axis(), Axis())
        if problem.multiplications() < FEWEST_MULTIPLICATIONS:
            return TOO_SMALL
        if problem.batch < FEWEST_ROWS:
            return in_pytorch("too few rows to pay for packing the weights")
        return Sizes(problem, (*input_shape[:-1], outputs), layout.contiguous(len(input_shape)))
