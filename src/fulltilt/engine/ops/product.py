"""What convolutions and linear layers share: an input times weights, plus a bias."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fulltilt._native import Algorithm, Kernel
from fulltilt.engine.fallback import WRONG_SHAPES, require
from fulltilt.engine.graph.shapes import Order, Shape, channels_last, contiguous
from fulltilt.engine.graph.values import Node
from fulltilt.engine.ops.base import Context, Layer
from fulltilt.engine.ops.choosing import choose_method
from fulltilt.engine.ops.methods import Goal, Problem
from fulltilt.engine.ops.multiplying import multiply
from fulltilt.engine.plans import steps
from fulltilt.engine.plans.arrays import Array, empty
from fulltilt.engine.plans.steps import Written


@dataclass(frozen=True, eq=False)
class Sizes:
    problem: Problem
    output: Shape
    order: Order  # of the input and the output
    transposed: bool = False  # the op is the input gradient of `problem`

    @property
    def channels(self) -> int:
        return self.output[self.order[-1]]

    @property
    def pixels(self) -> int:
        return math.prod(self.output[dim] for dim in self.order[:-1])


class Product(Layer):
    """Called with the input, the weight and the bias, which may be None."""

    @abstractmethod
    def measure(self, input_shape: Shape, weight_shape: Shape) -> Sizes:
        """The work for the kernels, or FallbackError."""

    @abstractmethod
    def is_plain_matrix_product(self, weight_shape: Shape) -> bool:
        """Whether each output pixel is one input pixel times the whole of an (outputs, inputs) matrix."""

    @abstractmethod
    def note_kept(self, x: Array, weight: Array) -> None:
        """Marks the operands that PyTorch's own backward pass would keep."""

    def output_shape(self, *inputs: Any) -> Shape:
        x, weight, bias = inputs
        sizes = self.measure(x.shape, weight.shape)
        require(bias is None or bias.shape == (sizes.channels,), WRONG_SHAPES)
        return sizes.output

    def prepare(self, x: Array, weight: Array) -> "Multiplication":
        self.note_kept(x, weight)
        return Multiplication(self.measure(x.shape, weight.shape), x, weight)

    def forward(self, ctx: Context, *inputs: Any) -> Any:
        x, weight, bias = inputs
        ctx.saved = self.prepare(x, weight)
        return ctx.saved.result(bias)

    def backward(self, ctx: Context, *upstream: Any) -> Sequence[Array | None]:
        multiplication: Multiplication = ctx.saved
        return multiplication.gradients(ctx.needs_input_grad, *upstream)

    def describe(self, *inputs: Any) -> str:
        x, weight, _ = inputs
        methods = Methods(self.measure(x.shape, weight.shape), weight.stored)
        return ("matrix product" if weight.dim() == 2 else f"{methods.result} convolution") + methods.arithmetic()

    def cost(self, node: Node) -> int:
        return self.measure(node.inputs[0].shape, node.inputs[1].shape).problem.multiplications()


class Methods:
    """How each of a problem's three products runs."""

    def __init__(self, sizes: Sizes, stored: torch.dtype) -> None:
        self.goals = (Goal.targets, Goal.sources)[:: -1 if sizes.transposed else 1]  # for the result and the input
        self.result, self.of_input = (choose_method(sizes.problem, goal, True, stored) for goal in self.goals)
        # Only activations are checked. Gradients span a huge range as a rule, and their small parts matter little.
        self.may_give_way = self.result.algorithm == Algorithm.winograd
        self.of_weight = choose_method(sizes.problem, Goal.weights, self.may_give_way, stored)

    def arithmetic(self) -> str:
        kinds = dict.fromkeys(each.arithmetic() for each in (self.result, self.of_input, self.of_weight))
        return "".join(kinds if len(kinds) == 1 else (f", partly{kind}" for kind in kinds if kind))


class Multiplication:
    """One use of a product, with its operands in the orders that the kernels read."""

    def __init__(self, sizes: Sizes, x: Array, weight: Array) -> None:
        self.sizes, self.methods = sizes, Methods(sizes, weight.buffer.stored)
        self.weight_order = (contiguous if weight.is_contiguous() else channels_last)(weight.dim())
        self.x, self.weight = steps.arranged(x, sizes.order), steps.arranged(weight, self.weight_order)
        self.went_direct = empty((1,)) if self.methods.may_give_way else None

    def empty_result(self) -> Array:
        return empty(self.sizes.output, self.sizes.order)

    def result(self, bias: Array | None) -> Array:
        output, methods, bias = self.empty_result(), self.methods, bias and steps.arranged(bias)
        multiply(
            self.sizes.problem, methods.goals[0], methods.result, (self.x, self.weight), output, bias, self.went_direct
        )
        return output

    def gradients(self, needed: Sequence[bool], upstream: Array, of_bias: Array | None = None) -> list[Array | None]:
        """`of_bias` is the bias's gradient, if that is known already."""
        (wants_x, wants_weight, wants_bias), sizes, methods = needed, self.sizes, self.methods
        upstream = steps.arranged(upstream, sizes.order)
        of_x = of_weight = None
        if wants_bias and of_bias is None:
            of_bias = sum_rows(upstream, sizes.pixels, sizes.channels)
        if wants_weight:
            of_weight = empty(self.weight.shape, self.weight_order)
            operands = (self.x, upstream) if sizes.transposed else (upstream, self.x)
            multiply(sizes.problem, Goal.weights, methods.of_weight, operands, of_weight, None, self.went_direct)
        if wants_x:
            of_x = empty(self.x.shape, sizes.order)
            multiply(sizes.problem, methods.goals[1], methods.of_input, (upstream, self.weight), of_x)
        return [of_x, of_weight, of_bias]


def sum_rows(dense: Array, rows: int, columns: int) -> Array:
    sums = empty((columns,))
    steps.call(Kernel.sum_rows, rows, columns, dense, Written(sums))
    return sums
