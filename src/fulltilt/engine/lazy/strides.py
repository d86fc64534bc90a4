"""The strides that PyTorch gives a call's result on the CPU. A property test holds these rules to the real calls.

A rule takes the result's shape and then the call's own arguments.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fulltilt.engine.ops.layout import Shape, channels_last, contiguous, is_dense, order_of, strides_in
from fulltilt.engine.ops.program import broadcast_strides

Rule = Callable[..., Shape]
Layout = tuple[Shape, Shape]  # a shape and its strides


def always_contiguous(shape: Shape, /, *args: Any, **kwargs: Any) -> Shape:
    return _in_format(shape, False)


def in_inputs_format(shape: Shape, /, input: Tensor, *args: Any, **kwargs: Any) -> Shape:
    return _in_format(shape, _looks_channels_last(input.shape, input.stride()))


def of_unary(shape: Shape, /, input: Tensor, *args: Any, **kwargs: Any) -> Shape:
    return _of_elementwise(shape, (input.shape, input.stride()))


def like_input(shape: Shape, /, input: Tensor, *args: Any, **kwargs: Any) -> Shape:
    strides = input.stride()
    return strides if is_dense(shape, strides, order_of(shape, strides)) else of_unary(shape, input)


def of_binary(shape: Shape, /, input: Any, other: Any, *args: Any, **kwargs: Any) -> Shape:
    return of_choice(shape, input, other)


def of_three(shape: Shape, /, input: Tensor, tensor1: Tensor, tensor2: Tensor) -> Shape:
    return of_choice(shape, input, tensor1, tensor2)


def of_choice(shape: Shape, /, *operands: Any) -> Shape:
    return _of_elementwise(shape, *((x.shape, x.stride()) if isinstance(x, Tensor) else ((), ()) for x in operands))


def of_attention(
    shape: Shape,
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    *args: Any,
    **kwargs: Any,
) -> Shape:
    """PyTorch's tiled kernel follows the query. Which calls it takes differs between releases, so it is asked."""
    is_usual = not dropout_p and shape == query.shape and all(x.stride(-1) == 1 for x in (query, key, value))
    mask = None if attn_mask is None else (attn_mask.dim(), attn_mask.requires_grad)
    if is_usual and torch.backends.cuda.flash_sdp_enabled() and _is_tiled(len(shape), mask):
        return like_input(shape, query)
    return _in_format(shape, False)


@lru_cache
def _is_tiled(rank: int, mask: tuple[int, bool] | None) -> bool:
    x = torch.zeros((2,) * rank, dtype=torch.float32, device="cpu").transpose(-2, -3)
    bias = mask and x.new_zeros((2,) * mask[0], requires_grad=mask[1])
    with torch.no_grad(), sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        return not F.scaled_dot_product_attention(x, x, x, bias).is_contiguous()


def of_dropout(shape: Shape, /, input: Tensor, *args: Any, **kwargs: Any) -> Shape:
    own = input.shape, input.stride()
    return _of_elementwise(shape, own, own)


def of_channel_dropout(shape: Shape, /, input: Tensor, *args: Any, **kwargs: Any) -> Shape:
    mask = (*shape[:2], *(1,) * (len(shape) - 2))
    return _of_elementwise(shape, (input.shape, input.stride()), (mask, _in_format(mask, False)))


