"""`fulltilt.EarlyStopping`."""

import copy
import math
import re
from typing import Any

from torch import Tensor

from fulltilt.errors import InputError
from fulltilt.training.callbacks import Callback, Training
from fulltilt.training.step.losses import modules_in

_FALLING = re.compile(r"loss|perplexity|(?<![a-z])(err|errors?|r?mse|mae|mape|nll|wer|cer|ppl)(?![a-z])")
_RISING = re.compile(
    r"accuracy|f1|precision|recall|(?<![a-z])(acc|auc|auroc|dice|r2|m?iou|m?ap|mcc|kappa|bleu)(?![a-z])"
)


class EarlyStopping(Callback):
    """Stops after `patience` epochs in a row that did not improve on the best, and restores the best epoch's weights.

    Args:
        monitor: A key of an epoch's `metrics`, such as "val_loss" or "val_f1".
        patience: How many epochs may pass without an improvement.
        mode: "min" or "max", whichever is better. It is needed only if the name does not tell.
        min_delta: How much better an epoch must be to count.

    Attributes:
        best_epoch: The epoch whose weights the model ends with.
    """

    def __init__(
        self, monitor: str = "val_loss", patience: int = 3, *, mode: str | None = None, min_delta: float = 0.0
    ) -> None:
        if not isinstance(monitor, str) or not (isinstance(patience, int) and patience >= 0 and min_delta >= 0):
            raise InputError(
                'EarlyStopping needs a name and a number of epochs, as in EarlyStopping("val_loss", patience=3).'
            )
        name = monitor.lower()
        mode = mode or ("min" if _FALLING.search(name) else "max" if _RISING.search(name) else None)
        if mode not in ("min", "max"):
            raise InputError(f'EarlyStopping cannot tell if a higher {monitor} is better. Give mode="max" or "min".')
        self.monitor, self.patience, self.mode, self.min_delta = monitor, patience, mode, min_delta
        self.best_epoch: int | None = None
        self._best: float | None = None
        self._weights: dict[str, Any] = {}
        self._of_loss: dict[str, Any] = {}

    def on_train_start(self, training: Training) -> None:
        self.best_epoch, self._best, self._weights = None, None, {}  # it may have served another run

    def on_epoch_end(self, training: Training) -> None:
        if self.monitor not in training.metrics:
            raise unknown_metric(self.monitor, list(training.metrics))
        value = training.metrics[self.monitor]
        gain = math.inf if self._best is None else (value - self._best) * (1 if self.mode == "max" else -1)
        if gain > self.min_delta and not math.isnan(value):
            self.best_epoch, self._best = training.epoch, value
            self._weights = {name: _copy_of(part) for name, part in training.model.state_dict().items()}
            self._of_loss = {name: _copy_of(part) for name, part in modules_in(training.loss).state_dict().items()}
        elif training.epoch - (self.best_epoch or 0) >= self.patience:
            since = f"since epoch {self.best_epoch}, whose weights are kept" if self.best_epoch else "from NaN"
            training.stop(f"{self.monitor} has not improved {since}")

    def on_train_end(self, training: Training) -> None:
        if self._weights:
            training.model.load_state_dict(self._weights)
            modules_in(training.loss).load_state_dict(self._of_loss, strict=False)

    def state_dict(self) -> dict[str, Any]:
        best = {"best": self._best, "best_epoch": self.best_epoch, "weights": self._weights, "loss": self._of_loss}
        return {"monitor": self.monitor, **best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["monitor"] == self.monitor:
            self._best, self.best_epoch, self._weights = state["best"], state["best_epoch"], state["weights"]
            self._of_loss = state.get("loss", {})


def unknown_metric(name: str, known: list[str]) -> InputError:
    return InputError(
        f"EarlyStopping is to follow {name!r}, but this run measures only {', '.join(known)}. "
        "Choose one of those, or give `fit` the `val` or `metrics` that it needs."
    )


def _copy_of(part: Any) -> Any:
    return part.detach().to("cpu", copy=True) if isinstance(part, Tensor) else copy.deepcopy(part)
