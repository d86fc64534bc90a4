"""Loads the C++ kernels for this processor, and lends them PyTorch's threads.

This module works without the extension. Those that import `fulltilt._native` are imported only once `load` succeeded.
"""

import ctypes
import functools
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from fulltilt.engine.fallback import notice
from fulltilt.errors import InputError

if TYPE_CHECKING:
    from fulltilt._native import Kernels

SWITCH = "FULLTILT_ISA"

kernels: "Kernels"  # set by `load`


@functools.cache
def load() -> str | None:
    """Make `kernels` ready, or return why PyTorch has to do all the work."""
    global kernels
    wanted = os.environ.get(SWITCH, "").strip().lower()
    if wanted == "none":
        return f"{SWITCH}=none turns the kernels off"
    try:
        from fulltilt import _native

        _native.use_thread_pool(_thread_pool_functions())
    except (ImportError, OSError, AttributeError) as error:
        reason = f"the compiled kernels cannot be loaded ({error})"
        notice("extension", f"{reason}, so PyTorch runs the model. `fulltilt doctor` says how to get them.")
        return reason
    usable = {candidate.name: candidate for candidate in _native.usable_kernels()}
    if wanted and wanted not in usable:
        choices = ", ".join([*usable, "none"])
        raise InputError(f"{SWITCH}={wanted}: this processor has no such kernels. Unset it, or use one of: {choices}.")
    kernels = usable[wanted or next(iter(usable))]
    return None


def _thread_pool_functions() -> list[int]:
    name = {"darwin": "libtorch_cpu.dylib", "win32": "torch_cpu.dll"}.get(sys.platform, "libtorch_cpu.so")
    bundled = Path(torch.__file__).parent / "lib" / name
    # Conda and Linux distributions keep the library elsewhere. It is loaded already, so its name is enough.
    library = ctypes.CDLL(str(bundled) if bundled.exists() else bundled.name)
    functions = (library.torch_parallel_for, library.torch_get_num_threads)
    return [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]
