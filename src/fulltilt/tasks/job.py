"""From divided samples to a stored run, by way of `fit`."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor, nn

from fulltilt.data.samples import Samples
from fulltilt.data.seen import SEEN_FILE, seen_as_bytes
from fulltilt.data.splits import Division
from fulltilt.errors import FulltiltError, InputError, describe
from fulltilt.kinds.encoding import Encoding
from fulltilt.kinds.recipe import Recipe
from fulltilt.kinds.table.ensemble import Members
from fulltilt.launchers import launched
from fulltilt.tasks.architecture import Named, build_model, store_architecture, trial_output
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
from fulltilt.training.step.losses import Loss, function_of
from fulltilt.training.strategies import strategy_named

logger = logging.getLogger(__name__)


class Trained(NamedTuple):
    run: RunFolder
    model: TrainedModel
    loss: Loss  # without smoothing


def train_model(encoding: Encoding, division: Division, start: Start, deadline: float | None) -> Trained | None:
    """None for a worker that keeps no folder. `deadline` is on the clock of time.perf_counter."""
    options, train, runs = start.options, division.train, list[RunFolder]()
    architecture = start.architecture(encoding, train)
    if options.out and not options.resume and not (options.workers != 1 and launched()):
        require_unused(options.out)  # before a head is fitted
    is_cpu_only = options.device == "auto" and strategy_named(options.strategy).needs_shared_memory
    device, task = choose_device("cpu" if is_cpu_only else options.device), start.task(encoding, train)
    loss = task.objective.loss(train if options.balance else None)
    name = options.model or (architecture.name if isinstance(architecture, Named) else architecture.function)
    with thread_count(options.threads), seeded(options.seed, torch.device("cpu")):
        model = build_model(architecture, task)
        if not isinstance(architecture, Named):
            _check_scores(model, name, task, train)
        logger.info(f"Data:   {encoding.describe()}; {task.objective.describe()}; {division.describe()}")
        logger.info(task.objective.describe_labels(train))
        logger.info(f"Model:  {name}, {sum(parameter.numel() for parameter in model.parameters()):,} weights")
        started = time.perf_counter()
        recipe = _settled(start.prepare(model, task, train, device), task, division, start, device)
        head_seconds = (time.perf_counter() - started) * (not recipe.trains_norms)

    def annotate(run: RunFolder) -> None:
        split = {"method": division.method, "separates_copies": division.separates_copies}
        run.write(SEEN_FILE, seen_as_bytes(division.seen))
        given = {"data": options.name, "from": options.from_ and options.from_.name, "balance": options.balance}
        run.update(
            task=task.stored(),
            split=split,
            recipe=msgspec.to_builtins(recipe),
            pretrained=start.is_pretrained,
            given=given,
        )
        store_architecture(architecture, run)
        runs.append(run)

    try:
        on_training_data = _planned_fit(model, task, train, loss, recipe, start)
        recipe = replace(recipe, steps=_steps(recipe, on_training_data, model, task, division, start, deadline))
        logger.info(
            f"Recipe: {recipe.describe(len(train))}{'; rare labels count as much as common ones' * options.balance}"
        )
        val = division.held_out.get("val")
        on_training_data(
            model,
            val=SampleSource(task, val) if val else None,
            steps=recipe.steps,
            metrics=task.objective.metrics() if val else {},
            checkpoint_every=options.checkpoint_every,
            out=replace(destination_of(options), annotate=annotate),
        )
    except Exception as error:
        if isinstance(architecture, Named) or isinstance(error, FulltiltError | OSError):
            raise
        raise FulltiltError(
            f"{architecture.place_of(error)}: the model failed in training ({describe(error)}). "
            "To get a traceback, train it with fulltilt.fit()."
        ) from error
    if not runs:
        return None
    runs[0].settings["timing"]["seconds"]["head"] = head_seconds
    return Trained(runs[0], TrainedModel(model, task, runs[0].settings["training"]["batch_size"]), loss)


def _settled(recipe: Recipe, task: Task, division: Division, start: Start, device: torch.device) -> Recipe:
    """With the user's flags, and all but its length."""
    options = start.options
    if not start.stopped:
        # Smoothing dims the probabilities, and only held-out samples can show how to restore them.
        may_smooth = bool("val" in division.held_out or options.folds) and not options.balance
        smoothing = task.objective.smoothing_for(division.train, recipe.label_smoothing) * may_smooth
        recipe = replace(recipe, label_smoothing=smoothing, precision="fast" if device.type == "cpu" else "float32")
        if recipe.precision == "fast" and not options.precision and recipe.steps != 1:
            logger.info("Arithmetic: 16-bit integers where those are quicker. --precision float32 turns that off.")
    given = {"rate": options.lr, "batch_size": options.batch_size, "precision": options.precision}
    chosen: dict[str, Any] = {name: value for name, value in given.items() if value}
    return replace(recipe.plain() if options.plain_adam else recipe, **chosen)


def _planned_fit(
    model: nn.Module, task: Task, train: Samples, loss: Loss, recipe: Recipe, start: Start
) -> Callable[..., object]:
    """`fit` on the training data, for any copy of the model and any length."""
    options = start.options
    if recipe.label_smoothing:
        loss = partial(loss, label_smoothing=recipe.label_smoothing)  # type: ignore[call-arg]
    if isinstance(model, Members):
        loss = partial(_mean_over_members, function_of(loss), **getattr(loss, "keywords", {}))
    return partial(
        fit,
        train=SampleSource(task, train, recipe.augmentation, options.seed),
        loss=loss,
        optimizer=recipe.optimizers,
        scheduler=recipe.scheduler(),
        batch_size=recipe.batch_size,
        seed=options.seed,
        device=options.device,
        precision=str(recipe.precision),
        workers=options.workers,
        threads=options.threads,
        strategy=options.strategy,
    )


def _steps(
    recipe: Recipe,
    on_training_data: Callable[..., object],
    model: nn.Module,
    task: Task,
    division: Division,
    start: Start,
    deadline: float | None,
) -> int:
    options, order = start.options, Shuffled(len(division.train), recipe.batch_size, start.options.seed)
    asked = options.steps or (options.epochs or 0) * order.steps_per_epoch
    if recipe.steps and (not asked or (start.stopped and deadline is not None)):
        return recipe.steps
    if deadline is None:
        return asked or recipe.epochs * order.steps_per_epoch
    if options.workers != 1 and launched():
        raise InputError("Under torchrun or srun, each host would time --minutes anew. Give --steps or --epochs.")
    in_time = steps_before(deadline, on_training_data, model, task, division, order)
    return min(in_time, asked or recipe.most_epochs * order.steps_per_epoch)


def _check_scores(model: nn.Module, name: str, task: Task, train: Samples) -> None:
    inputs, subject = task.prepare(train.take(slice(2))), f"The model {name}"
    output = trial_output(model, inputs.to(next(model.parameters(), inputs)), subject)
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
