"""Loads the C++ kernels for this processor, and lends them PyTorch's threads and its view of tensors.

This module works without the extension. Those that import `fulltilt._native` are imported only once `load` succeeded.
"""

import ctypes
import functools
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fulltilt.engine import internals
from fulltilt.engine.fallback import notice
from fulltilt.errors import InputError

if TYPE_CHECKING:
    from fulltilt._native import Kernels

SWITCH = "FULLTILT_ISA"
HALVES = (torch.bfloat16, torch.float16)
DTYPES = (torch.float32, torch.bool, torch.int64, *HALVES)  # the `Element`s of csrc/api.h

# From PyTorch's stable C interface, in the order of `Interface` in csrc/python/tensors.cpp.
_INTERFACE = """get_layout get_device_type get_dtype get_numel get_dim get_sizes get_strides get_data_ptr
create_tensor_from_blob delete_tensor_object cpu_addmm_out
layout_strided device_type_cpu dtype_float32 dtype_bool dtype_int64 dtype_bfloat16 dtype_float16"""

kernels: "Kernels"  # set by `load`


@functools.cache
def load() -> str | None:
    """Make `kernels` ready, or return why PyTorch has to do all the work."""
    global kernels
    wanted = os.environ.get(SWITCH, "").strip().lower()
    if wanted == "none":
        return f"{SWITCH}=none turns the kernels off"
    if internals.missing:
        return internals.fallback_reason()
    try:
        from fulltilt import _native

        _native.use_thread_pool(_functions("torch_parallel_for", "torch_get_num_threads") + _thread_limits())
        with internals.without_function_modes(), internals.without_dispatch_modes(), torch.inference_mode(False):
            makers = [torch.empty(0, dtype=dtype, device="cpu").new_empty_strided for dtype in DTYPES]
        interface = _functions(*(f"aoti_torch_{name}" for name in _INTERFACE.split()))
        _native.use_torch(interface, (*makers, Tensor, nn.Parameter, *internals.FOR_THE_EXTENSION))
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


def cpu_features() -> Mapping[str, Any]:
    """With the sizes of its caches. Empty for an older torch, which cannot tell."""
    return torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}


def _thread_limits() -> list[int]:
    """For the `ThreadPool` of csrc/runtime/threads.h. PyTorch's build for Windows hides its MKL."""
    names = ["omp_set_num_threads", *["MKL_Set_Num_Threads_Local"] * torch.backends.mkl.is_available()]
    try:
        return [*_functions(*names), 0][:2]
    except AttributeError:
        return [0, 0]


def _functions(*names: str) -> list[int]:
    name = {"darwin": "libtorch_cpu.dylib", "win32": "torch_cpu.dll"}.get(sys.platform, "libtorch_cpu.so")
    bundled = Path(torch.__file__).parent / "lib" / name
    # Conda and Linux distributions keep the library elsewhere. It is loaded already, so its name is enough.
    library = ctypes.CDLL(str(bundled) if bundled.exists() else bundled.name)
    return [ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0 for name in names]
