"""What all strategies share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from fulltilt.training.flat import Flat, grouped
from fulltilt.training.guard import DivergenceGuard
from fulltilt.training.learner import Figures, Learner, Work
from fulltilt.training.preparation import Prepared
from fulltilt.training.runtime import derived_seed
from fulltilt.training.workers.team import Team

OptimizerState = dict[str, Any]


class Strategy(ABC):
    """Trains in rounds of steps. Between rounds, all workers hold the same weights, and can score or save them."""

    shares_batches: ClassVar[bool] = False  # whether the workers compute each gradient together

    def __init__(self, prepared: Prepared, team: Team, guard: DivergenceGuard) -> None:
        self.prepared, self.plan, self.team, self.guard = prepared, prepared.job.plan, team, guard
        self.learner = Learner(prepared, team if self.shares_batches else Team.alone(team.device))

    @property
    @abstractmethod
    def steps_per_round(self) -> int:
        """A round is shorter at the end of an epoch."""

    @abstractmethod
    def run_round(self, steps: range, votes: Figures) -> tuple[list[float], list[float]]:
        """The loss of each step, and the workers' totals of `votes`."""

    def optimizer_states(self) -> list[OptimizerState]:
        """Every worker calls this, and the result counts on the first."""
        return [self.prepared.optimizer.state_dict()]

    def load_optimizer_states(self, states: list[OptimizerState]) -> None:
        load_state(self.prepared.optimizer, states[self.team.rank % len(states)])

    def close(self) -> None:
        self.learner.close()

    def work_of(self, step: int) -> Work:
        return Work(self.plan.batch(step), self.plan.epoch_of(step), derived_seed(self.plan.seed, "step", step))


class LooseStrategy(Strategy):
    """The workers compute gradients each on their own, and meet at the end of a round."""

    @abstractmethod
    def train(self, steps: range) -> dict[int, float]:
        """This worker's part of the round. Returns what it adds to the loss of each step that it worked on."""

    def run_round(self, steps: range, votes: Figures) -> tuple[list[float], list[float]]:
        own = self.train(steps)
        totals = self.team.add_up(*(own.get(step, 0.0) for step in steps), *votes())
        losses = totals[: len(steps)]
        self.reconcile(len(own))
        (spoilt,) = self.team.add_up(not self.guard.last_good.model_is_finite())
        for step, loss in zip(steps, losses, strict=True):
            self.guard.require_finite_loss(step, loss)
        self.guard.require_finite_weights(steps[-1], not spoilt)
        self.guard.last_good.remember(steps[-1])
        return losses, totals[len(steps) :]

    def reconcile(self, own_steps: int) -> None:
        """Make the workers' models equal again."""
        self.average(list(self.prepared.job.model.buffers()), own_steps)

    def average(self, tensors: Sequence[Tensor], weight: float) -> None:
        """In place, as optimizers and CUDA graphs hold on to the tensors. Whole numbers are the first worker's."""
        (total,) = self.team.add_up(weight)
        for flat in map(Flat, grouped(tensors)):
            flat.pull()
            if flat.buffer.is_floating_point() or flat.buffer.is_complex():
                own = flat.buffer.clone()
                self.team.broadcast(flat.buffer)
                # As distances from the first worker's, so that a value on which all agree keeps its bits.
                distances = torch.where(own == flat.buffer, 0, own - flat.buffer).mul_(weight / total)
                self.team.wait(self.team.start_sum(distances))
                flat.buffer += distances
            else:
                self.team.broadcast(flat.buffer)
            flat.push()


def load_state(optimizer: Optimizer, stored: OptimizerState) -> None:
    optimizer.load_state_dict(stored)
    # The one-pass update needs each state in its parameter's memory order, and any other would round differently.
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            if isinstance(value, Tensor) and not value.is_sparse and value.dim() and value.shape == parameter.shape:
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
