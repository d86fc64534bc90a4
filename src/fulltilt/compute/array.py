"""An array on a device, and the ways there and back. NumPy's rules for shapes and types are applied here, once."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fulltilt.compute.backends.base import Backend, Device, Native, Shape, is_tensor, unusable_tensor
from fulltilt.compute.devices import backend_for
from fulltilt.errors import InputError, describe

_Operator = Callable[["DeviceArray", Any], "DeviceArray"]


def _operators(ufunc: np.ufunc) -> tuple[_Operator, _Operator]:
    """The operator and its reflected form."""

    def forward(self: "DeviceArray", other: Any) -> "DeviceArray":
        return _apply(ufunc, self.backend, self, other) if _is_operand(self, other) else NotImplemented

    def reflected(self: "DeviceArray", other: Any) -> "DeviceArray":
        return _apply(ufunc, self.backend, other, self) if _is_operand(self, other) else NotImplemented

    return forward, reflected


class DeviceArray:
    """Made by `to_device` or by a kernel. Arithmetic follows NumPy 2, and always gives a new C-contiguous array."""

    __slots__ = ("backend", "native")
    __array_ufunc__ = None  # so that NumPy leaves `np.float32(2) * array` to us

    def __init__(self, backend: Backend, native: Native) -> None:
        self.backend = backend
        self.native = native

    @property
    def device(self) -> str:
        return self.backend.id

    @property
    def shape(self) -> Shape:
        return tuple(self.native.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self.native.dtype
        return dtype

    @property
    def ndim(self) -> int:
        return len(self.native.shape)

    @property
    def size(self) -> int:
        return int(self.native.size)

    @property
    def T(self) -> "DeviceArray":
        """A view with the axes reversed."""
        return DeviceArray(self.backend, self.native.T)

    __add__, __radd__ = _operators(np.add)
    __sub__, __rsub__ = _operators(np.subtract)
    __mul__, __rmul__ = _operators(np.multiply)
    __truediv__, __rtruediv__ = _operators(np.divide)
    __pow__, __rpow__ = _operators(np.power)
    __matmul__, __rmatmul__ = _operators(np.matmul)

    def __eq__(self, other: object) -> bool:
        """Python's own answer, by identity, would pass for a comparison of values."""
        if isinstance(other, DeviceArray | np.ndarray | np.generic | int | float | complex):
            raise InputError("Device arrays cannot be compared. Compare what ft.gather() gives.")
        return NotImplemented

    __hash__ = object.__hash__

    def __neg__(self) -> "DeviceArray":
        return _apply(np.negative, self.backend, self)

    def __abs__(self) -> "DeviceArray":
        return _apply(np.absolute, self.backend, self)

    def sum(self, axis: int | Shape | None = None) -> "DeviceArray":
        given = range(self.ndim) if axis is None else axis if isinstance(axis, tuple) else (axis,)
        axes = {operator.index(one) % self.ndim for one in given if -self.ndim <= one < self.ndim}
        if len(axes) != len(given):
            raise InputError(f"An array of shape {self.shape} cannot be summed over axis {axis}. Name its axes, once.")
        dtype = np.empty(0, self.dtype).sum().dtype
        return DeviceArray(self.backend, self.backend.sum(self.native, tuple(sorted(axes)), dtype))

    def __float__(self) -> float:
        return float(self._item())

    def __int__(self) -> int:
        return int(self._item())

    def __bool__(self) -> bool:
        return bool(self._item())

    def _item(self) -> Any:
        if self.size != 1:
            raise InputError(f"An array of shape {self.shape} is not one number. Use ft.gather() to see its values.")
        return gather(self).item()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise InputError("NumPy can only have a copy of a device array. Use ft.gather().")
        return np.asarray(gather(self), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return self.backend.to_dlpack(self.native, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.backend.dlpack_device(self.native)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle holds the values and the device's id, never the driver's handles."""
        return to_device, (gather(self), self.device)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.device!r})"


def to_device(array: Any, device: str | Device) -> DeviceArray:
    """A C-contiguous array on the device, from a NumPy array, a list, a torch tensor or a device array.

    A contiguous tensor or device array that is there already shares its memory. Anything else is copied.
    """
    backend = backend_for(device)
    if isinstance(array, DeviceArray):
        native = array.native if array.backend is backend else None
    else:
        native = backend.adopt(array.resolve_conj().resolve_neg()) if is_tensor(array) else None
    return DeviceArray(backend, backend.upload(_on_host(array)) if native is None else backend.contiguous(native))


def gather(array: Any) -> NDArray[Any]:
    """A NumPy copy of a device array or a tensor, once the work queued for it is done."""
    return _on_host(array) if isinstance(array, DeviceArray) else np.array(_on_host(array), order="C")


def _on_host(array: Any) -> NDArray[Any]:
    if isinstance(array, DeviceArray):
        return array.backend.download(array.native)
    if is_tensor(array):
        try:
            return np.asarray(array.numpy(force=True))
        except (RuntimeError, TypeError) as error:
            raise unusable_tensor(array, error) from error
    if np.ma.is_masked(array):
        raise InputError("A device array has no mask. Pass array.filled(value).")
    try:
        return np.asarray(array)
    except (TypeError, ValueError) as error:
        raise InputError(f"This {type(array).__name__} cannot be read as an array ({describe(error)}).") from error


def _is_operand(array: DeviceArray, other: object) -> bool:
    if isinstance(other, DeviceArray):
        if other.backend is array.backend:
            return True
        what = f"one on {other.device}"
    elif isinstance(other, np.ndarray) and other.ndim == 0:  # as `gather(x.sum())` gives
        return other.dtype.kind in "biufc"
    elif isinstance(other, np.ndarray | list | tuple) or is_tensor(other):
        what = f"a {type(other).__name__}"
    else:
        return isinstance(other, int | float | complex | np.number | np.bool_)
    raise InputError(
        f"An array on {array.device} cannot be combined with {what}. Move that with ft.to_device(x, {array.device!r})."
    )


def _apply(ufunc: np.ufunc, backend: Backend, *operands: Any) -> DeviceArray:
    shapes = [getattr(operand, "shape", ()) for operand in operands]
    shape = _product_shape(*shapes) if ufunc is np.matmul else _broadcast_shape(shapes)
    *input_types, dtype = ufunc.resolve_dtypes((*map(_type_of, operands), None))
    backend.require(dtype)
    natives = [
        operand.native if isinstance(operand, DeviceArray) else input_type.type(operand)
        for operand, input_type in zip(operands, input_types, strict=True)
    ]
    if ufunc is np.matmul:
        return DeviceArray(backend, backend.matmul(natives[0], natives[1], shape, dtype))
    if ufunc is np.power:
        exponent = operands[1]
        # Devices cannot raise NumPy's error, so the host looks first.
        if dtype.kind == "i" and 0 not in shape and (_on_host(exponent) < 0).any():
            raise InputError("Integers have no negative powers. Make the base or the exponent a float.")
        if dtype.kind == "f" and not isinstance(exponent, DeviceArray) and exponent in (2, 0.5):
            ufunc, natives = np.square if exponent == 2 else np.sqrt, natives[:1]
    return DeviceArray(backend, backend.apply(ufunc, natives, shape, dtype))


def _type_of(operand: Any) -> Any:
    """A Python number stands as its class, which yields to the precision of the array."""
    if hasattr(operand, "dtype"):
        return operand.dtype
    if isinstance(operand, bool):
        return np.dtype(bool)
    return next(kind for kind in (int, float, complex) if isinstance(operand, kind))


def _broadcast_shape(shapes: list[Shape]) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise InputError(
            f"The shapes {shapes[0]} and {shapes[1]} do not broadcast: from the last axis, sizes must match or be 1."
        ) from None


def _product_shape(left: Shape, right: Shape) -> Shape:
    if not (left and right):
        raise InputError("@ takes vectors and matrices. To scale by a number, use *.")
    depth, columns = (right[0], ()) if len(right) == 1 else (right[-2], right[-1:])
    if left[-1] != depth:
        raise InputError(f"The shapes {left} and {right} cannot be multiplied: {left[-1]} columns meet {depth} rows.")
    return (*_broadcast_shape([left[:-2], right[:-2]]), *left[-2:-1], *columns)
