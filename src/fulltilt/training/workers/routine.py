"""The order in which a step launches its sums on GPUs, once that is the same from step to step.

NCCL hangs unless all workers launch the same operations in the same order. So at first, none is launched until a
message has shown that every worker is about to launch it. Once two steps have been alike, every worker launches that
routine without a word, whatever its own step does: one that wants something else, or runs out of memory, launches the
rest on scratch memory. Its next message says how far it got, and so shows whether any result that was used is spoilt.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass
class PendingSum:
    values: Tensor
    topic: int | None = None  # None for a bucket of gradients, which the step does not wait for
    work: Any = None  # PyTorch's, once it is launched


@dataclass(frozen=True)
class _Sum:
    topic: int | None
    count: int
    dtype: torch.dtype
    bucket: Tensor | None = field(compare=False)

    @classmethod
    def of(cls, pending: PendingSum) -> "_Sum":
        values = pending.values
        return cls(pending.topic, values.numel(), values.dtype, values if pending.topic is None else None)


class Routine:
    """For each step: `begin`, and then `end` or `forget`. Every worker must end or forget alike."""

    def __init__(self, launch: Callable[[PendingSum], None]) -> None:
        self.queued: deque[PendingSum] = deque()  # buckets that are ready, and wait for their turn
        self.followed = 0  # how many of the routine's other sums this step has asked for
        self.has_missed_a_bucket = False  # it was not ready at its turn, so all must be sent again
        self._launch = launch
        self._ahead: deque[_Sum] = deque()
        self._missed: deque[PendingSum] = deque()
        self._log: list[_Sum] | None = None
        self._latest: list[_Sum] = []
        self._is_settled = False
        self._scratch: Tensor | None = None

    def begin(self) -> None:
        self._log, self._ahead = [], deque(self._latest if self._is_settled else ())
        self.followed, self.has_missed_a_bucket = 0, False

    def end(self) -> None:
        log, self._log = self._log or [], None
        self._is_settled, self._latest = log == self._latest, log

    def forget(self) -> None:
        self._log, self._latest, self._is_settled, self.followed = None, [], False, 0

    def launch(self, pending: PendingSum) -> None:
        """A sum that all have agreed on."""
        self._launch(pending)
        if self._log is not None:
            self._log.append(_Sum.of(pending))

    def make_room_for(self, values: Tensor) -> None:
        """Before it is agreed on, while running out of memory can still be told."""
        if self._log is not None and (self._scratch is None or len(self._scratch) < values.nbytes):
            self._scratch = values.new_zeros(values.nbytes, dtype=torch.uint8)

    def add_bucket(self, values: Tensor) -> PendingSum | None:
        """None if the routine has no place for it."""
        if self._missed:
            return self._missed.popleft()
        if not self._ahead:
            return None
        self.queued.append(pending := PendingSum(values))
        while self.queued and self._ahead and self._ahead[0].bucket is not None:
            self._launch_next()
        return pending

    def add(self, pending: PendingSum) -> bool:
        """Launches a sum that the step waits for, if it is the next of those in the routine."""
        if next((each for each in self._ahead if each.bucket is None), None) != _Sum.of(pending):
            return False
        while self._ahead[0].bucket is not None:
            self._launch_next()
        self._ahead.popleft()
        self.followed += 1
        self.launch(pending)
        while self.queued and self._ahead and self._ahead[0].bucket is not None:
            self._launch_next()
        return True

    def leave(self) -> None:
        """Before any message, since the others may be waiting for their GPUs, and those for this one."""
        while self._ahead:
            self._launch_next()

    def _launch_next(self) -> None:
        if (due := self._ahead.popleft()).bucket is None:
            assert self._scratch is not None
            self._launch(PendingSum(self._scratch[: due.count * due.dtype.itemsize].view(due.dtype), due.topic))
        elif self.queued:
            self.launch(self.queued.popleft())
        else:
            self.has_missed_a_bucket = True
            self._missed.append(pending := PendingSum(due.bucket))
            self.launch(pending)
