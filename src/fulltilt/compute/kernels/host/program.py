"""A CUDA kernel on the CPU."""

import _ctypes
import ctypes
import functools
import os
import shutil
import struct
import tempfile
import threading
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from fulltilt.cache import compiled_file
from fulltilt.compute.kernels.host import abi
from fulltilt.compute.kernels.host.building import kernel_library
from fulltilt.compute.kernels.host.compiler import Compiler, CompilerError, find_compiler
from fulltilt.compute.kernels.host.messages import Listing
from fulltilt.compute.kernels.program import Constant, Dim3, Limits, Parameter, Program, Prototype, Source
from fulltilt.errors import FulltiltError, InputError, KernelError
from fulltilt.hardware.cores import available_cores, openmp_places, unbound


class HostProgram(Program):
    def __init__(self, source: Source, prototype: Prototype, *, check: bool) -> None:
        compiler = find_compiler()
        self._prototype, self._listing = prototype, Listing(source, prototype)
        library = _load_own_copy(kernel_library(compiler, source, prototype, check=check))
        weakref.finalize(self, _ctypes.dlclose, library._handle).atexit = False
        library.fulltilt_kernel.restype = ctypes.POINTER(abi.Kernel)
        self._kernel = library.fulltilt_kernel().contents
        self._confirm_signature(source)
        self._runtime, self._address, self._cores = (
            _runtime(compiler),
            ctypes.addressof(self._kernel),
            available_cores(),
        )
        slots = (abi.ARRAY_ARGUMENT if each.is_pointer else abi.VALUE_ARGUMENT for each in prototype.parameters)
        self._pack = struct.Struct(abi.LAUNCH + "".join(slots)).pack
        self._check, self._is_bound = check, bool(openmp_places())
        self.limits = Limits(1024, (1024, 1024, 64), (2**31 - 1, 65535, 65535), self._kernel.most_shared_bytes)

    def launch(self, values: Sequence[Any], grid: Dim3, block: Dim3, shared_bytes: int) -> None:
        fields: list[Any] = []
        for parameter, value in zip(self._prototype.parameters, values, strict=True):
            if not parameter.is_pointer:
                fields.append(value)
            elif value is None:
                fields += 0, 0
            else:
                fields += value.ctypes.data, value.nbytes
        launch = self._pack(*grid, *block, shared_bytes, self._cores, *fields)
        with _checked_launches.lock if self._check else _UNLOCKED, unbound() if self._is_bound else _UNLOCKED:
            status = self._runtime.fulltilt_launch(self._address, launch)
        if status != abi.DONE:
            raise self._failure(status)

    def set_constant(self, constant: Constant, content: bytes) -> None:
        compiled = self._kernel.constants[self._prototype.constants.index(constant)]
        if len(content) > compiled.bytes:
            raise InputError(f"The constant {constant.name} has room for {compiled.bytes} bytes. Give fewer values.")
        ctypes.memmove(compiled.address, content, len(content))

    def _confirm_signature(self, source: Source) -> None:
        read, compiled = self._prototype.parameters, self._kernel.parameters[: self._kernel.parameter_count]
        if len(read) != len(compiled):
            difference = f"it has {len(compiled)} parameters, not {len(read)}"
        elif wrong := [each for each, real in zip(read, compiled, strict=True) if not _agrees(each, real)]:
            difference = f"`{wrong[0].name}` is not a {wrong[0].spelling} of {wrong[0].dtype}"
        else:
            return
        raise InputError(
            f"{source.name}: the prototype of {self._prototype.name} was misread, since to the compiler {difference}. "
            "Write the parameters' types out, without macros or conditions."
        )

    def _failure(self, status: int) -> FulltiltError:
        if status == abi.NO_MEMORY:
            return FulltiltError(f"There is not enough memory to run {self._prototype.name}. Try a smaller block.")
        fault = self._runtime.fulltilt_last_fault().contents
        who = f"thread {tuple(fault.thread)} of block {tuple(fault.block)}"
        message = f"in {self._prototype.name}, {who} {fault.message.decode(errors='replace')}."
        return KernelError(self._listing.quote(os.fsdecode(fault.site.file or b""), fault.site.line, message))


class _CheckedLaunches:
    """They take turns, since a checked kernel has one set of indices and of shared memory."""

    def __init__(self) -> None:
        self.reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self.lock = threading.Lock()


_checked_launches = _CheckedLaunches()
_UNLOCKED: AbstractContextManager[None] = nullcontext()


def _agrees(read: Parameter, real: abi.Parameter) -> bool:
    if read.is_pointer != real.is_pointer or (read.is_pointer and read.is_const and not real.is_const):
        return False
    kind, size = "b" if read.is_bfloat16 else "f" if read.dtype.kind == "f" else "i", read.dtype.itemsize
    found = (chr(real.kind), real.number_bytes, real.bytes)
    return chr(real.kind) == "v" or found == (kind, size, size * read.lanes)


def _load_own_copy(library: Path) -> ctypes.CDLL:
    """A file is loaded once in a process, and each kernel needs variables of its own."""
    try:
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            return ctypes.CDLL(str(shutil.copy(library, scratch)))
    except OSError as error:
        raise FulltiltError(
            f"A compiled kernel cannot be loaded from {library.parent}: {error}. "
            "Set XDG_CACHE_HOME to a folder on a disk that has room and may hold programs."
        ) from error


@functools.cache
def _runtime(compiler: Compiler) -> ctypes.CDLL:
    try:
        runtime = _load_own_copy(compiled_file(["host runtime", *compiler.key], compiler.build_runtime))
    except CompilerError as error:
        raise FulltiltError(
            f"{compiler.command[0]} cannot compile what runs CUDA kernels on the CPU. "
            f"Set CXX to GCC 11 or Clang 14, or a later one. It said:\n{str(error)[-2000:]}"
        ) from None
    runtime.fulltilt_launch.argtypes = (ctypes.c_void_p, ctypes.c_char_p)
    runtime.fulltilt_last_fault.restype = ctypes.POINTER(abi.Fault)
    return runtime
