"""Running a trainer with its progress shown and, given a folder, its results stored."""

import csv
import logging
from contextlib import closing
from dataclasses import asdict
from typing import TextIO

import torch

from fulltilt.errors import DivergedError, describe
from fulltilt.training.curves import draw_curves
from fulltilt.training.events import EventFile
from fulltilt.training.history import Epoch, History
from fulltilt.training.model_graph import model_graph
from fulltilt.training.progress import ProgressReport
from fulltilt.training.run_folder import RunFolder
from fulltilt.training.runtime import seeded
from fulltilt.training.trainer import Trainer

logger = logging.getLogger(__name__)

_MAX_STEPS_PER_ROW = 50
_TAG_OF_COLUMN = {
    "learning_rate": "train/learning_rate",
    "train_loss": "train/loss",
    "val_loss": "val/loss",
    "val_accuracy": "val/accuracy",
}


def run_and_record(trainer: Trainer, run: RunFolder | None) -> History:
    """However training ends, the folder gets the weights, the curves and the outcome."""
    progress = ProgressReport(trainer.plan)
    if run is None:
        with progress:
            return trainer.run([progress])

    run.update(status="running", training=_settings_of(trainer))
    with (
        (run.path / "metrics.csv").open("w", newline="", encoding="utf-8", buffering=1) as table,
        closing(EventFile(run.path / "tensorboard")) as events,
    ):
        status = "failed"
        try:
            _record_graph(trainer, events)
            with progress:
                trainer.run([progress, _MetricsLog(trainer, table, events)])
            status = "finished"
        except DivergedError as error:
            status = "diverged"
            raise DivergedError(f"{run.path}: {error}", error.step) from None
        except KeyboardInterrupt:
            status = "interrupted"
            logger.warning(
                "Interrupted after %d steps. Saving the weights in %s.", len(trainer.history.losses), run.path
            )
            raise
        finally:
            run.save_weights(trainer.model)
            run.update(status=status, steps_done=len(trainer.history.losses))
            if trainer.history.losses:
                run.write("curves.png", draw_curves(trainer.history))
    return trainer.history


def _record_graph(trainer: Trainer, events: EventFile) -> None:
    try:
        with seeded(trainer.plan.seed, trainer.device):
            graph = model_graph(trainer.model, trainer.example_inputs)
    except Exception as error:  # a picture is no reason to refuse a model that trains
        logger.warning("TensorBoard will not show this model's graph (%s).", describe(error))
    else:
        events.add_graph(graph)


def _settings_of(trainer: Trainer) -> dict[str, object]:
    options = trainer.optimizer.defaults
    return {
        **asdict(trainer.plan),
        "optimizer": type(trainer.optimizer).__name__,
        "learning_rate": float(options["lr"]) if options.get("lr") is not None else None,
        "schedule": getattr(trainer.schedule, "__name__", "constant"),
        "device": str(trainer.device),
        "threads": torch.get_num_threads(),
        "torch_version": str(torch.__version__),
    }


class _MetricsLog:
    """A row of metrics.csv, and the same figures for TensorBoard, every few steps and after each epoch."""

    def __init__(self, trainer: Trainer, table: TextIO, events: EventFile) -> None:
        self._trainer = trainer
        self._events = events
        self._rows = csv.DictWriter(table, ["step", "epoch", *_TAG_OF_COLUMN], lineterminator="\n")
        self._rows.writeheader()
        self._steps_per_row = max(1, min(_MAX_STEPS_PER_ROW, trainer.plan.steps // 100))
        self._logged_step = 0

    def after_step(self, history: History, epoch: Epoch | None) -> None:
        step = len(history.losses)
        if epoch is None and step % self._steps_per_row:
            return
        recent = history.losses[self._logged_step :]
        self._logged_step = step
        columns = {
            "learning_rate": self._trainer.optimizer.param_groups[0].get("lr"),
            "train_loss": sum(recent) / len(recent),
            "val_loss": epoch.val_loss if epoch else None,
            "val_accuracy": epoch.val_accuracy if epoch else None,
        }
        figures = {column: float(value) for column, value in columns.items() if value is not None}
        cells = {column: f"{value:.6g}" for column, value in figures.items()}
        self._rows.writerow({"step": step, "epoch": self._trainer.plan.epoch_of(step), **cells})
        self._events.add_scalars(step, {_TAG_OF_COLUMN[column]: value for column, value in figures.items()})
