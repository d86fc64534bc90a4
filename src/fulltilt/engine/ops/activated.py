"""A linear layer or a 1x1 convolution, with the activation that follows it.

The activation is applied to each block of the product while that is in cache. In the backward pass, one pass takes the
gradient through the activation and sums it for the bias.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fulltilt._native import Kernel, Norm, Pool
from fulltilt.engine.graph.shapes import Shape
from fulltilt.engine.graph.values import Node
from fulltilt.engine.ops.activations import Activation
from fulltilt.engine.ops.base import Context, Layer
from fulltilt.engine.ops.formulas import activating
from fulltilt.engine.ops.geometry import Axis
from fulltilt.engine.ops.product import Multiplication, Product
from fulltilt.engine.plans import steps
from fulltilt.engine.plans.arrays import Array, empty
from fulltilt.engine.plans.steps import Written


@dataclass(frozen=True, eq=False)
class Activated(Layer):
    """Called as the product is, which must be a plain matrix product."""

    product: Product
    activation: Activation

    def output_shape(self, *inputs: Any) -> Shape:
        return self.product.output_shape(*inputs)

    def forward(self, ctx: Context, *inputs: Any) -> Any:
        x, weight, bias = inputs
        work, activation = self.product.prepare(x, weight), self.activation
        if work.methods.result.half:
            product = work.result(bias)
            output = steps.compute(activating(activation).write, product)
        else:
            output = work.empty_result()
            product = work.empty_result() if any(ctx.needs_input_grad) and not activation.keeps_output else output
            arrays = work.x, work.weight, bias and steps.arranged(bias), Written(product), Written(output)
            settings = work.sizes.problem.native(not work.weight.is_contiguous()), work.methods.result.native()
            steps.call(Kernel.convolve_and_activate, settings, activation.fields(), arrays)
        ctx.saved = work, output if activation.keeps_output else product
        return output

    def backward(self, ctx: Context, *upstream: Any) -> Sequence[Array | None]:
        work: Multiplication = ctx.saved[0]
        kept, activation, pixels, channels = ctx.saved[1], self.activation, work.sizes.pixels, work.sizes.channels
        gated, of_bias = work.empty_result(), empty((channels,)) if ctx.needs_input_grad[2] else None
        gate = pixels, channels, Norm.none, channels, 0.0, 0.0, activation.fields(), Pool.none, Axis(), Axis(), False
        tensors = kept, [None] * 6, kept if activation.keeps_output else None, None, None, False, None
        of_output = steps.arranged(upstream[0], work.sizes.order)
        gradients = of_output, Written(gated), None, None, Written(of_bias)
        steps.may_overwrite(steps.call(Kernel.epilogue_backward, gate, tensors, gradients), of_output, gated)
        return work.gradients(ctx.needs_input_grad, gated, of_bias)

    def in_primitives(self, *inputs: Any) -> Any:
        product = self.product.in_primitives(*inputs)
        return product and activating(self.activation)(product)

    def reference(self, *inputs: Any) -> Any:
        return self.activation.reference(self.product.reference(*inputs))

    def describe(self, *inputs: Any) -> str:
        return f"{self.product.describe(*inputs)}, with its activation"

    def cost(self, node: Node) -> int:
        return self.product.cost(node)
