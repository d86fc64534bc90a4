"""Lists OpenCL's platforms, through pyopencl's loader or else the system's."""

# ruff: noqa: UP006, UP035, UP045
import ctypes
import importlib
import sys
from typing import Callable, List, Optional

LOADERS = {"win32": "OpenCL.dll", "darwin": "/System/Library/Frameworks/OpenCL.framework/OpenCL"}
PLATFORM_NOT_FOUND = -1001
PLATFORM_NAME = 0x0902


def ask(tell: Callable[..., None]) -> None:
    try:
        tell(platforms=[platform.name for platform in importlib.import_module("pyopencl").get_platforms()])
    except Exception as error:
        tell(platforms=[] if "PLATFORM_NOT_FOUND" in str(error) else ask_system_loader())


def ask_system_loader() -> Optional[List[str]]:
    try:
        loader = ctypes.CDLL(LOADERS.get(sys.platform, "libOpenCL.so.1"))
    except OSError:
        return None
    platforms, count = (ctypes.c_void_p * 64)(), ctypes.c_uint()
    if loader.clGetPlatformIDs(len(platforms), platforms, ctypes.byref(count)) not in (0, PLATFORM_NOT_FOUND):
        return None
    names = []
    for platform in platforms[: count.value]:
        name = ctypes.create_string_buffer(1024)
        loader.clGetPlatformInfo(ctypes.c_void_p(platform), PLATFORM_NAME, ctypes.c_size_t(len(name)), name, None)
        names.append(name.value.decode(errors="replace"))
    return names
