"""Times TrainStep on the CPU against tuned PyTorch, from one thread to all cores."""

import argparse

import torch
from contestants import Contestant, race
from machine import describe_machine, print_row
from networks import NETWORKS

from fulltilt.hardware.cores import available_cores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "networks", nargs="*", default=["deep-mnist", "resnet20", "transformer"], help="from networks.py"
    )
    options, cores = parser.parse_args(), available_cores()
    torch.set_num_threads(cores)
    print(describe_machine(), end="\n\n")
    print_row("Network", "Threads", "Tuned, ms", "TrainStep, ms", "Over tuned", "Over one thread", heading=True)
    for name in options.networks:
        on_one = None
        for threads in sorted({cores, *(1 << power for power in range(cores.bit_length()))}):
            torch.set_num_threads(threads)
            tuned, ours = race([Contestant(NETWORKS[name], way) for way in ("tuned", "TrainStep")], seconds=1)
            on_one = on_one or ours
            print_row(
                name, str(threads), f"{tuned:.1f}", f"{ours:.1f}", f"{tuned / ours:.2f}x", f"{on_one / ours:.1f}x"
            )


if __name__ == "__main__":
    main()
