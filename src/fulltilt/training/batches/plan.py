"""The steps of a run: how many there are, and which batch each trains on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, islice, pairwise
from typing import NamedTuple, Self

from fulltilt.errors import InputError
from fulltilt.training.batches.order import Order, Position, walk
from fulltilt.training.runtime import derived_seed


class Step(NamedTuple):
    number: int  # from 1
    position: Position
    size: int
    seed: int  # of the model's random draws
    ends_epoch: bool
    is_last: bool

    @property
    def epoch(self) -> int:
        return self.position.request.epoch


@dataclass(frozen=True)
class Plan:
    """A run lasts for `epochs` if that is given, and then `steps` is what to expect, if the order can tell."""

    order: Order
    epochs: int | None
    steps: int | None
    seed: int

    @classmethod
    def create(cls, order: Order, *, epochs: int | None, steps: int | None, seed: int) -> Self:
        if epochs is not None and steps is not None:
            raise InputError("Give epochs or steps, not both.")
        if steps is not None:
            return cls(order, None, int(steps), seed)
        epochs = int(epochs or 1)
        return cls(order, epochs, order.steps_per_epoch and epochs * order.steps_per_epoch, seed)

    @property
    def expected_epochs(self) -> int | None:
        per_epoch = self.order.steps_per_epoch
        return self.epochs or (-(-self.steps // per_epoch) if self.steps and per_epoch else None)

    def rounds_after(
        self, done: int, epochs_done: int, skipped: int, length: Callable[[int], int]
    ) -> Iterator[list[Step]]:
        """The steps that are left, in rounds of `length(steps done)`. No round goes past the end of an epoch.

        `skipped` of the steps that are done belong to the epoch that has not ended.
        """
        steps, most = list[Step](), length(done)
        for step in self._steps_after(done, epochs_done, skipped):
            steps.append(step)
            if len(steps) == most or step.ends_epoch or step.is_last:
                yield steps
                steps, most = [], length(step.number)

    def _steps_after(self, done: int, epochs_done: int, skipped: int) -> Iterator[Step]:
        if epochs_done >= self.epochs if self.epochs else done >= (self.steps or 0):
            return
        for epoch in count(epochs_done + 1):
            done_before = done
            for position in islice(walk(self.order.start(epoch)), skipped, None):
                done, ends_epoch = done + 1, position.following is None
                is_last = ends_epoch and epoch == self.epochs if self.epochs else done == self.steps
                yield Step(
                    done, position, len(position.request), derived_seed(self.seed, "step", done), ends_epoch, is_last
                )
                if is_last:
                    return
            if done == done_before:
                raise InputError(
                    f"The run stopped after {skipped:,} batches of epoch {epoch}, and `train` now has no more than "
                    "that. Give the same data, or start a new run in another folder."
                )
            skipped = 0


def divide(rows: range, parts: int, fewest: int) -> list[range]:
    """Parts that differ by one row at most, the larger first. There are fewer if each could not get `fewest` rows."""
    parts = max(1, min(parts, len(rows) // fewest))
    size, larger = divmod(len(rows), parts)
    return [rows[start:stop] for start, stop in pairwise(part * size + min(part, larger) for part in range(parts + 1))]
