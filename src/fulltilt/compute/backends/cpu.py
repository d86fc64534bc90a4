"""The CPU, through NumPy and its BLAS."""

import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from fulltilt.compute.backends.base import Backend, Device, Native, Shape, unusable_tensor


class CpuBackend(Backend):
    """Like a GPU, it gives infinity and NaN without a warning."""

    kind = "cpu"

    @staticmethod
    def find() -> list[Device]:
        return [Device("cpu", _processor_name(), psutil.virtual_memory().total)]

    def _copy_in(self, dense: NDArray[Any]) -> Native:
        return dense.copy()

    def download(self, native: Native) -> NDArray[Any]:
        return np.array(native, order="C")

    def adopt(self, tensor: Any) -> Native | None:
        if not tensor.is_cpu:
            return None
        try:
            return tensor.detach().numpy()
        except (RuntimeError, TypeError) as error:
            raise unusable_tensor(tensor, error) from error

    def synchronize(self) -> None:
        """Nothing is ever queued."""

    def versions(self) -> dict[str, str]:
        blas = np.show_config("dicts")["Build Dependencies"]["blas"]
        return super().versions() | {"blas": f"{blas['name']} {blas.get('version', '')}".strip()}

    def contiguous(self, native: Native) -> Native:
        return np.asarray(native, order="C")

    def apply(self, ufunc: np.ufunc, operands: Sequence[Native], shape: Shape, dtype: np.dtype[Any]) -> Native:
        with np.errstate(all="ignore"):
            return ufunc(*operands, out=np.empty(shape, dtype), dtype=dtype)

    def sum(self, native: Native, axes: Shape, dtype: np.dtype[Any]) -> Native:
        with np.errstate(all="ignore"):
            return self.contiguous(native.sum(axes, dtype))

    def matmul(self, left: Native, right: Native, shape: Shape, dtype: np.dtype[Any]) -> Native:
        return self.apply(np.matmul, (left, right), shape, dtype)


def _processor_name() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text(errors="replace")):
            return found[1].strip()
    return platform.processor() or platform.machine()
