"""One call to train: alone, with workers that it starts, or as one of torchrun's."""

import logging
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

import torch

from fulltilt.training.claims import Claim, Destination, claim, require_same_job
from fulltilt.training.history import History
from fulltilt.training.job import Job
from fulltilt.training.preparation import Prepared
from fulltilt.training.recording import run_and_record
from fulltilt.training.run_folder import RunFolder, require_unused
from fulltilt.training.runtime import thread_count
from fulltilt.training.signals import Signals
from fulltilt.training.trainer import Trainer
from fulltilt.training.workers.local import UnshippableError, local_team, packed
from fulltilt.training.workers.placement import Placement, Seat
from fulltilt.training.workers.team import Team
from fulltilt.training.workers.torchrun import torchrun_team

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    prepared: Prepared
    history: History
    run: RunFolder | None  # None on a worker that keeps no folder
    samples_before: int  # those that a resumed run had already trained on


def train(job: Job, placement: Placement, destination: Destination | None) -> Result:
    """Train `job.model` in place. Ctrl-C and SIGTERM take effect once all is saved and the workers are gone."""
    if destination and not (destination.resume or destination.numbered or placement.from_torchrun):
        require_unused(destination.path)  # before workers take seconds to start
    signals = Signals()
    with thread_count(placement.threads), ExitStack() as stack:
        if placement.device.type == "cuda":
            stack.enter_context(torch.cuda.device(placement.device))
        assemble = _start_workers if placement.seat.size > 1 and not placement.from_torchrun else _join
        return _take_part(*assemble(job, placement, signals, stack), destination, signals)


def _join(job: Job, placement: Placement, signals: Signals, stack: ExitStack) -> tuple[Prepared, Placement, Team]:
    prepared = Prepared(job, placement.device, placement.seat.size)
    team = stack.enter_context(torchrun_team(placement)) if placement.seat.size > 1 else Team.alone(placement.device)
    stack.enter_context(signals.deferred())  # only now, so that a signal ends the wait for workers that never come
    return prepared, placement, team


def _start_workers(
    job: Job, placement: Placement, signals: Signals, stack: ExitStack
) -> tuple[Prepared, Placement, Team]:
    stack.enter_context(signals.deferred())
    try:
        folder = stack.enter_context(packed(_Assistant(job)))  # before the first sample makes a Dataset open its files
    except UnshippableError as error:
        if not placement.may_go_alone:
            raise
        logger.warning(f"Only one GPU will train. {error}")
        alone = replace(placement, seat=Seat(), devices=placement.devices[:1])
        return Prepared(job, alone.device, 1), alone, Team.alone(alone.device)
    prepared = Prepared(job, placement.device, placement.seat.size)
    return prepared, placement, stack.enter_context(local_team(folder, placement, signals))


@dataclass(frozen=True)
class _Assistant:
    job: Job

    def assist(self, placement: Placement, team: Team, signals: Signals) -> None:
        prepared = Prepared(self.job, placement.device, team.size)
        _take_part(prepared, placement, team, None, signals)


def _take_part(
    prepared: Prepared, placement: Placement, team: Team, destination: Destination | None, signals: Signals
) -> Result:
    with closing(Claim()) as claimed:
        with team.watchdog.patient():
            team.greet()
            if placement.from_torchrun:
                require_same_job(prepared, team)
            claim(destination, prepared, team, claimed)
            trainer = Trainer(prepared, team, claimed, signals)
        samples_before = trainer.history.samples
        if team.seat.local_rank == 0:
            run_and_record(trainer, placement, claimed)
        else:
            trainer.run()
    return Result(prepared, trainer.history, claimed.run, samples_before)
