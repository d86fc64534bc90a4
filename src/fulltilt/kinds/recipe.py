"""How to train. A run stores its recipe, so that it can go on whatever a later release would have chosen."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import nn
from torch.optim import Adam, AdamW, Optimizer

from fulltilt.kinds.augmentation import Augmentation
from fulltilt.training.muon import Muon
from fulltilt.training.schedule import NamedSchedule

_WARM_UP_SHARE = 0.1
_STEPS_FOR_A_NEW_HEAD = 60
_RATE_FOR_A_FITTED_HEAD = 1e-6


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """docs/runs.md describes the stored keys."""

    rate: float  # at its peak
    batch_size: int
    epochs: int = 1
    most_epochs: int = 1  # given the time for them
    steps: int | None = None  # in place of the epochs
    optimizer: Literal["AdamW", "Adam"] = "AdamW"
    schedule: Literal["warm_up_then_cosine", "warm_up_then_linear", "constant"] = "warm_up_then_cosine"
    weight_decay: float = 0.05
    betas: tuple[float, float] = (0.9, 0.999)
    muon_speedup: float = 0  # Muon trains the filters at this multiple of the rate, if there is one
    muon_momentum: float = 0.6
    last_layer_speedup: float = 1  # a new layer on trained ones has further to go
    label_smoothing: float = 0
    augmentation: Augmentation | None = None
    precision: str | None = None
    trains_body: bool = True  # otherwise only the head, which has been fitted
    trains_norms: bool = True  # otherwise batch norm keeps its statistics

    @classmethod
    def for_a_fitted_head(cls, samples: int) -> Self:
        """Nothing is left to learn. One slight step makes a run like any other."""
        rate, batch_size = _RATE_FOR_A_FITTED_HEAD, min(samples, 16)
        return cls(rate=rate, batch_size=batch_size, steps=1, trains_body=False, trains_norms=False)

    def gentler(self) -> Self:
        """For weights that have been trained already."""
        return replace(self, rate=self.rate / 3)

    def plain(self) -> Self:
        """Adam at a constant rate, with nothing added."""
        bare: dict[str, Any] = {"muon_speedup": 0, "last_layer_speedup": 1, "label_smoothing": 0, "augmentation": None}
        return replace(self, optimizer="Adam", schedule="constant", weight_decay=0, betas=(0.9, 0.999), **bare)

    def with_a_new_head(self, samples: int) -> Self:
        """For fine-tuning that must train the head too."""
        epochs = max(self.epochs, math.ceil(_STEPS_FOR_A_NEW_HEAD * self.batch_size / max(samples, self.batch_size)))
        return replace(self, epochs=epochs, most_epochs=epochs, steps=None, last_layer_speedup=max(1, 0.03 / self.rate))

    def describe(self, samples: int) -> str:
        if self.steps == 1 and not self.trains_body:
            return "the last layer has been fitted directly, so there is nothing left to train"
        passes = (self.steps or 0) * min(self.batch_size, samples) / samples
        length = f"{self.steps:,} steps of {self.batch_size:,} samples"
        pace = f"at a learning rate of {'up to ' * (self.schedule != 'constant')}{self.rate:.2g}"
        parts = [f"{length} (the data {passes:.{int(passes < 9.5)}f} times over), {pace}"]
        parts += ["only the last layer trains"] * (not self.trains_body)
        parts += ["all layers are fine-tuned"] * (self.trains_body and not self.trains_norms)
        changes = self.augmentation and self.augmentation.describe()
        return "; ".join(parts + [f"samples are varied by {changes}"] * bool(changes))

    def scheduler(self) -> NamedSchedule | None:
        factors = {each.__name__: each for each in (warm_up_then_cosine, warm_up_then_linear)}
        return NamedSchedule(factors[self.schedule]) if self.schedule in factors else None

    def optimizers(self, parameters: list[nn.Parameter]) -> list[Optimizer]:
        filters = [each for each in parameters if self.muon_speedup and each.dim() > 2 and each.requires_grad]
        others = [each for each in parameters if not any(each is other for other in filters)]
        groups: list[dict[str, Any]] = [{"params": others}]
        if self.last_layer_speedup != 1:
            groups = [{"params": others[:-2]}, {"params": others[-2:], "lr": self.rate * self.last_layer_speedup}]
        adam = (AdamW if self.optimizer == "AdamW" else Adam)(
            groups, self.rate, self.betas, weight_decay=self.weight_decay
        )
        for each in others:
            if each.requires_grad and each.is_cpu:  # otherwise PyTorch takes the first step, and loads its compiler
                moments = {name: torch.zeros_like(each) for name in ("exp_avg", "exp_avg_sq")}
                adam.state[each] = {"step": torch.zeros(()), **moments}
        return [adam, Muon(filters, self.rate * self.muon_speedup, self.muon_momentum)] if filters else [adam]


@dataclass(frozen=True)
class FixedWork:
    """Training lasts until it has seen this many pixels, time steps or rows, within the bounds on the epochs."""

    positions: float
    fewest_epochs: int
    most_epochs: int

    def recipe(self, input_shape: tuple[int, ...], samples: int, **settings: Any) -> Recipe:
        epochs = round(self.positions / (samples * math.prod(input_shape[1:])))
        epochs = min(self.most_epochs, max(self.fewest_epochs, epochs))
        usual: dict[str, Any] = {
            "epochs": epochs,
            "most_epochs": self.most_epochs,
            "batch_size": batch_size_for(samples),
        }
        return Recipe(**usual | settings)


def batch_size_for(samples: int) -> int:
    """Small sets take small batches, to get enough steps out of an epoch."""
    return 16 if samples < 500 else 32 if samples < 4000 else 64 if samples < 100_000 else 256


def warm_up_then_cosine(step: int, steps: int) -> float:
    warm_up = math.ceil(_WARM_UP_SHARE * steps)
    if step <= warm_up:
        return step / warm_up
    return (1 + math.cos(math.pi * (step - warm_up) / (steps - warm_up + 1))) / 2


def warm_up_then_linear(step: int, steps: int) -> float:
    warm_up = math.ceil(_WARM_UP_SHARE * steps / 4)
    return min(step / warm_up, (steps + 1 - step) / (steps + 1 - warm_up))
