"""Decides for which kinds of call the engine steps aside, because it would be slower than PyTorch.

It goes by counts, and by nothing that depends on a clock or on which plans exist already. So the same program makes the
same choices and gets the same bits, and so does a resumed run that is given `state_dict`.
"""

from dataclasses import asdict, dataclass, field
from typing import Any

# Rough microseconds on a slow core, beside plain PyTorch. Each pair is without and with a gradient.
GAIN_OF_A_CALL, LOSS_OF_A_FLUSH, MULTIPLICATIONS_FOR_A_GAIN = (1, 14), (14, 45), (400_000, 100_000)
LOSS_OF_ENTERING, LOSS_OF_A_PASSED_CALL, LOSS_OF_COMPILING_A_STEP = 14, 2, 200

MOST_LOSSES = 2  # calls in a row that lose even as replays
CREDIT = 24  # how many calls' worth of compiling may go unpaid
MOST_PATHS = 128


class Tally:
    """Of the programs that one call has run."""

    def __init__(self) -> None:
        self.flushes = self.cost = self.size = self.path = 0

    def add(self, program: Any, numbers: Any, path: int) -> None:
        self.flushes += 1
        self.cost += int(numbers[program.cost])
        self.size += program.size
        self.path = hash((self.path, path, program.fixed_sizes))


@dataclass
class Account:
    """For one kind of call."""

    is_aside: bool = False
    losses: int = 0
    debt: int = 0
    paths: list[int] = field(default_factory=list)

    def weigh(self, tally: Tally, deferred: int, passed: int, has_gradient: bool) -> None:
        gain = deferred * GAIN_OF_A_CALL[has_gradient] + tally.cost // MULTIPLICATIONS_FOR_A_GAIN[has_gradient]
        gain -= LOSS_OF_ENTERING + passed * LOSS_OF_A_PASSED_CALL + tally.flushes * LOSS_OF_A_FLUSH[has_gradient]
        self.losses = 0 if gain > 0 else self.losses + 1
        compiling = tally.size * LOSS_OF_COMPILING_A_STEP
        if tally.path in self.paths:
            self.debt, self.is_aside = max(0, self.debt - gain), self.losses >= MOST_LOSSES
        else:
            self.paths = [tally.path, *self.paths[: MOST_PATHS - 1]]
            self.debt += compiling - gain
            self.is_aside = self.losses >= MOST_LOSSES or self.debt > CREDIT * compiling > 0


def state_dict(accounts: dict[int, Account]) -> dict[str, Any]:
    return {str(kind): asdict(account) for kind, account in accounts.items()}


def from_state_dict(state: dict[str, Any]) -> dict[int, Account]:
    return {int(kind): Account(**fields) for kind, fields in state.items()}
