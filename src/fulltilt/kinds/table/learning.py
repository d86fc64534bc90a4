"""How tables are learned."""

import logging
import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fulltilt.data.cells import listed
from fulltilt.data.samples import Samples
from fulltilt.data.terms import Array
from fulltilt.kinds.augmentation import Jitter
from fulltilt.kinds.encoding import Encoding
from fulltilt.kinds.learning import Learning
from fulltilt.kinds.networks import FOR_ANY_KIND
from fulltilt.kinds.recipe import FixedWork, Recipe
from fulltilt.kinds.table.encoding import NETWORK, TableEncoding
from fulltilt.kinds.table.ensemble import Members, TableEnsemble
from fulltilt.kinds.table.network import MOST_EMBEDDED, TableNet, compressed
from fulltilt.kinds.table.trust import trust_in

logger = logging.getLogger(__name__)

_OTHER_WORK = FixedWork(4e5, 5, 150)
_MOST_ROWS_TO_JITTER = 5000  # beyond this the noise would be too slight to matter
_FEW_ROWS, _MANY_ROWS = 800, 8000
_CAP = 20  # in deviations
_STEPS_WITH_BALANCE, _STEPS_WITH_TEXT = 90, 450


class TableLearning(Learning):
    networks = {NETWORK: TableNet, "table-ensemble": TableEnsemble} | FOR_ANY_KIND
    slack = 0.05  # a rare category is familiar too

    def settings(self, network: str, encoding: Encoding, train: Samples) -> dict[str, Any]:
        assert isinstance(encoding, TableEncoding)
        if network != NETWORK:
            return {}
        found: dict[str, Any] = {
            "task": encoding.origin.label_format.task,
            "dropout": 0.1 if _is_soon_overfitted(encoding, len(train)) else 0.05 * (len(train) >= _MANY_ROWS),
        }
        for feature, sort, slots, places in encoding.blocks:
            if sort in ("index", "tokens"):
                values = feature.buckets or len(feature.categories or ())
                trust = trust_in(train, slots, values) if len(encoding.blocks) > 1 else 1
                found.setdefault("texts" if feature.tokens else "categories", []).append(
                    [places.start, places.stop, values, trust]
                )
        return found

    def adjust_statistics(self, encoding: TableEncoding, some: Array, mean: Array, std: Array, source: str) -> None:
        extremes = dict[str, float]()
        for feature, _, _, places in (block for block in encoding.blocks if block.sort == "numbers"):
            for place in range(places.start, places.stop):
                if found := _without_outliers(some[:, place], std[place]):
                    mean[place], std[place], extreme = found
                    extremes |= {} if feature.parts else {feature.name: extreme + feature.offset}
        if extremes:
            columns = listed(f"{name!r} (such as {value:g})" for name, value in extremes.items())
            logger.info(f"{source}: a few values are extreme in {columns}. If they mean unknown, empty those cells.")
        std[np.isin(some, (0, 1)).all(0)] = 1  # a rare category would otherwise become a huge value
        exact = encoding.places_of("index", "tokens")
        mean[exact], std[exact] = 0, 1

    def finish(self, encoding: TableEncoding, standardised: Tensor) -> Tensor:
        if encoding.embeds:  # that network learns what a gap and a far value mean
            return standardised
        filled = torch.where(standardised.isnan(), 0.0, standardised)  # a gap is the mean
        return filled.clamp(-_CAP, _CAP) if encoding.caps else compressed(filled)

    def summarise(self, encoding: TableEncoding, batch: Tensor) -> Tensor:
        return compressed(batch[:, encoding.places_of("numbers", "one-hot", "bag")].nan_to_num())

    def recipe(self, model: nn.Module, encoding: TableEncoding, train: Samples, *, balance: bool) -> Recipe:
        (width,), rows = encoding.input_shape, len(train)
        jitter = Jitter(width, min(0.3, 5 / math.sqrt(rows)), tuple(encoding.places_of("index", "tokens").tolist()))
        if not isinstance(model, Members):
            return _OTHER_WORK.recipe(
                (width,), rows, rate=3e-3, augmentation=jitter if rows <= _MOST_ROWS_TO_JITTER else None
            )
        recipe = _for_members(encoding, rows, jitter, balance=balance)
        if len(encoding.places_of("tokens")):  # whose steps are dear, and which is soon learned
            return replace(recipe, epochs=min(recipe.epochs, math.ceil(_STEPS_WITH_TEXT * recipe.batch_size / rows)))
        return recipe


LEARNING = TableLearning()


def _is_soon_overfitted(encoding: TableEncoding, rows: int) -> bool:
    """Classes are learned by heart sooner than numbers. A smaller table has other brakes, and few steps as it is."""
    return _FEW_ROWS <= rows < _MANY_ROWS and encoding.origin.label_format.task != "regression"


def _for_members(encoding: TableEncoding, rows: int, jitter: Jitter, *, balance: bool) -> Recipe:
    """Few rows or many columns need a brake, while large tables are fitted closely, as trees fit them."""
    numbers = len(encoding.places_of("numbers", "one-hot", "bag"))
    is_small, is_wide = rows < _FEW_ROWS, numbers > MOST_EMBEDDED
    is_close = rows >= _MANY_ROWS and not len(encoding.places_of("tokens"))
    batch_size = 32 if is_small and is_wide else 128 if rows < 2000 else 192 if rows < _MANY_ROWS else 256
    most_epochs = 20 if _is_soon_overfitted(encoding, rows) else 30 if is_small and is_wide else 40
    epochs = min(most_epochs, max(1, round(min(4.5e5, 2e9 / max(1, numbers)) / rows)))
    if balance:  # given longer, it learns the rare rows by heart, and their weights stop mattering
        most_epochs = epochs = min(epochs, max(round(epochs / 20), math.ceil(_STEPS_WITH_BALANCE * batch_size / rows)))
    return Recipe(
        rate=1e-3 if is_wide else 2e-2 if is_close else 1e-2,
        epochs=epochs,
        most_epochs=most_epochs,
        batch_size=batch_size,
        weight_decay=0.05 if is_wide else 0.02 if is_close else 1.0 if is_small else 0.1,
        betas=(0.9, 0.95),
        schedule="warm_up_then_linear",
        augmentation=jitter if is_small and numbers and not balance else None,
    )


def _without_outliers(column: Array, std: float) -> tuple[float, float, float] | None:
    """Where a few values would flatten all the others: the mean and the deviation without them, and the furthest."""
    values = np.sort(column[~np.isnan(column)])
    few = math.ceil(0.02 * len(values))
    if len(values) < 20 or not 0 < 10 * (usual := values[few:-few]).std() < std:
        return None
    return usual.mean(), usual.std(), max(values[0], values[-1], key=lambda value: abs(value - usual.mean()))
