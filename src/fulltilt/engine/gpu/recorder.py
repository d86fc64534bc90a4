"""The calls to CUDA that graphs need. The rest of this package also runs on the CPU, given another recorder."""

import gc
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, Protocol, TypeVar

import torch

from fulltilt.engine import internals
from fulltilt.engine.fallback import FallbackError
from fulltilt.errors import InputError

SWITCH = "FULLTILT_CUDA_GRAPHS"

Result = TypeVar("Result")
Replay = Callable[[], None]

# The allocator of pinned memory goes on pointing at a graph whose capture could not end.
_failed_graphs: list[torch.cuda.CUDAGraph] = []


class Recorder(Protocol):
    device: torch.device
    generator: torch.Generator

    def record(self, work: Callable[[], Result]) -> tuple[Replay, Result]:
        """Every replay refills the tensors of the result. This thread must have done the same work before."""

    def noting_waits(self) -> AbstractContextManager[list[str]]:
        """Once the block has ended, the list has an entry for each time that the host waited for the device."""


def recorder_for(device: torch.device) -> Recorder | None:
    # PyTorch also calls AMD's GPUs "cuda".
    return CudaRecorder(device) if device.type == "cuda" and torch.version.hip is None else None


def are_graphs_allowed() -> bool:
    if (setting := os.environ.get(SWITCH) or "1") not in ("0", "1"):
        raise InputError(f"{SWITCH} is {setting!r}. Set it to 0 to turn CUDA graphs off, or unset it.")
    return setting == "1"


class CudaRecorder:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.generator: torch.Generator = torch.cuda.default_generators[device.index]
        self._stream = torch.cuda.Stream(device)

    def record(self, work: Callable[[], Result]) -> tuple[Replay, Result]:
        torch.cuda.synchronize(self.device)
        try:
            # This block also restores the current stream, which `torch.cuda.graph` does not do after a failure.
            with torch.cuda.device(self.device), torch.cuda.stream(self._stream), _workspaces_of_its_own():
                return self._capture(work)
        finally:
            torch.cuda.synchronize(self.device)

    def _capture(self, work: Callable[[], Result]) -> tuple[Replay, Result]:
        torch.cuda.empty_cache()  # a graph cannot use what is cached outside it
        graph, pool, reserved = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle(), torch.cuda.memory_reserved()
        try:
            with self._capturing(graph, pool):
                result = work()
        except BaseException:
            self._clean_up_after(graph, pool)
            raise
        if 2 * (torch.cuda.memory_reserved() - reserved) > torch.cuda.mem_get_info()[0]:
            raise FallbackError("a graph would leave too little memory for batches of other shapes")
        return graph.replay, result

    def _clean_up_after(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        """After a capture that could not end, the allocator frees nothing that two streams have used, and the
        generator refuses to draw (pytorch/pytorch#180395)."""
        with suppress(RuntimeError):  # it did end, or this torch has cleaned up by itself
            internals.abandon_graph_pool(self.device.index, pool)
            _failed_graphs.append(graph)
        with suppress(RuntimeError), self._capturing(torch.cuda.CUDAGraph(), None):
            torch.zeros(1, device=self.device)

    @contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
        was_collecting = gc.isenabled()
        gc.disable()  # freeing an older graph would spoil this capture
        try:
            # Other threads, such as NCCL's and a DataLoader's, may go on calling CUDA.
            with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                yield
        finally:
            if was_collecting:
                gc.enable()

    @contextmanager
    def noting_waits(self) -> Iterator[list[str]]:
        waits: list[str] = []
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode(max(mode, 1))
            try:
                yield waits
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        waits += [str(each.message) for each in caught if "called a synchronizing" in str(each.message)]


@contextmanager
def _workspaces_of_its_own() -> Iterator[None]:
    """Makes cuBLAS take its workspace from the graph's memory, and never hand that to another caller.

    PyTorch keeps one for each stream, and frees it along with any graph of that stream (pytorch/pytorch#193402).
    """
    internals.forget_cublas_workspaces()
    try:
        yield
    finally:
        internals.forget_cublas_workspaces()
