"""How to train, where the user has not said: chosen from the kind and the size of the data alone."""

import math
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import AdamW, Optimizer

from fulltilt.data.samples import Kind
from fulltilt.tasks.task import Task

_WARM_UP_SHARE = 0.1
_WEIGHT_DECAY = 0.05
_MAX_VALIDATION_SAMPLES = 2000  # these measure an accuracy of 98% to within 0.3 points


@dataclass(frozen=True)
class Recipe:
    """AdamW, warming up to `peak_rate` and then decaying."""

    network: str
    peak_rate: float
    # Training lasts until it has seen this many pixels, time steps or rows, within the bounds on the epochs.
    positions: float
    fewest_epochs: int
    most_epochs: int
    last_layer_speedup: float = 1  # a new layer on trained ones has further to go

    def optimizer(self, parameters: list[nn.Parameter], rate: float) -> Optimizer:
        groups: list[dict[str, Any]] = [{"params": parameters}]
        if self.last_layer_speedup != 1:
            groups = [{"params": parameters[:-2]}, {"params": parameters[-2:], "lr": rate * self.last_layer_speedup}]
        return AdamW(groups, rate, weight_decay=_WEIGHT_DECAY)

    def epochs(self, task: Task, samples: int) -> int:
        per_epoch = samples * math.prod(task.input_shape[1:])
        return min(self.most_epochs, max(self.fewest_epochs, round(self.positions / per_epoch)))


RECIPES: dict[Kind, Recipe] = {
    "image": Recipe("image-cnn", 3e-3, 1.4e8, 3, 60),
    "audio": Recipe("audio-cnn", 3e-3, 0.9e8, 5, 40),
    "signal": Recipe("signal-cnn", 2e-3, 8e6, 10, 300),
    "table": Recipe("table-mlp", 3e-3, 4e5, 5, 150),
}
FINE_TUNING = Recipe("resnet18", 1e-3, 1.2e8, 2, 12, last_layer_speedup=30)


def batch_size_for(samples: int) -> int:
    """Small sets take small batches, to get enough steps out of an epoch."""
    return 16 if samples < 500 else 32 if samples < 4000 else 64 if samples < 100_000 else 256


def validation_size(samples: int, *, has_test: bool) -> int:
    """How many training samples to hold out. Without a test split they give the only honest score, so take more."""
    fewest, share = (500, 10) if has_test else (50, 5)
    return min(samples // share, _MAX_VALIDATION_SAMPLES) if samples >= fewest else 0


def warm_up_then_cosine(step: int, steps: int) -> float:
    warm_up = math.ceil(_WARM_UP_SHARE * steps)
    if step <= warm_up:
        return step / warm_up
    return (1 + math.cos(math.pi * (step - warm_up) / (steps - warm_up + 1))) / 2
