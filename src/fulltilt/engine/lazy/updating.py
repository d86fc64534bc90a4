"""Takes over an optimizer's work inside an accelerated function. Its own Python would hand the mode each gradient."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from fulltilt import _native
from fulltilt.engine import update
from fulltilt.engine.lazy import session
from fulltilt.engine.lazy.boundaries import run_as_a_whole
from fulltilt.engine.lazy.calls import Function
from fulltilt.engine.optimizers import clear_gradients


def _step(original: Function | None) -> Function | None:
    """A class that inherits its `step` is left alone, since PyTorch looks at that to see whether to wrap it."""
    if original is None:
        return None

    @functools.wraps(original)
    def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        is_plain = session.current() and not (args or kwargs or "step" in vars(self) or "found_inf" in vars(self))
        if is_plain and run_as_a_whole("step", "", update.try_to_update, self):
            return None
        return original(self, *args, **kwargs)

    return step


def _last_part_of_step(update_natively: Function) -> Function:
    """For the function in which `step` ends, once its hooks have run and its state exists."""

    def wrap(original: Function) -> Function:
        @functools.wraps(original)
        def step(*args: Any, **kwargs: Any) -> None:
            if session.listening() is None or not run_as_a_whole("step", "", update_natively, *args, **kwargs):
                run_as_a_whole("step", "no kernel for this optimizer", original, *args, **kwargs)

        return step

    return wrap


def _zero_grad(original: Function) -> Function:
    @functools.wraps(original)
    def zero_grad(self: Optimizer, set_to_none: bool = True) -> None:
        if set_to_none and (current := session.current()) and current.is_innermost():
            current.unheard(clear_gradients, self)  # no deferred call reads `grad` later
        else:
            original(self, set_to_none)

    return zero_grad


def _clip(original: Function) -> Function:
    def clip(parameters: list[Tensor], most: float) -> Tensor:
        with_gradients = [each for each in parameters if each.grad is not None]
        norm = update.clip(with_gradients, most) if with_gradients else None
        return original(parameters, most) if norm is None else torch.tensor(norm, dtype=torch.float32, device="cpu")

    @functools.wraps(original)
    def clip_grad_norm_(*args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 2 or isinstance(args[0], Tensor) or session.current() is None:
            return original(*args, **kwargs)
        return run_as_a_whole("clip_grad_norm_", "", clip, list(args[0]), float(args[1]))

    return clip_grad_norm_


PATCHES = _native.Patches()
for _owner in (Adam, AdamW, SGD):
    PATCHES.add(_owner, "step", _step)
PATCHES.add(sys.modules["torch.optim.adam"], "adam", _last_part_of_step(update.adam))
PATCHES.add(sys.modules["torch.optim.sgd"], "sgd", _last_part_of_step(update.sgd))
PATCHES.add(Optimizer, "zero_grad", _zero_grad)
PATCHES.add(nn.utils, "clip_grad_norm_", _clip)
