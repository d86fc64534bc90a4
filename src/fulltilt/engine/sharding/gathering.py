"""Puts the workers' shards of a tensor together, for a loss that has to see the whole batch."""

from typing import Any

import torch
from torch import Tensor

from fulltilt.engine.functions import applier
from fulltilt.engine.internals import tree_flatten, tree_unflatten
from fulltilt.engine.nested import leaves_of, map_leaves
from fulltilt.engine.sharding.loss_functions import Scored
from fulltilt.engine.sharding.shard import Peers, Shard


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, axis: int, shard: Shard, peers: Peers, workers: int) -> Tensor:
        shape, per_sample = list(part.shape), part.shape[axis] // shard.rows
        shape[axis] = per_sample * shard.batch_size
        ctx.rows, ctx.workers = (axis, per_sample * shard.start, part.shape[axis]), workers
        whole = part.new_zeros(shape, dtype=torch.float64)
        whole.narrow(*ctx.rows).copy_(part)
        return peers.all_reduce_tensor(whole).to(part)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # Every worker computes the same loss and counts a part of it, but only this one reaches these rows.
        return upstream.narrow(*ctx.rows) * ctx.workers, None, None, None, None


_gather = applier(_Gather)


def sample_axes(once: tuple[Any, Any], twice: tuple[Any, Any]) -> list[int | None]:
    """For each leaf, from the output and the targets of a batch and of its double. Empty for a list of samples.

    Sizes alone would mistake classes or time for the samples.
    """

    def doubled_axis(small: object, large: object) -> int | None:
        sizes = zip(getattr(small, "shape", ()), getattr(large, "shape", ()), strict=False)
        return next((axis for axis, (size, larger) in enumerate(sizes) if larger == 2 * size > 0), None)

    small, large = _leaves(once), _leaves(twice)
    return list(map(doubled_axis, small, large)) if len(small) == len(large) else []


def gathered(own: Scored, axes: list[int | None], shard: Shard, peers: Peers, workers: int) -> Scored | None:
    """None if the output has no row for each sample."""
    nests, structure = tree_flatten((own.output, own.targets))
    if own.has_own_rows or len(axes) != len(leaves_of(nests)) or set(axes[: len(_leaves(own.output))]) <= {None}:
        return None

    def whole(part: Any, axis: int | None) -> Any:
        if not isinstance(part, Tensor):
            return part
        if not part.dim() and part.is_floating_point():  # a mean over the samples
            return _gather(part.expand(shard.rows), 0, shard, peers, workers).mean()
        return part if axis is None or not part.dim() else _gather(part, axis, shard, peers, workers)

    wholes = map(whole, leaves_of(nests), axes)
    output, targets = tree_unflatten(map_leaves(lambda _: next(wholes), nests), structure)
    return Scored(output, targets, shard.batch_size)


def _leaves(value: Any) -> list[Any]:
    """Also those in containers that only PyTorch knows."""
    return leaves_of(tree_flatten(value)[0])
