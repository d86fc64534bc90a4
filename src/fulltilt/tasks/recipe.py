"""How to train, where the user has not said: chosen from the size of the data alone."""

import math
from dataclasses import dataclass

from fulltilt.training.plan import steps_per_epoch
from fulltilt.training.trainer import Schedule

DEFAULT_MODEL = "deep-mnist"

_BATCH_SIZE = 50
_PEAK_RATE = 2e-3
_WARM_UP_SHARE = 0.1
_MIN_EPOCHS, _MAX_EPOCHS, _WANTED_STEPS = 3, 50, 400
_MIN_SAMPLES_TO_VALIDATE, _MAX_VALIDATION_SAMPLES = 100, 2000


@dataclass(frozen=True)
class Recipe:
    """Adam, for `epochs` or for `steps`."""

    epochs: int | None
    steps: int | None
    batch_size: int
    learning_rate: float
    schedule: Schedule | None


def choose_recipe(
    samples: int, *, epochs: int | None, steps: int | None, batch_size: int | None, learning_rate: float | None
) -> Recipe:
    batch_size = batch_size or _BATCH_SIZE
    if epochs is None and steps is None:
        epochs = min(_MAX_EPOCHS, max(_MIN_EPOCHS, math.ceil(_WANTED_STEPS / steps_per_epoch(samples, batch_size))))
    if learning_rate is not None:
        return Recipe(epochs, steps, batch_size, learning_rate, schedule=None)
    return Recipe(epochs, steps, batch_size, _PEAK_RATE, warm_up_then_cosine)


def validation_size(samples: int) -> int:
    """How many training samples to hold out. 2,000 measure an accuracy of 98% to within 0.3 points."""
    return min(samples // 10, _MAX_VALIDATION_SAMPLES) if samples >= _MIN_SAMPLES_TO_VALIDATE else 0


def warm_up_then_cosine(step: int, steps: int) -> float:
    warm_up = math.ceil(_WARM_UP_SHARE * steps)
    if step <= warm_up:
        return step / warm_up
    return (1 + math.cos(math.pi * (step - warm_up) / (steps - warm_up + 1))) / 2
