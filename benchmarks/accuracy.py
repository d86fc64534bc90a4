"""Times the whole `fulltilt train` command on each data set, with an empty cache, and prints its score.

A table without a test split is divided anew for each seed, with a fifth for the test. That needs pandas.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from machine import describe_machine, print_row

HUB_CACHE = os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface"))


def run(*command: object, **variables: str) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=os.environ | variables)
    return sys.exit(done.stderr) if done.returncode else done.stdout


def train(data: Path, *flags: object, python: str = sys.executable) -> tuple[dict[str, Any], float]:
    """The run's scores, and the command's seconds."""
    with tempfile.TemporaryDirectory() as scratch:
        caches, started = {"XDG_CACHE_HOME": scratch, "HF_HOME": HUB_CACHE}, time.perf_counter()
        run(python, "-m", "fulltilt", "train", data, "--out", f"{scratch}/run", *flags, **caches)
        seconds = time.perf_counter() - started
        return json.loads(Path(scratch, "run", "run.json").read_text())["scores"], seconds


def divided(table: Path, label: str, seed: int, folder: Path) -> Path:
    """No training row equals a test row, since a model that learns by heart would gain from those."""
    import pandas

    rows = pandas.read_csv(table, sep=None, engine="python")
    test = rows.sample(frac=0.2, random_state=seed)
    inputs = pandas.util.hash_pandas_object(rows.drop(columns=label), index=False)
    rows[~inputs.isin(inputs[test.index])].to_csv(folder / "train.csv", index=False)
    test.to_csv(folder / "test.csv", index=False)
    return folder


def measure(given: Path, seed: int, options: argparse.Namespace, flags: list[str]) -> dict[str, float]:
    found, labelled = {}, ["--label", options.label] if options.label else []
    has_rival = bool(options.beside) and seed < (options.seeds_beside or options.seeds)
    with tempfile.TemporaryDirectory() as scratch:
        data = divided(given, options.label, seed, Path(scratch)) if given.suffix == ".csv" else given
        for whose, python in [("", sys.executable), ("Beside: ", options.beside)][: 1 + has_rival]:
            scores, seconds = train(data, "--seed", seed, *labelled, *flags, python=python)
            figures = scores.get(options.scored) or scores["val"]
            found |= {f"{whose}Score, %": 100 * figures.get("accuracy", figures.get("r2")), f"{whose}Seconds": seconds}
            if not whose:
                found["Calibration error, %"] = 100 * figures.get("calibration_error", float("nan"))
        if options.peers:
            peer = run(options.peers, Path(__file__).with_name("peers.py"), data, "--seed", seed, *labelled)
            found["Peer's score, %"] = 100 * float(peer)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags, given as --flag=value, go to `train`.")
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--label", help="A table's column to predict.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--scored", choices=["test", "val"], default="test")
    parser.add_argument("--beside", metavar="PYTHON", help="Take turns with the release that this Python has.")
    parser.add_argument("--seeds-beside", type=int, help="Fewer seeds for that one, if it is slow.")
    parser.add_argument("--peers", metavar="PYTHON", help="Run peers.py too, with this Python.")
    options, flags = parser.parse_known_args()
    print(describe_machine(), end="\n\n")
    for data in options.data:
        results = [measure(data, seed, options, flags) for seed in range(options.seeds)]
        if data == options.data[0]:
            print_row("Data", *results[0], "Each seed's score", heading=True)
        means = (f"{statistics.mean(each[name] for each in results if name in each):.2f}" for name in results[0])
        print_row(data.name, *means, ", ".join(f"{each['Score, %']:.2f}" for each in results))


if __name__ == "__main__":
    main()
