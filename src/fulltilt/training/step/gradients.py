"""The gradient of one batch: computed at once, divided among workers, or in micro-batches."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from fulltilt.engine import internals
from fulltilt.engine.saved_tensors import SavedTensors
from fulltilt.engine.sharding.draws import WholeBatchDraws
from fulltilt.engine.sharding.norm import take_over_batch_norm
from fulltilt.engine.sharding.shard import Shard, working_on
from fulltilt.errors import FulltiltError, describe
from fulltilt.training.batches.batch import Batch
from fulltilt.training.batches.feeding import Feeder
from fulltilt.training.batches.order import Position
from fulltilt.training.batches.plan import Step
from fulltilt.training.replica import Replica
from fulltilt.training.runtime import reseed
from fulltilt.training.step.late_reading import Number
from fulltilt.training.step.losses import widest_float
from fulltilt.training.step.memory import is_out_of_memory
from fulltilt.training.workers.exchange import GradientExchange
from fulltilt.training.workers.peers import GroupPeers
from fulltilt.training.workers.process_group import PeerOutOfMemoryError, ProcessGroup, Topic

logger = logging.getLogger(__name__)

Flags = Callable[[], Sequence[float]]


class Gradients:
    """Leaves in each parameter's `grad` what one worker with enough memory would."""

    def __init__(self, replica: Replica, feeder: Feeder, group: ProcessGroup, rows_of: Callable[[int], range]) -> None:
        """`rows_of` gives the rows that count, for a batch's size."""
        self.step = replica.step
        self.splits = 1  # of each micro-batch, since memory ran out
        self.latest: Batch = replica.trial.batch  # what the last forward pass ran on
        self._replica, self._feeder, self._trial, self._group = replica, feeder, replica.trial, group
        self._rows_of, self._parts = rows_of, replica.trial.loss_parts
        if group.size > 1:
            self._trial.find_sample_axes()
        # Not a walk through every layer at every step, for a model that has none.
        self._buffers = SavedTensors(replica.model.named_buffers if list(replica.model.buffers()) else tuple)
        self._draws = WholeBatchDraws() if replica.trial.may_draw else nullcontext()
        self._exchange: GradientExchange | None = None
        self._trainable: list[int] = []
        self._norm_library = take_over_batch_norm() if group.size > 1 else None

    def close(self) -> None:
        if self._exchange is not None:
            self._exchange.close()
        if self._norm_library is not None:
            internals.destroy_library(self._norm_library)

    def compute(self, step: Step, flags: Flags = tuple) -> tuple[Number, list[float]]:
        """The loss, which an accelerator may not have computed yet, and the workers' totals of `flags`."""
        self._buffers.save()  # an attempt that fails has already moved running statistics
        rows = self._rows_of(step.size)
        while True:
            try:
                micro_batches = self._micro_batches_of(rows)
                if self._group.size > 1 or len(micro_batches) > 1:
                    return self._in_parts(step, rows, micro_batches, flags)
                return self._at_once(step), list(flags())
            except Exception as error:
                if not (is_out_of_memory(error) or isinstance(error, PeerOutOfMemoryError)):
                    raise
                self._buffers.restore()
                self._use_smaller_micro_batches(rows, error)

    def update(self, step: Step) -> None:
        self._replica.schedule.advance_to(step.number)
        if not self.step.update():  # float16 overflowed, so this batch must leave no trace
            self._buffers.restore()

    def _at_once(self, step: Step) -> Tensor:
        self.latest = self._feeder.place(*self._feeder.load(step.position, self._wanted))
        reseed(step.seed, self._group.device)
        loss = self.step.compute_gradients(self.latest.inputs, self.latest.targets)
        self._prefetch(step)
        return loss

    def _in_parts(
        self, step: Step, rows: range, micro_batches: list[range], flags: Flags
    ) -> tuple[Number, list[float]]:
        self.step.clear_gradients()
        exchange = self._current_exchange()
        try:
            loaded = zip(micro_batches, self._feeder.load(step.position, self._wanted), strict=True)
            parts = [self._backward(step, rows, micro_batch, batch, exchange) for micro_batch, batch in loaded]
            self._prefetch(step)
            sums = self._added_up(parts)
        except Exception as error:
            if exchange is not None and (is_out_of_memory(error) or isinstance(error, PeerOutOfMemoryError)):
                self.step.clear_gradients()
                if not isinstance(error, PeerOutOfMemoryError):
                    self._group.call_off()
                exchange.send_rest()  # the others have sent theirs, or will
                exchange.wait()
            raise
        totals = list(flags())
        if isinstance(sums, Tensor):
            if exchange is not None:
                totals = self._all_reduce(exchange, totals)
                sums = self._group.all_reduce_tensor(sums)
            loss_sum, weight = sums
            self._scale_gradients(torch.where(weight == 0, 1, len(rows) / weight).float())
            return loss_sum / weight, totals
        loss, count, *totals = [*sums, *totals] if exchange is None else self._all_reduce(exchange, [*sums, *totals])
        if count and count != len(rows):
            self._scale_gradients(len(rows) / count)
        return loss / count if count else float("nan"), totals

    def _added_up(self, parts: list[tuple[Number, Number]]) -> Tensor | list[float]:
        """The loss and its weight. On the CPU they travel with the flags, and on an accelerator they stay there."""
        device = self._group.device
        if device.type == "cpu":
            return [sum(map(float, column)) for column in zip(*parts, strict=True)]
        sums = torch.zeros(2, dtype=widest_float(device), device=device)
        for total, column in zip(sums, zip(*parts, strict=True), strict=True):
            for part in column:
                total.add_(part.reshape(()) if isinstance(part, Tensor) else part)
        return sums

    def _scale_gradients(self, factor: Number) -> None:
        """For class weights, ignored labels or changing lengths, with which a batch's weight is not its size."""
        if gradients := [parameter.grad for parameter in self._replica.trainable() if parameter.grad is not None]:
            internals.foreach_multiply(gradients, factor)

    def _backward(
        self, step: Step, whole: range, micro_batch: range, loaded: Batch, exchange: GradientExchange | None
    ) -> tuple[Number, Number]:
        """Add this worker's shard of a micro-batch to the gradients. Returns its part of the loss and its weight."""
        group, shards, rows = self._group, self._shards_of(micro_batch), self._own_shard_of(micro_batch)
        batch = self.latest = self._feeder.place(loaded)
        is_idle = group.rank >= len(shards)
        statistics = GroupPeers(group, Topic.STATISTICS, is_idle) if exchange else None
        reseed(step.seed, group.device)
        with working_on(Shard(rows.start - whole.start, len(rows), len(whole), statistics)), self._draws:
            output = self.step.forward(batch.inputs)
            with working_on(None), self.step.precision.autocast():
                if exchange is None:
                    loss_sum, weight = self._parts.of_rows(output, batch)
                else:
                    shard = Shard(rows.start - micro_batch.start, len(rows), len(micro_batch))
                    peers = GroupPeers(group, Topic.OUTPUTS, is_idle)
                    loss_sum, weight = self._parts.of_shard(output, batch, shard, peers, len(shards))
            if self._parts.is_sum:  # the micro-batches' losses add up, and are not averaged
                loss_sum = loss_sum * (len(whole) / len(micro_batch))
            loss = loss_sum / len(whole)
            if exchange is not None:
                exchange.sends_early = micro_batch.stop == whole.stop and not is_idle
            if loss.requires_grad:  # not if this worker's samples reached only frozen layers
                with _gradients_set_aside(self._replica.trainable()) if is_idle else nullcontext():
                    self.step.precision.backward(loss)
        return (0.0, 0.0) if is_idle else (loss_sum.detach(), weight)

    def _all_reduce(self, exchange: GradientExchange, flags: list[float]) -> list[float]:
        exchange.send_rest()
        try:
            resend, *totals = self._group.all_reduce_scalars(exchange.changed_after_sending, *flags, *exchange.usage())
        except PeerOutOfMemoryError:
            exchange.wait()
            raise
        if resend:
            exchange.wait()
            exchange.begin()
            exchange.send_rest()
        exchange.finish(totals[len(flags) :])
        return totals[: len(flags)]

    def _current_exchange(self) -> GradientExchange | None:
        if self._group.size == 1:
            return None
        trainable = self._replica.trainable()
        if self._exchange is None or list(map(id, trainable)) != self._trainable:
            if self._exchange is not None:
                self._exchange.close()
            self._exchange = GradientExchange(trainable, self._group)
            self._trainable = list(map(id, trainable))
        self._exchange.begin()
        return self._exchange

    def _micro_batches_of(self, rows: range) -> list[range]:
        asked = math.ceil(len(rows) / (self._replica.micro_batch_size or len(rows)))
        return self._trial.divide(rows, asked * self.splits)

    def _shards_of(self, micro_batch: range) -> list[range]:
        return self._trial.divide(micro_batch, self._group.size)

    def _own_shard_of(self, micro_batch: range) -> range:
        """A worker with no samples still has to answer the others, so it runs the first's, which count for nothing."""
        shards = self._shards_of(micro_batch)
        return shards[self._group.rank if self._group.rank < len(shards) else 0]

    def _wanted(self, position: Position) -> list[range]:
        rows = self._rows_of(len(position.request))
        return list(map(self._own_shard_of, self._micro_batches_of(rows))) if rows else []

    def _prefetch(self, step: Step) -> None:
        if not step.is_last:
            self._feeder.prefetch(step.position.following, self._wanted)

    def _use_smaller_micro_batches(self, rows: range, error: Exception) -> None:
        def largest_shard() -> int:
            return len(self._shards_of(self._micro_batches_of(rows)[0])[0])

        failed = largest_shard()
        while largest_shard() == failed and self.splits < len(rows):
            self.splits *= 2
        if largest_shard() == failed:
            cause = "" if isinstance(error, PeerOutOfMemoryError) else f" ({describe(error)})"
            raise FulltiltError(
                f"A worker ran out of memory even on {failed} at a time{cause}. "
                "Use a smaller model or inputs, mixed precision, or a device with more memory."
            ) from error
        logger.warning(
            f"Memory ran out on {failed:,} samples at once. Going on with {largest_shard():,} at a time, "
            f"and the same batch of {len(rows):,} for each update."
        )


@contextmanager
def _gradients_set_aside(parameters: list[Tensor]) -> Iterator[None]:
    kept = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    yield
    for parameter, gradient in zip(parameters, kept, strict=True):
        parameter.grad = gradient
