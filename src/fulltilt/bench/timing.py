"""Times things in turns, so that a machine whose speed drifts slows them all alike."""

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fulltilt.bench.report import Rate

ROUNDS = 7
SECONDS_PER_TURN = 0.2
SMALLEST_DIFFERENCE = 0.05  # two runs on one quiet machine differ by about this much


class WrongResultError(Exception):
    """What gives a wrong answer is not timed."""


@dataclass(frozen=True)
class Task:
    run: Callable[[], object]
    work: float  # in one run, such that work per second is in `unit`
    unit: str


def race(tasks: dict[str, Task], wait: Callable[[], None]) -> dict[str, Rate]:
    """`wait` returns once the device has finished what it was given."""
    repeats = {name: math.ceil(SECONDS_PER_TURN / seconds_for(task.run, wait)) for name, task in tasks.items()}
    found: dict[str, list[float]] = {name: [] for name in tasks}
    for number in range(ROUNDS):
        # In a new order each round, since each inherits the caches of the one before.
        for name in random.Random(number).sample(list(tasks), len(tasks)):
            found[name].append(tasks[name].work / seconds_for(tasks[name].run, wait, repeats[name]))
    return {name: rate_of(values, tasks[name].unit) for name, values in found.items()}


def seconds_for(run: Callable[[], object], wait: Callable[[], None], repeats: int = 1) -> float:
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    wait()
    return (time.perf_counter() - start) / repeats


def rate_of(rounds: Sequence[float], unit: str) -> Rate:
    """The range leaves out the slowest and the fastest round."""
    usual = sorted(rounds)[1:-1] or sorted(rounds)
    value, low, high = (float(f"{each:.4g}") for each in (statistics.median(usual), usual[0], usual[-1]))
    return Rate(value, low, high, unit)


def is_within_noise(first: Rate, second: Rate) -> bool:
    overlap = first.low <= second.high and second.low <= first.high
    return overlap or math.isclose(first.value, second.value, rel_tol=SMALLEST_DIFFERENCE)
