"""Adds up gradients through shared memory, for workers on the CPU of one host.

Each worker adds up one shard. With Adam, AdamW or SGD it also updates only that shard, in the same pass, and the
weights are passed round in place of the gradients. The bits are the same either way, so each step may go either way.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fulltilt.engine.internals import tensor_hooks
from fulltilt.engine.step import SplitStep
from fulltilt.training.workers.exchange import Exchange, as_used, usage_of
from fulltilt.training.workers.process_group import ProcessGroup
from fulltilt.training.workers.shards import Shards


class HostExchange(Exchange):
    """Until `make_whole`, the gradients and the optimizer's state may be right only in this worker's shard."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        self._parameters: list[Tensor] = []
        self._layout: list[object] = []
        self._are_gradients_sharded = self._is_adding_due = self._has_hooks = False
        self._was_looked_at = True  # then the next step may be too, and sharding it would only cost
        self._sharded_states: dict[int, dict[str, Tensor]] = {}  # by the id of the weight

    def begin(self, parameters: Sequence[Tensor]) -> set[int]:
        self._are_gradients_sharded = self._is_adding_due = False
        if (layout := [(id(each), each.shape, each.dtype) for each in parameters]) != self._layout:
            self.make_whole()
            self._parameters, self._shards, self._layout = list(parameters), Shards(parameters, self._group), [*layout]
        self._has_hooks = any(any(tensor_hooks(each)) for each in parameters)
        return set()

    def finish(self, figures: Sequence[float]) -> list[float]:
        usage = [usage_of(each.grad) for each in self._parameters]
        own = [None if each.grad is None else _laid_like(each, each.grad) for each in self._parameters]
        self._shards.send(own)
        is_needed = self._has_hooks or self._was_looked_at or min(usage, default=0) < 0
        needs_all, *totals = self._group.all_reduce_scalars(is_needed, *figures, *usage)
        users = totals[len(figures) :]
        for parameter, gradient, count in zip(self._parameters, own, users, strict=True):
            if count and parameter.grad is not (
                gradient := torch.zeros_like(parameter) if gradient is None else gradient
            ):
                parameter.grad = gradient
        self._are_gradients_sharded, self._is_adding_due, self._was_looked_at = not needs_all, True, False
        if needs_all:
            self.add_up()
            self._shards.all_gather([each.grad for each in self._parameters])
            for parameter, count in zip(self._parameters, users, strict=True):
                parameter.grad = None if parameter.grad is None else as_used(parameter.grad, count)
        return totals[: len(figures)]

    def call_off(self, is_first: bool) -> None:
        if is_first:
            self._group.call_off()

    def add_up(self) -> None:
        if self._is_adding_due:
            self._shards.add_up([each.grad for each in self._parameters])
            self._is_adding_due = False

    def update(self, step: SplitStep) -> bool:
        if self._are_gradients_sharded:
            part = step.partial_update(self)
            if not self._group.all_reduce_scalars(part is None)[0] and part is not None:
                self._sharded_states |= {id(weight): state for weight, state in part()}
                self._is_adding_due = False
                self._shards.fetch([None if each.grad is None else each for each in self._parameters])
                return True
        self._gather()
        return step.update()

    def part_of(self, weight: Tensor, tensor: Tensor) -> Tensor:
        return self._shards.part_of(weight, tensor)

    def places_of(self, weight: Tensor) -> list[Tensor]:
        return self._shards.places_of(weight)[: None if self._is_adding_due else 1]

    def make_whole(self) -> None:
        self._gather()
        self._was_looked_at = True

    def _gather(self) -> None:
        self.add_up()
        states = [self._sharded_states.get(id(each), {}) for each in self._parameters]
        kinds = [[state.get(name) for state in states] for name in sorted(set[str]().union(*states))]
        for tensors in kinds + [[each.grad for each in self._parameters]] * self._are_gradients_sharded:
            self._group.barrier()
            self._shards.all_gather(tensors)
        self._sharded_states, self._are_gradients_sharded = {}, False


def _laid_like(parameter: Tensor, gradient: Tensor) -> Tensor:
    """Autograd has nearly always seen to that."""
    if gradient.layout == torch.strided and gradient.stride() == parameter.stride() and _is_dense(gradient):
        return gradient
    return torch.empty_like(parameter).copy_(gradient.to_dense())


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.permute(tensor.dim_order()).is_contiguous()
