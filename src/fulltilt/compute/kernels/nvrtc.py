"""Compiles CUDA C with NVRTC, through CuPy's binding. This needs no GPU."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from fulltilt.compute.kernels.cache import compiled_bytes
from fulltilt.compute.kernels.host_code import without_host_code
from fulltilt.compute.kernels.program import Prototype, Source
from fulltilt.compute.kernels.source import name_in_messages
from fulltilt.errors import InputError, describe

_MISREAD = "fulltilt misread the prototype"
_INCLUDE = re.compile(r'^\s*#\s*include\s*[<"]([^>"]+)[>"]', re.MULTILINE)
_SYSTEM_HEADER = re.compile(
    r"[a-z_]+|(sys/)?(std\w+|math|float|limits|string|assert|time|unistd|windows|inttypes|types)\.h"
    r"|(cuda|cuda_runtime|cuda_runtime_api|device_launch_parameters|device_functions|vector_types)\.h"
)
# NVRTC has CUDA's built-ins, but no standard library. This is the part of it that kernels use.
_STANDARD_LIBRARY = """
#pragma once
typedef signed char int8_t; typedef short int16_t; typedef int int32_t; typedef long long int64_t;
typedef unsigned char uint8_t; typedef unsigned short uint16_t; typedef unsigned uint32_t;
typedef unsigned long long uint64_t; typedef unsigned long long uintptr_t; typedef long long intptr_t;
typedef unsigned uint; typedef unsigned short ushort;
namespace std {
using ::int8_t; using ::int16_t; using ::int32_t; using ::int64_t; using ::size_t; using ::ptrdiff_t;
using ::uint8_t; using ::uint16_t; using ::uint32_t; using ::uint64_t;
using ::abs; using ::fabs; using ::sqrt; using ::exp; using ::log; using ::pow; using ::sin; using ::cos;
using ::tanh; using ::floor; using ::ceil; using ::isnan; using ::isinf;
}
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 4294967295u
#define FLT_MAX 3.40282347e38f
#define FLT_MIN 1.17549435e-38f
#define FLT_EPSILON 1.19209290e-7f
#define DBL_MAX 1.7976931348623157e308
#define DBL_MIN 2.2250738585072014e-308
#define DBL_EPSILON 2.2204460492503131e-16
#define M_PI 3.14159265358979323846
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)
"""
# The size of a value or, negated, of what a pointer points to.
_SIZES = """
#line 1 "<fulltilt>"
namespace fulltilt_sizes {
template <class T> struct Element { static constexpr int size = sizeof(T); };
template <class T, size_t N> struct Element<T[N]> : Element<T> {};
template <> struct Element<void> { static constexpr int size = 0; };
template <> struct Element<const void> : Element<void> {};
template <class T> struct Passed : Element<T> {};
template <class T> struct Passed<T*> { static constexpr int size = -Element<T>::size; };
template <int... N> struct List {};
template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class... A> __device__ List<Passed<A>::size...> of(void (*)(A...));
}
"""


def compile_cuda(source: Source, prototype: Prototype, capability: int) -> tuple[bytes, dict[str, str]]:
    """Code for GPUs of this compute capability, such as 86, and the symbols of the kernel and of its constants."""
    nvrtc = _nvrtc()
    known = [arch for arch in nvrtc.getSupportedArchs() if arch <= capability]
    if not known:
        raise InputError(
            f"NVRTC {nvrtc.getVersion()[0]} no longer compiles for a GPU of compute capability {capability / 10}. "
            "Install the CuPy of an older CUDA, such as cupy-cuda12x."
        )
    # For a GPU newer than the compiler, the driver finishes the job from PTX.
    is_native = capability in known
    options = ["--std=c++17", f"--gpu-architecture={'sm' if is_native else 'compute'}_{max(known)}"]
    options += [f"--include-path={folder}" for folder in _include_folders()]
    headers = _headers(source, prototype)
    text = without_host_code(source.text, prototype.host_functions) + _SIZES + _confirmation(prototype)
    names = [prototype.name, *(constant.name for constant in prototype.constants)]

    def build() -> bytes:
        with _program(nvrtc, text, name_in_messages(source), headers) as program:
            for name in names:
                nvrtc.addNameExpression(program, f"&{name}")
            try:
                nvrtc.compileProgram(program, options)
            except nvrtc.NVRTCError as error:
                raise _refusal(source, nvrtc.getProgramLog(program) or str(error)) from None
            symbols = {name: nvrtc.getLoweredName(program, f"&{name}") for name in names}
            code: bytes = nvrtc.getCUBIN(program) if is_native else nvrtc.getPTX(program) + b"\0"
            return json.dumps(symbols).encode() + b"\n" + code

    key = ["nvrtc", str(nvrtc.getVersion()), *options, text, *names, json.dumps(headers)]
    symbols, _, code = compiled_bytes(key, build).partition(b"\n")
    return code, json.loads(symbols)


@cache
def _nvrtc() -> Any:
    try:
        nvrtc = import_module("cupy.cuda").nvrtc
        nvrtc.getVersion()
    except Exception as error:
        raise InputError(
            f"Compiling for a GPU needs CuPy and NVRTC ({describe(error)}). Install fulltilt's `cuda` extra, "
            "or choose the device cpu."
        ) from error
    return nvrtc


@contextmanager
def _program(nvrtc: Any, text: str, name: str, headers: dict[str, str]) -> Iterator[int]:
    program = nvrtc.createProgram(
        text, name, *([each.encode() for each in part] for part in (headers.values(), headers))
    )
    try:
        yield program
    finally:
        nvrtc.destroyProgram(program)


@cache
def _include_folders() -> list[Path]:
    """CUDA's own headers, such as cuda_fp16.h, and the CUB and libcu++ that come with CuPy."""
    cupy = import_module("cupy")
    bundled = Path(cupy.__file__ or "").parent / "_core/include/cupy/_cccl"
    toolkit = import_module("cuda.pathfinder").find_nvidia_header_directory("cudart")
    folders = [*(bundled / name for name in ("libcudacxx", "cub", "thrust")), *([Path(toolkit)] if toolkit else [])]
    return [folder for folder in folders if folder.is_dir()]


