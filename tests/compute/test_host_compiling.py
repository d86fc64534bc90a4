"""What the CPU's compiler accepts, what it refuses, and how it says so."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fulltilt as ft
from fulltilt.compute.kernels.device_code import needed_tokens
from fulltilt.compute.kernels.host.program import HostProgram
from fulltilt.compute.kernels.prototype import read_prototype
from fulltilt.compute.kernels.source import load_source
from fulltilt.compute.kernels.tokens import tokenize
from fulltilt.errors import FulltiltError, InputError

FILL = "__global__ void fill(float* out, int n) { out[threadIdx.x] = n; }"
GROUPS = "namespace cg = cooperative_groups; using namespace cg;"
WHOLE_PROGRAM = """\
#include "cuda_runtime.h"
#include "device_launch_parameters.h"
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <limits>
#include <string>
#include <thrust/device_vector.h>
#include "parts/scale.cuh"
using namespace std;
using namespace std::chrono;
using std::string;

#pragma pack(push, 1)
struct Packed { char tag; int value; };
#pragma pack(pop)

class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(const string& name) : data{nullptr} { cudaMalloc(&data, name.size()); }
  void release();
  __host__ __device__ float& operator[](std::size_t i) { return data[i]; }
  float* data;
};
void Buffer::release() { cudaFree(data); }
ostream& operator<<(ostream& to, const Buffer&) { return to << "} __global__ {" << '}'; }

