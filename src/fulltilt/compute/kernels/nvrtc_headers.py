"""The headers that NVRTC lacks. It has CUDA's built-ins, but no standard library and nothing for the host."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from fulltilt.compute.kernels.includes import INCLUDE, own_header, system_headers
from fulltilt.compute.kernels.program import Prototype, Source

# These may be on the path, but only a host compiler can read them.
_FOR_THE_HOST = re.compile(
    r"(cuda|cuda_(runtime|runtime_api|profiler_api|gl_interop)|device_(launch_parameters|functions)|vector_types)\.h"
    r"|(cublas|cufft|cusparse|cusolver|cudnn)\w*\.h|curand\.h"
    r"|thrust/(device_\w+|host_vector|copy|sort|reduce|scan|fill|sequence|transform|execution_policy)\.h"
)
_MATHS = (
    "abs fabs sqrt cbrt exp exp2 expm1 log log2 log10 log1p pow sin cos tan asin acos atan atan2 sinh cosh tanh asinh "
    "acosh atanh erf erfc tgamma lgamma floor ceil round trunc rint fmod fmin fmax fma hypot copysign"
)
_TYPES = "int8_t int16_t int32_t int64_t uint8_t uint16_t uint32_t uint64_t uintptr_t intptr_t size_t ptrdiff_t"
_BUILT_IN = {
    *f"{_MATHS} {_TYPES} isnan isinf isfinite signbit printf memcpy memset".split(),
    *(f"{name}f" for name in _MATHS.split() if name != "abs"),
}
# Before it had <algorithm>, libcu++ kept those functions in <__algorithm_>.
_FROM_LIBCUDACXX = ("algorithm", "__algorithm_", "array", "functional", "limits", "tuple", "type_traits", "utility")
_STANDARD_LIBRARY = """
#pragma once
#include <cuda/std/cfloat>
#include <cuda/std/climits>
#include <cuda/std/cstdint>
typedef unsigned uint; typedef unsigned short ushort; typedef unsigned long ulong;
namespace thrust {}
#define M_E 2.7182818284590452354
#define M_LOG2E 1.4426950408889634074
#define M_LOG10E 0.43429448190325182765
#define M_LN2 0.69314718055994530942
#define M_LN10 2.30258509299404568402
#define M_PI 3.14159265358979323846
#define M_PI_2 (M_PI / 2)
#define M_PI_4 (M_PI / 4)
#define M_1_PI 0.31830988618379067154
#define M_2_PI (M_1_PI * 2)
#define M_2_SQRTPI 1.12837916709551257390
#define M_SQRT2 1.41421356237309504880
#define M_SQRT1_2 (M_SQRT2 / 2)
#ifndef INFINITY
#define INFINITY __int_as_float(0x7f800000)
#endif
#ifndef NAN
#define NAN __int_as_float(0x7fffffff)
#endif
#define HUGE_VALF INFINITY
#define HUGE_VAL double(INFINITY)
"""
_COMMENT_OR_MACRO = re.compile(r"//.*|/\*(?s:.*?)\*/|^[ \t]*#[ \t]*define(?:\\\n|.)*", re.MULTILINE)
_IN_STD = re.compile(r"(?<!cuda::)\bstd::(\w+)")
_NAMED_IN_MACROS = {"min", "max", "clamp", "swap", "numeric_limits"}
STANDARD_HEADER = "fulltilt_standard.h"


def headers_for(
    source: Source, prototype: Prototype, text: str, own: Mapping[str, str], folders: Sequence[Path]
) -> dict[str, str]:
    """The text for each name in an #include. `text` and `own` are the user's source and headers, without host code."""
    included = system_headers(source, prototype)
    headers = {
        name: ""
        for name in sorted(included)
        if _FOR_THE_HOST.fullmatch(name) or not any((folder / name).is_file() for folder in folders)
    }
    for includer, each in [(None, text), *own.items()]:
        for _, name in INCLUDE.findall(each):
            if path := own_header(name, includer, source, own):
                headers[name] = own[path]
    return headers | {STANDARD_HEADER: _STANDARD_LIBRARY + _namespace_std("\n".join([text, *own.values()]))}


def _namespace_std(code: str) -> str:
    """Only the names in use, since libcu++ is slow to compile and its maths would clash with the built-ins."""
    in_macros = _NAMED_IN_MACROS.intersection(_IN_STD.findall(code))  # the others may be for the host
    others = sorted(in_macros.union(_IN_STD.findall(_COMMENT_OR_MACRO.sub("", code))) - _BUILT_IN)
    lines = [
        f"#if __has_include(<cuda/std/{name}>)\n#include <cuda/std/{name}>\n#endif"
        for name in _FROM_LIBCUDACXX
        if others
    ]
    lines += ["namespace std {", *(f"using ::{name};" for name in sorted(_BUILT_IN))]
    return "\n".join([*lines, *(f"using ::cuda::std::{name};" for name in others), "}\n"])
