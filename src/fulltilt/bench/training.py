"""A training step of fulltilt's beside one of tuned PyTorch's, both checked against plain PyTorch on the CPU."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fulltilt.bench.timing import Task, WrongResultError
from fulltilt.bench.workloads import CHECKED_STEPS, CLASSES, EPSILON, MOMENTUM, RATE, Evidence, Workload
from fulltilt.engine.step import TrainStep

OURS, TUNED = "fulltilt", "tuned PyTorch"

# Rounding flips a few ReLUs and pools, and GPUs convolve in TF32.
_GRADIENT_TOLERANCE, _PROGRESS_TOLERANCE = 0.05, 0.05


def build(workload: Workload) -> nn.Module:
    convolution, norm, pool, mean = (
        getattr(nn, f"{name}{workload.dimensions}d") for name in ("Conv", "BatchNorm", "MaxPool", "AdaptiveAvgPool")
    )
    model, sources = nn.Sequential(), workload.batch_shape[1]
    for stage in workload.stages:
        model.append(convolution(sources, stage.channels, stage.taps, stage.stride, stage.taps // 2, bias=False))
        model.extend([norm(stage.channels, EPSILON, MOMENTUM), nn.ReLU(inplace=True)])
        if stage.pool > 1:
            model.append(pool(stage.pool))
        sources = stage.channels
    model.extend([mean(1), nn.Flatten(), nn.Linear(sources, CLASSES)])
    for parameter, values in zip(model.parameters(), workload.weights(), strict=True):
        parameter.data = torch.from_numpy(values)
    return model


def training_task(workload: Workload, trainer: str, device: torch.device) -> Task:
    model, step = _trainer(workload, trainer, device)
    check(workload, _evidence(model, step))
    return Task(step, workload.batch_shape[0], "samples/s")


def check(workload: Workload, found: Evidence) -> None:
    expected = reference(workload)
    error = np.abs(found.first_gradient - expected.first_gradient).sum() / np.abs(expected.first_gradient).sum()
    if not error < _GRADIENT_TOLERANCE:
        raise WrongResultError(f"The gradient is off by {error:.1%}.")
    check_losses(found.losses, expected.losses)


def check_losses(found: list[float], expected: list[float]) -> None:
    """Against how far the loss has moved, so that a step which learns nothing cannot pass."""
    if not np.abs(np.subtract(found, expected)).max() < _PROGRESS_TOLERANCE * np.ptp(expected):
        raise WrongResultError(f"The loss went to {found[-1]:.4f} instead of {expected[-1]:.4f}.")


@cache
def reference(workload: Workload) -> Evidence:
    return _evidence(*_trainer(workload, "plain", torch.device("cpu")))


def _evidence(model: nn.Module, step: Callable[[], Tensor]) -> Evidence:
    losses = [float(step())]
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in model.parameters()]
    gradient = torch.cat([each.flatten() for each in gradients]).cpu().numpy()
    return Evidence(gradient, losses + [float(step()) for _ in range(CHECKED_STEPS - 1)])


def _trainer(workload: Workload, trainer: str, device: torch.device) -> tuple[nn.Module, Callable[[], Tensor]]:
    model = build(workload).to(device)
    x, y = (torch.from_numpy(part).to(device) for part in workload.batch())
    if trainer == OURS:
        return model, partial(TrainStep(model, F.cross_entropy, torch.optim.Adam(model.parameters(), RATE)), x, y)
    if trainer == TUNED and workload.dimensions == 2:
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        x = x.contiguous(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), RATE, fused=trainer == TUNED)

    def step() -> Tensor:
        was_tuning, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
        try:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
        finally:
            torch.backends.cudnn.benchmark = was_tuning
        return loss.detach()

    return model, step
