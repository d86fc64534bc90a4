"""Asks NVIDIA's driver, which can hang when it is broken."""

import ctypes
from collections.abc import Callable
from typing import Any

import pynvml

FABRIC_STATES = {1: "not started", 2: "in progress", 3: "completed"}


class Fabric(ctypes.Structure):
    """The driver's nvmlGpuFabricInfo_t. Most releases of pynvml give its first field a wrong size."""

    _fields_ = (
        ("cluster", ctypes.c_ubyte * 16),
        ("status", ctypes.c_int),
        ("clique", ctypes.c_uint),
        ("state", ctypes.c_ubyte),
    )


def ask(tell: Callable[..., None]) -> None:
    try:
        pynvml.nvmlInit()
        tell(version=pynvml.nvmlSystemGetDriverVersion())
        if cuda := optional(pynvml.nvmlSystemGetCudaDriverVersion):
            tell(cuda=f"{cuda // 1000}.{cuda % 1000 // 10}")
        cards = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            if (card := optional(pynvml.nvmlDeviceGetHandleByIndex, index)) is not None:
                capability = optional(pynvml.nvmlDeviceGetCudaComputeCapability, card)
                cards.append(
                    {
                        "name": optional(pynvml.nvmlDeviceGetName, card),
                        "uuid": optional(pynvml.nvmlDeviceGetUUID, card),
                        "capability": "{}.{}".format(*capability) if capability else None,
                        "fabric": optional(fabric_state, card),
                    }
                )
        tell(cards=cards)
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            tell(error=f"Failed to initialize NVML: {error}")


def fabric_state(card: object) -> str | None:
    """Cards tell it from Hopper on, and only where there is an NVSwitch."""
    if not hasattr(pynvml, "nvmlDeviceGetGpuFabricInfo"):
        return None
    fabric = Fabric()
    pynvml.nvmlDeviceGetGpuFabricInfo(card, ctypes.byref(fabric))
    state = FABRIC_STATES.get(fabric.state)
    return "failed" if state == "completed" and fabric.status else state


def optional(question: Callable[..., Any], *arguments: object) -> Any:
    """An old driver lacks some functions, and one broken card must not hide the others."""
    try:
        return question(*arguments)
    except (pynvml.NVMLError, UnicodeDecodeError):
        return None
