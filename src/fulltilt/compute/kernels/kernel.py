"""`fulltilt.Kernel`."""

import os
import sys
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fulltilt.compute.array import gather
from fulltilt.compute.backends.base import Backend, is_tensor
from fulltilt.compute.devices import backend_for, devices
from fulltilt.compute.kernels import bfloat16
from fulltilt.compute.kernels.arguments import Number, Pointer, launch_shape
from fulltilt.compute.kernels.program import Constant, Program, Prototype, Source
from fulltilt.compute.kernels.prototype import read_prototype
from fulltilt.compute.kernels.ptx import read_ptx_prototype
from fulltilt.compute.kernels.source import load_source
from fulltilt.errors import InputError

Text = str | os.PathLike[str]
Sizes = int | tuple[int, ...] | list[int]

_RUNS_ON = {"cuda": ("cuda", "cpu"), "ptx": ("cuda",), "opencl": ("opencl",)}
_ADVICE = {
    "cuda": "is CUDA C. Choose a CUDA device, or cpu",
    "ptx": "is PTX, which only NVIDIA's GPUs run. Choose a CUDA device, or give the .cu file for cpu",
    "opencl": "is OpenCL C. Choose an OpenCL device, such as opencl:0",
}


class Kernel:
    """A kernel of your own, compiled for one device, whose every call is checked against its prototype.

    Args:
        source: A path to CUDA C, OpenCL C or PTX, or such text.
        name: Which kernel, if there are several; for a template, an instance such as "add<float>".
        device: An id from `devices()`. "auto" takes the first that can run the source, and a GPU before the CPU.
        prototype: For PTX, its .cu file or its parameters, as in "const float*, float*, int".
        check: On the CPU, report an access out of bounds as a KernelError. This is slower.
    """

    def __init__(
        self,
        source: Text,
        name: str | None = None,
        *,
        device: object = "auto",
        prototype: Text | None = None,
        check: bool = False,
    ) -> None:
        if not isinstance(name, str | None):
            raise InputError(f"`name` is the name of a kernel, not {name!r}. Give `device` and `prototype` by keyword.")
        self._source = load_source(source)
        self._backend = _backend_for(self._source, device, check)
        self._prototype, self._program = _compile(self._source, name, prototype, self._backend, check)
        self._arguments = [
            Pointer(self.name, each, self._backend) if each.is_pointer else Number(self.name, each)
            for each in self._prototype.parameters
            if not each.is_local
        ]
        self._given_name, self._given_prototype, self._check = name, prototype, check
        self._constants: dict[Constant, bytes] = {}

    @property
    def name(self) -> str:
        return self._prototype.name

    @property
    def device(self) -> str:
        return self._backend.id

    def __repr__(self) -> str:
        return f"<Kernel {self._signature()} on {self.device}>"

    def __call__(self, *arguments: Any, grid: Sizes, block: Sizes, shared_bytes: int = 0) -> Any:
        """Run `grid` blocks of `block` threads. Returns the array of each pointer that is not const, in order.

        Device arrays and torch tensors are written in place. NumPy arrays are copied, and left unchanged.
        """
        if len(arguments) != len(self._arguments):
            missing = [each.parameter.name for each in self._arguments[len(arguments) :]]
            raise InputError(
                f"{self._signature()} takes {len(self._arguments)} arguments, not {len(arguments)}."
                + (f" Add {', '.join(missing)}." if missing else "")
            )
        shape = launch_shape(self.name, grid, block, shared_bytes, self._program.limits)
        values: list[Any] = []
        outputs: list[Any] = []
        for argument, given in zip(self._arguments, arguments, strict=True):
            if isinstance(argument, Number):
                values.append(argument.convert(given))
                continue
            array = argument.convert(given)
            values.append(None if array is None else array.native)
            if not argument.parameter.is_const:
                # A device array would show bfloat16 values as integers.
                outputs.append(given if bfloat16.is_bfloat16_tensor(given) else array)
                if array is not given and is_tensor(given) and not given.is_inference():
                    # So that autograd refuses a backward pass which needs the old values.
                    sys.modules["torch"].autograd.graph.increment_version(given)
        if 0 not in shape[0]:
            self._program.launch(values, *shape)
        elif not any(getattr(value, "size", None) == 0 for value in values):
            raise InputError(
                f"{self.name}: grid must be from (1, 1, 1) unless an array is empty, not {shape[0]}. Round it up."
            )
        return tuple(outputs) if len(outputs) > 1 else outputs[0] if outputs else None

    def set_constant(self, name: str, values: ArrayLike) -> None:
        """Fill a `__constant__` variable from its start. Python numbers take its type; an array must have it."""
        constants = self._prototype.constants
        constant = next((each for each in constants if name in (each.name, each.name.rpartition("::")[2])), None)
        if constant is None:
            known = f"Choose from: {', '.join(each.name for each in constants)}." if constants else ""
            if self._source.language == "opencl":
                known = "In OpenCL C, pass the values to a __constant pointer parameter."
            raise InputError(
                f"{self._source.name} has no __constant__ numbers named {name!r}. "
                + (known or "Declare them as in `__constant__ float weights[9];`.")
            )
        if constant.is_const:
            raise InputError(f"The constant {constant.name} is declared const, so it cannot be set. Remove `const`.")
        if not constant.size:
            raise InputError(
                f"The size of the constant {constant.name} cannot be worked out. Write it as plain arithmetic."
            )
        content = _content_of(constant, values)
        self._program.set_constant(constant, content)
        self._constants[constant] = content + self._constants.get(constant, b"")[len(content) :]

    def __reduce__(self) -> tuple[Any, ...]:
        """So that a model which holds a kernel can be copied, or sent to other workers."""
        return _rebuilt, (
            self._source,
            self._given_name,
            self.device,
            self._given_prototype,
            self._check,
            self._constants,
        )

    def _signature(self) -> str:
        listed = (f"{each.parameter.spelling} {each.parameter.name}" for each in self._arguments)
        return f"{self.name}({', '.join(listed)})"


