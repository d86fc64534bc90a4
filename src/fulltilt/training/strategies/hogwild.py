"""The workers take whole batches, and update one set of weights in shared memory without locking it."""

import math
from collections.abc import Iterator

from torch import Tensor

from fulltilt.errors import InputError
from fulltilt.training.batches.feeding import Feeder
from fulltilt.training.batches.plan import Step
from fulltilt.training.replica import Replica
from fulltilt.training.step.divergence import DivergenceGuard
from fulltilt.training.strategies.base import LooseStrategy
from fulltilt.training.workers.flat import Flat, grouped
from fulltilt.training.workers.process_group import ProcessGroup

STEPS_FOR_EACH = 16  # in a round


class Hogwild(LooseStrategy):
    needs_shared_memory = True

    def __init__(self, replica: Replica, feeder: Feeder, group: ProcessGroup, guard: DivergenceGuard) -> None:
        if group.ranks.local_size < group.size:
            raise InputError("hogwild shares memory, so all its workers must be on one host. Choose another strategy.")
        super().__init__(replica, feeder, group, guard)
        self._tickets_used = 0
        self._trainable = replica.trainable()
        self._flats = [Flat(tensors, self._shared_like(tensors)) for tensors in grouped(self._trainable)]
        self._private: list[tuple[Tensor, Tensor]] = []

    @property
    def steps_per_round(self) -> int:
        return STEPS_FOR_EACH * self.group.size

    def train(self, steps: list[Step]) -> dict[int, float]:
        self.require_trainable(self._trainable)
        self._share_weights()
        losses = {}
        for step in self._claimed(steps):
            losses[step.number] = self.loss_of(step)
            if math.isfinite(losses[step.number]):
                self.gradients.update(step)
        return losses

    def reconcile(self, own_steps: int) -> None:
        self._take_weights_back()
        super().reconcile(own_steps)

    def close(self) -> None:
        self._take_weights_back()
        super().close()

    def _share_weights(self) -> None:
        """Only for a round, so that between two each worker's callbacks can change the model."""
        for flat in self._flats:
            if self.group.rank == 0:
                flat.pull()
            for parameter, view in zip(flat.tensors, flat.views, strict=True):
                self._private.append((parameter, parameter.data))
                parameter.data = view
        self.group.barrier()

    def _take_weights_back(self) -> None:
        while self._private:
            parameter, private = self._private.pop()
            parameter.data = private.copy_(parameter.data)

    def _claimed(self, steps: list[Step]) -> Iterator[Step]:
        """Whoever is free takes the next step, so a slow worker holds nobody up."""
        while (index := self.group.draw_ticket() - self._tickets_used) < len(steps):
            yield steps[index]
        self._tickets_used += len(steps) + self.group.size  # each worker draws one too many

    def _shared_like(self, tensors: list[Tensor]) -> Tensor:
        return self.group.shared_bytes(sum(tensor.nbytes for tensor in tensors)).view(tensors[0].dtype)
