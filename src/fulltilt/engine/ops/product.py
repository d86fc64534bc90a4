"""What convolutions and linear layers share: an input times weights, plus a bias."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fulltilt._native import Algorithm, Kernel
from fulltilt.engine import arithmetic, extension
from fulltilt.engine.fallback import WRONG_SHAPES, require
from fulltilt.engine.graph.shapes import Order, Shape, channels_last, contiguous
from fulltilt.engine.graph.symbols import fixed, roughly
from fulltilt.engine.graph.values import Node
from fulltilt.engine.ops.base import Context, Layer
from fulltilt.engine.ops.bfloat16 import Bfloat16Product
from fulltilt.engine.ops.geometry import Axis
from fulltilt.engine.ops.methods import DIRECT, IN_INTEGERS, Problem, choose_method, gains_from_integers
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
    def measure(self, input_shape: Shape, weight_shape: Shape, differentiated: bool = False) -> Sizes:
        """The work for the kernels, or FallbackError. `differentiated`: the input needs a gradient."""

    @abstractmethod
    def is_plain_matrix_product(self, weight_shape: Shape) -> bool:
        """Whether each output pixel is one input pixel times the whole of an (outputs, inputs) matrix."""

    @abstractmethod
    def note_kept(self, x: Array, weight: Array) -> None:
        """Marks the operands that PyTorch's own backward pass would keep."""

    def output_shape(self, *inputs: Any) -> Shape:
        x, weight, bias = inputs
        sizes = self.measure(x.shape, weight.shape, x.requires_grad)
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
        methods = Methods(self.measure(x.shape, weight.shape))
        return ("matrix product" if weight.dim() == 2 else f"{methods.leading} convolution") + methods.precision()

    def cost(self, node: Node) -> int:
        return self.measure(node.inputs[0].shape, node.inputs[1].shape).problem.multiplications()


class Methods:
    """How each of a problem's three products runs."""

    def __init__(self, sizes: Sizes) -> None:
        problem, lanes = sizes.problem, extension.kernels.lanes
        forward = backward = DIRECT
        if problem.groups > 1 or problem.y.taps * problem.x.taps > 1:  # otherwise the rows can stay symbols
            axes = (
                Axis(roughly(axis.input), roughly(axis.output), *fixed(axis[2:])) for axis in (problem.y, problem.x)
            )
            problem = Problem(roughly(problem.batch), *fixed(problem[1:4]), *axes)
            forward, backward = choose_method(problem, lanes), choose_method(problem.mirrored(), lanes)
        products = (problem, forward), (problem.mirrored(), backward), (problem, forward, True)
        self.leading = forward
        self.may_give_way = (backward if sizes.transposed else forward).algorithm == Algorithm.winograd
        self.in_bfloat16 = Bfloat16Product.of(sizes.problem) if arithmetic.wants_bfloat16() else None
        self.rounds = [arithmetic.wants_integers() and gains_from_integers(*product) for product in products]
        # Only activations are checked. Gradients span a huge range as a rule, and their small parts matter little.
        self.to_targets = forward.native(not sizes.transposed, self.rounds[0])
        self.to_sources = backward.native(sizes.transposed, self.rounds[1])
        self.to_weights = forward.native(in_integers=self.rounds[2])

    def precision(self) -> str:
        if self.in_bfloat16:
            return " in bfloat16"
        return IN_INTEGERS if all(self.rounds) else f", partly{IN_INTEGERS}" * any(self.rounds)


class Multiplication:
    """One use of a product, with its operands in the orders that the kernels read."""

    def __init__(self, sizes: Sizes, x: Array, weight: Array) -> None:
        self.sizes, self.methods, weights_last = sizes, Methods(sizes), not weight.is_contiguous()
        self.weight_order = (channels_last if weights_last else contiguous)(weight.dim())
        self.x, self.weight = steps.arranged(x, sizes.order), steps.arranged(weight, self.weight_order)
        self.shape = convolution_fields(sizes.problem, weights_last)
        self.went_direct = empty((1,)) if self.methods.may_give_way else None

    def empty_result(self) -> Array:
        return empty(self.sizes.output, self.sizes.order)

    def result(self, bias: Array | None) -> Array:
        output = self.empty_result()
        self._slide(not self.sizes.transposed, self.x, bias and steps.arranged(bias), output, self.went_direct)
        return output

    def gradients(self, needed: Sequence[bool], upstream: Array, of_bias: Array | None = None) -> list[Array | None]:
        """`of_bias` is the bias's gradient, if that is known already."""
        (wants_x, wants_weight, wants_bias), sizes = needed, self.sizes
        upstream = steps.arranged(upstream, sizes.order)
        of_x = of_weight = None
        if wants_bias and of_bias is None:
            of_bias = sum_rows(upstream, sizes.pixels, sizes.channels)
        if wants_weight:
            of_weight = empty(self.weight.shape, self.weight_order)
            target, source = (self.x, upstream) if sizes.transposed else (upstream, self.x)
            if product := self.methods.in_bfloat16:
                product.to_weights(target, source, of_weight)
            else:
                arrays = target, source, Written(of_weight), self.went_direct
                steps.call(Kernel.weight_gradient, self.shape, self.methods.to_weights, arrays)
        if wants_x:
            self._slide(sizes.transposed, upstream, None, of_x := empty(self.x.shape, sizes.order), None)
        return [of_x, of_weight, of_bias]

    def _slide(self, to_targets: bool, given: Array, bias: Array | None, out: Array, went_direct: Array | None) -> None:
        methods, arrays = self.methods, (given, self.weight, bias, Written(out), Written(went_direct))
        if product := methods.in_bfloat16:
            (product.to_targets if to_targets else product.to_sources)(given, self.weight, bias, out)
        elif to_targets:
            steps.call(Kernel.convolve, self.shape, methods.to_targets, arrays)
        else:
            steps.call(Kernel.input_gradient, self.shape, methods.to_sources, arrays)


def convolution_fields(problem: Problem, weights_last: bool = False) -> tuple[Any, ...]:
    """Those of the kernels' `Convolution`."""
    batch, groups, sources, targets, y, x = problem
    return batch, groups * sources, groups * targets, groups, y, x, weights_last


def sum_rows(dense: Array, rows: int, columns: int) -> Array:
    sums = empty((columns,))
    steps.call(Kernel.sum_rows, rows, columns, dense, Written(sums))
    return sums