def of_convolution(shape: Shape, /, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Shape:
    if len(shape) < weight.dim():  # a lone sample is made a batch of one
        batch = torch.empty_strided(input.shape, input.stride(), device="meta").unsqueeze(0)
        return of_convolution((1, *shape), batch, weight)[1:]
    if len(shape) == 3:  # the input is made contiguous first
        deciding = (input, weight) if input.is_contiguous() else (weight,)
        return _of_signal(shape, any(_looks_channels_last(*_as_image(x)) for x in deciding))
    is_channels_last = _looks_channels_last(input.shape, input.stride())
    return _in_format(shape, is_channels_last or _looks_channels_last(weight.shape, weight.stride()))


def of_batch_norm(shape: Shape, /, input: Tensor, *args: Any, **kwargs: Any) -> Shape:
    if input.is_contiguous() or len(shape) < 4:
        return _in_format(shape, False)
    strides = input.stride()
    return _in_format(
        shape, is_dense(shape, strides, channels_last(len(shape))) or _looks_channels_last(shape, strides)
    )


def of_signal_pool(shape: Shape, /, input: Tensor, *args: Any, **kwargs: Any) -> Shape:
    return _of_signal(shape, len(shape) == 3 and _looks_channels_last(*_as_image(input)))


def of_signal_max_pool(shape: Shape, /, input: Tensor, *args: Any, **kwargs: Any) -> Shape:
    has_gradient = input.requires_grad and torch.is_grad_enabled()
    return of_signal_pool(shape, input) if has_gradient else _in_format(shape, False)


def of_concatenation(shape: Shape, /, tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> Shape:
    return _in_format(shape, all(_looks_channels_last(x.shape, x.stride()) for x in tensors))


def of_padding(shape: Shape, /, input: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Shape:
    return _in_format(shape, False) if mode == "circular" else in_inputs_format(shape, input)


@lru_cache(4096)
def _in_format(shape: Shape, is_channels_last: bool) -> Shape:
    return strides_in(shape, (channels_last if is_channels_last else contiguous)(len(shape)))


def _as_image(signal: Tensor) -> Layout:
    (batch, channels, length), (outer, middle, inner) = signal.shape, signal.stride()
    return (batch, channels, 1, length), (outer, middle, length * inner, inner)


def _of_signal(shape: Shape, is_channels_last: bool) -> Shape:
    if not is_channels_last:
        return _in_format(shape, False)
    outer, middle, _, inner = _in_format((*shape[:2], 1, shape[2]), True)
    return outer, middle, inner


@lru_cache(4096)
def _looks_channels_last(shape: Shape, strides: Shape) -> bool:
    """PyTorch's `suggest_memory_format`: the strides rise from the channels outwards, and a tie means contiguous."""
    if len(shape) not in (4, 5) or 0 in shape or strides[1] == 0:
        return False
    least = 0
    for dim in reversed(channels_last(len(shape))):
        if strides[dim] < least or (dim == 0 and least == strides[1]):
            return False
        least = strides[dim] * shape[dim]
    return True


@lru_cache(4096)
def _of_elementwise(shape: Shape, *operands: Layout) -> Shape:
    """PyTorch's `TensorIterator`: the order of the first operand that can tell two dimensions apart."""
    rank = len(shape)
    if all(own_shape == shape for own_shape, _ in operands):
        for order in (contiguous(rank), *([channels_last(4)] if rank == 4 else [])):
            if all(is_dense(shape, strides, order) for _, strides in operands):
                return strides_in(shape, order)
        first = operands[0][1]
        if is_dense(shape, first, order_of(shape, first)) and all(strides == first for _, strides in operands):
            return first
    broadcast = [broadcast_strides(shape, *operand) for operand in operands]

    def compare(inner: int, outer: int) -> int:
        for strides in broadcast:
            if strides[inner] and strides[outer]:
                if strides[inner] != strides[outer]:
                    return strides[inner] - strides[outer]
                if shape[inner] > shape[outer]:
                    return 1
        return 0

    # An insertion sort, since dimensions that cannot be told apart do not stop a dimension from moving past them.
    dims = list(reversed(range(rank)))
    for start in range(1, rank):
        moving = start
        for other in reversed(range(start)):
            if (verdict := compare(dims[other], dims[moving])) < 0:
                break
            if verdict > 0:
                dims[other], dims[moving], moving = dims[moving], dims[other], other
    return strides_in(shape, tuple(reversed(dims)))
