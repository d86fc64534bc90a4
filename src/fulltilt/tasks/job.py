"""From data to a stored model: what `fulltilt train` does."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fulltilt.data.cells import listed
from fulltilt.data.holdout import hold_out
from fulltilt.data.samples import Samples, Splits
from fulltilt.errors import FulltiltError, InputError, describe
from fulltilt.tasks.architecture import Architecture, build_model, store_architecture, trial_output
from fulltilt.tasks.augmentation import choose_augmentation
from fulltilt.tasks.batches import SampleSource
from fulltilt.tasks.objectives.base import Scores
from fulltilt.tasks.options import Options
from fulltilt.tasks.recipe import RECIPE_VERSION, Recipe, validation_size, warm_up_then_cosine
from fulltilt.tasks.starts import Start
from fulltilt.tasks.stopped_run import destination_of
from fulltilt.tasks.table_ensemble import TableEnsemble
from fulltilt.tasks.task import Task
from fulltilt.tasks.time_budget import steps_before
from fulltilt.tasks.trained_model import TrainedModel
from fulltilt.training.batches.data import Data
from fulltilt.training.batches.order import Sequential, Shuffled
from fulltilt.training.batches.plan import Plan
from fulltilt.training.job import Job
from fulltilt.training.launch import launch
from fulltilt.training.runs.folder import RunFolder, require_unused
from fulltilt.training.runs.history import History
from fulltilt.training.runtime import seeded
from fulltilt.training.schedule import NamedSchedule
from fulltilt.training.step.losses import Loss, function_of
from fulltilt.training.stopwatch import Stopwatch
from fulltilt.training.workers.placement import Placement

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    run: Path
    history: History
    stopwatch: Stopwatch
    scores: dict[str, Scores]  # of "val" and "test", where they exist
    samples_before: int  # those that a resumed run had already trained on
    workers: int


def train_model(splits: Splits, start: Start, placement: Placement) -> Outcome | None:
    """Train on `splits` and store the run. The test split is only scored, at the end.

    A worker of torchrun's that keeps no run folder returns None.
    """
    options, architecture = start.options, start.architecture(splits.encoding, splits.train.source)
    if options.out and not options.resume and not placement.from_torchrun:
        require_unused(options.out)  # before a head is fitted
    train, val = _train_and_val(splits, architecture, options)
    held_out = {split: samples for split, samples in [("val", val), ("test", splits.test)] if samples}
    task = start.task(splits.encoding, train)
    for samples in held_out.values():
        task.check_inputs(samples)
    loss = task.objective.loss(train if options.balance else None)
    name = options.model or (architecture if isinstance(architecture, str) else architecture.function)
    with seeded(options.seed, torch.device("cpu")):
        model = build_model(architecture, task)
        _check_scores(model, name, task, train)
        _announce(name, model, task, train, held_out, splits.text_encoding)
        recipe = start.prepare(model, task, train, placement.device)
    job = _make_job(model, task, train, val, loss, recipe, start, placement)

    def annotate(run: RunFolder) -> None:
        version = start.stopped.recipe_version if start.stopped else RECIPE_VERSION
        run.update(task=task.to_json(), recipe_version=version, pretrained=start.is_pretrained)
        store_architecture(architecture, run)

    try:
        if options.deadline is not None:
            scored = sum(map(len, held_out.values()))
            steps = start.stopped.steps if start.stopped else steps_before(options.deadline, job, placement, scored)
            job = replace(job, plan=Plan.create(job.plan.order, epochs=None, steps=steps, seed=options.seed))
        logger.info(f"Recipe: {_describe(job, recipe, options)}")
        result = launch(job, placement, replace(destination_of(options), annotate=annotate))
    except Exception as error:
        if isinstance(architecture, str) or isinstance(error, FulltiltError | OSError):
            raise
        raise FulltiltError(
            f"{architecture.place_of(error)}: the model failed in training ({describe(error)}). "
            "To get a traceback, train it with fulltilt.fit()."
        ) from error
    if (run := result.run) is None:
        return None

    with result.stopwatch.measure("evaluation"):
        trained = TrainedModel(model, task, result.replica.step.forward, result.rows_at_once)
        scores = {split: trained.score(samples) for split, samples in held_out.items()}
    run.update(scores={split: each.figures() for split, each in scores.items()})
    if scores and task.objective.name == "regression" and (plot := [*scores.values()][-1].plot()):
        run.write(*plot)
    return Outcome(run.path, result.history, result.stopwatch, scores, result.samples_before, result.workers)


def _train_and_val(splits: Splits, architecture: Architecture, options: Options) -> tuple[Samples, Samples | None]:
    if splits.val is not None:
        return splits.train, splits.val
    if options.batch_size is not None and options.batch_size >= len(splits.train):
        logger.info("The batch covers the data, so every step trains on all of it and none is held out.")
        return splits.train, None
    is_grouped = splits.train.groups is not None
    # The data's own test split may share groups with the training split.
    count = validation_size(len(splits.train), architecture, has_test=splits.test is not None and not is_grouped)
    train, val = hold_out(splits.train, count or (len(splits.train) // 5 if is_grouped else 0), options.seed)
    if is_grouped and not len(val):
        logger.warning("No group can be held out, since some class would then have no training samples.")
    elif val.groups is not None and val.groups.dtype.kind == "U":
        logger.info(f"Held out for validation: the groups {listed(np.unique(val.groups).tolist(), 8)}.")
    return train, val if len(val) else None


def _check_scores(model: nn.Module, name: str, task: Task, train: Samples) -> None:
    inputs, subject = task.prepare(train.take(slice(2))), f"The model {name}"
    output = trial_output(model, inputs.to(next(model.parameters(), inputs)), subject, training=not _has_members(model))
    needed = (len(inputs), len(task.labels))
    if not isinstance(output, Tensor) or output.shape != needed:
        found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"type {type(output).__name__}"
        raise InputError(
            f"{subject} gives an output of {found} for {len(inputs)} samples, but the data has "
            f"{task.objective.describe()}, so it must have shape {needed}. Change its last layer."
        )


def _make_job(
    model: nn.Module,
    task: Task,
    train: Samples,
    val: Samples | None,
    loss: Loss,
    recipe: Recipe,
    start: Start,
    placement: Placement,
) -> Job:
    options = start.options
    usual_epochs = recipe.epochs if options.deadline is None else recipe.most_epochs
    order = Shuffled(len(train), options.batch_size or recipe.batch_size, options.seed)
    epochs = options.epochs or (None if options.steps else usual_epochs)
    rate, plain = options.learning_rate or recipe.peak_rate, options.plain_adam
    augmentation = choose_augmentation(task, train) if recipe.augments and not plain else None
    precision = options.precision or (start.stopped and start.stopped.precision)
    if not precision and placement.device.type == "cpu":
        precision = "fast"
        logger.info("Precision: fast, the default on a CPU. For exact float32 products, give --precision float32.")
    if recipe.label_smoothing and not plain:
        loss = partial(loss, label_smoothing=recipe.label_smoothing)  # type: ignore[call-arg]
    if _has_members(model):
        loss = partial(_mean_over_members, function_of(loss), **getattr(loss, "keywords", {}))
    return Job(
        model=model,
        train=Data(SampleSource(task, train, augmentation, options.seed), order),
        val=Data(SampleSource(task, val), Sequential(len(val), order.batch_size)) if val else None,
        plan=Plan.create(order, epochs=epochs, steps=options.steps, seed=options.seed),
        loss=loss,
        optimizer=partial(torch.optim.Adam, lr=rate) if plain else partial(recipe.optimizer, rate=rate),
        scheduler=None if plain else NamedSchedule(warm_up_then_cosine),
        metrics=task.objective.metrics() if val else {},
        strategy=options.strategy,
        precision=precision or "float32",
        checkpoint_every=options.checkpoint_every,
        names_frozen_layers=not start.is_pretrained,
    )


def _has_members(model: nn.Module) -> bool:
    return isinstance(model, TableEnsemble)


def _mean_over_members(loss: Loss, scores: Tensor, targets: Tensor, **settings: Any) -> Tensor:
    """In training, an ensemble gives each member's scores along a last axis, and each learns by itself."""
    if scores.dim() == 3:
        scores, targets = scores.permute(2, 0, 1).flatten(0, 1), torch.cat([targets] * scores.shape[2])
    return loss(scores, targets, **settings)


