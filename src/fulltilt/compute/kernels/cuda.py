"""A kernel on an NVIDIA GPU, loaded and launched through CuPy."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from fulltilt.compute.backends.cuda import CudaBackend
from fulltilt.compute.kernels.nvrtc import compile_cuda
from fulltilt.compute.kernels.program import Constant, Dim3, Limits, Program, Prototype, Source
from fulltilt.compute.kernels.ptx import constant_symbols
from fulltilt.errors import InputError, KernelError, describe


class CudaProgram(Program):
    """It has a module of its own, and so its own constant memory. CuPy's RawModule would share one by source."""

    def __init__(
        self, source: Source, code: bytes, entry: str, constants: dict[str, str], backend: CudaBackend
    ) -> None:
        self._backend, self._cuda, self._constants, self._name = backend, backend.cupy.cuda, constants, source.name
        driver = self._cuda.driver
        with backend.current():
            self._cuda.runtime.free(0)  # makes the context that the driver's calls need
            self._module = self._cuda.Module()
            try:
                self._module.load(code)
                self._function = self._module.get_function(entry)
            except driver.CUDADriverError as error:
                raise InputError(
                    f"{source.name} cannot be loaded on {backend.id} ({describe(error)}). "
                    "Compile it for this GPU with a CUDA that is no newer than the driver, or update the driver."
                ) from None
            card, function = self._cuda.Device(backend.index).attributes, self._function.ptr
            threads = driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function)
            static_bytes = driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
            usual_bytes = card["MaxSharedMemoryPerBlock"]
            most_bytes = max(usual_bytes, card.get("MaxSharedMemoryPerBlockOptin", 0))
        self._granted_bytes = usual_bytes - static_bytes
        block, grid = ((card[f"{name}X"], card[f"{name}Y"], card[f"{name}Z"]) for name in ("MaxBlockDim", "MaxGridDim"))
        self.limits = Limits(threads, block, grid, most_bytes - static_bytes)

    @classmethod
    def from_source(cls, source: Source, prototype: Prototype, backend: CudaBackend) -> Self:
        code, symbols = compile_cuda(source, prototype, capability_of(backend))
        return cls(source, code, symbols[prototype.name], symbols, backend)

    @classmethod
    def from_ptx(cls, source: Source, prototype: Prototype, entry: str, backend: CudaBackend) -> Self:
        return cls(source, source.text.encode() + b"\0", entry, constant_symbols(source.text), backend)

    def launch(self, values: Sequence[Any], grid: Dim3, block: Dim3, shared_bytes: int) -> None:
        driver = self._cuda.driver
        # CuPy passes an array of one element by value.
        arguments = tuple(np.frombuffer(each, f"V{len(each)}") if type(each) is bytes else each for each in values)
        try:
            with self._backend.current() as stream:
                if shared_bytes > self._granted_bytes:
                    attribute = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                    driver.funcSetAttribute(self._function.ptr, attribute, shared_bytes)
                    self._granted_bytes = shared_bytes
                self._function(grid, block, arguments, shared_mem=shared_bytes, stream=stream)
        except driver.CUDADriverError as error:
            raise KernelError(
                f"{self._name}: the launch failed ({describe(error)}), perhaps for an earlier kernel's fault. "
                'To find an access out of bounds, run it with device="cpu" and check=True.'
            ) from None

    def set_constant(self, constant: Constant, content: bytes) -> None:
        if constant.name not in self._constants:
            raise InputError(f"{self._name} has no constant {constant.name}. Compile it again from the .cu file.")
        runtime, values = self._cuda.runtime, np.frombuffer(content, np.uint8)
        with self._backend.current() as stream:
            address = self._module.get_global_var(self._constants[constant.name])
            runtime.memcpyAsync(address, values.ctypes.data, len(content), runtime.memcpyHostToDevice, stream.ptr)
            stream.synchronize()


def capability_of(backend: CudaBackend) -> int:
    return int(backend.cupy.cuda.Device(backend.index).compute_capability)
