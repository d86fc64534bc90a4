"""A batch's loss in parts that add up, however the batch is divided."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fulltilt.engine.ops.base import applier
from fulltilt.engine.sharing.share import Share, Total

Loss = Callable[[Any, Tensor], Tensor]

CLASS_LOSSES = (F.cross_entropy, F.nll_loss, nn.CrossEntropyLoss, nn.NLLLoss)
ELEMENTWISE_LOSSES = (
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss),
    *(nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss),
)


def is_one_of(loss: Loss, known: tuple[object, ...]) -> bool:
    return loss in known or type(loss) in known


class LossParts:
    """Gives a (sum, weight) pair for some rows. Over all rows, the sums divided by the weights are the loss."""

    def __init__(self, loss: Loss) -> None:
        self._loss = loss
        self._summed: Loss | None = None
        if is_one_of(loss, CLASS_LOSSES + ELEMENTWISE_LOSSES) and getattr(loss, "reduction", "mean") == "mean":
            if isinstance(loss, nn.Module):
                self._summed = copy.copy(loss)
                self._summed.reduction = "sum"  # type: ignore[assignment]
            else:
                self._summed = partial(loss, reduction="sum")  # type: ignore[call-arg]

    def of_rows(self, output: Any, targets: Tensor) -> tuple[Tensor, Tensor | float]:
        """Exact for PyTorch's usual losses, and for any other that is a plain mean over the samples."""
        if self._summed is None:
            return self._loss(output, targets) * len(targets), len(targets)
        per_row = max(1, targets.numel() // len(targets))  # keeps the weight near the number of rows
        if not is_one_of(self._loss, CLASS_LOSSES):
            return self._summed(output, targets) / per_row, len(targets)
        if targets.is_floating_point():  # a probability for each class
            return self._summed(output, targets) * (targets.shape[1] / per_row), len(targets)
        counted = targets != getattr(self._loss, "ignore_index", -100)
        class_weights = getattr(self._loss, "weight", None)
        weights = counted if class_weights is None else class_weights[targets * counted] * counted
        exact = torch.float32 if targets.is_mps else torch.float64
        return self._summed(output, targets) / per_row, weights.sum(dtype=exact) / per_row

    def of_share(
        self, output: Any, targets: Tensor, share: Share, total: Total, workers: int
    ) -> tuple[Tensor, Tensor | float]:
        """Exact for any loss: one that we cannot take apart gets the outputs and targets of all `workers`."""

        def has_rows(value: object) -> bool:
            return isinstance(value, Tensor) and share.axis_in(value.shape) is not None

        def whole(part: Tensor) -> Tensor:
            return _gather(part, share, total, workers) if has_rows(part) else part

        if self._summed is not None or not any(map(has_rows, tree_leaves(output))):
            return self.of_rows(output, targets)
        loss = self._loss(tree_map_only(Tensor, whole, output), whole(targets))
        return loss * (share.batch_size / workers), len(targets)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, share: Share, total: Total, workers: int) -> Tensor:
        axis = share.axis_in(part.shape) or 0
        shape, per_sample = list(part.shape), part.shape[axis] // share.rows
        shape[axis] = per_sample * share.batch_size
        ctx.rows, ctx.workers = (axis, per_sample * share.start, part.shape[axis]), workers
        whole = part.new_zeros(shape, dtype=torch.float64)
        whole.narrow(*ctx.rows).copy_(part)
        return torch.from_numpy(total(whole.flatten().numpy(force=True))).view(shape).to(part)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # Every worker computes the same loss and counts a part of it, but only this one reaches these rows.
        return upstream.narrow(*ctx.rows) * ctx.workers, None, None, None


_gather = applier(_Gather)
