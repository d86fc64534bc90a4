"""The model's first real call also checks that it, the loss and the data fit together."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from fulltilt.engine.step import SplitStep
from fulltilt.training.batches.batch import Batch
from fulltilt.training.step.calling import blaming_the_inputs
from fulltilt.training.step.checks import check_output


class CheckedStep:
    """`all_targets` are those of the data sets that have them at hand."""

    def __init__(self, step: SplitStep, all_targets: Sequence[Tensor] = ()) -> None:
        self._step, self._all_targets, self._is_checked = step, all_targets, False

    def forward(self, batch: Batch) -> Any:
        if self._is_checked:
            return self._step.forward(batch.inputs)
        with blaming_the_inputs(batch.inputs):
            output = self._step.forward(batch.inputs)
        self._check(output, batch.targets)
        return output

    def compute_gradients(self, batch: Batch) -> Tensor:
        """Of a whole batch. Returns its loss."""
        if self._is_checked:
            return self._step.compute_gradients(batch.inputs, batch.targets)

        def check(output: Any, targets: Any) -> None:
            in_the_model.pop_all()
            self._step.check = None
            self._check(output, targets)

        with ExitStack() as in_the_model:
            in_the_model.enter_context(blaming_the_inputs(batch.inputs))
            self._step.check = check
            return self._step.compute_gradients(batch.inputs, batch.targets)

    def _check(self, output: Any, targets: Any) -> None:
        check_output(self._step.loss_fn, self._all_targets, output, targets)
        self._is_checked = True
