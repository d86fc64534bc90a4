"""Checks what a kernel is called with, and turns it into what its back end takes.

All that follows from the prototype is worked out once, since a launch should cost microseconds.
"""

import operator
import struct
from collections.abc import Callable, Iterable
from numbers import Complex, Integral, Real
from typing import Any

import numpy as np

from fulltilt.compute.array import DeviceArray
from fulltilt.compute.backends.base import Backend, is_tensor
from fulltilt.compute.kernels import bfloat16
from fulltilt.compute.kernels.program import Dim3, Limits, Parameter
from fulltilt.errors import InputError

_PACKED_AS = {"b1": "?", "f2": "e", "f4": "f", "f8": "d"} | dict(
    zip(["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"], "bhiqBHIQ", strict=True)
)


class _Argument:
    def __init__(self, kernel: str, parameter: Parameter) -> None:
        self.parameter = parameter
        self._where = f"{kernel}: parameter {parameter.name} ({parameter.spelling})"

    def _refusal(self, problem: str) -> InputError:
        return InputError(f"{self._where} {problem}")


class Number(_Argument):
    """A number or a vector, passed by value."""

    def __init__(self, kernel: str, parameter: Parameter) -> None:
        super().__init__(kernel, parameter)
        dtype = parameter.dtype
        self._kind = "f" if parameter.is_bfloat16 else dtype.kind
        self._pack: Callable[..., bytes] = (
            _pack_bfloat16
            if parameter.is_bfloat16
            else struct.Struct(f"={parameter.lanes}{_PACKED_AS[dtype.str[1:]]}").pack
        )
        self._usual_type = None if parameter.lanes > 1 else {"f": float, "b": bool}.get(self._kind, int)

    def convert(self, value: Any) -> bytes:
        try:
            if type(value) is self._usual_type:
                return self._pack(value)
            return self._pack(*map(self._number, self._lanes_of(value)))
        except (struct.error, OverflowError):
            raise self._out_of_range(value) from None

    def _lanes_of(self, value: Any) -> list[Any]:
        lanes = self.parameter.lanes
        if isinstance(value, np.ndarray | np.generic) and value.size == lanes // (1 + (value.dtype.kind == "c")):
            value = value.item() if value.size == 1 else value.ravel().tolist()
        if lanes == 1:
            return [value]
        if lanes == 2 and isinstance(value, Complex) and not isinstance(value, Real):
            return [value.real, value.imag]
        if self.parameter.is_padded and isinstance(value, tuple | list | np.ndarray) and np.shape(value) == (3,):
            return [*value, 0]
        if not isinstance(value, tuple | list) or len(value) != lanes:
            raise self._refusal(
                f"takes {lanes - self.parameter.is_padded} numbers, not {_describe(value)}. Pass a tuple."
            )
        return list(value)

    def _number(self, value: Any) -> float:
        if (isinstance(value, DeviceArray) or is_tensor(value)) and not value.shape:
            raise self._refusal("takes a number, not an array that holds one. Pass int(value) or float(value).")
        if not isinstance(value, Real | np.bool_):
            raise self._refusal(f"takes a number, not {_describe(value)}. Check the order of the arguments.")
        if self._kind == "f":
            return float(value)
        if not isinstance(value, Integral) and not float(value).is_integer():
            raise self._refusal(f"takes a whole number, not {value}. Round it.")
        whole = int(value)  # type: ignore[arg-type]
        if self._kind == "b" and whole not in (0, 1):
            raise self._refusal(f"takes True or False, not {value}.")
        return whole

    def _out_of_range(self, value: Any) -> InputError:
        dtype = self.parameter.dtype
        limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        least, most = (-bfloat16.LARGEST, bfloat16.LARGEST) if self.parameter.is_bfloat16 else (limits.min, limits.max)
        return self._refusal(f"holds {least!s} to {most!s}, not {value}. Give the parameter a wider type.")


def _pack_bfloat16(*numbers: float) -> bytes:
    return bfloat16.bits_of_numbers(numbers).tobytes()


