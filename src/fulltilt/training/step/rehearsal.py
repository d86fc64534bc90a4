"""Forward passes that are no part of training. They run on a copy, so the model itself never notices one."""

import math
import time
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fulltilt.engine.copying import frozen_copy
from fulltilt.engine.memory import is_out_of_memory
from fulltilt.engine.sharding.gathering import sample_axes
from fulltilt.errors import InputError
from fulltilt.training.batches.batch import Batch
from fulltilt.training.batches.collating import Rows
from fulltilt.training.batches.feeding import Feeder
from fulltilt.training.step.calling import blaming_the_inputs, choose_call

_TIMED_PASSES = 3


class Rehearsal:
    """Its samples are those of the first batch, which has `rows`. `example` has up to `most_rows` of them."""

    def __init__(self, model: nn.Module, feeder: Feeder, most_rows: int) -> None:
        self._model, self._feeder, self.request = model, feeder, feeder.data.order.peek()
        self.rows = len(self.request)
        (self.example,) = self.examples(range(min(most_rows, self.rows)))
        self.call = choose_call(model, self.example.inputs)

    def examples(self, *parts: Rows) -> list[Batch]:
        return list(map(self._feeder.place, self._feeder.preview(self.request, parts)))

    def passes(self, *parts: Rows, training: bool = True) -> list[tuple[Any, Any]]:
        """The output and the targets for each part."""
        with frozen_copy(self._model, training) as twin:
            return [(self._output(twin, batch), batch.targets) for batch in self.examples(*parts)]

    def shape_lazy_layers(self) -> None:
        """The optimizer, the other workers and a checkpoint all need their shapes before the first step."""
        if any(map(is_lazy, [*self._model.parameters(), *self._model.buffers()])):
            self.passes(range(self.example.size), training=False)

    @cached_property
    def fails_on_one(self) -> bool:
        """As batch norm may, or a model that calls squeeze()."""
        try:
            passes = self.passes([0], [0, 1 % self.rows])
        except InputError:
            return True
        return len({output.dim() if isinstance(output, Tensor) else None for output, _ in passes}) > 1

    @cached_property
    def sample_axes(self) -> list[int | None]:
        return sample_axes(*self.passes(pair := [0, 1 % self.rows], 2 * pair))

    def time_for(self, rows: int) -> tuple[float, float]:
        """The seconds until a forward pass is launched, and until it has ended. Endless if it does not fit."""
        device, timings = self._feeder.device, []
        wait = partial(torch.get_device_module(device).synchronize, device)
        try:
            with frozen_copy(self._model) as twin:
                for batch in self.examples(range(rows)) * _TIMED_PASSES:
                    wait()
                    started = time.perf_counter()
                    self._output(twin, batch)
                    launched = time.perf_counter()
                    wait()
                    timings.append((launched - started, time.perf_counter() - started))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return math.inf, math.inf
        launching, computing = map(min, zip(*timings, strict=True))
        return launching, computing

    def _output(self, twin: nn.Module, batch: Batch) -> Any:
        with blaming_the_inputs(batch.inputs):
            return self.call(twin, batch.inputs)
