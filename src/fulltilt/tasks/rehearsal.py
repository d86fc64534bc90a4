"""Calibration for a small data set that holds no samples out: a second model, trained on most of them, stands in."""

import logging
import tempfile
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from fulltilt.data.samples import Samples
from fulltilt.data.splits import FEWEST_TO_HOLD_OUT, FEWEST_TO_SPARE, Division, Splitting, divide
from fulltilt.kinds.encoding import Encoding
from fulltilt.progress import only_errors
from fulltilt.tasks.folds import score_fold
from fulltilt.tasks.job import Trained
from fulltilt.tasks.options import Options
from fulltilt.tasks.starts import Start

logger = logging.getLogger(__name__)


class Rehearsed(NamedTuple):
    scores: Tensor  # as the stored model would give them, had it not seen these samples
    samples: Samples


def needs_rehearsal(division: Division, options: Options) -> bool:
    is_regression = division.train.manifest.origin.label_format.task == "regression"
    is_small = FEWEST_TO_HOLD_OUT <= len(division.train) < FEWEST_TO_SPARE
    return is_small and not (is_regression or options.folds or "val" in division.held_out)


def rehearse(trained: Trained, encoding: Encoding, division: Division, start: Start) -> Rehearsed | None:
    """None for a head that was solved for, which leaving samples out has calibrated already."""
    options, settings = start.options, trained.run.settings
    if not settings["recipe"]["trains_body"]:
        return None
    with only_errors():
        part = divide({"train": division.train}, Splitting(method=division.method, seed=options.seed, seen=start.seen))
    if not (held := part.held_out.get("val")):
        return None
    logger.info(f"Calibrating: a second model is trained without {len(held)} of the samples, and scored on those.")
    with tempfile.TemporaryDirectory() as scratch:
        own, alone = copy(start), replace(options, out=Path(scratch, "run"), resume=False, workers=1, strategy="sync")
        own.options, own.whole = replace(alone, epochs=None, steps=settings["steps_done"]), division.train
        return Rehearsed(score_fold(encoding, part, own, None, trained.model.task.objective), held)
