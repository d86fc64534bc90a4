"""`fulltilt.fit`."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

from fulltilt.errors import InputError
from fulltilt.launchers import is_requeued
from fulltilt.training.batches.data import as_data, require_whole_data
from fulltilt.training.batches.plan import Plan
from fulltilt.training.batches.sources import Source
from fulltilt.training.callbacks import Callback
from fulltilt.training.job import Job, OptimizerFactory, require_counts
from fulltilt.training.launch import launch
from fulltilt.training.runs.claims import Destination
from fulltilt.training.runs.history import History
from fulltilt.training.schedule import SchedulerFactory
from fulltilt.training.step.calling import own_loss
from fulltilt.training.step.losses import Loss
from fulltilt.training.step.metrics import Metric
from fulltilt.training.strategies import strategy_named
from fulltilt.training.workers.joining import launched_group
from fulltilt.training.workers.placement import Placement, place

GivenData = DataLoader[Any] | Dataset[Any] | Sequence[Any] | Mapping[str, Any] | torch.Tensor | Source

DEFAULT_BATCH_SIZE = 64
MAX_SEED = 2**32 - 1


def fit(
    model: nn.Module,
    train: GivenData,
    val: GivenData | None = None,
    *,
    loss: Loss | None = F.cross_entropy,
    optimizer: OptimizerFactory = torch.optim.Adam,
    scheduler: SchedulerFactory | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    max_seconds: float | None = None,
    batch_size: int | None = None,
    micro_batch_size: int | None = None,
    clip_norm: float | None = None,
    metrics: Mapping[str, Metric] | None = None,
    callbacks: Sequence[Callback] | None = None,
    seed: int | None = None,
    device: str | torch.device = "auto",
    precision: str = "float32",
    workers: int | None = None,
    threads: int | None = None,
    strategy: str = "sync",
    out: str | os.PathLike[str] | Destination | None = None,
    resume: bool = False,
    checkpoint_every: int | None = None,
) -> History:
    """Train `model` in place and return its history.

    On one machine's CPU, the same starting weights, seed, worker count and thread count give the same bits.

    Args:
        model: Any module. It is moved to `device`. Layers that are in `eval()` stay so, unless all are.
        train: A DataLoader, a Dataset or an IterableDataset of (input, target) samples, or an (inputs, targets) pair of
            tensors or NumPy arrays. An input that is a tuple or a dict becomes the model's arguments or keywords.
        val: Data of the same forms, which is scored after each epoch.
        loss: Takes the model's output and the targets, and returns the batch's loss. A module's weights are trained
            too. With None, the model gets the whole batch, and returns its loss alone, as `.loss` or in a dict.
        optimizer: Takes the parameters and returns an optimizer, as `lambda p: torch.optim.SGD(p, 0.1)` does, or a
            list of them.
        scheduler: Takes the optimizer and the run's length, and returns one of torch's schedulers. Write
            `lambda optimizer, steps: ...` for one that counts steps, and `lambda optimizer, epochs: ...` for epochs.
        epochs: Passes over `train`. One, if neither this nor `steps` is given.
        steps: Optimizer updates, in place of `epochs`.
        max_seconds: Ends training after the step in which this time has passed.
        batch_size: Samples per step, over all workers. By default the DataLoader's, or else 64.
        micro_batch_size: The most samples that go through the model at once, over all workers. It saves memory.
        clip_norm: The largest Euclidean norm that all gradients together may have.
        metrics: Functions by name, which each take the outputs and the targets of all of `val` and return a number.
        callbacks: `fulltilt.Callback` objects, such as `fulltilt.EarlyStopping`.
        seed: Fixes the sample order, dropout and the Dataset's own random draws. By default it is drawn from torch's
            generator, or is that of the run that is resumed.
        device: "cpu", "cuda:0" and so on. "auto" takes the GPUs that PyTorch can use, or else the CPU.
        precision: "float32", "fast", or mixed: "bfloat16" or "float16".
        workers: Processes that train together, this one included. By default one, or one for each GPU that "auto"
            finds and that a batch can keep busy, or as many as torchrun or srun started.
        threads: CPU threads of each worker. By default its share of the cores.
        strategy: "sync", with which the worker count changes only the speed; "local-sgd", "hogwild" or
            "parameter-server".
        out: A new or empty folder for the weights, checkpoints, metrics, learning curves and TensorBoard log.
        resume: Go on from the newest checkpoint in `out`, if there is one. The run may have become longer. A job
            that Slurm has requeued does so by itself.
        checkpoint_every: Steps between checkpoints. By default they go by the clock.

    Raises:
        fulltilt.errors.InputError: If the data, the model and the settings do not fit together.
        fulltilt.errors.DivergedError: If the loss stops being finite. The model and `out` keep the last good weights.
        fulltilt.errors.WorkerError: If another worker dies or gets stuck. An exception in one is raised as it is.
    """
    require_counts(
        epochs=epochs, steps=steps, batch_size=batch_size, micro_batch_size=micro_batch_size, threads=threads
    )
    if seed is not None and not (isinstance(seed, Integral) and 0 <= seed <= MAX_SEED):
        raise InputError(f"seed must be a whole number from 0 to {MAX_SEED}, not {seed!r}.")
    if resume and out is None:
        raise InputError("resume=True needs the run's folder. Give it as `out`.")
    if isinstance(train, DataLoader) and batch_size not in (None, train.batch_size):
        raise InputError(f"batch_size is {batch_size}, but the DataLoader makes its own batches. Leave it out.")
    if workers is None and isinstance(model, nn.parallel.DistributedDataParallel):
        workers = 1  # it exchanges its gradients by itself
    placement = place(device, workers, threads, cpu_only=strategy_named(strategy).needs_shared_memory)
    if placement.ranks.size > 1:
        require_whole_data(train, "train")
        require_whole_data(val, "val")

    destination = out if isinstance(out, Destination | None) else Destination(Path(out), resume or is_requeued())
    seed = _chosen_seed(destination, placement) if seed is None else int(seed)
    read = partial(as_data, seed=seed, has_own_loss=loss is None, is_resumable=out is not None)
    train_data = read(train, "train", batch_size=int(batch_size or DEFAULT_BATCH_SIZE))
    val_batch_size = train_data.order.batch_size or DEFAULT_BATCH_SIZE
    job = Job(
        model=model,
        train=train_data,
        val=None if val is None else read(val, "val", batch_size=val_batch_size),
        plan=Plan.create(train_data.order, epochs=epochs, steps=steps, seed=seed),
        loss=own_loss if loss is None else loss,
        optimizer=optimizer,
        scheduler=scheduler,
        clip_norm=clip_norm,
        micro_batch_size=micro_batch_size,
        max_seconds=max_seconds,
        metrics=metrics or {},
        callbacks=callbacks or (),
        strategy=strategy,
        precision=precision,
        checkpoint_every=checkpoint_every,
        names_frozen_layers=not isinstance(train, Source),
    )
    return launch(job, placement, destination)


def _chosen_seed(destination: Destination | None, placement: Placement) -> int:
    """Under a launcher, the same on every worker."""
    offers = [(destination.stored_seed() if destination else None, int(torch.randint(MAX_SEED + 1, (), device="cpu")))]
    if placement.launch and placement.ranks.size > 1:
        with launched_group(placement, placement.launch) as group:
            offers = group.all_gather(offers[0])
    return next((stored for stored, _ in offers if stored is not None), offers[0][1])
