"""What we know about PyTorch's calls, apart from the kernels. Of any other call, nothing is assumed."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fulltilt.engine.lazy import strides

Function = Callable[..., Any]
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


def spellings(*names: str) -> list[Any]:
    """The functions and the methods of these names. An operator such as `+=` arrives as its method."""
    return [getattr(place, name) for name in names for place in (torch, F, Tensor) if hasattr(place, name)]


# A placeholder answers these itself.
_PROPERTIES = (
    "shape dtype device layout ndim requires_grad is_cpu is_cuda is_mps is_meta is_nested is_sparse is_quantized"
)
METADATA = frozenset(
    [getattr(Tensor, name).__get__ for name in _PROPERTIES.split()]
    + spellings("size", "dim", "ndimension", "numel", "nelement", "stride", "is_contiguous", "element_size")
    + spellings("is_floating_point", "is_complex", "__len__")
)

# These take only the type and the device from their tensor.
NEW_TENSORS = frozenset(spellings("new_empty", "new_zeros", "new_ones", "new_full"))
RESHAPES = frozenset(spellings("view", "reshape", "flatten", "unflatten"))
SPLITS = frozenset(spellings("chunk", "split", "unbind"))
# These change nothing, and give views where they can.
VIEWS = (
    RESHAPES
    | SPLITS
    | {
        *spellings("permute", "transpose", "t", "squeeze", "unsqueeze", "expand", "movedim", "contiguous"),
        *spellings("__getitem__", "narrow", "select"),
        *(Tensor.T.__get__, Tensor.mT.__get__),  # type: ignore[attr-defined]
    }
)
# These change nothing either. Models make their masks and tables with them, in the middle of what could be fused.
_READ_ONLY = VIEWS | {
    *spellings("eq", "ne", "lt", "le", "gt", "ge", "__eq__", "__invert__", "__and__", "__or__", "logical_not"),
    *spellings(
        "triu", "tril", "to", "float", "bool", "add", "sub", "mul", "div", "neg", "cos", "sin", "cat", "masked_fill"
    ),
    *spellings("tensor", "zeros_like", "ones_like", "__rsub__", "where"),
}
_FACTORIES = frozenset(spellings("empty", "zeros", "ones", "full", "arange", "rand", "randn"))

_BINARY = ("add", "sub", "mul", "div")
_UNARY = (
    *("neg", "abs", "relu", "leaky_relu", "elu", "selu", "gelu", "silu", "mish", "softplus"),
    *("tanh", "sigmoid", "hardsigmoid", "hardswish"),
)
_CONVOLUTIONS = spellings("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d")
_RULES: list[tuple[strides.Rule, list[Any]]] = [
    (strides.of_binary, spellings(*_BINARY, "__rsub__")),
    (strides.of_unary, spellings(*_UNARY, "clamp", "prelu", "pow", "__pow__", "square", "sqrt", "rsqrt")),
    (strides.of_choice, [torch.where]),
    (strides.of_three, spellings("addcmul")),
    (strides.of_attention, [F.scaled_dot_product_attention]),
    (strides.always_contiguous, spellings("masked_fill", "softmax", "matmul", "bmm", "baddbmm", "addmm", "rms_norm")),
    (strides.like_input, [F.relu6, F.hardtanh]),
    (strides.of_dropout, [F.dropout]),
    (strides.of_channel_dropout, [F.dropout1d, F.dropout2d]),
    (strides.of_convolution, _CONVOLUTIONS),
    (strides.of_batch_norm, [F.batch_norm]),
    (strides.always_contiguous, [F.linear, F.layer_norm, F.instance_norm, *spellings("mean", "sum", "amax")]),
    (strides.in_inputs_format, [F.group_norm, F.interpolate]),
    (strides.in_inputs_format, spellings("max_pool2d", "avg_pool2d", "adaptive_max_pool2d", "adaptive_avg_pool2d")),
    (strides.in_inputs_format, spellings("max_pool3d", "avg_pool3d", "adaptive_avg_pool3d")),
    (strides.of_signal_pool, [F.avg_pool1d, F.adaptive_avg_pool1d, F.adaptive_max_pool1d]),
    (strides.of_signal_max_pool, spellings("max_pool1d")),
    (strides.of_concatenation, spellings("cat", "concat")),
    (strides.of_padding, [F.pad]),
]
STRIDE_RULES = {func: rule for rule, funcs in _RULES for func in funcs}

# These change their first argument and return it.
IN_PLACE = frozenset(spellings(*(f"{name}_" for name in (*_BINARY, *_UNARY, "clamp", "hardtanh"))))

# PyTorch may run these on tensors in any memory order, and get the same values. A random mask follows the order. And on
# some channels-last tensors, its group norm loses the variance and oneDNN's convolutions corrupt memory.
LAYOUT_BLIND = (STRIDE_RULES.keys() | IN_PLACE) - {
    *(F.dropout, F.group_norm, F.scaled_dot_product_attention, *_CONVOLUTIONS),
    *spellings(
        "linear",
        "matmul",
        "bmm",
        "baddbmm",
        "addmm",
        "rms_norm",
        "where",
        "pow",
        "__pow__",
        "masked_fill",
        "softmax",
        "addcmul",
    ),
}


def returns_its_input(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """For a call on a placeholder, which is float32 and on the CPU."""
    if func is Tensor.contiguous:
        return bool(args[0].is_contiguous(*args[1:], **kwargs))
    if func is Tensor.to or func is Tensor.type_as or (func is Tensor.type and len(args) > 1):
        return all(map(_is_float32_on_cpu, (*args[1:], *kwargs.values())))
    return func is Tensor.float and not kwargs


def _is_float32_on_cpu(target: object) -> bool:
    if type(target) is Tensor:
        return target.dtype is torch.float32 and target.is_cpu
    return target is torch.float32 or (isinstance(target, torch.device) and target.type == "cpu")


def is_harmless(func: Any, kwargs: Keywords, has_pending_writes: bool) -> bool:
    """Whether a call on real tensors may run before the calls that have been deferred."""
    return "out" not in kwargs and (func in _FACTORIES or (func in _READ_ONLY and not has_pending_writes))


def is_counting(total: Tensor, *addends: Any) -> bool:
    """Whether `add_` counts, as batch norm counts its batches. No deferred call reads an integer tensor."""
    return total.dtype is torch.int64 and len(addends) == 1 and type(addends[0]) is int


def name_of(func: Any) -> str:
    name: str = getattr(func, "__name__", type(func).__name__)
    return func.__self__.__name__ if name in ("__get__", "__set__") and hasattr(func.__self__, "__name__") else name
