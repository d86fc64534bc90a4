"""Holds Ctrl-C and SIGTERM back until training has reached a point where it can be saved."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

_HELD = (signal.SIGINT, signal.SIGTERM)


class StoppedError(Exception):
    """The workers agreed to stop, because one of them was sent this signal."""

    def __init__(self, number: signal.Signals) -> None:
        self.number = number


def _take_effect(number: int) -> NoReturn:
    """The caller's own handler comes first. Training is unfinished, so this never returns."""
    if callable(handler := signal.getsignal(number)):
        handler(number, None)
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def _interrupt_main_thread() -> None:
    if sys.platform == "win32":  # it cannot break into a system call there, so it waits for that to return
        signal.raise_signal(signal.SIGTERM)
    else:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


class Signals:
    """Python only takes signals on the main thread. On any other, this holds nothing back."""

    def __init__(self) -> None:
        self.received: set[int] = set()
        self._is_listening = False
        self._failure: BaseException | None = None
        self._interruption: threading.Timer | None = None

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """A signal takes its usual effect when the block ends. A second Ctrl-C takes it at once."""
        on_main = threading.current_thread() is threading.main_thread()
        held = [number for number in _HELD if on_main and signal.getsignal(number) not in (None, signal.SIG_IGN)]
        before = {number: signal.signal(number, self._receive) for number in held}
        self._is_listening = signal.SIGTERM in before
        try:
            yield
        except StoppedError as stop:
            self.received.add(stop.number)
        finally:
            self.call_off_interruption()
            self._is_listening = False
            for number, handler in before.items():
                signal.signal(number, handler)
        if self.received:
            _take_effect(max(self.received))

    def interrupt_unless_called_off(self, failure: BaseException, seconds: float) -> None:
        """From another thread: raise `failure` in the main one, should that be stuck and not notice by itself."""
        if self._is_listening:
            self._failure, self._interruption = failure, threading.Timer(seconds, _interrupt_main_thread)
            self._interruption.start()

    def call_off_interruption(self) -> None:
        if self._interruption is not None:
            self._interruption.cancel()
            self._interruption.join()
        self._failure = self._interruption = None

    def _receive(self, number: int, _: FrameType | None) -> None:
        if (failure := self._failure) is not None:
            self._failure = None
            raise failure
        if number == signal.SIGINT and number in self.received:
            raise KeyboardInterrupt
        self.received.add(number)
