"""Shows when each strategy pays: samples per second on 2 workers of one thread, as a multiple of one such worker's.

The workers talk as those of two hosts do. For a slow link, run it in a network namespace whose loopback is throttled.
docs/performance.md has the command.
"""

import argparse
import contextlib
import io
import os
import statistics
import time
from unittest.mock import patch

import torch
from machine import describe_machine, print_row
from networks import NETWORKS, Network
from torch import Tensor
from torch.utils.data import TensorDataset

import fulltilt as ft
from fulltilt.training.reports.progress import ProgressReport
from fulltilt.training.strategies import STRATEGIES
from fulltilt.training.workers import shared_memory

UNTIMED_STEPS, STEPS = 32, 96  # whole rounds of every strategy


class Samples(TensorDataset):
    """Any process but the one that made it waits `delay` seconds for each."""

    def __init__(self, network: Network, delay: float) -> None:
        batch, *sample = network.batch_shape
        super().__init__(torch.randn(32 * batch, *sample), torch.randint(10, (32 * batch,)))
        self.delay, self.maker, self.reads = delay, os.getpid(), 0

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        self.reads += 1  # a Dataset that changes gets no loader processes, which would hide the delay
        if self.delay and os.getpid() != self.maker:
            time.sleep(self.delay)
        return super().__getitem__(index)


def samples_per_second(network: Network, workers: int = 1, strategy: str = "sync", delay: float = 0) -> float:
    readings = []

    def on_step_end(_, training):
        history = training.history
        if len(history.losses) >= UNTIMED_STEPS:
            readings.append((history.samples, time.perf_counter()))

    torch.set_num_threads(workers)
    settings = {"steps": STEPS, "batch_size": network.batch_shape[0], "workers": workers, "strategy": strategy}
    with patch.object(ProgressReport, "on_step_end", on_step_end), contextlib.redirect_stderr(io.StringIO()):
        ft.fit(network.build(), Samples(network, delay), device="cpu", **settings)
    (first, start), (last, end) = readings[0], readings[-1]
    return (last - first) / (end - start)


def speed_ups(network: Network, slowdown: float) -> list[float]:
    alone = samples_per_second(network)
    return [samples_per_second(network, 2, strategy, (slowdown - 1) / alone) / alone for strategy in STRATEGIES]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="+", choices=NETWORKS, metavar="NETWORK", help="from networks.py")
    parser.add_argument("--slowdown", type=float, default=1, help="how many times as long the second worker takes")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    can_share = shared_memory.can_share  # one worker's refusal counts for all
    shared_memory.can_share = lambda rank, gather: can_share(rank, lambda own: gather(False if own is True else own))
    print(describe_machine(), end="\n\n")
    print_row("Network", *STRATEGIES, heading=True)
    for name in options.networks:
        rounds = [speed_ups(NETWORKS[name], options.slowdown) for _ in range(options.rounds)]
        print_row(name, *(f"{statistics.median(gains):.2f}x" for gains in zip(*rounds, strict=True)))


if __name__ == "__main__":
    main()
