"""Which devices there are, and the back end of each."""

import re
import threading
from contextlib import suppress

from fulltilt.compute.backends.base import Backend, Device
from fulltilt.compute.backends.cpu import CpuBackend
from fulltilt.compute.backends.cuda import CudaBackend
from fulltilt.compute.backends.opencl import OpenClBackend
from fulltilt.errors import InputError

__all__ = ["Device", "backend_for", "devices"]

_KINDS: dict[str, type[Backend]] = {"cpu": CpuBackend, "cuda": CudaBackend, "opencl": OpenClBackend}
_opened: dict[str, Backend] = {}
_opening = threading.Lock()  # two OpenCL contexts on one device could not share their arrays


def devices() -> list[Device]:
    """The CPU, then the CUDA and OpenCL devices whose packages and drivers are installed."""
    found = []
    for kind in _KINDS.values():
        with suppress(Exception):  # one broken driver must not hide the other devices
            found += kind.find()
    return found


def backend_for(device: str | Device) -> Backend:
    """The one back end of a device. "cuda" and "opencl" name the first of their kind."""
    name = str(device)
    if name not in _opened:
        with _opening:
            _opened[name] = _open(name)
    return _opened[name]


def _open(name: str) -> Backend:
    parts = re.fullmatch(r"(cpu|cuda|opencl)(?::([0-9]{1,9}))?", name)
    if not parts:
        raise InputError(f"{name!r} is not a device. {_choices()}")
    kind, index = _KINDS[parts[1]], int(parts[2] or 0)
    found = kind.find()
    if index >= len(found):
        raise InputError(f"This machine has no {name}. {_choices()}")
    device = found[index]
    if device.id not in _opened:
        _opened[device.id] = kind(device)
    return _opened[device.id]


def _choices() -> str:
    return f"Choose one of: {', '.join(device.id for device in devices())}."
