"""From data to a stored classifier: what `fulltilt train` does."""

import logging
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fulltilt.data.holdout import hold_out
from fulltilt.data.samples import Samples, Splits
from fulltilt.errors import FulltiltError, InputError, describe
from fulltilt.tasks.architecture import build_model, parse_architecture, store_architecture
from fulltilt.tasks.classifier import Classifier, Score
from fulltilt.tasks.recipe import DEFAULT_MODEL, choose_recipe, validation_size
from fulltilt.tasks.task import UNKNOWN_CLASS, Task, format_shape
from fulltilt.training.checks import trial_output
from fulltilt.training.history import History, Stopwatch
from fulltilt.training.plan import Plan
from fulltilt.training.recording import run_and_record
from fulltilt.training.run_folder import RunFolder
from fulltilt.training.runtime import seeded
from fulltilt.training.sources import ArraySource
from fulltilt.training.trainer import Trainer

logger = logging.getLogger(__name__)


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


@dataclass(frozen=True)
class Outcome:
    run: Path
    history: History
    stopwatch: Stopwatch
    val: Score | None
    test: Score | None


def train_classifier(splits: Splits, name: str, options: Options, device: torch.device) -> Outcome:
    """Train on `splits` and store the run, by default as runs/NAME-N. The test split is only scored, at the end."""
    model_name = options.model or DEFAULT_MODEL
    architecture = parse_architecture(model_name)
    train, val = _train_and_val(splits, options)
    task = Task.learn(splits.kind, train)
    if splits.test is not None:
        task.check_inputs(splits.test.inputs, splits.test.source)
    with seeded(options.seed, torch.device("cpu")):
        model = build_model(architecture, task)
        _check_scores(model, model_name, task, train)
    trainer = _make_trainer(model, task, train, val, options, device)
    _announce(model_name, task, trainer, {"training": train, "validation": val, "test": splits.test})

    run = RunFolder.create(options.out) if options.out else RunFolder.create_numbered(Path("runs"), name)
    run.update(task=task.to_json())
    store_architecture(architecture, run)
    try:
        history = run_and_record(trainer, run)
    except Exception as error:
        if isinstance(architecture, str) or isinstance(error, FulltiltError | OSError):
            raise
        raise FulltiltError(
            f"{architecture.place_of(error)}: the model failed after {len(trainer.history.losses):,} steps "
            f"({describe(error)}). To get a traceback, train it with fulltilt.fit()."
        ) from error

    accuracy = history.epochs[-1].val_accuracy
    val_score = Score(accuracy, len(val)) if val and accuracy is not None else None
    with trainer.stopwatch.measure("evaluation"):
        # The trainer's own forward and batch size, so that the graph captured for validation serves again.
        classifier = Classifier(model, task, trainer.step.forward, trainer.plan.batch_size)
        test_score = classifier.score(splits.test) if splits.test else None
    run.update(scores={split: asdict(score) for split, score in [("val", val_score), ("test", test_score)] if score})
    return Outcome(run.path, history, trainer.stopwatch, val_score, test_score)


def _train_and_val(splits: Splits, options: Options) -> tuple[Samples, Samples | None]:
    if splits.val is not None:
        return splits.train, splits.val
    if options.batch_size is not None and options.batch_size >= len(splits.train):
        logger.info("The batch covers the data, so every step trains on all of it and none is held out.")
        return splits.train, None
    train, val = hold_out(splits.train, validation_size(len(splits.train)), options.seed)
    return train, val if len(val) else None


def _check_scores(model: nn.Module, name: str, task: Task, train: Samples) -> None:
    inputs = task.prepare(torch.from_numpy(train.inputs[:2]))
    output = trial_output(model, inputs.to(next(model.parameters(), inputs)), f"The model {name}")
    needed = (len(inputs), len(task.labels))
    if not isinstance(output, Tensor) or output.shape != needed:
        found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"type {type(output).__name__}"
        raise InputError(
            f"The model {name} gives an output of {found} for {len(inputs)} samples, but the data has "
            f"{len(task.labels)} classes, so it must have shape {needed}. Change its last layer."
        )


def _make_trainer(
    model: nn.Module, task: Task, train: Samples, val: Samples | None, options: Options, device: torch.device
) -> Trainer:
    recipe = choose_recipe(
        len(train),
        epochs=options.epochs,
        steps=options.steps,
        batch_size=options.batch_size,
        learning_rate=options.learning_rate,
    )
    plan = Plan.create(
        len(train), epochs=recipe.epochs, steps=recipe.steps, batch_size=recipe.batch_size, seed=options.seed
    )
    return Trainer(
        model,
        _source(task, train),
        _source(task, val) if val else None,
        plan=plan,
        loss=F.cross_entropy,
        optimizer=partial(torch.optim.Adam, lr=recipe.learning_rate),
        schedule=recipe.schedule,
        device=device,
    )


def _source(task: Task, samples: Samples) -> ArraySource:
    task.check_inputs(samples.inputs, samples.source)
    classes = task.classes_of(samples)
    if unknown := np.unique(samples.labels[classes == UNKNOWN_CLASS]).tolist():
        raise InputError(
            f"The samples in {samples.source} include the label {unknown[0]}, which no training sample has. "
            "Add that class to the training data, or remove it here."
        )
    return ArraySource(samples.inputs, classes, task.prepare)


def _announce(model_name: str, task: Task, trainer: Trainer, parts: dict[str, Samples | None]) -> None:
    counts = ", ".join(f"{len(samples):,} {part}" for part, samples in parts.items() if samples)
    logger.info(f"Data:   {format_shape(task.input_shape)} images in {len(task.labels)} classes; {counts}")
    weights = sum(parameter.numel() for parameter in trainer.model.parameters())
    logger.info(f"Model:  {model_name}, {weights:,} weights")
    plan, rate = trainer.plan, trainer.optimizer.defaults["lr"]
    pace = f"rising to {rate:g}, then falling" if trainer.schedule else f"at {rate:g}"
    logger.info(f"Recipe: {plan.steps:,} steps of {plan.batch_size:,}, Adam {pace}")
    logger.info(f"Device: {trainer.device}, CPU threads: {torch.get_num_threads()}")
