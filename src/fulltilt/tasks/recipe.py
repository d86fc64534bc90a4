"""How to train, where the user has not said: chosen from the kind and the size of the data alone."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import nn
from torch.optim import AdamW, Optimizer

from fulltilt.data.samples import Kind
from fulltilt.tasks.pretrained.fine_tuning import FineTuning
from fulltilt.tasks.table_ensemble import EMBEDDED_SIZE, TableEnsemble
from fulltilt.tasks.task import Task

RECIPE_VERSION = 2  # raise it with any change that a stopped run must not see, and keep the earlier recipe for those

DEFAULT_NETWORKS: dict[Kind, str] = {
    "image": "image-cnn",
    "audio": "audio-cnn",
    "signal": "signal-cnn",
    "table": "table-ensemble",
}

_WARM_UP_SHARE = 0.1
_MAX_VALIDATION_SAMPLES = 2000  # these measure an accuracy of 98% to within 0.3 points
_STEPS_FOR_A_NEW_HEAD, _STEPS_WITH_BALANCE = 60, 90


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

    @classmethod
    def of_fine_tuning(cls, plan: FineTuning, samples: int) -> Self:
        batch_size = _batch_size_for(samples)
        return cls(
            peak_rate=plan.rate,
            epochs=plan.epochs,
            most_epochs=plan.epochs,
            batch_size=batch_size,
            note=plan.describe(),
        )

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

    def for_data(self, task: Task, samples: int) -> Recipe:
        epochs = round(self.positions / (samples * math.prod(task.input_shape[1:])))
        return Recipe(
            peak_rate=self.peak_rate,
            epochs=min(self.most_epochs, max(self.fewest_epochs, epochs)),
            most_epochs=self.most_epochs,
            batch_size=_batch_size_for(samples),
            last_layer_speedup=self.last_layer_speedup,
        )


_BY_KIND: dict[Kind, FixedWork] = {
    "image": FixedWork(3e-3, 1.4e8, 3, 60),
    "audio": FixedWork(3e-3, 0.9e8, 5, 40),
    "signal": FixedWork(2e-3, 8e6, 10, 300),
    "table": FixedWork(3e-3, 4e5, 5, 150),
}
FIRST_FINE_TUNING = FixedWork(1e-3, 1.2e8, 2, 12, last_layer_speedup=30)


def recipe_for(model: nn.Module, task: Task, samples: int, *, balance: bool) -> Recipe:
    if isinstance(model, TableEnsemble):
        return _for_the_ensemble(task, samples, balance=balance)
    return _BY_KIND[task.kind].for_data(task, samples)


def _for_the_ensemble(task: Task, rows: int, *, balance: bool) -> Recipe:
    """Few rows or many columns need a brake, while other tables are fitted closely, as trees fit them."""
    (features,) = task.input_shape
    is_small, is_wide = rows < 800, features > EMBEDDED_SIZE
    batch_size = 32 if is_small and is_wide else 128 if rows < 8000 else 256
    most_epochs = 80 if not is_small else 30 if is_wide else 40
    epochs = min(most_epochs, max(1, round(min(6.5e5, 2e9 / features) / rows)))
    if balance:  # given longer, it learns the rare rows by heart, and their weights stop mattering
        most_epochs = epochs = min(epochs, max(round(epochs / 20), math.ceil(_STEPS_WITH_BALANCE * batch_size / rows)))
    return Recipe(
        peak_rate=1e-3 if is_wide else 1e-2,
        epochs=epochs,
        most_epochs=most_epochs,
        batch_size=batch_size,
        weight_decay=0.05 if is_wide or rows >= 8000 else 1.0 if is_small else 0.1,
        betas=(0.9, 0.95),
        label_smoothing=0.1 * (task.objective.name == "classification" and not balance),
        augments=is_small and not balance,
    )


def _batch_size_for(samples: int) -> int:
    """Small sets take small batches, to get enough steps out of an epoch."""
    return 16 if samples < 500 else 32 if samples < 4000 else 64 if samples < 100_000 else 256


def validation_size(samples: int, network: object, *, has_test: bool) -> int:
    """How many training samples to hold out. Without a test split they give the only honest score, so take more."""
    fewest, share = (500, 10) if has_test else (50, 5)
    if has_test and network == "table-ensemble":  # its accuracy falls with every row that a smaller table loses
        fewest = 10_000
    return min(samples // share, _MAX_VALIDATION_SAMPLES) if samples >= fewest else 0


def warm_up_then_cosine(step: int, steps: int) -> float:
    warm_up = math.ceil(_WARM_UP_SHARE * steps)
    if step <= warm_up:
        return step / warm_up
    return (1 + math.cos(math.pi * (step - warm_up) / (steps - warm_up + 1))) / 2
