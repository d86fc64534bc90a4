"""A forward pass before training, which shows whether the model, the loss and the data fit together."""

import math
import time
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fulltilt.engine.step import Call, call_with
from fulltilt.errors import InputError, describe
from fulltilt.training.batches.batch import Batch, describe_shapes
from fulltilt.training.batches.collating import Rows
from fulltilt.training.batches.feeding import Feeder
from fulltilt.training.batches.plan import divide
from fulltilt.training.step.calling import choose_call, own_loss
from fulltilt.training.step.checks import check_output
from fulltilt.training.step.losses import Loss, LossParts
from fulltilt.training.step.memory import is_out_of_memory
from fulltilt.training.step.modes import dry_run

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
_TIMED_PASSES = 3


class Trial:
    """Runs up to `rows` samples of the first batch, and changes no weight. Raises InputError if they do not fit."""

    def __init__(self, model: nn.Module, loss: Loss, feeder: Feeder, rows: int, call: Call | None = None) -> None:
        """`call` is that of the training data's trial, and makes this one a trial of validation."""
        self._model, self._feeder, self._request = model, feeder, feeder.data.order.peek()
        self._is_training, rows = call is None, min(rows, len(self._request))
        (self.batch,) = self._examples(range(rows))  # one that fits in memory
        self.call = call or choose_call(model, self.batch.inputs)
        while True:
            before = _generator_states(feeder.device)
            try:
                output = self._output_for(self.batch)
                break
            except InputError as error:
                if rows < 4 or not (error.__cause__ and is_out_of_memory(error.__cause__)):
                    raise
            (self.batch,) = self._examples(range(rows := rows // 2))
        has_drawn = not all(map(np.array_equal, before, _generator_states(feeder.device)))
        self.may_draw = has_drawn or any(isinstance(module, _DROPOUTS) for module in model.modules())
        check_output(output, loss, self.batch.targets, feeder.data.source.targets)
        self.loss_parts = LossParts(loss, output, self.batch, feeder.data.source.has_fixed_shapes)
        self._output_dimensions = _dimensions_of(output)
        if self.loss_parts.counts_labels and self.batch.targets.dim() > 1:
            (whole,) = self._examples(range(len(self._request)))
            with suppress(InputError, IndexError):  # the model gives no loss in eval(), or the batch has no rows
                self.loss_parts.find_own_weighting(whole.targets, self._own_loss_of)

    def divide(self, rows: range, parts: int) -> list[range]:
        """Into fewer parts, if one would be a lone sample that the model cannot take."""
        if parts == 1:
            return [rows]
        return divide(rows, parts, 2 if parts > len(rows) / 2 and self._fails_on_one else 1)

    def find_sample_axes(self) -> None:
        """For a loss that has to see the outputs of all workers."""
        if self.loss_parts.needs_whole_batch:
            pair = [0, 1 % len(self._request)]
            once, twice = ((self._output_for(batch), batch.targets) for batch in self._examples(pair, 2 * pair))
            self.loss_parts.find_sample_axes(once, twice)

    def time_for(self, rows: int) -> tuple[float, float]:
        """The seconds until a forward pass is launched, and until it has ended. Endless if it does not fit."""
        device, timings = self._feeder.device, []
        wait = partial(torch.get_device_module(device).synchronize, device)
        try:
            (batch,) = self._examples(range(rows))
            with dry_run(self._model):
                for _ in range(_TIMED_PASSES):
                    wait()
                    started = time.perf_counter()
                    self.call(self._model, batch.inputs)
                    launched = time.perf_counter()
                    wait()
                    timings.append((launched - started, time.perf_counter() - started))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return math.inf, math.inf
        launching, computing = map(min, zip(*timings, strict=True))
        return launching, computing

    @cached_property
    def _fails_on_one(self) -> bool:
        """As batch norm may, or a model that calls squeeze()."""
        try:
            return _dimensions_of(self._output_for(*self._examples(range(1)))) != self._output_dimensions
        except InputError:
            return True

    def _examples(self, *parts: Rows) -> list[Batch]:
        return list(map(self._feeder.place, self._feeder.preview(self._request, parts)))

    def _own_loss_of(self, rows: Rows) -> float:
        (batch,) = self._examples(rows)
        return float(own_loss(trial_output(self._model, batch.inputs, call=self.call, training=False)))

    def _output_for(self, batch: Batch) -> Any:
        return trial_output(self._model, batch.inputs, call=self.call, training=self._is_training)


def trial_output(
    model: nn.Module, inputs: Any, name: str = "The model", *, call: Call = call_with, training: bool = True
) -> Any:
    """The model's output for a batch, or an error that says what it was given."""
    try:
        with dry_run(model, training=training):
            return call(model, inputs)
    except Exception as error:
        raise InputError(
            f"{name} cannot take a batch of {describe_shapes(inputs)} ({describe(error)}). "
            "Change its layers to fit these inputs."
        ) from error


def _generator_states(device: torch.device) -> list[Tensor]:
    own = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *own]


def _dimensions_of(output: object) -> int | None:
    return output.dim() if isinstance(output, Tensor) else None
