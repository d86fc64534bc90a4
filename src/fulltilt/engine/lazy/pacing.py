"""Decides for which kinds of call the engine steps aside, because it would be slower than PyTorch.

It goes by counts, and by nothing that depends on a clock or on which plans exist already. So the same program makes the
same choices and gets the same bits, and so does a resumed run that is given its accounts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# Rough microseconds on a slow core, beside plain PyTorch. Each pair is without and with a gradient.
GAIN_OF_A_CALL, LOSS_OF_A_STAGE, MULTIPLICATIONS_FOR_A_GAIN = (1, 14), (14, 45), (400_000, 100_000)
LOSS_OF_ENTERING, LOSS_OF_A_PASSED_CALL, LOSS_OF_COMPILING_A_STEP = 14, 2, 200

MOST_LOSSES = 2  # calls in a row that lose even as replays
CREDIT = 24  # how many calls' worth of compiling may go unpaid
MOST_PATHS = 128
SHORTEST_WAIT, SHORTEST_WAIT_AFTER_COMPILING = 32, 512  # in calls


class Tally(NamedTuple):
    """Of one call. The last four are of the programs that it ran."""

    deferred: int
    passed: int
    stages: int
    cost: int
    size: int
    path: int  # a digest


@dataclass
class Account:
    """For one kind of call."""

    calls_aside: int = 0  # before the engine tries again
    last_wait: int = 0
    losses: int = 0
    debt: int = 0
    paths: list[int] = field(default_factory=list)
    latest: Sequence[int] = ()  # weighing it again changes nothing while there is no debt and no loss

    def weigh(self, tally: Tally, has_gradient: bool) -> None:
        gain = tally.deferred * GAIN_OF_A_CALL[has_gradient] + tally.cost // MULTIPLICATIONS_FOR_A_GAIN[has_gradient]
        gain -= LOSS_OF_ENTERING + tally.passed * LOSS_OF_A_PASSED_CALL + tally.stages * LOSS_OF_A_STAGE[has_gradient]
        compiling = 0 if tally.path in self.paths else tally.size * LOSS_OF_COMPILING_A_STEP
        if tally.path not in self.paths:
            self.paths = [tally.path, *self.paths[: MOST_PATHS - 1]]
        self.losses, self.latest = 0 if gain > 0 else self.losses + 1, tally
        self.debt = max(0, self.debt + compiling - gain)
        if self.debt > CREDIT * compiling > 0:
            self._step_aside(SHORTEST_WAIT_AFTER_COMPILING)
        elif self.losses >= MOST_LOSSES:
            self._step_aside(SHORTEST_WAIT)

    def _step_aside(self, calls: int) -> None:
        """For twice as long each time, so that trying again costs next to nothing."""
        self.calls_aside = self.last_wait = max(calls, 2 * self.last_wait)
