"""How many GPUs a job can keep busy.

With several, a step runs without a CUDA graph and has to exchange gradients and statistics. That pays only where each
GPU's shard takes longer to compute than the host takes to launch it, and than the gradients take to travel.
"""

import math
from collections.abc import Callable
from functools import cache

from fulltilt.training.replica import Replica

_FEWEST_LAUNCH_TIMES = 2  # the exchanges are about as many launches again
_LINK_BYTES_PER_SECOND = 20e9  # PCIe 4


def useful_gpus(replica: Replica, most: int) -> int:
    trained_bytes = sum(parameter.nbytes for parameter in replica.trainable())
    with replica.step.precision.autocast():
        return most_with_enough_work(cache(replica.rehearsal.time_for), replica.rows_at_once, trained_bytes, most)


def most_with_enough_work(
    time_for: Callable[[int], tuple[float, float]], rows: int, trained_bytes: int, most: int
) -> int:
    """`time_for` gives the seconds until a forward pass of so many samples is launched, and until it has ended."""
    for count in range(min(most, rows // 2), 1, -1):
        launching, _ = time_for(2)  # a larger shard may fill the queue, and then the host waits too
        _, computing = time_for(math.ceil(rows / count))
        if computing >= max(_FEWEST_LAUNCH_TIMES * launching, trained_bytes / _LINK_BYTES_PER_SECOND):
            return count
    return 1
