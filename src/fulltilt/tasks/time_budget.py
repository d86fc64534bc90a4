"""How many steps fit before a deadline, from a short trial on a copy of the model."""

import copy
import logging
import statistics
import time
from dataclasses import replace
from itertools import pairwise

import torch

from fulltilt.engine.modes import model_mode
from fulltilt.errors import InputError
from fulltilt.training.batches.plan import Plan
from fulltilt.training.callbacks import Callback, Training
from fulltilt.training.job import Job
from fulltilt.training.launch import launch
from fulltilt.training.replica import Replica
from fulltilt.training.workers.placement import Placement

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


def steps_before(deadline: float, job: Job, placement: Placement, scored_at_end: int) -> int:
    """At most the job's own. It leaves time to validate each epoch, and to score `scored_at_end` samples."""
    if placement.from_torchrun:
        raise InputError(
            "Under torchrun, each host would measure another speed for --minutes. Give --steps or --epochs."
        )
    order, most, started = job.plan.order, job.plan.steps or 0, time.perf_counter()
    clock = _Clock(min(_MOST_TRIAL_SECONDS, _TRIAL_SHARE * (deadline - started)))
    plan = Plan.create(order, epochs=None, steps=2**31, seed=job.plan.seed)  # its rate stays next to nothing
    trial = replace(job, model=copy.deepcopy(job.model), plan=plan, val=None, metrics={}, callbacks=[clock], quiet=True)
    replica = launch(trial, placement, None).replica
    (first_step, first_at), (last_step, last_at) = clock.marks[1], clock.marks[-1]  # the first steps warm up
    to_score = _seconds_to_score_one(replica)
    validated = (job.val.source.samples or 0) if job.val else 0
    per_step = (last_at - first_at) / (last_step - first_step) + validated * to_score / (order.steps_per_epoch or 1)
    fixed = (first_at - started) + (validated + scored_at_end) * to_score + _SECONDS_TO_SAVE
    if (steps := int(_MARGIN * (deadline - time.perf_counter() - fixed) / per_step)) < 1:
        logger.warning("Reading, starting and scoring take all the time that --minutes gives, so one step is trained.")
    return min(most, max(1, steps))


@torch.no_grad()
def _seconds_to_score_one(replica: Replica) -> float:
    batch, marks = replica.rehearsal.example, [time.perf_counter()]
    with model_mode(replica.model, training=False):
        for _ in range(3):
            replica.step.forward(batch.inputs).cpu()
            marks.append(time.perf_counter())
    return statistics.median(after - before for before, after in pairwise(marks)) / batch.size
