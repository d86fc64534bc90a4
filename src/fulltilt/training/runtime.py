"""The process-wide state that training depends on: device, threads and random generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from fulltilt.errors import InputError
from fulltilt.hardware.cores import available_cores


def choose_device(name: str | torch.device) -> torch.device:
    """The device of that name; for "auto", the accelerator that PyTorch can use, or else the CPU."""
    accelerator = None if str(name) == "cpu" else torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return accelerator or torch.device("cpu")
    present = ["cpu"]
    if accelerator is not None:
        present += [accelerator.type, *(f"{accelerator.type}:{i}" for i in range(torch.accelerator.device_count()))]
    if str(name) not in present:
        raise InputError(f"PyTorch has no device {str(name)!r} here. Choose from: auto, {', '.join(present)}.")
    return torch.device(name)


@contextmanager
def thread_count(threads: int | None = None) -> Iterator[int]:
    """Run on `threads` threads; by default on PyTorch's setting, cut down to the cores available."""
    before = torch.get_num_threads()
    threads = threads or min(before, available_cores())
    if threads == before:
        yield threads
        return
    torch.set_num_threads(threads)
    try:
        yield threads
    finally:
        torch.set_num_threads(before)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed every global generator that a model or a Dataset may draw from, and put the caller's back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if on_cpu else [device], device_type="cuda" if on_cpu else device.type):
        random.seed(seed)
        np.random.seed(seed)
        if on_cpu:
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
