"""Refusing a model that does not fit its data, before any weight changes."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fulltilt.errors import InputError, describe
from fulltilt.training.modes import dry_run

Loss = Callable[[Any, Tensor], Tensor]

_CLASS_LOSSES = (F.cross_entropy, F.nll_loss, nn.CrossEntropyLoss, nn.NLLLoss)
# These broadcast unequal shapes, and would train towards the mean target with no more than a warning.
_ELEMENTWISE_LOSSES = (
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss),
    *(nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss),
)


def trial_output(model: nn.Module, inputs: Tensor, name: str = "The model") -> Any:
    """The model's output for a batch, or an error that says what it was given."""
    try:
        with dry_run(model):
            return model(inputs)
    except Exception as error:
        raise InputError(
            f"{name} cannot take a batch of shape {tuple(inputs.shape)} and type {inputs.dtype} "
            f"({describe(error)}). Change its layers to fit these inputs."
        ) from error


def check_output(output: object, loss: Loss, targets: Tensor, known_targets: list[Tensor]) -> None:
    """Check a batch's output against its targets, for the losses whose needs are known."""
    if not isinstance(output, Tensor):
        return
    shapes = f"The model's output has shape {tuple(output.shape)} and the targets {tuple(targets.shape)}"
    if _is_one_of(loss, _ELEMENTWISE_LOSSES) and output.shape != targets.shape:
        raise InputError(f"{shapes}, but this loss compares them value by value. Reshape one to match the other.")
    if not _is_one_of(loss, _CLASS_LOSSES):
        return
    needed = output.shape if targets.is_floating_point() else output.shape[:1] + output.shape[2:]
    if output.ndim < 2 or targets.shape != needed:
        raise InputError(
            f"{shapes} ({targets.dtype}), but this loss needs (batch, classes) scores and an integer class for each "
            "sample. Change the last layer or the targets, or pass another `loss`."
        )
    if not targets.is_floating_point():
        for labels in [targets, *known_targets]:
            _check_classes(labels.long(), output.shape[1], getattr(loss, "ignore_index", -100))


def _check_classes(labels: Tensor, classes: int, ignored: int) -> None:
    outside = labels[((labels < 0) | (labels >= classes)) & (labels != ignored)]
    if len(outside):
        raise InputError(
            f"The model scores {classes} classes (0 to {classes - 1}), but the targets include {int(outside.max())}. "
            "Number the classes from 0, and give the last layer one output for each."
        )


def _is_one_of(loss: Loss, known: tuple[object, ...]) -> bool:
    return loss in known or type(loss) in known
