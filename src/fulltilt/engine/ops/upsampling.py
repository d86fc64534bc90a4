"""Nearest-neighbour upsampling by whole factors, alone or inside the op that reads it.

Each spatial dimension is split into the coarse pixel and the place within it. The upsampled tensor is then only a
broadcast of the coarse one, which a chain or a concatenation reads where it lies.
"""

import math
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from itertools import product
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fulltilt import _native
from fulltilt._native import Opcode
from fulltilt.engine import extension
from fulltilt.engine.fallback import WRONG_SHAPES, require
from fulltilt.engine.ops import layout
from fulltilt.engine.ops.base import Gradients, KernelFunction, Op, applier, needs_reference
from fulltilt.engine.ops.layout import Shape
from fulltilt.engine.ops.program import Program, fitted

MOST_COPIES = 16  # of a pixel. The backward pass has two instructions for each.


@dataclass(frozen=True)
class Upsample(Op):
    factors: Shape

    def __call__(self, x: Tensor, /, *others: Any) -> Tensor:
        spread = self.spread(x)
        return self.joined(layout.copy_in(spread, layout.channels_last(spread.dim())))

    def reference(self, x: Tensor, /, *others: Any) -> Tensor:
        output: Tensor = F.interpolate(x, self.output_shape(x)[2:])
        return output

    def output_shape(self, x: Tensor, /, *others: Any) -> Shape:
        require(x.dim() == len(self.factors) + 2 and 0 not in x.shape, WRONG_SHAPES)
        require(math.prod(self.factors) <= MOST_COPIES, "no kernel for so large a factor")
        return (*x.shape[:2], *map(int.__mul__, x.shape[2:], self.factors))

    def pays(self, x: Tensor, /, *others: Any, beside_kernels: bool) -> bool:
        return beside_kernels

    def describe(self, x: Tensor, /, *others: Any) -> str:
        return "copy"

    def spread(self, coarse: Tensor) -> Tensor:
        spread: Tensor = _spread(layout.rearranged(coarse, layout.channels_last(coarse.dim())), self.factors)
        return spread

    def split(self, fine: Tensor) -> Tensor:
        pairs = ((size // factor, factor) for size, factor in zip(fine.shape[2:], self.factors, strict=True))
        return fine.view(sum(pairs, tuple(fine.shape[:2])))

    def joined(self, split: Tensor) -> Tensor:
        return layout.reshaped(split, (*split.shape[:2], *map(int.__mul__, split.shape[2::2], self.factors)))


@dataclass(frozen=True)
class WithUpsampling(Op):
    """An op that treats all pixels alike, with one operand upsampled. The others have the same pixels as that one."""

    op: Op
    upsample: Upsample
    coarse: int  # the operand's place

    def __call__(self, x: Tensor, /, *others: Any) -> Tensor:
        upsample, operands = self.upsample, enumerate((x, *others))
        split = [upsample.spread(each) if at == self.coarse else upsample.split(each) for at, each in operands]
        return upsample.joined(self.op(*split))

    def reference(self, x: Tensor, /, *others: Any) -> Tensor:
        operands = [x, *others]
        operands[self.coarse] = self.upsample.reference(operands[self.coarse])
        return self.op.reference(*operands)

    def output_shape(self, x: Tensor, /, *others: Any) -> Shape:
        operands = [x, *others]
        coarse = operands[self.coarse]
        operands[self.coarse] = coarse.new_empty(self.upsample.output_shape(coarse), device="meta")
        return self.op.output_shape(*operands)

    def describe(self, x: Tensor, /, *others: Any) -> str:
        return "one fused pass"


class _Spread(KernelFunction):
    @staticmethod
    def forward(ctx: Any, coarse: Tensor, factors: Shape) -> Tensor:
        shape = sum(zip(coarse.shape[2:], factors, strict=True), tuple(coarse.shape[:2]))
        return coarse.as_strided(shape, sum(((step, 0) for step in coarse.stride()[2:]), coarse.stride()[:2]))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        if needs_reference(upstream):
            return upstream.sum(tuple(range(3, upstream.dim(), 2))), None
        shape = _coarse(upstream.shape)
        gradient = layout.empty_in(shape, layout.channels_last(len(shape)))
        program = _summing(upstream.shape, upstream.stride(), gradient.stride())
        copies = math.prod(upstream.shape[3::2])
        extension.kernels.pointwise(program, [upstream.data_ptr()] * copies + [gradient.data_ptr()])
        return gradient, None


_spread = applier(_Spread)


def _coarse(split: Shape) -> Shape:
    return (*split[:2], *split[2::2])


@lru_cache(4096)
def _summing(shape: Shape, strides: Shape, result_strides: Shape) -> _native.Pointwise:
    """Each place within a coarse pixel is an operand of its own, and the result follows them."""
    offsets = [sum(map(int.__mul__, place, strides[3::2])) for place in product(*map(range, shape[3::2]))]
    program = Program()
    copies = [program.emit(Opcode.load, operand=at) for at in range(len(offsets))]
    program.emit(Opcode.store, reduce(partial(program.emit, Opcode.add), copies), operand=len(offsets))
    order, all_strides = layout.channels_last(len(result_strides)), [_coarse(strides)] * len(offsets) + [result_strides]
    return fitted(program.instructions, _coarse(shape), order, all_strides, [*offsets, 0])
