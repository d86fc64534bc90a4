"""What a kernel's source says, and what every back end makes of it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

Language = Literal["cuda", "opencl", "ptx"]
Dim3 = tuple[int, int, int]


@dataclass(frozen=True)
class Source:
    text: str
    language: Language
    name: str  # in messages: the file's path as given, or "<source>"
    folder: Path | None = None  # where `#include "..."` looks


@dataclass(frozen=True)
class Parameter:
    name: str
    spelling: str  # of the type, such as "const float4*"
    dtype: np.dtype[Any]  # of one number
    lanes: int = 1  # 4 for float4
    is_pointer: bool = False
    is_const: bool = False  # whether what it points to is
    is_local: bool = False  # OpenCL's `__local`: it gets the launch's shared bytes, and no argument
    is_padded: bool = False  # OpenCL's float3, which has a fourth lane
    is_bfloat16: bool = False  # then `dtype` is that of its bits


@dataclass(frozen=True)
class Constant:
    """A `__constant__` variable."""

    name: str
    dtype: np.dtype[Any]
    size: int  # in numbers, or 0 if it cannot be worked out
    is_const: bool = False
    is_bfloat16: bool = False  # then `dtype` is that of its bits


@dataclass(frozen=True)
class Prototype:
    name: str  # as C++ outside any namespace would name it, such as "filters::blur<float, 3>"
    parameters: tuple[Parameter, ...]
    constants: tuple[Constant, ...] = ()
    headers: tuple[tuple[str, str], ...] = ()  # the path and the text of each of the user's files that it includes


@dataclass(frozen=True)
class Limits:
    threads: int  # in a block
    block: Dim3
    grid: Dim3
    shared_bytes: int  # dynamic, so without what the kernel declares itself


class Program(ABC):
    """One compiled kernel on one device. Its caller has checked everything against the prototype and the limits."""

    limits: Limits

    @abstractmethod
    def launch(self, values: Sequence[Any], grid: Dim3, block: Dim3, shared_bytes: int) -> None:
        """A pointer's value is the back end's own dense array, or None for a null pointer.

        Any other value is the bytes of the number or vector.
        """

    @abstractmethod
    def set_constant(self, constant: Constant, content: bytes) -> None:
        """Fills it from the start. The content is no longer than it."""
