"""A batch's loss in parts that add up, however the batch is divided."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fulltilt.engine.functions import applier
from fulltilt.engine.internals import tree_flatten, tree_unflatten
from fulltilt.engine.sharding.shard import Peers, Shard
from fulltilt.training.batches.batch import Batch, leaves_of, map_leaves
from fulltilt.training.step.calling import logits_of, own_loss

Loss = Callable[[Any, Any], Tensor]

IGNORED_LABEL = -100
CLASS_LOSSES = (F.cross_entropy, F.nll_loss, nn.CrossEntropyLoss, nn.NLLLoss)
ELEMENTWISE_LOSSES = (
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss),
    *(nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss),
)


def is_one_of(loss: Loss, known: tuple[object, ...]) -> bool:
    return function_of(loss) in known or type(loss) in known


def function_of(loss: Loss) -> Loss:
    return loss.func if isinstance(loss, partial) else loss


def setting_of(loss: Loss, name: str, default: Any = None) -> Any:
    return loss.keywords.get(name, default) if isinstance(loss, partial) else getattr(loss, name, default)


def moved_to(loss: Loss, device: torch.device) -> Loss:
    """With its class weights and other tensors. A module moves in place, as the model does."""
    if isinstance(loss, nn.Module):
        return loss.to(device)
    if not isinstance(loss, partial):
        return loss

    def moved(value: Any) -> Any:
        return value.to(device) if isinstance(value, nn.Module) or type(value) is Tensor else value

    keywords = {name: moved(value) for name, value in loss.keywords.items()}
    return partial(moved(loss.func), *map(moved, loss.args), **keywords)


def ignored_label(loss: Loss) -> int:
    return int(setting_of(loss, "ignore_index", IGNORED_LABEL))


class LossParts:
    """Gives a (sum, weight) pair for some rows. Over all rows, the sums divided by the weights are the loss."""

    def __init__(self, loss: Loss, output: Any, example: Batch, has_fixed_shapes: bool) -> None:
        self._loss, targets = loss, example.targets
        self._summed: Loss | None = None
        reduction = setting_of(loss, "reduction", "mean")
        self.is_sum = reduction == "sum"
        is_weighted = is_one_of(loss, ELEMENTWISE_LOSSES) and setting_of(loss, "weight") is not None
        if is_one_of(loss, CLASS_LOSSES + ELEMENTWISE_LOSSES) and reduction == "mean" and not is_weighted:
            if isinstance(loss, nn.Module):
                self._summed = copy.copy(loss)
                self._summed.reduction = "sum"  # type: ignore[assignment]
            else:
                self._summed = partial(loss, reduction="sum")  # type: ignore[call-arg]
        self.needs_whole_batch = self._summed is None and loss is not own_loss
        # So many targets count as one, which keeps the weight near the number of rows. All workers must agree on it.
        self._unit = max(1, targets.numel() // example.size) if has_fixed_shapes and isinstance(targets, Tensor) else 1
        self._first_counted: int | None = None  # the first label of each row that an own loss is a mean over
        if loss is own_loss and isinstance(example.inputs, Mapping) and _are_token_labels(targets):
            self._first_counted = int(_predicts_next_token(output, targets))
        self._axes: list[int | None] = []  # of the samples, in each leaf of the output and the targets

    @property
    def counts_labels(self) -> bool:
        return self._first_counted is not None

    def find_own_weighting(self, labels: Tensor, loss_of: Callable[[list[int]], float]) -> None:
        """Whether a model's own loss is a mean over samples, or over which labels. Two unlike rows show it."""
        counts = _counted(labels, 0).reshape(len(labels), -1).sum(1).tolist()
        usable = sorted((row for row, count in enumerate(counts) if count > 1), key=counts.__getitem__)
        if not usable or counts[usable[0]] == counts[usable[-1]]:
            return
        pair = [usable[0], usable[-1]]
        alone, together = [loss_of([row]) for row in pair], loss_of(pair)

        def error(first: int | None) -> float:
            weights = None if first is None else [int(_counted(labels[[row]], first).sum()) for row in pair]
            return abs(float(np.average(alone, weights=weights)) - together)

        best, second, _ = sorted((0, 1, None), key=error)
        if error(best) < 0.1 * error(second):
            self._first_counted = best

    def find_sample_axes(self, once: tuple[Any, Any], twice: tuple[Any, Any]) -> None:
        """From the output and targets of a batch and of its double. Sizes alone mistake classes or time for samples."""
        self._axes = list(map(_doubled_axis, _leaves(once), _leaves(twice)))
        # A list with an item for each sample, as a detector's targets are, cannot be put together from tensors.
        self.needs_whole_batch = len(_leaves(once)) == len(_leaves(twice))

    def of_rows(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor | float]:
        """Exact for PyTorch's usual losses, and for any other that is a plain mean over the samples or the labels."""
        targets, unit = batch.targets, self._unit
        if self._first_counted is not None:
            weight = _total(_counted(targets, self._first_counted)) / unit
            return torch.where(weight > 0, own_loss(output) * weight, 0), weight  # the mean of none is NaN
        if self._summed is None:
            return self._loss(output, targets) * batch.size, batch.size
        if not is_one_of(self._loss, CLASS_LOSSES):
            return self._summed(output, targets) / unit, targets.numel() / unit
        if targets.is_floating_point():  # a probability for each class
            return self._summed(output, targets) * (targets.shape[1] / unit), targets.numel() / unit
        counted = targets != ignored_label(self._loss)
        class_weights = setting_of(self._loss, "weight")
        weights = counted if class_weights is None else class_weights[targets * counted] * counted
        return self._summed(output, targets) / unit, _total(weights) / unit

    def of_shard(
        self, output: Any, batch: Batch, shard: Shard, peers: Peers, workers: int
    ) -> tuple[Tensor, Tensor | float]:
        """Exact for any loss: one that we cannot take apart gets the outputs and targets of all `workers`."""
        if not self.needs_whole_batch or batch.is_collated_apart:
            return self.of_rows(output, batch)
        nests, structure = tree_flatten((output, batch.targets))
        parts = leaves_of(nests)
        axes = self._axes if len(self._axes) == len(parts) else [shard.axis_in(_shape_of(part)) for part in parts]
        if all(axis is None for axis in axes[: len(_leaves(output))]):
            return self.of_rows(output, batch)

        def whole(part: Any, axis: int | None) -> Any:
            if axis is not None and _shape_of(part):
                return _gather(part, axis, shard, peers, workers)
            if isinstance(part, Tensor) and not part.dim() and part.is_floating_point():  # a mean over the samples
                return _gather(part.expand(shard.rows), 0, shard, peers, workers).mean()
            return part

        wholes = map(whole, parts, axes)
        loss = self._loss(*tree_unflatten(map_leaves(lambda _: next(wholes), nests), structure))
        return loss * (shard.batch_size / workers), batch.size


