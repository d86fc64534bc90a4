"""Users' own kernels: CUDA C on the CPU against NumPy, and what a launch costs.

python benchmarks/user_kernels.py
"""

import statistics
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
from machine import describe_machine, print_row

import fulltilt as ft
from fulltilt.compute.devices import backend_for

KERNELS = Path(__file__).resolve().parents[1] / "tests" / "compute" / "kernels"
VALUES = 10_000_000
SIDE = 512
ROUNDS = 15
MOST_TIMES_NUMPY = 2
MOST_LAUNCH_MICROSECONDS = 50
OPENCL_ADD = """
__kernel void vector_add(__global const float* a, __global const float* b, __global float* c, int n) {
  int i = get_global_id(0);
  if (i < n) c[i] = a[i] + b[i];
}
"""

Call = Callable[[], object]
random = np.random.default_rng(0)


def seconds(*calls: Call, repeats: int = 1) -> list[float]:
    """The median of each, taken in turns so that a busy spell slows them all."""
    rounds = [[timeit.timeit(call, number=repeats) / repeats for call in calls] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def on_cpu(file: str, name: str | None, *arguments: object, check: bool = False, **shape: object) -> Call:
    kernel = ft.Kernel(KERNELS / file, name, device="cpu", check=check)
    placed = [ft.to_device(each, "cpu") if isinstance(each, np.ndarray) else each for each in arguments]
    return lambda: kernel(*placed, **shape)


def vector_add(n: int, check: bool = False) -> tuple[Call, Call]:
    a, b, out = random.random((3, n), np.float32)
    ours = on_cpu("vector_add.cu", None, a, b, out.copy(), n, grid=-(-n // 256), block=256, check=check)
    np.testing.assert_array_equal(ft.gather(ours()), a + b)
    return ours, lambda: np.add(a, b, out=out)


def tiled_product() -> tuple[Call, Call]:
    a, b, out = random.random((3, SIDE, SIDE), np.float32)
    ours = on_cpu("matrix_product.cu", None, a, b, out.copy(), *[SIDE] * 3, grid=(SIDE // 16,) * 2, block=(16, 16))
    np.testing.assert_allclose(ft.gather(ours()), a @ b, rtol=1e-5)
    return ours, lambda: np.matmul(a, b, out=out)


def tree_sum() -> tuple[Call, Call]:
    values, grid = random.random(VALUES), -(-VALUES // 512)
    shape = {"grid": grid, "block": 256, "shared_bytes": 2048}
    ours = on_cpu("reduction.cu", "tree_sum<double>", values, np.zeros(grid), VALUES, **shape)
    np.testing.assert_allclose(ft.gather(ours()).sum(), values.sum())
    return ours, values.sum


def shuffle_sum() -> tuple[Call, Call]:
    values = random.random(VALUES, np.float32)
    ours = on_cpu("reduction.cu", "shuffle_sum", values, np.zeros(1, np.float32), VALUES, grid=1024, block=256)
    np.testing.assert_allclose(ft.gather(ours()), values.sum(dtype=float), rtol=1e-5)
    return ours, values.sum


def opencl_add(n: int) -> tuple[Call, Call]:
    """Both wait for the result, and PyOpenCL is told the scalar's type, which is its fast way."""
    import pyopencl

    a, b = random.random((2, n), np.float32)
    arrays = [ft.to_device(each, "opencl:0") for each in (a, b, 0 * a)]
    kernel, queue = ft.Kernel(OPENCL_ADD, device="opencl:0"), backend_for("opencl:0").queue
    np.testing.assert_array_equal(ft.gather(kernel(*arrays, n, grid=1, block=n)), a + b)
    raw = pyopencl.Program(queue.context, OPENCL_ADD).build().vector_add
    raw.set_scalar_arg_dtypes([None, None, None, np.int32])
    buffers = [pyopencl.Buffer(queue.context, pyopencl.mem_flags.COPY_HOST_PTR, hostbuf=each) for each in (a, b, a)]
    return (
        lambda: (kernel(*arrays, n, grid=1, block=n), queue.finish()),
        lambda: (raw(queue, (n,), (n,), *buffers, n), queue.finish()),
    )


def main() -> None:
    print(describe_machine(), end="\n\n")
    print_row("CUDA C on the CPU", "Kernel, ms", "NumPy, ms", "Ratio", heading=True)
    ratios = []
    for name, calls in [
        (f"Vector add, {VALUES:,} floats", lambda: vector_add(VALUES)),
        (f"Tree reduction, {VALUES:,} doubles", tree_sum),
        (f"Shuffle reduction, {VALUES:,} floats", shuffle_sum),
        (f"Vector add with check=True, {VALUES // 10:,} floats", lambda: vector_add(VALUES // 10, check=True)),
        (f"Tiled product, {SIDE}x{SIDE}", tiled_product),  # last, as BLAS's threads spin for a while
    ]:
        # Not in turns, for the same reason.
        ours, numpy = (seconds(call)[0] for call in calls())
        ratios.append(ours / numpy)
        print_row(name, f"{ours * 1e3:.2f}", f"{numpy * 1e3:.2f}", f"{ratios[-1]:.2f}")

    print()
    print_row("A launch of 256 threads", "Kernel, µs", "Directly, µs", "Added, µs", heading=True)
    launches = {"CPU, against np.add": vector_add(256)}
    if any(device.id == "opencl:0" for device in ft.devices()):
        launches["OpenCL, against PyOpenCL"] = opencl_add(256)
    added = []
    for name, pair in launches.items():
        ours, direct = (1e6 * each for each in seconds(*pair, repeats=300))
        added.append(ours - direct)
        print_row(name, f"{ours:.1f}", f"{direct:.1f}", f"{added[-1]:.1f}")

    if ratios[0] > MOST_TIMES_NUMPY or max(added) > MOST_LAUNCH_MICROSECONDS:
        raise SystemExit(f"Missed a target: {MOST_TIMES_NUMPY}x NumPy, or {MOST_LAUNCH_MICROSECONDS} µs for a launch.")


if __name__ == "__main__":
    main()
