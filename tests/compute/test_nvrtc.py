"""The CUDA path as far as it goes without a GPU: the real NVRTC, real PTX and the real CuPy's signatures."""

import re
import runpy
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import create_autospec

import numpy as np
import pytest

from fulltilt.compute.kernels import nvrtc
from fulltilt.compute.kernels.cuda import CudaProgram
from fulltilt.compute.kernels.prototype import read_prototype
from fulltilt.compute.kernels.ptx import constant_symbols, read_ptx_prototype
from fulltilt.compute.kernels.source import load_source
from fulltilt.errors import InputError

pytestmark = pytest.mark.usefixtures("cupy")

HERE = Path(__file__).parent
SUITE = runpy.run_path(str(HERE / "test_kernel.py"))["CUDA"]
KERNEL = r"__global__\s+void\s+(?:__launch_bounds__\([^)]*\)\s*)?(\w+)"
NEWER_THAN_ANY = 999
MIXED = """
#include <cstdint>
#include <iostream>
#include <cuda_runtime.h>
#define HD __host__ __device__
using namespace std;
namespace filters {
__constant__ float weights[3];
HD float twice(float x) { return 2 * x; }
template <class T> __global__ void scale(T* __restrict__ out, const float (*rows)[4], std::int64_t n, float3 by) {
  out[n] = twice(rows[n][0]) * weights[0] * by.z;
}
}
extern "C" __global__ void fill(void* out, char value) { *static_cast<char*>(out) = value; }
static void report(const char* text);
static void report(const char* text) { std::cout << text << '}' << "\\n"; }
int main() {
#ifdef VERBOSE
  report("{");
#endif
  fill<<<1, 1>>>(nullptr, 0);
}
"""


def compiled(text, name, capability=80):
    source = load_source(text)
    return nvrtc.compile_cuda(source, read_prototype(source, name), capability)


def ptx_of(text, name):
    return load_source(compiled(text, name, NEWER_THAN_ANY)[0].rstrip(b"\0").decode())


@pytest.mark.parametrize("name", re.findall(r"__global__ void (\w+)", SUITE))
def test_the_kernels_of_the_suite_compile(name):
    code, symbols = compiled(SUITE, name)
    assert code.startswith(b"\x7fELF")
    assert all(symbol.encode() in code for symbol in symbols.values())


@pytest.mark.parametrize("file", sorted(HERE.glob("kernels/*.cu")), ids=lambda file: file.name)
def test_every_kernel_file_compiles(file):
    # Compiling one kernel compiles all of its file, except for templates.
    templates = re.findall(rf"template\s*<[^;{{]*?{KERNEL}", file.read_text())
    names = re.findall(KERNEL, file.read_text())
    used = "".join(test.read_text() for test in HERE.glob("test_*.py"))
    instances = {instance for name in templates for instance in re.findall(rf'"((?:\w+::)*{name}<[^"]*>)"', used)}
    for name in [*[name for name in names if name not in templates][:1], *instances]:
        assert compiled(file, name)[0].startswith(b"\x7fELF")
    assert instances or len(names) > len(templates)


def test_host_code_and_standard_headers_are_no_obstacle():
    assert list(compiled(MIXED, "scale<double>")[1]) == ["filters::scale<double>", "filters::weights"]
    assert compiled(MIXED, "fill")[1]["fill"] == "fill"


