"""Times single kernels against their floor on this machine.

The floor is the longer of two times: the multiplications that the chosen algorithm needs, at the rate of a matrix
product of the best shape, and the bytes that must be read and written, at the rate of a pass in place over 256 MB.
Work that fits a cache can beat it.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from machine import describe_machine, print_row
from torch import Tensor

from fulltilt._native import Norm, Pool
from fulltilt.engine.graph.shapes import channels_last
from fulltilt.engine.graph.symbols import Scope
from fulltilt.engine.graph.values import Graph, Value
from fulltilt.engine.lazy.attaching import Run, attach
from fulltilt.engine.lazy.pieces import Piece
from fulltilt.engine.ops.activations import RELU
from fulltilt.engine.ops.base import Op
from fulltilt.engine.ops.choosing import choose_method
from fulltilt.engine.ops.convolution import Convolve
from fulltilt.engine.ops.dropout import Dropout
from fulltilt.engine.ops.epilogue import Epilogue
from fulltilt.engine.ops.linear import Linear
from fulltilt.engine.ops.methods import Goal, count_multiplications
from fulltilt.engine.ops.norms import Normalisation
from fulltilt.engine.ops.pools import WindowPool
from fulltilt.engine.ops.product import Product
from fulltilt.engine.update import update

Case = tuple[str, Callable[[], object], int, int]  # name, what to time, multiplications, floats moved

REPEATS = 20


def best_seconds(run: Callable[[], object]) -> float:
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def activations(*shape: int) -> Tensor:
    return torch.empty_permuted(shape, channels_last(len(shape))).normal_()


def compiled(op: Op, *inputs: Tensor | None) -> Callable[[], Tensor]:
    """Runs the op's plan on these inputs. Its result stays in the kernels' layout."""
    values = [None if x is None else Value(x.shape, x.dtype, x.requires_grad, x.stride()) for x in inputs]
    with Scope([]).active() as scope, Graph(True).active() as graph:
        output = op(*values)
        piece = Piece(graph.nodes[:], [output], [output] * output.requires_grad, [], {})
    given, numbers = [x for x in inputs if x is not None], scope.calculation().evaluate([])
    assert numbers is not None

    def run() -> Tensor:
        made: list[Tensor] = piece.plan.run(numbers, given, None, None)
        if piece.sources:
            attach(piece, Run(numbers, [], None, None, False), given, made)
        return made[0]

    return run


def checked(op: Op, *inputs: Tensor | None) -> Tensor:
    output = compiled(op, *inputs)()
    torch.testing.assert_close(output, op.reference(*inputs), rtol=1e-3, atol=1e-4 * float(output.detach().abs().max()))
    return output


def backward(output: Tensor, wanted: Tensor) -> Callable[[], object]:
    return partial(torch.autograd.grad, output, wanted, activations(*output.shape), retain_graph=True)


def product_cases(name: str, op: Product, x: Tensor, weight: Tensor, first_layer: bool = False) -> Iterator[Case]:
    problem = op.measure(x.shape, weight.shape).problem
    work = count_multiplications(problem, choose_method(problem, Goal.targets))
    floats = x.numel() + weight.numel() + checked(op, x, weight, None).numel()
    yield f"{name}: forward", compiled(op, x, weight, None), work, floats
    if not first_layer:
        leaf = x.detach().requires_grad_()
        yield f"{name}: input gradient", backward(compiled(op, leaf, weight, None)(), leaf), work, floats
    leaf = weight.detach().requires_grad_()
    yield f"{name}: weight gradient", backward(compiled(op, x, leaf, None)(), leaf), work, floats


def convolution_cases(name: str, shape: tuple[int, ...], filters: tuple[int, ...], stride: int = 1) -> Iterator[Case]:
    dims = len(shape) - 2
    op = Convolve((stride,) * dims, (filters[-1] // 2,) * dims, (1,) * dims, shape[1] // filters[1])
    return product_cases(name, op, activations(*shape), torch.randn(filters), first_layer=shape[1] <= 3)


def epilogue_cases(name: str, epilogue: Epilogue, shape: tuple[int, ...]) -> Iterator[Case]:
    x = activations(*shape).requires_grad_()
    inputs = x, torch.ones(shape[1]), torch.zeros(shape[1]), None, None, None
    output = checked(epilogue, *inputs)
    # The statistics need a pass of their own, in each direction.
    yield f"{name}: forward", compiled(epilogue, *inputs), 0, 2 * x.numel() + output.numel()
    yield f"{name}: backward", backward(output, x), 0, 2 * x.numel() + 3 * output.numel()


def cases() -> Iterator[Case]:
    yield from convolution_cases("3x3, 64 channels, 32x32", (64, 64, 32, 32), (64, 64, 3, 3))
    yield from convolution_cases("3x3, 512 channels, 4x4", (16, 512, 4, 4), (512, 512, 3, 3))
    yield from convolution_cases("5x5, 32 to 64 channels", (50, 32, 14, 14), (64, 32, 5, 5))
    yield from convolution_cases("1-D, 5 taps", (32, 128, 140), (256, 128, 5))
    yield from convolution_cases("3x3, stride 2", (16, 128, 16, 16), (256, 128, 3, 3), 2)
    yield from convolution_cases("7x7 first layer", (16, 3, 128, 128), (64, 3, 7, 7), 2)
    yield from convolution_cases("1x1", (32, 128, 24, 24), (128, 128, 1, 1))
    yield from convolution_cases("3x3 depthwise", (32, 128, 48, 48), (128, 1, 3, 3))
    yield from product_cases("Linear, 50 rows", Linear(), torch.randn(50, 3136), torch.randn(1024, 3136))
    yield from product_cases("Linear, 32 outputs", Linear(), torch.randn(20000, 784), torch.randn(32, 784), True)
    norm, pool = Normalisation(Norm.batch, 1e-5), WindowPool(Pool.max, (2, 2), (2, 2), (0, 0), (1, 1), False)
    yield from epilogue_cases("Batch norm + ReLU", Epilogue(norm, activation=RELU), (128, 64, 32, 32))
    yield from epilogue_cases(
        "Batch norm + ReLU + max pool", Epilogue(norm, activation=RELU, pool=pool), (128, 64, 32, 32)
    )
    weights = torch.nn.Parameter(torch.randn(8_000_000))
    yield "Dropout", compiled(Dropout(0.5), weights.detach(), torch.tensor(0)), 0, 2 * weights.numel()
    weights.grad = torch.randn_like(weights)
    yield "Adam", partial(update, torch.optim.Adam([weights])), 0, 7 * weights.numel()


def main() -> None:
    print(describe_machine(), end="\n\n")
    square = compiled(Convolve((1,), (0,), (1,), 1), activations(1, 256, 8192), torch.randn(256, 256, 1), None)
    large = activations(1000, 64_000)
    print_row("Kernel", "ms", "Floor, ms", "Set by", "Share of the floor's speed", heading=True)
    for name, run, multiplications, floats in cases():
        # Measured beside each kernel, since a shared machine's speed drifts.
        multiply_rate, float_rate = (
            256 * 256 * 8192 / best_seconds(square),
            2 * large.numel() / best_seconds(large.neg_),
        )
        seconds = best_seconds(run)
        bounds = [
            (multiplications / multiply_rate, f"{2 * multiply_rate / 1e9:.0f} GFLOP/s"),
            (floats / float_rate, f"{4 * float_rate / 1e9:.0f} GB/s"),
        ]
        floor, bound = max(bounds)
        print_row(name, f"{1e3 * seconds:.2f}", f"{1e3 * floor:.2f}", bound, f"{floor / seconds:.0%}")


if __name__ == "__main__":
    main()
