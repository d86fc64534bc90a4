"""Stops training when the loss or the weights are no longer finite, with the last good weights back in the model."""

import math
from typing import NoReturn

from torch import nn

from fulltilt.errors import DivergedError
from fulltilt.training.step.last_good import LastGoodWeights


class DivergenceGuard:
    def __init__(self, model: nn.Module, updates: int) -> None:
        self.last_good = LastGoodWeights(model)
        self.last_good.updates = updates
        self._model = model

    def require_finite_loss(self, step: int, loss: float) -> None:
        if not math.isfinite(loss):
            self._stop(step, f"The loss became {'NaN' if math.isnan(loss) else 'infinite'} at step {step}")

    def require_finite_weights(self, step: int, are_finite: bool) -> None:
        if not are_finite:
            self._stop(step, f"A weight or buffer was NaN or infinite at step {step}")

    def _stop(self, step: int, cause: str) -> NoReturn:
        self.last_good.restore()
        self._model.zero_grad()
        updates = self.last_good.updates
        kept = f"after step {updates}" if updates else "before the first update"
        raise DivergedError(
            f"{cause}, so training stopped. The last good weights, from {kept}, are kept. "
            "Lower the learning rate, or look for NaN or huge values in the data.",
            step,
        )
