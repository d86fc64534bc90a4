"""`fulltilt.fit`."""

import os
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from fulltilt.errors import InputError
from fulltilt.training.checks import Loss
from fulltilt.training.history import History
from fulltilt.training.plan import Plan
from fulltilt.training.recording import run_and_record
from fulltilt.training.run_folder import RunFolder
from fulltilt.training.runtime import choose_device, thread_count
from fulltilt.training.sources import Data, as_source
from fulltilt.training.trainer import OptimizerFactory, Trainer


def fit(
    model: nn.Module,
    train: Data,
    val: Data | None = None,
    *,
    loss: Loss = F.cross_entropy,
    optimizer: OptimizerFactory = torch.optim.Adam,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int = 64,
    seed: int = 0,
    device: str | torch.device = "auto",
    out: str | os.PathLike[str] | None = None,
) -> History:
    """Train `model` in place and return its history.

    On the CPU, the same starting weights, seed and thread count give the same bits.

    Args:
        model: Any module that takes one tensor. It is moved to `device`.
        train: A Dataset of (input, target) samples, or an (inputs, targets) pair of tensors or NumPy arrays.
        val: Scored after each epoch. It never affects the weights.
        loss: Takes the model's output and the targets, and returns the batch's mean loss.
        optimizer: Takes the parameters and returns an optimizer, as `lambda p: torch.optim.SGD(p, 0.1)` does.
        epochs: Passes over `train`. One, if neither this nor `steps` is given.
        steps: Optimizer updates, in place of `epochs`.
        batch_size: Samples per step. A batch larger than the data takes all of it.
        seed: Fixes the sample order, dropout and the Dataset's own random draws.
        device: "cpu", "cuda:0" and so on. "auto" takes an accelerator if PyTorch has one.
        out: A new or empty folder for the weights, metrics, learning curves and TensorBoard log.

    Raises:
        fulltilt.errors.InputError: Before training, if the data, the model and the settings do not fit together.
        fulltilt.errors.DivergedError: If the loss stops being finite. The model and `out` keep the last good weights.
    """
    if not callable(optimizer):
        raise InputError("`optimizer` must make the optimizer, such as `lambda params: torch.optim.SGD(params, 0.1)`.")
    train_source = as_source(train, "train", seed)
    val_source = None if val is None else as_source(val, "val", seed)
    plan = Plan.create(len(train_source), epochs=epochs, steps=steps, batch_size=batch_size, seed=seed)
    with thread_count():
        trainer = Trainer(
            model, train_source, val_source, plan=plan, loss=loss, optimizer=optimizer, device=choose_device(device)
        )
        return run_and_record(trainer, None if out is None else RunFolder.create(Path(out)))
