"""How many workers there are, and the device and threads that each gets."""

import logging
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Self

import torch

from fulltilt.errors import InputError
from fulltilt.hardware.cores import available_cores
from fulltilt.launchers import Launch, launched
from fulltilt.training.runtime import choose_device

logger = logging.getLogger(__name__)

MOST_WORKERS = 256  # on one host
USE_FEWER = "Use fewer workers, or the device cpu."


@dataclass(frozen=True)
class Ranks:
    """A worker's number among all workers, and among those of its host."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1


@dataclass(frozen=True)
class Placement:
    ranks: Ranks
    devices: tuple[torch.device, ...]  # of this host's workers
    threads: int  # of each
    launch: Launch | None = None  # if another program has started the workers
    may_use_fewer: bool = False  # nobody asked for this many workers
    has_fixed_threads: bool = False

    @property
    def device(self) -> torch.device:
        return self.devices[self.ranks.local_rank]

    def reduced_to(self, workers: int) -> Self:
        ranks = Ranks(0, workers, 0, workers)
        threads = self.threads if self.has_fixed_threads else max(1, self.threads * self.ranks.size // workers)
        return replace(self, ranks=ranks, devices=self.devices[:workers], threads=threads)

    def describe(self) -> str:
        names = ", ".join(dict.fromkeys(map(_name_of, self.devices)))
        if self.ranks.size == 1:
            return f"Device: {names}, CPU threads: {self.threads}"
        here = f" ({self.ranks.local_size} on this host)" if self.ranks.local_size < self.ranks.size else ""
        return f"Device: {names}, workers: {self.ranks.size}{here}, CPU threads for each: {self.threads}"


def place(device: str | torch.device, workers: int | None, threads: int | None, *, cpu_only: bool = False) -> Placement:
    """Without `workers`: as many as a launcher started, one for each GPU that "auto" finds, or else one."""
    if workers is not None and not (isinstance(workers, Integral) and 1 <= workers <= MOST_WORKERS):
        raise InputError(f"workers must be a whole number from 1 to {MOST_WORKERS}, not {workers!r}.")
    first = choose_device("cpu" if cpu_only and device == "auto" else device)
    if cpu_only and first.type != "cpu":
        raise InputError(f"This strategy shares the CPU's memory, so it cannot train on {first}. Choose another one.")
    if launch := None if workers == 1 else launched():  # each of a launcher's processes may train a model of its own
        if workers not in (None, launch.size):
            raise InputError(
                f"{launch.launcher} started {launch.size} workers, but workers is {workers}. Leave it out."
            )
        ranks = Ranks(launch.rank, launch.size, launch.local_rank, launch.local_size)
    else:
        count = int(workers or (torch.cuda.device_count() if device == "auto" and first.type == "cuda" else 1))
        ranks = Ranks(0, count, 0, count)
    each, may_use_fewer = threads or _threads_for_each(ranks, launch), workers is None and not launch
    return Placement(ranks, _devices(first, ranks, launch), each, launch, may_use_fewer, threads is not None)


def _devices(first: torch.device, ranks: Ranks, launch: Launch | None) -> tuple[torch.device, ...]:
    count = ranks.local_size
    if first.type == "cpu" or ranks.size == 1:
        return (first,) * count
    if first.type != "cuda":
        raise InputError(f"Several workers need CPUs or CUDA devices, not {first}. Use one worker, or the device cpu.")
    # A launcher may show each worker only its own GPU. Joining finds out whether two have the same.
    if count > (visible := torch.cuda.device_count()) and not launch:
        raise InputError(f"{count} workers need a GPU each, but there are {visible}. {USE_FEWER}")
    if first.index is None or first.index == ranks.local_rank % visible:
        return tuple(torch.device("cuda", index % visible) for index in range(count))
    if count > 1:
        raise InputError(f"{count} workers cannot share {first}. Use the device cuda, and set CUDA_VISIBLE_DEVICES.")
    return (first,)


def _threads_for_each(ranks: Ranks, launch: Launch | None) -> int:
    cores = available_cores()
    if launch and launch.cpus:  # it may be bound to those, and then sees no others
        return min(launch.cpus, cores, torch.get_num_threads())
    if ranks.local_size > cores and ranks.local_rank == 0:
        logger.warning(f"{ranks.local_size} workers share {cores} cores here. More workers than cores are slower.")
    if launch and ranks.local_size > 1:
        own = torch.get_num_threads()  # 1 is torchrun's default, and no choice of the user's
        return max(1, min(cores // ranks.local_size, cores if own == 1 else own))
    return max(1, min(cores, torch.get_num_threads()) // ranks.local_size)


def _name_of(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)
