"""NVIDIA GPUs, through CuPy and cuBLAS."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fulltilt.compute.backends.base import Backend, Device, Native, Shape, unusable_tensor
from fulltilt.errors import InputError, describe


class CudaBackend(Backend):
    """All work goes on torch's current stream, so it is ordered with torch's own, and nobody has to wait."""

    kind = "cuda"

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.index = int(device.id.partition(":")[2])
        self.cupy: Any = import_module("cupy")
        self._streams: dict[int, Any] = {0: self.cupy.cuda.Stream.null}

    @staticmethod
    def find() -> list[Device]:
        try:
            runtime = import_module("cupy").cuda.runtime
        except Exception as error:
            raise InputError(
                f"CUDA devices need CuPy ({describe(error)}). Run: pip install {_cupy_package()}, or choose 'cpu'."
            ) from error
        try:
            cards = [runtime.getDeviceProperties(index) for index in range(runtime.getDeviceCount())]
        except Exception as error:
            raise InputError(
                f"CuPy sees no NVIDIA GPU ({describe(error)}). Install or update NVIDIA's driver, or choose 'cpu'."
            ) from error
        return [
            Device(f"cuda:{index}", card["name"].decode(errors="replace"), card["totalGlobalMem"])
            for index, card in enumerate(cards)
        ]

    @contextmanager
    def current(self) -> Iterator[Any]:
        """Makes this device and torch's stream on it current for CuPy. Gives the stream."""
        with self.cupy.cuda.Device(self.index), self._torch_stream() as stream:
            yield stream

    def _torch_stream(self) -> Any:
        torch = sys.modules.get("torch")
        handle = torch.cuda.current_stream(self.index).cuda_stream if torch and torch.cuda.is_initialized() else 0
        if handle not in self._streams:
            self._streams[handle] = self.cupy.cuda.Stream.from_external(_ForeignStream(handle))
        return self._streams[handle]

    @contextmanager
    def _computing(self) -> Iterator[None]:
        """CuPy loads NVRTC and cuBLAS on first use, so this is where a missing one shows."""
        try:
            with self.current():
                yield
        except (ImportError, RuntimeError) as error:
            if not isinstance(error, ImportError) and "NotFound" not in type(error).__name__:
                raise
            raise InputError(
                f"CuPy lacks a CUDA library ({describe(error)}). Run: pip install '{_cupy_package()}[ctk]'"
            ) from error

    def _copy_in(self, dense: NDArray[Any]) -> Native:
        with self.current():
            return self.cupy.array(dense, order="C", blocking=True)

    def download(self, native: Native) -> NDArray[Any]:
        with self._computing():
            return np.asarray(self.cupy.asnumpy(native, order="C"))

    def adopt(self, tensor: Any) -> Native | None:
        if not tensor.is_cuda or tensor.device.index != self.index:
            return None
        try:
            with self.current():
                native = self.cupy.from_dlpack(tensor.detach())
        except (BufferError, RuntimeError, TypeError) as error:
            raise unusable_tensor(tensor, error) from error
        self.require(native.dtype)
        return native

    def synchronize(self) -> None:
        with self.current() as stream:
            stream.synchronize()

    def versions(self) -> dict[str, str]:
        runtime = self.cupy.cuda.runtime
        numbers = {"cuda": runtime.runtimeGetVersion(), "cuda driver": runtime.driverGetVersion()}
        dotted = {name: f"{number // 1000}.{number % 1000 // 10}" for name, number in numbers.items()}
        return super().versions() | {"cupy": self.cupy.__version__} | dotted

    def contiguous(self, native: Native) -> Native:
        with self._computing():
            return self.cupy.asarray(native, order="C")

    def apply(self, ufunc: np.ufunc, operands: Sequence[Native], shape: Shape, dtype: np.dtype[Any]) -> Native:
        with self._computing():
            # CuPy's `dtype=` picks a loop by its output alone, which may be one for narrower inputs.
            if ufunc is not np.absolute:
                operands = [one if one.dtype == dtype else self.cupy.asarray(one, dtype=dtype) for one in operands]
            return getattr(self.cupy, ufunc.__name__)(*operands, out=self.cupy.empty(shape, dtype))

    def sum(self, native: Native, axes: Shape, dtype: np.dtype[Any]) -> Native:
        with self._computing():
            return self.cupy.asarray(self.cupy.sum(native, axis=axes, dtype=dtype), order="C")

    def matmul(self, left: Native, right: Native, shape: Shape, dtype: np.dtype[Any]) -> Native:
        with self._computing():
            if not (left.size and right.size):
                return self.cupy.zeros(shape, dtype)
            return self.cupy.asarray(self.cupy.matmul(left, right), dtype=dtype, order="C")

    def to_dlpack(self, native: Native, **options: Any) -> Any:
        with self.current():  # CuPy makes the consumer's stream wait for the current one
            return native.__dlpack__(**options)


@dataclass(frozen=True)
class _ForeignStream:
    """The CUDA stream protocol, over a bare handle."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def _cupy_package() -> str:
    """The build that shares torch's CUDA libraries."""
    torch = sys.modules.get("torch")
    version = (torch and torch.version.cuda) or "13"
    return f"cupy-cuda{version.partition('.')[0]}x"
