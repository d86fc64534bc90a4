"""A torch function mode that hears a forward pass, and is told when that goes where no mode can follow."""

import functools
import threading
from collections.abc import Callable
from operator import call
from typing import Any

import torch
import torch.utils.checkpoint
from torch.overrides import TorchFunctionMode

from fulltilt.engine import context, internals

Function = Callable[..., Any]

_PROBES = (*(each for each in context.PROBES if each is not internals.is_autocast_enabled), torch.get_default_dtype)


class _ThisThread(threading.local):
    hearer: "Hearer | None" = None


_this_thread = _ThisThread()


class Hearer(TorchFunctionMode):
    """Once it has stopped, for `reason`, every call goes straight to PyTorch."""

    reason: str | None = None

    def hear(self, function: Function, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def stop(self, reason: str) -> None:
        self.reason = self.reason or reason

    def over(self, forward: Function, *args: Any) -> Any:
        outer, _this_thread.hearer, self._context = _this_thread.hearer, self, tuple(map(call, _PROBES))
        try:
            with _patches(internals.is_compiler_loaded()), self:
                return forward(*args)
        finally:
            _this_thread.hearer = outer

    def __torch_function__(self, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.reason or function is internals.set_grad_enabled:
            return function(*args, **kwargs or {})
        if tuple(map(call, _PROBES)) != self._context:
            self.stop("a part of the step runs under a transform, a mode or hooks on saved tensors")
            return function(*args, **kwargs or {})
        return self.hear(function, args, kwargs or {})


def _stopping(reason: str, original: Function) -> Function:
    def patched(*args: Any, **kwargs: Any) -> Any:
        if (hearer := _this_thread.hearer) is not None:
            hearer.stop(reason)
        return original(*args, **kwargs)

    return patched


def _look_up_on_function(_: object) -> Function:
    """`apply` may be a C method, looked up long ago. But it asks the class for more before it reads a tensor."""
    return _stopping("an autograd function or a backward hook has Python of its own", type.__getattribute__)


@functools.cache
def _patches(has_compiler: bool) -> Any:
    from fulltilt._native import Patches

    patches = Patches()
    patches.add(torch.autograd.function.FunctionMeta, "__getattribute__", _look_up_on_function)
    generators = "get_rng_state", "set_rng_state", "manual_seed"
    boundaries: dict[str, list[tuple[object, str]]] = {
        "the step calls TorchScript": [(torch.ScriptFunction, "__call__"), (torch.ScriptMethod, "__call__")],
        "the step uses checkpointing": [(torch.utils.checkpoint, internals.CHECKPOINT_FRAME)],
        "the step reads or sets a generator's state, as checkpointing does": [
            (owner, name) for owner in (torch, torch.cuda) for name in generators
        ],
    }
    for reason, places in boundaries.items():
        for owner, name in places:
            patches.add(owner, name, functools.partial(_stopping, reason))
    if has_compiler:  # compiled code reads memory directly, so its Python runs instead
        patches.add(*internals.eager_stance())
    return patches
