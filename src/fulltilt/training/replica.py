"""One worker's model, optimizer and schedule."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fulltilt.engine.step import SplitStep
from fulltilt.errors import InputError
from fulltilt.training.batches.feeding import Feeder
from fulltilt.training.history import History
from fulltilt.training.job import Job
from fulltilt.training.schedule import Schedule
from fulltilt.training.step.losses import moved_to
from fulltilt.training.step.trial import Trial
from fulltilt.training.step.validation import Validation


class Replica:
    """Making one checks that the model, the loss and the data fit together, and trains nothing."""

    def __init__(self, job: Job, train: Feeder, val: Feeder | None = None, shards: int = 1) -> None:
        """`shards` is how many workers divide a batch."""
        self.model, self.micro_batch_size, self.clip_norm = job.model, job.micro_batch_size, job.clip_norm
        self._optimizer_factory = job.optimizer
        model, loss = self.model.to(train.device), moved_to(job.loss, train.device)
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise InputError("The model has no parameters to train. Give it a layer with weights that are not frozen.")
        batch_size = len(train.data.order.peek())
        self.rows_at_once = min(batch_size, job.micro_batch_size or batch_size)  # over all workers
        rows = max(2, math.ceil(self.rows_at_once / shards))
        self.trial = Trial(model, loss, train, rows)
        val_trial = Trial(model, loss, val, rows, self.trial.call) if val else None

        # Only now, since the trial pass is what gives lazy layers their parameters.
        self.optimizer = self.make_optimizer(list(model.parameters()))
        self.initial_groups = [dict(group) for group in self.optimizer.param_groups]  # before a scheduler changes them
        rising_metric = f"val_{next(iter(job.metrics), 'accuracy')}" if val else None
        self.schedule = Schedule(job.scheduler, self.optimizer, job.plan, rising_metric)
        self.step = SplitStep(model, loss, self.optimizer, job.precision, self.trial.call, job.clip_norm)
        self.validation = None
        if val and val_trial:
            self.validation = Validation(self.step, val, val_trial.loss_parts, job.metrics, job.micro_batch_size)
        # The optimizer may also train some of the loss's.
        self.parameters: list[Tensor] = list({id(p): p for p in [*model.parameters(), *self._optimized()]}.values())

    def make_optimizer(self, parameters: list[nn.Parameter]) -> Optimizer:
        made: Any = self._optimizer_factory(parameters)
        if isinstance(made, tuple | list | dict):
            raise InputError(
                f"`optimizer` must return one optimizer, not a {type(made).__name__}. Give a scheduler apart, as in "
                "`scheduler=lambda optimizer, steps: ...`, and use parameter groups for settings that differ."
            )
        if not hasattr(made, "param_groups"):
            raise InputError(f"`optimizer` must return an optimizer, not {made!r}. Check that it ends in `return`.")
        if isinstance(made, torch.optim.LBFGS):
            raise InputError("LBFGS evaluates a batch many times, which `fit` does not. Use fulltilt.TrainStep.")
        optimizer: Optimizer = made
        return optimizer

    def trainable(self) -> list[Tensor]:
        return list({id(p): p for p in self._optimized() if p.requires_grad}.values())

    def state_dict(self) -> dict[str, Any]:
        """Without the optimizer's, which the strategy keeps."""
        return {
            "model": self.model.state_dict(),
            "beside_model": self._beside_model(),
            "precision": self.step.precision.state_dict(),
            "pacing": self.step.state_dict(),
            "rates": torch.tensor([*self.schedule.rates, self.schedule.rate], dtype=torch.float64, device="cpu"),
        }

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any], history: History) -> None:
        stored = state["model"] | state["beside_model"]
        for name, buffer in self.model.named_buffers():
            if name in stored and stored[name].shape != buffer.shape:  # it has grown as the model ran
                buffer.data = stored[name].to(buffer)
        self.model.load_state_dict(state["model"])
        for name, tensor in self._beside_model().items():
            if name in stored:
                tensor.copy_(stored[name])
        self.step.precision.load_state_dict(state["precision"])
        self.step.load_state_dict(state.get("pacing", {}))
        self.schedule.replay(history)
        if "rates" in state:  # a callback may have changed them
            self.schedule.rates[:] = state["rates"][:-1].tolist()

    def _optimized(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def _beside_model(self) -> dict[str, Tensor]:
        """Buffers that the state_dict leaves out, and parameters that only the optimizer knows."""
        listed = self.model.state_dict().keys()
        outside = self.parameters[len(list(self.model.parameters())) :]
        unlisted = {name: buffer for name, buffer in self.model.named_buffers() if name not in listed}
        return unlisted | {f"/{index}": parameter for index, parameter in enumerate(outside)}
