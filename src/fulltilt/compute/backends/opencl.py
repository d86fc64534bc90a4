"""OpenCL devices, through PyOpenCL and CLBlast."""

import math
import threading
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fulltilt.compute.backends import clblast, opencl_source
from fulltilt.compute.backends.base import Backend, Device, Native, Shape
from fulltilt.errors import InputError, describe

_DLPACK_OPENCL = 4
_SMALL_PRODUCT = 64**3  # multiplications. A launch for each would take longer than its work
_GROUP_SIZE = 256  # always the same, since some drivers compile a kernel again for each size
_TERMS_PER_PASS = 32


class OpenClBackend(Backend):
    """PyOpenCL's arrays only hold the memory here: their own arithmetic lacks strides, broadcasting and promotion."""

    kind = "opencl"

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.index = int(device.id.partition(":")[2])
        self.cl_device = _cl_devices()[self.index]
        self.cl: Any = import_module("pyopencl")
        self._array = import_module("pyopencl.array").Array
        try:
            self.context = self.cl.Context([self.cl_device])
            self.queue = self.cl.CommandQueue(self.context)
        except self.cl.Error as error:
            raise InputError(
                f"{self.id} ({device.name}) cannot be opened ({describe(error)}). Choose another of ft.devices()."
            ) from error
        self._kernels: dict[str, tuple[Any, int]] = {}
        self._launching = threading.Lock()  # a kernel holds its arguments until it is queued

    @staticmethod
    def find() -> list[Device]:
        return [
            Device(f"opencl:{index}", found.name.strip(), found.global_mem_size, "cl_khr_fp64" in found.extensions)
            for index, found in enumerate(_cl_devices())
        ]

    def _empty(self, shape: Shape, dtype: np.dtype[Any]) -> Native:
        self.require(dtype)
        wanted, most = math.prod(shape) * dtype.itemsize, self.cl_device.max_mem_alloc_size
        if wanted > most:
            raise InputError(
                f"An array of shape {shape} takes {wanted:,} bytes, and {self.id} allows {most:,} in one piece. "
                "Split it, or choose another device."
            )
        return self._array(self.queue, shape, dtype)

    def _view(self, native: Native, shape: Shape, strides: Shape | None = None) -> Native:
        return self._array(
            self.queue, shape, native.dtype, data=native.base_data, offset=native.offset, strides=strides
        )

    def _copy_in(self, dense: NDArray[Any]) -> Native:
        native = self._empty(dense.shape, dense.dtype)
        if dense.size:
            self.cl.enqueue_copy(self.queue, native.base_data, dense)
        return native

    def download(self, native: Native) -> NDArray[Any]:
        values = np.empty(native.shape, native.dtype)
        if values.size:
            dense = self.contiguous(native)
            self.cl.enqueue_copy(self.queue, values, dense.base_data, src_offset=dense.offset)
        return values

    def adopt(self, tensor: Any) -> None:
        """torch has no tensors on OpenCL devices."""

    def synchronize(self) -> None:
        self.queue.finish()

    def versions(self) -> dict[str, str]:
        return super().versions() | {
            "pyopencl": self.cl.VERSION_TEXT,
            "opencl": self.cl_device.platform.version.strip().partition("  ")[0],  # PoCL goes on to its build options
            "opencl driver": self.cl_device.driver_version.strip(),
        }

    def contiguous(self, native: Native) -> Native:
        if native.flags.c_contiguous:
            return native
        result = self._empty(native.shape, native.dtype)
        if result.size:
            bits = opencl_source.bits_of(native.dtype)
            self._map("a", [native], [bits], result, bits)
        return result

    def apply(self, ufunc: np.ufunc, operands: Sequence[Native], shape: Shape, dtype: np.dtype[Any]) -> Native:
        types = [opencl_source.type_of(operand.dtype) for operand in operands]
        result_type = opencl_source.type_of(dtype)
        result = self._empty(shape, dtype)
        if result.size:
            self._map(opencl_source.expression(ufunc, dtype), operands, types, result, result_type)
        return result

    def _map(
        self, expression: str, operands: Sequence[Native], types: Sequence[str], result: Native, result_type: str
    ) -> None:
        inputs: list[tuple[str, opencl_source.Access]] = []
        arguments: list[Any] = []
        for operand, type_name in zip(operands, types, strict=True):
            if isinstance(operand, np.generic):
                inputs.append((type_name, "scalar"))
                arguments.append(operand.tobytes())
            elif operand.shape == result.shape and operand.flags.c_contiguous:
                inputs.append((type_name, "dense"))
                arguments += [operand.base_data, _start_of(operand)]
            else:
                inputs.append((type_name, "strided"))
                arguments += [operand.base_data, _start_of(operand), *_steps_of(operand, result.ndim)]
        ndim = result.ndim if any(access == "strided" for _, access in inputs) else 0
        source = opencl_source.elementwise(expression, tuple(inputs), result_type, ndim)
        self._fill(result, source, *result.shape[:ndim], *arguments)

    def _fill(self, result: Native, source: str, *arguments: Any) -> None:
        """Queues a work item for each element. A Python int among the arguments is a `long`."""
        values = [np.int64(value) if isinstance(value, int) else value for value in (result.size, *arguments)]
        with self._launching:
            if source not in self._kernels:
                self._kernels[source] = self._compile(source)
            kernel, group = self._kernels[source]
            kernel(self.queue, (-(-result.size // group) * group,), (group,), result.base_data, *values)

    def _compile(self, source: str) -> tuple[Any, int]:
        exact = self.cl_device.single_fp_config & self.cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        options = ["-w", "-cl-fp32-correctly-rounded-divide-sqrt"] if exact else ["-w"]
        (kernel,) = self.cl.Program(self.context, source).build(options).all_kernels()
        most = kernel.get_work_group_info(self.cl.kernel_work_group_info.WORK_GROUP_SIZE, self.cl_device)
        return kernel, min(_GROUP_SIZE, most, self.cl_device.max_work_item_sizes[0])

    def _zeros(self, shape: Shape, dtype: np.dtype[Any]) -> Native:
        return self.apply(np.positive, [dtype.type(0)], shape, dtype)

    def sum(self, native: Native, axes: Shape, dtype: np.dtype[Any]) -> Native:
        shape = tuple(size for axis, size in enumerate(native.shape) if axis not in axes)
        if not native.size:
            return self._zeros(shape, dtype)
        if not axes:
            return self.apply(np.positive, [native], shape, dtype)
        if not shape:
            return self._view(self._sum_middle(_in_any_order(native), 1, native.size, 1, dtype), ())
        sizes = list(native.shape)
        for axis in axes:
            native = self._sum_middle(native, math.prod(sizes[:axis]), sizes[axis], math.prod(sizes[axis + 1 :]), dtype)
            sizes[axis] = 1
        return self._view(native, shape)

    def _sum_middle(self, native: Native, outer: int, length: int, inner: int, dtype: np.dtype[Any]) -> Native:
        """Adds in a tree of fixed shape, which keeps rounding errors small and results repeatable."""
        source = opencl_source.partial_sums(opencl_source.type_of(native.dtype), dtype)
        parts = -(-length // _TERMS_PER_PASS)
        terms, sums = self.contiguous(native), self._empty((outer, parts, inner), dtype)
        self._fill(sums, source, terms.base_data, _start_of(terms), length, parts, inner)
        return sums if parts == 1 else self._sum_middle(sums, outer, parts, inner, dtype)

    def matmul(self, left: Native, right: Native, shape: Shape, dtype: np.dtype[Any]) -> Native:
        if dtype.name not in ("float32", "float64"):
            raise InputError(
                f"Products on OpenCL are in float32 or float64, not {dtype}. Convert the values, or choose 'cpu'."
            )
        if not (left.size and right.size):
            return self._zeros(shape, dtype)
        if left.ndim == 1:
            left = self._view(self.contiguous(left), (1, left.size))
        if right.ndim == 1:
            right = self._view(self.contiguous(right), (right.size, 1))
        if left.ndim > 2 and right.ndim == 2:  # a stack times one matrix is one tall product
            left = self._view(self.contiguous(left), (left.size // left.shape[-1], left.shape[-1]))
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        result = self._empty(shape, dtype)
        factors = self._factor(left, batch, dtype), self._factor(right, batch, dtype)
        count, (rows, depth), columns = math.prod(batch), left.shape[-2:], right.shape[-1]
        if count > 1 and rows * depth * columns <= _SMALL_PRODUCT:
            places = (part for factor in factors for part in (factor.base_data, _start_of(factor)))
            self._fill(result, opencl_source.stacked_products(dtype), *places, rows, depth, columns)
        else:
            clblast.multiply(self.queue, *factors, result, count)
        return result

    def _factor(self, native: Native, batch: Shape, dtype: np.dtype[Any]) -> Native:
        """Dense, with a matrix for each of the batch. CLBlast reads a lone transposed matrix as it lies."""
        shape = (*batch, *native.shape[-2:])
        is_dense = native.flags.c_contiguous or (not batch and native.flags.f_contiguous)
        if is_dense and native.dtype == dtype and native.shape == shape:
            return native
        return self.apply(np.positive, [native], shape, dtype)

    def to_dlpack(self, native: Native, **options: Any) -> Any:
        raise BufferError(f"torch and NumPy cannot share the memory of {self.id}. Copy the array with ft.gather().")

    def dlpack_device(self, native: Native) -> tuple[int, int]:
        return _DLPACK_OPENCL, self.index


def _in_any_order(native: Native) -> Native:
    return native.T if native.flags.f_contiguous else native


def _start_of(native: Native) -> int:
    return int(native.offset // native.dtype.itemsize)


def _steps_of(native: Native, ndim: int) -> list[int]:
    """Strides in elements, as broadcast to `ndim` dimensions."""
    pairs = zip(native.shape, native.strides, strict=True)
    return [0] * (ndim - native.ndim) + [0 if size == 1 else stride // native.dtype.itemsize for size, stride in pairs]


def _cl_devices() -> list[Any]:
    """GPUs come first, so that "opencl" names one where there is any."""
    try:
        cl = import_module("pyopencl")
    except Exception as error:
        raise InputError(
            f"OpenCL devices need PyOpenCL ({describe(error)}). Run: pip install pyopencl, or choose 'cpu'."
        ) from error

    def listed(query: Any) -> list[Any]:
        try:
            return list(query())
        except cl.Error:  # no driver at all, or one whose hardware is absent
            return []

    found = [device for platform in listed(cl.get_platforms) for device in listed(platform.get_devices)]
    if not found:
        raise InputError(
            "No OpenCL driver offers a device. Install the driver from your card's maker, or PoCL to use the "
            "processor (Debian, Ubuntu: apt install pocl-opencl-icd), or choose 'cpu'."
        )
    return sorted(found, key=lambda device: not device.type & cl.device_type.GPU)
