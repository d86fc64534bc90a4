"""The autograd nodes that add up each parameter's gradient.

Such a node lives as long as any output that leads to it, and runs on the stream that it was made on. So an output that
the user still holds would draw the default stream into a capture, which CUDA refuses (pytorch/pytorch#180395).
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from fulltilt.engine.fallback import FallbackError


def renew_accumulators(parameters: list[Tensor]) -> None:
    """The next forward pass makes new ones. A backward pass from an older output still reaches the parameters."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if any(map(_has_hooks, trained)):
        raise FallbackError("a parameter has a hook")
    for parameter in trained:
        # PyTorch lets go of the node when a tensor's type changes.
        data = parameter.data
        parameter.data = data.new_empty(0, dtype=torch.float32 if data.dtype == torch.float64 else torch.float64)
        parameter.data = data


def _has_hooks(parameter: Tensor) -> bool:
    def finds_others(register: Callable[..., Any]) -> bool:
        with register(lambda *_: None) as handle:
            return len(handle.hooks_dict_ref()) > 1

    node = get_gradient_edge(parameter).node
    return finds_others(node.register_hook) or finds_others(node.register_prehook)
