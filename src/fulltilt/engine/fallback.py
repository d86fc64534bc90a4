"""A fallback is PyTorch doing work that the engine might have done. Each has a reason, which `explain` shows."""

import os
import sys

from fulltilt.errors import InputError, describe

NO_KERNEL = "no kernel for it"
TOO_SMALL = "too small to gain"
HAS_A_UNIT = "the processor's unit for this type is quicker"
WRONG_SHAPES = "the shapes do not fit"

STRICT = "FULLTILT_STRICT"  # if it is set, a fault of the engine's own is an error. The tests set it.

_noticed: set[str] = set()


class FallbackError(Exception):
    """Its message is the reason."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise FallbackError(reason)


def notice(topic: str, message: str) -> None:
    """Tell the user of a fallback that they could not expect, once for each topic."""
    if topic not in _noticed:
        _noticed.add(topic)
        print(f"fulltilt: {message}", file=sys.stderr)


def report_fault(error: Exception) -> None:
    if os.environ.get(STRICT) or isinstance(error, InputError):
        raise error
    notice("fault", f"the engine failed on a layer ({describe(error)}), so PyTorch runs it. Please report this.")
