"""Compiles CUDA C with NVRTC, through CuPy's binding. This needs no GPU."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from fulltilt.cache import compiled_file
from fulltilt.compute.kernels.host_code import without_host_code
from fulltilt.compute.kernels.nvrtc_headers import STANDARD_HEADER, headers_for
from fulltilt.compute.kernels.program import Prototype, Source
from fulltilt.compute.kernels.source import name_in_messages
from fulltilt.errors import InputError, describe

_MISREAD = "fulltilt misread the prototype"
_UNDECLARED = re.compile(r"undefined|must be a .*namespace name|is not a template|has no member")
# The size of a value or, negated, of what a pointer points to. It comes before the user's macros, such as N.
_SIZES = """
namespace fulltilt_sizes {
template <class T> struct Element { static constexpr int size = sizeof(T); };
template <class T, size_t N> struct Element<T[N]> : Element<T> {};
template <> struct Element<void> { static constexpr int size = 0; };
template <> struct Element<const void> : Element<void> {};
template <class T> struct Passed : Element<T> {};
template <class T> struct Passed<T*> { static constexpr int size = -Element<T>::size; };
template <int... N> struct List {};
template <class... A> __device__ List<Passed<A>::size...> of(void (*)(A...));
template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
}
template <class Kernel, int... N>
constexpr bool fulltilt_has_sizes =
  fulltilt_sizes::same<decltype(fulltilt_sizes::of(Kernel())), fulltilt_sizes::List<N...>>;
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
    options += [f"--pre-include={STANDARD_HEADER}"]
    own = without_host_code({**dict(prototype.headers), "": source.text}, prototype.name)
    text = own.pop("")
    headers = headers_for(source, prototype, text, own, _include_folders())
    headers[STANDARD_HEADER] += _SIZES
    text += _confirmation(prototype)
    names = [prototype.name, *(constant.name for constant in prototype.constants)]

    def build() -> bytes:
        with _program(nvrtc, text, name_in_messages(source), headers) as program:
            for name in names:
                nvrtc.addNameExpression(program, f"&{name}")
            try:
                nvrtc.compileProgram(program, options)
            except nvrtc.NVRTCError as error:
                raise _refusal(source, nvrtc.getProgramLog(program) or str(error), headers) from None
            symbols = {name: nvrtc.getLoweredName(program, f"&{name}") for name in names}
            code: bytes = nvrtc.getCUBIN(program) if is_native else nvrtc.getPTX(program) + b"\0"
            return json.dumps(symbols).encode() + b"\n" + code

    key = ["nvrtc", str(nvrtc.getVersion()), *options, text, *names, json.dumps(headers)]
    symbols, _, code = compiled_file(key, lambda file: file.write_bytes(build())).read_bytes().partition(b"\n")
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


def _confirmation(prototype: Prototype) -> str:
    sizes = [each.dtype.itemsize * each.lanes * (-1 if each.is_pointer else 1) for each in prototype.parameters]
    arguments = ", ".join([f"decltype(&{prototype.name})", *map(str, sizes)])
    return f'\n#line 1 "<fulltilt>"\nstatic_assert(fulltilt_has_sizes<{arguments}>, "{_MISREAD}");\n'


def _refusal(source: Source, log: str, headers: dict[str, str]) -> InputError:
    own_part = re.split(r"^(?:<fulltilt>|__nv_name_map)", log, maxsplit=1, flags=re.MULTILINE)[0]
    if "error" not in own_part and _MISREAD in log:
        return InputError(
            f"{source.name}: the compiler reads the kernel's parameters differently than fulltilt. "
            "Write their types without macros that depend on the device."
        )
    message = f"{source.name} does not compile:\n{(own_part if 'error' in own_part else log).strip()}"
    if _UNDECLARED.search(log) and (empty := [name for name, text in headers.items() if not text.strip()]):
        message += f"\nThese headers are for the host or are not installed, and were left out: {', '.join(empty)}."
    return InputError(message)
