"""The way into the engine. It works without the extension."""

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fulltilt.engine import context, extension, internals
from fulltilt.engine.nested import tensors_in
from fulltilt.errors import describe

if TYPE_CHECKING:
    from fulltilt.engine.lazy.runner import Runner

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

# By the model's id, so that copies and pickles carry nothing of it.
runners: "dict[int, Runner]" = {}


def run(model: nn.Module, function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
    """Return `function(*args, **kwargs)`, which runs the layers of `model`."""
    if torch.compiler.is_compiling():
        return function(*args, **kwargs)
    if (runner := runners.get(id(model))) is None:
        if (runner := new_runner()) is None:
            return function(*args, **kwargs)
        runners[id(model)] = runner
        weakref.finalize(model, runners.pop, id(model), None)
    return runner.run(function, args, kwargs, model.training)


def new_runner(is_sole: bool = False) -> "Runner | None":
    if unavailable():
        return None
    from fulltilt.engine.lazy.runner import Runner  # it needs the extension

    return Runner(is_sole)


def forget(model: nn.Module) -> None:
    runners.pop(id(model), None)


def fallback_reason(args: Arguments, kwargs: Keywords) -> str | None:
    """Why PyTorch would run the whole of a call that is made now."""
    if any(not tensor.is_cpu for tensor in tensors_in([args, kwargs])):
        return "the input is not on the CPU"
    if reason := unavailable() or context.fallback_reason():
        return reason
    return "PyTorch's calls are being traced" if context.function_modes() else None


@functools.cache
def unavailable() -> str | None:
    """Why the kernels cannot be used in this process."""
    if reason := extension.load() or internals.fallback_reason():
        return reason
    try:
        from fulltilt.engine.lazy.self_check import find_fault

        fault = find_fault()
    except Exception as error:
        fault = f"cannot run the engine ({describe(error)})"
    return fault and internals.report_unsupported(fault)
