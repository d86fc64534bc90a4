"""Runs convolutions on the kernels one call at a time, for models that cannot be captured.

Nothing is fused and every result goes back to PyTorch's layout, so this gains less than a graph. But the model's Python
runs as written, hooks and all.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fulltilt.engine.graph.stages import CONVOLUTIONS, UnsupportedError
from fulltilt.engine.obstacles import obstacle_in_context
from fulltilt.engine.ops import layout
from fulltilt.engine.ops.base import is_float_array
from fulltilt.engine.ops.convolution import Convolve

# A layer that mostly moves memory would lose more to the two changes of layout than it gains.
FEWEST_PRODUCTS_PER_OUTPUT = 100


class Layerwise(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in CONVOLUTIONS and (output := _convolve(CONVOLUTIONS[func], args, kwargs)) is not None:
            return output
        return func(*args, **kwargs)


def _convolve(read: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    # A checkpoint computes its part again outside this mode, and expects the same tensors to be saved.
    if torch._C._autograd._top_saved_tensors_default_hooks(False) or obstacle_in_context():
        return None
    try:
        stage = read(*args, **kwargs)
    except (UnsupportedError, TypeError):
        return None
    x, (weight, bias) = stage.input, stage.others
    if not all(map(is_float_array, (x, weight) if bias is None else (x, weight, bias))) or x.dim() != weight.dim():
        return None
    if weight.numel() < FEWEST_PRODUCTS_PER_OUTPUT * len(weight) or weight.shape[2:].numel() == 1:
        return None
    convolve = _shared(stage.does)
    if not convolve.takes(x, weight, bias):
        return None
    # PyTorch's result is channels-last if either of the two is.
    last = x.dim() == 4 and layout.channels_last(4) in (layout.order_of(t.shape, t.stride()) for t in (x, weight))
    order = layout.channels_last(4) if last else layout.contiguous(x.dim())
    return layout.Restore(order)(convolve(x, weight, bias))


@lru_cache(256)
def _shared(convolve: Convolve) -> Convolve:
    """The first op with these settings, which has the plans."""
    return convolve
