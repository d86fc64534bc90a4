"""Work on every core. Threads suffice, since decoders and parsers release the GIL."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from fulltilt.hardware.cores import available_cores, unbind

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_parallel(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """The results in order, with only a few in memory at once."""
    threads = available_cores()
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(threads, initializer=unbind)
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