def _describe(job: Job, recipe: Recipe, options: Options) -> str:
    rate, source = options.learning_rate or recipe.peak_rate, job.train.source
    pace = f"Adam at {rate:g}" if options.plain_adam else f"AdamW rising to {rate:g}, then falling"
    parts = [f"{job.plan.steps:,} steps of {job.plan.order.batch_size:,}, {pace}, precision {job.precision}"]
    parts += [recipe.note] * bool(recipe.note) + ["labels balanced"] * options.balance
    if isinstance(source, SampleSource) and source.augmentation:
        parts.append(f"augmentation: {source.augmentation.describe()}")
    return "; ".join(parts)


def _announce(
    name: str, model: nn.Module, task: Task, train: Samples, held_out: dict[str, Samples], text_encoding: str | None
) -> None:
    parts = {"training": train, "validation": held_out.get("val"), "test": held_out.get("test")}
    counts = ", ".join(f"{len(samples):,} {part}" for part, samples in parts.items() if samples)
    logger.info(f"Data:   {task.encoding.describe()}; {task.objective.describe()}; {counts}")
    logger.info(task.objective.describe_labels(train) + (f"; read as {text_encoding} text" if text_encoding else ""))
    logger.info(f"Model:  {name}, {sum(parameter.numel() for parameter in model.parameters()):,} weights")
