"""OpenCL C, through PyOpenCL, which also keeps the compiled programs on disk."""

import re
import threading
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyopencl as cl

from fulltilt.cache import cache_folder
from fulltilt.compute.backends.opencl import OpenClBackend
from fulltilt.compute.kernels.c_types import UnsupportedTypeError, declared
from fulltilt.compute.kernels.includes import INCLUDE, own_header
from fulltilt.compute.kernels.preprocessing import tokenise
from fulltilt.compute.kernels.program import Constant, Dim3, Limits, Parameter, Program, Prototype, Source
from fulltilt.compute.kernels.source import name_in_messages, with_own_name
from fulltilt.errors import InputError, KernelError

_MOST_BLOCKS = 2**31 - 1
_MOST_ERRORS = 5
_ONCE = re.compile(r"^[ \t]*#[ \t]*pragma[ \t]+once\b", re.MULTILINE)
_INCLUDE_OR_COMMENT = re.compile(rf"{INCLUDE.pattern}|//.*|/\*(?s:.*?)\*/", re.MULTILINE)


class OpenClProgram(Program):
    def __init__(self, source: Source, prototype: Prototype, backend: OpenClBackend) -> None:
        for parameter in prototype.parameters:
            if parameter.dtype == np.float64:
                backend.require(parameter.dtype)
        self._name, self._queue, self._parameters = prototype.name, backend.queue, prototype.parameters
        self._kernel = cl.Kernel(_build(source, prototype, backend), prototype.name)
        _confirm(self._kernel, source, prototype)
        self._locals = sum(parameter.is_local for parameter in prototype.parameters)
        self._lock = threading.Lock()  # the arguments are set on the kernel, and then it is enqueued

        device, info = backend.cl_device, cl.kernel_work_group_info
        x, y, z = (*device.max_work_item_sizes, 1, 1)[:3]
        free_bytes = device.local_mem_size - self._kernel.get_work_group_info(info.LOCAL_MEM_SIZE, device)
        threads = self._kernel.get_work_group_info(info.WORK_GROUP_SIZE, device)
        self._required_block = tuple(self._kernel.get_work_group_info(info.COMPILE_WORK_GROUP_SIZE, device))
        self.limits = Limits(threads, (x, y, z), (_MOST_BLOCKS,) * 3, free_bytes // max(1, self._locals))

    def launch(self, values: Sequence[Any], grid: Dim3, block: Dim3, shared_bytes: int) -> None:
        if self._locals and not shared_bytes:
            name = next(parameter.name for parameter in self._parameters if parameter.is_local)
            raise InputError(f"{self._name}: parameter {name} is __local memory. Give its size as shared_bytes.")
        if block != self._required_block and self._required_block[0]:
            raise InputError(f"{self._name}: reqd_work_group_size asks for block={self._required_block}, not {block}.")
        work = grid[0] * block[0], grid[1] * block[1], grid[2] * block[2]
        axes = 3 if work[2] > 1 else 2 if work[1] > 1 else 1  # what get_work_dim() gives
        given = iter(values)
        try:
            with self._lock:
                for index, parameter in enumerate(self._parameters):
                    value = cl.LocalMemory(shared_bytes) if parameter.is_local else next(given)
                    self._kernel.set_arg(index, getattr(value, "data", value))
                cl.enqueue_nd_range_kernel(self._queue, self._kernel, work[:axes], block[:axes])
        except cl.Error as error:
            raise KernelError(
                f"{self._name} could not be launched with grid {grid} and block {block}: {error}"
            ) from None

    def set_constant(self, constant: Constant, content: bytes) -> None:
        raise NotImplementedError("OpenCL C has no constants that the host can set")


def _build(source: Source, prototype: Prototype, backend: OpenClBackend) -> Any:
    options = ["-cl-kernel-arg-info"]
    if prototype.headers:
        options += ["-I", f'"{source.folder}"' if " " in str(source.folder) else str(source.folder)]
    program = cl.Program(backend.context, _with_own_headers(source, dict(prototype.headers), ()))
    try:
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            return program.build(options, cache_dir=str(cache_folder() / "opencl"))
    except cl.Error as error:
        if re.search(r"\bdouble\d*\b", source.text):
            backend.require(np.dtype(np.float64))
        raise InputError(f"{source.name} does not compile:\n{_with_lines(str(error), source)}") from None


def _with_own_headers(source: Source, headers: dict[str, str], within: tuple[str, ...]) -> str:
    """The text of the last header of `within`, or of the source. A driver would read the files as UTF-8 only."""
    file = replace(source, name=within[-1], text=headers[within[-1]]) if within else source

    def inlined(found: re.Match[str]) -> str:
        path = found["name"] and own_header(found["name"], within[-1] if within else None, source, headers)
        if not path:
            return found[0]
        text = "" if path in within else _with_own_headers(source, headers, (*within, path))
        if _ONCE.search(headers[path]):
            guard = f"FULLTILT_ONCE_{list(headers).index(path)}"
            text = f"#ifndef {guard}\n#define {guard}\n{_ONCE.sub('', text)}#endif\n"
        line = file.text.count("\n", 0, found.start()) + 1
        return f'{text}#line {line} "{name_in_messages(file)}"\n'

    return with_own_name(file, _INCLUDE_OR_COMMENT.sub(inlined, file.text))


def _with_lines(log: str, source: Source) -> str:
    """The errors in the user's file, each with its line, which most drivers leave out."""
    lines = source.text.split("\n")
    shown: list[str] = []
    for message in log.splitlines():
        place = re.search(rf"{re.escape(name_in_messages(source))}:(\d+):", message)
        if place and "error" in message and len(shown) < _MOST_ERRORS:
            shown.append("\n    ".join([message, *lines[int(place[1]) - 1 : int(place[1])]]))
    return "\n".join(shown) or log


def _confirm(kernel: Any, source: Source, prototype: Prototype) -> None:
    """Compare our reading with the compiler's, as far as the driver tells it."""
    if kernel.num_args != len(prototype.parameters) or not all(
        _agrees(kernel, index, parameter) for index, parameter in enumerate(prototype.parameters)
    ):
        raise InputError(
            f"{source.name}: the compiler reads the parameters of {prototype.name} differently than fulltilt. "
            "Write their types without macros that depend on the device."
        )


def _agrees(kernel: Any, index: int, parameter: Parameter) -> bool:
    try:
        theirs = declared(tokenise(kernel.get_arg_info(index, cl.kernel_arg_info.TYPE_NAME)), "opencl", lambda _: None)
    except (cl.Error, UnsupportedTypeError):  # the driver keeps no names, or gives a typedef's
        return True
    return (theirs.dtype, theirs.lanes, theirs.is_pointer) == (parameter.dtype, parameter.lanes, parameter.is_pointer)
