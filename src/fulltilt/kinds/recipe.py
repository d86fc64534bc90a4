"""How to train, where the user has not said: chosen from the kind and the size of the data alone."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import nn
from torch.optim import AdamW, Optimizer

RECIPE_VERSION = 2  # raise it with any change that a stopped run must not see, and keep the earlier recipe for those

_WARM_UP_SHARE = 0.1
_STEPS_FOR_A_NEW_HEAD = 60


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """AdamW, warming up to `peak_rate` and then decaying."""

    peak_rate: float
    epochs: int
    most_epochs: int  # given the time for them
    batch_size: int
    weight_decay: float = 0.05
    betas: tuple[float, float] = (0.9, 0.999)
    label_smoothing: float = 0
    last_layer_speedup: float = 1  # a new layer on trained ones has further to go
    augments: bool = True
    note: str = ""

    def gentler(self) -> Self:
        """For weights that have been trained already."""
        return replace(self, peak_rate=self.peak_rate / 3)

    def with_a_new_head(self, samples: int) -> Self:
        """For fine-tuning that must train the head too."""
        epochs = max(self.epochs, math.ceil(_STEPS_FOR_A_NEW_HEAD * self.batch_size / max(samples, self.batch_size)))
        return replace(self, epochs=epochs, most_epochs=epochs, last_layer_speedup=max(1, 0.03 / self.peak_rate))

    def optimizer(self, parameters: list[nn.Parameter], rate: float) -> Optimizer:
        groups: list[dict[str, Any]] = [{"params": parameters}]
        if self.last_layer_speedup != 1:
            groups = [{"params": parameters[:-2]}, {"params": parameters[-2:], "lr": rate * self.last_layer_speedup}]
        return AdamW(groups, rate, self.betas, weight_decay=self.weight_decay)


@dataclass(frozen=True)
class FixedWork:
    """Training lasts until it has seen this many pixels, time steps or rows, within the bounds on the epochs."""

    peak_rate: float
    positions: float
    fewest_epochs: int
    most_epochs: int
    last_layer_speedup: float = 1

    def for_data(self, input_shape: tuple[int, ...], samples: int) -> Recipe:
        epochs = round(self.positions / (samples * math.prod(input_shape[1:])))
        return Recipe(
            peak_rate=self.peak_rate,
            epochs=min(self.most_epochs, max(self.fewest_epochs, epochs)),
            most_epochs=self.most_epochs,
            batch_size=batch_size_for(samples),
            last_layer_speedup=self.last_layer_speedup,
        )


def batch_size_for(samples: int) -> int:
    """Small sets take small batches, to get enough steps out of an epoch."""
    return 16 if samples < 500 else 32 if samples < 4000 else 64 if samples < 100_000 else 256


def warm_up_then_cosine(step: int, steps: int) -> float:
    warm_up = math.ceil(_WARM_UP_SHARE * steps)
    if step <= warm_up:
        return step / warm_up
    return (1 + math.cos(math.pi * (step - warm_up) / (steps - warm_up + 1))) / 2
