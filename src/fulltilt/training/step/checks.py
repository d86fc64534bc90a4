"""Refuses an output and targets that a loss would silently misread, for the losses whose needs are known."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fulltilt.errors import InputError
from fulltilt.training.step.losses import CLASS_LOSSES, ELEMENTWISE_LOSSES, Loss, ignored_label, is_one_of

_OTHER_LOSSES = "pass loss=F.mse_loss to predict numbers, or F.binary_cross_entropy_with_logits for yes-or-no targets"


def check_output(loss: Loss, all_targets: Sequence[Tensor], output: Any, targets: Any) -> None:
    """It reads only the output's shape. `all_targets` are those of the data sets that have them at hand."""
    if not is_one_of(loss, CLASS_LOSSES + ELEMENTWISE_LOSSES):
        return
    if not isinstance(output, Tensor) or not isinstance(targets, Tensor):
        raise InputError(
            f"This loss needs two tensors, but the model's output is a {type(output).__name__} and the targets a "
            f"{type(targets).__name__}. Pass a `loss` that picks them out, such as "
            "`lambda output, y: F.cross_entropy(output.logits, y)`, or loss=None if the model computes its own."
        )
    shapes = f"The model's output has shape {tuple(output.shape)} and the targets {tuple(targets.shape)}"
    if is_one_of(loss, ELEMENTWISE_LOSSES):
        # These broadcast unequal shapes, and would train towards the mean target with no more than a warning.
        if output.shape != targets.shape:
            raise InputError(f"{shapes}, but this loss compares them value by value. Reshape one to match the other.")
        return
    if output.ndim >= 2 and output.shape[1] == 1:
        raise InputError(
            f"{shapes}, but cross-entropy over a single output is always 0, so nothing would be learned. "
            f"Give the last layer one output for each class, or {_OTHER_LOSSES}."
        )
    needed = output.shape if targets.is_floating_point() else output.shape[:1] + output.shape[2:]
    if output.ndim < 2 or targets.shape != needed:
        raise InputError(
            f"{shapes} ({targets.dtype}), but this loss needs (batch, classes) scores and an integer class for each "
            "sample. Change the last layer or the targets, or pass another `loss`."
        )
    for known in (*all_targets, targets):
        if not known.is_floating_point():
            _check_classes(known.long(), output.shape[1], ignored_label(loss))
        elif known.dim() > 1:
            _check_probabilities(known)


def _check_probabilities(targets: Tensor) -> None:
    """A row of zeros is allowed, as it is how a sample is left out. NaN is left for training to name its step."""
    sums = targets.sum(1, dtype=torch.float32)
    wrong = sums[((sums - 1).abs() > 0.02) & (sums != 0)]
    if len(wrong) or (targets < 0).any() or not sums.any():
        found = f"one sample's add up to {float(wrong[0]):.3g}" if len(wrong) else "these are negative or all 0"
        raise InputError(
            f"Cross-entropy reads floating-point targets as each class's probability, but {found}. "
            f"Give an integer class for each sample, or {_OTHER_LOSSES}."
        )


def _check_classes(labels: Tensor, classes: int, ignored: int) -> None:
    outside = labels[((labels < 0) | (labels >= classes)) & (labels != ignored)]
    if len(outside):
        raise InputError(
            f"The model scores {classes} classes (0 to {classes - 1}), but the targets include {int(outside.max())}. "
            "Number the classes from 0, and give the last layer one output for each."
        )
