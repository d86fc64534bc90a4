"""Scores the model on the validation data."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fulltilt.engine.memory import is_out_of_memory
from fulltilt.engine.modes import giving_losses, model_mode
from fulltilt.engine.sharding.loss_functions import LossFunction
from fulltilt.engine.sharding.terms import Part, whole_loss
from fulltilt.engine.step import SplitStep
from fulltilt.errors import InputError
from fulltilt.training.batches.batch import Batch
from fulltilt.training.batches.feeding import Feeder
from fulltilt.training.batches.order import Position, walk
from fulltilt.training.batches.plan import divide
from fulltilt.training.runtime import derived_seed, reseed
from fulltilt.training.step.calling import logits_of, loss_in, own_loss
from fulltilt.training.step.first_call import CheckedStep
from fulltilt.training.step.late_reading import Number, read_numbers
from fulltilt.training.step.losses import KnownLoss, ignored_label
from fulltilt.training.step.metrics import Metric, Scored, compute_metrics, kept_on_cpu
from fulltilt.training.step.rehearsal import Rehearsal
from fulltilt.training.workers.process_group import ProcessGroup


class Validation:
    """The workers take whole batches in turn, so each sample counts once and the figures ignore their number."""

    def __init__(
        self, modules: nn.ModuleList, step: SplitStep, feeder: Feeder, metrics: Mapping[str, Metric], most: int | None
    ) -> None:
        """`modules` are the model and then the loss's. `most` samples go through them at once."""
        self._modules, self._step, self._feeder = modules, step, feeder
        self._metrics, self._most_at_once = metrics, most
        rehearsal = Rehearsal(modules[0], feeder, 2)
        self._known = KnownLoss.of(step.loss_fn, rehearsal, feeder.data.source.has_fixed_shapes)
        self._function = LossFunction(step.loss_fn, modules[1:])
        self._splits = 1  # of each batch, if memory is short
        self._forward = CheckedStep(step).forward
        self._needs_gradients = self._gives_no_loss = False

    def run(self, group: ProcessGroup, seed: int) -> dict[str, float]:
        """The loss of all the samples, a classifier's accuracy, and the user's metrics."""
        unread, parts, scored = list[Number](), list[Any](), dict[int, Sequence[Scored]]()
        with ExitStack() as modes, torch.no_grad():
            for module in self._modules:
                modes.enter_context(model_mode(module, training=False))
            for position in walk(self._feeder.data.order.start(1)):
                if position.number % group.size == group.rank:
                    counts, own, scored[position.number] = zip(
                        *self._score_in_parts(position, group, seed), strict=True
                    )
                    unread += chain.from_iterable(counts)
                    parts += own
        sums = np.reshape(read_numbers(unread), (-1, 4)).sum(0)
        with group.watchdog.patient():
            loss_sum, weight, correct, labelled = group.all_reduce_scalars(*sums.tolist())
            figures = {"loss": loss_sum / weight if weight else float("nan")}
            if not self._known:
                figures["loss"] = whole_loss(list(chain.from_iterable(group.all_gather(parts))))
            figures |= {"accuracy": correct / labelled} if labelled else {}
            figures |= compute_metrics(self._metrics, scored, group) if self._metrics else {}
        return {f"val_{name}": value for name, value in figures.items()}

    def _score_in_parts(self, position: Position, group: ProcessGroup, seed: int) -> list[Any]:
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

    def _score(self, loaded: Batch) -> tuple[list[Number], Part | None, Scored]:
        """With gradients only if the model or the loss turns out to take some itself, as a force field does."""
        try:
            with torch.set_grad_enabled(self._needs_gradients):
                return self._score_once(loaded)
        except (RuntimeError, InputError) as error:
            if self._needs_gradients or not re.search("require.? grad", str(error)):
                raise
        self._needs_gradients = True
        return self._score(loaded)

    def _score_once(self, loaded: Batch) -> tuple[list[Number], Part | None, Scored]:
        batch, part = self._feeder.place(loaded), None
        loss, targets, counts = self._step.loss_fn, batch.targets, list[Number]([0, 0, 0, 0])
        with self._step.precision.autocast():
            output = with_loss = self._forward(batch) if self._metrics or not self._gives_no_loss else None
            if loss is own_loss and loss_in(output) is None:
                self._gives_no_loss = True
                with giving_losses(self._modules[0]):
                    with_loss = self._forward(batch)
            if self._known:
                loss_sum, counts[1] = self._known.of_rows(with_loss, batch)
                counts[0] = loss_sum.detach()
            else:
                part = self._function.part_of(batch.scored(output))
        if _are_class_scores(logits := logits_of(output), targets):
            labelled = targets != ignored_label(loss)
            counts[2:] = ((logits.argmax(1) == targets) & labelled).sum(), labelled.sum()
        if self._feeder.device.type == "cpu":  # small tensors that outlive large ones would fragment the heap
            counts = [*read_numbers(counts)]
        if not self._metrics:
            return counts, part, (None, None, batch.size)
        outputs = logits if loss is own_loss else output
        return counts, part, (kept_on_cpu(outputs), kept_on_cpu(self._feeder.unrounded_targets(loaded)), batch.size)


def _are_class_scores(output: Any, targets: Any) -> bool:
    is_matrix = isinstance(output, Tensor) and output.ndim == 2 and output.shape[1] > 1
    return (
        is_matrix and isinstance(targets, Tensor) and targets.shape == (len(output),) and targets.dtype == torch.int64
    )
