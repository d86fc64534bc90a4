"""What a C declaration means: its name, its numbers, and whether it points to them."""

import re
import sys
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fulltilt.compute.kernels.preprocessing import Tokens
from fulltilt.compute.kernels.program import Language, Parameter

# A typedef's or an enum's meaning, by its name. Of a typedef that cannot be passed, it gives the reason.
Lookup = Callable[[str], Parameter | str | None]

_IGNORED = {
    *("volatile", "restrict", "__restrict", "__restrict__", "register", "static", "extern", "constexpr", "typename"),
    *("enum", "__grid_constant__", "__constant__", "__device__", "__global", "__private"),
}
_BARE_SPACES = {"global", "local", "constant", "private"}
_WORDS = {"signed", "unsigned", "short", "long", "int", "char"}
_NAMED = {
    "void": "V",
    "bool": "?",
    "float": "f4",
    "double": "f8",
    "half": "f2",
    "__half": "f2",
    "__nv_bfloat16": "u2",
    "char": "i1",
    "uchar": "u1",
    "short": "i2",
    "ushort": "u2",
    "int": "i4",
    "uint": "u4",
    "long": "i8",
    "ulong": "u8",
    "longlong": "i8",
    "ulonglong": "u8",
    "size_t": "u8",
    "uintptr_t": "u8",
    "ptrdiff_t": "i8",
    "intptr_t": "i8",
    **{f"{sign}int{8 * size}_t": f"{sign or 'i'}{size}" for sign in ("", "u") for size in (1, 2, 4, 8)},
}
_ALIASES = {
    "dim3": "uint3",
    "cuComplex": "float2",
    "cuFloatComplex": "float2",
    "cuDoubleComplex": "double2",
    "nv_half": "__half",
    "__nv_half": "__half",
    "nv_half2": "__half2",
    "__nv_half2": "__half2",
    "nv_bfloat16": "__nv_bfloat16",
    "nv_bfloat162": "__nv_bfloat162",
}
_LANES = {"cuda": {1: 1, 2: 2, 3: 3, 4: 4}, "opencl": {2: 2, 3: 4, 4: 4, 8: 8, 16: 16}}  # OpenCL pads 3 to 4


class UnsupportedTypeError(Exception):
    def __init__(self, name: str, reason: str) -> None:
        self.name, self.reason = name, reason


def declared(tokens: Tokens, language: Language, lookup: Lookup) -> Parameter:
    """Of one declaration with no initialiser. Its name may be empty. An array counts as a pointer."""
    if language == "opencl":
        tokens = [f"__{token}" if token in _BARE_SPACES else token for token in tokens]
    text = re.sub(r" ?:: ?", "::", " ".join(tokens))
    text, extents = re.subn(r"\[.*\]", "", text)
    rows = re.search(r"\( \*[^()]*\)", text) is not None and extents > 0  # float (*rows)[3]
    words = [word for word in text.split() if word not in _IGNORED and not (rows and word in "()")]
    stars = words.count("*") + (extents and not rows)
    qualifiers = words[: words.index("*")] if "*" in words else words
    names = [word for word in words if word not in ("*", "const", "__constant", "__local")]
    is_named = len(names) > 1 and names[-1] not in _WORDS and names[-1].isidentifier()
    name = names.pop() if is_named else ""

    if "&" in names:
        raise UnsupportedTypeError(name, "it is a reference")
    base = _built_in(names, language) or (lookup(names[0]) if len(names) == 1 else None)
    if base is None:
        raise UnsupportedTypeError(name, f"its type, {_spelled(names)}, is not a number or a vector of numbers")
    if isinstance(base, str):
        raise UnsupportedTypeError(name, f"it is declared as {names[0]}, and behind that name {base}")
    if stars + base.is_pointer > 1:
        raise UnsupportedTypeError(name, "it is a pointer to a pointer")
    if base.dtype.kind == "V" and not (stars or base.is_pointer):
        return replace(base, name=name)
    # A `const` on a pointer's typedef fixes the pointer, and not what it points to.
    is_const = base.is_const or (not base.is_pointer and ("const" in qualifiers or "__constant" in qualifiers))
    spelling = " ".join(["const"] * ("const" in qualifiers) + names) + "*" * stars
    is_local = base.is_local or "__local" in qualifiers
    is_pointer = bool(stars or base.is_pointer)
    return replace(base, name=name, spelling=spelling, is_pointer=is_pointer, is_const=is_const, is_local=is_local)


def _spelled(words: list[str]) -> str:
    return re.sub(r" (?=[<>,])|(?<=<) ", "", " ".join(words))


def _built_in(names: list[str], language: Language) -> Parameter | None:
    if names and _WORDS.issuperset(names):
        size = "char" if "char" in names else "short" if "short" in names else "long" * names.count("long") or "int"
        name = "u" * ("unsigned" in names) + size
    elif len(names) == 1:
        name = re.sub(r"^(::)?((cuda::)?std::)?", "", names[0])
    else:
        return None
    name = _ALIASES.get(name, name)
    vector = re.fullmatch(r"([a-z]+|__half|__nv_bfloat16)(\d+)", name)
    name, lanes = (vector[1], _LANES[language].get(int(vector[2]))) if vector else (name, 1)
    if name not in _NAMED or lanes is None or (vector and name in ("void", "bool")):
        return None
    code = _NAMED[name]
    if name in ("long", "ulong") and language == "cuda" and sys.platform == "win32":
        code = f"{code[0]}4"
    is_padded = bool(vector and int(vector[2]) != lanes)
    return Parameter("", name, np.dtype(code), lanes, is_padded=is_padded, is_bfloat16=name == "__nv_bfloat16")
