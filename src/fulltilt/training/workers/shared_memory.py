"""Memory that the workers of one host share, and small messages through it."""

import mmap
import os
import select
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fulltilt.engine.sharding.shard import Doubles

AllGather = Callable[[Any], list[Any]]

# A core that has gone to sleep takes longer to wake than a small message takes to arrive.
SECONDS_AWAKE = 0.02
_MEMORY_FOLDER = Path("/dev/shm")


def shared_bytes(size: int, rank: int, all_gather: AllGather) -> Tensor:
    """Every worker calls this. The memory lasts as long as one of them holds it."""
    if sys.platform == "win32":  # a mapped file could not be deleted, but memory can have a name
        shared = mmap.mmap(-1, size, tagname=all_gather(f"fulltilt-{uuid.uuid4().hex}")[0])
        all_gather(None)
        return torch.frombuffer(shared, dtype=torch.uint8)
    with _common_folder(size, rank, all_gather) as folder:
        return torch.from_file(str(folder / "memory"), shared=True, size=size, dtype=torch.uint8)


def can_share(rank: int, all_gather: AllGather) -> bool:
    """Not on Windows, which has no named pipes of this kind, nor from a container for each worker."""
    if sys.platform == "win32":
        return False
    with _common_folder(0, rank, all_gather) as folder:
        return all(all_gather(os.access(folder, os.W_OK)))


@contextmanager
def _common_folder(size: int, rank: int, all_gather: AllGather) -> Iterator[Path]:
    """Only this user can enter it. It is gone once all have left the block."""
    name = ""
    if rank == 0:
        # Containers often have only 64 MB there, and a write past that kills the process.
        has_room = os.access(_MEMORY_FOLDER, os.W_OK) and shutil.disk_usage(_MEMORY_FOLDER).free > 2 * size
        name = tempfile.mkdtemp(prefix="fulltilt-", dir=_MEMORY_FOLDER if has_room else None)
    try:
        yield Path(all_gather(name)[0])
        all_gather(None)
    finally:
        if name:
            shutil.rmtree(name, ignore_errors=True)


class Board:
    """Each worker writes a row, and reads them all once the others have written theirs.

    They tell each other so through pipes, in log2(workers) rounds. Unlike a flag in memory, a pipe orders the writes on
    any processor, lets a waiting worker sleep, and ends when its writer does.
    """

    def __init__(self, length: int, rank: int, size: int, all_gather: AllGather) -> None:
        # Two boards take turns, so that nobody overwrites a row that a slower worker still reads.
        memory = shared_bytes(2 * size * length * 8, rank, all_gather)
        self._boards: list[Doubles] = list(memory.view(torch.float64).view(2, size, length).numpy())
        self._rank = rank
        distances = [1 << power for power in range((size - 1).bit_length())]
        with _common_folder(0, rank, all_gather) as folder:
            for distance in distances:
                os.mkfifo(folder / f"{rank}-{distance}")
            self._inlets = [os.open(folder / f"{rank}-{each}", os.O_RDONLY | os.O_NONBLOCK) for each in distances]
            all_gather(None)
            self._outlets = [os.open(folder / f"{(rank + each) % size}-{each}", os.O_WRONLY) for each in distances]

    def swap(self, own: Doubles) -> Doubles:
        """The rows hold until the next call. Raises RuntimeError, as Gloo does, if a worker is gone."""
        self._boards.reverse()
        self._boards[0][self._rank, : len(own)] = own
        for inlet, outlet in zip(self._inlets, self._outlets, strict=True):
            with suppress(BrokenPipeError):  # whoever waits for that worker finds out
                os.write(outlet, b".")
            if not _next_byte(inlet):
                raise RuntimeError("a worker has left")
        return self._boards[0]

    def close(self) -> None:
        for pipe in (*self._inlets, *self._outlets):
            os.close(pipe)


def _next_byte(pipe: int) -> bytes:
    poller, end = select.poll(), time.perf_counter() + SECONDS_AWAKE
    poller.register(pipe, select.POLLIN)
    while not poller.poll(0 if time.perf_counter() < end else None):
        os.sched_yield()
    return os.read(pipe, 1)
