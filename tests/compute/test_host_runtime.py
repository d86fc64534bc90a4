"""The CPU's launches among threads, processes and other kernels."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import fulltilt as ft
from fulltilt.errors import InputError
from fulltilt.hardware.cores import available_cores

KERNELS = Path(__file__).parent / "kernels"
# It gives up in the end, so that a failure is no hang.
MEET = """
__global__ void meet(int* arrived, int* met) {
  atomicAdd(arrived, 1);
  for (long long i = 0; i < 2000000000 && atomicAdd(arrived, 0) < 2; ++i) {}
  met[blockIdx.x] = atomicAdd(arrived, 0) == 2;
}
"""
IN_A_FORKED_CHILD = """
import os, sys, numpy as np, fulltilt as ft
def blocks_meet():
    _, met = ft.Kernel(sys.argv[1], device="cpu")(np.zeros(1, "i"), np.zeros(2, "i"), grid=2, block=1)
    return ft.gather(met).all()
assert blocks_meet()
if os.fork() == 0:
    os._exit(0 if blocks_meet() else 1)
assert os.wait()[1] == 0 and blocks_meet()
"""


@pytest.mark.skipif(available_cores() < 2, reason="there is one core")
def test_blocks_run_at_the_same_time_also_after_a_fork(python):
    result = python("-c", IN_A_FORKED_CHILD, MEET)
    assert result.status == 0, result.err


def test_python_runs_during_a_launch():
    meet, arrived = ft.Kernel(MEET, device="cpu"), ft.to_device(np.zeros(1, np.int32), "cpu")
    together = threading.Barrier(2)

    def launch(_):
        together.wait()
        return ft.gather(meet(arrived, np.zeros(1, np.int32), grid=1, block=1)[1]).item()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(launch, range(2))) == [1, 1]


@pytest.mark.parametrize("check", [False, True])
def test_threads_share_a_kernel(check):
    reverse = ft.Kernel(KERNELS / "cooperation.cu", "reverse_some", device="cpu", check=check)

    def launch(n):
        values = np.arange(200 * n, dtype=np.int32).reshape(200, n)
        np.testing.assert_array_equal(ft.gather(reverse(values, n, grid=200, block=n + 3)), values[:, ::-1])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(launch, range(1, 200, 5)))


def test_each_kernel_has_its_own_constants():
    def total(kernel):
        return ft.gather(kernel(np.ones(1, np.float32), np.zeros(1, np.float32), 1, 1, grid=1, block=(8, 8))).item()

    first, second = (ft.Kernel(KERNELS / "stencil.cu", device="cpu") for _ in range(2))
    first.set_constant("weights", [1] * 9)
    second.set_constant("weights", [2])
    assert (total(first), total(second)) == (9, 2)
    del first
    gc.collect()
    assert (total(ft.Kernel(KERNELS / "stencil.cu", device="cpu")), total(second)) == (0, 2)


def test_a_grid_of_more_threads_than_an_int_counts():
    source = """__global__ void last(unsigned* out) {
      if (blockIdx.x == gridDim.x - 1) out[threadIdx.x] = blockIdx.x * blockDim.x + threadIdx.x; }"""
    out = ft.Kernel(source, device="cpu")(np.zeros(1000, np.uint32), grid=2_147_484, block=1000)
    assert ft.gather(out).tolist() == list(range(2_147_483_000, 2_147_484_000))


def test_printf_is_flushed_by_the_launch(capfd):
    ft.Kernel(KERNELS / "language.cu", "greet", device="cpu")(5, grid=2, block=4)
    assert capfd.readouterr().out == "thread 2 has 2.5\n"


def test_a_const_constant_is_not_set():
    source = "__constant__ const int fixed[1] = {4};\n__global__ void k(int* out) { *out = fixed[0]; }"
    kernel = ft.Kernel(source, device="cpu")
    with pytest.raises(InputError, match="fixed"):
        kernel.set_constant("fixed", [5])
    assert ft.gather(kernel(np.zeros(1, np.int32), grid=1, block=1)) == 4
