"""Trains the image network through `fit`'s own path on several settings of threads and workers."""

import io
import math
import time
from collections.abc import Iterator
from contextlib import redirect_stderr
from functools import partial

import numpy as np
import psutil
import torch
import torch.nn.functional as F

from fulltilt.bench import timing, training
from fulltilt.bench.report import Rate, Setting, SweepPoint
from fulltilt.bench.workloads import CHECKED_STEPS, RATE, WORKLOADS
from fulltilt.training.batches.data import Data
from fulltilt.training.batches.order import Shuffled
from fulltilt.training.batches.plan import Plan
from fulltilt.training.batches.sources import ArraySource
from fulltilt.training.callbacks import Callback, Training
from fulltilt.training.job import Job
from fulltilt.training.launch import launch
from fulltilt.training.workers.placement import place

WORKLOAD = "image"

_MOST_SETTINGS = 4  # of threads, and half as many of workers, which take seconds to start
_MOST_STEPS_PER_ROUND = 100


def settings_for(cores: int, gpus: int) -> Iterator[Setting]:
    """The first is the one that speed-ups refer to."""
    halvings = sorted({cores >> shift for shift in range(_MOST_SETTINGS - 1)} - {0} | {1})
    yield from (Setting("cpu", 1, threads) for threads in halvings)
    yield from (Setting("cpu", workers, cores // workers) for workers in (2, 4) if workers <= cores)
    yield from (Setting("cuda", workers, max(1, cores // workers)) for workers in sorted({1, gpus}) if gpus)


def measure(setting: Setting, samples_per_second: float, cores: int, first: SweepPoint | None) -> SweepPoint:
    """`samples_per_second` is a guess, which sets how many steps fill the time."""
    workload = WORKLOADS[WORKLOAD]
    batch_size = workload.batch_shape[0]
    per_round = min(_MOST_STEPS_PER_ROUND, math.ceil(timing.SECONDS_PER_TURN * samples_per_second / batch_size))
    clock, order = _Clock(per_round), Shuffled(batch_size, batch_size, seed=0)
    job = Job(
        model=training.build(workload),
        train=Data(ArraySource(workload.batch()), order),
        plan=Plan.create(order, epochs=None, steps=CHECKED_STEPS + timing.ROUNDS * per_round + 1, seed=0),
        loss=F.cross_entropy,
        optimizer=partial(torch.optim.Adam, lr=RATE),
        callbacks=[clock],
    )
    with redirect_stderr(io.StringIO()):
        losses = launch(job, place(setting.device, setting.workers, setting.threads), None).losses
    training.check_losses(losses[:CHECKED_STEPS], training.reference(workload).losses)

    seconds, cpu_seconds = np.diff(clock.readings, axis=0).T
    rate = timing.rate_of((batch_size * per_round / seconds).tolist(), "samples/s")
    speed_up = rate.value / (first.rate if first else rate).value
    return SweepPoint(setting, rate, round(speed_up, 3), round(float(cpu_seconds.sum() / seconds.sum()) / cores, 3))


def recommend(points: list[SweepPoint]) -> Setting:
    """The simplest setting that is as fast as the fastest, within the noise and a tenth."""
    fastest: Rate = max((point.rate for point in points), key=lambda rate: rate.value)
    good = [
        point.setting
        for point in points
        if timing.is_within_noise(point.rate, fastest) and point.rate.value >= 0.9 * fastest.value
    ]
    return min(good, key=lambda setting: (setting.workers, setting.threads))


class _Clock(Callback):
    """Reads the clocks between rounds."""

    def __init__(self, steps_per_round: int) -> None:
        self.readings: list[tuple[float, float]] = []
        self._steps_per_round = steps_per_round

    def on_step_end(self, training: Training) -> None:
        timed = training.step - CHECKED_STEPS
        if training.rank == 0 and timed >= 0 and timed % self._steps_per_round == 0 and not training.ends_run:
            workers = [psutil.Process(), *psutil.Process().children()]
            self.readings.append((time.perf_counter(), sum(sum(worker.cpu_times()[:2]) for worker in workers)))
