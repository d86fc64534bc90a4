"""Progress of reading, on stderr: a bar on a terminal, plain lines anywhere else. Quick work shows nothing."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

logger = logging.getLogger(__name__)

_BAR_SECONDS = 0.25
_LINE_SECONDS = 5.0


@contextmanager
def progress(action: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the amount done so far."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console, auto_refresh=False, redirect_stdout=False, transient=True)
    task = bar.add_task(action, total=total)
    shown_at = time.monotonic()

    def advance_to(done: int) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at < (_BAR_SECONDS if console.is_interactive else _LINE_SECONDS):
            return
        shown_at = time.monotonic()
        if not console.is_interactive:
            logger.info("%s: %d%%", action, 100 * done // max(total, 1))
            return
        if not bar.live.is_started:
            started.enter_context(bar)
        bar.update(task, completed=done, refresh=True)

    with ExitStack() as started:
        yield advance_to
