"""How many cores this process can keep busy."""

import os

import psutil

from fulltilt.hardware.cgroup import cpu_quota


def available_cores() -> int:
    """The least of the physical cores, the affinity mask and the container's quota; at least one.

    The quota is rounded down, since one throttled thread holds up all the others at the end of every kernel.
    """
    limits: list[int] = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(psutil.Process, "cpu_affinity"):  # macOS has none
        limits.append(len(psutil.Process().cpu_affinity()))
    if (quota := cpu_quota()) is not None:
        limits.append(int(quota))
    return max(1, min(limits))
