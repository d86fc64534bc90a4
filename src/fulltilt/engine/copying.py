"""Copies a model, so that it can run without leaving any trace in the original."""

import copy
import io
import operator
import pickle
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import ModuleType
from typing import Any, BinaryIO

import cloudpickle
import torch
from torch import Tensor, nn
from torch.compiler import set_stance
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize

from fulltilt.engine.internals import is_compiler_loaded
from fulltilt.engine.modes import model_mode

_LOCKS = type(threading.Lock()) | type(threading.RLock())


@contextmanager
def frozen_copy(model: nn.Module, training: bool = True) -> Iterator[nn.Module]:
    """It does not run under no_grad, since it may differentiate by its inputs. Lazy layers take its first weights."""
    twin: nn.Module = copy_of(model)
    for parameter in twin.parameters():
        parameter.requires_grad = False
    eagerly = set_stance("force_eager") if is_compiler_loaded() else nullcontext()
    with model_mode(twin, training=training), eagerly, torch.enable_grad():
        yield twin
    made = dict([*twin.named_parameters(), *twin.named_buffers()])
    for name, each in [*model.named_parameters(), *model.named_buffers()]:
        if is_lazy(each) and not is_lazy(made[name]):
            each.materialize(made[name].shape)
            each.data.copy_(made[name])


def copy_of(value: Any) -> Any:
    """Unlike `deepcopy`, it also copies what a hook or a loss function has in its closure."""
    copier = _Copier(file := io.BytesIO())
    copier.dump(value)

    class Unpickler(pickle.Unpickler):
        persistent_load = copier.kept.__getitem__

    return Unpickler(io.BytesIO(file.getvalue())).load()


class _Copier(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.kept, self._copies = list[Any](), dict[int, Any]()

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, Tensor | torch.jit.ScriptModule):
            if isinstance(value, nn.UninitializedBuffer):
                self._copies.setdefault(id(value), nn.UninitializedBuffer(False, value.device, value.dtype))  # type: ignore[arg-type]
            is_result = isinstance(value, Tensor) and not value.is_leaf
            value = value.detach().clone() if is_result else copy.deepcopy(value, self._copies)
        elif not isinstance(value, type | ModuleType | _LOCKS | io.IOBase):
            return None  # cloudpickle would give a class new methods, and cannot copy the others
        self.kept.append(value)
        return len(self.kept) - 1

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, DistributedDataParallel):  # its copy would wait for the other processes
            return operator.getitem, ([value.module], 0)
        return reduced_module(value) or super().reducer_override(value)


def reduced_module(value: Any) -> Any:
    """A parametrized one refuses pickle because its class is made on the fly, but that is no obstacle here."""
    is_refusing = isinstance(value, nn.Module) and parametrize.is_parametrized(value)
    return (object.__new__, (type(value),), super(type(value), value).__getstate__()) if is_refusing else None
