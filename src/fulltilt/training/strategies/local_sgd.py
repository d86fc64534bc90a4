"""Each worker steps on its own shard of every batch, and the models are averaged every few steps."""

import math

from fulltilt.training.batches.plan import Step
from fulltilt.training.runs import state_file
from fulltilt.training.runtime import derived_seed
from fulltilt.training.strategies.base import LooseStrategy, OptimizerState


class LocalSgd(LooseStrategy):
    shards_batches = True
    steps_per_round = 8
    _samples = 0  # that this worker has trained on in the round

    def train(self, steps: list[Step]) -> dict[int, float]:
        losses = {}
        self._samples = 0
        for step in steps:
            if not (rows := self.rows_of(step.size)):
                continue
            loss = self.loss_of(step._replace(seed=derived_seed(step.seed, self.group.rank)))
            losses[step.number] = loss * len(rows) / step.size
            self._samples += len(rows)
            if not math.isfinite(loss):
                break
            self.gradients.update(step)
        return losses

    def reconcile(self, own_steps: int) -> None:
        self.average([*self.replica.trainable(), *self.replica.modules.buffers()], self._samples)

    def optimizer_states(self) -> list[OptimizerState]:
        """Each worker has momentum of its own."""
        own = state_file.encode(self.replica.optimizer.state_dict())
        return [state_file.decode(self.group.broadcast_bytes(own, source)) for source in range(self.group.size)]

    def rows_of(self, batch_size: int) -> range:
        shards = self.gradients.shares.divide(range(batch_size), self.group.size)
        return shards[self.group.rank] if self.group.rank < len(shards) else range(0)
