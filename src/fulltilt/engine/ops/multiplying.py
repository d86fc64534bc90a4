"""The steps of a layer's three products, by any method. Operands and results are dense, with the channels last."""

from dataclasses import replace

from fulltilt._native import Kernel
from fulltilt.engine import extension
from fulltilt.engine.graph.shapes import channels_last
from fulltilt.engine.graph.terms import load
from fulltilt.engine.ops.methods import Goal, Method, Problem
from fulltilt.engine.plans import steps
from fulltilt.engine.plans.arrays import Array, empty
from fulltilt.engine.plans.steps import Written


def multiply(
    problem: Problem,
    goal: Goal,
    method: Method,
    operands: tuple[Array, Array],
    out: Array,
    bias: Array | None = None,
    went_direct: Array | None = None,
) -> None:
    """The operands are the source or the target, and the weight. For the weights they are the target and the source.

    With `went_direct`, Winograd checks the magnitudes and says there whether it gave way. The weights' product then
    does likewise.
    """
    if method.half is not None:
        _in_halves(problem, goal, method, operands, out, bias)
    elif goal is Goal.weights:
        shape = problem.native(not out.is_contiguous())
        steps.call(Kernel.weight_gradient, shape, method.native(), operands, Written(out), went_direct)
    else:
        kernel = Kernel.convolve if goal is Goal.targets else Kernel.input_gradient
        settings = problem.native(not operands[1].is_contiguous()), method.native(went_direct is not None)
        moments = [None] * (goal is Goal.targets)
        step = steps.call(kernel, settings, operands, bias, Written(out), Written(went_direct), moments)
        out.buffer.convolution = (step, problem.groups * problem.targets) if moments else None


def moments_of(x: Array) -> Array | None:
    """For a batch norm. If a convolution of this plan makes `x`, that is asked to take them on the way."""
    step, channels = x.buffer.convolution or (None, 0)
    if step is None or x.shape[1] != channels or x.numel() != x.buffer.size or not x.is_in(channels_last(x.dim())):
        return None
    if step.words[-1] is None:
        step.words[-1] = doubles = empty((channels, 4))
        step.writes.append(doubles.buffer)
    moments: Array = step.words[-1]
    return moments


def _in_halves(
    problem: Problem, goal: Goal, method: Method, operands: tuple[Array, Array], out: Array, bias: Array | None
) -> None:
    """For a plain matrix product. The processor's unit for 16-bit floats adds in float32, and rounds the result."""
    assert method.half is not None
    left = _matrix(steps.narrowed(operands[0], method.half), problem.pixels())
    right = _matrix(
        steps.narrowed(operands[1], method.half), left.shape[0] if goal is Goal.weights else problem.targets
    )
    left = left.transpose(0, 1) if goal is Goal.weights else left
    right = right.transpose(0, 1) if goal is Goal.targets else right
    result = empty((left.shape[0], right.shape[1]), dtype=method.half)
    sides = [(each, each.shape, each.strides) for each in (left, right)]
    element = extension.DTYPES.index(method.half)
    steps.call(Kernel.multiply_halves, element, sides, (Written(result), result.shape, result.strides))
    steps.store(load(result) + load(bias.expand(result.shape)) if bias else load(result), _matrix(out, left.shape[0]))


def _matrix(dense: Array, rows: int) -> Array:
    columns = dense.numel() // rows
    return replace(dense, shape=(rows, columns), strides=(columns, 1))
