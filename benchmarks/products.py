"""Times `@` on each device against calling the library under it. The goal is to be within 5% of the library.

Both get the same matrices, already on the device, allocate their result and wait for it. They take turns, and the
figure is the median of each turn's ratio. The direct call to CLBlast needs its binding: pip install pyclblast
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from machine import print_row

import fulltilt as ft
from fulltilt.compute.array import DeviceArray
from fulltilt.compute.backends.base import Backend, Native
from fulltilt.errors import InputError

GOAL = 1.05


def library_product(backend: Backend) -> Callable[[Native, Native], Native]:
    if backend.kind == "cpu":
        return np.matmul
    if backend.kind == "cuda":
        backend.cupy.cuda.Device(backend.index).use()
        return backend.cupy.matmul

    import pyclblast
    from pyopencl.array import empty_like

    def gemm(left: Native, right: Native) -> Native:
        result, size = empty_like(left), len(left)
        pyclblast.gemm(backend.queue, size, size, size, left, right, result, a_ld=size, b_ld=size, c_ld=size)
        return result

    return gemm


def seconds(run: Callable[[], object], backend: Backend) -> float:
    start = time.perf_counter()
    result = run()
    backend.synchronize()
    elapsed = time.perf_counter() - start
    del result
    return elapsed


def compare(device: str, dtype: str, size: int, turns: int) -> bool:
    matrices = np.random.default_rng(0).standard_normal((2, size, size)).astype(dtype)
    left, right = (ft.to_device(matrix, device) for matrix in matrices)
    backend = left.backend
    ours, theirs = (lambda: left @ right), partial(library_product(backend), left.native, right.native)

    expected = np.matmul(*matrices.astype("float64"))
    for product in (ours(), DeviceArray(backend, theirs())):
        np.testing.assert_allclose(ft.gather(product), expected, rtol=0, atol=4 * size * np.finfo(dtype).eps)

    times: dict[Callable[[], object], list[float]] = {ours: [], theirs: []}
    for turn in range(turns):
        for run in (ours, theirs) if turn % 2 else (theirs, ours):
            times[run].append(seconds(run, backend))
    ratio = float(np.median(np.divide(times[ours], times[theirs])))
    milliseconds = [f"{1000 * statistics.median(spent):.1f}" for spent in times.values()]
    verdict = "met" if ratio <= GOAL else "missed"
    print_row(f"{device} ({backend.device.name})", dtype, *milliseconds, f"{ratio:.3f}", verdict)
    return ratio <= GOAL


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", action="append", help="may be repeated; by default, every device")
    parser.add_argument("--dtype", action="append", choices=["float32", "float64"], help="by default, both")
    parser.add_argument("--size", type=int, default=2048)
    parser.add_argument("--turns", type=int, default=20)
    options = parser.parse_args()

    print_row("Device", "Type", "`@`, ms", "Library, ms", "Ratio", "Goal", heading=True)
    outcomes = []
    for device in options.device or [found.id for found in ft.devices()]:
        for dtype in options.dtype or ["float32", "float64"]:
            try:
                outcomes.append(compare(device, dtype, options.size, options.turns))
            except (ImportError, InputError) as error:
                print_row(device, dtype, "", "", "", f"not measured: {error}")
    return 0 if outcomes and all(outcomes) else 1


if __name__ == "__main__":
    raise SystemExit(main())
