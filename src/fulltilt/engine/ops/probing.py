"""Times each way to multiply on a few typical problems, the *probes*. All of it runs on one thread, within a second."""

import math
import time
from collections.abc import Iterator
from functools import partial

import torch

from fulltilt import _native
from fulltilt._native import Multiplier
from fulltilt.engine import extension, internals
from fulltilt.engine.graph.shapes import channels_last
from fulltilt.engine.graph.symbols import Scope
from fulltilt.engine.ops.geometry import Axis
from fulltilt.engine.ops.methods import Goal, Method, Problem, best_of_each_algorithm, block_sizes, plain_problem
from fulltilt.engine.ops.multiplying import multiply
from fulltilt.engine.plans import steps
from fulltilt.engine.plans.arrays import Array, empty
from fulltilt.engine.plans.assembly import assemble
from fulltilt.engine.plans.scheduling import Loop, joined
from fulltilt.engine.plans.steps import Call

MOST_SECONDS, MOST_ROUNDS = 0.75, 6
CONVERSION = "converting a value"

# Without oneDNN and one of these, PyTorch only imitates the format, and far too slowly to be worth a trial.
_UNITS = {torch.bfloat16: ("amx_bf16", "avx512_bf16", "bf16"), torch.float16: ("amx_fp16",)}


def _windowed(batch: int, sources: int, targets: int, *sizes: int) -> Problem:
    y, x = [Axis(), *(Axis(size, size, 3, 1, 1) for size in sizes)][-2:]
    return Problem(batch, 1, sources, targets, y, x)


PROBES = {
    "large matrices": plain_problem(288, 384, 576),
    "many channels": _windowed(2, 96, 96, 16, 16),
    "few rows": plain_problem(32, 768, 1024),
    "few pixels": _windowed(4, 192, 192, 4, 4),
    "thin matrices": plain_problem(2048, 64, 128),
    "few channels": _windowed(6, 32, 32, 16, 16),
    "few outputs": plain_problem(1536, 512, 32),
    "one tile": plain_problem(48, 96, 192),
    "first layer": _windowed(6, 3, 32, 32, 32),
    "signals": _windowed(8, 48, 64, 128),
}


def name_of_trial(probe: str, goal: Goal, method: Method) -> str:
    """Winograd's tiles are left to the estimate."""
    way = method.half or method.multiplier.name + " in other blocks" * (method.cached_floats != block_sizes()[0])
    return f"{probe}, {goal.name}, {method.algorithm.name}, {way}"


def ways_to_multiply(method: Method, is_plain: bool) -> Iterator[Method]:
    """The usual one comes first."""
    yield from (method._replace(cached_floats=size) for size in block_sizes())
    yield method._replace(multiplier=Multiplier.pytorch)
    if extension.kernels.has_integers():
        yield method._replace(multiplier=Multiplier.integers)
    yield from (method._replace(half=half) for half in _UNITS if is_plain)


def measure() -> dict[str, float]:
    """Each trial's best time. They take turns, so that a noisy machine slows them alike."""
    seconds: dict[str, float] = {}
    deadline = time.monotonic() + MOST_SECONDS
    with internals.without_dispatch_modes(), Scope([]).active() as scope:
        series = list(map(_Series, PROBES))
        numbers = scope.calculation().evaluate([])
        assert numbers is not None
        for each in series * MOST_ROUNDS:
            if time.monotonic() + each.seconds > deadline:
                break
            for name, taken in each.run(numbers).items():
                seconds[name] = min(taken, seconds.get(name, math.inf))
    return seconds


class _Series:
    """All the trials of one probe, in one plan."""

    def __init__(self, probe: str) -> None:
        self.seconds = 0.0  # of its last run
        self._steps: list[Call | Loop] = []
        self._owners: list[tuple[str, float] | None] = []  # for each step: its trial, and the share that counts
        problem = PROBES[probe]
        batch, _, sources, targets, y, x = problem
        with steps.collecting() as made:
            source = _filled((batch, sources, y.input, x.input))
            target = _filled((batch, targets, y.output, x.output))
            weight = steps.store(0.01, empty((targets, sources, y.taps, x.taps)))
        self._add(None, made)
        features = extension.cpu_features() if torch.backends.mkldnn.is_available() else {}
        halves = [half for half, units in _UNITS.items() if any(map(features.get, units))]
        weights = {None: weight} | {half: self._narrowed(weight, half, probe == "few rows") for half in halves}
        for goal, out in zip(Goal, (target, source, weight), strict=True):
            for algorithm in best_of_each_algorithm(problem, goal):
                for method in filter(
                    partial(_is_worth_a_trial, problem, halves), ways_to_multiply(algorithm, problem.is_plain())
                ):
                    given = weights[method.half]
                    operands = {Goal.targets: (source, given), Goal.sources: (target, given)}.get(
                        goal, (target, source)
                    )
                    with steps.collecting() as made:
                        multiply(problem, goal, method, operands, empty(out.shape, out.order()))
                    self._add((name_of_trial(probe, goal, method), 1), made)
        self._plan = assemble(self._steps, [], [], 0)  # at that cost, it stays on one thread

    def run(self, numbers: _native.Numbers) -> dict[str, float]:
        self._plan.run(numbers, [], None, times := list[float]())
        self.seconds, found = sum(times), dict[str, float]()
        for owner, taken in zip(self._owners, times, strict=True):
            if owner is not None:
                found[owner[0]] = found.get(owner[0], 0) + owner[1] * taken
        return found

    def _narrowed(self, weight: Array, half: torch.dtype, is_timed: bool) -> Array:
        with steps.collecting() as made:
            narrow = steps.narrowed(weight, half)
        self._add((f"{CONVERSION}, {half}", 1 / weight.numel()) if is_timed else None, made)
        return narrow

    def _add(self, owner: tuple[str, float] | None, made: list[steps.Step]) -> None:
        scheduled = joined(made, {buffer for step in made for buffer in step.writes})
        self._steps += scheduled
        self._owners += [owner] * len(scheduled)


def _is_worth_a_trial(problem: Problem, halves: list[torch.dtype], method: Method) -> bool:
    if method.half is not None:
        return method.half in halves
    weights = problem.multiplications() // problem.pixels()
    return method.cached_floats == block_sizes()[0] or 2 * weights > min(block_sizes())  # or else they fit any block


def _filled(shape: tuple[int, ...]) -> Array:
    return steps.store(0.3, empty(shape, channels_last(4)))
