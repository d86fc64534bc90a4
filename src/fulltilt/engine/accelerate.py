"""`accelerate`, and its counterpart that leaves the model's class alone."""

import copy
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, SupportsIndex, TypeVar

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.fx import GraphModule
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.parametrize import is_parametrized

from fulltilt.engine import arithmetic, entry
from fulltilt.engine.entry import runners
from fulltilt.engine.internals import is_compiled
from fulltilt.errors import InputError

Target = TypeVar("Target", bound=Callable[..., Any])


def accelerate(model: Target, *, precision: str = "float32", enabled: bool = True) -> Target:
    """Make a model or a function run on fulltilt's CPU kernels, and return it.

    A model stays the same object, with the same parameters and `state_dict` keys. A function or a method comes back
    wrapped, and its losses, backward passes and optimizers run on the kernels too. The Python of either runs as
    written. Whatever the kernels do not cover runs in PyTorch as before; `explain` shows what and why.

    `precision` is "float32" or "fast", which multiplies in 16-bit integers where that is quicker. Tensors stay float32.
    A model that has been made fast stays so.

    `enabled=False` gives the plain model or function back. The model's pickles then need no fulltilt.
    """
    if precision not in ("float32", "fast"):
        raise InputError(f"accelerate has no precision {precision!r}. Choose float32 or fast, or use torch.autocast.")
    if isinstance(model, nn.Module):
        _accelerate_model(model, precision == "fast") if enabled else _restore_model(model)
        return model
    if not callable(model) or isinstance(model, type):
        given = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise TypeError(f"accelerate needs a torch.nn.Module or a function, not {given}. Pass the model itself.")
    if inspect.isgeneratorfunction(model) or inspect.iscoroutinefunction(model):
        raise TypeError("accelerate cannot follow a function that yields or awaits. Accelerate the part that computes.")
    plain: Any = model.__wrapped__ if isinstance(model, AcceleratedFunction) else model
    return AcceleratedFunction(plain, precision == "fast") if enabled else plain  # type: ignore[return-value]


class AcceleratedFunction:
    """A class, so that a pickle or a copy of it leaves the plans behind."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], is_fast: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self._is_fast, self._runner = is_fast, entry.new_runner()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._runner is None or torch.compiler.is_compiling():
            return self.__wrapped__(*args, **kwargs)
        if not self._is_fast:
            return self._runner.run_update(self.__wrapped__, args, kwargs)
        with arithmetic.fast():
            return self._runner.run_update(self.__wrapped__, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        is_method = instance is not None and inspect.isfunction(self.__wrapped__)
        return types.MethodType(self, instance) if is_method else self

    def __reduce__(self) -> Any:
        home: Any = sys.modules.get(self.__module__)
        name = getattr(self, "__qualname__", "")
        # As a decorator it has taken its function's name, so that is how it is found again.
        is_decorator = functools.reduce(lambda place, part: getattr(place, part, None), name.split("."), home) is self
        return name if is_decorator else (AcceleratedFunction, (self.__wrapped__, self._is_fast))


def _accelerate_model(model: nn.Module, is_fast: bool) -> None:
    if isinstance(model, DistributedDataParallel):
        _accelerate_model(model.module, is_fast)
    elif not is_compiled(model) and not (_has_fast_precision(model) if is_fast else is_accelerated(model)):
        if type(model).forward is nn.Module.forward:  # such as a ModuleDict, whose parts are what gets called
            for part in model.children():
                _accelerate_model(part, is_fast)
        _change_class(model, lambda plain: _accelerated_class(plain, _other_entries(model), is_fast))


def _restore_model(model: nn.Module) -> None:
    for part in filter(is_accelerated, model.modules()):
        _change_class(part, lambda plain: plain)
        entry.forget(part)


def _change_class(model: nn.Module, from_plain: Callable[[Any], Any]) -> None:
    top: Any = type(model)
    own = top.__base__ if is_parametrized(model) else top
    new = from_plain(getattr(own, "_plain_class", own))
    # PyTorch expects the class that it made for a parametrization to stay on top.
    model.__class__ = new if own is top else type(top.__name__, (new,), dict(vars(top)))


def is_accelerated(model: nn.Module) -> bool:
    return hasattr(type(model), "_plain_class")


def _has_fast_precision(model: nn.Module) -> bool:
    return getattr(type(model), "_has_fast_precision", False)


def can_run_on_engine(model: nn.Module) -> bool:
    return not (isinstance(model, DistributedDataParallel) or is_compiled(model))


def on_engine(model: nn.Module, function: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """`function`, which calls `model` or is the model itself, as `accelerate` would make it run."""
    function = model if function is None else function
    if isinstance(model, DistributedDataParallel):
        accelerate(model)  # only the wrapper may call what it wraps
    if not can_run_on_engine(model):
        return function
    return lambda *args, **kwargs: entry.run(model, function, args, kwargs)


def _other_entries(model: nn.Module) -> tuple[str, ...]:
    """The methods besides `forward` that lead to the layers, as Lightning's `training_step` may."""
    layers = {name for name, _ in model.named_children()}
    names = ["__call__"] if "forward" in vars(model) else []  # an attribute hides the class's `forward`
    for name in dir(type(model)):
        method = inspect.getattr_static(type(model), name, None)
        if isinstance(method, types.FunctionType) and not hasattr(nn.Module, name) and not name.startswith("__"):
            code = getattr(inspect.unwrap(method), "__code__", method.__code__)
            suspends = inspect.isgeneratorfunction(method) or inspect.iscoroutinefunction(method)
            if not suspends and not layers.isdisjoint(_names_in(code)):
                names.append(name)
    return tuple(names)


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*inner)