def test_own_headers_and_cudas_are_found(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/outer.cuh").write_text('#include "inner.h"\ninline void on_host() { fflush(stdout); }')
    (tmp_path / "parts/inner.h").write_text("#include <cuda_fp16.h>\ntypedef __half Real;", encoding="utf-16")
    (tmp_path / "k.cu").write_text('#include "parts/outer.cuh"\n__global__ void k(Real* x) { *x = 1.f; }')
    assert compiled(tmp_path / "k.cu", None)[0].startswith(b"\x7fELF")


def test_what_only_a_macro_a_pragma_or_the_instance_names_is_kept():
    text = """typedef float Real; const int STEPS = 2, OTHER = 1; const float GAIN = 3;
        #define SCALED(x) (AGAIN * x)
        #define AGAIN GAIN
        template <class T> __global__ void k(T* x) {
        #pragma unroll STEPS
          for (int i = 0; i < 8; ++i) x[i] = SCALED(i);
        }"""
    assert compiled(text, "k<Real>")[0].startswith(b"\x7fELF")


def test_a_header_that_was_left_out_is_named():
    with pytest.raises(InputError, match=r"left out: elsewhere\.h"):
        compiled("#include <elsewhere.h>\n__global__ void k(int* x) { *x = ITS_VALUE; }", None)


def test_an_error_shows_the_users_line(tmp_path):
    (tmp_path / "my kernel.cu").write_text(SUITE.replace("a * x[i]", "a * typo[i]"))
    with pytest.raises(InputError, match=r"(?s)my kernel\.cu\(4\): error.*y\[i\] \+= a \* typo\[i\]"):
        compiled(tmp_path / "my kernel.cu", "axpy")


def test_the_compiler_catches_a_misread_prototype():
    text = "#ifdef __CUDACC_RTC__\ntypedef double T;\n#else\ntypedef float T;\n#endif\n__global__ void k(T* x) {}"
    with pytest.raises(InputError, match="reads the kernel's parameters differently"):
        compiled(text, None)


def test_a_second_compile_comes_from_the_disk(monkeypatch):
    first = compiled(SUITE, "axpy")
    monkeypatch.setattr(nvrtc, "_program", None)
    assert compiled(SUITE, "axpy") == first


def test_a_gpu_that_is_too_old_is_named():
    with pytest.raises(InputError, match=r"compute capability 2\.0"):
        compiled(SUITE, "axpy", 20)


@pytest.mark.parametrize(
    ("prototype", "name"),
    [
        (SUITE, "axpy"),
        (SUITE, "_Z4axpyPfPKffi"),
        ("float*, const float *, float, int", "axpy"),
        ("float* y, const float* x, float a, int n", None),
        ("void axpy(float* y, const float* x, float a, int n)", None),
    ],
    ids=range(5),
)
def test_ptx_is_matched_with_its_prototype(prototype, name):
    found, entry = read_ptx_prototype(ptx_of(SUITE, "axpy"), prototype, name)
    assert (entry, [each.is_const for each in found.parameters[:2]]) == ("_Z4axpyPfPKffi", [False, True])


def test_ptx_finds_the_cu_file_beside_it_with_its_templates_and_constants(tmp_path):
    ptx = ptx_of(MIXED, "scale<float>")
    (tmp_path / "k.ptx").write_text(ptx.text)
    (tmp_path / "k.cu").write_text(MIXED)
    _, entry = read_ptx_prototype(load_source(tmp_path / "k.ptx"), None, "scale<float>")
    symbols = compiled(MIXED, "scale<float>")[1]
    assert (entry, constant_symbols(ptx.text)) == (symbols.pop("filters::scale<float>"), symbols)


@pytest.mark.parametrize(
    ("prototype", "name", "words"),
    [
        (None, "axpy", "does not say its parameters' types"),
        ("float*, const float*, double, int", "axpy", r"\[8, 8, 4, 4\] bytes, but the prototype's have \[8, 8, 8, 4\]"),
        ("float*", None, "choose one of its entries"),
    ],
)
def test_a_prototype_that_does_not_fit_the_ptx_is_refused(prototype, name, words):
    with pytest.raises(InputError, match=words):
        read_ptx_prototype(ptx_of(SUITE, "axpy"), prototype, name)


def test_our_calls_fit_cupys_signatures(cupy):
    """The stand-ins take their names and parameters from the real CuPy. This proves no launch."""

    def like(real, result=None):
        listed = re.match(r"[\w.]+\((.*)\)", real.__doc__)[1].split(", ")
        names = [part.split()[-1] for part in listed if part != "self"]
        return create_autospec(eval(f"lambda {', '.join(names)}: None"), return_value=result)

    def launch(*arguments, **options):
        # The real one converts all its arguments before it finds that there is no kernel to launch.
        with pytest.raises(RuntimeError):
            real.Function.__new__(real.Function)(*arguments, **options)
        launches.append(arguments)

    real, launches = cupy.cuda, []
    launch.ptr = 0
    module = SimpleNamespace(
        load=like(real.Module.load),
        get_function=like(real.Module.get_function, launch),
        get_global_var=like(real.Module.get_global_var, 0),
    )
    driver = SimpleNamespace(**vars(real.driver))
    driver.funcGetAttribute, driver.funcSetAttribute = (
        like(driver.funcGetAttribute, 1024),
        like(driver.funcSetAttribute),
    )
    runtime = SimpleNamespace(**vars(real.runtime))
    runtime.free, runtime.memcpyAsync = like(runtime.free), like(runtime.memcpyAsync)
    known = {name.removeprefix("cudaDevAttr"): 2048 for name in vars(real.runtime) if name.startswith("cudaDevAttr")}
    card = SimpleNamespace(attributes=known, compute_capability="80")
    cuda = SimpleNamespace(Module=lambda: module, Device=lambda _: card, driver=driver, runtime=runtime)
    backend = SimpleNamespace(cupy=SimpleNamespace(cuda=cuda), index=0, current=lambda: nullcontext(stream))

    class Stream(real.Stream):
        def synchronize(self):
            pass

    stream, source = Stream(null=True), load_source(SUITE)
    program = CudaProgram.from_source(source, prototype := read_prototype(source, "axpy"), backend)
    program.launch([None, None, np.float32(2).tobytes(), bytes(12)], (1, 1, 1), (1, 1, 1), 4096)
    program.set_constant(prototype.constants[0], bytes(4))
    assert (len(launches), driver.funcSetAttribute.call_count, runtime.memcpyAsync.call_count) == (1, 1, 1)
    assert {"attributes", "compute_capability"} <= set(dir(real.Device))
