"""The gradient of one batch: at once or in parts, and again in smaller ones if memory runs out."""

from functools import partial

from torch import Tensor

from fulltilt.engine.memory import is_out_of_memory
from fulltilt.engine.saved_tensors import SavedTensors
from fulltilt.training.batches.batch import Batch
from fulltilt.training.batches.feeding import Feeder
from fulltilt.training.batches.plan import Step
from fulltilt.training.replica import Replica
from fulltilt.training.runtime import reseed
from fulltilt.training.step.in_parts import Flags, InParts
from fulltilt.training.step.late_reading import Number
from fulltilt.training.step.shares import RowsOf, Shares
from fulltilt.training.workers.process_group import ProcessGroup


class Gradients:
    """Leaves in each parameter's `grad` what one worker with enough memory would, at the latest by `make_whole`."""

    def __init__(self, replica: Replica, feeder: Feeder, group: ProcessGroup, rows_of: RowsOf) -> None:
        self._replica, self._feeder, self._group = replica, feeder, group
        self.shares = Shares(replica.rehearsal, replica.micro_batch_size, group.rank, group.size, rows_of)
        self._in_parts = InParts(replica, feeder, group, self.shares)
        self.close, self.make_whole = self._in_parts.close, self._in_parts.make_whole
        # An attempt that fails has already moved running statistics. On a CPU, the process dies instead.
        may_fail = group.size > 1 or group.device.type != "cpu" or replica.step.precision.may_overflow
        self._buffers = (
            SavedTensors(replica.modules.named_buffers) if may_fail and list(replica.modules.buffers()) else None
        )

    def compute(self, step: Step, flags: Flags = tuple) -> tuple[Number, list[float]]:
        """The loss, which an accelerator may not have computed yet, and the workers' totals of `flags`."""
        if self._buffers:
            self._buffers.save()
        rows = self.shares.rows_of(step.size)
        while True:
            try:
                if self._group.size > 1 or len(self.shares.wanted(step.position)) > 1:
                    return self._in_parts.compute(rows, step.seed, partial(self._load, step), flags)
                return self._at_once(step), list(flags())
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                self._undo()
                self.shares.shrink(rows, error)

    def update(self, step: Step) -> None:
        self._replica.schedule.advance_to(step.number)
        if not self._in_parts.update():  # float16 overflowed, so this batch must leave no trace
            self._undo()

    def prefetch(self, step: Step) -> None:
        """While an accelerator computes this step, and before the host next waits for it."""
        if not step.is_last:
            self._feeder.prefetch(step.position.following, self.shares.wanted)

    def _load(self, step: Step) -> list[Batch]:
        return self._feeder.load(step.position, self.shares.wanted)

    def _at_once(self, step: Step) -> Tensor:
        batch = self._feeder.place(*self._load(step))
        reseed(step.seed, self._group.device)
        return self._replica.checked_step.compute_gradients(batch)

    def _undo(self) -> None:
        if self._buffers:
            self._buffers.restore()
