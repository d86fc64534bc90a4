"""Adds up the workers' gradients, in buckets that leave while the backward pass is still running.

DistributedDataParallel cannot call a step off, needs a flag and a further message for unused layers, and averages
where uneven shares need a sum.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fulltilt.engine.memory import PeerOutOfMemoryError
from fulltilt.engine.step import SplitStep
from fulltilt.training.workers.flat import Flat, grouped
from fulltilt.training.workers.process_group import ProcessGroup

# Each message has a fixed cost, and the last one cannot overlap anything.
_WANTED_BUCKETS = 3
_SMALLEST_BUCKET, _LARGEST_BUCKET = 1 << 20, 25 << 20


def usage_of(gradient: Tensor | None) -> int:
    return 0 if gradient is None else -1 if gradient.is_sparse else 1


def as_used(total: Tensor, usage: float) -> Tensor | None:
    """A parameter that no worker used keeps no gradient, so that the optimizer skips it as on one worker."""
    return None if not usage else total if usage > 0 else total.to_sparse(1)


class Exchange(ABC):
    """For each step: `begin`, the backward pass, and then `finish` and `update`, or else `call_off`."""

    sends_early = False  # whether a gradient is complete when the backward pass reaches it

    @abstractmethod
    def begin(self, parameters: Sequence[Tensor]) -> set[int]:
        """Returns the ids of its hooks' handles."""

    @abstractmethod
    def finish(self, figures: Sequence[float]) -> list[float]:
        """Leaves the totals in `grad`, at the latest by `add_up`. Returns the workers' totals of `figures`."""

    @abstractmethod
    def call_off(self, is_first: bool) -> None:
        """After memory has run out, here if `is_first`."""

    def update(self, step: SplitStep) -> bool:
        return step.update()

    def add_up(self) -> None:  # noqa: B027
        """Comes before the gradients are scaled, since an exchange may leave the adding to `update`."""

    def make_whole(self) -> None:  # noqa: B027
        """Every worker calls this before anything else reads the gradients or the optimizer's state."""

    def close(self) -> None:  # noqa: B027
        pass


class BucketExchange(Exchange):
    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        self._parameters: list[int] = []
        self._buckets: list[Flat] = []
        self._hooks: list[Any] = []

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def begin(self, parameters: Sequence[Tensor]) -> set[int]:
        if list(map(id, parameters)) != self._parameters:
            self.close()
            self._group.routine.forget()
            size = min(_LARGEST_BUCKET, max(_SMALLEST_BUCKET, sum(p.nbytes for p in parameters) / _WANTED_BUCKETS))
            self._parameters = list(map(id, parameters))
            self._buckets = [Flat(group) for group in grouped(reversed(parameters), size)]
            self._hooks = [
                parameter.register_post_accumulate_grad_hook(partial(self._arrived, index))
                for index, bucket in enumerate(self._buckets)
                for parameter in bucket.tensors
            ]
        self._missing = [set(map(id, bucket.tensors)) for bucket in self._buckets]
        self._sent: list[Any] = []
        self.sends_early = False
        self._changed_after_sending = False  # as when a weight is used in two reentrant checkpoints
        if self._group.device.type != "cpu":
            self._group.routine.begin()
        return {hook.id for hook in self._hooks}

    def finish(self, figures: Sequence[float]) -> list[float]:
        self._send_rest()
        pairs = [pair for bucket in self._buckets for pair in zip(bucket.tensors, bucket.views, strict=True)]
        usage = [usage_of(parameter.grad) for parameter, _ in pairs]
        routine = self._group.routine
        is_stale = self._changed_after_sending or routine.has_missed_a_bucket
        try:
            resend, *totals = self._group.all_reduce_scalars(is_stale, *figures, *usage)
        except PeerOutOfMemoryError:
            self.call_off(is_first=False)
            raise
        self._wait()
        routine.forget() if resend else routine.end()
        if resend:
            self._sent = []
            self._send_rest()
            self._wait()
        for (parameter, total), users in zip(pairs, totals[len(figures) :], strict=True):
            parameter.grad = as_used(total, users)
        return totals[: len(figures)]

    def call_off(self, is_first: bool) -> None:
        if is_first:
            self._group.call_off()
        self._send_rest()  # the others have sent theirs, or will
        self._wait()
        self._group.routine.forget()

    def _send_rest(self) -> None:
        self.sends_early = False
        while len(self._sent) < len(self._buckets):
            self._send_next()

    def _wait(self) -> None:
        for work in self._sent:
            self._group.wait(work)

    def _arrived(self, index: int, parameter: Tensor) -> None:
        if not self.sends_early:
            return
        self._changed_after_sending |= index < len(self._sent)
        self._missing[index].discard(id(parameter))
        # Always in the same order, whichever gradients this worker's samples gave first.
        while len(self._sent) < len(self._buckets) and not self._missing[len(self._sent)]:
            self._send_next()

    @torch.no_grad()
    def _send_next(self) -> None:
        bucket = self._buckets[len(self._sent)]
        for parameter, view in zip(bucket.tensors, bucket.views, strict=True):
            view.zero_() if parameter.grad is None else view.copy_(parameter.grad.to_dense())
        self._sent.append(self._group.start_all_reduce(bucket.buffer))
