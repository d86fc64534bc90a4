"""Finds a kernel in PTX, which has the sizes of its parameters but not their types."""

import os
import re
from dataclasses import replace
from pathlib import Path

from fulltilt.compute.kernels.program import Parameter, Prototype, Source
from fulltilt.compute.kernels.prototype import read_prototype
from fulltilt.compute.kernels.source import is_path, load_source
from fulltilt.errors import InputError

_POINTER_BYTES = 8
_ENTRY = re.compile(r"\.entry\s+([\w$%]+)\s*(?:\(([^)]*)\))?")
_PARAMETER = re.compile(r"\.param\b[^,]*?\.[busf](\d+)\b[^,\[]*(?:\[(\d+)\])?")


def read_ptx_prototype(ptx: Source, given: str | os.PathLike[str] | None, name: str | None) -> tuple[Prototype, str]:
    """The prototype, from a .cu file, a declaration or a list of types, and the name of the entry that it fits."""
    entries = entries_of(ptx.text)
    if given is None:
        given = Path(ptx.name).with_suffix(".cu")
        if ptx.name == "<source>" or not given.is_file():
            raise InputError(
                f"{ptx.name} is PTX, which does not say its parameters' types. Give `prototype`: its .cu file, "
                'or a list such as "const float*, float*, int".'
            )
    if isinstance(given, str) and not (is_path(given) and Path(given).suffix) and "__global__" not in given:
        is_declaration = re.match(r'\s*(extern\s*"C"\s*)?void\s+\w+\s*\(', given)
        text = f"__global__ {given};" if is_declaration else f"__global__ void unnamed({given});"
        prototype = read_prototype(Source(text, "cuda", "The prototype"), None)
        prototype = replace(prototype, name=name or (prototype.name if is_declaration else ""))
    else:
        prototype = read_prototype(load_source(given), _unmangled(name) if name and name in entries else name)

    named = [name] if name and name in entries else [entry for entry in entries if _fits(entry, prototype.name)]
    sizes = list(map(size_of, prototype.parameters))
    fitting = [entry for entry in named if entries[entry] == sizes]
    if len(fitting) == 1:
        return replace(prototype, name=prototype.name or fitting[0]), fitting[0]
    if len(named) == 1:
        raise InputError(
            f"{ptx.name}: {named[0]} takes parameters of {entries[named[0]]} bytes, but the prototype's have {sizes}. "
            "Correct the prototype, or compile the PTX again."
        )
    raise InputError(f"{ptx.name}: choose one of its entries with `name`: {', '.join(entries) or 'it has none'}.")


def entries_of(text: str) -> dict[str, list[int]]:
    """The bytes of each kernel's parameters, by its name."""
    return {
        entry: [int(bits) // 8 * int(count or 1) for bits, count in _PARAMETER.findall(parameters)]
        for entry, parameters in _ENTRY.findall(re.sub(r"//.*", "", text))
    }


def constant_symbols(text: str) -> dict[str, str]:
    """By each constant's name in C++."""
    symbols = re.findall(r"\.const\s+(?:\.align\s+\d+\s+)?(?:\.\w+\s+)+([\w$]+)", text)
    return {_unmangled(symbol): symbol for symbol in symbols}


def size_of(parameter: Parameter) -> int:
    return _POINTER_BYTES if parameter.is_pointer else parameter.dtype.itemsize * parameter.lanes


def _fits(entry: str, name: str) -> bool:
    return not name or f"::{_unmangled(entry)}".endswith(f"::{name.partition('<')[0]}")


def _unmangled(entry: str) -> str:
    """The namespaces and the name in a C++ symbol, without its types."""
    if not (start := re.match(r"_Z(N?)L?", entry)):
        return entry
    names: list[str] = []
    rest = entry[start.end() :]
    while (length := re.match(r"\d+", rest)) and (start[1] or not names):
        names.append(rest[length.end() : length.end() + int(length[0])])
        rest = rest[length.end() + int(length[0]) :]
    return "::".join(name for name in names if not name.startswith("_GLOBAL__N"))
