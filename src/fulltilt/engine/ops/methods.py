"""The methods that a product can run by, and an estimate of each one's cycles from the shape and the vector width."""

from collections.abc import Iterator
from enum import Enum
from functools import cache
from typing import Any, NamedTuple

import torch

from fulltilt import _native
from fulltilt._native import Multiplier
from fulltilt.engine import extension
from fulltilt.engine.ops.geometry import Axis

Tile = tuple[int, int]  # (points, taps), as in csrc/api.h
UNTRANSFORMED: Tile = (1, 1)
WIDEST_NARROW_GROUP = 16

# Cycles per vector, fitted to timings of single layers.
MULTIPLY, COPY, PACK, TRANSFORM = 0.55, 1.5, 12.0, 5.0
# Rounding a value, and scaling a sum back, in multiplications of floats.
ROUNDING, RESCALING = 8.0, 10.0


@cache
def block_sizes() -> tuple[int, ...]:
    """In floats, for a block that is read again and again: the usual size, and another that is worth a trial.

    One takes just over half of a core's second-level cache. A small cache mostly has a quick third level behind it.
    """
    cache_bytes = min(max(extension.cpu_features().get("l2_cache_size") or 1 << 20, 1 << 19), 1 << 21)
    fitting = cache_bytes // 7
    return (2 * fitting, fitting) if cache_bytes < 1 << 20 else (fitting, fitting // 2)


class Goal(Enum):
    """What one of a layer's three products gives."""

    targets = 0
    sources = 1
    weights = 2


class Problem(NamedTuple):
    """One of a convolution's products, with the channels of one group."""

    batch: int
    groups: int
    sources: int
    targets: int
    y: Axis
    x: Axis

    def mirrored(self) -> "Problem":
        """The input gradient, as far as its cost goes."""
        y, x = (axis._replace(input=axis.output, output=axis.input) for axis in (self.y, self.x))
        return Problem(self.batch, self.groups, self.targets, self.sources, y, x)

    def pixels(self) -> int:
        return self.batch * self.y.output * self.x.output

    def multiplications(self) -> int:
        return self.pixels() * self.groups * self.sources * self.targets * self.y.taps * self.x.taps

    def is_plain(self) -> bool:
        """Whether it is one matrix product, of the operands as they lie."""
        return self.groups == 1 and all(
            each.taps == each.stride == 1 and each.input == each.output for each in self[4:]
        )

    def native(self, weights_last: bool = False) -> tuple[Any, ...]:
        """The fields of the kernels' `Convolution`."""
        batch, groups, sources, targets, y, x = self
        return batch, groups * sources, groups * targets, groups, y, x, weights_last


def plain_problem(rows: int, sources: int, targets: int) -> Problem:
    return Problem(rows, 1, sources, targets, Axis(), Axis())


class Method(NamedTuple):
    algorithm: _native.Algorithm
    y: Tile = UNTRANSFORMED
    x: Tile = UNTRANSFORMED
    multiplier: Multiplier = Multiplier.floats
    cached_floats: int = block_sizes()[0]
    half: torch.dtype | None = None  # if set, PyTorch multiplies in this format and the rest does not count

    def native(self, checks_magnitudes: bool = False) -> tuple[object, ...]:
        """The fields of the kernels' `Method`."""
        return self.algorithm, *self.y, *self.x, checks_magnitudes, self.multiplier, self.cached_floats

    def arithmetic(self) -> str:
        """For `explain`. Empty for our own product in floats."""
        names = {Multiplier.integers: " in 16-bit integers", Multiplier.pytorch: " with PyTorch's product"}
        return f" in {str(self.half).removeprefix('torch.')}" if self.half else names.get(self.multiplier, "")

    def __str__(self) -> str:
        if self.algorithm != _native.Algorithm.winograd:
            return self.algorithm.name
        tiles = [tile for tile in (self.y, self.x) if tile != UNTRANSFORMED]
        outputs = "x".join(str(points - taps + 1) for points, taps in tiles)
        return f"Winograd F({outputs}, {'x'.join(str(taps) for _, taps in tiles)})"


DIRECT, DEPTHWISE = Method(_native.Algorithm.direct), Method(_native.Algorithm.depthwise)
# The transforms that csrc/kernels/winograd_tiles.cpp compiles.
WINOGRAD = [
    *(Method(_native.Algorithm.winograd, tile, tile) for tile in [(4, 3), (6, 3), (6, 5), (8, 5)]),
    *(Method(_native.Algorithm.winograd, UNTRANSFORMED, tile) for tile in [(6, 3), (8, 3), (8, 4), (8, 5)]),
]


def has_narrow_groups(problem: Problem, lanes: int) -> bool:
    """Whether the depthwise kernel can take it."""
    width = problem.sources
    fits = lanes % width == 0 or (width % lanes == 0 and width <= WIDEST_NARROW_GROUP)
    return problem.groups > 1 and width == problem.targets and fits


def is_spread(problem: Problem) -> bool:
    """Whether csrc/kernels/spreading.cpp takes its direct input gradient. That has no integers."""
    has_few = problem.sources <= max(4, extension.kernels.lanes // 2)
    return problem.groups == 1 and has_few and problem.y.taps * problem.x.taps > 1


def possible_methods(problem: Problem, lanes: int) -> Iterator[Method]:
    can_transform = problem.y.stride == problem.x.stride == 1 and problem.x.taps > 1
    if has_narrow_groups(problem, lanes):
        # Once a group fills two vectors, Winograd's savings outweigh its small products.
        is_wide = problem.sources >= 2 * lanes and problem.y.taps == problem.x.taps == 3
        yield from WINOGRAD[:2] if can_transform and is_wide else [DEPTHWISE]
        return
    yield DIRECT
    if can_transform:
        yield from (method for method in WINOGRAD if problem.y.taps > 1 or method.y == UNTRANSFORMED)


def best_of_each_algorithm(problem: Problem, goal: Goal) -> list[Method]:
    """By the estimate, and the best first."""
    possible = possible_methods(problem, extension.kernels.lanes)
    best: dict[_native.Algorithm, Method] = {}
    for method in sorted(possible, key=lambda method: estimate_cycles(problem, goal, method)):
        best.setdefault(method.algorithm, method)
    return list(best.values())


def estimate_cycles(problem: Problem, goal: Goal, method: Method) -> float:
    """For one group. Only our own multipliers are known well enough to have an estimate of their own."""
    if goal is Goal.sources and method.algorithm == _native.Algorithm.direct and is_spread(problem):
        _, _, sources, targets, y, x = problem
        vectors = y.taps * _ceil_div(x.taps * sources, extension.kernels.lanes)
        return problem.pixels() * vectors * (targets * MULTIPLY + 2 * COPY)
    problem = problem.mirrored() if goal is Goal.sources else problem
    cycles = _cycles_in_floats(problem, method, extension.kernels.lanes)
    if method.multiplier is not Multiplier.integers:
        return cycles
    rows, depth, columns = _shape_of_products(problem, method, goal is Goal.weights)
    return cycles * (0.5 + ROUNDING / min(rows, 1024) + ROUNDING / min(columns, 512) + RESCALING / min(depth, 1024))


def _cycles_in_floats(problem: Problem, method: Method, lanes: int) -> float:
    batch, _, sources, targets, y, x = problem
    source_vectors, target_vectors = _ceil_div(sources, lanes), _ceil_div(targets, lanes)
    if method.algorithm != _native.Algorithm.winograd:
        depth = y.taps * x.taps * sources
        per_pixel = depth * target_vectors * MULTIPLY + y.taps * _ceil_div(x.taps * sources, lanes) * COPY
        return batch * y.output * x.output * per_pixel + depth * target_vectors * PACK
    points = method.y[0] * method.x[0]
    segments = _count_segments(problem, method)
    depth, block = segments * sources, 128 if points <= 8 else 64
    # Each block of one side's channels has the other side transformed again.
    transformed = segments * source_vectors * _ceil_div(targets, block) + target_vectors * _ceil_div(depth, 2 * block)
    per_tile = depth * target_vectors * MULTIPLY + transformed * TRANSFORM
    filters = y.taps * x.taps * sources * target_vectors * PACK + points * depth * target_vectors * 2 * TRANSFORM
    return batch * _count_tiles(y, method.y) * _count_tiles(x, method.x) * points * per_tile + filters


def _shape_of_products(problem: Problem, method: Method, of_weights: bool) -> tuple[int, int, int]:
    """The rows, the depth and the columns that are rounded together."""
    batch, _, sources, targets, y, x = problem
    if method.algorithm != _native.Algorithm.winograd:
        pixels, window = problem.pixels(), y.taps * x.taps * sources
        return (targets, min(pixels, 256), window) if of_weights else (pixels, window, targets)
    # The blocks of csrc/kernels/winograd.cpp.
    tiles = batch * _count_tiles(y, method.y) * _count_tiles(x, method.x)
    depth, width = min(sources * _count_segments(problem, method), 128), min(targets, 128)
    # Floats add to the weights' sums after few tiles too, so rescaling costs less there than elsewhere.
    return (width, 2 * tiles, depth) if of_weights else (tiles, depth, width)


def count_multiplications(problem: Problem, method: Method) -> int:
    """Those in the matrix products, without Winograd's transforms."""
    if method.algorithm != _native.Algorithm.winograd:
        return problem.multiplications()
    count = problem.batch * problem.groups * problem.sources * problem.targets
    for axis, tile in ((problem.y, method.y), (problem.x, method.x)):
        count *= _count_tiles(axis, tile) * tile[0] * _ceil_div(axis.taps, tile[1])
    return count


def _count_segments(problem: Problem, method: Method) -> int:
    return _ceil_div(problem.y.taps, method.y[1]) * _ceil_div(problem.x.taps, method.x[1])


def _count_tiles(axis: Axis, tile: Tile) -> int:
    whole, rest = divmod(axis.output, (tile[0] - tile[1] + 1) * axis.dilation)
    return whole * axis.dilation + min(rest, axis.dilation)


def _ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)