__global__ void other(cudaTextureObject_t image) { asm("exit;"); }
extern "C" {
__global__ void wanted(float* out) {
  Buffer buffer;
  buffer.data = out;
  const float half = 0.5f;
  buffer[0] = std::min(std::numeric_limits<float>::max(), scale(half)) + sizeof(Packed);
}
}
int main() { thrust::device_vector<float> v(1); wanted<<<1, 1>>>(v.data().get()); }
"""


def refusal(source, name=None):
    with pytest.raises(InputError) as caught:
        ft.Kernel(source, name, device="cpu")
    return str(caught.value)


def test_host_code_is_ignored_and_a_changed_header_is_noticed(tmp_path):
    (file := tmp_path / "my program.cu").write_text(WHOLE_PROGRAM, newline="\r\n")
    (tmp_path / "parts").mkdir()
    for factor in (2, 4):
        header = f"#pragma once\n__device__ float scale(float x) {{ return {factor} * x; }} // é"
        (tmp_path / "parts/scale.cuh").write_text(header, encoding="utf-16")
        out = ft.Kernel(file, "wanted", device="cpu")(np.zeros(1, np.float32), grid=1, block=1)
        assert ft.gather(out) == factor / 2 + 5


def test_errors_show_the_users_own_lines_and_nothing_of_ours(tmp_path):
    (tmp_path / "own.cuh").write_text("\n__device__ int broken() { return missing; }")
    body = "float2 pair = {};\n  __shfl_sync(1, pair, 0);\n  atomicAdd(out, broken());"
    (file := tmp_path / "bad.cu").write_text(f'#include "own.cuh"\n__global__ void k(short* out) {{\n  {body}\n}}')
    message = refusal(file)
    assert "own.cuh:2: error: " in message
    assert "\n    __device__ int broken() { return missing; }" in message
    assert f"{file}:4: error: " in message
    assert f"{file}:5: error: no matching function" in message
    assert "fulltilt" not in message.replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("before", "statement", "words"),
    [
        ("", 'asm volatile("exit;");', "inline PTX"),
        ("__global__ void child() {}", "child<<<1, 1>>>();", "dynamic parallelism"),
        ("", "out = (float*)malloc(4);", "allocation in a kernel"),
        ("", "out = new float[4];", "allocation in a kernel"),
        ("", "volatile __shared__ float s[64]; s[threadIdx.x] += s[threadIdx.x + 32];", "lockstep"),
        ("", "*out = tex2D<float>(0, 1, 1);", "textures"),
        ("#include <cooperative_groups.h>", "cooperative_groups::this_grid().sync();", "grid-wide sync"),
        (GROUPS, "auto grid = this_grid(); sync(grid);", "grid-wide sync"),
        (GROUPS, "cg::this_cluster().sync();", "clusters"),
        (GROUPS, "cg::memcpy_async(this_thread_block(), out, out + 1, 4);", "asynchronous copies"),
        (GROUPS, "*out = cg::reduce(this_thread(), 1, cg::plus<int>());", "#include <cooperative_groups/reduce.h>"),
        (
            GROUPS,
            "auto b = this_thread_block(); tiled_partition<32>(b); volatile __shared__ int s; b.sync();",
            "lockstep",
        ),
        ("using namespace nvcuda;", "wmma::fragment<wmma::accumulator, 16, 16, 16, float> c;", "wmma"),
        ("", "half h = *out;", "#include <cuda_fp16.h>"),
        ("#include <cuda_fp8.h>", "__nv_fp8_e4m3 small(*out);", "8 bits"),
        ('#include "cuda_utils.h"', "*out = LIMIT;", "unknown: cuda_utils.h."),
        ("#include <complex>", "std::complex<float> z;", "standard library"),
        ("#include <absent/maths.hpp>", "*out = absent::gamma(1);", "absent/maths.hpp"),
        ("#include <cub/cub.cuh>", "typedef cub::BlockReduce<float, 32> Reduce;", "CUB"),
        ("", "*out = __shfl_down(*out, 1);", "`_sync`"),
        ("float on_host() { return 1; }", "*out = on_host();", "marked __device__"),
    ],
)
def test_what_is_outside_the_subset_is_refused_by_name(before, statement, words):
    message = refusal(f"{before}\n__global__ void k(float* out) {{\n{statement}\n}}", "k")
    assert words in message
    assert "<source>:3: " in message
    assert statement in message


@pytest.mark.parametrize(
    ("before", "name", "words"),
    [
        ("typedef __nv_fp8_e4m3 small; using real = small;", "k", "__nv_fp8_e4m3"),
        ("typedef struct { float x; int n; } real;", "k", "it is a struct"),
        ("typedef float** real;", "k", "a pointer to a pointer"),
        ("template <class real>", "k<thrust::complex<float>>", "thrust::complex<float>"),
        ('#include "precision.h"', "k", "not found, so what they declare is unknown: precision.h"),
        ("#include <instances.cuh>", "made_by_a_macro", "instances.cuh"),
    ],
)
def test_a_refused_prototype_names_the_cause_behind_it(before, name, words):
    assert words in refusal(f"{before}\n__global__ void k(real* x) {{}}", name)


def test_a_misspelling_is_blamed_on_neither_host_code_nor_a_header_that_exists(tmp_path):
    (tmp_path / "own.cuh").touch()
    (file := tmp_path / "k.cu").write_text(
        f"#include <cuda_runtime.h>\n#include <own.cuh>\n{FILL.replace('= n', '= m')}"
    )
    assert refusal(file).endswith("out[threadIdx.x] = m; }")


def test_mistakes_that_the_compiler_would_blame_on_our_code_are_named():
    assert "<source>:1: this `{` is never closed" in refusal("__global__ void k(int* x) {\n if (x) { *x = 1;\n}")
    assert "must return void" in refusal("__global__ int k() { return 1; }")
    assert "clusters" in refusal("__global__ void __cluster_dims__(2, 1, 1) k() {}")


def test_a_missing_header_or_definition_is_named():
    assert "settings.h" in refusal(f'#include "settings.h"\n{FILL}')
    assert "lost() is declared" in refusal("__device__ int lost();\n__global__ void k(int* out) { *out = lost(); }")


@pytest.mark.parametrize(
    "misread", ["float* out", "float* out, float n", "double* out, int n", "float2* out, int n", "float* out, int* n"]
)
def test_a_misread_prototype_is_never_called(misread):
    source = load_source(FILL)
    wrong = read_prototype(load_source(f"__global__ void fill({misread}) {{}}"), None).parameters
    with pytest.raises(InputError, match="misread"):
        HostProgram(source, dataclasses.replace(read_prototype(source, None), parameters=wrong), check=False)


@pytest.mark.parametrize(("variable", "value"), [("CXX", "no-such-compiler"), ("CXX", "false"), ("PATH", "")])
def test_a_missing_compiler_says_what_to_install(monkeypatch, variable, value):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, value)
    with pytest.raises(FulltiltError, match=r"Install .*Clang.* set CXX"):
        ft.Kernel(FILL, device="cpu")


def test_a_kernel_is_compiled_once(monkeypatch, tmp_path):
    ft.Kernel(FILL, device="cpu")
    monkeypatch.setattr("subprocess.run", None)
    assert ft.gather(ft.Kernel(FILL, device="cpu")(np.zeros(2, np.float32), 3, grid=1, block=2)).tolist() == [3, 3]


@pytest.mark.parametrize("compiler", ["clang++", "c++ -DFULLTILT_UCONTEXT"])
def test_another_compiler_and_the_portable_fibers(monkeypatch, compiler):
    if not shutil.which(compiler.split()[0]):
        pytest.skip(f"{compiler} is not installed")
    monkeypatch.setenv("CXX", compiler)
    source = """__global__ void turn(int* x) {
      __shared__ int s[40]; s[threadIdx.x] = x[threadIdx.x]; __syncthreads(); x[threadIdx.x] = s[39 - threadIdx.x]; }"""
    turn, values = ft.Kernel(source, device="cpu", check=True), np.arange(40, dtype=np.int32)
    np.testing.assert_array_equal(ft.gather(turn(values, grid=1, block=40)), values[::-1])
    with pytest.raises(FulltiltError, match=r"x\[39\]"):
        turn(values[:39], grid=1, block=40)


def test_the_manuals_example_prints_what_it_says(capsys):
    page = (Path(__file__).parents[2] / "docs/cuda-on-the-cpu.md").read_text(encoding="utf-8")
    example = page.partition("```python\n")[2].partition("```")[0]
    exec(example, {})
    assert example.rpartition("# ... ")[2] in capsys.readouterr().out


DEVICE_CODE = [
    "template <class T = int, int N = (1 > 2)> __device__ T NAME(T x = {}) { return x < 1 ? x : '}'; }",
    "__device__ __attribute__((noinline)) auto NAME() -> decltype(1) { return 1; }",
    "struct __align__(8) NAME final : Base<int> { int x; __device__ NAME() : x{1} {} };",
    "typedef struct { int x; } NAME;",
    "typedef float (*NAME)(float);",
    "using NAME = Pair<int, Pair<int, int>>;",
    "enum class Kind : int { NAME = 1 << 2 };",
    "const int first = 1 < 2, NAME(3);",
    "__constant__ float NAME[2][1] = {{1}, {2}};",
]
HOST_CODE = [
    'int main() { k<<<1, 1>>>(); puts(R"x(}")x"); }',
    "std::vector<float> NAME;",
    "template <class T> void NAME(T x) noexcept { if (x < 1) {} }",
    "Timer::Timer() : a{1}, b(2) {}",
    "static cudaEvent_t start, NAME = {};",
    "bool operator<(A a, A b) { return a.x < b.x; }",
    "using namespace thrust;",
    "__device__ int unused() { return 1'000; }",
]


@given(st.lists(st.sampled_from(DEVICE_CODE + HOST_CODE), max_size=8), st.sampled_from([" ", "\n"]))
def test_exactly_the_device_code_that_is_used_is_kept(pieces, separator):
    named = [(piece.replace("NAME", f"name{i}"), piece in DEVICE_CODE) for i, piece in enumerate(pieces)]
    named.append((f"__global__ void k() {{ {' '.join(f'name{i};' for i in range(len(pieces)))} }}", True))
    kept = needed_tokens(list(tokenize(separator.join(text for text, _ in named))), ["k"])
    expected = tokenize(" ".join(text for text, is_needed in named if is_needed))
    assert [token.text for token in kept] == [token.text for token in expected]
