"""The calls to PyTorch that a forward pass makes, in a form that can be compared, and made again on other tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from types import EllipsisType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fulltilt.engine import internals
from fulltilt.engine.fallback import FallbackError

Frozen = tuple[type, Any]
Settings = tuple[bool, bool, torch.dtype]  # the grad mode, and autocast with its type

_PLAIN = {bool, int, float, complex, str, NoneType, EllipsisType}
_PLAIN |= {torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format}

# Their answers follow from the calls before them, and not from any tensor's values.
QUESTIONS = {
    *("shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "__len__", "stride", "is_contiguous"),
    *("dtype", "device", "layout", "requires_grad", "is_leaf", "itemsize", "element_size", "get_device", "type"),
    *("is_cpu", "is_cuda", "is_meta", "is_mps", "is_xpu", "is_nested", "is_sparse", "is_quantized", "is_mkldnn"),
    *("is_floating_point", "is_complex", "is_same_size", "result_type"),
    *("__setitem__", "_assert"),  # which answer None
}


@dataclass
class Call:
    function: Callable[..., Any]
    arguments: Frozen
    settings: Settings
    result: Frozen
    changes_nothing: bool  # so only Python needs it
    last_uses: list[int] = field(default_factory=list)  # the tensors that no later call takes


def name_of(function: Any) -> str:
    name: str = getattr(function, "__name__", repr(function))
    return function.__self__.__name__ if name == "__get__" else name


def require_pytorchs_own(function: Any) -> None:
    """Any other function might read Python's state, and a replay would not run it."""
    is_operator = isinstance(function, internals.OPERATOR_CLASSES)
    origin = str(function) if is_operator else getattr(function, "__module__", None) or "torch"
    if origin.partition(".")[0] != ("aten" if is_operator else "torch"):
        raise FallbackError(f"`{name_of(function)}` is no function of PyTorch's")


def frozen(value: Any, number_of: Callable[[Tensor], int]) -> Frozen:
    """With a number for each tensor, and with every value's type, since 1 and 1.0 give other results."""
    kind = type(value)
    if kind in _PLAIN:
        return kind, value
    if isinstance(value, Tensor):
        return Tensor, number_of(value)
    if isinstance(value, tuple | list):
        return kind, [frozen(item, number_of) for item in value]
    if kind is dict:
        return dict, [frozen(item, number_of) for item in value.items()]
    if kind is slice:
        return slice, [frozen(item, number_of) for item in (value.start, value.stop, value.step)]
    if isinstance(value, Enum | np.number | np.bool_):
        return kind, value
    raise FallbackError(f"a call takes or gives a {kind.__name__}")


def thawed(value: Frozen, tensors: Any) -> Any:
    kind, content = value
    if kind is Tensor:
        return tensors[content]
    if type(content) is not list:
        return content
    items = [thawed(item, tensors) for item in content]
    return kind(*items) if kind is slice or hasattr(kind, "_make") else kind(items)


def tensors_by_number(value: Frozen, real: Any) -> Iterator[tuple[int, Tensor]]:
    """Those of a call's result."""
    if value[0] is Tensor:
        yield value[1], real
    elif type(value[1]) is list:
        for item, real_item in zip(value[1], real, strict=True):
            yield from tensors_by_number(item, real_item)


def current_settings(device_type: str) -> Settings:
    return torch.is_grad_enabled(), torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type)


@contextmanager
def under(settings: Settings, device_type: str) -> Iterator[None]:
    has_gradient, is_mixed, dtype = settings
    with torch.set_grad_enabled(has_gradient), torch.autocast(device_type, dtype, is_mixed, cache_enabled=False):
        yield
