"""Every step's batch is divided among the workers, and all make the same update."""

from fulltilt.training.batches.feeding import Feeder
from fulltilt.training.batches.plan import Step
from fulltilt.training.replica import Replica
from fulltilt.training.step.divergence import DivergenceGuard
from fulltilt.training.step.in_parts import Flags
from fulltilt.training.step.late_reading import Number, UnreadLosses
from fulltilt.training.strategies.base import Strategy
from fulltilt.training.workers.process_group import ProcessGroup


class Sync(Strategy):
    """Quick updates go ahead before their losses are read. The guard undoes any that were bad."""

    shards_batches = shares_gradients = True
    steps_per_round = 1

    def __init__(self, replica: Replica, feeder: Feeder, group: ProcessGroup, guard: DivergenceGuard) -> None:
        super().__init__(replica, feeder, group, guard)
        self._unread, self._latest_step = UnreadLosses(), 0

    def run_round(self, steps: list[Step], flags: Flags) -> list[float]:
        for step in steps[:-1]:
            self._finish(step, self.gradients.compute(step)[0], is_full=False)
        loss, (is_full, *totals) = self.gradients.compute(
            steps[-1], lambda: [self._unread.is_full_with_one_more(), *flags()]
        )
        self._finish(steps[-1], loss, bool(is_full))
        return totals

    def _finish(self, step: Step, loss: Number, is_full: bool) -> None:
        self.gradients.prefetch(step)
        is_full = not self._unread.add(loss) or is_full
        self._latest_step = step.number
        # The weights that gave a finite loss are good ones.
        is_copy_due = self.guard.last_good.is_due(step.number - 1)
        if is_full or is_copy_due:
            self.read_losses()
        if is_copy_due:
            self.guard.require_finite_weights(step.number, self.guard.last_good.remember(step.number - 1))
        self.gradients.update(step)

    def read_losses(self) -> None:
        if not self._unread:
            return
        losses = self._unread.read()
        self.group.require_intact()
        for number, loss in enumerate(losses, self._latest_step - len(losses) + 1):
            self.guard.require_finite_loss(number, loss)
            self.losses.append(loss)
