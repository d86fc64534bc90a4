"""Importing torch quickly."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Hide what is imported here from the garbage collector.

    Torch makes hundreds of thousands of objects that live until exit. Scanning them again and again, as they are
    imported and as Python shuts down, costs a command one to two seconds.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
