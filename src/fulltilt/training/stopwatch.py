"""Where a run's time went."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    """Adds up wall time and this process's CPU time, by activity. One within another counts only for itself."""

    def __init__(self) -> None:
        self.seconds, self.cpu_seconds = defaultdict[str, float](float), defaultdict[str, float](float)

    @contextmanager
    def measure(self, activity: str) -> Iterator[None]:
        clocks = (self.seconds, time.perf_counter), (self.cpu_seconds, time.process_time)
        starts = [clock() - sum(sums.values()) for sums, clock in clocks]
        try:
            yield
        finally:
            for (sums, clock), start in zip(clocks, starts, strict=True):
                sums[activity] += clock() - sum(sums.values()) - start
