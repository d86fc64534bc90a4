"""How tables are learned."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fulltilt.data.samples import Samples
from fulltilt.data.terms import Array
from fulltilt.kinds.learning import Augmentation, Learning
from fulltilt.kinds.networks import FOR_ANY_KIND
from fulltilt.kinds.recipe import FixedWork, Recipe
from fulltilt.kinds.table.ensemble import EMBEDDED_SIZE, TableEnsemble

logger = logging.getLogger(__name__)

_MOST_ROWS_TO_JITTER = 5000  # beyond this the noise would be too slight to matter
_MOST_DEVIATIONS = 20  # of a value from its mean
_STEPS_WITH_BALANCE = 90


@dataclass(frozen=True)
class Jitter:
    """Noise keeps a network from wrapping itself around a table's single rows, and blanked cells teach it gaps."""

    features: int
    deviation: float
    blanked_share: float = 0.05

    @property
    def draws(self) -> int:
        return 2 * self.features

    def describe(self) -> str:
        return f"noise of {self.deviation:.2f} deviations, blanked cells"

    def apply(self, batch: Tensor, draws: Tensor) -> Tensor:
        noise, chance = draws.chunk(2, 1)
        return (batch + (noise - 0.5) * (self.deviation * math.sqrt(12))) * (chance >= self.blanked_share)


class TableLearning(Learning):
    networks = {"table-ensemble": TableEnsemble} | FOR_ANY_KIND
    work = FixedWork(3e-3, 4e5, 5, 150)

    def adjust_statistics(self, some: Array, mean: Array, std: Array, source: str) -> None:
        _discount_outliers(some, mean, std, source)
        std[np.isin(some, (0, 1)).all(0)] = 1  # a rare category would otherwise become a huge value

    def finish(self, standardised: Tensor) -> Tensor:
        filled = torch.where(standardised.isnan(), 0.0, standardised)  # a gap is the mean
        return filled.clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)

    def augmentation(self, train: Samples, labels: Sequence[str]) -> Augmentation | None:
        return (
            Jitter(train.shape[0], min(0.3, 5 / math.sqrt(len(train)))) if len(train) <= _MOST_ROWS_TO_JITTER else None
        )

    def recipe(self, model: nn.Module, train: Samples, *, balance: bool) -> Recipe:
        is_ensemble = isinstance(model, TableEnsemble)
        return (
            _for_the_ensemble(train, balance=balance) if is_ensemble else super().recipe(model, train, balance=balance)
        )


LEARNING = TableLearning()


def _for_the_ensemble(train: Samples, *, balance: bool) -> Recipe:
    """Few rows or many columns need a brake, while other tables are fitted closely, as trees fit them."""
    (features,), rows = train.shape, len(train)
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
        label_smoothing=0.1 * (train.manifest.origin.label_format.task == "classification" and not balance),
        augments=is_small and not balance,
    )


def _discount_outliers(rows: Array, mean: Array, std: Array, source: str) -> None:
    """Where a few values, such as -9999 for "unknown", would flatten all the others, measure without them."""
    for feature, column in enumerate(rows.T):
        values = np.sort(column[~np.isnan(column)])
        few = math.ceil(0.02 * len(values))
        if len(values) >= 20 and 0 < 10 * (usual := values[few:-few]).std() < std[feature]:
            extreme = max(values[0], values[-1], key=lambda value: abs(value - usual.mean()))
            logger.warning(f"{source}: feature {feature + 1} has extreme values such as {extreme:g}. They are capped.")
            mean[feature], std[feature] = usual.mean(), usual.std()
