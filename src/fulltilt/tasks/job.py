"""From divided samples to a stored run, by way of `fit`."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fulltilt.data.samples import Samples
from fulltilt.data.seen import SEEN_FILE, seen_as_bytes
from fulltilt.data.splits import Division
from fulltilt.data.terms import Split
from fulltilt.errors import FulltiltError, InputError, describe
from fulltilt.kinds.encoding import Encoding
from fulltilt.kinds.recipe import RECIPE_VERSION, Recipe, warm_up_then_cosine
from fulltilt.kinds.table.ensemble import TableEnsemble
from fulltilt.targets.base import Scores
from fulltilt.tasks.architecture import build_model, store_architecture, trial_output
from fulltilt.tasks.batches import SampleSource
from fulltilt.tasks.starts import Start
from fulltilt.tasks.stored_run import destination_of
from fulltilt.tasks.task import Task
from fulltilt.tasks.time_budget import steps_before
from fulltilt.tasks.trained_model import TrainedModel
from fulltilt.training.batches.order import Shuffled
from fulltilt.training.fit import fit
from fulltilt.training.runs.folder import RunFolder, require_unused
from fulltilt.training.runtime import choose_device, seeded, thread_count
from fulltilt.training.schedule import NamedSchedule
from fulltilt.training.step.losses import Loss, function_of
from fulltilt.training.strategies import strategy_named
from fulltilt.training.workers.placement import torchrun_ranks

logger = logging.getLogger(__name__)


def train_model(
    encoding: Encoding, division: Division, start: Start, deadline: float | None
) -> tuple[RunFolder, dict[Split, Scores]] | None:
    """The test split is only scored, at the end. `deadline` is on the clock of time.perf_counter."""
    options, train, runs = start.options, division.train, list[RunFolder]()
    architecture = start.architecture(encoding, train.source)
    if options.out and not options.resume and not torchrun_ranks():
        require_unused(options.out)  # before a head is fitted
    is_cpu_only = options.device == "auto" and strategy_named(options.strategy).needs_shared_memory
    device, task = choose_device("cpu" if is_cpu_only else options.device), start.task(encoding, train)
    loss = task.objective.loss(train if options.balance else None)
    name = options.model or (architecture if isinstance(architecture, str) else architecture.function)
    with thread_count(options.threads), seeded(options.seed, torch.device("cpu")):
        _check_scores(model := build_model(architecture, task), name, task, train)
        logger.info(f"Data:   {encoding.describe()}; {task.objective.describe()}; {division.describe()}")
        logger.info(task.objective.describe_labels(train))
        logger.info(f"Model:  {name}, {sum(parameter.numel() for parameter in model.parameters()):,} weights")
        recipe = start.prepare(model, task, train, device)

    def annotate(run: RunFolder) -> None:
        version = start.stopped.recipe_version if start.stopped else RECIPE_VERSION
        split = {"method": division.method, "separates_copies": division.separates_copies}
        run.write(SEEN_FILE, seen_as_bytes(division.seen))
        run.update(task=task.stored(), split=split, recipe_version=version, pretrained=start.is_pretrained)
        store_architecture(architecture, run)
        runs.append(run)

    try:
        planned = _planned_fit(model, task, division, loss, recipe, start, device, deadline)
        planned(model, out=replace(destination_of(options), annotate=annotate))
    except Exception as error:
        if isinstance(architecture, str) or isinstance(error, FulltiltError | OSError):
            raise
        raise FulltiltError(
            f"{architecture.place_of(error)}: the model failed in training ({describe(error)}). "
            "To get a traceback, train it with fulltilt.fit()."
        ) from error
    with thread_count(options.threads):
        return (runs[0], _scored(runs[0], model, task, division)) if runs else None


def _planned_fit(
    model: nn.Module,
    task: Task,
    division: Division,
    loss: Loss,
    recipe: Recipe,
    start: Start,
    device: torch.device,
    deadline: float | None,
) -> Callable[..., object]:
    """`fit`, with all but the model and the folder."""
    options, train, val, stopped = start.options, division.train, division.held_out.get("val"), start.stopped
    order = Shuffled(len(train), options.batch_size or recipe.batch_size, options.seed)
    epochs = options.epochs or (recipe.epochs if deadline is None else recipe.most_epochs)
    steps = options.steps or epochs * order.steps_per_epoch
    rate, is_plain = options.lr or recipe.peak_rate, options.plain_adam
    augmentation = task.learning.augmentation(train, task.labels) if recipe.augments and not is_plain else None
    precision = options.precision or (stopped and stopped.precision) or ("fast" if device.type == "cpu" else "float32")
    if precision == "fast" and not options.precision and not stopped:
        logger.info("Precision: fast, the default on a CPU. For exact float32 products, give --precision float32.")
    if recipe.label_smoothing and not is_plain:
        loss = partial(loss, label_smoothing=recipe.label_smoothing)  # type: ignore[call-arg]
    if isinstance(model, TableEnsemble):
        loss = partial(_mean_over_members, function_of(loss), **getattr(loss, "keywords", {}))
    on_training_data = partial(
        fit,
        train=SampleSource(task, train, augmentation, options.seed),
        loss=loss,
        optimizer=partial(torch.optim.Adam, lr=rate) if is_plain else partial(recipe.optimizer, rate=rate),
        scheduler=None if is_plain else NamedSchedule(warm_up_then_cosine),
        batch_size=order.batch_size,
        seed=options.seed,
        device=options.device,
        precision=precision,
        workers=options.workers,
        threads=options.threads,
        strategy=options.strategy,
    )
    if deadline is not None:
        in_time = stopped.steps if stopped else steps_before(deadline, on_training_data, model, task, division, order)
        steps = in_time if stopped else min(steps, in_time)
    pace = f"Adam at {rate:g}" if is_plain else f"AdamW rising to {rate:g}, then falling"
    notes = [
        recipe.note,
        "labels balanced" * options.balance,
        f"augmentation: {augmentation.describe()}" if augmentation else "",
    ]
    logger.info(
        "; ".join(
            [f"Recipe: {steps:,} steps of {order.batch_size:,}, {pace}, precision {precision}", *filter(None, notes)]
        )
    )
    return partial(
        on_training_data,
        val=SampleSource(task, val) if val else None,
        steps=steps,
        metrics=task.objective.metrics() if val else {},
        checkpoint_every=options.checkpoint_every,
    )


def _scored(run: RunFolder, model: nn.Module, task: Task, division: Division) -> dict[Split, Scores]:
    started, timing = time.perf_counter(), run.settings["timing"]
    trained = TrainedModel(model, task, run.settings["training"]["batch_size"])
    scores = {split: trained.score(samples) for split, samples in division.held_out.items()}
    timing["seconds"]["evaluation"] = timing["seconds"].get("evaluation", 0) + time.perf_counter() - started
    run.update(scores={split: each.figures() for split, each in scores.items()})
    if scores and task.objective.name == "regression" and (plot := [*scores.values()][-1].plot()):
        run.write(*plot)
    return scores


def _check_scores(model: nn.Module, name: str, task: Task, train: Samples) -> None:
    inputs, subject = task.prepare(train.take(slice(2))), f"The model {name}"
    output = trial_output(
        model, inputs.to(next(model.parameters(), inputs)), subject, training=not isinstance(model, TableEnsemble)
    )
    needed = (len(inputs), len(task.labels))
    if not isinstance(output, Tensor) or output.shape != needed:
        found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"type {type(output).__name__}"
        raise InputError(
            f"{subject} gives an output of {found} for {len(inputs)} samples, but the data has "
            f"{task.objective.describe()}, so it must have shape {needed}. Change its last layer."
        )


def _mean_over_members(loss: Loss, scores: Tensor, targets: Tensor, **settings: Any) -> Tensor:
    """In training, an ensemble gives each member's scores along a last axis, and each learns by itself."""
    if scores.dim() == 3:
        scores, targets = scores.permute(2, 0, 1).flatten(0, 1), torch.cat([targets] * scores.shape[2])
    return loss(scores, targets, **settings)
