"""Views of placeholders. They are taken of the tensor as the kernels left it, so that they need no change of layout."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fulltilt.engine.lazy import calls
from fulltilt.engine.lazy.calls import Arguments, Function, Keywords
from fulltilt.engine.lazy.values import Value
from fulltilt.engine.ops import layout
from fulltilt.engine.ops.base import Gradients, KernelFunction, applier, needs_reference
from fulltilt.engine.ops.layout import Shape

MOST_REHEARSALS = 4096


@dataclass(frozen=True)
class View:
    func: Function
    args: Arguments
    kwargs: Keywords

    def take(self, source: Value, outputs: tuple[Value, ...]) -> tuple[Tensor, ...]:
        if self.func in calls.SPLITS and source.tensor.requires_grad and torch.is_grad_enabled():
            parts: tuple[Tensor, ...] = _split(source.tensor, self)
            return parts
        if self.func not in calls.RESHAPES:
            result = self.func(source.tensor, *self.args, **self.kwargs)
            return tuple(result) if isinstance(result, tuple | list) else (result,)
        if not _can_view(source.shape, source.tensor.stride(), outputs[0].shape):
            source.restore_strides()  # it joins dimensions that are neighbours only in PyTorch's layout
        return (source.tensor.view(outputs[0].shape),)


@lru_cache(4096)
def _can_view(shape: Shape, strides: Shape, new_shape: Shape) -> bool:
    """Remembered, because PyTorch takes a millisecond to raise its error."""
    try:
        torch.empty_strided(shape, strides, device="meta").view(new_shape)
    except RuntimeError:
        return False
    return True


class _Split(KernelFunction):
    """PyTorch joins the parts' gradients in its default order, which the views before this one then have to copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, view: View) -> tuple[Tensor, ...]:
        ctx.view, ctx.shape, ctx.order = view, x.shape, layout.order_of(x.shape, x.stride())
        return tuple(view.func(x, *view.args, **view.kwargs))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Gradients:
        def split(whole: Tensor) -> tuple[Tensor, ...]:
            return tuple(ctx.view.func(whole, *ctx.view.args, **ctx.view.kwargs))

        if any(map(needs_reference, upstream)):
            differentiated = torch.is_grad_enabled()
            with torch.enable_grad():
                whole = torch.empty(ctx.shape, dtype=torch.float32, requires_grad=True)
                return torch.autograd.grad(split(whole), whole, upstream, create_graph=differentiated)[0], None
        gradient = layout.empty_in(ctx.shape, ctx.order)
        for part, target in zip(upstream, split(gradient), strict=True):
            layout.copy(part, target)
        return gradient, None


_split = applier(_Split)


def is_plain(argument: object) -> bool:
    """Made only of what a view is given: no tensor and no type."""
    if isinstance(argument, tuple | list):
        return all(map(is_plain, argument))
    if type(argument) is slice:
        return is_plain((argument.start, argument.stop, argument.step))
    return type(argument) is int or argument is None or argument is Ellipsis


class Rehearsal(NamedTuple):
    """What PyTorch makes of a call on a tensor that has the source's strides and no memory."""

    parts: list[tuple[Shape, Shape, int]]  # the shape, the strides and the offset of each result
    container: type | None  # if there are several
    is_source: bool
    is_copy: bool


_rehearsals: dict[object, Rehearsal | None] = {}


def rehearse(func: Function, source: Value, args: Arguments, kwargs: Keywords) -> Rehearsal | None:
    """None if the call fails, or has an empty result."""
    key = func, source.shape, source.strides, repr((args, kwargs))  # a slice cannot be hashed
    if key not in _rehearsals:
        if len(_rehearsals) >= MOST_REHEARSALS:
            _rehearsals.clear()
        _rehearsals[key] = _rehearse(
            func, torch.empty_strided(source.shape, source.strides, device="meta"), args, kwargs
        )
    return _rehearsals.get(key)


def _rehearse(func: Function, empty: Tensor, args: Arguments, kwargs: Keywords) -> Rehearsal | None:
    try:
        result = func(empty, *args, **kwargs)
    except (RuntimeError, IndexError, ValueError, TypeError):
        return None  # the real call raises it again, in its own words
    container = type(result) if isinstance(result, tuple | list) else None
    parts = result if container else [result]
    if not parts or any(0 in part.shape for part in parts):
        return None
    is_copy = parts[0].untyped_storage() is not empty.untyped_storage()
    return Rehearsal(
        [(part.shape, part.stride(), part.storage_offset()) for part in parts], container, result is empty, is_copy
    )
