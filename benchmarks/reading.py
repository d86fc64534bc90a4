"""Time and memory of reading a folder, and ten times as many files. Linux only.

python benchmarks/reading.py [FILES]
"""

import importlib
import io
import os
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image

from fulltilt.data.hints import Hints
from fulltilt.kinds.reading import read_to_train

CLASSES = 10
REPEATS = 3


def photo(random: np.random.Generator) -> bytes:
    Image.fromarray(random.integers(0, 256, (24, 32, 3), np.uint8)).resize((320, 240)).save(
        file := io.BytesIO(), "JPEG"
    )
    return file.getvalue()


def clip(random: np.random.Generator) -> bytes:
    soundfile.write(file := io.BytesIO(), random.normal(0, 0.1, 8000), 8000, format="WAV")
    return file.getvalue()


def anonymous_megabytes() -> float:
    """Resident memory that no file backs."""
    return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) * 1024 / 1e6


def measure(folder: Path) -> tuple[float, float, float, float]:
    """Seconds for the first and the second read, peak memory up to a pass over every sample, and the decoded size."""
    for module in ("fulltilt.kinds.image.encoding", "fulltilt.kinds.audio.encoding"):
        importlib.import_module(module)  # a fixed cost would flatter the ratio
    readings, done = [], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            readings.append(anonymous_megabytes())

    threading.Thread(target=watch, daemon=True).start()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        seconds = []
        for _ in range(2):
            start = time.perf_counter()
            train = read_to_train(folder, Hints()).splits["train"]
            seconds.append(time.perf_counter() - start)
        for first in range(0, len(train), 64):
            train.take(slice(first, first + 64))
        done.set()
        return *seconds, max([*readings, anonymous_megabytes()]), train.inputs.nbytes / 1e6


def main() -> None:
    files = int(sys.argv[1]) if len(sys.argv) > 1 else 500
    print("| Files | First read, s | Cached, s | Peak memory, MB | Decoded, MB |\n| --- |" + " ---: |" * 4)
    for name, suffix, make in [("JPEGs of 320x240", "jpg", photo), ("WAVs of 1 s at 8 kHz", "wav", clip)]:
        contents = [make(np.random.default_rng(seed)) for seed in range(CLASSES)]
        for count in (files, 10 * files):
            with tempfile.TemporaryDirectory() as folder:
                for index in range(count):
                    path = Path(folder, str(index % CLASSES), f"{index}.{suffix}")
                    path.parent.mkdir(exist_ok=True)
                    path.write_bytes(contents[index % CLASSES])
                with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
                    runs = list(fresh.map(measure, [Path(folder)] * REPEATS))
            first, second, memory, decoded = map(statistics.median, zip(*runs, strict=True))
            print(f"| {count:,} {name} | {first:.2f} | {second:.2f} | {memory:.0f} | {decoded:.0f} |", flush=True)


if __name__ == "__main__":
    main()
