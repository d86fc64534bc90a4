"""Batch, group and instance norm."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from fulltilt._native import Norm
from fulltilt.engine.graph.symbols import fixed


@dataclass(frozen=True, eq=False)
class Normalisation:
    kind: Norm
    epsilon: float
    momentum: float | None = None  # set if it moves running statistics
    groups: int | None = None  # otherwise each channel has statistics of its own

    def reference(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor | None, variance: Tensor | None
    ) -> Tensor:
        epsilon, momentum = fixed((self.epsilon, self.momentum or 0.0))
        if self.kind != Norm.group:
            return F.batch_norm(x, mean, variance, weight, bias, self.kind == Norm.batch, momentum, epsilon)
        if self.groups is None:
            return F.instance_norm(x, weight=weight, bias=bias, eps=epsilon)
        # PyTorch's channels-last kernel loses the variance of values with a large mean.
        return F.group_norm(x.contiguous(), self.groups, weight, bias, epsilon)
