"""Shapes and memory layouts. An order lists a tensor's dimensions from the outermost in memory to the innermost."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from fulltilt.engine.fallback import WRONG_SHAPES, require

Shape = tuple[int, ...]
Order = tuple[int, ...]


class Strided:
    """What a tensor tells of itself, under the same names."""

    shape: Shape
    strides: Shape
    offset: int
    dtype: torch.dtype

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    def stride(self, dim: int | None = None) -> Any:
        return self.strides if dim is None else self.strides[dim]

    def order(self) -> Order:
        return order_of(self.shape, self.strides)

    def is_in(self, order: Order) -> bool:
        return is_dense(self.shape, self.strides, order)

    def is_contiguous(self) -> bool:
        return self.is_in(contiguous(self.dim()))

    def repeats(self) -> bool:
        """As an expanded tensor does."""
        return any(stride == 0 and size != 1 for size, stride in zip(self.shape, self.strides, strict=True))


def contiguous(dimensions: int) -> Order:
    return tuple(range(dimensions))


def channels_last(dimensions: int) -> Order:
    return (0, *range(2, dimensions), 1)


def order_of(shape: Shape, strides: Shape) -> Order:
    return tuple(sorted(range(len(shape)), key=lambda dim: (-strides[dim], shape[dim] == 1)))


def strides_in(shape: Shape, order: Order | None = None) -> Shape:
    """Those of a dense tensor, which is contiguous unless an order is given."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(order or range(len(shape))):
        strides[dim] = step
        step *= shape[dim]
    return tuple(strides)


def innermost(shape: Shape, strides: Shape) -> int | None:
    """The dimension with the shortest steps through memory, if any has steps."""
    moving = (dim for dim, size in enumerate(shape) if size > 1 and strides[dim])
    return min(moving, key=strides.__getitem__, default=None)


def is_dense(shape: Shape, strides: Shape, order: Order) -> bool:
    """Whether the values lie side by side in this order, whatever the strides of dimensions of size 1."""
    return steps_alike(shape, strides, strides_in(shape, order))


def steps_alike(shape: Shape, strides: Shape, others: Shape) -> bool:
    return all(a == b or size == 1 for size, a, b in zip(shape, strides, others, strict=True))


def span(shape: Shape, strides: Shape) -> int:
    """The number of places from the first value to the last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def broadcast_shape(*shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if result[dim] == 1:
                result[dim] = size
            else:
                require(size == result[dim] or size == 1, WRONG_SHAPES)
    return tuple(result)


def broadcast_strides(shape: Shape, own_shape: Shape, strides: Shape) -> Shape:
    added = len(shape) - len(own_shape)
    sizes = zip(shape[added:], own_shape, strides, strict=True)
    return (0,) * added + tuple(stride if size == own else 0 for size, own, stride in sizes)


def reshaped_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """Those that `view` gives, or None where it would have to copy."""
    if not shape:
        return (1,) * len(new_shape)
    result, new_dim = [0] * len(new_shape), len(new_shape) - 1
    # A run of dimensions that lie as one can be divided anew.
    step, run, covered = strides[-1], 1, 1
    for dim in reversed(range(len(shape))):
        run *= shape[dim]
        if dim == 0 or (shape[dim - 1] != 1 and strides[dim - 1] != run * step):
            while new_dim >= 0 and (covered < run or new_shape[new_dim] == 1):
                result[new_dim] = covered * step
                covered *= new_shape[new_dim]
                new_dim -= 1
            if covered != run:
                return None
            step, run, covered = strides[dim - 1], 1, 1
    return tuple(result)


def replaced(shape: Sequence[int], dim: int, *sizes: int) -> Shape:
    """With any number of entries in the place of one."""
    return (*shape[:dim], *sizes, *shape[dim + 1 :])
