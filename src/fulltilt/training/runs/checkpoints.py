"""A run's checkpoint files, and when the next is due."""

import errno
import logging
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fulltilt.errors import InputError, describe
from fulltilt.training.runs import state_file
from fulltilt.training.runs.folder import RunFolder, write_whole

logger = logging.getLogger(__name__)

KEPT = 2
_FEWEST_SECONDS, _MOST_SECONDS = 2, 300
_SHARE_AT_RISK = 0.1  # of the time trained so far
_SHARE_FOR_SAVING = 0.02


class Checkpoints:
    def __init__(self, run: RunFolder) -> None:
        self.folder = run.path / "checkpoints"
        self.saved_step: int | None = None
        self._last_failure = ""

    def save(self, step: int, content: bytes) -> None:
        """A failure is no reason to stop training. The earlier checkpoints stay, and the next one tries again."""
        try:
            self.folder.mkdir(exist_ok=True)
            self.making_room(lambda: write_whole(self.folder / f"step-{step:09}.safetensors", content))
        except OSError as error:
            if self._last_failure != (cause := error.strerror or str(error)):
                kept = "" if self.saved_step is None else f" That of step {self.saved_step:,} is kept."
                logger.warning(
                    f"The checkpoint of step {step:,} cannot be written to {self.folder}: {cause}.{kept} "
                    "Make room there: training goes on, and will try again."
                )
            self._last_failure = cause
            return
        self.saved_step, self._last_failure = step, ""
        self._keep_newest(KEPT)

    def making_room(self, write: Callable[[], None]) -> None:
        """On a full disk, the spare checkpoint gives way to what is newer."""
        try:
            write()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self._keep_newest(1)
            write()

    def _keep_newest(self, count: int) -> None:
        for old in [*(file for _, file in self._newest_first()[count:]), *self.folder.glob(".*.partial")]:
            with suppress(OSError):
                old.unlink()

    def newest(self) -> tuple[int, bytes] | None:
        """The step and the content of the newest one that is whole."""
        for step, file in self._newest_first():
            try:
                state_file.decode(content := file.read_bytes(), file)
            except InputError:  # it is newer, not damaged
                raise
            except ValueError as error:
                logger.warning(f"{file} is damaged ({describe(error)}), so an earlier checkpoint is used, if any.")
                file.replace(file.with_suffix(".damaged"))
            else:
                self.saved_step = step
                return step, content
        return None

    def _newest_first(self) -> list[tuple[int, Path]]:
        named = ((re.fullmatch(r"step-([0-9]+)", file.stem), file) for file in self.folder.glob("*.safetensors"))
        return sorted(((int(match[1]), file) for match, file in named if match), reverse=True)


class CheckpointClock:
    """Often while a run is young, later every five minutes, and never for more than 2% of the time."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._due = self._started + _FEWEST_SECONDS

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def note_save(self, seconds: float) -> None:
        now = time.monotonic()
        wanted = min(_MOST_SECONDS, max(_FEWEST_SECONDS, (now - self._started) * _SHARE_AT_RISK))
        self._due = now + max(wanted, seconds / _SHARE_FOR_SAVING)
