"""The first worker also keeps the master weights. Workers fetch them, compute on a whole batch and send the gradient.

The server is one thread for each other worker, which talks to it through Gloo's send and receive.
"""

import copy
import math
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor, nn

from fulltilt.engine.internals import foreach_copy
from fulltilt.engine.optimizers import parameters_of
from fulltilt.engine.step import SplitStep
from fulltilt.errors import InputError
from fulltilt.training.batches.feeding import Feeder
from fulltilt.training.batches.plan import Step
from fulltilt.training.replica import Replica
from fulltilt.training.step.divergence import DivergenceGuard
from fulltilt.training.strategies.base import LooseStrategy, OptimizerState, load_state
from fulltilt.training.strategies.hogwild import STEPS_FOR_EACH
from fulltilt.training.workers.exchange import as_used, usage_of
from fulltilt.training.workers.flat import Flat, grouped
from fulltilt.training.workers.process_group import ProcessGroup

STALENESS_FOR_EACH = 2  # a gradient is applied at most this many updates late, times the number of workers

_NO_STEP = 0
_SCHEDULED = ("lr", "momentum", "betas")


class ParameterServer(LooseStrategy):
    def __init__(self, replica: Replica, feeder: Feeder, group: ProcessGroup, guard: DivergenceGuard) -> None:
        super().__init__(replica, feeder, group, guard)
        self._parameters = replica.trainable()
        self._buffer = Buffer(self._parameters)
        self._server = Server(replica, STALENESS_FOR_EACH * group.size) if group.rank == 0 else None
        self._buffers = {rank: Buffer(self._parameters) for rank in range(1, group.size) if self._server}

    @property
    def steps_per_round(self) -> int:
        return STEPS_FOR_EACH * self.group.size

    def train(self, steps: list[Step]) -> dict[int, float]:
        self.require_trainable(self._parameters)
        losses, numbers = {}, range(steps[0].number, steps[-1].number + 1)
        for step in self._remote_steps() if self._server is None else self._own_steps(self._server, numbers):
            self._buffer.unpack_weights()
            losses[step] = self.loss_of(steps[step - numbers.start])
            self._buffer.pack_gradients(are_usable=math.isfinite(losses[step]))
        return losses

    def reconcile(self, own_steps: int) -> None:
        if self._server is not None:
            self._server.copy_weights(self._buffer)
        for flat in self._buffer.flats:
            self.group.broadcast(flat.buffer)
        self._buffer.unpack_weights()
        super().reconcile(own_steps)

    def optimizer_states(self) -> list[OptimizerState]:
        return [self._server.optimizer.state_dict()] if self._server else []

    def load_optimizer_states(self, states: list[OptimizerState]) -> None:
        if self._server is not None:
            load_state(self._server.optimizer, states[0])

    def _remote_steps(self) -> Iterator[int]:
        buffer, ticket = self._buffer, torch.zeros(1, dtype=torch.int64, device="cpu")
        while True:
            self.group.receive(ticket, 0)
            if ticket == _NO_STEP:
                return
            for flat in buffer.flats:
                self.group.receive(flat.buffer, 0)
            yield int(ticket)
            for part in buffer.gradient_parts():
                self.group.send(part, 0)

    def _own_steps(self, server: "Server", steps: range) -> Iterator[int]:
        server.open(steps)
        served: list[Future[None]] = [Future() for _ in self._buffers]
        for rank, done in zip(self._buffers, served, strict=True):
            threading.Thread(target=self._serve, args=[server, rank, done], daemon=True).start()
        try:
            while step := server.check_out(self._buffer):
                yield step
                server.apply(step, self._buffer)
        finally:
            server.close()
        for done in served:
            done.result()

    def _serve(self, server: "Server", rank: int, done: Future[None]) -> None:
        buffer = self._buffers[rank]
        try:
            while True:
                step = server.check_out(buffer)
                self.group.send(torch.tensor([step], device="cpu"), rank)
                if step == _NO_STEP:
                    break
                for flat in buffer.flats:
                    self.group.send(flat.buffer, rank)
                for part in buffer.gradient_parts():
                    self.group.receive(part, rank)
                server.apply(step, buffer)
        except BaseException as error:
            server.close()
            done.set_exception(error)
        else:
            done.set_result(None)


