"""Chooses each product's method. An estimate says how the time depends on the shape, and the most similar probe's
timings say how far that estimate is off on this machine.
"""

import math
from collections.abc import Sequence

import torch

from fulltilt._native import Algorithm, Multiplier
from fulltilt.engine import arithmetic, extension, timings
from fulltilt.engine.graph.symbols import fixed, roughly
from fulltilt.engine.ops.geometry import Axis
from fulltilt.engine.ops.methods import (
    DIRECT,
    Goal,
    Method,
    Problem,
    best_of_each_algorithm,
    estimate_cycles,
    plain_problem,
)
from fulltilt.engine.ops.probing import CONVERSION, PROBES, name_of_trial, ways_to_multiply

FEWEST_TO_TIME = 4_000_000  # multiplications. A model of smaller products never waits for the timings.
# A method must win by so much to take the place of the usual one, since the timings are noisy.
MARGIN, MARGIN_FOR_ROUNDING = 1.08, 1.12
NARROWEST_ROUNDED = 48  # a narrower product waits for memory, which a probe in the cache cannot show
FAR_QUICKER = 2.5  # about what Winograd and fusion gain
# Matrices with up to so many rows are alike, so that a plan serves many batch sizes.
_ROWS = {16: 12, 64: 40, 256: 160, math.inf: 1024}
_MOST_PIXELS = 512  # more change nothing but the time


def choose_method(
    problem: Problem, goal: Goal, may_transform: bool = True, stored: torch.dtype = torch.float32
) -> Method:
    """`stored` is the format that the model keeps the weight in."""
    if problem.is_plain() and problem.multiplications() < FEWEST_TO_TIME:
        return DIRECT
    problem = _typical(problem)
    algorithms = best_of_each_algorithm(problem, goal)
    algorithms = [each for each in algorithms if may_transform or each.algorithm != Algorithm.winograd] or algorithms
    if (not problem.is_plain() and problem.multiplications() < FEWEST_TO_TIME) or algorithms[
        0
    ].algorithm == Algorithm.depthwise:
        return algorithms[0]
    halves = [stored, *[torch.bfloat16] * (arithmetic.is_fast.get() and stored is torch.float32)]
    ways = [
        way for each in algorithms for way in ways_to_multiply(each, problem.is_plain()) if way.half in (None, *halves)
    ]
    return _quickest(problem, goal, ways, stored)


def choose_multiplier(count: int, rows: int, depth: int, columns: int, rows_at_once: int | None = None) -> Method:
    """For a kernel that has `count` plain products of its own, and takes so many of each one's rows in a call."""
    if count * rows * depth * columns < FEWEST_TO_TIME:
        return DIRECT

    def best_for(rows: int, other: Multiplier) -> Method:
        problem = plain_problem(*map(_typical_rows, (rows, depth, columns)))
        return _quickest(problem, Goal.targets, [DIRECT, DIRECT._replace(multiplier=other)])

    lent = best_for(rows if rows_at_once is None else min(rows, rows_at_once), Multiplier.pytorch)
    return lent if lent != DIRECT else best_for(rows, Multiplier.integers)


def is_far_quicker_in(stored: torch.dtype) -> bool:
    """Whether the processor's unit for this type is so quick that PyTorch should run all but the plain products."""
    if stored is torch.float32:
        return False
    names = (name_of_trial("large matrices", Goal.targets, DIRECT._replace(half=each)) for each in (None, stored))
    in_floats, in_halves = (timings.current().seconds.get(name, math.inf) for name in names)
    return in_floats < math.inf and in_halves * FAR_QUICKER < in_floats


def _quickest(problem: Problem, goal: Goal, ways: Sequence[Method], stored: torch.dtype = torch.float32) -> Method:
    """The first is the usual one."""
    is_wide = min(problem.sources * problem.y.taps * problem.x.taps, problem.targets) >= NARROWEST_ROUNDED
    may_round = arithmetic.is_fast.get() and extension.kernels.has_integers() and is_wide
    ways = [way for way in ways if way.multiplier is not Multiplier.integers or may_round]
    seconds, probe = timings.current().seconds, min(PROBES, key=lambda name: _distance(problem, PROBES[name]))
    tried = {each.algorithm: each for each in best_of_each_algorithm(PROBES[probe], goal)}
    half = next((way.half for way in ways if way.half), stored)
    converting = seconds.get(f"{CONVERSION}, {half}", 0) * problem.sources * problem.targets

    def predicted(way: Method) -> float:
        if (measured := seconds.get(name_of_trial(probe, goal, way))) is None or way.algorithm not in tried:
            return math.inf
        on_probe = way._replace(y=tried[way.algorithm].y, x=tried[way.algorithm].x)
        time = (
            measured
            * problem.groups
            * estimate_cycles(problem, goal, way)
            / estimate_cycles(PROBES[probe], goal, on_probe)
        )
        time += converting * (goal is not Goal.weights and (way.half or torch.float32) is not stored)
        rounds = way.multiplier is Multiplier.integers or way.half not in (None, stored)
        return time * (1 if way == ways[0] else MARGIN_FOR_ROUNDING if rounds else MARGIN)

    return min(ways, key=predicted) if predicted(ways[0]) < math.inf else ways[0]


def _typical(problem: Problem) -> Problem:
    """One that stands for all sizes nearby, in plain numbers."""
    if problem.is_plain():
        return plain_problem(_typical_rows(problem.pixels()), *map(roughly, problem[2:4]))
    axes = (Axis(roughly(axis.input), roughly(axis.output), *fixed(axis[2:])) for axis in (problem.y, problem.x))
    return Problem(roughly(problem.batch), *fixed(problem[1:4]), *axes)


def _typical_rows(rows: int) -> int:
    return next(typical for most, typical in _ROWS.items() if most == math.inf or rows <= most)


def _distance(problem: Problem, probe: Problem) -> tuple[bool, bool, float]:
    def sizes(each: Problem) -> list[float]:
        return list(map(math.log, (min(each.pixels(), _MOST_PIXELS), each.sources, each.targets)))

    other_windows = (
        (problem.x.taps * problem.y.taps > 1) != (probe.x.taps > 1),
        (problem.y.taps > 1) != (probe.y.taps > 1),
    )
    return *other_windows, math.dist(sizes(problem), sizes(probe))
