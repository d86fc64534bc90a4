"""Dropout that stores no mask."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fulltilt.engine import extension
from fulltilt.engine.ops import layout
from fulltilt.engine.ops.base import TOO_SMALL, Gradients, Op, applier, needs_reference
from fulltilt.engine.ops.layout import Order

FEWEST_VALUES = 8192


@dataclass(frozen=True)
class Dropout(Op):
    probability: float  # strictly between 0 and 1

    def __call__(self, x: Tensor, /, *others: Any) -> Tensor:
        if x.numel() < FEWEST_VALUES:
            return F.dropout(x, self.probability)
        extension.forward_calls += 1
        # From PyTorch's generator, so that seeding it, and replaying it for a checkpoint, fix the mask.
        seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_())
        order = layout.order_of(x.shape, x.stride())
        return _apply_drop(layout.rearranged(x, order), self.probability, seed, order)

    def describe(self, x: Tensor, /, *others: Any) -> str:
        return TOO_SMALL if x.numel() < FEWEST_VALUES else "dropout with a recomputed mask"


def _drop(x: Tensor, probability: float, seed: int, order: Order) -> Tensor:
    x = layout.arranged(x, order)
    output = layout.empty_like(x)
    extension.kernels.dropout(x.numel(), probability, seed, x.data_ptr(), output.data_ptr())
    return output


class _Drop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, probability: float, seed: int, order: Order) -> Tensor:
        ctx.mask = probability, seed, order
        return _drop(x, *ctx.mask)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        if needs_reference(upstream):
            return upstream * _drop(torch.ones(upstream.shape, dtype=torch.float32), *ctx.mask), None, None, None
        return _drop(upstream, *ctx.mask), None, None, None


_apply_drop = applier(_Drop)
