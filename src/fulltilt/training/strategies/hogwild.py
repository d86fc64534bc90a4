"""The workers take whole batches, and update one set of weights in shared memory without locking it."""

import math
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from fulltilt.errors import InputError
from fulltilt.training.flat import Flat, grouped
from fulltilt.training.guard import DivergenceGuard
from fulltilt.training.preparation import Prepared
from fulltilt.training.strategies.base import LooseStrategy
from fulltilt.training.workers.team import Team

STEPS_FOR_EACH = 16  # in a round

_MEMORY_FOLDER = Path("/dev/shm")


class Hogwild(LooseStrategy):
    def __init__(self, prepared: Prepared, team: Team, guard: DivergenceGuard) -> None:
        if team.seat.local_size < team.size:
            raise InputError("hogwild shares memory, so all its workers must be on one host. Choose another strategy.")
        super().__init__(prepared, team, guard)
        self._tickets_used = 0
        self._private = [(parameter, parameter.data) for parameter in prepared.trainable()]
        for group in grouped(prepared.trainable()):
            flat = Flat(group, self._shared_like(group))
            if team.rank == 0:
                flat.pull()
            for parameter, view in zip(group, flat.views, strict=True):
                parameter.data = view

    @property
    def steps_per_round(self) -> int:
        return STEPS_FOR_EACH * self.team.size

    def train(self, steps: range) -> dict[int, float]:
        self.team.barrier()  # until here, another worker may still be scoring or saving these weights
        losses = {}
        for step in self._claimed(steps):
            (losses[step],) = self.learner.compute_gradients(self.work_of(step), None)
            if math.isfinite(losses[step]):
                self.prepared.set_rate(step)
                self.learner.update()
        return losses

    def close(self) -> None:
        for parameter, private in self._private:
            parameter.data = private.copy_(parameter.data)
        super().close()

    def _claimed(self, steps: range) -> Iterator[int]:
        """Whoever is free takes the next step, so a slow worker holds nobody up."""
        while (index := self.team.draw_ticket() - self._tickets_used) < len(steps):
            yield steps[index]
        self._tickets_used += len(steps) + self.team.size  # each worker draws one too many

    def _shared_like(self, tensors: list[Tensor]) -> Tensor:
        size = sum(tensor.nbytes for tensor in tensors)
        name = ""
        if self.team.rank == 0:
            # Containers often have only 64 MB there, and a write past that kills the process.
            has_room = _MEMORY_FOLDER.is_dir() and shutil.disk_usage(_MEMORY_FOLDER).free > 2 * size
            name = tempfile.mkdtemp(prefix="fulltilt-", dir=_MEMORY_FOLDER if has_room else None)
        try:
            file = Path(self.team.collect(name)[0], "weights")
            memory = torch.from_file(str(file), shared=True, size=size, dtype=torch.uint8)
            self.team.barrier()
        finally:
            if name:  # the memory lasts as long as it is mapped
                shutil.rmtree(name, ignore_errors=True)
        return memory.view(tensors[0].dtype)
