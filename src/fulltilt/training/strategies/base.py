"""What all strategies share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import count, islice
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from fulltilt.engine.optimizers import members_of
from fulltilt.errors import InputError
from fulltilt.training.batches.feeding import Feeder
from fulltilt.training.batches.plan import Step
from fulltilt.training.replica import Replica
from fulltilt.training.step.divergence import DivergenceGuard
from fulltilt.training.step.gradients import Gradients
from fulltilt.training.step.in_parts import Flags
from fulltilt.training.workers.flat import Flat, grouped
from fulltilt.training.workers.process_group import ProcessGroup

OptimizerState = dict[str, Any]


class Strategy(ABC):
    """Trains in rounds of steps. Between rounds, all workers hold the same weights, and can score or save them."""

    shards_batches: ClassVar[bool] = False  # each worker takes a part of every batch, and not whole ones
    shares_gradients: ClassVar[bool] = False  # the workers compute each gradient together
    needs_shared_memory: ClassVar[bool] = False

    def __init__(self, replica: Replica, feeder: Feeder, group: ProcessGroup, guard: DivergenceGuard) -> None:
        self.replica, self.group, self.guard = replica, group, guard
        peers = group if self.shares_gradients else ProcessGroup.alone(group.device)
        self.gradients = Gradients(replica, feeder, peers, self.rows_of)
        self.losses: list[float] = []  # that were read and found finite, until the loop takes them

    @property
    @abstractmethod
    def steps_per_round(self) -> int:
        """A round is shorter at the end of an epoch."""

    @abstractmethod
    def run_round(self, steps: list[Step], flags: Flags) -> list[float]:
        """Returns the workers' totals of `flags`. The steps' losses may reach `losses` only in a later round."""

    def read_losses(self) -> None:  # noqa: B027
        """Bring `losses` up to the latest step. Every worker must call this at the same step."""

    def optimizer_states(self) -> list[OptimizerState]:
        """Every worker calls this, and the result counts on the first."""
        return [self.replica.optimizer.state_dict()]

    def load_optimizer_states(self, states: list[OptimizerState]) -> None:
        load_state(self.replica.optimizer, states[self.group.rank % len(states)])

    def close(self) -> None:
        self.gradients.close()

    def rows_of(self, batch_size: int) -> range:
        """The part of a batch that a gradient is computed from."""
        return range(batch_size)


class LooseStrategy(Strategy):
    """The workers compute gradients each on their own, and meet at the end of a round."""

    @abstractmethod
    def train(self, steps: list[Step]) -> dict[int, float]:
        """This worker's part of the round. Returns what it adds to the loss of each step that it worked on."""

    def run_round(self, steps: list[Step], flags: Flags) -> list[float]:
        own = self.train(steps)
        totals = self.group.all_reduce_scalars(*(own.get(step.number, 0.0) for step in steps), *flags())
        losses = totals[: len(steps)]
        self.reconcile(len(own))
        (spoilt,) = self.group.all_reduce_scalars(not self.guard.last_good.model_is_finite())
        self.group.require_intact()
        for step, loss in zip(steps, losses, strict=True):
            self.guard.require_finite_loss(step.number, loss)
        self.guard.require_finite_weights(steps[-1].number, not spoilt)
        self.guard.last_good.remember(steps[-1].number)
        self.losses += losses
        return totals[len(steps) :]

    def loss_of(self, step: Step) -> float:
        """Computes the step's gradients."""
        loss, _ = self.gradients.compute(step)
        self.gradients.prefetch(step)
        return float(loss)

    def require_trainable(self, parameters: Sequence[Tensor]) -> None:
        """For a strategy that has set memory aside for these."""
        if list(map(id, parameters)) != list(map(id, self.replica.trainable())):
            raise InputError(
                "This strategy cannot freeze or unfreeze layers once training has begun. Use sync or local-sgd."
            )

    def reconcile(self, own_steps: int) -> None:
        """Make the workers' models equal again."""
        self.average(list(self.replica.modules.buffers()), own_steps)

    def average(self, tensors: Sequence[Tensor], weight: float) -> None:
        """In place, as optimizers and CUDA graphs hold on to the tensors. Whole numbers are the first worker's."""
        (total,) = self.group.all_reduce_scalars(weight)
        for flat in map(Flat, grouped(tensors)):
            flat.pull()
            if flat.buffer.is_floating_point() or flat.buffer.is_complex():
                own = flat.buffer.clone()
                self.group.broadcast(flat.buffer)
                # As distances from the first worker's, so that a value on which all agree keeps its bits.
                distances = torch.where(own == flat.buffer, 0, own - flat.buffer).mul_(weight / total)
                self.group.wait(self.group.start_all_reduce(distances))
                flat.buffer += distances
            else:
                self.group.broadcast(flat.buffer)
            flat.push()


def load_state(optimizers: Optimizer, states: OptimizerState) -> None:
    for optimizer, stored in zip(members_of(optimizers), states.get("several", [states]), strict=True):
        if len(groups := stored["param_groups"]) != len(optimizer.param_groups):
            raise InputError(
                f"The checkpoint's optimizer has {len(groups)} parameter groups, and this one "
                f"{len(optimizer.param_groups)}. A callback that adds groups must add them again in on_train_start."
            )
        unused = count(-1, -1)
        for group, own in zip(groups, optimizer.param_groups, strict=True):
            # The loss's weights come last, and a checkpoint from before they were trained has no state for them.
            group["params"] += islice(unused, max(0, len(own["params"]) - len(group["params"])))
        optimizer.load_state_dict(stored)
        # The one-pass update needs each state in its parameter's memory order, and any other would round differently.
        for parameter, state in optimizer.state.items():
            for name, value in state.items():
                if isinstance(value, Tensor) and not value.is_sparse and value.dim() and value.shape == parameter.shape:
                    state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