class Buffer:
    """Memory on the CPU that carries the weights one way, and the gradients the other."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.flats = [
            Flat(params, torch.zeros(sum(map(Tensor.numel, params)), dtype=params[0].dtype, device="cpu"))
            for params in grouped(parameters)
        ]
        view_of = {
            id(tensor): view for flat in self.flats for tensor, view in zip(flat.tensors, flat.views, strict=True)
        }
        self.views = [view_of[id(parameter)] for parameter in parameters]
        self.usage = torch.zeros(len(parameters), dtype=torch.int8, device="cpu")
        self._parameters = parameters

    def gradient_parts(self) -> list[Tensor]:
        return [self.usage, *(flat.buffer for flat in self.flats)]

    def unpack_weights(self) -> None:
        for flat in self.flats:
            flat.push()

    def pack_gradients(self, *, are_usable: bool) -> None:
        gradients = [parameter.grad if are_usable else None for parameter in self._parameters]
        self.usage.copy_(torch.tensor(list(map(usage_of, gradients)), device="cpu"))
        for gradient, view in zip(gradients, self.views, strict=True):
            if gradient is not None:
                view.copy_(gradient.to_dense())


class Server:
    """Hands out steps with the weights to compute them on, and applies the gradients as they come back."""

    def __init__(self, replica: Replica, most_staleness: int) -> None:
        self._replica, self._most_staleness = replica, most_staleness
        masters = {id(p): nn.Parameter(p.detach().to("cpu", copy=True), p.requires_grad) for p in replica.parameters}
        self.optimizer = replica.make_optimizer([masters[id(p)] for p in replica.given])
        if any(id(p) in masters for p in parameters_of(self.optimizer)):
            raise InputError(
                "parameter-server keeps a copy of the weights, so `optimizer` must use only the parameters that it is "
                "given, as `lambda params: torch.optim.SGD(params, 0.1)` does."
            )
        self._weights: list[Tensor] = [masters[id(parameter)] for parameter in replica.trainable()]
        self._step = SplitStep(nn.Identity(), replica.loss, self.optimizer, clip_norm=replica.clip_norm)
        self._changed = threading.Condition()
        self._waiting: list[int] = []
        self._out: dict[int, int] = {}  # for each step in work, how many updates its weights had
        self._updates = 0
        self._scheduled: dict[int, list[dict[str, Any]]] = {}  # each step's settings, since they come back in any order

    @torch.no_grad()
    def open(self, steps: range) -> None:
        foreach_copy(self._weights, self._replica.trainable())  # a callback may have changed them
        self._waiting = list(reversed(steps))
        for step in steps:
            self._replica.schedule.advance_to(step)
            self._scheduled[step] = [
                {name: copy.deepcopy(group[name]) for name in _SCHEDULED if name in group}
                for group in self._replica.optimizer.param_groups
            ]

    def close(self) -> None:
        with self._changed:
            self._waiting.clear()
            self._changed.notify_all()

    def check_out(self, buffer: Buffer) -> int:
        """Waits while one more step could make a gradient that is still in work too stale."""
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting or self._worst_staleness() <= self._most_staleness)
            if not self._waiting:
                return _NO_STEP
            self._out[step := self._waiting.pop()] = self._updates
            self.copy_weights(buffer)
            return step

    def apply(self, step: int, buffer: Buffer) -> None:
        with self._changed:
            for weight, total, usage in zip(self._weights, buffer.views, buffer.usage.tolist(), strict=True):
                weight.grad = as_used(total, usage)
            for group, settings in zip(self.optimizer.param_groups, self._scheduled.pop(step), strict=True):
                group.update(settings)
            self._step.update()
            self._updates += 1
            del self._out[step]
            self._changed.notify_all()

    @torch.no_grad()
    def copy_weights(self, buffer: Buffer) -> None:
        foreach_copy(buffer.views, self._weights)

    def _worst_staleness(self) -> int:
        """Of the oldest step in work, if one more were handed out and all the others came back before it."""
        return self._updates + len(self._out) - min(self._out.values(), default=self._updates)
