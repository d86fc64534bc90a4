"""What all ops share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fulltilt.engine.graph.shapes import Shape
from fulltilt.engine.graph.values import Node, Value, current_graph
from fulltilt.engine.plans.arrays import Array


class Context:
    """One use of an op in a plan. Its forward pass leaves here whatever its backward pass will want."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved: Any = None


class Op(ABC):
    """Its methods all take the same inputs, any of which may be None: as values, as arrays or as real tensors."""

    changes: tuple[int, ...] = ()  # the inputs that it writes to. They must be real tensors.

    def __call__(self, *inputs: Any) -> Any:
        """Adds a node to the current graph, and returns its output, or a tuple of several."""
        node = current_graph().add(self, inputs, self.outputs(*inputs), self.passes_gradients(*inputs))
        return node.outputs if len(node.outputs) > 1 else node.output

    def outputs(self, *inputs: Any) -> list[tuple[Shape, torch.dtype]]:
        return [(self.output_shape(*inputs), torch.float32)]

    def output_shape(self, *inputs: Any) -> Shape:
        """Of the first output. Raises FallbackError unless the kernels can take these inputs."""
        shape: Shape = inputs[0].shape
        return shape

    def passes_gradients(self, *inputs: Any) -> bool:
        return any(each is not None and each.requires_grad for each in inputs)

    @abstractmethod
    def forward(self, ctx: Context, *inputs: Any) -> Any:
        """Adds its steps to the plan. Returns an array for each output, in any memory order."""

    @abstractmethod
    def gradients(self, node: Node, needed: Sequence[bool], *upstream: Any) -> Sequence[Any]:
        """Adds the nodes of its backward pass to the graph. Returns each input's gradient, where that is `needed`."""

    @abstractmethod
    def reference(self, *inputs: Any) -> Any:
        """The same in plain PyTorch."""

    def describe(self, *inputs: Any) -> str:
        """The kernel that runs, for `explain`."""
        return "one fused pass"

    def cost(self, node: Node) -> int:
        """Roughly, in the multiplications that a matrix product would do in that time."""
        return 8 * sum(value.numel() for value in (*node.reads(), *node.outputs))

    def without_changes(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """The inputs for running it once more."""
        return tuple(None if place in self.changes else each for place, each in enumerate(inputs))


class Primitive(Op):
    """An op with one output, whose gradients are made of such ops again."""

    def __call__(self, *inputs: Any) -> Value:
        output: Value = super().__call__(*inputs)
        return output


class Layer(Op):
    """An op whose backward pass is kernels of its own. Those cannot be differentiated again."""

    @abstractmethod
    def backward(self, ctx: Context, *upstream: Any) -> Sequence[Array | None]:
        """Adds the steps for each input's gradient, as far as `ctx` needs them. An unused output's upstream is None."""

    def in_primitives(self, *inputs: Any) -> Any:
        """The same from ops that have derivatives of any order, or None. Then PyTorch runs a double backward."""
        return None

    def gradients(self, node: Node, needed: Sequence[bool], *upstream: Any) -> Sequence[Any]:
        kinds = [(each.shape, torch.float32) for each, need in zip(node.inputs, needed, strict=True) if need]
        found = iter(current_graph().add(Backward(node, tuple(needed)), upstream, kinds, False).outputs)
        return [next(found) if need else None for need in needed]


@dataclass(frozen=True, eq=False)
class Backward:
    """Stands in a graph for the backward pass of a layer's node."""

    node: Node
    needed: tuple[bool, ...]
    changes = ()


def kept_by_pytorch(*arrays: Array | None) -> None:
    """Notes that PyTorch saves these very tensors. Any other input that a backward pass reads is copied for it."""
    for array in arrays:
        if array is not None:
            array.buffer.is_kept = True


def is_channel_vector(value: Value | None, channels: int) -> bool:
    return value is None or (value.shape == (channels,) and value.is_contiguous())


def along(shape: Shape, dim: int) -> tuple[int, int, int]:
    """The `Along` of csrc/api.h."""
    return math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])
