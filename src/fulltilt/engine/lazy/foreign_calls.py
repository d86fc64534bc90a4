"""Notices C functions that read a tensor with no word to PyTorch's modes or its dispatcher, as C++ extensions may.

Python's profiling hook sees them coming, but slows all Python down. So a model is watched on its first call in each
mode, and after that only if it made such a call. One that starts later gets an error from PyTorch, never a wrong value.
"""

import sys
from collections.abc import Callable
from typing import Any

from fulltilt.engine import internals
from fulltilt.engine.lazy import session


class Watch:
    """A profiling hook that flushes before each such call."""

    watches_foreign_calls = True

    def __init__(self) -> None:
        self.has_seen_one = False

    def __call__(self, frame: object, event: str, function: Any) -> None:
        if event == "c_call" and _is_foreign(function):
            self.has_seen_one = True
            session.flush()

    def over(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            sys.setprofile(self)
            try:
                return function(*args, **kwargs)
            finally:
                sys.setprofile(None)

        return watched


def _is_foreign(function: Any) -> bool:
    if function.__name__ in internals.UNANNOUNCED_FUNCTIONS:
        return True
    # Extensions for PyTorch are made with pybind11, which binds each function to a record of its own.
    record = type(getattr(function, "__self__", None)).__name__
    is_bound = record == "PyCapsule" or record.startswith("pybind11")
    return is_bound and (function.__module__ or "torch").partition(".")[0] != "torch"
