"""The checks of arguments that all readers share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor

from fulltilt.engine import internals
from fulltilt.engine.fallback import NO_KERNEL, WRONG_SHAPES, FallbackError, require
from fulltilt.engine.graph.symbols import fixed, is_integer, is_number
from fulltilt.engine.graph.values import Node, Value

Spellings = list[tuple[Callable[..., Any], list[Any]]]  # each reader, and the functions of PyTorch's that it stands for

LARGEST_FLOAT = torch.finfo(torch.float32).max

with internals.without_function_modes(), torch.inference_mode(False):
    _new_integers = torch.empty(0, dtype=torch.int64, device="cpu").new_empty


@dataclass
class Errand:
    """Something that is done each time the call is made. `function` gets the real tensors, then the numbers."""

    function: Callable[..., Any]
    tensors: tuple[Value, ...]
    numbers: tuple[float, ...]
    result: Value | None = None  # the tensor that it returns. Without one, it returns whether the call may be deferred.


@dataclass
class Reading:
    """What a reader may know of the trace, and what it asks for besides nodes."""

    nodes: Sequence[Node]  # those of earlier calls
    errands: list[Errand] = field(default_factory=list)
    overwritten: tuple[Value, Value] | None = None
    stored: torch.dtype | None = None  # the type that a conversion gives

    @contextmanager
    def active(self) -> Iterator["Reading"]:
        token = _reading.set(self)
        try:
            yield self
        finally:
            _reading.reset(token)


_reading: ContextVar[Reading] = ContextVar("reading")
current_reading = _reading.get


def check_each_time(function: Callable[..., Any], tensors: Sequence[Value], *numbers: float) -> None:
    """PyTorch runs the call whenever `function` is false, as it must where an error depends on the values."""
    require(not any(map(is_deferred, tensors)), "it has to check values that are not computed yet")
    current_reading().errands.append(Errand(function, tuple(tensors), numbers))


def made_each_time(
    function: Callable[..., Tensor], like: Value, tensors: Sequence[Value] = (), *numbers: float
) -> Value:
    """Returns `like`, a new value, which stands for the real tensor that `function` makes as the call is made."""
    current_reading().errands.append(Errand(function, tuple(tensors), numbers, like))
    return like


def require_no_defaults() -> None:
    """For a call whose result is float32, and on the CPU, only while the user has set no other default."""
    check_each_time(_has_no_defaults, ())


def _has_no_defaults() -> bool:
    return torch.get_default_dtype() is torch.float32 and not internals.function_mode_count()


def new_seed() -> Value:
    """From PyTorch's generator, so that seeding it, and replaying it for a checkpoint, fix the mask."""
    return made_each_time(_draw_seed, Value((), torch.int64, False))


def _draw_seed() -> Tensor:
    return _new_integers(()).random_()


def overwrite(target: Value, result: Value, in_place: bool = True) -> Value:
    """For a call that works in place. The target's placeholder will stand for the result from then on."""
    if in_place:
        require(result.shape == target.shape and result.dtype is target.dtype, NO_KERNEL)
        current_reading().overwritten = target, result
    return result


def is_deferred(value: Value) -> bool:
    return value.node is not None


def require_floats(*values: Any) -> None:
    """None may stand for any but the first."""
    for value in (values[0], *(each for each in values[1:] if each is not None)):
        require(type(value) is Value, NO_KERNEL)
        require(value.dtype is torch.float32, f"{str(value.dtype).removeprefix('torch.')}, not float32")


def number(value: Any) -> float:
    """It may be a symbol."""
    require(is_number(value), "a setting is not a plain number")
    require(-LARGEST_FLOAT <= value <= LARGEST_FLOAT or abs(value) == float("inf"), "a number is too large for float32")
    return int(value) if type(value) is bool else cast(float, value)


def plain_number(value: Any) -> float:
    return cast(float, fixed(number(value)))


def plain_sizes(value: Any, dimensions: int, least: int = 1) -> tuple[int, ...]:
    sizes = tuple(value) if isinstance(value, tuple | list) else (value,)
    sizes *= dimensions if len(sizes) == 1 else 1
    if len(sizes) != dimensions or not all(is_integer(size) and size >= least for size in sizes):
        raise FallbackError("no kernel for these sizes")
    return tuple(map(int, sizes))


def dimension(dim: Any, rank: int) -> int:
    require(is_integer(dim) and -rank <= dim < rank, WRONG_SHAPES)
    return int(dim) % rank


def sizes_of(given: Sequence[Any]) -> tuple[int, ...]:
    """From `f(2, 3)` or `f((2, 3))`. They may be symbols."""
    sizes = tuple(given[0] if len(given) == 1 and isinstance(given[0], tuple | list) else given)
    require(given and all(map(is_integer, sizes)), "no kernel for these sizes")
    return sizes
