"""Hooks on a parameter's gradient, which have to see that of the whole batch, once."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fulltilt.engine.internals import tensor_hooks


@contextmanager
def hooks_on_totals(parameters: Sequence[Tensor], exempt: Collection[int]) -> Iterator[None]:
    """They are silent in the block, and then get the gradients that it left. `exempt` has the ids of handles."""
    held: list[Any] = []
    for parameter in parameters:
        tables = tensor_hooks(parameter)
        if any(taken := [{key: each.pop(key) for key in list(each) if key not in exempt} for each in tables]):
            held.append((parameter, tables, taken))
    try:
        yield
    finally:
        for _, tables, taken in held:
            for table, hooks in zip(tables, taken, strict=True):
                table.update(hooks)
    with torch.no_grad():
        for parameter, _, (before, after) in held:
            if parameter.grad is None:
                continue
            for hook in before.values():
                if (changed := hook(parameter.grad)) is not None:
                    parameter.grad = changed.clone()  # it may be the hook's own
            for hook in after.values():
                hook(parameter)
