"""Steps the user's scheduler when it expects to be, and remembers every step's learning rate.

No checkpoint holds a scheduler. A resumed run makes it anew and steps it through the history, which also shows whether
a longer run would have begun with the same rates.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from torch import Tensor
from torch.optim import Optimizer, lr_scheduler

from fulltilt.engine import internals
from fulltilt.engine.optimizers import members_of
from fulltilt.errors import InputError, describe
from fulltilt.training.batches.plan import Plan
from fulltilt.training.runs.history import Epoch, History

SchedulerFactory = Callable[..., Any]
Interval = Literal["step", "epoch"]

# Their settings are all numbers.
_PLAIN = (
    *(lr_scheduler.StepLR, lr_scheduler.MultiStepLR, lr_scheduler.ExponentialLR, lr_scheduler.PolynomialLR),
    *(lr_scheduler.CosineAnnealingLR, lr_scheduler.CosineAnnealingWarmRestarts, lr_scheduler.ReduceLROnPlateau),
)
_UNITS = (
    "Write `scheduler=lambda optimizer, epochs: ...` to step it after each epoch, or "
    "`scheduler=lambda optimizer, steps: ...` to step it after each batch."
)
_EXAMPLE = "`scheduler=lambda optimizer, steps: OneCycleLR(optimizer, 0.01, total_steps=steps)`"


@dataclass(frozen=True)
class NamedSchedule:
    """A scheduler factory of our own, for a factor on the learning rate. Runs store the function's name."""

    factor: Callable[[int, int], float]  # of the step, from 1, and the number of steps

    def __call__(self, optimizer: Optimizer, steps: int) -> lr_scheduler.LambdaLR:
        return lr_scheduler.LambdaLR(optimizer, lambda done: self.factor(done + 1, steps))


class Schedule:
    """`rising_metric` is what a plateau scheduler follows in the mode "max"."""

    def __init__(
        self,
        factory: SchedulerFactory | None,
        optimizer: Optimizer,
        plan: Plan,
        rising_metric: str | None,
    ) -> None:
        self.rates: list[float] = []  # of the first parameter group, NaN if it has none
        self.name, self.interval = "constant", None
        self.is_users_own = not isinstance(factory, NamedSchedule | None)
        self.settings: dict[str, Any] = {}
        self._optimizer, self._rising_metric, self._epochs_done = optimizer, rising_metric, 0
        made = [] if factory is None else [_make(factory, each, plan) for each in members_of(optimizer)]
        self._schedulers: list[tuple[Any, Interval]] = made  # one for each optimizer
        if made:
            first, self.interval = made[0]
            self.name = (factory.factor if isinstance(factory, NamedSchedule) else type(first)).__name__
            self.settings = {name: value for name, value in vars(first).items() if not name.startswith("_")}
        if rising_metric is None and any(_is_plateau(each) and each.mode == "max" for each, _ in made):
            raise InputError(
                'A plateau scheduler in the mode "max" follows a validation metric. Pass `val`, or use "min".'
            )

    @property
    def rate(self) -> float:
        rate = self._optimizer.param_groups[0].get("lr")
        return math.nan if rate is None else float(rate)

    def advance_to(self, step: int) -> None:
        """Give the optimizer the settings for this step's update. Steps that another worker took are passed over."""
        while len(self.rates) < step:
            for scheduler, interval in self._schedulers:
                if self.rates and interval == "step":
                    scheduler.step()
            self.rates.append(self.rate)

    def end_epoch(self, epoch: Epoch) -> None:
        self._epochs_done = epoch.epoch
        for scheduler, interval in self._schedulers:
            if interval == "epoch":
                scheduler.step(self._followed_in(epoch, scheduler.mode)) if _is_plateau(scheduler) else scheduler.step()

    def replay(self, history: History) -> None:
        for epoch in history.epochs[self._epochs_done :]:
            self.advance_to(epoch.step)
            self.end_epoch(epoch)
        self.advance_to(len(history.losses))

    @property
    def follows_from_settings(self) -> bool:
        """It holds no function or other scheduler, in which the run's length could hide."""
        return all(type(scheduler) in _PLAIN for scheduler, _ in self._schedulers)

    def would_have_given(self, history: History, rates: Tensor | None) -> bool:
        """`rates` are those of the history's steps, and then the one that the optimizer was left with."""
        self.replay(history)
        return rates is not None and np.allclose(
            [*self.rates, self.rate], rates.numpy(), rtol=1e-9, atol=0, equal_nan=True
        )

    def _followed_in(self, epoch: Epoch, mode: str) -> float:
        if mode == "min":
            return epoch.metrics.get("val_loss", epoch.train_loss)
        if self._rising_metric not in epoch.metrics:
            raise InputError('A plateau scheduler in the mode "max" has no accuracy to follow here. Give `metrics`.')
        return epoch.metrics[self._rising_metric]


def _is_plateau(scheduler: Any) -> bool:
    return isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)


def _make(factory: SchedulerFactory, optimizer: Optimizer, plan: Plan) -> tuple[Any, Interval]:
    """The name of the factory's second parameter says the unit. Only a few schedulers know their own."""
    if not callable(factory):
        raise InputError(
            f"`scheduler` must make the scheduler, as in {_EXAMPLE}. This {type(factory).__name__} is one."
        )
    second = [*inspect.signature(factory).parameters.values(), None, None][1]
    unit = second.name if second and second.name in ("steps", "epochs") else None
    if second and not unit and second.default is second.empty and second.kind is second.POSITIONAL_OR_KEYWORD:
        raise InputError(f"`scheduler` takes `{second.name}`, which does not say what it counts. {_UNITS}")
    length = plan.expected_epochs if unit == "epochs" else plan.steps
    try:
        scheduler = factory(optimizer, **{unit: length} if unit else {})
    except (TypeError, ValueError) as error:
        if unit is None or length is not None:
            raise
        raise InputError(
            f"`scheduler` needs the run's length, which a stream does not tell ({describe(error)}). "
            f"Give `fit` the number of {unit}."
        ) from error
    if not hasattr(scheduler, "step") or getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise InputError(f"`scheduler` must return one scheduler for the optimizer that it is given, as in {_EXAMPLE}.")
    internals.note_step(optimizer)
    return scheduler, _interval_of(scheduler, unit, plan)


def _interval_of(scheduler: Any, unit: str | None, plan: Plan) -> Interval:
    name = type(scheduler).__name__
    if _is_plateau(scheduler):
        return "epoch"
    parameters = inspect.signature(scheduler.step).parameters.values()
    if any(each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters):
        raise InputError(
            f"{name} is not stepped as PyTorch's schedulers are. Use one of those, or step it from a fulltilt.Callback."
        )
    if isinstance(scheduler, lr_scheduler.OneCycleLR):
        if scheduler.total_steps == plan.steps:
            return "step"
        if unit == "epochs" and scheduler.total_steps != plan.expected_epochs:
            raise InputError(f"OneCycleLR has {scheduler.total_steps:,} steps, and the run has not. Write {_EXAMPLE}.")
    if unit is None:
        raise InputError(f"`scheduler` does not say whether this {name} counts steps or epochs. {_UNITS}")
    return "step" if unit == "steps" else "epoch"
