"""Which optimizers may have their step taken for them, on either device, and several that act as one."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

from fulltilt.engine import internals

PartialUpdate = Callable[[], list[tuple[torch.Tensor, dict[str, torch.Tensor]]]]


class OwnShard(Protocol):
    """The part of the weights that one of several workers updates."""

    def part_of(self, weight: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor` is in the weight's memory order. The part may be empty."""

    def places_of(self, weight: torch.Tensor) -> list[torch.Tensor]:
        """Where the part's new values go, followed by the other workers' gradients for it."""


class Several:
    """Optimizers that step together, each on parameters of its own."""

    def __init__(self, members: Sequence[Optimizer]) -> None:
        self.members = list(members)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for member in self.members for group in member.param_groups]

    def zero_grad(self) -> None:
        for member in self.members:
            member.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        return {"several": [member.state_dict() for member in self.members]}


def members_of(optimizer: Any) -> list[Optimizer]:
    return optimizer.members if isinstance(optimizer, Several) else [optimizer]


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_plain(optimizer: Optimizer) -> bool:
    if type(optimizer) not in (Adam, AdamW, SGD):
        return False
    # Schedulers wrap `step`, only to note that it was called.
    wrapper_source = getattr(getattr(optimizer.step, "__code__", None), "co_filename", None)
    is_wrapped = "step" in vars(optimizer) and wrapper_source != torch.optim.lr_scheduler.__file__
    return not (is_wrapped or internals.may_have_step_hooks(optimizer))


def clear_gradients(optimizer: Optimizer) -> None:
    """`zero_grad` without its profiler and compiler wrappers, which take longer than a small layer."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None
