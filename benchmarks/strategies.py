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

from fulltilt.training.strategies import STRATEGIES

STEPS_PER_CHECKPOINT = 5
SETTINGS = {
    "1 worker, 1 thread": ["--threads", 1],
    "1 worker, all threads": [],
    **{name: ["--workers", 2, "--strategy", name] for name in STRATEGIES},
}


def command(flags: list[object], out: Path) -> list[str]:
    return list(
        map(str, [sys.executable, "-m", "fulltilt", "train", *flags, "--precision=float32", "--out", out, "--resume"])
    )


def train(flags: list[object], out: Path) -> float:
    """How long it took."""
    start = time.perf_counter()
    subprocess.run(command(flags, out), check=True, capture_output=True)
    return time.perf_counter() - start


def saved_step(run: Path) -> int:
    return max((int(path.stem.removeprefix("step-")) for path in run.glob("checkpoints/step-*.safetensors")), default=0)


def survives_kills(flags: list[object], scratch: Path, kills: int) -> bool:
    """Each kill waits for a new checkpoint, then for a random time, so that they spread over the run on any machine."""
    flags = [*flags, "--checkpoint-every", STEPS_PER_CHECKPOINT]
    unbroken, killed, moments = scratch / "unbroken", scratch / "killed", random.Random(0)
    seconds = train(flags, unbroken)
    for kill in range(kills):
        before = saved_step(killed)
        with subprocess.Popen(command(flags, killed), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            while saved_step(killed) == before and process.poll() is None:
                time.sleep(0.01)
            time.sleep(moments.uniform(0, seconds / kills / 2))
            process.kill()
        if process.returncode >= 0 or saved_step(killed) == saved_step(unbroken):
            raise SystemExit(f"The run ended with status {process.returncode} after {kill} kills. Give it more steps.")
        print(f"kill {kill + 1}: the newest checkpoint is of step {saved_step(killed)}", flush=True)
    train(flags, killed)
    return len({(run / "weights.safetensors").read_bytes() for run in (killed, unbroken)}) == 1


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
