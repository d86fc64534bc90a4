"""Whether the calls that a model makes now may trade float32's accuracy for speed, as `precision="fast"` lets them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

is_fast: ContextVar[bool] = ContextVar("is_fast", default=False)


@contextmanager
def fast(allowed: bool = True) -> Iterator[None]:
    token = is_fast.set(allowed)
    try:
        yield
    finally:
        is_fast.reset(token)
