"""Everything on the Python side that a step can read. A replay runs no Python, so it is right only while this stays."""

import dis
import operator
import sys
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from functools import partial
from itertools import chain, starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fulltilt.engine.fallback import FallbackError
from fulltilt.engine.internals import OPERATOR_CLASSES, has_hooks, is_compiled, tensor_hooks

MOST_OBJECTS = 50_000
MOST_HOST_VALUES = 1024

_VALUES = (int, float, complex, str, bytes, np.generic, torch.device, torch.Size)
_UNCHANGING = (
    *_VALUES,
    *(types.NoneType, types.EllipsisType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(Enum, range, slice, weakref.ref, np.dtype, np.ufunc, torch.dtype, torch.layout, torch.memory_format),
    *OPERATOR_CLASSES,
)
_WRAPPED_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    partial: ("func", "args", "keywords"),
}
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel, nn.SyncBatchNorm)
_SIDE_EFFECTS = {"print", "time", "distributed", "register_hook"}
_LIBRARIES = {"torch", "numpy", *sys.stdlib_module_names}
_HEAP_TYPE = 1 << 9

_tensor_facts = operator.attrgetter("requires_grad", "shape")


class Watch:
    """Follows attributes, containers, closures and globals from `roots`, and refuses what it cannot see into."""

    def __init__(self, roots: Iterable[object], device: torch.device) -> None:
        self.tensors: list[Tensor] = []  # those on the device, whose values a replay reads anew
        self._device = device
        self._host_arrays: list[Any] = []
        self._contents: list[Iterable[object]] = []  # live views
        self._variables: list[tuple[Mapping[str, object], str]] = []
        self._cells: list[types.CellType] = []
        seen: dict[int, object] = {}
        waiting = list(roots)
        while waiting:
            if id(item := waiting.pop()) not in seen and not isinstance(item, _UNCHANGING):
                seen[id(item)] = item
                waiting += self._visit(item)
                if len(seen) + len(waiting) > MOST_OBJECTS:
                    raise FallbackError("it can reach too many Python objects to watch")
        if self._has_tensor_hooks():
            raise FallbackError("a parameter has a hook")
        self._objects, self._facts = self._read_objects(), self._read_facts()

    def has_changed(self) -> bool:
        now, then = self._read_objects(), self._objects
        if len(now) != len(then) or not (all(map(operator.is_, now, then)) or all(map(_are_same, now, then))):
            return True
        self._objects = now
        return self._has_tensor_hooks() or self._read_facts() != self._facts

    def _read_objects(self) -> list[object]:
        variables = starmap(lambda namespace, name: namespace.get(name), self._variables)
        return [*chain.from_iterable(self._contents), *variables, *map(_cell_value, self._cells)]

    def _read_facts(self) -> list[object]:
        host_values = (array.tolist() for array in self._host_arrays)
        return [*map(Tensor.data_ptr, self.tensors), *map(_tensor_facts, self.tensors), *host_values]

    def _has_tensor_hooks(self) -> bool:
        return any(chain.from_iterable(map(tensor_hooks, self.tensors)))

    def _visit(self, item: Any) -> Iterable[object]:
        """Start watching `item`, and return what it leads to."""
        kind = type(item)
        if kind in (Tensor, nn.Parameter) and item.device == self._device:
            self.tensors.append(item)
            return ()
        if kind in (Tensor, nn.Parameter, np.ndarray):
            if np.prod(item.shape) > MOST_HOST_VALUES or (kind is not np.ndarray and not item.is_cpu):
                raise FallbackError(f"it holds an array that is not on {self._device}")
            self._host_arrays.append(item)
            return ()
        if isinstance(item, dict | list | tuple | set | frozenset):
            self._contents.append(contents := item.values() if isinstance(item, dict) else item)
            return [*contents, kind, getattr(item, "__dict__", None) or None]
        if kind in _WRAPPED_PARTS:
            return [getattr(item, name) for name in _WRAPPED_PARTS[kind]]
        if kind is types.FunctionType:
            return list(self._visit_function(item))
        if kind is types.BuiltinFunctionType:
            return () if isinstance(item.__self__, types.ModuleType) else [item.__self__]
        if isinstance(item, type):
            return self._visit_class(item)
        if isinstance(item, types.ModuleType) and _is_library(item.__name__):
            return ()
        _require_plain(item)
        return [vars(item), kind]

    def _visit_class(self, kind: type) -> Iterable[object]:
        if _is_library(kind.__module__) and not hasattr(kind, "_plain_class"):
            return kind.__bases__
        names = [
            name
            for name, member in vars(kind).items()
            if name not in ("__init__", "_abc_impl") and (callable(member) or not name.startswith("__"))
        ]
        return [*self._follow(vars(kind), names), *kind.__bases__]

    def _visit_function(self, function: types.FunctionType) -> Iterator[object]:
        self._cells += function.__closure__ or ()
        yield from map(_cell_value, function.__closure__ or ())
        if _is_library(function.__globals__.get("__name__", "")):
            return
        yield from (function.__defaults__, function.__kwdefaults__)
        for code in _with_nested(function.__code__):
            loaded = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
            values = self._follow(function.__globals__, loaded)
            # Under whatever name it was imported.
            origins = [v.__name__ if isinstance(v, types.ModuleType) else getattr(v, "__module__", "") for v in values]
            if used := _SIDE_EFFECTS & {*code.co_names, *".".join(map(str, origins)).split(".")}:
                raise FallbackError(f"{function.__qualname__} uses `{min(used)}`")
            for value in values:
                is_users_module = isinstance(value, types.ModuleType) and not _is_library(value.__name__)
                yield from self._follow(vars(value), code.co_names) if is_users_module else [value]

    def _follow(self, namespace: Mapping[str, object], names: Iterable[str]) -> list[object]:
        found = [name for name in dict.fromkeys(names) if name in namespace]
        self._variables += [(namespace, name) for name in found]
        return [namespace[name] for name in found]


def _require_plain(item: object) -> None:
    """All of a plain object's state is in its `__dict__`."""
    name = type(item).__name__
    if isinstance(item, nn.Module):
        if has_hooks(item):
            raise FallbackError(f"a {name} has a hook")
        if isinstance(item, _PARALLEL) or is_compiled(item):
            raise FallbackError(f"a {name} has to run its own code at every step")
        if isinstance(item, nn.RNNBase) and item.dropout and item.num_layers > 1:
            raise FallbackError(f"a {name} has dropout, whose state in cuDNN cannot be put back to check a graph")
    bases = type(item).__mro__[:-1]
    is_python = all(base.__flags__ & _HEAP_TYPE and not _hides_state(base) for base in bases)
    if not (isinstance(item, types.SimpleNamespace) or (is_python and hasattr(item, "__dict__"))):
        raise FallbackError(f"it holds a {name}, whose state cannot be watched")


def _hides_state(kind: type) -> bool:
    return bool(vars(kind).get("__slots__")) or isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)


def _is_library(module: str) -> bool:
    """Whether this code keeps no state that changes a step, apart from the generators and PyTorch's settings."""
    return module.partition(".")[0] in _LIBRARIES or module.startswith("fulltilt.engine.")


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)


def _cell_value(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def _are_same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, _VALUES) and bool(a == b))
