"""Runs the C preprocessor over the user's files alone. Other headers are left out, as they mostly serve host code."""

import os
from pathlib import Path

from fulltilt.compute.kernels.host.compiler import Compiler
from fulltilt.compute.kernels.includes import system_headers
from fulltilt.compute.kernels.program import Prototype, Source
from fulltilt.compute.kernels.tokens import line_directive

_MACROS_FOR_CONDITIONS = ("float.h", "limits.h", "stdint.h")
_DEFINED = ("__CUDACC__", "__CUDA_ARCH__=750")
_ASSERT = "#undef assert\n#ifdef NDEBUG\n#define assert(...) void()\n#endif\n"


def preprocess(compiler: Compiler, source: Source, prototype: Prototype, scratch: Path) -> str:
    """It reads copies, which are in UTF-8 and are what the cache's key describes."""

    def copy_of(path: str | Path) -> Path:
        return scratch / "own" / os.path.abspath(path).lstrip("/")  # noqa: PTH100 (links stay as they were named)

    for name in sorted(system_headers(source, prototype).difference(_MACROS_FOR_CONDITIONS), reverse=True):
        if not (blank := scratch / "system" / name).is_dir():
            _write(blank, _ASSERT if name in ("assert.h", "cassert") else "")
    for path, text in prototype.headers:
        _write(copy_of(path), line_directive(path, 1) + text)
    folder = copy_of(source.folder or ".")
    _write(main := folder / "fulltilt-main.cu", line_directive(source.name, 1) + source.text)
    flags = [f"-D{name}" for name in _DEFINED] + [
        word for name in _MACROS_FOR_CONDITIONS for word in ("-imacros", name)
    ]
    return compiler.run("-E", *flags, "-iquote", folder, "-I", folder, "-I", scratch / "system", "-x", "c++", main)


def _write(file: Path, text: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text + "\n", encoding="utf-8", errors="replace")
