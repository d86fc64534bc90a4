"""metrics.csv, and the same figures for TensorBoard."""

import csv
import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from tensorboard.compat.proto.graph_pb2 import GraphDef
from torch import nn

from fulltilt.engine.nested import cloned
from fulltilt.errors import describe
from fulltilt.training.callbacks import Callback, Training
from fulltilt.training.reports.events import EventFile
from fulltilt.training.reports.model_graph import model_graph
from fulltilt.training.runs.folder import RunFolder
from fulltilt.training.runs.history import History
from fulltilt.training.step.rehearsal import Rehearsal

logger = logging.getLogger(__name__)

_MAX_STEPS_PER_ROW = 50
_GUESSED_STEPS = 1000  # of a stream that has no length
_USUAL_COLUMNS = ("learning_rate", "train_loss", "val_loss", "val_accuracy")


class MetricsLog(Callback):
    """A row every few steps and after each epoch. Both files start afresh, so a resumed run has no step twice."""

    def __init__(self, run: RunFolder, steps: int | None, metric_names: list[str], rates: list[float]) -> None:
        """`rates` grows by each step's learning rate."""
        self._run, self._rates = run, rates
        self._steps_per_row = max(1, min(_MAX_STEPS_PER_ROW, (steps or _GUESSED_STEPS) // 100))
        self._seen_step = self._logged_step = self._epochs_done = 0
        self._history = History()
        self._files = ExitStack()
        self._is_broken, self._why_no_graph = False, ""
        with self._giving_up_on_failure():
            table = (run.path / "metrics.csv").open("w", newline="", encoding="utf-8", buffering=1)
            columns = list(dict.fromkeys(["step", "epoch", *_USUAL_COLUMNS, *metric_names]))
            self._rows = csv.DictWriter(self._files.enter_context(table), columns, "", "ignore", lineterminator="\n")
            self._rows.writeheader()
            self._events = self._files.enter_context(closing(EventFile(run.path / "tensorboard")))

    def add_graph(self, model: nn.Module, rehearsal: Rehearsal) -> None:
        try:
            graph = _graph_on_few_samples(model, rehearsal)
        except Exception as error:  # a picture is no reason to refuse a model that trains
            self._why_no_graph = describe(error)
            return
        if not self._is_broken:
            with self._giving_up_on_failure():
                self._events.add_graph(graph)

    def close(self) -> None:
        self._write_up_to(len(self._history.losses))
        with suppress(OSError):  # each row was flushed, so a failure has been reported
            self._files.close()

    def on_train_start(self, training: Training) -> None:
        self._history = training.history
        self._write_up_to(training.step - 1)

    def on_step_end(self, training: Training) -> None:
        if self._why_no_graph:  # only now, since the first step may have had a better error
            logger.warning("TensorBoard will not show this model's graph (%s).", self._why_no_graph)
            self._why_no_graph = ""
        self._write_up_to(training.step - 1)  # the run may yet end here, and then this step's row gets its validation

    def on_epoch_end(self, training: Training) -> None:
        self._write_up_to(training.step)

    def _write_up_to(self, last: int) -> None:
        epochs = self._history.epochs
        for step in range(self._seen_step + 1, last + 1):
            ends_epoch = self._epochs_done < len(epochs) and epochs[self._epochs_done].step == step
            if (ends_epoch or step % self._steps_per_row == 0) and not self._is_broken:
                with self._giving_up_on_failure():
                    self._write_row(step, epochs[self._epochs_done].metrics if ends_epoch else {})
            self._seen_step, self._epochs_done = step, self._epochs_done + ends_epoch

    def _write_row(self, step: int, metrics: dict[str, float]) -> None:
        losses, self._logged_step = self._history.losses[self._logged_step : step], step
        figures = metrics | {"train_loss": sum(losses) / len(losses)}
        if not math.isnan(rate := self._rates[step - 1]):
            figures["learning_rate"] = rate
        cells = {column: f"{value:.6g}" for column, value in figures.items()}
        self._rows.writerow({"step": step, "epoch": self._epochs_done + 1, **cells})
        self._events.add_scalars(step, {_tag_of(column): value for column, value in figures.items()})

    @contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._is_broken = True
            logger.warning(
                f"The metrics in {self._run.path} cannot be written: {error.strerror}. Training goes on without them. "
                "Make room there, and resume the run afterwards to have them written again."
            )


def _tag_of(column: str) -> str:
    return "train/learning_rate" if column == "learning_rate" else column.replace("_", "/", 1)


def _graph_on_few_samples(model: nn.Module, rehearsal: Rehearsal) -> GraphDef:
    """The recording holds every result, which for a whole batch can take seconds and gigabytes."""
    with suppress(Exception):  # some models take only their own batch size
        (pair,) = rehearsal.examples(range(min(2, rehearsal.example.size)))
        return model_graph(model, cloned(pair.inputs), rehearsal.call)
    return model_graph(model, cloned(rehearsal.example.inputs), rehearsal.call)
