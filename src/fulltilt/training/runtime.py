"""The process-wide state that training depends on: device, threads and random generators."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from fulltilt.engine.tf32 import Float32Settings
from fulltilt.errors import InputError
from fulltilt.hardware.cores import available_cores

_CPU = torch.device("cpu")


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


@dataclass(frozen=True)
class NumericSettings:
    """PyTorch's switches that change results, to pass on to a fresh process."""

    default_dtype: torch.dtype
    deterministic: bool
    only_warns: bool
    cudnn: dict[str, bool]
    float32: Float32Settings

    @classmethod
    def current(cls) -> Self:
        return cls(
            torch.get_default_dtype(),
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
            {name: getattr(torch.backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic")},
            Float32Settings.current(),
        )

    def apply(self) -> None:
        torch.set_default_dtype(self.default_dtype)
        if self.deterministic:
            torch.use_deterministic_algorithms(True, warn_only=self.only_warns)
        for name, value in self.cudnn.items():
            setattr(torch.backends.cudnn, name, value)
        self.float32.apply()


def derived_seed(*parts: object) -> int:
    """A seed that is unrelated to that of any other parts."""
    return int.from_bytes(hashlib.sha256(" ".join(map(str, parts)).encode()).digest()[:4])


def reseed(seed: int, device: torch.device | None = None) -> None:
    """Seed every global generator that a model or a Dataset may draw from."""
    seed %= 2**32
    # The three are one algorithm, so NumPy's would repeat torch's numbers if it had the same seed.
    random.seed(seed)
    np.random.seed(seed ^ 2**31)
    torch.default_generator.manual_seed(seed)
    if device is None or device == _CPU:
        return
    if device.type == "cuda":
        # Through a second handle on the same state. Seeding the generator itself makes cuDNN's recurrent layers build
        # their dropout state again, and wait for the GPU.
        index = torch.cuda.current_device() if device.index is None else device.index
        torch.cuda.default_generators[index].graphsafe_get_state().manual_seed(seed)
    elif device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Reseed, and put the caller's generators back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if on_cpu else [device], device_type="cuda" if on_cpu else device.type):
        reseed(seed)
        if not on_cpu:
            torch.get_device_module(device).manual_seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


class PrivateGenerators:
    """A state of the global generators, and of some others, that moves on only while it is in use."""

    def __init__(self, seed: int, others: list[torch.Generator]) -> None:
        self._generators = [torch.default_generator, *others]
        with seeded(seed, torch.device("cpu")):
            self._state = self._current()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        outside = self._swap(self._state)
        try:
            yield
        finally:
            self._state = self._swap(outside)

    def _current(self) -> tuple[Any, ...]:
        return random.getstate(), np.random.get_state(), [generator.get_state() for generator in self._generators]

    def _swap(self, state: tuple[Any, ...]) -> tuple[Any, ...]:
        before = self._current()
        random.setstate(state[0])
        np.random.set_state(state[1])
        for generator, own in zip(self._generators, state[2], strict=True):
            generator.set_state(own)
        return before
