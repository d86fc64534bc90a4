"""One suite over the back ends: what a call checks, and where its results go."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import fulltilt as ft
from fulltilt.errors import InputError, KernelError

CUDA = """
__global__ void axpy(float* y, const float* x, float a, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] += a * x[i];
}
__global__ void numbers(long long* whole, const float* unused, double* real,
                        unsigned char a, long long b, double c, float2 d) {
  whole[0] = a, whole[1] = b, real[0] = c, real[1] = d.x, real[2] = d.y;
}
__global__ void places(int* out) {
  int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  out[y * gridDim.x * blockDim.x + x] = 10 * blockIdx.x + blockIdx.y;
}
__global__ void reverse(float4* values) {
  extern __shared__ float4 kept[];
  kept[threadIdx.x] = values[threadIdx.x];
  __syncthreads();
  values[threadIdx.x] = kept[blockDim.x - 1 - threadIdx.x];
}
__constant__ float weights[3], odd[true ? 1 : 2];
__constant__ const float fixed = 1;
__global__ void weigh(float* out) { out[threadIdx.x] = weights[threadIdx.x]; }
"""
OPENCL = """
__kernel void axpy(__global float* y, __global const float* x, float a, int n) {
  int i = get_global_id(0);
  if (i < n) y[i] += a * x[i];
}
__kernel void numbers(__global long* whole, __constant float* unused, __global double* real,
                      uchar a, long b, double c, float2 d) {
  whole[0] = a, whole[1] = b, real[0] = c, real[1] = d.x, real[2] = d.y;
}
__kernel void places(__global int* out) {
  out[get_global_id(1) * get_global_size(0) + get_global_id(0)] = 10 * get_group_id(0) + get_group_id(1);
}
__kernel void reverse(__local float4* kept, __global float4* values) {
  int i = get_local_id(0);
  kept[i] = values[i];
  barrier(CLK_LOCAL_MEM_FENCE);
  values[i] = kept[get_local_size(0) - 1 - i];
}
"""
ONE = {"grid": 1, "block": 1}
X = np.arange(100, dtype=np.float32)


@pytest.fixture
def kernel(device):
    return lambda name: ft.Kernel(OPENCL if device.startswith("opencl") else CUDA, name, device=device)


def test_numpy_arrays_are_copied_whatever_their_strides(kernel, device):
    y = np.ones(100, ">f4")
    out = kernel("axpy")(y, X[::-1], 2, 100, grid=(7, 1), block=(16, 1))
    assert out.device == device
    np.testing.assert_array_equal(ft.gather(out), 1 + 2 * X[::-1])
    assert (y == 1).all()


def test_a_device_array_is_written_in_place_and_returned(kernel, device):
    y = ft.to_device(X, device)
    assert kernel("axpy")(y, ft.to_device(X, device), 0.5, np.int64(100), grid=1, block=128) is y
    np.testing.assert_array_equal(ft.gather(y), 1.5 * X)


def test_a_torch_tensor_is_written_in_place_and_autograd_knows(kernel, device):
    if device.startswith("opencl"):
        with pytest.raises(InputError, match=r"parameter y .* on cpu, but the kernel is on opencl:0"):
            kernel("axpy")(torch.ones(3), X, 1, 3, **ONE)
        return
    y = torch.zeros(101, device=device, requires_grad=True).exp()
    kernel("axpy")(y[1:], torch.tensor(X, device=device), 1, 100, grid=4, block=32)
    assert y.tolist() == [1, *(1 + X)]
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


def test_numbers_take_the_parameters_types_and_outputs_come_in_order(kernel):
    whole, real = kernel("numbers")(np.zeros(2, np.int64), None, np.zeros(3), 255.0, -(2**63), 1, 1 - 2j, **ONE)
    assert (ft.gather(whole).tolist(), ft.gather(real).tolist()) == ([255, -(2**63)], [1, 1, -2])


def test_grid_counts_blocks(kernel):
    out = kernel("places")(np.zeros((4, 15), np.int32), grid=(3, 2), block=(5, 2))
    rows, columns = np.indices((4, 15))
    np.testing.assert_array_equal(ft.gather(out), 10 * (columns // 5) + rows // 2)


def test_shared_bytes_and_vectors(kernel):
    out = kernel("reverse")(X.reshape(25, 4), grid=1, block=25, shared_bytes=400)
    np.testing.assert_array_equal(ft.gather(out), X.reshape(25, 4)[::-1])
    with pytest.raises(InputError, match=r"values .* multiple of 4"):
        kernel("reverse")(X[:99], **ONE, shared_bytes=16)


def test_empty_arrays_are_fine(kernel):
    assert kernel("axpy")(X[:0], X[:0], 1, 0, **ONE).shape == (0,)
    assert kernel("axpy")(X[:0], X[:0], 1, 0, grid=0, block=32).shape == (0,)


def test_wrong_calls_name_the_parameter_and_run_nothing(kernel, device):
    axpy, y = kernel("axpy"), ft.to_device(X.reshape(10, 10), device)
    for arguments, launch, words in [
        ((y, X), {}, r"axpy\(float\* y, const float\* x, float a, int n\) takes 4 arguments, not 2. Add a, n"),
        ((y, X, 1, 1, 1), {}, "not 5"),
        ((y, X.astype(np.float64), 1, 9), {}, "parameter x .* float32 values, not float64"),
        ((y, ft.to_device(np.arange(9), device), 1, 9), {}, "parameter x .* not int64"),
        ((y.T, X, 1, 9), {}, "parameter y .* contiguous"),
        ((y, [1.0], 1, 1), {}, "parameter x .* takes a device array"),
        ((y, X, X, 9), {}, "parameter a .* takes a number"),
        ((y, X, y.sum(), 9), {}, r"parameter a .* Pass int\(value\)"),
        ((y, X, "1", 9), {}, "parameter a .* takes a number"),
        ((y, X, 1e39, 9), {}, "parameter a .* holds"),
        ((y, X, 1, 2**31), {}, "parameter n .* -2147483648 to 2147483647"),
        ((y, X, 1, 2.5), {}, "parameter n .* whole number"),
        ((y, X, 1, float("nan")), {}, "parameter n .* whole number"),
        ((y, X, 1, 9), {"grid": 0}, "grid must be from"),
        ((y, X, 1, 9), {"grid": 2**31}, "grid must be from"),
        ((y, X, 1, 9), {"grid": 1.0}, "grid must be one to three whole numbers"),
        ((y, X, 1, 9), {"block": (1, 1, 1, 1)}, "block must be one to three"),
        ((y, X, 1, 9), {"block": (256, 256)}, "65,536 threads"),
        ((y, X, 1, 9), {"shared_bytes": 2**30}, "shared_bytes"),
    ]:
        with pytest.raises(InputError, match=words):
            axpy(*arguments, **ONE | launch)
    np.testing.assert_array_equal(ft.gather(y).ravel(), X)


def test_an_array_on_another_device_is_refused(kernel, device):
    if device == "cpu":
        pytest.skip("it needs a second device")
    with pytest.raises(InputError, match=f"parameter x .* on cpu, but the kernel is on {device}"):
        kernel("axpy")(X, ft.to_device(X, "cpu"), 1, 1, **ONE)


def test_constant_memory_is_set_checked_and_copied(kernel, device):
    if device.startswith("opencl"):
        with pytest.raises(InputError, match="pass the values to a __constant pointer"):
            kernel("axpy").set_constant("weights", [1])
        return
    weigh = kernel("weigh")
    weigh.set_constant("weights", [1, 2, 3])
    weigh.set_constant("weights", np.float32([7]))
    twins = [copy.deepcopy(weigh), pickle.loads(pickle.dumps(weigh))]
    weigh.set_constant("weights", 0)
    assert [ft.gather(each(X[:3], grid=1, block=3)).tolist() for each in [weigh, *twins]] == [
        [0, 2, 3],
        *[[7, 2, 3]] * 2,
    ]
    for name, values, words in [
        ("w", 1, "Choose from: weights"),
        ("fixed", 1, "declared const"),
        ("odd", 1, "cannot be worked out"),
        ("weights", X, "no room"),
        ("weights", np.ones(1), "float64"),
    ]:
        with pytest.raises(InputError, match=words):
            weigh.set_constant(name, values)


def test_a_compiler_error_shows_the_users_line(device, tmp_path):
    is_opencl = device.startswith("opencl")
    file = tmp_path / ("my kernel.cl" if is_opencl else "my kernel.cu")
    file.write_text((OPENCL if is_opencl else CUDA).replace("a * x[i]", "a * typo[i]"))
    with pytest.raises(InputError, match=r"(?s)my kernel\.c[lu][:(]4\b.*y\[i\] \+= a \* typo\[i\]"):
        ft.Kernel(file, "axpy", device=device)


def test_a_changed_header_is_compiled_again(device, tmp_path):
    file = tmp_path / ("k.cl" if device.startswith("opencl") else "k.cu")
    head = "__kernel void k(__global int* out)" if file.suffix == ".cl" else "__global__ void k(int* out)"
    file.write_text(f'#include "value.h"\n{head} {{ *out = VALUE; }}')
    for value in (1, 2):
        (tmp_path / "value.h").write_text(f"#define VALUE {value}")
        assert ft.gather(ft.Kernel(file, device=device)(np.zeros(1, np.int32), **ONE)) == value


def test_headers_are_read_as_editors_save_them_and_pasted_spaces_are_spaces(device, tmp_path):
    file = tmp_path / ("k.cl" if device.startswith("opencl") else "k.cu")
    head = "__kernel void k(__global int* out)" if file.suffix == ".cl" else "__global__ void k(int* out)"
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/a.h").write_text('#pragma once\n#include "b.h"\nenum { A = B };', "utf-16", newline="\r\n")
    (tmp_path / "parts/b.h").write_text('#pragma once\n#include "a.h"\nenum\xa0{ B = 10 };', "cp1252")
    includes = '#include "parts/a.h"\n#include "parts/b.h"'
    file.write_text(f"{includes}\n{head}\u200b {{\xa0*out = A + __LINE__; }}", "utf-8-sig", newline="\r\n")
    assert ft.gather(ft.Kernel(file, device=device)(np.zeros(1, np.int32), **ONE)) == 13


def test_a_whole_program_runs_within_its_launch_bounds(device):
    if device.startswith("opencl"):
        pytest.skip("it is CUDA C")
    weigh = ft.Kernel(Path(__file__).with_name("kernels") / "sample_program.cu", "weigh<3>", device=device)
    weigh.set_constant("mask", [1, 2, 3])
    assert ft.gather(weigh(X[:6], (1, 1, 2), grid=1, block=3)).tolist() == [0, 1, 2, 2, 4, 6]
    with pytest.raises((InputError, KernelError), match=r"__launch_bounds__ allows|can have 3"):
        weigh(X, (1, 1, 2), grid=1, block=(2, 2))


def test_opencls_vectors_of_three_and_required_block(opencl):
    source = """__attribute__((reqd_work_group_size(2, 1, 1))) kernel void k(global float3* out, float3 v) {
      out[get_global_id(0)] = v * get_work_dim(); }"""
    fill = ft.Kernel(source, device=opencl)
    assert ft.gather(fill(X[:8].reshape(2, 4), (1, 2, 3), grid=1, block=2))[:, :3].tolist() == [[1, 2, 3]] * 2
    with pytest.raises(InputError, match="rows of 4"):
        fill(X[:12].reshape(4, 3), (1, 2, 3), grid=1, block=2)
    with pytest.raises(InputError, match=r"block=\(2, 1, 1\)"):
        fill(X, (1, 2, 3), **ONE)


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        (OPENCL, {"device": "cpu"}, "is OpenCL C. Choose an OpenCL device"),
        (CUDA, {"device": "opencl:0"}, "is CUDA C. Choose a CUDA device, or cpu"),
        (".version 8.0\n", {"device": "cpu"}, "give the .cu file"),
        (CUDA, {"device": "cuda:0", "check": True}, "check=True needs"),
        (CUDA, {"device": "cpu", "prototype": "int"}, "only for PTX"),
        (3, {}, "from a path or from source text"),
    ],
    ids=range(6),
)
def test_a_wrong_choice_says_what_to_choose(source, options, words):
    with pytest.raises(InputError, match=words):
        ft.Kernel(source, "axpy", **options)


def test_a_damaged_cache_entry_is_built_again(monkeypatch, tmp_path):
    from fulltilt.cache import compiled_file

    def compiled():
        return compiled_file(["key"], lambda file: file.write_bytes(next(builds))).read_bytes()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    builds = iter([b"first", b"second"])
    assert [compiled() for _ in range(2)] == [b"first"] * 2
    (entry,) = tmp_path.glob("fulltilt/kernels/*/contents/compiled")
    entry.write_bytes(entry.read_bytes()[1:])
    assert compiled() == b"second"