@functools.cache
def _accelerated_class(plain: Any, other_entries: tuple[str, ...], is_fast: bool) -> Any:
    def entering_the_engine(name: str) -> Callable[..., Any]:
        def plain_method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(plain, name)(self, *args, **kwargs)  # looked up each time, since the class may be edited

        @functools.wraps(getattr(plain, name))
        def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            runner = None if is_dynamo_compiling() else runners.get(id(self))
            if runner and (ticket := runner.tickets.get(plain_method)) and args and ticket.use(self, args[0]):
                return getattr(plain, name)(self, *args, **kwargs)
            if not is_fast or torch.compiler.is_compiling():
                return entry.run(self, plain_method, (self, *args), kwargs)
            with arithmetic.fast():
                return entry.run(self, plain_method, (self, *args), kwargs)

        return method

    def __reduce_ex__(self: nn.Module, protocol: SupportsIndex) -> tuple[Any, ...]:
        _, _, *state = plain.__reduce_ex__(self, 2)
        return _new_fast if is_fast else _new_accelerated, (plain, *other_entries), *state

    def __prepare_scriptable__(self: nn.Module) -> nn.Module:
        twin = copy.copy(self)
        twin.__class__ = plain
        return twin

    def recompile(self: nn.Module) -> Any:
        """An FX graph writes its code into its class."""
        accelerated, self.__class__ = type(self), plain
        try:
            return plain.recompile(self)
        finally:
            self.__class__ = accelerated

    members = {"__module__": plain.__module__, "__qualname__": plain.__qualname__, "__doc__": plain.__doc__}
    members |= {"__prepare_scriptable__": __prepare_scriptable__, "_plain_class": plain, "_has_fast_precision": is_fast}
    if plain.forward is not nn.Module.forward:
        members["forward"] = entering_the_engine("forward")
    members |= {name: entering_the_engine(name) for name in other_entries if hasattr(plain, name)}
    if issubclass(plain, LazyModuleMixin) and plain.cls_to_become:
        members["cls_to_become"] = _accelerated_class(plain.cls_to_become, (), is_fast)
    if issubclass(plain, GraphModule):
        precision = "fast" if is_fast else "float32"
        members |= {
            "recompile": recompile,
            "__deepcopy__": lambda self, memo: accelerate(plain.__deepcopy__(self, memo), precision=precision),
        }
    if plain.__reduce_ex__ is object.__reduce_ex__ and plain.__reduce__ is object.__reduce__:
        members["__reduce_ex__"] = __reduce_ex__
    return type(plain)(plain.__name__, (plain,), members)


# Pickles of accelerated models refer to these two functions by name, so they can never move.
def _new_accelerated(plain: Any, *other_entries: str) -> nn.Module:
    model: nn.Module = object.__new__(_accelerated_class(plain, other_entries, False))
    return model


def _new_fast(plain: Any, *other_entries: str) -> nn.Module:
    model: nn.Module = object.__new__(_accelerated_class(plain, other_entries, True))
    return model
