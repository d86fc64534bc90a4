"""One process's part of a job: it puts the loop together with its data, its run folder and its reports."""

import math
import time
from contextlib import ExitStack, closing

import torch

from fulltilt.engine import entry, timings
from fulltilt.engine.modes import layers_kept_in_eval
from fulltilt.training.batches.data import Data
from fulltilt.training.batches.feeding import Feeder
from fulltilt.training.callbacks import Callback, Training
from fulltilt.training.job import Job
from fulltilt.training.loop import Loop
from fulltilt.training.replica import Replica
from fulltilt.training.reports.metrics_log import MetricsLog
from fulltilt.training.reports.outcome import settings_of, storing_outcome
from fulltilt.training.reports.progress import ProgressReport
from fulltilt.training.runs.checkpointer import Checkpointer
from fulltilt.training.runs.checkpoints import CheckpointClock
from fulltilt.training.runs.claims import Claim, Destination, claim, require_same_job
from fulltilt.training.runs.history import History
from fulltilt.training.runs.identity import Identity
from fulltilt.training.runtime import seeded
from fulltilt.training.step.same_step import require_same_loss, require_same_step
from fulltilt.training.strategies import strategy_for
from fulltilt.training.workers.flags import SharedFlags
from fulltilt.training.workers.flat import Flat, grouped
from fulltilt.training.workers.placement import Placement
from fulltilt.training.workers.process_group import ProcessGroup
from fulltilt.training.workers.signals import Signals


class Worker:
    """Making one checks the settings, before any other process has to start. `stack` closes what it opens."""

    def __init__(self, job: Job, placement: Placement, stack: ExitStack) -> None:
        self._job, self.placement = job, placement
        self._deadline = time.monotonic() + (job.max_seconds or math.inf)
        dtype = next((p.dtype for p in job.model.parameters() if p.is_floating_point()), torch.get_default_dtype())
        takes_every_batch = strategy_for(job.strategy, placement.ranks.size).shards_batches

        def feeder(data: Data, knows_next: bool) -> Feeder:
            return stack.enter_context(closing(Feeder(data, placement.device, dtype, knows_next)))

        stack.enter_context(seeded(job.plan.seed, placement.device))
        self._feeder = feeder(job.train, takes_every_batch)
        val_feeder = feeder(job.val, True) if job.val else None
        self.replica = Replica(job, self._feeder, val_feeder, placement.ranks.size if takes_every_batch else 1)
        self._identity = Identity(job, self.replica, self._feeder, val_feeder)

    def train(self, group: ProcessGroup, signals: Signals, destination: Destination | None) -> History:
        with closing(Claim()) as claimed, ExitStack() as stack:
            with group.watchdog.patient():
                group.warm_up()
                if self.placement.launch:
                    require_same_job(self._identity, group)
                self._take_first_workers_weights(group)
                stack.enter_context(timings.adopting(self._first_workers_timings(group)))
                if group.size > 1 and strategy_for(self._job.strategy, group.size).shares_gradients:
                    require_same_step(self._job, self.replica, self._feeder, group)
                require_same_loss(self._job, self.replica, self._feeder)
                claim(destination, self._identity, group, claimed)
                if stored := (claimed.state or {}).get("timings"):
                    stack.enter_context(timings.adopting(stored))
                loop, claimed.state = Loop(self._job, self.replica, self._feeder, group, claimed.state), None
            history, clock = loop.training.history, CheckpointClock()
            samples_before, flags = history.samples, SharedFlags(signals, clock.is_due, self._deadline)
            reports = self._open_reports(loop.training, claimed, stack) if claimed.run or group.rank == 0 else []
            checkpointer = Checkpointer(loop.state_dict, claimed, group, flags, clock, self._job.checkpoint_every)
            loop.run([*reports, checkpointer], flags)
            if claimed.run is not None:
                seconds, cpu = dict(loop.stopwatch.seconds), loop.stopwatch.cpu_seconds["training"]
                done = {"samples": history.samples - samples_before, "resumed": samples_before > 0}
                claimed.run.update(timing=done | {"seconds": seconds, "cpu_seconds": cpu})
        return history

    def _open_reports(self, training: Training, claimed: Claim, stack: ExitStack) -> list[Callback]:
        job, replica, reports = self._job, self.replica, list[Callback]()
        if claimed.run is not None:
            stack.enter_context(storing_outcome(claimed, training, settings_of(job, replica, self.placement)))
            log = MetricsLog(claimed.run, job.plan.steps, job.metric_names, replica.schedule.rates)
            reports.append(stack.enter_context(closing(log)))
            log.add_graph(replica.model, replica.rehearsal)
        return [*reports, stack.enter_context(ProgressReport(job.plan, training.history, self._heading()))]

    def _heading(self) -> list[str]:
        """With the choices that a user might not expect."""
        lines, schedule = [self.placement.describe()], self.replica.schedule
        if schedule.is_users_own:
            lines.append(f"Schedule: {schedule.name}, stepped after each {schedule.interval}")
        if kept := [name for name in layers_kept_in_eval(self._job.model) if name and self._job.names_frozen_layers]:
            more = f" and {len(kept) - 1} more" if len(kept) > 1 else ""
            lines.append(f"Staying in eval(): {kept[0]}{more}. To train all layers alike, call model.train() first.")
        return lines

    def _first_workers_timings(self, group: ProcessGroup) -> str | None:
        """They are measured now if need be, while the others wait and so leave the cores alone."""
        if group.size == 1:
            return None
        has_them = group.ranks.rank == 0 and self.placement.device.type == "cpu" and entry.unavailable() is None
        return group.broadcast_bytes(timings.current().to_json().encode() if has_them else b"{}").decode()

    def _take_first_workers_weights(self, group: ProcessGroup) -> None:
        """Under a launcher, each worker has initialised a model of its own."""
        if group.size > 1:
            for flat in map(Flat, grouped([*self.replica.parameters, *self.replica.modules.buffers()], 1 << 26)):
                flat.pull()
                group.broadcast(flat.buffer)
                flat.push()
