"""What the model holds in the stead of a deferred call's result.

A placeholder is a plain `Tensor` with the shape and the strides that PyTorch would give, and no memory. Once anything
but a deferred call wants its contents it is *materialized*: the very same Python object becomes the real tensor.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fulltilt import _native
from fulltilt.engine import extension, internals
from fulltilt.engine.functions import KernelFunction, applier
from fulltilt.engine.graph.shapes import Shape

_FORWARDED = "_fulltilt_real"
_other_owners: list[Callable[[], None]] = []


@contextmanager
def computed_by(flush: Callable[[], None]) -> Iterator[None]:
    """For placeholders that belong to no trace."""
    _other_owners.append(flush)
    try:
        yield
    finally:
        _other_owners.remove(flush)


@lru_cache(4096)
def prototype(element: int, shape: Shape, strides: Shape) -> Tensor:
    """Its `data` is a new placeholder."""
    return internals.hollow_tensor(extension.DTYPES[element], shape, strides)


def copy_under_dispatch_modes(hollow: Tensor) -> Tensor:
    with internals.without_dispatch_modes():
        return hollow.data


def materialize(placeholder: Tensor, tensor: Tensor, forwarders: list[Tensor]) -> None:
    """The placeholder becomes `tensor`, whose own Python object must not be used again."""
    try:
        internals.swap_tensors(placeholder, tensor)
    except RuntimeError:  # a tracer or a profiler has a weak reference to one of the two
        with torch.inference_mode(False), torch.enable_grad():
            placeholder.requires_grad = False
            placeholder.data = tensor.clone() if tensor.is_inference() else tensor.data
            _follow(placeholder, tensor)
        return
    if internals.use_count(hollow := tensor) > 1:  # C++ code holds it, as `vmap` does, and may still use it
        setattr(hollow, _FORWARDED, placeholder)
        forwarders.append(hollow)  # some callers only borrow their reference
        if hollow.requires_grad:
            hollow.register_hook(_refuse_gradient)


class _Follow(KernelFunction):
    @staticmethod
    def forward(ctx: Any, twin: Tensor, tensor: Tensor) -> Tensor:
        ctx.mark_dirty(twin)
        return twin

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor]:
        return None, upstream


_follow = applier(_Follow)


def _refuse_gradient(gradient: Tensor) -> None:
    raise RuntimeError(
        "An autograd function in C++, or on another thread, was given a tensor that fulltilt had not computed yet, so "
        "its gradient would be lost. Pass it `tensor.clone()` instead."
    )


def _run_on_real_tensors(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """The last resort, for a placeholder that has reached another thread or C++."""

    def real(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [real(item) for item in argument]
        if (trace := _native.trace_of(argument)) is not None:
            trace.flush()
        elif isinstance(argument, Tensor) and internals.is_hollow(argument):
            for flush in _other_owners.copy():
                flush()
        argument = getattr(argument, _FORWARDED, argument)
        if isinstance(argument, Tensor) and internals.is_hollow(argument):
            raise RuntimeError("This tensor was never computed, because the forward pass failed before it was.")
        return argument

    return operator(*real(args), **{name: real(argument) for name, argument in kwargs.items()})


_fallbacks, _operators = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_fallbacks.fallback(_run_on_real_tensors, internals.DEFERRED_KEY)
_operators.impl(internals.ASSIGNMENT_CHECK, torch.library.fallthrough_kernel, internals.DEFERRED_KEY)
