"""OpenCL C for a device array's arithmetic. Each kernel's work items compute `out[i]` for `i < count`."""

import functools
from typing import Any, Literal

import numpy as np

from fulltilt.errors import InputError

Access = Literal["scalar", "dense", "strided"]

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_FLOATS = {"float32": "float", "float64": "double"}

_ON_FLOATS = {
    np.positive: "a",
    np.negative: "-a",
    np.absolute: "fabs(a)",
    np.sqrt: "sqrt(a)",
    np.square: "a * a",
    np.add: "a + b",
    np.subtract: "a - b",
    np.multiply: "a * b",
    np.divide: "a / b",
    np.power: "pow(a, b)",
}
# In unsigned arithmetic, where overflow wraps around as in NumPy instead of being undefined.
_ON_INTEGERS = {
    np.positive: "a",
    np.negative: "-(ulong)a",
    np.absolute: "a < 0 ? -(ulong)a : (ulong)a",
    np.add: "(ulong)a + (ulong)b",
    np.subtract: "(ulong)a - (ulong)b",
    np.multiply: "(ulong)a * (ulong)b",
    np.power: "whole_power(a, b)",
}
_ON_BOOLEANS = {np.absolute: "a", np.add: "a || b", np.multiply: "a && b"}

_PRELUDE = """
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

ulong whole_power(ulong base, ulong exponent) {
    ulong product = 1;
    for (; exponent; exponent >>= 1, base *= base)
        if (exponent & 1) product *= base;
    return product;
}
"""


def type_of(dtype: np.dtype[Any]) -> str:
    if dtype.kind in "biu":
        return ("" if dtype.kind == "i" else "u") + _INTEGERS[dtype.itemsize]
    if dtype.name not in _FLOATS:
        raise InputError(
            f"An OpenCL array can hold {dtype}, but not compute with it. Use float32 or float64, or choose 'cpu'."
        )
    return _FLOATS[dtype.name]


def bits_of(dtype: np.dtype[Any]) -> str:
    """A type of the same size, for copying."""
    return _INTEGERS.get(dtype.itemsize, "long2")


def expression(ufunc: np.ufunc, dtype: np.dtype[Any]) -> str:
    """Of `a` and `b`, which have the result's type."""
    table: dict[Any, str] = {"f": _ON_FLOATS, "b": _ON_BOOLEANS}.get(dtype.kind, _ON_INTEGERS)
    return table[ufunc]


@functools.cache
def elementwise(formula: str, inputs: tuple[tuple[str, Access], ...], result_type: str, ndim: int) -> str:
    """Takes `ndim` sizes, then for each input its value, or its buffer and start and, if strided, `ndim` steps."""
    axes = range(ndim)
    parameters = [f"long size{axis}" for axis in axes]
    lines = ["long rest = i;"]
    lines += [f"const long at{axis} = rest % size{axis}; rest /= size{axis};" for axis in reversed(axes[1:])]
    lines += ["const long at0 = rest;"]
    for name, (type_name, access) in zip("ab", inputs, strict=False):
        if access == "scalar":
            parameters += [f"{type_name} {name}_value"]
            lines += [f"const {result_type} {name} = {name}_value;"]
            continue
        parameters += [f"__global const {type_name} *{name}_values", f"long {name}_start"]
        terms = ["i"]
        if access == "strided":
            parameters += [f"long {name}_step{axis}" for axis in axes]
            terms = [f"at{axis} * {name}_step{axis}" for axis in axes]
        lines += [f"const {result_type} {name} = {name}_values[{' + '.join([f'{name}_start', *terms])}];"]
    return _kernel(result_type, parameters, [*lines, f"out[i] = {formula};"])


@functools.cache
def partial_sums(type_name: str, dtype: np.dtype[Any]) -> str:
    """From (outer, length, inner) to (outer, parts, inner). Neighbouring work items read neighbouring terms."""
    return _kernel(
        type_of(dtype),
        [f"__global const {type_name} *terms", "long start", "long length", "long parts", "long inner"],
        [
            "const long part = i / inner % parts, outer = i / inner / parts;",
            "terms += start + outer * length * inner + i % inner;",
            f"{type_of(dtype) if dtype.kind == 'f' else 'ulong'} total = 0;",
            "for (long at = part; at < length; at += parts) total += terms[at * inner];",
            "out[i] = total;",
        ],
    )


@functools.cache
def stacked_products(dtype: np.dtype[Any]) -> str:
    """Of two dense stacks of small matrices."""
    number = type_of(dtype)
    factors = [
        each for side in ("left", "right") for each in (f"__global const {number} *{side}", f"long {side}_start")
    ]
    return _kernel(
        number,
        [*factors, "long rows", "long depth", "long columns"],
        [
            "left += left_start + i / columns * depth;",
            "right += right_start + i / columns / rows * depth * columns + i % columns;",
            f"{number} total = 0;",
            "for (long at = 0; at < depth; ++at) total += left[at] * right[at * columns];",
            "out[i] = total;",
        ],
    )


def _kernel(result_type: str, parameters: list[str], lines: list[str]) -> str:
    head = ", ".join([f"__global {result_type} *out", "long count", *parameters])
    body = "\n    ".join(["const long i = get_global_id(0);", "if (i >= count) return;", *lines])
    return f"{_PRELUDE}\n__kernel void fill({head}) {{\n    {body}\n}}\n"
