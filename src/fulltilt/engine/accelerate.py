"""`accelerate`, and its counterpart that leaves the model's class alone."""

import copy
import functools
import weakref
from typing import Any, SupportsIndex, TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.parametrize import is_parametrized

from fulltilt.engine.capture import Capture
from fulltilt.engine.obstacles import has_hooks

Model = TypeVar("Model", bound=nn.Module)

# By the model's id. Kept beside the models, so that copies and pickles carry nothing of it.
_captures: dict[int, Capture] = {}


def accelerate(model: Model) -> Model:
    """Make `model` run on fulltilt's CPU kernels in any training loop, and return it.

    It stays the same object, with the same parameters and `state_dict` keys. Whatever the kernels do not cover runs in
    PyTorch as before; `explain` shows what and why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate needs a torch.nn.Module, not {type(model).__name__}. Pass the model itself.")
    if isinstance(model, DistributedDataParallel):
        accelerate(model.module)
    elif not is_accelerated(model) and not is_compiled(model):
        plain: Any = type(model)
        if is_parametrized(model):  # PyTorch expects the class that it made for this to stay on top
            model.__class__ = type(plain.__name__, (_accelerated_class(plain.__base__),), dict(vars(plain)))
        else:
            model.__class__ = _accelerated_class(plain)
    return model


def is_accelerated(model: nn.Module) -> bool:
    return hasattr(type(model), "_plain_class")


def is_compiled(model: nn.Module) -> bool:
    """Whether TorchScript or `torch.compile` already runs this model."""
    return isinstance(model, torch.jit.ScriptModule) or hasattr(model, "_orig_mod")


def plain_class(model: nn.Module) -> type[nn.Module]:
    plain: type[nn.Module] = getattr(type(model), "_plain_class", type(model))
    return plain


@functools.cache
def _accelerated_class(plain: Any) -> Any:
    @functools.wraps(plain.forward)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # as a part of a larger capture, or under the user's own compiler
            return plain.forward(self, *args, **kwargs)
        if (capture := _captures.get(id(self))) is None:
            capture = _captures[id(self)] = Capture()
            weakref.finalize(self, _captures.pop, id(self), None)
        return capture.run(plain.forward, self, args, kwargs)

    def __reduce_ex__(self: nn.Module, protocol: SupportsIndex) -> tuple[Any, ...]:
        _, _, *state = plain.__reduce_ex__(self, 2)
        return _new_accelerated, (plain,), *state

    def __prepare_scriptable__(self: nn.Module) -> nn.Module:
        twin = copy.copy(self)
        twin.__class__ = plain
        return twin

    members = {"__module__": plain.__module__, "__qualname__": plain.__qualname__, "__doc__": plain.__doc__}
    members |= {"forward": forward, "__prepare_scriptable__": __prepare_scriptable__, "_plain_class": plain}
    if plain.__reduce_ex__ is object.__reduce_ex__ and plain.__reduce__ is object.__reduce__:
        members["__reduce_ex__"] = __reduce_ex__
    return type(plain)(plain.__name__, (plain,), members)


# Pickles of accelerated models refer to this function by name, so it can never move.
def _new_accelerated(plain: Any) -> nn.Module:
    model: nn.Module = object.__new__(_accelerated_class(plain))
    return model


class CapturedModel:
    """Calls a model as `accelerate` would make it run."""

    def __init__(self, model: nn.Module) -> None:
        if isinstance(model, DistributedDataParallel):
            accelerate(model)  # only the wrapper may call what it wraps
        self._model = model
        self._capture = Capture()
        self._wrapped = isinstance(model, DistributedDataParallel) or is_compiled(model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self._model
        if self._wrapped or is_accelerated(model) or has_hooks(model):
            return model(*args, **kwargs)
        return self._capture.run(type(model).__call__, model, args, kwargs)
