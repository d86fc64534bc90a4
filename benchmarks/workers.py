"""Times a synchronous step of `fit` on 2 workers of one thread beside one worker's, and estimates it for more workers.

A shared machine's speed drifts, so the contestants take turns within one job:
every few steps, the first worker trains a second model alone, with `TrainStep`, while the other one sleeps.
"""

import argparse
import contextlib
import io
import time
from collections import Counter
from unittest.mock import patch

import numpy as np
import torch
from contestants import Contestant
from machine import describe_machine, print_row
from networks import NETWORKS, Network

import fulltilt as ft
from fulltilt.training.loop import Loop
from fulltilt.training.workers.process_group import ProcessGroup

STEPS_PER_TURN = 4  # the first is not timed, since it inherits the caches or, for the workers, a head start
SMALL_MESSAGE_BYTES, BUCKETS = 8232, 3  # between hosts
LINKS = {"10 Gbit/s, 50 µs": (10e9 / 8, 50e-6), "100 Gbit/s, 10 µs": (100e9 / 8, 10e-6)}


def measure(network: Network, rounds: int) -> tuple[np.ndarray, Counter[str]]:
    """For each round, the mean seconds of a step on 2 workers, on 1 thread and on 2; and what a worker sends in one."""
    batch, *sample = network.batch_shape
    alone = Contestant(network, "TrainStep")
    data = torch.randn(8 * batch, *sample), torch.randint(10, (8 * batch,))
    ends, found, sent, sent_by_step = [], [], Counter(), []
    swap, train, model = ProcessGroup._swap, Loop._train, network.build()

    def timed_step(loop, *arguments):
        """A callback would not do: ours hear of quick steps in bunches, and a user's makes the gradients whole."""
        train(loop, *arguments)
        ends.append(time.perf_counter())
        sent_by_step.append(sent.copy())
        if len(ends) % STEPS_PER_TURN == 0 and loop.training.rank == 0:
            found.append([np.diff(ends[-STEPS_PER_TURN:]).mean(), seconds_alone(1), seconds_alone(2)])
            torch.set_num_threads(1)

    def seconds_alone(threads):
        torch.set_num_threads(threads)
        alone.run(STEPS_PER_TURN)
        return np.mean(alone.seconds[1 - STEPS_PER_TURN :])

    def counted_swap(*arguments):
        sent["small"] += 1
        return swap(*arguments)

    with (
        patch.object(Loop, "_train", timed_step),
        patch.object(ProcessGroup, "_swap", counted_swap),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        torch.set_num_threads(2)
        # A round to warm up, and one step more, since the last is followed by a check.
        steps = (rounds + 1) * STEPS_PER_TURN + 1
        ft.fit(model, data, steps=steps, batch_size=batch, device="cpu", workers=2)
    return np.array(found[1:]), sent_by_step[-3] - sent_by_step[-4] + Counter(
        bytes=sum(p.nbytes for p in model.parameters())
    )


def estimated_speed_up(step: float, sent: Counter[str], workers: int, rate: float, latency: float) -> float:
    """In samples per second, with a whole batch for each worker, ring collectives and no overlap."""
    hops = (workers - 1) * (sent["small"] + 2 * BUCKETS)
    traffic = (workers - 1) * (2 * sent["bytes"] / workers + sent["small"] * SMALL_MESSAGE_BYTES)
    return workers * step / (step + hops * latency + traffic / rate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=["vgg", "resnet18", "deep-mnist"], help="from networks.py")
    parser.add_argument("--rounds", type=int, default=25)
    options = parser.parse_args()
    print(describe_machine(), end="\n\n")
    measured = {}
    columns = "1 worker, ms", "2 workers, ms", "Speed-up", "1 worker of 2 threads", "Small messages", "Gradients"
    print_row("Network", *columns, heading=True)
    for name in options.networks:
        rounds, sent = measure(NETWORKS[name], options.rounds)
        two, one, _ = np.median(rounds, 0)
        gains = (np.percentile(rounds[:, 1] / rounds[:, column], [50, 25, 75]) for column in (0, 2))
        spreads = ["{:.2f}x ({:.2f}-{:.2f})".format(*gain) for gain in gains]
        measured[name] = one, sent
        gradients = f"{sent['bytes'] / 1e6:.1f} MB"
        print_row(name, f"{one * 1e3:.1f}", f"{two * 1e3:.1f}", *spreads, str(sent["small"]), gradients)

    print("\nEstimates, not measurements:\n")
    cases = [(workers, link) for link in LINKS for workers in (8, 64)]
    print_row("Network", *(f"{workers} workers, {link}" for workers, link in cases), heading=True)
    for name, (step, sent) in measured.items():
        print_row(name, *(f"{estimated_speed_up(step, sent, workers, *LINKS[link]):.1f}x" for workers, link in cases))


if __name__ == "__main__":
    main()
