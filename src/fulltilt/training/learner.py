"""The gradient of one batch: computed at once, divided among workers, or in pieces when memory is short."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fulltilt.engine import internals
from fulltilt.engine.saved_tensors import SavedTensors
from fulltilt.engine.sharding.draws import WholeBatchDraws
from fulltilt.engine.sharding.norm import take_over_batch_norm
from fulltilt.engine.sharding.shard import Doubles, Shard, working_on
from fulltilt.errors import FulltiltError, describe
from fulltilt.training.checks import trial_output
from fulltilt.training.exchange import GradientExchange
from fulltilt.training.losses import LossParts
from fulltilt.training.memory import is_out_of_memory
from fulltilt.training.plan import Indices
from fulltilt.training.preparation import Prepared
from fulltilt.training.runtime import reseed
from fulltilt.training.sources import Batch, first_rows
from fulltilt.training.workers.team import PeerOutOfMemoryError, Team, Topic

logger = logging.getLogger(__name__)

Figures = Callable[[], Sequence[float]]


@dataclass(frozen=True)
class Work:
    indices: Indices
    epoch: int
    seed: int  # of the model's random draws


class Learner:
    """Leaves in each parameter's `grad` what one worker with enough memory would."""

    def __init__(self, prepared: Prepared, team: Team) -> None:
        self.step = prepared.step
        self.pieces = 1
        self.latest: Batch = prepared.trial.batch  # what the last forward pass ran on
        self._prepared, self._feeder, self._trial, self._team = prepared, prepared.feeder, prepared.trial, team
        self._parts = LossParts(prepared.job.loss)
        if team.size > 1:
            self._parts.find_samples(partial(trial_output, prepared.job.model), prepared.trial.batch[0])
        # Not a walk through every layer at every step, for a model that has none.
        self._buffers = SavedTensors(prepared.job.model.named_buffers if list(prepared.job.model.buffers()) else tuple)
        self._draws = WholeBatchDraws() if prepared.trial.draws else nullcontext()
        self._exchange: GradientExchange | None = None
        self._trainable: list[int] = []
        self._norm_library = take_over_batch_norm() if team.size > 1 else None

    def close(self) -> None:
        if self._exchange is not None:
            self._exchange.close()
        if self._norm_library is not None:
            internals.destroy_library(self._norm_library)

    def compute_gradients(self, work: Work, upcoming: Work | None, figures: Figures = tuple) -> list[float]:
        """The loss, then the workers' totals of `figures`, which travel with it."""
        self._buffers.save()  # an attempt that fails has already moved running statistics
        while True:
            try:
                if self._team.size > 1 or self.pieces > 1:
                    return self._in_parts(work, upcoming, figures)
                return [self._at_once(work, upcoming), *figures()]
            except Exception as error:
                if not (is_out_of_memory(error) or isinstance(error, PeerOutOfMemoryError)):
                    raise
                self._buffers.restore()
                self._use_smaller_pieces(len(work.indices), error)

    def update(self) -> None:
        if not self.step.update():  # float16 overflowed, so this batch must leave no trace
            self._buffers.restore()

    def _at_once(self, work: Work, upcoming: Work | None) -> float:
        self._load(work.indices, work.epoch)
        reseed(work.seed, self._team.device)
        loss = self.step.compute_gradients(*self.latest)
        self._prefetch(upcoming)
        return float(loss.item())

    def _in_parts(self, work: Work, upcoming: Work | None, figures: Figures) -> list[float]:
        self.step.clear_gradients()
        exchange = self._current_exchange()
        try:
            parts = [self._backward(work, piece, exchange) for piece in self._pieces_of(len(work.indices))]
            self._prefetch(upcoming)
            loss_sum, weight = (sum(map(float, column)) for column in zip(*parts, strict=True))
        except Exception as error:
            if exchange is not None and (is_out_of_memory(error) or isinstance(error, PeerOutOfMemoryError)):
                self.step.clear_gradients()
                if not isinstance(error, PeerOutOfMemoryError):
                    self._team.call_off()
                exchange.send_rest()  # the others have sent theirs, or will
                exchange.wait()
            raise
        totals = list(figures())
        if exchange is not None:
            loss_sum, weight, *totals = self._add_up(exchange, [loss_sum, weight, *totals])
        if weight and weight != len(work.indices):  # class weights or ignored labels
            gradients = [parameter.grad for parameter in self._prepared.trainable() if parameter.grad is not None]
            internals.foreach_multiply(gradients, len(work.indices) / weight)
        return [loss_sum / weight if weight else float("nan"), *totals]

    def _backward(
        self, work: Work, piece: range, exchange: GradientExchange | None
    ) -> tuple[Tensor | float, Tensor | float]:
        """Add this worker's part of a piece to the gradients. Returns its part of the loss and its weight."""
        team, batch_size = self._team, len(work.indices)
        shards = self._shards_of(piece)
        # A worker with no samples still has to answer the others, so it runs on stand-ins that count for nothing.
        is_idle = team.rank >= len(shards)
        rows = shards[0 if is_idle else team.rank]
        if is_idle:
            inputs, targets = (torch.cat([part] * len(rows)) for part in first_rows(self._trial.batch, 1))
        else:
            inputs, targets = self._load(work.indices[rows.start : rows.stop], work.epoch)

        def all_reduce(topic: Topic, values: Doubles) -> Doubles:
            return team.total(np.zeros_like(values) if is_idle else values, topic)

        shard = Shard(rows.start, len(rows), batch_size, partial(all_reduce, Topic.STATISTICS) if exchange else None)
        reseed(work.seed, team.device)
        with working_on(shard), self._draws:
            output = self.step.forward(inputs)
            with working_on(None), self.step.precision.autocast():
                if exchange is None:
                    loss_sum, weight = self._parts.of_rows(output, targets)
                else:
                    in_piece = Shard(rows.start - piece.start, len(rows), len(piece))
                    gather = partial(all_reduce, Topic.OUTPUTS)
                    loss_sum, weight = self._parts.of_shard(output, targets, in_piece, gather, len(shards))
            loss = loss_sum / batch_size
            if exchange is not None:
                exchange.sends_early = piece.stop == batch_size and not is_idle
            if loss.requires_grad:  # not if this worker's samples reached only frozen layers
                with _gradients_set_aside(self._prepared.trainable()) if is_idle else nullcontext():
                    self.step.precision.backward(loss)
        return (0.0, 0.0) if is_idle else (loss_sum.detach(), weight)

    def _load(self, indices: Indices, epoch: int) -> Batch:
        with self._prepared.stopwatch.measure("data"):
            self.latest = self._feeder.batch(indices, epoch)
        return self.latest

    def _add_up(self, exchange: GradientExchange, figures: list[float]) -> list[float]:
        exchange.send_rest()
        try:
            resend, *totals = self._team.add_up(exchange.changed_after_sending, *figures, *exchange.usage())
        except PeerOutOfMemoryError:
            exchange.wait()
            raise
        if resend:
            exchange.wait()
            exchange.begin()
            exchange.send_rest()
        exchange.finish(totals[len(figures) :])
        return totals[: len(figures)]

    def _current_exchange(self) -> GradientExchange | None:
        if self._team.size == 1:
            return None
        trainable = self._prepared.trainable()
        if self._exchange is None or list(map(id, trainable)) != self._trainable:
            if self._exchange is not None:
                self._exchange.close()
            self._exchange = GradientExchange(trainable, self._team)
            self._trainable = list(map(id, trainable))
        self._exchange.begin()
        return self._exchange

    def _pieces_of(self, batch_size: int) -> list[range]:
        return self._trial.divide(range(batch_size), self.pieces)

    def _shards_of(self, piece: range) -> list[range]:
        return self._trial.divide(piece, self._team.size)

    def _prefetch(self, work: Work | None) -> None:
        if work is not None and self._team.device.type != "cpu":
            for rows in self._shards_of(self._pieces_of(len(work.indices))[0])[self._team.rank :][:1]:
                self._feeder.prefetch(work.indices[rows.start : rows.stop], work.epoch)

    def _use_smaller_pieces(self, batch_size: int, error: Exception) -> None:
        def largest_shard() -> int:
            return len(self._shards_of(self._pieces_of(batch_size)[0])[0])

        failed = largest_shard()
        while largest_shard() == failed and self.pieces < batch_size:
            self.pieces *= 2
        if largest_shard() == failed:
            cause = "" if isinstance(error, PeerOutOfMemoryError) else f" ({describe(error)})"
            raise FulltiltError(
                f"A worker ran out of memory even on {failed} at a time{cause}. "
                "Use a smaller model or inputs, mixed precision, or a device with more memory."
            ) from error
        logger.warning(
            f"Memory ran out on {failed:,} samples at once. Going on with {largest_shard():,} at a time, "
            f"and the same batch of {batch_size:,} for each update."
        )


@contextmanager
def _gradients_set_aside(parameters: list[Tensor]) -> Iterator[None]:
    kept = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    yield
    for parameter, gradient in zip(parameters, kept, strict=True):
        parameter.grad = gradient
