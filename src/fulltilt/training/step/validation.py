"""Scores the model on the validation data."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fulltilt.engine.step import SplitStep
from fulltilt.training.batches.batch import Batch
from fulltilt.training.batches.feeding import Feeder
from fulltilt.training.batches.order import Position, walk
from fulltilt.training.batches.plan import divide
from fulltilt.training.runtime import derived_seed, reseed
from fulltilt.training.step.calling import logits_of, own_loss
from fulltilt.training.step.late_reading import Number, read_numbers
from fulltilt.training.step.losses import LossParts, ignored_label
from fulltilt.training.step.memory import is_out_of_memory
from fulltilt.training.step.metrics import Metric, Scored, compute_metrics, kept_on_cpu
from fulltilt.training.step.modes import model_mode
from fulltilt.training.workers.process_group import ProcessGroup


class Validation:
    """The workers take whole batches in turn, so each sample counts once and the figures ignore their number."""

    def __init__(
        self,
        step: SplitStep,
        feeder: Feeder,
        loss_parts: LossParts,
        metrics: Mapping[str, Metric],
        most_at_once: int | None,
    ) -> None:
        self._most_at_once = most_at_once
        self._step, self._feeder, self._loss_parts, self._metrics = step, feeder, loss_parts, metrics
        self._splits = 1  # of each batch, if memory is short

    def run(self, model: nn.Module, group: ProcessGroup, seed: int) -> dict[str, float]:
        """The mean loss, a classifier's accuracy, and the user's metrics."""
        unread, scored = list[Number](), dict[int, Sequence[Scored]]()
        with model_mode(model, training=False), torch.no_grad():
            for position in walk(self._feeder.data.order.start(1)):
                if position.number % group.size == group.rank:
                    counts, scored[position.number] = zip(*self._score_in_parts(position, group, seed), strict=True)
                    unread += chain.from_iterable(counts)
        sums = np.reshape(read_numbers(unread), (-1, 4)).sum(0)
        with group.watchdog.patient():
            loss_sum, weight, correct, labelled = group.all_reduce_scalars(*sums.tolist())
            figures = {"loss": loss_sum / weight if weight else float("nan")}
            figures |= {"accuracy": correct / labelled} if labelled else {}
            figures |= compute_metrics(self._metrics, scored, group) if self._metrics else {}
        return {f"val_{name}": value for name, value in figures.items()}

    def _score_in_parts(self, position: Position, group: ProcessGroup, seed: int) -> list[tuple[list[Number], Scored]]:
        def wanted(position: Position) -> list[range]:
            size = len(position.request)
            parts = math.ceil(size / (self._most_at_once or size)) * self._splits
            return divide(range(size), parts, 1) if position.number % group.size == group.rank else []

        while True:
            batches = self._feeder.load(position, wanted)
            reseed(derived_seed(seed, "validation", position.request.start), group.device)
            try:
                return list(map(self._score, batches))
            except Exception as error:
                if not is_out_of_memory(error) or self._splits >= len(position.request):
                    raise
            self._splits *= 2

    def _score(self, loaded: Batch) -> tuple[list[Number], Scored]:
        batch = self._feeder.place(loaded)
        loss, targets = self._step.loss_fn, batch.targets
        with self._step.precision.autocast():
            output = self._step.forward(batch.inputs)
            counts: list[Number] = [*self._loss_parts.of_rows(output, batch), 0, 0]
        if _are_class_scores(logits := logits_of(output), targets):
            labelled = targets != ignored_label(loss)
            counts[2:] = ((logits.argmax(1) == targets) & labelled).sum(), labelled.sum()
        if self._feeder.device.type == "cpu":  # small tensors that outlive large ones would fragment the heap
            counts = [*read_numbers(counts)]
        if not self._metrics:
            return counts, (None, None, batch.size)
        outputs = logits if loss is own_loss else output
        return counts, (kept_on_cpu(outputs), kept_on_cpu(self._feeder.unrounded_targets(loaded)), batch.size)


def _are_class_scores(output: Any, targets: Any) -> bool:
    is_matrix = isinstance(output, Tensor) and output.ndim == 2 and output.shape[1] > 1
    return (
        is_matrix and isinstance(targets, Tensor) and targets.shape == (len(output),) and targets.dtype == torch.int64
    )
