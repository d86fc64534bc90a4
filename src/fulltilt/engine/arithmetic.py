"""Whether the calls that a model makes now may trade float32's accuracy for speed, as `precision="fast"` lets them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from fulltilt.engine import extension

is_fast: ContextVar[bool] = ContextVar("is_fast", default=False)


@contextmanager
def fast(allowed: bool = True) -> Iterator[None]:
    token = is_fast.set(allowed)
    try:
        yield
    finally:
        is_fast.reset(token)


def wants_integers() -> bool:
    """Whether products that are large enough should run in 16-bit integers. The extension must be loaded."""
    return is_fast.get() and processor_gains()


def processor_gains() -> bool:
    return extension.kernels.gains_from_integers()
