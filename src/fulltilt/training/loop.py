"""The training loop, as every worker runs it."""

import time
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch

from fulltilt.engine.modes import model_mode
from fulltilt.errors import DivergedError, InputError
from fulltilt.training.batches.feeding import Feeder
from fulltilt.training.batches.order import Shuffled
from fulltilt.training.batches.plan import Step
from fulltilt.training.batches.sources import GatheredSource
from fulltilt.training.callbacks import Callback, Training
from fulltilt.training.job import Job
from fulltilt.training.replica import Replica
from fulltilt.training.runs.history import Epoch, History, history_from, history_to_state
from fulltilt.training.step.divergence import DivergenceGuard
from fulltilt.training.step.same_step import require_same_buffers
from fulltilt.training.stopwatch import Stopwatch
from fulltilt.training.strategies import strategy_for
from fulltilt.training.strategies.base import Strategy
from fulltilt.training.user_callbacks import UserCallbacks
from fulltilt.training.workers.flags import SharedFlags
from fulltilt.training.workers.process_group import ProcessGroup
from fulltilt.training.workers.signals import StoppedError

_LONGEST_ROUND = 0.01  # seconds, of steps that could each be a round


class Loop:
    """Trains the model in place, once, from the start or from a checkpoint."""

    def __init__(
        self, job: Job, replica: Replica, feeder: Feeder, group: ProcessGroup, checkpoint: dict[str, Any] | None
    ) -> None:
        self._job, self._replica, self._feeder, self._group, self._checkpoint = job, replica, feeder, group, checkpoint
        self.stopwatch, self._step_seconds = Stopwatch(), _LONGEST_ROUND
        history, self._batch_sizes = History(), list[int]()  # the sizes are those of the epoch so far
        if checkpoint is not None:
            history, self._batch_sizes = history_from(checkpoint, job.plan.order)
            replica.load_state_dict(checkpoint, history)
        self._unrecorded_sizes: list[int] = []  # of the steps whose losses are still on the device
        epoch = max(1, len(history.epochs) + bool(self._batch_sizes))
        self.training = Training(replica.model, replica.loss, replica.optimizer, history, group.rank, epoch)
        stored = (checkpoint or {}).get("callbacks", {})
        self._users = UserCallbacks(job.callbacks, job.plan, group, stored, self._make_whole)

    def run(self, built_in: Sequence[Callback], flags: SharedFlags) -> None:
        """Raises DivergedError, with the last good weights back in the model, or StoppedError after a signal."""
        training, self._callbacks = self.training, [self._users, *built_in]
        with model_mode(training.model, training=True), torch.enable_grad(), closing(self._start_strategy()):
            self._tell("on_train_start")
            self._resume_optimizer()  # only now, since a callback may have given it further parameters
            if self._job.callbacks:  # or changed the Dataset
                self._job.train.source.forget_previews()
            done = training.step, len(training.history.epochs), training.history.steps_in_open_epoch
            rounds = self._job.plan.rounds_after(*done, self._length_of_round)
            if not training.stop_reason and (first := next(rounds, None)):
                with self.stopwatch.measure("training"):
                    with self._group.watchdog.patient():
                        self._train(first, flags)
                    while self._goes_on(flags) and (steps := next(rounds, None)):
                        self._train(steps, flags)
            # The last checkpoint was taken before this, so a run that goes on from it sees no trace of the ending.
            if self._batch_sizes:
                self._end_epoch()
            self._make_whole()
            self._tell("on_train_end")
        self.stopwatch.seconds["data"] = self._feeder.seconds

    def _length_of_round(self, done: int) -> int:
        """The work between two rounds outlasts a small model's step, so steps that nobody watches share a round."""
        data, every = self._job.train, self._job.checkpoint_every
        is_ours = isinstance(data.source, GatheredSource) and isinstance(data.order, Shuffled)  # no user's code loads
        if self._group.size > 1 or self._users.watches_steps or not is_ours:
            return self._strategy.steps_per_round
        length = max(1, min(int(_LONGEST_ROUND / self._step_seconds), done // 16))
        return min(length, every - done % every) if every else length

    def _goes_on(self, flags: SharedFlags) -> bool:
        training = self.training
        if not self._unrecorded_sizes:
            self._tell("on_step_end")
            if training.ends_epoch:
                self._end_epoch()
            if flags.signal and not (training.ends_run or training.stop_reason):
                raise StoppedError(flags.signal)
        return not training.stop_reason

    @property
    def splits(self) -> int:
        """Into how many parts a lack of memory has split each micro-batch."""
        return self._strategy.gradients.shares.splits

    def state_dict(self) -> dict[str, Any] | None:
        """Every worker calls this, and the first gets the result if the weights are finite."""
        strategy = self._strategy
        self._make_whole()
        state = {"optimizers": strategy.optimizer_states(), "pieces": self.splits}
        if self._group.rank or not strategy.guard.last_good.model_is_finite():
            return None
        state |= {"callbacks": self._users.state_dict()} | history_to_state(self.training.history, self._batch_sizes)
        return state | self._replica.state_dict()

    def _make_whole(self) -> None:
        self._strategy.gradients.make_whole()

    def _start_strategy(self) -> Strategy:
        guard = DivergenceGuard(self._replica.modules, self.training.step)
        self._strategy = strategy_for(self._job.strategy, self._group.size)(
            self._replica, self._feeder, self._group, guard
        )
        return self._strategy

    def _resume_optimizer(self) -> None:
        if (checkpoint := self._checkpoint) is not None:
            self._strategy.load_optimizer_states(checkpoint["optimizers"])
            self._strategy.gradients.shares.splits, self._checkpoint = checkpoint["pieces"], None

    def _tell(self, hook: str) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(self.training)

    def _train(self, steps: list[Step], flags: SharedFlags) -> None:
        training, last, sizes = self.training, steps[-1], [step.size for step in steps]
        extent = sum(sizes) + last.ends_epoch / 2
        started = time.perf_counter()
        self._unrecorded_sizes += sizes
        try:
            all_extents, *totals = self._strategy.run_round(steps, lambda: [extent, *flags.own()])
            if all_extents != extent * self._group.size:
                raise InputError(
                    f"The workers' batches differ in size or number at step {last.number}. Every worker must find "
                    "the same samples in `train`, since `fit` divides each batch among them."
                )
            flags.agree(totals)
            if self._strategy.losses or self._needs_history_after(last, flags):
                self._strategy.read_losses()
            self._step_seconds = (time.perf_counter() - started) / len(steps)
            self._group.watchdog.note_step(self._step_seconds)
            self._replica.schedule.advance_to(last.number)
            if last.is_last or flags.is_out_of_time:  # no later loss will show what its update did
                (spoilt,) = self._group.all_reduce_scalars(not self._strategy.guard.last_good.model_is_finite())
                self._strategy.guard.require_finite_weights(last.number, not spoilt)
        except DivergedError as error:
            self._record(self._strategy.losses[: error.step - 1 - training.step])
            raise
        except BaseException as error:
            may_be_half_summed = self._group.size > 1 and self._group.device.type != "cpu"
            if may_be_half_summed or (isinstance(error, InputError) and last.number == 1):
                self._strategy.guard.last_good.restore()
            raise
        if self._strategy.losses:
            self._record(self._strategy.losses)
        training.epoch, training.ends_epoch, training.ends_run = last.epoch, last.ends_epoch, last.is_last
        if flags.is_out_of_time and not last.is_last:
            training.stop(f"its {self._job.max_seconds:g} seconds have passed")

    def _needs_history_after(self, step: Step, flags: SharedFlags) -> bool:
        every = self._job.checkpoint_every
        is_saved = flags.is_checkpoint_due if every is None else step.number % every == 0
        is_stopping = step.is_last or flags.is_out_of_time or flags.signal is not None
        return step.ends_epoch or is_stopping or is_saved or self._users.watches_steps

    def _record(self, losses: list[float]) -> None:
        history, sizes = self.training.history, self._unrecorded_sizes[: len(losses)]
        history.losses += losses
        history.samples += sum(sizes)
        self._batch_sizes += sizes
        self._unrecorded_sizes, self._strategy.losses = self._unrecorded_sizes[len(losses) :], []

    def _end_epoch(self) -> None:
        training, sizes, self._batch_sizes = self.training, self._batch_sizes, []
        loss = float(np.average(training.history.losses[-len(sizes) :], weights=sizes))
        metrics = {}
        require_same_buffers(self._replica, self._group)
        if (validation := self._replica.validation) is not None:
            with self.stopwatch.measure("evaluation"):
                metrics = validation.run(self._group, self._job.plan.seed)
        epoch = Epoch(
            training.epoch, training.step, loss, metrics.get("val_loss"), metrics.get("val_accuracy"), metrics
        )
        training.history.epochs.append(epoch)
        self._replica.schedule.end_epoch(epoch)
        self._tell("on_epoch_end")
