"""Batch norm over the batch that all workers hold together, wherever the kernels do not run it.

It is registered with PyTorch's dispatcher, so it also reaches functional calls and TorchScript. On the CPU it
sends the same sums as csrc/kernels/norm.cpp, because one worker may run a layer on the kernels while another does not.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fulltilt.engine import internals
from fulltilt.engine.functions import KernelFunction, applier
from fulltilt.engine.sharding import shard as sharding
from fulltilt.engine.sharding.device_norm import normalise_on_device
from fulltilt.engine.sharding.shard import Peers

aten = torch.ops.aten

AUTOGRAD_KEYS = ["AutogradCPU", "AutogradCUDA"]


def take_over_batch_norm() -> torch.library.Library:
    """Lasts as long as the result does. Calls outside a shard with peers go on to PyTorch's own definition."""
    library = torch.library.Library("aten", "IMPL")
    for key in AUTOGRAD_KEYS:
        library.impl("batch_norm", _batch_norm, key)
        library.impl("instance_norm", _instance_norm, key)
    return library


def _batch_norm(x: Tensor, *arguments: Any) -> Any:
    weight, bias, running_mean, running_variance, training, momentum, epsilon, _ = arguments
    shard = sharding.with_peers()
    if shard is None or not training or isinstance(x, internals.FakeTensor):
        return internals.call_composite(aten.batch_norm.default, x, *arguments)
    normalise = _normalise if x.is_cpu else normalise_on_device
    return normalise(x, weight, bias, (running_mean, running_variance), momentum, epsilon, shard.peers)


def _instance_norm(*arguments: Any) -> Any:
    with sharding.working_on(None):  # PyTorch runs it as the batch norm of a reshaped input
        return internals.call_composite(aten.instance_norm.default, *arguments)


class _SharedNorm(KernelFunction):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running: tuple[Tensor | None, Tensor | None],
        momentum: float,
        epsilon: float,
        peers: Peers,
    ) -> Tensor:
        exact = torch.promote_types(x.dtype, torch.float32)
        own_count = x.numel() // x.shape[1]
        variance, mean = torch.var_mean(x.to(exact), _all_but_channels(x.dim()), correction=0)
        if not own_count:
            variance, mean = variance.zero_(), mean.zero_()
        squares = variance.double() + mean.double().square()
        count, sums, squares = _totals(peers, own_count, own_count * mean.double(), own_count * squares)
        mean = sums / count
        variance = (squares / count - mean.square()).clamp_min(0)
        if running[0] is not None and running[1] is not None:
            # Through .data, as PyTorch's kernels do not count this as a change that a backward pass must refuse.
            running[0].data.lerp_(mean.to(running[0]), momentum)
            running[1].data.lerp_((variance * count / (count - 1)).to(running[1]), momentum)
        ctx.save_for_backward(x, weight, mean.to(exact), (variance + epsilon).rsqrt().to(exact))
        ctx.peers = peers
        kept = x.dtype if weight is None else weight.dtype
        return torch.native_batch_norm(x, weight, bias, mean.to(kept), variance.to(kept), False, 0.0, epsilon)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        dimensions, per_channel = _all_but_channels(x.dim()), (-1, *[1] * (x.dim() - 2))
        centred = x - mean.view(per_channel)
        own_sums, own_products = upstream.sum(dimensions, dtype=mean.dtype), (upstream * centred).sum(dimensions)
        of_x = None
        if wants_x:
            count, sums, products = _totals(ctx.peers, x.numel() // x.shape[1], own_sums, own_products)
            scale = inverse if weight is None else inverse * weight
            offset, variance_term = (sums / count).to(mean), (products / count).to(mean) * inverse.square()
            of_x = torch.addcmul(
                (-offset * scale).view(per_channel), centred, (-variance_term * scale).view(per_channel)
            )
            of_x = of_x.addcmul_(upstream, scale.view(per_channel))
        of_weight, of_bias = own_products * inverse if wants_weight else None, own_sums if wants_bias else None
        return of_x, of_weight, of_bias, None, None, None, None


_normalise = applier(_SharedNorm)


@cache
def _all_but_channels(dimensions: int) -> list[int]:
    return [0, *range(2, dimensions)]


def _totals(peers: Peers, count: int, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    pairs = torch.stack([first, second], 1).double().flatten()
    totals = torch.from_numpy(peers.all_reduce(np.append(count, pairs.numpy(force=True))))
    return totals[0], totals[1::2], totals[2::2]
