"""Trains with each strategy on two workers, as whole commands. With --kills, kills and resumes one run instead."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from machine import describe_machine, print_row

SETTINGS = {
    "1 worker, 1 thread": ["--threads", 1],
    "1 worker, all threads": [],
    **{name: ["--workers", 2, "--strategy", name] for name in ("sync", "local-sgd", "hogwild", "parameter-server")},
}


def train(flags: list[object], out: Path, seconds: float | None = None) -> float:
    """How long it took. It is killed after `seconds`."""
    start, command = time.perf_counter(), [sys.executable, "-m", "fulltilt", "train", *flags, "--out", out, "--resume"]
    subprocess.run(list(map(str, command)), check=True, capture_output=True, timeout=seconds)
    return time.perf_counter() - start


def survives_kills(flags: list[object], scratch: Path, kills: int) -> bool:
    """Each kill comes at a random moment, up to a fair share of the training after the time that starting takes."""
    whole, start = train(flags, scratch / "unbroken"), train(flags, scratch / "unbroken")
    moments = random.Random(0)
    for kill in range(kills):
        try:
            train(flags, scratch / "killed", moments.uniform(0.7 * start, start + 1.5 * whole / kills))
        except subprocess.TimeoutExpired:
            newest = max((scratch / "killed").glob("checkpoints/*.safetensors"), default=None)
            print(f"kill {kill + 1}: {newest and newest.stem}", flush=True)
        else:
            raise SystemExit(f"The run ended after {kill} kills. Give it more steps.")
    train(flags, scratch / "killed")
    return len({(scratch / run / "weights.safetensors").read_bytes() for run in ("killed", "unbroken")}) == 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to `fulltilt train`.")
    parser.add_argument("--kills", type=int, help="only kill and resume, this many times")
    options, flags = parser.parse_known_args()
    print(describe_machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as scratch:
        if options.kills:
            if not survives_kills(flags, Path(scratch), options.kills):
                raise SystemExit("The weights differ from the unbroken run's.")
            print("The weights have the same bits as the unbroken run's.")
            return
        print_row("Setting", "Seconds", "Test accuracy", heading=True)
        for name, setting in SETTINGS.items():
            seconds = train([*flags, *setting], Path(scratch, name))
            score = json.loads(Path(scratch, name, "run.json").read_text())["scores"]["test"]
            print_row(name, f"{seconds:.0f}", f"{score['accuracy']:.2%}")


if __name__ == "__main__":
    main()
