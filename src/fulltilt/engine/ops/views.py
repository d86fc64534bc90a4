"""Ops that only look at memory in another way, and those that write into such views."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fulltilt.engine.graph.shapes import Order, Shape, replaced
from fulltilt.engine.graph.symbols import fixed
from fulltilt.engine.graph.values import Node, Value
from fulltilt.engine.ops.base import Context, Primitive
from fulltilt.engine.plans import steps
from fulltilt.engine.plans.arrays import Array, Buffer, empty


class View(Primitive):
    def __call__(self, *inputs: Any) -> Value:
        (x,) = inputs
        output = super().__call__(x)
        if (view := self.take(_as_array(x))) is not None:
            output.base, output.strides, output.offset = x.root, view.strides, view.offset
        return output

    @abstractmethod
    def take(self, x: Array) -> Array | None:
        """None if it takes a copy."""

    def outputs(self, *inputs: Any) -> list[tuple[Shape, torch.dtype]]:
        return [(self.output_shape(*inputs), inputs[0].dtype)]

    def output_shape(self, *inputs: Any) -> Shape:
        view = self.take(_as_array(inputs[0]))
        assert view is not None
        return view.shape

    def forward(self, ctx: Context, *inputs: Any) -> Any:
        (x,) = inputs
        x.buffer.is_viewed = True
        return self.take(x) or self.take(steps.arranged(x))

    def describe(self, *inputs: Any) -> str:
        return "a view"

    def cost(self, node: Node) -> int:
        return 0


def _as_array(x: Value) -> Array:
    return Array(Buffer(0, x.dtype), x.shape, x.strides, x.offset)


@dataclass(frozen=True, eq=False)
class Permute(View):
    dims: Order

    def take(self, x: Array) -> Array:
        return x.permute(self.dims)

    def gradients(self, node: Node, needed: Sequence[bool], *upstream: Any) -> Sequence[Any]:
        return [Permute(tuple(map(self.dims.index, range(len(self.dims)))))(*upstream)]

    def reference(self, *inputs: Any) -> Any:
        return inputs[0].permute(self.dims)


@dataclass(frozen=True, eq=False)
class Reshape(View):
    shape: Shape

    def take(self, x: Array) -> Array | None:
        return x.view(self.shape)

    def output_shape(self, *inputs: Any) -> Shape:
        return self.shape

    def gradients(self, node: Node, needed: Sequence[bool], *upstream: Any) -> Sequence[Any]:
        return [Reshape(node.inputs[0].shape)(*upstream)]

    def reference(self, *inputs: Any) -> Any:
        return inputs[0].reshape(fixed(self.shape))


@dataclass(frozen=True, eq=False)
class Expand(View):
    shape: Shape

    def take(self, x: Array) -> Array:
        return x.expand(self.shape)

    def gradients(self, node: Node, needed: Sequence[bool], *upstream: Any) -> Sequence[Any]:
        return upstream  # a gradient is summed to its value's shape in any case

    def reference(self, *inputs: Any) -> Any:
        return inputs[0].expand(fixed(self.shape))


@dataclass(frozen=True, eq=False)
class Slice(View):
    dim: int
    start: int
    length: int
    step: int = 1

    @property
    def stop(self) -> int:
        return self.start + (self.length - 1) * self.step + 1

    def take(self, x: Array) -> Array:
        return x.narrow(self.dim, self.start, self.length, self.step)

    def gradients(self, node: Node, needed: Sequence[bool], *upstream: Any) -> Sequence[Any]:
        return [Region(self, *upstream)]

    def reference(self, *inputs: Any) -> Any:
        return inputs[0][(slice(None),) * self.dim + (fixed(slice(self.start, self.stop, self.step)),)]


class Detach(View):
    def take(self, x: Array) -> Array:
        return x

    def passes_gradients(self, *inputs: Any) -> bool:
        return False

    def gradients(self, node: Node, needed: Sequence[bool], *upstream: Any) -> Sequence[Any]:
        return [None]

    def reference(self, *inputs: Any) -> Any:
        return inputs[0].detach()


detach = Detach()


class Region(NamedTuple):
    """A gradient that is zero outside a slice."""

    where: Slice
    gradient: Value


@dataclass(frozen=True, eq=False)
class Assemble(Primitive):
    """Called with a value whose shape and memory order it takes, then with the contents of slices that do not overlap.

    The rest is zeros.
    """

    slices: tuple[Slice, ...]

    def passes_gradients(self, *inputs: Any) -> bool:
        return super().passes_gradients(*inputs[1:])

    def forward(self, ctx: Context, *inputs: Any) -> Any:
        like, *parts = inputs
        whole = empty(like.shape, steps.leading_order(like.shape, [like]))
        if sum(where.length for where in self.slices) < like.shape[self.slices[0].dim]:
            steps.store(0.0, whole)
        for where, part in zip(self.slices, parts, strict=True):
            steps.copy(part, where.take(whole))
        return whole

    def gradients(self, node: Node, needed: Sequence[bool], *upstream: Any) -> Sequence[Any]:
        return [None, *(where(*upstream) for where in self.slices)]

    def reference(self, *inputs: Any) -> Any:
        whole: Tensor = inputs[1].new_zeros(inputs[0].shape)
        for where, part in zip(self.slices, inputs[1:], strict=True):
            where.reference(whole).copy_(part)
        return whole

    def describe(self, *inputs: Any) -> str:
        return "copy"


@dataclass(frozen=True, eq=False)
class Overlay(Primitive):
    """Gives its first input, with its second in the part that these views lead to. None stands for zeros."""

    views: tuple[View, ...]

    def forward(self, ctx: Context, *inputs: Any) -> Any:
        base, part = inputs
        whole = steps.copy(base, empty(base.shape, steps.leading_order(base.shape, [base])))
        target: Any = whole
        for view in self.views:
            target = view.take(target)
        steps.store(0.0, target) if part is None else steps.copy(part, target)
        return whole

    def gradients(self, node: Node, needed: Sequence[bool], *upstream: Any) -> Sequence[Any]:
        return [self(*upstream, None) if needed[0] else None, reduce(lambda g, view: view(g), self.views, *upstream)]

    def reference(self, *inputs: Any) -> Any:
        whole, part = inputs[0].clone(), inputs[1]
        reduce(lambda x, view: view.reference(x), self.views, whole)[...] = 0 if part is None else part
        return whole

    def describe(self, *inputs: Any) -> str:
        return "copy"


def reshape(x: Value, shape: Sequence[int]) -> Value:
    return x if x.shape == tuple(shape) else Reshape(tuple(shape))(x)


def expand(x: Value, shape: Sequence[int]) -> Value:
    return x if x.shape == tuple(shape) else Expand(tuple(shape))(x)


def transpose(x: Value, first: int = -2, second: int = -1) -> Value:
    dims = list(range(x.dim()))
    dims[first], dims[second] = dims[second], dims[first]
    return Permute(tuple(dims))(x)


def unsqueeze(x: Value, dim: int) -> Value:
    return reshape(x, (*x.shape[:dim], 1, *x.shape[dim:]))


def squeeze(x: Value, dim: int) -> Value:
    return reshape(x, replaced(x.shape, dim))
