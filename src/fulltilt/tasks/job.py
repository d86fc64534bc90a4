"""From data to a stored classifier: what `fulltilt train` does."""

import logging
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fulltilt.data.cells import listed
from fulltilt.data.holdout import hold_out
from fulltilt.data.samples import Samples, Splits
from fulltilt.errors import FulltiltError, InputError, describe
from fulltilt.tasks.architecture import build_model, parse_architecture, store_architecture
from fulltilt.tasks.augmentation import choose_augmentation
from fulltilt.tasks.batches import SampleSource
from fulltilt.tasks.classifier import Classifier
from fulltilt.tasks.recipe import FINE_TUNING, RECIPES, Recipe, batch_size_for, validation_size, warm_up_then_cosine
from fulltilt.tasks.resnet import load_pretrained
from fulltilt.tasks.scores import Score
from fulltilt.tasks.task import Task
from fulltilt.training.batches.data import Data
from fulltilt.training.batches.order import Sequential, Shuffled
from fulltilt.training.batches.plan import Plan
from fulltilt.training.history import History, Stopwatch
from fulltilt.training.job import Job
from fulltilt.training.launch import launch
from fulltilt.training.runs.claims import Destination
from fulltilt.training.runs.folder import RunFolder
from fulltilt.training.runtime import seeded
from fulltilt.training.schedule import NamedSchedule
from fulltilt.training.step.trial import trial_output
from fulltilt.training.workers.placement import Placement

logger = logging.getLogger(__name__)

_MOST_CLASSES_SHOWN = 50


@dataclass(frozen=True)
class Options:
    """What the user asked for. None leaves the choice to the recipe."""

    model: str | None = None
    epochs: int | None = None
    steps: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    seed: int = 0
    out: Path | None = None
    pretrained: bool = False
    weights: Path | None = None
    strategy: str = "sync"
    precision: str | None = None
    resume: bool = False
    checkpoint_every: int | None = None

    @property
    def plain_adam(self) -> bool:
        """Naming both the model and the rate asks for exactly that, with nothing of the recipe's added."""
        return self.model is not None and self.learning_rate is not None


@dataclass(frozen=True)
class Outcome:
    run: Path
    history: History
    stopwatch: Stopwatch
    val: Score | None
    test: Score | None
    samples_before: int  # those that a resumed run had already trained on
    workers: int


def train_classifier(splits: Splits, name: str, options: Options, placement: Placement) -> Outcome | None:
    """Train on `splits` and store the run, by default as runs/NAME-N. The test split is only scored, at the end.

    A worker of torchrun's that keeps no run folder returns None.
    """
    if options.pretrained and splits.encoding.kind != "image":
        raise InputError(
            f"--pretrained is for images, but {splits.train.source} is {splits.encoding.kind} data. Drop it."
        )
    recipe = FINE_TUNING if options.pretrained else RECIPES[splits.encoding.kind]
    model_name = options.model or recipe.network
    architecture = parse_architecture(model_name)
    train, val = _train_and_val(splits, options)
    task = Task.learn(splits.encoding, train)
    if splits.test is not None:
        task.check_inputs(splits.test)
    with seeded(options.seed, torch.device("cpu")):
        model = build_model(architecture, task)
        _check_scores(model, model_name, task, train)
    if options.pretrained:
        load_pretrained(model, options.weights)
    _announce(model_name, model, task, train, {"validation": val, "test": splits.test}, splits.text_encoding)

    def annotate(run: RunFolder) -> None:
        run.update(task=task.to_json())
        store_architecture(architecture, run)

    destination = Destination(options.out or Path("runs", name), options.resume, options.out is None, annotate)
    precision = options.precision or destination.stored_setting("precision")
    if precision is None and placement.device.type == "cpu":
        precision = "fast"
        logger.info("Precision: fast, the default on a CPU. For exact float32 products, give --precision float32.")
    job = _make_job(model, task, train, val, recipe, replace(options, precision=precision))
    try:
        result = launch(job, placement, destination)
    except Exception as error:
        if isinstance(architecture, str) or isinstance(error, FulltiltError | OSError):
            raise
        raise FulltiltError(
            f"{architecture.place_of(error)}: the model failed in training ({describe(error)}). "
            "To get a traceback, train it with fulltilt.fit()."
        ) from error
    if (run := result.run) is None:
        return None

    replica, accuracy = result.replica, result.history.epochs[-1].val_accuracy
    val_score = Score(accuracy, len(val)) if val and accuracy is not None else None
    with result.stopwatch.measure("evaluation"):
        classifier = Classifier(model, task, replica.step.forward, replica.trial.batch.size)
        test_score = classifier.score(splits.test).overall() if splits.test else None
    run.update(scores={split: asdict(score) for split, score in [("val", val_score), ("test", test_score)] if score})
    scores = val_score, test_score
    return Outcome(run.path, result.history, result.stopwatch, *scores, result.samples_before, result.workers)


