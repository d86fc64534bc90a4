"""Rotary position embedding: x * cos + cat(-second half of x, first half of x) * sin, as one pointwise program."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fulltilt import _native
from fulltilt._native import Opcode
from fulltilt.engine import extension
from fulltilt.engine.fallback import WRONG_SHAPES, require
from fulltilt.engine.ops import layout
from fulltilt.engine.ops.base import Gradients, KernelFunction, Op, applier, needs_reference
from fulltilt.engine.ops.layout import Shape
from fulltilt.engine.ops.pointwise import broadcast_shape
from fulltilt.engine.ops.program import Program, broadcast_strides, fitted


@dataclass(frozen=True)
class Rotate(Op):
    """Called with the input, and with the cosines and the sines, which need no gradient."""

    def __call__(self, x: Tensor, /, *tables: Any) -> Tensor:
        output: Tensor = _rotate(x, *tables)
        return output

    def reference(self, x: Tensor, /, *tables: Any) -> Tensor:
        (cos, sin), (first, second) = tables, x.chunk(2, -1)
        output: Tensor = x * cos + torch.cat((-second, first), -1) * sin
        return output

    def output_shape(self, x: Tensor, /, *tables: Any) -> Shape:
        require(x.shape[-1] % 2 == 0 and not any(table.requires_grad for table in tables), WRONG_SHAPES)
        require(broadcast_shape(x.shape, *(table.shape for table in tables)) == x.shape, WRONG_SHAPES)
        return x.shape

    def describe(self, x: Tensor, /, *tables: Any) -> str:
        return "rotary embedding"


def _turn(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    output = layout.empty_in(x.shape, layout.order_of(x.shape, x.stride()))
    tensors = x, cos, sin, output
    program = _rotation(backward, *((each.shape, each.stride()) for each in tensors))
    extension.kernels.pointwise(program, [each.data_ptr() for each in tensors] * 2)
    return output


@lru_cache(4096)
def _rotation(backward: bool, *layouts: tuple[Shape, Shape]) -> _native.Pointwise:
    """Its operands are the first halves of the input, the cosines, the sines and the output, and then the second."""
    program = Program()
    x, cos, sin = ([program.emit(Opcode.load, operand=tensor + half) for half in (0, 4)] for tensor in range(3))
    for half, other in ((0, 1), (1, 0)):
        straight = program.emit(Opcode.multiply, x[half], cos[half])
        crossed = program.emit(Opcode.multiply, x[other], sin[other if backward else half])
        result = program.emit(Opcode.subtract if half == backward else Opcode.add, straight, crossed)
        program.emit(Opcode.store, result, operand=3 + 4 * half)
    *outer, depth = shape = layouts[0][0]
    strides = [broadcast_strides(shape, *each) for each in layouts]
    # Half a head is short, so the longest dimension goes next to it and fills the kernel's blocks.
    order = (*sorted(range(len(outer)), key=outer.__getitem__), len(outer))
    offsets = [0] * 4 + [depth // 2 * each[-1] for each in strides]
    return fitted(program.instructions, (*outer, depth // 2), order, strides * 2, offsets)


class _Rotate(KernelFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turn(x, cos, sin, backward=False)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        cos, sin = ctx.saved_tensors
        if not needs_reference(upstream):
            return _turn(upstream, cos, sin, backward=True), None, None
        first, second = (upstream * sin).chunk(2, -1)
        return upstream * cos + torch.cat((second, -first), -1), None, None


_rotate = applier(_Rotate)
