"""Runs the step of the user's own Adam, AdamW or SGD object in one native pass.

The settings are read from the optimizer at every step, and its state is changed in place. Anything unusual, and the
first step, which creates the state, is left to the optimizer itself.
"""

from functools import lru_cache
from itertools import chain, compress, repeat
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from fulltilt import _native
from fulltilt.engine import extension, internals
from fulltilt.engine.ops import layout
from fulltilt.engine.ops.base import is_float_storage
from fulltilt.engine.ops.layout import Shape
from fulltilt.engine.optimizers import is_plain

Group = dict[str, Any]
Row = tuple[int, ...]  # a `Parameter` of csrc/api.h

_SHAPE = attrgetter("shape")


def update(optimizer: Optimizer) -> None:
    work = [(group, _rows(optimizer, group)) for group in optimizer.param_groups] if is_plain(optimizer) else []
    ready = [(group, rows) for group, rows in work if rows is not None]
    if len(ready) < len(optimizer.param_groups):
        optimizer.step()
        return
    for group, rows in ready:
        rate, decay, maximize = float(group["lr"]), float(group["weight_decay"]), bool(group["maximize"])
        if type(optimizer) is SGD:
            sgd = _native.Sgd(rate, group["momentum"], group["dampening"], decay, bool(group["nesterov"]), maximize)
            extension.kernels.sgd(sgd, rows)
        else:
            (beta1, beta2), decoupled = map(float, group["betas"]), bool(group["decoupled_weight_decay"])
            extension.kernels.adam(_native.Adam(rate, beta1, beta2, group["eps"], decay, decoupled, maximize), rows)
        torch.autograd.graph.increment_version([p for p in group["params"] if p.grad is not None])
    internals.note_step(optimizer)


def _rows(optimizer: Optimizer, group: Group) -> list[Row] | None:
    """The addresses of all that the group's step changes, or None if the kernels cannot take it."""
    if group["differentiable"] or group.get("capturable"):
        return None
    counts_steps = type(optimizer) is not SGD
    if counts_steps:
        names = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][: 3 if group["amsgrad"] else 2]
    else:
        names = ["momentum_buffer"] if group["momentum"] else []
    parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
    states = [optimizer.state.get(parameter, {}) for parameter in parameters]
    # Column by column, which leaves the loops to C. A network has hundreds of small parameters.
    columns = [parameters, [each.grad for each in parameters], *([each.get(name) for each in states] for name in names)]
    steps = [state.get("step") for state in states] if counts_steps else []
    if not all(map(is_float_storage, chain(steps, *columns))) or not _are_alike(*map(_layouts, columns)):
        return None
    sizes, addresses = list(map(Tensor.numel, parameters)), [list(map(Tensor.data_ptr, each)) for each in columns]
    occupied = list(compress(addresses[0], sizes))
    if len(set(occupied)) < len(occupied):  # a parameter that is listed twice steps twice
        return None
    absent, counters = [repeat(0)] * (3 - len(names)), map(Tensor.data_ptr, steps) if counts_steps else repeat(0)
    return list(zip(sizes, *addresses, *absent, counters, strict=False))


def _layouts(tensors: list[Tensor]) -> tuple[tuple[Shape, Shape], ...]:
    return tuple(zip(map(_SHAPE, tensors), map(Tensor.stride, tensors), strict=True))


@lru_cache(256)
def _are_alike(*columns: tuple[tuple[Shape, Shape], ...]) -> bool:
    """Whether the tensors of each row, by their shapes and strides, are dense with their elements in the same order."""
    return all(
        shape == row[0][0] and layout.is_dense(shape, strides, layout.order_of(*row[0]))
        for row in zip(*columns, strict=True)
        for shape, strides in row
    )
