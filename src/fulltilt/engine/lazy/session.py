"""Runs one call of a model or a function on the engine."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fulltilt import _native
from fulltilt.engine import context, internals
from fulltilt.engine.lazy.observing import observer, sole_runner
from fulltilt.engine.lazy.trace import Choices, Trace

# Those of boundaries.py, which are in place while any session is running.
PATCHES = _native.Patches()


class _ThisThread(threading.local):
    session: "Session | None" = None


_this_thread = _ThisThread()


class Session:
    """A trace with its record, which one thread uses at a time. `pool` has the idle sessions of the same model."""

    def __init__(self, pool: "list[Session]") -> None:
        self.trace, self.pool = Trace(), pool
        self.trace.is_observed = observer.get() is not None

    def is_innermost(self) -> bool:
        count = internals.function_mode_count()
        return count > 0 and internals.function_mode_at(count - 1) is self.trace.mode

    def unheard(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """For a session that is innermost."""
        internals.pop_function_mode()
        try:
            return function(*args, **kwargs)
        finally:
            internals.push_function_mode(self.trace.mode)

    def run(
        self, function: Callable[..., Any], args: Any, kwargs: Any, finish: Callable[[Trace, int], Any] | None = None
    ) -> Any:
        """No placeholder enters or leaves it. If the result is one, `finish` gets its slot and gives the result.

        Where the engine can do nothing in this context, it only calls the function.
        """
        trace, outer = self.trace, _this_thread.session
        if outer is not None:
            outer.trace.flush()
        trace.check_context(True)
        if trace.is_usual:
            return self._listen(function, args, kwargs, finish, outer)
        # Inside a reentrant checkpoint, so that the autograd functions within it can still be told apart.
        if in_function := context.is_inside_autograd_function():
            internals.set_forward_ad_enabled(True)
        try:
            trace.enter_context(in_function)
            trace.check_context(True)
            return function(*args, **kwargs) if trace.reason else self._listen(function, args, kwargs, finish, outer)
        finally:
            trace.leave_context()
            if in_function:
                internals.set_forward_ad_enabled(False)

    def _listen(self, function: Callable[..., Any], args: Any, kwargs: Any, finish: Any, outer: Any) -> Any:
        trace, _this_thread.session = self.trace, self
        try:
            with PATCHES:
                internals.push_function_mode(trace.mode)
                try:
                    result = function(*args, **kwargs)
                finally:
                    internals.pop_function_mode()
            if finish is None or (slot := trace.slot_of(result)) < 0:
                return result
            del result
            return finish(trace, slot)
        finally:
            _this_thread.session = outer
            trace.flush()
            trace.forwarders.clear()


def take_from(pool: list[Session]) -> Session:
    """Whoever takes one puts it back in its `pool`.

    An observer gets a new one, so that it sees each call recorded, unless it has a runner to itself.
    """
    if observer.get() is not None and sole_runner.get() is None:
        return Session([])
    try:
        return pool.pop()
    except IndexError:
        return Session(pool)


def current() -> Session | None:
    return _this_thread.session


def listening() -> Session | None:
    """It is not while it handles a call, which may lead back to a model, as `backward` does for a checkpoint."""
    session = _this_thread.session
    return session if session is not None and session.trace.mode in context.function_modes() else None


def flush() -> None:
    if (session := _this_thread.session) is not None:
        session.trace.flush()


@contextmanager
def apart(trace: Trace, choices: Choices | None) -> Iterator[None]:
    """For a checkpoint within a trace that is listening. No placeholder enters or leaves the block."""
    trace.flush()
    hooks, must_save_alike, outer_choices = trace.hooks, trace.must_save_alike, trace.choices
    if in_function := context.is_inside_autograd_function():
        internals.set_forward_ad_enabled(True)
    trace.enter_context(in_function)
    if choices is not None:
        choices.start = trace.deferred
    trace.choose(choices)
    try:
        yield
    finally:
        try:
            trace.flush()
        finally:
            trace.hooks, trace.must_save_alike = hooks, must_save_alike
            trace.choose(outer_choices)
            trace.forget_context()
            if in_function:
                internals.set_forward_ad_enabled(False)
