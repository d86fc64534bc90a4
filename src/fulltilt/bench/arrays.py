"""Matrix products and bandwidth, on PyTorch's devices and on those that only have device arrays."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fulltilt.bench.timing import Task, WrongResultError, seconds_for
from fulltilt.compute.array import gather, to_device
from fulltilt.compute.devices import backend_for
from fulltilt.errors import InputError

STREAMED_BYTES = 128 << 20  # in each of three arrays, which is more than a cache holds

_SMALLEST_SIDE, _LARGEST_SIDE = 256, 8192
_SECONDS_TO_FILL_A_DEVICE = 0.02
_CHECKED_ROWS = 8


class Arrays(ABC):
    """What is needed of a library, beside `@`."""

    @abstractmethod
    def upload(self, values: NDArray[Any]) -> Any: ...

    @abstractmethod
    def download(self, array: Any) -> NDArray[Any]: ...

    @abstractmethod
    def adder(self, first: Any, second: Any) -> Callable[[], Any]: ...

    @abstractmethod
    def wait(self) -> None: ...


class TorchArrays(Arrays):
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def upload(self, values: NDArray[Any]) -> torch.Tensor:
        try:
            return torch.from_numpy(values).to(self._device)
        except TypeError:
            raise InputError(f"{self._device} has no {values.dtype}.") from None

    def download(self, array: torch.Tensor) -> NDArray[Any]:
        return array.cpu().numpy()

    def adder(self, first: torch.Tensor, second: torch.Tensor) -> Callable[[], Any]:
        return partial(torch.add, first, second, out=torch.empty_like(first))

    def wait(self) -> None:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)


class DeviceArrays(Arrays):
    def __init__(self, device: str) -> None:
        self._device = device

    def upload(self, values: NDArray[Any]) -> Any:
        return to_device(values, self._device)

    def download(self, array: Any) -> NDArray[Any]:
        return gather(array)

    def adder(self, first: Any, second: Any) -> Callable[[], Any]:
        def add() -> Any:
            total = first + second
            self.wait()  # or the results that are still queued could fill the device
            return total

        return add

    def wait(self) -> None:
        backend_for(self._device).synchronize()


def array_tasks(arrays: Arrays, *, is_host: bool, memory_bytes: int | None) -> dict[str, Callable[[], Task]]:
    """For each name, what checks the result and then gives the task."""
    size = min(STREAMED_BYTES, (memory_bytes or 2**40) // 16) // 4
    values = np.random.default_rng(0).random(size, np.float32)
    tasks: dict[str, Callable[[], Task]] = {
        "matmul float32": partial(_product, arrays, np.float32, memory_bytes),
        "matmul float64": partial(_product, arrays, np.float64, memory_bytes),
        "memory": partial(_memory, arrays, values),
    }
    if not is_host:
        tasks["transfer to device"] = partial(_transfer, arrays, values, to_host=False)
        tasks["transfer to host"] = partial(_transfer, arrays, values, to_host=True)
    return tasks


def _product(arrays: Arrays, dtype: type[np.float32 | np.float64], memory_bytes: int | None) -> Task:
    """Of square matrices, doubled in size until the device has enough to do."""
    side, random = _SMALLEST_SIDE, np.random.default_rng(0)
    while True:
        left, right = (random.standard_normal((side, side), dtype) for _ in range(2))
        run = partial(lambda first, second: first @ second, arrays.upload(left), arrays.upload(right))
        rows = random.choice(side, _CHECKED_ROWS)
        # Without NumPy's BLAS, whose threads would keep spinning into the measurement.
        expected = np.einsum("ik,kj->ij", left[rows], right, dtype=np.float64)
        error = np.abs(arrays.download(run())[rows] - expected).max() / np.abs(expected).max()
        if not error < 200 * np.finfo(dtype).eps:
            raise WrongResultError(f"The product of {side}x{side} matrices is off by {error:.1e}.")
        has_room = side < _LARGEST_SIDE and 64 * left.nbytes < (memory_bytes or 2**40)
        if not has_room or seconds_for(run, arrays.wait) > _SECONDS_TO_FILL_A_DEVICE:
            return Task(run, 2 * side**3 / 1e9, "GFLOP/s")
        side *= 2


def _memory(arrays: Arrays, values: NDArray[Any]) -> Task:
    add = arrays.adder(arrays.upload(values), arrays.upload(values + 1))
    if not np.array_equal(arrays.download(add()), values + (values + 1)):
        raise WrongResultError("The sum of two arrays is wrong.")
    return Task(add, 3 * values.nbytes / 1e9, "GB/s")


def _transfer(arrays: Arrays, values: NDArray[Any], *, to_host: bool) -> Task:
    there = arrays.upload(values)
    if not np.array_equal(arrays.download(there), values):
        raise WrongResultError("An array came back changed.")
    run = partial(arrays.download, there) if to_host else partial(arrays.upload, values)
    return Task(run, values.nbytes / 1e9, "GB/s")
