"""The other workers, as a layer or a loss sees them in the middle of a step."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fulltilt.engine.sharding.shard import Doubles
from fulltilt.training.workers.process_group import ProcessGroup, Topic


@dataclass(frozen=True)
class GroupPeers:
    """An idle worker runs another's samples only to keep in step, so it adds nothing."""

    group: ProcessGroup
    topic: Topic
    is_idle: bool

    def all_reduce(self, values: Doubles) -> Doubles:
        return self.group.all_reduce(np.zeros_like(values) if self.is_idle else values, self.topic)

    def all_reduce_tensor(self, values: Tensor) -> Tensor:
        return self.group.all_reduce_tensor(values.zero_() if self.is_idle else values, self.topic)

    def all_gather_rows(self, row: Tensor) -> Tensor:
        rows = row.new_zeros(self.group.size, len(row))
        rows[self.group.rank] = row
        return self.group.all_reduce_tensor(rows, self.topic)
