"""A kernel that goes wrong on the CPU raises KernelError, and leaves Python standing."""

import functools

import numpy as np
import pytest

import fulltilt as ft
from fulltilt.errors import KernelError

# One kernel has all the mistakes, which spares compiling each.
MISTAKES = """\
#include <assert.h>
#include <string.h>
__constant__ float table[4];
__device__ int descend(int n) { volatile int frame[64]; frame[n & 63] = n; return descend(n + 1) + frame[0]; }
__device__ __noinline__ int forgetful(int n) { if (n > 0) return n; }

__global__ void mistaken(const float* in, float* out, int mistake, long long at) {
  __shared__ float tile[8];
  extern __shared__ float dynamic[];
  float local[4] = {}, *through = tile;
  if (mistake == 20) { if (threadIdx.x % 2) __syncthreads();
    __syncthreads(); }
  if (mistake == 21) { if (threadIdx.x < 2) __syncwarp(); __syncthreads(); }
  if (mistake == 22) through[threadIdx.x - 1] = 1;
  if (threadIdx.x != 3 || blockIdx.y != 1) return;
  out[0] = 5;
  switch (mistake) {
    case 0: out[at] = 1; break;
    case 1: out[1] = in[at]; break;
    case 2: through[at] = 1; break;
    case 3: dynamic[at] = 1; break;
    case 4: local[at] = 1; out[1] = local[0]; break;
    case 5: out[1] = table[at]; break;
    case 6: atomicAdd(out + at, 1.f); break;
    case 7: memset(out, 0, at); break;
    case 8: *(float4*)(out + at) = make_float4(1, 2, 3, 4); ((float4*)(out + at))->x = 0; break;
    case 9: const_cast<float*>(in)[at] = 1; break;
    case 10: *(float*)at = 1; break;
    case 11: out[1] = descend(0); break;
    case 12: out[1] = 7 / at; break;
    case 13: assert(at > 0); break;
    case 14: out[1] = forgetful(at); break;
    case 15: out[1] = __shfl_sync(1, 1.f, 0); break;
    case 16: out[1] = tile[0]; break;
    case 17: out[1] = (-2147483647 - 1) / int(at); break;
    case 18: out[1] = in[0]; break;
  }
}
"""
WHO = "thread (3, 0, 0) of block (0, 1, 0)"


@functools.cache
def mistaken(check):
    return ft.Kernel(MISTAKES, device="cpu", check=check)


def run(mistake, at=0, check=True, arrays=None):
    arrays = arrays or (np.ones(6, np.float32), np.zeros(10, np.float32))
    return ft.gather(mistaken(check)(*arrays, mistake, at, grid=(1, 2), block=8, shared_bytes=12))


def complaint(*arguments, **options):
    with pytest.raises(KernelError) as caught:
        run(*arguments, **options)
    return str(caught.value)


@pytest.mark.parametrize("at", [-1, 10, 11, 1024, -(2**31), 2**31 - 1, 2**32 - 1])
def test_a_write_near_or_far_names_the_argument_the_index_and_the_thread(at):
    assert f"{WHO} wrote out of bounds at out[{at}], and `out` has 10 elements" in complaint(0, at)


@pytest.mark.parametrize(
    ("mistake", "valid", "wrong", "words"),
    [
        (0, 9, 2**58, "far from every argument"),
        (1, 5, 6, "read out of bounds at in[6], and `in` has 6 elements"),
        (2, 7, 8, "wrote out of bounds at tile[8]"),
        (2, 0, -1, "wrote out of bounds at tile[-1]"),
        (3, 2, 3, "byte 12 of the dynamic shared memory, with shared_bytes=12"),
        (4, 3, 4, "indexed an array out of bounds, with 4.\n    case 4: local[at] = 1;"),
        (5, 3, -2, "indexed an array out of bounds, with -2.\n    case 5:"),
        (6, 9, 10, "out of bounds at out[10]"),
        (7, 40, 41, "wrote out of bounds at out[10]"),
        (8, 4, 8, "wrote out of bounds at out[10]"),
        (8, 4, 1, "misaligned"),
        (17, 1, -1, "the most negative integer by -1"),
    ],
)
def test_the_last_valid_access_passes_and_the_next_does_not(mistake, valid, wrong, words):
    assert words in complaint(mistake, wrong)
    run(mistake, valid)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [(9, "wrote to in[0], and `in` is const"), (10, "null pointer"), (11, "out of stack"), (22, "tile[4294967295]")],
)
def test_what_would_crash_is_reported(mistake, words):
    assert words in complaint(mistake)


def test_null_and_empty_arrays_are_named():
    out = np.zeros(2, np.float32)
    assert "read in[3], and `in` is a null pointer" in complaint(1, 3, arrays=(None, out))
    assert "in[0], and `in` has 0 elements" in complaint(1, 0, arrays=(out[:0], out))


def test_a_failed_launch_changes_nothing():
    out = ft.to_device(np.zeros(10, np.float32), "cpu")
    complaint(0, 10, arrays=(None, out))
    assert not ft.gather(out).any()


def test_an_array_passed_twice_is_still_one_array():
    both = ft.to_device(np.zeros(3, np.float32), "cpu")
    assert run(18, arrays=(both, both)).tolist() == [5, 5, 0]


def test_shared_memory_starts_as_nan():
    run(2, 0)
    assert np.isnan(run(16)[1])


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize(
    ("mistake", "line", "words"),
    [
        (12, 30, f"{WHO} divided an integer by zero"),
        (13, 31, f"{WHO} failed the assertion `at > 0`"),
        (14, 5, "without returning a value"),
        (15, 33, "leaves out its own lane"),
        (20, 11, "others of its block at the one on line 12"),
        (21, 13, "deadlock: it waits for the lanes in the mask 0xffffffff"),
    ],
)
def test_faults_that_need_no_checking_show_their_line(check, mistake, line, words):
    message = complaint(mistake, check=check)
    assert message.startswith(f"<source>:{line}: in mistaken")
    assert words in message
    assert MISTAKES.splitlines()[line - 1].strip() in message
    assert run(0, 2, check=check)[:3].tolist() == [5, 0, 1]


def test_a_fault_in_plain_loops_on_any_core_names_its_thread():
    source = "__global__ void invert(int* x) { int i = blockIdx.x * blockDim.x + threadIdx.x; x[i] = 60 / x[i]; }"
    invert = ft.Kernel(source, device="cpu")
    for block in (0, 1234, 3999):
        values = np.full((4000, 100), 5, np.int32)
        assert (ft.gather(invert(values, grid=4000, block=100)) == 12).all()
        values[block, 42] = 0
        with pytest.raises(KernelError, match=rf"thread \(42, 0, 0\) of block \({block}, 0, 0\) divided"):
            invert(values, grid=4000, block=100)
