import codecs
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fulltilt.compute.kernels.prototype import read_prototype
from fulltilt.compute.kernels.source import MOST_BYTES, load_source
from fulltilt.errors import InputError

TYPES = {
    "float": ("f4", 1),
    "double": ("f8", 1),
    "bool": ("?", 1),
    "int": ("i4", 1),
    "unsigned": ("u4", 1),
    "unsigned char": ("u1", 1),
    "short int": ("i2", 1),
    "long long unsigned int": ("u8", 1),
    "size_t": ("u8", 1),
    "signed char": ("i1", 1),
    "std::int64_t": ("i8", 1),
    "uint16_t": ("u2", 1),
    "__half": ("f2", 1),
    "float4": ("f4", 4),
    "uchar3": ("u1", 3),
    "double2": ("f8", 2),
    "longlong2": ("i8", 2),
}
# Each with whether it is a pointer, and whether what it points to is const.
FORMS = {
    "{t} {n}": (False, None),
    "const {t} {n}": (False, None),
    "{t} {n} = {t}()": (False, None),
    "{t} * {n}": (True, False),
    "{t} * const {n}": (True, False),
    "volatile {t} * {n}": (True, False),
    "{t} {n} [ ]": (True, False),
    "{t} ( * {n} ) [ 4 ]": (True, False),
    "const {t} * __restrict__ {n}": (True, True),
    "{t} const * const {n}": (True, True),
    "const {t} {n} [ 3 ] [ 2 * 2 ]": (True, True),
}
ALIASES = [
    "typedef {t} {a};",
    "using {a} = {t};",
    "#define {a} {t}",
    "typedef {t} first_{a}, *pointer_{a};\ntypedef first_{a} {a};",
    "#define SAME_{a}(x) x\n#define {a} \\\n SAME_{a}({t})",
    "#if defined(NOT_SET) || 2 < 1\ntypedef char {a};\n#else\ntypedef {t} {a};\n#endif",
    "namespace of_{a} {{ typedef {t} inner; }}\nusing {a} = of_{a}::inner;",
]
GAPS = [" ", "\n", "\t", " /* , int x) { */ ", " // __global__ void no(int*\n"]
HEADS = [
    "__global__ void {n}",
    'extern "C" __global__ void {n}',
    "static void __global__ {n}",
    "__global__ void __launch_bounds__(256, (2)) {n}",
    "__attribute__((used)) [[maybe_unused]] __global__ void {n}",
]
NOISE = [
    "",
    "#include <stdio.h>\n#pragma once",
    'const char* text = "__global__ void no(int* a) {";',
    "/* __global__ void no(float* a) {} */",
    "#if 0\n__global__ void no(float* a) {}\n#endif",
    "__device__ float helper(float a, int b = 1) { typedef int local; return '}' + a; }",
    "template <class T, int N = (3 > 2)> struct Box { T values[N]; __device__ T get() { return values[0]; } };",
    "__device__ float2 operator+=(float2& a, float2 b) { return a; }",
    "Timer::Timer() : a{1}, b{2} {}",
    "int main() { first<<<1, 1>>>(0); }",
]


def read(text, name=None):
    return read_prototype(load_source(text), name)


def summary(prototype):
    return [
        (each.name, each.dtype, each.lanes, each.is_pointer, each.is_const if each.is_pointer else None)
        for each in prototype.parameters
    ]


@st.composite
def files(draw):
    """Source with several kernels, and what each takes."""
    lines, expected = [], {}
    for kernel in range(draw(st.integers(1, 3))):
        parameters, expected[f"k{kernel}"] = [], []
        for number in range(draw(st.integers(0, 4))):
            spelling, form = draw(st.sampled_from(list(TYPES))), draw(st.sampled_from(list(FORMS)))
            code, lanes = TYPES[spelling]
            expected[f"k{kernel}"].append((f"p{number}", np.dtype(code), lanes, *FORMS[form]))
            if draw(st.booleans()):
                lines.append(draw(st.sampled_from(ALIASES)).format(t=spelling, a=f"t{kernel}{number}"))
                spelling = f"t{kernel}{number}"
            parameters.append(form.format(t=spelling, n=f"p{number}").replace(" ", draw(st.sampled_from(GAPS))))
        head = draw(st.sampled_from(HEADS)).format(n=f"k{kernel}") + f"({','.join(parameters) or 'void'})"
        lines += [draw(st.sampled_from(NOISE)), f"{head};" * draw(st.booleans())]
        lines.append(
            draw(st.sampled_from(["%s {}", "namespace outer { %s { if (1) {} } }", 'extern "C" { %s {} }'])) % head
        )
    return "\n".join(lines) + "\n", expected


@settings(max_examples=60)
@given(files())
def test_every_kernel_of_a_file_is_read_as_it_was_written(file):
    text, expected = file
    assert {
        name: summary(read(text, name.replace("k", "outer::k") if _is_nested(text, name) else name))
        for name in expected
    } == expected


