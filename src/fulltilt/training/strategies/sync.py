"""Every step's batch is divided among the workers, and all make the same update."""

from fulltilt.training.learner import Figures
from fulltilt.training.strategies.base import Strategy


class Sync(Strategy):
    shares_batches = True
    steps_per_round = 1

    def run_round(self, steps: range, votes: Figures) -> tuple[list[float], list[float]]:
        (step,) = steps
        upcoming = self.work_of(step + 1) if step < self.plan.steps and self.team.device.type != "cpu" else None
        loss, *totals = self.learner.compute_gradients(self.work_of(step), upcoming, votes)
        self.guard.before_update(step, loss)
        self.prepared.set_rate(step)
        self.learner.update()
        return [loss], totals
