"""Sends a job to fresh processes, with the classes and functions that they could not import.

Large arrays go into a file that every worker maps, so that the host holds them once however many workers it has.
"""

import mmap
import pickle
import sys
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, BinaryIO

import cloudpickle
import numpy as np
import torch
from torch import Tensor

_SMALLEST_MAPPED = 1 << 20
_ALIGNMENT = 64


def pack(value: object, folder: Path) -> None:
    places: list[tuple[int, int]] = []
    with (folder / "arrays").open("wb") as arrays, (folder / "objects").open("wb") as objects:

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < _SMALLEST_MAPPED:
                return True
            arrays.write(bytes(-arrays.tell() % _ALIGNMENT))
            places.append((arrays.tell(), arrays.write(buffer.raw())))
            return False

        pickler = _Pickler(objects, stays_in_pickle)
        try:
            pickler.dump(value)
        finally:
            for module in pickler.sent_whole:
                cloudpickle.unregister_pickle_by_value(module)
    (folder / "places").write_bytes(pickle.dumps(places))


def unpack(folder: Path) -> Any:
    """Only for a private folder that `pack` filled, since this runs code."""
    buffers = []
    if places := pickle.loads((folder / "places").read_bytes()):
        with (folder / "arrays").open("rb") as arrays:
            mapped = memoryview(mmap.mmap(arrays.fileno(), 0, access=mmap.ACCESS_COPY))
        buffers = [mapped[start : start + length] for start, length in places]
    return pickle.loads((folder / "objects").read_bytes(), buffers=buffers)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: BinaryIO, buffer_callback: Any) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffer_callback)
        self.sent_whole: list[ModuleType] = []
        self._can_import = cache(_can_import)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType | ModuleType):
            self._send_whole_if_needed(value.__name__ if isinstance(value, ModuleType) else value.__module__)
        elif type(value) is np.memmap and isinstance(value.base, mmap.mmap) and value.mode == "r":
            if value.filename and Path(value.filename).is_file():
                order = "C" if value.flags.c_contiguous else "F"
                return np.memmap, (value.filename, value.dtype, "r", value.offset, value.shape, order)
        elif type(value) is Tensor and value.layout is torch.strided and not (value.requires_grad or vars(value)):
            if value.is_cuda:
                return _on_own_gpu, (value.cpu(),)
            if value.nbytes >= _SMALLEST_MAPPED and value.is_cpu and value.is_contiguous() and not value.is_quantized:
                return _tensor_over, (value.flatten().view(torch.uint8).numpy(), value.dtype, value.shape)
        return super().reducer_override(value)

    def _send_whole_if_needed(self, name: str | None) -> None:
        module = sys.modules.get(name or "")
        if module is None or module.__name__ != name or name in cloudpickle.list_registry_pickle_by_value():
            return
        if not self._can_import(name):
            cloudpickle.register_pickle_by_value(module)
            self.sent_whole.append(module)


def _can_import(name: str) -> bool:
    """Whether a fresh process would find this very module, without running the code that is training now."""
    top = name.partition(".")[0]
    spec = getattr(sys.modules.get(top), "__spec__", None)
    if spec is None or getattr(getattr(sys.modules[name], "__spec__", None), "_initializing", False):
        return False
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    found = next(filter(None, (finder.find_spec(top, None) for finder in finders)), None)
    return found is not None and found.origin == spec.origin


def _tensor_over(raw: np.ndarray[Any, Any], dtype: torch.dtype, shape: torch.Size) -> Tensor:
    return torch.from_numpy(raw).view(dtype).view(shape)


def _on_own_gpu(values: Tensor) -> Tensor:
    """As it was pickled, it would land on the sender's."""
    return values.cuda()
