"""The training loop."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, NoReturn, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from fulltilt.engine.step import SplitStep
from fulltilt.errors import DivergedError, InputError
from fulltilt.training.checks import Loss, check_output, trial_output
from fulltilt.training.history import Epoch, History, Stopwatch
from fulltilt.training.last_good import LastGoodWeights
from fulltilt.training.modes import dry_run, model_mode
from fulltilt.training.plan import Plan
from fulltilt.training.runtime import seeded
from fulltilt.training.sources import Batch, Source

OptimizerFactory = Callable[[list[nn.Parameter]], torch.optim.Optimizer]
Schedule = Callable[[int, int], float]  # (step, steps) to a factor on the learning rate


class Observer(Protocol):
    def after_step(self, history: History, epoch: Epoch | None) -> None:
        """Called after each update; `epoch` is given when the step ended one."""


class Trainer:
    """Trains `model` in place, once. Making one checks that the parts fit, and trains nothing."""

    def __init__(
        self,
        model: nn.Module,
        train: Source,
        val: Source | None,
        *,
        plan: Plan,
        loss: Loss,
        optimizer: OptimizerFactory,
        device: torch.device,
        schedule: Schedule | None = None,
    ) -> None:
        self.model = model.to(device)
        self.plan = plan
        self.device = device
        self.history = History()
        self.stopwatch = Stopwatch()
        self.schedule = schedule
        self._val = val
        self._loss = loss

        parameters = list(model.parameters())
        if not any(parameter.requires_grad for parameter in parameters):
            raise InputError("The model has no parameters to train. Give it a layer with weights that are not frozen.")
        self._dtype = next((p.dtype for p in parameters if p.is_floating_point()), torch.get_default_dtype())

        numbered = enumerate(plan.batches(), start=1)
        batches = (self._place(train.batch(indices, plan.epoch_of(step))) for step, indices in numbered)
        with seeded(plan.seed, device):
            first = next(batches)
            self._check(first, train, val)
        self.example_inputs = first[0]
        self._batches: Iterator[Batch] = chain([first], batches)

        # Only now, since the trial pass is what gives lazy layers their parameters.
        self.optimizer = optimizer(list(model.parameters()))
        self._base_rates = [group["lr"] for group in self.optimizer.param_groups] if schedule else []
        self.step = SplitStep(model, loss, self.optimizer)
        self._last_good = LastGoodWeights(model)

    def run(self, observers: Sequence[Observer] = ()) -> History:
        """Train to the end of the plan. Raises DivergedError, with the last good weights back in the model."""
        # Another stream than the first batch was loaded with, or the second would repeat its random draws.
        with seeded(self.plan.seed ^ 1, self.device), model_mode(self.model, training=True), torch.enable_grad():
            epoch_loss, epoch_samples = 0.0, 0
            for step in range(1, self.plan.steps + 1):
                with self.stopwatch.measure("data"):
                    inputs, targets = next(self._batches)
                with self.stopwatch.measure("compute"):
                    loss = self._train_on(step, inputs, targets)
                self.history.losses.append(loss)
                self.history.samples += len(inputs)
                epoch_loss += loss * len(inputs)
                epoch_samples += len(inputs)

                epoch = None
                if self.plan.ends_epoch(step):
                    with self.stopwatch.measure("evaluation"):
                        epoch = Epoch(self.plan.epoch_of(step), step, epoch_loss / epoch_samples, *self._validate())
                    self.history.epochs.append(epoch)
                    epoch_loss, epoch_samples = 0.0, 0
                for observer in observers:
                    observer.after_step(self.history, epoch)
        return self.history

    def _check(self, first: Batch, train: Source, val: Source | None) -> None:
        known_targets = [source.targets for source in (train, val) if source and source.targets is not None]
        check_output(trial_output(self.model, first[0]), self._loss, first[1], known_targets)
        if val is not None:
            inputs, targets = self._place(val.batch(np.arange(min(len(val), self.plan.batch_size))))
            if inputs.shape[1:] != first[0].shape[1:]:
                check_output(trial_output(self.model, inputs), self._loss, targets, [])

    def _train_on(self, step: int, inputs: Tensor, targets: Tensor) -> float:
        if self.schedule is not None:
            for group, rate in zip(self.optimizer.param_groups, self._base_rates, strict=True):
                group["lr"] = rate * self.schedule(step, self.plan.steps)
        loss = self.step.compute_gradients(inputs, targets).item()
        if not math.isfinite(loss) or self._last_good.is_due(step - 1):
            self._require_finite(step, loss)
            self._last_good.remember(step - 1)
        self.step.update()
        if step == self.plan.steps:  # no later step will show what this update did
            with dry_run(self.model):
                final_loss = self._loss(self.model(inputs), targets).item()
            self._require_finite(step, final_loss)
        return float(loss)

    def _require_finite(self, step: int, loss: float) -> None:
        if not math.isfinite(loss):
            self._stop(step, f"The loss became {'NaN' if math.isnan(loss) else 'infinite'} at step {step}")
        if not self._last_good.model_is_finite():
            self._stop(step, f"A weight or buffer was NaN or infinite at step {step}")

    def _stop(self, step: int, cause: str) -> NoReturn:
        self._last_good.restore()
        self.optimizer.zero_grad()
        updates = self._last_good.updates
        kept = f"after step {updates}" if updates else "before the first update"
        raise DivergedError(
            f"{cause}, so training stopped. The last good weights, from {kept}, are kept. "
            "Lower the learning rate, or look for NaN or huge values in the data.",
            step,
        )

    def _validate(self) -> tuple[float | None, float | None]:
        """The mean loss and, for a classifier, the accuracy."""
        if self._val is None:
            return None, None
        size, count = self.plan.batch_size, len(self._val)
        loss, correct, labelled = 0.0, 0, 0
        # On a random stream of its own, or a Dataset's draws here would change the dropout masks that follow.
        with seeded(self.plan.seed ^ 2, self.device), model_mode(self.model, training=False), torch.no_grad():
            for start in range(0, count, size):
                inputs, targets = self._place(self._val.batch(np.arange(start, min(start + size, count))))
                # Capturing the model again for one short batch would cost more than it saves.
                output = self.step.forward(inputs) if len(inputs) == size else self.model(inputs)
                loss += self._loss(output, targets).item() * len(inputs)
                if _are_class_scores(output, targets):
                    correct += int((output.argmax(1) == targets).sum())
                    labelled += int((targets != getattr(self._loss, "ignore_index", -100)).sum())
        return loss / count, correct / labelled if labelled else None

    def _place(self, batch: Batch) -> Batch:
        """On the device, in the types that the model and PyTorch's losses take: NumPy's float64 and int32 are not."""
        inputs, targets = (part.to(self.device, self._dtype if part.is_floating_point() else None) for part in batch)
        is_integer = not (targets.is_floating_point() or targets.is_complex() or targets.dtype == torch.bool)
        return inputs, targets.long() if is_integer else targets


def _are_class_scores(output: Any, targets: Tensor) -> bool:
    is_matrix = isinstance(output, Tensor) and output.ndim == 2 and output.shape[1] > 1
    return is_matrix and targets.ndim == 1 and targets.dtype == torch.int64
