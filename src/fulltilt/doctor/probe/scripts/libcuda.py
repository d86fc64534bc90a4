"""Asks CUDA's own driver library, for the Jetsons that have no NVML."""

# ruff: noqa: UP032, UP035
import ctypes
from typing import Callable

CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76


def ask(tell: Callable[..., None]) -> None:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return
    version, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if library.cuDriverGetVersion(ctypes.byref(version)):  # a toolkit's stub fails here
        return
    tell(cuda="{}.{}".format(version.value // 1000, version.value % 1000 // 10))
    status = library.cuInit(0)
    if status:
        tell(error="cuInit failed with CUDA error {}.".format(status))
        return
    library.cuDeviceGetAttribute(ctypes.byref(major), CAPABILITY_MAJOR, 0)
    library.cuDeviceGetAttribute(ctypes.byref(minor), CAPABILITY_MINOR, 0)
    if major.value:
        tell(capability="{}.{}".format(major.value, minor.value))
