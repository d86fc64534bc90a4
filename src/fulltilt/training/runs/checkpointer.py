"""The callback that saves checkpoints."""

import logging
import time
from collections.abc import Callable
from typing import Any

from fulltilt.errors import describe
from fulltilt.training.callbacks import Callback, Training
from fulltilt.training.runs import state_file
from fulltilt.training.runs.checkpoints import CheckpointClock
from fulltilt.training.runs.claims import Claim
from fulltilt.training.workers.flags import SharedFlags
from fulltilt.training.workers.process_group import ProcessGroup

logger = logging.getLogger(__name__)


class Checkpointer(Callback):
    """It runs on every worker, as the last callback. `take_state` returns None where there is nothing to save."""

    def __init__(
        self,
        take_state: Callable[[], dict[str, Any] | None],
        claim: Claim,
        group: ProcessGroup,
        flags: SharedFlags,
        clock: CheckpointClock,
        every: int | None,
    ) -> None:
        self._take_state, self._claim, self._group, self._flags, self._clock = take_state, claim, group, flags, clock
        self._every = every
        self._can_save, self._step = claim.is_stored, 0

    def on_train_start(self, training: Training) -> None:
        self._step = training.step

    def on_step_end(self, training: Training) -> None:
        if not training.ends_epoch:
            self._save_if_due(training)

    def on_epoch_end(self, training: Training) -> None:
        if training.ends_epoch:  # and is not the part of one, which a longer run would not end
            self._save_if_due(training)

    def _save_if_due(self, training: Training) -> None:
        before, self._step, every = self._step, training.step, self._every
        is_due = self._flags.is_checkpoint_due if every is None else self._step // every > before // every
        if self._can_save and (is_due or self._flags.signal or training.ends_run or training.stop_reason):
            started = time.perf_counter()
            with self._group.watchdog.patient():
                self._save()
            self._clock.note_save(time.perf_counter() - started)
        elif is_due:  # or it would stay due, and the loop would read every step's loss for it
            self._clock.note_save(0)

    def _save(self) -> None:
        content = b""
        try:
            if (state := self._take_state()) is not None:
                content = state_file.encode(state)
        except TypeError as error:
            logger.warning(
                f"This run gets no checkpoints, because of its model, optimizer or callbacks ({describe(error)})."
            )
            self._can_save = False
        if self._claim.is_on_several_hosts:
            content = self._group.broadcast_bytes(content)
        if content and self._claim.checkpoints:
            self._claim.checkpoints.save(self._step, content)
        self._can_save = not self._group.all_reduce_scalars(not self._can_save)[0]
