"""Tells whether a step on shards did what the step on their whole batch does, apart from rounding."""

import math

import torch
from torch import Tensor, nn


class Outcome:
    """What a forward and a backward pass left in a copy of some modules, and by how much each part may be off."""

    def __init__(self, copies: nn.ModuleList, originals: nn.ModuleList, loss: Tensor | None) -> None:
        """Without a loss, only the gradients count."""
        before, after = _tensors_of(originals), _tensors_of(copies)
        self.parts = {
            f"the gradient of {name}": each.grad
            for name, each in after.items()
            if each.is_leaf and each.grad is not None
        }
        overall = math.hypot(*map(_distance, self.parts.values()))
        self.parts |= {} if loss is None else {"the loss": loss}
        self.tolerances = {name: 1e-2 * _distance(each) + 1e-4 * overall for name, each in self.parts.items()}
        for name, each in () if loss is None else after.items():
            self.parts[name] = each.detach()
            self.tolerances[name] = 1e-2 * _distance(each, before.get(name)) + 1e-6 * _distance(each)


def first_difference(divided: Outcome, whole: Outcome, nudged: Outcome) -> str:
    """Its name, if there is one. Rounding alone can change a deep network's gradients a lot, as `nudged` shows."""
    for name, wanted in whole.parts.items():
        found, noise = (_distance(each.parts.get(name), wanted) for each in (divided, nudged))
        if found > 10 * noise + whole.tolerances[name]:
            return name
    return ""


def _tensors_of(modules: nn.ModuleList) -> dict[str, Tensor]:
    """By their names in the first module, or else in the list."""
    named = [*modules.named_parameters(), *modules.named_buffers()]
    return {name.removeprefix("0."): tensor for name, tensor in named}


def _distance(first: Tensor | None, second: Tensor | None = None) -> float:
    a, b = (torch.zeros(()) if each is None else each.detach().to_dense() for each in (first, second))
    if a.dim() and b.dim() and a.shape != b.shape:
        return math.inf
    exact = torch.promote_types(torch.result_type(a, b), torch.float32)
    return float(torch.linalg.vector_norm((a.to(exact) - b.to(exact)).abs().nan_to_num(0, 0)))
