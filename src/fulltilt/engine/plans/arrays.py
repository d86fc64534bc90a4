"""The memory that a plan's steps work on."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from fulltilt.engine.graph.shapes import (
    Order,
    Shape,
    Strided,
    broadcast_strides,
    replaced,
    reshaped_strides,
    strides_in,
)


@dataclass(eq=False)
class Buffer:
    """Where it lies is settled only when the plan is assembled."""

    size: int  # in values
    dtype: torch.dtype
    is_input: bool = False
    # For an input: whether PyTorch's backward pass would keep it, so that the model cannot be changing it, and whether
    # that would be through a view, which an assignment to `.data` leaves as it was.
    is_kept: bool = False
    is_viewed: bool = False
    narrow: "Array | None" = None  # the input of 16-bit floats that this is a copy of
    convolution: tuple[Any, int] | None = None  # the step that fills it, and its channels

    @property
    def stored(self) -> torch.dtype:
        return self.dtype if self.narrow is None else self.narrow.dtype


@dataclass(frozen=True, eq=False)
class Array(Strided):
    """A view of a buffer. Its methods only make other views."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.buffer.dtype

    def permute(self, dims: Order) -> "Array":
        shape, strides = (tuple(each[dim] for dim in dims) for each in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def transpose(self, first: int, second: int) -> "Array":
        dims = list(range(self.dim()))
        dims[first], dims[second] = dims[second], dims[first]
        return self.permute(tuple(dims))

    def expand(self, shape: Shape) -> "Array":
        return replace(self, shape=tuple(shape), strides=broadcast_strides(shape, self.shape, self.strides))

    def narrow(self, dim: int, start: int, length: int, step: int = 1) -> "Array":
        dim %= self.dim()
        stride = self.strides[dim]
        shape, strides = replaced(self.shape, dim, length), replaced(self.strides, dim, stride * step)
        return Array(self.buffer, shape, strides, self.offset + start * stride)

    def view(self, shape: Shape) -> "Array | None":
        """None if that takes a copy."""
        strides = reshaped_strides(self.shape, self.strides, shape)
        return None if strides is None else replace(self, shape=tuple(shape), strides=strides)

    def is_same(self, other: "Array") -> bool:
        """Whether both are the same view."""
        place = self.buffer, self.shape, self.strides, self.offset
        return self is other or place == (other.buffer, other.shape, other.strides, other.offset)

    def fills_buffer(self) -> bool:
        return self.offset == 0 and self.numel() == self.buffer.size and self.is_in(self.order())


def empty(shape: Shape, order: Order | None = None, dtype: torch.dtype = torch.float32) -> Array:
    return Array(Buffer(math.prod(shape), dtype), tuple(shape), strides_in(shape, order))
