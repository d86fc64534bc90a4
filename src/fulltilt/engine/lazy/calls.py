"""What we know about PyTorch's calls, apart from their readers. Of any other call, nothing is assumed."""

import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fulltilt._native import Trait
from fulltilt.engine import internals
from fulltilt.engine.extension import HALVES

Function = Callable[..., Any]
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


def spellings(*names: str) -> list[Any]:
    """The functions and the methods of these names. An operator such as `+=` arrives as its method."""
    found = [getattr(place, name, None) for name in " ".join(names).split() for place in (torch, F, Tensor)]
    return [each for each in found if callable(each) and not isinstance(each, type | types.MethodWrapperType)]


def getters(names: str) -> list[Any]:
    return [getattr(Tensor, name).__get__ for name in names.split()]


_METADATA = [
    *getters("shape dtype device layout ndim requires_grad is_cpu is_cuda is_mps is_meta is_nested is_sparse"),
    *getters("is_quantized"),
    *spellings("size dim ndimension numel nelement stride is_contiguous element_size"),
    *spellings("is_floating_point is_complex __len__"),
    internals.ASSERT,  # a mode sees it only if the condition is no plain tensor
]

# These take only a type from their tensor, and for some also a shape and strides.
TAKE_NO_VALUES = {
    **dict.fromkeys(spellings("new_empty new_zeros new_ones new_full new_tensor"), False),
    **dict.fromkeys(spellings("empty_like zeros_like ones_like full_like rand_like randn_like randint_like"), True),
}
# Their results have no gradient, and share no memory with their tensor.
_ONLY_LOOK = spellings("item tolist __bool__ __float__ __int__ is_nonzero multinomial")

# These may read a tensor that a deferred call reads too, since they neither change it nor hand out its memory.
_READING = [
    *TAKE_NO_VALUES,
    *getters("T mT data grad grad_fn is_leaf retains_grad"),
    inspect.getattr_static(Tensor, "grad").__set__,
    *internals.ALL_TRUE,
    *internals.PROFILER_CALLS,
    *spellings(
        "view reshape flatten unflatten chunk split unbind permute transpose t squeeze unsqueeze expand movedim"
    ),
    *spellings("contiguous __getitem__ narrow select detach clone repeat repeat_interleave expand_as view_as cpu"),
    *spellings("eq ne lt le gt ge __eq__ __invert__ __and__ __or__ logical_not logical_and all any isnan isfinite"),
    *spellings("to float bool long int double type_as triu tril cat stack where masked_fill broadcast_tensors tensor"),
    *spellings("add sub mul div neg abs cos sin exp log pow __pow__ __rsub__ remainder __mod__ __floordiv__ clamp"),
    *spellings("sum mean max min argmax cumsum gather index_select one_hot matmul linear as_tensor"),
]

_RUN_OTHER_CODE = spellings("backward apply_ map_ map2_")


def default_traits(func: Any) -> int:
    """PyTorch's own functions change no tensor but those that they are given."""
    return 0 if func in _RUN_OTHER_CODE else Trait.touches_only_its_arguments.value


def traits() -> dict[Any, int]:
    """For csrc/python/matcher.cpp, which knows the same of all functions that are written in C."""
    places = F, torch.functional, nn.init, Tensor
    in_python = [each for place in places for each in vars(place).values() if isinstance(each, types.FunctionType)]
    return {
        **{func: default_traits(func) for func in (*in_python, *_RUN_OTHER_CODE)},
        **dict.fromkeys(_READING, Trait.changes_nothing.value),
        **dict.fromkeys(_ONLY_LOOK, Trait.changes_nothing.value | Trait.only_looks.value),
        Tensor.add_: Trait.touches_only_its_arguments.value | Trait.may_count.value,
        **dict.fromkeys(_METADATA, Trait.answers_itself.value),
    }


def without_empty_vectors(parts: Any) -> list[Any] | None:
    """None if they have none. `cat` skips those, and a transformer's cache starts from one."""
    if type(parts) not in (list, tuple) or not all(type(part) is Tensor for part in parts):
        return None
    kept = [p for p in parts if p.shape != (0,) or not p.is_floating_point() or p.requires_grad or not p.is_cpu]
    return kept if len(kept) < len(parts) and {part.dtype for part in kept} >= {part.dtype for part in parts} else None


def why_unreadable(args: Arguments) -> str | None:
    """If that is plain from the call's first tensor."""
    if not args or not isinstance(tensor := args[0], Tensor):
        return None
    if type(tensor) not in (Tensor, nn.Parameter):
        return "not an ordinary tensor"
    if not tensor.is_cpu:
        return f"on {tensor.device.type}"
    return (
        None if tensor.dtype in (torch.float32, *HALVES) else f"{str(tensor.dtype).removeprefix('torch.')}, not float32"
    )


def name_of(func: Any) -> str:
    name: str = getattr(func, "__name__", type(func).__name__)
    return func.__self__.__name__ if name in ("__get__", "__set__") and hasattr(func.__self__, "__name__") else name
