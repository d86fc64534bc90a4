"""Sends a job to fresh processes, with the classes and functions that they could not import.

Large arrays go into a file that every worker maps, so that the host holds them once however many workers it has.
"""

import mmap
import pickle
import pkgutil
import sys
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, BinaryIO

import cloudpickle
import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from fulltilt.engine.copying import reduced_module
from fulltilt.engine.internals import tensor_hooks

Array = np.ndarray[Any, Any]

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
        self._storages: dict[tuple[int, int], Array] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType) and _is_part_of_extension(value):
            return pkgutil.resolve_name, (value.__name__,)
        if isinstance(value, type | FunctionType | ModuleType):
            self._send_whole_if_needed(value.__name__ if isinstance(value, ModuleType) else value.__module__)
        elif type(value) is np.memmap and value.mode == "r" and value.filename and Path(value.filename).is_file():
            if isinstance(whole := value.base, np.memmap) and isinstance(whole.base, mmap.mmap):
                offset = value.ctypes.data - whole.ctypes.data
                return np.ndarray, (value.shape, value.dtype, whole, offset, value.strides)
            if isinstance(whole, mmap.mmap):
                order = "C" if value.flags.c_contiguous else "F"
                return np.memmap, (value.filename, value.dtype, "r", value.offset, value.shape, order)
        elif type(value) is Parameter and value.requires_grad:
            # Such as a pruning mask's. PyTorch would drop them silently.
            if any(hooks := tensor_hooks(value)):
                return *value.__reduce_ex__(5), hooks, None, None, _add_hooks
        elif type(value) is Tensor and value.layout is torch.strided and not (value.requires_grad or vars(value)):
            if value.is_cuda:
                return _on_own_gpu, (value.cpu(),)
            if value.is_cpu and not (value.is_quantized or value.is_nested or value.is_conj() or value.is_neg()):
                return self._reduce_tensor(value)
        return reduced_module(value) or super().reducer_override(value)

    def _reduce_tensor(self, value: Tensor) -> Any:
        if value.nbytes >= _SMALLEST_MAPPED and value.is_contiguous():
            raw = value.flatten().view(torch.uint8).numpy()
            return _tensor_over, (raw, value.dtype, value.shape, value.stride(), 0)
        storage = value.untyped_storage()
        if storage.nbytes() <= value.nbytes < _SMALLEST_MAPPED:
            return NotImplemented
        # PyTorch would send the whole storage again with each of its views, such as the rows of list(zip(x, y)).
        if (key := (storage.data_ptr(), storage.nbytes())) not in self._storages:
            self._storages[key] = value.new_empty(0, dtype=torch.uint8).set_(storage).numpy()
        return _tensor_over, (self._storages[key], value.dtype, value.shape, value.stride(), value.storage_offset())

    def _send_whole_if_needed(self, name: str | None) -> None:
        module = sys.modules.get(name or "")
        if module is None or module.__name__ != name or name in cloudpickle.list_registry_pickle_by_value():
            return
        if not self._can_import(name):
            cloudpickle.register_pickle_by_value(module)
            self.sent_whole.append(module)


def _is_part_of_extension(module: ModuleType) -> bool:
    """Such as torch._C._functions, which no import has listed, so that cloudpickle would try to copy it."""
    parent, _, name = module.__name__.rpartition(".")
    return module.__name__ not in sys.modules and getattr(sys.modules.get(parent), name, None) is module


def _can_import(name: str) -> bool:
    """Whether a fresh process would find this very module, without running the code that is training now."""
    top = name.partition(".")[0]
    spec = getattr(sys.modules.get(top), "__spec__", None)
    if spec is None or getattr(getattr(sys.modules[name], "__spec__", None), "_initializing", False):
        return False
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    found = next(filter(None, (finder.find_spec(top, None) for finder in finders)), None)
    return found is not None and found.origin == spec.origin


def _tensor_over(raw: Array, dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...], offset: int) -> Tensor:
    storage = torch.from_numpy(raw).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides)


def _add_hooks(parameter: Any, hooks: tuple[dict[int, Any], dict[int, Any]]) -> None:
    for hook in hooks[0].values():
        parameter.register_hook(hook)
    for hook in hooks[1].values():
        parameter.register_post_accumulate_grad_hook(hook)


def _on_own_gpu(values: Tensor) -> Tensor:
    """As it was pickled, it would land on the sender's."""
    return values.cuda()
