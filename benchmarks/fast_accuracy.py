"""Runs `fulltilt train` in float32 and in the precision "fast", with several seeds, and prints the test accuracies."""

import argparse
import contextlib
import io
import json
import statistics
import tempfile
from pathlib import Path

from machine import describe_machine, print_row

from fulltilt.cli.app import app

PRECISIONS = ("float32", "fast")


def accuracy_of(data: Path, *flags: str) -> float:
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        app(["train", str(data), f"--out={scratch}/run", "--device=cpu", *flags], standalone_mode=False)
        return json.loads(Path(scratch, "run", "run.json").read_text())["scores"]["test"]["accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags, given as --flag=value, go to `train`.")
    parser.add_argument("data", nargs="+", type=Path, help="data sets that have a test split")
    parser.add_argument("--seeds", type=int, default=3)
    options, flags = parser.parse_known_args()
    print(describe_machine(), end="\n\n")
    print_row("Data", *(f"{name}, {what}" for name in PRECISIONS for what in ("mean", "each seed")), heading=True)
    for data in options.data:
        cells = []
        for name in PRECISIONS:
            found = [accuracy_of(data, f"--precision={name}", f"--seed={s}", *flags) for s in range(options.seeds)]
            cells += [f"{statistics.mean(found):.2%}", ", ".join(f"{100 * value:.2f}" for value in found)]
        print_row(data.name, *cells)


if __name__ == "__main__":
    main()