def _headers(source: Source, prototype: Prototype) -> dict[str, str]:
    """The text for each name in an #include: the user's own files as we read them, or the standard library."""
    own, headers = dict(prototype.headers), {"fulltilt_standard.h": _STANDARD_LIBRARY}
    for folder, text in [(source.folder or Path(), source.text), *((Path(path).parent, own[path]) for path in own)]:
        for name in _INCLUDE.findall(text):
            places = {(each / name).resolve() for each in (folder, source.folder or folder)}
            if found := next((own[path] for path in own if Path(path).resolve() in places), None):
                headers[name] = without_host_code(found, prototype.host_functions)
            elif _SYSTEM_HEADER.fullmatch(name):
                headers[name] = '#include "fulltilt_standard.h"'
    return headers


def _confirmation(prototype: Prototype) -> str:
    sizes = [each.dtype.itemsize * each.lanes * (-1 if each.is_pointer else 1) for each in prototype.parameters]
    found, read = f"decltype(fulltilt_sizes::of(&{prototype.name}))", f"fulltilt_sizes::List<{str(sizes)[1:-1]}>"
    return f'static_assert(fulltilt_sizes::same<{found}, {read}>, "{_MISREAD}");\n'


def _refusal(source: Source, log: str) -> InputError:
    own_part = re.split(r"^(?:<fulltilt>|__nv_name_map)", log, maxsplit=1, flags=re.MULTILINE)[0]
    if "error" not in own_part and _MISREAD in log:
        return InputError(
            f"{source.name}: the compiler reads the kernel's parameters differently than fulltilt. "
            "Write their types without macros that depend on the device."
        )
    return InputError(f"{source.name} does not compile:\n{(own_part if 'error' in own_part else log).strip()}")