def _rebuilt(
    source: Source, name: str | None, device: str, prototype: Text | None, check: bool, constants: dict[Constant, bytes]
) -> Kernel:
    kernel = Kernel(source, name, device=device, prototype=prototype, check=check)  # type: ignore[arg-type]
    for constant, content in constants.items():
        kernel.set_constant(constant.name, np.frombuffer(content, constant.dtype))
    return kernel


def _backend_for(source: Source, device: object, check: bool) -> Backend:
    kinds = _RUNS_ON[source.language]
    if device == "auto":
        has_gpu = not check and any(each.id.startswith("cuda") for each in devices()) if "cpu" in kinds else True
        device = kinds[0] if has_gpu else "cpu"
    if (kind := str(getattr(device, "id", device)).partition(":")[0]) in ("cpu", "cuda", "opencl"):
        if kind not in kinds:
            raise InputError(f"{source.name} cannot run on {kind}: it {_ADVICE[source.language]}.")
        if check and kind != "cpu":
            raise InputError(f"check=True needs CUDA C on the device cpu, not {kind}. Drop it, or choose cpu.")
    return backend_for(device)  # type: ignore[arg-type]


def _compile(
    source: Source, name: str | None, given: Text | None, backend: Any, check: bool
) -> tuple[Prototype, Program]:
    if source.language == "ptx":
        from fulltilt.compute.kernels.cuda import CudaProgram

        prototype, entry = read_ptx_prototype(source, given, name)
        return prototype, CudaProgram.from_ptx(source, prototype, entry, backend)
    if given is not None:
        raise InputError(f"`prototype` is only for PTX, since {source.name} has its own. Drop it.")
    if backend.kind == "opencl":
        from fulltilt.compute.kernels.opencl import OpenClProgram

        prototype = read_prototype(source, name, [f"{each} 1" for each in backend.cl_device.extensions.split()])
        return prototype, OpenClProgram(source, prototype, backend)
    if backend.kind == "cuda":
        from fulltilt.compute.kernels.cuda import CudaProgram, capability_of

        prototype = read_prototype(source, name, [f"__CUDA_ARCH__ {10 * capability_of(backend)}"])
        return prototype, CudaProgram.from_source(source, prototype, backend)
    from fulltilt.compute.kernels.host.program import HostProgram

    prototype = read_prototype(source, name)
    return prototype, HostProgram(source, prototype, check=check)


def _content_of(constant: Constant, values: Any) -> bytes:
    where = (
        f"The constant {constant.name} ({constant.size:,} of {'bfloat16' if constant.is_bfloat16 else constant.dtype})"
    )
    if constant.is_bfloat16 and bfloat16.is_bfloat16_tensor(values):
        values = bfloat16.bits_of_tensor(values)
    if hasattr(values, "dtype"):
        array = np.asarray(values if isinstance(values, np.ndarray | np.generic) else gather(values))
        if array.dtype.newbyteorder("=") != constant.dtype:
            raise InputError(f"{where} cannot take {array.dtype} values. Convert them.")
    else:
        try:
            with np.errstate(over="raise", invalid="raise"):
                array = bfloat16.bits_of_numbers(values) if constant.is_bfloat16 else np.array(values, constant.dtype)
            if constant.dtype.kind != "f" and not constant.is_bfloat16 and not np.array_equal(array, values):
                raise ValueError("they would change")
        except (TypeError, ValueError, OverflowError, FloatingPointError) as error:
            raise InputError(f"{where} cannot hold these values: {error}.") from None
    if array.size > constant.size:
        raise InputError(f"{where} has no room for {array.size:,} values. Give fewer, or declare it larger.")
    return array.astype(constant.dtype).tobytes()
