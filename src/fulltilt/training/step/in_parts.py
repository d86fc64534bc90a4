"""The gradient of a batch that is divided among workers, into micro-batches, or both."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fulltilt.engine import internals
from fulltilt.engine.memory import PeerOutOfMemoryError, is_out_of_memory
from fulltilt.engine.sharding.draws import Draws
from fulltilt.engine.sharding.gathering import gathered
from fulltilt.engine.sharding.hooks import hooks_on_totals
from fulltilt.engine.sharding.loss_functions import LossFunction, Scored, WholeLoss
from fulltilt.engine.sharding.norm import take_over_batch_norm
from fulltilt.engine.sharding.shard import Shard, working_on
from fulltilt.training.batches.batch import Batch
from fulltilt.training.batches.feeding import Feeder
from fulltilt.training.replica import Replica
from fulltilt.training.runtime import reseed
from fulltilt.training.step.late_reading import Number
from fulltilt.training.step.losses import widest_float
from fulltilt.training.step.shares import Shares
from fulltilt.training.workers.exchange import BucketExchange, Exchange
from fulltilt.training.workers.host_exchange import HostExchange
from fulltilt.training.workers.peers import GroupPeers
from fulltilt.training.workers.process_group import ProcessGroup, Topic

Flags = Callable[[], Sequence[float]]
Parts = list[tuple[range, Batch]]  # each micro-batch, with this worker's shard of it


class InParts:
    def __init__(self, replica: Replica, feeder: Feeder, group: ProcessGroup, shares: Shares) -> None:
        self._replica, self._feeder, self._group, self._shares = replica, feeder, group, shares
        self._step, self._known = replica.step, replica.known_loss
        self._function = LossFunction(replica.loss, replica.modules[1:])
        self._axes = replica.rehearsal.sample_axes if group.size > 1 and not self._known else []
        self._exchange = _exchange_for(group)
        self._norm_library = take_over_batch_norm() if group.size > 1 else None
        self._draws = Draws(replica.modules, group.device)
        self._whole_loss: WholeLoss | None = None

    def close(self) -> None:
        if self._exchange is not None:
            self._exchange.close()
        if self._norm_library is not None:
            internals.destroy_library(self._norm_library)

    def update(self) -> bool:
        return self._exchange.update(self._step) if self._exchange else self._step.update()

    def make_whole(self) -> None:
        if self._exchange is not None:
            self._exchange.make_whole()

    def compute(self, rows: range, seed: int, load: Callable[[], list[Batch]], flags: Flags) -> tuple[Number, Any]:
        """`load` gives this worker's shard of each micro-batch. Returns the loss, and the totals of `flags`."""
        self._step.clear_gradients()
        exchange, trainable, self._whole_loss = self._exchange, self._replica.trainable(), None
        own_hooks = exchange.begin(trainable) if exchange else ()
        with hooks_on_totals(trainable, own_hooks):
            try:
                parts = list(zip(self._shares.micro_batches_of(rows), load(), strict=True))
                sums = self._added_up([self._backward(rows, seed, parts[at:]) for at in range(len(parts))])
                if exchange and isinstance(sums, Tensor):
                    sums = self._group.all_reduce_tensor(sums)
            except Exception as error:
                if exchange is not None and is_out_of_memory(error):
                    self._step.clear_gradients()
                    exchange.call_off(is_first=not isinstance(error, PeerOutOfMemoryError))
                raise
            if isinstance(sums, Tensor):
                totals = exchange.finish(flags()) if exchange else list(flags())
                loss_sum, weight = sums
                self._scale_gradients(torch.where(weight == 0, 1, len(rows) / weight).float())
                return loss_sum / weight, totals
            loss, count, *totals = exchange.finish([*sums, *flags()]) if exchange else [*sums, *flags()]
            if count and count != len(rows):
                self._scale_gradients(len(rows) / count)
            return loss / count if count else float("nan"), totals

    def _backward(self, whole: range, seed: int, parts: Parts) -> tuple[Number, Number]:
        """Adds the first of `parts` to the gradients. Returns its share of the loss's sum, and of its weight."""
        (micro_batch, loaded), group = parts[0], self._group
        batch, rows = self._feeder.place(loaded), self._shares.own_shard_of(micro_batch)
        is_idle = group.rank >= len(self._shares.shards_of(micro_batch))
        statistics = GroupPeers(group, Topic.STATISTICS, is_idle) if self._exchange else None
        reseed(seed, group.device)
        with working_on(Shard(rows.start - whole.start, len(rows), len(whole), statistics)), self._draws.watching():
            output = self._replica.checked_step.forward(batch)
            with working_on(None), self._step.precision.autocast():
                if self._known:
                    loss_sum, weight = self._known.of_rows(output, batch)
                else:
                    loss_sum, weight = self._sum_by_function(batch.scored(output), parts), batch.size
            if self._exchange is not None:
                self._exchange.sends_early = len(parts) == 1 and not is_idle
            if loss_sum.requires_grad:  # not if this worker's samples reached only frozen layers
                with _gradients_set_aside(self._replica.trainable()) if is_idle else nullcontext():
                    self._step.precision.backward(loss_sum / len(whole))
        counted: Number = 0.0 if is_idle else loss_sum.detach()
        if self._whole_loss is not None:  # every worker knows all of it, after the last part
            counted = self._whole_loss.confirmed() * len(whole) / group.size if len(parts) == 1 else 0.0
        return counted, 0.0 if is_idle else weight

    def _sum_by_function(self, own: Scored, parts: Parts) -> Tensor:
        micro_batch = parts[0][0]
        if (whole := self._together(own, micro_batch)) is None:
            return self._function.loss(own.output, own.targets) * own.size
        if self._whole_loss is None and len(parts) > 1:
            later = ((rows, self._feeder.place(replace(each, inputs=None)).scored(None)) for rows, each in parts[1:])
            others: Any = (self._together(own.standing_in_for(other), rows) for rows, other in later)
            self._whole_loss = WholeLoss(self._function, whole, others, self._replica.rounding)
        loss = self._whole_loss.of_next(whole) if self._whole_loss else self._function.loss(whole.output, whole.targets)
        return loss * (len(micro_batch) / len(self._shares.shards_of(micro_batch)))

    def _together(self, own: Scored, micro_batch: range) -> Scored | None:
        """That of all workers, unless it has no row for each sample."""
        if self._exchange is None:
            return own
        rows, workers = self._shares.own_shard_of(micro_batch), len(self._shares.shards_of(micro_batch))
        shard = Shard(rows.start - micro_batch.start, len(rows), len(micro_batch))
        peers = GroupPeers(self._group, Topic.OUTPUTS, self._group.rank >= workers)
        return gathered(own, self._axes, shard, peers, workers)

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
        if self._exchange is not None:
            self._exchange.add_up()
        if gradients := [parameter.grad for parameter in self._replica.trainable() if parameter.grad is not None]:
            internals.foreach_multiply(gradients, factor)


def _exchange_for(group: ProcessGroup) -> Exchange | None:
    if group.size == 1:
        return None
    return HostExchange(group) if group.shares_memory and group.device.type == "cpu" else BucketExchange(group)


@contextmanager
def _gradients_set_aside(parameters: list[Tensor]) -> Iterator[None]:
    kept = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    yield
    for parameter, gradient in zip(parameters, kept, strict=True):
        parameter.grad = gradient
