"""PyTorch's switches for multiplying float32 with fewer bits.

It has an older set and a newer one, and refuses to read the older where the two disagree. Setting an older switch also
sets the newer ones, but not the other way round.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch

Value = TypeVar("Value")

_backends: Any = torch.backends
_CUBLAS, _CUDNN, _MKLDNN = _backends.cuda.matmul, _backends.cudnn, _backends.mkldnn
_OLDER = (_CUBLAS, _CUDNN)
_NEWER = (_CUBLAS, _CUDNN.conv, _CUDNN.rnn, _MKLDNN.matmul, _MKLDNN.conv, _MKLDNN.rnn)


@dataclass(frozen=True)
class Float32Settings:
    """None stands for a switch that cannot be read."""

    allow_tf32: list[bool | None]
    matmul_precision: str | None
    fp32_precisions: list[str]

    @classmethod
    def current(cls) -> Self:
        return cls(
            [_if_readable(getattr, backend, "allow_tf32") for backend in _OLDER],
            _if_readable(torch.get_float32_matmul_precision),
            [backend.fp32_precision for backend in _NEWER],
        )

    def apply(self) -> None:
        for backend, allowed in zip(_OLDER, self.allow_tf32, strict=True):
            if allowed not in (None, _if_readable(getattr, backend, "allow_tf32")):
                backend.allow_tf32 = allowed
        if self.matmul_precision not in (None, _if_readable(torch.get_float32_matmul_precision)):
            torch.set_float32_matmul_precision(self.matmul_precision)
        for backend, precision in zip(_NEWER, self.fp32_precisions, strict=True):
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision


@contextmanager
def using_tf32() -> Iterator[None]:
    """In cuBLAS and cuDNN."""
    before = Float32Settings.current()
    try:
        for older, newer in [(_CUBLAS, [_CUBLAS]), (_CUDNN, [_CUDNN.conv, _CUDNN.rnn])]:
            if any(backend.fp32_precision != "tf32" for backend in newer):
                older.allow_tf32 = True
        yield
    finally:
        before.apply()


def _if_readable(read: Callable[..., Value], *arguments: object) -> Value | None:
    try:
        return read(*arguments)
    except RuntimeError:
        return None
