"""Times reading large CSV files against pandas, each in a fresh process, and measures the memory that it adds.

The goals are twice pandas' time on a million rows, three times the file's size in memory, and eleven times
the time for ten times the rows. It needs pandas.
"""

import argparse
import multiprocessing
import re
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

SHAPES = [(100_000, 20), (1_000_000, 20), (200, 20_000)]


def write_table(path: Path, rows: int, columns: int) -> None:
    dice = np.random.default_rng(0)
    values = np.c_[dice.normal(size=(rows, columns)), dice.integers(3, size=rows)]
    header = ",".join([*(f"x{place}" for place in range(columns)), "label"])
    np.savetxt(path, values, ["%.6f"] * columns + ["%d"], ",", header=header, comments="")


def peak_bytes() -> int:
    """Unlike getrusage, this does not count the process that started this one."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def read(way: str, path: Path) -> tuple[float, int]:
    import pandas

    from fulltilt.data.hints import Hints
    from fulltilt.kinds.reading import read_to_train

    before, started = peak_bytes(), time.perf_counter()
    pandas.read_csv(path) if way == "pandas" else read_to_train(path, Hints())
    return time.perf_counter() - started, peak_bytes() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print("| Table | File, MB | pandas, s | fulltilt, s | Time, of pandas' | Added memory, of the file |")
    print("| --- |" + " ---: |" * 5)
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        for rows, columns in SHAPES:
            write_table(path := Path(folder, "table.csv"), rows, columns)
            found = [[pool.apply(read, (way, path)) for way in ("pandas", "fulltilt")] for _ in range(rounds)]
            theirs, ours = (statistics.median(each[way][0] for each in found) for way in range(2))
            size, added = path.stat().st_size, max(each[1][1] for each in found)
            figures = f"{size / 1e6:.0f} | {theirs:.2f} | {ours:.2f} | {ours / theirs:.1f}x | {added / size:.1f}x"
            print(f"| {rows:,} x {columns:,} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