class Pointer(_Argument):
    def __init__(self, kernel: str, parameter: Parameter, backend: Backend) -> None:
        super().__init__(kernel, parameter)
        self._backend = backend
        self._dtypes = [parameter.dtype]
        if parameter.lanes == 2 and parameter.dtype in (np.float32, np.float64):
            self._dtypes.append(np.result_type(parameter.dtype, np.complex64))
        self._element_bytes = parameter.dtype.itemsize * parameter.lanes

    def convert(self, value: Any) -> DeviceArray | None:
        """The very memory of a device array or a tensor, and a copy of a NumPy array that the kernel could change."""
        backend = self._backend
        if type(value) is DeviceArray:
            if value.backend is not backend:
                raise self._misplaced(value.device)
            array = value
        elif isinstance(value, np.ndarray):
            self._check_dtype(value.dtype.newbyteorder("="))
            is_usable = value.flags.c_contiguous and value.flags.aligned and value.dtype.isnative
            is_lent = backend.kind == "cpu" and self.parameter.is_const and is_usable and self.parameter.lanes == 1
            array = DeviceArray(backend, value if is_lent else backend.upload(value))
        elif value is None:
            return None
        else:
            array = DeviceArray(backend, self._memory_of(value))
        native = array.native
        self._check_dtype(native.dtype)
        if not native.flags.c_contiguous:
            raise self._refusal(
                "needs a contiguous array, not a transposed or strided one. Pass tensor.contiguous(), or "
                "to_device(array, device)."
            )
        if self.parameter.lanes > 1:
            self._check_vectors(native)
        return array

    def _memory_of(self, tensor: Any) -> Any:
        if not is_tensor(tensor):
            raise self._refusal(
                f"takes a device array, a torch tensor or a NumPy array, not {_describe(tensor)}. "
                "Check the order of the arguments."
            )
        if bfloat16.is_bfloat16_tensor(tensor):
            if self._element_bytes and not self.parameter.is_bfloat16:
                raise self._wrong_type("bfloat16")
            tensor = bfloat16.bits_of_tensor(tensor)
        try:
            native = self._backend.adopt(tensor)
        except InputError as error:
            raise self._refusal(f"cannot take this tensor. {error}") from None
        if native is None:
            raise self._misplaced(str(tensor.device))
        return native

    def _check_dtype(self, dtype: np.dtype[Any]) -> None:
        if dtype not in self._dtypes and (self._element_bytes or dtype.hasobject):  # void* takes any
            raise self._wrong_type(str(dtype))

    def _wrong_type(self, given: str) -> InputError:
        if self.parameter.is_bfloat16:
            return self._refusal(f"takes a torch.bfloat16 tensor or its bits as uint16, not an array of {given}.")
        return self._refusal(f"takes {' or '.join(map(str, self._dtypes))} values, not {given}. Convert them.")

    def _check_vectors(self, native: Any) -> None:
        lanes, size = self.parameter.lanes, self._element_bytes
        if self.parameter.is_padded and native.shape[-1:] == (3,):
            raise self._refusal(
                "takes rows of 4 numbers, since OpenCL pads a vector of 3. Add a column, or use vload3."
            )
        if native.nbytes % size:
            raise self._refusal(f"takes a multiple of {lanes} numbers, not {native.size}. Pad the array.")
        # A GPU faults on a vector that is not aligned, as a slice of a tensor may be.
        address = (
            native.data.ptr
            if self._backend.kind == "cuda"
            else native.ctypes.data
            if self._backend.kind == "cpu"
            else 0
        )
        if lanes != 3 and native.size and address % min(size, 16):
            raise self._refusal(f"needs memory that is aligned to {min(size, 16)} bytes. Pass a copy of this slice.")

    def _misplaced(self, device: str) -> InputError:
        here = self._backend.id
        return self._refusal(f"got an array on {device}, but the kernel is on {here}. Move it with to_device.")


def launch_shape(kernel: str, grid: Any, block: Any, shared_bytes: Any, limits: Limits) -> tuple[Dim3, Dim3, int]:
    grid, block = _dim3(kernel, "grid", grid, 0, limits.grid), _dim3(kernel, "block", block, 1, limits.block)
    if (threads := block[0] * block[1] * block[2]) > limits.threads:
        raise InputError(
            f"{kernel}: block {block} has {threads:,} threads, but this kernel can have {limits.threads:,} on this "
            "device. Use smaller blocks, and more of them."
        )
    if not (isinstance(shared_bytes, int | np.integer) and 0 <= shared_bytes <= limits.shared_bytes):
        raise InputError(f"{kernel}: shared_bytes must be from 0 to {limits.shared_bytes:,}, not {shared_bytes!r}.")
    return grid, block, int(shared_bytes)


def _dim3(kernel: str, name: str, given: Any, least: int, most: Dim3) -> Dim3:
    try:
        sizes = (
            [*map(operator.index, given)]
            if type(given) is not int and isinstance(given, Iterable)
            else [operator.index(given)]
        )
    except TypeError:
        sizes = []
    if not 1 <= len(sizes) <= 3:
        raise InputError(f"{kernel}: {name} must be one to three whole numbers, such as (8, 1), not {given!r}.")
    x, y, z = (*sizes, 1, 1)[:3]
    if not (least <= x <= most[0] and least <= y <= most[1] and least <= z <= most[2]):
        raise InputError(f"{kernel}: {name} must be from (1, 1, 1) to {most} on this device, not {(x, y, z)}.")
    return x, y, z


def _describe(value: object) -> str:
    return f"an array of shape {tuple(value.shape)}" if hasattr(value, "shape") and value.shape else f"{value!r:.40}"
