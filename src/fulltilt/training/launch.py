"""Starts the loop on every worker: alone, with workers that it starts, or as one of torchrun's or srun's."""

import logging
from contextlib import ExitStack
from functools import partial

import torch

from fulltilt.errors import InputError
from fulltilt.training.gpu_count import useful_gpus
from fulltilt.training.job import Job
from fulltilt.training.runs.claims import Destination
from fulltilt.training.runs.folder import require_unused
from fulltilt.training.runs.history import History
from fulltilt.training.runtime import thread_count
from fulltilt.training.strategies import strategy_named
from fulltilt.training.worker import Worker
from fulltilt.training.workers.joining import launched_group
from fulltilt.training.workers.local import UnshippableError, local_group, packed
from fulltilt.training.workers.placement import Placement
from fulltilt.training.workers.process_group import ProcessGroup
from fulltilt.training.workers.signals import Signals

logger = logging.getLogger(__name__)


def launch(job: Job, placement: Placement, destination: Destination | None) -> History:
    """Train `job.model` in place. Ctrl-C and SIGTERM take effect once all is saved and the workers are gone."""
    if not strategy_named(job.strategy).shares_gradients and job.precision == "float16":
        raise InputError("The precision float16 needs the strategy sync. Use that, or bfloat16.")
    if destination and not (destination.resume or destination.numbered or placement.launch):
        require_unused(destination.path)  # before workers take seconds to start
    signals = Signals()
    with thread_count(placement.threads), ExitStack() as stack:
        if placement.device.type == "cuda":
            stack.enter_context(torch.cuda.device(placement.device))
        start = _start_workers if placement.ranks.size > 1 and not placement.launch else _join
        worker, group = start(job, placement, signals, stack)
        return worker.train(group, signals, destination)


def _join(job: Job, placement: Placement, signals: Signals, stack: ExitStack) -> tuple[Worker, ProcessGroup]:
    worker, group = Worker(job, placement, stack), ProcessGroup.alone(placement.device)
    if placement.launch and placement.ranks.size > 1:
        group = stack.enter_context(launched_group(placement, placement.launch))
    stack.enter_context(signals.deferred())  # only now, so that a signal ends the wait for workers that never come
    return worker, group


def _start_workers(job: Job, placement: Placement, signals: Signals, stack: ExitStack) -> tuple[Worker, ProcessGroup]:
    stack.enter_context(signals.deferred())
    try:
        # Before the first sample makes a Dataset open its files.
        folder = stack.enter_context(packed(partial(_train_in_subprocess, job)))
    except UnshippableError as error:
        if not placement.may_use_fewer:
            raise
        logger.warning(f"Only one GPU will train. {error}")
        worker = Worker(job, placement.reduced_to(1), stack)
    else:
        is_choosing = placement.may_use_fewer and strategy_named(job.strategy).shares_gradients
        worker = Worker(job, placement.reduced_to(1) if is_choosing else placement, stack)
        if is_choosing:
            worker.placement = _with_useful_gpus(worker, placement)
    stack.enter_context(thread_count(worker.placement.threads))
    if worker.placement.ranks.size == 1:
        return worker, ProcessGroup.alone(placement.device)
    return worker, stack.enter_context(local_group(folder, worker.placement, signals))


def _with_useful_gpus(worker: Worker, placement: Placement) -> Placement:
    present = placement.ranks.size
    if (useful := useful_gpus(worker.replica, present)) < present:
        logger.warning(
            f"Training on {useful} of the {present} GPUs, since a batch of {worker.replica.rows_at_once:,} is too "
            f"little work for more. To use them all, raise the batch size, or ask for {present} workers."
        )
    return placement.reduced_to(useful)


def _train_in_subprocess(job: Job, placement: Placement, group: ProcessGroup, signals: Signals) -> None:
    with ExitStack() as stack:
        Worker(job, placement, stack).train(group, signals, None)