def _is_nested(text, name):
    return any(line.startswith("namespace outer") and f" {name}(" in line for line in text.split("\n"))


@settings(max_examples=60)
@given(files(), st.data())
def test_a_mangled_file_gives_a_prototype_or_a_clear_error(file, data):
    text = file[0]
    start = data.draw(st.integers(0, len(text)))
    text = (
        text[:start]
        + data.draw(st.text("(){}[]<>,;=*#\"'\n", max_size=3))
        + text[start + data.draw(st.integers(0, 9)) :]
    )
    with suppress(InputError):
        assert read(f"\n{text}", "k0").name.endswith("k0")


def test_const_on_a_pointers_typedef_does_not_protect_the_values():
    text = "typedef float* Out; typedef const float* In; __global__ void k(const Out a, In b, void* c, int) {}"
    assert [(each.name, each.is_const) for each in read(text).parameters] == [
        *[("a", False), ("b", True), ("c", False), ("number 4", False)]
    ]


def test_a_template_instance_gets_its_types():
    text = "namespace n { template <typename T, int N, class U = T> __global__ void k(T* a, U b) {} }"
    found = read(f"{text} template __global__ void n::k<int, 1>(int*, int);", "k<unsigned char, 3>")
    assert (found.name, [each.dtype for each in found.parameters]) == ("n::k<unsigned char, 3>", [np.uint8] * 2)


def test_constants_have_their_sizes():
    text = """#define R 2
        const int SIDE = 2 * R + 1u; enum Mode : short { A, B };
        __constant__ float w[SIDE][SIDE], scale = 1.f; __device__ __constant__ int2 steps[] = {{0, 1}, {1, 0},};
        __global__ void k(Mode mode) {}"""
    found = read(text)
    assert [(each.name, each.dtype, each.size) for each in found.constants] == [
        *[("w", np.float32, 25), ("scale", np.float32, 1), ("steps", np.int32, 4)]
    ]
    assert found.parameters[0].dtype == np.int16


@pytest.mark.parametrize(
    ("declarator", "size"),
    [
        *[("w[C]", 5), ("w[(int)Side::WIDE]", 7), ("w[n::N]", 3), ("w[64 / sizeof(float4)]", 4)],
        *[("w[][2] = {1, 2, 3, 4}", 0), ("w[sizeof(int*)]", 0), ("w[sizeof(Unknown)]", 0)],
    ],
)
def test_a_constants_size_is_right_or_unknown(declarator, size):
    names = "enum { A, B = 1 << 2, C }; enum class Side { WIDE = C + 2 }; namespace n { constexpr int N = 3; }"
    assert read(f"{names} __constant__ float {declarator}; __global__ void k() {{}}").constants[0].size == size


def test_opencl_address_spaces():
    text = (
        "kernel void k(global uint* a, __constant float3* b, __local float* c, const ulong n, global const char* d) {}"
    )
    assert [(each.dtype.str[1:], each.lanes, each.is_const, each.is_local) for each in read(text).parameters] == [
        *[("u4", 1, False, False), ("f4", 4, True, False), ("f4", 1, False, True)],
        *[("u8", 1, True, False), ("i1", 1, True, False)],
    ]


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r").encode("cp1252"),
    ],
)
def test_files_and_their_headers_are_read_as_editors_save_them(tmp_path, save):
    (tmp_path / "types.h").write_bytes(save("#pragma once\n// Müller\n#define REAL \\\n double\n"))
    (tmp_path / "k.CU").write_bytes(save('#include "types.h"\n// Müller\n__global__ void k(REAL* a) {}'))
    found = read(tmp_path / "k.CU")
    assert found.parameters[0].dtype == np.float64
    assert [path for path, _ in found.headers] == [str(tmp_path / "types.h")]


@pytest.mark.parametrize(
    ("text", "name", "words"),
    [
        ("missing.cu", None, "missing.cu cannot be read"),
        ("void f() {}", None, "has no kernel"),
        ("__global__ void a() {} __global__ void b() {}", None, "several kernels.*a, b"),
        ("__global__ void a() {}", "b", "no kernel named 'b'. Choose from: a"),
        ("__global__ void a(int n) {} __global__ void a(float n) {}", "a", "2 kernels named a"),
        ("template <class T> __global__ void a(T* p) {}", None, r"template over T.*a<float>"),
        ("__global__ void a(float** rows) {}", None, "rows.*pointer to a pointer"),
        ("__global__ void a(float& total) {}", None, "total.*reference"),
        ("struct P { int x; }; __global__ void a(P point) {}", None, "point.*its type, P,"),
        ("#define A0 x x\n" + "".join(f"#define A{n + 1} A{n} A{n}\n" for n in range(40)) + "A40", None, "limit"),
        (" ;" * MOST_BYTES, None, "longer than 4 MiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_read_is_named(text, name, words):
    with pytest.raises(InputError, match=words):
        read(text, name)
