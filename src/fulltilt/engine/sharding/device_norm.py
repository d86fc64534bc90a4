"""Batch norm over all workers' GPUs, on the kernels of PyTorch's SyncBatchNorm. The statistics never reach the host."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fulltilt.engine.functions import KernelFunction, applier
from fulltilt.engine.sharding.shard import Peers

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
# The count of a worker with no samples. The kernel would divide by a count of zero, and the host never sees the counts.
_NEXT_TO_NONE = 1e-30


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
        x, channels, exact = _dense(x), x.shape[1], torch.promote_types(x.dtype, torch.float32)
        has_values = bool(x.numel())
        takes_part = has_values and not peers.is_idle
        own = x.new_full([2 * channels + 1], x.numel() // channels if takes_part else _NEXT_TO_NONE, dtype=exact)
        if takes_part:
            torch.cat(torch.batch_norm_stats(x, epsilon), out=own[:-1])
        else:
            own[channels:-1].fill_(1)
        means, inverses, counts = peers.all_gather_rows(own).split(channels, 1)
        counts, (mean, inverse) = counts.flatten(), (own[:channels], own[:channels])
        if has_values or counts.sum() >= 1:  # only a worker with an empty input waits for its GPU
            # The kernel reads the counts in the type of the running statistics, and half precision would overflow.
            kept = [None if each is None else each.to(exact) for each in running]
            mean, inverse = torch.batch_norm_gather_stats_with_counts(
                own, means, inverses, kept[0], kept[1], momentum, epsilon, counts
            )
            for each, updated in zip(running, kept, strict=True):
                if each is not None and updated is not None and updated is not each:
                    each.data.copy_(updated)
        weight = torch.ones_like(mean) if weight is None else weight.to(exact).contiguous()
        ctx.save_for_backward(x, weight, mean, inverse, counts)
        ctx.peers = peers
        if not has_values:
            return torch.empty_like(x)
        return torch.batch_norm_elemt(x, weight, None if bias is None else bias.to(exact), mean, inverse, epsilon)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse, counts = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        given = _dense(upstream), x, mean, inverse, weight
        if x.numel():
            sums, products, of_weight, of_bias = torch.batch_norm_backward_reduce(*given, True, True, True)
        else:
            sums, products, of_weight, of_bias = mean.new_zeros(4, len(mean))
        of_x = None
        if wants_x:
            sums, products = ctx.peers.all_reduce_tensor(torch.stack([sums, products]))
            of_x = torch.batch_norm_backward_elemt(*given, sums, products, counts.int()) if x.numel() else upstream
        return of_x, of_weight if wants_weight else None, of_bias if wants_bias else None, None, None, None, None


normalise_on_device = applier(_SharedNorm)


def _dense(tensor: Tensor) -> Tensor:
    layout = _CHANNELS_LAST.get(tensor.dim(), torch.contiguous_format)
    return tensor if tensor.is_contiguous(memory_format=layout) else tensor.contiguous()
