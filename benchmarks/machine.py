"""Names the machine, and prints the benchmarks' tables."""

import platform
import re
from pathlib import Path

import torch

from fulltilt.engine import entry, extension


def describe_machine() -> str:
    if reason := entry.unavailable():
        raise SystemExit(f"There is nothing to measure: {reason}.")
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name, family = (re.search(rf"{field}\s*: (.*)", info) for field in ("model name", "cpu family"))
    processor = f"{name[1]} (family {family[1]})" if name and family else platform.processor() or platform.machine()
    return f"{processor}, {torch.get_num_threads()} threads, {extension.kernels.name}, torch {torch.__version__}"


def print_row(*cells: str, heading: bool = False) -> None:
    print("|", " | ".join(cells), "|", flush=True)
    if heading:
        print("| --- |" + " ---: |" * (len(cells) - 1))
