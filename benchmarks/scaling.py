"""Checks that memory stays flat while batch sizes vary, and that time grows no faster than the batch."""

import random

import psutil
from contestants import Contestant, race
from machine import describe_machine, print_row
from networks import TUNED_ON, Network

STEPS = 2000


def megabytes_over_time(network: Network) -> tuple[float, float]:
    """The most in use during the first and during the last quarter of the steps."""
    contestant, sizes, used = Contestant(network, "TrainStep"), random.Random(0), []
    x, y = contestant.batches[0]
    for _ in range(STEPS):
        size = sizes.randint(2, len(x))
        contestant.step(x[:size], y[:size])
        used.append(psutil.Process().memory_info().rss / 1e6)
    return max(used[: STEPS // 4]), max(used[-STEPS // 4 :])


def main() -> None:
    print(describe_machine(), end="\n\n")
    print_row("Network", "MB, first quarter", "MB, last quarter", heading=True)
    for name in ("deep-mnist", "speech-m5", "mobilenet"):
        print_row(name, *(f"{used:.0f}" for used in megabytes_over_time(TUNED_ON[name])))
    print()
    print_row("Network", "Time for ten times the batch", heading=True)
    for name, network in TUNED_ON.items():
        batch, *sample = network.batch_shape
        larger = Network(network.build, (10 * batch, *sample))
        usual, tenfold = race([Contestant(each, "TrainStep") for each in (network, larger)])
        print_row(name, f"{tenfold / usual:.1f}x")


if __name__ == "__main__":
    main()
