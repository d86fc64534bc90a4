"""How many steps fit before a deadline, from a short trial on a copy of the model."""

import copy
import io
import logging
import time
from collections.abc import Callable
from contextlib import redirect_stderr

import numpy as np
from torch import nn

from fulltilt.data.splits import Division
from fulltilt.tasks.task import Task
from fulltilt.tasks.trained_model import TrainedModel
from fulltilt.training.batches.order import Shuffled
from fulltilt.training.callbacks import Callback, Training

logger = logging.getLogger(__name__)

_TRIAL_SHARE, _MOST_TRIAL_SECONDS, _FEWEST_TRIAL_STEPS = 0.05, 30, 5
_SECONDS_TO_SAVE = 2
_MARGIN = 0.95


class _Clock(Callback):
    def __init__(self, seconds: float) -> None:
        self._seconds, self.marks = seconds, list[tuple[int, float]]()

    def on_step_end(self, training: Training) -> None:
        self.marks.append((training.step, time.perf_counter()))
        if len(self.marks) >= _FEWEST_TRIAL_STEPS and self.marks[-1][1] - self.marks[0][1] >= self._seconds:
            training.stop()


def steps_before(
    deadline: float, fit: Callable[..., object], model: nn.Module, task: Task, division: Division, order: Shuffled
) -> int:
    """It leaves time to validate each epoch, and to score the held-out samples at the end."""
    started, twin = time.perf_counter(), copy.deepcopy(model)
    clock = _Clock(min(_MOST_TRIAL_SECONDS, _TRIAL_SHARE * (deadline - started)))
    with redirect_stderr(io.StringIO()):  # its progress would mean nothing
        fit(twin, steps=2**31, callbacks=[clock])  # so many that its rate stays next to nothing
    (first_step, first_at), (last_step, last_at) = clock.marks[1], clock.marks[-1]  # the first steps warm up
    trained, batch = (
        TrainedModel(twin, task, order.batch_size),
        division.train.select(np.arange(len(division.train)) < order.batch_size),
    )
    marks = [(trained.outputs(batch), time.perf_counter())[1] for _ in range(4)]
    to_score, validated = float(np.median(np.diff(marks))) / len(batch), len(division.held_out.get("val", ()))
    per_step = (last_at - first_at) / (last_step - first_step) + validated * to_score / order.steps_per_epoch
    fixed = (first_at - started) + (validated + sum(map(len, division.held_out.values()))) * to_score + _SECONDS_TO_SAVE
    if (steps := int(_MARGIN * (deadline - time.perf_counter() - fixed) / per_step)) < 1:
        logger.warning("Reading, starting and scoring take all the time that --minutes gives, so one step is trained.")
    return max(1, steps)
