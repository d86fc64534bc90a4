"""Times a training step while another program keeps one core busy, beside the same step on one thread."""

import argparse
import statistics
import subprocess
import sys

import torch
from contestants import Contestant
from machine import describe_machine, print_row
from networks import NETWORKS

from fulltilt.hardware.cores import available_cores

ROUNDS, SECONDS_IN_A_ROUND = 3, 1.5


def mean_milliseconds(contestant: Contestant, threads: int) -> float:
    """The mean, since a median would hide the steps that wait."""
    torch.set_num_threads(threads)
    first = len(contestant.seconds)
    while sum(contestant.seconds[first:]) < SECONDS_IN_A_ROUND:
        contestant.run(1)
    return 1e3 * statistics.mean(contestant.seconds[first:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=["deep-mnist", "resnet18"], help="from networks.py")
    options, cores = parser.parse_args(), available_cores()
    print(describe_machine(), end="\n\n")
    print_row("Network", "Way", "One thread, ms", "All threads, ms", "Ratio", heading=True)
    for name in options.networks:
        for way in ("TrainStep", "tuned"):
            (contestant := Contestant(NETWORKS[name], way)).run(3)
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
                try:
                    rounds = [[mean_milliseconds(contestant, each) for each in (1, cores)] for _ in range(ROUNDS)]
                finally:
                    other.kill()
            one, every = map(statistics.mean, zip(*rounds, strict=True))
            print_row(name, way, f"{one:.0f}", f"{every:.0f}", f"{every / one:.2f}")


if __name__ == "__main__":
    main()
