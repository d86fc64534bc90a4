"""`fulltilt.train`, and the same job for the command line."""

import logging
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fulltilt.data.splits import Splitting, divide
from fulltilt.errors import FulltiltError
from fulltilt.kinds.reading import read_to_train
from fulltilt.launchers import is_requeued
from fulltilt.tasks.options import Options

if TYPE_CHECKING:
    from fulltilt.tasks.predictor import Predictor
    from fulltilt.tasks.starts import Start

Importing = Callable[[], AbstractContextManager[object]]


def train(data: Any = None, **flags: Any) -> "Predictor":
    """Train a model as `fulltilt train` does, store it as a run, and return what `fulltilt.load` would.

    Args:
        data: A path, a data frame of pandas, Polars or pyarrow, or a pair of inputs and labels. The inputs of a pair
            are an array, a data frame or a list of files.
        flags: The command's flags, with `_` for `-`, as in `label="species"` or `batch_size=32`. `--from` is `from_`,
            and a flag that may be repeated takes a list.

    Raises:
        fulltilt.errors.InputError: If the data or a keyword cannot be used. The message says why, and what to do.
    """
    from fulltilt.tasks.loading import load

    options, logger, notices = Options.of(data, **flags), logging.getLogger("fulltilt"), logging.StreamHandler()
    level = logger.level
    if not logger.hasHandlers():  # what was read, and how, is for the user to check
        logger.setLevel(level or logging.INFO)
        logger.addHandler(notices)
    try:
        done = train_run(data, options)
    finally:
        logger.removeHandler(notices)
        logger.setLevel(level)
    if done is None:
        raise FulltiltError("Under torchrun or srun, only some workers keep the run. Use `fulltilt train` or fit().")
    print(done[1], file=sys.stderr)
    return load(done[0], trust_code=True)


def train_run(data: Any, options: Options, importing: Importing = nullcontext) -> tuple[Path, str] | None:
    """The run's folder and its summary. None for a launcher's worker that keeps no folder."""
    started = time.perf_counter()
    if is_requeued():
        with importing():
            from fulltilt.tasks.stored_run import going_on
        options = going_on(options)
    if options.resume and not options.folds:
        with importing():
            from fulltilt.tasks.stored_run import folds_to_resume
        options = replace(options, folds=folds_to_resume(options))
    # If it can be, the data is read before torch is imported, so that bad data is refused at once.
    start = _start(options, importing) if options.shapes_the_data else None
    reading_started, stopped = time.perf_counter(), start and start.stopped
    if stopped:
        options = replace(options, task=options.task or stopped.task.objective.name)
        options = options if stopped.separates_copies else replace(options, split=stopped.method)
    earlier, squares = (start.earlier, start.squares) if start else (None, None)
    given = read_to_train(data, options, earlier, squares, options.model)
    holds_out = not options.folds and (options.batch_size or 0) < len(given.splits["train"])
    splitting = Splitting(
        method=options.split,
        seed=options.seed,
        holds_out=stopped.holds_out if stopped else holds_out,
        seen=start.seen if start else None,
        separates_copies=not stopped or stopped.separates_copies,
    )
    division = divide(given.splits, splitting)
    reading_seconds = time.perf_counter() - reading_started
    with importing():
        from fulltilt.engine.internals import without_loading_the_compiler
        from fulltilt.tasks.folds import cross_validate
        from fulltilt.tasks.job import train_model
        from fulltilt.tasks.rehearsal import needs_rehearsal, rehearse
        from fulltilt.tasks.results import store_results
        from fulltilt.tasks.summary import summary
        from fulltilt.training.runtime import thread_count
    start, may_rehearse = start or _start(options, importing), needs_rehearsal(division, options)
    deadline = options.minutes and started + 60 * options.minutes / (1 + may_rehearse)
    with without_loading_the_compiler():
        spent, folds, rehearsed = {"data": reading_seconds}, None, None
        if options.folds:
            folds_started, folds = time.perf_counter(), cross_validate(given.encoding, division, start, deadline)
            start.options = replace(options, out=folds.run, resume=True)
            spent["folds"] = time.perf_counter() - folds_started
        if not (trained := train_model(given.encoding, division, start, deadline)):
            return None
        rehearsal_started = time.perf_counter()
        if may_rehearse and (rehearsed := rehearse(trained, given.encoding, division, start)):
            spent["calibration"] = time.perf_counter() - rehearsal_started
    with thread_count(options.threads):
        results = store_results(trained, division, folds, rehearsed)
    trained.run.update(timing=trained.run.settings["timing"] | {"elapsed": time.perf_counter() - started})
    return trained.run.path, summary(trained.run, list(results.values()), division.train, spent)


def _start(options: Options, importing: Importing) -> "Start":
    with importing():
        from fulltilt.tasks.starts import Start
    return Start.of(options)
