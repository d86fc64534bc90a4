"""The training loop, as every worker runs it."""

import logging
import math
import signal
import time
from collections.abc import Sequence
from contextlib import closing, nullcontext
from typing import Protocol

import numpy as np
import torch

from fulltilt.errors import describe
from fulltilt.training import snapshot, state_file
from fulltilt.training.checkpoints import CheckpointClock
from fulltilt.training.claims import Claim
from fulltilt.training.flat import Flat, grouped
from fulltilt.training.guard import DivergenceGuard
from fulltilt.training.history import Epoch, History
from fulltilt.training.losses import LossParts
from fulltilt.training.modes import dry_run, model_mode
from fulltilt.training.preparation import Prepared
from fulltilt.training.runtime import seeded
from fulltilt.training.signals import Signals, StoppedError
from fulltilt.training.strategies.base import Strategy
from fulltilt.training.strategies.hogwild import Hogwild
from fulltilt.training.strategies.local_sgd import LocalSgd
from fulltilt.training.strategies.parameter_server import ParameterServer
from fulltilt.training.strategies.sync import Sync
from fulltilt.training.validation import validate
from fulltilt.training.workers.team import Team

logger = logging.getLogger(__name__)

_STRATEGIES: dict[str, type[Strategy]] = {
    "sync": Sync,
    "local-sgd": LocalSgd,
    "hogwild": Hogwild,
    "parameter-server": ParameterServer,
}
_STOPPING = (signal.SIGINT, signal.SIGTERM)


class Observer(Protocol):
    def after_round(self, history: History) -> None:
        """Called whenever the history has grown, by one step or several."""


class Trainer:
    """Trains the model in place, once, from the start or from the claim's checkpoint."""

    def __init__(self, prepared: Prepared, team: Team, claim: Claim, signals: Signals) -> None:
        self.prepared, self.plan = prepared, prepared.job.plan
        self._stopwatch = prepared.stopwatch
        self._team, self._claim, self._signals = team, claim, signals
        self._clock = CheckpointClock()
        self._can_save = claim.is_stored
        self._state, claim.state = claim.state, None
        if self._state is None:
            self.history = History()
            self._take_first_workers_weights()
        else:
            self.history = snapshot.restore_model(self._state, prepared)

    def run(self, observers: Sequence[Observer] = ()) -> None:
        """Train to the end of the plan. Raises DivergedError, with the last good weights back in the model."""
        prepared, team = self.prepared, self._team
        guard = DivergenceGuard(prepared.job.model, len(self.history.losses))
        with (
            seeded(self.plan.seed, prepared.device),
            model_mode(prepared.job.model, training=True),
            torch.enable_grad(),
            closing(_STRATEGIES[prepared.job.strategy if team.size > 1 else "sync"](prepared, team, guard)) as strategy,
        ):
            if self._state is not None:
                snapshot.restore_strategy(self._state, strategy)
                self._state = None
            is_first = True
            while len(self.history.losses) < self.plan.steps:
                with team.watchdog.patient() if is_first else nullcontext():
                    stop, is_save_due = self._train_round(strategy)
                is_first = False
                for observer in observers:
                    observer.after_round(self.history)
                if self._can_save and (stop or is_save_due):
                    self._save(strategy)
                if stop and len(self.history.losses) < self.plan.steps:
                    raise StoppedError(stop)

    def _train_round(self, strategy: Strategy) -> tuple[signal.Signals | None, bool]:
        """Returns the signal that any worker got, and whether a checkpoint is due."""
        plan, history, steps = self.plan, self.history, self._next_steps(strategy.steps_per_round)
        started = time.perf_counter()
        with self._stopwatch.measure("training"):
            losses, (is_time_up, *signalled) = strategy.run_round(steps, self._votes)
        self._team.watchdog.note_step((time.perf_counter() - started) / len(steps))
        if steps[-1] == plan.steps:
            self._check_last_update(strategy)
        history.losses += losses
        history.samples += sum(map(plan.size_of, steps))
        if plan.ends_epoch(steps[-1]):
            with self._stopwatch.measure("evaluation"):
                history.epochs.append(self._epoch_ending_at(steps[-1]))

        every = self.prepared.job.checkpoint_every
        is_due = bool(is_time_up) if every is None else steps[-1] // every > (steps[0] - 1) // every
        stop = next((number for number, votes in zip(_STOPPING, signalled, strict=True) if votes), None)
        return stop, is_due or steps[-1] == plan.steps

    def _next_steps(self, most: int) -> range:
        done = len(self.history.losses)
        end_of_epoch = self.plan.epoch_of(done + 1) * self.plan.steps_per_epoch
        return range(done + 1, min(done + most, end_of_epoch, self.plan.steps) + 1)

    def _votes(self) -> list[float]:
        return [self._clock.is_due(), *(number in self._signals.received for number in _STOPPING)]

    def _check_last_update(self, strategy: Strategy) -> None:
        """No later step will show what it did."""
        job, (inputs, targets) = self.prepared.job, strategy.learner.latest
        with dry_run(job.model), self.prepared.step.precision.autocast():
            loss = float(LossParts(job.loss).of_rows(job.model(inputs), targets)[0])
        # One share alone may have no loss, if all its labels are ignored.
        sound, spoilt = self._team.add_up(math.isfinite(loss), not strategy.guard.last_good.model_is_finite())
        strategy.guard.require_finite_loss(self.plan.steps, 0.0 if sound else loss)
        strategy.guard.require_finite_weights(self.plan.steps, not spoilt)

    def _epoch_ending_at(self, step: int) -> Epoch:
        prepared, epoch = self.prepared, self.plan.epoch_of(step)
        steps = range((epoch - 1) * self.plan.steps_per_epoch + 1, step + 1)
        loss = float(np.average(self.history.losses[steps[0] - 1 :], weights=list(map(self.plan.size_of, steps))))
        if prepared.val_feeder is None:
            return Epoch(epoch, step, loss)
        return Epoch(epoch, step, loss, *validate(prepared.job, prepared.step, prepared.val_feeder, self._team))

    def _save(self, strategy: Strategy) -> None:
        started, team, content = time.perf_counter(), self._team, b""
        with team.watchdog.patient():
            try:
                state = snapshot.take(strategy, self.history)
                if team.rank == 0 and strategy.guard.last_good.model_is_finite():
                    content = state_file.encode(state)
            except TypeError as error:
                logger.warning(f"This run gets no checkpoints, because of its model or optimizer ({describe(error)}).")
                self._can_save = False
            if self._claim.is_on_several_hosts:
                content = team.broadcast_bytes(content)
            if content and self._claim.checkpoints:
                self._claim.checkpoints.save(len(self.history.losses), content)
            self._can_save = not team.add_up(not self._can_save)[0]
        self._clock.note_save(time.perf_counter() - started)

    def _take_first_workers_weights(self) -> None:
        """Under torchrun, each worker has initialised a model of its own."""
        if self._team.size > 1:
            for flat in map(Flat, grouped([*self.prepared.parameters, *self.prepared.job.model.buffers()], 1 << 26)):
                flat.pull()
                self._team.broadcast(flat.buffer)
                flat.push()
