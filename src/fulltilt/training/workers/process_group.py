"""What the workers of one job say to each other. A group of one says nothing."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fulltilt.engine.memory import PeerOutOfMemoryError
from fulltilt.engine.sharding.shard import Doubles
from fulltilt.errors import InputError, WorkerError, describe
from fulltilt.training.workers import shared_memory
from fulltilt.training.workers.backends import Backends
from fulltilt.training.workers.placement import Ranks
from fulltilt.training.workers.routine import PendingSum, Routine
from fulltilt.training.workers.watchdog import Watchdog

_HEADER = 4  # the topic, the number of values, how far this worker followed the routine, and the sums it has queued
_MOST_VALUES_IN_MESSAGE = 1025  # enough for a batch norm of 512 channels
_NOTHING = np.empty(0)


class Topic(IntEnum):
    OUT_OF_MEMORY = 0
    STATISTICS = 1
    OUTPUTS = 2
    SCALARS = 3
    BROADCAST = 4
    QUEUED = 5  # says only that a sum was queued


class LostWorkerError(WorkerError):
    """A connection broke, which is the effect of another failure."""


class ProcessGroup:
    def __init__(self, ranks: Ranks, device: torch.device, backends: Backends | None, watchdog: Watchdog) -> None:
        self.ranks, self.rank, self.size, self.device = ranks, ranks.rank, ranks.size, device
        self.watchdog = watchdog
        self.first_failure: Callable[[], BaseException | None] = lambda: None
        self._backends = backends
        self.routine = Routine(self._launch)
        self._board: shared_memory.Board | None = None

    @classmethod
    def alone(cls, device: torch.device) -> "ProcessGroup":
        return cls(Ranks(), device, None, Watchdog())

    @property
    def backends(self) -> Backends:
        assert self._backends is not None
        return self._backends

    @property
    def shares_memory(self) -> bool:
        return self._board is not None

    def shared_bytes(self, size: int) -> Tensor:
        """For workers on one host."""
        return shared_memory.shared_bytes(size, self.rank, self.all_gather)

    def close(self) -> None:
        self.watchdog.close()
        if self._board is not None:
            self._board.close()
        if self._backends is not None:
            self._backends.abort()
        self._backends = self._board = None

    def all_reduce(self, values: Doubles, topic: Topic = Topic.SCALARS) -> Doubles:
        """The sum of every worker's vector."""
        if len(values) <= _MOST_VALUES_IN_MESSAGE:
            messages = self._agree_on(topic, len(values), values)
            with np.errstate(invalid="ignore", over="ignore"):
                return np.asarray(messages[:, : len(values)].sum(0))
        self._agree_on(topic, len(values))
        totals = torch.tensor(values, device="cpu")
        with self.talking():
            self._finish(self.backends.host.allreduce([totals]))
        return totals.numpy()

    def all_reduce_tensor(self, values: Tensor, topic: Topic = Topic.SCALARS) -> Tensor:
        """The same for a dense tensor, which it may overwrite. The host does not wait for a GPU."""
        if values.is_cpu:
            return torch.from_numpy(self.all_reduce(values.numpy().ravel(), topic)).view(values.shape)
        if not self.routine.add(pending := PendingSum(values, topic)):
            self.routine.make_room_for(values)
            self._agree_on(topic, values.numel())
            self.routine.launch(pending)
        self.wait(pending)
        return values

    def all_reduce_scalars(self, *figures: float) -> list[float]:
        return list(figures) if self.size == 1 else list(self.all_reduce(np.array(figures, np.float64)).tolist())

    def call_off(self) -> None:
        """Answers the others' next `all_reduce`, which then raises PeerOutOfMemoryError."""
        self._meet(Topic.OUT_OF_MEMORY)

    def barrier(self) -> None:
        self.all_reduce_scalars(0)

    def warm_up(self) -> None:
        """NCCL connects on first use, which takes longer than the watchdog allows a step."""
        if self.size == 1:
            return
        if self.ranks.local_size == self.size and shared_memory.can_share(self.rank, self.all_gather):
            self._board = shared_memory.Board(len(self._post[0]), self.rank, self.size, self.all_gather)
        self.barrier()
        self.wait(self.start_all_reduce(torch.zeros(1, device=self.device)))

    def require_intact(self) -> None:
        """For results that have been read from a GPU. A sum that NCCL gave up on leaves garbage in its tensor."""
        if self.size > 1 and self.device.type != "cpu" and self.all_reduce_scalars(self.backends.has_failed())[0]:
            raise WorkerError("The connection between two GPUs broke. For the cause, run again with NCCL_DEBUG=WARN.")

    def draw_ticket(self) -> int:
        """0, 1, 2 and so on, each for one worker only."""
        with self.talking():
            return int(self.backends.store.add("tickets", 1)) - 1

    def start_all_reduce(self, values: Tensor) -> PendingSum:
        """Begin to add up a large tensor in place. Pass the result to `wait`.

        All workers must start the same sums in the same order, but each may do so between other messages of its own.
        """
        if (pending := self.routine.add_bucket(values)) is not None:
            return pending
        pending = PendingSum(values)
        if self.device.type == "cpu":
            self._launch(pending)
        else:
            self.routine.queued.append(pending)
            self._meet(Topic.QUEUED)
        return pending

    def wait(self, pending: PendingSum) -> None:
        """On a GPU, only the stream waits."""
        while pending.work is None:
            self._meet(Topic.QUEUED)
        with self.talking():
            self._finish(pending.work) if self.device.type == "cpu" else pending.work.wait()

    def broadcast(self, values: Tensor, source: int = 0) -> None:
        """A vector, in place. It goes as bytes, since Gloo and NCCL do not know every dtype."""
        if self.size == 1:
            return
        if values.is_cpu:
            with self.talking():
                self.backends.host.broadcast(values.view(torch.uint8), source).wait()
            return
        self._agree_on(Topic.BROADCAST, values.nbytes)
        with self.talking():
            work = self.backends.bulk.broadcast(values.view(torch.uint8), source)
            self.watchdog.follow(work.is_completed)
            work.wait()

    def broadcast_bytes(self, content: bytes, source: int = 0) -> bytes:
        if self.size == 1:
            return content
        length = torch.tensor([len(content)], device="cpu")
        self.broadcast(length, source)
        buffer = bytearray(content if self.rank == source else int(length))
        if buffer:
            self.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), source)
        return bytes(buffer)

    def all_gather(self, value: Any) -> list[Any]:
        """Every worker's JSON value, by rank."""
        text = json.dumps(value).encode()
        return [json.loads(self.broadcast_bytes(text, source)) for source in range(self.size)]

    def send(self, values: Tensor, target: int) -> None:
        with self.talking():
            self.backends.host.send([values], target, 0).wait()

    def receive(self, values: Tensor, source: int) -> None:
        with self.talking():
            self.backends.host.recv([values], source, 0).wait()

    @contextmanager
    def talking(self) -> Iterator[None]:
        """Times a wait for the others, and reports a broken connection as whatever broke it."""
        try:
            with self.watchdog.waiting():
                yield
        except RuntimeError as error:
            if failure := self.first_failure():
                raise failure from failure.__cause__
            raise LostWorkerError(f"The connection to another worker broke ({describe(error)}).") from error

    def _launch(self, pending: PendingSum) -> None:
        with self.talking():
            pending.work = self.backends.bulk.allreduce([pending.values])
        if self.device.type != "cpu":
            self.watchdog.follow(pending.work.is_completed)

    def _agree_on(self, topic: Topic, count: int, values: Doubles = _NOTHING) -> Doubles:
        """Every worker's values, once all have asked for the same."""
        messages = self._meet(topic, count, values)
        requests = messages[:, :3].tolist()
        if any(request[0] == Topic.OUT_OF_MEMORY for request in requests):
            raise PeerOutOfMemoryError
        if any(request != requests[0] for request in requests):
            raise InputError(
                "The workers reached different batch norm layers, or outputs of different shapes, in one step. "
                "Move batch norm out of branches that depend on the samples, or use the strategy local-sgd."
            )
        return messages[:, _HEADER:]

    def _meet(self, topic: Topic, count: int = 0, values: Doubles = _NOTHING) -> Doubles:
        """Launches the sums that all have queued. A worker with more to say repeats it until the others listen."""
        self.routine.leave()
        while True:
            messages = self._swap(topic, count, values)
            if self.device.type == "cpu":
                return messages
            for _ in range(int(messages[:, 3].min())):
                self.routine.launch(self.routine.queued.popleft())
            if topic == Topic.QUEUED or Topic.QUEUED not in messages[:, 0].tolist():
                return messages

    def _swap(self, topic: Topic, count: int, values: Doubles) -> Doubles:
        """Every worker's message. Gathering takes half the round trips of Gloo's all-reduce.

        All messages have one length, so that a worker which ran out of memory can answer whatever the others ask.
        """
        own, sent, received, rows = self._post
        own[:_HEADER] = topic, count, self.routine.followed, len(self.routine.queued)
        own[_HEADER : _HEADER + len(values)] = values
        with self.talking():
            if self._board is not None:
                return self._board.swap(own[: _HEADER + len(values)])
            self._finish(self.backends.host.allgather([rows], [sent]))
        return received

    @cached_property
    def _post(self) -> tuple[Doubles, Tensor, Doubles, list[Tensor]]:
        """Made once, since between two kernels each call into PyTorch starts with cold caches."""
        own = np.zeros(_HEADER + _MOST_VALUES_IN_MESSAGE)
        received = np.zeros((self.size, len(own)))
        return own, torch.from_numpy(own), received, list(torch.from_numpy(received))

    def _finish(self, work: Any) -> None:
        if hasattr(os, "sched_yield"):
            end = time.perf_counter() + shared_memory.SECONDS_AWAKE
            while not work.is_completed() and time.perf_counter() < end:
                os.sched_yield()
        work.wait()
