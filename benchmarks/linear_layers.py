"""Times a linear layer's three matrix products, by our own multiplier in floats, against PyTorch's.

Both write into memory that is already there. They take turns, and the figure is the median of each turn's ratio. Large
operands change from turn to turn, so that they come from memory, as they do in a model.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from machine import describe_machine, print_row

from fulltilt.engine.graph.symbols import Scope
from fulltilt.engine.ops.methods import DIRECT, Goal, plain_problem
from fulltilt.engine.ops.multiplying import multiply
from fulltilt.engine.plans import steps
from fulltilt.engine.plans.arrays import empty
from fulltilt.engine.plans.assembly import assemble

SHAPES = (
    "512x768x3072 512x3072x768 1024x384x1536 1024x256x256 12544x48x192 50x3136x1024 256x256x256 128x128x128 64x64x64"
)
ROTATED_FLOATS = 16_000_000
MULTIPLICATIONS_IN_A_TURN = 50_000_000  # at least

Run = Callable[[], object]


def products(rows: int, inputs: int, outputs: int) -> list[tuple[Run, Run]]:
    """PyTorch's and ours, for the output, the input's gradient and the weight's."""
    x, weight, upstream = torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(rows, outputs)
    problem, pairs = plain_problem(rows, inputs, outputs), []
    for goal, left, right, operands in (
        (Goal.targets, x, weight.t(), [x, weight]),
        (Goal.sources, upstream, weight, [upstream, weight]),
        (Goal.weights, upstream.t(), x, [upstream, x]),
    ):
        out = torch.empty(left.shape[0], right.shape[1])
        first, second, result = arrays = [empty(each.shape) for each in (*operands, out)]
        with Scope([]).active() as scope, steps.collecting() as made:
            multiply(problem, goal, DIRECT, (first, second), result)
            plan = assemble(made, arrays, [], problem.multiplications())
        ours = partial(plan.run, scope.calculation().evaluate([]), [*operands, out], None, None)
        ours()
        torch.testing.assert_close(out, left @ right, rtol=0, atol=1e-5 * float(out.abs().max()))
        pairs.append((partial(torch.mm, left, right, out=out), ours))
    return pairs


def seconds(run: Run, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats


def compare(rows: int, inputs: int, outputs: int, turns: int) -> None:
    work = rows * inputs * outputs
    repeats = max(1, MULTIPLICATIONS_IN_A_TURN // work)
    copies = 1 if repeats > 1 else max(1, ROTATED_FLOATS // (rows * inputs + inputs * outputs + rows * outputs))
    layers = [products(rows, inputs, outputs) for _ in range(copies)]
    cells = []
    for product in range(3):
        times: tuple[list[float], list[float]] = [], []
        for call in range(2 * turns):
            side = (call + call // 2) % 2
            times[side].append(seconds(layers[call % copies][product][side], repeats))
        ratio = statistics.median(theirs / ours for theirs, ours in zip(*times, strict=True))
        cells.append(f"{ratio:.2f}x ({2e-9 * work / min(times[1]):.0f})")
    print_row(f"{rows} x {inputs} x {outputs}", *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=SHAPES.split(), metavar="ROWSxINPUTSxOUTPUTS")
    parser.add_argument("--turns", type=int, default=60)
    options = parser.parse_args()

    print(describe_machine(), end="\n\nSpeed-up over PyTorch, and in brackets the GFLOP/s of our best turn.\n\n")
    print_row("Rows x inputs x outputs", "Forward", "Input gradient", "Weight gradient", heading=True)
    for shape in options.shapes:
        rows, inputs, outputs = map(int, shape.split("x"))
        compare(rows, inputs, outputs, options.turns)


if __name__ == "__main__":
    main()
