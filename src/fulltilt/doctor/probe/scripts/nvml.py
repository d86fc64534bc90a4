"""Asks NVIDIA's driver, which can hang when it is broken."""

from collections.abc import Callable
from typing import Any

import pynvml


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
                    }
                )
        tell(cards=cards)
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            tell(error=f"Failed to initialize NVML: {error}")


def optional(question: Callable[..., Any], *arguments: object) -> Any:
    """An old driver lacks some functions, and one broken card must not hide the others."""
    try:
        return question(*arguments)
    except (pynvml.NVMLError, UnicodeDecodeError):
        return None
