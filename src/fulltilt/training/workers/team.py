"""What the workers of one job say to each other. A team of one says nothing."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from fulltilt.errors import InputError, WorkerError, describe
from fulltilt.training.workers.groups import Groups
from fulltilt.training.workers.placement import Seat
from fulltilt.training.workers.watchdog import Watchdog

_HEADER = 2  # the topic, and the number of values
_MOST_VALUES_IN_MESSAGE = 1025  # enough for a batch norm of 512 channels


class Topic(IntEnum):
    OUT_OF_MEMORY = 0
    STATISTICS = 1
    OUTPUTS = 2
    FIGURES = 3


class LostWorkerError(WorkerError):
    """A connection broke, which is the effect of another failure."""


class PeerOutOfMemoryError(Exception):
    """Another worker has called this attempt at a step off."""


class Team:
    def __init__(self, seat: Seat, device: torch.device, groups: Groups | None, watchdog: Watchdog) -> None:
        self.seat, self.rank, self.size, self.device = seat, seat.rank, seat.size, device
        self.watchdog = watchdog
        self.first_failure: Callable[[], BaseException | None] = lambda: None
        self._groups = groups

    @classmethod
    def alone(cls, device: torch.device) -> "Team":
        return cls(Seat(), device, None, Watchdog())

    @property
    def groups(self) -> Groups:
        assert self._groups is not None
        return self._groups

    def close(self) -> None:
        self.watchdog.close()
        if self._groups is not None:
            self._groups.abort()
        self._groups = None

    def total(self, values: Tensor, topic: Topic = Topic.FIGURES) -> Tensor:
        """The sum of every worker's float64 vector.

        All messages have one length, so that a worker which ran out of memory can answer whatever the others ask.
        """
        if self.size == 1:
            return values
        fits = len(values) <= _MOST_VALUES_IN_MESSAGE
        messages = self._swap(topic, len(values), values if fits else values[:0])
        with self.talking():
            headers = messages[:, :_HEADER].tolist()
        if any(header[0] == Topic.OUT_OF_MEMORY for header in headers):
            raise PeerOutOfMemoryError
        if any(header != headers[0] for header in headers):
            raise InputError(
                "The workers reached different batch norm layers, or outputs of different shapes, in one step. "
                "Move batch norm out of branches that depend on the samples, or use the strategy local-sgd."
            )
        if fits:
            return messages[:, _HEADER : _HEADER + len(values)].sum(0)
        totals = values.to(self.device, copy=True)
        self.wait(self.groups.small.allreduce([totals]))
        return totals

    def add_up(self, *figures: float) -> list[float]:
        if self.size == 1:
            return list(figures)
        totals: list[float] = self.total(torch.tensor(figures, dtype=torch.float64, device="cpu")).tolist()
        return totals

    def call_off(self) -> None:
        """Answers the others' next `total`, which then raises PeerOutOfMemoryError."""
        if self.size > 1:
            self._swap(Topic.OUT_OF_MEMORY, 0, torch.empty(0))

    def barrier(self) -> None:
        self.add_up(0)

    def draw_ticket(self) -> int:
        """0, 1, 2 and so on, each for one worker only."""
        with self.talking():
            return int(self.groups.store.add("tickets", 1)) - 1

    def start_sum(self, values: Tensor) -> Any:
        """Begin to add up a large tensor in place. Pass the result to `wait`."""
        with self.talking():
            return self.groups.bulk.allreduce([values])

    def wait(self, work: Any) -> None:
        with self.talking():
            work.wait()

    def broadcast(self, values: Tensor, source: int = 0) -> None:
        """In place."""
        if self.size > 1:
            group = self.groups.host if values.is_cpu else self.groups.bulk
            with self.talking():
                group.broadcast(values, source).wait()

    def broadcast_bytes(self, content: bytes, source: int = 0) -> bytes:
        if self.size == 1:
            return content
        length = torch.tensor([len(content)], device="cpu")
        self.broadcast(length, source)
        buffer = bytearray(content if self.rank == source else int(length))
        if buffer:
            self.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), source)
        return bytes(buffer)

    def collect(self, value: Any) -> list[Any]:
        """Every worker's JSON value, by rank."""
        text = json.dumps(value).encode()
        return [json.loads(self.broadcast_bytes(text, source)) for source in range(self.size)]

    def send(self, values: Tensor, target: int) -> None:
        with self.talking():
            self.groups.host.send([values], target, 0).wait()

    def receive(self, values: Tensor, source: int) -> None:
        with self.talking():
            self.groups.host.recv([values], source, 0).wait()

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

    def _swap(self, topic: Topic, count: int, values: Tensor) -> Tensor:
        """Every worker's message. Gathering takes half the round trips of Gloo's all-reduce."""
        message = torch.zeros(_HEADER + _MOST_VALUES_IN_MESSAGE, dtype=torch.float64, device=self.device)
        message[0], message[1], message[_HEADER : _HEADER + len(values)] = int(topic), count, values
        messages = message.new_empty(self.size, len(message))
        with self.talking():
            self.groups.small.allgather([list(messages)], [message]).wait()
        return messages
