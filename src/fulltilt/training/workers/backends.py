"""Connects Gloo and NCCL. Their process groups are our own, and leave the caller's default group alone."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from fulltilt.engine import internals
from fulltilt.training.workers.placement import Ranks

LOOPBACK = "127.0.0.1"

# The watchdog decides when a wait is too long: it knows how long a step takes, and does not count a suspension.
FOREVER = timedelta(days=7)
_c10d: Any = dist  # its classes for Gloo and NCCL have no complete type stubs


@dataclass(frozen=True)
class Backends:
    """Small messages never queue behind the gradients, and never wait for a GPU."""

    store: dist.Store
    host: Any  # Gloo, for small messages and whatever else is on the CPU
    bulk: Any  # for gradients. On GPUs it is the only NCCL communicator, since two can deadlock each other

    def abort(self) -> None:
        """Make NCCL give up on workers that are gone. Gloo notices that by itself."""
        if self._has_nccl:
            self.bulk.abort()

    def has_failed(self) -> bool:
        """Whether NCCL has given up an operation, which raises nothing."""
        return self._has_nccl and self.bulk.get_error().name != "SUCCESS"

    @property
    def _has_nccl(self) -> bool:
        return dist.is_nccl_available() and isinstance(self.bulk, _c10d.ProcessGroupNCCL)


def connect(store: dist.Store, ranks: Ranks, device: torch.device, address: str | None) -> Backends:
    """Listens on `address` or, with None, where GLOO_SOCKET_IFNAME says."""
    host = _gloo(dist.PrefixStore("host", store), ranks, address)
    if device.type == "cpu":
        return Backends(store, host, _gloo(dist.PrefixStore("bulk", store), ranks, address))
    torch.cuda.set_device(device)
    if address == LOOPBACK:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    # By default a failure ends the whole process, which may be a notebook.
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
    options = internals.nccl_options(FOREVER)
    return Backends(
        store, host, _c10d.ProcessGroupNCCL(dist.PrefixStore("bulk", store), ranks.rank, ranks.size, options)
    )


def _gloo(store: dist.Store, ranks: Ranks, address: str | None) -> Any:
    gloo = _c10d.ProcessGroupGloo
    with _threads_that_wait_their_turn():
        if address is None:
            return gloo(store, ranks.rank, ranks.size, FOREVER)
        return gloo(store, ranks.rank, ranks.size, internals.gloo_options(address, FOREVER))


@contextmanager
def _threads_that_wait_their_turn() -> Iterator[None]:
    """Threads started here do not take the core from the thread that wakes them.

    Gloo's socket thread spins on a lock that its waker may hold. With every core busy, each message would cost a
    whole time slice.
    """
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
