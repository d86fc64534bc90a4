"""The loop's hooks. Progress, logs and checkpoints use them as the user's callbacks do."""

from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from fulltilt.training.runs.history import History


@dataclass
class Training:
    """What a callback sees."""

    model: nn.Module
    loss: Any
    optimizer: Optimizer
    history: History
    rank: int  # this worker's number, from 0
    epoch: int = 1  # that the latest step belongs to
    ends_epoch: bool = False  # whether the latest step was the last of its epoch
    ends_run: bool = False  # or the last that was planned
    stop_reason: str | None = None

    @property
    def step(self) -> int:
        """How many steps are done."""
        return len(self.history.losses)

    @property
    def metrics(self) -> dict[str, float]:
        """The figures of the latest epoch that has ended."""
        return self.history.epochs[-1].metrics if self.history.epochs else {}

    def stop(self, reason: str = "a callback asked for it") -> None:
        """End the run after this step, on all workers. It is validated and saved as a finished one."""
        self.stop_reason = self.stop_reason or reason or "a callback asked for it"


class Callback:
    """Subclass it, override the hooks that you need, and pass an instance to `fit` in `callbacks`.

    Every worker has a copy, and calls its hooks. So change the model on all of them, but print or write files only
    where `training.rank` is 0.
    """

    def on_train_start(self, training: Training) -> None:
        """Called before the first step. In a resumed run, `load_state_dict` follows it."""

    def on_step_end(self, training: Training) -> None:
        """Called after each update. With a strategy other than sync, after each round of updates."""

    def on_epoch_end(self, training: Training) -> None:
        """Called after each epoch's validation, also for the part of an epoch that ends the run."""

    def on_train_end(self, training: Training) -> None:
        """Called before the final weights are stored, unless training fails or is interrupted."""

    def state_dict(self) -> dict[str, Any]:
        """What checkpoints keep: tensors, numbers, strings and None, in dicts, lists and tuples."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Gets what the first worker's `state_dict` gave, with its tensors on the CPU."""
