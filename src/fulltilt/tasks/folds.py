"""`--folds`. Each fold is an ordinary training, in a folder inside the run, of which only its scores are kept."""

import logging
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from xxhash import xxh3_64_hexdigest

from fulltilt.data.cells import as_csv
from fulltilt.data.samples import Samples
from fulltilt.data.splits import Division, divide_into_folds
from fulltilt.data.terms import Array
from fulltilt.errors import InputError
from fulltilt.kinds.encoding import Encoding
from fulltilt.launchers import launched
from fulltilt.progress import only_errors
from fulltilt.targets.base import Objective
from fulltilt.tasks.job import train_model
from fulltilt.tasks.options import Options
from fulltilt.tasks.result import Result
from fulltilt.tasks.starts import Start
from fulltilt.tasks.stored_run import destination_of
from fulltilt.training.runs.folder import RunFolder, write_whole
from fulltilt.training.runs.settings import damaged
from fulltilt.training.runtime import thread_count
from fulltilt.training.workers.signals import StoppedError

logger = logging.getLogger(__name__)

HELD_OUT_FILE = "held-out.csv"
_SHAPING_FLAGS = "model", "pretrained", "balance", "minutes", "epochs", "steps", "batch_size", "lr", "seed", "strategy"


@dataclass(frozen=True)
class HeldOutScores:
    """Each sample's, from the one model that was not trained on it."""

    run: Path
    samples: Samples
    folds: Array  # of each sample, from 0
    scores: Tensor  # as the stored model would give them
    caveat: list[str]

    def result(self, objective: Objective) -> Result:
        condensed = self._condensed(objective)
        parts = (self.folds == fold for fold in np.unique(self.folds))
        each = [objective.score(condensed[part], self.samples.select(part)).main_figure() for part in parts]
        return Result("folds", self.samples, objective.score(condensed, self.samples), self.caveat, each)

    def as_csv(self, objective: Objective) -> bytes:
        predicted, probabilities = objective.answers(self._condensed(objective))
        columns = {
            "input": map(self.samples.manifest.name_of, range(len(self.samples))),
            "fold": map(str, (self.folds + 1).tolist()),
            "true": objective.as_answers(self.samples.labels),
            "predicted": predicted,
        } | ({} if objective.name == "regression" else {"probability": map("{:.6f}".format, probabilities)})
        return as_csv([list(columns), *zip(*columns.values(), strict=True)]).encode(errors="backslashreplace")

    def _condensed(self, objective: Objective) -> Array:
        return objective.condense(objective.decode(self.scores).numpy())


def cross_validate(encoding: Encoding, division: Division, start: Start, deadline: float | None) -> HeldOutScores:
    """Leaves the run's folder ready to be resumed with the training on all the samples."""
    options, train = start.options, division.train
    assert options.folds is not None
    if options.workers != 1 and launched():
        raise InputError("--folds is for one host. Start it without torchrun or srun, and give --workers if you wish.")
    folds = divide_into_folds(division, options.folds, options.seed, start.seen)
    objective = start.task(encoding, train).objective
    fold_of, scores = np.full(len(train), -1), np.zeros((len(train), len(objective.labels)))
    with _claimed(options, division) as run:
        for number, fold in enumerate(folds, start=1):
            held, folder = fold.held_out["val"], run.path / "folds" / str(number)
            if not (file := folder.with_suffix(".safetensors")).exists():
                logger.info(f"Fold {number} of {len(folds)}: {fold.describe()}")
                now, share = time.perf_counter(), 1 / (len(folds) - number + 2)
                own = Start.of(replace(options, out=folder, resume=True), whole=train)
                fold_deadline = deadline and now + share * (deadline - now)
                found = score_fold(encoding, fold, own, fold_deadline, objective)
                write_whole(file, safetensors.torch.save({"scores": found.contiguous()}))
            shutil.rmtree(folder, ignore_errors=True)
            fold_of[is_held := np.isin(train.rows, held.rows)] = number - 1
            try:
                scores[is_held] = safetensors.torch.load(file.read_bytes())["scores"].numpy()
            except (safetensors.SafetensorError, ValueError, KeyError) as error:
                raise damaged(file, error) from None
    logger.info(f"The folds are done. The stored model is now trained on all {len(train):,} samples.")
    is_scored = fold_of >= 0
    return HeldOutScores(
        run.path,
        train.select(is_scored),
        fold_of[is_scored],
        torch.from_numpy(scores[is_scored]),
        folds[-1].caveat("val"),
    )


def score_fold(
    encoding: Encoding, fold: Division, start: Start, deadline: float | None, objective: Objective
) -> Tensor:
    """Trains a model on the fold, and gives its scores for the validation samples as `objective` would have them."""
    with only_errors():  # the stored model's training gives all the notices
        trained = train_model(encoding, replace(fold, held_out={}), start, deadline)
    assert trained is not None
    with thread_count(start.options.threads):
        return objective.adopted(trained.model.scores(fold.held_out["val"]), trained.model.task.objective)


@contextmanager
def _claimed(options: Options, division: Division) -> Iterator[RunFolder]:
    path, manifest = destination_of(options).resolved(), division.train.manifest
    run = RunFolder.reopen(path) if options.resume else RunFolder.create(path)
    # The hashes of clips differ between processors, as spectrograms round differently.
    inputs = division.seen[: len(division.seen) * (manifest.origin.kind != "audio")]
    job = [division.method, manifest.rows, manifest.labels, manifest.numbered_groups, inputs]
    described = {
        "count": options.folds,
        "data": xxh3_64_hexdigest(b"".join(np.asarray("" if each is None else each).tobytes() for each in job)),
        "flags": {name: getattr(options, name) for name in _SHAPING_FLAGS},
    }
    run.lock()
    try:
        if run.settings.keys() & {"folds", "identity"} and run.settings.get("folds") != described:
            raise InputError(
                f"{path} cannot be resumed, as it was started with other data, flags or --folds. "
                "Give the same ones, or start a new run in another folder."
            )
        run.update(folds=described, status=run.settings.get("status", "running"))
        yield run
    except (KeyboardInterrupt, StoppedError):
        logger.warning(f"Interrupted. {path} keeps the folds so far. To go on, train again with --resume.")
        raise
    finally:
        run.unlock()
