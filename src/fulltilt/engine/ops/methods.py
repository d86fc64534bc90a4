"""Chooses a convolution's algorithm, by estimating each one's cycles from the shape and the vector width."""

from collections.abc import Iterator
from typing import NamedTuple

from fulltilt import _native
from fulltilt.engine.ops.geometry import Axis

Tile = tuple[int, int]  # (points, taps), as in csrc/api.h
UNTRANSFORMED: Tile = (1, 1)
WIDEST_NARROW_GROUP = 16
IN_INTEGERS = " in 16-bit integers"  # for `explain`

# Cycles per vector, fitted to timings of single layers.
MULTIPLY, COPY, PACK, TRANSFORM = 0.55, 1.5, 12.0, 5.0
# Rounding a value, and scaling a sum back, in multiplications of floats.
ROUNDING, RESCALING = 8.0, 10.0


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

    def multiplications(self) -> int:
        pixels = self.batch * self.y.output * self.x.output
        return pixels * self.groups * self.sources * self.targets * self.y.taps * self.x.taps


class Method(NamedTuple):
    algorithm: _native.Algorithm
    y: Tile = UNTRANSFORMED
    x: Tile = UNTRANSFORMED

    def native(self, checks_magnitudes: bool = False, in_integers: bool = False) -> tuple[object, ...]:
        """The fields of the kernels' `Method`."""
        return self.algorithm, *self.y, *self.x, checks_magnitudes, in_integers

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


def choose_method(problem: Problem, lanes: int) -> Method:
    return min(possible_methods(problem, lanes), key=lambda method: estimate_cycles(problem, method, lanes))


def estimate_cycles(problem: Problem, method: Method, lanes: int) -> float:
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


def pays_to_round(rows: int, depth: int, columns: int) -> bool:
    """Whether a matrix product is quicker in integers, where those multiply twice as fast as floats."""
    return 0.5 + ROUNDING / min(rows, 1024) + ROUNDING / min(columns, 512) + RESCALING / min(depth, 1024) < 0.9


def gains_from_integers(problem: Problem, method: Method, of_weights: bool = False) -> bool:
    """For the product that gives the problem's targets, or its weights' gradient."""
    batch, _, sources, targets, y, x = problem
    if method.algorithm == _native.Algorithm.direct:
        pixels, window = batch * y.output * x.output, y.taps * x.taps * sources
        return (
            pays_to_round(targets, min(pixels, 256), window) if of_weights else pays_to_round(pixels, window, targets)
        )
    if method == DEPTHWISE:
        return False
    # The blocks of csrc/kernels/winograd.cpp.
    tiles = batch * _count_tiles(y, method.y) * _count_tiles(x, method.x)
    depth, width = min(sources * _count_segments(problem, method), 128), min(targets, 128)
    if of_weights:  # floats add to their sums after few tiles too, so rescaling costs less than elsewhere
        return pays_to_round(width, 2 * tiles, depth)
    return pays_to_round(tiles, depth, width)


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
