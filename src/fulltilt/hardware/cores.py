"""How many cores this process can keep busy."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from fulltilt.hardware.cgroup import cpu_quota

PLACE_LISTS = "OMP_PLACES", "GOMP_CPU_AFFINITY"
_BINDING_SETTINGS = "OMP_PROC_BIND", "KMP_AFFINITY", *PLACE_LISTS
_OPENMP_LIBRARIES = "libgomp", "libiomp", "libomp"


def available_cores() -> int:
    """The least of the physical cores, the allowed CPUs and the container's quota; at least one.

    The quota is rounded down, since one throttled thread holds up all the others at the end of every kernel.
    """
    limits: list[int] = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if cpus := allowed_cpus():
        limits.append(len(cpus))
    if (quota := cpu_quota()) is not None:
        limits.append(int(quota))
    return max(1, min(limits))


def allowed_cpus() -> set[int]:
    """Empty on macOS, which has no affinity.

    With OMP_PROC_BIND or OMP_PLACES set, OpenMP ties the main thread to one place, so all of its places count.
    """
    own = psutil.Process().cpu_affinity() if hasattr(psutil.Process, "cpu_affinity") else []
    return set(own).union(*openmp_places())


def openmp_places() -> list[set[int]]:
    """The CPUs of each. There are none unless an OpenMP that binds its threads is loaded."""
    if sys.platform != "linux" or not any(map(os.environ.get, _BINDING_SETTINGS)):
        return []
    files = dict.fromkeys(
        os.fsdecode(line.split(maxsplit=5)[-1]) for line in Path("/proc/self/maps").read_bytes().splitlines()
    )
    found: list[set[int]] = []
    for file in (each for each in files if each.rpartition("/")[2].startswith(_OPENMP_LIBRARIES)):
        with suppress(OSError, AttributeError):
            found = max(found, _places_of(ctypes.CDLL(file)), key=len)
    return found


def _places_of(openmp: ctypes.CDLL) -> list[set[int]]:
    places = []
    for place in range(openmp.omp_get_num_places()):
        cpus = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, cpus)
        places.append(set(cpus))
    return places


def unbind(part: int = 0, parts: int = 1) -> None:
    """Let this thread run on all of OpenMP's places, or on a part of them. A new thread has only its parent's."""
    if sys.platform == "linux" and (places := openmp_places()):
        first, end = (len(places) * each // parts for each in (part, part + 1))
        os.sched_setaffinity(0, set[int]().union(*places[first : max(first + 1, end)]))


@contextmanager
def unbound(part: int = 0, parts: int = 1) -> Iterator[None]:
    """For the threads and processes that this one starts meanwhile."""
    if sys.platform != "linux" or not openmp_places():
        yield
        return
    before = os.sched_getaffinity(0)
    unbind(part, parts)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
