"""What a run measured, and how checkpoints hold that. docs/checkpoints.md describes the format."""

from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch

from fulltilt.training.batches.order import Order


@dataclass(frozen=True)
class Epoch:
    """The figures at the end of an epoch, or of the part of one that ends the run."""

    epoch: int
    step: int
    train_loss: float
    val_loss: float | None = None
    val_accuracy: float | None = None
    metrics: dict[str, float] = field(default_factory=dict, hash=False)  # the three above by name, and the user's

    def __post_init__(self) -> None:
        usual = {"train_loss": self.train_loss, "val_loss": self.val_loss, "val_accuracy": self.val_accuracy}
        object.__setattr__(self, "metrics", {k: v for k, v in usual.items() if v is not None} | self.metrics)


@dataclass
class History:
    """The loss of every step, the figures of every epoch, and the samples trained on, repeats included."""

    losses: list[float] = field(default_factory=list, repr=False)
    epochs: list[Epoch] = field(default_factory=list)
    samples: int = 0

    @property
    def steps_in_open_epoch(self) -> int:
        return len(self.losses) - (self.epochs[-1].step if self.epochs else 0)


def history_to_state(history: History, batch_sizes: list[int]) -> dict[str, Any]:
    """`batch_sizes` are those of the epoch that has not ended."""
    return {
        "losses": torch.tensor(history.losses, dtype=torch.float64, device="cpu"),
        "epochs": [(e.epoch, e.step, e.train_loss, e.val_loss, e.val_accuracy) for e in history.epochs],
        "metrics": [epoch.metrics for epoch in history.epochs],
        "samples": history.samples,
        "batch_sizes": torch.tensor(batch_sizes, dtype=torch.int64, device="cpu"),
    }


def history_from(state: dict[str, Any], order: Order) -> tuple[History, list[int]]:
    metrics = state.get("metrics", [{}] * len(state["epochs"]))
    epochs = [Epoch(*(*row, own)) for row, own in zip(state["epochs"], metrics, strict=True)]
    history = History(state["losses"].tolist(), epochs, state["samples"])
    if "batch_sizes" in state:
        return history, state["batch_sizes"].tolist()
    # Without them, it is from a release whose epochs all had one length, and that listed a last, partial one too.
    del history.epochs[len(history.losses) // (order.steps_per_epoch or 1) :]
    return history, list(map(len, islice(order.requests(len(history.epochs) + 1), history.steps_in_open_epoch)))
