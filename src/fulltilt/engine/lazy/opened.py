"""Calls that are taken apart before the record sees them. A handler may return NotImplemented, to pass the call on."""

import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fulltilt.engine import internals
from fulltilt.engine.lazy.readers.losses import checked_binary_cross_entropy


def _listening(trace: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A mode is off while it handles a call."""
    if any(isinstance(each, Tensor) and type(each) not in (Tensor, nn.Parameter) for each in args):
        return NotImplemented
    internals.push_function_mode(trace.mode)
    try:
        return function(*args, **kwargs)
    finally:
        internals.pop_function_mode()


def _from_within(function: Any) -> Callable[..., Any]:
    """PyTorch's own function, except that it does not hand itself to the mode, which then sees the calls within."""
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    names = function.__globals__ | dict.fromkeys(checks, lambda *_: False)
    twin = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return lambda trace, *args, **kwargs: _listening(trace, twin, *args, **kwargs)


def _backward(trace: Any, loss: Tensor, **options: Any) -> Any:
    is_plain = all(value is None or value is False for value in options.values())
    slot = trace.slot_of(loss)
    return None if is_plain and slot >= 0 and trace.backward(slot) is not None else NotImplemented


def _binary_cross_entropy(trace: Any, input: Tensor, target: Tensor, **options: Any) -> Any:
    """PyTorch refuses values that are no probabilities, so they have to be looked at first."""

    def checked(input: Tensor, target: Tensor) -> Any:
        if not ((input >= 0) & (input <= 1) & (target >= 0) & (target <= 1)).all():
            return NotImplemented
        return checked_binary_cross_entropy(input, target, **options)

    fits = trace.slot_of(input) >= 0 and isinstance(target, Tensor) and input.shape == target.shape and target.is_cpu
    return _listening(trace, checked, input, target) if fits and target.dtype is torch.float32 else NotImplemented


def _dropout(trace: Any, input: Tensor, inplace: bool = False, **options: Any) -> Any:
    """In place on a real tensor, it still gets the mask that a placeholder would."""
    if not inplace or trace.slot_of(input) >= 0:
        return NotImplemented
    if not (options["training"] and 0 < options["p"] < 1 and input.is_cpu and input.dtype is torch.float32):
        return NotImplemented
    return _listening(trace, lambda x: x.mul_(F.dropout(torch.ones_like(x), **options)), input)


def _after_another(respell: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Any]:
    """For a real tensor that takes only a placeholder's shape or type. That is no reason to compute it."""

    def handle(trace: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 2 or kwargs or not trace.slot_of(args[0]) < 0 <= trace.slot_of(args[1]):
            return NotImplemented
        return _listening(trace, respell, *args)

    return handle


_MADE_OF_KNOWN_CALLS = (
    *("multi_head_attention_forward", "normalize", "softmin", "gumbel_softmax", "tanhshrink", "gaussian_nll_loss"),
    *("multilabel_soft_margin_loss", "triplet_margin_with_distance_loss"),
)

CALLS: dict[Any, Callable[..., Any]] = {
    **{getattr(F, name): _from_within(getattr(F, name)) for name in _MADE_OF_KNOWN_CALLS},
    Tensor.expand_as: _after_another(lambda x, other: x.expand(other.shape)),
    Tensor.view_as: _after_another(lambda x, other: x.view(other.shape)),
    **dict.fromkeys((Tensor.to, Tensor.type_as), _after_another(lambda x, other: x.to(other.device, other.dtype))),
    F.dropout: _dropout,
    Tensor.backward: _backward,
    F.binary_cross_entropy: _binary_cross_entropy,
}
