"""What is to be trained, and how. Every worker gets the same."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Literal, get_args

import torch
from torch import nn

from fulltilt.errors import InputError
from fulltilt.training.losses import Loss
from fulltilt.training.plan import Plan
from fulltilt.training.sources import Source

OptimizerFactory = Callable[[list[nn.Parameter]], torch.optim.Optimizer]
Schedule = Callable[[int, int], float]  # (step, steps) to a factor on the learning rate
StrategyName = Literal["sync", "local-sgd", "hogwild", "parameter-server"]


@dataclass(frozen=True)
class Job:
    model: nn.Module
    train: Source
    val: Source | None
    plan: Plan
    loss: Loss
    optimizer: OptimizerFactory
    schedule: Schedule | None = None
    strategy: str = "sync"
    precision: str = "float32"
    checkpoint_every: int | None = None  # in steps. None goes by the clock.

    def __post_init__(self) -> None:
        if self.strategy not in get_args(StrategyName):
            raise InputError(f"There is no strategy {self.strategy!r}. Choose {', '.join(get_args(StrategyName))}.")
        if self.precision == "float16" and self.strategy != "sync":
            raise InputError("The precision float16 needs the strategy sync. Use that, or bfloat16.")
        every = self.checkpoint_every
        if every is not None and not (isinstance(every, Integral) and every >= 1):
            raise InputError(f"checkpoint_every must be a whole number of at least 1, not {every!r}.")
