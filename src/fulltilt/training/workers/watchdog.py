"""Notices when this worker has waited too long for the others."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fulltilt.errors import InputError, WorkerError

SETTING = "FULLTILT_TIMEOUT"
DEFAULT_SECONDS = 60
TICK_SECONDS = 0.1
_SLOW_FACTOR = 10


class Watchdog:
    """Counts its own ticks and not the clock's, so that a job that was suspended as a whole carries on."""

    def __init__(self) -> None:
        self._seconds = _timeout()
        self._slowest_step = 0.0
        self._factor = 1
        self._ticks = 0
        self._waiting_since: dict[int, int] = {}  # by thread
        self._under_way: deque[tuple[int, Callable[[], bool]]] = deque()
        self._closed = threading.Event()

    def start(self, give_up: Callable[[WorkerError], None]) -> None:
        threading.Thread(target=self._watch, args=[give_up], name="fulltilt-watchdog", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def note_step(self, seconds: float) -> None:
        self._slowest_step = max(self._slowest_step, seconds)

    def follow(self, is_completed: Callable[[], bool]) -> None:
        """Work that a GPU waits for. The host may later block behind it anywhere, so it counts as a wait from now."""
        self._under_way.append((self._ticks, is_completed))

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._waiting_since[threading.get_ident()] = self._ticks
        try:
            yield
        finally:
            self._waiting_since.pop(threading.get_ident(), None)

    @contextmanager
    def patient(self) -> Iterator[None]:
        """For work whose time no step foretells, such as starting, capturing or saving."""
        before, self._factor = self._factor, _SLOW_FACTOR
        try:
            yield
        finally:
            self._factor = before

    def _watch(self, give_up: Callable[[WorkerError], None]) -> None:
        while not self._closed.wait(TICK_SECONDS):
            self._ticks += 1
            waited = (self._ticks - self._start_of_longest_wait()) * TICK_SECONDS
            if waited > self._factor * self._seconds + _SLOW_FACTOR * self._slowest_step:
                give_up(
                    WorkerError(
                        f"A worker is stuck: it has kept the others waiting for {waited:.0f} s. "
                        f"If it is only slow, set {SETTING} to more seconds than {self._seconds:g}."
                    )
                )
                return

    def _start_of_longest_wait(self) -> int:
        while self._under_way and self._under_way[0][1]():
            self._under_way.popleft()
        on_device = self._under_way[0][0] if self._under_way else self._ticks
        return min([on_device, *self._waiting_since.copy().values()])


def _timeout() -> float:
    setting = os.environ.get(SETTING) or str(DEFAULT_SECONDS)
    try:
        if (seconds := float(setting)) > 0:
            return seconds
    except ValueError:
        pass
    raise InputError(f"{SETTING} is {setting!r}. Set it to a number of seconds, such as {DEFAULT_SECONDS}.")