def _train_and_val(splits: Splits, options: Options) -> tuple[Samples, Samples | None]:
    if splits.val is not None:
        return splits.train, splits.val
    if options.batch_size is not None and options.batch_size >= len(splits.train):
        logger.info("The batch covers the data, so every step trains on all of it and none is held out.")
        return splits.train, None
    is_grouped = splits.train.groups is not None
    # The data's own test split may share groups with the training split.
    count = validation_size(len(splits.train), has_test=splits.test is not None and not is_grouped)
    train, val = hold_out(splits.train, count or (len(splits.train) // 5 if is_grouped else 0), options.seed)
    if is_grouped and not len(val):
        logger.warning("No group can be held out, since some class would then have no training samples.")
    elif val.groups is not None and val.groups.dtype.kind == "U":
        logger.info(f"Held out for validation: the groups {listed(np.unique(val.groups).tolist(), 8)}.")
    return train, val if len(val) else None


def _check_scores(model: nn.Module, name: str, task: Task, train: Samples) -> None:
    inputs = task.prepare(train.take(slice(2)))
    output = trial_output(model, inputs.to(next(model.parameters(), inputs)), f"The model {name}")
    needed = (len(inputs), len(task.labels))
    if not isinstance(output, Tensor) or output.shape != needed:
        found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"type {type(output).__name__}"
        raise InputError(
            f"The model {name} gives an output of {found} for {len(inputs)} samples, but the data has "
            f"{len(task.labels)} classes, so it must have shape {needed}. Change its last layer."
        )


def _make_job(
    model: nn.Module, task: Task, train: Samples, val: Samples | None, recipe: Recipe, options: Options
) -> Job:
    epochs = options.epochs or (None if options.steps else recipe.epochs(task, len(train)))
    batch_size = options.batch_size or batch_size_for(len(train))
    order = Shuffled(len(train), batch_size, options.seed)
    plan = Plan.create(order, epochs=epochs, steps=options.steps, seed=options.seed)
    rate, plain = options.learning_rate or recipe.peak_rate, options.plain_adam
    augmentation = None if plain else choose_augmentation(task, train)
    job = Job(
        model=model,
        train=Data(SampleSource(task, train, augmentation, options.seed), order),
        val=Data(SampleSource(task, val), Sequential(len(val), order.batch_size)) if val else None,
        plan=plan,
        loss=F.cross_entropy,
        optimizer=partial(torch.optim.Adam, lr=rate) if plain else partial(recipe.optimizer, rate=rate),
        scheduler=None if plain else NamedSchedule(warm_up_then_cosine),
        strategy=options.strategy,
        precision=options.precision or "float32",
        checkpoint_every=options.checkpoint_every,
    )
    pace = f"Adam at {rate:g}" if plain else f"AdamW rising to {rate:g}, then falling"
    changes = f"; augmentation: {augmentation.describe()}" if augmentation else ""
    logger.info(f"Recipe: {plan.steps:,} steps of {order.batch_size:,}, {pace}, precision {job.precision}{changes}")
    return job


def _announce(
    model_name: str,
    model: nn.Module,
    task: Task,
    train: Samples,
    held_out: dict[str, Samples | None],
    text_encoding: str | None,
) -> None:
    parts = {"training": train, **held_out}
    counts = ", ".join(f"{len(samples):,} {part}" for part, samples in parts.items() if samples)
    logger.info(f"Data:   {task.encoding.describe()}; {len(task.labels)} classes; {counts}")
    counted = np.bincount(task.classes_of(train), minlength=len(task.labels)).tolist()
    classes = (f"{label} ({count:,})" for label, count in zip(task.labels, counted, strict=True))
    read_as = f"; read as {text_encoding} text" if text_encoding else ""
    logger.info(f"Classes: {listed(classes, _MOST_CLASSES_SHOWN)}{read_as}")
    logger.info(f"Model:  {model_name}, {sum(parameter.numel() for parameter in model.parameters()):,} weights")
