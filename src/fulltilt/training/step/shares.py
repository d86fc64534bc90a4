"""How a batch is divided into micro-batches, and each of those into the workers' shards."""

import logging
import math
from collections.abc import Callable

from fulltilt.engine.memory import PeerOutOfMemoryError
from fulltilt.errors import FulltiltError, describe
from fulltilt.training.batches.order import Position
from fulltilt.training.batches.plan import divide
from fulltilt.training.step.rehearsal import Rehearsal

logger = logging.getLogger(__name__)

RowsOf = Callable[[int], range]  # those that count, for a batch's size


class Shares:
    def __init__(
        self, rehearsal: Rehearsal, most_at_once: int | None, rank: int, workers: int, rows_of: RowsOf = range
    ) -> None:
        self._rehearsal, self._most_at_once, self._rank, self._workers = rehearsal, most_at_once, rank, workers
        self.rows_of = rows_of
        self.splits = 1  # of each micro-batch, since memory ran out
        self._wanted: dict[tuple[int, int], list[range]] = {}

    def divide(self, rows: range, parts: int) -> list[range]:
        """Into fewer parts, if one would be a lone sample that the model cannot take."""
        if parts == 1:
            return [rows]
        return divide(rows, parts, 2 if parts > len(rows) / 2 and self._rehearsal.fails_on_one else 1)

    def micro_batches_of(self, rows: range) -> list[range]:
        return self.divide(rows, math.ceil(len(rows) / (self._most_at_once or len(rows))) * self.splits)

    def shards_of(self, micro_batch: range) -> list[range]:
        return self.divide(micro_batch, self._workers)

    def own_shard_of(self, micro_batch: range) -> range:
        """A worker with no samples still has to answer the others, so it runs the first's, which count for nothing."""
        shards = self.shards_of(micro_batch)
        return shards[self._rank if self._rank < len(shards) else 0]

    def wanted(self, position: Position) -> list[range]:
        if (key := (len(position.request), self.splits)) not in self._wanted:
            rows = self.rows_of(key[0])
            self._wanted[key] = list(map(self.own_shard_of, self.micro_batches_of(rows))) if rows else []
        return self._wanted[key]

    def shrink(self, rows: range, error: Exception) -> None:
        """After memory has run out on these."""

        def largest_shard() -> int:
            return len(self.shards_of(self.micro_batches_of(rows)[0])[0])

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
