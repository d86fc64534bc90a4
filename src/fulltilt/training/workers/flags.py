"""What one worker may notice before the others, and all must act on at the same step."""

import signal
import time
from collections.abc import Callable, Sequence
from signal import SIGINT, SIGTERM

from fulltilt.training.workers.signals import Signals


class SharedFlags:
    """They travel with the loss, so that agreeing on them costs no message."""

    def __init__(self, signals: Signals, is_checkpoint_due: Callable[[], bool], deadline: float) -> None:
        """The deadline is on the monotonic clock."""
        self.signal: signal.Signals | None = None
        self.is_checkpoint_due = self.is_out_of_time = False
        self._deadline = deadline
        self._signals, self._is_checkpoint_due = signals, is_checkpoint_due

    def own(self) -> list[float]:
        received = self._signals.received
        return [self._is_checkpoint_due(), time.monotonic() >= self._deadline, SIGINT in received, SIGTERM in received]

    def agree(self, totals: Sequence[float]) -> None:
        """`totals` is the sum of all workers' `own`."""
        self.is_checkpoint_due, self.is_out_of_time, is_interrupted, is_terminated = map(bool, totals)
        self.signal = SIGINT if is_interrupted else SIGTERM if is_terminated else None
