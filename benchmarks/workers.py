"""Times a synchronous step of `fit` on 1 and on 2 workers of one thread, and estimates it for more.

The contestants take turns, since a shared machine's speed drifts. The goal for vgg is 1.6 times as fast on two.
"""

import argparse
import contextlib
import io
import statistics
import time
from collections import Counter
from unittest.mock import patch

import numpy as np
import torch
from machine import describe_machine, print_row
from networks import NETWORKS, Network

import fulltilt as ft
from fulltilt.training.progress import ProgressReport
from fulltilt.training.workers.team import Team

WARM_UP, STEPS = 4, 20
LINKS = {"10 Gbit/s, 50 µs": (10e9 / 8, 50e-6), "100 Gbit/s, 10 µs": (100e9 / 8, 10e-6)}


def run(network: Network, workers: int, threads: int) -> tuple[float, Counter[str]]:
    """The mean seconds for a step, and what the first worker sent in one."""
    batch, *sample = network.batch_shape
    torch.manual_seed(0)
    torch.set_num_threads(workers * threads)
    data = torch.randn(8 * batch, *sample), torch.randint(10, (8 * batch,))
    ends, sent, sent_by_step = [], Counter(), []
    swap, start_sum = Team._swap, Team.start_sum

    def after_round(*_):
        ends.append(time.perf_counter())
        sent_by_step.append(sent.copy())

    def counted_swap(*arguments):
        sent["small"] += 1
        return swap(*arguments)

    def counted_sum(team, values):
        sent.update(large=1, bytes=values.nbytes)
        return start_sum(team, values)

    with (
        patch.object(ProgressReport, "after_round", after_round),
        patch.multiple(Team, _swap=counted_swap, start_sum=counted_sum),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        # One step more, since the last is followed by a check.
        ft.fit(network.build(), data, steps=WARM_UP + STEPS + 1, batch_size=batch, device="cpu", workers=workers)
    return float(np.diff(ends[WARM_UP - 1 : -1]).mean()), sent_by_step[1] - sent_by_step[0]


def estimated_speed_up(step: float, sent: Counter[str], workers: int, rate: float, latency: float) -> float:
    """In samples per second, with a whole batch for each worker, ring collectives and no overlap."""
    hops = (workers - 1) * (sent["small"] + 2 * sent["large"])
    traffic = (workers - 1) * (2 * sent["bytes"] / workers + sent["small"] * 8216)
    return workers * step / (step + hops * latency + traffic / rate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=["vgg", "resnet18", "deep-mnist"], help="from networks.py")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(describe_machine(), end="\n\n")
    settings, measured = [(1, 1), (2, 1), (1, 2)], {}
    columns = "1 worker, ms", "2 workers, ms", "Speed-up", "1 worker of 2 threads", "Small messages", "Gradients"
    print_row("Network", *columns, heading=True)
    for name in options.networks:
        rounds = [[run(NETWORKS[name], *setting) for setting in settings] for _ in range(options.rounds)]
        one, two, _ = (statistics.median(seconds for seconds, _ in column) for column in zip(*rounds, strict=True))
        gains = [sorted(each[0][0] / each[column][0] for each in rounds) for column in (1, 2)]
        spreads = [f"{statistics.median(gain):.2f}x ({gain[0]:.2f}-{gain[-1]:.2f})" for gain in gains]
        _, sent = measured[name] = one, rounds[0][1][1]
        gradients = f"{sent['bytes'] / 1e6:.1f} MB in {sent['large']}"
        print_row(name, f"{one * 1e3:.1f}", f"{two * 1e3:.1f}", *spreads, str(sent["small"]), gradients)

    print("\nEstimates, not measurements:\n")
    cases = [(workers, link) for link in LINKS for workers in (8, 64)]
    print_row("Network", *(f"{workers} workers, {link}" for workers, link in cases), heading=True)
    for name, (step, sent) in measured.items():
        print_row(name, *(f"{estimated_speed_up(step, sent, workers, *LINKS[link]):.1f}x" for workers, link in cases))


if __name__ == "__main__":
    main()
