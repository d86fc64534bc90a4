"""What every back end does. Shapes and result types are settled before it is called."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fulltilt.errors import InputError, describe

Native: TypeAlias = Any  # numpy.ndarray, cupy.ndarray or pyopencl.array.Array
Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Device:
    """A place for arrays and kernels. Its `id` is "cpu", or like "cuda:0" or "opencl:0"."""

    id: str
    name: str
    memory_bytes: int
    has_float64: bool = True

    def __str__(self) -> str:
        return self.id


class Backend(ABC):
    """Every array that it computes is new and C-contiguous."""

    kind: ClassVar[Literal["cpu", "cuda", "opencl"]]

    def __init__(self, device: Device) -> None:
        self.device = device
        self.id = device.id

    @staticmethod
    @abstractmethod
    def find() -> list[Device]:
        """The devices of this kind. Where there is none, an InputError says what to install."""

    def require(self, dtype: DTypeLike) -> None:
        """Refuses a type that this device cannot hold."""
        dtype = np.dtype(dtype)
        if dtype.kind not in "biufc" or dtype.itemsize > (16 if dtype.kind == "c" else 8):
            raise InputError(
                f"A device array holds booleans or numbers of up to 64 bits, not {dtype}. Convert the values first."
            )
        if dtype.name in ("float64", "complex128") and not self.device.has_float64:
            raise InputError(
                f"{self.id} ({self.device.name}) has no float64. Convert the values with .astype('float32'), "
                "or choose a device in ft.devices() whose has_float64 is true."
            )

    def upload(self, values: NDArray[Any]) -> Native:
        """A C-contiguous copy on the device."""
        self.require(values.dtype)
        return self._copy_in(np.asarray(values, values.dtype.newbyteorder("="), order="C"))

    @abstractmethod
    def _copy_in(self, dense: NDArray[Any]) -> Native: ...

    @abstractmethod
    def download(self, native: Native) -> NDArray[Any]:
        """A C-contiguous copy on the host, after the work that is queued."""

    @abstractmethod
    def adopt(self, tensor: Any) -> Native | None:
        """A view of a torch tensor's memory, or None if it is on another device."""

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for the work that is queued."""

    def versions(self) -> dict[str, str]:
        return {"numpy": np.__version__}

    @abstractmethod
    def contiguous(self, native: Native) -> Native:
        """The array itself if it is C-contiguous, or else a copy that is."""

    @abstractmethod
    def apply(self, ufunc: np.ufunc, operands: Sequence[Native], shape: Shape, dtype: np.dtype[Any]) -> Native:
        """Each operand is a NumPy scalar, or an array that broadcasts to the result's `shape`."""

    @abstractmethod
    def sum(self, native: Native, axes: Shape, dtype: np.dtype[Any]) -> Native:
        """The axes are in rising order, and none is negative."""

    @abstractmethod
    def matmul(self, left: Native, right: Native, shape: Shape, dtype: np.dtype[Any]) -> Native: ...

    def to_dlpack(self, native: Native, **options: Any) -> Any:
        return native.__dlpack__(**options)

    def dlpack_device(self, native: Native) -> tuple[int, int]:
        kind, index = native.__dlpack_device__()
        return kind, index


def is_tensor(value: object) -> bool:
    """Without importing torch: whoever has a tensor has imported it already."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def unusable_tensor(tensor: Any, error: Exception) -> InputError:
    return InputError(
        f"This tensor of {tensor.dtype} on {tensor.device} cannot be used as an array ({describe(error)}). "
        "Pass a plain dense tensor of a type that NumPy has, such as tensor.float()."
    )