def _are_token_labels(targets: Any) -> bool:
    return isinstance(targets, Tensor) and targets.dtype == torch.int64 and targets.dim() > 0


def _counted(labels: Tensor, first: int) -> Tensor:
    return (labels[:, first:] if first else labels) != IGNORED_LABEL


def _leaves(value: Any) -> list[Any]:
    return leaves_of(tree_flatten(value)[0])


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def _total(weights: Tensor) -> Tensor:
    return weights.sum(dtype=widest_float(weights.device))


def _predicts_next_token(output: Any, labels: Tensor) -> bool:
    """As a language model does, which shifts the labels itself, and so never scores the first."""
    logits = logits_of(output)
    if not isinstance(logits, Tensor) or labels.ndim != 2 or logits.shape[:-1] != labels.shape:
        return False
    if not (((labels >= 0) & (labels < logits.shape[-1])) | (labels == IGNORED_LABEL)).all():
        return False
    shifted = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())
    return bool(torch.isclose(shifted, own_loss(output).float(), rtol=1e-5, atol=0))


def _shape_of(leaf: object) -> tuple[int, ...]:
    return tuple(leaf.shape) if isinstance(leaf, Tensor) else ()


def _doubled_axis(once: object, twice: object) -> int | None:
    sizes = zip(_shape_of(once), _shape_of(twice), strict=False)
    return next((axis for axis, (size, larger) in enumerate(sizes) if larger == 2 * size > 0), None)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, axis: int, shard: Shard, peers: Peers, workers: int) -> Tensor:
        shape, per_sample = list(part.shape), part.shape[axis] // shard.rows
        shape[axis] = per_sample * shard.batch_size
        ctx.rows, ctx.workers = (axis, per_sample * shard.start, part.shape[axis]), workers
        whole = part.new_zeros(shape, dtype=torch.float64)
        whole.narrow(*ctx.rows).copy_(part)
        return peers.all_reduce_tensor(whole).to(part)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # Every worker computes the same loss and counts a part of it, but only this one reaches these rows.
        return upstream.narrow(*ctx.rows) * ctx.workers, None, None, None, None


_gather = applier(_Gather)
