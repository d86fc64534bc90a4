"""A batch's loss in parts that add up, however the batch is divided."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fulltilt.engine.sharding.terms import label_weights
from fulltilt.errors import InputError
from fulltilt.training.batches.batch import Batch
from fulltilt.training.step.calling import logits_of, own_loss
from fulltilt.training.step.rehearsal import Rehearsal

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


def modules_in(loss: Loss) -> nn.ModuleList:
    """The module that the loss is, or is a method or a partial of."""
    found = getattr(function := function_of(loss), "__self__", function)
    return nn.ModuleList([found] if isinstance(found, nn.Module) else [])


class KnownLoss:
    """One of PyTorch's usual means, or a model's own loss. Over all rows, the sums divided by the weights are it."""

    def __init__(self, loss: Loss, rehearsal: Rehearsal, has_fixed_shapes: bool) -> None:
        self._loss, self._rehearsal, example = loss, rehearsal, rehearsal.example
        self._summed: Any = partial(loss, reduction="sum")  # type: ignore[call-arg]
        if isinstance(loss, nn.Module):
            self._summed = copy.copy(loss)
            self._summed.reduction = "sum"
        # So many targets count as one, which keeps the weight near the number of rows. All workers must agree on it.
        is_tensor = isinstance(targets := example.targets, Tensor)
        self._unit = max(1, targets.numel() // example.size) if has_fixed_shapes and is_tensor else 1
        has_labels = is_tensor and targets.dtype == torch.int64 and targets.dim() > 0
        # The first label of each row that an own loss is a mean over. None for a mean over the rows.
        self._first_counted = 0 if has_labels and isinstance(example.inputs, Mapping) else None
        self._is_settled = self._first_counted is None or targets.dim() == 1

    @classmethod
    def of(cls, loss: Loss, rehearsal: Rehearsal, has_fixed_shapes: bool) -> "KnownLoss | None":
        is_weighted = is_one_of(loss, ELEMENTWISE_LOSSES) and setting_of(loss, "weight") is not None
        is_usual = is_one_of(loss, CLASS_LOSSES + ELEMENTWISE_LOSSES) and not is_weighted
        is_known = loss is own_loss or (is_usual and setting_of(loss, "reduction", "mean") == "mean")
        return cls(loss, rehearsal, has_fixed_shapes) if is_known else None

    def of_rows(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor | float]:
        """Their sum and their weight."""
        targets, unit = batch.targets, self._unit
        if self._loss is own_loss:
            return self._own(output, batch)
        if not is_one_of(self._loss, CLASS_LOSSES):
            return self._summed(output, targets) / unit, targets.numel() / unit
        if targets.is_floating_point():  # a probability for each class
            return self._summed(output, targets) * (targets.shape[1] / unit), targets.numel() / unit
        weights = label_weights(targets, ignored_label(self._loss), setting_of(self._loss, "weight"))
        return self._summed(output, targets) / unit, weights.sum(dtype=widest_float(weights.device)) / unit

    def _own(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor | float]:
        loss, labels = own_loss(output), batch.targets
        if not self._is_settled and loss.isfinite():
            shown = (first for first in (0, 1) if _is_mean_over_labels(output, labels, first))
            self._is_settled, self._first_counted = True, next(shown, None)
            if self._first_counted is None:
                self._first_counted = self._rehearsed_weighting()
        if self._first_counted is None:
            return loss * batch.size, batch.size
        weight = _counted(labels, self._first_counted).sum(dtype=widest_float(labels.device)) / self._unit
        return torch.where(weight > 0, loss * weight, 0), weight  # the mean of none is NaN

    def _rehearsed_weighting(self) -> int | None:
        """Whether the loss is a mean over samples, or over which labels. Two unlike rows show it."""
        labels = self._rehearsal.examples(range(self._rehearsal.rows))[0].targets
        counts = _counted(labels, 0).flatten(1).sum(1).tolist()
        usable = sorted((row for row, count in enumerate(counts) if count > 1), key=counts.__getitem__)
        with suppress(InputError, IndexError):  # the model gives no loss in eval(), or the batch has no rows
            pair = [usable[0], usable[-1]]
            passes = self._rehearsal.passes(pair[:1], pair[1:], pair, training=False)
            *alone, together = (float(own_loss(output)) for output, _ in passes)

            def error(first: int | None) -> float:
                a, b = (1 if first is None else int(_counted(labels[[row]], first).sum()) for row in pair)
                return abs((a * alone[0] + b * alone[1]) / (a + b) - together)

            best, second, _ = sorted((0, 1, None), key=error)
            return best if error(best) < 0.1 * error(second) else 0
        return 0


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def _counted(labels: Tensor, first: int) -> Tensor:
    return (labels[:, first:] if first else labels) != IGNORED_LABEL


@torch.no_grad()
def _is_mean_over_labels(output: Any, labels: Tensor, first: int) -> bool:
    """A language model shifts the labels itself, and so never scores the first."""
    logits = logits_of(output)
    if not isinstance(logits, Tensor) or labels.ndim != 2 or logits.shape[:-1] != labels.shape:
        return False
    if not (((labels >= 0) & (labels < logits.shape[-1])) | (labels == IGNORED_LABEL)).all():
        return False
    scored = logits[:, : labels.shape[1] - first].flatten(0, 1).float()
    mean = F.cross_entropy(scored, labels[:, first:].flatten())
    return bool(torch.isclose(mean, own_loss(output).float(), rtol=1e-5, atol=0))
