"""Runs `fulltilt train` with its default settings on each data set given, and prints its accuracy and time."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags, given as --flag=value, go to `train`.")
    parser.add_argument("data", nargs="+", type=Path)
    options, flags = parser.parse_known_args()
    print("| Data | Accuracy | Scored on | Whole command, s | Waiting for data |\n| --- | ---: | --- | ---: | ---: |")
    for data in options.data:
        with tempfile.TemporaryDirectory() as scratch:
            command = [sys.executable, "-m", "fulltilt", "train", str(data), "--out", f"{scratch}/run", *flags]
            start = time.perf_counter()
            done = subprocess.run(command, capture_output=True, text=True)
            seconds = time.perf_counter() - start
            if done.returncode:
                sys.exit(done.stderr)
            scores = json.loads(Path(scratch, "run", "run.json").read_text())["scores"]
        split = "test" if "test" in scores else "val"
        scored = f"{scores[split]['samples']:,} {'test' if split == 'test' else 'held out'}"
        (waiting,) = re.findall(r"data +[\d.]+ s \((\d+%)\)", done.stdout)
        print(f"| {data.name} | {scores[split]['accuracy']:.1%} | {scored} | {seconds:.0f} | {waiting} |", flush=True)


if __name__ == "__main__":
    main()
