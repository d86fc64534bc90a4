"""PyTorch's loader processes, set up to live beside a training loop that saves its work on a signal."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import cloudpickle
import torch
from torch.utils.data import DataLoader, get_worker_info

from fulltilt.engine import internals
from fulltilt.hardware.cores import allowed_cpus, unbound

_NICENESS = 10  # and not the lowest priority, which other programs could starve


@dataclass(frozen=True)
class LoaderSettings:
    """The arguments of a DataLoader that concern its processes."""

    num_workers: int
    prefetch_factor: int | None = None
    persistent_workers: bool = False
    timeout: float = 0
    worker_init_fn: Callable[[int], None] | None = None
    start_method: str | None = None

    @classmethod
    def of(cls, loader: DataLoader[Any]) -> Self:
        context = loader.multiprocessing_context
        timing = loader.num_workers, loader.prefetch_factor, loader.persistent_workers, loader.timeout
        return cls(*timing, loader.worker_init_fn, context and context.get_start_method())

    def loader(self, dataset: Any, collate: Callable[[Any], Any], **batching: Any) -> DataLoader[Any]:
        # Any other start method would run the user's script again.
        method = self.start_method or ("fork" if sys.platform == "linux" else None)
        return DataLoader(
            dataset,
            collate_fn=collate,
            num_workers=self.num_workers,
            prefetch_factor=self.prefetch_factor,
            timeout=self.timeout,
            worker_init_fn=_Start(self.worker_init_fn, _training_fills_the_cpus()),
            multiprocessing_context=method if self.num_workers else None,
            **batching,
        )


class StandIn:
    """A dataset of ours around the user's. A `worker_init_fn` sees theirs, and it can be sent to a fresh process."""

    def __init__(self, load: Callable[[Any], Any], dataset: Any) -> None:
        self._load, self.dataset = load, dataset

    def __getitem__(self, key: Any) -> Any:
        return self._load(key)

    def __reduce__(self) -> tuple[Any, ...]:
        return _stand_in, (cloudpickle.dumps((self._load, self.dataset)),)


def _stand_in(pickled: bytes) -> StandIn:
    return StandIn(*pickle.loads(pickled))


def start(loader: DataLoader[Any]) -> Iterator[Any]:
    """A forked process must not collect this one's garbage: ending a CUDA graph or a process group there is fatal."""
    if not loader.num_workers:
        return iter(loader)
    gc.freeze()
    try:
        with unbound():
            return iter(loader)
    finally:
        gc.unfreeze()


@contextmanager
def iterating(loader: DataLoader[Any]) -> Iterator[Iterator[Any]]:
    """The processes end with the block, and not only once no traceback refers to them."""
    batches = start(loader)
    try:
        yield batches
    finally:
        if not loader.persistent_workers:
            internals.stop_loader_processes(batches)


@dataclass(frozen=True)
class _Start:
    users_own: Callable[[int], None] | None
    gives_way: bool

    def __call__(self, number: int) -> None:
        if self.gives_way:
            os.nice(_NICENESS)
        if hasattr(signal, "sigtimedwait"):
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            threading.Thread(target=_end_with_parent, daemon=True).start()
        if (info := get_worker_info()) is not None and isinstance(info.dataset, StandIn):
            object.__setattr__(info, "dataset", info.dataset.dataset)
        if self.users_own is not None:
            self.users_own(number)


def _training_fills_the_cpus() -> bool:
    """A loader that then takes one thread's core stalls them all. It had better work while the step waits."""
    return sys.platform == "linux" and 1 < torch.get_num_threads() >= len(allowed_cpus())


def _end_with_parent() -> None:
    """On its SIGTERM, or once it is gone, which PyTorch misses if it was killed while this process started.

    A scheduler sends SIGTERM to every process. The step must still get its batch, so that the run can be saved.
    """
    parent = multiprocessing.parent_process()
    while parent is not None and parent.is_alive():
        if (sent := signal.sigtimedwait([signal.SIGTERM], 0.5)) and sent.si_pid == parent.pid:
            break
    os._exit(0)
