"""Progress on stderr: a bar on a terminal, plain lines anywhere else. Quick work shows nothing."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

_BAR_SECONDS = 0.25
_LINE_SECONDS = 5.0


class ProgressBar:
    """Draws from the thread that works: a refresh thread would take a core from it."""

    def __init__(self, total: int | None) -> None:
        self.console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar = Progress(
            BarColumn(bar_width=None),
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
            console=self.console,
            auto_refresh=False,
            redirect_stdout=False,
            transient=True,
            expand=True,
        )
        self._task = self._bar.add_task("", total=total)
        self.is_drawn = self.console.is_interactive
        self._shown_at = time.perf_counter()

    @property
    def is_due(self) -> bool:
        return time.perf_counter() - self._shown_at >= (_BAR_SECONDS if self.is_drawn else _LINE_SECONDS)

    def show(self, done: int, status: str) -> None:
        self._shown_at = time.perf_counter()
        if self.is_drawn:
            self._bar.update(self._task, completed=done, description=status, refresh=True)
            self._bar.start()
        else:
            self.console.print(status)

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


@contextmanager
def only_errors() -> Iterator[None]:
    """Holds back the package's notices."""
    package = logging.getLogger("fulltilt")
    level = package.level
    package.setLevel(logging.ERROR)
    try:
        yield
    finally:
        package.setLevel(level)


@contextmanager
def progress(action: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the amount done so far."""
    with closing(ProgressBar(total)) as bar:
        yield lambda done: bar.show(done, f"{action}: {done / max(total, 1):.0%}") if bar.is_due else None
